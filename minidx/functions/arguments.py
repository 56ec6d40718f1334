"""The checked arguments of a call, and the template for which a function is traced."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from minidx.compiler.precision import DType
from minidx.functions.layout import Layout
from minidx.functions.rows import Rows
from minidx.gradients import Gradients
from minidx.shapes import Shape

Template: TypeAlias = tuple[object, ...]
"""Nested tuples, with a `Fed` for an array, `float` for a number and a `Layout` for a container.
Anything else is passed as it is."""


@dataclass(frozen=True)
class Fed:
    """Stands for the array `name`, whose rows have this shape."""

    name: str
    shape: Shape
    dtype: DType


def map_values(function: Callable[[Any], object], value: object) -> Any:
    """As `map_leaves`, but a container is a leaf."""
    if isinstance(value, tuple) and not isinstance(value, Gradients):
        return tuple([map_values(function, member) for member in value])
    return function(value)


def _nested(rows: Rows, name: str) -> object:
    if spec := rows.specs.get(name):
        return Fed(name, spec.shape, "int32" if spec.is_index else "float")
    if not any(other.startswith(f"{name}[") for other in rows.specs):
        return None
    members = (_nested(rows, f"{name}[{k}]") for k in itertools.count())
    return tuple(itertools.takewhile(bool, members))


@dataclass(frozen=True)
class Arguments:
    """`values` have a `Fed` in place of each array of `rows`."""

    rows: Rows
    values: tuple[object, ...]

    @classmethod
    def of(cls, rows: Rows, names: Iterable[str], *others: object) -> Arguments:
        """The arrays `names`, and then `others`. The arrays `x[0]` and `x[1]` make a tuple `x`, and
        an array that is absent is `None`."""
        return cls(rows, (*(_nested(rows, name) for name in names), *others))

    def split(self) -> tuple[Template, list[float | Gradients]]:
        """The template, and the numbers and containers, which all rows share."""
        shared: list[float | Gradients] = []

        def stand_in(value: object) -> object:
            if isinstance(value, bool) or not isinstance(value, (int, float, Gradients)):
                return value
            shared.append(value)
            return Layout.of(value) if isinstance(value, Gradients) else float

        return map_values(stand_in, self.values), shared
