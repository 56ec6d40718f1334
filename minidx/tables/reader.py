"""Reading a table in pieces. Anything ambiguous raises a `DataError` instead of being guessed."""

import csv
import itertools
import os
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, TypeAlias

from minidx.config import new_option
from minidx.config.rules import Rule, instance_of, optional
from minidx.errors import DataError
from minidx.files import PathLike
from minidx.serialization.fields import Section
from minidx.serialization.reading import nearest
from minidx.tables import files, frames
from minidx.tables.cells import (
    MISSING,
    Notation,
    as_line,
    empty_keys,
    loose_key,
    may_be_grouped,
    name_key,
    shows_decimal_mark,
    tidy,
)
from minidx.tables.pieces import DateStyle, Piece
from minidx.tables.wording import Report, counted, listed, option, quoted

Source: TypeAlias = "PathLike | Frame | Mapping[str, Any] | Sequence[Mapping[Any, Any]]"
"""A path, "-" for standard input, a data frame, a dict of columns or a list of rows."""


class Frame(Protocol):
    @property
    def columns(self) -> Any: ...


CELLS_A_PIECE = 200_000
# How far to read ahead for a date that shows its order.
_MOST_PIECES_AHEAD = 25
_SEPARATORS = "\t;,|"
_TOTALS = frozenset({"total", "totals", "total:", "grand total"})

_SEPARATOR = Rule(
    "one character other than a quote or a line end",
    lambda value: isinstance(value, str) and len(value) == 1 and value not in '"\r\n',
)


def _is_encoding(name: object) -> bool:
    try:
        return isinstance(name, str) and isinstance("".encode(name), bytes)
    except (LookupError, ValueError):
        return False


_ENCODING = Rule('the name of a text encoding, such as "cp1252" or "utf-16"', _is_encoding)
WORDS = Rule(
    "a list of strings",
    lambda words: isinstance(words, tuple) and all(isinstance(word, str) for word in words),
)


class TableFormat(Section):
    """How a table is written. Set only what minidx can't detect from the table itself.

    Pass it as `format=` to `suggest`, `predict` or `evaluate`. `train` uses `RunConfig.table`.

    Args:
        separator: The character between cells. `None` detects a comma, semicolon, tab or bar.
        decimal: The decimal mark, "." or ",". `None` detects it from the numbers.
        encoding: The text encoding. With "utf-8", UTF-16 and cp1252 are detected too.
        missing: The strings that mean a missing value, in any letter case. They replace the default
            list. `predict` and `evaluate` add them to the list that the model was trained with. An
            empty cell is always missing.
        date_order: The order of day, month and year: "dmy", "mdy" or "ymd". `None` detects it
            from the dates.
        sheet: The name of a spreadsheet's sheet. `None` takes the first visible one that has the
            columns.
    """

    separator: Annotated[str | None, optional(_SEPARATOR)] = None
    decimal: Literal[".", ",", None] = None
    encoding: Annotated[str, _ENCODING] = "utf-8"
    missing: Annotated[tuple[str, ...], WORDS] = MISSING
    date_order: Literal["dmy", "mdy", "ymd", None] = new_option(default=None)
    sheet: Annotated[str | None, optional(instance_of(str))] = new_option(default=None)


DEFAULT_FORMAT = TableFormat()


def _split(lines: Iterable[str], separator: str, *, strict: bool) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _find_header(head: list[str], wanted: Sequence[str], separators: str) -> tuple[int, str]:
    """The line and the separator that give most wanted names, and look most like a header."""
    keys = set(map(loose_key, wanted))

    def score(choice: tuple[int, str]) -> tuple[int, ...]:
        rows = _split(head[choice[0] :], choice[1], strict=False)
        try:
            cells, below = next(rows), next(rows, None)
        except csv.Error:
            return ()
        # The first name may be blank, above the labels of the rows.
        words = sum(any(map(str.isalpha, cell)) for cell in cells[1:])
        found = len(keys.intersection(map(loose_key, cells)))
        fits = len(cells) > 1 and (len(below) == len(cells) if below else found > 0)
        # A row of data may hold a wanted name too, and more words than a header such as 0,1,2.
        if found and (words < len(cells) - 1 or cells[0].strip().isdecimal()):
            words = 0
        return found, fits, words, sum(map(bool, cells[1:]))

    return max(itertools.product(range(len(head)), separators), key=score)


def name_of(source: Source) -> str:
    """For messages."""
    if not isinstance(source, str | os.PathLike):
        return "the data frame"
    return "standard input" if Path(source) == files.STANDARD_INPUT else str(Path(source))


class Table:
    """A table whose header holds the `wanted` names. It can be read once."""

    def __init__(
        self, source: Source, wanted: Sequence[str], form: TableFormat, report: Report
    ) -> None:
        self.path, self._form, self._report = name_of(source), form, report
        self._separator: str | None = None
        self._rows: Iterator[Sequence[str]] = iter(())
        self._frames: Iterable[list[tuple[str, Any]]] = ()
        self._ahead = deque[dict[str, Sequence[str]]]()
        self.optional = set[str]()  # columns that training won't read
        self.style, self.categorical = DateStyle(form.date_order, self._later), set[int]()
        if isinstance(source, str | os.PathLike):
            self._open(Path(source), wanted)
        elif (columns := frames.columns_of(source)) is not None:
            self.header, self._frames = [tidy(name) for name, _ in columns], [columns]
            self.categorical = {k for k, (_, c) in enumerate(columns) if frames.is_categorical(c)}
        else:
            raise DataError(
                "a table is the path of a file, a data frame, a dict of columns or a list of one "
                f"or more dicts, not this {type(source).__name__}; {frames.ONE_ROW}"
            )
        self.indices = self.find(wanted)

    def _open(self, path: Path, wanted: Sequence[str]) -> None:
        if path != files.STANDARD_INPUT and (not path.exists() or path.is_dir()):
            raise DataError(
                f"{path} is a folder, not a table" if path.is_dir() else f"no file {path}"
            )
        if files.is_parquet(path):
            self._frames = (frames.columns_of(x) or [] for x in files.parquet_frames(path))
            self.header = [tidy(name) for name, _ in next(self._frames)]
        elif files.is_spreadsheet(path):
            rows = files.sheet_rows(path, self._form.sheet, wanted, self._report)
            head = [*map(as_line, rows[: files.HEADER_LINES])]
            start = self._header_line(head, wanted, ",")
            self._take_header(iter(rows[start:]), wanted, start)
        else:
            lines, again = itertools.tee(files.text_lines(path, self._form.encoding, self._report))
            filled = (pair for pair in enumerate(again) if not pair[1].isspace())
            places = dict(itertools.islice(filled, files.HEADER_LINES))
            start = self._header_line(
                [*places.values()], wanted, self._form.separator or _SEPARATORS
            )
            below = itertools.islice(lines, [*places][start], None)
            self._take_header(_split(below, self._separator or ",", strict=True), wanted, start)

    def _header_line(self, head: list[str], wanted: Sequence[str], separators: str) -> int:
        if not head:
            raise DataError(f"{self.path} is empty")
        if head[0].count("\0") > len(head[0]) // 3:
            ways = option("encoding", "utf-16-le", "utf-16-be")
            raise DataError(f"{self.path} is not UTF-8 text; try {ways}")
        start, self._separator = _find_header(head, wanted, separators)
        return start

    def _take_header(self, rows: Iterator[list[str]], wanted: Sequence[str], skipped: int) -> None:
        try:
            self.header = list(map(tidy, next(rows)))
        except csv.Error as error:
            raise self._bad_quotes("the header", error) from None
        while len(self.header) > 1 and not self.header[-1]:
            self.header.pop()
        self.find(wanted)
        if skipped:
            self._report(f"skipped {counted(skipped, 'line')} above the header of {self.path}")
        self._rows = self._checked(rows)

    def find(self, names: Iterable[str]) -> dict[str, int]:
        """The index of each name in the header. An exact match wins; failing that, letter case
        doesn't count, and then neither do spaces, underscores, hyphens and points."""
        found: dict[str, list[int]] = {name: [] for name in names}
        for key in (tidy, name_key, loose_key):
            known: dict[str, list[int]] = defaultdict(list)
            taken = set(itertools.chain(*found.values()))
            for index, name in enumerate(self.header):
                if index not in taken:
                    known[key(name)].append(index)
            # Two names can't both be one column, unless they are spelt alike.
            rivals = Counter(
                key(n) for n in {tidy(n) for n, indices in found.items() if not indices}
            )
            found = {
                name: indices or (known[key(name)] if rivals[key(name)] == 1 else [])
                for name, indices in found.items()
            }
        if absent := [name for name, indices in found.items() if not indices]:
            unclaimed = (name for name in self.header if name not in found)
            # If several are absent this is the wrong table, and a similar name is chance.
            advice = nearest(absent[0], unclaimed) if len(absent) == 1 else ""
            advice = advice or f"; it has {listed(self.header, 12)}"
            if len(self.header) == 1 and self._separator:
                advice = f"; its one column is {listed(self.header)}, so try {option('separator')}"
            raise DataError(f"{self.path} has no column {listed(absent)}{advice}")
        for name, indices in found.items():
            if len(indices) > 1:
                raise DataError(
                    f"{self.path} has {len(indices)} columns named {name!r}; rename one"
                )
        return {name: indices[0] for name, indices in found.items()}

    def _bad_quotes(self, where: str, error: csv.Error) -> DataError:
        return DataError(
            f"{self.path}, {where}: a cell that opens with a quote must end with one, and quotes "
            f"inside it must be doubled ({error})"
        )

    def _checked(self, rows: Iterator[list[str]]) -> Iterator[list[str]]:
        """The rows of data, each at least as wide as the header."""
        width, count, blank, totals = len(self.header), 0, 0, list[int]()
        last_name = self.header[-1]
        try:
            for row in rows:
                text = "".join(row)
                if len(row) < 2 and not text.strip() and row != [""]:
                    continue
                # The first row may be a rule under the header.
                if width > 1 and not text.strip(None if count else " -=_:\N{EN DASH}\N{EM DASH}"):
                    blank += 1
                    continue
                # TSV is often written without quoting, so two stray quotes can enclose whole rows.
                breaks = text.count("\n") if self._separator == "\t" else 0
                if 0 < breaks * (width - 1) == text.count("\t"):
                    raise csv.Error("the quoted cell runs into the next row")
                count += 1
                if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
                    raise self._ragged(count, row)
                if row[width - 1] == last_name and list(map(tidy, row[:width])) == self.header:
                    raise DataError(f"{self.path}, row {count}: the header is repeated; remove it")
                if row[0].strip().lower() in _TOTALS and len(totals) < 2:
                    totals.append(count)
                yield row
        except csv.Error as error:
            raise self._bad_quotes(f"row {count + 1}", error) from None
        if totals == [count] and count > 2:
            raise DataError(f"{self.path}, row {count}: the last row holds totals; remove it")
        if blank:
            self._report(f"skipped {counted(blank, 'blank row')} of {self.path}")

    def _ragged(self, number: int, row: list[str]) -> DataError:
        separator, fix = self._separator or "", "correct it or remove it"
        if len(row) > len(self.header):
            fix = f"every column needs a name, and a cell that holds {separator!r} needs quotes"
        return DataError(
            f"{self.path}, row {number}: {quoted(separator.join(row))} has "
            f"{counted(len(row), 'cell')}, but the header has {len(self.header)}; {fix}"
        )

    def _parts(self, indices: Mapping[str, int], size: int) -> Iterator[dict[str, Sequence[str]]]:
        for columns in self._frames:
            yield from frames.parts(columns, indices, size)
        while rows := list(itertools.islice(self._rows, size)):
            yield {name: [*map(itemgetter(index), rows)] for name, index in indices.items()}

    def _later(self, name: str) -> Iterator[Sequence[str]]:
        yield from (columns[name] for columns in [*self._ahead])
        while len(self._ahead) < _MOST_PIECES_AHEAD and (columns := next(self._unread, None)):
            self._ahead.append(columns)
            yield columns[name]

    def pieces(self, indices: Mapping[str, int] | None = None, width: int = 0) -> Iterator[Piece]:
        """The wanted columns, or those at `indices`. `width` is an encoded row's size."""
        size = max(16, CELLS_A_PIECE // max(len(self.header), width // 16))
        self._unread = self._parts(self.indices if indices is None else indices, size)
        first_row, notation, empty = 1, None, empty_keys(self._form.missing)
        while columns := self._ahead.popleft() if self._ahead else next(self._unread, None):
            notation = notation or self._notation(columns)
            piece = Piece(self.path, first_row, columns, notation or Notation(), empty, self.style)
            if files.is_spreadsheet(Path(self.path)):
                piece.check_calculated(columns.keys() - self.optional)
            yield piece
            first_row += len(piece)
        if self.style.assumed:
            self._report(
                f"the dates in {self.path} don't show their order, so they are read as in "
                f"training, {self.style.usual}; use {option('date_order', '...')} to change that"
            )

    def _notation(self, columns: Mapping[str, Sequence[str]]) -> Notation | None:
        """The decimal mark that is given or that these cells show; `None` while it is in doubt."""
        if self._separator is None:
            return Notation(".", self._form.decimal == ".")
        if self._form.decimal:
            return Notation(self._form.decimal, is_certain=True)
        cells = {
            name: [x for x in dict.fromkeys(column) if type(x) is str]
            for name, column in columns.items()
            if name not in self.optional
        }
        if any(shows_decimal_mark(column, ".") for column in cells.values()):
            return Notation(".", is_certain=True)
        if any(shows_decimal_mark(column, ",") for column in cells.values()):
            self._report(f"the numbers in {self.path} have decimal commas")
            return Notation(",", is_certain=True)
        # Locales that separate cells by semicolons mostly group thousands by points.
        if self._separator == ";":
            for name, column in cells.items():
                if cell := next(
                    (cell for cell in column if may_be_grouped(cell.strip(), ".")), None
                ):
                    raise DataError(
                        f"{self.path}, column {name!r}: {cell!r} can be read in two ways; "
                        f"{Notation().advice(cell.strip())}"
                    )
        return None
