"""`export_c`: a model as one C99 header."""

import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, cast

import numpy as np

from minidx.compiler.graph import opset
from minidx.compiler.graph.streaming import StreamGraph
from minidx.compiler.precision import numpy_dtype
from minidx.config.rules import FLAG, Rule, one_of, optional
from minidx.errors import ConfigError, DataError
from minidx.export.freezing import freeze, one_hop, with_late_reshapes
from minidx.export.graph import FLOAT, Exportable, ExportGraph, exportable
from minidx.export.legend import Legend, legend_of
from minidx.export.report import ExportReport
from minidx.files import PathLike, write_file
from minidx.functions.arrays import ArraySpec, check_columns, user_arrays
from minidx.functions.rows import Rows
from minidx.models.aliases import AnyModel
from minidx.models.model import Data, Model
from minidx.shapes import Array
from minidx.training.compiled import CompiledFunction, traced_for

# C and C++ reserve names that start with an underscore or hold two in a row.
_NAME = Rule(
    'ASCII letters and digits, starting with a letter and joined by single underscores: "my_net"',
    lambda name: isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9])*", name)),
)

# This many weights make about a gigabyte of text.
_MOST_WEIGHTS = 1 << 26

_MOST_TESTED_HOPS = 64


def _calibration_rows(model: Exportable, calibration: Data) -> list[Array]:
    check_columns(model.columns, calibration)
    specs = [
        s if s.is_index else ArraySpec.finite(s.name, s.shape, FLOAT)
        for s in model.signature.inputs
    ]
    arrays = user_arrays("calibration", model.traced.inference.input, calibration)
    given = Rows.of(
        [replace(s, name=n) for s, n in zip(specs, arrays, strict=True)], arrays.values()
    )
    given.check()
    rows = Rows.of(specs, [*given.arrays.values()])
    if not len(rows) or all((x.min(0) == x.max(0)).all() for x in rows.arrays.values()):
        raise DataError(
            "calibration needs rows that differ, to show the range of each value; pass a few "
            "hundred rows of the training data"
        )
    for name, spec in rows.specs.items():
        x = rows.arrays[name]
        if not spec.is_index and len(fixed := np.flatnonzero(x.min(0) == x.max(0))):
            warnings.warn(
                f"{len(fixed)} of the features in {name} never vary in calibration (the first is "
                f"feature {fixed[0]}), so other values there may be clipped; add rows in which "
                "they vary",
                stacklevel=4,
            )
    return [*rows.ready().values()]


def _as_hops(rows: list[Array], net: ExportGraph, streamed: StreamGraph) -> list[Array]:
    """The start of the first row, with a row for each hop."""
    found = []
    for signal, x in zip(rows, net.inputs.values(), strict=True):
        axis, count = (
            streamed.axes[x],
            min(x.shape[streamed.axes[x]] // streamed.hop, _MOST_TESTED_HOPS),
        )
        found.append(
            np.stack(np.split(signal[0].take(range(count * streamed.hop), axis), count, axis))
        )
    return found


def _header_of_model(
    model: Model[Any, Any, Any],
    prefix: str,
    integers: str | None,
    activations: str,
    calibration: Data | None,
    stream: bool,
    dtype: str,
) -> tuple[str, ExportReport]:
    # Imported here, so that `import minidx` doesn't pay for the C writer.
    from minidx.export import c_text
    from minidx.export.c_header import Header
    from minidx.export.c_self_check import self_check, synthetic_rows
    from minidx.export.c_table import table_functions
    from minidx.export.integers.calibration import errors
    from minidx.export.integers.quantizer import quantized
    from minidx.export.integers.stages import staged
    from minidx.tables.encoding import encoding_of

    net = exact = with_late_reshapes(freeze(inner := exportable(model), dtype))
    _check_size(exact)
    given, found = (
        [] if calibration is None else _calibration_rows(inner, calibration),
        dict[str, Any](),
    )
    if stream:
        one_hop(exact, has_rings=False)  # raises before the slow part
    if integers:
        rows = dict(zip(exact.inputs, given, strict=True))
        result = quantized(exact, integers, "q8" if activations == "int8" else "q16", rows)
        net, found = result.net, {"limits": result.limits, "float_layers": result.float_layers}
        found |= errors(exact, net, rows)
    tested = synthetic_rows(inner.signature.inputs, inner, given)
    if stream:
        step, streamed = one_hop(net, has_rings=not integers)
        net, tested = step, _as_hops(tested, net, streamed)
    stages = staged(net) if integers else [net]
    header = Header(stages, prefix, has_state=stream)
    report, ending = (
        replace(header.report, **found),
        self_check(stages, header.routines, prefix, tested),
    )
    if not stream and (encoding := encoding_of(inner.attachments, inner.signature)):
        ending = table_functions(encoding, prefix, c_text.type_of(np.dtype(dtype))) + ending
    return header.text(model.summary(), legend_of(inner), report, ending), report


def _header_of_function(
    f: CompiledFunction, prefix: str, example: tuple[Any, ...], dtype: str
) -> tuple[str, ExportReport]:
    from minidx.export.c_header import Header
    from minidx.export.c_self_check import self_check, synthetic_rows
    from minidx.export.compiled import frozen_function

    traced = traced_for(f, example)
    _check_size(net := frozen_function(traced, np.dtype(dtype)))
    header, specs = Header([net], prefix, has_state=True), []
    if not net.inputs:
        raise ConfigError("a function that is exported needs an argument")
    for x in net.inputs.values():
        name = x.op.name if isinstance(x.op, opset.Feed) else ""
        floats = ArraySpec.finite(name, x.shape, FLOAT)
        specs.append(traced.index_specs.get(name, floats))
    tested = [
        x.astype(numpy_dtype(y.dtype, FLOAT))
        for x, y in zip(synthetic_rows(specs), net.inputs.values(), strict=True)
    ]
    ending = self_check([net], header.routines, prefix, tested)
    return header.text("", Legend(), header.report, ending), header.report


def _check_size(net: ExportGraph) -> None:
    if (
        count := sum(map(np.size, [*net.constants.arrays.values(), *net.initial.values()]))
    ) > _MOST_WEIGHTS:
        raise ConfigError(f"the net has {count:,} weights, but a header holds {_MOST_WEIGHTS:,}")


def export_c(
    model: Model[Any, Any, Any] | Callable[..., object],
    path: PathLike,
    name: str = "net",
    *,
    integers: Literal["int8", "int16"] | None = None,
    activations: Literal["int8", "int16"] = "int16",
    calibration: Data | None = None,
    stream: bool = False,
    example: tuple[Any, ...] | None = None,
    dtype: Literal["float32", "float64"] = "float32",
) -> ExportReport:
    """Export a model, or a compiled function, as one self-contained C99 header.

    For a model, the header defines `void net_forward(const float *input, float *output)`, which
    computes one sample and uses no heap. An input of indices is `const int32_t *`. With several
    inputs or outputs, there is a pointer for each array: inputs first, and nested tuples depth
    first. `net_forward_with` does the same in buffers that the caller owns.

    Args:
        model: The model to export, or a function under `minidx.compile`.
        path: The header file to write.
        name: The prefix of every name in the header, in place of `net`.
        integers: Quantize the weights to `"int8"` or `"int16"`, and compute in integers. The
            function is then `net_int8_forward` or `net_int16_forward`, with the same arguments. It
            calls `net_int8_quantize`, `net_int8_forward_raw` and `net_int8_dequantize`.
        activations: With `integers`, the type of the values between layers. `"int8"` halves the
            RAM.
        calibration: A few hundred typical input rows, which set the quantization ranges. Pass them
            if and only if you pass `integers`.
        stream: Export one hop of `model.stream()`. In place of `net_forward`, the header then has
            the struct `net_state`, `net_reset(&state)` and `net_step(&state, input, output)`.
        example: For a compiled function, the arguments of a call. `net_step` is then a call on one
            row, and `net_state` holds all that the function changes.
        dtype: The precision of the floats, whatever the model's.

    Returns:
        The flash and stack sizes and, with `integers`, the error on the calibration rows.

    Raises:
        ConfigError: A layer can't be exported in this form, or the net is too large.
        DataError: A weight is NaN or too large for `dtype`, or the calibration rows are unusable.
    """
    _NAME.check("name", name)
    optional(one_of("int8", "int16")).check("integers", integers)
    one_of("int8", "int16").check("activations", activations)
    one_of("float32", "float64").check("dtype", dtype)
    FLAG.check("stream", stream)
    if (integers is None) != (calibration is None):
        raise ConfigError(
            'integers ("int8" or "int16") and calibration (typical rows of input) go together; '
            "pass both or neither"
        )
    if activations == "int8" and integers != "int8":
        raise ConfigError('activations="int8" needs integers="int8"')
    if isinstance(model, CompiledFunction):
        if integers or stream or not isinstance(example, tuple):
            raise ConfigError(
                "a compiled function is exported with example=(...), a tuple of its arguments, and "
                "without integers or stream"
            )
        text, report = _header_of_function(model, name, example, dtype)
    elif example is not None:
        raise ConfigError("example is only for a function under @minidx.compile")
    else:
        prefix = f"{name}_{integers}" if integers else name
        options = integers, activations, calibration, stream, dtype
        text, report = _header_of_model(cast(AnyModel, model), prefix, *options)
    write_file(path, text.encode())
    return report
