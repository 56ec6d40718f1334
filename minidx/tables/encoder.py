"""Applying an `Encoding`: from a table's columns to the net's input."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from decimal import Context, Decimal

import numpy as np

from minidx.shapes import Array, FloatArray
from minidx.tables.cells import BOOLEANS, category_key
from minidx.tables.columns import Values, is_empty
from minidx.tables.dates import features
from minidx.tables.encoding import CategoryCode, Encoding, NumberCode
from minidx.tables.wording import Alert, Report, counted, listed


def _as_number(name: str) -> str | None:
    """Equal for two spellings of one number, and `None` for a word."""
    if not re.fullmatch(r"-?\d+(\.\d+)?", name):
        return None
    return str(Decimal(name).normalize(Context(prec=99)))


def indices_of(code: CategoryCode, column: Array) -> Array:
    """Each cell's index among the categories, or -1 if it is empty or unseen."""
    known = {category_key(name, code.match_case): k for k, name in enumerate(code.categories)}
    for word, digit in BOOLEANS.items():
        if (index := known.get(word, known.get(digit))) is not None:
            known = {word: index, digit: index} | known
    # A frame has 7 where its file has 007, and 0.5 for 0.50.
    numbers = [*map(_as_number, code.categories)]
    counts = Counter(numbers)
    by_number: dict[str | None, int] = {n: k for k, n in enumerate(numbers) if n and counts[n] == 1}
    indices = {
        name: known.get(category_key(name, code.match_case), by_number.get(_as_number(name), -1))
        for name in set(column)
    }
    return np.array([indices[name] for name in column], np.int64)


class Encoder:
    """Turns columns into the net's input, and counts the empty, unseen and outlying cells."""

    def __init__(self, encoding: Encoding) -> None:
        self._codes, self._width = encoding.inputs, encoding.width
        self._far: Counter[str] = Counter()
        self._empty: Counter[str] = Counter()
        self._unseen: Counter[str] = Counter()
        self._examples: dict[str, dict[str, None]] = defaultdict(dict)

    def _of_numbers(self, code: NumberCode, column: Array, empty: Array) -> Array:
        if code.span and (width := code.span[1] - code.span[0]):
            is_far = (column < code.span[0] - width) | (column > code.span[1] + width)
            self._far[code.name] += int(is_far.sum())
        filled = np.where(empty, code.fill, column)
        if code.kind == "number":
            numbers: Array = filled - code.offset
        else:
            numbers = features(filled, code.kind, code.origin)
        return np.column_stack([numbers, empty] if code.is_flagged else [numbers])

    def encode(self, values: Values) -> FloatArray:
        x, start = np.zeros((len(values[self._codes[0].name]), self._width), np.float32), 0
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

    def report(self, report: Report, truncated: Collection[str] = ()) -> None:
        """The `truncated` columns have more categories than inputs."""
        for code in self._codes:
            if count := self._empty[code.name]:
                filled = code.shown(code.fill) if isinstance(code, NumberCode) else "no category"
                report(f"{code.name!r}: {counted(count, 'empty cell')}, taken as {filled}")
            if isinstance(code, NumberCode) and code.span and (count := self._far[code.name]):
                low, high = map(code.shown, code.span)
                warning = (
                    f"{code.name!r}: {counted(count, 'cell')} far outside the training rows' "
                    f"{low} to {high}, where predictions can't be trusted"
                )
                report(Alert(warning))
            if count := self._unseen[code.name]:
                which = "that has no input" if code.name in truncated else "unseen in training"
                warning = (
                    f"{code.name!r}: {counted(count, 'cell')} with a category {which}, "
                    f"such as {listed(self._examples[code.name])}, taken as no category"
                )
                report(Alert(warning))
