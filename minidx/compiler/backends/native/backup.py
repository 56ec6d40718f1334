"""Copying and checking a list of arrays in one call. In NumPy that can take as long as a step."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from minidx.compiler.backends.base import Backup
from minidx.compiler.backends.native import target
from minidx.compiler.backends.native.builder import I32, I64, PTR, IRFunction, Module, Type
from minidx.compiler.backends.native.jit import Library
from minidx.compiler.storage import LINE
from minidx.shapes import Array
from minidx.shapes.strides import round_up

_EXPONENT_BITS = {4: 0xFF << 23, 8: 0x7FF << 52}


@functools.cache
def _library(machine: target.Target, itemsize: int, *, copies: bool) -> Library:
    """`int32 run(int64 *table, int32 words)`, which copies, or tells whether all values are finite.

    The table has each array's address, its copy's, and its length in bytes of whole cache lines.
    """
    function, line = IRFunction(Module(), I32), Type(f"i{8 * itemsize}", LINE // itemsize)
    table, words = function.parameter(PTR), function.parameter(I32).cast("zext", I64)
    with function.loop(words, [function.constant(line, 0)], step=3) as arrays:
        row = table + function.long(arrays.counter) * 8
        live, copy, length = row.load(PTR), (row + 8).load(PTR), (row + 16).load(I64)
        with function.loop(length, arrays.carried, step=LINE) as lines:
            bits = (live + lines.counter).load(line)
            if copies:
                (copy + lines.counter).store(bits)
            else:
                # Only the exponent of NaN and infinity, all ones, carries into the sign bit.
                exponent = _EXPONENT_BITS[itemsize]
                lines.carried = [lines.carried[0] | ((bits & exponent) + (exponent & -exponent))]
        arrays.carried = lines.carried
    signs = function.call(
        Type(line.element), f"llvm.vector.reduce.or.{line.suffix}", *arrays.carried
    )
    function.line(f"ret {(signs > -1).cast('zext', I32)}")
    function.module.define(function, "run")
    return Library(function.module.text(), machine, "run", ctypes.c_int32)


class NativeBackup(Backup):
    """It works on whole cache lines. The rest of an array's last line is padding, which is zero."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        super().__init__(arrays)
        rows = [(a.ctypes.data, b.ctypes.data, round_up(a.nbytes, LINE)) for a, b in self._pairs]
        words = [word for row in rows for word in row]
        table: Any = (ctypes.c_uint64 * len(words))(*words)
        table.keeps_alive = self._pairs
        copy, check = (_library(target.host(), arrays[0].itemsize, copies=c) for c in (True, False))
        # Without a method in between, since every step calls both.
        vars(self)["take"] = functools.partial(copy.entry, table, len(words))
        vars(self)["is_finite"] = functools.partial(check.entry, table, len(words))
