"""Learn to learn sine waves with MAML, differentiating through a step of gradient descent.

A row is one task: ten points of a wave to adapt on, and ten more to be scored on.
"""

import numpy as np

import minidx as mx
from minidx import Tensor, ops

NET = mx.Linear(1, 40) >> mx.ReLU() >> mx.Linear(40, 40) >> mx.ReLU() >> mx.Linear(40, 1)
TASKS, POINTS, INNER_RATE = 25, 10, 0.01


def tasks(count: int, seed: int) -> tuple[np.ndarray, ...]:
    """x and y to adapt on, and x and y to score on, each of shape `(count, POINTS, 1)`."""
    rng = np.random.default_rng(seed)
    height, phase = rng.uniform(0.1, 5, (count, 1, 1)), rng.uniform(0, np.pi, (count, 1, 1))
    x = rng.uniform(-5, 5, (2, count, POINTS, 1))
    y = height * np.sin(x + phase)
    return x[0], y[0], x[1], y[1]


def maml(model: mx.AnyModel, optimizer: mx.Optimizer) -> mx.CompiledFunction:
    trainer, mse = mx.Trainer(model, optimizer=optimizer), mx.MSE()

    @mx.compile
    def update(x: Tensor, y: Tensor, new_x: Tensor, new_y: Tensor, learns: bool = True) -> Tensor:
        adapted = model.params - INNER_RATE * ops.grad(mse(model(x), y), model.params)
        loss = mse(model(new_x, params=adapted), new_y)
        return trainer.minimize(loss) if learns else ops.batch_mean(loss)

    return update


def main() -> None:
    model = NET.build(seed=0)
    update = maml(model, mx.Adam(1e-3))
    update.fit(*tasks(2000 * TASKS, 0), epochs=10, batch_size=TASKS, progress=False)

    x, y, new_x, new_y = tasks(1000, 1)
    before = np.mean((model(new_x.reshape(-1, 1)) - new_y.reshape(-1, 1)) ** 2)
    after = update(x, y, new_x, new_y, learns=False)
    print(f"error on new waves: {before:.2f} as it is, {after:.2f} after one step")


if __name__ == "__main__":
    main()
