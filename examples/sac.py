"""Swing a pendulum up with soft actor-critic (SAC).

The whole update is one compiled function: two critics, their targets, the actor and the
temperature. Pass a file name to keep a checkpoint there, and to resume from it.
"""

import math
import sys
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

import minidx as mx
from minidx import Tensor, ops

DISCOUNT, TAU, RATE, TARGET_ENTROPY = 0.99, 0.005, 1e-3, -1.0
ROUNDS, PENDULUMS, STEPS, UPDATES, BATCH_SIZE = 30, 8, 200, 500, 100


def mlp(inputs: int, outputs: int) -> mx.AnyLayer:
    hidden = mx.Linear(inputs, 64) >> mx.ReLU() >> mx.Linear(64, 64) >> mx.ReLU()
    return hidden >> mx.Linear(64, outputs)


class Agent:
    def __init__(self, dtype: DTypeLike = "float32") -> None:
        critics = mx.Input((3,), (1,)) >> mx.Join() >> mx.Concat(mlp(4, 1), mlp(4, 1))
        self.actor = mlp(3, 2).build(seed=0, dtype=dtype)
        self.critics = critics.build(seed=1, dtype=dtype)
        self.targets = self.critics.to()
        self.log_temperature = (mx.Input(3) >> mx.Parameter(1)).build(dtype=dtype)
        self.train_actor, self.train_critics, self.train_temperature = (
            mx.Trainer(model, optimizer=mx.Adam(RATE))
            for model in (self.actor, self.critics, self.log_temperature)
        )

    def sample(self, state: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """An action from -1 to 1, and its log-probability."""
        mean, log_std = self.actor(state)
        log_std = ops.clamp(log_std, -5, 2)
        raw = mean + ops.exp(log_std) * noise
        log_normal = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - raw - ops.softplus(-2 * raw))  # of tanh
        return ops.tanh(raw)[None], log_normal - log_slope

    @mx.compile
    def act(self, state: Tensor, noise: Tensor) -> Tensor:
        return self.sample(state, noise)[0]

    @mx.compile
    def update(self, state: Tensor, action: Tensor, reward: Tensor, next_state: Tensor) -> Tensor:
        log_temperature = self.log_temperature(state)[0]
        temperature = ops.exp(log_temperature)

        next_action, log_p = self.sample(next_state, ops.normal())
        value = ops.minimum(*self.targets((next_state, next_action))) - temperature * log_p
        errors = self.critics((state, action)) - (reward + DISCOUNT * value)
        loss = self.train_critics.minimize(ops.mean(errors**2))

        action, log_p = self.sample(state, ops.normal())
        self.train_actor.minimize(temperature * log_p - ops.minimum(*self.critics((state, action))))
        self.train_temperature.minimize(-log_temperature * (log_p + TARGET_ENTROPY))
        self.targets.params.merge(self.critics.params, TAU)
        return loss


def episodes(agent: Agent, rng: np.random.Generator, noise: float) -> list[np.ndarray]:
    """States, actions, rewards and next states. The angle is 0 when the pendulum is upright."""
    angle, speed = rng.uniform(-np.pi, np.pi, PENDULUMS), rng.uniform(-1, 1, PENDULUMS)
    state, steps = np.stack([np.cos(angle), np.sin(angle), speed], 1), []
    for _ in range(STEPS):
        action = agent.act(state, noise * rng.normal(size=PENDULUMS))
        torque, tilt = 2 * action[:, 0], np.arctan2(state[:, 1], state[:, 0])
        reward = -(tilt**2 + 0.1 * speed**2 + 0.001 * torque**2)
        speed = np.clip(speed + 0.05 * (15 * np.sin(angle) + 3 * torque), -8, 8)
        angle = angle + 0.05 * speed
        next_state = np.stack([np.cos(angle), np.sin(angle), speed], 1)
        steps.append((state, action, reward, next_state))
        state = next_state
    return [np.concatenate(column) for column in zip(*steps, strict=True)]


def main(checkpoint: Path | None) -> None:
    agent, replay = Agent(), list[list[np.ndarray]]()
    if checkpoint and checkpoint.exists():
        agent.update.restore(checkpoint)
    for k in range(ROUNDS):
        rng, rollout = np.random.default_rng(k), Path(f"{checkpoint}.{k}.npz")
        if k < agent.train_actor.steps // UPDATES:
            replay.append(list(np.load(rollout).values()))
            continue
        replay.append(episodes(agent, rng, noise=1))
        columns = [np.concatenate(column) for column in zip(*replay, strict=True)]
        rows = rng.integers(len(columns[0]), size=UPDATES * BATCH_SIZE)
        agent.update.fit(*(c[rows] for c in columns), batch_size=BATCH_SIZE, progress=False)
        if checkpoint:
            np.savez(rollout, *replay[-1])
            agent.update.save(checkpoint)
        print(f"round {k + 1}: return {replay[-1][2].sum() / PENDULUMS:.0f}", flush=True)

    state, _, reward, _ = episodes(agent, np.random.default_rng(ROUNDS), noise=0)
    print(f"mean return without noise: {reward.sum() / PENDULUMS:.1f}")
    print(f"largest final tilt: {np.degrees(np.arccos(state[-PENDULUMS:, 0])).max():.1f} degrees")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
