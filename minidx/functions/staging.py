"""The fast path for loops written in Python: reusable buffers, bound to a program.

A call's *form* is the nesting, shapes and dtypes of its arguments. Once a form has passed the full
checks, later calls of that form only have their values checked.
"""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minidx.compiler.storage import aligned_zeros
from minidx.config import Config
from minidx.functions.arrays import ArraySpec
from minidx.functions.rows import Rows
from minidx.functions.traced import Call, Traced
from minidx.gradients import Gradients
from minidx.shapes import Array

_MOST_FORMS = 8
_NUMBERS = (float, int, np.floating, np.integer)

_Bounds: TypeAlias = tuple[float, float, float] | None
"""The lowest and the highest valid value, and the least that an array's maximum may be."""


class Stage(NamedTuple):
    """A call with a buffer for each argument. It may run if `checks` hold once they are filled."""

    call: Call
    rows: int
    buffers: list[tuple[Array, _Bounds]]
    checks: tuple[Callable[[], bool], ...]


def form_of(values: tuple[Any, ...], arrays: list[Any], shared: list[Any]) -> list[Any]:
    """Also collects the arrays, and the numbers and the containers' buffers."""
    form: list[Any] = []
    for value in values:
        if (kind := type(value)) is np.ndarray:
            arrays.append(value)
            form += value.shape, value.dtype
        elif value is None or kind is bool or kind is str:
            form.append(value)
        elif kind is tuple:
            form.append((*form_of(value, arrays, shared),) if value else ())
        elif isinstance(value, Config):
            form.append(value)
        elif isinstance(value, _NUMBERS):
            shared.append(value)
            form.append(float)
        elif isinstance(value, Gradients) and value._layout:
            shared.append(value._flat)
            form.append(value._layout)
        else:
            form.append(kind)
    return form


def _is_plain(rows: Rows, shared: list[Any], arrays: list[Array], others: list[Any]) -> bool:
    """Whether the reader took these values as they are, and has only bounds to check."""
    if len(arrays) != len(rows.arrays) or len(others) != len(shared):
        return False
    return all(
        a.size == math.prod(rows.arrays[name].shape)
        and a.dtype.kind in "biuf"
        and spec.plain_bounds(a.dtype)
        for a, (name, spec) in zip(arrays, rows.specs.items(), strict=True)
    ) and all(
        given is getattr(own, "_flat", None) or not (np.ndim(given) or isinstance(own, Gradients))
        for given, own in zip(others, shared, strict=True)
    )


def take_stage(
    stages: dict[Hashable, list[Stage]],
    traced: Traced,
    rows: Rows,
    shared: list[Any],
    given: tuple[object, ...] | None,
) -> tuple[Stage, list[Stage]]:
    """A stage for one thread, and the list of idle ones to return it to."""
    arrays, others = list[Any](), list[Any]()
    key: Hashable = (*form_of(given or (), arrays, others),)
    if not (is_fast := given is not None and _is_plain(rows, shared, arrays, others)):
        key, arrays = (traced, len(rows), rows.is_single), [*rows.arrays.values()]
    if key not in stages and len(stages) >= _MOST_FORMS:
        stages.pop([*stages][0], None)  # noqa: RUF015  # a copy, since other threads may add
    idle = stages.setdefault(key, [])
    with suppress(IndexError):
        while (stage := idle.pop()).call.traced is not traced:
            pass  # it is from before the function was traced again
        return stage, idle
    feeds = {n: aligned_zeros((len(rows), *s.shape), s.dtype) for n, s in rows.specs.items()}
    call, placement = Call(traced, feeds, len(rows), is_single=rows.is_single), traced.placement
    inputs = [feed.reshape(a.shape) for feed, a in zip(feeds.values(), arrays, strict=True)]
    inputs += [buffer for buffer, _ in call.inputs]
    finite = ArraySpec.finite("", (), placement.dtype)
    specs = [spec if rows.finite or spec.is_index else None for spec in rows.specs.values()]
    specs += [finite if layout else None for _, layout in call.inputs]
    bounds, unbounded = list[_Bounds]([None] * len(inputs)), []
    for k, (spec, array) in enumerate(zip(specs, arrays + others, strict=True) if is_fast else ()):
        if not (spec and array.size and (plain := spec.plain_bounds(array.dtype))):
            continue
        if (
            plain == (finite.low, finite.high)
            and array.dtype == spec.dtype
            and placement.backend.name == "native"
        ):
            unbounded.append(inputs[k])  # one native call checks all of these, and sooner
        else:
            bounds[k] = (*plain, spec.least_peak)
    checks = [placement.backend.backup(unbounded).is_finite] if unbounded else []
    return Stage(
        call, len(rows), [*zip(inputs, bounds, strict=True)], (*traced.assumptions, *checks)
    ), idle
