"""Test vectors, and the function that runs them on the target."""

from typing import Any

import numpy as np

from minidx.compiler.graph.program import feed
from minidx.compiler.graph.streaming import StreamGraph
from minidx.compiler.graph.tensor import Tensor
from minidx.export import c_text
from minidx.export.c_text import C_FLOAT, block
from minidx.export.graph import FLOAT, Exportable, ExportGraph
from minidx.functions.arrays import ArraySpec
from minidx.functions.rows import Rows
from minidx.shapes import Array

_COUNT, _STEPS = 3, 64


def synthetic_rows(model: Exportable, calibration: Rows | None) -> Rows:
    """Inputs of a plausible size. They are never the user's rows, which may be private."""
    rng, traced, state = np.random.default_rng(0), model.traced, model.state_dict()

    def generate(spec: ArraySpec) -> Array:
        shape = (_COUNT, *spec.shape)
        if spec.is_index:
            is_free = np.less(spec.low, -1)
            low, high = np.where(is_free, -1, spec.low), np.where(is_free, 1, spec.high)
            return rng.integers(low, high + 1, shape, np.int32)
        if calibration is not None:
            seen = calibration.arrays[spec.name]
            return rng.uniform(seen.min(0), seen.max(0), shape).astype(FLOAT)
        rows = rng.normal(size=shape)
        for m in traced.inference.trace.moments:
            if (
                m.estimate != "bins"
                and m.source is not None
                and m.source.op == feed(spec.name, spec.shape).op
            ):
                mean, std = (
                    state[v.place.name.removeprefix(traced.prefix)] for v in (m.mean, m.std)
                )
                return np.asarray(rows * std + mean, FLOAT)
        return rows.astype(FLOAT)

    return Rows.of(model.signature.inputs, [*map(generate, model.signature.inputs)])


def _tolerance(expected: Array, precise: Array, relative: float) -> str:
    """Allows for another C library, and for the rounding error that this net shows in float32."""
    finite = np.isfinite(expected) & np.isfinite(precise)
    rounding = np.abs(expected[finite] - precise[finite]).max(initial=0)
    largest = np.abs(expected[finite]).max(initial=0)
    return C_FLOAT.literal(float(f"{relative * largest + 16 * rounding:.1e}"))


def self_check(
    net: ExportGraph, prefix: str, rows: Rows, relative: float, streamed: StreamGraph | None = None
) -> list[str]:
    """With a `streamed`, the test vectors are the first steps of the first row."""

    def tested(dtype: np.dtype[Any]) -> dict[Tensor, Array]:
        values = net.run(rows, dtype)
        found = {
            x: rows.arrays[name] for x, name in zip(net.inputs.values(), rows.arrays, strict=True)
        }
        found |= {y: values[y] for y in net.outputs.values()}
        if streamed is None:
            return found
        return {x: np.moveaxis(a[0], streamed.axes[x], 0)[:_STEPS] for x, a in found.items()}

    macro, values, precise = prefix.upper(), tested(FLOAT), tested(np.dtype(np.float64))
    vectors = {name: values[x] for name, x in {**net.inputs, **net.outputs}.items()}

    def size(x: Tensor) -> int:
        return int(values[x][0].size)

    arguments = [f"{prefix}_test_{name}s + {size(x)} * i" for name, x in net.inputs.items()]
    call = f"{prefix}_step(&state, " if streamed else f"{prefix}_forward("
    run = [f"{call}{', '.join([*arguments, *net.outputs])});"]
    for name, y in net.outputs.items():
        tolerance = _tolerance(values[y], precise[y], relative)
        compare = [
            f"const float found = {name}[j], expected = {prefix}_test_{name}s[{size(y)} * i + j];",
            "if (found == expected || (isnan(found) && isnan(expected))) continue;",
            f"if (!(fabsf(found - expected) <= {tolerance})) wrong++;",
        ]
        run += block(f"for (int32_t j = 0; j < {size(y)}; j++)", compare)
    body = [
        *(f"float {name}[{size(y)}];" for name, y in net.outputs.items()),
        "int32_t wrong = 0;",
        *([f"{prefix}_state state;", f"{prefix}_reset(&state);"] if streamed else []),
        *block(f"for (int32_t i = 0; i < {macro}_TEST_COUNT; i++)", run),
        "return wrong;",
    ]
    return [
        f"#ifdef {macro}_SELF_CHECK",
        f"#define {macro}_TEST_COUNT {len(next(iter(vectors.values())))}",
        *(
            line
            for name, x in vectors.items()
            for line in c_text.array(f"{prefix}_test_{name}s", x)
        ),
        "",
        c_text.comment("Runs the test vectors and counts the wrong outputs, so 0 is a pass."),
        *block(f"{macro}_API int32_t {prefix}_self_check(void)", body),
        "#endif",
    ]
