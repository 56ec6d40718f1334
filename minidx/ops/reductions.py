"""Sums, means and maxima, over a sample or over the batch."""

import functools
import math
import operator
from collections.abc import Callable

from minidx.compiler.graph import opset, tensor as graph
from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.tensor import Operand, Tensor, as_tensor
from minidx.errors import ShapeError
from minidx.ops.elementwise import exp, log, maximum, sqrt, stop_gradient, where
from minidx.ops.shaping import Axes, checked_axes, flat_or_along
from minidx.shapes import only_shapes


def sum(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum along one or more axes of the sample; by default, all of them."""
    x = as_tensor(x)
    axes = sorted(checked_axes(x, axis))
    total = graph.sum_axes(x, axes)
    return graph.keep_axes(total, x.shape, axes) if keepdims else total


def mean(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean along one or more axes of the sample; by default, all of them."""
    x = as_tensor(x)
    return sum(x, axis, keepdims=keepdims) / math.prod(x.shape[a] for a in checked_axes(x, axis))


def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The maximum along one or more axes of the sample; by default, all of them.

    In a tie the gradient goes to the first element.
    """
    x = as_tensor(x)
    axes = sorted(checked_axes(x, axis))
    largest = graph.max_axes(x, axes) if axes else x
    return graph.keep_axes(largest, x.shape, axes) if keepdims else largest


def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The minimum along one or more axes of the sample; by default, all of them.

    In a tie the gradient goes to the first element.
    """
    return -max(-as_tensor(x), axis, keepdims=keepdims)


def prod(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The product along one or more axes of the sample; by default, all of them."""
    axes = checked_axes(x := as_tensor(x), axis)
    if only_shapes.get():
        return sum(x, axis, keepdims=keepdims)
    for along in axes:
        while half := (size := x.shape[along]) // 2:
            cuts = (0, half), (half, 2 * half), (size - 1, size)
            first, second, odd = (graph.slab(x, along, *cut) for cut in cuts)
            x = graph.concat([first * second, odd], along) if size % 2 else first * second
    kept = tuple(n for a, n in enumerate(x.shape) if keepdims or a not in axes)
    return graph.reshape(x, kept)


def _deviations(x: Operand, axis: Axes, ddof: int) -> tuple[Tensor, int]:
    x = as_tensor(x)
    if (count := math.prod(x.shape[a] for a in checked_axes(x, axis)) - ddof) < 1:
        raise ShapeError(f"ddof={ddof} leaves no degree of freedom in shape {x.shape}")
    return x - mean(x, axis, keepdims=True), count


def var(x: Operand, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The variance along one or more axes. As in NumPy, it divides by the count minus `ddof`."""
    deviations, count = _deviations(x, axis, ddof)
    return sum(deviations**2, axis, keepdims=keepdims) / count


def std(x: Operand, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The standard deviation, with the arguments of `var`. Where it is 0, so is its gradient."""
    deviations, count = _deviations(x, axis, ddof)
    return norm(deviations, axis, keepdims=keepdims) / math.sqrt(count)


def _finite_or(x: Tensor, otherwise: float) -> Tensor:
    return stop_gradient(where(abs(x) < math.inf, x, otherwise))


@tame()
def norm(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The Euclidean norm along one or more axes; by default, all. Its gradient at 0 is 0."""
    x = as_tensor(x)
    largest = max(abs(x), axis, keepdims=True)
    unit = _finite_or(where(largest, largest, 1), 1)  # so that no square overflows or vanishes
    squares = sum((x / unit) ** 2, axis, keepdims=keepdims)
    return where(squares, sqrt(where(squares, squares, 1)), 0) * graph.reshape(unit, squares.shape)


@tame()
def logsumexp(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` along one or more axes, computed without overflow."""
    x = as_tensor(x)
    shift = _finite_or(max(x, axis, keepdims=True), 0)
    total = sum(exp(x - shift), axis, keepdims=keepdims)
    return where(total, log(where(total, total, 1)), -math.inf) + graph.reshape(shift, total.shape)


def cumsum(x: Operand, axis: int | None = None) -> Tensor:
    """The running sums along `axis`. By default `x` is flattened first."""
    x, axis = flat_or_along(x, axis)
    x, size, none = graph.as_float(x), x.shape[axis], (0,) * len(x.shape)
    if only_shapes.get():
        return x
    for reach in (1 << k for k in range((size - 1).bit_length())):
        before = tuple(reach * (a == axis) for a in range(len(x.shape)))
        x = x + graph.pad(graph.slab(x, axis, 0, size - reach), before, none)
    return x


@tame()
def shrinkage(*tensors: Tensor, axis: int | None = None) -> Tensor:
    """A factor that keeps the tensors' sum of squares from overflowing: 1 unless they are huge.

    It has no gradient, so use it only where the result doesn't depend on the scale.
    """
    sizes = (sum(abs(x) * 2.0**-32, axis, keepdims=axis is not None) for x in tensors)
    return stop_gradient(1 / maximum(functools.reduce(operator.add, sizes, graph.constant(0)), 1))


@tame()
def unit_length(x: Tensor, eps: Operand, squares: Callable[..., Tensor] = sum) -> Tensor:
    """`x / sqrt(squares(x * x) + eps)` along the last axis, for every finite `x`."""
    scale = shrinkage(x, axis=-1)
    x = x * scale
    return x * (1 / sqrt(squares(x * x, -1, keepdims=True) + scale * eps * scale))


@tame()
def standardized(x: Tensor, eps: Operand) -> Tensor:
    """With mean 0 and variance 1 along the last axis."""
    x = x - stop_gradient(x[..., :1])  # keeps the mean's rounding error small
    return unit_length(x - mean(x, -1, keepdims=True), eps, mean)


def _below_maximum(x: Tensor, axis: int) -> Tensor:
    return x - stop_gradient(max(x, axis, keepdims=True))


@tame()
def softmax(x: Operand, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`, computed without overflow."""
    x = as_tensor(x)
    powers = exp(_below_maximum(x, axis))
    return powers / sum(powers, axis, keepdims=True)


@tame()
def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """`log(softmax(x))` along `axis`, finite for every finite `x`."""
    x = as_tensor(x)
    shifted = _below_maximum(x, axis)
    return shifted - log(sum(exp(shifted), axis, keepdims=True))


def batch_size() -> Tensor:
    """The number of rows in the batch, as a scalar tensor."""
    return Tensor(opset.RowCount(), (), (), False)


def splat(x: Operand) -> Tensor:
    """`x` as a batched tensor: a shared value, such as a parameter, is repeated for every row."""
    x = as_tensor(x)
    return graph.broadcast(x, x.shape, batched=True)


def batch_sum(x: Operand) -> Tensor:
    """The sum over the rows of the batch. The result has the shape of `x`, and is not batched."""
    return graph.sum_axes(splat(x), (), over_batch=True)


def batch_mean(x: Operand) -> Tensor:
    """The mean over the rows of the batch. The result has the shape of `x`, and is not batched."""
    return batch_sum(x) / batch_size()
