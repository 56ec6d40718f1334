"""Products of matrices, and of sparse rows with matrices."""

import re
from dataclasses import replace

from minidx.compiler.graph import opset, tensor as graph
from minidx.compiler.graph.tensor import Tensor
from minidx.config.rules import COUNT
from minidx.errors import ConfigError, ShapeError
from minidx.ops.elementwise import equal
from minidx.ops.reductions import sum
from minidx.ops.shaping import transpose
from minidx.shapes import PartialShape, ShapeRuleError


def pairwise_mul_shape(shape: PartialShape) -> PartialShape:
    if not shape or (shape[-1] or 0) % 2:
        raise ShapeRuleError("pairwise_mul", shape, "needs an even last axis")
    return (*shape[:-1], shape[-1] and shape[-1] // 2)


def pairwise_mul(x: Tensor) -> Tensor:
    """The first half of the last axis times the second half. The axis must have an even size."""
    half = pairwise_mul_shape(x.shape)[-1]
    return x[..., :half] * x[..., half:]


def einsum(subscripts: str, a: Tensor, b: Tensor) -> Tensor:
    """Einstein summation of two tensors, such as `einsum("qd,kd->qk", queries, keys)`.

    Args:
        subscripts: A letter for each axis of the sample, with an explicit `->` and no `...`. Each
            letter must appear in at least two of the three terms, and at most once in each.
        a: The first operand.
        b: The second operand.
    """
    found = re.fullmatch(r"([a-zA-Z]*),([a-zA-Z]*)->([a-zA-Z]*)", subscripts.replace(" ", ""))
    terms = found.groups() if found else ()
    counts = {"".join(terms).count(letter) for term in terms for letter in term}
    if not terms or 1 in counts or any(len(set(term)) < len(term) for term in terms):
        raise ConfigError(
            f"einsum: can't read {subscripts!r}; write it like 'ij,jk->ik', with each letter in at "
            "least two terms and at most once in each"
        )
    left, right, result = terms
    if (len(left), len(right)) != (len(a.shape), len(b.shape)):
        raise ShapeError(f"{subscripts!r} doesn't fit the shapes {a.shape} and {b.shape}")
    return graph.contract(a, b, left, right, result)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`weight @ x` on the last axis, from shapes `(..., i)` and `(o, i)` to `(..., o)`."""
    if not x.shape or len(weight.shape) != 2:
        raise ShapeError(f"linear needs shapes (..., i) and (o, i), not {x.shape}, {weight.shape}")
    return linear_along(x, weight, -1)


def linear_along(x: Tensor, weight: Tensor, axis: int) -> Tensor:
    others, axis = graph.letters(len(x.shape) - 1), axis % len(x.shape)
    given, result = (others[:axis] + letter + others[axis:] for letter in "IO")
    return graph.contract(x, weight, given, "OI", result)


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """The one-hot encoding of `labels`, on a new last axis of size `classes`.

    A value that is not an integer from 0 to `classes - 1` gives all zeros.
    """
    COUNT.check("one_hot: classes", classes)
    return equal(graph.reshape(labels, (*labels.shape, 1)), graph.position((classes,)))


def checked_indices(x: Tensor, limit: int, lowest: int = 0) -> Tensor:
    """Mark `x`, a part of the net's input, as indices. Data outside the range raises DataError."""
    return Tensor(opset.Indices(limit, lowest), (x,), x.shape, True, dtype="int32")


def _indices(x: Tensor, limit: int) -> Tensor:
    if not x.shape or not x.batched:
        raise ShapeError("sparse ops need each row's indices on a last axis")
    return checked_indices(x, limit, -1)


def sparse_to_dense(indices: Tensor, size: int) -> Tensor:
    """The dense form of a list of indices: the number of times that each index occurs.

    Args:
        indices: Integers of shape `(..., nnz)`, padded with -1. They must come straight from the
            net's input.
        size: The size of the result's last axis. Indices run from 0 to `size - 1`.
    """
    return sum(one_hot(_indices(indices, size), size), -2)


def sparse_linear(indices: Tensor, weight: Tensor) -> Tensor:
    """`linear(sparse_to_dense(indices, i), weight)`, without computing the dense form.

    Args:
        indices: Integers of shape `(..., nnz)`, padded with -1. They must come straight from the
            net's input.
        weight: A matrix of shape `(o, i)` that all rows share, such as a parameter.
    """
    if len(weight.shape) != 2 or weight.batched:
        raise ShapeError(f"sparse_linear needs an unbatched weight (o, i), not {weight}")
    outputs, limit = weight.shape
    inputs = (weight, _indices(indices, limit))
    return Tensor(opset.Gather(), inputs, (*indices.shape[:-1], outputs), True)


def table_rows(table: Tensor, indices: Tensor) -> Tensor:
    """For each of the checked `indices`, that row of a matrix, on a new last axis."""
    listed = replace(
        indices,
        inputs=(graph.reshape(indices.inputs[0], (*indices.shape, 1)),),
        shape=(*indices.shape, 1),
    )
    return Tensor(
        opset.Gather(), (transpose(table), listed), (*indices.shape, table.shape[1]), True
    )
