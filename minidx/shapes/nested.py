"""Nested tuples, such as the arrays of a net with several inputs."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias, TypeVar

from minidx.shapes import NestedShape, Shape, is_tuple

T = TypeVar("T")
U = TypeVar("U")

Nested: TypeAlias = T | tuple["Nested[T]", ...]
"""One `T`, or a tuple of two or more of these. A `T` is never a tuple itself."""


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


def map_sizes(function: Callable[[Any], object], shape: NestedShape) -> NestedShape:
    """`shape` with `function` applied to each size, and to each member whose shape is `None`."""
    return tuple(map_leaves(function, member) for member in shape)
