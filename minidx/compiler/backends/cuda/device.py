"""The back end's interface to CuPy: memory, copies, launches and graphs, on one stream."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from minidx.errors import ConfigError, needs_extra
from minidx.shapes import Array

with needs_extra("cuda"):
    import cupy
    from cupy.cuda import runtime

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation, which CuPy does not export

Memory = cupy.cuda.MemoryPointer
"""It begins at `.ptr`, and is freed when it is dropped."""


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


class Device:
    """Call the methods inside `in_use`. Work runs in the order of the calls."""

    def __init__(self, number: int) -> None:
        self._device, self._lock = cupy.cuda.Device(number), threading.RLock()
        with self._device:
            self._stream = cupy.cuda.Stream(non_blocking=True)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Lock the stream, since any work submitted to it during a capture joins the graph."""
        with self._lock, self._device:
            # `with stream` would not go back to one that the user has set with `use`.
            before = cupy.cuda.get_current_stream()
            self._stream.use()
            try:
                yield
            finally:
                before.use()

    def free_bytes(self) -> int:
        return runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes()

    def allocate(self, size: int, purpose: str) -> Memory:
        try:
            return cupy.cuda.alloc(size)
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise ConfigError(
                f"the CUDA device has too little memory for {purpose}: {_mebibytes(size)} are "
                f"needed, and {_mebibytes(self.free_bytes())} are free. Use a smaller batch or "
                'net, or backend="native"'
            ) from error

    def copy(self, target: int, source: int, size: int) -> None:
        runtime.memcpyAsync(target, source, size, runtime.memcpyDeviceToDevice, self._stream.ptr)

    def write(self, target: int, array: Array) -> None:
        self._transfer(target, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice)

    def read(self, array: Array, source: int) -> None:
        self._transfer(array.ctypes.data, source, array.nbytes, runtime.memcpyDeviceToHost)

    def _transfer(self, target: int, source: int, size: int, kind: int) -> None:
        runtime.memcpyAsync(target, source, size, kind, self._stream.ptr)
        self._stream.synchronize()

    def compile(self, source: str, names: Sequence[str]) -> list[cupy.RawKernel]:
        """CuPy caches compiled modules, in this process and on disk."""
        module = cupy.RawModule(code=source)
        try:
            return [module.get_function(name) for name in names]
        except (RuntimeError, cupy.cuda.compiler.CompileException) as error:
            raise ConfigError(
                f"CuPy can't compile or load CUDA kernels here: {str(error).strip()}. They need "
                "a GPU of compute capability 7.5 (Turing) or later, and driver 580 or later; "
                'otherwise use backend="native"'
            ) from error

    def launcher(
        self, kernel: cupy.RawKernel, grid: tuple[int, int], threads: int, words: Sequence[int]
    ) -> Callable[[], None]:
        """Each of the kernel's parameters has 64 bits."""
        return functools.partial(kernel, grid, (threads,), tuple(map(np.uint64, words)))

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Record the launches as a CUDA graph without running them. Returns its replay function."""
        try:
            self._stream.begin_capture()
            launch()
            return self._stream.end_capture().launch
        finally:
            if self._stream.is_capturing():
                self._stream.end_capture()


_open = functools.cache(Device)


def current_device() -> Device:
    """CuPy's current device: the first, unless the caller has chosen another."""
    try:
        runtime.getDeviceCount()
        return _open(runtime.getDevice())
    except runtime.CUDARuntimeError as error:
        if error.status == _OUT_OF_MEMORY:
            raise ConfigError(
                f"the CUDA device has too little memory to start ({error})"
            ) from error
        raise ConfigError(
            f'there is no CUDA device that can be used ({error}); use backend="native"'
        ) from error
