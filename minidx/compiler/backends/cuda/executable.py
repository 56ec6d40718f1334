"""A program on the device, and its binding to the host's arrays."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from minidx.compiler.backends.base import Backend, Backup, BoundProgram
from minidx.compiler.backends.cuda.device import Device, Memory, current_device
from minidx.compiler.backends.cuda.mirrors import DeviceBackup, Mirrors
from minidx.compiler.backends.cuda.plan import FEW_ROWS, MOST_ELEMENTS, LaunchPlan, make_plan
from minidx.compiler.backends.cuda.writer import CURSOR, Argument
from minidx.compiler.graph.program import ORDER, PER_STEP, REPORTED, Program
from minidx.compiler.loops.ir import Buffer
from minidx.errors import ConfigError
from minidx.shapes import Array
from minidx.shapes.strides import ceil_div

_WINDOW_BYTES = 1 << 28
"""The approximate device memory for a window of independent rows."""

# Data of another dtype needs room on the host while it is converted.
_MAX_CONVERTED_BYTES = 1 << 31


def place_scratch(device: Device, plan: LaunchPlan, rows: int) -> tuple[dict[Buffer, int], object]:
    """Allocate the temporaries of one batch. Returns their addresses, and the memory's owner."""
    offsets, length = plan.scratch(rows)
    memory = device.allocate(length, f"a batch of {rows:,} rows")
    return {buffer: memory.ptr + offset for buffer, offset in offsets.items()}, memory


class _BoundProgram:
    """With a `window`, the device holds that many rows of the feeds and results at a time. Without
    one it holds all rows, and runs whole batches."""

    def __init__(
        self,
        mirrors: Mirrors,
        program: Program,
        plan: LaunchPlan,
        arrays: Mapping[str, Array],
        batch_size: int,
        window: int | None,
    ) -> None:
        self._device, self._batch_size, self._window = mirrors.device, batch_size, window
        self._rows = window or batch_size
        self._owned: list[object] = []
        self._addresses: dict[Argument, int] = {ORDER: 0}
        self._cursor = np.zeros(4, np.int64)
        self._reserve(CURSOR, self._cursor, "a batch")
        arenas = dict.fromkeys(place.arena for place in program.places())
        self._written = {place.arena for place in program.writes}
        self._tables = {name: arrays[name] for name in (PER_STEP, REPORTED) if name in arenas}
        self._arenas = {n: mirrors.of(arrays[n]) for n in arenas if n not in self._tables}
        self._addresses |= {name: m.address(arrays[name]) for name, m in self._arenas.items()}
        for name, table in self._tables.items():
            self._reserve(name, table, "the steps' scalars")
        self._place_rows(plan, arrays)
        self._place_buffers(plan)
        self._launches = self._prepare(plan)
        self._replay: Callable[[], None] | None = None
        self._has_run = False

    def _reserve(self, what: Argument, like: Array, purpose: str) -> int:
        memory: Memory = self._device.allocate(like.nbytes, purpose)
        self._owned.append(memory)
        self._addresses[what] = memory.ptr
        return memory.ptr

    def _place_rows(self, plan: LaunchPlan, arrays: Mapping[str, Array]) -> None:
        """Allocate the feeds and results. A read-only feed is uploaded here, once."""
        self._order = {ORDER: arrays[ORDER]} if ORDER in arrays else {}
        feeds = {b.name: arrays[b.name] for b in plan.buffers if b.kind == "feed"}
        self._results = {b.name: arrays[b.name] for b in plan.buffers if b.kind == "result"}
        for name, array in (self._order | feeds | self._results).items():
            self._reserve(name, array[: self._window], "the data")
        self._feeds = {name: a for name, a in feeds.items() if self._window or a.flags.writeable}
        for name in feeds.keys() - self._feeds.keys():
            self._device.write(self._addresses[name], feeds[name])

    def _place_buffers(self, plan: LaunchPlan) -> None:
        scratch, owner = place_scratch(self._device, plan, self._rows)
        self._owned.append(owner)
        for buffer in plan.buffers:
            if buffer in scratch:
                self._addresses[buffer] = scratch[buffer]
            elif buffer.kind == "constant":
                values = np.array(buffer.values, f"f{plan.itemsize}")
                self._device.write(self._reserve(buffer, values, "constants"), values)
            else:
                start = buffer.start * plan.itemsize
                self._addresses[buffer] = self._addresses[buffer.name] + start

    def _prepare(self, plan: LaunchPlan) -> list[Callable[[], None]]:
        kernels, launches = self._device.compile(plan.source, plan.names), []
        for kernel, launch in zip(kernels, plan.launches, strict=True):
            grid, moved = launch.grid(self._rows), launch.offsets
            words = [self._addresses[a] + moved.get(a, 0) * plan.itemsize for a in launch.arguments]
            if math.prod(grid):
                launches.append(self._device.launcher(kernel, grid, launch.threads, words))
        return launches

    def __call__(self, start: int, stop: int, step: int) -> None:
        with self._device.in_use():
            for name, mirror in self._arenas.items():
                mirror.before_run(writes=name in self._written)
            if self._window is None:
                self._batches(start, stop, step, 0)
            else:
                for first in range(start, stop, self._window):
                    last = min(first + self._window, stop)
                    self._batches(first, last, step + (first - start) // self._batch_size, first)
            for name in self._written & self._arenas.keys():
                self._arenas[name].after_writes()

    def _span(self, name: str, array: Array, rows: slice, base: int = 0) -> tuple[int, Array]:
        """Some rows of `array`, and their address if the device's copy begins with row `base`."""
        return self._addresses[name] + (rows.start - base) * array[:1].nbytes, array[rows]

    def _batches(self, start: int, stop: int, step: int, base: int) -> None:
        device, count = self._device, ceil_div(stop - start, self._rows)
        positions, steps = slice(start, stop), slice(step, step + count)
        for name, array in (self._order | self._feeds).items():
            is_picked = self._order and name != ORDER
            device.write(*self._span(name, array, slice(0, None) if is_picked else positions, base))
        if PER_STEP in self._tables:
            device.write(*self._span(PER_STEP, self._tables[PER_STEP], steps))
        self._cursor[:] = start - base, stop - base, self._rows, step
        device.write(self._addresses[CURSOR], self._cursor)
        for _ in range(count):
            self._one_batch()
        spans = [self._span(name, a, positions, base) for name, a in self._results.items()]
        if REPORTED in self._tables:
            spans.append(self._span(REPORTED, self._tables[REPORTED], steps))
        for address, rows in spans:
            device.read(rows, address)

    def _one_batch(self) -> None:
        """A CUDA graph pays off only if it is replayed, so the first batch launches directly."""
        if self._has_run and self._replay is None:
            self._replay = self._device.capture(self._launch_all)
        (self._replay or self._launch_all)()
        self._has_run = True

    def _launch_all(self) -> None:
        for launch in self._launches:
            launch()


class _Executable:
    def __init__(self, mirrors: Mirrors, program: Program, itemsize: int) -> None:
        self._mirrors, self._program = mirrors, program
        self._plan = functools.cache(functools.partial(make_plan, program, itemsize))
        self._can_split = program.can_split_batches()

    def bind(self, arrays: Mapping[str, Array], batch_size: int) -> BoundProgram:
        plan, window = self._plan(few_rows=batch_size <= FEW_ROWS), None
        if self._can_split and ORDER not in arrays:
            per_row = plan.itemsize * sum(buffer.size for buffer in plan.buffers if buffer.batched)
            window = max(1, min(batch_size, _WINDOW_BYTES // (per_row or 1), plan.most_rows))
        if (window or batch_size) > plan.most_rows:
            raise ConfigError(
                f"on CUDA an array holds at most {MOST_ELEMENTS:,} values for one batch, which for "
                f"this net allows {plan.most_rows:,} rows, not {batch_size:,}; use a smaller batch"
            )
        with self._mirrors.device.in_use():
            return _BoundProgram(self._mirrors, self._program, plan, arrays, batch_size, window)


class CudaBackend(Backend):
    name = "cuda"
    has_own_memory = True

    def __init__(self, host: Callable[[], Backend]) -> None:
        self._mirrors, self._host = Mirrors(current_device()), host

    def compile(self, program: Program, dtype: np.dtype[Any]) -> _Executable:
        return _Executable(self._mirrors, program, dtype.itemsize)

    def shuffle(self, order: Array, draws: Array, start: int) -> None:
        self._host().shuffle(order, draws, start)

    def backup(self, arrays: Sequence[Array]) -> Backup:
        return DeviceBackup(self._mirrors, arrays)

    def held(self) -> AbstractContextManager[None]:
        return self._mirrors.holding(True)

    def lent(self) -> AbstractContextManager[None]:
        return self._mirrors.holding(False)

    def fetch(self) -> None:
        self._mirrors.fetch()

    def takes_whole(self, size: int, is_cheap_on_host: bool) -> bool:
        if not is_cheap_on_host and size > _MAX_CONVERTED_BYTES:
            return False
        with (device := self._mirrors.device).in_use():
            return size <= device.free_bytes() // 2
