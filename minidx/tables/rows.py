"""The rows of a text file or a spreadsheet, and the errors of malformed ones."""

import csv
from collections.abc import Iterable, Iterator

from minidx.errors import DataError
from minidx.tables.cells import tidy
from minidx.tables.wording import Report, counted, quoted

_TOTALS = frozenset({"total", "totals", "total:", "grand total"})
_RULE = " -=_:\N{EN DASH}\N{EM DASH}"


def split_lines(lines: Iterable[str], separator: str, *, strict: bool) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def take_header(path: str, rows: Iterator[list[str]]) -> list[str]:
    try:
        header = list(map(tidy, next(rows)))
    except csv.Error as error:
        raise _bad_quotes(f"{path}, the header", error) from None
    while len(header) > 1 and not header[-1]:
        header.pop()
    return header


def checked_rows(
    path: str, rows: Iterator[list[str]], header: list[str], separator: str, report: Report
) -> Iterator[list[str]]:
    """The rows of data, each at least as wide as the header."""
    width, count, blank, totals = len(header), 0, 0, list[int]()
    try:
        for row in rows:
            text = "".join(row)
            if len(row) < 2 and not text.strip() and row != [""]:
                continue
            # The first row may be a rule under the header.
            if width > 1 and not text.strip(None if count else _RULE):
                blank += 1
                continue
            # TSV is often written without quoting, so two stray quotes can enclose whole rows.
            breaks = text.count("\n") if separator == "\t" else 0
            if 0 < breaks * (width - 1) == text.count("\t"):
                raise csv.Error("the quoted cell runs into the next row")
            count += 1
            if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
                raise _ragged(f"{path}, row {count}", row, width, separator)
            if row[width - 1] == header[-1] and list(map(tidy, row[:width])) == header:
                raise DataError(f"{path}, row {count}: the header is repeated; remove it")
            if row[0].strip().lower() in _TOTALS and len(totals) < 2:
                totals.append(count)
            yield row
    except csv.Error as error:
        raise _bad_quotes(f"{path}, row {count + 1}", error) from None
    if totals == [count] and count > 2:
        raise DataError(f"{path}, row {count}: the last row holds totals; remove it")
    if blank:
        report(f"skipped {counted(blank, 'blank row')} of {path}")


def _bad_quotes(where: str, error: csv.Error) -> DataError:
    return DataError(
        f"{where}: a cell that opens with a quote must end with one, and quotes inside it must be "
        f"doubled ({error})"
    )


def _ragged(where: str, row: list[str], width: int, separator: str) -> DataError:
    fix = "correct it or remove it"
    if len(row) > width:
        fix = f"every column needs a name, and a cell that holds {separator!r} needs quotes"
    return DataError(
        f"{where}: {quoted(separator.join(row))} has {counted(len(row), 'cell')}, but the header "
        f"has {width}; {fix}"
    )
