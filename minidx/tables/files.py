"""From a file to its lines of text, its rows of cells, or its frames."""

import codecs
import gzip
import io
import itertools
import re
import sys
import zipfile
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from minidx.errors import DataError, needs_extra
from minidx.files import encoding_of, failing_to
from minidx.tables.cells import Broken, as_cell, loose_key
from minidx.tables.wording import Report, listed, option

STANDARD_INPUT = Path("-")
HEADER_LINES = 100

_LONGEST_LINE, _SAMPLE_BYTES = 2_000_000, 1 << 20
_FORMULA_ALONE = re.compile(
    rb'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f[^<]*</f>(?:<v ?/>|<v></v>)?</c>'
)


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def is_spreadsheet(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods")


class _Replayed(io.RawIOBase):
    """`start`, and then the rest of `file`, which may be a pipe."""

    def __init__(self, start: bytes, file: io.BufferedIOBase) -> None:
        self._parts = io.BytesIO(start), file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._parts[0].readinto(buffer) or self._parts[1].readinto(buffer)


def _whole_characters(sample: bytes) -> bytes:
    """Without the end of the sample, where it may have cut a character in two."""
    end = sample.rfind(b"\n") if len(sample) == _SAMPLE_BYTES else len(sample)
    is_utf16 = b"\0" in sample[:4]
    return sample[: end - end % 2 if is_utf16 else end]


def text_lines(path: Path, encoding: str, report: Report) -> Generator[str]:
    """With their own line ends. For UTF-8, which is the default, the encoding is detected."""
    if path.suffix.lower() == ".numbers":
        raise DataError(f"{path} is an Apple Numbers spreadsheet; save it as CSV UTF-8 or .xlsx")

    def opened() -> io.BufferedIOBase:
        if path == STANDARD_INPUT:
            return open(sys.stdin.fileno(), "rb", closefd=False)
        return gzip.open(path) if path.suffix.lower() == ".gz" else open(path, "rb")

    try:
        with failing_to(f"read {path}", DataError), opened() as raw:
            start = raw.read(_SAMPLE_BYTES)
            if codecs.lookup(encoding).name == "utf-8":
                encoding = encoding_of(_whole_characters(start))
                if encoding != "utf-8-sig":
                    report(f"{path} is {encoding} text")
            file = io.TextIOWrapper(io.BufferedReader(_Replayed(start, raw)), encoding, newline="")
            while line := file.readline(_LONGEST_LINE):
                if len(line) == _LONGEST_LINE:
                    raise DataError(f"can't read {path}: a line is longer than the limit of 2 MB")
                yield line
    except UnicodeError as error:
        raise DataError(
            f"can't read {path}: it is not {encoding.upper().removesuffix('-SIG')} text; use "
            f"{option('encoding', 'cp1252', 'latin-1', 'utf-16')}, or save it as CSV UTF-8"
        ) from error
    except (EOFError, zlib.error) as error:
        raise DataError(f"{path} is a truncated or damaged GZIP file ({error})") from error


def _cells(path: Path, book: Any, name: str) -> list[list[str]]:
    """As a person sees them."""
    from python_calamine import CellError

    def text_of(value: object) -> str:
        if not isinstance(value, CellError):
            return as_cell(value)
        return value.value if value.value == "#N/A" else Broken(value.value)

    has_merges = path.suffix.lower() != ".ods"
    sheet = book.get_sheet_by_name(name, load_merged_cells=has_merges)
    values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    rows = [[*map(text_of, row)] for row in values]
    # Programs that write formulas seldom calculate them, and number their sheets in order.
    with suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(path) as archive:
        text = archive.read(f"xl/worksheets/sheet{book.sheet_names.index(name) + 1}.xml")
        for letters, number in _FORMULA_ALONE.findall(text):
            column = sum((c - 64) * 26**k for k, c in enumerate(letters[::-1])) - 1
            with suppress(IndexError):
                row = rows[int(number) - 1]
                row[column] = row[column] or Broken("=...")
    # Not across columns, as a title is.
    for (top, column), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    margin = min((next(k for k, x in enumerate(row) if x) for row in rows if any(row)), default=0)
    return [row[margin:] for row in itertools.dropwhile(lambda row: not any(row), rows)]


def sheet_rows(
    path: Path, sheet: str | None, wanted: Sequence[str], report: Report
) -> list[list[str]]:
    """By default, those of the first visible sheet that has the wanted columns."""
    with needs_extra("tables"):
        from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum
    try:
        with CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise DataError(f"{path} has no sheet {sheet!r}; it has {listed(book.sheet_names)}")
            visible = (
                s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible
            )
            first, keys = None, {*map(loose_key, wanted)}
            for name in visible if sheet is None else [sheet]:
                rows = _cells(path, book, name)
                if any(keys <= {*map(loose_key, row)} for row in rows[:HEADER_LINES]):
                    if sheet is None and len(book.sheet_names) > 1:
                        report(
                            f"reading the sheet {name!r} of {path}; {option('sheet')} picks another"
                        )
                    return rows
                first = first or rows
            return first or []
    except (CalamineError, OSError) as error:
        raise DataError(f"can't read the spreadsheet {path}: {error}") from error


def parquet_frames(path: Path) -> Iterator[Any]:
    """Arrow tables. The first has no rows."""
    with needs_extra("tables"):
        import pyarrow as arrow  # type: ignore[import-untyped]
        from pyarrow import parquet
    try:
        with open(path, "rb") as raw:  # since pyarrow would take a name for a URL
            file = parquet.ParquetFile(raw)
            yield file.schema_arrow.empty_table()
            yield from (arrow.Table.from_batches([batch]) for batch in file.iter_batches())
    except (arrow.ArrowException, OSError) as error:
        raise DataError(f"can't read {path}: {str(error).splitlines()[0]}") from error
