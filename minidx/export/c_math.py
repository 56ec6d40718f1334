"""tanh and the sigmoid as C without branches or calls. A compiler vectorizes the C library's only
under fast-math, and they are most of a recurrent cell's work."""

import math

from minidx.compiler import polynomials
from minidx.compiler.c.expressions import CExpressions
from minidx.compiler.loops.ir import Function

_literal = CExpressions("float").literal

_TEMPLATE = """\
/* exp(x) is (1 + result) * power, for x limited to +-80. NaN stays. */
static inline float {prefix}_exp(float x, float *power) {{
    uint32_t bits, size;
    float shifted, n;
    memcpy(&bits, &x, 4);
    size = bits & 0x7fffffffu;
    bits = size - 0x42a00001u < 0x7f800000u - 0x42a00000u ? bits - size + 0x42a00000u : bits;
    memcpy(&x, &bits, 4);
    shifted = x * {log2_e} + 12582912.0f; /* leaves no room for a fraction */
    memcpy(&bits, &shifted, 4);
    n = (float)(int32_t)(bits - 0x4b400000u);
    bits = (bits + 127u) << 23;
    memcpy(power, &bits, 4);
    x = x{less_n_ln2};
    return x + x * x * ({tail});
}}

static inline float {prefix}_tanh(float x) {{
    float power;
    const float rest = {prefix}_exp(x + x, &power), grown = rest * power + (power - 1.0f);
    return grown / (grown + 2.0f);
}}

static inline float {prefix}_sigmoid(float x) {{
    float power;
    const float rest = {prefix}_exp(-x, &power);
    return 1.0f / (rest * power + (power + 1.0f));
}}
"""


def calls(prefix: str) -> dict[Function, str]:
    return {"tanh": f"{prefix}_tanh({{A}})", "sigmoid": f"{prefix}_sigmoid({{A}})"}


def definitions(prefix: str) -> list[str]:
    *others, tail = map(_literal, polynomials.exp_tail(2.0**-23))
    for coefficient in reversed(others):
        tail = f"{coefficient} + x * ({tail})"
    pieces = "".join(f" - n * ({_literal(piece)})" for piece in polynomials.ln2_pieces(12))
    log2_e = _literal(1 / math.log(2))
    return _TEMPLATE.format(prefix=prefix, log2_e=log2_e, less_n_ln2=pieces, tail=tail).split("\n")
