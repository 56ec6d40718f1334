"""Users' arrays, checked before any back end sees them. Large ones are never copied whole."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minidx.errors import DataError, ShapeError
from minidx.losses import CrossEntropy, Loss
from minidx.models.objective import SAMPLE_WEIGHT, TARGET, Objective
from minidx.models.traced import INPUT
from minidx.shapes import Array, Shape

PIECE_BYTES = 1 << 22
"""About as much of an array as is converted at a time."""

INDEX = np.dtype(np.int32)

LIGHT, HEAVY = 1e-18, 1e18
"""The range of the largest sample weight, in which weighted sums keep clear of float32's limits."""

_RESCALE = "divide the weights by their largest"


def as_numbers(name: str, values: object) -> Array:
    """`values` as an array of real numbers. One that already is, is not copied."""
    if isinstance(values, np.ma.MaskedArray) and np.any(values.mask):
        raise DataError(f"{name} has masked values; fill them or drop their rows")
    if hasattr(values, "toarray"):
        raise DataError(f"{name} is a sparse matrix; pass {name}.toarray()")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise DataError(f"{name} is ragged: its rows must all have one shape ({error})") from error
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.dtype.kind != "O":
        found = "text" if array.dtype.kind in "SUT" else f"{array.dtype} values"
        raise DataError(f"{name} must hold real numbers, not {found}; encode them first")
    for index, value in np.ndenumerate(array):
        if isinstance(value, str | bytes) or not hasattr(value, "__float__") or np.ndim(value):
            raise DataError(f"{name}{list(index) or ''} is {value!r}, not a number")
    return array.astype(np.float64)


def pieces(array: Array) -> Iterator[slice]:
    size = max(1, PIECE_BYTES // (8 * math.prod(array.shape[1:])))
    return (slice(start, start + size) for start in range(0, len(array), size))


def extremes(array: Array) -> tuple[float, float]:
    """The least and the greatest value; NaN if there is one. May copy, so pass a piece."""
    # `argmin` starts several times sooner than `min`, which counts on one small batch.
    return array.item(array.argmin()), array.item(array.argmax())


@dataclass(frozen=True)
class Field:
    """What the rows of one array must be. `high` may give a bound for each place of a row."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    wants: str
    low: float | Array
    high: float | Array

    @classmethod
    def finite(cls, name: str, shape: Shape, dtype: np.dtype[Any]) -> Field:
        largest = float(np.finfo(dtype).max)
        return cls(name, shape, dtype, f"a finite {dtype} number", -largest, largest)

    def check(self, array: Array) -> None:
        """Refuse the first value that is out of range, naming its row."""
        bounds = self.plain_bounds(array.dtype)
        if bounds and array.dtype.kind in "iu":
            possible = np.iinfo(array.dtype)
            if bounds[0] <= possible.min and possible.max <= bounds[1]:
                return
        for piece in pieces(array):
            if bounds:
                least, most = extremes(array[piece])
                if bounds[0] <= least and most <= bounds[1]:  # NaN fails both
                    continue
            values = array[piece].astype(np.float64)
            valid = (values >= self.low) & (values <= self.high)
            if self.dtype == INDEX:
                valid &= values == np.floor(values)
            if not valid.all():
                row, *place = np.argwhere(~valid)[0].tolist()
                high = np.broadcast_to(self.high, self.shape)[tuple(place)]
                where = (
                    f", at {place}" if len(place) > 1 else f", column {place[0]}" if place else ""
                )
                found, row = array[piece][row, *place], piece.start + row
                raise DataError(
                    f"{self.name} has {found} in row {row}{where}, "
                    f"but needs {self.wants.format(high=f'{high:.0f}')}"
                )

    def plain_bounds(self, given: np.dtype[Any]) -> tuple[float, float] | None:
        """The range, if an array of dtype `given` is valid whenever its extremes lie in it."""
        if isinstance(self.low, np.ndarray) or isinstance(self.high, np.ndarray):
            return None
        return None if self.dtype == INDEX and given.kind == "f" else (self.low, self.high)

    def is_ready(self, array: Array) -> bool:
        return array.dtype == self.dtype and array.flags.c_contiguous and array.flags.aligned

    def ready(self, array: Array) -> Array:
        """`array` in the form that back ends read."""
        return array if self.is_ready(array) else np.array(array, self.dtype, order="C")


def index_field(limits: Array) -> Field:
    """The input of a sparse net. A place that no sparse op reads may hold any int32."""
    is_index, bounds = np.isfinite(limits), np.iinfo(INDEX)
    low, high = np.where(is_index, -1, bounds.min), np.where(is_index, limits - 1, bounds.max)
    wants = "a whole number from -1 (padding) to {high}, since the net takes sparse indices"
    if np.ptp(high) == 0:
        return Field(INPUT, limits.shape, INDEX, wants, float(low.min()), float(high.min()))
    return Field(INPUT, limits.shape, INDEX, wants, low, high)


def as_batch(field: Field, values: object) -> tuple[Array, bool]:
    """The input with a leading axis for the rows, and whether it came as one sample."""
    array = as_numbers(field.name, values)
    if array.shape == field.shape:
        return array[None], True
    if array.shape[1:] == field.shape and array.ndim:
        return array, False
    if not array.size and array.ndim == 1:
        raise DataError(f"{field.name} is empty")
    batch = ", ".join(map(str, ("rows", *field.shape)))
    raise ShapeError(
        f"{field.name} has shape {array.shape}, but the net takes one sample of shape "
        f"{field.shape} or a batch of shape ({batch}){_rearranging(field, array.shape[1:])}"
    )


def _rearranging(field: Field, row: Shape) -> str:
    """Advice for a batch whose rows have the right values in another shape."""
    if len(row) > 2 and (row[-1], *row[:-1]) == field.shape:
        return f"; channels come first, so pass np.moveaxis({field.name}, -1, 1)"
    if math.prod(row) == math.prod(field.shape) and sorted(row) != sorted(field.shape):
        return f"; try {field.name}.reshape{(-1, *field.shape)}"
    return ""


@dataclass(frozen=True)
class Rows:
    """Checked training data: arrays of one length, by the names of the feeds that read them."""

    objective: Objective
    fields: Mapping[str, Field]
    arrays: Mapping[str, Array]

    def __len__(self) -> int:
        return len(self.arrays[INPUT])

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(f.shape) * f.dtype.itemsize for f in self.fields.values())

    @property
    def is_ready(self) -> bool:
        return all(field.is_ready(self.arrays[name]) for name, field in self.fields.items())

    def ready(self, rows: slice | Array = slice(None)) -> dict[str, Array]:
        """Some rows, in the form that back ends read."""
        return {name: field.ready(self.arrays[name][rows]) for name, field in self.fields.items()}

    def with_small_arrays_ready(self) -> Rows:
        """Converts labels and the like once, so that a large input can be read in place."""
        arrays = dict(self.arrays)
        for name, field in self.fields.items():
            if arrays[name].size * field.dtype.itemsize <= PIECE_BYTES:
                arrays[name] = field.ready(arrays[name])
        return replace(self, arrays=arrays)

    def check(self) -> None:
        for name, field in self.fields.items():
            field.check(self.arrays[name])
        if SAMPLE_WEIGHT not in self.arrays:
            return
        largest = float(self.arrays[SAMPLE_WEIGHT].max())
        if not largest:
            raise DataError("sample_weight is zero in every row, so there is no loss to average")
        if largest < LIGHT:
            raise DataError(f"sample_weight is below {LIGHT} in every row; {_RESCALE}")


def _same_length(name: str, values: object, rows: int, is_single: bool) -> Array:
    array = as_numbers(name, values)
    array = array[None] if is_single else array
    if array.shape[:1] != (rows,):
        found = f"{len(array)} rows" if array.ndim else "one number"
        raise DataError(f"x has {rows} rows but {name} has {found}; they must be equally long")
    return array


def _target_field(loss: Loss, y: Array, output_shape: Shape, dtype: np.dtype[Any]) -> Field:
    shape, given = tuple(loss.target_shape(output_shape)), y.shape[1:]
    takes_labels = isinstance(loss, CrossEntropy) and bool(shape)
    if takes_labels and given != shape and (given == shape[1:] or (len(shape), given) == (1, (1,))):
        wants = f"a label from 0 to {{high}}, since the net has {shape[0]} outputs"
        return Field(TARGET, shape[1:], INDEX, wants, 0, shape[0] - 1)
    if given != shape and {given, shape} != {(), (1,)}:
        labels = f", or labels of shape {(len(y), *shape[1:])}" if takes_labels else ""
        raise ShapeError(
            f"y has shape {y.shape}, but for outputs of shape {output_shape} {loss!r} needs "
            f"{(len(y), *shape)}{labels}"
        )
    if (bounds := loss._target_range()) is None:
        return Field.finite(TARGET, shape, dtype)
    return Field(TARGET, shape, dtype, f"a number from {bounds[0]} to {bounds[1]}", *bounds)


def training_rows(
    input_field: Field,
    output_shape: Shape,
    dtype: np.dtype[Any],
    loss: Loss,
    data: tuple[object, object, object],
) -> Rows:
    """Check `(x, y, sample_weight)` against a net and a loss."""
    x, is_single = as_batch(input_field, data[0])
    if not len(x):
        raise DataError("x is empty: there are no rows to train on")
    y = _same_length(TARGET, data[1], len(x), is_single)
    target = _target_field(loss, y, output_shape, dtype)
    fields = {INPUT: input_field, TARGET: target}
    arrays = {INPUT: x, TARGET: y.reshape(len(x), *target.shape)}
    if data[2] is not None:
        weights = _same_length(SAMPLE_WEIGHT, data[2], len(x), is_single)
        if weights.ndim != 1:
            raise ShapeError(f"sample_weight has shape {weights.shape}, but needs {(len(x),)}")
        wants = f"a number from 0 to {HEAVY}; if some are larger, {_RESCALE}"
        fields[SAMPLE_WEIGHT] = Field(SAMPLE_WEIGHT, (), dtype, wants, 0, HEAVY)
        arrays[SAMPLE_WEIGHT] = weights
    objective = Objective(loss, target.shape, target.dtype == INDEX, data[2] is not None)
    rows = Rows(objective, fields, arrays)
    rows.check()
    return rows


def column_names(x: object) -> tuple[str, ...] | None:
    """The column names of a data frame, or of one of its rows, which has them as its index."""
    index = getattr(x, "index", None) if getattr(x, "ndim", None) == 1 else None
    if index is not None and all(isinstance(name, str) for name in index):
        return tuple(index)
    columns = getattr(x, "columns", None)
    return None if columns is None else tuple(map(str, columns))


def check_columns(known: tuple[str, ...] | None, x: object) -> None:
    given = column_names(x)
    if known is None or given is None or given == known:
        return
    missing, extra = ([n for n in a if n not in b] for a, b in ((known, given), (given, known)))
    faults = [f"{what} {names}" for what, names in (("lacks", missing), ("adds", extra)) if names]
    raise DataError(
        f"x {' and '.join(faults) or 'has its columns in another order'}; the model was fitted "
        f"on the columns {list(known)}, in that order"
    )
