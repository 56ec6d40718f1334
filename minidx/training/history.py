"""The result of `fit`, and the hook that fills it in."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from minidx.shapes import Array
from minidx.training.loop import EpochEnd, Hook
from minidx.training.run import Run


@dataclass
class History:
    """The results of one call of `fit`.

    Args:
        loss: The mean training loss of each epoch. Each batch's loss is measured before its update.
        validation_loss: The loss on the validation set at the end of each epoch, in inference mode.
            It is empty without `validation`.
        metric: The metric on the validation set at the end of each epoch. It is empty without
            `metric`.
        best_epoch: The index of the best epoch in these lists. It is `None` without early stopping,
            or if the best epoch came before training was resumed.
        stopped_early: Whether early stopping or `on_epoch` ended the call.
        validation_rows: The indices of the rows that were held out, if `validation` was a fraction.
    """

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    metric: list[float] = field(default_factory=list)
    best_epoch: int | None = None
    stopped_early: bool = False
    validation_rows: Array | None = field(default=None, repr=False, compare=False)


def asks_to_stop(answer: object) -> bool:
    """Whether a callback returned true. Other truthy values may be returned by accident."""
    return answer is True or answer is np.True_


class HistoryKeeper(Hook):
    """Adds each epoch to `history`, and then shows that to the user's `on_epoch`."""

    def __init__(
        self, run: Run, history: History, on_epoch: Callable[[History], object] | None
    ) -> None:
        self._run, self._history, self._on_epoch = run, history, on_epoch
        self._first, self._answer = run.progress.position.epoch, object()

    def wants_stop(self) -> bool:
        return asks_to_stop(self._answer)

    def after_epoch(self, end: EpochEnd) -> None:
        history, best = self._history, end.progress.stopping.best_epoch
        history.loss.append(end.loss)
        if end.validation_loss is not None:
            history.validation_loss.append(end.validation_loss)
        if end.metric is not None:
            history.metric.append(end.metric)
        history.best_epoch = None if best is None or best < self._first else best - self._first
        if self._on_epoch is not None:
            with self._run.backend.lent():
                self._answer = self._on_epoch(history)
