"""The values of an ONNX graph, before they have names. Every batched one has a first axis."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from minidx.compiler.graph import opset
from minidx.compiler.graph.tensor import Tensor
from minidx.shapes import Array, Shape

OPSET = 17

TYPE_CODES = {"float32": 1, "int32": 6, "int64": 7, "float64": 11}
"""In `TensorProto`."""


@dataclass(frozen=True, eq=False)
class Initializer:
    """An array that the graph does not hold in this form. Floats get the export's dtype."""

    name: str
    array: Array


class Call:
    """One use of an operator. `None` leaves an optional input out."""

    def __init__(self, operator: str, *inputs: Value | None, **attributes: object) -> None:
        self.operator, self.inputs, self.attributes = operator, inputs, attributes


@dataclass(frozen=True)
class Output:
    """One of the `count` outputs of a call."""

    call: Call
    number: int
    count: int


@dataclass(frozen=True)
class Subgraph:
    """An attribute. It may also read the values around it."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


Value: TypeAlias = Tensor | Initializer | Call | Output


def int64s(name: str, numbers: Iterable[int]) -> Initializer:
    return Initializer(name, np.array(list(numbers), np.int64))


def number(value: float) -> Initializer:
    return Initializer("number", np.array(value, float))


def reshaped(x: Value, shape: Shape) -> Value:
    while isinstance(x, Tensor) and x.shape != shape and x.op == opset.Reshape():
        (x,) = x.inputs
    if isinstance(x, Tensor) and x.shape == shape:
        return x
    return Call("Reshape", x, int64s("shape", (0, *shape)))  # 0 keeps the batch axis as it is


def with_batch(axes: Iterable[int]) -> list[int]:
    return [axis + 1 for axis in axes]
