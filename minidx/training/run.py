"""The state of a run. It advances only by whole steps, and a non-finite step is undone."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from math import inf, isfinite

import numpy as np

from minidx.compiler.backends.base import StateBuffers
from minidx.compiler.backends.numpy import tabulate
from minidx.compiler.graph.passes import clock
from minidx.compiler.graph.program import LOSSES, ORDER, PER_STEP, stored
from minidx.config import cached_property
from minidx.errors import ConfigError, DivergenceError
from minidx.losses import Loss
from minidx.models.arrays import extremes
from minidx.models.engine import Compiled, Engine
from minidx.models.objective import Objective
from minidx.optimizers.base import STATE_PREFIX, Optimizer, Step
from minidx.shapes import Array
from minidx.shapes.strides import ceil_div
from minidx.training import update
from minidx.training.call_splitter import Pace
from minidx.training.optimizer_state import OptimizerState
from minidx.training.progress import BestSoFar, Position, Progress

WINDOW = 4096
"""The per-step table is filled for this many steps at a time, from a multiple of it."""

# Rounding can put a loss that is zero just below it.
_CLEARLY_NEGATIVE = -1e-6


@dataclass
class _Tables:
    """The per-step arenas of one program. `window` says what the table was last filled for."""

    compiled: Compiled
    per_step: Array
    losses: Array
    window: tuple[int, float] | None = None


class Run:
    """A model's engine with a loss, an optimizer and its state, and the progress so far.

    `best_weights` are copies of the engine's arenas at `progress.stopping.best_epoch`.
    """

    def __init__(self, engine: Engine, loss: Loss, optimizer: Optimizer, seed: int) -> None:
        self.engine, self.loss = engine, loss
        self.progress = Progress(seed, 0, 1.0, Position(), BestSoFar(), BestSoFar())
        self.best_weights: dict[str, Array] | None = None
        self.paces: defaultdict[Hashable, Pace] = defaultdict(Pace)
        self.is_in_loop = False
        self.state = OptimizerState(engine, self._use(optimizer))

    def _use(self, optimizer: Optimizer, required: Collection[str] | None = None) -> list[str]:
        """Switch to `optimizer`. Returns the names of its states."""
        places = update.apply_program(self.engine.traced.training, optimizer).places()
        names = [*dict.fromkeys(p.arena for p in places if p.arena.startswith(STATE_PREFIX))]
        if required is not None and set(names) != set(required):
            raise ConfigError(
                f"{optimizer!r} needs different optimizer state from the current one, so it can't "
                "be set during fit; set it between two calls of fit"
            )
        self.optimizer, self._tables = optimizer, dict[Objective | None, _Tables]()
        self.needs_loss = update.GIVEN_LOSS in places
        self.uses_rate_scale = clock("rate_scale").op in places
        return names

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """The states that it shares with the old one stay, and any others start at 0."""
        old = self.state.arenas
        if set(names := self._use(optimizer, old if self.is_in_loop else None)) != set(old):
            self.state = OptimizerState(self.engine, names)
            for name in old.keys() & names:
                self.state.arenas[name][...] = old[name]

    @property
    def buffers(self) -> StateBuffers:
        return self.state.buffers

    def tables_for(self, goal: Objective | None) -> _Tables:
        """The program and tables for steps on data or, if `goal` is `None`, on the user's
        gradients."""
        if goal not in self._tables:
            net, dtype = self.engine.traced.training, self.engine.dtype
            program = (
                update.step_program(net, goal, self.optimizer)
                if goal
                else update.apply_program(net, self.optimizer)
            )
            compiled = self.engine.compile(program)
            per_step = np.empty((WINDOW, len(compiled.columns)), dtype)
            self._tables[goal] = _Tables(compiled, per_step, np.zeros((WINDOW, 2), dtype))
        return self._tables[goal]

    @property
    def steps_left_in_window(self) -> int:
        return WINDOW - self.progress.steps % WINDOW

    def rate(self, step: int) -> float | None:
        """The learning rate of the step with this index, if the optimizer has one."""
        rate = self.optimizer._rate(Step(clock("t"), stored(update.GIVEN_LOSS)))
        if rate is None:
            return None
        return float(tabulate([rate], {"t": step, "rate_scale": self.progress.rate_scale})[0])

    @cached_property
    def _generator(self) -> np.random.PCG64:
        return np.random.PCG64(0)

    def random_bits(self, epoch: int, chunk: int) -> np.random.PCG64:
        """Random numbers that depend on the seed and the arguments alone."""
        # Setting a generator's state takes a fraction of the time of seeding a new one.
        digest = hashlib.sha256(b"%d %d %d" % (self.progress.seed, epoch, chunk)).digest()
        self._generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": int.from_bytes(digest[:16]), "inc": int.from_bytes(digest[16:]) | 1},
            "has_uint32": 0,
            "uinteger": 0,
        }
        return self._generator

    def copy_weights(self) -> dict[str, Array]:
        self.buffers.fetch()
        return {name: arena.copy() for name, arena in self.engine.arenas.items()}

    def restore_weights(self, copies: Mapping[str, Array]) -> None:
        # By variable, since a part shares its arenas with the rest of its model.
        for variable in self.engine.traced.variables.values():
            self.engine.view(variable)[...] = variable.place.slot.view(copies[variable.place.arena])


class Steps:
    """A compiled step, bound to its data. A call that fails or is interrupted changes nothing."""

    def __init__(
        self, run: Run, goal: Objective | None, arrays: Mapping[str, Array], batch_size: int
    ) -> None:
        self._run, self._goal, self._arrays, self._batch_size = run, goal, arrays, batch_size
        self._bind()

    def _bind(self) -> None:
        run, tables = self._run, self._run.tables_for(self._goal)
        memory = {**run.engine.arenas, **run.state.arenas, **self._arrays}
        memory |= {PER_STEP: tables.per_step, LOSSES: tables.losses}
        self._call = tables.compiled.executable.bind(memory, self._batch_size)
        self._least_loss = _CLEARLY_NEGATIVE if run.optimizer._scales_with_loss else -inf
        self._tables, self._optimizer = tables, run.optimizer

    def _back_up(self, start: int, stop: int) -> None:
        run, arrays = self._run, self._arrays
        if self._optimizer is not run.optimizer:
            self._bind()
        if not run.state.tables or self._goal is None:
            run.state.back_up()
            return
        rows = arrays[ORDER][start:stop] if ORDER in arrays else np.arange(start, stop)
        indices = [arrays[name].take(rows, 0) for name in run.engine.traced.index_inputs]
        run.state.back_up(np.concatenate(indices, axis=None))

    def take_one(self) -> float:
        """One step on the first batch. Gives its loss."""
        run, first = self._run, self._run.progress.steps
        self._back_up(0, self._batch_size)
        try:
            loss: float = self._tables.losses.item(self._attempt(0, self._batch_size), 0)
            if not self._is_valid(loss, loss):
                raise self._failure(loss)
            run.progress.steps = first + 1
        finally:
            if run.progress.steps == first:
                run.state.restore()
        return loss

    def take(self, start: int, stop: int) -> Array | None:
        """Train on positions `start` up to `stop`, within the window, and advance the run.

        Gives a view of each step's loss and its denominator, or `None` if one of several fails.
        """
        run, first = self._run, self._run.progress.steps
        position, count = run.progress.position, ceil_div(stop - start, self._batch_size)
        if count > run.steps_left_in_window:
            raise ValueError("steps must end within the window of the per-step table")
        self._back_up(start, stop)
        try:
            row = self._attempt(start, stop)
            reported = self._tables.losses[row : row + count]
            if not self._is_valid(*extremes(reported[:, 0])):
                if count == 1:
                    raise self._failure(reported.item(0))
                return None
            loss_sum, denominator = add_losses(position.loss_sum, position.denominator, reported)
            new = first + count, position.row + stop - start, loss_sum, denominator
            # One statement, which Ctrl-C can't split.
            run.progress.steps, position.row, position.loss_sum, position.denominator = new
        finally:
            if run.progress.steps == first:
                run.state.restore()
        return reported

    def _attempt(self, start: int, stop: int) -> int:
        """Run the steps. Gives the first one's row in the tables."""
        run, tables = self._run, self._tables
        row = run.progress.steps % WINDOW
        window = (run.progress.steps - row, run.progress.rate_scale)
        if tables.window != window:
            tables.window = None
            tables.compiled.fill(tables.per_step, run.progress.seed, *window)
            tables.window = window
        self._call(start, stop, row)
        return row

    def _is_valid(self, least_loss: float, most_loss: float) -> bool:
        in_range = least_loss > self._least_loss and most_loss < inf
        return (
            in_range and self._run.state.has_finite_weights() and self._run.state.has_finite_state()
        )

    def _failure(self, loss: float) -> Exception:
        """The error for the step that has just run. It is undone."""
        run = self._run
        if -inf < loss <= self._least_loss:
            return negative_loss_error(
                run.optimizer, f"the loss is {loss:.4g} at step {run.progress.steps}"
            )
        if not isfinite(loss):
            what = f"has a loss of {loss}"
        elif run.state.has_finite_weights():
            what = "made the optimizer's state overflow"
        else:
            what = "made a weight infinite or NaN"
        run.state.restore()
        if not run.state.has_finite_weights():
            advice = "The model's weights were not finite before it."
        else:
            advice = f"The model keeps its last finite weights. {self._likely_cause(loss)}."
        return DivergenceError(f"training diverged: step {run.progress.steps} {what}. {advice}")

    def _likely_cause(self, loss: float) -> str:
        run = self._run
        data = "scale the inputs and targets, and look for a log or root of 0 or less"
        if not run.progress.steps and not isfinite(loss):
            return f"No update had been made, so the learning rate is not the cause: {data}"
        rate = run.rate(run.progress.steps)
        shown = "" if rate is None else f", {rate:.3g},"
        return f"The learning rate{shown} may be too high: lower it or set grad_clip; else {data}"


def add_losses(loss_sum: float, denominator: float, reported: Array) -> tuple[float, float]:
    """Add batches to a mean's sums one by one, so that it doesn't matter how they were grouped."""
    terms = np.ones((2, len(reported) + 1))
    terms[:, 1:] = reported.T
    terms[0] *= terms[1]
    terms[0, 0], terms[1, 0] = loss_sum, denominator
    sums = np.add.accumulate(terms, 1)
    return sums.item(0, -1), sums.item(1, -1)


def negative_loss_error(optimizer: Optimizer, fault: str) -> ConfigError:
    return ConfigError(
        f"{fault}, but {type(optimizer).__name__} scales its step by the loss, so it needs one "
        "of 0 or more; shift the loss, or use an optimizer such as Adam"
    )
