"""`export_raw`: weights as bare integers, which is what chess engines load."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from minidx.config.rules import POSITIVE, Rule, one_of
from minidx.errors import ConfigError, DataError
from minidx.export.graph import exportable
from minidx.files import PathLike, write_file
from minidx.models.model import Model
from minidx.serialization.reading import nearest

_ALIGNMENT = 64
_SCALES = Rule(
    "a dict from names in the state dict to their scales",
    lambda scales: isinstance(scales, Mapping) and bool(scales),
)


def export_raw(
    model: Model[Any, Any, Any],
    path: PathLike,
    scales: Mapping[str, float],
    *,
    dtype: str = "int16",
    row_major: Collection[str] = (),
) -> None:
    """Export quantized weights as raw integers, the format that NNUE chess engines load.

    The layout is that of `quantised.bin` from the trainer bullet. Each value is written as
    `round(value * scale)`, little-endian. Zeros pad the file to a multiple of 64 bytes.

    Args:
        model: The model to export.
        path: The file to write.
        scales: The scale for each array to write, by its name in `model.state_dict()`. The arrays
            are written in this order.
        dtype: `"int8"`, `"int16"` or `"int32"`.
        row_major: The names of the matrices to write in row-major order. All others are
            column-major.

    Raises:
        DataError: A scaled value doesn't fit `dtype`.
    """
    source = exportable(model)
    state = source.state_dict() | source.rounded_parameters()
    _SCALES.check("scales", scales)
    one_of("int8", "int16", "int32").check("dtype", dtype)
    by_rows = {row_major} if isinstance(row_major, str) else set(row_major)
    if unknown := by_rows - set(scales):
        raise ConfigError(f"row_major names {unknown.pop()!r}, which is not in scales")
    limits, content = np.iinfo(dtype), bytearray()
    for name, scale in scales.items():
        if name not in state:
            advice = nearest(str(name), state) or f"; it has {', '.join(state)}"
            raise ConfigError(f"the model has no {name!r}{advice}")
        POSITIVE.check(f"the scale of {name!r}", scale)
        whole = np.rint(state[name].astype(np.float64) * scale)
        if len(overflows := np.argwhere(~((limits.min <= whole) & (whole <= limits.max)))):
            place = overflows[0].tolist()
            raise DataError(
                f"{name}{place} is {float(state[name][*place]):g}, which times {scale:g} doesn't "
                f"fit {dtype}; train with the optimizer's weight_clip, or lower the scale"
            )
        stored = whole.astype(np.dtype(dtype).newbyteorder("<"))
        content += stored.tobytes("C" if name in by_rows else "F")
    write_file(path, bytes(content) + bytes(-len(content) % _ALIGNMENT))
