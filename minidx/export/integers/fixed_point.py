"""Real values as weighted sums of integers, and the code that rounds them to a new scale."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minidx import ops
from minidx.compiler.graph.folding import compacted
from minidx.compiler.graph.opset import FunctionName
from minidx.compiler.graph.tensor import Tensor, broadcast, constant, elementwise
from minidx.compiler.precision import FixedPoint
from minidx.export.graph import Constants
from minidx.shapes import Array, Shape

LIMITS: dict[FixedPoint, int] = {"q8": 1 << 7, "q16": 1 << 15, "q32": 1 << 31, "q64": 1 << 63}
_MOST_STEPS = 2.0**44


def holding(bound: float, least: FixedPoint = "q32") -> FixedPoint:
    """The narrowest type for integers of this size."""
    return next(dtype for dtype, limit in LIMITS.items() if max(bound, LIMITS[least] - 1) < limit)


def integer(function: FunctionName, dtype: FixedPoint, *operands: Tensor | int) -> Tensor:
    tensors = (x if isinstance(x, Tensor) else constant(x, dtype=dtype) for x in operands)
    return elementwise(function, *tensors, dtype=dtype)


def converted(x: Tensor, dtype: FixedPoint) -> Tensor:
    return x if x.dtype == dtype else integer("to_index", dtype, x)


class Term(NamedTuple):
    """`scale * integers`. No input can take the integers further than `bound` from 0."""

    integers: Tensor
    scale: Array
    bound: int

    def plus(self, offset: Array | float) -> Sum:
        return Sum(self.integers.shape, (self,), np.asarray(offset))


@dataclass(frozen=True)
class Sum:
    """The terms plus `offset`. Linear operations on it are exact, and add no code."""

    shape: Shape
    terms: tuple[Term, ...]
    offset: Array

    def __add__(self, other: Sum) -> Sum:
        terms = {term.integers: term for term in self.terms}
        for term in other.terms:
            same = terms.get(term.integers)
            terms[term.integers] = term._replace(scale=same.scale + term.scale) if same else term
        shape = np.broadcast_shapes(self.shape, other.shape)
        return Sum(shape, tuple(terms.values()), self.offset + other.offset)

    def __mul__(self, factor: Array | float) -> Sum:
        terms = tuple(term._replace(scale=term.scale * factor) for term in self.terms)
        return Sum(np.broadcast_shapes(self.shape, np.shape(factor)), terms, self.offset * factor)

    @property
    def term(self) -> Term:
        """The only one."""
        (term,) = self.terms
        return term

    @property
    def worst(self) -> Array:
        """How far the terms can take it."""
        return sum((abs(term.scale) * term.bound for term in self.terms), np.zeros(()))

    @property
    def axes(self) -> set[int]:
        """Those along which a scale or the offset changes."""
        shapes = (
            compacted(np.broadcast_to(a, self.shape)).shape
            for a in (self.offset, *(t.scale for t in self.terms))
        )
        return {axis for shape in shapes for axis, size in enumerate(shape) if size > 1}


class Grid(NamedTuple):
    """An integer `q` of this type stands for `scale * q + center`."""

    dtype: FixedPoint
    scale: Array
    center: Array

    def of(self, integers: Tensor) -> Sum:
        return Term(integers, self.scale, LIMITS[self.dtype]).plus(self.center)


@dataclass(frozen=True)
class Rounder:
    """Builds conversions, whose constants get names that start with `stem`."""

    constants: Constants
    stem: str

    def array(self, name: str, values: Array, dtype: FixedPoint | None = None) -> Tensor:
        """Without a `dtype` they are floats. Integers are stored as narrow as they can be."""
        values = compacted(np.asarray(values))
        if values.size == 1:
            number = values.astype(np.int64 if dtype else self.constants.dtype).item()
            return constant(number, dtype=dtype or "float")
        kind = f"int{holding(abs(values).max(), 'q8')[1:]}" if dtype else self.constants.dtype
        return self.constants.add(f"{self.stem}.{name}".lstrip("."), values.astype(kind))

    def from_float(self, x: Tensor, grid: Grid) -> Sum:
        """It saturates, and NaN becomes the least integer."""
        limit, center = LIMITS[grid.dtype], grid.center.astype(self.constants.dtype)
        gain = (1 / grid.scale).astype(self.constants.dtype)
        steps = (x - self.array("center", center) if center.any() else x) * self.array("gain", gain)
        inside = ops.where(steps > -limit, ops.where(steps < limit - 1, steps, limit - 1), -limit)
        return grid.of(converted(ops.round(inside), grid.dtype))

    def to_float(self, value: Sum) -> Tensor:
        terms = (
            elementwise("to_float", x) * self.array("scale", scale) for x, scale, _ in value.terms
        )
        return broadcast(sum(terms, self.array("offset", value.offset)), value.shape, True)

    def rounded(
        self, value: Sum, grid: Grid, low: float = -math.inf, high: float = math.inf
    ) -> Sum:
        """`value` on `grid`, between two bounds. No step of the way can overflow."""
        limit, offset = LIMITS[grid.dtype], (value.offset - grid.center) / grid.scale
        value = value * (1 / grid.scale)
        # On a grid that is far too fine, all but its center saturates anyway.
        shrunk = _MOST_STEPS / np.maximum(value.worst + abs(offset), _MOST_STEPS)
        value, offset = value * shrunk, offset * shrunk
        reach, fraction = float((value.worst + abs(offset)).max()) + 2, 8
        if grid.dtype == "q8" and (size := float(abs(offset).max()) + 1) < 1 << 13:
            fraction = min(fraction, int(15 - math.log2(size)))  # then offsets take 16 bits
        if reach < 1 << 28:
            fraction = min(fraction, int(30 - math.log2(reach)))
        wide = holding(reach * 2.0 ** (fraction + 1))
        terms = [self._scaled(term, fraction, wide, abs(offset) + limit) for term in value.terms]
        # Each shift rounds down.
        offset = np.rint((offset + 0.5) * 2.0**fraction + (len(terms) - 1) / 2)
        add: Callable[[Tensor, Tensor], Tensor] = functools.partial(integer, "add", wide)
        total = functools.reduce(add, [*terms, self.array("offset", offset, wide)])
        total = integer("shift_down", wide, total, fraction)
        clamps: dict[FunctionName, float] = {"maximum": low, "minimum": high}
        for function, bound in clamps.items():
            steps = np.rint((bound - grid.center) / grid.scale).clip(-limit, limit - 1)
            total = integer(function, wide, total, self.array(function, steps, wide))
        return grid.of(broadcast(converted(total, grid.dtype), value.shape, True))

    def _scaled(self, term: Term, fraction: int, wide: FixedPoint, typical: Array) -> Tensor:
        """The term with `fraction` more bits. Its multipliers take 16 bits if that changes a value
        of the `typical` size by less than a quarter."""
        largest, room = float(abs(term.scale).max()) or 1, 62 - term.bound.bit_length()
        exponent = math.frexp(largest * (1 + 2.0**-14))[1]
        size = np.minimum(typical, abs(term.scale) * term.bound)
        for bits in (min(15, room), min(31, room)):
            shift = min(max(bits - fraction - exponent, 0), 62)
            exact = term.scale * 2.0 ** (fraction + shift)
            multipliers = np.rint(exact)
            if (abs(multipliers - exact) * size <= abs(exact) / 4).all():
                break
        dtype = holding(max(term.bound * float(abs(multipliers).max()), 2.0**shift), wide)
        factor = self.array("multiplier", multipliers, holding(abs(multipliers).max()))
        product = integer("mul", dtype, term.integers, factor)
        return converted(integer("shift_down", dtype, product, shift), wide)
