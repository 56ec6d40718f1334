"""A stand-in for the part of CuPy that the back end uses. It runs the kernels' source on the CPU.

It is stricter than a device. Fresh memory is poisoned, copies must stay inside an allocation, work
is done only when the stream is synchronised, and all threads of a block must reach each barrier.
"""

import bisect
import collections
import ctypes
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import types
import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3
_KERNEL = re.compile(
    r'^extern "C" __global__ void (.*?(\w+)\(([^()]*)\) \{\n.*?^\}\n)', re.M | re.S
)
_SANITIZERS = [
    "-fsanitize=address,bounds,shift,signed-integer-overflow",
    "-fno-sanitize-recover=all",
    "--param=asan-instrumentation-with-call-threshold=0",  # calls compile faster than inline checks
]


@dataclass
class Machine:
    """Settings, and a record of what the back end did. `copies` has each one's kind and size."""

    memory: int = 1 << 32
    devices: int = 1
    compute_capability: int = 80
    backwards: bool = False
    sanitize: bool = False
    source_folder: str | None = None
    stream: object = None
    sources: set = field(default_factory=set)
    copies: list = field(default_factory=list)
    counts: collections.Counter = field(default_factory=collections.Counter)

    def bytes_copied(self, kind):
        return sum(size for way, size in self.copies if way == kind)


machine = Machine()
_allocations = {}
_kernels = {}
_all_streams = weakref.WeakSet()


class OutOfMemoryError(MemoryError):
    pass


class CompileException(Exception):
    pass


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__("cudaErrorNoDevice: no CUDA-capable device is detected")
        self.status = status


def _free_bytes():
    return machine.memory - sum(_allocations.copy().values())


class MemoryPointer:
    def __init__(self, size):
        if size > _free_bytes():
            raise OutOfMemoryError
        # All ones are NaN as a float. NumPy takes the block from malloc, which a sanitizer sees.
        self._block = np.full(size, 0xFF, np.uint8)
        self.ptr = self._block.ctypes.data
        _allocations[self.ptr] = size
        weakref.finalize(self, _free, self.ptr, self._block)


def _free(address, block):
    """As in CuPy's pool, work that is already on the stream may still use the memory."""
    del _allocations[address]
    for stream in _all_streams:
        stream.pending.append(lambda: block)


def _is_on_device(address, size):
    live = _allocations.copy()
    starts = sorted(live)
    k = bisect.bisect_right(starts, address) - 1
    return k >= 0 and address + size <= starts[k] + live[starts[k]]


class Stream:
    def __init__(self, *, non_blocking):
        self.ptr, self.pending, self._captured = id(self), [], None
        _all_streams.add(self)

    def use(self):
        machine.stream = self

    def add(self, work):
        (self.pending if self._captured is None else self._captured).append(work)

    def synchronize(self):
        assert not self.is_capturing()
        pending, self.pending = self.pending, []
        for work in pending:
            work()

    def begin_capture(self):
        assert not self.is_capturing()
        self._captured = []

    def is_capturing(self):
        return self._captured is not None

    def end_capture(self):
        graph, self._captured = Graph(self._captured), None
        machine.counts["captures"] += 1
        return graph


@dataclass
class Graph:
    work: list

    def launch(self):
        machine.counts["replays"] += 1
        for work in self.work:
            machine.stream.add(work)


def memcpyAsync(dst, src, size, kind, stream):
    assert stream == machine.stream.ptr and not machine.stream.is_capturing()
    assert _is_on_device(dst, size) == (kind != DEVICE_TO_HOST)
    assert _is_on_device(src, size) == (kind != HOST_TO_DEVICE)
    machine.copies.append((kind, size))
    machine.stream.add(functools.partial(ctypes.memmove, dst, src, size))


def getDeviceCount():
    if not machine.devices:
        raise CUDARuntimeError(100)
    return machine.devices


def _for_the_cpu(match):
    text, name, parameters = match.groups()
    words = ", ".join(f"words[{k}]" for k in range(parameters.count(",") + 1))
    if "__syncthreads" in text:
        text = f"#define return co_return\nstatic Thread {text}#undef return\n"
    else:
        text = f"static void {text}"
    return (
        f"{text}static auto call_{name}(const Word *words) {{ return {name}({words}); }}\n"
        f'extern "C" int run_{name}(const Launch *launch, const Word *words) {{ '
        f"Flushing flushing(sizeof(real) == 4); return run_grid(launch, call_{name}, words); }}\n"
    )


def _compile(source):
    with tempfile.TemporaryDirectory() as folder:
        target, header = Path(folder, f"{len(_kernels)}.so"), Path(__file__).with_suffix(".h")
        command = ["g++", "-std=c++20", "-shared", "-fPIC", "-fno-exceptions", "-o", target]
        command += [*_SANITIZERS * machine.sanitize, "-include", header, "-xc++", "-"]
        # Python may run under the sanitizer, which would slow the compiler severalfold.
        environment, text = os.environ | {"LD_PRELOAD": ""}, _KERNEL.sub(_for_the_cpu, source)
        subprocess.run(command, input=text, env=environment, text=True, check=True)
        return ctypes.CDLL(target)


class RawModule:
    """Many nets share kernels, so only those that this process hasn't met are compiled."""

    def __init__(self, code):
        machine.sources.add(code)
        prelude, texts = _KERNEL.sub("", code).strip(), {m[2]: m[0] for m in _KERNEL.finditer(code)}
        self._keys = {n: (machine.sanitize, prelude, t.replace(n, "")) for n, t in texts.items()}
        if new := [name for name, key in self._keys.items() if key not in _kernels]:
            source = "\n".join([prelude, *map(texts.get, new)])
            library = _compile(source)
            _kernels.update({self._keys[name]: getattr(library, f"run_{name}") for name in new})
            if machine.source_folder:
                Path(machine.source_folder, f"{len(_kernels)}.cu").write_text(source)

    def get_function(self, name):
        if machine.compute_capability < 75:
            raise CompileException("nvrtc: error: invalid value for --gpu-architecture (-arch)\n")
        return RawKernel(_kernels[self._keys[name]])


@dataclass
class RawKernel:
    function: object

    def __call__(self, grid, block, args):
        assert 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and 0 < block[0] <= 1024
        assert all(type(word) is np.uint64 for word in args)
        machine.counts["launches"] += 1
        machine.stream.add(functools.partial(self._run, (*grid, *block), args))

    def _run(self, sizes, args):
        launch = (ctypes.c_uint * 4)(*sizes, machine.backwards)
        line = self.function(launch, (ctypes.c_uint64 * len(args))(*args))
        assert not line, f"only some threads reach the barrier in line {line}"


def _module(name, **members):
    module = types.ModuleType(name)
    vars(module).update(members)
    return module


runtime = _module(
    "cupy.cuda.runtime",
    CUDARuntimeError=CUDARuntimeError,
    getDevice=lambda: 0,
    getDeviceCount=getDeviceCount,
    memGetInfo=lambda: (_free_bytes(), machine.memory),
    memcpyAsync=memcpyAsync,
    memcpyHostToDevice=HOST_TO_DEVICE,
    memcpyDeviceToHost=DEVICE_TO_HOST,
    memcpyDeviceToDevice=DEVICE_TO_DEVICE,
)
cuda = _module(
    "cupy.cuda",
    Device=nullcontext,
    MemoryPointer=MemoryPointer,
    Stream=Stream,
    get_current_stream=lambda: machine.stream,
    alloc=MemoryPointer,
    compiler=_module("cupy.cuda.compiler", CompileException=CompileException),
    memory=_module("cupy.cuda.memory", OutOfMemoryError=OutOfMemoryError),
    runtime=runtime,
)
cupy = _module(
    "cupy",
    RawKernel=RawKernel,
    RawModule=RawModule,
    cuda=cuda,
    get_default_memory_pool=lambda: types.SimpleNamespace(free_bytes=lambda: 0),
)

_IMPORTERS = [
    f"minidx.compiler.backends.cuda.{name}" for name in ("device", "state_buffers", "executable")
]


@contextmanager
def replacing_cupy(module):
    """In this block the back end is imported afresh, and finds `module` as CuPy."""
    names = [*_IMPORTERS, "cupy", "cupy.cuda"]
    before = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    sys.modules.update({"cupy": module, "cupy.cuda": module and module.cuda})
    try:
        yield
    finally:
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(before)


def keep_values_apart(patch):
    """Give each value of a batch an allocation of its own, so that a sanitizer sees its ends."""

    def place_scratch(device, plan, rows):
        blocks = {b: device.allocate(n, "a batch") for b, n in plan.scratch_bytes(rows).items()}
        return {buffer: block.ptr for buffer, block in blocks.items()}, blocks

    __import__(_IMPORTERS[-1])
    patch.setattr(sys.modules[_IMPORTERS[-1]], "place_scratch", place_scratch)


@contextmanager
def emulating(**settings):
    """`backend="cuda"` runs on the CPU in this block. Gives the `Machine`."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    with replacing_cupy(cupy), pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "machine", Machine(**settings))
        Stream(non_blocking=False).use()
        if machine.sanitize:
            keep_values_apart(patch)
        yield machine
