"""Reading and writing elements by index. An index that is out of range gives an error or NaN."""

import math
from collections.abc import Iterable
from typing import Literal, TypeAlias

import numpy as np

from minidx import ops
from minidx.compiler.graph.tensor import Tensor, position
from minidx.importing.operators.elementwise import truncated
from minidx.importing.table import Context, Value, as_tensor, check_size, operator
from minidx.importing.unit_axes import reshaped
from minidx.ops.indexing import summed_at
from minidx.ops.lookups import in_range
from minidx.ops.shaping import moved_axis
from minidx.shapes import Shape
from minidx.shapes.strides import dense_strides

_Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min"]


def _from_start(indices: Value, size: int) -> tuple[Value, Tensor | float]:
    """Negative indices count from the end. The second result is NaN if any is out of range."""
    if not isinstance(indices, Tensor):
        if indices.size and not -size <= indices.min() <= indices.max() < size:
            raise IndexError(f"an index is out of range for an axis of size {size}")
        return indices % size, 0.0
    places, faults = in_range(indices, -size, size)
    return ops.where(places < 0, places + size, places), 0.0 if faults is None else faults


def _spoiled(y: Tensor, faults: Tensor | float) -> Tensor:
    return y + faults if isinstance(faults, Tensor) else y


@operator("Gather")
def _gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis, (places, faults) = range(len(x.shape))[axis], _from_start(indices, x.shape[axis])
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if not all(shape):
        return np.zeros(shape)
    if not isinstance(x, Tensor) and not isinstance(places, Tensor):
        check_size(math.prod(shape))
        return np.asarray(np.take(x, places, axis))
    return _spoiled(ops.take(as_tensor(x), places, axis), faults)


def _counted(shape: Shape, axis: int, like: Value) -> Value:
    """Each element's index along `axis`."""
    column = (shape[axis], *[1] * (len(shape) - axis - 1))
    return position(column) if isinstance(like, Tensor) else np.arange(shape[axis]).reshape(column)


def _flat_places(along: Iterable[Value], shape: Shape) -> Value:
    """From the indices along each axis."""
    first, *rest = (x * stride for x, stride in zip(along, dense_strides(shape), strict=True))
    return sum(rest, first)


def _element_places(shape: Shape, indices: Value, axis: int) -> tuple[Value, Tensor | float]:
    """In the flattened array of `shape`."""
    axis, (places, faults) = range(len(shape))[axis], _from_start(indices, shape[axis])
    along = (
        places if a == axis else _counted(indices.shape, a, indices) for a in range(len(shape))
    )
    return _flat_places(along, shape), faults


def _slice_places(shape: Shape, indices: Value, shared: int = 0) -> tuple[Value, Tensor | float]:
    """The last axis of `indices` has an index for each axis of `shape` after the `shared` ones."""
    outer = indices.shape[:-1]
    found = [_from_start(indices[..., k], size) for k, size in enumerate(shape[shared:])]
    along = [*(_counted(outer, axis, indices) for axis in range(shared)), *(x for x, _ in found)]
    return _flat_places(along, shape), sum((faults for _, faults in found), 0.0)


@operator("GatherElements")
def _gather_elements(x: Tensor, indices: Value, *, axis: int = 0) -> Tensor:
    places, faults = _element_places(x.shape, indices, axis)
    return _spoiled(ops.take(x, places), faults)


@operator("GatherND")
def _gather_nd(x: Tensor, indices: Value, *, batch_dims: int = 0) -> Tensor:
    count = batch_dims + indices.shape[-1]
    places, faults = _slice_places(x.shape[:count], indices, batch_dims)
    return _spoiled(ops.take(reshaped(x, (-1, *x.shape[count:])), places, 0), faults)


def _scattered(rows: Tensor, places: Value, updates: Tensor, reduction: _Reduction) -> Tensor:
    """`rows` is a matrix, and `updates` has a row for each of `places`."""
    count, width = rows.shape
    updates = reshaped(updates, (-1, width))
    if reduction == "none" and not isinstance(places, Tensor):
        check_size(count)
        sources = np.arange(count)
        sources[np.ravel(places)] = count + np.arange(np.size(places))
        return ops.take(ops.concat([rows, updates], 0), sources, 0)
    places = ops.reshape(as_tensor(places), (-1,))
    if reduction == "add":
        return rows + summed_at(updates, places, count)
    hits = ops.one_hot(places, count)[..., None]
    if reduction == "none":  # the last update wins
        turns = ops.max(hits * (position((places.shape[0], 1, 1)) + 1), 0)
        return ops.where(turns, ops.take(updates, turns[:, 0] - 1, 0), rows)
    terms = ops.where(hits, updates[:, None], 1 if reduction == "mul" else rows)
    combine = {"mul": ops.prod, "max": ops.max, "min": ops.min}[reduction]
    return combine(ops.concat([rows[None], terms], 0), 0)


@operator("ScatterND")
def _scatter_nd(
    x: Tensor, indices: Value, updates: Value, *, reduction: _Reduction = "none"
) -> Tensor:
    if not all(updates.shape):
        return x
    places, faults = _slice_places(outer := x.shape[: indices.shape[-1]], indices)
    rows = _scattered(reshaped(x, (math.prod(outer), -1)), places, as_tensor(updates), reduction)
    return _spoiled(reshaped(rows, x.shape), faults)


@operator("ScatterElements")
def _scatter_elements(
    x: Tensor, indices: Value, updates: Tensor, *, axis: int = 0, reduction: _Reduction = "none"
) -> Tensor:
    places, faults = _element_places(x.shape, indices, axis)
    rows = _scattered(reshaped(x, (-1, 1)), places, updates, reduction)
    return _spoiled(reshaped(rows, x.shape), faults)


@operator("OneHot")
def _one_hot(
    indices: Tensor, depth: int, choices: Tensor, *, axis: int = -1, at: Context
) -> Tensor:
    at.gives = at.takes[2:]
    indices = truncated(indices, np.dtype(int)) if at.takes[0].kind == "f" else indices
    indices = ops.where(indices < 0, indices + depth, indices) if at.opset >= 11 else indices
    return ops.where(moved_axis(ops.one_hot(indices, depth), -1, axis), choices[1], choices[0])


@operator("Trilu")
def _trilu(x: Tensor, k: int | None = 0, *, upper: int = 1) -> Tensor:
    above = position(x.shape[-1:]) - position((x.shape[-2], 1)) - (k or 0)
    return ops.where(above >= 0 if upper else above <= 0, x, 0)
