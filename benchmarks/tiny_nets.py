"""The four nets of MLPerf Tiny, and two like them with odd sizes."""

import itertools

import numpy as np

import minidx as mx


def _unit(*arguments, **options):
    conv = mx.Conv2d(*arguments, **options, init="he")
    return conv >> mx.BatchNorm(conv.out_channels) >> mx.ReLU()


def _separable(inputs, outputs, stride=1):
    return _unit(inputs, inputs, 3, stride, "same", groups=inputs) >> _unit(inputs, outputs, 1)


def ds_cnn(shape=(1, 49, 10), kernel=(10, 4), width=64, classes=12):
    first = mx.Input(*shape) >> _unit(shape[0], width, kernel, 2, "same")
    return mx.Sequential(
        first, *[_separable(width, width)] * 4, mx.GlobalAvgPool(), mx.Linear(width, classes)
    )


def autoencoder(size=640, width=128, code=8):
    pairs = itertools.pairwise([size, *[width] * 4, code, *[width] * 4])
    return mx.Sequential(
        *(mx.Linear(*pair, init="he") >> mx.ReLU() for pair in pairs), mx.Linear(width, size)
    )


def mobilenet():
    widths = [8, 16, 32, 32, 64, 64, *[128] * 6, 256, 256]
    strides = [1, 2, 1, 2, 1, 2, *[1] * 5, 2, 1]
    blocks = map(_separable, widths, widths[1:], strides)
    first = mx.Input(3, 96, 96) >> _unit(3, 8, 3, 2, "same")
    return mx.Sequential(first, *blocks, mx.GlobalAvgPool(), mx.Linear(256, 2))


def resnet():
    def stage(inputs, outputs, stride):
        branch = _unit(inputs, outputs, 3, stride, "same") >> mx.Conv2d(outputs, outputs, 3, 1, 1)
        skip = mx.Conv2d(inputs, outputs, 1, stride) if stride > 1 else mx.Identity()
        return mx.Fork(branch >> mx.BatchNorm(outputs), skip) >> mx.Add() >> mx.ReLU()

    stages = stage(16, 16, 1), stage(16, 32, 2), stage(32, 64, 2)
    first = mx.Input(3, 32, 32) >> _unit(3, 16, 3, 1, 1)
    return mx.Sequential(first, *stages, mx.GlobalAvgPool(), mx.Linear(64, 10))


def rows_for(model, count):
    return np.random.default_rng(0).normal(size=(count, *model.input_shape)).astype(np.float32)
