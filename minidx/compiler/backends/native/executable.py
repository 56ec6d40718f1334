"""A program as machine code, and its binding to arrays."""

from __future__ import annotations

import collections
import ctypes
import functools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidx.compiler.backends.base import Backend, Backup, BoundProgram
from minidx.compiler.backends.locks import COMPILING
from minidx.compiler.backends.native import shuffling, target, threads
from minidx.compiler.backends.native.backup import NativeBackup
from minidx.compiler.backends.native.batching import Batching, Planner
from minidx.compiler.backends.native.driver import ENTRY, emit_program
from minidx.compiler.backends.native.jit import Library
from minidx.compiler.backends.native.plan import PhasePlan
from minidx.compiler.graph import opset
from minidx.compiler.graph.program import ORDER, PER_STEP, REPORTED, Program
from minidx.compiler.storage import LINE
from minidx.errors import DataError, memory_for
from minidx.shapes import Array
from minidx.shapes.strides import ceil_div, round_up

_MAX_ROWS = 2**31 - 1
# Each thread has scratch memory of its own, so a huge net gets fewer threads.
_MAX_PRIVATE_BYTES = 1 << 30


def array_names(program: Program) -> list[str]:
    """The arrays whose addresses the frame holds, in its order."""
    feeds = (node.op.name for node in program.nodes() if isinstance(node.op, opset.Feed))
    return list(dict.fromkeys([*feeds, *program.results, *(p.arena for p in program.places())]))


def source_of(program: Program, plan: PhasePlan) -> str:
    widths = {arena: program.step_width(arena) for arena in (PER_STEP, REPORTED)}
    return emit_program(plan, array_names(program), widths, flush=bool(program.writes))


def generate(
    program: Program, machine: target.Target, itemsize: int, batching: Batching = "tiles"
) -> tuple[PhasePlan, str]:
    plan = Planner(program, machine, itemsize).plan(batching)
    return plan, source_of(program, plan)


class _Variant:
    def __init__(self, program: Program, plan: PhasePlan) -> None:
        self.plan = plan
        self.library = Library(source_of(program, plan), plan.machine.target, ENTRY)
        self.tuner = threads.ThreadTuner()


class _Code:
    """The compiled variants of one program, shared by all models. Each is compiled on first use."""

    def __init__(self, program: Program, machine: target.Target, itemsize: int) -> None:
        self.names, self._program = array_names(program), program
        self._planner = Planner(program, machine, itemsize)
        self._variants: dict[PhasePlan, _Variant] = {}

    def variant(self, batch_size: int, thread_cap: int | None) -> tuple[_Variant, int]:
        """The variant for this batch size, and the most threads that it can keep busy."""
        planner = self._planner
        plan = planner.plan(batching := planner.choose(batch_size))
        roomy = max(1, _MAX_PRIVATE_BYTES // max(1, plan.group * plan.private.length))
        units = min(ceil_div(batch_size, plan.unit), roomy)
        most = threads.worth_starting(plan.batch_cycles(batch_size), units, thread_cap)
        if most > 1:
            plan = planner.for_threads(batching, batch_size)
        if plan not in self._variants:
            with COMPILING:
                if plan not in self._variants:  # unless another thread was compiling it
                    self._variants[plan] = _Variant(self._program, plan)
        return self._variants[plan], most


_live: weakref.WeakValueDictionary[Hashable, _Code] = weakref.WeakValueDictionary()
# Keeps recent code alive: a hyper-parameter search frees each model before it builds the next.
_recent: collections.deque[_Code] = collections.deque(maxlen=8)


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _scratch(length: int) -> tuple[Array, int]:
    """A block, and an aligned address in it. A spare cache line allows loads past the end."""
    with memory_for("a batch of this net"):
        block = np.empty(length + 2 * LINE, np.uint8)
    return block, round_up(_address(block), LINE)


@dataclass(frozen=True)
class _Executable:
    code: _Code
    thread_cap: int | None

    def bind(self, arrays: Mapping[str, Array], batch_size: int) -> BoundProgram:
        if max(batch_size, len(arrays.get(ORDER, ()))) > _MAX_ROWS:
            raise DataError(f"one call takes at most {_MAX_ROWS:,} rows; pass them in chunks")
        variant, most = self.code.variant(batch_size, self.thread_cap)
        batch_cycles = variant.plan.batch_cycles(batch_size)
        scratch, start = _scratch(variant.plan.scratch_bytes(batch_size, most))
        used = [arrays[name] for name in self.code.names]
        order = arrays.get(ORDER)
        words = [batch_size, start, 0 if order is None else _address(order)]
        frame: Any = (ctypes.c_uint64 * (len(words) + len(used)))(*words, *map(_address, used))
        frame.keeps_alive = (variant, scratch, order, used)
        entry = variant.library.entry
        if most == 1:
            return functools.partial(entry, frame, 1)

        def run(start: int, stop: int, step: int) -> None:
            cycles = batch_cycles * (stop - start) / batch_size
            count = threads.for_call(most, cycles)
            if count > 1 and self.thread_cap is None:
                variant.tuner.run(lambda n: entry(frame, n, start, stop, step), count, cycles)
            else:
                entry(frame, count, start, stop, step)

        return run


@dataclass(frozen=True)
class NativeBackend(Backend):
    name = "native"

    threads: int | None

    def compile(self, program: Program, dtype: np.dtype[Any]) -> _Executable:
        machine = target.host()
        key = (program.fingerprint(), machine, dtype.itemsize)
        code = _live.get(key)
        if code is None:
            code = _live.setdefault(key, _Code(program, machine, dtype.itemsize))
            _recent.append(code)
        return _Executable(code, self.threads)

    def backup(self, arrays: Sequence[Array]) -> Backup:
        return NativeBackup(arrays) if arrays else Backup(arrays)

    def shuffle(self, order: Array, draws: Array, start: int) -> None:
        entry = shuffling.library(target.host()).entry
        entry(*(ctypes.c_void_p(_address(a)) for a in (order, draws)), start, start + len(draws))
