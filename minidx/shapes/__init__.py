"""Shapes of one sample, for the type checker and at run time."""

import itertools
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias, TypeGuard

import numpy as np

from minidx.errors import DataError, ShapeError

# With a plain `int` bound mypy widens Linear(20, 35) to Linear[int, int]; the literal stops that.
Size: TypeAlias = Literal[0] | int
"""The bound of a type variable that stands for a size: `N = TypeVar("N", bound=mx.Size)`."""

Shape: TypeAlias = tuple[int, ...]

AnyShape: TypeAlias = tuple[Any, ...]
"""In an annotation, a shape that is checked only at run time, not by the type checker."""

PartialShape: TypeAlias = tuple[int | None, ...]
"""A shape in which `None` stands for a size that is not known yet."""

NestedShape: TypeAlias = tuple[Any, ...]
"""The shape of an array or, for a tuple of values, a tuple of its members' shapes.

In a partly known shape, `None` may also stand for a member's whole shape.
"""

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
FloatArray: TypeAlias = np.ndarray[AnyShape, np.dtype[np.floating[Any]]]


only_shapes = ContextVar("only_shapes", default=False)
"""Set while ops run only for their shapes, whose sizes may be symbols. An op that loops over a size
then makes its checks, and gives any tensor of its result's shape."""


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    found = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(found) - len(shape)):
            if found[axis] == 1:
                found[axis] = size
            elif size != found[axis] and size != 1:
                return None
    return tuple(found)


def differ(items: Iterable[object]) -> bool:
    """Unlike a set, this asks a symbol whether it is equal."""
    return any(a != b for a, b in itertools.pairwise(items))


class ShapeRuleError(ShapeError):
    """An op can't take `shape`. The layer that uses the op reports `needs` and `fix` as its own."""

    def __init__(self, op: str, shape: PartialShape, needs: str, fix: str | None = None) -> None:
        super().__init__(op, shape, needs, fix)
        self.op, self.shape, self.needs, self.fix = op, shape, needs, fix

    def __str__(self) -> str:
        return f"{self.op} {self.needs}, not shape {show(self.shape)}"


def refuse_masked(name: str, values: object) -> None:
    """NumPy drops the mask when it converts an array, or a list of them."""
    parts = values if isinstance(values, list | tuple) else [values]
    if any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts):
        raise DataError(f"{name} has masked values; fill them or drop their rows")


def is_tuple(shape: NestedShape | None) -> TypeGuard[NestedShape]:
    """Whether `shape` is that of a tuple of values, and not of one array."""
    return shape is not None and any(isinstance(member, tuple) for member in shape)


def tuple_of(members: Iterable[NestedShape | None]) -> NestedShape | None:
    """The shape of a tuple, or `None` if no member's is known: that would look like an array's."""
    shape = tuple(members)
    return shape if is_tuple(shape) else None


def is_known(shape: NestedShape | None) -> TypeGuard[Shape]:
    if is_tuple(shape):
        return all(map(is_known, shape))
    return shape is not None and None not in shape


def common_shape(a: NestedShape | None, b: NestedShape | None) -> NestedShape | None:
    """What is known of a shape that is both `a` and `b`. Raises `ShapeError` if they differ."""
    if a is None or b is None:
        return b if a is None else a
    if is_tuple(a) == is_tuple(b) and len(a) == len(b):
        if is_tuple(a):
            return tuple(map(common_shape, a, b))
        if not any(m and n and m != n for m, n in zip(a, b, strict=True)):
            return tuple(m or n for m, n in zip(a, b, strict=True))
    raise ShapeError(f"the shapes {show(a)} and {show(b)} differ")


def show(shape: NestedShape | None) -> str:
    return str(shape).replace("None", "?")
