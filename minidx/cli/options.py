"""The arguments that several commands share, and the checks on them."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, TypeAlias, TypeVar

from typer import Argument, Option

from minidx.errors import ConfigError
from minidx.tables.reader import TableFormat

ConfigPath: TypeAlias = Annotated[
    Path, Argument(metavar="CONFIG", help="A run config, as `minidx init` writes.")
]
ModelPath: TypeAlias = Annotated[
    Path, Argument(metavar="MODEL", help="A model file from `minidx train`.")
]
TablePath: TypeAlias = Annotated[
    Path,
    Argument(
        metavar="TABLE",
        help="A CSV or TSV file (plain or gzipped), a Parquet file, a spreadsheet, or - for "
        "standard input.",
    ),
]
Backend: TypeAlias = Annotated[
    str, Option(metavar="NAME", help="The back end: auto, native, numpy or cuda.")
]

Separator: TypeAlias = Annotated[
    str | None,
    Option(metavar="CHAR", help="The cell separator. A comma, semicolon, tab or bar is detected."),
]
Decimal: TypeAlias = Annotated[
    Literal[".", ","] | None,
    Option(help="The decimal mark, if it can't be detected."),
]
TextEncoding: TypeAlias = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The table's text encoding, if it is not UTF-8, UTF-16 or cp1252.",
    ),
]
Missing: TypeAlias = Annotated[
    list[str] | None,
    Option(metavar="WORD", help="Also read this word as a missing value. Repeatable."),
]
DateOrder: TypeAlias = Annotated[
    Literal["dmy", "mdy", "ymd"] | None,
    Option(help="The order of day, month and year, if it can't be detected."),
]
Sheet: TypeAlias = Annotated[
    str | None,
    Option(
        metavar="NAME", help="The sheet of a spreadsheet. By default it is the first that fits."
    ),
]
Interval: TypeAlias = Annotated[
    float | None,
    Option(
        metavar="COVERAGE",
        help="Use prediction intervals with this coverage, such as 0.9. For regression only.",
    ),
]


def table_format(
    base: TableFormat,
    separator: Separator,
    decimal: Decimal,
    encoding: TextEncoding,
    missing: Missing,
    date_order: DateOrder,
    sheet: Sheet,
    not_missing: Sequence[str] = (),
) -> TableFormat:
    """`base`, changed by the options that were given."""
    words = dict.fromkeys((*base.missing, *(missing or ())))
    return dataclasses.replace(
        base,
        separator="\t" if separator == r"\t" else separator or base.separator,
        decimal=decimal or base.decimal,
        encoding=(encoding or base.encoding).lower(),
        missing=tuple(
            word for word in words if word.casefold() not in map(str.casefold, not_missing)
        ),
        date_order=date_order or base.date_order,
        sheet=sheet or base.sheet,
    )


def check_outputs(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    """Raise, before any work, if a path can't be written or would overwrite another of them."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        place = path.resolve()
        if place in taken:
            raise ConfigError(f"{path} is named twice, and writing it would destroy it")
        if place.exists() and not place.is_file():
            raise ConfigError(f"can't write {path}: it is a folder or a device, not a file")
        if not place.parent.is_dir():
            raise ConfigError(f"can't write {path}: there is no folder {path.parent}")
        if not os.access(place.parent, os.W_OK):
            raise ConfigError(f"can't write {path}: its folder is read-only")
        taken.add(place)


Sizes = Annotated[
    list[str] | None, Option(metavar="AXIS=N", help="The size of an ONNX file's dynamic axis.")
]
Constants = Annotated[
    list[str] | None, Option(metavar="INPUT=X", help="A fixed value for an ONNX file's input.")
]
N = TypeVar("N", int, float)


def named_numbers(options: list[str] | None, kind: type[N]) -> dict[str, N]:
    pairs = (option.rpartition("=") for option in options or ())
    try:
        return {name: kind(number) for name, _, number in pairs}
    except ValueError:
        raise ConfigError(
            f"write a name, = and a number, as in sequence=576, not {options}"
        ) from None
