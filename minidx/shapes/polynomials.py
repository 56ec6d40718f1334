"""Sums and products of named sizes, in a canonical form."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any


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

    def divided(self, divisor: Polynomial) -> Polynomial | None:
        """The exact quotient, if `divisor` is one term that divides every term, or is `self`."""
        if self == divisor:
            return Polynomial.of(1)
        if len(divisor.terms) != 1:
            return None
        ((own, number),) = divisor.terms
        if any(factor % number or Counter(own) - Counter(names) for names, factor in self.terms):
            return None
        return self._summed(
            ((*(Counter(names) - Counter(own)).elements(),), factor // number)
            for names, factor in self.terms
        )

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
