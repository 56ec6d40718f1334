"""Running a graph on tensors. What depends only on shapes and constants is evaluated at once."""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidx.compiler.backends.numpy import NO_MEMORY, evaluate
from minidx.compiler.graph.origins import within
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.graph.traversal import topological
from minidx.errors import ConfigError, MinidxError
from minidx.importing.graph import Graph, Node
from minidx.importing.operators import OPERATORS
from minidx.importing.table import Context, Typed, Value, converted
from minidx.layers.scope import Scope

# Loops that can't be compiled as loops are unrolled, so a small graph may ask for many nodes.
_MOST_NODES = 100_000
# A larger constant is left to the compiled code.
_MOST_FOLDED = 1 << 18
# Files write "to the end" as the largest int64, which a float64 would round out of range.
_FAR = 1 << 62

FLOAT = np.dtype(np.float32)


def unsupported(graph: Graph) -> Iterator[str]:
    nodes, read = graph.needed_for(graph.outputs)
    for node in nodes:
        found = OPERATORS.get(node.operator)
        yield from found.lacks(node, read) if found else [node.operator]
        for inner in node.graphs:
            yield from unsupported(inner)


def _folded(y: Value, dtype: np.dtype[Any]) -> Value:
    if isinstance(y, Tensor):
        nodes = topological([y])
        if max(math.prod(node.shape) for node in nodes) > _MOST_FOLDED:
            return y
        y = evaluate(nodes, NO_MEMORY, 1, np.dtype(float))[y][0]
    with np.errstate(all="ignore"):
        return np.asarray(np.clip(y, -_FAR, _FAR) if dtype.kind == "i" else y, dtype)


@dataclass
class Interpreter:
    opset: int
    scope: Scope
    _count: int = 0

    def run(
        self, outer: ChainMap[str, Typed], graph: Graph, inputs: Sequence[Typed]
    ) -> list[Typed]:
        arrays = {each.name: each.array() for each in graph.arrays}
        fixed = {name: (array, array.dtype) for name, array in arrays.items()}
        values = outer.new_child({**fixed, **dict(zip(graph.inputs, inputs, strict=True))})
        is_outermost = len(outer.maps) == 1
        self._spend()
        for node in graph.needed_for(graph.outputs)[0]:
            self._spend()
            try:
                with within(place=str(node), is_tame=False):
                    values.update(zip(node.outputs, self._node(node, values), strict=False))
            except (MinidxError, ValueError, TypeError, LookupError, ArithmeticError) as error:
                raise ConfigError(f"in {node}: {error}") from error
            name = node.outputs[0]
            if is_outermost and isinstance(y := values[name][0], Tensor) and y.batched:
                self.scope.tap(name, y)
        return [values[name] for name in graph.outputs]

    def _spend(self) -> None:
        self._count += 1
        if self._count > _MOST_NODES:
            raise ConfigError(f"with its loops, the graph runs over {_MOST_NODES:,} operators")

    def _node(self, node: Node, values: ChainMap[str, Typed]) -> list[Typed]:
        operator = OPERATORS[node.operator]
        parameters = operator.signature.parameters
        given = [values[name] if name else (None, FLOAT) for name in node.inputs]
        takes = [dtype for _, dtype in given]
        run = functools.partial(self.run, values)
        at = Context(self.opset, self.scope, run, takes, takes[:1] * len(node.outputs))
        named: dict[str, Any] = dict(node.attributes)
        named |= {each.name: each.array() for each in node.arrays}
        named |= {graph.name: graph for graph in node.graphs}
        named = {name: converted(parameters[name], value) for name, value in named.items()}
        inputs = []
        for place, (x, _) in enumerate(given):
            if (parameter := operator.parameter(place)) is None:
                raise ConfigError(f"it has {len(given)} inputs, which is too many")
            inputs.append(converted(parameter, x))
        if "at" in parameters:
            named["at"] = at
        found = operator.function(*inputs, **named)
        outputs = [*found] if isinstance(found, Sequence) else [found]
        # An operator with a subgraph may also read what is around it.
        is_fixed = not node.graphs and not any(isinstance(x, Tensor) for x, _ in given)
        return [
            (_folded(y, dtype) if is_fixed or not isinstance(y, Tensor) else y, dtype)
            for y, dtype in zip(outputs, at.gives, strict=False)
        ]
