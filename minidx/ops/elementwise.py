"""Constants and elementwise functions."""

import math

import numpy as np
from numpy.typing import ArrayLike

from minidx.compiler.graph import tensor as graph
from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.tensor import Operand, Tensor, apply, as_tensor
from minidx.errors import ConfigError
from minidx.shapes import Array


def constant(values: ArrayLike) -> Tensor:
    """A tensor with a fixed number or array, shared by all rows of the batch."""
    return graph.array_constant(values)


def stop_gradient(x: Operand) -> Tensor:
    """`x` unchanged, but with no gradient flowing through it, like PyTorch's `detach`."""
    return apply("detach", x)


def exp(x: Operand) -> Tensor:
    """The exponential function."""
    return apply("exp", x)


def expm1(x: Operand) -> Tensor:
    """`exp(x) - 1`, accurate for `x` near 0."""
    return apply("expm1", x)


def log(x: Operand) -> Tensor:
    """The natural logarithm."""
    return apply("log", x)


def log1p(x: Operand) -> Tensor:
    """`log(1 + x)`, accurate for `x` near 0."""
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
    """The logistic sigmoid: `1 / (1 + exp(-x))`."""
    return apply("sigmoid", x)


def erf(x: Operand) -> Tensor:
    """The error function."""
    return apply("erf", x)


def relu(x: Operand) -> Tensor:
    """`max(x, 0)`. The gradient at 0 is 0."""
    return apply("relu", x)


def relu6(x: Tensor) -> Tensor:
    return where(x >= 6, 6, relu(x))


def gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def leaky_relu(x: Tensor, slope: Operand) -> Tensor:
    return where(x > 0, x, x * slope)


def elu(x: Tensor, alpha: Operand = 1) -> Tensor:
    return where(x > 0, x, expm1(where(x > 0, 0, x)) * alpha)


@tame()
def softplus(x: Operand) -> Tensor:
    """`log(1 + exp(x))`, finite for every finite `x`."""
    x = as_tensor(x)
    # One test picks both branches, so the gradient at exactly 0 is 0.5, as it should be.
    positive = x > 0
    return where(positive, x, 0) + log1p(exp(where(positive, -x, x)))


def sign(x: Operand) -> Tensor:
    """The sign of `x`: -1, 0 or 1. The gradient is 0."""
    x = as_tensor(x)
    return where(equal(x, x), (x > 0) - (x < 0), math.nan)


def round(x: Operand, decimals: int = 0) -> Tensor:
    """`x` rounded to `decimals` decimal places, with ties to even. The gradient is 0."""
    scale = 10.0**decimals
    return apply("round", graph.as_float(x) * scale) / scale


def floor(x: Operand) -> Tensor:
    """`x` rounded down to an integer. The gradient is 0."""
    nearest = round(x)
    return nearest - (nearest > x)


def ceil(x: Operand) -> Tensor:
    """`x` rounded up to an integer. The gradient is 0."""
    return -floor(-x)


def isnan(x: Operand) -> Tensor:
    """1 where `x` is NaN, and 0 elsewhere."""
    return ~equal(x, x)


def equal(a: Operand, b: Operand) -> Tensor:
    """1 where `a` equals `b`, and 0 elsewhere. Python's `==` doesn't compare a tensor's values."""
    return apply("equal", a, b)


def where(condition: Tensor | Array, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` is nonzero, and `b` elsewhere.

    The branch that is not taken gets no gradient, even if it is infinite or NaN.
    """
    if not isinstance(condition, Tensor | np.ndarray):
        raise ConfigError(f"the condition is {condition!r}, not a tensor; for `==` use ops.equal")
    return apply("where", condition, a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The elementwise maximum of `a` and `b`. In a tie the gradient goes to `a`."""
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The elementwise minimum of `a` and `b`. In a tie the gradient goes to `a`."""
    return -maximum(-a, -b)


@tame()
def between(x: Tensor, low: Operand, high: Operand) -> Tensor:
    """`clamp`, for bounds that are not NaN."""
    return where(x < low, low, where(x > high, high, x))


@tame()
def clamp(x: Operand, low: Operand, high: Operand) -> Tensor:
    """`x` clipped to the range from `low` to `high`. The gradient is 1 at the bounds themselves."""
    x = as_tensor(x)
    clipped = between(x, low, high)
    for bound in (low, high):
        if isinstance(bound, Tensor) or np.isnan(bound).any():
            clipped = where(equal(bound, bound), clipped, math.nan)
    return clipped


def abs_pow(x: Operand, exponent: float) -> Tensor:
    """`abs(x) ** exponent`, for a fixed exponent. The gradient at 0 is 0."""
    x = as_tensor(x)
    if float(exponent).is_integer():
        return abs(x) ** exponent
    return where(x, abs(where(x, x, 1)) ** exponent, 0 if exponent > 0 else math.inf)


def linear_combination(*terms: tuple[float, Operand]) -> Tensor:
    """The sum of `factor * tensor` over `(factor, tensor)` pairs."""
    if not terms:
        raise ConfigError("linear_combination needs at least one (factor, tensor) pair")
    first, *rest = (factor * as_tensor(x) for factor, x in terms)
    return sum(rest, first)
