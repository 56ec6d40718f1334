"""Emitting gathers and scatters: table rows are added with vectors, and without branches."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from minidx.compiler.backends.native.builder import I1, I32, I64, PTR, VOID, Integer, Type, Value
from minidx.compiler.backends.native.calls import Routine
from minidx.compiler.backends.native.strips import Strips
from minidx.compiler.loops.ir import Access
from minidx.compiler.storage import LINE
from minidx.shapes.strides import ceil_div

# A strip reads too little of each row for the hardware prefetcher to detect a stream.
_ROWS_AHEAD = 4


def _origin(routine: Routine, access: Access) -> Value:
    size = routine.machine.itemsize_of(access.buffer)
    return routine.address(access.buffer) + access.offset * size


@contextmanager
def _each_list(step: Strips, routine: Routine, rows: Integer) -> Iterator[tuple[Value, Value]]:
    """Loop over the lists of indices. Yields each list's address, and that of its dense values."""
    indices, dense = _origin(routine, step.indices), _origin(routine, step.dense)
    with ExitStack() as loops:
        for axis, size in enumerate((rows, *step.shape[:-2]), 1):
            counter = loops.enter_context(routine.function.loop(size)).counter
            indices += counter * (step.indices.strides[axis] * 4)
            dense += counter * (step.dense.strides[axis] * routine.machine.itemsize)
        yield indices, dense


def _index(indices: Value, place: Integer) -> Value:
    return (indices + place * 4).load(I32).cast("sext", I64)


def _gather(step: Strips, routine: Routine, start: Integer, length: int) -> None:
    function, machine = routine.function, routine.machine
    real, size = Type(machine.element(), machine.width), machine.itemsize
    vectors = range(0, length, machine.width)
    zeros = Value(function, PTR, routine.module.constants(real.element, [0] * step.strip))
    table = _origin(routine, step.table) + start * size
    rows = 1 if machine.one_row else routine.tiles() * machine.tile
    with _each_list(step, routine, rows) as (indices, dense):
        with function.loop(step.shape[-2], [function.constant(real, 0)] * len(vectors)) as loop:
            index = _index(indices, loop.counter)
            row = zeros.where(index < 0, table + index * (step.pitch * size))
            pairs = zip(loop.carried, vectors, strict=True)
            loop.carried = [total + (row + at * size).load(real) for total, at in pairs]
        for total, at in zip(loop.carried, vectors, strict=True):
            (dense + (start + at) * size).store(total, length - at)


def _scatter(step: Strips, routine: Routine, start: Integer, length: int) -> None:
    function, machine = routine.function, routine.machine
    real, size = Type(machine.element(), machine.width), machine.itemsize
    vectors, pitch = range(0, length, machine.width), step.strip * size
    panel = routine.address(step.panels) + start * ((step.table_rows + 1) * size)
    zero, volatile = function.constant(Type("i8"), 0), function.constant(I1, 0)
    whole = function.long((step.table_rows + 1) * pitch)
    function.call(VOID, "llvm.memset.p0.i64", panel, zero, whole, volatile)
    panel += pitch  # index -1 (padding) adds to a spare row
    with _each_list(step, routine, routine.given("rows")) as (indices, dense):
        values = [(dense + (start + at) * size).load(real) for at in vectors]
        ahead = dense + (start + _ROWS_AHEAD * step.dense.strides[1]) * size
        for offset in range(0, length * size, LINE):
            (ahead + offset).prefetch()
        with function.loop(step.shape[-2]) as loop:
            row = panel + _index(indices, loop.counter) * pitch
            for value, at in zip(values, vectors, strict=True):
                (row + at * size).store((row + at * size).load(real) + value)
    table = _origin(routine, step.table) + start * size
    with function.loop(step.table_rows) as loop:
        source, target = panel + loop.counter * pitch, table + loop.counter * (step.pitch * size)
        for at in vectors:
            (target + at * size).store((source + at * size).load(real), length - at)


def _into_rows(step: Strips, routine: Routine, start: Integer, length: int) -> None:
    """Updates the table in place, and touches only the indexed rows."""
    function, machine = routine.function, routine.machine
    real, size = Type(machine.element(), machine.width), machine.itemsize
    table = _origin(routine, step.table) + start * size
    for action in ("set",) if step.kind == "put" else ("clear", "add"):
        with (
            _each_list(step, routine, routine.given("rows")) as (indices, dense),
            function.loop(step.shape[-2]) as loop,
            function.when((index := _index(indices, loop.counter)) >= 0),
        ):
            for at in range(0, length, machine.width):
                place = table + index * (step.pitch * size) + at * size
                value = function.constant(real, 0)
                if action != "clear":
                    value = (dense + (start + at) * size).load(real)
                place.store(place.load(real) + value if action == "add" else value, length - at)


def emit_sparse(step: Strips, routine: Routine, *, is_shared: bool) -> None:
    function = routine.function
    emit = {"gather": _gather, "scatter": _scatter}.get(step.kind, _into_rows)
    (full, rest), units = divmod(step.shape[-1], step.strip), ceil_div(step.shape[-1], step.strip)
    begin, end = routine.share(units) if is_shared else (function.long(0), function.long(units))
    if full:
        stop = end.at_most(full)
        with function.when(begin < stop), function.loop(stop, start=begin) as loop:
            emit(step, routine, loop.counter * step.strip, step.strip)
    if rest:
        with function.when((begin < end) & end.equals(units)):
            emit(step, routine, full * step.strip, rest)
