"""Polynomial approximations for vector math, derived from power series. Lowest power first."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

_TERMS = 26


def _economized(
    term: Callable[[int], float], low: float, high: float, tolerance: float
) -> list[float]:
    """Chebyshev economization: drop the series' highest terms while the added error on `[low,
    high]` stays within `tolerance`."""
    series = np.array([term(n) for n in range(_TERMS)])
    scale, shift = 2 / (high - low), (high + low) / (low - high)
    basis = [np.array([1.0]), np.array([shift, scale])]
    while len(basis) < _TERMS:
        basis.append(np.convolve(basis[-1], 2 * basis[1]) - np.append(basis[-2], [0, 0]))
    while (tolerance := tolerance - abs(top := series[-1] / basis[len(series) - 1][-1])) > 0:
        series = (series - top * basis[len(series) - 1])[:-1]
    return list(series.tolist())


@functools.cache
def exp_tail(eps: float) -> Sequence[float]:
    """P with exp(r) = 1 + r + r²P(r), for |r| up to ln(2)/2."""
    return _economized(lambda n: 1 / math.factorial(n + 2), -0.35, 0.35, eps)


@functools.cache
def log_tail(eps: float) -> Sequence[float]:
    """P with log((1 + s)/(1 - s)) = 2s + s³P(s²), for |s| up to 3 - √8."""
    return _economized(lambda n: 2 / (2 * n + 3), 0, 0.0295, 8 * eps)


@functools.cache
def sin_tail(eps: float) -> Sequence[float]:
    """P with sin(r) = r + r³P(r²), for |r| up to π/2."""
    return _economized(lambda n: -((-1) ** n) / math.factorial(2 * n + 3), 0, 2.5, eps / 8)


@functools.cache
def atan_tail(eps: float) -> Sequence[float]:
    """P with atan(r) = r + r³P(r²), for |r| up to √2 - 1."""
    return _economized(lambda n: -((-1) ** n) / (2 * n + 3), 0, 0.172, eps)


@functools.cache
def erf_near_zero(eps: float) -> Sequence[float]:
    """P with erf(x) = xP(x²), for |x| up to 1."""
    scale = 2 / math.sqrt(math.pi)
    return _economized(lambda n: scale * (-1) ** n / math.factorial(n) / (2 * n + 1), 0, 1, eps / 4)


ERF_REACH = 6
"""Beyond this, erf is 1 in float64."""


@functools.cache
def erfc_scaled(eps: float) -> Sequence[float]:
    """P with erfc(x) = exp(-x²)P(u), for x from 1 to `ERF_REACH`, where u = (7x - 17)/(5x + 5)
    goes from -1 to about 0.7. In u the function is nearly a line."""
    degree = 16 if eps < 1e-10 else 8
    points = np.cos(np.pi * (np.arange(4 * degree) + 0.5) / (4 * degree)) * 0.86 - 0.14
    arguments = (17 + 5 * points) / (7 - 5 * points)
    values = np.array([math.erfc(x) * math.exp(x * x) for x in arguments])
    powers, found = np.vander(points, degree + 1, increasing=True), np.zeros(degree + 1)
    for _ in range(2):  # one round of iterative refinement
        found += np.linalg.lstsq(powers, values - powers @ found)[0]
    return list(found.tolist())


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """A Cody-Waite split: floats that sum to `number`. All but the last have `bits` significant
    bits, so their small multiples are exact."""
    pieces = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(number)[1] - bits)
        pieces.append(float(round(number / unit) * unit))
        number -= Fraction(pieces[-1])
    return [*pieces, float(number)]


def _odd_series(inverse: int, sign: int) -> Fraction:
    """atanh(1/inverse) or, with a negative sign, atan."""
    return sum(
        (Fraction(sign**n, (2 * n + 1) * inverse ** (2 * n + 1)) for n in range(40)), Fraction()
    )


@functools.cache
def ln2_pieces(bits: int) -> Sequence[float]:
    return _pieces(2 * _odd_series(3, 1), bits, 2)


@functools.cache
def pi_pieces(count: int) -> Sequence[float]:
    """By Machin's formula."""
    return _pieces(16 * _odd_series(5, -1) - 4 * _odd_series(239, -1), 32, count)
