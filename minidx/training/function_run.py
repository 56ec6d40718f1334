"""The run of a compiled function, and a checkpoint of all that the function touches."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from minidx.compiler.arenas import Arena, Place
from minidx.compiler.storage import Slot
from minidx.compiler.tracer import Tracer, refuse
from minidx.errors import CheckpointError, ConfigError
from minidx.functions.arguments import Fed, Template, map_values
from minidx.functions.layout import Layout, Member, layout_for
from minidx.gradients import GradClass
from minidx.layers.trace import PARAMS
from minidx.models.file import Contents
from minidx.models.loading import FUNCTION
from minidx.models.saved import fitted
from minidx.optimizers.base import STATE_PREFIX, Optimizer
from minidx.serialization.class_names import ClassFinder
from minidx.serialization.reading import from_data
from minidx.serialization.text import parse_as
from minidx.shapes import Array
from minidx.training.model_run import ModelRun, Section
from minidx.training.progress import Progress
from minidx.training.run import Run


@dataclasses.dataclass(frozen=True)
class _Saved:
    """`calls` are the templates so far. Tracing them finds the same state in a new process.
    `models` has the variable's name, if that is known, and the layers of each numbered model."""

    progress: Progress
    calls: list[Any]
    trainers: dict[str, Section]
    models: dict[str, tuple[str, str]]


class _State(NamedTuple):
    """Each name has the number of its model or container, in the order of first use."""

    places: dict[str, Place]
    runs: dict[str, ModelRun]
    models: dict[str, tuple[str, str]]


def _as_json(value: object) -> object:
    if isinstance(value, Layout):
        return {"container": map_values(_as_json, value.structure)}
    if isinstance(value, Member):
        return {"slot": dataclasses.astuple(value.slot), "class": value.grad_class.value}
    if isinstance(value, Fed):
        return {"rows": dataclasses.astuple(value)}
    return {"number": True} if value is float else value


def _from_json(data: Any) -> Any:
    match data:
        case list():
            return tuple(map(_from_json, data))
        case {"container": structure}:
            return layout_for(_from_json(structure))
        case {"slot": slot, "class": grad_class}:
            return Member(Slot(*_from_json(slot)), GradClass(grad_class))
        case {"rows": fields}:
            return Fed(*_from_json(fields))
    return float if data == {"number": True} else data


class FunctionRun(Run):
    """`trace` gives the tracer of one of the `templates` that the function has been called with."""

    def __init__(self, seed: int, trace: Callable[[Template], Tracer]) -> None:
        super().__init__(seed)
        self.templates, self._trace = dict[Template, None](), trace

    def _state(self, templates: Iterable[Template]) -> _State:
        refuse("save or restore")
        tracers = [*map(self._trace, templates)]
        for tracer in tracers:
            if tracer.placement:
                tracer.placement.backend.fetch()
        numbers, places, runs = dict[object, int](), dict[str, Place](), dict[str, ModelRun]()

        def number(place: Place) -> int:
            source = place.arena.source
            key = place.arena if source is None else str(source.__array_interface__)
            return numbers.setdefault(key, len(numbers))

        for place in (place for tracer in tracers for place in tracer.versions):
            if not place.arena.kind.startswith(STATE_PREFIX):
                places[f"{number(place)}/{place.name}"] = place
        used = dict.fromkeys(clock for tracer in tracers for clock in tracer.clocks)
        for k, run in enumerate(clock for clock in used if isinstance(clock, ModelRun)):
            runs[f"trainer {k} of {number(Place(run.engine.arenas[PARAMS], ''))}"] = run
        names = {arena: name for tracer in tracers for arena, name in tracer.names.items()}
        arenas = ((k, arena) for arena, k in numbers.items() if isinstance(arena, Arena))
        return _State(places, runs, {str(k): (names.get(a, ""), a.description) for k, a in arenas})

    def weights(self) -> dict[str, Array]:
        return {name: place.view.copy() for name, place in self._state(self.templates)[0].items()}

    def contents(self) -> Contents:
        if not self.templates:
            raise ConfigError("the function's state is unknown until it is called; call it first")
        arrays, (_, runs, models) = self.weights(), self._state(self.templates)
        for name, run in runs.items():
            arrays |= {f"{name}/{own}": array for own, array in run.arrays().items()}
        calls = [map_values(_as_json, template) for template in self.templates]
        saved = _Saved(
            self.progress, calls, {name: r.section(None) for name, r in runs.items()}, models
        )
        return Contents(arrays, {FUNCTION: json.dumps(dataclasses.asdict(saved))})

    def restore(self, contents: Contents) -> None:
        """Everything is checked before anything changes."""
        if FUNCTION not in contents.sections:
            raise CheckpointError("it holds a model; read it with minidx.load or Trainer.load")
        saved = parse_as(_Saved, contents.sections[FUNCTION])
        saved.progress.check()
        templates = dict.fromkeys(_from_json(saved.calls)) | self.templates
        try:
            places, runs, models = self._state(templates)
        except TypeError as error:
            raise CheckpointError(
                f"it is from a function with other arguments ({error})"
            ) from error
        names = {name for name in contents.arrays if name.partition("/")[0] not in saved.trainers}
        if odd := sorted(names ^ places.keys() | saved.trainers.keys() ^ runs.keys()):
            side = "the file" if odd[0] in names | saved.trainers.keys() else "the function"
            raise CheckpointError(f"it is from another function: only {side} has {odd[0]!r}")
        numbers = {name: number for number, (name, _) in saved.models.items() if name}
        for number, (name, layers) in models.items():
            if numbers.get(name, number) != number:
                raise CheckpointError(
                    f"its function used {name!r} and the other models in another order"
                )
            if (theirs := saved.models.get(number, ("", ""))[1]) != layers:
                raise CheckpointError(f"its model {number} has the layers {theirs}, not {layers}")
        arrays = {
            name: fitted(name, contents.arrays[name], place.view, may_be_unset=True)
            for name, place in places.items()
        }
        resumed = {}
        for name, run in runs.items():
            section, classes = saved.trainers[name], ClassFinder([type(run.rule.optimizer)], True)
            optimizer = from_data(section.optimizer, Optimizer, "optimizer", classes)
            if type(optimizer) is not type(run.rule.optimizer):
                raise CheckpointError(f"its {name} has {optimizer!r}, not {run.rule.optimizer!r}")
            own = {n.removeprefix(f"{name}/"): a for n, a in contents.arrays.items()}
            resumed[run] = ModelRun(run.engine, run.loss, optimizer, section.progress.seed)
            resumed[run].resume(section.progress, own)
        for name, place in places.items():
            place.view[...] = arrays[name]
        for run, new in resumed.items():
            vars(run).update(vars(new))
        self.progress = saved.progress
        self.templates = templates
