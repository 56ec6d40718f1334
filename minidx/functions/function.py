"""`Function`: a body that works on tensors, called on arrays."""

import operator
import threading
from collections.abc import Callable, Hashable
from typing import Any

from minidx.compiler import tracer
from minidx.functions.arguments import Arguments, Template
from minidx.functions.rows import Rows
from minidx.functions.staging import Stage, form_of, take_stage
from minidx.functions.traced import Call, Traced

# For larger batches, a copy would cost more than the checks and the binding that it saves. A
# function with effects is a step of a loop, whose binding costs more.
_MOST_STAGED_BYTES, _MOST_STAGED_BYTES_OF_A_STEP = 1 << 17, 1 << 24

_tracing = tracer.active.get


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
        self._stages: dict[Hashable, list[Stage]] = {}
        self.lock = threading.RLock()

    def call(self, *values: Any) -> Any:
        if _tracing():
            return self.body(*values)
        arrays: list[Any] = []
        shared: list[Any] = []
        try:
            idle = self._stages[*form_of(values, arrays, shared)]
            call, rows, buffers, checks = stage = idle.pop()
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
                if not checks or all(map(operator.call, checks)):
                    call.run(0, rows, 0)
                    return call.results()
        finally:
            idle.append(stage)
        return self.run(self._read(*values), values)

    def traced(self, template: Template) -> Traced:
        """The function for this template. It is traced again if what it assumed has changed."""
        if (traced := self.traces.get(template)) is None or not traced.is_current():
            with self.lock:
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
        stage, idle = take_stage(self._stages, traced, rows, shared, given)
        try:
            for (buffer, _), array in zip(stage.buffers, rows.arrays.values(), strict=False):
                buffer[...] = array[:].reshape(buffer.shape)
            stage.call.given(shared).run(0, count, 0)
            return stage.call.results()
        finally:
            idle.append(stage)


def _run_in_place(traced: Traced, rows: Rows, shared: list[Any]) -> Any:
    """Read the user's arrays where they are, in pieces if the rows are independent."""
    memory = results = traced.executable.empty_results(len(rows))
    for piece in rows.pieces(traced.executable.rows_a_call(rows)):
        count = piece.stop - piece.start
        call = Call(traced, rows.ready(piece) | {n: a[piece] for n, a in results.items()}, count)
        call.given(shared).run(0, count, 0)
        memory = call.memory | results
    return traced.find(memory, lambda array: lambda: array[0, ...] if rows.is_single else array)()
