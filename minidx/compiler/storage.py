"""Flat buffers (arenas), and the layout of named arrays in them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from minidx.errors import memory_for
from minidx.shapes import Array, Shape
from minidx.shapes.strides import ceil_div, dense_strides, round_up

LINE = 64
"""Bytes in a cache line, and in the widest vector."""

# Rows at a multiple of this pitch map to few cache sets, so reading a dozen of them thrashes.
_ALIASING_BYTES = 512


@dataclass(frozen=True)
class Slot:
    """The offset and strides of a logical array in a flat buffer, in elements."""

    shape: Shape
    offset: int
    strides: Shape

    @classmethod
    def dense(cls, shape: Shape, offset: int = 0) -> "Slot":
        return cls(shape, offset, dense_strides(shape))

    @property
    def end(self) -> int:
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + reach + 1

    def view(self, flat: Array) -> Array:
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.ndarray(self.shape, flat.dtype, flat, self.offset * flat.itemsize, strides)


def lay_out(
    shapes: Mapping[str, Shape], itemsize: int, contiguous: Mapping[str, int]
) -> dict[str, Slot]:
    """Give each array a slot that starts on a cache line. Padding is never written.

    `contiguous` fixes the innermost axis of the arrays that it names.
    """
    lanes = LINE // itemsize
    slots: dict[str, Slot] = {}
    offset = 0
    for name, shape in shapes.items():
        axis = contiguous.get(name, _fullest_axis(shape, lanes) if len(shape) == 2 else None)
        strides = (
            dense_strides(shape)
            if axis is None
            else strides_along(axis, shape, padded_pitch(shape[axis], lanes))
        )
        slots[name] = Slot(shape, offset, strides)
        offset = round_up(slots[name].end, lanes)
    return slots


def _fullest_axis(matrix: Shape, lanes: int) -> int:
    """The axis that wastes the fewest SIMD lanes."""
    rows, columns = matrix
    # On a tie, avoid an axis of one vector: each broadcast would then be used only once.
    down = columns * ceil_div(rows, lanes), rows <= lanes
    return int(down > (rows * ceil_div(columns, lanes), columns <= lanes))


def strides_along(axis: int, shape: Shape, pitch: int) -> Shape:
    """Row-major strides, but with `axis` innermost, in runs that are `pitch` apart."""
    outer = [pitch * stride for stride in dense_strides(shape[:axis] + shape[axis + 1 :])]
    return (*outer[:axis], 1, *outer[axis:])


def padded_pitch(run: int, lanes: int) -> int:
    """The padded stride between rows of `run` elements. `lanes` elements fill a cache line."""
    pitch = round_up(run, lanes) if 2 * run > lanes else run
    return pitch + lanes if pitch * (LINE // lanes) % _ALIASING_BYTES == 0 else pitch


def extent(slots: Iterable[Slot]) -> int:
    """The length of a buffer that holds all of `slots`."""
    return max((slot.end for slot in slots), default=0)


def aligned_zeros(shape: Shape, dtype: DTypeLike) -> Array:
    """A contiguous array of zeros, aligned to a cache line. A spare line follows, so a whole vector
    can be loaded at the last element."""
    length = math.prod(shape) * np.dtype(dtype).itemsize
    with memory_for("an array of this net"):
        raw = np.zeros(length + 2 * LINE, np.uint8)
    start = -raw.ctypes.data % LINE
    return raw[start : start + length].view(dtype).reshape(shape)
