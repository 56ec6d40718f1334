"""Shapes, and operators that only move elements. Only a fixed array can be empty."""

import itertools
import math
from typing import Literal

import numpy as np

from minidx import ops
from minidx.compiler.graph.tensor import Tensor
from minidx.errors import ConfigError, ShapeError
from minidx.importing.table import Context, Ints, Value, as_tensor, check_size, operator
from minidx.importing.unit_axes import reshaped, with_rank
from minidx.ops.shaping import checked_axes
from minidx.shapes import Array, Shape, broadcast_shapes
from minidx.shapes.strides import ceil_div

_INT64 = np.dtype(np.int64)


def _in_shape(x: Value, shape: Shape) -> Value:
    return reshaped(x, shape) if isinstance(x, Tensor) else x.reshape(shape)


@operator("Shape")
def _shape(x: Value, *, start: int = 0, end: int | None = None, at: Context) -> Array:
    at.gives = [_INT64]
    return np.array(x.shape[start:end], _INT64)


@operator("Size")
def _size(x: Value, *, at: Context) -> Array:
    at.gives = [_INT64]
    return np.array(math.prod(x.shape))


@operator("Expand")
def _expand(x: Value, shape: Ints) -> Value:
    if (whole := broadcast_shapes(x.shape, tuple(shape))) is None:
        raise ShapeError(f"can't broadcast shape {x.shape} to {tuple(shape)}")
    return ops.broadcast_to(as_tensor(x), whole) if all(whole) else np.zeros(whole)


@operator("ConstantOfShape")
def _constant_of_shape(shape: Ints, *, value: Array | None = None, at: Context) -> Value:
    value = np.zeros((), np.float32) if value is None else value.reshape(())
    at.gives = [value.dtype]
    return _expand(value, shape)


@operator("Range")
def _range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    check_size(count := math.ceil((limit.item() - start.item()) / delta.item()))
    return np.asarray(start + np.arange(count) * delta)


@operator("Reshape")
def _reshape(x: Value, shape: Ints, *, allowzero: int = 0) -> Value:
    return _in_shape(x, tuple(n if n or allowzero else x.shape[a] for a, n in enumerate(shape)))


@operator("Flatten")
def _flatten(x: Value, *, axis: int = 1) -> Value:
    return _in_shape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _outline(x: Value) -> Array:
    """An array of this shape that takes no memory."""
    return np.broadcast_to(False, x.shape)


@operator("Squeeze")
def _squeeze(x: Value, axes: Ints | None = None) -> Value:
    return _in_shape(x, _outline(x).squeeze(tuple(axes) if axes else None).shape)


@operator("Unsqueeze")
def _unsqueeze(x: Value, axes: Ints) -> Value:
    return _in_shape(x, np.expand_dims(_outline(x), tuple(axes)).shape)


@operator("Transpose")
def _transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    if perm and x.shape[0] == 1 and perm[0] == 0 and len(perm) > 1:
        inner = [axis - 1 for axis in checked_axes(x, perm)[1:]]
        return with_rank(ops.transpose(reshaped(x, x.shape[1:]), inner), len(x.shape))
    return ops.transpose(x, perm)


@operator("Concat")
def _concat(*inputs: Value, axis: int) -> Value:
    parts = [x for x in inputs if all(x.shape)] or inputs
    if all(isinstance(x, np.ndarray) for x in parts):
        check_size(sum(math.prod(x.shape) for x in parts))
        return np.concatenate([x for x in parts if isinstance(x, np.ndarray)], axis)
    return ops.concat([*map(as_tensor, parts)], axis)


def _sliced(x: Value, spans: dict[int, slice]) -> Value:
    key = [slice(None)] * len(x.shape)
    for axis, span in spans.items():
        key[axis] = span
    if not all(shape := _outline(x)[*key].shape):
        return np.zeros(shape)
    return x if shape == x.shape and all((s.step or 1) > 0 for s in key) else x[*key]


@operator("Slice")
def _slice(
    x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    spans = zip(axes, starts, ends, steps, strict=True)
    # Going backward from before the first element, ONNX takes that element, and Python none.
    return _sliced(x, {a: slice(max(at, -x.shape[a]), end, step) for a, at, end, step in spans})


@operator("Split", outputs=None)
def _split(
    x: Value, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, at: Context
) -> list[Value]:
    split = split or [ceil_div(x.shape[axis], len(at.gives))] * len(at.gives)
    cuts = itertools.pairwise([0, *itertools.accumulate(split)])
    return [_sliced(x, {axis: slice(*cut)}) for cut in cuts]


@operator("Tile")
def _tile(x: Tensor, repeats: Ints) -> Tensor:
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = reshaped(x, tuple(n for size in x.shape for n in (1, size)))
    tiles = ops.broadcast_to(spaced, tuple(n for pair in pairs for n in pair))
    return reshaped(tiles, tuple(map(math.prod, pairs)))


@operator("Pad")
def _pad(
    x: Tensor,
    pads: Ints,
    value: Array | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    widths = np.zeros((len(x.shape), 2), int)
    widths[[*(axes or range(len(x.shape)))]] = np.reshape(pads, (2, -1)).T
    cuts = zip(np.maximum(-widths, 0).tolist(), x.shape, strict=True)
    x = as_tensor(_sliced(x, dict(enumerate(slice(a, size - b) for (a, b), size in cuts))))
    if mode != "constant":
        check_size(widths.max())
    fill = 0.0 if value is None or not value.size else float(value.item())
    skipped = int(len(x.shape) > 1 and x.shape[0] == 1 and not (widths[0] > 0).any())
    inner = reshaped(x, x.shape[skipped:])
    padded = ops.pad(inner, np.maximum(widths[skipped:], 0).tolist(), mode, constant_values=fill)
    return with_rank(padded, len(x.shape))


@operator("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (count, _, height, width), side = x.shape, blocksize
    if mode == "DCR":
        x = ops.transpose(reshaped(x, (count, side, side, -1, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        x = ops.transpose(reshaped(x, (count, -1, side, side, height, width)), (0, 1, 4, 2, 5, 3))
    return reshaped(x, (count, -1, height * side, width * side))


@operator("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (count, channels, *space), side = x.shape, blocksize
    if any(size % side for size in space):
        raise ConfigError(f"blocks of {side} don't fit shape {x.shape}")
    height, width = (size // side for size in space)
    x = reshaped(x, (count, channels, height, side, width, side))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshaped(ops.transpose(x, order), (count, -1, height, width))
