"""Elementwise functions of one value, which become a clamp or a table."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from minidx.compiler.backends.numpy import NO_MEMORY, evaluate
from minidx.compiler.graph import opset
from minidx.compiler.graph.tensor import Tensor
from minidx.export.integers.fixed_point import LIMITS, Grid, converted, integer
from minidx.shapes import Array

_LIMIT, _FAR = LIMITS["q16"], 1e30
_LONGEST_TABLE_BITS = 12


@dataclass(frozen=True)
class Function:
    """`nodes` are elementwise, and read only `root`, numbers and each other."""

    root: Tensor
    nodes: tuple[Tensor, ...]

    def __call__(self, x: Array) -> Array:
        new = {self.root: replace(self.root, shape=(), inputs=())}
        for node in self.nodes:
            new[node] = replace(node, shape=(), inputs=tuple(new.get(y, y) for y in node.inputs))
        numbers = [y for node in self.nodes for y in node.inputs if not y.batched]
        given = {new[self.root]: x}
        values = evaluate([*numbers, *new.values()], NO_MEMORY, len(x), np.dtype(float), given)
        return values[new[self.nodes[-1]]]

    def bounds(self) -> tuple[float, float] | None:
        """If it is a clamp."""
        sizes = np.geomspace(1e-6, _FAR, 2000)
        y = self(x := np.concatenate([-sizes[::-1], sizes]))
        low, high = (float(end if abs(end) < _FAR else end * np.inf) for end in (y[0], y[-1]))
        return (low, high) if np.array_equal(y, x.clip(low, high)) else None


class Table(NamedTuple):
    """Values at equal distances over all of `takes`, between which it interpolates."""

    takes: Grid
    gives: Grid
    values: tuple[int, ...]

    def of(self, x: Tensor) -> Tensor:
        shift = 16 - (len(self.values) - 2).bit_length()
        x = integer("add", "q32", x, _LIMIT)
        place = integer("shift_down", "q32", x, shift)
        beyond = integer("sub", "q32", x, integer("mul", "q32", place, 1 << shift))
        op = opset.Elementwise("look_up", self.values)
        left, right = (
            Tensor(op, (k,), x.shape, True, "q32") for k in (place, integer("add", "q32", place, 1))
        )
        rise = integer("mul", "q32", integer("sub", "q32", right, left), beyond)
        rise = integer("shift_down", "q32", integer("add", "q32", rise, 1 << shift - 1), shift)
        return converted(integer("add", "q32", left, rise), "q16")


def tabulated(f: Function, reach: float, most: float, tolerance: float) -> Table | None:
    """The shortest table for inputs within `reach` and outputs within `most` of 0 that is within
    `tolerance` steps of `f`. There is none if `f` jumps, is steep, or is not finite."""
    steps = np.arange(-_LIMIT, _LIMIT + 1)
    y = f(steps * (scale := reach / _LIMIT))
    if not np.isfinite(y).all():
        return None
    unit = max(min(float(abs(y).max()), most), 1e-30) / (_LIMIT - 1)
    y = (y / unit).clip(1 - _LIMIT, _LIMIT - 1)
    while max(np.ptp(y[: _LIMIT // 2]), np.ptp(y[-_LIMIT // 2 :])) < 0.5 < np.ptp(y):
        # It saturates. With a power of two, equal functions then share a table.
        scale = 2.0 ** np.ceil(np.log2(scale) - 1)
        y = (f(steps * scale) / unit).clip(1 - _LIMIT, _LIMIT - 1)
    grids = [Grid("q16", np.array(each), np.zeros(())) for each in (scale, unit)]
    # Where the output saturates, the table has a corner that nothing needs.
    matters = abs(y) < max(0.5 * _LIMIT, _LIMIT * (most > unit * _LIMIT))
    for bits in range(1, _LONGEST_TABLE_BITS + 1):
        knots = slice(None, None, 1 << 16 - bits)
        errors = abs(np.interp(steps, steps[knots], np.rint(y[knots])) - y)
        if errors[matters].max(initial=0) <= tolerance:
            return Table(grids[0], grids[1], tuple(np.rint(y[knots]).astype(int).tolist()))
    return None
