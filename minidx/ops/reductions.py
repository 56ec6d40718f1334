"""Sums, means and maxima, over a sample or over the batch."""

import functools
import math
import operator
from collections.abc import Callable

from minidx.compiler.graph import opset, tensor as graph
from minidx.compiler.graph.tensor import Tensor
from minidx.ops.elementwise import exp, log, maximum, sqrt, stop_gradient
from minidx.ops.shaping import Axes, checked_axes


def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum along one or more axes of the sample; by default, all of them."""
    axes = sorted(checked_axes(x, axis))
    total = graph.sum_axes(x, axes)
    return graph.keep_axes(total, x.shape, axes) if keepdims else total


def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean along one or more axes of the sample; by default, all of them."""
    return sum(x, axis, keepdims=keepdims) / math.prod(x.shape[a] for a in checked_axes(x, axis))


def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The maximum along one or more axes of the sample; by default, all of them.

    In a tie the gradient goes to the first element.
    """
    axes = sorted(checked_axes(x, axis))
    largest = graph.max_axes(x, axes) if axes else x
    return graph.keep_axes(largest, x.shape, axes) if keepdims else largest


@graph.tame()
def shrinkage(*tensors: Tensor, axis: int | None = None) -> Tensor:
    """A factor that keeps the tensors' sum of squares from overflowing: 1 unless they are huge.

    It has no gradient, so use it only where the result doesn't depend on the scale.
    """
    sizes = (sum(abs(x) * 2.0**-32, axis, keepdims=axis is not None) for x in tensors)
    return stop_gradient(1 / maximum(functools.reduce(operator.add, sizes, graph.constant(0)), 1))


@graph.tame()
def unit_length(x: Tensor, eps: float, squares: Callable[..., Tensor] = sum) -> Tensor:
    """`x / sqrt(squares(x * x) + eps)` along the last axis, for every finite `x`."""
    scale = shrinkage(x, axis=-1)
    x = x * scale
    return x * (1 / sqrt(squares(x * x, -1, keepdims=True) + eps * scale * scale))


def _below_maximum(x: Tensor, axis: int) -> Tensor:
    return x - stop_gradient(max(x, axis, keepdims=True))


@graph.tame()
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`, computed without overflow."""
    powers = exp(_below_maximum(x, axis))
    return powers / sum(powers, axis, keepdims=True)


@graph.tame()
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`log(softmax(x))` along `axis`, finite for every finite `x`."""
    shifted = _below_maximum(x, axis)
    return shifted - log(sum(exp(shifted), axis, keepdims=True))


def batch_size() -> Tensor:
    """The number of rows in the batch, as a scalar tensor."""
    return Tensor(opset.RowCount(), (), (), False)


def splat(x: Tensor) -> Tensor:
    """`x` as a batched tensor: a shared value, such as a parameter, is repeated for every row."""
    return graph.broadcast(x, x.shape, batched=True)


def batch_sum(x: Tensor) -> Tensor:
    """The sum over the rows of the batch. The result has the shape of `x`, and is not batched."""
    return graph.sum_axes(splat(x), (), over_batch=True)


def batch_mean(x: Tensor) -> Tensor:
    """The mean over the rows of the batch. The result has the shape of `x`, and is not batched."""
    return batch_sum(x) / batch_size()
