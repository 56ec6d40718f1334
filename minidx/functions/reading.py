"""The arguments of a user's function: what each may be, and how errors point to the user's code."""

import inspect
import linecache
import numbers
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from minidx.errors import ConfigError, DataError, MinidxError
from minidx.functions.arguments import Arguments, Fed
from minidx.functions.arrays import ArraySpec, as_numbers, check_columns
from minidx.functions.function import Function
from minidx.functions.rows import Rows
from minidx.gradients import Gradients
from minidx.shapes import Array

_LIBRARIES = {"minidx", "numpy", *sys.stdlib_module_names} - {"__main__"}


@contextmanager
def showing_the_line() -> Iterator[None]:
    """Add the last line of the user's code to an error's message."""
    try:
        yield
    except MinidxError as error:
        outer = reversed([*traceback.walk_stack(inspect.currentframe())])
        for frame, number in [*outer, *traceback.walk_tb(error.__traceback__)]:
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
                path = frame.f_code.co_filename
                line = linecache.getline(path, number, frame.f_globals).strip()
                error._where = f"\n  at {path}, line {number}: {line}".removesuffix(": ")
        raise


def _names(f: Callable[..., object], count: int, keywords: tuple[str, ...]) -> list[str]:
    """A name for each value of a call, for messages."""
    try:
        declared = inspect.signature(f).parameters.values()
    except (TypeError, ValueError):
        declared = {}.values()
    names = [p.name for p in declared if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"argument {k}" for k in range(len(names), count)]
    return [*names[: count - len(keywords)], *keywords]


def _checked(arrays: dict[str, tuple[str, Array, object]], label: str, value: object) -> object:
    """Also collects each array, with its label and as it was given, under its feed's name."""
    if value is None or isinstance(value, str | Gradients):
        return value
    if isinstance(value, tuple):
        return tuple(_checked(arrays, f"{label}[{k}]", member) for k, member in enumerate(value))
    if not isinstance(value, numbers.Real | list) and not hasattr(value, "shape"):
        raise ConfigError(
            f"{label} is a {type(value).__name__}, but a compiled function takes arrays, numbers, "
            "containers, bools, strings, None, and tuples of these; close over anything else"
        )
    if not (array := as_numbers(label, value)).ndim:
        return bool(array) if array.dtype == bool else float(array)
    if not array.size:
        raise DataError(f"{label} is empty")
    first, other, _ = next(iter(arrays.values()), (label, array, value))
    if len(other) != len(array):
        raise DataError(
            f"{first} has {len(other)} rows but {label} has {len(array)}; the first axis of every "
            "array is the rows, so close over an array that all rows share"
        )
    arrays[name := f"feed {len(arrays)}"] = label, array, value
    return Fed(name, array.shape[1:], "int32" if array.dtype.kind in "iu" else "float")


def read(
    function: Function, f: Callable[..., object], keywords: tuple[str, ...], *values: object
) -> Arguments:
    """The last of `values` are passed to `f` under the names `keywords`."""
    arrays, specs = dict[str, tuple[str, Array, object]](), dict[str, ArraySpec]()
    labelled = zip(_names(f, len(values), keywords), values, strict=True)
    given = (keywords, *(_checked(arrays, *pair) for pair in labelled))
    traced = function.traced(Arguments(Rows({}, {}), given).split()[0])
    for name, (label, array, value) in arrays.items():
        check_columns(traced.tracer.columns.get(name), value)
        specs[name] = ArraySpec.finite(name, array.shape[1:], traced.placement.dtype)
        if array.dtype.kind in "iu":
            most = np.full(array.shape[1:], np.inf)
            specs[name] = traced.index_specs.get(name) or ArraySpec.indices(name, -most, most)
            replace(specs[name], name=label).check(array)
    rows = Rows(specs, {name: array for name, (_, array, _) in arrays.items()}, finite=False)
    return Arguments(rows, given)
