"""Deciding from a column's cells whether it holds numbers, dates, categories or nothing."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from minidx.errors import DataError
from minidx.serialization import limits
from minidx.shapes import Array
from minidx.tables.cells import as_cell, is_blank
from minidx.tables.config import Column
from minidx.tables.dates import DateKind, days_of, seconds_of, shown, width_of
from minidx.tables.encoder import in_order, spellings
from minidx.tables.frames import Typed
from minidx.tables.pieces import Piece
from minidx.tables.wording import counted, listed, option, quoted

_FEW = 12
"""Up to this many distinct values are plausible as categories."""
_MOST_ONE_HOT = 256
"""The one-hot width of an input column. Rarer categories have too few rows to learn from."""
_ENOUGH_TO_LEARN = 5
"""The rows that a rare category, or a missing-value flag, needs to get an input."""
_ENOUGH_TO_SPLIT = 20
"""The groups or the dates that folds need."""
_ENOUGH_VALUES = 200
_MOST_COUNTED = 4 * limits.CATEGORIES

_IDENTIFIER = re.compile(
    r"(?i:(?:^|[\W_])(?:id|uuid|key)$|^id[\W_]|"
    r"^(?:index|row[\W_]?(?:names?|number|num|no\.?)?|no\.?|#|unnamed: \d+)$|"
    r"^(?:patient|subject|participant|person|customer|client|user)[\W_]?(?:no\.?|number|#)?$)"
    r"|[a-z]I[Dd]$"
)
_DATE_NAME = re.compile(
    r"(?i:(?:^|[\W_])(?:date|datetime|datum|timestamp)(?:$|[\W_])|_at$)|[a-z]Date"
)
# 1954 to 2064, as a spreadsheet's count of days.
_SERIALS = (20_000, 60_000)
_DIGITS = re.compile(r"[-+]?\d[\d.,]*")
_ZERO_WITH_UNIT = re.compile(r"-?[$€£¥(<>~]? ?0( 0)* ?[^\d_]{0,6}")
_CODE = re.compile(r"0\d+")
_SERIAL_NUMBER = re.compile(r"(\D*)\d[\d_-]*")


@dataclass(frozen=True)
class Decision:
    """`column` is `None` for one that is left out. `reason` says what was decided, and why."""

    column: Column | None
    reason: str

    @property
    def loses_data(self) -> bool:
        return self.column is None and self not in (_CONSTANT, _EMPTY)


_CONSTANT = Decision(None, "every row has the same value")
_EMPTY = Decision(None, "it is empty")


def _few(cells: Typed) -> list[str]:
    """Some of the distinct cells."""
    return [*map(as_cell, np.unique(cells.cells)[: _ENOUGH_VALUES + 1])]


@dataclass
class Profile:
    """Statistics of one column, gathered piece by piece."""

    name: str
    may_be_names: bool = False
    counts: Counter[str] = field(default_factory=Counter)
    filled: int = 0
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
        is_duration = (
            words
            and (self.days is None or self.date_error)
            and seconds_of(cells[words[0]]) is not None
        )
        if is_duration and all(seconds_of(cells[k]) is not None for k in words):
            values, words = piece.numbers(self.name), []
        self.numbers.append(values[~np.isnan(values)])
        self.words += len(words)
        if words and not self.first_word:
            self.first_word = piece, words[0]
        # Typed numbers are names only by request, or as identifiers.
        if isinstance(cells, Typed) and not (self.may_be_names or _IDENTIFIER.search(self.name)):
            cells = [] if len(self.counts) > _ENOUGH_VALUES else _few(cells)
        if len(self.counts) < _MOST_COUNTED:
            every = replace(piece, columns={self.name: cells}).categories(self.name)
            if not isinstance(cells, Typed):
                self.empty_words.update(
                    c.strip() for c, n in zip(cells, every, strict=True) if not n
                )
            names = list(filter(None, every))
            self.counts.update(names)
            self.filled += len(names)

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

    @property
    def is_in_time_order(self) -> bool:
        if (
            not self.days
            or self.date_error
            or len(days := np.concatenate(self.days)) < 0.9 * self.rows
        ):
            return False
        steps = np.diff(days)
        is_sorted = (steps >= 0).all() or (steps <= 0).all()
        return bool(is_sorted and np.count_nonzero(steps) >= _ENOUGH_TO_SPLIT and days.max() > 1)

    @property
    def names_individuals(self) -> bool:
        """Whether it looks like the identifier of patients, or the like, who have several rows."""
        distinct, is_named = len(self.counts), bool(_IDENTIFIER.search(self.name))
        if self.days or not _ENOUGH_TO_SPLIT <= distinct <= 0.95 * self.filled:
            return False
        return is_named or (bool(self.words) and self.has_few_rows_each)

    @property
    def has_few_rows_each(self) -> bool:
        return len(self.counts) > max(50, self.filled / 20)

    def _is_identifier(self, cells: list[str]) -> bool:
        """By its name, or by cells such as P-001, which differ only in their digits."""
        prefixes = {(found := _SERIAL_NUMBER.fullmatch(cell)) and found[1] for cell in cells}
        return bool(_IDENTIFIER.search(self.name)) or (len(prefixes) == 1 and all(prefixes))

    def _looks_like_a_date(self, cell: str) -> bool:
        if any(days_of(cell, order, serials=False) is not None for order in ("dmy", "mdy", "ymd")):
            return True
        days = days_of(cell, None) if _DATE_NAME.search(self.name) else None
        return days is not None and _SERIALS[0] < float(cell.replace(",", ".")) < _SERIALS[1]

    def _as_date(self, days: Array) -> Decision:
        low, high = days.min(), days.max()
        kind: DateKind = (
            "time" if low >= 0 and high <= 1 else "datetime" if (days % 1).any() else "date"
        )
        reason = f"a {kind}, from {shown(low, kind)} to {shown(high, kind)}"
        return Decision(Column(self.name, kind, width_of(kind) + self._is_flagged(days)), reason)

    def _is_flagged(self, values: Array) -> bool:
        return self.rows - len(values) >= _ENOUGH_TO_LEARN

    def decide(self, kind: Literal["number", "category"] | None, *, is_target: bool) -> Decision:
        """Read the column as `kind`, or infer the kind if that is `None`."""
        numbers, distinct = np.concatenate(self.numbers), len(spellings(self.counts, True))
        if kind == "category":
            return self._as_category(is_target)
        if kind == "number":
            return self._as_number(numbers, is_target)
        if distinct < 2:
            return self._as_tick(is_target) if distinct else _EMPTY
        # A column of plain numbers may have begun like dates by chance.
        if self.date_error and self.words and not is_target:
            return Decision(None, f"its dates can't be read: {self.date_error}")
        if self.days and not self.date_error and not is_target:
            return self._as_date(np.concatenate(self.days))
        if len(numbers) and not self.words:
            return self._of_numbers(numbers, is_target)
        is_mostly_numbers = self.words == 1 or self.words <= len(numbers) / 4
        if len(numbers) and (is_mostly_numbers or self._has_few_words(numbers)):
            return self._as_number(numbers, is_target)
        return self._of_words(distinct, is_target)

    def _as_tick(self, is_target: bool) -> Decision:
        filled = sum(map(len, self.numbers)) + self.words
        if is_target or min(filled, self.rows - filled) < _ENOUGH_TO_LEARN:
            return _CONSTANT
        return Decision(Column(self.name, "category"), f"{listed(self.counts, 1)} or empty")

    def _has_few_words(self, numbers: Array) -> bool:
        """Whether there are many distinct numbers, and a few recurring words like "unknown"."""
        words = sum(not _DIGITS.fullmatch(name) for name in self.counts)
        return len(np.unique(numbers)) > _FEW >= words

    def _of_numbers(self, numbers: Array, is_target: bool) -> Decision:
        distinct = len(np.unique(numbers))
        is_whole = bool((numbers == np.round(numbers)).all())
        if distinct < 2:
            return self._as_tick(is_target)
        if is_target:
            is_labels = distinct == 2 or (is_whole and distinct <= min(_FEW, len(numbers) / 3))
            # A dash or the like is empty only among numbers, so it would be learned as a label.
            if is_labels and (marks := [n for n in self.counts if not any(map(str.isdigit, n))]):
                raise DataError(
                    f"the target {self.name!r} has {quoted(marks[0])} among its labels; use "
                    f"{option('missing')} if it is a missing value, or {option('category')} for "
                    "the target if it is a label"
                )
            return (
                self._as_category(is_target) if is_labels else self._as_number(numbers, is_target)
            )
        if is_whole and distinct == len(numbers) > _FEW and _are_row_numbers(numbers):
            return Decision(None, "it numbers the rows")
        if is_whole and (_IDENTIFIER.search(self.name) or any(map(_CODE.fullmatch, self.counts))):
            return self._of_words(distinct, is_target)
        return self._as_number(numbers, is_target)

    def _of_words(self, distinct: int, is_target: bool) -> Decision:
        common = [name for name, _ in self.counts.most_common(200)]
        if distinct > _FEW or distinct > self.filled / 2:
            self._reject_numbers_with_units(common)
        if distinct > limits.CATEGORIES and distinct <= self.filled / 2:
            return Decision(None, f"it has more than the limit of {limits.CATEGORIES:,} categories")
        if distinct > self.filled / 2 and (distinct > _FEW or distinct == self.filled):
            is_prose = sum(name.count(" ") for name in common) >= 2 * len(common)
            what = "free text" if is_prose else "an identifier"
            return Decision(None, f"it looks like {what}, since its values seldom repeat")
        if not is_target and self.has_few_rows_each and self._is_identifier(common):
            return Decision(None, "it is an identifier, with few rows for each value")
        if self.first_word and distinct > _FEW and self.words < sum(map(len, self.numbers)):
            return self._as_number(np.concatenate(self.numbers), is_target)
        return self._as_category(is_target)

    def _reject_numbers_with_units(self, common: list[str]) -> None:
        """Raise on numbers in another notation or with a unit, which would pass for text."""
        shapes = (_DIGITS.sub("0", name) for name in common)
        units = Counter(filter(_ZERO_WITH_UNIT.fullmatch, shapes))
        if self.first_word and units.total() >= 0.9 * len(common) and len(units) <= 4:
            piece, index = self.first_word
            if piece.notation.advice(piece.columns[self.name][index]):
                raise piece.not_a_number(self.name, index)
            problem = "is a number with a unit or sign around it; remove that"
            raise piece.error_at(self.name, index, problem + self._other_fix())

    def _other_fix(self) -> str:
        return f", or use {option('category')} or {option('ignore')} for {quoted(self.name)}"

    def _as_number(self, numbers: Array, is_target: bool) -> Decision:
        if self.first_word:
            raise self.first_word[0].not_a_number(self.name, self.first_word[1], self._other_fix())
        if not len(numbers):
            return _EMPTY
        span = f"{numbers.min():g} to {numbers.max():g}"
        is_flagged = self._is_flagged(numbers) and not is_target
        reason = f"a number, from {span}" + (", with a flag for empty cells" if is_flagged else "")
        column = Column(self.name, "number", 1 + is_flagged)
        if is_target:
            column = _with_range(column, numbers)
            reason += ", learned as its logarithm" if column.log else ""
        return Decision(column, reason)

    def _as_category(self, is_target: bool) -> Decision:
        clashes = [group for group in spellings(self.counts, False) if len(group) > 1]
        # In codes such as the genotypes AA and Aa, the case is the meaning.
        match_case = bool(clashes) and all(len(group[0]) <= 2 for group in clashes)
        groups = spellings(self.counts, match_case)
        names = [group[0] for group in groups]
        if len(names) > limits.CATEGORIES:
            raise too_many_categories(self.name)
        if len(names) < 2:
            return self._as_tick(is_target) if names else _EMPTY
        common = sum(sum(map(self.counts.__getitem__, g)) >= _ENOUGH_TO_LEARN for g in groups)
        size = len(names) if is_target else min(len(names), max(common, _FEW), _MOST_ONE_HOT)
        reason = f"{counted(len(names), 'category', 'categories')}: {listed(in_order(names), 8)}"
        if size < len(names):
            reason += f"; the commonest {size} are used"
        if clashes:
            verdict = "differ (match_case)" if match_case else "are taken as one"
            reason += f"; spellings such as {listed(clashes[0])} {verdict}"
        if words := [word for word in self.empty_words if word]:
            count = counted(sum(map(self.empty_words.__getitem__, words)), "cell")
            reason += f"; {count} with {listed(words)} read as empty"
            reason += f" (use {option('not missing')} to keep a word)"
        return Decision(Column(self.name, "category", size, match_case), reason)


def _skew(numbers: Array) -> float:
    return float(np.mean((numbers - numbers.mean()) ** 3) / (numbers.std() ** 3 or 1))


def _with_range(target: Column, numbers: Array) -> Column:
    """A target that comes near 0 and never below is a count, an amount or a share."""
    low, high = numbers.min(), numbers.max()
    if low > 0 and _skew(numbers) > max(2, 3 * abs(_skew(np.log(numbers)))):
        return replace(target, log=True)
    if not 0 <= low < 4 * numbers.std():
        return target
    return replace(
        target, low=0.0, high=1.0 if 0.9 < high <= 1 else 100.0 if 99 < high <= 100 else None
    )


def _are_row_numbers(numbers: Array) -> bool:
    """Whether distinct integers look like a row index, perhaps filtered and shuffled."""
    gaps = np.diff(np.sort(numbers))
    if numbers.min() < 0 or gaps.mean() > 50 or gaps.min() == gaps.max() > 1:
        return False
    is_years = numbers.min() >= 1500 and numbers.max() <= 2200
    if (np.diff(numbers) == 1).all() and len(numbers) >= 100 and not is_years:
        return True
    starts_low = numbers.min() <= (1 if gaps.max() == 1 else 8 * gaps.mean())
    # Real measurements this dense would almost certainly have repeats.
    is_no_chance = len(numbers) / gaps.mean() > 20
    return bool(starts_low and (gaps.max() == 1 or is_no_chance or (np.diff(numbers) > 0).all()))


def too_many_categories(name: str) -> DataError:
    return DataError(
        f"the column {name!r} has more than the limit of {limits.CATEGORIES:,} categories; "
        "group them, or leave the column out"
    )
