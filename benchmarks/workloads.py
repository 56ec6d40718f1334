"""The nets and data that are timed: float32, Adam(1e-3), shuffled."""

import itertools
import math
import random
from dataclasses import dataclass

import numpy as np

import minidx as mx


@dataclass(frozen=True)
class Workload:
    name: str
    net: mx.Sequential
    loss: mx.Loss
    batch_size: int
    steps: int  # in an epoch

    def data(self, rows=None):
        rng, model = np.random.default_rng(0), self.net.build(backend="numpy")
        rows = rows or self.steps * self.batch_size
        first = self.net.layers[0]
        if isinstance(first, mx.SparseLinear):
            x = rng.integers(0, first.in_features, (rows, *model.input_shape), np.int32)
        else:
            x = rng.random((rows, *model.input_shape), np.float32)
        if isinstance(self.loss, mx.CrossEntropy):
            return x, rng.integers(0, model.output_shape[0], rows, np.int32)
        return x, rng.random((rows, *model.output_shape), np.float32)

    def product_flops(self):
        """In a step's matrix products and convolutions. The first layer has no input gradient."""
        shape, total = self.net.input_shape(), 0
        for index, layer in enumerate(self.net.layers):
            shape = layer.output_shape(shape)
            if isinstance(layer, mx.Linear | mx.Conv2d):
                is_dense = isinstance(layer, mx.Linear)
                depth = layer.in_features if is_dense else layer.in_channels * layer.kernel_size**2
                total += 2 * math.prod(shape) * depth * (3 if index else 2)
        return total * self.batch_size


def dense(widths, activation):
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [mx.Linear(inputs, outputs), activation]
    return mx.Sequential(*layers[:-1])


def drawn(seed):
    """A net that nothing was tuned for."""
    rng = random.Random(seed)
    widths = [round(2 ** rng.uniform(2, 8)) for _ in range(rng.randint(2, 4))] + [
        rng.randint(2, 12)
    ]
    activation = rng.choice([mx.ReLU(), mx.Tanh(), mx.Sigmoid(), mx.SiLU(), mx.GELU()])
    batch_size = rng.choice([16, 24, 50, 100, 128])
    name = f"{'-'.join(map(str, widths))} {type(activation).__name__}, batch {batch_size}"
    loss = rng.choice([mx.MSE(), mx.CrossEntropy()])
    return Workload(name, dense(widths, activation), loss, batch_size, 100)


LENET = mx.Sequential(
    mx.Input(1, 28, 28),
    *(mx.Conv2d(1, 6, 5), mx.ReLU(), mx.MaxPool2d(2)),
    *(mx.Conv2d(6, 16, 5), mx.ReLU(), mx.MaxPool2d(2)),
    mx.Flatten(),
    *dense([256, 128, 84, 10], mx.ReLU()).layers,
)
NNUE = mx.Sequential(
    mx.Input(2, 32),
    *(mx.SparseLinear(768, 128, 32), mx.SCReLU(), mx.Flatten()),
    *(mx.Linear(256, 1), mx.Sigmoid()),
)
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("tiny", dense([20, 35, 10], mx.Sigmoid()), mx.CrossEntropy(), 10, 1000),
        Workload("digits", dense([64, 64, 32, 10], mx.ReLU()), mx.CrossEntropy(), 32, 400),
        Workload("surrogate", dense([4, 32, 16, 4], mx.Tanh()), mx.MSE(), 256, 200),
        Workload("mnist", dense([784, 128, 10], mx.ReLU()), mx.CrossEntropy(), 64, 200),
        Workload("lenet", LENET, mx.CrossEntropy(), 100, 30),
        Workload("nnue", NNUE, mx.MSE(), 4096, 8),
        *map(drawn, range(3)),
    )
}
