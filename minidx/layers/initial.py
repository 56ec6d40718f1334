"""The initialization of weights and biases."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from minidx.compiler.graph.tensor import Tensor
from minidx.errors import ConfigError
from minidx.gradients import ArrayGrads, ClassBias, ClassWrapper, GradClass
from minidx.layers.base import N
from minidx.layers.scope import Scope
from minidx.layers.trace import Initial
from minidx.shapes import Array, Shape

S = TypeVar("S", bound=Shape)

BiasGrads: TypeAlias = ClassWrapper[ArrayGrads[tuple[N]], ClassBias]

Init: TypeAlias = Literal["default", "glorot", "he", "zeros"]
"""Weights are drawn uniformly. "default" is PyTorch's scheme; with the others, biases are zero."""


def uniform(bound: float) -> Initial:
    return lambda rng, shape: rng.uniform(-bound, bound, shape)


def weight(scope: Scope, shape: S, init: Init) -> Tensor[S]:
    """Declare a matrix or filter of shape `(outputs, inputs, *kernel)`."""
    fan_in, fan_out = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
    squared_bound = {"default": 1 / fan_in, "glorot": 6 / (fan_in + fan_out), "he": 6 / fan_in}
    initial = 0.0 if init == "zeros" else uniform(math.sqrt(squared_bound[init]))
    return scope.parameter("weight", shape, initial)


def bias_for(scope: Scope, matrix: Tensor, init: Init, size: N) -> Tensor[tuple[N]]:
    initial = uniform(1 / math.sqrt(math.prod(matrix.shape[1:]))) if init == "default" else 0.0
    return scope.parameter("bias", (size,), initial, GradClass.BIAS)


def zero_bias(scope: Scope, size: N) -> Tensor[tuple[N]]:
    return scope.parameter("bias", (size,), 0.0, GradClass.BIAS)


def gain(scope: Scope, size: N) -> Tensor[tuple[N]]:
    return scope.parameter("weight", (size,), 1.0)


@dataclass
class Pretrained:
    """Initial values that come from a file. Loading a model fills them in."""

    name: str
    values: Array | None = None

    def __call__(self, rng: np.random.Generator, shape: Shape) -> Array:
        if self.values is None:
            raise ConfigError(
                f"{self.name!r} has no value, since the JSON of an imported net holds no weights; "
                "take the net from minidx.from_onnx or minidx.load"
            )
        return self.values
