"""Train on digits with the update of DP-SGD: clip each row's gradient, and add noise to the sum.

This shows the update alone. A privacy guarantee also needs Poisson sampling, an accountant and a
secure source of noise, which minidx's seeded generator is not.
"""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import minidx as mx
from minidx import Tensor, ops

NET = mx.Linear(64, 64) >> mx.ReLU() >> mx.Linear(64, 32) >> mx.ReLU() >> mx.Linear(32, 10)
CLIP, NOISE = 1.0, 2.0


def dp_sgd(model: mx.AnyModel, optimizer: mx.Optimizer) -> mx.CompiledFunction:
    trainer = mx.Trainer(model, optimizer=optimizer)

    def noisy_mean(clipped: Tensor) -> Tensor:
        noise = NOISE * CLIP * ops.normal(clipped.shape, shared=True)
        return (ops.batch_sum(clipped) + noise) / ops.batch_size()

    @mx.compile
    def update(x: Tensor, y: Tensor) -> Tensor:
        loss = mx.CrossEntropy()(model(x), y)
        grads = ops.grad(loss, model.params)  # one for each row, since the loss is
        trainer.apply((grads * (CLIP / ops.maximum(grads.norm(), CLIP))).map(noisy_mean))
        return ops.batch_mean(loss)

    return update


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(pixels / 16, labels, train_size=1280, random_state=0)
    model = NET.build(seed=0)
    dp_sgd(model, mx.SGD(1.0)).fit(x, y, epochs=60, batch_size=256, progress=False)
    print(f"held-out accuracy: {mx.metrics.accuracy(model(x_test), y_test):.1%}")


if __name__ == "__main__":
    main()
