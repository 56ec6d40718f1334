"""Shapes of one sample, for the type checker and at run time."""

from typing import Any, Literal, TypeAlias, TypeGuard

import numpy as np

# With a plain `int` bound mypy widens Linear(20, 35) to Linear[int, int]; the literal stops that.
Size: TypeAlias = Literal[0] | int
"""The bound for a type variable that stands for a size: `N = TypeVar("N", bound=mx.Size)`."""

Shape: TypeAlias = tuple[int, ...]

AnyShape: TypeAlias = tuple[Any, ...]
"""A shape that the type checker leaves to run time."""

PartialShape: TypeAlias = tuple[int | None, ...]
"""A shape in which `None` stands for a size that is not known yet."""

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
FloatArray: TypeAlias = np.ndarray[AnyShape, np.dtype[np.floating[Any]]]


def is_known(shape: PartialShape | None) -> TypeGuard[Shape]:
    return shape is not None and None not in shape


def show(shape: PartialShape) -> str:
    return str(shape).replace("None", "?")


def dense_strides(shape: Shape) -> Shape:
    """Row-major strides, in elements."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def window_count(size: int, kernel: int, stride: int, padding: int) -> int:
    """How many windows of a convolution or a pool fit along an axis."""
    return (size + 2 * padding - kernel) // stride + 1
