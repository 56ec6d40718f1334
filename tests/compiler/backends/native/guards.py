"""Running native code on memory that lies against unreadable pages, so that a stray access kills
the process, and on scratch memory full of NaN, so that a use of an unset value shows."""

import ctypes
import mmap
import os

import numpy as np

from minidx.compiler.backends.native import executable
from minidx.compiler.storage import LINE
from minidx.layers.trace import PARAMS, STATISTICS
from minidx.optimizers.base import STATE_PREFIX
from minidx.shapes.strides import round_up

# NaN as a float of either size, and far out of range as an index.
_POISON = 0x7FFF7FFF
_PROT_NONE, _PAGE_NOACCESS = 0, 1


def _forbid(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if os.name == "nt":
        earlier = ctypes.byref(ctypes.c_ulong())
        assert ctypes.windll.kernel32.VirtualProtect(*page, _PAGE_NOACCESS, earlier)
    else:
        assert ctypes.CDLL(None).mprotect(*page, _PROT_NONE) == 0


def fenced(length, *, at_end):
    """`length` poisoned bytes that touch the guard page after them, or else the one before."""
    page, inner = mmap.PAGESIZE, round_up(length, mmap.PAGESIZE)
    block = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    block.view(np.uint32)[:] = _POISON
    for offset in (0, page + inner):
        _forbid(block.ctypes.data + offset)
    return block[page + (inner - length) * at_end :][:length]


def _has_spare_line(name):
    return name.startswith((PARAMS, STATISTICS, STATE_PREFIX, "argument", "result", "container"))


def guard_memory(monkeypatch):
    """From now on each native call runs on fenced copies, once against each of the two pages."""
    bind = executable._Executable.bind

    def run_fenced(self, arrays, batch_size, span, at_end):
        def scratch(length):
            block = fenced(length + LINE, at_end=at_end)
            blocks.append((block[length:], block[length:].copy()))
            return block, block.ctypes.data

        blocks, copies = [], {}
        for name, array in arrays.items():
            block = fenced(array.nbytes + LINE * _has_spare_line(name), at_end=at_end)
            copies[name] = block[: array.nbytes].view(array.dtype).reshape(array.shape)
            copies[name][...] = array
            blocks.append((block[array.nbytes :], block[array.nbytes :].copy()))
        with monkeypatch.context() as patch:
            patch.setattr(executable, "_scratch", scratch)
            bind(self, copies, batch_size)(*span)
        assert all(np.array_equal(*pair) for pair in blocks), "a spare line was written"
        return copies

    def guarded_bind(self, arrays, batch_size):
        def run(*span):
            low, high = (run_fenced(self, arrays, batch_size, span, end) for end in (False, True))
            for name, array in arrays.items():
                assert low[name].tobytes() == high[name].tobytes()
                if high[name].tobytes() != array.tobytes():
                    array[...] = high[name]

        return run

    monkeypatch.setattr(executable._Executable, "bind", guarded_bind)
