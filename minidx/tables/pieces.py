"""Some rows of a table, and their columns as numbers, categories or dates."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from minidx.errors import DataError
from minidx.shapes import FloatArray
from minidx.tables.cells import (
    BOOLEANS,
    Broken,
    Duration,
    Notation,
    is_blank,
    name_key,
    spelling,
    tidy,
)
from minidx.tables.dates import (
    SECONDS_A_DAY,
    DateOrder,
    Zone,
    days_of,
    orders_of,
    seconds_of,
    zone_of,
)
from minidx.tables.frames import Typed
from minidx.tables.wording import option, quoted

_LARGEST = float(np.finfo(np.float32).max)


@dataclass
class DateStyle:
    """How a table writes its dates.

    The day-month-year order is `known` from an option or from cells. `usual`, the training table's,
    is the fallback, and `assumed` says that it was used. `later` gives a column's next pieces.
    """

    known: DateOrder | None
    later: Callable[[str], Iterable[Sequence[str]]]
    usual: DateOrder | None = None
    assumed: bool = False
    zones: defaultdict[str, set[Zone]] = field(default_factory=lambda: defaultdict(set))


@dataclass(frozen=True)
class Piece:
    """Some rows of a table, by column. Rows are counted from 1, below the header."""

    path: str
    first_row: int
    columns: Mapping[str, Sequence[str]]
    notation: Notation
    empty: frozenset[str]
    style: DateStyle

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def where(self, index: int) -> str:
        return f"{self.path}, row {self.first_row + index}"

    def error_at(self, name: str, index: int, problem: str) -> DataError:
        cell = quoted(tidy(self.columns[name][index]))
        return DataError(f"{self.where(index)}, column {name!r}: {cell} {problem}")

    def check_calculated(self, names: Iterable[str]) -> None:
        for name in names:
            for index, cell in enumerate(self.columns[name]):
                if isinstance(cell, Broken):
                    problem = "is the error of a formula; correct it"
                    if cell.startswith("="):
                        problem = "is a formula without a value; save it from a spreadsheet program"
                    raise self.error_at(name, index, problem)

    def not_a_number(self, name: str, index: int, other_fix: str = "") -> DataError:
        cell, fix = tidy(self.columns[name][index]), "correct it"
        if self.first_row + index == 1:
            fix += ", or remove the row if it holds units"
        if not any(map(str.isdigit, cell)):
            fix += f", or use {option('missing')} to read it as an empty cell"
        elif not self.notation.read([cell], ())[1]:
            fix = "its unit differs from the other cells'; use one unit for the whole column"
        fix = self.notation.advice(cell) or fix + other_fix
        return self.error_at(name, index, f"is not a number; {fix}")

    def read(self, name: str) -> tuple[FloatArray, list[int]]:
        """The numbers, with NaN where there is none, and the indices of the other cells."""
        if not isinstance(cells := self.columns[name], Typed):
            return self.notation.read(cells, self.empty)
        if cells.kind == "moment":
            return cells.values * np.nan, np.flatnonzero(~np.isnan(cells.values)).tolist()
        codes = self.notation.read([*self.empty], ())[0]
        return np.where(np.isin(cells.values, codes), np.nan, cells.values), []

    def numbers(self, name: str) -> FloatArray:
        """A column of numbers, with NaN for its empty cells. A duration is in seconds."""
        values, words = self.read(name)
        for index in words:
            cell = self.columns[name][index]
            if (number := BOOLEANS.get(name_key(cell), seconds_of(cell))) is None:
                raise self.not_a_number(name, index)
            values[index] = float(number)
        if (huge := np.abs(values) > _LARGEST).any():
            raise self.error_at(name, int(huge.argmax()), "is too large for float32")
        return values

    def categories(self, name: str) -> list[str]:
        """A column of categories, with "" for its empty cells."""
        cells = self.columns[name]
        if isinstance(cells, Typed):
            _, firsts, places = np.unique(cells.cells, return_index=True, return_inverse=True)
            cells = np.array([cells[k] for k in firsts], object)[places].tolist()
        names = {cell: spelling(cell, self.notation.decimal) for cell in set(cells)}
        names = {cell: "" if n.casefold() in self.empty else n for cell, n in names.items()}
        return [names[cell] for cell in cells]

    def _order_of(self, name: str) -> DateOrder | None:
        style, cells = self.style, self.columns[name]
        if style.known or not (possible := orders_of(set(cells))):
            return style.known
        later = iter(style.later(name))
        while len(possible) > 1 and (more := next(later, None)):
            shown = orders_of(set(more)) or []
            possible = [order for order in possible if order in shown] or possible
        style.assumed = len(possible) > 1 and style.usual in possible
        if len(possible) > 1 and not style.assumed:
            index = next(k for k, cell in enumerate(cells) if orders_of([cell]))
            ways = option("date_order", *possible)
            raise self.error_at(name, index, f"can be read in several ways; use {ways}")
        style.known = style.usual if style.assumed else possible[0]
        return style.known

    def _note_zones(self, name: str, zones: Iterable[Zone]) -> None:
        self.style.zones[name].update(zones)
        if {"none", "offset"} <= self.style.zones[name]:
            raise DataError(
                f"{self.path}, column {name!r}: its times, or those of training, are partly with "
                "a time zone and partly without; give all of them a zone, or none"
            )

    def _days_of(self, cell: str, order: DateOrder | None) -> float | None:
        if isinstance(cell, Duration):
            return float(cell) / SECONDS_A_DAY
        return np.nan if is_blank(cell, self.empty) else days_of(cell, order)

    def dates(self, name: str) -> FloatArray:
        """A column of dates as days since 1970, with NaN for its empty cells."""
        if isinstance(cells := self.columns[name], Typed) and cells.kind != "number":
            self._note_zones(name, [cells.zone] if not np.isnan(cells.values).all() else [])
            return cells.values if cells.kind == "moment" else cells.values / SECONDS_A_DAY
        order, days, cells = self._order_of(name), dict[str, float | None](), [*cells]
        for index, cell in enumerate(cells):
            if cell not in days:
                days[cell] = self._days_of(cell, order)
                if days[cell] is None:
                    how = f" in the order {order}" if order else ""
                    raise self.error_at(name, index, f"is not a date{how}; write it as 2024-01-31")
        self._note_zones(name, {zone_of(cell) for cell in days if ":" in cell})
        return np.array([days[cell] for cell in cells], float)
