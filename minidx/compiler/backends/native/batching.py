"""Deciding how a batch's rows pass through the code. The choice depends on the program and the size
of the batch alone, so results repeat."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from minidx.compiler.backends.native.layout import Machine
from minidx.compiler.backends.native.packing import with_packing
from minidx.compiler.backends.native.pairing import with_pairs
from minidx.compiler.backends.native.plan import PhasePlan, plan_for
from minidx.compiler.backends.native.target import Target
from minidx.compiler.backends.native.wide_layers import has_wide_layers
from minidx.compiler.loops.ir import Nest
from minidx.compiler.storage import LINE
from minidx.shapes import ceil_div, round_up

Batching: TypeAlias = Literal["one row", "rows", "one tile", "two tiles", "tiles", "groups"]
"""A single row; rows that each have their elements in the lanes; tiles, which have rows in the
lanes, so many at a time; or tiles whose sums are taken group by group."""

# Below this, a row is too little work for another plan to repay its compilation.
_LEAST_CYCLES_A_ROW = 5_000
# Kernels with elements in the lanes reach less of their estimate: their weights come by column.
_ROWS_SLOWDOWN = 1.15
_ROWS_A_BLOCK = 8


class Planner:
    """A program's plans, each made on its first use. Threads that race all get the first one."""

    def __init__(self, nests: Sequence[Nest], target: Target, itemsize: int) -> None:
        self._nests = nests
        self._plans: dict[Batching | tuple[Batching, int], PhasePlan] = {}
        is_inference = not any(a.buffer.kind == "stored" for nest in nests for a in nest.writes)
        self._machine = Machine(target, itemsize, 1, keeps_order=is_inference)

    def plan(self, batching: Batching) -> PhasePlan:
        if batching not in self._plans:
            self._plans.setdefault(batching, self._made(batching))
        return self._plans[batching]

    def for_threads(self, batching: Batching, batch_size: int) -> PhasePlan:
        """The same sums in the same order, with wide layers shared by their outputs."""
        plan, rows = self.plan(batching), 1 << (batch_size - 1).bit_length()
        if self._machine.keeps_order or batching == "groups":
            return plan
        if (batching, rows) not in self._plans:
            if has_wide_layers([step for phase in plan.phases for step in phase.steps], rows):
                plan = self._plan_for(plan.machine, wide_for=rows)
            self._plans.setdefault((batching, rows), plan)
        return self._plans[batching, rows]

    def _nests_for(self, machine: Machine) -> Sequence[Nest]:
        if machine.tile == 1:
            return with_packing(self._nests, machine)
        # Pairs change a sum's last bits, and in inference those must not depend on the batch.
        may_pair = machine.target.multiplies_pairs and not machine.keeps_order
        return with_pairs(self._nests) if may_pair else self._nests

    def _plan_for(
        self, machine: Machine, *, sums_groups: bool = False, wide_for: int = 0
    ) -> PhasePlan:
        return plan_for(
            self._nests_for(machine), machine, sums_groups=sums_groups, wide_for=wide_for
        )

    def _made(self, batching: Batching) -> PhasePlan:
        match batching:
            case "one row":
                machine = replace(self._machine, one_row=True, keeps_order=False)
                return self._plan_for(machine)
            case "rows":
                machine = replace(self._machine, tiles_a_block=_ROWS_A_BLOCK)
                return self._plan_for(machine)
            case "groups":
                return self._plan_for(self.plan("tiles").machine, sums_groups=True)
        return self._in_tiles({"one tile": 1, "two tiles": 2, "tiles": 4}[batching])

    def _in_tiles(self, tiles_a_block: int) -> PhasePlan:
        # Each broadcast weight should serve several registers. A tile is two of them or, where one
        # is a cache line already, a block is several tiles.
        plain, target = replace(self._machine, tile=self._machine.width), self._machine.target
        if target.vector_bytes < LINE:
            plan = self._plan_for(replace(plain, tile=2 * plain.tile))
            fits = plan.working_set <= target.fits_l2
        else:
            plan = self._plan_for(replace(plain, tiles_a_block=tiles_a_block))
            fits = plan.group > 1 or tiles_a_block == 1
        if fits:
            return plan
        narrow = self._plan_for(plain)
        return plan if 1.25 * plan.cycles[0] < narrow.cycles[0] else narrow

    def _tiling(self, batch_size: int) -> Batching:
        """Training keeps to one size of batch, so a small one gets blocks that are cut for it."""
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
        tile, (a_row, fixed) = tiles.machine.tile, tiles.cycles
        if a_row > _LEAST_CYCLES_A_ROW:
            # A tile whose values come from memory takes up to twice as long.
            slowdown = 1 + min(1, tiles.working_set / (32 * fits_l2))
            in_tiles = fixed + round_up(batch_size, tile) * a_row * slowdown
            a_row, fixed = self.plan("rows").cycles
            if fixed + batch_size * a_row * _ROWS_SLOWDOWN < in_tiles:
                return "rows"
        # Sums in groups pay once the batch outgrows the cache, and there are several groups.
        is_large = (
            tiling == "tiles" and ceil_div(batch_size, tile) * tiles.lasting.length > 2 * fits_l2
        )
        return "groups" if is_large and batch_size >= 2 * self.plan("groups").group_rows else tiling
