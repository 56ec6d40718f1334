"""Options of `fit`: early stopping, learning-rate reduction, checkpoints and recording."""

import os
import time
from dataclasses import KW_ONLY
from datetime import timedelta
from typing import Annotated, Literal, TypeAlias

from minidx.config import Config
from minidx.config.rules import COUNT, Count, Fraction, NonNegative, Rule, is_number, optional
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


# These classes can be instantiated. `abstract` only means that they have no JSON form.
class Patience(Config, abstract=True):
    """A rule that fires after `patience` epochs in a row without improvement."""

    patience: Count = 10
    _: KW_ONLY
    min_delta: NonNegative = 0.0
    monitor: Literal["loss", "metric"] = "loss"


class EarlyStopping(Patience, abstract=True):
    """Stops training when the model no longer improves: `fit(early_stopping=...)`.

    The patience counter resets when `fit` returns. It survives Ctrl-C and checkpoints.

    Args:
        patience: Stop after this many epochs in a row without improvement.
        min_delta: An epoch counts as an improvement only if it beats the best so far by more than
            this.
        monitor: `"loss"` watches the validation loss, or the training loss if there is no
            validation set. `"metric"` watches the metric, for which higher is better.
        restore_best: Restore the best epoch's weights when `fit` returns, whether or not it stopped
            early. The optimizer's state is not restored.
    """

    _: KW_ONLY
    restore_best: bool = True


class Plateau(Patience, abstract=True):
    """Reduces the learning rate when the model no longer improves: `fit(plateau=...)`.

    The reduction multiplies any schedule, and stays in effect in later calls of `fit`.

    Args:
        patience: Reduce the learning rate after this many epochs in a row without improvement.
        min_delta: An epoch counts as an improvement only if it beats the best so far by more than
            this.
        monitor: `"loss"` watches the validation loss, or the training loss if there is no
            validation set. `"metric"` watches the metric, for which higher is better.
        factor: Each reduction multiplies the learning rate by this number, between 0 and 1.
        min_scale: The lowest learning rate, as a fraction of the optimizer's own.
    """

    _: KW_ONLY
    factor: Annotated[float, INSIDE_0_1] = 0.1
    min_scale: Fraction = 0.0


class Checkpoints(Config, abstract=True):
    """Saves checkpoints during training: `fit(checkpoints=...)`.

    `fit` also saves one when it returns and on Ctrl-C. `Trainer.load(folder)` loads the latest.

    Args:
        folder: The folder for the files, which is created if needed. If it has a checkpoint from a
            later step than the trainer's, `fit` raises `ConfigError`.
        every: The interval between checkpoints, as a number of steps or a `timedelta`.
        keep: The number of recent checkpoints to keep. Older ones are deleted.
    """

    folder: _Path
    every: _Interval = timedelta(minutes=1)
    keep: Count = 3


class Recording(Config, abstract=True):
    """Logs a training run to a JSON Lines file: `fit(record=...)`.

    The file gets a line for each epoch, besides the lines below. `read_record` reads it. Recording
    doesn't change the result of training.

    Args:
        path: The file to append to.
        every: How often to log the loss, the learning rate and the gradient norms, as a number of
            steps or a `timedelta`. Each such line costs two extra gradient passes.
        weights_every: How often to log all weights, in the same units. The default is never.
    """

    path: _Path
    every: _Interval = 100
    weights_every: Annotated[int | timedelta | None, optional(_INTERVAL)] = None


class Timer:
    """Tells when an interval has passed. A step interval is due at its multiples, even after a
    resume."""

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
