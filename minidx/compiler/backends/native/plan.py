"""Planning a compiled program: its steps, their phases and barriers, and its scratch memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from minidx.compiler.backends.native.group_sums import GroupSums
from minidx.compiler.backends.native.layout import Layouts, Machine, Move, is_external
from minidx.compiler.backends.native.strips import Strips, in_strips
from minidx.compiler.backends.native.vectorize import vectorize
from minidx.compiler.backends.native.vectorized_kernel import VectorizedKernel
from minidx.compiler.backends.native.wide_layers import by_outputs
from minidx.compiler.loops.ir import Access, Buffer, Kernel, Nest, Sparse
from minidx.compiler.loops.memory import pack
from minidx.compiler.storage import LINE
from minidx.config import cached_property
from minidx.shapes.strides import ceil_div, round_up


@dataclass(frozen=True)
class Repeat:
    """A planned `Loop`. `strides` are in bytes, and keyed by the buffers that the steps access."""

    length: int
    reverse: bool
    steps: tuple[Step, ...]
    strides: dict[Buffer, int]

    batched = True

    @property
    def reads(self) -> list[Access]:
        return [access for step in self.steps for access in step.reads]

    @property
    def writes(self) -> list[Access]:
        return [access for step in self.steps for access in step.writes]


Step: TypeAlias = VectorizedKernel | Strips | Move | Repeat

# Tiles pass through a phase in groups, whose values fit in the second-level cache.
_MAX_GROUP_ROWS = 64
_MAX_GROUP_BYTES = 1 << 26
# An unbatched step that costs less than this, even for a large batch, runs on thread 0 alone.
_WORTH_SHARING_CYCLES = 10_000
_LARGE_BATCH = 4096


@dataclass(frozen=True)
class Phase:
    """The steps between two barriers.

    Threads partition a batched phase by rows. In any other phase they partition the outputs of each
    `is_shared` step. No sum's order then depends on the number of threads.
    """

    batched: bool
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Region:
    offsets: dict[Buffer, int]
    length: int


@dataclass(frozen=True, eq=False)
class PhasePlan:
    """The phases of a program, and the regions of its scratch memory.

    In order, those are `unbatched`; `private`, for each tile of each thread's current group;
    `persistent`, for each tile of the batch, with the values that outlive their phase; and
    `group_sums`, for each group of the batch. `group` counts tiles, and `by_row` has the row-major
    buffers.
    """

    machine: Machine
    phases: tuple[Phase, ...]
    by_row: frozenset[Buffer]
    group: int
    unbatched: Region
    private: Region
    persistent: Region
    group_sums: Region

    @property
    def group_rows(self) -> int:
        return self.group * self.machine.tile

    @cached_property
    def working_set(self) -> int:
        """The bytes of one tile that should stay in the cache. A scan's memory only streams by."""
        return 0 if _has_loops(self.phases) else self.private.length

    @property
    def unit(self) -> int:
        """Threads partition the rows in multiples of this, so that group sums stay the same."""
        return self.group_rows if self.group_sums.length else self.machine.tile

    def scratch_bytes(self, batch_size: int, threads: int) -> int:
        tiles = ceil_div(batch_size, self.machine.tile)
        private = threads * self.group * self.private.length
        sums = ceil_div(batch_size, self.group_rows) * self.group_sums.length
        return self.unbatched.length + private + tiles * self.persistent.length + sums

    @cached_property
    def cycles(self) -> tuple[float, float]:
        """The estimated cycles for each row, and the fixed cycles for each batch."""
        costs = [step_cycles(step, self.machine) for phase in self.phases for step in phase.steps]
        return sum(per_row for per_row, _ in costs), sum(fixed for _, fixed in costs)

    def batch_cycles(self, batch_size: int) -> float:
        per_row, fixed = self.cycles
        return fixed + batch_size * per_row


def step_cycles(step: Step, machine: Machine) -> tuple[float, float]:
    if isinstance(step, VectorizedKernel):
        return step.cycles_per_row, step.fixed_cycles
    if isinstance(step, Repeat):
        return step.length * sum(step_cycles(inner, machine)[0] for inner in step.steps), 0.0
    elements = step.size if isinstance(step, Move) else math.prod(step.shape)
    is_transposed = isinstance(step, Move) and machine.tile > 1
    return (5 if is_transposed else 2) * elements / machine.width, 0.0


def is_shared(step: Step, machine: Machine) -> bool:
    """Whether all threads work on an unbatched step."""
    if isinstance(step, VectorizedKernel) and step.split is not None:
        return True
    per_row, fixed = step_cycles(step, machine)
    stores = step.kernel.stores if isinstance(step, VectorizedKernel) and not step.sweep else ()
    if any(store.accumulates for store in stores):
        return False
    return not machine.one_row and fixed + _LARGE_BATCH * per_row > _WORTH_SHARING_CYCLES


def _with_moves(steps: Sequence[Step], layouts: Layouts) -> list[Step]:
    """Insert each layout conversion right after its source is written, while that is cached."""
    written = {access.buffer: k for k, step in enumerate(steps) for access in step.writes}
    start = next((k for k, step in enumerate(steps) if step.batched), 0)
    if any(access.buffer.batched for step in steps[:start] for access in step.reads):
        start = 0
    moves: dict[int, list[Step]] = {}
    for buffer, copies in layouts.copies.items():
        source = next((copy for copy in copies.values() if copy in written), buffer)
        targets = [copy for copy in copies.values() if copy is not source]
        if buffer.kind == "result":
            targets.append(buffer)
        position = start if source is buffer else written[source] + 1
        moves.setdefault(position, []).extend(Move(source, t, buffer.size) for t in targets)
    return [s for k in range(len(steps) + 1) for s in (*moves.get(k, ()), *steps[k : k + 1])]


def _touched(step: Step) -> list[Buffer]:
    return [access.buffer for access in (*step.reads, *step.writes)]


def _phases(steps: Sequence[Step], machine: Machine) -> list[Phase]:
    phases = []
    for batched, run in itertools.groupby(steps, lambda step: step.batched):
        current: list[Step] = []
        # The buffers accessed since the last barrier: True if by all threads, else by thread 0.
        touched: dict[Buffer, bool] = {}
        written: dict[Buffer, bool] = {}
        for step in run:
            shared = not batched and is_shared(step, machine)
            clashes = [touched[a.buffer] for a in step.writes if a.buffer in touched]
            clashes += [written[a.buffer] for a in step.reads if a.buffer in written]
            if any(clashes) or (shared and clashes):
                phases.append(Phase(batched, tuple(current)))
                current, touched, written = [], {}, {}
            current.append(step)
            touched |= {buffer: shared or touched.get(buffer, False) for buffer in _touched(step)}
            written |= {access.buffer: shared for access in step.writes}
        phases.append(Phase(batched, tuple(current)))
    return phases


def _regions(
    phases: Sequence[Phase], machine: Machine, sums: Collection[Buffer]
) -> tuple[Region, Region, Region, Region]:
    homes: dict[Buffer, set[int]] = {}
    for number, phase in enumerate(phases):
        for buffer in (buffer for step in phase.steps for buffer in _touched(step)):
            if buffer.kind == "temporary" and buffer not in sums:
                homes.setdefault(buffer, set()).add(number)

    def region(buffers: list[Buffer], uses: Sequence[Sequence[Buffer]]) -> Region:
        sizes = {b: b.size * machine.itemsize_of(b) * machine.tile**b.batched for b in buffers}
        return Region(*pack(uses, {buffer: round_up(n, LINE) for buffer, n in sizes.items()}))

    by_step = [_touched(step) for phase in phases for step in phase.steps]
    by_phase = [[b for step in phase.steps for b in _touched(step)] for phase in phases]
    return (
        region([b for b in homes if not b.batched], by_phase),
        region([b for b in homes if b.batched and len(homes[b]) == 1], by_step),
        region([b for b in homes if b.batched and len(homes[b]) > 1], by_phase),
        Region(*pack(by_phase, {b: round_up(b.size * machine.itemsize, LINE) for b in sums})),
    )


def _steps(nest: Nest, layouts: Layouts) -> Sequence[Step]:
    if isinstance(nest, Kernel):
        return vectorize(nest, layouts)
    if isinstance(nest, Sparse):
        return [in_strips(nest, layouts)]
    inner = tuple(step for kernel in nest.nests for step in _steps(kernel, layouts))
    places = (layouts.place(Access(b, 0, (n,)), by_row=False) for b, n in nest.strides.items())
    strides = {p.buffer: p.strides[-1] * layouts.machine.itemsize_of(p.buffer) for p in places}
    return [Repeat(nest.length, nest.reverse, inner, strides)]


def _has_loops(phases: Sequence[Phase]) -> bool:
    return any(isinstance(step, Repeat) for phase in phases for step in phase.steps)


def plan_for(
    nests: Sequence[Nest], machine: Machine, *, sums_groups: bool = False, wide_for: int = 0
) -> PhasePlan:
    """A nonzero `wide_for` partitions by output the layers that are wide at that batch size."""
    layouts, sums = Layouts(machine), GroupSums(machine)
    if sums_groups:
        steps = sums.steps(nests, layouts, lambda nest: _steps(nest, layouts))
    else:
        steps = [step for nest in nests for step in _steps(nest, layouts)]
    steps = _with_moves(steps, layouts)
    phases = _phases(by_outputs(steps, wide_for) if wide_for else steps, machine)
    regions = _, private, persistent, _ = _regions(phases, machine, sums.buffers)
    fitting = machine.target.fits_l2 // max(1, private.length + persistent.length)
    touched = {b for step in steps if step.batched for b in _touched(step)}
    weights, values = (sum(b.size for b in touched if b.batched == k) for k in (False, True))
    # Within a row, a convolution reuses its weights already.
    reuses_weights = machine.tile > 1 or weights > 2 * values
    if reuses_weights and weights * machine.itemsize > machine.target.fits_l2:
        fitting = _MAX_GROUP_ROWS  # reading the weights again would cost more
    group = 1 if machine.one_row else max(1, min(fitting, _MAX_GROUP_ROWS // machine.tile))
    if sums.buffers:
        group = max(1, min(2 * fitting, _MAX_GROUP_ROWS // machine.tile))
    if machine.tile == 1 and group > 1 and (reuses_weights or group > machine.tiles_per_block):
        group = round_up(group, machine.tiles_per_block)
    if group * private.length > _MAX_GROUP_BYTES:
        group = 1
    by_row = frozenset(layouts.by_row).union(filter(is_external, layouts.copies))
    return PhasePlan(machine, tuple(phases), by_row, group, *regions)
