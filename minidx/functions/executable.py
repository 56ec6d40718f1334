"""A program, compiled. This is the one place where programs are bound to memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from minidx.compiler.backends.base import BoundProgram, Placement
from minidx.compiler.backends.numpy import tabulate
from minidx.compiler.graph.outer_products import factored
from minidx.compiler.graph.passes import hoist_scalars, round_factors
from minidx.compiler.graph.program import PER_STEP, REPORTED, Program
from minidx.compiler.graph.simplify import Simplifier
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.graph.traversal import work
from minidx.compiler.precision import numpy_dtype
from minidx.config import cached_property
from minidx.functions.diagnosis import located
from minidx.functions.rows import Rows
from minidx.shapes import Array

# A native call can't be interrupted. This much `work` takes tens of milliseconds on one core.
_WORK_A_CALL = 1_000_000_000
_LEAST_ROWS = 16


def fill(table: Array, columns: Sequence[Tensor], clock: Mapping[str, Array | float]) -> None:
    with np.errstate(over="ignore"):
        for index, column in enumerate(tabulate(columns, clock)):
            table[:, index] = column


class Bound(NamedTuple):
    run: BoundProgram
    per_step: Array
    first_row: memoryview
    reported: Array


class Executable:
    """For each clock, `columns` has its slice of the per-step table, and the expressions there."""

    def __init__(self, program: Program, placement: Placement) -> None:
        simplify = Simplifier()
        program = program.rewritten(lambda old, node: simplify(old, factored(node)))
        if placement.precision == "bfloat16":
            program = round_factors(program).rewritten(Simplifier())
        self.program, by_clock = hoist_scalars(program)
        self.columns: dict[str, tuple[slice, list[Tensor]]] = {}
        width, self._dtype = 0, placement.dtype
        for clock, columns in by_clock.items():
            self.columns[clock] = slice(width, width := width + len(columns)), columns
        self._constants = np.zeros((1, width), self._dtype)
        span, constants = self.columns.get("", (slice(0), []))
        fill(self._constants[:, span], constants, {})
        self._reported = self.program.step_width(REPORTED)
        self._code = placement.backend.compile(self.program, self._dtype)

    def bind(self, arrays: Mapping[str, Array], batch_size: int, steps: int = 1) -> Bound:
        """`arrays` are the feeds, the results and the arenas. A run takes up to `steps` batches."""
        per_step = self._constants.repeat(steps, 0)
        reported = np.zeros((steps, self._reported), self._dtype)
        memory = {**arrays, PER_STEP: per_step, REPORTED: reported}
        return Bound(self._code.bind(memory, batch_size), per_step, per_step[0].data, reported)

    def locate(self, memory: Mapping[str, Array], batch: slice) -> str:
        """Say where a batch's first NaN or infinity arises."""
        return located(self.program, memory, batch, self._dtype)

    def empty_results(self, rows: int) -> dict[str, Array]:
        return {
            name: np.empty((rows, *x.shape), numpy_dtype(x.dtype, self._dtype))
            for name, x in self.program.results.items()
        }

    @cached_property
    def _most_rows(self) -> int | None:
        if not self.program.can_split_batches():
            return None
        cost = 1 + sum(work(node) for node in self.program.nodes() if node.batched)
        return max(_LEAST_ROWS, _WORK_A_CALL // cost)

    def rows_a_call(self, rows: Rows) -> int:
        """Few enough rows to notice Ctrl-C soon, and to convert in little memory."""
        if (most := self._most_rows) is None:
            return max(1, len(rows))
        return most if rows.is_ready else min(most, rows.rows_a_piece)
