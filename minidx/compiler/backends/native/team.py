"""Emitting the thread team of one call. Threads are started and joined inside the call, so a fork
or an interrupt never leaves any behind."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from minidx.compiler.backends.native import float_mode
from minidx.compiler.backends.native.builder import (
    I32,
    I64,
    PTR,
    VOID,
    IRFunction,
    Module,
    Type,
    Value,
)
from minidx.compiler.backends.native.target import Target
from minidx.compiler.storage import LINE

MOST_THREADS = 64

# Byte offsets in the team's shared block. Each word that threads spin on has its own cache line.
_SIZE, _NEXT_NUMBER, _ARRIVED, _ROUND, _UNITS_LEFT = (k * LINE for k in range(5))
_FLOAT_MODE = _UNITS_LEFT + MOST_THREADS * LINE
_ARGUMENTS = _FLOAT_MODE + 8
_SPINS_BEFORE_YIELDING = 200
_INFINITE = 0xFFFFFFFF  # as a timeout on Windows


def _acquire(word: Value) -> Value:
    return word.function.emit(I64, f"load atomic i64, {word} acquire, align 8")


def _release(word: Value, value: Value) -> None:
    word.function.line(f"store atomic {value}, {word} release, align 8")


def _increment(word: Value, by: int = 1) -> Value:
    """An atomic fetch-and-add. Returns the old value."""
    return word.function.emit(I64, f"atomicrmw add {word}, i64 {by} acq_rel")


def _units_left(team: Value, thread: Value) -> Value:
    return team + _UNITS_LEFT + thread * LINE


def _start_thread(handle: Value, entry: Value, argument: Value, target: Target) -> Value:
    """Fills in `handle`, and returns whether the thread started."""
    function, null = handle.function, handle.like(0)
    if not target.is_windows:
        return function.call(I32, "pthread_create", handle, null, entry, argument).equals(0)
    usual_stack, no_flags = function.long(0), function.constant(I32, 0)
    made = function.call(I64, "CreateThread", null, usual_stack, entry, argument, no_flags, null)
    handle.store(made)
    return made.compare("ne", 0)


def _join_thread(handle: Value, target: Target) -> None:
    function, thread = handle.function, handle.load(I64)
    if target.is_windows:
        function.call(I32, "WaitForSingleObject", thread, function.constant(I32, _INFINITE))
        function.call(I32, "CloseHandle", thread)
    else:
        function.call(I32, "pthread_join", thread, handle.like(0))


def _wait_while(word: Value, value: Value, target: Target) -> None:
    """Spin briefly and then yield, since the awaited thread may need this core."""
    function = word.function
    with function.repeat([function.long(0)]) as (spins, again):
        if target.is_x86:
            function.call(VOID, "llvm.x86.sse2.pause")
        with function.when(spins[0] > _SPINS_BEFORE_YIELDING):
            function.call(I32, "SwitchToThread" if target.is_windows else "sched_yield")
        spins[0] += 1
        again.append(_acquire(word).equals(value))


def barrier(team: Value, threads: Value, target: Target) -> None:
    inner = IRFunction(team.function.module)
    block, size = inner.parameter(PTR), inner.parameter(I64)
    current = _acquire(block + _ROUND)
    with inner.when((_increment(block + _ARRIVED) + 1).equals(size)):
        (block + _ARRIVED).store(inner.long(0))
        _release(block + _ROUND, current + 1)
    _wait_while(block + _ROUND, current, target)
    with team.function.when(threads > 1):
        team.function.call(VOID, inner.module.define(inner), team, threads)


@contextmanager
def each_unit(
    team: Value, thread: Value, threads: Value, count: Callable[[Value], Value]
) -> Iterator[tuple[Value, Value]]:
    """Loop over this thread's `count(thread)` units of work, then steal from the next thread, since
    cores differ in speed. Yields each unit's owner and its number.

    A barrier must follow. No count is above 0 by then, so nothing is stolen from an owner that has
    not yet set its count for the next loop.
    """
    function, left = team.function, team.function.stack(8)
    with function.when(threads > 1):
        _release(_units_left(team, thread), count(thread))
    with function.loop(threads.at_most(2)) as turns:
        owner = thread + turns.counter
        owner = owner.where(owner < threads, 0)
        units = count(owner)
        left.store(units)
        with function.repeat() as (_, again):
            with function.when(threads > 1):
                left.store(_increment(_units_left(team, owner), -1))
            taken = left.load(I64)
            with function.when(taken > 0):
                yield owner, units - taken
            left.store(taken - 1)
            again.append(taken > 1)


def _worker(module: Module, target: Target, work: str, types: Sequence[Type]) -> str:
    function = IRFunction(module, PTR)
    team = function.parameter(PTR)
    _wait_while(team + _SIZE, function.long(0), target)
    number, size = _increment(team + _NEXT_NUMBER), _acquire(team + _SIZE)
    # A new thread on Windows doesn't inherit the flags, and they can change a result.
    float_mode.write((team + _FLOAT_MODE).load(I64), target)
    arguments = [(team + (_ARGUMENTS + 8 * k)).load(type) for k, type in enumerate(types)]
    function.call(VOID, work, team, number, size, *arguments)
    function.line("ret ptr null")
    return module.define(function)


def run_as_team(wanted: Value, target: Target, work: str, arguments: Sequence[Value]) -> None:
    """Call `work(team, thread, threads, *arguments)` on as many of `wanted` threads as start."""
    function = wanted.function
    team = function.stack(_ARGUMENTS + 8 * len(arguments))
    handles = function.stack(8 * MOST_THREADS)
    started = function.stack(8)
    started.store(function.long(1))
    with function.when(wanted > 1):
        for offset, value in ((_SIZE, 0), (_NEXT_NUMBER, 1), (_ARRIVED, 0), (_ROUND, 0)):
            (team + offset).store(function.long(value))
        with function.loop(wanted) as loop:
            _units_left(team, function.long(loop.counter)).store(function.long(0))
        (team + _FLOAT_MODE).store(float_mode.read(function, target))
        for k, argument in enumerate(arguments):
            (team + (_ARGUMENTS + 8 * k)).store(argument)
        worker = _worker(function.module, target, work, [argument.type for argument in arguments])
        with function.loop(wanted, start=1):
            count = started.load(I64)
            entry = Value(function, PTR, f"@{worker}")
            began = _start_thread(handles + count * 8, entry, team, target)
            started.store((count + 1).where(began, count))
        _release(team + _SIZE, started.load(I64))
    size = started.load(I64)
    function.call(VOID, work, team, function.long(0), size, *arguments)
    with function.when(size > 1), function.loop(size, start=1) as loop:
        _join_thread(handles + loop.counter * 8, target)
