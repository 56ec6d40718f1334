"""Shapes of one sample, for the type checker and at run time."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol, TypeAlias, TypeGuard, TypeVar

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


T = TypeVar("T")
U = TypeVar("U")

Nested: TypeAlias = T | tuple["Nested[T]", ...]
"""One `T`, or a tuple of two or more of these. A `T` is never a tuple itself."""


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


def array_shapes(name: str, shape: NestedShape) -> dict[str, Shape]:
    """The arrays in a value, depth first, named as Python would index them: `x[1][0]`."""
    if not is_tuple(shape):
        return {name: shape}
    members = (array_shapes(f"{name}[{k}]", member) for k, member in enumerate(shape))
    return {inner: sizes for member in members for inner, sizes in member.items()}


def nested_as(shape: NestedShape, items: Iterable[T]) -> Nested[T]:
    """`items` in the tuples of `shape`: the inverse of `leaves`."""
    rest = iter(items)
    return tuple([nested_as(member, rest) for member in shape]) if is_tuple(shape) else next(rest)


def leaves(nested: Nested[T]) -> list[T]:
    """The items in nested tuples, depth first."""
    if not isinstance(nested, tuple):
        return [nested]
    return [leaf for member in nested for leaf in leaves(member)]


class _Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...


def shape_of(value: Nested[_Shaped]) -> NestedShape:
    return tuple(map(shape_of, value)) if isinstance(value, tuple) else value.shape


def map_leaves(function: Callable[[T], U], nested: Nested[T]) -> Nested[U]:
    if isinstance(nested, tuple):
        return tuple([map_leaves(function, member) for member in nested])
    return function(nested)


def show(shape: NestedShape | None) -> str:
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
