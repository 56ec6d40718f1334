"""The layer that runs an imported graph."""

from collections import ChainMap
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from minidx import ops
from minidx.compiler.graph.tensor import Tensor, as_float
from minidx.config import cached_property
from minidx.config.rules import Count
from minidx.errors import ConfigError, ShapeError
from minidx.gradients import GradClass, Gradients
from minidx.importing.graph import Graph, Port, Weight
from minidx.importing.unit_axes import reshaped
from minidx.layers.base import Layer, Output
from minidx.layers.initial import Pretrained
from minidx.layers.mismatch import mismatch
from minidx.layers.scope import Scope
from minidx.serialization import limits
from minidx.shapes import AnyShape, NestedShape, common_shape, show


def _shape(ports: tuple[Port, ...]) -> NestedShape:
    return ports[0].shape if len(ports) == 1 else tuple(port.shape for port in ports)


class OnnxGraph(Layer[AnyShape, AnyShape, Gradients]):
    """The net of a model from `from_onnx`. Its weights start as those of the file that it is from.

    Args:
        graph: The operators.
        opset: The version of their definitions.
        weights: The parameters and statistics, which the graph reads by name.
        inputs: The shapes of the graph's inputs.
        outputs: The shapes of its outputs.
    """

    graph: Graph
    opset: Count
    weights: tuple[Weight, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    _always_tuple: ClassVar[bool] = True
    _takes_tuples: ClassVar[bool] = True

    def _check(self) -> None:
        from minidx.importing.interpreter import unsupported  # `import minidx` needs no operators

        if (count := sum(1 for _ in self.graph.walk())) > limits.LAYERS:
            raise ConfigError(f"the graph has {count:,} nodes, and the limit is {limits.LAYERS:,}")
        if lacking := sorted(set(unsupported(self.graph))):
            raise ConfigError("minidx doesn't support\n" + "\n".join(f"  {x}" for x in lacking))
        if unknown := set(self.graph.captured) - {weight.name for weight in self.weights}:
            raise ConfigError(f"the graph reads {min(unknown)!r}, which nothing defines")
        if not self.inputs or len(self.inputs) != len(self.graph.inputs) or not self.graph.outputs:
            raise ConfigError("the graph needs one or more inputs and outputs, each with a shape")

    @cached_property
    def starts(self) -> dict[str, Pretrained]:
        """The initial values of the weights. They are not part of the JSON."""
        return {weight.name: Pretrained(weight.name) for weight in self.weights}

    def input_shape(self) -> NestedShape:
        return _shape(self.inputs)

    def output_shape(self, shape: NestedShape | None) -> NestedShape:
        try:
            common_shape(shape, self.input_shape())
        except ShapeError:
            raise mismatch(self, shape or (), f"takes shape {show(self.input_shape())}") from None
        return _shape(self.outputs)

    def results(self, x: Any, scope: Scope) -> list[tuple[Tensor, np.dtype[Any]]]:
        """The graph's outputs, each with all its axes."""
        from minidx.importing.interpreter import FLOAT, Interpreter
        from minidx.importing.table import Typed, as_tensor

        weights = ChainMap[str, Typed]()
        for weight in self.weights:
            declared = weight.name, weight.shape, self.starts[weight.name]
            if weight.role == "statistic":
                weights[weight.name] = scope.statistic(*declared), FLOAT
            else:
                grad_class = GradClass.BIAS if weight.role == "bias" else None
                weights[weight.name] = scope.parameter(*declared, grad_class), FLOAT
        inputs: list[Typed] = [
            (ops.reshape(own, (1,) * port.drops_axis + port.shape), np.dtype(port.dtype))
            for own, port in zip(x if isinstance(x, tuple) else (x,), self.inputs, strict=True)
        ]
        found = Interpreter(self.opset, scope).run(weights, self.graph, inputs)
        return [(as_tensor(y), dtype) for y, dtype in found]

    def forward(self, x: Any, scope: Scope) -> Output:
        pairs = zip(self.results(x, scope), self.outputs, strict=False)
        ys = tuple(ops.splat(as_float(reshaped(y, port.shape))) for (y, _), port in pairs)
        return ys if len(ys) > 1 else ys[0]

    def _written_arguments(self) -> Iterator[tuple[str, object]]:
        yield "inputs=", self.graph.inputs
        yield "outputs=", self.graph.outputs
