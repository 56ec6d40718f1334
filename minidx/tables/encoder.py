"""Applying an `Encoding`: from a table's columns to the net's input."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Context, Decimal

import numpy as np

from minidx.shapes import Array, FloatArray
from minidx.tables.cells import BOOLEANS, category_key
from minidx.tables.dates import features
from minidx.tables.encoding import CategoryCode, Encoding, NumberCode
from minidx.tables.pieces import Piece
from minidx.tables.wording import Alert, Report, counted, listed

Values = Mapping[str, Array]
"""Columns by name: floats with NaN for an empty cell, or strings with "" for one."""


def kind_of(code: NumberCode | CategoryCode) -> str:
    return code.kind if isinstance(code, NumberCode) else "category"


def read_column(piece: Piece, name: str, kind: str) -> Array:
    """Besides a column's kinds there are "weight", and "order", which takes dates or numbers."""
    if kind == "category":
        return np.array(piece.categories(name), object)
    if kind not in ("number", "weight") and (kind != "order" or piece.read(name)[1]):
        return piece.dates(name)
    values = piece.numbers(name)
    if kind == "weight" and not (is_valid := values >= 0).all():
        raise piece.error_at(
            name, int(is_valid.argmin()), "is not a sample weight, which is 0 or more"
        )
    return values


def is_empty(column: Array) -> Array:
    return np.asarray(column == "" if column.dtype == object else np.isnan(column))


def spellings(counts: Counter[str], match_case: bool) -> list[list[str]]:
    """Each category's spellings. The commonest categories and spellings come first."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name in sorted(counts.keys() - {""}, key=lambda name: (-counts[name], name)):
        groups[category_key(name, match_case)].append(name)
    return sorted(groups.values(), key=lambda group: -sum(map(counts.__getitem__, group)))


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Whole numbers by their value, and then words."""

    def key(name: str) -> tuple[bool, float, str]:
        is_whole = name.removeprefix("-").isdecimal()
        return not is_whole, float(name) if is_whole else 0, name.casefold()

    return tuple(sorted(sorted(names), key=key))


def _as_number(name: str) -> str | None:
    return (
        str(Decimal(name).normalize(Context(prec=99)))
        if re.fullmatch(r"-?\d+(\.\d+)?", name)
        else None
    )


def indices_of(code: CategoryCode, column: Array) -> Array:
    """Each cell's index among the categories, or -1 if it is empty or unseen."""
    known = {category_key(name, code.match_case): k for k, name in enumerate(code.categories)}
    for word, digit in BOOLEANS.items():
        if (index := known.get(word, known.get(digit))) is not None:
            known = {word: index, digit: index} | known
    # A frame has 7 where its file has 007, and 0.5 for 0.50.
    numbers = Counter(map(_as_number, code.categories))
    by_number: dict[str | None, int] = {
        n: k for k, n in enumerate(map(_as_number, code.categories)) if n and numbers[n] == 1
    }
    indices = {
        name: known.get(category_key(name, code.match_case), by_number.get(_as_number(name), -1))
        for name in set(column)
    }
    return np.array([indices[name] for name in column], np.int64)


class Encoder:
    """Turns columns into the net's input, and counts the empty, unseen and outlying cells."""

    def __init__(self, encoding: Encoding) -> None:
        self._codes = encoding.inputs
        self.width = sum(code.size for code in self._codes)
        self.kinds = {code.name: kind_of(code) for code in self._codes}
        self._far: Counter[str] = Counter()
        self._empty: Counter[str] = Counter()
        self._unseen: Counter[str] = Counter()
        self._examples: dict[str, dict[str, None]] = defaultdict(dict)

    def _of_numbers(self, code: NumberCode, column: Array, empty: Array) -> Array:
        if code.span and (width := code.span[1] - code.span[0]):
            is_far = (column < code.span[0] - width) | (column > code.span[1] + width)
            self._far[code.name] += int(is_far.sum())
        filled = np.where(empty, code.fill, column)
        numbers = (
            filled - code.offset
            if code.kind == "number"
            else features(filled, code.kind, code.origin)
        )
        return np.column_stack([numbers, *([empty] if code.is_flagged else [])])

    def encode(self, values: Values) -> FloatArray:
        x, start = np.zeros((len(values[self._codes[0].name]), self.width), np.float32), 0
        for code in self._codes:
            column = values[code.name]
            empty = is_empty(column)
            self._empty[code.name] += int(empty.sum())
            if isinstance(code, NumberCode):
                x[:, start : start + code.size] = self._of_numbers(code, column, empty)
            else:
                indices = indices_of(code, column)
                (rows,) = np.nonzero(indices >= 0)
                x[rows, start + indices[rows]] = 1
                self._note_unseen(code.name, column[(indices < 0) & ~empty].tolist())
            start += code.size
        return x

    def _note_unseen(self, name: str, cells: Sequence[str]) -> None:
        self._unseen[name] += len(cells)
        for cell in dict.fromkeys(cells):
            if len(self._examples[name]) < 3:
                self._examples[name][cell] = None

    def report(self, report: Report, truncated: Collection[str] | None = None) -> None:
        """The `truncated` columns had more categories in training than they have inputs.

        That is `None` after training, when surprises are alerts.
        """
        alert = report if truncated is not None else lambda line: report(Alert(line))
        for code in self._codes:
            if count := self._empty[code.name]:
                filled = code.shown(code.fill) if isinstance(code, NumberCode) else "no category"
                report(f"{code.name!r}: {counted(count, 'empty cell')}, taken as {filled}")
            if isinstance(code, NumberCode) and code.span and (count := self._far[code.name]):
                low, high = map(code.shown, code.span)
                alert(
                    f"{code.name!r}: {counted(count, 'cell')} far outside the training rows' "
                    f"{low} to {high}, where predictions can't be trusted"
                )
            if count := self._unseen[code.name]:
                which = (
                    "that has no input" if code.name in (truncated or ()) else "unseen in training"
                )
                alert(
                    f"{code.name!r}: {counted(count, 'cell')} with a category {which}, "
                    f"such as {listed(self._examples[code.name])}, taken as no category"
                )
