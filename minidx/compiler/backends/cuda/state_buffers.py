"""Device copies of the arrays that training updates, and tracking of which copy is current."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from minidx.compiler.backends.base import StateBuffers
from minidx.compiler.backends.cuda.device import Device, Memory
from minidx.compiler.backends.cuda.plan import NON_FINITE_KINDS, non_finite_finder
from minidx.compiler.backends.cuda.writer import THREADS
from minidx.shapes import Array
from minidx.shapes.strides import ceil_div

_MAX_SEARCH_BLOCKS = 1024
# Data of another dtype needs room on the host while it is converted.
_MAX_CONVERTED_BYTES = 1 << 31


class Mirror:
    """The device's copy of the contiguous array `host`.

    Python may change `host` between any two runs, so each run uploads what it reads and downloads
    what it writes. While the mirror `is_held`, transfers happen only on demand.
    """

    def __init__(self, device: Device, host: Array, purpose: str) -> None:
        self._device, self.host = device, host
        self._memory = device.allocate(host.nbytes, purpose)
        self.is_held = self._is_sent = self._is_host_stale = False

    def covers(self, part: Array) -> bool:
        return 0 <= part.ctypes.data - self.host.ctypes.data <= self.host.nbytes - part.nbytes

    def address(self, part: Array) -> int:
        return self._memory.ptr + part.ctypes.data - self.host.ctypes.data

    def before_run(self, part: Array, *, writes: bool) -> None:
        if not self.is_held:
            self._device.write(self.address(part), part)
            return
        if not self._is_sent:
            self._device.write(self._memory.ptr, self.host)
            self._is_sent = True
        self._is_host_stale |= writes

    def after_writes(self, part: Array) -> None:
        if not self.is_held:
            self._device.read(part, self.address(part))

    def fetch(self) -> None:
        if self._is_host_stale:
            self._device.read(self.host, self._memory.ptr)
            self._is_host_stale = False

    def release(self) -> None:
        self.fetch()
        self.is_held = self._is_sent = False


class Mirrors:
    """Bound programs share an array's mirror for as long as a `DeviceStateBuffers` owns it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._shared: weakref.WeakSet[Mirror] = weakref.WeakSet()

    def of(self, array: Array, purpose: str, *, share: bool = False) -> Mirror:
        for mirror in self._shared:
            if mirror.covers(array):
                return mirror
        mirror = Mirror(self.device, array, purpose)
        self._shared.update([mirror] if share else [])
        return mirror


class DeviceStateBuffers(StateBuffers):
    """While the arrays are held, backups and checks for NaN run on the device."""

    def __init__(self, mirrors: Mirrors, arrays: Sequence[Array]) -> None:
        super().__init__(arrays)
        self._device = device = mirrors.device
        purpose = "the weights and the optimizer's state"
        with device.in_use():
            self._mirrors = [mirrors.of(array, purpose, share=True) for array in arrays]
            self._copies: list[Memory] = [device.allocate(a.nbytes, purpose) for a in arrays]
            self._found = device.allocate(NON_FINITE_KINDS * 8, purpose)
        self._is_held = False

    def takes_whole(self, size: int, is_cheap_on_host: bool) -> bool:
        if not is_cheap_on_host and size > _MAX_CONVERTED_BYTES:
            return False
        with self._device.in_use():
            return size <= self._device.free_bytes() // 2

    def _hold(self) -> None:
        with self._device.in_use():
            self._is_held = True
            for mirror in self._mirrors:
                mirror.is_held = True

    def _release(self) -> None:
        with self._device.in_use():
            for mirror in self._mirrors:
                mirror.release()
            self._is_held = False

    @contextmanager
    def held(self) -> Iterator[None]:
        try:
            self._hold()
            yield
        finally:
            try:
                self._release()
            except KeyboardInterrupt:
                # The host must not be left with new weights and an old state.
                self._release()
                raise

    @contextmanager
    def lent(self) -> Iterator[None]:
        was_held = self._is_held
        self._release()
        yield
        if was_held:
            self._hold()

    def fetch(self) -> None:
        with self._device.in_use():
            for mirror in self._mirrors:
                mirror.fetch()

    def _pairs(self, *, writes: bool) -> Iterator[tuple[int, int, int]]:
        """For each array, its device address, its backup's address, and its size in bytes."""
        for array, mirror, copy in zip(self.arrays, self._mirrors, self._copies, strict=True):
            mirror.before_run(array, writes=writes)
            yield mirror.address(array), copy.ptr, array.nbytes

    def back_up(self) -> None:
        if not self._is_held:
            return super().back_up()
        with self._device.in_use():
            for live, copy, size in self._pairs(writes=False):
                self._device.copy(copy, live, size)

    def restore(self) -> None:
        if not self._is_held:
            return super().restore()
        with self._device.in_use():
            for live, copy, size in self._pairs(writes=True):
                self._device.copy(live, copy, size)

    def non_finite(self, array: Array) -> Array:
        if not self._is_held:
            return array
        device, found = self._device, np.zeros(NON_FINITE_KINDS, array.dtype)
        mirror = next(mirror for mirror in self._mirrors if mirror.covers(array))
        grid = min(_MAX_SEARCH_BLOCKS, ceil_div(array.size, THREADS)), 1
        with device.in_use():
            mirror.before_run(array, writes=False)
            (kernel,) = device.compile(*non_finite_finder(array.itemsize))
            device.write(self._found.ptr, found)
            words = mirror.address(array), array.size, self._found.ptr
            device.launcher(kernel, grid, THREADS, words)()
            device.read(found, self._found.ptr)
        return found
