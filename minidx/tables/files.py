"""From a file or a data frame to text: the lines of a text file or a spreadsheet, or rows."""

import csv
import glob
import gzip
import io
import sys
import zlib
from collections.abc import Generator, Iterator, Mapping, Sized
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from minidx.errors import DataError, needs_extra
from minidx.files import failing_to
from minidx.tables.wording import option

STANDARD_INPUT = Path("-")
ONE_ROW = "for one row, pass [dict(row)]"

_PARQUET = """
    SELECT coalesce(COLUMNS(*)::VARCHAR, '') FROM read_parquet($path, hive_partitioning = false)
"""
_ROWS_A_FETCH = 2048
_LONGEST_LINE = 2_000_000


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def is_spreadsheet(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods")


def text_lines(path: Path, encoding: str) -> Generator[str]:
    """The lines that are not blank, with their line ends."""
    if path.suffix.lower() == ".numbers":
        raise DataError(f"{path} is an Apple Numbers spreadsheet; save it as CSV UTF-8 or .xlsx")
    codec = "utf-8-sig" if encoding == "utf-8" else encoding

    def opened() -> io.TextIOWrapper:
        if path == STANDARD_INPUT:
            return open(sys.stdin.fileno(), encoding=codec, closefd=False)
        if path.suffix.lower() == ".gz":
            return gzip.open(path, "rt", encoding=codec)
        return open(path, encoding=codec)

    try:
        with failing_to(f"read {path}", DataError), opened() as file:
            while line := file.readline(_LONGEST_LINE):
                if len(line) == _LONGEST_LINE:
                    raise DataError(f"can't read {path}: a line is longer than the limit of 2 MB")
                if not line.isspace():
                    yield line
    except UnicodeError as error:
        advice = f"use {option('encoding', 'cp1252', 'latin-1', 'utf-16')}, or "
        raise DataError(
            f"can't read {path}: it is not {encoding.upper()} text; "
            f"{advice * (encoding == 'utf-8')}save it as CSV UTF-8"
        ) from error
    except (EOFError, zlib.error) as error:
        raise DataError(f"{path} is a truncated or damaged GZIP file ({error})") from error


def as_cell(value: object) -> str:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, float | np.floating):
        return "" if value != value else str(value).removesuffix(".0")
    text = "" if value is None else str(value)
    return "" if text in ("<NA>", "NaT") and not isinstance(value, str) else text


def spreadsheet_lines(path: Path) -> Generator[str]:
    """The first sheet as CSV, with the values that its formulas had when it was saved."""
    with needs_extra("tables"):
        from python_calamine import CalamineError, CalamineWorkbook
    try:
        with CalamineWorkbook.from_path(path) as book:
            rows = book.get_sheet_by_index(0).to_python()
    except (CalamineError, OSError) as error:
        raise DataError(f"can't read the spreadsheet {path}: {error}") from error
    for row in rows:
        csv.writer(line := io.StringIO()).writerow(map(as_cell, row))
        yield line.getvalue()


def parquet_rows(path: Path) -> Generator[tuple[str, ...]]:
    """The column names, and then each row."""
    with needs_extra("tables"):
        import duckdb
    # Absolute and escaped, since DuckDB would take a name for a URL or a pattern.
    arguments = {"path": glob.escape(str(path.absolute()))}
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as db:
            db.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
            # A query would rename columns that differ only in case.
            db.execute("SELECT name, num_children FROM parquet_schema($path)", arguments)
            yield _top_names(db.fetchall()[1:])
            result = db.execute(_PARQUET, arguments)
            while rows := result.fetchmany(_ROWS_A_FETCH):
                yield from rows
    except duckdb.Error as error:
        raise DataError(f"can't read {path}: {str(error).splitlines()[0]}") from error


def _top_names(schema: list[tuple[Any, ...]]) -> tuple[str, ...]:
    """A Parquet schema lists a tree of fields, depth first."""
    names, inner = [], 0
    for name, children in schema:
        if not (inner):
            names.append(name)
        inner = max(inner - 1, 0) + (children or 0)
    return tuple(names)


def frame_columns(frame: Any) -> list[tuple[str, Any]] | None:
    """The names and columns of a pandas or Polars frame, a dict of columns or a list of rows."""
    if isinstance(frame, list | tuple) and frame and all(isinstance(r, Mapping) for r in frame):
        names = dict.fromkeys(name for row in frame for name in row)
        return [(str(name), [row.get(name) for row in frame]) for name in names]
    if isinstance(frame, Mapping):
        return [(str(name), column) for name, column in frame.items()]
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):
        return [(str(name), column.array) for name, column in frame.items()]
    if hasattr(frame, "get_columns"):
        return [(column.name, column) for column in frame.get_columns()]
    return None


def is_categorical(column: Any) -> bool:
    return str(getattr(column, "dtype", "")).lower().startswith(("categor", "enum"))


def frame_rows(columns: list[tuple[str, Any]]) -> Iterator[tuple[str, ...]]:
    for name, column in columns:
        if isinstance(column, str | bytes) or not isinstance(column, Sized):
            raise DataError(
                f"the column {name!r} must be a list or an array with one value per row, not a "
                f"{type(column).__name__}; {ONE_ROW}"
            )
    if len(lengths := {len(column) for _, column in columns}) > 1:
        raise DataError(f"the columns differ in length: {sorted(lengths)}")
    for start in range(0, max(lengths, default=0), _ROWS_A_FETCH):
        parts = (column[start : start + _ROWS_A_FETCH] for _, column in columns)
        yield from zip(*(map(as_cell, part) for part in parts), strict=True)
