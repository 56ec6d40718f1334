"""Functions on symbolic tensors, for writing layers, losses and optimizers.

Shapes are those of one sample, and are checked as tensors are combined. Axes count within the
sample; only `batch_sum`, `batch_mean`, `batch_size` and `splat` see the batch. Every function has
a derivative and runs on every back end.
"""

import builtins
import math
import re
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from minidx.config import COUNT
from minidx.errors import ConfigError, ShapeError
from minidx.graph import opset
from minidx.graph import tensor as graph
from minidx.graph.tensor import Operand, Tensor, apply
from minidx.shapes import Shape, window_count

# fmt: off
__all__ = [
    "Tensor", "abs_pow", "avg_pool", "batch_mean", "batch_size", "batch_sum", "broadcast_to",
    "clamp", "concat", "constant", "conv", "cos", "einsum", "equal", "erf", "exp", "expm1",
    "linear", "linear_combination", "log", "log1p", "log_softmax", "max", "max_pool", "maximum",
    "mean", "minimum", "one_hot", "pairwise_mul", "relu", "reshape", "sigmoid", "sign", "sin",
    "softmax", "softplus", "sparse_linear", "sparse_to_dense", "splat", "sqrt", "stop_gradient",
    "sum", "tanh", "transpose", "where",
]
# fmt: on

_Axes: TypeAlias = int | Sequence[int] | None
_Sizes: TypeAlias = int | Shape
"""One size for all axes after the channels, or one for each."""


def constant(values: ArrayLike) -> Tensor:
    """A fixed number or array, shared by all rows."""
    try:
        array = np.asarray(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise ConfigError(f"a constant is a number or an array of them, not {values!r}") from error
    if not array.size:
        raise ShapeError("a constant needs at least one element")
    if not array.ndim:
        return graph.constant(float(array))
    return Tensor(opset.ConstantArray(tuple(array.ravel().tolist())), (), array.shape, False)


def stop_gradient(x: Tensor) -> Tensor:
    """`x`, treated as a constant by the backward pass."""
    return apply("detach", x)


def exp(x: Operand) -> Tensor:
    """e to the power of `x`."""
    return apply("exp", x)


def expm1(x: Operand) -> Tensor:
    """exp(x) - 1, accurate near 0."""
    return apply("expm1", x)


def log(x: Operand) -> Tensor:
    """The natural logarithm."""
    return apply("log", x)


def log1p(x: Operand) -> Tensor:
    """log(1 + x), accurate near 0."""
    return apply("log1p", x)


def sqrt(x: Operand) -> Tensor:
    """The square root."""
    return apply("sqrt", x)


def sin(x: Operand) -> Tensor:
    """The sine."""
    return apply("sin", x)


def cos(x: Operand) -> Tensor:
    """The cosine."""
    return apply("cos", x)


def tanh(x: Operand) -> Tensor:
    """The hyperbolic tangent."""
    return apply("tanh", x)


def sigmoid(x: Operand) -> Tensor:
    """1 / (1 + exp(-x))."""
    return apply("sigmoid", x)


def erf(x: Operand) -> Tensor:
    """The error function."""
    return apply("erf", x)


def relu(x: Operand) -> Tensor:
    """max(x, 0), with gradient 0 at 0."""
    return apply("relu", x)


def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)), finite for every finite `x`."""
    # One test picks both branches, so the gradient at exactly 0 is 0.5, as it should be.
    positive = x > 0
    return where(positive, x, 0) + log1p(exp(where(positive, -x, x)))


def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1."""
    return (x > 0) - (x < 0)


def equal(a: Operand, b: Operand) -> Tensor:
    """1 where `a` equals `b`, else 0. Python's `==` compares the tensors themselves."""
    return apply("equal", a, b)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` is nonzero, else `b`."""
    if not isinstance(condition, Tensor):
        raise ConfigError(f"the condition is {condition!r}, not a tensor; for `==` use ops.equal")
    return apply("where", condition, a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of the two. In a tie the gradient goes to `a`."""
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of the two. In a tie the gradient goes to `a`."""
    return -maximum(-a, -b)


def clamp(x: Tensor, low: Operand, high: Operand) -> Tensor:
    """`x` limited to `low`..`high`. The gradient passes at the bounds themselves."""
    return where(x < low, low, where(x > high, high, x))


def abs_pow(x: Tensor, exponent: float) -> Tensor:
    """|x| to a fixed power. Its gradient at 0 is 0."""
    if exponent == int(exponent):
        return abs(x) ** int(exponent)
    is_zero = equal(x, 0)
    at_zero = 0 if exponent > 0 else math.inf
    return where(is_zero, at_zero, exp(exponent * log(where(is_zero, 1, abs(x)))))


def linear_combination(*terms: tuple[float, Tensor]) -> Tensor:
    """The sum of `factor * tensor` over `(factor, tensor)` pairs."""
    if not terms:
        raise ConfigError("linear_combination needs at least one (factor, tensor) pair")
    first, *rest = (factor * x for factor, x in terms)
    return builtins.sum(rest, first)


def _axes(x: Tensor, axis: _Axes) -> list[int]:
    rank = len(x.shape)
    axes = range(rank) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    if any(not -rank <= a < rank for a in axes) or len({a % rank for a in axes}) < len(axes):
        raise ShapeError(f"axis {axis} doesn't fit shape {x.shape}; the batch axis doesn't count")
    return [a % rank for a in axes]


def sum(x: Tensor, axis: _Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum along axes of the sample; by default all of them."""
    axes = sorted(_axes(x, axis))
    total = graph.sum_axes(x, axes)
    return graph.keep_axes(total, x.shape, axes) if keepdims else total


def mean(x: Tensor, axis: _Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean along axes of the sample; by default all of them."""
    return sum(x, axis, keepdims=keepdims) / math.prod(x.shape[a] for a in _axes(x, axis))


def max(x: Tensor, axis: _Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element along axes of the sample. In a tie the gradient goes to the first."""
    axes = sorted(_axes(x, axis))
    largest = graph.max_axes(x, axes) if axes else x
    return graph.keep_axes(largest, x.shape, axes) if keepdims else largest


def _below_maximum(x: Tensor, axis: int) -> Tensor:
    return x - stop_gradient(max(x, axis, keepdims=True))


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """exp(x), scaled to sum to 1 along `axis`."""
    powers = exp(_below_maximum(x, axis))
    return powers / sum(powers, axis, keepdims=True)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """log(softmax(x)), finite for every finite `x`."""
    shifted = _below_maximum(x, axis)
    return shifted - log(sum(exp(shifted), axis, keepdims=True))


def batch_size() -> Tensor:
    """The number of rows in the batch."""
    return Tensor(opset.RowCount(), (), (), False)


def splat(x: Tensor) -> Tensor:
    """`x` repeated for every row of the batch."""
    return graph.broadcast(x, x.shape, batched=True)


def batch_sum(x: Tensor) -> Tensor:
    """The sum over the rows of the batch."""
    return graph.sum_axes(splat(x), (), over_batch=True)


def batch_mean(x: Tensor) -> Tensor:
    """The mean over the rows of the batch."""
    return batch_sum(x) / batch_size()


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    """`x` repeated to fill `shape`, by NumPy's rules."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    fits = len(x.shape) <= len(shape) and all(have in (1, want) for have, want in pairs)
    if not fits or min(shape, default=1) < 1:
        raise ShapeError(f"can't broadcast shape {x.shape} to {shape}")
    return graph.broadcast(x, tuple(shape), x.batched)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    """The same elements in another shape. One size may be -1."""
    size = math.prod(x.shape)
    if list(shape).count(-1) == 1 and (rest := -math.prod(shape)) > 0 and size % rest == 0:
        shape = tuple(size // rest if n == -1 else n for n in shape)
    if math.prod(shape) != size or min(shape, default=1) < 1:
        raise ShapeError(f"can't reshape {x.shape} to {shape}")
    return graph.reshape(x, tuple(shape))


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """`x` with its axes in the order `axes`; by default reversed."""
    order = _axes(x, axes) if axes is not None else _axes(x, None)[::-1]
    if len(order) != len(x.shape):
        raise ShapeError(f"transpose needs every axis of shape {x.shape} once, not {axes}")
    mapping = opset.IndexMap((0,) * len(order), tuple((axis, 1) for axis in order))
    return graph.view(x, mapping, tuple(x.shape[axis] for axis in order))


def concat(tensors: Sequence[Tensor], axis: int = -1) -> Tensor:
    """The tensors joined along `axis`."""
    if not tensors:
        raise ConfigError("concat needs at least one tensor")
    (axis,) = _axes(tensors[0], axis)
    if len({(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in tensors}) > 1:
        raise ShapeError(f"can't join shapes {[x.shape for x in tensors]} on axis {axis}")
    shape = list(tensors[0].shape)
    shape[axis] = builtins.sum(x.shape[axis] for x in tensors)
    batched = any(x.batched for x in tensors)
    inputs = tuple(graph.broadcast(graph.as_float(x), x.shape, batched) for x in tensors)
    return Tensor(opset.Concat(axis), inputs, tuple(shape), batched)


def pairwise_mul(x: Tensor) -> Tensor:
    """The first half of the last axis times the second half."""
    if not x.shape or x.shape[-1] % 2:
        raise ShapeError(f"pairwise_mul needs an even last axis, not shape {x.shape}")
    half = x.shape[-1] // 2
    return x[..., :half] * x[..., half:]


def einsum(subscripts: str, a: Tensor, b: Tensor) -> Tensor:
    """A sum of products of two tensors, such as `einsum("qd,kd->qk", queries, keys)`.

    Each letter is in at least two of the three terms, and at most once in each.
    """
    found = re.fullmatch(r"([a-zA-Z]*),([a-zA-Z]*)->([a-zA-Z]*)", subscripts.replace(" ", ""))
    terms = found.groups() if found else ()
    counts = {"".join(terms).count(letter) for term in terms for letter in term}
    if not terms or 1 in counts or any(len(set(term)) < len(term) for term in terms):
        raise ConfigError(
            f"can't read {subscripts!r}: write it like 'ij,jk->ik', with each letter in at least "
            "two terms and at most once in each"
        )
    left, right, result = terms
    if (len(left), len(right)) != (len(a.shape), len(b.shape)):
        raise ShapeError(f"{subscripts!r} doesn't fit the shapes {a.shape} and {b.shape}")
    return graph.contract(a, b, left, right, result)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """The last axis of `x`, of size `i`, times a `weight` of shape `(o, i)`."""
    if not x.shape or len(weight.shape) != 2:
        raise ShapeError(f"linear needs shapes (..., i) and (o, i), not {x.shape}, {weight.shape}")
    leading = graph.letters(len(x.shape) - 1)
    return graph.contract(x, weight, leading + "I", "OI", leading + "O")


def _windows(x: Tensor, kernel: _Sizes, stride: _Sizes, padding: _Sizes, fill: float) -> Tensor:
    """From `(channels, *space)`, a view of shape `(channels, *windows, *kernel)`."""
    rank = len(x.shape) - 1
    kernel, stride, padding = (
        tuple(sizes) if isinstance(sizes, Sequence) else (sizes,) * rank
        for sizes in (kernel, stride, padding)
    )
    if rank < 1 or {len(kernel), len(stride), len(padding)} != {rank}:
        raise ShapeError(
            f"kernel {kernel}, stride {stride} and padding {padding} each need a size for every "
            f"axis of {x.shape} after the channels"
        )
    if min(*kernel, *stride) < 1 or min(padding) < 0:
        raise ConfigError("kernel and stride must be 1 or more, and padding 0 or more")
    counts = tuple(map(window_count, x.shape[1:], kernel, stride, padding))
    if min(counts) < 1:
        raise ShapeError(f"the kernel {kernel} is larger than its input {x.shape}")
    x = graph.as_float(x)
    if any(padding):
        widths = (0, *padding)
        padded = tuple(size + 2 * width for size, width in zip(x.shape, widths, strict=True))
        x = Tensor(opset.Pad(widths, fill), (x,), padded, x.batched)
    steps = ((0, 1), *enumerate(stride, 1), *enumerate((1,) * rank, 1))
    return graph.view(x, opset.IndexMap((0,) * (rank + 1), steps), (x.shape[0], *counts, *kernel))


def conv(x: Tensor, weight: Tensor, stride: _Sizes = 1, padding: _Sizes = 0) -> Tensor:
    """PyTorch's convolution of `(cin, *space)` with a `weight` of shape `(cout, cin, *kernel)`."""
    windows = _windows(x, weight.shape[2:], stride, padding, 0.0)
    rank = len(x.shape) - 1
    space, kernel = graph.letters(2 * rank)[:rank], graph.letters(2 * rank)[rank:]
    return graph.contract(windows, weight, "I" + space + kernel, "OI" + kernel, "O" + space)


def max_pool(x: Tensor, kernel: _Sizes, stride: _Sizes, padding: _Sizes = 0) -> Tensor:
    """The largest element of each window over `(channels, *space)`."""
    return max(_windows(x, kernel, stride, padding, -math.inf), range(1 - len(x.shape), 0))


def avg_pool(x: Tensor, kernel: _Sizes, stride: _Sizes, padding: _Sizes = 0) -> Tensor:
    """The mean of each window over `(channels, *space)`. Padding counts as zeros."""
    return mean(_windows(x, kernel, stride, padding, 0.0), range(1 - len(x.shape), 0))


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """A new last axis of size `classes`, with 1 at each label. Any other value gives zeros."""
    COUNT.check("one_hot: classes", classes)
    return equal(graph.reshape(labels, (*labels.shape, 1)), graph.position((classes,)))


def _indices(x: Tensor, limit: int) -> Tensor:
    if not x.shape or not x.batched:
        raise ShapeError("sparse ops need each row's indices on a last axis")
    return Tensor(opset.Indices(limit), (x,), x.shape, True, is_index=True)


def sparse_to_dense(indices: Tensor, size: int) -> Tensor:
    """From the net's input `(..., nnz)`, padded with -1, the count of each of `size` indices."""
    return sum(one_hot(_indices(indices, size), size), -2)


def sparse_linear(indices: Tensor, weight: Tensor) -> Tensor:
    """`linear(sparse_to_dense(indices, i), weight)`, at the cost of the active indices alone."""
    if len(weight.shape) != 2 or weight.batched:
        raise ShapeError(f"sparse_linear needs an unbatched weight (o, i), not {weight}")
    outputs, limit = weight.shape
    inputs = (weight, _indices(indices, limit))
    return Tensor(opset.Gather(), inputs, (*indices.shape[:-1], outputs), True)
