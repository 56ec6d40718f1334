"""Constants and elementwise functions."""

import math

import numpy as np
from numpy.typing import ArrayLike

from minidx.compiler.graph import opset, tensor as graph
from minidx.compiler.graph.tensor import Operand, Tensor, apply
from minidx.errors import ConfigError, ShapeError


def constant(values: ArrayLike) -> Tensor:
    """A tensor with a fixed number or array, shared by all rows of the batch."""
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


def sinh(x: Operand) -> Tensor:
    """The hyperbolic sine."""
    return 0.5 * (expm1(x) - expm1(-x))


def cosh(x: Operand) -> Tensor:
    """The hyperbolic cosine."""
    return 0.5 * (exp(x) + exp(-x))


def atan(x: Operand) -> Tensor:
    """The inverse tangent, from -π/2 to π/2."""
    return apply("atan", x)


def atan2(y: Operand, x: Operand) -> Tensor:
    """The angle of the point `(x, y)`, from -π to π. It is 0 at the origin.

    The sign of a zero is ignored, and the result is NaN if both arguments are infinite.
    """
    y, x = graph.as_float(y), graph.as_float(x)
    # The smaller is divided by the larger, so that the gradient is finite on both axes.
    is_steep = abs(y) > abs(x)
    larger = where(is_steep, y, x)
    angle = atan(where(is_steep, -x, y) / where(larger, larger, 1))
    return angle + where(y < 0, -math.pi, math.pi) * where(is_steep, 0.5, x < 0)


@graph.tame()
def asinh(x: Tensor) -> Tensor:
    """The inverse hyperbolic sine, finite for every finite `x`."""
    # Not abs, whose gradient at 0 is 0.
    side = where(x < 0, -1, 1)
    is_huge = (size := side * x) > 1e9  # its square may overflow, and the 1 is negligible
    near = where(is_huge, 0, size)
    near = log1p(near + near * near / (1 + sqrt(1 + near * near)))
    return side * where(is_huge, log(where(is_huge, size, 1)) + math.log(2), near)


def acosh(x: Operand) -> Tensor:
    """The inverse hyperbolic cosine, which is NaN below 1."""
    return 2 * asinh(sqrt(0.5 * (graph.as_float(x) - 1)))


def sigmoid(x: Operand) -> Tensor:
    """The logistic sigmoid: `1 / (1 + exp(-x))`."""
    return apply("sigmoid", x)


def erf(x: Operand) -> Tensor:
    """The error function."""
    return apply("erf", x)


def relu(x: Operand) -> Tensor:
    """`max(x, 0)`. The gradient at 0 is 0."""
    return apply("relu", x)


@graph.tame()
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, finite for every finite `x`."""
    # One test picks both branches, so the gradient at exactly 0 is 0.5, as it should be.
    positive = x > 0
    return where(positive, x, 0) + log1p(exp(where(positive, -x, x)))


def sign(x: Tensor) -> Tensor:
    """The sign of `x`: -1, 0 or 1. The gradient is 0."""
    return where(equal(x, x), (x > 0) - (x < 0), math.nan)


def round(x: Operand, decimals: int = 0) -> Tensor:
    """`x` rounded to `decimals` decimal places, with ties to even. The gradient is 0."""
    scale = 10.0**decimals
    return apply("round", graph.as_float(x) * scale) / scale


def floor(x: Operand) -> Tensor:
    """`x` rounded down to an integer. The gradient is 0."""
    nearest = round(x)
    return nearest - (nearest > x)


def equal(a: Operand, b: Operand) -> Tensor:
    """1 where `a` equals `b`, and 0 elsewhere. Python's `==` doesn't compare a tensor's values."""
    return apply("equal", a, b)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` is nonzero, and `b` elsewhere.

    The branch that is not taken gets no gradient, even if it is infinite or NaN.
    """
    if not isinstance(condition, Tensor):
        raise ConfigError(f"the condition is {condition!r}, not a tensor; for `==` use ops.equal")
    return apply("where", condition, a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The elementwise maximum of `a` and `b`. In a tie the gradient goes to `a`."""
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The elementwise minimum of `a` and `b`. In a tie the gradient goes to `a`."""
    return -maximum(-a, -b)


@graph.tame()
def between(x: Tensor, low: Operand, high: Operand) -> Tensor:
    """`clamp`, for bounds that are not NaN."""
    return where(x < low, low, where(x > high, high, x))


@graph.tame()
def clamp(x: Tensor, low: Operand, high: Operand) -> Tensor:
    """`x` clipped to the range from `low` to `high`. The gradient is 1 at the bounds themselves."""
    clipped = between(x, low, high)
    for bound in (low, high):
        if isinstance(bound, Tensor) or math.isnan(bound):
            clipped = where(equal(bound, bound), clipped, math.nan)
    return clipped


def abs_pow(x: Tensor, exponent: float) -> Tensor:
    """`abs(x) ** exponent`, for a fixed exponent. The gradient at 0 is 0."""
    if float(exponent).is_integer():
        return abs(x) ** exponent
    return where(x, abs(where(x, x, 1)) ** exponent, 0 if exponent > 0 else math.inf)


def linear_combination(*terms: tuple[float, Tensor]) -> Tensor:
    """The sum of `factor * tensor` over `(factor, tensor)` pairs."""
    if not terms:
        raise ConfigError("linear_combination needs at least one (factor, tensor) pair")
    first, *rest = (factor * x for factor, x in terms)
    return sum(rest, first)
