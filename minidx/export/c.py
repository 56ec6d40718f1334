"""`export_c`: a model as one C99 header."""

import re
from collections.abc import Callable
from typing import Any, Literal, cast

from minidx.config.rules import FLAG, Rule, one_of, optional
from minidx.errors import ConfigError
from minidx.export.report import ExportReport
from minidx.files import PathLike, write_file
from minidx.models.aliases import AnyModel
from minidx.models.model import Data, Model
from minidx.training.compiled import CompiledFunction

# C and C++ reserve names that start with an underscore or hold two in a row.
_NAME = Rule(
    'ASCII letters and digits, starting with a letter and joined by single underscores: "my_net"',
    lambda name: isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9])*", name)),
)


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
    # Imported here, so that `import minidx` doesn't pay for the C writer.
    from minidx.export.c_pipeline import header_of_function, header_of_model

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
        text, report = header_of_function(model, name, example, dtype)
    elif example is not None:
        raise ConfigError("example is only for a function under @minidx.compile")
    else:
        prefix = f"{name}_{integers}" if integers else name
        text, report = header_of_model(
            cast(AnyModel, model), prefix, integers, activations, calibration, stream, dtype
        )
    write_file(path, text.encode())
    return report
