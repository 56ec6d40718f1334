"""The calibration rows, and what a net's values are on them."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minidx.compiler.graph.tensor import Tensor
from minidx.errors import DataError
from minidx.export.graph import FLOAT, Exportable, ExportGraph, size
from minidx.functions.arrays import ArraySpec, check_columns, user_arrays
from minidx.functions.rows import Rows
from minidx.models.model import Data
from minidx.shapes import Array
from minidx.shapes.strides import ceil_div

# Of all nodes together, in one pass of the reference back end.
_MOST_VALUES = 1 << 24
_MOST_ROWS = 1024


def checked_rows(model: Exportable, calibration: Data) -> list[Array]:
    """An array for each of the model's inputs."""
    check_columns(model.columns, calibration)
    specs = [
        spec if spec.is_index else ArraySpec.finite(spec.name, spec.shape, FLOAT)
        for spec in model.signature.inputs
    ]
    arrays = user_arrays("calibration", model.traced.inference.input, calibration)
    renamed = [replace(spec, name=name) for spec, name in zip(specs, arrays, strict=True)]
    given = Rows.of(renamed, arrays.values())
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


def _pieces(
    net: ExportGraph, rows: Mapping[str, Array], more: Sequence[Tensor] = ()
) -> Iterator[dict[str, Array]]:
    """Each has rows from all over."""
    most = min(max(_MOST_VALUES // sum(map(size, [*net.nodes(), *more])), 1), _MOST_ROWS)
    count = ceil_div(len(next(iter(rows.values()))), most)
    return ({name: x[k::count] for name, x in rows.items()} for k in range(count))


@dataclass
class Seen:
    """For each element, over all rows. `sample` has some of the rows."""

    low: Array
    high: Array
    sample: Array


def observed(
    net: ExportGraph, rows: Mapping[str, Array], holders: Mapping[Tensor, Tensor]
) -> dict[Tensor, Seen]:
    """`holders` gives the node of `net` that has each node's values: itself, or its history."""
    seen: dict[Tensor, Seen] = {}
    more = [holder for node, holder in holders.items() if holder is not node]
    for piece in _pieces(net, rows, more):
        values = net.run(piece, more=more)
        for node, holder in holders.items():
            flat = values[holder].reshape(-1, *node.shape)
            own = seen.setdefault(node, Seen(np.array(np.inf), np.array(-np.inf), flat))
            own.low, own.high = np.minimum(own.low, flat.min(0)), np.maximum(own.high, flat.max(0))
    return seen


def _outlying(x: Array, factor: float) -> Array:
    """Which rows have a value over `factor` times as far from its median as nearly all others."""
    distances = abs(x - np.median(x, 0)).reshape(len(x), -1)
    counts, ranked = np.count_nonzero(distances, 0), np.sort(distances, 0)
    usual = ranked[np.maximum(len(x) - 2 - counts // 50, 0), np.arange(len(counts))]
    return np.asarray(((distances / factor > usual) & (counts >= 20)).any(1))


def without_outliers(
    net: ExportGraph, rows: Mapping[str, Array], entries: Sequence[Tensor], factor: float
) -> Mapping[str, Array]:
    """One wild value where floats become integers would leave no resolution for the others."""
    numbered = {**rows, "": np.arange(len(next(iter(rows.values()))))}
    parts = [(p[""], *map(net.run(p).__getitem__, entries)) for p in _pieces(net, numbered)]
    numbers, *values = map(np.concatenate, zip(*parts, strict=True))
    found = sorted({int(k) for x in values for k in numbers[_outlying(x, factor)]})
    if not found or len(found) > math.ceil(len(numbers) / 50):
        return rows
    more = f" and {len(found) - 1} more" if len(found) > 1 else ""
    warnings.warn(
        f"calibration leaves out row {found[0]}{more}, "
        f"where a value is over {factor:g} times as far out as is usual; such values saturate",
        stacklevel=5,
    )
    return {name: np.delete(x, found, 0) for name, x in rows.items()}


def errors(exact: ExportGraph, rounded: ExportGraph, rows: dict[str, Array]) -> dict[str, Any]:
    """The fields of the report. The argmax is that of the first output."""
    largest, squares, same, count = 0.0, 0.0, 0.0, len(next(iter(rows.values())))
    for piece in _pieces(rounded, rows):
        a, b = exact.run(piece), rounded.run(piece)
        pairs = [(a[y].astype(float), b[rounded.outputs[n]]) for n, y in exact.outputs.items()]
        with np.errstate(all="ignore"):
            gaps = np.concatenate([found - wanted for wanted, found in pairs], axis=None)
        if not np.isfinite(gaps).all():
            raise DataError(
                "on the calibration rows, the output of the net or of its export is not finite"
            )
        (wanted, found), share = pairs[0], len(pairs[0][0]) / count
        largest = max(largest, float(np.abs(gaps).max()))
        squares += share * float(np.mean(gaps**2))
        same += share * float(np.mean(found.argmax(-1) == wanted.argmax(-1)))
    has_classes = wanted.ndim > 1 and wanted.shape[-1] > 1
    return {
        "max_error": largest,
        "rms_error": squares**0.5,
        "same_argmax": min(same, 1.0) if has_classes else None,
    }
