"""Test vectors, and the function that runs them on the target."""

from typing import Any

import numpy as np

from minidx.export import c_text
from minidx.export.c_text import C_FLOAT, block
from minidx.export.frozen import FLOAT, FrozenNet, size
from minidx.models.model import Model
from minidx.shapes import Array

_COUNT = 3


def made_up_rows(model: Model[Any, Any, Any], calibration: Array | None) -> Array:
    """Inputs of a plausible size. They are never the user's rows, which may be private."""
    engine, rng = model._engine, np.random.default_rng(0)
    shape, graph = (_COUNT, *model.input_shape), engine.traced.inference
    if graph.input.is_index:
        limits = engine.traced.index_limits()
        return rng.integers(-1, np.where(np.isfinite(limits), limits, 2), shape, np.int32)
    if calibration is not None:
        return rng.uniform(calibration.min(0), calibration.max(0), shape).astype(FLOAT)
    rows = rng.normal(size=shape)
    for moments in graph.trace.moments:
        if moments.source is graph.input:
            return np.asarray(rows * engine.view(moments.std) + engine.view(moments.mean), FLOAT)
    return rows.astype(FLOAT)


def _tolerance(net: FrozenNet, rows: Array, expected: Array, relative: float) -> float:
    """Room for another C library, and for as much rounding as this net is seen to amplify."""
    precise = net.run(rows, np.dtype(np.float64))[net.output]
    finite = np.isfinite(expected) & np.isfinite(precise)
    rounding = np.abs(expected[finite] - precise[finite]).max(initial=0)
    return float(f"{relative * np.abs(expected[finite]).max(initial=0) + 16 * rounding:.1e}")


def self_check(net: FrozenNet, prefix: str, rows: Array, relative: float) -> list[str]:
    macro, expected = prefix.upper(), net.run(rows)[net.output]
    tolerance = C_FLOAT.literal(_tolerance(net, rows, expected, relative))
    inputs, outputs = size(net.input), size(net.output)
    compare = [
        f"const float found = output[j], expected = {prefix}_test_outputs[{outputs} * i + j];",
        "if (found == expected || (isnan(found) && isnan(expected))) continue;",
        f"if (!(fabsf(found - expected) <= {tolerance})) wrong++;",
    ]
    run = [
        f"{prefix}_forward({prefix}_test_inputs + {inputs} * i, output);",
        *block(f"for (int32_t j = 0; j < {outputs}; j++)", compare),
    ]
    body = [
        f"float output[{outputs}];",
        "int32_t wrong = 0;",
        *block(f"for (int32_t i = 0; i < {macro}_TEST_COUNT; i++)", run),
        "return wrong;",
    ]
    return [
        f"#ifdef {macro}_SELF_CHECK",
        f"#define {macro}_TEST_COUNT {len(rows)}",
        *c_text.array(f"{prefix}_test_inputs", rows),
        *c_text.array(f"{prefix}_test_outputs", expected),
        "",
        c_text.comment("Runs the test vectors and counts the wrong outputs, so 0 is a pass."),
        *block(f"{macro}_API int32_t {prefix}_self_check(void)", body),
        "#endif",
    ]
