"""Reading a table in pieces. Anything ambiguous raises a `DataError` instead of being guessed."""

import itertools
import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, TypeAlias

from minidx.config import new_option
from minidx.config.rules import Rule, instance_of, optional
from minidx.errors import DataError
from minidx.files import PathLike
from minidx.serialization.fields import Section
from minidx.tables import files, frames
from minidx.tables.cells import (
    MISSING,
    Notation,
    as_line,
    empty_keys,
    may_be_grouped,
    shows_decimal_mark,
    tidy,
)
from minidx.tables.header import find_columns, find_header
from minidx.tables.pieces import DateStyle, Piece
from minidx.tables.rows import checked_rows, split_lines, take_header
from minidx.tables.wording import Report, counted, option

Source: TypeAlias = "PathLike | Frame | Mapping[str, Any] | Sequence[Mapping[Any, Any]]"
"""A path, "-" for standard input, a data frame, a dict of columns or a list of rows."""


class Frame(Protocol):
    @property
    def columns(self) -> Any: ...


CELLS_A_PIECE = 200_000
# How far to read ahead for a date that shows its order.
_MOST_PIECES_AHEAD = 25
_SEPARATORS = "\t;,|"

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


def _name_of(source: Source) -> str:
    if not isinstance(source, str | os.PathLike):
        return "the data frame"
    return "standard input" if Path(source) == files.STANDARD_INPUT else str(Path(source))


class Table:
    """A table whose header holds the `wanted` names. It can be read once."""

    def __init__(
        self, source: Source, wanted: Sequence[str], form: TableFormat, report: Report
    ) -> None:
        self.path, self._form, self._report = _name_of(source), form, report
        self._wanted = wanted
        self._separator: str | None = None
        self._rows: Iterator[Sequence[str]] = iter(())
        self._frames: Iterable[list[tuple[str, Any]]] = ()
        self._ahead = deque[dict[str, Sequence[str]]]()
        self.style = DateStyle(form.date_order, self._later)
        self.categorical: set[int] = set()
        if isinstance(source, str | os.PathLike):
            self._open(Path(source))
        elif (columns := frames.columns_of(source)) is not None:
            self.header, self._frames = [tidy(name) for name, _ in columns], [columns]
            self.categorical = {k for k, (_, c) in enumerate(columns) if frames.is_categorical(c)}
        else:
            raise DataError(
                "a table is the path of a file, a data frame, a dict of columns or a list of one "
                f"or more dicts, not this {type(source).__name__}; {frames.ONE_ROW}"
            )
        self.find(wanted)

    def _open(self, path: Path) -> None:
        if path != files.STANDARD_INPUT:
            if path.is_dir():
                raise DataError(f"{path} is a folder, not a table")
            if not path.exists():
                raise DataError(f"no file {path}")
        if files.is_parquet(path):
            self._frames = (frames.columns_of(x) or [] for x in files.parquet_frames(path))
            self.header = [tidy(name) for name, _ in next(self._frames)]
        elif files.is_spreadsheet(path):
            rows = files.sheet_rows(path, self._form.sheet, self._wanted, self._report)
            head = [*map(as_line, rows[: files.HEADER_LINES])]
            start, separator = find_header(self.path, head, self._wanted, ",")
            self._take_rows(iter(rows[start:]), separator, start)
        else:
            lines, again = itertools.tee(files.text_lines(path, self._form.encoding, self._report))
            filled = ((number, line) for number, line in enumerate(again) if not line.isspace())
            by_number = dict(itertools.islice(filled, files.HEADER_LINES))
            separators = self._form.separator or _SEPARATORS
            start, separator = find_header(
                self.path, [*by_number.values()], self._wanted, separators
            )
            below = itertools.islice(lines, [*by_number][start], None)
            self._take_rows(split_lines(below, separator, strict=True), separator, start)

    def _take_rows(self, rows: Iterator[list[str]], separator: str, skipped: int) -> None:
        self.header, self._separator = take_header(self.path, rows), separator
        self.find(self._wanted)  # without them, the header is only a guess and not worth a message
        if skipped:
            self._report(f"skipped {counted(skipped, 'line')} above the header of {self.path}")
        self._rows = checked_rows(self.path, rows, self.header, separator, self._report)

    def find(self, names: Iterable[str]) -> dict[str, int]:
        """The index of each name in the header."""
        return find_columns(self.path, self.header, names, is_text=self._separator is not None)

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

    def pieces(
        self, names: Sequence[str] | None = None, optional: Collection[str] = (), width: int = 0
    ) -> Iterator[Piece]:
        """The wanted columns, or those of these `names`.

        Training won't read the `optional` ones, so they cause no errors and don't decide the
        decimal mark. `width` is an encoded row's size.
        """
        size = max(16, CELLS_A_PIECE // max(len(self.header), width // 16))
        self._unread = self._parts(self.find(self._wanted if names is None else names), size)
        first_row, notation, empty = 1, None, empty_keys(self._form.missing)
        while columns := self._ahead.popleft() if self._ahead else next(self._unread, None):
            needed = {name: cells for name, cells in columns.items() if name not in optional}
            notation = notation or self._notation(needed)
            piece = Piece(self.path, first_row, columns, notation or Notation(), empty, self.style)
            if files.is_spreadsheet(Path(self.path)):
                piece.check_calculated(needed)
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
        }
        if any(shows_decimal_mark(column, ".") for column in cells.values()):
            return Notation(".", is_certain=True)
        if any(shows_decimal_mark(column, ",") for column in cells.values()):
            self._report(f"the numbers in {self.path} have decimal commas")
            return Notation(",", is_certain=True)
        # Locales that separate cells by semicolons mostly group thousands by points.
        if self._separator == ";":
            for name, column in cells.items():
                for cell in column:
                    if may_be_grouped(cell.strip(), "."):
                        raise DataError(
                            f"{self.path}, column {name!r}: {cell!r} can be read in two ways; "
                            f"{Notation().advice(cell.strip())}"
                        )
        return None
