"""The run of a `Trainer`: a model with an optimizer, whose updates are functions of tensors."""

import dataclasses
import json
import math
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import Context
from typing import Any

import numpy as np

from minidx import ops
from minidx.compiler import tracer as tracing
from minidx.compiler.arenas import Arena, Place
from minidx.compiler.graph import noise
from minidx.compiler.graph.derivatives import gradients
from minidx.compiler.graph.origins import within
from minidx.compiler.graph.rules import total
from minidx.compiler.graph.tensor import Tensor, as_float, is_zeros
from minidx.compiler.graph.traversal import topological
from minidx.errors import ConfigError, DivergenceError, ShapeError
from minidx.functions.arguments import Arguments
from minidx.functions.arrays import extremes
from minidx.gradients import Gradients, tensors_of
from minidx.layers.trace import PARAMS
from minidx.losses import Loss
from minidx.models import passes, saved
from minidx.models.calling import store_statistics
from minidx.models.engine import Engine
from minidx.models.file import Contents
from minidx.models.loading import TRAINER
from minidx.models.objective import Objective, trainable
from minidx.models.units import of_targets
from minidx.optimizers.base import STATE_PREFIX, Optimizer
from minidx.serialization.writing import to_json
from minidx.shapes import Array
from minidx.shapes.nested import leaves
from minidx.training.progress import Progress
from minidx.training.run import Run
from minidx.training.update_rule import UpdateRule
from minidx.training.upgrade import VERSION

_BEST = f"{TRAINER}/best/"
# Rounding can put a loss that is zero just below it.
_CLEARLY_NEGATIVE = -1e-6
# The learning rate is blamed only if the largest weight has grown by this factor.
_GROWN = 10


@dataclasses.dataclass(frozen=True)
class Section:
    """The section that makes a model file a checkpoint. Without a `version`, it is of 0.1."""

    loss: dict[str, object] | None
    optimizer: dict[str, object]
    progress: Progress
    version: int = 1


def mean_of(needs: str, x: object) -> Tensor:
    """The mean over the rows of a tensor of one element."""
    if not isinstance(x, Tensor):
        raise ConfigError(f"{needs} a tensor of one element, not {type(x).__name__}")
    if math.prod(x.shape) != 1:
        raise ShapeError(
            f"{needs} a tensor of one element, not of shape {x.shape}; take its ops.mean or ops.sum"
        )
    x = as_float(ops.reshape(tracing.required("a loss").own(x), ()))
    return ops.batch_mean(x) if x.batched else x


class ModelRun(Run):
    """`states` has an arena for each state of the optimizer, laid out as the parameters are."""

    def __init__(self, engine: Engine, loss: Loss | None, optimizer: Optimizer, seed: int) -> None:
        super().__init__(seed)
        self.engine, self.loss, self.backend = engine, loss, engine.placement.backend
        self.states: dict[str, Arena] = {}
        self._first_size = min(self._largest_weight(), _GROWN**3)  # it may resume a diverging run
        self.set_optimizer(optimizer)

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """The states that it shares with the old one stay, and any others start at 0."""
        traced = within(place="the optimizer", owner=optimizer)(UpdateRule)
        rule = Context().run(traced, optimizer, trainable(self.engine.traced.training))
        slots, placement = self.engine.arenas[PARAMS].slots, self.engine.placement
        states = {
            n: self.states.get(n) or Arena(n, slots).allocated(placement) for n in rule.states
        }
        self.rule, self.states = rule, states

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No other thread takes a step during the block."""
        with self.alone(), self.engine.arenas[PARAMS].lock:
            yield

    def required_loss(self) -> Loss:
        if self.loss is None:
            raise ConfigError(
                "this Trainer has no loss, which step and fit need; give it one, or call "
                "trainer.minimize(loss) in a function under @minidx.compile"
            )
        return self.loss

    def step(
        self, x: object, y: object, weight: object, goal: Objective | None = None
    ) -> tuple[Tensor, Tensor]:
        """Gives the loss and its denominator."""
        engine, goal = self.engine, goal or Objective(self.required_loss(), is_checked=False)
        draws = noise.Noise(*tracing.required("a step").next_step(self).keys)
        loss, denominator = goal.mean(engine, engine.traced.training, x, y, weight, draws)
        self.minimize(loss, must_depend=False)
        return loss, denominator

    def minimize(self, loss: Tensor, *, must_depend: bool = True) -> None:
        tracer, used = tracing.required("trainer.minimize"), set(topological([loss]))
        sources = {}
        for variable in self.rule.variables:
            # The loss may have been computed before an earlier update, or partly so.
            versions = tracer.versions_of(tracer.read(self.engine.place(variable)))
            sources[variable.place.name] = [x for x in versions if x in used] or versions[-1:]
        found = iter(gradients(loss, ops.constant(1), [x for own in sources.values() for x in own]))
        grads = {name: total([next(found) for _ in own]) for name, own in sources.items()}
        if must_depend and all(map(is_zeros, grads.values())):
            raise ConfigError(
                "the loss doesn't depend on any trainable parameter of this trainer's model; "
                "compute it from that model's output, or use another trainer"
            )
        store_statistics(self.engine, used)
        self._update(tracer, grads, loss)

    def apply(self, grads: Gradients, loss: Any) -> None:
        if loss is None and "loss" in self.rule.uses:
            name = type(self.rule.optimizer).__name__
            raise ConfigError(f"{name} needs the loss: apply(grads, loss)")
        tensors = tensors_of(grads, like=self.engine.params)
        if any(x.batched for x in tensors):
            raise ConfigError(
                "apply takes one gradient for the batch, but these differ by row; pass "
                "grads.map(ops.batch_mean), or differentiate ops.batch_mean(loss)"
            )
        names = (v.place.name for v in leaves(self.engine.traced.inference.structure))
        loss = mean_of("apply needs a loss that is", as_float(0 if loss is None else loss))
        self._update(tracing.required("apply"), dict(zip(names, tensors, strict=True)), loss)

    def _update(self, tracer: tracing.Tracer, grads: Mapping[str, Tensor], loss: Tensor) -> None:
        rule, tick = self.rule, tracer.take_step(self)
        tracer.use(self.engine.placement)
        tracer.assumptions[self] = lambda: self.rule is rule
        step = {"t": tick.t, "loss": loss, "rate_scale": tick.rate_scale}
        step["eps_scale"] = self._eps_scale(tracer)
        rule.apply(tracer, {**self.engine.arenas, **self.states}, grads, step)
        least = _CLEARLY_NEGATIVE if rule.optimizer._scales_with_loss else -sys.float_info.max
        tracer.watches.append(tracing.Watch(loss, least, sys.float_info.max, self._failure))

    def _eps_scale(self, tracer: tracing.Tracer) -> Tensor:
        """A squared error in the targets' units has gradients of the size of their variance."""
        moments = of_targets(self.engine.traced.training.trace)
        if not moments or (self.loss and self.loss._standardizes()):
            return ops.constant(1)
        least = -ops.max(-ops.concat([tracer.read(self.engine.place(m.std)) for m in moments]))
        # NaN, for statistics that are not set yet, gives 1 too.
        return ops.where(least < 0.1, ops.maximum((10 * least) ** 2, 1e-10), 1)

    def _failure(self, loss: float, faulty: Collection[Place]) -> Exception | None:
        """The error for a step that has been undone, if it is this run's."""
        steps, optimizer, arenas = (
            self.progress.steps,
            self.rule.optimizer,
            {p.arena for p in faulty},
        )
        if -math.inf < loss < _CLEARLY_NEGATIVE and optimizer._scales_with_loss:
            return ConfigError(
                f"the loss is {loss:.4g} at step {steps}, but {type(optimizer).__name__} scales "
                "its step by the loss, so it needs one of 0 or more; shift the loss, or use an "
                "optimizer such as Adam"
            )
        if not math.isfinite(loss):
            what = f"has a loss of {loss}"
        elif arenas & {*self.engine.arenas.values()}:
            what = "made a weight infinite or NaN"
        elif arenas & {*self.states.values()}:
            what = "made the optimizer's state overflow"
        else:
            return None
        advice, size = "The model keeps its last finite weights.", self._largest_weight()
        if not math.isfinite(size):
            advice = "The model's weights were not finite before it."
        elif size > _GROWN * max(self._first_size, 1):
            shown = "" if (rate := self.rate(steps)) is None else f", {rate:.3g},"
            advice += (
                f" They have grown to {size:.3g}, so the learning rate{shown} may be too high: "
                "lower it, or set clip_norm."
            )
        return DivergenceError(f"training diverged: step {steps} {what}. {advice}")

    def _largest_weight(self) -> float:
        flat = self.engine.params._flat
        return float(np.abs(extremes(flat)).max()) if flat.size else 0.0

    def rate(self, step: int) -> float | None:
        return self.rule.rate(step, self.progress.rate_scale)

    def gradients(self, batch: Arguments) -> dict[str, tuple[Array, ...]]:
        engine, progress = self.engine, self.progress
        keys = noise.seed_key(progress.seed), progress.steps % noise.KEY_RANGE
        function = engine.function(passes.loss_and_grads, passes.read_loss_and_grads)
        *_, grads = function.run(Arguments(batch.rows, (*batch.values, keys)))
        by_layer = defaultdict[str, tuple[Array, ...]](tuple)
        for v, leaf in zip(leaves(engine.traced.inference.structure), grads.leaves(), strict=True):
            if not v.frozen:
                layer = v.place.name.removeprefix(engine.traced.prefix).rpartition(".")[0]
                by_layer[layer or type(engine.traced.net).__name__] += (leaf.array,)
        return by_layer

    def weights(self) -> dict[str, Array]:
        return self.engine.state_dict()

    def _views(self) -> Iterator[tuple[str, Array]]:
        """The optimizer's states and the best weights, under their saved names."""
        for name, variable in self.engine.traced.variables.items():
            if variable.place.arena == PARAMS and not variable.frozen:
                for state, arena in self.states.items():
                    view = Place(arena, variable.place.name).view
                    yield f"{TRAINER}/state/{state.removeprefix(STATE_PREFIX)}/{name}", view
            if self.best_weights is not None:
                yield _BEST + name, self.best_weights[name]

    def arrays(self) -> dict[str, Array]:
        self.backend.fetch()
        return {name: view.copy() for name, view in self._views()}

    def section(self, loss: Loss | None) -> Section:
        described = None if loss is None else json.loads(to_json(loss))
        return Section(described, json.loads(to_json(self.rule.optimizer)), self.progress, VERSION)

    def contents(self) -> Contents:
        model = saved.contents_of(self.engine)
        sections = {
            **model.sections,
            TRAINER: json.dumps(dataclasses.asdict(self.section(self.loss))),
        }
        return Contents({**model.arrays, **self.arrays()}, sections)

    def resume(self, progress: Progress, arrays: Mapping[str, Array]) -> None:
        """Restore the `progress` and the `arrays` of a saved run into this new one."""
        progress.check()
        self.best_weights = self.weights() if any(n.startswith(_BEST) for n in arrays) else None
        views = dict(self._views())
        if unknown := [n for n in arrays if n.startswith(f"{TRAINER}/") and n not in views]:
            raise ShapeError(f"{self.rule.optimizer!r} has no use for the array {unknown[0]!r}")
        for name, view in views.items():
            view[...] = saved.fitted(name, arrays[name], view)
        self.progress = progress
