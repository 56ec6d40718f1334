"""The columns of data frames, which keep their types. Only text is parsed later."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Literal

import narwhals as nw
import numpy as np

from minidx.errors import DataError
from minidx.shapes import Array
from minidx.tables.cells import as_cell
from minidx.tables.dates import Zone

ONE_ROW = "for one row, pass [dict(row)]"
_UTC = ("UTC", "Etc/UTC", "GMT", "+00:00")


@dataclass(frozen=True)
class Typed(Sequence[str]):
    """Numbers, moments as days since 1970, or durations in seconds, with NaN for an empty cell.

    As a sequence, it is the text of its `cells`, which is slow.
    """

    kind: Literal["number", "moment", "duration"]
    values: Array
    cells: Array
    zone: Zone = "none"

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: Any) -> Any:
        return as_cell(self.cells[index])


def columns_of(frame: Any) -> list[tuple[str, Any]] | None:
    """The names and columns of a frame that narwhals reads, a dict of columns or a list of rows."""
    if isinstance(frame, list | tuple) and frame and all(isinstance(r, Mapping) for r in frame):
        names = dict.fromkeys(name for row in frame for name in row)
        return [(str(name), [row.get(name) for row in frame]) for name in names]
    # Unlike narwhals, pandas allows two columns of one name.
    if isinstance(frame, Mapping) or nw.dependencies.is_pandas_like_dataframe(frame):
        return [(str(name), column) for name, column in frame.items()]
    if nw.dependencies.is_pyarrow_table(frame):
        return list(zip(frame.column_names, frame.columns, strict=True))
    found = nw.from_native(frame, pass_through=True)
    found = found.collect() if isinstance(found, nw.LazyFrame) else found
    return [(x.name, x) for x in found.iter_columns()] if isinstance(found, nw.DataFrame) else None


def _series(column: Any) -> Any:
    return nw.from_native(column, series_only=True, pass_through=True)


def is_categorical(column: Any) -> bool:
    series = _series(column)
    return isinstance(series, nw.Series) and series.dtype in (nw.Categorical, nw.Enum)


def _typed(column: Any) -> Sequence[str]:
    zone: Zone = "none"
    if isinstance(column, nw.Series):
        if isinstance(column.dtype, nw.Datetime) and column.dtype.time_zone:
            # `to_numpy` gives UTC. Local times would need a database that Windows may lack.
            zone = "utc" if column.dtype.time_zone in _UTC else "offset"
        is_plain = column.dtype in (nw.Datetime, nw.Duration) or (
            column.dtype.is_numeric() and column.dtype != nw.Decimal
        )
        column = column.to_numpy() if is_plain else column.to_list()
    if not isinstance(column, np.ndarray) or column.ndim != 1 or column.dtype.kind not in "iufmM":
        return [cell if type(cell) is str else as_cell(cell) for cell in column]
    if column.dtype.kind == "M":
        since = column.astype("datetime64[us]") - np.datetime64(0, "us")
        return Typed("moment", since / np.timedelta64(1, "D"), column, zone)
    if column.dtype.kind == "m":
        return Typed("duration", column / np.timedelta64(1, "s"), column)
    return Typed("number", np.ma.filled(column.astype(float), np.nan), column)


def parts(
    columns: list[tuple[str, Any]], indices: Mapping[str, int], size: int
) -> Iterator[dict[str, Sequence[str]]]:
    """Up to `size` rows at a time, of the columns at `indices`."""
    for name, column in columns:
        if isinstance(column, str | bytes) or not isinstance(column, Sized):
            raise DataError(
                f"the column {name!r} must be a list or an array with one value per row, not a "
                f"{type(column).__name__}; {ONE_ROW}"
            )
    if len(lengths := {len(column) for _, column in columns}) > 1:
        raise DataError(f"the columns differ in length: {sorted(lengths)}")
    chosen = {name: _series(columns[index][1]) for name, index in indices.items()}
    for start in range(0, max(lengths, default=0), size):
        yield {name: _typed(column[start : start + size]) for name, column in chosen.items()}
