"""Emitting a conversion between layouts: a copy of each row, or a transpose in registers."""

from collections.abc import Collection

from minidx.compiler.backends.native.builder import I1, I64, PTR, VOID, Integer, Value
from minidx.compiler.backends.native.calls import Routine
from minidx.compiler.backends.native.layout import Move, is_external
from minidx.compiler.loops.ir import Buffer
from minidx.compiler.storage import LINE

# The hardware prefetcher takes over after this much of a row.
_PREFETCHED_BYTES = 256


def _transposed(vectors: list[Value]) -> list[Value]:
    """Interleave within 128 bits, then swap ever larger blocks. Each shuffle is one instruction."""
    count, vectors = len(vectors), list(vectors)
    small = min(count, 16 // vectors[0].type.itemsize)
    for _ in range(small.bit_length() - 1):
        low = [k // small * small + k % small // 2 + k % 2 * count for k in range(count)]
        vectors = [
            vectors[k].shuffle([lane + half for lane in low], vectors[k + small // 2])
            for group in range(0, count, small)
            for k in range(group, group + small // 2)
            for half in (0, small // 2)
        ]
    while small < count:
        low = [lane + count - small if lane & small else lane for lane in range(count)]
        vectors = [
            vectors[k & ~small].shuffle([lane + (k & small) for lane in low], vectors[k | small])
            for k in range(count)
        ]
        small *= 2
    return vectors


def _external_row(routine: Routine, buffer: Buffer, position: Value) -> Value:
    if buffer.kind == "feed":
        # Without an order the mask is 0, and the order's address is that of a word that holds 0.
        mask = routine.given("ordered")
        listed = (routine.given("order", PTR) + (position & mask) * 8).load(I64)
        position = listed + (position & (mask ^ -1))
    return routine.address(buffer) + position * _pitch(routine, buffer)


def _pitch(routine: Routine, buffer: Buffer) -> int:
    return buffer.size * routine.machine.itemsize_of(buffer)


def _row_address(routine: Routine, buffer: Buffer, row: Integer) -> Value:
    """The caller's arrays end with the batch, so a partial tile repeats their last row."""
    if not is_external(buffer):
        return routine.address(buffer) + row * _pitch(routine, buffer)
    row = routine.function.long(row).at_most(routine.given("rows") - 1)
    return _external_row(routine, buffer, row + routine.given("position"))


def _prefetch(routine: Routine, feed: Buffer) -> None:
    """Prefetch the next call's rows, since shuffled rows defeat the hardware prefetcher."""
    function, pitch = routine.function, _pitch(routine, feed)
    rows = routine.given("rows")
    first = routine.given("position") + rows
    stop = (first + rows).at_most(routine.given("stop"))
    length = min(pitch, _PREFETCHED_BYTES)
    with function.when(first < stop), function.loop(stop, start=first) as loop:
        row = _external_row(routine, feed, function.long(loop.counter))
        for offset in (*range(0, length, LINE), *([length - 1] if length > 16 else [])):
            (row + offset).prefetch()


def _copy_rows(move: Move, routine: Routine) -> None:
    function, machine = routine.function, routine.machine
    length = function.long(move.size * machine.itemsize_of(move.source))
    rows = routine.given("rows") if is_external(move.target) else routine.tiles() * machine.tile
    with function.loop(1 if machine.one_row else rows) as loop:
        target, source = (
            _row_address(routine, b, loop.counter) for b in (move.target, move.source)
        )
        function.call(
            VOID, "llvm.memcpy.p0.p0.i64", target, source, length, function.constant(I1, 0)
        )


def _transpose(move: Move, routine: Routine, from_rows: bool) -> None:
    function, tile = routine.function, routine.machine.tile
    by_row, tiled = (move.source, move.target) if from_rows else (move.target, move.source)
    scalar = routine.scalar_type(tiled)
    side = min(tile, routine.machine.target.vector_bytes // scalar.itemsize)
    length, squares = min(side, move.size), routine.tiles() * (tile // side)
    # With its size as an argument, one function serves every layer.
    size = routine.given(move.size) if move.size > side else move.size
    with function.loop(squares) as outer:
        # Backwards into the caller's array, so that its last row is written after the repeats.
        first = (outer.counter if from_rows else squares - 1 - outer.counter) * side
        first = function.long(first)
        rows = [_row_address(routine, by_row, first + k) for k in range(side)]
        corner = first // tile * (size * tile) + (first & (tile - 1))
        with function.loop(size, step=side) as inner:
            # The last square overlaps the previous one, so no remainder code is needed.
            start = function.long(inner.counter).at_most(size - length)
            base = routine.address(tiled) + (corner + start * tile) * scalar.itemsize
            columns = [base + k * tile * scalar.itemsize for k in range(length)]
            skipped = start * scalar.itemsize
            if from_rows:
                loaded = [(row + skipped).load(scalar.times(length)) for row in rows]
                lanes = [min(lane, length) for lane in range(side)]
                square = [vector.shuffle(lanes) if length < side else vector for vector in loaded]
                for column, vector in zip(columns, _transposed(square), strict=False):
                    column.store(vector)
            else:
                square = [column.load(scalar.times(side)) for column in columns]
                square += [Value(function, square[0].type, "poison")] * (side - length)
                for row, vector in reversed(list(zip(rows, _transposed(square), strict=True))):
                    (row + skipped).store(vector, length)


def emit_move(move: Move, routine: Routine, by_row: Collection[Buffer]) -> None:
    if move.source in by_row and move.target in by_row:
        _copy_rows(move, routine)
    else:
        _transpose(move, routine, from_rows=move.source in by_row)
    if move.source.kind == "feed" and not routine.machine.one_row:
        _prefetch(routine, move.source)
