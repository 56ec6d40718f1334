"""Discrete Fourier transforms of real signals. A complex array is a pair `(real, imag)`."""

import numpy as np

from minidx.compiler.graph import tensor as graph
from minidx.compiler.graph.tensor import Operand, Tensor, as_float
from minidx.config.rules import COUNT
from minidx.errors import ConfigError, ShapeError
from minidx.ops.elementwise import constant
from minidx.ops.products import linear_along
from minidx.ops.shaping import checked_axes, moved_axis, reshape
from minidx.shapes import Array, only_shapes
from minidx.shapes.strides import ceil_div

# A transform up to this long is one product with a matrix. Longer ones split into such products.
_MOST_DIRECT, _RADIX = 64, 16
_MOST_LENGTH, _MOST_PRIME = 1 << 16, 1024

_Complex = tuple[Tensor, Tensor]


def _roots(rows: int, columns: int, n: int) -> Array:
    """exp(-2πi jk / n), with exact zeros."""
    roots = np.exp(-2j * np.pi * (np.outer(range(rows), range(columns)) % n) / n)
    return np.where(
        abs(roots.real) < 1e-15,
        1j * roots.imag,
        np.where(abs(roots.imag) < 1e-15, roots.real, roots),
    )


def _product(real: Tensor, imag: Tensor | None, matrix: Array, axis: int) -> _Complex:
    a, b = constant(matrix.real), constant(matrix.imag)
    if imag is None:
        return linear_along(real, a, axis), linear_along(real, b, axis)
    return (
        linear_along(real, a, axis) - linear_along(imag, b, axis),
        linear_along(real, b, axis) + linear_along(imag, a, axis),
    )


def _fft(real: Tensor, imag: Tensor | None, count: int) -> _Complex:
    """The first `count` frequencies along the last axis, by Cooley and Tukey's splitting."""
    *leading, n = real.shape
    if only_shapes.get():
        return (graph.zeros((*leading, count)),) * 2
    divisors = [d for d in range(2, min(n, _MOST_PRIME + 1)) if n % d == 0]
    if n > _MOST_LENGTH or (n > _MOST_PRIME and not divisors):
        raise ShapeError(
            f"a Fourier transform takes a length of up to {_MOST_LENGTH:,}, with no prime factor "
            f"above {_MOST_PRIME:,}; {n:,} is too much"
        )
    if n <= _MOST_DIRECT // (1 if imag is None else 4) or not divisors:
        return _product(real, imag, _roots(count, n, n), -1)
    radix = max((d for d in divisors if d <= _RADIX and d * d <= 2 * n), default=divisors[0])
    shape = (*leading, radix, n // radix)
    real, imag = _product(
        reshape(real, shape),
        None if imag is None else reshape(imag, shape),
        _roots(radix, radix, radix),
        -2,
    )
    turns = _roots(radix, n // radix, n)
    a, b = constant(turns.real), constant(turns.imag)
    parts = _fft(real * a - imag * b, real * b + imag * a, ceil_div(count, radix))
    real, imag = (reshape(moved_axis(x, -2, -1), (*leading, -1)) for x in parts)
    return graph.slab(real, len(leading), 0, count), graph.slab(imag, len(leading), 0, count)


def rfft(x: Operand, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The Fourier transform of a real signal along `axis`, as in `numpy.fft.rfft`.

    It takes O(n log n) operations if the length n has only small prime factors.

    Returns:
        The real and the imaginary part of the first `n // 2 + 1` frequencies.
    """
    (axis,) = checked_axes(x := as_float(x), axis)
    real, imag = _fft(moved_axis(x, axis, -1), None, x.shape[axis] // 2 + 1)
    return moved_axis(real, -1, axis), moved_axis(imag, -1, axis)


def irfft(spectrum: tuple[Operand, Operand], n: int, axis: int = -1) -> Tensor:
    """The inverse of `rfft`, as in `numpy.fft.irfft`.

    Args:
        spectrum: The pair `(real, imag)`. Missing frequencies count as 0.
        n: The length of the signal.
        axis: The axis of the frequencies.
    """
    COUNT.check("irfft: n", n)
    if not isinstance(spectrum, tuple | list) or len(spectrum) != 2:
        raise ConfigError(f"irfft takes a pair (real, imag), not {spectrum!r}")
    real, imag = map(as_float, spectrum)
    if real.shape != imag.shape:
        raise ShapeError(f"irfft needs parts of one shape, not {real.shape} and {imag.shape}")
    (axis,) = checked_axes(real, axis)
    if only_shapes.get():
        return graph.zeros((*real.shape[:axis], n, *real.shape[axis + 1 :]))
    count = min(real.shape[axis], n // 2 + 1)
    # Each frequency but 0 and n / 2 also stands for its mirror image.
    weights = np.where(2 * np.arange(count) % n, 2, 1) / n
    real, imag = (moved_axis(x, axis, -1)[..., :count] for x in (real, -imag))
    if count <= _MOST_DIRECT // 2 + 1 and n <= _MOST_LENGTH:
        return moved_axis(_product(real, imag, _roots(n, count, n) * weights, -1)[0], -1, axis)
    none = (0,) * len(real.shape)
    real, imag = (graph.pad(x * weights, none, (*none[1:], n - count)) for x in (real, imag))
    return moved_axis(_fft(real, imag, n)[0], -1, axis)
