"""The fast path for training loops written in Python: reusable buffers, bound to a program.

A batch's *form* is its nesting, shapes and dtypes. Once a form has passed the full checks, later
batches of that form only have their values checked.
"""

import math
import secrets
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from minidx.compiler.graph.program import LOSSES, PER_STEP
from minidx.compiler.storage import aligned_zeros
from minidx.config.rules import WHOLE
from minidx.models.dataset import LIGHT, Rows
from minidx.models.engine import Compiled, Engine
from minidx.models.objective import GRADS, SAMPLE_WEIGHT
from minidx.shapes import Array, NestedShape
from minidx.shapes.nested import nested_as

T = TypeVar("T")

_MOST_FORMS = 8


class _Feed(NamedTuple):
    """An input buffer, shaped like the user's array. `bounds` are the lowest and highest valid
    value, and the least that the array's maximum may be."""

    buffer: Array
    bounds: tuple[float, float, float] | None


class Stage(NamedTuple, Generic[T]):
    """A `call` bound to `feeds`. A thread uses it exclusively, and then returns it to `idle`."""

    call: T
    feeds: list[_Feed]
    idle: list["Stage[T]"]


def _form(values: tuple[object, ...], arrays: list[Any]) -> list[Any]:
    """The types, shapes and dtypes in `values`. Also collects the arrays in `arrays`."""
    form: list[Any] = []
    for value in values:
        if type(value) is np.ndarray:
            arrays.append(value)
            form += value.shape, value.dtype
        else:
            form.append((*_form(value, arrays),) if type(value) is tuple else type(value))
    return form


class Staging(Generic[T]):
    """A cache of stages. Batches larger than `most_bytes` are read in place, and not cached."""

    def __init__(self, engine: Engine, most_bytes: float = math.inf) -> None:
        self._engine, self._most_bytes = engine, most_bytes
        self._has_moments = bool(engine.traced.inference.trace.moments)
        self._cached: dict[Hashable, list[Stage[T]]] = {}
        self._idle: dict[Hashable, list[Stage[T]]] = {}

    def cached(self, purpose: Hashable, given: tuple[object, ...]) -> Stage[T] | None:
        """A stage that holds the user's arrays, if they are valid and of a known form."""
        arrays: list[Array] = []
        try:
            stage = self._cached[purpose, *_form(given, arrays)].pop()
        except (KeyError, IndexError):
            return None
        for array, (buffer, bounds) in zip(arrays, stage.feeds):  # noqa: B905  # same length
            if bounds:
                # `extremes`, inlined: calling it would double the time.
                least, most = array.item(array.argmin()), array.item(array.argmax())
                if not (bounds[0] <= least and bounds[2] <= most <= bounds[1]):
                    break
            buffer[...] = array
        else:
            if not (self._has_moments and self._engine.unset_statistic()):
                return stage
        stage.idle.append(stage)
        return None

    def checked(
        self,
        purpose: Hashable,
        given: tuple[object, ...],
        rows: Rows,
        bind: Callable[[Mapping[str, Array]], T],
        *,
        finite: bool = True,
    ) -> Stage[T]:
        """A stage that holds `rows`, which are `given` after the full checks."""
        if len(rows) * rows.row_bytes > self._most_bytes:
            return Stage(bind(rows.ready()), [], [])
        arrays: list[Array] = []
        key = (purpose, *_form(given, arrays))
        bounds = self._bounds(rows, arrays, finite)
        if bounds is None:
            key = (purpose, rows.is_single, *(array.shape for array in rows.arrays.values()))
            key, arrays = (*key, getattr(rows, "objective", None)), [*rows.arrays.values()]
        known = self._idle if bounds is None else self._cached
        if key not in known and len(known) >= _MOST_FORMS:
            known.pop([*known][0], None)  # noqa: RUF015  # a copy, since other threads may add
        idle = known.setdefault(key, [])
        try:
            stage = idle.pop()
        except IndexError:
            memory = {
                n: aligned_zeros((len(rows), *s.shape), s.dtype) for n, s in rows.specs.items()
            }
            buffers = (b.reshape(a.shape) for b, a in zip(memory.values(), arrays, strict=True))
            stage = Stage(
                bind(memory), [*map(_Feed, buffers, bounds or [None] * len(arrays))], idle
            )
        for (buffer, _), array in zip(stage.feeds, rows.arrays.values(), strict=True):
            buffer[...] = array.reshape(buffer.shape)
        return stage

    @staticmethod
    def _bounds(
        rows: Rows, arrays: list[Array], finite: bool
    ) -> list[tuple[float, float, float] | None] | None:
        """The bounds of each feed, or `None` if such arrays always need the full checks."""
        if [a.size for a in arrays] != [a.size for a in rows.arrays.values()]:
            return None
        found: list[tuple[float, float, float] | None] = []
        for (name, spec), array in zip(rows.specs.items(), arrays, strict=True):
            if array.dtype.kind not in "biuf" or not (plain := spec.plain_bounds(array.dtype)):
                return None
            least_of_most = LIGHT if name == SAMPLE_WEIGHT else -math.inf
            found.append((*plain, least_of_most) if finite or spec.is_index else None)
        return found


class Call:
    """A pass that updates nothing, bound to its feeds. Each run refills `results`, which are nested
    as `shape` is and have no axis for a single sample, and `grads` and `loss`."""

    def __init__(
        self,
        engine: Engine,
        compiled: Compiled,
        rows: Rows,
        shape: NestedShape | None,
        feeds: Mapping[str, Array],
        has_grads: bool = False,
    ) -> None:
        self._compiled, self._rows = compiled, len(rows)
        memory, results = engine.memory(compiled), engine.empty_results(compiled, len(rows))
        views = (array[0, ...] if rows.is_single else array for array in results.values())
        self.results: Any = None if shape is None else nested_as(shape, views)
        self._table, self.loss = memory[PER_STEP], memory[LOSSES]
        if has_grads:
            stretch, self._layout = engine.traced.layout
            memory[GRADS] = engine.zero_grads()
            self._grads = memory[GRADS][stretch]
        self.run = compiled.executable.bind({**memory, **feeds, **results}, len(rows))

    def __call__(self, seed: int | None = None) -> None:
        if seed is not None:
            WHOLE.check("seed", seed)
        if self._compiled.is_random:
            self._compiled.fill(self._table, secrets.randbits(32) if seed is None else seed)
        self.run(0, self._rows, 0)

    def grads(self) -> Any:
        """A copy of the gradients of the parameters, in the net's container."""
        return self._layout(self._grads.copy())
