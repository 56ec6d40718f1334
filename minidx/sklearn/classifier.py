"""`MLPClassifier`."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_expit, log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target, unique_labels

from minidx.config.rules import NON_NEGATIVE, Rule, plain
from minidx.errors import ConfigError, DataError
from minidx.models.dataset import Dataset
from minidx.models.objective import TARGET
from minidx.shapes import Array, FloatArray
from minidx.sklearn.base import Perceptron, Task
from minidx.sklearn.data import Matrix


def _is_class_weight(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(NON_NEGATIVE.accepts(plain(weight)) for weight in value.values())
    return value is None or value == "balanced"


_ClassWeight: TypeAlias = Annotated[
    Mapping[Any, float] | Literal["balanced"] | None,
    Rule('a dict from classes to numbers of 0 or more, "balanced", or None', _is_class_weight),
]


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, Perceptron):
    """A drop-in replacement for `sklearn.neural_network.MLPClassifier`, compiled to machine code.

    It has scikit-learn's arguments, defaults and fitted attributes, with the same meanings. Only
    the additions are listed here.

    Args:
        dropout: The dropout probability after each hidden layer. It can't be combined with `net` or
            with `solver="lbfgs"`.
        net: A minidx net to use instead of `hidden_layer_sizes` and `activation`. It must output
            one logit for each class, or a single logit for two classes, so it must not end in
            `Softmax` or `Sigmoid`.
        dtype: The precision of the model, as in `net.build`. It doesn't follow the data's dtype.
            `solver="lbfgs"` always uses float64.
        backend: "auto", "native", "numpy" or "cuda", as in `net.build`.
        threads: The number of threads, as in `net.build`.
        class_weight: A dict from class to weight, or "balanced". It multiplies `sample_weight`.

    Attributes:
        model_ (Model): The fitted model, to save or export. It outputs logits.
    """

    class_weight: _ClassWeight = field(default=None, kw_only=True)

    @available_if(Perceptron._has_partial_fit)
    def partial_fit(
        self,
        X: Matrix,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        classes: ArrayLike | None = None,
    ) -> Self:
        """Train for one more epoch on these rows. It is not available with `solver="lbfgs"`.

        Args:
            X: The samples, of shape `(rows, features)`: an array, a DataFrame or a sparse matrix.
            y: One label for each row, or a matrix of zeros and ones for a multilabel task.
            sample_weight: A weight of 0 or more for each row.
            classes: Every class that will ever appear in `y`. The first call needs it.
        """
        with self._unchanged_on_error():
            if self.class_weight == "balanced":
                raise ConfigError(
                    'class_weight="balanced" needs all the rows, so partial_fit can\'t take it; '
                    "pass a dict, such as one from sklearn.utils.compute_class_weight"
                )
            if self.__sklearn_is_fitted__():
                if classes is not None:
                    self._check_same_classes("classes", unique_labels(classes))
            elif classes is None:
                raise ConfigError(
                    "the first call of partial_fit must list all the classes in classes="
                )
            else:
                self.classes_: Array = unique_labels(classes)
            policy = self._policy(X, y, sample_weight, is_partial=True)
        policy.train(epochs=1)
        return self

    def predict(self, X: Matrix) -> Array:
        """Predict each row's most probable class, or a row of 0s and 1s for a multilabel task."""
        chosen = self._decide(self._outputs(X))
        return chosen if self._is_multilabel else self.classes_[chosen]

    def predict_proba(self, X: Matrix) -> FloatArray:
        """Predict probabilities of shape `(rows, classes)`, in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Matrix) -> FloatArray:
        """Predict log-probabilities. They stay finite where `predict_proba` underflows to 0."""
        outputs = self._outputs(X)
        return log_expit(outputs) if self._is_multilabel else log_softmax(self._logits(outputs), 1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags = ClassifierTags(multi_label=True)
        return tags

    def _logits(self, outputs: Array) -> Array:
        """One column per class. A single output is the log-odds of the second class."""
        if self.n_outputs_ > 1:
            return outputs
        return np.hstack([np.zeros_like(outputs), outputs])[:, : len(self.classes_)]

    def _decide(self, outputs: Array) -> Array:
        chosen: Array = outputs > 0 if self._is_multilabel else self._logits(outputs).argmax(1)
        return chosen.astype(int)

    def _check_same_classes(self, name: str, classes: Array) -> None:
        if classes.tolist() != self.classes_.tolist():
            raise DataError(
                f"{name} has the classes {classes.tolist()}, but the net was fitted on "
                f"{self.classes_.tolist()}; to start afresh, call fit with warm_start=False"
            )

    def _task(self, y: Array, *, is_first: bool, is_partial: bool) -> Task:
        kind = type_of_target(y, input_name="y", raise_unknown=True)
        if kind not in ("binary", "multiclass", "multilabel-indicator"):
            # scikit-learn's checks look for the first three words.
            raise DataError(
                f"Unknown label type: y is {kind}, but a classifier needs one label per row, or "
                "a matrix of zeros and ones"
            )
        if is_first:
            self._is_multilabel: bool = y.ndim == 2
        elif self._is_multilabel != (y.ndim == 2):
            fitted = "a matrix of zeros and ones" if self._is_multilabel else "one label per row"
            raise DataError(f"y has shape {y.shape}, but the net was fitted on {fitted}")
        if self._is_multilabel or not is_partial:
            if is_first:
                self.classes_ = unique_labels(y)
            self._check_same_classes("y", unique_labels(y))
        if self._is_multilabel:
            return Task(y, y.shape[1], "logistic")
        count = len(self.classes_)
        # scikit-learn gives two classes one output; a net of the user's may have two.
        has_two = self.net is not None and self.net.output_shape(None) == (2,)
        if count > 2 or (count == 2 and has_two):
            return Task(self._encoded("y", y), count, "softmax")
        return Task(self._encoded("y", y), 1, "logistic")

    def _encoded(self, name: str, labels: Array) -> Array:
        """The position of each label in `classes_`."""
        positions = {label: k for k, label in enumerate(self.classes_.tolist())}
        try:
            return np.array([positions[label] for label in labels.tolist()], np.int32)
        except KeyError as error:
            raise DataError(
                f"{name} has the label {error}, which is not one of the classes {list(positions)}"
            ) from None

    def _row_weights(self, task: Task, weight: Array | None) -> Array | None:
        if self.class_weight is None:
            return weight
        if self._is_multilabel:
            raise ConfigError("class_weight needs one class per row; use sample_weight instead")
        labels, factors = task.targets, np.ones(len(self.classes_))
        if isinstance(self.class_weight, Mapping):
            classes = self.classes_.tolist()
            absent = [label for label in self.class_weight if label not in classes]
            if absent and (unnamed := [c for c in classes if c not in self.class_weight]):
                warnings.warn(
                    f"class_weight names {absent}, which y lacks, but gives no weight to "
                    f"y's classes {unnamed}",
                    stacklevel=4,
                )
            factors[:] = [self.class_weight.get(label, 1) for label in classes]
        else:
            totals = np.bincount(labels, weight, len(factors))
            np.divide(totals.mean(), totals, out=factors, where=totals > 0)
        return factors[labels] if weight is None else factors[labels] * weight

    def _strata(self, rows: Dataset) -> Array | None:
        # scikit-learn, too, stratifies only where there is one output.
        return rows.arrays[TARGET].ravel() if self.n_outputs_ == 1 else None

    def _validation_score(self, outputs: Array, targets: Array, weight: Array | None) -> float:
        hits = self._decide(outputs).reshape(targets.shape) == targets
        return float(np.average(hits.reshape(len(hits), -1).all(1), weights=weight))
