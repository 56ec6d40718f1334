"""Proximal policy optimization (PPO) on CartPole, with actor and critic heads."""

import numpy as np

import minidx as mx
from minidx import ops

CARTS, HORIZON, LONGEST = 32, 64, 500
DISCOUNT, TRACE, CLIP = 0.98, 0.9, 0.2
rng = np.random.default_rng(0)


def new_states(count: int) -> np.ndarray:
    """Each row is a cart's position and velocity, and its pole's angle and angular velocity."""
    return rng.uniform(-0.05, 0.05, (count, 4))


def pushed(states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Push left (0) or right (1) with 10 N for 20 ms. Returns the states and which poles fell."""
    _, speed, angle, spin = states.T
    force = (20.0 * actions - 10 + 0.05 * spin**2 * np.sin(angle)) / 1.1
    turning = (9.8 * np.sin(angle) - force * np.cos(angle)) / (2 / 3 - np.cos(angle) ** 2 / 22)
    moving = force - turning * np.cos(angle) / 22
    states = states + 0.02 * np.column_stack([speed, moving, spin, turning])
    return states, (abs(states[:, 0]) > 2.4) | (abs(states[:, 2]) > np.radians(12))


class ClippedSurrogate(mx.Loss):
    """The targets are the action taken, its old log-probability, and its advantage."""

    def target_shape(self, output_shape: mx.AnyShape) -> mx.AnyShape:
        return (), (), ()

    def target_classes(self, output_shape: mx.AnyShape) -> tuple[int, None, None]:
        return 2, None, None

    def forward(self, output: mx.Tensor, target: tuple[mx.Tensor, ...]) -> mx.Tensor:
        action, old_log_p, advantage = target
        ratio = ops.exp(ops.one_hot(action, 2) @ ops.log_softmax(output) - old_log_p)
        return -ops.minimum(ratio * advantage, ops.clamp(ratio, 1 - CLIP, 1 + CLIP) * advantage)


trunk = mx.Linear(4, 64) >> mx.Tanh() >> mx.Linear(64, 64) >> mx.Tanh()
agent = (trunk >> mx.Fork(mx.Linear(64, 2, init="zeros"), mx.Linear(64, 1))).build(seed=0)
trainer = mx.Trainer(agent, mx.MultiLoss(ClippedSurrogate(), mx.MSE(), weights=(1, 0.5)), mx.Adam())

states, rounds = new_states(CARTS), 100
for done in range(rounds):
    steps = []
    for _ in range(HORIZON):
        logits, value = agent(states)
        log_p = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
        action = (rng.random(CARTS) < np.exp(log_p[:, 1])).astype(int)
        after, fallen = pushed(states, action)
        steps.append((states, action, log_p[range(CARTS), action], value[:, 0], fallen))
        states = np.where(fallen[:, None], new_states(CARTS), after)
    seen, actions, log_ps, values, falls = map(np.array, zip(*steps, strict=True))

    # Generalized advantage estimation. The reward is scaled to keep the values between 0 and 1.
    # It shrinks away from the center, because the failure at the end of the track comes too late
    # to teach a cart not to drift.
    rewards = (1 - DISCOUNT) * (1 - abs(seen[..., 0]) / 2.4)
    advantages, advantage, ahead = np.zeros_like(values), np.zeros(CARTS), agent(states)[1][:, 0]
    for t in reversed(range(HORIZON)):
        later = DISCOUNT * ~falls[t] * (ahead + TRACE * advantage)
        advantage, ahead = rewards[t] + later - values[t], values[t]
        advantages[t] = advantage
    scaled = (advantages - advantages.mean()) / (advantages.std() + 0.01)
    targets = (actions.ravel(), log_ps.ravel(), scaled.ravel()), (values + advantages).ravel()
    trainer.optimizer = mx.Adam(2e-3 * (1 - done / rounds), clip_norm=0.5)
    trainer.fit(seen.reshape(-1, 4), targets, epochs=6, batch_size=128, progress=False)

states, standing, total = new_states(100), np.ones(100, bool), 0
for _ in range(LONGEST):
    total += int(standing.sum())
    states, fallen = pushed(states, agent(states)[0].argmax(1))
    standing &= ~fallen
print(f"mean episode length: {total / 100:.1f} of {LONGEST} steps")
assert total / 100 >= 475, "CartPole is solved at a mean episode length of 475"
