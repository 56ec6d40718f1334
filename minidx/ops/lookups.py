"""Checking indices, and looking up the rows that they name."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from minidx.compiler.graph import opset, tensor as graph
from minidx.compiler.graph.lookups import gather
from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.tensor import Operand, Tensor, as_tensor
from minidx.config.rules import COUNT
from minidx.errors import ShapeError
from minidx.ops.elementwise import equal, round, where
from minidx.ops.reductions import splat, sum

_COPY = opset.Elementwise("copy")


def one_hot(labels: Operand, classes: int) -> Tensor:
    """The one-hot encoding of `labels`, on a new last axis of size `classes`.

    A value that is not an integer from 0 to `classes - 1` gives all zeros.
    """
    labels = as_tensor(labels)
    COUNT.check("one_hot: classes", classes)
    return equal(graph.reshape(labels, (*labels.shape, 1)), graph.position((classes,)))


def selected_from(x: Tensor) -> Tensor | None:
    """The input array of which `x` is just some elements, if there is one."""
    while isinstance(x.op, opset.View | opset.Reshape | opset.Indices) or x.op == _COPY:
        (x,) = x.inputs
    return x if isinstance(x.op, opset.Feed) else None


@tame()
def bounded(x: Tensor, low: Operand, high: Operand) -> tuple[Tensor, Tensor | None]:
    """`x` as integers from `low` to `high`, and for each element 0, or NaN if it is not one.

    Elements of an input of integers are checked before the program runs, and need no such term. A
    net's input becomes one of integers when it is used so.
    """
    source = selected_from(x)
    if source is not None and (source.dtype == "int32" or source._trace is None):
        return splat(x), None
    is_valid = equal(x, round(x)) * (x >= low) * (x <= high)
    integers = graph.to_index(splat(where(is_valid, x, low)))
    return integers, where(is_valid, 0, math.nan)


def checked_indices(x: Tensor, limit: int, lowest: int = 0) -> Tensor:
    """Mark integers as being in this range. If they are part of an input, that is then checked."""
    return Tensor(opset.Indices(limit, lowest), (x,), x.shape, True, "int32")


@tame()
def in_range(x: Tensor, lowest: int, limit: int) -> tuple[Tensor, Tensor | None]:
    """`x` as floats from `lowest` to below `limit`, and a scalar that is NaN if any is not one."""
    if isinstance(x.op, opset.ConstantArray):
        if odd := [n for n in x.op.values if not (n.is_integer() and lowest <= n < limit)]:
            raise ShapeError(f"{odd[0]:g} is not an index from {lowest} to {limit - 1}")
        return x, None
    integers, faults = bounded(x, lowest, limit - 1)
    if faults is None:
        return graph.as_float(checked_indices(integers, limit, lowest)), None
    return where(faults, lowest, x), sum(faults)


def looked_up(
    x: Tensor, limit: int, lowest: int, look_up: Callable[[Tensor], Tensor], *, listed: bool = False
) -> Tensor:
    """`look_up(indices)`, which has the axes of `x` first, or all but the last if the indices are
    `listed` on that. It is NaN where `x` is not an index from `lowest` to below `limit`."""
    integers, faults = bounded(x, lowest, limit - 1)
    found = look_up(checked_indices(integers, limit, lowest))
    if faults is None:
        return found
    faults = sum(faults, -1) if listed else faults
    return found + faults[..., *[None] * (len(found.shape) - len(faults.shape))]


def _sparse(x: Tensor, limit: int, look_up: Callable[[Tensor], Tensor]) -> Tensor:
    if not x.shape:
        raise ShapeError("sparse ops need each row's indices on a last axis")
    return looked_up(x, limit, -1, look_up, listed=True)


def sparse_to_dense(indices: Operand, size: int) -> Tensor:
    """The dense form of a list of indices: the number of times that each index occurs.

    Args:
        indices: Integers of shape `(..., nnz)`, padded with -1.
        size: The size of the result's last axis. Indices run from 0 to `size - 1`.
    """
    indices = as_tensor(indices)
    return _sparse(indices, size, lambda checked: sum(one_hot(checked, size), -2))


def sparse_linear(indices: Operand, weight: Operand) -> Tensor:
    """`linear(sparse_to_dense(indices, i), weight)`, without computing the dense form.

    Args:
        indices: Integers of shape `(..., nnz)`, padded with -1.
        weight: A matrix of shape `(o, i)` that all rows share, such as a parameter.
    """
    indices, weight = as_tensor(indices), as_tensor(weight)
    if len(weight.shape) != 2 or weight.batched:
        raise ShapeError(f"sparse_linear needs an unbatched weight (o, i), not {weight}")
    return _sparse(indices, weight.shape[1], functools.partial(gather, weight))


def table_rows(table: Tensor, indices: Tensor) -> Tensor:
    """For each of the checked `indices`, that row of a matrix, on a new last axis."""
    shape = (*indices.shape, 1)
    listed = replace(indices, inputs=(graph.reshape(indices.inputs[0], shape),), shape=shape)
    return gather(table.T, listed)
