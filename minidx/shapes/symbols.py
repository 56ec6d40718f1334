"""Sizes that are symbols, such as `n` and `4 * n`. Shape rules take them for numbers."""

from __future__ import annotations

import itertools
import math
import numbers
import re
from collections.abc import Callable
from typing import Any

from minidx.shapes import NestedShape, only_shapes
from minidx.shapes.polynomials import Polynomial
from minidx.shapes.unknowns import Unknown, decide

_FRESH = itertools.count()


class Symbol(Unknown):
    """A polynomial in three kinds of variable. A type variable, `N`, is at least 1. An `int`
    parameter, `n@12` with its line, or a quotient may be 0. An `opaque` size, `?@7!`, is at least
    1.

    In ops, the code must hold for all values of the type variables, so they equal no other size.
    """

    def __init__(self, polynomial: Polynomial) -> None:
        self.polynomial = polynomial

    def _with(self, other: object, combine: Callable[[Polynomial, Polynomial], Polynomial]) -> Any:
        if isinstance(other, Symbol | int):
            return symbolic(combine(self.polynomial, _polynomial(other)))
        return Unknown()

    def __add__(self, other: object = None) -> Any:
        return self._with(other, Polynomial.__add__)

    def __mul__(self, other: object = None) -> Any:
        return self._with(other, Polynomial.__mul__)

    def __neg__(self, other: object = None) -> Any:
        return self * -1

    def __sub__(self, other: Any = None) -> Any:
        return self + -other

    def __rsub__(self, other: object = None) -> Any:
        return -self + other

    def __radd__(self, other: object = None) -> Any:
        return self + other

    def __rmul__(self, other: object = None) -> Any:
        return self * other

    def __floordiv__(self, other: object = None) -> Any:
        if not isinstance(other, Symbol | int):
            return Unknown()
        # A number need not divide the constant term: (2n + 1) // 2 is n.
        number = dict(self.polynomial.terms).get((), 0) if isinstance(other, int) else 0
        rest = self.polynomial + Polynomial.of(-number)
        if (found := rest.divided(_polynomial(other))) is None:
            a, b = (f"({n})" if " " in str(n) else n for n in (self, other))
            name = f"({a} // {b})@{hash((self, other))}".replace("`", "")
            return Symbol(Polynomial.of(name))
        return symbolic(found) + (number and number // other)

    def __mod__(self, other: Any = None) -> Any:
        return self - self // other * other

    def __float__(self) -> float:
        return math.nan

    def __gt__(self, other: object = None) -> bool:
        if not isinstance(difference := self - other, Symbol):
            return bool(difference > 0)
        polynomial = difference.polynomial
        signs = {factor > 0 for names, factor in polynomial.terms if names}
        # With one sign, it is monotonic from its value at the least sizes.
        least = polynomial.at({name: int(_is_size(name)) for name in polynomial.variables})
        return bool(least > 0) if signs == {least > 0} else decide(polynomial)

    def __ge__(self, other: object = None) -> bool:
        return bool(self + 1 > other)

    def __lt__(self, other: object = None) -> bool:
        return not self >= other

    def __le__(self, other: object = None) -> bool:
        return not self > other

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Symbol | int):
            return isinstance(other, Unknown) and self._either()
        if isinstance(difference := self - other, int):
            return not difference
        if only_shapes.get() and "@" not in "".join(difference.polynomial.variables):
            return False
        # A size is never 0, so neither is a variable that it is a multiple of.
        factors = set.intersection(*(set(names) for names, _ in self.polynomial.terms))
        terms = difference.polynomial.terms
        has_one_sign = len({factor > 0 for _, factor in terms}) == 1
        is_apart = any(all(_is_size(n) or n in factors for n in names) for names, _ in terms)
        if has_one_sign and is_apart:
            return False
        return decide(frozenset((terms, (-difference).polynomial.terms)))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self, other: object = None) -> bool:
        return all(factor > 0 for _, factor in self.polynomial.terms) or self._either()

    def __hash__(self) -> int:
        return hash(self.polynomial)

    def __format__(self, _: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        terms = (
            " * ".join(([str(factor)] if factor != 1 or not names else []) + list(names))
            for names, factor in self.polynomial.terms
        )
        text = re.sub(r"@-?\d+!?", "", " + ".join(terms)).replace("+ -", "- ")
        return "?" if "?" in text else f"`{text}`"


numbers.Integral.register(Symbol)


def _polynomial(size: Symbol | int) -> Polynomial:
    return size.polynomial if isinstance(size, Symbol) else Polynomial.of(size)


def _is_size(name: str) -> bool:
    return name.endswith("!") or "@" not in name


def opaque() -> Any:
    """A new size, which may equal any other."""
    return Symbol(Polynomial.of(f"?@{next(_FRESH)}!"))


def with_symbols(shape: NestedShape) -> NestedShape:
    """`shape` with a new symbol for each size that is not known."""

    def filled(size: Any) -> Any:
        if type(size) is tuple:
            return with_symbols(size)
        return opaque() if size is None else size

    return tuple(map(filled, shape))


def without_unknowns(shape: NestedShape) -> NestedShape:
    """`shape` with `None` for each size that depends on an unknown, or on a new symbol."""

    def known(size: Any) -> Any:
        if type(size) is tuple:
            return without_unknowns(size)
        return None if isinstance(size, Unknown) and "?" in repr(size) else size

    return tuple(map(known, shape))


def symbolic(polynomial: Polynomial) -> Symbol | int:
    return Symbol(polynomial) if polynomial.variables else int(polynomial.at({}))
