"""`Function`: a body that works on tensors, called on arrays.

A call's *form* is the nesting, shapes and dtypes of its arguments. Once a form has passed the full
checks, later calls of that form only have their values checked, and reuse its bound buffers.
"""

import math
import operator
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minidx.compiler import tracer
from minidx.compiler.storage import aligned_zeros
from minidx.config import Config
from minidx.functions.arguments import Arguments, Template
from minidx.functions.arrays import ArraySpec
from minidx.functions.rows import Rows
from minidx.functions.traced import Call, Traced
from minidx.gradients import Gradients
from minidx.shapes import Array

_MOST_FORMS = 8
# For larger batches, a copy would cost more than the checks and the binding that it saves. A
# function with effects is a step of a loop, whose binding costs more.
_MOST_STAGED_BYTES, _MOST_STAGED_BYTES_OF_A_STEP = 1 << 17, 1 << 24

_Bounds: TypeAlias = tuple[float, float, float] | None
"""The lowest and the highest valid value, and the least that an array's maximum may be."""

_NUMBERS = (float, int, np.floating, np.integer)
_tracing = tracer.active.get


class _Stage(NamedTuple):
    """A call with buffers for its arguments. A thread takes it from a list of idle ones."""

    call: Call
    rows: int
    buffers: list[tuple[Array, _Bounds]]
    assumptions: tuple[Callable[[], bool], ...]


def _form(values: tuple[Any, ...], arrays: list[Any], shared: list[Any]) -> list[Any]:
    """Also collects the arrays, and the numbers and the containers' buffers."""
    form: list[Any] = []
    for value in values:
        if (kind := type(value)) is np.ndarray:
            arrays.append(value)
            form += value.shape, value.dtype
        elif value is None or kind is bool or kind is str:
            form.append(value)
        elif kind is tuple:
            form.append((*_form(value, arrays, shared),) if value else ())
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


def _bounds(spec: ArraySpec, given: Array, finite: bool) -> _Bounds:
    """Raises `LookupError` if such an array always needs the full checks."""
    if given.dtype.kind not in "biuf" or not (plain := spec.plain_bounds(given.dtype)):
        raise LookupError
    return (*plain, spec.least_peak) if given.size and (finite or spec.is_index) else None


def _without_rows(*values: object) -> Arguments:
    return Arguments(Rows({}, {}), values)


class Function:
    """`read` checks the values of a call, and gives the `Arguments` of `body`.

    While another function is traced, `call` runs `body` as a part of that.
    """

    def __init__(
        self,
        body: Callable[..., Any],
        read: Callable[..., Arguments] | None = None,
        new_tracer: Callable[[], tracer.Tracer] = tracer.Tracer,
    ) -> None:
        self.body, self._read, self._new_tracer = body, read or _without_rows, new_tracer
        self.traces: dict[Template, Traced] = {}
        self._stages: dict[Hashable, list[_Stage]] = {}
        self.lock = threading.RLock()

    def call(self, *values: Any) -> Any:
        if _tracing():
            return self.body(*values)
        arrays: list[Any] = []
        shared: list[Any] = []
        try:
            idle = self._stages[*_form(values, arrays, shared)]
            call, rows, buffers, assumptions = stage = idle.pop()
        except (KeyError, IndexError):
            stage = None
        if stage is None:
            return self.run(self._read(*values), values)
        try:
            for value, (buffer, bounds) in zip(arrays + shared, buffers):  # noqa: B905  # as long
                if bounds:
                    # `extremes`, inlined: calling it would double the time.
                    least, most = value.item(value.argmin()), value.item(value.argmax())
                    if not (bounds[0] <= least and bounds[2] <= most <= bounds[1]):
                        break
                buffer[...] = value
            else:
                if not assumptions or all(map(operator.call, assumptions)):
                    call.run(0, rows, 0)
                    return call.results()
        finally:
            idle.append(stage)
        return self.run(self._read(*values), values)

    def traced(self, template: Template) -> Traced:
        """The function for this template. It is traced again if what it assumed has changed."""
        if (traced := self.traces.get(template)) is None or not traced.is_current():
            with self.lock:
                if traced:
                    self._stages = {}
                traced = Traced(self.body, template, self._new_tracer(), self.lock)
                self.traces[template] = traced
        return traced

    def dry_run(self, template: Template) -> tracer.Tracer:
        """Trace it to see what it touches, or what it raises, even if statistics are unset."""
        (dry := self._new_tracer()).is_dry = True
        return Traced(self.body, template, dry, self.lock).tracer

    def run(self, arguments: Arguments, given: tuple[object, ...] | None = None) -> Any:
        """A call on checked arguments. If they were read from `given`, that form becomes known."""
        (template, shared), rows = arguments.split(), arguments.rows
        traced, count = self.traced(template), len(rows)
        size = count * max(rows.row_bytes, traced.result_bytes)
        most = _MOST_STAGED_BYTES_OF_A_STEP if traced.effects else _MOST_STAGED_BYTES
        if not 0 < count <= traced.executable.rows_a_call(rows) or (count > 1 and size > most):
            return _run_in_place(traced, rows, shared)
        stage, idle = self._stage(traced, rows, shared, given)
        try:
            for (buffer, _), array in zip(stage.buffers, rows.arrays.values(), strict=False):
                buffer[...] = array[:].reshape(buffer.shape)
            stage.call.given(shared).run(0, count, 0)
            return stage.call.results()
        finally:
            idle.append(stage)

    def _stage(
        self, traced: Traced, rows: Rows, shared: list[Any], given: tuple[object, ...] | None
    ) -> tuple[_Stage, list[_Stage]]:
        arrays: list[Any] = []
        others: list[Any] = []
        key = (*_form(given or (), arrays, others),)
        own = [value._flat if getattr(value, "_layout", None) else value for value in shared]
        try:
            sizes = [array.size for array in arrays], len(others)
            if (
                sizes != ([math.prod(a.shape) for a in rows.arrays.values()], len(own))
                or given is None
            ):
                raise LookupError
            if any(a is not b for a, b in zip(others, own, strict=True) if np.ndim(a)):
                raise LookupError
            pairs = zip(rows.specs.values(), arrays, strict=True)
            bounds = [_bounds(spec, array, rows.finite) for spec, array in pairs]
            finite = ArraySpec.finite("", (), traced.placement.dtype)
            bounds += [_bounds(finite, a, True) if np.ndim(a) else None for a in others]
        except LookupError:
            key, arrays = (traced, len(rows), rows.is_single), [*rows.arrays.values()]
            bounds = [None] * (len(arrays) + len(own))
        if key not in (stages := self._stages) and len(stages) >= _MOST_FORMS:
            stages.pop([*stages][0], None)  # noqa: RUF015  # a copy, since other threads may add
        idle = stages.setdefault(key, [])
        try:
            return idle.pop(), idle
        except IndexError:
            feeds = {
                n: aligned_zeros((len(rows), *s.shape), s.dtype) for n, s in rows.specs.items()
            }
        call = Call(traced, feeds, len(rows), is_single=rows.is_single)
        buffers = [b.reshape(a.shape) for b, a in zip(feeds.values(), arrays, strict=True)]
        buffers += [buffer for buffer, _ in call.inputs]
        return _Stage(
            call, len(rows), [*zip(buffers, bounds, strict=True)], traced.assumptions
        ), idle


def _run_in_place(traced: Traced, rows: Rows, shared: list[Any]) -> Any:
    """Read the user's arrays where they are, in pieces if the rows are independent."""
    memory = results = traced.executable.empty_results(len(rows))
    for piece in rows.pieces(traced.executable.rows_a_call(rows)):
        count = piece.stop - piece.start
        call = Call(traced, rows.ready(piece) | {n: a[piece] for n, a in results.items()}, count)
        call.given(shared).run(0, count, 0)
        memory = call.memory | results
    return traced.find(memory, lambda array: lambda: array[0, ...] if rows.is_single else array)()
