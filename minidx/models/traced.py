"""A net traced for one input shape: its graphs, its variables and where they are stored."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from minidx.compiler.backends.numpy import evaluate
from minidx.compiler.graph import opset
from minidx.compiler.graph.program import feeds
from minidx.compiler.graph.tensor import Tensor, Value, as_float, topological, transposition
from minidx.compiler.precision import Precision, arithmetic
from minidx.compiler.storage import Slot, lay_out
from minidx.config import cached_property
from minidx.errors import ConfigError, ShapeError
from minidx.gradients import (
    Gradients,
    Path,
)
from minidx.layers.scope import (
    PARAMS,
    STATISTICS,
    Scope,
    Structure,
    Trace,
    Traceable,
    Variable,
    Visit,
)
from minidx.models.arrays import ArraySpec, Signature
from minidx.models.layout import Layout, layout_of
from minidx.shapes import Array, NestedShape, Shape, is_known, show
from minidx.shapes.nested import array_shapes, leaves, map_leaves, shape_of

INPUT, OUTPUT = "x", "output"


@dataclass(frozen=True)
class Pass:
    """The graph of one mode, training or inference."""

    input: Value
    output: Value
    trace: Trace
    structure: Structure

    def endings(self, value: Value) -> list[Visit]:
        """The layer that makes `value`, and the containers that end with it."""
        return [visit for visit in self.trace.visits if visit.output is value]

    @cached_property
    def units(self) -> list[tuple[Visit, Path]]:
        """Each use of a layer such as `Unstandardize`, with the path to its first array in the
        output."""
        places = dict(zip(leaves(self.output), _paths(self.output), strict=True))
        stating = [visit for visit in self.trace.visits if visit.units]
        for visit in stating:
            if not places.keys() >= set(leaves(visit.output)):
                raise ConfigError(f"layer {visit.name}, {visit.layer!r}, must be the net's last")
        return [(visit, places[leaves(visit.output)[0]]) for visit in stating]


def _paths(value: Value) -> list[Path]:
    if not isinstance(value, tuple):
        return [()]
    return [(k, *path) for k, member in enumerate(value) for path in _paths(member)]


@dataclass(frozen=True)
class TracedNet:
    """`prefix` starts the names of all variables, if the net is a member of a larger one.

    `index_inputs` names the input arrays that reach a layer as indices.
    """

    net: Traceable
    input_shape: NestedShape
    precision: Precision = "float32"
    index_inputs: frozenset[str] = frozenset()
    slots: Mapping[str, Slot] | None = None
    prefix: str = ""

    @classmethod
    def of(
        cls,
        net: Traceable,
        input_shape: NestedShape | None = None,
        precision: Precision = "float32",
    ) -> TracedNet:
        """Trace `net` and lay its variables out. Nothing of the variables' size is allocated."""
        shape = net.input_shape() if input_shape is None else input_shape
        if not is_known(shape):
            stated = "unknown" if shape is None else show(shape)
            raise ShapeError(
                f"the input shape of {net!r} is {stated}; declare it first, as in "
                "`Input(time, features) >> ...` for a sequence, or "
                "`Input(channels, height, width) >> ...` for an image"
            )
        net._shape_after(shape)
        draft = cls(net, shape, precision)._with_input_kind()
        return replace(draft, slots=draft._lay_out(arithmetic(precision).itemsize))

    def member(self, name: str, layer: Traceable) -> TracedNet:
        """The traced net of an inner layer, on the same variables."""
        prefix = f"{self.prefix}{name}." if name else self.prefix
        visits = reversed(self.inference.trace.visits)
        visit = next(v for v in visits if v.name == prefix.removesuffix(".") and v.layer is layer)
        inner = TracedNet(
            layer, shape_of(visit.input), self.precision, slots=self.slots, prefix=prefix
        )
        return inner._with_input_kind()

    def derived(self, net: Traceable, input_shape: NestedShape) -> TracedNet:
        """Another net on the same variables."""
        traced = replace(self, net=net, input_shape=input_shape, index_inputs=frozenset())
        return traced._with_input_kind()

    def _with_input_kind(self) -> TracedNet:
        sources = topological(self._index_nodes(self.inference))
        names = frozenset(node.op.name for node in sources if isinstance(node.op, opset.Feed))
        return replace(self, index_inputs=names) if names else self

    def _lay_out(self, itemsize: int) -> dict[str, Slot]:
        variables = self.inference.trace.variables
        tables = {
            place.name: transposition(node.inputs[0]) is None
            for node in topological(leaves(self.inference.output))
            if isinstance(node.op, opset.Gather)
            for source in topological([node.inputs[0]])
            if isinstance(place := source.op, opset.Stored)
        }
        tables |= {name: False for name, variable in variables.items() if variable.is_sparse}
        slots: dict[str, Slot] = {}
        for arena in (PARAMS, STATISTICS):
            shapes = {n: v.tensor.shape for n, v in variables.items() if v.place.arena == arena}
            slots |= lay_out(shapes, itemsize, tables)
        return slots

    def _pass(self, *, training: bool) -> Pass:
        x = feeds(INPUT, self.input_shape, self.index_inputs)
        trace = Trace(self.slots, is_bfloat16=self.precision == "bfloat16")
        scope = Scope(training, trace)
        output = scope.layer(self.prefix.removesuffix("."), self.net, x)
        if any(leaf.dtype == "int32" for leaf in leaves(output)):
            output = map_leaves(as_float, output)
        found = Pass(x, output, trace, scope._members[0])
        _ = found.units  # raises if a layer such as Unstandardize is not last
        return found

    @cached_property
    def inference(self) -> Pass:
        return self._pass(training=False)

    @cached_property
    def training(self) -> Pass:
        return self._pass(training=True)

    @cached_property
    def signature(self) -> Signature:
        dtype = arithmetic(self.precision)
        takes, gives = (
            array_shapes(INPUT, self.input_shape),
            array_shapes(OUTPUT, self.output_shape),
        )
        inputs = {name: ArraySpec.finite(name, shape, dtype) for name, shape in takes.items()}
        if self.index_inputs:
            inputs |= self._index_specs({name: takes[name] for name in self.index_inputs})
        outputs = (ArraySpec.finite(name, shape, dtype) for name, shape in gives.items())
        return Signature(tuple(inputs.values()), tuple(outputs))

    @cached_property
    def output_shape(self) -> NestedShape:
        return shape_of(self.inference.output)

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """Parameters and statistics by their names in the state dict."""
        declared = self.inference.trace.variables
        return {name.removeprefix(self.prefix): variable for name, variable in declared.items()}

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(v.tensor.shape) for v in self.inference.trace.parameters)

    @staticmethod
    def _index_nodes(found: Pass) -> list[Tensor]:
        """The nodes that read indices, even in layers whose output is unused."""
        outputs = [output for visit in found.trace.visits for output in leaves(visit.output)]
        return [node for node in topological(outputs) if isinstance(node.op, opset.Indices)]

    def _index_specs(self, shapes: Mapping[str, Shape]) -> dict[str, ArraySpec]:
        """Each input element gets the narrowest index range of the ops that read it."""
        lows, highs = ({n: np.full(s, end) for n, s in shapes.items()} for end in (-np.inf, np.inf))
        selections = opset.Feed | opset.View | opset.Reshape | opset.Indices
        for node in self._index_nodes(self.inference) + self._index_nodes(self.training):
            chain = topological([node])
            if node.inputs[0].dtype == "float" or not all(
                isinstance(n.op, selections) for n in chain
            ):
                raise ConfigError(
                    "a layer that takes indices reads them from the net's input, so only Slice, "
                    "Flatten, Reshape and layers that pass a tuple's members on may come before it"
                )
            source, op = chain[0].op, node.op
            assert isinstance(source, opset.Feed) and isinstance(op, opset.Indices)
            places = np.arange(lows[source.name].size).reshape(chain[0].shape)
            arrays: dict[opset.Op, Array] = {source: places}
            read = evaluate(chain, arrays.__getitem__, 1, np.dtype(float))[node]
            np.maximum.at(lows[source.name].reshape(-1), read, op.lowest)
            np.minimum.at(highs[source.name].reshape(-1), read, op.limit - 1)
        return {name: ArraySpec.indices(name, lows[name], highs[name]) for name in shapes}

    @cached_property
    def layout(self) -> tuple[slice, Layout]:
        return layout_of(self.inference.structure)

    def tree(self, flat: Array) -> Gradients:
        """The net's container, as views onto `flat`, which is laid out as the parameters are."""
        stretch, layout = self.layout
        return layout(flat[stretch])
