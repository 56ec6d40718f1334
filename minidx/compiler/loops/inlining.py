"""Deciding which values are materialized in a buffer. The others are inlined into their reader."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from minidx.compiler.graph import opset
from minidx.compiler.graph.program import Program
from minidx.compiler.graph.tensor import Tensor
from minidx.shapes import Shape

# Bounds the recursion that builds an expression. Fusion joins the pieces again.
_MAX_DEPTH = 48

_ALWAYS_MATERIALIZED = (
    opset.Reduce
    | opset.Contract
    | opset.Gather
    | opset.Scatter
    | opset.Fold
    | opset.Pad
    | opset.Concat
    | opset.Scan
)


# The layout of these is fixed elsewhere.
_FIXED_LAYOUT = opset.Stored | opset.Scatter | opset.Position | opset.Argument | opset.History


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def regroups(node: Tensor) -> bool:
    """Whether `node` is a reshape that does more than add or drop axes of size 1."""
    is_reshape = isinstance(node.op, opset.Reshape)
    return is_reshape and squeezed(node.shape) != squeezed(node.inputs[0].shape)


def is_alias(node: Tensor) -> bool:
    """Whether each element of `node` is just some element of its operand."""
    if isinstance(node.op, opset.Elementwise):
        return node.op.function in ("copy", "detach")
    return isinstance(node.op, opset.View | opset.Reshape | opset.Indices)


@dataclass
class _Demand:
    """How a value is read. Each of `readers` is a loop, with the view that it reads through."""

    readers: set[tuple[Hashable, Tensor | None]] = field(default_factory=set)
    repeatedly: bool = False
    depth: int = 0


@dataclass
class Materialized:
    """The nodes that get a buffer, and those among them whose buffer must be row-major."""

    nodes: set[Tensor] = field(default_factory=set)
    row_major: set[Tensor] = field(default_factory=set)


def _rereads(node: Tensor, operand: Tensor) -> bool:
    """Whether computing `node` reads elements of `operand` more than once."""
    if isinstance(node.op, opset.Elementwise | opset.View):
        grows = math.prod(node.shape) > math.prod(operand.shape)
        return grows or node.batched != operand.batched
    return isinstance(
        node.op, opset.Contract | opset.Gather | opset.Scatter | opset.Put | opset.Scan
    )


def _can_be_guarded(node: Tensor) -> bool:
    """Whether `node` is padding, whose inside is plain loads."""
    source = node.inputs[0]
    while is_alias(source):
        source = source.inputs[0]
    return isinstance(node.op, opset.Pad) and not isinstance(source.op, opset.Pad)


def choose_materialized(program: Program, *, has_guards: bool) -> Materialized:
    kept = Materialized()
    demands: defaultdict[Tensor, _Demand] = defaultdict(_Demand)
    for target, node in (*program.results.items(), *program.writes.items()):
        demands[node].readers.add((target, None))
    for node in reversed(program.nodes()):
        demand = demands[node]
        computes = isinstance(node.op, opset.Elementwise) and not is_alias(node)
        is_shared = len(demand.readers) > 1 or demand.repeatedly
        is_guarded = has_guards and bool(node.inputs) and _can_be_guarded(node)
        if node.inputs and (
            (isinstance(node.op, _ALWAYS_MATERIALIZED) and not is_guarded)
            or (computes and (is_shared or node.dtype in ("q8", "q16")))
            or demand.depth > _MAX_DEPTH
        ):
            kept.nodes.add(node)
        if regroups(node):
            # Only row-major memory can be regrouped in place. Anything else is copied.
            (source,) = node.inputs
            is_placed = isinstance(source.op, _FIXED_LAYOUT)
            if not isinstance(source.op, opset.Feed | opset.ConstantArray):
                kept.nodes.add(node if is_placed else source)
                kept.row_major.add(node if is_placed else source)
        if node in kept.nodes:
            demand = _Demand({(node, None)})
        for index, operand in enumerate(node.inputs):
            readers = demand.readers
            if isinstance(node.op, opset.Concat):
                readers = {((node, index), None)}
            elif isinstance(node.op, opset.View):
                readers = {(loop, node) for loop, _ in readers}
            wanted = demands[operand]
            wanted.readers |= readers
            wanted.repeatedly |= demand.repeatedly or is_guarded or _rereads(node, operand)
            wanted.depth = max(wanted.depth, demand.depth + 1)
    return kept
