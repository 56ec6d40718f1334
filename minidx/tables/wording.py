"""Messages about the data: how they are reported, and how they name options and quote cells."""

import enum
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

Report: TypeAlias = Callable[[str], None]
"""Receives each message about the data, as one line."""


class Alert(str):
    """A reported line that the user should not miss. The estimators issue it as a warning."""


class Caller(enum.IntEnum):
    """The interface that the user called. Each has its own way to set an option."""

    COMMAND = 0
    FUNCTION = 1
    ESTIMATOR = 2


_CALLER = ContextVar("caller", default=Caller.FUNCTION)

# In the order of `Caller`. The estimators have no such options, so their user changes the data.
# They read no files, and make their own config and model, so some entries never arise for them.
_OPTIONS = {
    "separator": ("--separator", "TableFormat(separator=...)"),
    "encoding": ("--encoding {}", 'TableFormat(encoding="{}")'),
    "decimal": ("--decimal {}", 'TableFormat(decimal="{}")', "a numeric dtype"),
    "date_order": ("--date-order {}", 'TableFormat(date_order="{}")', "a datetime dtype"),
    "missing": ("--missing", "TableFormat(missing=...)", "NaN"),
    "not missing": ("--not-missing", "TableFormat(missing=...)", "another spelling"),
    "category": ("--category", "categories=", "the dtype category"),
    "ignore": ("--ignore", "ignore=", "DataFrame.drop"),
    "classification": ("--category", "categories=", "TableClassifier"),
    "regression": ("--number", "numbers=", "TableRegressor"),
    "sheet": ("--sheet", "TableFormat(sheet=...)"),
    "random_split": ("--random-split", "random_split=True", "shuffling the rows"),
    "group": ("--group", "group=", "fit(groups=...)"),
    "init": ("init", "suggest"),
    "train": ("`minidx train`", "minidx.tables.train"),
}


@contextmanager
def called_from(caller: Caller) -> Iterator[None]:
    token = _CALLER.set(caller)
    try:
        yield
    finally:
        _CALLER.reset(token)


def option(name: str, *values: str) -> str:
    """An option as the current caller writes it, with any `values` as alternatives."""
    form = _OPTIONS[name][: _CALLER.get() + 1][-1]
    return " or ".join(dict.fromkeys(map(form.format, values))) or form


def to_stderr(line: str) -> None:
    print(line, file=sys.stderr)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def quoted(text: str) -> str:
    """Users' text for a message: short, and on one line."""
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def listed(texts: Iterable[str], most: int = 5) -> str:
    texts = list(texts)
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(map(quoted, texts[:most])) + more
