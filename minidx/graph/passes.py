"""Rewrites of whole programs."""

from collections.abc import Hashable

from minidx.graph import opset
from minidx.graph.program import PER_STEP, Program, scalar_place, stored
from minidx.graph.tensor import Tensor

CLOCK = "clock"
"""The arena of the scalars that the trainer knows before a step runs, such as the step's number.
It exists only in graphs: `hoist_scalars` removes it."""


def clock(name: str) -> Tensor:
    return stored(scalar_place(CLOCK, name))


def merge_duplicates(program: Program) -> Program:
    """Compute each distinct value once."""
    seen: dict[Hashable, Tensor] = {}

    def first_of_its_kind(_: Tensor, node: Tensor) -> Tensor:
        key = (node.op, node.inputs, node.shape, node.batched, node.is_index)
        return seen.setdefault(key, node)

    return program.rewritten(first_of_its_kind)


def hoist_scalars(program: Program) -> tuple[Program, list[Tensor]]:
    """Replace what depends only on constants and the clock by columns of the per-step table.

    Schedules and bias corrections are then computed in float64 whatever the model's dtype, and
    the program no longer holds hyper-parameters, so a sweep over them compiles once. Gives the new
    program and the expression of each column.
    """
    nodes = program.nodes()
    early: set[Tensor] = set()
    for node in nodes:
        match node.op:
            case opset.Constant() | opset.Elementwise() | opset.Stored(arena="clock"):
                if node.shape == () and not node.batched and early.issuperset(node.inputs):
                    early.add(node)
    used = set(program.writes.values())
    for node in reversed(nodes):
        # The table holds floats, so an index that a late node needs is computed late too.
        if node not in early or (node.is_index and node in used):
            early.discard(node)
            used.update(node.inputs)
    columns: list[Tensor] = []

    def column_for(original: Tensor, node: Tensor) -> Tensor:
        is_structural = isinstance(node.op, opset.Constant) and node.op.value in (0, 1)
        if original not in early or original not in used or is_structural:
            return node
        columns.append(original)
        return stored(scalar_place(PER_STEP, f"column {len(columns) - 1}", len(columns) - 1))

    return program.rewritten(column_for), columns
