"""Users' arrays, checked before any back end sees them. Large ones are never copied whole."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any, cast

import numpy as np

from minidx.compiler.backends.numpy import NO_MEMORY, evaluate
from minidx.compiler.graph import opset
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.graph.traversal import topological
from minidx.errors import DataError, ShapeError
from minidx.ops.lookups import selected_from
from minidx.shapes import Array, Shape, refuse_masked
from minidx.shapes.nested import Nested

PIECE_BYTES = 1 << 22
"""About as much of an array as is converted at a time."""

INDEX = np.dtype(np.int32)


def _frame_dtype(values: object) -> np.dtype[Any] | None:
    """The dtype that holds all of a pandas frame's columns. pandas itself takes `object` for a mix
    with bools or nullable numbers, and makes a Python object of each cell."""
    frame: Any = values
    if not hasattr(frame, "isna") or frame.ndim != 2:
        return None
    kinds = {getattr(dtype, "numpy_dtype", dtype) for dtype in frame.dtypes}
    if not kinds or not all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in kinds):
        return None
    has_gaps = not kinds.issuperset(frame.dtypes) and frame.isna().any(axis=None)
    return None if has_gaps else np.result_type(*kinds)


def as_numbers(name: str, values: object) -> Array:
    """`values` as an array of real numbers. One that already is, is not copied."""
    refuse_masked(name, values)
    if hasattr(values, "toarray"):
        raise DataError(f"{name} is a sparse matrix; pass {name}.toarray()")
    try:
        array = np.asarray(values, _frame_dtype(values))
    except ValueError as error:
        raise DataError(f"{name} is ragged: its rows must all have one shape ({error})") from error
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.dtype.kind != "O":
        found = "text" if array.dtype.kind in "SUT" else f"{array.dtype} values"
        raise DataError(f"{name} must hold real numbers, not {found}; encode them first")
    is_plain = all(issubclass(kind, Real | np.bool_) for kind in set(map(type, array.flat)))
    if not (is_plain):
        for index, value in np.ndenumerate(array):
            if isinstance(value, Tensor):
                raise DataError(
                    f"{name} is a tensor, but only a compiled function can pass its own tensors "
                    "to a model or a function. Inside derive or a layer's forward, combine the "
                    "nets with Fork; to keep a value from a compiled function, return it"
                )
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
class ArraySpec:
    """The required shape, dtype and range of an array's rows. `low` and `high` are scalars, or have
    a bound for each element of a row. `wants` describes a valid value, for error messages.
    The array's largest value must reach `least_peak`."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    wants: str
    low: float | Array
    high: float | Array
    least_peak: float = -math.inf

    @classmethod
    def finite(cls, name: str, shape: Shape, dtype: np.dtype[Any]) -> ArraySpec:
        largest = float(np.finfo(dtype).max)
        return cls(name, shape, dtype, f"a finite {dtype} number", -largest, largest)

    @classmethod
    def indices(cls, name: str, low: Array, high: Array) -> ArraySpec:
        """An int32 array with bounds per element. Elements that are not used as indices are
        unbounded."""
        low, high = np.maximum(low, np.iinfo(INDEX).min), np.minimum(high, np.iinfo(INDEX).max)
        wants = "a whole number from {low} to {high}, since the net takes it as an index"
        if (low == -1).all():
            wants = "a whole number from -1 (padding) to {high}, since the net takes sparse indices"
        elif low.max() < -1:
            wants = "a whole number from {low} to {high}; pass larger ones as floats"
        if np.ptp(low) == np.ptp(high) == 0:
            return cls(name, low.shape, INDEX, wants, float(low.min()), float(high.min()))
        return cls(name, low.shape, INDEX, wants, low, high)

    @property
    def is_index(self) -> bool:
        return self.dtype == INDEX

    def check(self, array: Array) -> None:
        """Raise `DataError` for the first value that is out of range, naming its row."""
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
            if self.is_index:
                valid &= values == np.floor(values)
            if not valid.all():
                row, *place = np.argwhere(~valid)[0].tolist()
                low, high = (
                    f"{np.broadcast_to(end, self.shape)[*place]:.0f}"
                    for end in (self.low, self.high)
                )
                where = (
                    f", at {place}" if len(place) > 1 else f", column {place[0]}" if place else ""
                )
                found, row = array[piece][row, *place], piece.start + row
                raise DataError(
                    f"{self.name} has {found} in row {row}{where}, "
                    f"but needs {self.wants.format(low=low, high=high)}"
                )

    def plain_bounds(self, given: np.dtype[Any]) -> tuple[float, float] | None:
        """The range, if an array of dtype `given` is valid whenever its extremes lie in it."""
        if isinstance(self.low, np.ndarray) or isinstance(self.high, np.ndarray):
            return None
        return None if self.is_index and given.kind == "f" else (self.low, self.high)

    def is_ready(self, array: Array) -> bool:
        return array.dtype == self.dtype and array.flags.c_contiguous and array.flags.aligned

    def ready(self, array: Array) -> Array:
        """`array` in the form that back ends read."""
        return array if self.is_ready(array) else np.array(array, self.dtype, order="C")


def index_specs(outputs: Iterable[Tensor]) -> dict[str, ArraySpec]:
    """For each feed that ops read as indices, the narrowest range of those ops, by element."""
    lows, highs = dict[str, Array](), dict[str, Array]()
    for node in topological(outputs):
        if isinstance(node.op, opset.Indices) and (source := selected_from(node)) is not None:
            name, shape = cast(opset.Feed, source.op).name, source.shape
            places = {source: np.arange(math.prod(shape)).reshape(1, *shape)}
            read = evaluate(topological([node]), NO_MEMORY, 1, np.dtype(float), places)[node]
            low = lows.setdefault(name, np.full(shape, -np.inf)).reshape(-1)
            high = highs.setdefault(name, np.full(shape, np.inf)).reshape(-1)
            np.maximum.at(low, read, node.op.lowest)
            np.minimum.at(high, read, node.op.limit - 1)
    return {name: ArraySpec.indices(name, lows[name], highs[name]) for name in lows}


def user_arrays(name: str, structure: Nested[object], value: object) -> dict[str, object]:
    """The arrays in the user's `value`, by name. A tuple is split only where `structure` has one;
    anywhere else it is data."""
    if not isinstance(structure, tuple):
        return {name: value}
    if not isinstance(value, tuple | list) or len(value) != len(structure):
        found = (
            f"has {len(value)}"
            if isinstance(value, tuple | list)
            else f"is one {type(value).__name__}"
        )
        raise ShapeError(f"{name} must be a tuple of {len(structure)} members, but {found}")
    members = (
        user_arrays(f"{name}[{k}]", *pair)
        for k, pair in enumerate(zip(structure, value, strict=True))
    )
    return {inner: array for member in members for inner, array in member.items()}


def as_batch(spec: ArraySpec, values: object) -> tuple[Array, bool]:
    """The input with a leading axis for the rows, and whether it came as one sample."""
    array = as_numbers(spec.name, values)
    if array.shape == (0,) and spec.shape:
        raise DataError(f"{spec.name} is empty")
    return (
        (array[None], True) if is_one_sample(spec.name, spec.shape, array.shape) else (array, False)
    )


def is_one_sample(name: str, sample: Shape, shape: Shape) -> bool:
    """Otherwise `shape` must be that of a batch."""
    if shape == sample or (shape and shape[1:] == sample):
        return len(shape) == len(sample)
    batch = ", ".join(map(str, ("rows", *sample)))
    raise ShapeError(
        f"{name} has shape {shape}, but the net takes one sample of shape {sample} or a batch of "
        f"shape ({batch}){_rearranging(name, sample, shape[1:])}"
    )


def _rearranging(name: str, sample: Shape, row: Shape) -> str:
    """A hint for a batch that only needs to be reshaped or transposed."""
    if len(row) > 2 and (row[-1], *row[:-1]) == sample:
        return f"; channels come first, so pass np.moveaxis({name}, -1, 1)"
    if math.prod(row) == math.prod(sample) and sorted(row) != sorted(sample):
        return f"; try {name}.reshape{(-1, *sample)}"
    return ""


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
