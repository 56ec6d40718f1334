"""The arguments that several commands share, and the checks on them."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from typer import Argument, Option

from minidx.errors import ConfigError
from minidx.tables.reader import DEFAULT_FORMAT, TableFormat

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

Interval: TypeAlias = Annotated[
    float | None,
    Option(
        metavar="COVERAGE",
        help="Use prediction intervals with this coverage, such as 0.9. For regression only.",
    ),
]
Sizes: TypeAlias = Annotated[
    list[str] | None, Option(metavar="AXIS=N", help="The size of an ONNX file's dynamic axis.")
]
Constants: TypeAlias = Annotated[
    list[str] | None, Option(metavar="INPUT=X", help="A fixed value for an ONNX file's input.")
]
N = TypeVar("N", int, float)


@dataclasses.dataclass(frozen=True)
class FormatOptions:
    """The options of every command that reads a table."""

    separator: Annotated[
        str | None,
        Option(
            metavar="CHAR", help="The cell separator. A comma, semicolon, tab or bar is detected."
        ),
    ] = None
    decimal: Annotated[
        Literal[".", ","] | None, Option(help="The decimal mark, if it can't be detected.")
    ] = None
    encoding: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The table's text encoding, if it is not UTF-8, UTF-16 or cp1252."
        ),
    ] = None
    missing: Annotated[
        list[str] | None,
        Option(metavar="WORD", help="Also read this word as a missing value. Repeatable."),
    ] = None
    date_order: Annotated[
        Literal["dmy", "mdy", "ymd"] | None,
        Option(help="The order of day, month and year, if it can't be detected."),
    ] = None
    sheet: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The sheet of a spreadsheet. By default it is the first that fits."
        ),
    ] = None

    def table_format(
        self, base: TableFormat = DEFAULT_FORMAT, not_missing: Sequence[str] = ()
    ) -> TableFormat:
        """`base`, changed by the options that were given."""
        words = dict.fromkeys((*base.missing, *(self.missing or ())))
        kept = {word.casefold() for word in not_missing}
        return TableFormat(
            separator="\t" if self.separator == r"\t" else self.separator or base.separator,
            decimal=self.decimal or base.decimal,
            encoding=(self.encoding or base.encoding).lower(),
            missing=tuple(word for word in words if word.casefold() not in kept),
            date_order=self.date_order or base.date_order,
            sheet=self.sheet or base.sheet,
        )


def reads_table(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command an option for each field of its `form`. Typer has no groups of options."""
    shared = inspect.signature(FormatOptions).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "form"]

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        form = FormatOptions(**{name: arguments.pop(name) for name in shared})
        command(**arguments, form=form)

    vars(with_options)["__signature__"] = inspect.Signature([*own, *shared.values()])
    return with_options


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


def named_numbers(options: list[str] | None, kind: type[N]) -> dict[str, N]:
    pairs = (option.rpartition("=") for option in options or ())
    try:
        return {name: kind(number) for name, _, number in pairs}
    except ValueError:
        raise ConfigError(
            f"write a name, = and a number, as in sequence=576, not {options}"
        ) from None
