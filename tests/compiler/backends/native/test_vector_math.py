"""The vector functions against the C library, in units in the last place."""

import math

import numpy as np
import pytest

from minidx import ops
from minidx.compiler.backends.native import NativeBackend
from minidx.compiler.graph.program import Program, feed

# In long double where there is one, which is exact to well below an ulp of float64.
REFERENCES = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))),
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "erf": np.vectorize(lambda x: math.erf(float(x))),
}
MOST_ULPS = 4


def arguments(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    any_bits = rng.integers(0, 256, 20_000 * info.bits // 8, np.uint8).view(dtype)
    usual = [rng.uniform(-reach, reach, 10_000) for reach in (1, 7, 110, 760, 1e6)]
    edges = np.array([0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal])
    limits = np.log([info.max, info.tiny, info.smallest_subnormal])[:, None] + np.linspace(
        -1, 1, 99
    )
    near_zeros = np.arange(1, 2000) * (np.pi / 2)
    rest = np.concatenate([*usual, edges, -edges, limits.ravel(), near_zeros]).astype(dtype)
    return np.concatenate([any_bits, rest])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["host", "sse"])
def test_within_a_few_ulp_everywhere(name, dtype, compile_for):
    compile_for(name)
    x, tensor = arguments(dtype), feed("x", ())
    program = Program({function: getattr(ops, function)(tensor) for function in REFERENCES})
    found = {function: np.empty_like(x) for function in REFERENCES}
    NativeBackend(1).compile(program, x.dtype).bind({"x": x, **found}, len(x))(0, len(x), 0)
    for function, reference in REFERENCES.items():
        with np.errstate(all="ignore"):
            exact = reference(x.astype(np.longdouble))
            rounded = exact.astype(dtype)
            finite = np.isfinite(rounded)
            ulps = np.abs(found[function] - exact)[finite] / np.spacing(np.abs(rounded[finite]))
        np.testing.assert_array_equal(found[function][~finite], rounded[~finite], function)
        assert ulps.max() <= MOST_ULPS, (function, x[finite][ulps.argmax()], ulps.max())
