"""Small dense matrices, on the last two axes. Each factorization is a loop over the columns."""

import math
from collections.abc import Callable

from minidx.compiler.graph import tensor as graph
from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.tensor import Operand, Tensor, as_float
from minidx.errors import ShapeError
from minidx.ops.elementwise import equal, log, round, sign, sqrt, where
from minidx.ops.ordering import argmax
from minidx.ops.reductions import prod, sum
from minidx.ops.scanning import scan
from minidx.ops.shaping import broadcast_to, concat, diagonal, moved_axis, stack
from minidx.shapes import broadcast_shapes, only_shapes

# A gradient keeps the matrix of every step, so its memory is cubic.
_MOST_SIZE = 128
_MOST_UNROLLED = 4

_Tensors = tuple[Tensor, ...]


def _size(name: str, a: Tensor) -> int:
    if len(a.shape) < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"{name} needs a square matrix on the last two axes, not shape {a.shape}")
    if a.shape[-1] > _MOST_SIZE:
        raise ShapeError(f"{name} takes a matrix of up to {_MOST_SIZE} rows, not {a.shape[-1]}")
    return a.shape[-1]


def _for_each_column(
    step: Callable[[_Tensors, Tensor], tuple[_Tensors, _Tensors]], state: _Tensors, size: int
) -> tuple[_Tensors, _Tensors]:
    """A scan, which gives each row its own result. A matrix that all rows share is unrolled."""
    if only_shapes.get() or (size > _MOST_UNROLLED and state[0].batched):
        return scan(step, state, as_float(graph.position((size,))))
    found = []
    for k in range(size):
        state, outputs = step(state, graph.constant(k))
        found.append(outputs)
    return state, tuple(map(stack, zip(*found, strict=True)))


def _column(matrix: Tensor, k: Tensor) -> Tensor:
    return sum(where(equal(graph.position(matrix.shape[-1:]), k), matrix, 0), -1)


def _eliminated(matrix: Tensor) -> _Tensors:
    """Gauss-Jordan elimination with partial pivoting. No rows are swapped.

    Gives the matrix and, for each step on the first axis, the mask of its pivot's row, the pivot,
    and the number of swaps that would have brought that row up.
    """
    size = matrix.shape[-2]
    rows = graph.position((size,))

    def step(state: _Tensors, k: Tensor) -> tuple[_Tensors, _Tensors]:
        matrix, is_free = state
        column = _column(matrix, k)
        best = as_float(argmax(where(is_free, abs(column), -1), -1, keepdims=True))
        is_pivot = equal(rows, best)
        pivot = sum(where(is_pivot, column, 0), -1, keepdims=True)
        row = sum(where(is_pivot[..., None], matrix, 0), -2) / where(pivot, pivot, 1)
        row = row[..., None, :]
        matrix = where(is_pivot[..., None], row, matrix - column[..., None] * row)
        swaps = sum(is_free * (rows < best), -1)
        return (matrix, is_free - is_pivot), (is_pivot, pivot[..., 0], swaps)

    is_free = broadcast_to(1, matrix.shape[:-1])
    (matrix, _), steps = _for_each_column(step, (matrix, is_free), size)
    return matrix, *steps


@tame()
def solve(a: Operand, b: Operand) -> Tensor:
    """The `x` for which `a @ x` is `b`, by elimination with pivoting. It is NaN if `a` is singular.

    Args:
        a: A square matrix of up to 128 rows, or several on leading axes.
        b: A vector, or a matrix of right-hand sides, which may have leading axes too.
    """
    a, b = as_float(a), as_float(b)
    size, sides = _size("solve", a), b[:, None] if len(b.shape) == 1 else b
    if sides.shape[-2:-1] != (size,):
        raise ShapeError(f"solve needs {size} rows in b, as in a, not shape {b.shape}")
    if (leading := broadcast_shapes(a.shape[:-2], sides.shape[:-2])) is None:
        raise ShapeError(f"solve can't combine the leading axes of {a.shape} and {b.shape}")
    joined = concat([broadcast_to(x, (*leading, *x.shape[-2:])) for x in (a, sides)])
    matrix, is_pivot, pivots, _ = _eliminated(joined)
    x = sum(where(moved_axis(is_pivot, 0, -2)[..., None], matrix[..., None, :, size:], 0), -2)
    x *= where(sum(equal(pivots, 0), 0), math.nan, 1)[..., None, None]
    return x[..., 0] if len(b.shape) == 1 else x


def slogdet(a: Operand) -> tuple[Tensor, Tensor]:
    """The sign of a square matrix's determinant, and the logarithm of its absolute value.

    As in NumPy, a singular matrix gives 0 and minus infinity. The matrix has up to 128 rows.
    """
    _size("slogdet", a := as_float(a))
    with tame():
        _, _, pivots, swaps = _eliminated(a)
    half = sum(swaps, 0) / 2
    return where(equal(half, round(half)), 1, -1) * prod(sign(pivots), 0), sum(log(abs(pivots)), 0)


@tame()
def cholesky(a: Operand) -> Tensor:
    """The lower-triangular `l` for which `l @ l.T` is `a`. It is NaN if there is none.

    As in NumPy, only the lower triangle of `a` is read. The matrix has up to 128 rows.
    """
    size = _size("cholesky", a := as_float(a))
    rows = graph.position((size,))

    def step(state: _Tensors, k: Tensor) -> tuple[_Tensors, _Tensors]:
        rest, faults = state
        column = where(rows < k, 0, _column(rest, k))
        pivot = _column(column, k)[..., None]
        column = column / sqrt(where(pivot > 0, pivot, 1))
        rest = rest - column[..., None] * column[..., None, :]
        return (rest, faults + ~(pivot > 0)), (column, pivot)

    (_, faults), (columns, _) = _for_each_column(step, (a, graph.zeros((*a.shape[:-2], 1))), size)
    return moved_axis(columns, 0, -1) * where(faults, math.nan, 1)[..., None]


def trace(a: Operand) -> Tensor:
    """The sum of the diagonal of a matrix on the last two axes."""
    if len((a := as_float(a)).shape) < 2:
        raise ShapeError(f"trace needs a matrix, not shape {a.shape}")
    return sum(diagonal(a), -1)


def cross(a: Operand, b: Operand) -> Tensor:
    """The cross product of vectors of 3 elements, on the last axis."""
    a, b = as_float(a), as_float(b)
    if a.shape[-1:] != (3,) or b.shape[-1:] != (3,):
        raise ShapeError(f"cross needs last axes of size 3, not shapes {a.shape} and {b.shape}")
    pairs = (1, 2), (2, 0), (0, 1)
    return stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in pairs], -1)
