"""Rearranging, repeating and joining."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from minidx.compiler.graph import tensor as graph
from minidx.compiler.graph.tensor import Operand, Tensor
from minidx.errors import ConfigError, ShapeError
from minidx.shapes import Shape

Axes: TypeAlias = int | Sequence[int] | None


def checked_axes(x: Tensor, axis: Axes) -> list[int]:
    rank = len(x.shape)
    axes = range(rank) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    if any(not -rank <= a < rank for a in axes) or len({a % rank for a in axes}) < len(axes):
        raise ShapeError(f"axis {axis} doesn't fit shape {x.shape}; the batch axis doesn't count")
    return [a % rank for a in axes]


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    """`x` broadcast to `shape`, by NumPy's rules."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    fits = len(x.shape) <= len(shape) and all(have in (1, want) for have, want in pairs)
    if not fits or min(shape, default=1) < 1:
        raise ShapeError(f"can't broadcast shape {x.shape} to {shape}")
    return graph.broadcast(x, tuple(shape), x.batched)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    """`x` in another shape, in row-major order. One size may be -1, which is then inferred."""
    size = math.prod(x.shape)
    if list(shape).count(-1) == 1 and (rest := -math.prod(shape)) > 0 and size % rest == 0:
        shape = tuple(size // rest if n == -1 else n for n in shape)
    if math.prod(shape) != size or min(shape, default=1) < 1:
        raise ShapeError(f"can't reshape {x.shape} to {shape}")
    return graph.reshape(x, tuple(shape))


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """`x` with its axes permuted into the order `axes`. By default the axes are reversed."""
    order = checked_axes(x, axes) if axes is not None else checked_axes(x, None)[::-1]
    if len(order) != len(x.shape):
        raise ShapeError(f"transpose needs every axis of shape {x.shape} once, not {axes}")
    return graph.transpose(x, order)


def concat(tensors: Sequence[Tensor], axis: int = -1) -> Tensor:
    """The tensors concatenated along `axis`. Unlike in NumPy, the default is the last axis."""
    if not tensors:
        raise ConfigError("concat needs at least one tensor")
    tensors = [*map(graph.as_float, tensors)]
    (axis,) = checked_axes(tensors[0], axis)
    if len({(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in tensors}) > 1:
        raise ShapeError(f"can't join shapes {[x.shape for x in tensors]} on axis {axis}")
    return graph.concat(tensors, axis)


def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Tensors of the same shape, stacked along a new `axis`. A number is repeated to that shape."""
    parts = [*map(graph.as_float, tensors)]
    shapes = {x.shape for x in tensors if isinstance(x, Tensor)}
    if len(shapes) > 1 or not parts:
        raise ShapeError(f"stack needs one or more tensors of one shape, not {sorted(shapes)}")
    parts = [broadcast_to(x, max(shapes, default=())) for x in parts]
    return graph.stack(parts, *checked_axes(parts[0][None], axis))
