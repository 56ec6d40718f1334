"""Vectorized transcendental functions, accurate to a few ulp everywhere. NaN propagates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from minidx.compiler import polynomials
from minidx.compiler.backends.native.builder import I1, IRFunction, Value


class _Format(NamedTuple):
    integer: str
    fraction_bits: int
    bias: int

    @property
    def eps(self) -> float:
        return 2.0**-self.fraction_bits


def _format(x: Value) -> _Format:
    return _Format("i32", 23, 127) if x.type.element == "float" else _Format("i64", 52, 1023)


def _bits(x: Value) -> Value:
    return x.cast("bitcast", x.type.of(_format(x).integer))


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


def _estrin(x: Value, coefficients: Sequence[float]) -> tuple[Value, Value]:
    """The polynomial, with half of Horner's latency, and x squared."""
    pairs = [_horner(x, coefficients[k : k + 2]) for k in range(0, len(coefficients), 2)]
    square, total = x * x, pairs.pop()
    for pair in reversed(pairs):
        total = total.times_plus(square, pair)
    return total, square


def _nearest(x: Value, factor: float, offset: int = 0) -> tuple[Value, Value]:
    """Round `x * factor` to an integer n by adding the magic number 1.5 * 2^fraction_bits.

    Returns n as a float, and an integer whose low bits are n + `offset`.
    """
    magic = 1.5 / _format(x).eps + offset
    shifted = x.times_plus(factor, magic)
    return shifted - magic, _bits(shifted)


def _split_exp(x: Value, offset: int = 0, *, is_rough: bool = False) -> tuple[Value, Value]:
    """Range reduction: p and 2^(n + offset), where exp(x) = (1 + p) * 2^n. That power must be a
    normal number. If `is_rough`, the error grows with x."""
    form = _format(x)
    n, exponent = _nearest(x, 1 / math.log(2), form.bias + offset)
    for piece in [math.log(2)] if is_rough else _ln2(form):
        x = n.times_plus(-piece, x)
    tail, square = _estrin(x, polynomials.exp_tail(form.eps))
    p = square.times_plus(tail, x)
    return p, (exponent << form.fraction_bits).cast("bitcast", x.type)


def _ln2(form: _Format) -> Sequence[float]:
    return polynomials.ln2_pieces(form.fraction_bits - 11)


def _scaled_exp(x: Value, offset: int) -> Value:
    p, power = _split_exp(x, offset)
    return p.times_plus(power, power) * 2.0**-offset


def _exp_below_zero(x: Value) -> Value:
    """Scaled by 2^64 until the last multiplication, so that denormal results round correctly."""
    form = _format(x)
    return _scaled_exp(x.at_least(-(form.bias + form.fraction_bits + 2) * math.log(2)), 64)


def exp(x: Value) -> Value:
    form = _format(x)
    reach = (form.bias + form.fraction_bits + 2) * math.log(2)
    # The power of two may be beyond the normal numbers, so it is applied in two parts.
    positive = x > 0
    p, power = _split_exp(x.at_least(-reach).at_most(reach))
    shift = _bits(power).like(-64 << form.fraction_bits).where(positive, 64 << form.fraction_bits)
    power = (_bits(power) + shift).cast("bitcast", x.type)
    return p.times_plus(power, power) * (_bits(x.like(1)) - shift).cast("bitcast", x.type)


def expm1(x: Value) -> Value:
    p, half_power = _split_exp(x.at_least(-40).at_most((_format(x).bias + 1.25) * math.log(2)), -1)
    # Halving would round the tiniest arguments, which are their own results.
    return x.where(abs(x) < 1e-30, p.times_plus(half_power, half_power - 0.5) * 2)


def tanh(x: Value) -> Value:
    size = abs(x).at_most(20)
    p, power = _split_exp(size + size, is_rough=True)  # tanh flattens faster than that
    ratio = p.times_plus(power, power - 1) / p.times_plus(power, power + 1)
    return ratio.intrinsic("copysign", x)


def sigmoid(x: Value) -> Value:
    small = _exp_below_zero(-abs(x))
    return small.where(x < 0, 1) / (small + 1)


def log(x: Value) -> Value:
    form = _format(x)
    is_tiny = x < 2.0 ** (1 - form.bias)
    # x = m * 2^n, with m from √½ to √2.
    lowest = _bits(x.like(math.sqrt(0.5)))
    above = _bits((x * 2.0**64).where(is_tiny, x)) - lowest
    whole = above.binary("ashr", form.fraction_bits).cast("trunc", x.type.of("i32"))
    n = whole.cast("sitofp", x.type) - x.like(64).where(is_tiny, 0)
    f = ((above & ((1 << form.fraction_bits) - 1)) + lowest).cast("bitcast", x.type) - 1
    s = f / (f + 2)
    square = s * s
    result = s.times_plus(square.times_plus(_horner(square, polynomials.log_tail(form.eps)), -f), f)
    for piece in reversed(_ln2(form)):
        result = n.times_plus(piece, result)
    special = x.like(-math.inf).where(x.equals(0), x.like(math.nan).where(x < 0, x))
    return result.where((x > 0) & (x < math.inf), special)


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + lost.where(abs(lost) < 1, 0)


def power(x: Value, y: Value) -> Value:
    """C's `pow`. A float32 is computed in float64, where the logarithm's error doesn't show."""
    size, wide = abs(x), x.type.of("double")
    exponent = y.cast("fpext", wide) * log(size.cast("fpext", wide))
    result = exp(exponent).cast("fptrunc", x.type)
    is_whole, half = rint(y).equals(y), y * 0.5
    is_odd = is_whole & rint(half).compare("une", half)
    result = result.intrinsic("copysign", x).where(is_odd, result)
    result = result.where(is_whole | x.compare("uge", 0) | size.equals(math.inf), math.nan)
    is_one = y.equals(0) | x.equals(1) | (size.equals(1) & abs(y).equals(math.inf))
    return x.like(1).where(is_one, result)


def sin_or_cos(x: Value, name: str) -> Value:
    """`name` is "sin" or "cos". The range is reduced in float64, by whole (sin) or half (cos)
    multiples of π. Huge arguments fall back on the C library."""
    function, form = x.function, _format(x)
    wide = x.cast("fpext", x.type.of("double"))
    n, parity = _nearest(wide + math.pi / 2 if name == "cos" else wide, 1 / math.pi)
    n = n - 0.5 if name == "cos" else n
    for piece in polynomials.pi_pieces(2 if x.type.element == "float" else 4):
        wide = n.times_plus(-piece, wide)
    r = (_bits(wide) ^ (parity << 63)).cast("bitcast", wide.type).cast("fptrunc", x.type)
    square = r * r
    near = (r * square).times_plus(_horner(square, polynomials.sin_tail(form.eps)), r)
    slow = IRFunction(function.module, x.type)
    slow.line(f"ret {slow.parameter(x.type).intrinsic(name)}")
    is_huge, result = abs(x) > 1e6, function.stack(x.type.itemsize * x.type.lanes)
    result.store(near)
    with function.when(function.call(I1, f"llvm.vector.reduce.or.{is_huge.type.suffix}", is_huge)):
        result.store(function.call(x.type, function.module.define(slow), x).where(is_huge, near))
    return result.load(x.type)


def atan(x: Value) -> Value:
    """The angle is measured from the nearest of 0, π/4 and π/2."""
    size = abs(x)
    is_flat, is_steep = size < math.sqrt(2) - 1, size > math.sqrt(2) + 1
    rise = size.where(is_flat, x.like(-1).where(is_steep, size - 1))
    r = rise / x.like(1).where(is_flat, size.where(is_steep, size + 1))
    square = r * r
    near = (r * square).times_plus(_horner(square, polynomials.atan_tail(_format(x).eps)), r)
    start = x.like(0).where(is_flat, x.like(math.pi / 2).where(is_steep, math.pi / 4))
    return (start + near).intrinsic("copysign", x)


def erf(x: Value) -> Value:
    eps, size = _format(x).eps, abs(x).at_most(polynomials.ERF_REACH)
    square = size * size
    near = size * _horner(square, polynomials.erf_near_zero(eps))
    u = size.times_plus(7, -17) / size.times_plus(5, 5)
    far = _scaled_exp(-square, 0).times_plus(-_horner(u, polynomials.erfc_scaled(eps)), 1)
    return near.where(size < 1, far).intrinsic("copysign", x)


def rint(x: Value) -> Value:
    """LLVM's intrinsic would call the C library on processors that lack the instruction."""
    size, whole = abs(x), 1 / _format(x).eps  # from there on, every number is whole
    return ((size + whole) - whole).intrinsic("copysign", x).where(size < whole, x)


def round_bfloat16(x: Value) -> Value:
    bits = _bits(x)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
    return rounded.cast("bitcast", x.type).where(x.equals(x), x)
