"""A custom layer, loss and optimizer, each written as a formula in `minidx.ops`.

minidx provides their gradients, machine code, JSON serialization and type checking.
"""

from typing import TypeVar

import numpy as np

import minidx as mx
from minidx import ops

N = TypeVar("N", bound=mx.Size)


class Snake(mx.Layer[tuple[N], tuple[N], mx.ArrayGrads[tuple[N]]]):
    """x + sin(a * x)^2 / a, with a learned frequency `a` for each feature."""

    features: N
    frequency: float = 1.0

    def forward(self, x: mx.Tensor, scope: mx.Scope) -> mx.Tensor:
        a = scope.parameter("a", (self.features,), self.frequency)
        return x + ops.sin(a * x) ** 2 / a


@mx.loss_function
def log_cosh(output: mx.Tensor, target: mx.Tensor) -> mx.Tensor:
    """log(cosh(error)), in a form that can't overflow."""
    error = output - target
    return error + ops.softplus(-2 * error) - ops.log(2)


class Lion(mx.Optimizer):
    """Updates by the sign of a weighted average of the gradient and its moving average."""

    lr: mx.Rate
    beta1: float = 0.9
    beta2: float = 0.99

    def change(self, weight: mx.Weight, step: mx.Step) -> mx.Tensor:
        average = weight.state("average")
        weight.keep("average", self.beta2 * average + (1 - self.beta2) * weight.grad)
        blend = self.beta1 * average + (1 - self.beta1) * weight.grad
        return -step.learning_rate(self.lr) * ops.sign(blend)


net = mx.Linear(1, 32) >> Snake(32, frequency=2.0) >> mx.Linear(32, 1)  # mypy rejects Snake(33)
model = net.build(seed=0)

x = np.random.default_rng(0).uniform(-4, 4, (1024, 1))
y = 0.5 * x + np.sin(3 * x)
optimizer = Lion(mx.CosineDecay(3e-3, 0, steps=1600))
mx.Trainer(model, log_cosh, optimizer).fit(x[:512], y[:512], epochs=100, batch_size=32)
print(f"held-out R2: {mx.metrics.r2(model(x[512:]), y[512:]):.3f}")

for description in (net, log_cosh, optimizer):
    text = mx.to_json(description, indent=None)
    assert mx.from_json(text) == description
    print(text)
