"""Emitting a vectorized kernel: loops over blocks, a reduction in registers, and the epilogue."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from minidx.compiler.backends.native import bfloat16, elementwise
from minidx.compiler.backends.native.builder import I32, Integer, Type, Value
from minidx.compiler.backends.native.calls import Routine
from minidx.compiler.backends.native.elementwise import Evaluator
from minidx.compiler.backends.native.loop_emitter import (
    Cursor,
    Level,
    LoopEmitter,
    Point,
    stream_of,
)
from minidx.compiler.backends.native.vectorized_kernel import ROW, TILE, VectorizedKernel
from minidx.compiler.graph.opset import FunctionName
from minidx.compiler.loops import ir
from minidx.compiler.loops.axes import strided
from minidx.compiler.loops.ir import Access, Buffer
from minidx.config import cached_property
from minidx.shapes.strides import ceil_div, dense_strides

# The unrolling budget, in instructions. A block's epilogue that costs over half of it is a loop.
_UNROLLED = 160
_SHORT_LOOP = 5
# The number of registers whose epilogues are interleaved.
_INTERLEAVED = 6
_UNITS_TO_SHARE = 24

_Sums: TypeAlias = list[Value | None]


class KernelEmitter:
    def __init__(self, nest: VectorizedKernel, routine: Routine) -> None:
        self.nest, self.kernel, self.routine = nest, nest.kernel, routine
        self.function, self.machine = routine.function, routine.machine
        self.real = Type(self.machine.element(), nest.width)
        self.is_horizontal = nest.lanes in nest.reduced
        self.interleaved = max(
            1, _INTERLEAVED * self.machine.width // max(nest.width, self.machine.width)
        )
        self.loops = LoopEmitter(nest, routine)

    def emit(self, *, is_shared: bool) -> None:
        nest, cursor = self.nest, self.loops.origin
        sizes = dict[int, Integer](enumerate(nest.sizes)) | {TILE: self.loops.tiles}
        axes: list[Level] = [(axis, sizes[axis], nest.blocks[axis]) for axis in nest.free]
        if not is_shared or nest.split is not None:
            self.loops.walk(axes, cursor, {}, self._block, nest.split)
            return
        blocks = (ceil_div(nest.sizes[axis], block) for axis, _, block in axes)
        counts = list(itertools.accumulate(blocks, int.__mul__))
        depth = min(len(axes), sum(count < _UNITS_TO_SHARE for count in counts) + 1)
        begin, end = self.routine.share(counts[depth - 1] if depth else 1)
        unit = self.function.stack(8)
        unit.store(self.function.long(0))

        def if_mine(cursor: Cursor, extents: dict[int, int]) -> None:
            number = unit.load(begin.type)
            unit.store(number + 1)
            with self.function.when((number >= begin) & (number < end)):
                self.loops.walk(axes[depth:], cursor, extents, self._block)

        self.loops.walk(axes[:depth], cursor, {}, if_mine)

    def _block(self, cursor: Cursor, extents: dict[int, int]) -> None:
        points, kernel = self.loops.points(extents), self.kernel
        if kernel.reduction is None:
            self._epilogue(cursor, points, [None] * len(points))
            return
        used = map(stream_of, (*strided(kernel.term), *self.nest.load_prefetches))
        streams = {stream: cursor[stream] for stream in used}
        sums = self._started(self._reduce(self.nest.reduced, streams, points, [None] * len(points)))
        self.loops.forget_loads()
        if self.is_horizontal:
            sums = [self._across_lanes(total) for total in sums]
        if len(points) * elementwise.cost(kernel.body) <= _UNROLLED / 2 or self.is_horizontal:
            self._epilogue(cursor, points, sums)
        else:
            self._epilogue_in_loops(cursor, extents, points, sums)

    @property
    def _is_sum(self) -> bool:
        return self.kernel.reduction is not None and self.kernel.reduction.kind == "sum"

    @property
    def _combining(self) -> FunctionName:
        return "add" if self._is_sum else "maximum"

    @cached_property
    def _term_evaluators(self) -> tuple[Evaluator, Evaluator]:
        """For a term alone, and for a term combined with the total so far."""
        term, last = self.kernel.term, len(self.kernel.term) - 1
        onto_total = (*term, ir.Reduced(), ir.Apply(self._combining, (last + 1, last)))
        return Evaluator(term, self.real, [last]), Evaluator(onto_total, self.real, [last + 2])

    def _neutral(self) -> Value:
        # -0.0 is the exact identity of addition, so rolled and unrolled sums have equal bits.
        return self.function.constant(self.real, -0.0 if self._is_sum else -math.inf)

    def _started(self, sums: _Sums) -> list[Value]:
        return [self._neutral() if total is None else total for total in sums]

    def _across_lanes(self, total: Value) -> Value:
        combine = elementwise.FUNCTIONS[self._combining]
        while (half := total.type.lanes // 2) > 0:
            total = combine(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
        return total

    def _reduce(
        self,
        axes: Sequence[int],
        cursor: Cursor,
        points: list[Point],
        sums: _Sums,
        rows: Integer = 0,
    ) -> _Sums:
        """Accumulate the terms over `axes` into `sums`. `rows` remain from the current tile on."""
        nest, function, tile = self.nest, self.function, self.machine.tile
        if not axes or axes[0] == ROW == nest.lanes:
            return self._add_terms(cursor, points, sums)
        axis, inner = axes[0], axes[1:]
        size, step = nest.sizes[axis], self.loops.step_along(axis)
        if axis == ROW and self.kernel.in_pairs:
            step = 2
        stop: Integer = size - size % step
        if axis in (TILE, ROW):
            stop = self.loops.tiles if axis == TILE else function.long(rows).at_most(tile)
        trips = [self.loops.vectors(a, nest.sizes[a]) for a in axes if a != ROW]
        length = math.prod(trips) * len(points) * (2 + elementwise.cost(self.kernel.term))
        if isinstance(stop, int) and (
            not stop or (trips[0] <= _SHORT_LOOP and length <= _UNROLLED)
        ):
            for done in range(0, stop, step):
                here = self.loops.advanced(cursor, axis, done)
                sums = self._reduce(inner, here, points, sums, rows)
        else:
            with function.loop(stop, self._started(sums), step=step) as loop:
                at = loop.counter
                if axis == TILE:
                    # The last tile comes first, so that its spare lanes can simply be cleared.
                    at = function.long(self.loops.tiles) - 1 - at if self.is_horizontal else at
                    rows = self.routine.given("rows") - at * tile
                here = self.loops.advanced(cursor, axis, at)
                loop.carried = self._started(
                    self._reduce(inner, here, points, [*loop.carried], rows)
                )
                if axis == TILE and self.is_horizontal:
                    left = function.long(rows).at_most(tile).cast("trunc", I32).splat(tile)
                    in_use = function.vector("i32", range(tile)) < left
                    loop.carried = [total.where(in_use, 0) for total in loop.carried]
            sums = [*loop.carried]
        if rest := size % step:
            tail = [point._replace(lanes=rest) for point in points]
            sums = self._add_terms(self.loops.advanced(cursor, axis, size - rest), tail, sums)
        return sums

    def _leaf(
        self, cursor: Cursor, point: Point, total: Value | None, step: ir.Instruction
    ) -> Value:
        if total and isinstance(step, ir.Reduced):
            return total
        return self.loops.leaf(cursor, point, total.type if total else self.real, step)

    def _add_terms(self, cursor: Cursor, points: list[Point], sums: _Sums) -> _Sums:
        width, (alone, onto_total) = self.nest.width, self._term_evaluators
        self.loops.forget_loads()
        if 2 * len(points) * ceil_div(width, self.machine.width) > self.machine.target.registers:
            # LLVM would keep a sliding window's loads for the next step, and spill the sums.
            self.function.line('fence syncscope("singlethread") seq_cst')
        self.loops.prefetch(cursor)
        added = _Sums()
        for point, total in zip(points, sums, strict=True):
            leaf = functools.partial(self._leaf, cursor, point, total)
            if self.kernel.in_pairs:
                found = bfloat16.add_products(
                    total or self._neutral(), *map(leaf, self.kernel.term[:2])
                )
            else:
                (found,) = (onto_total if total else alone).outputs(leaf)
            if self.is_horizontal and point.lanes < width:
                in_use = self.function.vector("i1", [lane < point.lanes for lane in range(width)])
                found = found.where(in_use, total or self._neutral())
            added.append(found)
        return added

    def _epilogue(self, cursor: Cursor, points: list[Point], sums: Sequence[Value | None]) -> None:
        body, real = self.kernel.body, sums[0].type if sums[0] else self.real
        evaluator = Evaluator(body, real, [store.value for store in self.kernel.stores])

        def part(point: Point, total: Value | None) -> Callable[[], list[Value]]:
            leaves = (step for step in body if not isinstance(step, ir.Apply))
            values: dict[ir.Instruction, Value] = {
                step: self._leaf(cursor, point, total, step) for step in leaves
            }
            return functools.partial(evaluator.outputs, values.__getitem__)

        for first in range(0, len(points), self.interleaved):
            some = slice(first, first + self.interleaved)
            results = self.function.interleaved([*map(part, points[some], sums[some])])
            for point, values in zip(points[some], results, strict=True):
                self.loops.store(cursor, point, values)

    def _epilogue_in_loops(
        self, cursor: Cursor, extents: dict[int, int], points: list[Point], sums: list[Value]
    ) -> None:
        """Spill the accumulators to the stack and loop over them, to emit a long epilogue once."""
        nest = self.nest
        axes = sorted(extents, key=lambda axis: axis == nest.lanes)
        padded = tuple(
            self.loops.vectors(axis, extents[axis]) * self.loops.step_along(axis) for axis in axes
        )
        unit = nest.width if nest.lanes not in extents else 1
        along = dict(zip(axes, dense_strides(padded), strict=True))
        strides = tuple(
            1 if a == nest.lanes else unit * along.get(a, 0) for a in range(len(nest.sizes))
        )
        spilled = Access(Buffer("temporary", unit * math.prod(padded), False), 0, strides)
        stack = self.function.stack(spilled.buffer.size * self.machine.itemsize)
        for point, total in zip(points, sums, strict=True):
            (stack + self.loops.distance(spilled, point) * self.machine.itemsize).store(total)

        def finish(cursor: Cursor, few: dict[int, int]) -> None:
            points = self.loops.points(few)
            self._epilogue(
                cursor, points, [self.loops.load(spilled, cursor, p, nest.width) for p in points]
            )

        loops, room = list[tuple[int, int, int]](), self.interleaved
        for axis in reversed(axes):
            count = self.loops.vectors(axis, extents[axis])
            # Only a divisor, since a remainder would duplicate the epilogue.
            at_once = max(n for n in range(1, room + 1) if count % n == 0)
            loops.insert(0, (axis, extents[axis], at_once * self.loops.step_along(axis)))
            room //= at_once
        self.loops.walk(loops, cursor | {stream_of(spilled): stack}, {}, finish)
