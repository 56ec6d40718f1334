"""Choosing the plan for a batch size. The choice depends only on the program and the batch size, so
results are reproducible."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from minidx.compiler.backends.native.layout import Machine
from minidx.compiler.backends.native.packing import with_packing
from minidx.compiler.backends.native.pairing import with_pairs
from minidx.compiler.backends.native.plan import PhasePlan, plan_for
from minidx.compiler.backends.native.target import Target
from minidx.compiler.backends.native.wide_layers import has_wide_layers
from minidx.compiler.graph.folding import Folder
from minidx.compiler.graph.program import Program
from minidx.compiler.loops.axes import simplified
from minidx.compiler.loops.convolutions import gathered
from minidx.compiler.loops.ir import Kernel, Nest
from minidx.compiler.loops.lowering import lower
from minidx.compiler.loops.partial_sums import sum_rows_last
from minidx.compiler.storage import LINE
from minidx.config import cached_property
from minidx.shapes import Shape
from minidx.shapes.strides import ceil_div, round_up

Batching: TypeAlias = Literal["one row", "rows", "one tile", "two tiles", "tiles", "groups"]
"""The batching strategies. "one row" and "rows" vectorize within a row. The others vectorize across
rows: register blocks span up to one, two or four tiles, and "groups" also takes sums over the batch
group by group."""

# Below this cost, or if tiles waste less, making another plan doesn't pay off.
_MIN_CYCLES_PER_ROW, _LEAST_WASTE = 5_000, 1.03
# Kernels that vectorize within a row run slower than estimated: they read weights by column.
_ROWS_SLOWDOWN = 1.15
_ROWS_PER_BLOCK = 8
# Beyond this much scratch memory, a plan is chosen for its memory and not for its speed.
_LARGE_SCRATCH = 1 << 28


def _sums(nests: Sequence[Nest]) -> list[Shape]:
    reductions = (simplified(nest).reduction for nest in nests if isinstance(nest, Kernel))
    return [reduction.shape for reduction in reductions if reduction]


class Planner:
    """A program's plans, each made on first use. Racing threads all get the same one."""

    def __init__(self, program: Program, target: Target, itemsize: int) -> None:
        if not program.writes:
            results = [*program.results.values()]
            program = program.rewritten(Folder(program.nodes(), results, into_weights=False))
        self._program = sum_rows_last(program.rewritten(gathered))
        self._nests = nests = lower(self._program)
        self._plans: dict[Batching | tuple[Batching, int], PhasePlan] = {}
        is_inference = not any(a.buffer.kind == "stored" for nest in nests for a in nest.writes)
        self._machine = Machine(target, itemsize, 1, keeps_order=is_inference)

    def plan(self, batching: Batching) -> PhasePlan:
        if batching not in self._plans:
            self._plans.setdefault(batching, self._make_plan(batching))
        return self._plans[batching]

    def for_threads(self, batching: Batching, batch_size: int) -> PhasePlan:
        """The plan for several threads. It partitions wide layers by output, with the same bits."""
        plan, rows = self.plan(batching), 1 << (batch_size - 1).bit_length()
        if self._machine.keeps_order or batching == "groups":
            return plan
        if (batching, rows) not in self._plans:
            if has_wide_layers([step for phase in plan.phases for step in phase.steps], rows):
                plan = self._plan_for(plan.machine, wide_for=rows)
            self._plans.setdefault((batching, rows), plan)
        return self._plans[batching, rows]

    @cached_property
    def _channels_last(self) -> Sequence[Nest]:
        return lower(self._program, channels_last=True)

    def _layouts(self, machine: Machine) -> list[Sequence[Nest]]:
        """The nests with channels first and, if there are images, with channels last."""
        both = [self._nests, self._channels_last]
        first, last = ([a.strides for nest in nests for a in nest.writes] for nests in both)
        # A sum's axes may collapse in only one layout, and its chunks then differ.
        changes_bits = machine.keeps_order and _sums(both[0]) != _sums(both[1])
        return both[:1] if first == last or changes_bits else both

    def _plan_for(
        self, machine: Machine, *, sums_groups: bool = False, wide_for: int = 0
    ) -> PhasePlan:
        # Pairs change a sum's last bits, and inference must not depend on the batch size.
        may_pair = machine.target.multiplies_pairs and not machine.keeps_order
        if machine.tile == 1:
            options = [with_packing(nests, machine) for nests in self._layouts(machine)]
        else:
            options = [with_pairs(self._nests) if may_pair else [*self._nests]]
        plans = (plan_for(n, machine, sums_groups=sums_groups, wide_for=wide_for) for n in options)
        return min(plans, key=lambda plan: plan.batch_cycles(_ROWS_PER_BLOCK))

    def _make_plan(self, batching: Batching) -> PhasePlan:
        match batching:
            case "one row":
                machine = replace(self._machine, one_row=True, keeps_order=False)
                return self._plan_for(machine)
            case "rows":
                machine = replace(self._machine, tiles_per_block=_ROWS_PER_BLOCK)
                return self._plan_for(machine)
            case "groups":
                return self._plan_for(self.plan("tiles").machine, sums_groups=True)
        return self._in_tiles({"one tile": 1, "two tiles": 2, "tiles": 4}[batching])

    def _in_tiles(self, tiles_per_block: int) -> PhasePlan:
        # Each broadcast weight should be used for several registers. So a tile is two registers
        # wide or, if one register already fills a cache line, a block spans several tiles.
        plain, target = replace(self._machine, tile=self._machine.width), self._machine.target
        if target.vector_bytes < LINE:
            plan = self._plan_for(replace(plain, tile=2 * plain.tile))
            fits = plan.working_set <= target.fits_l2
        else:
            plan = self._plan_for(replace(plain, tiles_per_block=tiles_per_block))
            fits = plan.group > 1 or tiles_per_block == 1
        if fits:
            return plan
        narrow = self._plan_for(plain)
        return plan if 1.25 * plan.cycles[0] < narrow.cycles[0] else narrow

    def _tiling(self, batch_size: int) -> Batching:
        """Training uses a fixed batch size, so a small batch gets blocks of matching size."""
        machine = self._machine
        if machine.keeps_order or machine.target.vector_bytes < LINE:
            return "tiles"
        tiles = ceil_div(batch_size, machine.width)
        return "one tile" if tiles == 1 else "two tiles" if tiles < 4 else "tiles"

    def choose(self, batch_size: int) -> Batching:
        if batch_size == 1:
            return "one row"
        tiling, fits_l2 = self._tiling(batch_size), self._machine.target.fits_l2
        tiles = self.plan(tiling)
        tile, (per_row, fixed) = tiles.machine.tile, tiles.cycles
        if (scratch := tiles.scratch_bytes(batch_size, 1)) > _LARGE_SCRATCH and (
            2 * self.plan("rows").scratch_bytes(batch_size, 1) < scratch
        ):
            return "rows"
        # A tile whose values come from memory takes up to twice as long.
        slowdown = 1 + min(1, tiles.working_set / (32 * fits_l2))
        waste = slowdown * round_up(batch_size, tile) / batch_size
        if per_row > _MIN_CYCLES_PER_ROW and waste > _LEAST_WASTE:
            in_tiles = fixed + batch_size * per_row * waste
            per_row, fixed = self.plan("rows").cycles
            if fixed + batch_size * per_row * _ROWS_SLOWDOWN < in_tiles:
                return "rows"
        # Summing by groups pays off once the batch outgrows the cache and has several groups.
        is_large = (
            tiling == "tiles" and ceil_div(batch_size, tile) * tiles.persistent.length > 2 * fits_l2
        )
        return "groups" if is_large and batch_size >= 2 * self.plan("groups").group_rows else tiling
