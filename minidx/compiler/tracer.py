"""Tracing a function with effects: what it reads, what it writes, and in which order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from minidx.compiler.arenas import Arena, Place
from minidx.compiler.backends.base import Placement
from minidx.compiler.graph import opset
from minidx.compiler.graph.noise import Noise
from minidx.compiler.graph.opset import Stored
from minidx.compiler.graph.passes import CLOCK
from minidx.compiler.graph.program import Program, scalar_place, stored
from minidx.compiler.graph.scans import open_scans
from minidx.compiler.graph.tensor import KEPT_TENSOR, Tensor, as_float
from minidx.compiler.graph.traversal import topological, with_inputs
from minidx.compiler.storage import Slot
from minidx.errors import ConfigError
from minidx.shapes import Array

active = ContextVar["Tracer | None"]("tracer", default=None)


def required(what: str) -> Tracer:
    if (tracer := active.get()) is None:
        raise ConfigError(f"{what} works only inside a function under @minidx.compile")
    return tracer


def refuse(what: str) -> None:
    if active.get():
        raise ConfigError(
            f"{what} can't be used inside a compiled function, where it would run only once, while "
            "the function is traced; use it between calls"
        )


class Counters(Protocol):
    seed: int
    steps: int
    rate_scale: float


class Clock(Hashable, Protocol):
    """Something that counts its steps, as a trainer does."""

    @property
    def progress(self) -> Counters: ...


class Tick(NamedTuple):
    """A step's number, the factor of its learning rate, and the keys of its random numbers."""

    t: Tensor
    rate_scale: Tensor
    keys: tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Watch:
    """A call fails unless the scalar `value` lies from `low` to `high`.

    `explain` gets that value and the places that became NaN or infinite, once the call is undone.
    It gives the error if the fault is its own.
    """

    value: Tensor
    low: float
    high: float
    explain: Callable[[float, Collection[Place]], Exception | None]


class Pending(NamedTuple):
    """New values for some statistics, which count if a loss uses any of `nodes`. They are computed
    from the statistics' values in `reads`."""

    nodes: set[Tensor]
    reads: Mapping[Place, Tensor]
    updates: dict[Place, Tensor]


class Units(NamedTuple):
    """An output of a model is `standard * std + mean`. Outputs with one `source` share a target."""

    standard: Tensor
    mean: Tensor
    std: Tensor
    source: str


class Tracer:
    """A program's writes take effect together, so this keeps each place's current tensor.

    A read after a write gives a new leaf, which `program` replaces by the value written. So no
    derivative passes through an effect. A trace that `is_dry` only looks for the places.
    """

    def __init__(self, precision: str | None = None, backend: str | None = None) -> None:
        self._mark = object()  # on its tensors; the tracer itself would make a cycle
        self.placement: Placement | None = None
        self.is_dry, self.wanted = False, (precision, backend)
        self.arenas: dict[Arena, str] = {}
        self.names: dict[Arena, str] = {}  # the user's, for some models
        self.columns: dict[str, tuple[str, ...]] = {}  # that a model wants of a feed
        self.versions: dict[Place, list[Tensor]] = {}
        self.writes: dict[Place, Tensor] = {}
        self.clocks: dict[Clock, tuple[str, int]] = {}  # its arena, and its steps in one call
        self.assumptions: dict[Hashable, Callable[[], bool]] = {}  # a call needs all to hold
        self.watches: list[Watch] = []
        self.pending: list[Pending] = []
        self.units: dict[Tensor, Units] = {}  # of models' outputs, for losses
        self.noise: Noise | None = None
        self._definitions: dict[Tensor, Tensor] = {}

    def use(self, placement: Placement) -> None:
        found = placement.precision, placement.backend.name
        for what, wanted, own in zip(("dtype", "backend"), self.wanted, found, strict=True):
            if wanted not in (None, "auto", own):
                raise ConfigError(
                    f"a compiled function has one {what}, {wanted}, but this model has {own}; "
                    f'build it with {what}="{wanted}", or use its copy model.to({what}="{wanted}")'
                )
        self.placement, self.wanted = self.placement or placement, found

    def own(self, x: Tensor) -> Tensor:
        if x._trace not in (None, self._mark):
            raise ConfigError(KEPT_TENSOR)
        return replace(x, _trace=self._mark) if x._trace is None and not x.inputs else x

    def place_of(self, array: Array) -> Place:
        """The place of an array of a container."""
        arena = Arena.holding(array)
        if arena and (name := arena.name_of(array)):
            return Place(arena, name)
        for place in self.versions:
            if place.arena.source is not None and _is_same(place.arena.source, array):
                return place
        return Place(Arena("container", {"array": Slot.dense(array.shape)}, array), "array")

    def stored(self, place: Place) -> Stored:
        if (arena := place.arena) not in self.arenas:
            if arena.source is None:
                self.use(arena.placement)
            count = sum(other.kind == arena.kind for other in self.arenas)
            self.arenas[arena] = f"{arena.kind} {count + 1}" if count else arena.kind
        return Stored(self.arenas[arena], place.name, place.slot)

    def read(self, place: Place) -> Tensor:
        if place not in self.versions:
            self.versions[place] = [self.own(stored(self.stored(place)))]
        return self.versions[place][-1]

    def versions_of(self, x: Tensor) -> list[Tensor]:
        """All values so far of the place whose current value is `x`, or else `x` alone."""
        return next((found for found in self.versions.values() if found[-1] is x), [x])

    def write(self, place: Place, value: Tensor, by_rows: Tensor | None = None) -> None:
        """`by_rows` is a `Put` that stores `value`, for a place that has not been written yet."""
        if open_scans.get():
            raise ConfigError(
                "the step of a scan can't change a model, a trainer or a container; return the "
                "value from the step, and store it after the scan"
            )
        if value.batched:
            raise ConfigError(
                f"can't store {place.name!r}, since the new value differs by row; take the mean "
                "over the rows first, as with grads.map(ops.batch_mean)"
            )
        if not place.view.flags.writeable:
            raise ConfigError("can't change a container whose array is read-only")
        self.read(place)
        leaf = self.own(stored(Stored("version", str(len(self._definitions)), place.slot)))
        self._definitions[leaf] = value = as_float(self.own(value))
        self.writes[place] = value if by_rows is None else by_rows
        self.versions[place].append(leaf)

    def next_step(self, clock: Clock) -> Tick:
        """The step that the clock takes next."""
        arena, ahead = self.clocks.setdefault(clock, (f"{CLOCK} {len(self.clocks)}", 0))
        t, tick, seed, scale = (
            self.own(stored(scalar_place(arena, n))) for n in ("t", "tick", "seed", "rate_scale")
        )
        return (
            Tick(t + ahead, scale, (seed, tick + ahead)) if ahead else Tick(t, scale, (seed, tick))
        )

    def take_step(self, clock: Clock) -> Tick:
        tick, (arena, ahead) = self.next_step(clock), self.clocks[clock]
        self.clocks[clock] = arena, ahead + 1
        return tick

    def program(self, results: Mapping[str, Tensor], shared: Mapping[Stored, Tensor]) -> Program:
        """All effects as one program, with these `results` for each row and these `shared` ones."""
        self._check_overlaps()
        writes = {**shared, **{self.stored(place): x for place, x in self.writes.items()}}
        new: dict[Tensor, Tensor] = {}
        for node in topological([*self._definitions.values(), *results.values(), *writes.values()]):
            if isinstance(node.op, opset.Argument):
                raise ConfigError("a tensor was kept from the step of a scan; return it as y")
            if isinstance(node.op, opset.Feed | Stored) and node._trace is not self._mark:
                raise ConfigError(KEPT_TENSOR)
            same = with_inputs(node, (*map(new.__getitem__, node.inputs),))
            new[node] = new[self._definitions[node]] if node in self._definitions else same
        return Program(
            {n: new[x] for n, x in results.items()}, {p: new[x] for p, x in writes.items()}
        )

    def _check_overlaps(self) -> None:
        for place in (place for place in self.versions if place.arena.source is not None):
            for other in self.versions if place in self.writes else self.writes:
                if other != place and np.shares_memory(place.view, other.view):
                    raise ConfigError(
                        "the function changes an array that overlaps another one that it uses; "
                        "give each container its own copy"
                    )


def _is_same(a: Array, b: Array) -> bool:
    return a.__array_interface__ == b.__array_interface__
