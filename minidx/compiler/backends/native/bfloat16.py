"""Emitting the AVX-512 instructions for pairs of bfloat16 values. A pair has a float's type."""

from minidx.compiler.backends.native.builder import Type, Value

_HALVES = Type("bfloat", 32)


def _rounded(first: Value, second: Value) -> Value:
    """The 16 values of `first`, then those of `second`."""
    return first.function.call(_HALVES, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", second, first)


def pair(first: Value, second: Value) -> Value:
    halves = _rounded(first, second).shuffle([k // 2 + k % 2 * 16 for k in range(32)])
    return halves.cast("bitcast", first.type)


def pair_lanes(x: Value) -> Value:
    """Lanes 0 and 1 both get the pair of the two, and so on."""
    return _rounded(x, x).cast("bitcast", x.type).shuffle([k // 2 for k in range(16)])


def add_products(total: Value, left: Value, right: Value) -> Value:
    factors = (pairs.cast("bitcast", _HALVES) for pairs in (left, right))
    return total.function.call(total.type, "llvm.x86.avx512bf16.dpbf16ps.512", total, *factors)
