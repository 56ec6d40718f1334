"""Dates and times: reading them from cells, and the features that they become."""

import contextlib
import re
from collections.abc import Collection, Iterable
from datetime import UTC, datetime, timedelta
from typing import Literal, TypeAlias

import numpy as np

from minidx.shapes import FloatArray

DateOrder: TypeAlias = Literal["dmy", "mdy", "ymd"]
DateKind: TypeAlias = Literal["date", "datetime", "time"]

EPOCH = datetime(1970, 1, 1)
_SERIAL_ZERO = -25569
"""Spreadsheets count days from 30 December 1899."""
_YEAR = 365.2425

_MONTHS = "january february march april may june july august september october november december"
_TIME = r"(?P<h>\d{1,2}):(?P<m>\d\d)(?::(?P<s>\d\d(?:[.,]\d+)?))? ?(?P<half>[ap])?(?(half)\.?m\.?)"
_CLOCK = re.compile(rf"(?:^|,? |t){_TIME}(?: ?(?:z|utc|gmt))?$")
_NUMERIC = re.compile(r"(\d{1,4})([-/.]) ?(\d{1,2})\2 ?(\d{1,4})\.?")
_NAMED = re.compile(
    r"(?:[a-z]{3,9},? )??(?:(?P<d>\d{1,2})(?:st|nd|rd|th|\.)?[-/ ])?(?P<month>[a-z]{3,9})\.?[-/ ]"
    r"(?(d)|(?:(?P<day>\d{1,2})(?:st|nd|rd|th)?,? )?)(?P<y>\d{4}|\d\d)"
)
_SERIAL = re.compile(r"\d{1,5}(?:[.,]\d+)?")
_ISO_START = re.compile(r"\d{4}-\d\d-\d\d|(?:19|20)\d{6}(?:$|t)")

FEATURES = {
    "date": ("trend", "season's sine", "season's cosine", "weekday"),
    "datetime": ("trend", "season's sine", "season's cosine", "weekday", "hour"),
    "time": ("hour",),
}
"""The inputs that each kind of column becomes."""


def width_of(kind: str) -> int:
    """The inputs that a number, date or time becomes, without its missing-value flag."""
    return len(FEATURES[kind]) if kind in FEATURES else 1


def _day(year: str, month: str | int, day: str | int) -> datetime:
    if len(year) not in (2, 4) or len(str(day)) > 2:
        raise ValueError(year)
    # POSIX's rule for a year of two digits.
    century = 0 if len(year) == 4 else 1900 if int(year) > 68 else 2000
    return datetime(century + int(year), int(month), int(day))


def _date(text: str, order: DateOrder | None) -> datetime:
    if found := _NUMERIC.fullmatch(text):
        first, _, second, third = found.groups()
        parts = dict(
            zip("ymd" if len(first) == 4 else order or "", (first, second, third), strict=True)
        )
        return _day(parts["y"], parts["m"], parts["d"])
    if found := re.fullmatch(r"(\d{4})-(\d\d)", text):
        return _day(found[1], found[2], 1)
    # "Jan 24" could be a day or a year.
    if (found := _NAMED.fullmatch(text)) and (found["d"] or found["day"] or len(found["y"]) == 4):
        (month,) = (
            k for k, name in enumerate(_MONTHS.split(), 1) if name.startswith(found["month"])
        )
        return _day(found["y"], month, found["d"] or found["day"] or 1)
    raise ValueError(text)


def days_of(cell: str, order: DateOrder | None, *, serials: bool = True) -> float | None:
    """The days since 1970, in UTC if the cell names a zone; for a time, the fraction of its day.
    `None` if the cell is neither. `serials` allows a spreadsheet's count of days."""
    text = cell.strip().lower().removesuffix(".0")
    try:
        if _ISO_START.match(text):
            with contextlib.suppress(ValueError):
                moment = datetime.fromisoformat(text.upper())
                moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
                return (moment - EPOCH) / timedelta(1)
        if _SERIAL.fullmatch(text):
            return float(text.replace(",", ".")) + _SERIAL_ZERO if serials else None
        hours = 0.0
        if clock := _CLOCK.search(text := " ".join(text.split())):
            hour, minute, second = int(clock["h"]), int(clock["m"]), clock["s"] or "0"
            if hour > (12 if clock["half"] else 24) or minute > 59:
                return None
            hour = hour % 12 + 12 * (clock["half"] == "p") if clock["half"] else hour
            hours = hour + minute / 60 + float(second.replace(",", ".")) / 3600
            if not (text := text[: clock.start()]):
                return hours / 24
        return (_date(text, order) - EPOCH).days + hours / 24
    except (ValueError, OverflowError):
        return None


def orders_of(cells: Iterable[str]) -> list[DateOrder] | None:
    """The likely orders in which all these dates can be read; `None` if no cell depends on one."""
    heads = {cell.strip().partition(" ")[0].rstrip(",") for cell in cells}
    short = [m for head in heads if (m := _NUMERIC.fullmatch(head)) and len(m[1]) < 3]
    if not short:
        return None
    every: tuple[DateOrder, ...] = ("dmy", "mdy", "ymd")
    valid = [o for o in every if all(days_of(m[0], o) is not None for m in short)]
    # Dates with points start with the day, and a two-digit year comes first only with hyphens.
    usual: Collection[str] = {".": ["dmy"], "/": ["dmy", "mdy"], "-": every}[short[0][2]]
    return [order for order in valid if order in usual] or valid


def features(days: FloatArray, kind: DateKind, origin: float) -> FloatArray:
    """A column for each of `FEATURES[kind]`."""
    angle = 2 * np.pi * days / _YEAR
    weekday = (np.floor(days) + EPOCH.weekday()) % 7
    every = (days - origin, np.sin(angle), np.cos(angle), weekday, days % 1 * 24)
    found = dict(zip(FEATURES["datetime"], every, strict=True))
    return np.column_stack([found[name] for name in FEATURES[kind]])


def explained(name: str, kind: DateKind, origin: float) -> list[str]:
    """What `features` gives, in words."""
    season = f"(2 pi d / {_YEAR}), with d the days from 1970-01-01 to {name}"
    every = (
        f"days from {shown(origin, 'date')} to {name}, with any fraction",
        f"sin{season}",
        f"cos{season}",
        f"weekday of {name}, from 0 for Monday to 6",
        f"hours from midnight to {name}, with any fraction",
    )
    found = dict(zip(FEATURES["datetime"], every, strict=True))
    return [found[feature] for feature in FEATURES[kind]]


def shown(days: float, kind: DateKind) -> str:
    text = (EPOCH + timedelta(seconds=round(days * 86400))).isoformat(" ")
    return {"date": text[:10], "datetime": text, "time": text[11:]}[kind]
