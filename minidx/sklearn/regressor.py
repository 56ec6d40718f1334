"""`MLPRegressor`."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if

from minidx.errors import DataError
from minidx.functions.arrays import as_numbers
from minidx.metrics import r2
from minidx.shapes import Array, FloatArray
from minidx.sklearn.base import Perceptron, Task
from minidx.sklearn.data import Matrix


@dataclass(eq=False, repr=False)
class _LossArgument:
    """As the last base class, it puts `loss` first in the signature, where scikit-learn has it."""

    loss: Literal["squared_error", "poisson"] = "squared_error"


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, Perceptron, _LossArgument):
    """A drop-in replacement for `sklearn.neural_network.MLPRegressor`, compiled to machine code.

    It has scikit-learn's arguments, defaults and fitted attributes, with the same meanings. Only
    the additions are listed here.

    Args:
        dropout: The dropout probability after each hidden layer. It can't be combined with `net` or
            with `solver="lbfgs"`.
        net: A minidx net to use instead of `hidden_layer_sizes` and `activation`. It must have one
            output for each column of `y`.
        dtype: The precision of the model, as in `net.build`. It doesn't follow the data's dtype.
            `solver="lbfgs"` always uses float64.
        backend: "auto", "native", "numpy" or "cuda", as in `net.build`.
        threads: The number of threads, as in `net.build`.

    Attributes:
        model_ (Model): The fitted model, to save or export. With `loss="poisson"` it outputs the
            logarithm of the prediction.
    """

    @available_if(Perceptron._has_partial_fit)
    def partial_fit(self, X: Matrix, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train for one more epoch on these rows. It is not available with `solver="lbfgs"`.

        Args:
            X: The samples, of shape `(rows, features)`: an array, a DataFrame or a sparse matrix.
            y: The targets, of shape `(rows,)` or `(rows, outputs)`.
            sample_weight: A weight of 0 or more for each row.
        """
        with self._unchanged_on_error():
            policy = self._policy(X, y, sample_weight, is_partial=True)
        policy.train(epochs=1)
        return self

    def predict(self, X: Matrix) -> FloatArray:
        """Predict values of shape `(rows,)`, or `(rows, outputs)` if `y` had several columns."""
        predictions = self._linked(self._outputs(X))
        return predictions[:, 0] if self.n_outputs_ == 1 else predictions

    def _linked(self, outputs: Array) -> Array:
        return np.exp(outputs) if self.out_activation_ == "exp" else outputs

    def _task(self, y: Array, *, is_first: bool, is_partial: bool) -> Task:
        targets = as_numbers("y", y).reshape(len(y), -1)
        if self.loss == "squared_error":
            return Task(targets, targets.shape[1], "identity")
        if len(negative := np.flatnonzero((targets < 0).any(1))):
            row = negative[0]
            raise DataError(f'y has {y[row]} in row {row}, but loss="poisson" needs 0 or more')
        return Task(targets, targets.shape[1], "exp")

    def _validation_score(self, outputs: Array, targets: Array, weight: Array | None) -> float:
        predictions = self._linked(outputs)
        if not np.isfinite(predictions).all():
            return np.nan
        if weight is None:
            return r2(predictions, targets)
        return r2_score(targets, predictions, sample_weight=weight)
