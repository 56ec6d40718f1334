"""scikit-learn's fitted attributes, learning-rate schedules and stopping rule, as a `Hook`."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from minidx.errors import DivergenceError
from minidx.functions.function import Function
from minidx.models.dataset import Dataset
from minidx.models.objective import SAMPLE_WEIGHT, TARGET
from minidx.models.passes import predict
from minidx.shapes import Array
from minidx.sklearn.arguments import Arguments
from minidx.training.batches import Batches
from minidx.training.loop import EpochEnd, Hook, run_epochs
from minidx.training.model_run import ModelRun
from minidx.training.progress import Position

_AUTO_BATCH_SIZE = 200
# learning_rate="adaptive" divides the rate by the first on each plateau, down to the second.
_RATE_DIVISOR, _LEAST_RATE = 5, 1e-6


class FittedAttributes(Arguments, ABC):
    """As in scikit-learn, `n_iter_` covers one call, and the other attributes all calls."""

    n_iter_: int
    t_: int
    loss_: float
    loss_curve_: list[float]
    best_loss_: float | None
    validation_scores_: list[float] | None
    best_validation_score_: float | None
    _stalled_epochs: int

    @abstractmethod
    def _validation_score(self, outputs: Array, targets: Array, weight: Array | None) -> float:
        """What `score` gives, without the checks that would cost more than an epoch."""

    def _clear_attributes(self) -> None:
        self.t_, self.loss_curve_, self._stalled_epochs = 0, [], 0
        self.best_loss_ = self.validation_scores_ = self.best_validation_score_ = None


@dataclass
class Policy(Hook):
    """One fit of `estimator` that has passed every check."""

    estimator: FittedAttributes
    run: ModelRun
    step: Function
    training: Dataset
    validation: Dataset | None
    rng: np.random.RandomState

    def train(self, epochs: int) -> bool:
        """Returns whether the epochs ran out before the stopping rule was met."""
        size = self.estimator.batch_size
        self._batches = Batches(
            self.step, self.training.arguments(), _AUTO_BATCH_SIZE if size == "auto" else int(size)
        )
        self._best = None if self.validation is None else self.run.weights()
        self.estimator.n_iter_, self._is_over = 0, False
        try:
            return not run_epochs(self.run, self._epoch, epochs, [self])
        except KeyboardInterrupt:
            warnings.warn(f"interrupted after {self.estimator.n_iter_} whole epochs", stacklevel=3)
            return False
        except DivergenceError as error:
            error.add_note("Lower learning_rate_init, or scale X and y, as StandardScaler does.")
            raise
        finally:
            if self._best:
                self.run.engine.assign(self._best)

    def _epoch(self) -> Iterable[Batches]:
        self.run.progress.position = Position()  # an interrupted epoch is never taken up again
        if self.estimator.shuffle:
            self.rng.shuffle(self._batches.order)
        return [self._batches]

    def wants_stop(self) -> bool:
        return self._is_over

    def after_epoch(self, end: EpochEnd) -> None:
        mlp = self.estimator
        mlp.loss_ = end.loss
        mlp.loss_curve_.append(end.loss)
        mlp.n_iter_, mlp.t_ = mlp.n_iter_ + 1, mlp.t_ + len(self.training)
        self._say(f"epoch {mlp.n_iter_}: loss {end.loss:.8f}")
        gain = self._gain()
        if gain > 0 and self._best:
            self._best = self.run.weights()
        mlp._stalled_epochs = 0 if gain >= mlp.tol else mlp._stalled_epochs + 1
        self._is_over = not self._goes_on()

    def _gain(self) -> float:
        """This epoch's improvement on the best so far. Also updates the best."""
        mlp = self.estimator
        if self.validation is None:
            least = math.inf if mlp.best_loss_ is None else mlp.best_loss_
            mlp.best_loss_ = min(least, mlp.loss_)
            return least - mlp.loss_
        arrays, outputs = self.validation.arrays, predict(self.run.engine, self.validation)
        score = mlp._validation_score(outputs, arrays[TARGET], arrays.get(SAMPLE_WEIGHT))
        best = -math.inf if mlp.best_validation_score_ is None else mlp.best_validation_score_
        mlp.best_validation_score_ = max(best, score)
        mlp.validation_scores_ = mlp.validation_scores_ or []
        mlp.validation_scores_.append(score)
        self._say(f"epoch {mlp.n_iter_}: validation score {score:.6f}")
        return score - best

    def _goes_on(self) -> bool:
        """Set the next epoch's learning rate, and return whether to run that epoch."""
        mlp, progress = self.estimator, self.run.progress
        schedule = mlp.learning_rate if mlp.solver == "sgd" else "constant"
        if schedule == "invscaling":
            progress.rate_scale = (mlp.t_ + 1) ** -float(mlp.power_t)
        if mlp._stalled_epochs <= mlp.n_iter_no_change:
            return True
        rate = mlp.learning_rate_init * progress.rate_scale
        plateau = f"{mlp._stalled_epochs} epochs in a row improved by less than tol={mlp.tol}"
        if schedule != "adaptive" or rate <= _LEAST_RATE:
            self._say(f"{plateau}; stopping")
            return False
        self._say(f"{plateau}; the learning rate is now {rate / _RATE_DIVISOR:g}")
        progress.rate_scale, mlp._stalled_epochs = progress.rate_scale / _RATE_DIVISOR, 0
        return True

    def _say(self, message: str) -> None:
        if self.estimator.verbose:
            print(message)
