"""Device copies of the arenas, and tracking of which copy is current."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from minidx.compiler.arenas import Arena
from minidx.compiler.backends.base import Backup
from minidx.compiler.backends.cuda.device import Device
from minidx.compiler.backends.cuda.plan import non_finite_finder
from minidx.compiler.backends.cuda.writer import THREADS
from minidx.shapes import Array
from minidx.shapes.strides import ceil_div

_MAX_SEARCH_BLOCKS = 1024
_PURPOSE = "the weights"


class Mirror:
    """The device's copy of the contiguous array `host`.

    Python may change `host` between any two runs, so each run uploads what it reads and downloads
    what it writes. While the mirror `is_held`, transfers happen only on demand.
    """

    def __init__(self, device: Device, host: Array, *, is_held: bool = False) -> None:
        self._device, self._host = device, host
        self._memory = device.allocate(host.nbytes, _PURPOSE)
        self.is_held, self._is_sent, self._is_host_stale = is_held, False, False

    def address(self, part: Array) -> int:
        return self._memory.ptr + part.ctypes.data - self._host.ctypes.data

    def before_run(self, *, writes: bool) -> None:
        if not self._is_sent:
            self._device.write(self._memory.ptr, self._host)
        self._is_sent = self.is_held
        self._is_host_stale |= writes and self.is_held

    def after_writes(self) -> None:
        if not self.is_held:
            self._device.read(self._host, self._memory.ptr)

    def fetch(self) -> None:
        if self._is_host_stale:
            self._device.read(self._host, self._memory.ptr)
            self._is_host_stale = False

    def hold(self, is_held: bool) -> None:
        self.fetch()
        self.is_held, self._is_sent = is_held, False


class Mirrors:
    """All programs share an arena's mirror. Other arrays get one each, which is never held."""

    def __init__(self, device: Device) -> None:
        self.device, self.is_held = device, False
        self._shared: weakref.WeakKeyDictionary[Arena, Mirror] = weakref.WeakKeyDictionary()

    def of(self, array: Array) -> Mirror:
        if (arena := Arena.holding(array)) is None:
            return Mirror(self.device, array)
        if arena not in self._shared:
            self._shared[arena] = Mirror(self.device, arena.values, is_held=self.is_held)
        return self._shared[arena]

    def _hold(self, is_held: bool) -> None:
        with self.device.in_use():
            for mirror in self._shared.values():
                mirror.hold(is_held)
            self.is_held = is_held

    @contextmanager
    def holding(self, is_held: bool) -> Iterator[None]:
        was_held = self.is_held
        try:
            self._hold(is_held)
            yield
        finally:
            try:
                self._hold(was_held)
            except KeyboardInterrupt:
                # The host must not be left with new weights and an old state.
                self._hold(was_held)
                raise

    def fetch(self) -> None:
        with self.device.in_use():
            for mirror in self._shared.values():
                mirror.fetch()


class DeviceBackup(Backup):
    """While the arenas are held, their backups and checks for NaN run on the device."""

    def __init__(self, mirrors: Mirrors, arrays: Sequence[Array]) -> None:
        self._mirrors, device = mirrors, mirrors.device
        shared = [array for array in arrays if Arena.holding(array)]
        self._on_host = {
            False: Backup(arrays),
            True: Backup([array for array in arrays if not Arena.holding(array)]),
        }
        with device.in_use():
            self._copies = [(a, mirrors.of(a), device.allocate(a.nbytes, _PURPOSE)) for a in shared]
            self._found = device.allocate(4, _PURPOSE)

    def _on_device(self, *, writes: bool) -> Iterator[tuple[Array, int, int]]:
        """Each array that is held, with its address on the device and its backup's."""
        if self._mirrors.is_held:
            for array, mirror, copy in self._copies:
                mirror.before_run(writes=writes)
                yield array, mirror.address(array), copy.ptr

    def take(self) -> None:
        self._on_host[self._mirrors.is_held].take()
        with (device := self._mirrors.device).in_use():
            for array, live, copy in self._on_device(writes=False):
                device.copy(copy, live, array.nbytes)

    def restore(self) -> None:
        self._on_host[self._mirrors.is_held].restore()
        with (device := self._mirrors.device).in_use():
            for array, live, copy in self._on_device(writes=True):
                device.copy(live, copy, array.nbytes)

    def is_finite(self) -> bool:
        found = np.zeros(1, np.int32)
        with (device := self._mirrors.device).in_use():
            device.write(self._found.ptr, found)
            for array, live, _ in self._on_device(writes=False):
                (kernel,) = device.compile(*non_finite_finder(array.itemsize))
                grid = min(_MAX_SEARCH_BLOCKS, ceil_div(array.size, THREADS)), 1
                device.launcher(kernel, grid, THREADS, (live, array.size, self._found.ptr))()
            device.read(found, self._found.ptr)
        return not found[0] and self._on_host[self._mirrors.is_held].is_finite()
