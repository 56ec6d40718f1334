"""What the cells of a column are like, as far as its kind and the split depend on it."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from minidx.errors import DataError
from minidx.serialization import limits
from minidx.shapes import Array
from minidx.tables.cells import as_cell, is_blank
from minidx.tables.dates import days_of, seconds_of
from minidx.tables.frames import Typed
from minidx.tables.pieces import Piece

_ENOUGH_TO_SPLIT = 20
"""The groups or the dates that folds need."""
_ENOUGH_VALUES = 200
_MOST_COUNTED = 4 * limits.CATEGORIES

_PERSON = re.compile(
    r"(?i:^(?:patient|subject|participant|person|customer|client|user)[\W_]?(?:id|no\.?|number|#)?$)"
)
_IDENTIFIER = re.compile(
    r"(?i:(?:^|[\W_])(?:id|uuid|key)$|^id[\W_]|"
    r"^(?:index|row[\W_]?(?:names?|number|num|no\.?)?|no\.?|#|unnamed: \d+)$)"
    rf"|[a-z]I[Dd]$|{_PERSON.pattern}"
)
_DATE_NAME = re.compile(
    r"(?i:(?:^|[\W_])(?:date|datetime|datum|timestamp)(?:$|[\W_])|_at$)|[a-z]Date"
)
# 1954 to 2064, as a spreadsheet's count of days.
_SERIALS = (20_000, 60_000)


def _few(cells: Typed) -> list[str]:
    """Some of the distinct cells."""
    return [*map(as_cell, np.unique(cells.cells)[: _ENOUGH_VALUES + 1])]


@dataclass
class Profile:
    """Statistics of one column, gathered piece by piece."""

    name: str
    may_be_names: bool = False
    counts: Counter[str] = field(default_factory=Counter)
    words: int = 0
    first_word: tuple[Piece, int] | None = None
    numbers: list[Array] = field(default_factory=list)
    rows: int = 0
    empty_words: Counter[str] = field(default_factory=Counter)
    days: list[Array] | None = field(default_factory=list)
    """`None` once it is clear that the column doesn't hold dates."""
    date_error: DataError | None = None

    def add(self, piece: Piece) -> None:
        cells, (values, words) = piece.columns[self.name], piece.read(self.name)
        self.rows += len(cells)
        self._add_dates(piece)
        holds_dates = self.days is not None and not self.date_error
        if words and not holds_dates and all(seconds_of(cells[k]) is not None for k in words):
            values, words = piece.numbers(self.name), []
        self.numbers.append(values[~np.isnan(values)])
        self.words += len(words)
        if words and not self.first_word:
            self.first_word = piece, words[0]
        self._add_names(piece)

    def _add_names(self, piece: Piece) -> None:
        cells = piece.columns[self.name]
        # Typed numbers are names only by request, or as identifiers.
        if isinstance(cells, Typed) and not (self.may_be_names or self.has_identifier_name):
            cells = [] if len(self.counts) > _ENOUGH_VALUES else _few(cells)
        if len(self.counts) >= _MOST_COUNTED:
            return
        names = replace(piece, columns={self.name: cells}).categories(self.name)
        if not isinstance(cells, Typed):
            self.empty_words.update(c.strip() for c, n in zip(cells, names, strict=True) if not n)
        self.counts.update(filter(None, names))

    def _add_dates(self, piece: Piece) -> None:
        if self.days is None or self.date_error:
            return
        cells = piece.columns[self.name]
        distinct = _few(cells) if isinstance(cells, Typed) else dict.fromkeys(cells)
        sample = list(itertools.islice((c for c in distinct if not is_blank(c, piece.empty)), 200))
        if not self.days and sum(map(self._looks_like_a_date, sample)) < 0.8 * len(sample):
            self.days = None
        elif sample:
            try:
                days = piece.dates(self.name)
                self.days.append(days[~np.isnan(days)])
            except DataError as error:
                self.date_error = error

    def _looks_like_a_date(self, cell: str) -> bool:
        if any(days_of(cell, order, serials=False) is not None for order in ("dmy", "mdy", "ymd")):
            return True
        days = days_of(cell, None) if _DATE_NAME.search(self.name) else None
        return days is not None and _SERIALS[0] < float(cell.replace(",", ".")) < _SERIALS[1]

    @property
    def filled(self) -> int:
        return self.counts.total()

    @property
    def has_identifier_name(self) -> bool:
        return bool(_IDENTIFIER.search(self.name))

    @property
    def is_in_time_order(self) -> bool:
        if not self.days or self.date_error:
            return False
        days = np.concatenate(self.days)
        if len(days) < 0.9 * self.rows:
            return False
        steps = np.diff(days)
        is_sorted = (steps >= 0).all() or (steps <= 0).all()
        return bool(is_sorted and np.count_nonzero(steps) >= _ENOUGH_TO_SPLIT and days.max() > 1)

    @property
    def names_individuals(self) -> bool:
        """Whether it looks like the identifier of patients, or the like, who have several rows."""
        if self.days or not _ENOUGH_TO_SPLIT <= len(self.counts) <= 0.95 * self.filled:
            return False
        return self.has_identifier_name or (bool(self.words) and self.has_few_rows_each)

    @property
    def names_people(self) -> bool:
        """Unlike stores or products, people in new rows are seldom those of training."""
        return bool(_PERSON.search(self.name)) and len(self.counts) >= _ENOUGH_TO_SPLIT

    @property
    def has_few_rows_each(self) -> bool:
        return len(self.counts) > max(50, self.filled / 20)
