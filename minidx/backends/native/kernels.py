"""Emitting a grid: loops over blocks, a reduction in registers, then the body and its stores."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from minidx.backends.native import elementwise
from minidx.backends.native.builder import I32, Integer, Type, Value
from minidx.backends.native.calls import Routine
from minidx.backends.native.elementwise import Evaluator
from minidx.backends.native.grids import ROW, TILE, Grid
from minidx.graph.opset import RowCount
from minidx.loops import ir
from minidx.loops.axes import strided
from minidx.loops.ir import Access, Buffer, Counter
from minidx.shapes import Shape, ceil_div, dense_strides

# Instructions that a loop may be unrolled to. A costlier body also runs in a loop after its block.
_UNROLLED = 160
_SHORT_LOOP = 5
# Registers that go through a body side by side.
_CHAINS = 6
_UNITS_TO_SHARE = 24

_Stream: TypeAlias = tuple[Buffer | int, Shape]
_Cursor: TypeAlias = dict[_Stream, Value]
"""Where the loops stand in each stream: an address, or a counter's value."""

_Sums: TypeAlias = list[Value | None]


class _Point(NamedTuple):
    """A vector in a block: its distance from the cursor on each axis, and its lanes in use."""

    distance: Shape
    lanes: int


def _stream(step: Access | Counter) -> _Stream:
    return step.buffer if isinstance(step, Access) else step.per_row, step.strides


class _Emitter:
    def __init__(self, grid: Grid, routine: Routine) -> None:
        self.grid, self.kernel, self.routine = grid, grid.kernel, routine
        self.function, self.machine = routine.function, routine.machine
        self.real = Type(self.machine.element(), grid.width)
        self.is_summed_across = grid.lanes in grid.reduced
        self.together = max(1, _CHAINS * self.machine.width // max(grid.width, self.machine.width))
        self.loaded: dict[tuple[Value, int, int], Value] = {}

    def emit(self, is_shared: bool) -> None:
        grid, cursor = self.grid, _Cursor()
        for step in (*strided(self.kernel.term + self.kernel.body), *self.kernel.writes):
            if isinstance(step, Access):
                cursor[_stream(step)] = self.routine.address(step.buffer)
            else:
                has_row = step.per_row and self.kernel.batched
                first = self.routine.given("first") if has_row else self.function.long(0)
                cursor[_stream(step)] = first * step.per_row
        self.tiles = self.routine.tiles() if TILE in grid.free + grid.reduced else 1
        axes = [(axis, grid.sizes[axis], grid.blocks[axis]) for axis in grid.free]
        if not is_shared:
            self._walk(axes, cursor, {}, self._block)
            return
        counts = list(itertools.accumulate((ceil_div(n, b) for _, n, b in axes), int.__mul__))
        depth = min(len(axes), sum(count < _UNITS_TO_SHARE for count in counts) + 1)
        begin, end = self.routine.share(counts[depth - 1] if depth else 1)
        unit = self.function.stack(8)
        unit.store(self.function.long(0))

        def if_mine(cursor: _Cursor, extents: dict[int, int]) -> None:
            number = unit.load(begin.type)
            unit.store(number + 1)
            with self.function.when((number >= begin) & (number < end)):
                self._walk(axes[depth:], cursor, extents, self._block)

        self._walk(axes[:depth], cursor, {}, if_mine)

    def _advanced(self, cursor: _Cursor, axis: int, count: Integer) -> _Cursor:
        def moved(stream: _Stream, at: Value) -> Value:
            source, strides = stream
            unit = self.machine.itemsize_of(source) if isinstance(source, Buffer) else 1
            return at + count * (strides[axis] * unit) if strides[axis] else at

        return {stream: moved(stream, at) for stream, at in cursor.items()}

    def _walk(
        self,
        axes: Sequence[tuple[int, int, int]],
        cursor: _Cursor,
        extents: dict[int, int],
        inside: Callable[[_Cursor, dict[int, int]], None],
    ) -> None:
        """Loop over `(axis, size, block)`, and call `inside` for each kind of block."""
        if not axes:
            self.loaded = {}
            inside(cursor, extents)
            return
        (axis, size, block), *inner = axes
        rest = size % block
        if size >= block:
            with self.function.loop(
                self.tiles if axis == TILE else size - rest, step=block
            ) as loop:
                here = self._advanced(cursor, axis, loop.counter)
                self._walk(inner, here, extents | {axis: block}, inside)
        if rest:
            self._walk(
                inner, self._advanced(cursor, axis, size - rest), extents | {axis: rest}, inside
            )

    def _step(self, axis: int) -> int:
        return self.grid.width if axis == self.grid.lanes else 1

    def _points(self, extents: dict[int, int]) -> list[_Point]:
        """The longest side outermost, so that the values of the shorter one stay in registers."""
        grid = self.grid
        axes = sorted(extents, key=lambda axis: -ceil_div(extents[axis], self._step(axis)))
        points = []
        for at in itertools.product(*(range(0, extents[a], self._step(a)) for a in axes)):
            distance = dict(zip(axes, at, strict=True))
            left = extents.get(grid.lanes, grid.width) - distance.get(grid.lanes, 0)
            spread = tuple(distance.get(axis, 0) for axis in range(len(grid.sizes)))
            points.append(_Point(spread, min(left, grid.width)))
        return points

    def _distance(self, step: Access | Counter, point: _Point) -> int:
        return step.offset + sum(map(int.__mul__, step.strides, point.distance))

    def _load(self, access: Access, cursor: _Cursor, point: _Point, width: int) -> Value:
        """A whole vector, even at the end of an axis: all memory has room to spare for that."""
        scalar, stride = self.routine.scalar_type(access.buffer), access.strides[self.grid.lanes]
        address = cursor[_stream(access)] + self._distance(access, point) * scalar.itemsize
        if stride == 0:
            return address.load(scalar).splat(width)
        if stride == 1:
            return address.load(scalar.times(width))
        vector = self.function.constant(scalar.times(width), 0)
        for lane in range(point.lanes):
            element = (address + lane * stride * scalar.itemsize).load(scalar)
            vector = self.function.emit(
                vector.type, f"insertelement {vector}, {element}, i32 {lane}"
            )
        return vector

    def _leaf(self, cursor: _Cursor, point: _Point, real: Type, step: ir.Instruction) -> Value:
        if isinstance(step, Access):
            # Streams that start together share an address, so the stride tells them apart.
            stride = step.strides[self.grid.lanes]
            key = (cursor[_stream(step)], self._distance(step, point), stride)
            if key not in self.loaded or stride not in (0, 1):
                self.loaded[key] = self._load(step, cursor, point, real.lanes)
            return self.loaded[key]
        if isinstance(step, Counter):
            first = (cursor[_stream(step)] + self._distance(step, point)).cast("trunc", I32)
            lanes = [lane * step.strides[self.grid.lanes] for lane in range(real.lanes)]
            return first.splat(real.lanes) + self.function.vector("i32", lanes)
        if isinstance(step, RowCount):
            return self.routine.given("batch").cast("sitofp", real.times(0)).splat(real.lanes)
        assert isinstance(step, ir.Number)
        return self.function.constant(
            real.of("i32") if step.is_index else real, step.constant.value
        )

    def _block(self, cursor: _Cursor, extents: dict[int, int]) -> None:
        points, kernel = self._points(extents), self.kernel
        if kernel.reduction is None:
            self._finish(cursor, points, [None] * len(points))
            return
        streams = {_stream(step): cursor[_stream(step)] for step in strided(kernel.term)}
        sums = self._started(self._reduce(self.grid.reduced, streams, points, [None] * len(points)))
        self.loaded = {}
        if self.is_summed_across:
            sums = [self._across_lanes(total) for total in sums]
        if len(points) * elementwise.cost(kernel.body) <= _UNROLLED / 2 or self.is_summed_across:
            self._finish(cursor, points, sums)
        else:
            self._finish_in_loops(cursor, extents, points, sums)

    @property
    def _is_sum(self) -> bool:
        return self.kernel.reduction is not None and self.kernel.reduction.kind == "sum"

    def _neutral(self) -> Value:
        return self.function.constant(self.real, 0 if self._is_sum else -math.inf)

    def _started(self, sums: _Sums) -> list[Value]:
        return [self._neutral() if total is None else total for total in sums]

    def _combined(self, total: Value | None, term: Value) -> Value:
        if total is None:
            return term
        return (
            total.binary("fadd contract", term)
            if self._is_sum
            else elementwise.maximum(total, term)
        )

    def _across_lanes(self, total: Value) -> Value:
        while (half := total.type.lanes // 2) > 0:
            total = self._combined(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
        return total

    def _reduce(
        self,
        axes: Sequence[int],
        cursor: _Cursor,
        points: list[_Point],
        sums: _Sums,
        rows: Integer = 0,
    ) -> _Sums:
        """Add the terms over `axes` to `sums`. `rows` are those left from the current tile on."""
        grid, function, tile = self.grid, self.function, self.machine.tile
        if not axes or axes[0] == ROW == grid.lanes:
            return self._add_terms(cursor, points, sums)
        axis, inner = axes[0], axes[1:]
        size, step = grid.sizes[axis], self._step(axis)
        stop: Integer = size - size % step
        if axis in (TILE, ROW):
            stop = self.tiles if axis == TILE else function.long(rows).at_most(tile)
        trips = [ceil_div(grid.sizes[a], self._step(a)) for a in axes if a != ROW]
        length = math.prod(trips) * len(points) * (2 + elementwise.cost(self.kernel.term))
        if isinstance(stop, int) and (
            not stop or (trips[0] <= _SHORT_LOOP and length <= _UNROLLED)
        ):
            for done in range(0, stop, step):
                sums = self._reduce(inner, self._advanced(cursor, axis, done), points, sums)
        else:
            with function.loop(stop, self._started(sums), step=step) as loop:
                at = loop.counter
                if axis == TILE:
                    # The last tile comes first, so that its spare lanes can simply be cleared.
                    at = function.long(self.tiles) - 1 - at if self.is_summed_across else at
                    rows = self.routine.given("rows") - at * tile
                here = self._advanced(cursor, axis, at)
                loop.carried = self._started(
                    self._reduce(inner, here, points, [*loop.carried], rows)
                )
                if axis == TILE and self.is_summed_across:
                    left = function.long(rows).at_most(tile).cast("trunc", I32).splat(tile)
                    in_use = function.vector("i32", range(tile)) < left
                    loop.carried = [total.where(in_use, 0) for total in loop.carried]
            sums = [*loop.carried]
        if rest := size % step:
            tail = [point._replace(lanes=rest) for point in points]
            sums = self._add_terms(self._advanced(cursor, axis, size - rest), tail, sums)
        return sums

    def _add_terms(self, cursor: _Cursor, points: list[_Point], sums: _Sums) -> _Sums:
        code, width = self.kernel.term, self.grid.width
        evaluator = Evaluator(code, self.real, [len(code) - 1])
        self.loaded, added = {}, _Sums()
        for point, total in zip(points, sums, strict=True):
            values = evaluator.values(functools.partial(self._leaf, cursor, point, self.real))
            term = evaluator.number(values[-1])
            if self.is_summed_across and point.lanes < width:
                in_use = self.function.vector("i1", [lane < point.lanes for lane in range(width)])
                term = term.where(in_use, self._neutral())
            added.append(self._combined(total, term))
        return added

    def _finish(self, cursor: _Cursor, points: list[_Point], sums: Sequence[Value | None]) -> None:
        body, real = self.kernel.body, sums[0].type if sums[0] else self.real
        evaluator = Evaluator(body, real, [store.value for store in self.kernel.stores])

        def part(point: _Point, total: Value | None) -> Callable[[], list[Value]]:
            leaves: dict[ir.Instruction, Value] = {
                step: total
                if total and step == ir.Reduced()
                else self._leaf(cursor, point, real, step)
                for step in body
                if not isinstance(step, ir.Apply)
            }
            return functools.partial(evaluator.values, leaves.__getitem__)

        for first in range(0, len(points), self.together):
            some = slice(first, first + self.together)
            results = self.function.interleaved([*map(part, points[some], sums[some])])
            for point, values in zip(points[some], results, strict=True):
                self._store(
                    cursor, point, [evaluator.number(values[s.value]) for s in self.kernel.stores]
                )

    def _store(self, cursor: _Cursor, point: _Point, values: list[Value]) -> None:
        for store, value in zip(self.kernel.stores, values, strict=True):
            target, width = store.target, value.type.lanes
            if store.accumulates:
                value += self._load(target, cursor, point, width)
            size, stride = value.type.itemsize, target.strides[self.grid.lanes]
            address = cursor[_stream(target)] + self._distance(target, point) * size
            if stride == 1 or width == 1:
                address.store(value, point.lanes)
            else:
                for lane in range(point.lanes):
                    (address + lane * stride * size).store(value.shuffle([lane]))

    def _finish_in_loops(
        self, cursor: _Cursor, extents: dict[int, int], points: list[_Point], sums: list[Value]
    ) -> None:
        """Park the sums on the stack, so that a long body is emitted once and not for each."""
        grid = self.grid
        axes = sorted(extents, key=lambda axis: axis == grid.lanes)
        padded = tuple(
            ceil_div(extents[axis], self._step(axis)) * self._step(axis) for axis in axes
        )
        unit = grid.width if grid.lanes not in extents else 1
        along = dict(zip(axes, dense_strides(padded), strict=True))
        strides = tuple(
            1 if a == grid.lanes else unit * along.get(a, 0) for a in range(len(grid.sizes))
        )
        parked = Access(Buffer("temporary", unit * math.prod(padded), False), 0, strides)
        stack = self.function.stack(parked.buffer.size * self.machine.itemsize)
        for point, total in zip(points, sums, strict=True):
            (stack + self._distance(parked, point) * self.machine.itemsize).store(total)

        def finish(cursor: _Cursor, few: dict[int, int]) -> None:
            points = self._points(few)
            self._finish(
                cursor, points, [self._load(parked, cursor, p, grid.width) for p in points]
            )

        loops, room = list[tuple[int, int, int]](), self.together
        for axis in reversed([axis for axis in axes if axis != TILE]):
            count = ceil_div(extents[axis], self._step(axis))
            # Only a divisor, since a remainder would be another copy of the body.
            at_once = max(n for n in range(1, room + 1) if count % n == 0)
            loops.insert(0, (axis, extents[axis], at_once * self._step(axis)))
            room //= at_once
        self._walk(loops, cursor | {_stream(parked): stack}, {}, finish)


def emit_grid(grid: Grid, routine: Routine, *, is_shared: bool) -> None:
    _Emitter(grid, routine).emit(is_shared)
