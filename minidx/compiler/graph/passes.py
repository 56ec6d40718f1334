"""Rewrites of whole programs."""

from dataclasses import replace

from minidx.compiler.graph import opset
from minidx.compiler.graph.program import PER_STEP, Program, scalar_place, stored
from minidx.compiler.graph.tensor import Tensor, elementwise

CLOCK = "clock"
"""The arena of the scalars that the trainer knows before a step runs, such as the step's number.
It exists only in graphs: `hoist_scalars` removes it."""


def clock(name: str) -> Tensor:
    return stored(scalar_place(CLOCK, name))


_ROUND = opset.Elementwise("round_bfloat16")


def rounded(x: Tensor) -> Tensor:
    """`x` to the precision of bfloat16. A view is rounded at its source, and so stays a view."""
    if isinstance(x.op, opset.View | opset.Reshape | opset.Pad):
        return replace(x, inputs=(rounded(x.inputs[0]),))
    return x if x.op == _ROUND else elementwise(_ROUND.function, x)


def round_factors(program: Program) -> Program:
    """Round the operands of every matrix product and convolution to bfloat16."""

    def with_rounded_factors(_: Tensor, node: Tensor) -> Tensor:
        if not isinstance(node.op, opset.Contract):
            return node
        return replace(node, inputs=tuple(map(rounded, node.inputs)))

    return program.rewritten(with_rounded_factors)


def hoist_scalars(program: Program) -> tuple[Program, list[Tensor]]:
    """Hoist scalars that depend only on constants and the clock into the per-step table.

    Schedules and bias corrections are then computed in float64 whatever the model's dtype. The
    program holds no hyper-parameters, so a sweep over them compiles once. Returns the new program
    and the expression for each column of the table.
    """
    nodes = program.nodes()
    hoistable: set[Tensor] = set()
    for node in nodes:
        is_clock = isinstance(node.op, opset.Stored) and node.op.arena == CLOCK
        may_be_hoisted = is_clock or isinstance(node.op, opset.Constant | opset.Elementwise)
        if (
            may_be_hoisted
            and not node.shape
            and not node.batched
            and hoistable.issuperset(node.inputs)
        ):
            hoistable.add(node)
    used = set(program.writes.values())
    for node in reversed(nodes):
        # The table holds floats, so an index that the program itself uses can't be hoisted.
        if node not in hoistable or (node.dtype == "int32" and node in used):
            hoistable.discard(node)
            used.update(node.inputs)
    columns: list[Tensor] = []

    def column_for(original: Tensor, node: Tensor) -> Tensor:
        is_structural = isinstance(node.op, opset.Constant) and node.op.value in (0, 1)
        if original not in hoistable or original not in used or is_structural:
            return node
        columns.append(original)
        return stored(scalar_place(PER_STEP, f"column {len(columns) - 1}", len(columns) - 1))

    return program.rewritten(column_for), columns
