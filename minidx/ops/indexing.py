"""Selecting elements by index, and padding."""

import itertools
from typing import Literal, cast

import numpy as np
from numpy.typing import ArrayLike

from minidx.compiler.graph import tensor as graph
from minidx.compiler.graph.lookups import as_indices, dense_gather, dense_scatter, gather, scatter
from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.tensor import Operand, Tensor, as_tensor
from minidx.config.rules import COUNT, WHOLE, one_of, plain
from minidx.errors import ConfigError, ShapeError
from minidx.ops.elementwise import clamp, constant, equal, round, where
from minidx.ops.lookups import in_range
from minidx.ops.reductions import sum
from minidx.ops.shaping import checked_axes, flat_or_along, moved_axis, reshape
from minidx.shapes import Shape, only_shapes

# Each run of consecutive indices is a kernel to compile. Beyond this many, they are looked up.
_MOST_RUNS = 64
# Up to this many rows, masks pick from a table sooner than lookups, which need another layout.
_MOST_MASKED = 8


@tame()
def rows_at(table: Tensor, places: Tensor) -> Tensor:
    """Rows of a matrix, at `places` that are whole numbers in range, or -1 for zeros."""
    places, count = places[..., None], table.shape[0]
    if count <= _MOST_MASKED or not (table.batched or places.batched):
        return dense_gather(table.T, places)
    return gather(table.T, as_indices(places, count))


@tame()
def summed_at(values: Tensor, places: Tensor, count: int) -> Tensor:
    """The transpose of `rows_at`: `values` have the axes of `places`, and one more."""
    places = places[..., None]
    if count <= _MOST_MASKED or not (values.batched or places.batched):
        return dense_scatter(values, places, count).T
    return scatter(values, as_indices(places, count), count).T


@tame()
def _places(indices: Tensor, size: int) -> Tensor:
    """Negative indices count from the end, and invalid ones become -1."""
    indices = where(indices < 0, indices + size, indices)
    return where(equal(indices, round(indices)) * (indices >= 0) * (indices < size), indices, -1)


def _computed(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take` for a vector of indices."""
    x = moved_axis(graph.as_float(x), axis, 0)
    rows = rows_at(reshape(x, (x.shape[0], -1)), _places(indices, x.shape[0]))
    return moved_axis(reshape(rows, (-1, *x.shape[1:])), 0, axis)


def _fixed(x: Tensor, indices: list[int], axis: int) -> Tensor:
    size = x.shape[axis]
    if outside := [index for index in indices if not -size <= index < size]:
        raise ShapeError(f"take: axis {axis} of shape {x.shape} has no index {outside[0]}")
    if only_shapes.get():
        return _computed(x, constant(indices), axis)
    groups = itertools.groupby(enumerate(i % size for i in indices), lambda pair: pair[1] - pair[0])
    runs = [[index for _, index in group] for _, group in groups]
    if len(runs) > _MOST_RUNS:
        return _computed(x, constant(indices), axis)
    return graph.concat([graph.slab(x, axis, run[0], run[-1] + 1) for run in runs], axis)


def take(x: Operand, indices: Tensor | ArrayLike, axis: int | None = None) -> Tensor:
    """The elements of `x` at `indices`, as in `numpy.take`.

    Its cost grows with the number of indices and, in the step of a scan, with the axis too.

    Args:
        x: The tensor to take from.
        indices: Fixed integers, or a tensor. Negative ones count from the end. A fixed index that
            is out of range raises `ShapeError`. In a tensor, a value that is not a valid index
            gives 0.
        axis: The axis to index. By default `x` is flattened first.
    """
    x, axis = flat_or_along(x, axis)
    if isinstance(indices, Tensor):
        taken = _computed(x, reshape(indices, (-1,)), axis)
    elif (indices := np.asarray(indices)).dtype.kind in "iu" and indices.size:
        taken = _fixed(x, indices.ravel().tolist(), axis)
    else:
        raise ConfigError(f"take needs a tensor or whole numbers as its indices, not {indices!r}")
    return reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@tame()
def flat_places(places: Tensor, leading: Shape, size: int) -> Tensor:
    """`places` on a last axis of `size`, as places in the flattened array. -1 stays."""
    starts = graph.position((*leading, 1)) * size
    return where(places < 0, -1, places + starts) if leading else places


def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Tensor:
    """For each place on the other axes, the elements of `x` at its own `indices` along `axis`.

    It is `numpy.take_along_axis`, and PyTorch's `gather`. Indices count as in `take`.
    """
    x, indices = graph.as_float(x), graph.as_float(indices)
    (axis,) = checked_axes(x, axis)
    pairs = enumerate(zip(x.shape, indices.shape, strict=False))
    clashes = (a != axis and n != m and 1 not in (n, m) for a, (n, m) in pairs)
    if len(x.shape) != len(indices.shape) or any(clashes):
        raise ShapeError(
            f"take_along_axis needs shapes that differ only on axis {axis}, not {x.shape} and "
            f"{indices.shape}"
        )
    x, indices = moved_axis(x, axis, -1), moved_axis(indices, axis, -1)
    places = flat_places(_places(indices, x.shape[-1]), x.shape[:-1], x.shape[-1])
    return moved_axis(rows_at(reshape(x, (-1, 1)), places)[..., 0], -1, axis)


def segment_sum(values: Operand, ids: Operand, n: int) -> Tensor:
    """For each of `n` segments, the sum of the `values` whose id is its number.

    Args:
        values: The terms, along the first axis.
        ids: A vector with the segment of each term, from 0 to `n - 1`, or -1 to skip the term. Any
            other value gives NaN, or `DataError` if it comes straight from an input.
        n: The number of segments.

    Returns:
        A tensor of shape `(n, *values.shape[1:])`.
    """
    COUNT.check("segment_sum: n", n)
    values, ids = graph.as_float(values), graph.as_tensor(ids)
    if len(ids.shape) != 1 or ids.shape != values.shape[:1]:
        raise ShapeError(
            f"segment_sum needs an id for each value on the first axis of shape {values.shape}, "
            f"not ids of shape {ids.shape}"
        )
    places, faults = in_range(ids, -1, n)
    sums = summed_at(reshape(values, (values.shape[0], -1)), places, n)
    return reshape(sums if faults is None else sums + faults, (n, *values.shape[1:]))


@tame()
def interp(x: Operand, xp: Operand, fp: Operand) -> Tensor:
    """Linear interpolation at `x`, as in `numpy.interp`. Beyond the ends it is constant.

    Args:
        x: The points at which to interpolate, of any shape.
        xp: A vector of two or more increasing points.
        fp: The value at each of `xp`.
    """
    x, xp, fp = map(graph.as_float, (x, xp, fp))
    if len(xp.shape) != 1 or xp.shape != fp.shape or xp.shape[0] < 2:
        raise ShapeError(f"interp needs two vectors of one length, not {xp.shape} and {fp.shape}")
    pieces = graph.stack([xp[:-1], xp[1:] - xp[:-1], fp[:-1], fp[1:] - fp[:-1]], 1)
    own = rows_at(pieces, sum(x[..., None] >= xp[:-1], -1) - (x >= xp[0]))
    start, width, value, rise = (own[..., k] for k in range(4))
    share = where(width, (x - start) / where(width, width, 1), x >= start)
    return value + rise * clamp(share, 0, 1)


def pad(
    x: Operand,
    pad_width: ArrayLike,
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: float = 0.0,
) -> Tensor:
    """`x` with elements added before and after each axis, as in `numpy.pad`.

    Args:
        x: The tensor to pad.
        pad_width: A number, a pair `(before, after)`, or one such pair for each axis.
        mode: How to fill the padding, as in NumPy.
        constant_values: The fill value in the mode "constant".
    """
    x = as_tensor(x)
    one_of("constant", "edge", "reflect", "symmetric", "wrap").check("pad: mode", mode)
    try:
        widths = np.broadcast_to(np.array(pad_width, object), (len(x.shape), 2))
        before, after = cast(tuple[Shape, Shape], plain(widths.T))
        if not all(map(WHOLE.accepts, before + after)):
            raise ValueError(pad_width)
    except (TypeError, ValueError):
        raise ShapeError(
            f"pad_width must be a whole number of 0 or more, a pair of them, or a pair for each "
            f"axis of shape {x.shape}, not {pad_width!r}"
        ) from None
    if mode == "constant" or only_shapes.get():
        return graph.pad(graph.as_float(x), before, after, float(constant_values))
    for axis, size in enumerate(x.shape):
        x = take(x, np.pad(np.arange(size), (before[axis], after[axis]), mode), axis)
    return x
