"""Test vectors, and the function that runs them on the target."""

from collections.abc import Sequence

import numpy as np

from minidx.compiler.graph import opset
from minidx.compiler.graph.program import feed
from minidx.compiler.graph.streaming import StreamGraph
from minidx.export import c_text
from minidx.export.c_routines import Routine
from minidx.export.c_text import block, counting
from minidx.export.graph import FLOAT, Exportable, ExportGraph, size
from minidx.functions.arrays import ArraySpec
from minidx.shapes import Array

_COUNT = 3
_MOST_HOPS = 64


def _learned_moments(model: Exportable, spec: ArraySpec) -> tuple[Array, Array] | None:
    """The mean and the standard deviation of an input that the net standardizes."""
    own = feed(spec.name, spec.shape).op
    for m in model.traced.inference.trace.moments:
        if m.estimate != "bins" and m.source is not None and m.source.op == own:
            state, prefix = model.state_dict(), model.traced.prefix
            mean, std = (state[v.place.name.removeprefix(prefix)] for v in (m.mean, m.std))
            return mean, std
    return None


def synthetic_rows(
    specs: Sequence[ArraySpec], model: Exportable | None = None, calibration: Sequence[Array] = ()
) -> list[Array]:
    """Inputs of a plausible size. They are never the user's rows, which may be private."""
    rng = np.random.default_rng(0)
    seen = {spec.name: x for spec, x in zip(specs, calibration, strict=False)}

    def generate(spec: ArraySpec) -> Array:
        shape = (_COUNT, *spec.shape)
        if spec.is_index:
            is_free = np.less(spec.low, -1)
            low, high = np.where(is_free, -1, spec.low), np.where(is_free, 1, spec.high)
            return rng.integers(low, high + 1, shape, np.int32)
        if seen:
            return rng.uniform(seen[spec.name].min(0), seen[spec.name].max(0), shape).astype(FLOAT)
        mean, std = (model and _learned_moments(model, spec)) or (0, 1)
        return np.asarray(rng.normal(size=shape) * std + mean, FLOAT)

    return [*map(generate, specs)]


def as_hops(rows: Sequence[Array], net: ExportGraph, streamed: StreamGraph) -> list[Array]:
    """The start of the first row, with a row for each hop."""
    found = []
    for signals, x in zip(rows, net.inputs.values(), strict=True):
        axis = streamed.axes[x]
        count = min(x.shape[axis] // streamed.hop, _MOST_HOPS)
        start = signals[0].take(range(count * streamed.hop), axis)
        found.append(np.stack(np.split(start, count, axis)))
    return found


def _tolerance(expected: Array, precise: Array, is_exact: bool) -> float:
    """Allows for another C library, and for the rounding error that this net shows."""
    finite = np.isfinite(expected) & np.isfinite(precise)
    largest = float(np.abs(expected[finite].astype(float)).max(initial=0))
    if expected.dtype.kind == "i":
        return 0 if is_exact else 1 + largest // 50
    rounding = np.abs(expected[finite] - precise[finite]).max(initial=0)
    return float(f"{(1e-4 if expected.dtype == FLOAT else 1e-10) * largest + 16 * rounding:.1e}")


def _checking(
    routine: Routine,
    net: ExportGraph,
    vectors: dict[str, Array],
    precise: dict[str, Array],
    prefix: str,
) -> list[str]:
    places = {name: f"{prefix}_test_{name}s + {size(x)} * i" for name, x in net.inputs.items()}
    places["state"] = "&state"
    run = [f"{routine.name}({', '.join(places.get(name, name) for name in routine.arguments)});"]
    is_exact = all(x.dtype != "float" or isinstance(x.op, opset.Scan) for x in net.nodes())
    c = c_text.expressions(net.constants.dtype)
    for name, y in net.outputs.items():
        tolerance = c.literal(_tolerance(vectors[name], precise[name], is_exact))
        expected = f"{prefix}_test_{name}s[{size(y)} * i + j]"
        compare = [
            f"const {c.type} found = ({c.type}){name}[j], expected = ({c.type}){expected};",
            "if (found == expected || (isnan(found) && isnan(expected))) continue;",
            f"if (!(fabs{c.suffix}(found - expected) <= {tolerance})) wrong++;",
        ]
        run += block(counting("j", size(y)), compare)
    outputs = [f"{c.name_of(y.dtype)} {name}[{size(y)}];" for name, y in net.outputs.items()]
    return block(counting("i", f"{prefix.upper()}_TEST_COUNT"), [*outputs, *run])


def self_check(
    stages: Sequence[ExportGraph], routines: Sequence[Routine], prefix: str, rows: Sequence[Array]
) -> list[str]:
    """Each stage is given the outputs that the one before it should have."""
    macro, floats = prefix.upper(), stages[0].constants.dtype
    vectors = {
        name: x.astype(floats) if x.dtype.kind == "f" else x
        for name, x in zip(stages[0].inputs, rows, strict=True)
    }
    body = ["int32_t wrong = 0;"]
    if any("state" in routine.arguments for routine in routines):
        body += [f"{prefix}_state state;", f"{prefix}_reset(&state);"]
    for net, routine in zip(stages, routines, strict=True):
        inputs = {name: vectors[name] for name in net.inputs}
        vectors |= net.in_turn(inputs)
        body += _checking(routine, net, vectors, net.in_turn(inputs, np.dtype(float)), prefix)
    return [
        f"#ifdef {macro}_SELF_CHECK",
        f"#define {macro}_TEST_COUNT {len(rows[0])}",
        *(line for n, x in vectors.items() for line in c_text.array(f"{prefix}_test_{n}s", x)),
        "",
        c_text.comment("Runs the test vectors and counts the wrong outputs, so 0 is a pass."),
        *block(f"{macro}_API int32_t {prefix}_self_check(void)", [*body, "return wrong;"]),
        "#endif",
    ]
