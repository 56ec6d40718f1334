"""Emitting the loops over a vectorized kernel's blocks, and the loads and stores in a block."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple, TypeAlias

from minidx.compiler.backends.native.builder import I32, Integer, Type, Value
from minidx.compiler.backends.native.calls import Routine
from minidx.compiler.backends.native.vectorized_kernel import TILE, VectorizedKernel
from minidx.compiler.graph.opset import RowCount
from minidx.compiler.loops import ir
from minidx.compiler.loops.axes import strided
from minidx.compiler.loops.ir import Access, Buffer, Counter
from minidx.compiler.storage import LINE
from minidx.shapes import Shape
from minidx.shapes.strides import ceil_div

_Stream: TypeAlias = tuple[Buffer | int, Shape]
Cursor: TypeAlias = dict[_Stream, Value]
"""The current position in each access stream: an address, or a counter's value."""


Level: TypeAlias = tuple[int, Integer, int]
"""A loop's axis, size and block."""


class Point(NamedTuple):
    """One vector of a block: its offset from the cursor on each axis, and its active lanes."""

    distance: Shape
    lanes: int


def stream_of(step: Access | Counter) -> _Stream:
    return step.buffer if isinstance(step, Access) else step.per_row, step.strides


class LoopEmitter:
    """`origin` is the cursor before the first loop. A block loads each of its vectors once."""

    def __init__(self, nest: VectorizedKernel, routine: Routine) -> None:
        self.nest, self.kernel, self.routine = nest, nest.kernel, routine
        self.function, self.machine = routine.function, routine.machine
        self._loaded: dict[tuple[Value, int, int], Value] = {}
        self.origin = Cursor()
        code = self.kernel.term + self.kernel.body
        for step in (*strided(code), *self.kernel.writes, *nest.load_prefetches):
            if isinstance(step, Access):
                self.origin[stream_of(step)] = self.routine.address(step.buffer)
            else:
                first = self.routine.given("first") if step.per_row else self.function.long(0)
                self.origin[stream_of(step)] = first * step.per_row
        self.tiles = self.routine.tiles() if TILE in nest.free + nest.reduced else 1

    def forget_loads(self) -> None:
        """Clear the load cache, where earlier loads may not dominate or would tie up registers."""
        self._loaded = {}

    def advanced(self, cursor: Cursor, axis: int, count: Integer) -> Cursor:
        def moved(stream: _Stream, at: Value) -> Value:
            source, strides = stream
            unit = self.machine.itemsize_of(source) if isinstance(source, Buffer) else 1
            return at + count * (strides[axis] * unit) if strides[axis] else at

        return {stream: moved(stream, at) for stream, at in cursor.items()}

    def walk(
        self,
        axes: Sequence[Level],
        cursor: Cursor,
        extents: dict[int, int],
        inside: Callable[[Cursor, dict[int, int]], None],
        split: int | None = None,
    ) -> None:
        """Emit a loop for each level, and call `inside` for full blocks and for remainders.

        Along the axis `split`, only this thread's part is visited.
        """
        if not axes:
            self.forget_loads()
            inside(cursor, extents)
            return
        (axis, size, block), *inner = axes

        def blocks(start: Integer, stop: Integer, extent: int) -> None:
            with ExitStack() as scopes:
                if axis == split:
                    start, stop = self._own_part(axis, start, stop)
                    scopes.enter_context(self.function.when(start < stop))
                loop = scopes.enter_context(self.function.loop(stop, start=start, step=extent))
                here = self.advanced(cursor, axis, loop.counter)
                self.walk(inner, here, extents | {axis: extent}, inside, split)

        if isinstance(size, int):
            rest = size % block
            if size >= block:
                blocks(0, size - rest, block)
            if rest:
                blocks(size - rest, size, rest)
        elif block == 1:
            blocks(0, size, 1)
        else:
            # The remainder is known only at run time, so cover it by halving the block size.
            done = self.function.long(0)
            while block:
                stop = done + (size - done) // block * block
                with self.function.when(done < stop):
                    blocks(done, stop, block)
                done, block = stop, block // 2

    def _own_part(self, axis: int, start: Integer, stop: Integer) -> tuple[Value, Value]:
        """This thread's range, in units of two cache lines, which processors fetch together."""
        unit = max(self.nest.blocks[axis], 2 * LINE // self.machine.itemsize)
        begin, end = (n * unit for n in self.routine.share(ceil_div(self.nest.sizes[axis], unit)))
        return begin.where(begin > start, start), end.at_most(stop)

    def step_along(self, axis: int) -> int:
        return self.nest.width if axis == self.nest.lanes else 1

    def vectors(self, axis: int, extent: int) -> int:
        """How many points cover `extent` elements of `axis`."""
        return ceil_div(extent, self.step_along(axis))

    def points(self, extents: dict[int, int]) -> list[Point]:
        """A block's vectors, longest side outermost so the shorter side stays in registers."""
        nest = self.nest
        axes = sorted(extents, key=lambda axis: -self.vectors(axis, extents[axis]))
        points = []
        for at in itertools.product(*(range(0, extents[a], self.step_along(a)) for a in axes)):
            distance = dict(zip(axes, at, strict=True))
            left = extents.get(nest.lanes, nest.width) - distance.get(nest.lanes, 0)
            spread = tuple(distance.get(axis, 0) for axis in range(len(nest.sizes)))
            points.append(Point(spread, min(left, nest.width)))
        return points

    def distance(self, step: Access | Counter, point: Point) -> int:
        return step.offset + sum(map(int.__mul__, step.strides, point.distance))

    def prefetch(self, cursor: Cursor) -> None:
        for access in self.nest.load_prefetches:
            (cursor[stream_of(access)] + access.offset * self.machine.itemsize).prefetch(level=2)

    def load(self, access: Access, cursor: Cursor, point: Point, width: int) -> Value:
        """Loads a whole vector even at the end of an axis. Every buffer has slack for that."""
        scalar, stride = self.routine.scalar_type(access.buffer), access.strides[self.nest.lanes]
        address = cursor[stream_of(access)] + self.distance(access, point) * scalar.itemsize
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

    def leaf(self, cursor: Cursor, point: Point, real: Type, step: ir.Instruction) -> Value:
        if isinstance(step, Access):
            # Streams that start together share an address, so the stride tells them apart.
            stride = step.strides[self.nest.lanes]
            key = (cursor[stream_of(step)], self.distance(step, point), stride)
            if key not in self._loaded or stride not in (0, 1):
                self._loaded[key] = self.load(step, cursor, point, real.lanes)
            return self._loaded[key]
        if isinstance(step, Counter):
            first = (cursor[stream_of(step)] + self.distance(step, point)).cast("trunc", I32)
            lanes = [lane * step.strides[self.nest.lanes] for lane in range(real.lanes)]
            return first.splat(real.lanes) + self.function.vector("i32", lanes)
        if isinstance(step, RowCount):
            return self.routine.given("batch").cast("sitofp", real.times(0)).splat(real.lanes)
        assert isinstance(step, ir.Number)
        return self.function.constant(
            real.of(self.machine.element(step.dtype)), step.constant.value
        )

    def store(self, cursor: Cursor, point: Point, values: list[Value]) -> None:
        for access in self.nest.store_prefetches:
            distance = self.distance(access, point) * self.machine.itemsize
            (cursor[stream_of(access)] + distance).prefetch(level=2)
        for store, value in zip(self.kernel.stores, values, strict=True):
            target, width = store.target, value.type.lanes
            if store.accumulates:
                value += self.load(target, cursor, point, width)
            size, stride = value.type.itemsize, target.strides[self.nest.lanes]
            address = cursor[stream_of(target)] + self.distance(target, point) * size
            if stride == 1 or width == 1:
                address.store(value, point.lanes)
            else:
                for lane in range(point.lanes):
                    (address + lane * stride * size).store(value.shuffle([lane]))
