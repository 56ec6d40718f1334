"""The settings that `fit` takes for stopping, slowing down, saving and recording."""

import os
import time
from dataclasses import KW_ONLY
from datetime import timedelta
from typing import Annotated, Literal, TypeAlias

from minidx.config import COUNT, Config, Count, Fraction, NonNegative, Rule, is_number, optional
from minidx.files import PathLike

INSIDE_0_1 = Rule("a number between 0 and 1", lambda v: is_number(v) and 0 < v < 1)
_PATH = Rule("a path", lambda v: isinstance(v, str | os.PathLike) and bool(os.fspath(v)))
_INTERVAL = Rule(
    "a whole number of steps, 1 or more, or a positive datetime.timedelta",
    lambda v: COUNT.accepts(v) or (isinstance(v, timedelta) and v > timedelta(0)),
)

_Path: TypeAlias = Annotated[PathLike, _PATH]
_Interval: TypeAlias = Annotated[int | timedelta, _INTERVAL]

NO_LIMIT = 1 << 62


# These are `abstract` only in that they have no JSON form.
class Patience(Config, abstract=True):
    """A rule that fires after `patience` epochs in a row without a gain."""

    patience: Count = 10
    _: KW_ONLY
    min_delta: NonNegative = 0.0
    monitor: Literal["loss", "metric"] = "loss"


class EarlyStopping(Patience, abstract=True):
    """Ends `fit` after `patience` epochs in a row that fail to beat the best by over `min_delta`.

    `monitor` is `"loss"` (the validation loss; without validation, the training loss) or
    `"metric"` (higher is better). With `restore_best`, `fit` leaves the best epoch's weights in
    the model, whether or not it stopped early.
    """

    _: KW_ONLY
    restore_best: bool = True


class Plateau(Patience, abstract=True):
    """Multiplies the learning rate by `factor` each time that `EarlyStopping` would stop.

    The rate never falls below `min_scale` times the optimizer's own.
    """

    _: KW_ONLY
    factor: Annotated[float, INSIDE_0_1] = 0.1
    min_scale: Fraction = 0.0


class Checkpoints(Config, abstract=True):
    """Saves the trainer into `folder`, and keeps the last `keep` files.

    `every` is a number of steps or a `timedelta`. `fit` also saves at its end and on Ctrl-C.
    `Trainer.load(folder)` reads the latest.
    """

    folder: _Path
    every: _Interval = timedelta(minutes=1)
    keep: Count = 3


class Recording(Config, abstract=True):
    """Appends a JSON Lines record of the run to `path`, which `read_record` reads.

    It gets a line for each epoch; one with the loss, rate and gradient norms at each `every`; and
    one with all weights at each `weights_every`. Both are a number of steps or a `timedelta`.
    """

    path: _Path
    every: _Interval = 100
    weights_every: Annotated[int | timedelta | None, optional(_INTERVAL)] = None


class Timer:
    """Says when an interval has passed. Steps fall due at its multiples, wherever a run began."""

    def __init__(self, every: int | timedelta, step: int) -> None:
        self._every = every
        self.restart(step)

    def restart(self, step: int) -> None:
        if isinstance(self._every, timedelta):
            self.step, self._time = NO_LIMIT, time.monotonic() + self._every.total_seconds()
        else:
            self.step, self._time = (step // self._every + 1) * self._every, float("inf")

    def is_due(self, step: int) -> bool:
        return step >= self.step or time.monotonic() >= self._time
