"""Learning-rate schedules."""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated, TypeAlias

from minidx import ops
from minidx.config import Config
from minidx.config.rules import COUNT, NON_NEGATIVE, Count, NonNegative, Positive, Rule
from minidx.errors import ConfigError
from minidx.ops import Tensor


class Schedule(Config, abstract=True):
    """The base class of learning-rate schedules.

    Pass a schedule as an optimizer's `lr`, `l1` or `l2`. Schedules count training steps (batches),
    not epochs. To write one, subclass this class, declare the options as annotated fields, and
    define `at`.
    """

    def at(self, t: Tensor) -> Tensor:
        """Return the value at step `t`, counted from 0, computed with `minidx.ops`."""
        raise ConfigError(f"{type(self).__name__} must define at(self, t)")


_RATE = Rule(
    f"{NON_NEGATIVE.wants}, or a schedule",
    lambda value: isinstance(value, Schedule) or NON_NEGATIVE.accepts(value),
)
Rate: TypeAlias = Annotated[float | Schedule, _RATE]
"""The annotation for an optimizer's field that takes a number of 0 or more, or a `Schedule`."""


def value_at(rate: float | Schedule, t: Tensor) -> Tensor:
    return rate.at(t) if isinstance(rate, Schedule) else ops.constant(rate)


class LinearDecay(Schedule):
    """Linear decay: `max(start - decay * t, decay)` at step `t`.

    Args:
        start: The value at step 0.
        decay: The decrease in each step. It is also the lowest value.
    """

    start: NonNegative
    decay: NonNegative

    def at(self, t: Tensor) -> Tensor:
        return ops.maximum(self.start - self.decay * t, self.decay)


class CosineDecay(Schedule):
    """Cosine annealing from `start` to `end`.

    Args:
        start: The value at step 0.
        end: The value from step `steps` on.
        steps: The length of the decay, in training steps (batches), not epochs.
    """

    start: NonNegative
    end: NonNegative
    steps: Count

    def at(self, t: Tensor) -> Tensor:
        angle = math.pi * ops.minimum(t / self.steps, 1)
        return self.end + (self.start - self.end) * 0.5 * (1 + ops.cos(angle))


class StepDecay(Schedule):
    """Step decay: `start * gamma ** floor(t / every)` at step `t`.

    Args:
        start: The value at step 0.
        gamma: The factor of each reduction.
        every: The interval between reductions, in training steps (batches), not epochs.
    """

    start: NonNegative
    gamma: Positive
    every: Count

    def at(self, t: Tensor) -> Tensor:
        return self.start * ops.exp(ops.floor(t / self.every) * math.log(self.gamma))


class ExponentialDecay(Schedule):
    """Exponential decay from `start` to `end`, by the same factor in each step.

    Args:
        start: The value at step 0, which must be above 0.
        end: The value from step `steps` on, which must be above 0.
        steps: The length of the decay, in training steps (batches), not epochs.
    """

    start: Positive
    end: Positive
    steps: Count

    def at(self, t: Tensor) -> Tensor:
        return self.start * (self.end / self.start) ** ops.minimum(t / self.steps, 1)


class Piecewise(Schedule):
    """Runs several schedules or constant values one after another.

    For example, `Piecewise((1000, 1e-2), (500, CosineDecay(1e-2, 0, 500)))` is constant for 1000
    steps and then decays.

    Args:
        *pieces: Pairs of a number of steps and a value or schedule. Each schedule starts at its own
            step 0. The last piece continues after its steps are over.
    """

    steps: tuple[int, ...]
    rates: tuple[Rate, ...]

    def __init__(self, *pieces: tuple[int, float | Schedule]) -> None:
        if any(not isinstance(piece, tuple | list) or len(piece) != 2 for piece in pieces):
            raise ConfigError(f"Piecewise takes pairs of (steps, rate), not {pieces!r}")
        self._assign({"steps": [p[0] for p in pieces], "rates": [p[1] for p in pieces]})

    def _check(self) -> None:
        if not self.steps or len(self.steps) != len(self.rates):
            raise ConfigError("Piecewise needs one or more pieces, each with its steps and a rate")
        for k, (steps, rate) in enumerate(zip(self.steps, self.rates, strict=True)):
            COUNT.check(f"Piecewise: the steps of piece {k}", steps)
            _RATE.check(f"Piecewise: the rate of piece {k}", rate)

    def at(self, t: Tensor) -> Tensor:
        value = value_at(self.rates[0], t)
        for start, rate in zip(itertools.accumulate(self.steps), self.rates[1:], strict=False):
            value = ops.where(t < start, value, value_at(rate, ops.relu(t - start)))
        return value

    def _written_arguments(self) -> Iterator[tuple[str, object]]:
        return (("", piece) for piece in zip(self.steps, self.rates, strict=True))


class CosineCycles(Schedule):
    """A cyclical learning rate, which rises from 0 to `peak` and falls back in each cycle.

    Args:
        peak: The highest value.
        steps: The length of the first cycle, in training steps. Each later cycle is twice as long
            as the one before, so cycle `k` ends at step `(2 ** k - 1) * steps`.
    """

    peak: NonNegative
    steps: Count

    def at(self, t: Tensor) -> Tensor:
        cycles = ops.log1p(t / self.steps) / math.log(2)
        return self.peak * (0.5 - 0.5 * ops.cos(2 * math.pi * cycles))
