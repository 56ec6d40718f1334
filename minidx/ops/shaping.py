"""Rearranging, repeating and joining."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from minidx.compiler.graph import tensor as graph
from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.tensor import Operand, Tensor, as_tensor
from minidx.config.rules import COUNT, INTEGER
from minidx.errors import ConfigError, ShapeError
from minidx.shapes import Shape, differ, only_shapes

Axes: TypeAlias = int | Sequence[int] | None


def checked_axes(x: Tensor, axis: Axes) -> list[int]:
    rank = len(x.shape)
    if axis is None:
        return list(range(rank))
    axes = axis if isinstance(axis, Sequence) else [axis]
    if any(not -rank <= a < rank for a in axes) or len({a % rank for a in axes}) < len(axes):
        raise ShapeError(f"axis {axis} doesn't fit shape {x.shape}; the batch axis doesn't count")
    return [a % rank for a in axes]


def broadcast_to(x: Operand, shape: Shape) -> Tensor:
    """`x` broadcast to `shape`, by NumPy's rules."""
    x = as_tensor(x)
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    fits = len(x.shape) <= len(shape) and all(have in (1, want) for have, want in pairs)
    if not fits or any(n < 1 for n in shape):
        raise ShapeError(f"can't broadcast shape {x.shape} to {shape}")
    return graph.broadcast(x, tuple(shape), x.batched)


def reshape(x: Operand, shape: Shape) -> Tensor:
    """`x` in another shape, in row-major order. One size may be -1, which is then inferred."""
    x = as_tensor(x)
    size = math.prod(x.shape)
    if list(shape).count(-1) == 1 and (rest := -math.prod(shape)) > 0 and size % rest == 0:
        shape = tuple(size // rest if n == -1 else n for n in shape)
    if math.prod(shape) != size or any(n < 1 for n in shape):
        raise ShapeError(f"can't reshape {x.shape} to {shape}")
    return graph.reshape(x, tuple(shape))


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """`x` with its axes permuted into the order `axes`. By default the axes are reversed."""
    x = as_tensor(x)
    order = checked_axes(x, axes) if axes is not None else checked_axes(x, None)[::-1]
    if len(order) != len(x.shape):
        raise ShapeError(f"transpose needs every axis of shape {x.shape} once, not {axes}")
    return graph.transpose(x, order)


def concat(tensors: Sequence[Operand], axis: int = -1) -> Tensor:
    """The tensors concatenated along `axis`. Unlike in NumPy, the default is the last axis."""
    if not tensors:
        raise ConfigError("concat needs at least one tensor")
    parts = [*map(graph.as_float, tensors)]
    (axis,) = checked_axes(parts[0], axis)
    if differ((len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in parts):
        raise ShapeError(f"can't join shapes {[x.shape for x in parts]} on axis {axis}")
    return graph.concat(parts, axis)


def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Tensors of the same shape, stacked along a new `axis`. A number is repeated to that shape."""
    parts = [*map(graph.as_float, tensors)]
    shapes = [x.shape for x in tensors if isinstance(x, Tensor | np.ndarray)]
    if differ(shapes) or not parts:
        raise ShapeError(f"stack needs one or more tensors of one shape, not {shapes}")
    parts = [broadcast_to(x, shapes[0] if shapes else ()) for x in parts]
    return graph.stack(parts, *checked_axes(parts[0][None], axis))


def moved_axis(x: Tensor, source: int, target: int) -> Tensor:
    rank = len(x.shape)
    order = [axis for axis in range(rank) if axis != source % rank]
    order.insert(target % rank, source % rank)
    return x if order == sorted(order) else graph.transpose(x, order)


def flat_or_along(x: Operand, axis: int | None) -> tuple[Tensor, int]:
    """For the ops that flatten `x` if they are given no axis."""
    x = as_tensor(x)
    return (reshape(x, (-1,)), 0) if axis is None else (x, checked_axes(x, axis)[0])


def flip(x: Operand, axis: Axes = None) -> Tensor:
    """`x` with the order of its elements reversed along some axes; by default, all of them."""
    axes = checked_axes(x := as_tensor(x), axis)
    return x[*(slice(None, None, -1 if a in axes else 1) for a in range(len(x.shape)))]


def roll(x: Operand, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """`x` shifted along one or more axes, with what leaves one end coming in at the other.

    By default `x` is shifted as if it were flat.
    """
    x = as_tensor(x)
    if axis is None:
        return reshape(roll(reshape(x, (-1,)), shift, 0), x.shape)
    axes = checked_axes(x, axis)
    shifts = shift if isinstance(shift, Sequence) else [shift] * len(axes)
    if len(shifts) != len(axes) or not all(map(INTEGER.accepts, shifts)):
        raise ShapeError(f"roll needs a whole number for each axis in {axis}, not {shift}")
    if only_shapes.get():
        return x
    for along, count in zip(axes, shifts, strict=True):
        if cut := -count % x.shape[along]:
            x = graph.concat(split(x, [cut], along)[::-1], along)
    return x


def split(x: Operand, parts: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """`x` cut along `axis` into a number of equal `parts`, or at these indices."""
    (axis,) = checked_axes(x := as_tensor(x), axis)
    size = x.shape[axis]
    if not isinstance(parts, Sequence):
        if not COUNT.accepts(parts) or size % parts:
            raise ShapeError(f"can't split axis {axis} of shape {x.shape} into {parts} equal parts")
        parts = [size // parts * k for k in range(1, parts)]
    return [graph.slab(x, axis, *span) for span in itertools.pairwise([0, *parts, size])]


def eye(n: int, m: int | None = None) -> Tensor:
    """The identity matrix of `n` rows, and `m` columns if that is given."""
    COUNT.check("eye: n", n)
    COUNT.check("eye: m", m := n if m is None else m)
    return graph.apply("equal", graph.position((n, 1)), graph.position((m,)))


def diagonal(x: Tensor) -> Tensor:
    """Of the last two axes."""
    *leading, rows, columns = x.shape
    if only_shapes.get():
        return x[..., 0, : min(rows, columns)]
    return reshape(x, (*leading, -1))[..., : columns * min(rows, columns) : columns + 1]


@tame()
def diag(x: Operand) -> Tensor:
    """The diagonal of a matrix, or the diagonal matrix of a vector."""
    x = as_tensor(x)
    if len(x.shape) not in (1, 2):
        raise ShapeError(f"diag needs a vector or a matrix, not shape {x.shape}")
    return diagonal(x) if len(x.shape) == 2 else graph.apply("where", eye(*x.shape), x, 0)
