"""`Gather` and `Scatter`: building them, their dense forms, and adding an axis to them."""

import math
from collections.abc import Sequence

from minidx.compiler.graph import opset
from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.tensor import (
    Tensor,
    apply,
    broadcast,
    position,
    reshape,
    sum_axes,
    to_index,
    transpose,
)
from minidx.errors import ShapeError

# Indices are computed as floats, and float32 holds every whole number up to this.
_MOST_COLUMNS = 1 << 24


def _splat(x: Tensor) -> Tensor:
    return broadcast(x, x.shape, True)


def as_indices(x: Tensor, limit: int) -> Tensor:
    """Floats that are whole numbers from -1 to below `limit`, as a lookup takes them."""
    if limit > _MOST_COLUMNS:
        raise ShapeError(f"an index can choose among {_MOST_COLUMNS:,} places, not {limit:,}")
    return Tensor(opset.Indices(limit), (to_index(_splat(x)),), x.shape, True, "int32")


def gather(matrix: Tensor, indices: Tensor) -> Tensor:
    return Tensor(opset.Gather(), (matrix, indices), (*indices.shape[:-1], matrix.shape[0]), True)


def scatter(values: Tensor, indices: Tensor, columns: int, *, batched: bool = True) -> Tensor:
    inputs = (_splat(values), indices)
    return Tensor(opset.Scatter(), inputs, (values.shape[-1], columns), batched)


def _names(indices: Tensor, columns: int) -> Tensor:
    """A mask of shape `(..., k, 1, columns)`."""
    return apply("equal", indices[..., None, None], position((columns,)))


@tame()
def dense_gather(matrix: Tensor, indices: Tensor) -> Tensor:
    """It reads the whole matrix for each index, but works in a scan, and on shared indices."""
    rank = len(indices.shape)
    return sum_axes(
        apply("where", _names(indices, matrix.shape[1]), matrix, 0), [rank - 1, rank + 1]
    )


@tame()
def dense_scatter(values: Tensor, indices: Tensor, columns: int) -> Tensor:
    spread = apply("where", _names(indices, columns), values[..., None, :, None], 0)
    return sum_axes(spread, range(len(indices.shape)))


def is_lookup(node: Tensor) -> bool:
    return node.batched and isinstance(node.op, opset.Gather | opset.Scatter)


def dense(node: Tensor) -> Tensor:
    if isinstance(node.op, opset.Gather):
        return dense_gather(*node.inputs)
    return dense_scatter(node.inputs[0], node.inputs[1], node.shape[1])


@tame()
def side_by_side(indices: Tensor, columns: int) -> Tensor:
    """Indices into one matrix for each place on their first axis, as indices into all those
    matrices joined."""
    count = indices.shape[0]
    starts = reshape(position((count,)), (count, *[1] * (len(indices.shape) - 1))) * columns
    return as_indices(apply("where", indices < 0, -1, indices + starts), count * columns)


def lifted(node: Tensor, operands: Sequence[Tensor], count: int) -> Tensor:
    """A lookup with a matrix for each of `count` places on a new first axis."""
    first, indices = (
        broadcast(x, (count, *old.shape), x.batched)
        for x, old in zip(operands, node.inputs, strict=True)
    )
    if isinstance(node.op, opset.Gather):
        _, width, columns = first.shape
        rows = reshape(transpose(first, [0, 2, 1]), (math.prod(first.shape) // width, width))
        return gather(rows.T, side_by_side(indices, columns))
    width, columns = node.shape
    joined = scatter(first, side_by_side(indices, columns), count * columns)
    return transpose(reshape(joined.T, (count, columns, width)), [0, 2, 1])
