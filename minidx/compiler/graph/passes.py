"""Rewrites of whole programs."""

import itertools
from collections import defaultdict
from dataclasses import replace

from minidx.compiler.graph import opset
from minidx.compiler.graph.program import PER_STEP, Program, scalar_place, stored
from minidx.compiler.graph.tensor import Tensor, elementwise

CLOCK = "clock"
"""The prefix of the arenas of scalars that are known before a step runs, such as its number. They
exist only in graphs: `hoist_scalars` removes them."""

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


def hoist_scalars(program: Program) -> tuple[Program, dict[str, list[Tensor]]]:
    """Hoist scalars that depend only on constants and one clock into the per-step table.

    Schedules and bias corrections are then computed in float64 whatever the model's dtype. The
    program holds no hyper-parameters, so a sweep over them compiles once. Returns the new program
    and the expression for each column of the table, grouped by clock. Constants have the clock "".
    """
    nodes = program.nodes()
    hoistable: dict[Tensor, str] = {}
    for node in (node for node in nodes if not node.shape and not node.batched):
        if isinstance(node.op, opset.Stored) and node.op.arena.startswith(CLOCK):
            hoistable[node] = node.op.arena
        elif isinstance(node.op, opset.Constant | opset.Elementwise):
            clocks = {hoistable.get(x) for x in node.inputs} - {""}
            if len(clocks) < 2 and (clock := next(iter(clocks), "")) is not None:
                hoistable[node] = clock
    used = set(program.writes.values())
    for node in reversed(nodes):
        # The table holds floats, so an integer that the program itself uses can't be hoisted.
        if node not in hoistable or (node.dtype == "int32" and node in used):
            hoistable.pop(node, None)
            used.update(node.inputs)
    columns = defaultdict(list)
    for node, clock in hoistable.items():
        is_structural = isinstance(node.op, opset.Constant) and node.op.value in (0, 1)
        if node in used and not is_structural:
            columns[clock].append(node)
    reads = {
        node: stored(scalar_place(PER_STEP, f"column {k}", k))
        for k, node in enumerate(itertools.chain(*columns.values()))
    }
    return program.rewritten(lambda old, node: reads.get(old, node)), dict(columns)
