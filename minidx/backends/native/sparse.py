"""Emitting gathers and scatters: whole table rows are added with vectors, and without branches."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from minidx.backends.native.builder import I1, I32, I64, PTR, VOID, Integer, Type, Value
from minidx.backends.native.calls import Routine
from minidx.loops.ir import Access, Sparse
from minidx.shapes import ceil_div

# Threads share a scatter by strips of the table's width, so each sum keeps its order.
_STRIP_BYTES = 256
_MOST_VECTORS = 8


def _origin(routine: Routine, access: Access) -> Value:
    return routine.address(access.buffer) + access.offset * routine.machine.itemsize_of(
        access.buffer
    )


@contextmanager
def _each_list(step: Sparse, routine: Routine, rows: Integer) -> Iterator[tuple[Value, Value]]:
    """Loop over the lists of indices. Gives each one's address, and that of its dense values."""
    indices, dense = _origin(routine, step.indices), _origin(routine, step.dense)
    with ExitStack() as loops:
        for axis, size in enumerate((rows, *step.shape[:-2]), 1):
            counter = loops.enter_context(routine.function.loop(size)).counter
            indices += counter * (step.indices.strides[axis] * 4)
            dense += counter * (step.dense.strides[axis] * routine.machine.itemsize)
        yield indices, dense


def _table_row(step: Sparse, routine: Routine, table: Value, index: Value, spare: Value) -> Value:
    """Padding goes to `spare`."""
    found = index.load(I32).cast("sext", I64)
    return spare.where(found < 0, table + found * (step.pitch * routine.machine.itemsize))


def _lanes(step_width: int, length: int) -> list[tuple[int, int]]:
    """The start and the lanes in use of each vector of a strip."""
    return [(start, min(step_width, length - start)) for start in range(0, length, step_width)]


def _gather(step: Sparse, routine: Routine, start: Integer, length: int) -> None:
    function, machine = routine.function, routine.machine
    real, size = Type(machine.element(), machine.width), machine.itemsize
    vectors = _lanes(machine.width, length)
    zeros = Value(
        function, PTR, routine.module.constants(real.element, [0] * (_STRIP_BYTES // size))
    )
    table = _origin(routine, step.table) + start * size
    rows = 1 if machine.tile == 1 else routine.tiles() * machine.tile
    with _each_list(step, routine, rows) as (indices, dense):
        with function.loop(step.shape[-2], [function.constant(real, 0)] * len(vectors)) as loop:
            row = _table_row(step, routine, table, indices + loop.counter * 4, zeros)
            pairs = zip(loop.carried, vectors, strict=True)
            loop.carried = [total + (row + at * size).load(real) for total, (at, _) in pairs]
        for total, (at, lanes) in zip(loop.carried, vectors, strict=True):
            (dense + (start + at) * size).store(total, lanes)


def _scatter(step: Sparse, routine: Routine, start: Integer, length: int) -> None:
    function, machine = routine.function, routine.machine
    real, size = Type(machine.element(), machine.width), machine.itemsize
    vectors, table = _lanes(machine.width, length), _origin(routine, step.table) + start * size
    zero, volatile = function.constant(Type("i8"), 0), function.constant(I1, 0)
    spare = function.stack(_STRIP_BYTES)
    function.call(VOID, "llvm.memset.p0.i64", spare, zero, function.long(_STRIP_BYTES), volatile)
    with function.loop(ceil_div(step.table.buffer.size, step.pitch)) as loop:
        row = table + loop.counter * (step.pitch * size)
        function.call(VOID, "llvm.memset.p0.i64", row, zero, function.long(length * size), volatile)
    with _each_list(step, routine, routine.given("rows")) as (indices, dense):
        values = [(dense + (start + at) * size).load(real) for at, _ in vectors]
        with function.loop(step.shape[-2]) as loop:
            row = _table_row(step, routine, table, indices + loop.counter * 4, spare)
            for value, (at, lanes) in zip(values, vectors, strict=True):
                (row + at * size).store((row + at * size).load(real) + value, lanes)


def emit_sparse(step: Sparse, routine: Routine, *, is_shared: bool) -> None:
    function, machine, width = routine.function, routine.machine, step.shape[-1]
    strip = min(_STRIP_BYTES // machine.itemsize, _MOST_VECTORS * machine.width)
    emit = _gather if step.kind == "gather" else _scatter
    full, rest = divmod(width, strip)
    units = ceil_div(width, strip)
    begin, end = routine.share(units) if is_shared else (function.long(0), function.long(units))
    if full:
        stop = end.at_most(full)
        with function.when(begin < stop), function.loop(stop, start=begin) as loop:
            emit(step, routine, loop.counter * strip, strip)
    if rest:
        with function.when((begin < end) & end.equals(units)):
            emit(step, routine, full * strip, rest)
