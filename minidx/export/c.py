"""`export_c`: a model as one C99 header."""

import re
import warnings
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from minidx.config.rules import FLAG, Rule, one_of, optional
from minidx.errors import ConfigError, DataError
from minidx.export.graph import FLOAT, Exportable, exportable, freeze, one_hop
from minidx.export.legend import legend_of
from minidx.export.report import ExportReport
from minidx.files import PathLike, write_file
from minidx.functions.arrays import ArraySpec, check_columns, user_arrays
from minidx.functions.rows import Rows
from minidx.models.model import Data, Model

# C and C++ reserve names that start with an underscore or hold two in a row.
_NAME = Rule(
    'ASCII letters and digits, starting with a letter and joined by single underscores: "my_net"',
    lambda name: isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9])*", name)),
)

# This many weights make about a gigabyte of text.
_MOST_WEIGHTS = 1 << 26

# The self-check's tolerance, as a share of the largest output. With integers, another C library
# may round an activation to the neighbouring step.
_FLOAT_TOLERANCE, _INTEGER_TOLERANCE = 1e-4, 2e-3


def _calibration_rows(model: Exportable, calibration: Data) -> Rows:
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
                stacklevel=3,
            )
    return rows


def export_c(
    model: Model[Any, Any, Any],
    path: PathLike,
    name: str = "net",
    *,
    integers: Literal["int8", "int16"] | None = None,
    calibration: Data | None = None,
    stream: bool = False,
) -> ExportReport:
    """Export a model for inference as one self-contained C99 header.

    The header defines `void net_forward(const float *input, float *output)`, which computes one
    sample in float32 and uses no heap. An input of indices is `const int32_t *`. With several
    inputs or outputs, there is a pointer for each array: inputs first, and nested tuples depth
    first.

    Args:
        model: The model to export.
        path: The header file to write.
        name: The prefix of every name in the header, in place of `net`.
        integers: Quantize the dense and sparse weight matrices to `"int8"` or `"int16"`. The
            function is then `net_int8_forward` or `net_int16_forward`, with the same arguments.
            Convolutions, attention and recurrent layers can't be quantized.
        calibration: A few hundred typical input rows, which set the quantization ranges. Pass them
            if and only if you pass `integers`.
        stream: Export one time step of `model.stream()`. In place of `net_forward`, the header then
            has the struct `net_state`, `net_reset(&state)` and `net_step(&state, input, output)`.
            This can't be combined with `integers`.

    Returns:
        The flash and stack sizes and, with `integers`, the error on the calibration rows.

    Raises:
        ConfigError: A layer can't be exported in this form, or the net is too large.
        DataError: A weight is NaN or too large for float32, or the calibration rows are unusable.
    """
    # Imported here, so that `import minidx` doesn't pay for the C writer.
    from minidx.export.c_header import Header
    from minidx.export.c_self_check import self_check, synthetic_rows
    from minidx.export.integers import errors, quantised

    _NAME.check("name", name)
    optional(one_of("int8", "int16")).check("integers", integers)
    if (integers is None) != (calibration is None):
        raise ConfigError(
            'integers ("int8" or "int16") and calibration (typical rows of input) go together; '
            "pass both or neither"
        )
    FLAG.check("stream", stream)
    if stream and integers:
        raise ConfigError("a stream is exported in float; leave integers out")
    exact = freeze(inner := exportable(model))
    if (count := sum(array.size for array in exact.constants.arrays.values())) > _MOST_WEIGHTS:
        raise ConfigError(f"the net has {count:,} weights, but a header holds {_MOST_WEIGHTS:,}")
    if integers is None or calibration is None:
        net, streamed = one_hop(exact, has_rings=True) if stream else (exact, None)
        header = Header(net, name, [], stream)
        report = header.report
        ending = self_check(exact, name, synthetic_rows(inner, None), _FLOAT_TOLERANCE, streamed)
    else:
        rows, prefix = _calibration_rows(inner, calibration), f"{name}_{integers}"
        rounded, products = quantised(exact, integers, rows)
        header = Header(rounded, prefix, products)
        largest, typical, same = errors(exact, rounded, rows)
        report = replace(header.report, max_error=largest, rms_error=typical, same_argmax=same)
        report = replace(report, limits=tuple(map(str, products)))
        ending = self_check(rounded, prefix, synthetic_rows(inner, rows), _INTEGER_TOLERANCE)
    write_file(path, header.text(model.summary(), legend_of(inner), report, ending).encode())
    return report
