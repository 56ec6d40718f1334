"""What the text of a cell means: a number, a category, or nothing."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from minidx.shapes import FloatArray
from minidx.tables.wording import option

MISSING = ("NA", "N/A", "#N/A", "NaN", "NULL", "?")
"""The usual words for an empty cell, in any letter case."""

BOOLEANS = {"true": "1", "false": "0"}
"""A column of booleans is often saved as digits, and the reverse."""

# These can be the names of categories, so they mean "empty" only among numbers.
_DASHES = ("-", "\N{EN DASH}", "\N{EM DASH}")
_NO_NUMBER = frozenset({"none", "<na>", "nat", "-nan", ".", *_DASHES, *map(str.lower, MISSING)})

_OTHER_MARK = {".": ",", ",": "."}
_PLAIN = re.compile(r"[0-9eE+\-. ]*")
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')
_INVISIBLE = re.compile("[\0\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}]")
_CURRENCY = "[$€£¥₹₩₽₺₪]"
_WITH_UNIT = re.compile(
    rf"(?P<open>\()?(?P<sign>[+-]?) ?(?P<before>{_CURRENCY})? ?(?P<inner>\()?"
    rf"(?P<digits>[-+]?[\d.,][\d.,' \u2019]*?)"
    rf"(?(inner)\)) ?(?P<after>{_CURRENCY}|%)?(?(open)\))"
)
_WHOLE_WITH_MARK = re.compile(r"(?:-(?=0[.,]))?(-?\d+)([.,])0+")


class Exact(str):
    """A cell that held a number. It has a decimal point, whatever the table's text has."""


class Duration(Exact):
    """In seconds."""


class Broken(str):
    """A spreadsheet's error, or a formula without a value."""


def as_cell(value: object) -> str:
    if isinstance(value, np.timedelta64):
        value = value.astype("timedelta64[us]").item()
    if isinstance(value, timedelta):
        return Duration(as_cell(value.total_seconds()))
    if isinstance(value, float | np.floating):
        return "" if value != value else Exact(str(value).removesuffix(".0"))
    text = "" if value is None or value is np.ma.masked else str(value)
    return "" if text in ("<NA>", "NaT") and not isinstance(value, str) else text


def as_line(cells: Iterable[str]) -> str:
    """A row of CSV. Python's own writer leaves a carriage return without quotes."""
    written = ('"' + x.replace('"', '""') + '"' if _NEEDS_QUOTES.search(x) else x for x in cells)
    return ",".join(written) + "\n"


def tidy(cell: str) -> str:
    """The cell in Unicode NFC, without invisible characters or outer or doubled spaces."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", cell)).split())


def name_key(name: str) -> str:
    """Equal for two spellings of one column name."""
    return tidy(name).casefold()


def loose_key(name: str) -> str:
    """Also equal for `Order Id` and `order_id`."""
    return re.sub(r"[\s_.\-]", "", name_key(name)) or name


def is_blank(cell: str, empty: Collection[str]) -> bool:
    """Whether a cell in a column of numbers or dates is a missing value."""
    return spelling(text := name_key(cell)) in empty or text in _NO_NUMBER


def spelling(cell: str, decimal: str = ".") -> str:
    """A category's name. A column of whole numbers is often saved as 1.0, 2.0, -0.0 and so on."""
    whole = _WHOLE_WITH_MARK.fullmatch(text := tidy(cell))
    return whole[1] if whole and whole[2] in (".", decimal) else text


def category_key(name: str, match_case: bool) -> str:
    """Equal for two spellings of one category: "Adelie", "adelie." and its full-width form."""
    if match_case:
        return name
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".") or name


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


def empty_keys(missing: Iterable[str]) -> frozenset[str]:
    return frozenset(("", *(spelling(word).casefold() for word in missing)))


def without_unit(text: str) -> tuple[str, str]:
    """Split a cell into its signed digits and its currency or percent sign. (5) and 5- are -5."""
    text = text.replace("\N{FULLWIDTH FULL STOP}", ".").replace("\N{MINUS SIGN}", "-")
    sign_first = f"-{text[:-1]}" if text[1:].endswith("-") else text
    if not (found := _WITH_UNIT.fullmatch(sign_first)):
        return text, ""
    sign = ("-" if found["open"] or found["inner"] else "") + found["sign"]
    return sign + found["digits"], (found["before"] or "") + (found["after"] or "")


@dataclass(frozen=True)
class Notation:
    """How numbers are written. The other mark may group thousands only if `is_certain`."""

    decimal: str = "."
    is_certain: bool = False

    def _pattern(self) -> re.Pattern[str]:
        mark = re.escape(self.decimal)
        group = _OTHER_MARK[self.decimal] if self.is_certain else ""
        whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group} '\u2019]\d{{3}})+"
        return re.compile(rf"[+-]?(?:(?:{whole})(?:{mark}\d*)?|{mark}\d+)(?:[eE][+-]?\d+)?")

    def read(self, cells: Sequence[str], empty: Collection[str]) -> tuple[FloatArray, list[int]]:
        """The cells as numbers, with NaN where there is none, and the indices of the non-numbers.

        12% is 0.12. A percentage among plain numbers, or a second currency, is a non-number.
        """
        if self.decimal == "." and (plain := _plain_numbers(cells, empty)) is not None:
            return plain, []
        pattern, numbers, words, units = self._pattern(), {}, set(), {}
        to_plain = str.maketrans(dict.fromkeys(",. '\u2019", "") | {self.decimal: "."})
        for cell in dict.fromkeys(cells):
            if is_blank(cell, empty):
                continue
            text, unit = without_unit(name_key(cell))
            if isinstance(cell, Exact) and "inf" not in cell:
                number = float(cell)
            elif pattern.fullmatch(text):
                number = float(text.translate(to_plain))
            else:
                words.add(cell)
                continue
            if spelling(repr(number)) not in empty:
                numbers[cell] = number / 100 if "%" in unit else number
                if number:  # 0 is the same in any unit
                    units[cell] = unit
        words.update(_in_other_units(units))
        values = np.array([np.nan if c in words else numbers.get(c, np.nan) for c in cells])
        return values, [k for k, cell in enumerate(cells) if cell in words] if words else []

    def advice(self, cell: str) -> str | None:
        """How to have `cell` read as a number, if a decimal mark would do it."""
        if not self.read([cell], ())[1] and not may_be_grouped(cell, "."):
            return None
        marks = [mark for mark in ".," if not Notation(mark, True).read([cell], ())[1]]
        example = {".": "1,234.5", ",": "1.234,5"}
        ways = (f"use {option('decimal', m)} if numbers are written as {example[m]}" for m in marks)
        return ", or ".join(ways) or None


def _plain_numbers(cells: Sequence[str], empty: Collection[str]) -> FloatArray | None:
    """The quick way to read a column, if `float` takes every cell and no number means "empty"."""
    if not _PLAIN.fullmatch("".join(cells)) or any(_PLAIN.fullmatch(w) for w in empty if w):
        return None
    filled = cells if all(cells) else [cell or "nan" for cell in cells]
    try:
        return np.fromiter(map(float, filled), float, len(cells))
    except ValueError:
        return None


def _in_other_units(units: Mapping[str, str]) -> list[str]:
    """The cells without the usual unit. A currency may be left out, but a percent sign may not."""
    has_percent = "%" in units.values()
    counts = Counter(unit for unit in units.values() if unit or has_percent)
    others = {unit for unit, _ in counts.most_common()[1:]}
    return [cell for cell, unit in units.items() if unit in others]


def may_be_grouped(cell: str, mark: str) -> bool:
    """Whether `mark` could group thousands here, as well as be the decimal mark."""
    return bool(re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}", without_unit(cell)[0]))


def shows_decimal_mark(cells: Iterable[str], mark: str) -> bool:
    """Whether some cell is a number only if `mark` is the decimal mark."""
    own, other = (Notation(m, True)._pattern() for m in (mark, _OTHER_MARK[mark]))
    texts = (without_unit(name_key(cell))[0] for cell in cells if "." in cell or "," in cell)
    return any(own.fullmatch(t) and not other.fullmatch(t) and t[-1].isdigit() for t in texts)
