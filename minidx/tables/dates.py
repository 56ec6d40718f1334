"""Dates and times: reading them from cells, and the features that they become."""

import contextlib
import math
import re
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal, TypeAlias

import numpy as np

from minidx.shapes import FloatArray
from minidx.shapes.nested import T

DateOrder: TypeAlias = Literal["dmy", "mdy", "ymd"]
Zone: TypeAlias = Literal["none", "utc", "offset"]
DateKind: TypeAlias = Literal["date", "datetime", "time"]

EPOCH = datetime(1970, 1, 1)
_SERIAL_ZERO = -25569
"""Spreadsheets count days from 30 December 1899."""
YEAR = 365.2425
SECONDS_A_DAY = 86400

_MONTHS = "january february march april may june july august september october november december"
_TIME = r"(?P<h>\d{1,2}):(?P<m>\d\d)(?::(?P<s>\d\d(?:[.,]\d+)?))? ?(?P<half>[ap])?(?(half)\.?m\.?)"
_CLOCK = re.compile(
    rf"(?:^|,? |t){_TIME}(?: ?(?:z|utc|gmt))?(?: ?(?P<zone>[+-]\d\d):?(?P<zm>\d\d))?$"
)
_NUMERIC = re.compile(r"(\d{1,4})([-/.]) ?(\d{1,2})\2 ?(\d{1,4})\.?")
_NAMED = re.compile(
    r"(?:[a-z]{3,9},? )??(?:(?P<d>\d{1,2})(?:st|nd|rd|th|\.)?[-/ ])?(?P<month>[a-z]{3,9})\.?[-/ ]"
    r"(?(d)|(?:(?P<day>\d{1,2})(?:st|nd|rd|th)?,? )?)(?P<y>\d{4}|\d\d)"
)
_SERIAL = re.compile(r"\d{1,5}(?:[.,]\d+)?")
_ISO_START = re.compile(r"\d{4}-\d\d-\d\d|(?:19|20)\d{6}(?:$|t)")
_ZONE = re.compile(
    r":\d\d(?:[.,]\d+)? ?(?:[ap]m ?)?(?:(?:utc|gmt)?[+-](\d\d(?::?\d\d)?)|z|utc|gmt)$", re.I
)
_AMOUNT = r"(\d+(?:\.\d+)?)"
_DURATIONS = (
    re.compile(rf"()(?:(-?\d+) days?,? \+?)?(\d+):(\d\d):{_AMOUNT}"),
    re.compile(rf"(-)?p(?=.*\d)(?:(\d+)d)?(?:t(?:(\d+)h)?(?:(\d+)m)?(?:{_AMOUNT}s)?)?"),
)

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
        letters = "ymd" if len(first) == 4 else order
        if letters is None:
            raise ValueError(text)
        parts = dict(zip(letters, (first, second, third), strict=True))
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


def _hours(clock: re.Match[str]) -> float:
    """Since midnight, in UTC if the time has a zone."""
    hour, minute, second = int(clock["h"]), int(clock["m"]), clock["s"] or "0"
    if hour > (12 if clock["half"] else 24) or minute > 59:
        raise ValueError(clock[0])
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"] == "p" else 0)
    hours = hour + minute / 60 + float(second.replace(",", ".")) / 3600
    if zone := clock["zone"]:
        hours -= int(zone) + int(zone[0] + clock["zm"]) / 60
    return hours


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
        hours, text = 0.0, " ".join(text.split())
        if clock := _CLOCK.search(text):
            hours, text = _hours(clock), text[: clock.start()]
            if not text:
                return (hours % 24 if clock["zone"] else hours) / 24
        return (_date(text, order) - EPOCH).days + hours / 24
    except (ValueError, OverflowError):
        return None


def zone_of(cell: str) -> Zone:
    if not (found := _ZONE.search(cell.strip())):
        return "none"
    return "offset" if (found[1] or "").strip("0:") else "utc"


def seconds_of(cell: str) -> float | None:
    """Of a duration such as 26:30:00, "1 days 02:30:00" or P1DT2H30M."""
    for found in filter(None, (form.fullmatch(cell.strip().lower()) for form in _DURATIONS)):
        sign, *parts = found.groups()
        units = (SECONDS_A_DAY, 3600, 60, 1)
        total = sum(float(n or 0) * unit for n, unit in zip(parts, units, strict=True))
        return -total if sign else total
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


def of_kind(every: Sequence[T], kind: str) -> list[T]:
    """From something for each feature of a datetime, those for the features of `kind`."""
    return [
        x for x, name in zip(every, FEATURES["datetime"], strict=True) if name in FEATURES[kind]
    ]


def features(days: FloatArray, kind: DateKind, origin: float) -> FloatArray:
    """A column for each of `FEATURES[kind]`."""
    angle = 2 * np.pi * days / YEAR
    weekday = (np.floor(days) + EPOCH.weekday()) % 7
    every = (days - origin, np.sin(angle), np.cos(angle), weekday, days % 1 * 24)
    return np.column_stack(of_kind(every, kind))


def explained(name: str, kind: DateKind, origin: float) -> list[str]:
    """What `features` gives, in words."""
    season = f"(2 pi d / {YEAR}), with d the days from 1970-01-01 to {name}"
    every = (
        f"days from {shown(origin, 'date')} to {name}, with any fraction",
        f"sin{season}",
        f"cos{season}",
        f"weekday of {name}, from 0 for Monday to 6",
        f"hours from midnight to {name}, with any fraction",
    )
    return of_kind(every, kind)


def shown(days: float, kind: DateKind) -> str:
    text = str(np.datetime64(math.floor(days * SECONDS_A_DAY + 0.01), "s")).replace("T", " ")
    return {"date": text[:10], "datetime": text, "time": text[11:]}[kind]
