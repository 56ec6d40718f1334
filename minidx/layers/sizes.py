"""Arithmetic on sizes in annotations: `Plus`, `Times`, and the polynomials that they stand for."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from typing_extensions import TypeAliasType

from minidx.config import cached_property
from minidx.shapes import NestedShape, Size, is_tuple

A = TypeVar("A", bound=Size)
B = TypeVar("B", bound=Size)

MINIDX_PLUGIN = False  # the plugin makes this true for mypy

if TYPE_CHECKING and not MINIDX_PLUGIN:
    # Other checkers can't compute sizes, so for them any size fits.
    Plus = TypeAliasType("Plus", Any, type_params=(A, B))
    Times = TypeAliasType("Times", Any, type_params=(A, B))
else:

    class Plus(int, Generic[A, B]):
        """In an annotation, the sum of two sizes: `Plus[N, Literal[1]]`."""

    class Times(int, Generic[A, B]):
        """In an annotation, the product of two sizes: `Times[Literal[2], N]`."""


@dataclass(frozen=True)
class Polynomial:
    """A sum of `terms` in a canonical order. Each is a product of variables and an integer."""

    terms: tuple[tuple[tuple[str, ...], int], ...]

    @classmethod
    def of(cls, value: int | str) -> Polynomial:
        return cls._summed([((value,), 1) if isinstance(value, str) else ((), value)])

    @classmethod
    def _summed(cls, terms: Iterable[tuple[tuple[str, ...], int]]) -> Polynomial:
        factors: Counter[tuple[str, ...]] = Counter()
        for names, factor in terms:
            factors[tuple(sorted(names))] += factor
        return cls(tuple(sorted((term for term in factors.items() if term[1]), reverse=True)))

    def __add__(self, other: Polynomial) -> Polynomial:
        return self._summed(self.terms + other.terms)

    def __mul__(self, other: Polynomial) -> Polynomial:
        return self._summed((a + b, m * n) for a, m in self.terms for b, n in other.terms)

    def renamed(self, names: Mapping[str, str]) -> Polynomial:
        return self._summed((tuple(names[n] for n in old), factor) for old, factor in self.terms)

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset(name for names, _ in self.terms for name in names)

    @cached_property
    def name(self) -> str | None:
        """The variable's name, if this polynomial is a single variable."""
        return next((name for name in self.variables if self == Polynomial.of(name)), None)

    def at(self, values: Mapping[str, Any]) -> Any:
        """The value for these variables, or `None` if one of them has no value."""
        if self.name:
            return values.get(self.name)
        if any(values.get(name) is None for name in self.variables):
            return None
        return sum(factor * math.prod(values[n] for n in names) for names, factor in self.terms)

    def solved(self, size: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        """Solve `self == size` for the one variable not in `values`. Empty if impossible."""
        if size is None or len(unknown := self.variables - values.keys()) != 1:
            return {}
        (name,) = unknown
        if self.name:
            return {name: size}
        start, first = (self.at({**values, name: k}) for k in (0, 1))
        if not all(isinstance(n, int) for n in (size, start, first)):
            return {}
        found = (size - start) // (first - start)
        return {name: found} if found > 0 and self.at({**values, name: found}) == size else {}


def matched(pattern: NestedShape | None, shape: NestedShape | None, values: dict[str, Any]) -> None:
    """Add to `values` the variables of `pattern` that the last axes of `shape` determine."""
    if pattern is None or shape is None or is_tuple(pattern) != is_tuple(shape):
        return
    for wanted, given in zip(reversed(pattern), reversed(shape), strict=False):
        if isinstance(wanted, tuple):
            matched(wanted, given, values)
        elif isinstance(wanted, Polynomial):
            values |= wanted.solved(given, values)


def filled(pattern: NestedShape | None, values: Mapping[str, Any]) -> NestedShape | None:
    """`pattern` with each polynomial replaced by its value, or by `None` if that is unknown."""
    if pattern is None:
        return None
    return tuple(
        filled(n, values)
        if isinstance(n, tuple)
        else n.at(values)
        if isinstance(n, Polynomial)
        else n
        for n in pattern
    )


def names_in(pattern: NestedShape) -> NestedShape:
    """`pattern` with the name of each size that is one variable, and `None` for any other."""

    def name(size: object) -> object:
        if isinstance(size, Polynomial):
            return size.name
        return names_in(size) if isinstance(size, tuple) else None

    return tuple(map(name, pattern))
