"""The epochs of a fit: their records, the rate's schedule and the stopping rule."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidx.errors import DivergenceError
from minidx.models.objective import SAMPLE_WEIGHT, TARGET
from minidx.models.rows import Rows
from minidx.models.traced import INPUT
from minidx.shapes import Array
from minidx.sklearn import data
from minidx.sklearn.arguments import Arguments
from minidx.training.epochs import Epochs
from minidx.training.state import Position
from minidx.training.trainer import Trainer

_AUTO_BATCH_SIZE = 200
# learning_rate="adaptive" divides the rate by the first on each plateau, down to the second.
_RATE_DIVISOR, _LEAST_RATE = 5, 1e-6


@dataclass(frozen=True)
class Plan:
    """A fit that has passed every check."""

    training: Rows
    validation: Rows | None
    rng: np.random.RandomState


class Run(Arguments, ABC):
    """As in scikit-learn, `n_iter_` counts one call's epochs, and the other records all calls'."""

    n_iter_: int
    t_: int
    loss_: float
    loss_curve_: list[float]
    best_loss_: float | None
    validation_scores_: list[float] | None
    best_validation_score_: float | None

    _trainer: Trainer[Any, Any, Any]
    _stalled_epochs: int

    @abstractmethod
    def _validation_score(self, outputs: Array, targets: Array, weight: Array | None) -> float:
        """What `score` gives, without the checks that would cost more than an epoch."""

    def _clear_records(self) -> None:
        self.t_, self.loss_curve_, self._stalled_epochs = 0, [], 0
        self.best_loss_ = self.validation_scores_ = self.best_validation_score_ = None

    def _train(self, plan: Plan, epochs: int) -> bool:
        """Gives whether the epochs ran out before the stopping rule was met."""
        arenas = self._trainer.model._engine.arenas.values()
        best = [(arena, arena.copy()) for arena in arenas] if self.early_stopping else []
        self.n_iter_ = 0
        try:
            for _ in self._epochs(plan, epochs):
                if self._judge_epoch(plan.validation):
                    for arena, kept in best:
                        kept[...] = arena
                if not self._goes_on():
                    return False
        except KeyboardInterrupt:
            warnings.warn(f"interrupted after {self.n_iter_} whole epochs", stacklevel=3)
            return False
        except DivergenceError as error:
            error.add_note("Lower learning_rate_init, or scale X and y, as StandardScaler does.")
            raise
        finally:
            for arena, kept in best:
                arena[...] = kept
        return True

    def _epochs(self, plan: Plan, count: int) -> Iterator[None]:
        """Pauses after each epoch, once its loss is on record."""
        order = np.arange(len(plan.training))
        size = _AUTO_BATCH_SIZE if self.batch_size == "auto" else int(self.batch_size)
        passes = Epochs(self._trainer._stepper, plan.training, size, shuffle=False)
        for _ in range(count):
            if self.shuffle:
                plan.rng.shuffle(order)
            for _ in passes.run(position := Position(rows=len(order)), order):
                pass
            self.loss_ = position.loss_sum / position.denominator
            self.loss_curve_.append(self.loss_)
            self.n_iter_, self.t_ = self.n_iter_ + 1, self.t_ + len(order)
            self._say(f"epoch {self.n_iter_}: loss {self.loss_:.8f}")
            yield

    def _judge_epoch(self, validation: Rows | None) -> bool:
        """Count the epochs in a row that gained less than `tol`. Gives whether this is the best."""
        if validation is None:
            least = math.inf if self.best_loss_ is None else self.best_loss_
            gain, self.best_loss_ = least - self.loss_, min(least, self.loss_)
        else:
            arrays, best = validation.arrays, self.best_validation_score_
            outputs = data.outputs(self._trainer.model, arrays[INPUT])
            score = self._validation_score(outputs, arrays[TARGET], arrays.get(SAMPLE_WEIGHT))
            best = -math.inf if best is None else best
            gain, self.best_validation_score_ = score - best, max(best, score)
            self.validation_scores_ = self.validation_scores_ or []
            self.validation_scores_.append(score)
            self._say(f"epoch {self.n_iter_}: validation score {score:.6f}")
        self._stalled_epochs = 0 if gain >= self.tol else self._stalled_epochs + 1
        return gain > 0

    def _goes_on(self) -> bool:
        """Set the next epoch's rate, or say that there is to be none."""
        stepper = self._trainer._stepper
        schedule = self.learning_rate if self.solver == "sgd" else "constant"
        if schedule == "invscaling":
            stepper.rate_scale = (self.t_ + 1) ** -float(self.power_t)
        if self._stalled_epochs <= self.n_iter_no_change:
            return True
        rate = self.learning_rate_init * stepper.rate_scale
        plateau = f"{self._stalled_epochs} epochs in a row gained less than tol={self.tol}"
        if schedule != "adaptive" or rate <= _LEAST_RATE:
            self._say(f"{plateau}; stopping")
            return False
        self._say(f"{plateau}; the rate is now {rate / _RATE_DIVISOR:g}")
        stepper.rate_scale, self._stalled_epochs = stepper.rate_scale / _RATE_DIVISOR, 0
        return True

    def _say(self, message: str) -> None:
        if self.verbose:
            print(message)
