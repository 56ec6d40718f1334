"""Rewriting a frozen graph in fixed point, node by node."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from minidx.compiler.graph import opset
from minidx.compiler.graph.folding import compacted
from minidx.compiler.graph.scans import ScanBuilder
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.graph.traversal import with_inputs
from minidx.compiler.precision import FixedPoint
from minidx.errors import ConfigError
from minidx.export import patterns
from minidx.export.graph import ExportGraph
from minidx.export.integers import weights
from minidx.export.integers.calibration import observed, without_outliers
from minidx.export.integers.fixed_point import LIMITS, Grid, Rounder, Sum, Term, holding, integer
from minidx.export.integers.functions import Table, tabulated
from minidx.export.integers.grids import HEADROOM, Grids
from minidx.export.integers.moves import moved
from minidx.export.integers.plan import MOVES, Plan, is_linear, with_simpler_choices
from minidx.export.integers.weights import Matrices
from minidx.layers.trace import Visit
from minidx.shapes import Array

# A table's error, in its steps: about as much as the weights' rounding brings.
_TOLERANCES = {"int8": 8, "int16": 1}
_MOST_SAMPLED = 1 << 22


@dataclass(frozen=True)
class Quantized:
    """`limits` has a sentence for each product."""

    net: ExportGraph
    limits: tuple[str, ...]
    float_layers: tuple[str, ...]


def quantized(
    net: ExportGraph, integers: str, activations: FixedPoint, rows: Mapping[str, Array]
) -> Quantized:
    """`net` with weights of the type `integers`, calibrated on the checked `rows`."""
    plan = Plan(with_simpler_choices(net))
    plan.choose()
    if plan.products.isdisjoint(plan.integers):
        raise ConfigError("the net has no learned matrix or convolution to store as integers")
    rows = without_outliers(plan.net, rows, plan.entries(), 8 if activations == "q8" else 50)
    holders = {node: plan.holders[node] for node in plan.nodes if node in plan.holders}
    grids = Grids(plan, observed(plan.net, rows, holders), integers == "int8")
    tables = {
        node: tabulated(f, _reach(grids, f.root), _reach(grids, node), _TOLERANCES[integers])
        for node, f in plan.functions.items()
        if node in plan.integers and not f.bounds()
    }
    plan.choose(node for node, table in tables.items() if table is None)
    return _Quantizer(grids, tables, integers, activations).result()


def _reach(grids: Grids, node: Tensor) -> float:
    seen = grids.range_of(node)
    return HEADROOM * max(float(np.abs([seen.low, seen.high]).max()) or 1, 1e-20)


class _Quantizer:
    """`_sums` has each integer node's value, and `_floats` each other node's new node."""

    def __init__(
        self,
        grids: Grids,
        tables: Mapping[Tensor, Table | None],
        integers: str,
        activations: FixedPoint,
    ) -> None:
        self._grids, self._plan, self._net = grids, grids.plan, grids.plan.net
        self._tables, self._integers, self._activations = tables, integers, activations
        self._sums: dict[Tensor, Sum] = {}
        self._floats: dict[Tensor, Tensor] = {}
        self._matrices: dict[tuple[opset.Op, opset.Op], tuple[Array, Array, Array]] = {}
        self._loops: dict[Tensor, ScanBuilder] = {}
        self._limits: list[str] = []
        self._origins: dict[Tensor, Visit] = {}

    def result(self) -> Quantized:
        plan, net = self._plan, self._net
        leads_to_integers = set[Tensor]()
        for node in reversed(plan.nodes):
            if node in plan.integers or node in leads_to_integers:
                leads_to_integers.update(plan.operands[node])
        for node in plan.nodes:
            if node in plan.integers and node in plan.steps:
                self._close(node)
            elif node in plan.integers and not isinstance(node.op, opset.History):
                value = self._sums[node] = self._sum(node)
                if self._is_stored(node) or len(value.terms) > 4:
                    self._sums[node] = value = self._narrow(node)
                self._note(node, *(term.integers for term in value.terms))
            elif node not in plan.integers and node not in plan.scan_of:
                self._keep(node, is_last=node not in leads_to_integers)
        outputs = {name: self._float(y, is_last=True) for name, y in net.outputs.items()}
        layers = dict.fromkeys(
            net.describe(x) for x in plan.nodes if x in self._floats and _computes(x)
        )
        new = replace(net, outputs=outputs, origins=self._origins)
        return Quantized(new, tuple(self._limits), tuple(layers))

    def _visit(self, node: Tensor) -> Visit | None:
        return self._net.origins.get(self._plan.scan_of.get(node, node))

    def _note(self, node: Tensor, *new: Tensor) -> None:
        stack, visit = list(new), self._visit(node)
        while visit and stack:
            if (x := stack.pop()) not in self._origins:
                self._origins[x] = visit
                stack += x.inputs

    def _rounder(self, node: Tensor) -> Rounder:
        visit = self._visit(node)
        return Rounder(self._net.constants, visit.name if visit else "")

    def _keep(self, node: Tensor, *, is_last: bool) -> None:
        for x in self._plan.parts_of(node):
            if x not in self._floats:
                inputs = tuple(self._float(y, is_last=is_last) for y in x.inputs)
                self._floats[x] = with_inputs(x, inputs)
                self._note(x, self._floats[x])

    def _float(self, node: Tensor, *, is_last: bool) -> Tensor:
        """The last integers have the activations' type, since the raw function gives them."""
        if node in self._floats or not node.batched:
            return self._floats.get(node, node)
        value = self._narrow(node, self._activations) if is_last else self._sums[node]
        self._note(node, found := self._rounder(node).to_float(value))
        return found

    def _is_stored(self, node: Tensor) -> bool:
        """Whether it must wait in memory for other loops. Sums are too wide for that."""
        plan, users = self._plan, self._plan.users[node]
        if not plan.integers.issuperset(users):
            return False
        others = {x for user in users for x in plan.operands[user]} & plan.integers
        waits = node not in plan.scan_of and not others <= self._sums.keys()
        return waits or len(users) + (node in plan.ends) > 1

    def _width(self, node: Tensor) -> FixedPoint:
        """A scan's errors add up, and a transposed convolution's parts may cancel."""
        is_part = any(isinstance(x.op, opset.Fold) for x in self._grids.readers(node))
        return "q16" if node in self._plan.scan_of or is_part else self._activations

    def _rounded(
        self,
        node: Tensor,
        value: Sum,
        dtype: FixedPoint,
        *,
        is_symmetric: bool = False,
        least: Array | float = 0,
        bounds: tuple[float, float] = (-math.inf, math.inf),
    ) -> Sum:
        """`value` on a grid that suits `node` and its readers."""
        free = self._grids.free_axes(node)
        axes = value.axes if free is None else value.axes & free
        least = np.maximum(least, value.worst * LIMITS[dtype] / 2**32)
        grid = self._grids.grid(
            node, dtype, axes, is_symmetric=is_symmetric, least=least, bounds=bounds
        )
        return self._rounder(node).rounded(value, grid, *bounds)

    def _value(self, node: Tensor) -> Sum:
        """Of any node. A float is converted."""
        if not node.batched:
            return Sum(node.shape, (), self._net.constants.of(node).astype(float))
        if patterns.function_of(node) == "copy" and not node.inputs[0].batched:
            return replace(self._value(node.inputs[0]), shape=node.shape)
        if node not in self._sums:
            grid = self._grids.grid(node, self._width(node), self._grids.free_axes(node) or ())
            self._sums[node] = self._rounder(node).from_float(self._floats[node], grid)
            self._note(node, self._sums[node].term.integers)
        return self._sums[node]

    def _narrow(self, node: Tensor, dtype: FixedPoint | None = None) -> Sum:
        """As one array of 8 or 16 bits, whose scale its readers can work with."""
        value, free = self._value(node), self._grids.free_axes(node)
        match value.terms:
            case [Term(x, scale)] if x.shape == node.shape and x.dtype in ("q8", "q16"):
                fits = (free is None or value.axes <= free) and (scale > 0).all()
                if fits and dtype in (None, x.dtype):
                    return value
        return self._rounded(node, value, dtype or self._width(node))

    def _symmetric(self, node: Tensor) -> Term:
        """With 0 as 0."""
        value = self._value(node)
        if len(value.terms) != 1 or value.offset.any() or value.term.bound > LIMITS["q16"]:
            value = self._rounded(node, value, "q16", is_symmetric=True)
        return value.term

    def _sum(self, node: Tensor) -> Sum:
        if node in self._plan.functions:
            return self._function(node)
        if is_linear(node):
            return self._linear(node)
        match node.op:
            case opset.Argument():
                return self._argument(node)
            case opset.Contract():
                return self._product(node, node.op)
            case opset.Gather():
                return self._sparse(node)
            case opset.Elementwise():
                a, b = map(self._symmetric, node.inputs)
                product = integer("mul", "q32", a.integers, b.integers)
                term = Term(product, a.scale * b.scale, a.bound * b.bound)
                return Sum(node.shape, (term,), np.zeros(()))
        return self._moved(node)

    def _moved(self, node: Tensor) -> Sum:
        x, *others = node.inputs
        common = self._width(node) if others else None  # joined arrays need one type
        parts = [self._narrow(part, common) for part in node.inputs]
        if (found := moved(node, parts)) is None:
            found = moved(node, [self._rounded(x, parts[0], self._width(x), is_symmetric=True)])
        assert found is not None
        return found

    def _linear(self, node: Tensor) -> Sum:
        a, *others = map(self._value, node.inputs)
        match patterns.function_of(node):
            case "add":
                return a + others[0]
            case "sub":
                return a + others[0] * -1
            case "neg":
                return a * -1
            case "mul":
                return a * others[0].offset if node.inputs[0].batched else others[0] * a.offset
            case "div":
                return a * (1 / others[0].offset)
        return replace(a, shape=node.shape)

    def _function(self, node: Tensor) -> Sum:
        f = self._plan.functions[node]
        value = self._value(f.root)
        if table := self._tables.get(node):
            x = self._rounder(node).rounded(value, table.takes).term.integers
            found = table.gives.of(table.of(x))
            is_gate = all(isinstance(x.op, opset.Elementwise) for x in self._plan.users[node])
            if is_gate or self._width(node) == "q16":
                return found
            return self._rounded(node, found, "q8")
        bounds = f.bounds() or (-math.inf, math.inf)
        # A unit that calibration seldom saw active may yet go as far as its input varies.
        seen = self._grids.range_of(f.root)
        least = (seen.high - seen.low) / 4
        return self._rounded(node, value, self._width(node), least=least, bounds=bounds)

    def _product(self, node: Tensor, op: opset.Contract) -> Sum:
        fixed, x = sorted(node.inputs, key=lambda operand: operand.batched)
        value, matrices, key = self._narrow(x), Matrices(node, op), (fixed.op, op)
        exact = matrices.of_weights(self._net.constants.of(fixed).astype(float))
        inputs = matrices.of_inputs(self._grids.range_of(x).sample, _MOST_SAMPLED)
        factor = 1.0
        if key in self._matrices:  # a shared matrix is stored once, for one pattern of scales
            *_, pattern = self._matrices[key]
            factor = float((value.term.scale / pattern).max())
            if not np.allclose(value.term.scale, pattern * factor, 1e-9, 0):
                grid = Grid(self._width(x), pattern * factor, value.offset)
                value = self._rounder(node).rounded(value, grid)
        integers, scale, bound = value.term
        steps, centers = (
            matrices.of_inputs(np.broadcast_to(a, (1, *x.shape)), 1) for a in (scale, value.offset)
        )
        if key not in self._matrices:
            whole, scales = weights.rounded(exact * steps, self._integers, inputs / steps)
            self._matrices[key] = whole, scales, scale
        whole, scales, _ = self._matrices[key]
        scales = scales * factor
        # The rounding of the weights then costs nothing on average.
        mean = inputs.mean(1, keepdims=True)
        offsets = (exact * mean).sum(-1) - scales * (whole * ((mean - centers) / steps)).sum(-1)
        stored = self._stored(fixed, matrices.as_weights(whole))
        worst = bound * int(np.abs(whole).sum(-1, dtype=np.int64).max())
        operands = tuple(integers if operand is x else stored for operand in node.inputs)
        sums = replace(node, inputs=operands, dtype=holding(worst))
        self._add_limit(node, worst, abs(scale) * bound)
        return Term(sums, matrices.as_outputs(scales), worst).plus(matrices.as_outputs(offsets))

    def _stored(self, fixed: Tensor, whole: Array) -> Tensor:
        return self._net.constants.add(f"{self._net.constants.name(fixed)}.q", whole)

    def _sparse(self, node: Tensor) -> Sum:
        table, indices = node.inputs
        whole, scales = weights.rounded(self._net.constants.of(table).astype(float), self._integers)
        worst = indices.shape[-1] * int(np.abs(whole).max())
        inputs = self._stored(table, whole), self._floats[indices]
        self._add_limit(node, worst)
        return Term(replace(node, inputs=inputs, dtype=holding(worst)), scales, worst).plus(0.0)

    def _add_limit(self, node: Tensor, worst: int, reach: Array | None = None) -> None:
        layer, dtype = self._plan.describe(node), holding(worst)
        text = (
            f"{layer[0].upper()}{layer[1:]}: no input can overflow its sums, which reach at most "
            f"{worst:,} ({worst / LIMITS[dtype]:.1%} of int{dtype[1:]})."
        )
        if reach is not None:
            text += (
                f" Its inputs saturate {reach.min():.3g} to {reach.max():.3g} from their centers."
            )
        self._limits.append(text)

    def _argument(self, node: Tensor) -> Sum:
        scan, (outer,) = self._plan.scan_of[node], self._plan.operands[node]
        step = self._plan.steps[scan]
        loop = self._loops.setdefault(scan, ScanBuilder(step.body.op.length, step.body.op.reverse))
        if node in step.body.slices:
            value = self._narrow(outer)
            x, scale, bound = value.term
            scale, offset = (
                compacted(np.broadcast_to(a, outer.shape)[0]) for a in (scale, value.offset)
            )
            return Term(loop.slice(x), scale, bound).plus(offset)
        # The last update is no step's state, but must fit too.
        update = self._grids.range_of(step.updates[[*step.body.states].index(node)])
        least = HEADROOM * np.abs([update.low, update.high]).max()
        grid = self._grids.grid(node, "q16", (), is_symmetric=True, least=least)
        first = self._rounder(node).rounded(self._value(outer), grid)
        return grid.of(loop.state(first.term.integers))

    def _close(self, scan: Tensor) -> None:
        step, updates = self._plan.steps[scan], []
        for state, update in zip(step.body.states, step.updates, strict=True):
            grid = Grid("q16", self._sums[state].term.scale, np.zeros(()))
            self._sums[update] = self._rounder(update).rounded(self._value(update), grid)
            updates.append(self._sums[update].term.integers)
        kept = [*map(self._narrow, step.kept.values())]
        found = self._loops[scan].close(updates, [value.term.integers for value in kept])
        for history, value, x in zip(step.kept, kept, found, strict=True):
            self._sums[history] = value.term._replace(integers=x).plus(value.offset)
        self._note(scan, *found)


def _computes(node: Tensor) -> bool:
    return (
        node.dtype == "float"
        and not isinstance(node.op, MOVES | opset.Feed | opset.History)
        and patterns.function_of(node) != "copy"
    )
