"""Deciding from a column's profile whether it holds numbers, dates, categories or nothing."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from minidx.errors import DataError
from minidx.serialization import limits
from minidx.shapes import Array
from minidx.tables.cells import in_order, spellings
from minidx.tables.columns import check_categories
from minidx.tables.config import Column
from minidx.tables.dates import DateKind, shown, width_of
from minidx.tables.profiles import Profile
from minidx.tables.wording import counted, listed, option, quoted

_FEW = 12
"""Up to this many distinct values are plausible as categories."""
_MOST_ONE_HOT = 256
"""The one-hot width of an input column. Rarer categories have too few rows to learn from."""
_ENOUGH_TO_LEARN = 5
"""The rows that a rare category, or a missing-value flag, needs to get an input."""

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


def decide(
    profile: Profile, kind: Literal["number", "category"] | None, *, is_target: bool
) -> Decision:
    """Read the column as `kind`, or infer the kind if that is `None`."""
    decider = _Decider(profile, is_target)
    if kind == "category":
        return decider.as_category()
    return decider.as_number() if kind == "number" else decider.inferred()


class _Decider:
    def __init__(self, profile: Profile, is_target: bool) -> None:
        self._profile, self._is_target = profile, is_target
        self._name, self._counts = profile.name, profile.counts
        self._numbers = np.concatenate(profile.numbers)

    def inferred(self) -> Decision:
        profile, numbers = self._profile, self._numbers
        distinct = len(spellings(self._counts, match_case=True))
        if distinct < 2:
            return self._as_tick() if distinct else _EMPTY
        # A column of plain numbers may have begun like dates by chance.
        if profile.date_error and profile.words and not self._is_target:
            return Decision(None, f"its dates can't be read: {profile.date_error}")
        if profile.days and not profile.date_error and not self._is_target:
            return self._as_date(np.concatenate(profile.days))
        if len(numbers) and not profile.words:
            return self._of_numbers()
        is_mostly_numbers = profile.words == 1 or profile.words <= len(numbers) / 4
        if len(numbers) and (is_mostly_numbers or self._has_few_words()):
            return self.as_number()
        return self._of_words(distinct)

    def _is_identifier(self, cells: list[str]) -> bool:
        """By its name, or by cells such as P-001, which differ only in their digits."""
        prefixes = {(found := _SERIAL_NUMBER.fullmatch(cell)) and found[1] for cell in cells}
        return self._profile.has_identifier_name or (len(prefixes) == 1 and all(prefixes))

    def _as_date(self, days: Array) -> Decision:
        low, high = days.min(), days.max()
        kind: DateKind = "datetime" if (days % 1).any() else "date"
        if low >= 0 and high <= 1:
            kind = "time"
        reason = f"a {kind}, from {shown(low, kind)} to {shown(high, kind)}"
        return Decision(Column(self._name, kind, width_of(kind) + self._is_flagged(days)), reason)

    def _is_flagged(self, values: Array) -> bool:
        return self._profile.rows - len(values) >= _ENOUGH_TO_LEARN

    def _as_tick(self) -> Decision:
        filled = len(self._numbers) + self._profile.words
        if self._is_target or min(filled, self._profile.rows - filled) < _ENOUGH_TO_LEARN:
            return _CONSTANT
        return Decision(Column(self._name, "category"), f"{listed(self._counts, 1)} or empty")

    def _has_few_words(self) -> bool:
        """Whether there are many distinct numbers, and a few recurring words like "unknown"."""
        words = sum(not _DIGITS.fullmatch(name) for name in self._counts)
        return len(np.unique(self._numbers)) > _FEW >= words

    def _of_numbers(self) -> Decision:
        numbers = self._numbers
        distinct = len(np.unique(numbers))
        is_whole = bool((numbers == np.round(numbers)).all())
        if distinct < 2:
            return self._as_tick()
        if self._is_target:
            is_labels = distinct == 2 or (is_whole and distinct <= min(_FEW, len(numbers) / 3))
            # A dash or the like is empty only among numbers, so it would be learned as a label.
            if is_labels and (marks := [n for n in self._counts if not any(map(str.isdigit, n))]):
                raise DataError(
                    f"the target {self._name!r} has {quoted(marks[0])} among its labels; use "
                    f"{option('missing')} if it is a missing value, or {option('category')} for "
                    "the target if it is a label"
                )
            return self.as_category() if is_labels else self.as_number()
        if is_whole and distinct == len(numbers) > _FEW and _are_row_numbers(numbers):
            return Decision(None, "it numbers the rows")
        if is_whole and (
            self._profile.has_identifier_name or any(map(_CODE.fullmatch, self._counts))
        ):
            return self._of_words(distinct)
        return self.as_number()

    def _of_words(self, distinct: int) -> Decision:
        profile = self._profile
        common = [name for name, _ in self._counts.most_common(200)]
        if distinct > _FEW or distinct > profile.filled / 2:
            self._reject_numbers_with_units(common)
        if distinct > limits.CATEGORIES and distinct <= profile.filled / 2:
            return Decision(None, f"it has more than the limit of {limits.CATEGORIES:,} categories")
        if distinct > profile.filled / 2 and (distinct > _FEW or distinct == profile.filled):
            is_prose = sum(name.count(" ") for name in common) >= 2 * len(common)
            what = "free text" if is_prose else "an identifier"
            return Decision(None, f"it looks like {what}, since its values seldom repeat")
        if not self._is_target and profile.has_few_rows_each and self._is_identifier(common):
            return Decision(None, "it is an identifier, with few rows for each value")
        if not self._is_target and profile.names_people:
            return Decision(None, "it identifies people")
        if profile.first_word and distinct > _FEW and profile.words < len(self._numbers):
            return self.as_number()
        found = self.as_category()
        if profile.has_identifier_name and found.column and not self._is_target:
            advice = f"; for scores on new values of it, use {option('group')}"
            return replace(found, reason=found.reason + advice)
        return found

    def _reject_numbers_with_units(self, common: list[str]) -> None:
        """Raise on numbers in another notation or with a unit, which would pass for text."""
        shapes = (_DIGITS.sub("0", name) for name in common)
        units = Counter(filter(_ZERO_WITH_UNIT.fullmatch, shapes))
        if self._profile.first_word and units.total() >= 0.9 * len(common) and len(units) <= 4:
            piece, index = self._profile.first_word
            if piece.notation.advice(piece.columns[self._name][index]):
                raise piece.not_a_number(self._name, index)
            problem = "is a number with a unit or sign around it; remove that"
            raise piece.error_at(self._name, index, problem + self._other_fix())

    def _other_fix(self) -> str:
        return f", or use {option('category')} or {option('ignore')} for {quoted(self._name)}"

    def as_number(self) -> Decision:
        numbers = self._numbers
        if self._profile.first_word:
            piece, index = self._profile.first_word
            raise piece.not_a_number(self._name, index, self._other_fix())
        if not len(numbers):
            return _EMPTY
        span = f"{numbers.min():g} to {numbers.max():g}"
        is_flagged = self._is_flagged(numbers) and not self._is_target
        reason = f"a number, from {span}" + (", with a flag for empty cells" if is_flagged else "")
        column = Column(self._name, "number", 1 + is_flagged)
        if self._is_target:
            column = _with_range(column, numbers)
            reason += ", learned as its logarithm" if column.log else ""
        return Decision(column, reason)

    def as_category(self) -> Decision:
        clashes = [group for group in spellings(self._counts, match_case=False) if len(group) > 1]
        # In codes such as the genotypes AA and Aa, the case is the meaning.
        match_case = bool(clashes) and all(len(group[0]) <= 2 for group in clashes)
        groups = spellings(self._counts, match_case)
        names = [group[0] for group in groups]
        check_categories(self._name, len(names))
        if len(names) < 2:
            return self._as_tick() if names else _EMPTY
        size = len(names)
        if not self._is_target:
            rows = (sum(self._counts[name] for name in group) for group in groups)
            common = sum(count >= _ENOUGH_TO_LEARN for count in rows)
            size = min(size, max(common, _FEW), _MOST_ONE_HOT)
        reason = f"{counted(len(names), 'category', 'categories')}: {listed(in_order(names), 8)}"
        if size < len(names):
            reason += f"; the commonest {size} are used"
        if clashes:
            verdict = "differ (match_case)" if match_case else "are taken as one"
            reason += f"; spellings such as {listed(clashes[0])} {verdict}"
        if words := [word for word in self._profile.empty_words if word]:
            count = counted(sum(self._profile.empty_words[word] for word in words), "cell")
            reason += f"; {count} with {listed(words)} read as empty"
            reason += f" (use {option('not missing')} to keep a word)"
        return Decision(Column(self._name, "category", size, match_case), reason)


def _skew(numbers: Array) -> float:
    return float(np.mean((numbers - numbers.mean()) ** 3) / (numbers.std() ** 3 or 1))


def _with_range(target: Column, numbers: Array) -> Column:
    """A target that comes near 0 and never below is a count, an amount or a share."""
    low, high = numbers.min(), numbers.max()
    if low > 0 and _skew(numbers) > max(2, 3 * abs(_skew(np.log(numbers)))):
        return replace(target, log=True)
    if not 0 <= low < 4 * numbers.std():
        return target
    if 0.9 < high <= 1:
        return replace(target, low=0.0, high=1.0)
    return replace(target, low=0.0, high=100.0 if 99 < high <= 100 else None)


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
