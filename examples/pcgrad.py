"""Train one net on two tasks with PCGrad, which removes the conflict between their gradients.

The net reads digits. One task has the digits 0 to 4, and the other 5 to 9. If their gradients point
against each other, each is projected onto the plane at right angles to the other.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import minidx as mx
from minidx import Tensor, ops

NET = mx.Linear(64, 64) >> mx.ReLU() >> mx.Linear(64, 32) >> mx.ReLU() >> mx.Linear(32, 10)


def pcgrad(model: mx.AnyModel, optimizer: mx.Optimizer) -> mx.CompiledFunction:
    trainer, loss = mx.Trainer(model, optimizer=optimizer), mx.CrossEntropy()

    @mx.compile
    def update(x1: Tensor, y1: Tensor, x2: Tensor, y2: Tensor) -> tuple[Tensor, Tensor]:
        losses = [ops.batch_mean(loss(model(x), y)) for x, y in ((x1, y1), (x2, y2))]
        a, b = (ops.grad(task, model.params) for task in losses)
        conflict = ops.minimum(a.dot(b), 0)
        # (a - conflict / |b|² * b) + (b - conflict / |a|² * a)
        trainer.apply(sum(g * (1 - conflict / (g.dot(g) + 1e-30)) for g in (a, b)))
        return losses[0] + losses[1], conflict < 0

    return update


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(pixels / 16, labels, random_state=0, stratify=labels)
    low, high = (np.flatnonzero(rows)[:640] for rows in (y < 5, y >= 5))
    model = NET.build(seed=0)
    update, data = pcgrad(model, mx.Adam(3e-3)), (x[low], y[low], x[high], y[high])

    print("the gradients conflict at the start:", bool(update(*data)[1]))
    history = update.fit(*data, epochs=60, progress=False)
    print(f"loss: {history.loss[0]:.3f} at first, {history.loss[-1]:.3f} at last")
    first, second = (
        mx.metrics.accuracy(model(x_test[k]), y_test[k]) for k in (y_test < 5, y_test >= 5)
    )
    print(f"held-out accuracy: {first:.1%} on 0 to 4, {second:.1%} on 5 to 9")


if __name__ == "__main__":
    main()
