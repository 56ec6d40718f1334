"""What the classifier and the regressor share: the checks and the set-up of a fit."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from minidx.errors import ConfigError, DataError, ShapeError
from minidx.functions.arrays import column_names
from minidx.gradients import GradClass
from minidx.models.aliases import AnyModel
from minidx.models.dataset import Dataset
from minidx.models.model import engine_of
from minidx.models.objective import SAMPLE_WEIGHT
from minidx.models.passes import predict
from minidx.models.statistics import learn_from_first_data
from minidx.shapes import Array, is_tuple, refuse_masked
from minidx.sklearn import data, weights
from minidx.sklearn.data import Matrix
from minidx.sklearn.lbfgs import fit_by_lbfgs
from minidx.sklearn.policy import FittedAttributes, Policy
from minidx.sklearn.solvers import LOSSES, AdamSolver, Penalised, SGDSolver
from minidx.training.trainer import Trainer, run_of, step_of


@dataclass(frozen=True)
class Task:
    """What the targets ask of the net. `link` names the function from outputs to predictions."""

    targets: Array
    outputs: int
    link: str


class Perceptron(FittedAttributes, BaseEstimator):
    """The base of both estimators."""

    n_features_in_: int
    n_outputs_: int
    n_layers_: int
    out_activation_: str
    _trainer: Trainer[Any, Any, Any]

    @abstractmethod
    def _task(self, y: Array, *, is_first: bool, is_partial: bool) -> Task: ...

    def _row_weights(self, task: Task, weight: Array | None) -> Array | None:
        return weight

    def _strata(self, rows: Dataset) -> Array | None:
        return None

    @property
    def model_(self) -> AnyModel:
        """The fitted `minidx.Model`, to save or export. It doesn't apply `out_activation_`."""
        check_is_fitted(self)
        return self._trainer.model

    @property
    def coefs_(self) -> list[Array]:
        """Each layer's weight matrix, of shape `(inputs, outputs)`, as a writable view."""
        return weights.of_class(self.model_, GradClass.CONNECTIVE)

    @coefs_.setter
    def coefs_(self, values: Iterable[ArrayLike]) -> None:
        weights.assign(self.coefs_, values)

    @property
    def intercepts_(self) -> list[Array]:
        """Each layer's bias vector, as a writable view."""
        return weights.of_class(self.model_, GradClass.BIAS)

    @intercepts_.setter
    def intercepts_(self, values: Iterable[ArrayLike]) -> None:
        weights.assign(self.intercepts_, values)

    def fit(self, X: Matrix, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train until the loss or the validation score stops improving, or for `max_iter` epochs.

        Reaching `max_iter` gives a `ConvergenceWarning`. Invalid arguments or data raise a
        `ValueError` and leave the estimator unchanged.

        Args:
            X: The samples, of shape `(rows, features)`: an array, a DataFrame or a sparse matrix.
            y: The labels or the targets, with one entry or one row for each sample.
            sample_weight: A weight of 0 or more for each row.
        """
        with self._unchanged_on_error():
            policy = self._policy(X, y, sample_weight, is_partial=False)
        if self.solver == "lbfgs":
            fit_by_lbfgs(self, policy.run.engine, policy.training)
        elif policy.train(self.max_iter):
            warnings.warn(
                f"{type(self).__name__} was still improving after max_iter={self.max_iter} "
                "epochs; raise max_iter or learning_rate_init, or scale the data",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _has_partial_fit(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError('partial_fit needs a stochastic solver, not solver="lbfgs"')
        return True

    def __getstate__(self) -> dict[str, object]:
        """The trainer goes as plain values, since its loss and its solver are private classes."""
        state = dict(vars(self))
        if "_trainer" in state:
            model, _, solver, *rest = self._trainer.__getstate__()
            state["_trainer"] = (model, isinstance(solver, SGDSolver), vars(solver), *rest)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state.get("_trainer"), tuple):
            model, is_sgd, options, *rest = state["_trainer"]
            solver = (SGDSolver if is_sgd else AdamSolver)(**options)
            self._trainer = object.__new__(Trainer)
            self._trainer.__setstate__((model, LOSSES[self.out_activation_], solver, *rest))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_trainer")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _outputs(self, X: Matrix) -> Array:
        engine = engine_of(self.model_)
        refuse_masked("X", X)
        x = validate_data(self, X, reset=False, accept_sparse="csr", allow_nd=self.net is not None)
        outputs: Array = predict(engine, data.checked_inputs(engine, x))
        return outputs

    @contextmanager
    def _unchanged_on_error(self) -> Iterator[None]:
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            vars(self).clear()
            vars(self).update(before)
            raise

    def _policy(
        self, X: Matrix, y: ArrayLike, sample_weight: object, *, is_partial: bool
    ) -> Policy:
        """Check the arguments and the data, and set up the model and its trainer."""
        self._check_arguments()
        if is_partial and self.early_stopping:
            raise ConfigError("partial_fit runs one epoch, so it can't take early_stopping=True")
        is_first = not (self.__sklearn_is_fitted__() and (is_partial or self.warm_start))
        x, y = self._validated(X, y, reset=is_first)
        task = self._task(y, is_first=is_first, is_partial=is_partial)
        rng = check_random_state(self.random_state)
        if is_first:
            model = self._start(task, rng)
        else:
            model = self.model_
            self._check_continuation(task)
        weight = self._row_weights(task, data.checked_weights(sample_weight, len(y)))
        engine, loss = engine_of(model), LOSSES[task.link]
        inputs = data.checked_inputs(engine, x)
        rows = Dataset.for_loss(
            inputs, model.output_shape, engine.dtype, loss, task.targets, weight
        )
        penalised = Penalised(**vars(rows.objective), alpha=float(self.alpha))
        rows = replace(rows, objective=penalised)
        if is_first or not is_partial:
            # Warm starts from one random_state must not repeat their dropout masks.
            self._trainer = Trainer(model, loss, self._optimizer(), self._seed(rng) + self.t_)
        training, validation = rows, None
        if self.early_stopping and self.solver != "lbfgs":
            training, validation = self._split(rows, rng)
        learn_from_first_data(engine, lambda: [training], column_names(X))
        training, validation = data.converted(training), validation and data.converted(validation)
        return Policy(
            self, run_of(self._trainer), step_of(self._trainer), training, validation, rng
        )

    def _validated(self, X: Matrix, y: ArrayLike, *, reset: bool) -> tuple[Matrix, Array]:
        refuse_masked("X", X)
        refuse_masked("y", y)
        options = {"accept_sparse": "csr", "allow_nd": self.net is not None, "multi_output": True}
        x, targets = validate_data(self, X, y, reset=reset, **options)
        targets = targets if isinstance(targets, np.ndarray) else targets.toarray()
        return x, column_or_1d(targets, warn=True) if targets.shape[1:] == (1,) else targets

    def _seed(self, rng: np.random.RandomState) -> int:
        """A plain net needs no seed. Drawing none keeps `rng` in step with scikit-learn's."""
        return int(rng.randint(2**31 - 1)) if self.dropout or self.net is not None else 0

    def _start(self, task: Task, rng: np.random.RandomState) -> AnyModel:
        net = self._net(self.n_features_in_, task.outputs)
        # L-BFGS stops on changes that are too small for float32.
        dtype = "float64" if self.solver == "lbfgs" else self.dtype
        model = net.build(self._seed(rng), dtype=dtype, backend=self.backend, threads=self.threads)
        if self.net is None:
            weights.draw(model, self.activation, rng)
        _check_last_layer(model, task)
        self.n_outputs_, self.out_activation_ = task.outputs, task.link
        self.n_layers_ = len(weights.of_class(model, GradClass.CONNECTIVE)) + 1
        self._clear_attributes()
        return model

    def _check_continuation(self, task: Task) -> None:
        afresh = "to start afresh, call fit with warm_start=False"
        if (task.outputs, task.link) != (self.n_outputs_, self.out_activation_):
            raise DataError(
                f"y needs {task.outputs} {task.link} outputs, but the fitted net has "
                f"{self.n_outputs_} {self.out_activation_} outputs; {afresh}"
            )
        if (net := self._net(self.n_features_in_, task.outputs)) != self.model_.net:
            raise ConfigError(
                f"the arguments describe {net!r}, but {self.model_.net!r} was fitted; {afresh}"
            )

    def _split(self, rows: Dataset, rng: np.random.RandomState) -> tuple[Dataset, Dataset]:
        if math.ceil(self.validation_fraction * len(rows)) < 2:
            raise DataError(
                f"validation_fraction={self.validation_fraction} of {len(rows)} rows leaves fewer "
                "than 2 for early stopping to score; raise it"
            )
        parts = train_test_split(
            np.arange(len(rows)),
            test_size=self.validation_fraction,
            random_state=rng,
            stratify=self._strata(rows),
        )
        training, validation = (data.subset(rows, chosen) for chosen in parts)
        for name, part in (("training", training), ("validation", validation)):
            if SAMPLE_WEIGHT in part.arrays and not part.arrays[SAMPLE_WEIGHT].any():
                raise DataError(f"early stopping's {name} rows all have a weight of zero")
        return training, validation


def _check_last_layer(model: AnyModel, task: Task) -> None:
    if is_tuple(model.input_shape):
        raise ShapeError(f"the net takes a tuple of shape {model.input_shape}, but X is one array")
    if model.output_shape != (task.outputs,):
        raise ShapeError(
            f"the net gives shape {model.output_shape}, but y needs shape {(task.outputs,)}"
        )
    net = engine_of(model).traced.inference
    for last in net.endings(net.output):
        if task.link != "identity" and (
            last.target_moments or last.layer._output_kind in ("softmax", "sigmoid")
        ):
            raise ConfigError(
                f"the net ends in {last.layer!r}, but the estimator applies {task.link} to its "
                "outputs itself; remove that layer"
            )
