"""Arithmetic on sizes in annotations: `Plus`, `Times`, and shapes that are made of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from typing_extensions import TypeAliasType

from minidx.shapes import NestedShape, Size, is_tuple
from minidx.shapes.nested import map_sizes
from minidx.shapes.polynomials import Polynomial

A = TypeVar("A", bound=Size)
B = TypeVar("B", bound=Size)

MINIDX_PLUGIN = False  # the plugin makes this true for mypy

if not TYPE_CHECKING or MINIDX_PLUGIN:

    class Plus(int, Generic[A, B]):
        """In an annotation, the sum of two sizes: `Plus[N, Literal[1]]`."""

    class Times(int, Generic[A, B]):
        """In an annotation, the product of two sizes: `Times[Literal[2], N]`."""

else:
    # Other checkers can't compute sizes, so for them any size fits. pyright reads the last.
    Plus = TypeAliasType("Plus", Any, type_params=(A, B))
    Times = TypeAliasType("Times", Any, type_params=(A, B))


def bind_variables(
    pattern: NestedShape | None, shape: NestedShape | None, values: dict[str, Any]
) -> None:
    """Add to `values` the variables of `pattern` that the last axes of `shape` determine."""
    if pattern is None or shape is None or is_tuple(pattern) != is_tuple(shape):
        return
    for wanted, given in zip(reversed(pattern), reversed(shape), strict=False):
        if isinstance(wanted, tuple):
            bind_variables(wanted, given, values)
        elif isinstance(wanted, Polynomial):
            values |= wanted.solved(given, values)


def filled(pattern: NestedShape | None, values: Mapping[str, Any]) -> NestedShape | None:
    """`pattern` with each polynomial replaced by its value, or by `None` if that is unknown."""
    if pattern is None:
        return None
    return map_sizes(lambda n: n.at(values) if isinstance(n, Polynomial) else n, pattern)


def names_in(pattern: NestedShape) -> NestedShape:
    """`pattern` with the name of each size that is one variable, and `None` for any other."""
    return map_sizes(lambda n: n.name if isinstance(n, Polynomial) else None, pattern)
