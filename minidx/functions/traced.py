"""A function traced for one template, and its calls."""

from __future__ import annotations

import functools
import math
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from minidx import ops
from minidx.compiler import backends, tracer as tracing
from minidx.compiler.graph import tensor as graph
from minidx.compiler.graph.opset import Stored
from minidx.compiler.graph.program import ARGUMENT, PER_STEP, REPORTED, feed, scalar_place, stored
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.storage import Slot, aligned_zeros
from minidx.config import cached_property
from minidx.errors import ConfigError
from minidx.functions.arguments import Fed, Template, map_values
from minidx.functions.arrays import ArraySpec, index_specs
from minidx.functions.effects import Effects
from minidx.functions.executable import Executable
from minidx.functions.layout import Layout
from minidx.gradients import Gradients, rebuilt, tensors_of
from minidx.shapes import Array

_Getter: TypeAlias = Callable[[], Any]
_Finder: TypeAlias = Callable[[Mapping[str, Array], Callable[[Array], _Getter]], _Getter]
"""Finds a result in a call's memory. The second argument says how to hand out an array of rows."""


class Traced:
    """`inputs` names the arena of each shared argument, with its layout if it is a container.
    `sizes` has the arenas that each call has to itself. `takes` and `gives` list where each array
    of the arguments and of the results is."""

    def __init__(
        self,
        body: Callable[..., object],
        template: Template,
        tracer: tracing.Tracer,
        lock: threading.RLock,
    ) -> None:
        self.tracer, self._lock, self.sizes = tracer, lock, dict[str, int]()
        self.inputs: list[tuple[str, Layout | None]] = []
        self.paces: dict[int, float] = {}
        self._results, self._shared = dict[str, Tensor](), dict[Stored, Tensor]()
        self._scalars: list[Tensor] = []
        self.takes, self.gives = list[Tensor](), list[str | Stored]()
        token = tracing.active.set(tracer)
        try:
            self.find = self._result(body(*map_values(self._argument, template)))
        finally:
            tracing.active.reset(token)
        columns = {x: column for column, x in enumerate(self._scalars)}
        self._watched = [
            (columns[w.value] if w.value in columns else self._report(w.value), w)
            for w in tracer.watches
        ]
        self.program = tracer.program(self._results, self._shared)
        precision, backend = tracer.wanted
        self.placement = tracer.placement or backends.placement(
            precision or "float32", backend or "auto", None
        )
        self.arenas = {
            name: (arena if arena.source is None else arena.allocated(self.placement)).values
            for arena, name in tracer.arenas.items()
        }
        self.assumptions = tuple(tracer.assumptions.values())

    def is_current(self) -> bool:
        return all(map(operator.call, self.assumptions))

    def _arena(self, kind: str, slots: Sequence[Slot]) -> tuple[str, list[Stored]]:
        name = f"{kind} {len(self.sizes)}"
        self.sizes[name] = max((slot.end for slot in slots), default=0)
        return name, [Stored(name, str(k), slot) for k, slot in enumerate(slots)]

    def _argument(self, value: object) -> object:
        if isinstance(value, Fed):
            self.takes.append(self.tracer.own(feed(value.name, value.shape, value.dtype)))
            return self.takes[-1]
        if value is not float and not isinstance(value, Layout):
            return value
        layout = value if isinstance(value, Layout) else None
        name, places = self._arena(ARGUMENT, layout.slots if layout else [Slot.dense(())])
        self.inputs.append((name, layout))
        tensors = [self.tracer.own(stored(place)) for place in places]
        self.takes += tensors
        if layout is None:
            return tensors[0]
        return rebuilt(layout.wrap(np.empty(layout.size, np.float32)), tensors)

    def _report(self, x: Tensor) -> int:
        column = len(self._scalars)
        self._scalars.append(x)
        self._shared[scalar_place(REPORTED, str(column), column)] = graph.as_float(x)
        return column

    def _result(self, value: object) -> _Finder:
        if isinstance(value, Gradients):
            return self._container(value)
        if isinstance(value, tuple):
            members = [*map(self._result, value)]
            return lambda *where: _tupled([member(*where) for member in members])
        if value is None:
            return lambda *_: lambda: None
        if not isinstance(value, Tensor | int | float | np.ndarray | np.number):
            raise ConfigError(
                "a compiled function returns tensors, containers, None, or tuples of these, not "
                f"a {type(value).__name__}"
            )
        x = self.tracer.own(value if isinstance(value, Tensor) else ops.constant(value))
        if x.batched:
            name = f"output {len(self._results)}" if self._results else "output"
            self._results[name] = x
            self.gives.append(name)
            return lambda memory, hand_out: hand_out(memory[name])
        if not x.shape and x.dtype == "float":
            column = self._report(x)
            self.gives.append(scalar_place(REPORTED, str(column), column))
            return lambda memory, _: functools.partial(memory[REPORTED].item, 0, column)
        name, (place,) = self._arena("result", [Slot.dense(x.shape)])
        self.gives.append(place)
        self._shared[place], dtype = graph.as_float(x), None if x.dtype == "float" else x.dtype
        return lambda memory, _: lambda: np.array(place.slot.view(memory[name]), dtype)[()]

    def _container(self, value: Gradients) -> _Finder:
        tensors, layout = [*map(self.tracer.own, tensors_of(value))], Layout.of(value)
        if any(x.batched for x in tensors):
            rows = self._result(tuple(map(ops.splat, tensors)))
            return lambda *where: functools.partial(_rebuilding, value, rows(*where))
        name, places = self._arena("result", layout.slots)
        self.gives += places
        # The arena starts as zeros, as the gradients of frozen layers stay.
        self._shared |= {
            p: x for p, x in zip(places, tensors, strict=True) if not graph.is_zeros(x)
        }
        return lambda memory, _: lambda: layout.wrap(memory[name].copy())

    @cached_property
    def executable(self) -> Executable:
        return Executable(self.program, self.placement)

    @cached_property
    def index_specs(self) -> dict[str, ArraySpec]:
        return index_specs(self.program.nodes())

    @cached_property
    def effects(self) -> Effects | None:
        tracer = self.tracer
        stands_in = any(arena.source is not None for arena in tracer.arenas)
        if not (tracer.writes or tracer.clocks or tracer.watches or stands_in):
            return None
        return Effects(tracer, self.executable, self.placement, self._watched, self._lock)

    @property
    def result_bytes(self) -> int:
        """For one row."""
        size = sum(math.prod(x.shape) for x in self._results.values())
        return size * self.placement.dtype.itemsize


def _rebuilding(like: Gradients, arrays: _Getter) -> Gradients:
    return rebuilt(like, arrays())


def _tupled(getters: list[_Getter]) -> _Getter:
    return lambda: (*map(operator.call, getters),)


class Call:
    """A traced function bound to `arrays`: its feeds, and optionally its results and an order.

    `run(start, stop, 0)` takes up to `steps` batches. `results()` then gives copies of the results.
    """

    def __init__(
        self,
        traced: Traced,
        arrays: Mapping[str, Array],
        batch_size: int,
        steps: int = 1,
        *,
        is_single: bool = False,
    ) -> None:
        own = {
            name: aligned_zeros((n,), traced.placement.dtype) for name, n in traced.sizes.items()
        }
        memory = {**traced.arenas, **own, **arrays}
        if not memory.keys() >= traced.program.results.keys():
            memory |= traced.executable.empty_results(batch_size)
        self.bound = traced.executable.bind(memory, batch_size, steps)
        self.traced = traced
        self.memory = memory | {REPORTED: self.bound.reported, PER_STEP: self.bound.per_step}
        self.inputs = [(own[name], layout) for name, layout in traced.inputs]
        self.results = traced.find(self.memory, lambda a: (a[0, ...] if is_single else a).copy)
        self.run: Callable[..., object] = self.bound.run
        if traced.effects:
            self.run = functools.partial(traced.effects.run, self.bound, self.memory, batch_size)

    def given(self, shared: Sequence[Any]) -> Call:
        """Copy in the numbers and the containers among the arguments."""
        for (buffer, layout), value in zip(self.inputs, shared, strict=True):
            with np.errstate(over="ignore"):
                if layout is None:
                    buffer[...] = value
                else:
                    layout.wrap(buffer).assign(value)
        return self
