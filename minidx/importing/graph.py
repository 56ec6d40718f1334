"""An ONNX graph as data, which has JSON and needs no `onnx` package."""

from __future__ import annotations

import base64
import graphlib
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, TypeAlias

import numpy as np

from minidx.config import cached_property, new_option
from minidx.config.rules import SHAPE
from minidx.errors import ConfigError
from minidx.serialization.fields import Section
from minidx.shapes import Array, Shape

# fmt: off
ElementType: TypeAlias = Literal[
    "float32", "float64", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32",
    "uint64",
]
ELEMENT_TYPES: dict[int, ElementType] = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
    9: "bool", 11: "float64", 12: "uint32", 13: "uint64",
}
"""By their numbers in ONNX's `TensorProto`."""
# fmt: on

Attribute: TypeAlias = int | float | str | tuple[int | float | str, ...]


class Fixed(Section):
    """An array that is part of the graph. `data` is its little-endian bytes, in base64."""

    name: str
    dtype: ElementType
    shape: tuple[int, ...]
    data: str

    @classmethod
    def of(cls, name: str, array: Array) -> Fixed:
        data = base64.b64encode(array.astype(array.dtype.newbyteorder("<")).tobytes()).decode()
        fields = {"name": name, "dtype": array.dtype.name, "shape": array.shape, "data": data}
        return cls._from_fields(fields)

    def _check(self) -> None:
        self.array()

    def array(self) -> Array:
        try:
            data = base64.b64decode(self.data, validate=True)
            return np.frombuffer(data, np.dtype(self.dtype).newbyteorder("<")).reshape(self.shape)
        except ValueError as error:
            raise ConfigError(f"the data of {self.name!r} is damaged: {error}") from error


class Node(Section):
    """An input that is left out has the name "". `arrays` and `graphs` are attributes too."""

    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: tuple[tuple[str, Attribute], ...] = new_option(default=())
    arrays: tuple[Fixed, ...] = new_option(default=())
    graphs: tuple[Graph, ...] = new_option(default=())

    def __str__(self) -> str:
        return f"the {self.operator} that gives {next(filter(None, self.outputs), '')!r}"

    @cached_property
    def reads(self) -> list[str]:
        return [*filter(None, self.inputs), *(name for g in self.graphs for name in g.captured)]


class Graph(Section):
    """It may read the values of the graphs around it."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    arrays: tuple[Fixed, ...]

    def _check(self) -> None:
        _ = self._in_order

    @cached_property
    def _in_order(self) -> list[Node]:
        makers = {name: k for k, node in enumerate(self.nodes) for name in node.outputs if name}
        needs = {k: [makers[x] for x in n.reads if x in makers] for k, n in enumerate(self.nodes)}
        try:
            return [self.nodes[k] for k in graphlib.TopologicalSorter(needs).static_order()]
        except graphlib.CycleError as error:
            node = self.nodes[error.args[1][0]]
            raise ConfigError(f"the graph has a cycle: {node} needs its own result") from None

    def needed_for(self, names: Iterable[str]) -> tuple[list[Node], set[str]]:
        """The nodes that compute these values, in running order, and all values that they read."""
        nodes, read = [], set(names)
        for node in reversed(self._in_order):
            if not read.isdisjoint(node.outputs):
                nodes.append(node)
                read.update(node.reads)
        return nodes[::-1], read

    @cached_property
    def captured(self) -> list[str]:
        """The names that it reads and doesn't define."""
        nodes, read = self.needed_for(self.outputs)
        made = (name for node in nodes for name in node.outputs)
        return sorted(read - {*self.inputs, *made, *(array.name for array in self.arrays)})

    def walk(self) -> Iterator[Node]:
        """Every node that an output needs, with those of the graphs inside."""
        for node in self.needed_for(self.outputs)[0]:
            yield node
            for graph in node.graphs:
                yield from graph.walk()


class Weight(Section):
    """An array of the model's state dict."""

    name: str
    shape: Annotated[Shape, SHAPE]
    role: Literal["weight", "bias", "statistic"]


class Port(Section):
    """An input or output. If it `drops_axis`, the graph has it with a first axis of size 1."""

    shape: Annotated[Shape, SHAPE]
    dtype: ElementType
    drops_axis: bool
