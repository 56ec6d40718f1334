"""Elementwise functions beyond the basic ones: angles, hyperbolic functions and log-gamma."""

import math

from minidx.compiler.graph import tensor as graph
from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.tensor import Operand, Tensor, apply, as_tensor
from minidx.ops.elementwise import cos, exp, expm1, log, log1p, round, sin, sqrt, where

# Of Stirling's series: the Bernoulli number B(2k) over 2k(2k - 1). From 8 on, they give float64.
_STIRLING = (
    1 / 12,
    -1 / 360,
    1 / 1260,
    -1 / 1680,
    1 / 1188,
    -691 / 360360,
    1 / 156,
    -3617 / 122400,
)
_STIRLING_FROM = 8


def tan(x: Operand) -> Tensor:
    """The tangent."""
    return sin(x) / cos(x)


def asin(x: Operand) -> Tensor:
    """The inverse sine, from -π/2 to π/2."""
    x = as_tensor(x)
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Operand) -> Tensor:
    """The inverse cosine, from 0 to π."""
    x = as_tensor(x)
    return atan2(sqrt((1 - x) * (1 + x)), x)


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


@tame()
def asinh(x: Operand) -> Tensor:
    """The inverse hyperbolic sine, finite for every finite `x`."""
    x = as_tensor(x)
    # Not abs, whose gradient at 0 is 0.
    side = where(x < 0, -1, 1)
    is_huge = (size := side * x) > 1e9  # its square may overflow, and the 1 is negligible
    near = where(is_huge, 0, size)
    near = log1p(near + near * near / (1 + sqrt(1 + near * near)))
    return side * where(is_huge, log(where(is_huge, size, 1)) + math.log(2), near)


def acosh(x: Operand) -> Tensor:
    """The inverse hyperbolic cosine, which is NaN below 1."""
    return 2 * asinh(sqrt(0.5 * (graph.as_float(x) - 1)))


def atanh(x: Operand) -> Tensor:
    """The inverse hyperbolic tangent."""
    return 0.5 * (log1p(x) - log1p(-x))


def lgamma(x: Operand) -> Tensor:
    """The logarithm of the absolute value of the gamma function."""
    x = as_tensor(x)
    with tame():
        is_mirrored = x <= 0
        z = where(is_mirrored, 1 - x, x)
        # Γ(z + 1) = z Γ(z) carries a small argument up to where the series holds.
        small = where(is_small := z < _STIRLING_FROM, z, 1)
        factors = math.prod((small + k for k in range(1, _STIRLING_FROM)), start=small)
        z = where(is_small, z + _STIRLING_FROM, z)
        series, square = graph.constant(0), 1 / (z * z)
        for coefficient in reversed(_STIRLING):
            series = series * square + coefficient
        found = (z - 0.5) * (log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series / z
        found -= where(is_small, log(factors), 0)
        wave = abs(sin(math.pi * where(is_mirrored, x - round(x), 0.5)))
    return where(is_mirrored, log(math.pi / wave) - found, found)
