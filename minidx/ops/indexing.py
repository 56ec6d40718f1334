"""Selecting elements by index, and padding."""

import itertools
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from minidx.compiler.graph import tensor as graph
from minidx.compiler.graph.tensor import Tensor
from minidx.config.rules import one_of
from minidx.errors import ConfigError, ShapeError
from minidx.ops.elementwise import constant, where
from minidx.ops.products import one_hot
from minidx.ops.reductions import sum
from minidx.ops.shaping import checked_axes, reshape

# Each run of consecutive indices is a kernel to compile. Beyond this many, a mask picks them.
_MOST_RUNS = 64


def _masked(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take` for a vector of indices, by one-hot masks. It reads the whole axis for each index."""
    size, later = x.shape[axis], len(x.shape) - axis - 1
    is_named = one_hot(where(indices < 0, indices + size, indices), size)
    spread = x[*[slice(None)] * axis, None]
    return sum(where(is_named[..., *[None] * later], spread, 0), axis + 1)


def _fixed(x: Tensor, indices: list[int], axis: int) -> Tensor:
    size = x.shape[axis]
    if outside := [index for index in indices if not -size <= index < size]:
        raise ShapeError(f"take: axis {axis} of shape {x.shape} has no index {outside[0]}")
    groups = itertools.groupby(enumerate(i % size for i in indices), lambda pair: pair[1] - pair[0])
    runs = [[index for _, index in group] for _, group in groups]
    if len(runs) > _MOST_RUNS:
        return _masked(x, constant(indices), axis)
    return graph.concat([graph.slab(x, axis, run[0], run[-1] + 1) for run in runs], axis)


def take(x: Tensor, indices: Tensor | ArrayLike, axis: int | None = None) -> Tensor:
    """The elements of `x` at `indices`, as in `numpy.take`.

    Args:
        x: The tensor to take from.
        indices: Fixed integers, or a tensor. Negative ones count from the end. A fixed index that
            is out of range raises `ShapeError`. In a tensor, a value that is not a valid index
            gives 0.
        axis: The axis to index. By default `x` is flattened first.
    """
    x, (axis,) = (reshape(x, (-1,)), [0]) if axis is None else (x, checked_axes(x, axis))
    if isinstance(indices, Tensor):
        taken = _masked(x, reshape(indices, (-1,)), axis)
    elif (indices := np.asarray(indices)).dtype.kind in "iu" and indices.size:
        taken = _fixed(x, indices.ravel().tolist(), axis)
    else:
        raise ConfigError(f"take needs a tensor or whole numbers as its indices, not {indices!r}")
    return reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def pad(
    x: Tensor,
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
    one_of("constant", "edge", "reflect", "symmetric", "wrap").check("pad: mode", mode)
    try:
        widths = np.broadcast_to(pad_width, (len(x.shape), 2)).astype(int, casting="same_kind")
        before, after = map(tuple, widths.T.tolist())
        if min(before + after, default=0) < 0:
            raise ValueError(pad_width)
    except (TypeError, ValueError):
        raise ShapeError(
            f"pad_width must be a whole number of 0 or more, a pair of them, or a pair for each "
            f"axis of shape {x.shape}, not {pad_width!r}"
        ) from None
    if mode == "constant":
        return graph.pad(graph.as_float(x), before, after, float(constant_values))
    for axis, size in enumerate(x.shape):
        x = take(x, np.pad(np.arange(size), widths[axis], mode), axis)
    return x
