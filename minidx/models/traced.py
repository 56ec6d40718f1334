"""A net traced for one input shape: its graphs, its variables and where they are stored."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from contextvars import Context
from dataclasses import dataclass, replace
from typing import NamedTuple

from minidx.compiler.graph import opset
from minidx.compiler.graph.program import feeds
from minidx.compiler.graph.tensor import Tensor, Value, as_float
from minidx.compiler.graph.traversal import topological
from minidx.compiler.loops.layouts import contiguous_axes
from minidx.compiler.precision import Precision, arithmetic
from minidx.compiler.storage import Slot, lay_out
from minidx.compiler.tracer import Units
from minidx.config import cached_property
from minidx.errors import ConfigError, ShapeError
from minidx.functions.arrays import ArraySpec, index_specs
from minidx.functions.layout import Layout, Member, layout_for
from minidx.gradients import (
    Gradients,
    Path,
)
from minidx.layers.scope import Scope, Traceable
from minidx.layers.trace import (
    PARAMS,
    STATISTICS,
    Moments,
    Structure,
    Trace,
    Variable,
    Visit,
    describe,
)
from minidx.models.derived import Derived
from minidx.models.units import units_of
from minidx.shapes import Array, NestedShape, is_known, show
from minidx.shapes.nested import array_shapes, leaves, map_leaves, shape_of

INPUT, OUTPUT = "x", "output"


class Signature(NamedTuple):
    """The input and output arrays of a net."""

    inputs: tuple[ArraySpec, ...]
    outputs: tuple[ArraySpec, ...]


@dataclass(frozen=True)
class Pass:
    """The graph of one mode, training or inference."""

    input: Value
    output: Value
    trace: Trace
    structure: Structure
    units: Mapping[Tensor, Units]

    @property
    def layer_outputs(self) -> list[Tensor]:
        return [output for visit in self.trace.visits for output in leaves(visit.output)]

    @cached_property
    def named(self) -> dict[str, Value]:
        """The taps, apart from those in the step of a scan. A name's second use ends in "#2"."""
        in_steps, found, uses = set[Tensor](), {}, Counter[str]()
        for node in topological(x for _, value in self.trace.taps for x in leaves(value)):
            if isinstance(node.op, opset.Argument) or not in_steps.isdisjoint(node.inputs):
                in_steps.add(node)
        for name, value in self.trace.taps:
            if in_steps.isdisjoint(leaves(value)):
                uses[name] += 1
                found[name if uses[name] == 1 else f"{name}#{uses[name]}"] = value
        return found

    def endings(self, value: Value) -> list[Visit]:
        """The layer that makes `value`, and the containers that end with it."""
        return [visit for visit in self.trace.visits if visit.output is value]

    @cached_property
    def unstandardized(self) -> list[tuple[Visit, Moments, Path]]:
        """Each use of `Unstandardize`, with its statistics and the path to its first output."""
        paths, found = dict(zip(leaves(self.output), _paths(self.output), strict=True)), []
        for visit in self.trace.visits:
            if visit.target_moments:
                if not paths.keys() >= set(outputs := leaves(visit.output)):
                    raise ConfigError(f"{describe(visit)}, must be the net's last")
                found.append((visit, visit.target_moments, paths[outputs[0]]))
        return found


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
        names = frozenset(index_specs(self.inference.layer_outputs))
        return replace(self, index_inputs=names) if names else self

    def _lay_out(self, itemsize: int) -> dict[str, Slot]:
        variables = self.inference.trace.variables
        contiguous = contiguous_axes(topological(leaves(self.inference.output)))
        contiguous |= {name: 1 for name, variable in variables.items() if variable.is_sparse}
        slots: dict[str, Slot] = {}
        for arena in (PARAMS, STATISTICS):
            shapes = {n: v.tensor.shape for n, v in variables.items() if v.place.arena == arena}
            slots |= lay_out(shapes, itemsize, contiguous)
        return slots

    def _pass(self, *, training: bool) -> Pass:
        x = feeds(INPUT, self.input_shape, self.index_inputs)
        trace = Trace(self.slots, is_bfloat16=self.precision == "bfloat16")
        scope = Scope(training, trace)
        # In a context of its own, since a compiled function may be the first to need this pass.
        output = Context().run(scope.layer, self.prefix.removesuffix("."), self.net, x)
        if any(leaf.dtype == "int32" for leaf in leaves(output)):
            output = map_leaves(as_float, output)
        units = units_of(output, trace, is_derived=isinstance(self.net, Derived))
        found = Pass(x, output, trace, scope._members[0], units)
        _ = found.unstandardized  # raises if that layer is not last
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
            inputs |= index_specs(self.inference.layer_outputs + self.training.layer_outputs)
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

    def slots_in(self, arena: str) -> dict[str, Slot]:
        places = (variable.place for variable in self.variables.values())
        return {place.name: place.slot for place in places if place.arena == arena}

    @cached_property
    def _layout(self) -> tuple[int, Layout]:
        """Where the parameters begin in their arena, and their layout from there."""
        start = min((slot.offset for slot in self.slots_in(PARAMS).values()), default=0)

        def member(v: Variable) -> Member:
            return Member(replace(v.place.slot, offset=v.place.slot.offset - start), v.grad_class)

        return start, layout_for(map_leaves(member, self.inference.structure))

    def tree(self, flat: Array) -> Gradients:
        """The net's container, as views onto `flat`, which is laid out as the parameters are."""
        start, layout = self._layout
        return layout.wrap(flat[start : start + layout.size])
