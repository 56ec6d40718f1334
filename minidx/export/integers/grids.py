"""Choosing the scale and the center with which a value is stored."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from minidx.compiler.graph import opset
from minidx.compiler.graph.folding import compacted
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.precision import FixedPoint
from minidx.errors import DataError
from minidx.export import patterns
from minidx.export.integers.calibration import Seen
from minidx.export.integers.fixed_point import LIMITS, Grid
from minidx.export.integers.plan import MOVES, Plan
from minidx.export.integers.weights import widened
from minidx.shapes import Array

HEADROOM = 4
"""16 bits saturate no sooner than this many times as far from the center as calibration went."""

# Keeps a scale and its inverse among the normal numbers of float32.
_NARROWEST, _WIDEST = 1e-30, 1e30
_MOST_SAMPLED = 1 << 16


def _over(f: Callable[..., Array], values: Array, axes: Collection[int]) -> Array:
    """`values` reduced along all but `axes`."""
    others = tuple(axis for axis in range(values.ndim) if axis not in axes)
    return np.asarray(f(values, others, keepdims=True), float)


@dataclass(frozen=True)
class Grids:
    plan: Plan
    seen: Mapping[Tensor, Seen]
    has_narrow_weights: bool

    def range_of(self, node: Tensor) -> Seen:
        seen = self.seen[node]
        if not np.isfinite([seen.low, seen.high]).all():
            raise DataError(f"on the calibration rows, {self.plan.describe(node)} is not finite")
        return seen

    def free_axes(self, node: Tensor) -> set[int] | None:
        """Those along which the scale can change at no cost, if anything limits them."""
        users = (user for user in self.plan.users[node] if user in self.plan.integers)
        found = [axes for user in users if (axes := self._allowed(node, user)) is not None]
        return set.intersection(*found) if found else None

    def _allowed(self, x: Tensor, user: Tensor) -> set[int] | None:
        axes, op = set(range(len(x.shape))), user.op
        if isinstance(op, opset.Contract):
            own, weights = (op.left, op.right) if x is user.inputs[0] else (op.right, op.left)
            return {axis for axis in axes if own[axis] in weights}
        if isinstance(op, opset.Fold):
            return axes & {0}
        if not isinstance(op, MOVES | opset.Reduce | opset.Argument):
            return None
        after = self.free_axes(user)
        if isinstance(op, opset.Reduce):
            kept = sorted(axes - {*op.axes})
            return {axis for k, axis in enumerate(kept) if after is None or k in after}
        if isinstance(op, opset.Argument) and x.shape != user.shape:
            return {axis + 1 for axis in after or ()}
        if after is None or isinstance(op, opset.Concat | opset.Argument):
            return after
        if isinstance(op, opset.View):
            steps = enumerate(op.mapping.steps)
            return axes - {axis for k, (axis, _) in steps if k not in after and user.shape[k] > 1}
        if isinstance(op, opset.Pad):
            return {axis for axis in after if x.shape[axis] == user.shape[axis]}
        places = (compacted(index.reshape(user.shape)).shape for index in np.indices(x.shape))
        return {
            a
            for a, shape in enumerate(places)
            if all(n == 1 or k in after for k, n in enumerate(shape))
        }

    def readers(self, node: Tensor) -> list[Tensor]:
        """Its users, and those of what only moves it."""
        moves = [
            user for user in self.plan.users[node] if isinstance(user.op, MOVES | opset.Reduce)
        ]
        return self.plan.users[node] + [x for user in moves for x in self.readers(user)]

    def _matrix_after(self, node: Tensor) -> Array | None:
        """That of the dense layer that alone reads `node`, as its last axis or flattened."""
        if node in self.plan.ends or len(self.plan.users[node]) != 1:
            return None
        (user,) = self.plan.users[node]
        if user.op == opset.Reshape():
            return self._matrix_after(user) if len(user.shape) == 1 else None
        if not (dense := patterns.as_matrix_product(user)):
            return None
        matrix = self.plan.net.constants.of(dense.matrix).astype(float)
        return matrix if dense.transposed else matrix.T

    def grid(
        self,
        node: Tensor,
        dtype: FixedPoint,
        axes: Collection[int],
        *,
        is_symmetric: bool = False,
        least: Array | float = 0,
        bounds: tuple[float, float] = (-math.inf, math.inf),
    ) -> Grid:
        """For the values of `node`, which lie within `bounds`. It spans at least `least`."""
        seen, limit = self.range_of(node), LIMITS[dtype]
        low, high = _over(np.min, seen.low, axes), _over(np.max, seen.high, axes)
        is_one_sided = bounds[0] == 0 and not is_symmetric
        # Padding needs the same integer for 0 everywhere.
        is_padded = any(isinstance(x.op, opset.Pad | opset.Fold) for x in self.readers(node))
        has_center = not (is_symmetric or is_one_sided or is_padded)
        middle = (low + high) / 2 if dtype == "q8" else _over(np.mean, seen.sample.mean(0), axes)
        center = middle if has_center else np.zeros(())
        reach = np.maximum(high - center, center - low)
        if dtype == "q8":
            steps = 2 * limit if is_one_sided else limit
            reach = reach * _least_error_share(seen.sample - center, reach, steps)
        matrix = self._matrix_after(node)
        if matrix is not None and self.has_narrow_weights and reach.size > 1:
            reach = _widened(matrix, reach, node)
        elif reach.any():
            reach = np.where(reach > 0, reach, np.median(reach[reach > 0]))
        if dtype != "q8":
            reach = reach * HEADROOM
        reach = np.maximum(reach, _over(np.max, np.broadcast_to(least, node.shape), axes))
        reach = np.minimum(reach, np.maximum(bounds[1] - center, center - bounds[0]))
        reach = reach.clip(_NARROWEST, _WIDEST)
        if is_one_sided:
            scale = reach / (2 * limit - 1)
            return Grid(dtype, scale, scale * limit)
        return Grid(dtype, reach / (limit - 1), center.astype(np.float32).astype(float))


def _widened(matrix: Array, reach: Array, node: Tensor) -> Array:
    shape = node.shape if matrix.shape[1] == math.prod(node.shape) else node.shape[-1:]
    each = np.broadcast_to(reach.reshape(reach.shape[-len(shape) :]), shape)
    wide = widened(matrix, each.ravel()).reshape(shape)
    axes = [axis for axis, size in enumerate(reach.shape[-len(shape) :]) if size > 1]
    return _over(np.min, wide, axes).reshape(reach.shape)


def _least_error_share(values: Array, reach: Array, steps: int) -> float:
    """Of `reach`. Clipping the rarest values gives finer steps to all others."""
    shares = abs(values / np.where(reach > 0, reach, 1)).ravel()
    shares = shares[:: 1 + shares.size // _MOST_SAMPLED | 1]

    def error(share: float) -> float:
        clipped = np.maximum(shares - share, 0) ** 2
        return float(np.mean(clipped + (shares > 0) * (share / steps) ** 2 / 12))

    return min((1 - k / 20 for k in range(16)), key=error)
