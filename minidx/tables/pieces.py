"""Some rows of a table as text, and their columns as numbers, categories or dates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from minidx.errors import DataError
from minidx.shapes import FloatArray
from minidx.tables.cells import BOOLEANS, Notation, is_blank, name_key, spelling, tidy
from minidx.tables.dates import DateOrder, days_of, orders_of
from minidx.tables.wording import option, quoted

_LARGEST = float(np.finfo(np.float32).max)


@dataclass
class DateOrders:
    """The day-month-year order of a table's dates. `known` comes from an option or from earlier
    cells. `usual`, the training table's, is the fallback, and `assumed` says that it was used."""

    known: DateOrder | None
    usual: DateOrder | None = None
    assumed: bool = False


@dataclass(frozen=True)
class Piece:
    """Some rows of a table, by column. Rows are counted from 1, below the header."""

    path: str
    first_row: int
    columns: Mapping[str, Sequence[str]]
    notation: Notation
    empty: frozenset[str]
    date_order: DateOrders

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def error_at(self, name: str, index: int, problem: str) -> DataError:
        where = f"{self.path}, row {self.first_row + index}, column {name!r}"
        return DataError(f"{where}: {quoted(tidy(self.columns[name][index]))} {problem}")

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

    def numbers(self, name: str) -> FloatArray:
        """A column of numbers, with NaN for its empty cells."""
        values, words = self.notation.read(self.columns[name], self.empty)
        for index in words:
            if (digit := BOOLEANS.get(name_key(self.columns[name][index]))) is None:
                raise self.not_a_number(name, index)
            values[index] = int(digit)
        if (huge := np.abs(values) > _LARGEST).any():
            raise self.error_at(name, int(huge.argmax()), "is too large for float32")
        return values

    def categories(self, name: str) -> list[str]:
        """A column of categories, with "" for its empty cells."""
        names = {cell: spelling(cell, self.notation.decimal) for cell in set(self.columns[name])}
        names = {cell: "" if n.casefold() in self.empty else n for cell, n in names.items()}
        return [names[cell] for cell in self.columns[name]]

    def _order_of(self, name: str) -> DateOrder | None:
        order, cells = self.date_order, self.columns[name]
        if order.known or not (possible := orders_of(set(cells))):
            return order.known
        if len(possible) == 1:
            order.known = possible[0]
        elif order.usual in possible:
            order.assumed = True
        else:
            index = next(k for k, cell in enumerate(cells) if orders_of([cell]))
            ways = option("date_order", *possible)
            raise self.error_at(name, index, f"can be read in several ways; use {ways}")
        return order.known or order.usual

    def dates(self, name: str) -> FloatArray:
        """A column of dates as days since 1970, with NaN for its empty cells."""
        order, days = self._order_of(name), {}
        for index, cell in enumerate(self.columns[name]):
            if cell not in days:
                days[cell] = np.nan if is_blank(cell, self.empty) else days_of(cell, order)
                if days[cell] is None:
                    how = f" in the order {order}" if order else ""
                    raise self.error_at(name, index, f"is not a date{how}; write it as 2024-01-31")
        return np.array([days[cell] for cell in self.columns[name]], float)
