"""Emitting gathers and scatters: table rows are added with vectors, and without branches."""

from collections.abc import Callable, Iterator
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
def _each_list(
    step: Strips, routine: Routine, rows: Integer, first: Callable[[Value], None] | None = None
) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over the lists of indices. Yields the addresses of each list, of its dense values and of
    its row's table, which `first` also gets at the start of each row."""
    accesses, itemsize_of = (step.indices, step.dense, step.table), routine.machine.itemsize_of
    addresses = [_origin(routine, access) for access in accesses]
    with ExitStack() as loops:
        for axis, size in enumerate((rows, *step.shape[:-2]), 1):
            counter = loops.enter_context(routine.function.loop(size)).counter
            for k, access in enumerate(accesses):
                addresses[k] += counter * (access.strides[axis] * itemsize_of(access.buffer))
            if first and axis == 1:
                first(addresses[2])
        yield addresses[0], addresses[1], addresses[2]


def _whole_tiles(routine: Routine) -> Integer:
    return 1 if routine.machine.one_row else routine.tiles() * routine.machine.tile


def _index(indices: Value, place: Integer) -> Value:
    return (indices + place * 4).load(I32).cast("sext", I64)


def _gather(step: Strips, routine: Routine, start: Integer, length: int) -> None:
    function, machine = routine.function, routine.machine
    real, size = Type(machine.element(), machine.width), machine.itemsize
    vectors = range(0, length, machine.width)
    zeros = Value(function, PTR, routine.module.constants(real.element, [0] * step.strip))
    with _each_list(step, routine, _whole_tiles(routine)) as (indices, dense, table):
        table += start * size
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
    with _each_list(step, routine, routine.given("rows")) as (indices, dense, _):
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
    """Updates the table in place. Of a shared table, it touches only the indexed rows."""
    function, machine = routine.function, routine.machine
    real, size = Type(machine.element(), machine.width), machine.itemsize
    is_own = step.kind == "segment_sum"

    def clear(table: Value) -> None:
        with function.loop(step.table_rows) as loop:
            row = table + loop.counter * (step.pitch * size) + start * size
            for at in range(0, length, machine.width):
                (row + at * size).store(function.constant(real, 0), length - at)

    rows = _whole_tiles(routine) if is_own else routine.given("rows")
    for action in {"put": ["set"], "segment_sum": ["add"]}.get(step.kind, ["clear", "add"]):
        with (
            _each_list(step, routine, rows, clear if is_own else None) as (indices, dense, table),
            function.loop(step.shape[-2]) as loop,
            function.when((index := _index(indices, loop.counter)) >= 0),
        ):
            for at in range(0, length, machine.width):
                place = table + index * (step.pitch * size) + (start + at) * size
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
