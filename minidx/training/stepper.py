"""The state of a run, and the one way in which it advances: whole steps that stay finite."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from minidx.errors import ConfigError, DivergenceError
from minidx.graph.program import LOSSES, PER_STEP, Program
from minidx.layers.scope import PARAMS
from minidx.models.engine import Compiled, Engine
from minidx.models.objective import Objective
from minidx.optimizers.base import STATE_PREFIX, Optimizer
from minidx.shapes import Array, ceil_div
from minidx.storage import aligned_zeros
from minidx.training import update

WINDOW = 1024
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


@dataclass
class Stepper:
    """`steps` counts the updates so far. `rate_scale` multiplies the learning rate."""

    engine: Engine
    optimizer: Optimizer
    seed: int
    steps: int = 0
    rate_scale: float = 1.0
    _tables: dict[Objective | None, _Tables] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        program = self._program(None)
        places = program.places()
        self.needs_loss = update.GIVEN_LOSS in places
        names = dict.fromkeys(p.arena for p in places if p.arena.startswith(STATE_PREFIX))
        shape, dtype = self.engine.arenas[PARAMS].shape, self.engine.dtype
        self.state = {name: aligned_zeros(shape, dtype) for name in names}
        self._weights = [arena for arena in self.engine.arenas.values() if arena.size]
        self._backup = [(a, np.empty_like(a)) for a in (*self._weights, *self.state.values())]

    def _program(self, goal: Objective | None) -> Program:
        net = self.engine.traced.training
        if goal is None:
            return update.apply_program(net, self.optimizer)
        return update.step_program(net, goal, self.optimizer)

    def bind(self, goal: Objective | None, arrays: Mapping[str, Array], batch_size: int) -> Steps:
        """Steps on rows of `arrays` or, without a goal, on the gradients in them."""
        if goal not in self._tables:
            compiled, dtype = self.engine.compile(self._program(goal)), self.engine.dtype
            per_step = np.empty((WINDOW, len(compiled.columns)), dtype)
            self._tables[goal] = _Tables(compiled, per_step, np.zeros((WINDOW, 2), dtype))
        return Steps(self, self._tables[goal], arrays, batch_size)

    @property
    def steps_left_in_window(self) -> int:
        return WINDOW - self.steps % WINDOW

    def back_up(self) -> None:
        for live, copy in self._backup:
            copy[...] = live

    def restore(self) -> None:
        for live, copy in self._backup:
            live[...] = copy

    def is_finite(self) -> bool:
        return all(np.isfinite(arena).all() for arena in self._weights)


class Steps:
    """A compiled step, bound to its data."""

    def __init__(
        self, stepper: Stepper, tables: _Tables, arrays: Mapping[str, Array], batch_size: int
    ) -> None:
        self._stepper, self._tables, self._batch_size = stepper, tables, batch_size
        memory = {**stepper.engine.arenas, **stepper.state, **arrays}
        memory |= {PER_STEP: tables.per_step, LOSSES: tables.losses}
        self._run = tables.compiled.executable.bind(memory, batch_size)
        self._least_loss = _CLEARLY_NEGATIVE if stepper.optimizer._scales_with_loss else -np.inf

    def take(self, start: int, stop: int) -> Array:
        """Train on positions `start` up to `stop`, which must end within the current window.

        Gives a view of each step's loss and its denominator. If a step goes wrong, the run is left
        just before that step; if the call is interrupted, where it began.
        """
        stepper, first_step = self._stepper, self._stepper.steps
        stepper.back_up()
        try:
            reported = self._attempt(start, stop)
            if self._is_sound(reported):
                stepper.steps = first_step + len(reported)
                return reported
        except BaseException:
            stepper.restore()
            stepper.steps = first_step
            raise
        last_loss = float(reported[-1, 0])
        stepper.restore()
        if len(reported) == 1:
            raise self._failure(last_loss)
        # Steps repeat exactly, so halving finds the one that failed.
        middle = start + len(reported) // 2 * self._batch_size
        return np.concatenate([self.take(start, middle).copy(), self.take(middle, stop)])

    def _attempt(self, start: int, stop: int) -> Array:
        stepper, tables = self._stepper, self._tables
        row = stepper.steps % WINDOW
        window = (stepper.steps - row, stepper.rate_scale)
        count = ceil_div(stop - start, self._batch_size)
        if row + count > WINDOW:
            raise ValueError("steps must end within the window of the per-step table")
        if tables.window != window:
            tables.window = None
            tables.compiled.fill(tables.per_step, stepper.seed, *window)
            tables.window = window
        self._run(start, stop, row)
        return tables.losses[row : row + count]

    def _is_sound(self, reported: Array) -> bool:
        losses = reported[:, 0].tolist()
        in_range = -np.inf < sum(losses) < np.inf and min(losses) >= self._least_loss
        return in_range and self._stepper.is_finite()

    def _failure(self, loss: float) -> Exception:
        stepper = self._stepper
        if -np.inf < loss < self._least_loss:
            return uphill(stepper.optimizer, f"the loss is {loss:.4g} at step {stepper.steps}")
        what = "made a weight infinite or NaN" if np.isfinite(loss) else f"has a loss of {loss}"
        if not stepper.is_finite():
            advice = "The model's weights were not finite before it."
        else:
            cause = (
                "lower the learning rate, or set grad_clip"
                if stepper.steps or np.isfinite(loss)
                else "scale the inputs and targets, and look for a log or root of 0 or less"
            )
            advice = f"The model keeps its last finite weights; {cause}."
        return DivergenceError(f"training diverged: step {stepper.steps} {what}. {advice}")


def uphill(optimizer: Optimizer, fault: str) -> ConfigError:
    return ConfigError(
        f"{fault}, but {type(optimizer).__name__} scales its step by the loss, so it needs one "
        "of 0 or more; shift the loss, or use an optimizer such as Adam"
    )
