"""A search for cliffs: nets of all kinds and sizes, drawn from seeds, against PyTorch."""

import itertools
import random
import statistics

import numpy as np
import torch
from torch import nn

import minidx as mx
from benchmarks.timing import micros, print_table, race, repeated
from benchmarks.twins import twin
from benchmarks.workloads import dense

COUNT, SEPARABLE_COUNT = 60, 16
# Multiply-adds in one forward pass of a batch, so that the sweep takes minutes.
MOST_WORK = 1.5e9


def convolutional(channels, space, inputs=3):
    kind = mx.Conv2d if len(space) == 2 else mx.Conv1d
    first, second = (kind(n, channels, 3, padding=1) for n in (inputs, channels))
    head = mx.GlobalAvgPool(), mx.Linear(channels, 10)
    return mx.Sequential(mx.Input(inputs, *space), first, mx.ReLU(), second, mx.ReLU(), *head)


KNOWN = {
    "16 channels, 128x128, batch 4": (convolutional(16, (128, 128)), 4),
    "16 channels, 128x128, batch 16": (convolutional(16, (128, 128)), 16),
    "32 channels, 96x96, batch 4": (convolutional(32, (96, 96)), 4),
    "64 channels, 56x56, batch 8": (convolutional(64, (56, 56)), 8),
    "64 channels, length 4,096, batch 8": (convolutional(64, (4096,)), 8),
    "1024-1024, batch 1": (dense([1024, 1024], None), 1),
    "4096-4096, batch 1": (dense([4096, 4096], None), 1),
    "128-10000, batch 128": (dense([128, 10_000], None), 128),
}


def drawn(seed):
    rng = random.Random(seed)

    def size(low, high):
        return round(low * (high / low) ** rng.random())

    while True:
        if seed % 3 == 0:
            widths = [size(2, 2048) for _ in range(rng.randint(2, 4))]
            net, name = (
                dense(widths, rng.choice([mx.ReLU(), mx.Tanh()])),
                "-".join(map(str, widths)),
            )
            work = parameters = sum(a * b for a, b in itertools.pairwise(widths))
        elif seed % 3 == 1:
            channels, space = size(2, 128), rng.choice([(size(16, 4096),), (size(6, 128),) * 2])
            net, name = convolutional(channels, space, size(1, 8)), f"{channels} channels, {space}"
            parameters = channels**2 * 3 ** len(space)
            work = parameters * np.prod(space)
        else:
            length, layer = size(4, 256), rng.choice([mx.GRU, mx.LSTM])(size(1, 64), size(4, 256))
            net = mx.Input(length, layer.input_size) >> layer >> mx.Linear(layer.hidden_size, 1)
            parameters = 4 * layer.hidden_size * (layer.hidden_size + layer.input_size)
            name, work = f"{layer!r}, {length} steps", parameters * length
        if parameters <= 2e6 and work * (batch_size := size(1, 4096)) <= MOST_WORK:
            return f"{name}, batch {batch_size}", (net, batch_size)


def separable(seed):
    """A strided convolution, and two depthwise ones with a pointwise one after each."""
    rng = random.Random(seed)
    side, width, batch_size = (round(2 ** rng.uniform(*ends)) for ends in ((4, 7), (2, 6), (0, 6)))
    kernel, widths = rng.choice([3, 5]), (width, rng.randint(width, 2 * width), 2 * width)
    layers = [mx.Input(3, side, side), mx.Conv2d(3, width, kernel, 2, 1), mx.ReLU()]
    for n, outputs in itertools.pairwise(widths):
        layers += [mx.Conv2d(n, n, kernel, rng.choice([1, 2]), kernel // 2, groups=n), mx.ReLU()]
        layers += [mx.Conv2d(n, outputs, 1), mx.ReLU()]
    net = mx.Sequential(*layers, mx.GlobalAvgPool(), mx.Linear(2 * width, 10))
    return f"separable {widths}, {side}x{side}, batch {batch_size}", (net, batch_size)


def ratios(net, batch_size):
    """minidx's time for a training step and for inference, and each over PyTorch's."""
    model, rng = net.build(threads=1), np.random.default_rng(0)
    steps = 8 if batch_size * np.prod(model.input_shape) < 20_000 else 2
    x, y = (
        rng.random((steps * batch_size, *s), np.float32)
        for s in (model.input_shape, model.output_shape)
    )
    module = twin(model)
    inputs, targets = torch.tensor(batch := x[:batch_size]), torch.tensor(y[:batch_size])
    if x.ndim == 4:
        module, inputs = (value.to(memory_format=torch.channels_last) for value in (module, inputs))
    infer, optimizer = (
        torch.inference_mode()(module),
        torch.optim.Adam(module.parameters(), fused=True),
    )
    np.testing.assert_allclose(model(batch), infer(inputs), atol=1e-4)
    trainer = mx.Trainer(model, mx.MSE(), mx.Adam())

    def step():
        optimizer.zero_grad()
        nn.functional.mse_loss(module(inputs), targets).backward()
        optimizer.step()

    def fit(epochs):
        trainer.fit(x, y, epochs=epochs, batch_size=batch_size, progress=False)

    rivals = [fit, repeated(step), repeated(model, batch), repeated(infer, inputs)]
    epoch, their_step, call, their_call = race(dict(enumerate(rivals)), 3, 0.04).values()
    return epoch / steps, epoch / steps / their_step, call, call / their_call


def main(only=None):
    cases = KNOWN | dict([*map(drawn, range(COUNT)), *map(separable, range(SEPARABLE_COUNT))])
    found = []

    def row(name):
        step, step_ratio, call, call_ratio = ratios(*cases[name])
        found.append((step_ratio, call_ratio))
        return name, micros(step), f"{step_ratio:.2f}", micros(call), f"{call_ratio:.2f}"

    header = ("One core", "µs a step", "Over PyTorch's", "µs a call", "Over PyTorch's")
    print_table(header, (row(name) for name in cases if not only or any(n in name for n in only)))
    for what, column in zip(("Training", "Inference"), zip(*found, strict=True), strict=True):
        print(
            f"{what}: geometric mean {statistics.geometric_mean(column):.2f}, worst "
            f"{max(column):.2f}, {sum(ratio > 1.1 for ratio in column)} of {len(column)} over 1.1"
        )
