"""`minidx.tables` as estimators, on frames with text, dates and empty cells."""

import dataclasses
import warnings
from contextlib import suppress
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from minidx import tables
from minidx.config.rules import is_whole
from minidx.errors import DataError
from minidx.models.aliases import AnyModel
from minidx.shapes import Array, FloatArray
from minidx.tables.cells import as_cell, category_key, empty_keys, spelling, tidy
from minidx.tables.encoding import CategoryCode
from minidx.tables.frames import ONE_ROW, columns_of
from minidx.tables.prediction import encoding_in
from minidx.tables.wording import Alert, Caller, called_from
from minidx.training.options import INSIDE_0_1


def _columns(X: object) -> tuple[dict[str, Any], bool]:
    """The columns by name, and whether `X` named them. An array's are x0, x1 and so on."""
    rows = X.toarray() if hasattr(X, "toarray") else X
    if (named := columns_of(rows)) is not None:
        if len(columns := dict(named)) < len(named):
            raise DataError("X has several columns of one name; rename them")
        return columns, True
    array = np.asarray(rows, None if isinstance(rows, np.ndarray) else object)
    if array.ndim != 2:
        advice = f"; {ONE_ROW}" if hasattr(X, "keys") else ""
        raise DataError(
            f"X needs rows and columns, but is a {type(X).__name__} of shape {array.shape}{advice}"
        )
    return {f"x{k}": column for k, column in enumerate(array.T)}, False


def _is_numeric(column: ArrayLike) -> bool:
    """Whether a column holds only numbers and NaN, and is not constant."""
    cells = np.asarray(column)
    if cells.dtype.kind not in "iufO" or not all(isinstance(c, Real) for c in cells.tolist()):
        return False
    values = cells.astype(float)
    return len(np.unique(values[~np.isnan(values)])) > 1


def _target_name(y: object, columns: dict[str, Any]) -> str:
    """The name of a Series, unless it is blank or also a column's."""
    name = getattr(y, "name", None)
    is_usable = isinstance(name, str) and tidy(name) not in ("", *map(tidy, columns))
    return tidy(str(name)) if is_usable else "<target>"


def _name_labels(model: AnyModel, classes: Array) -> None:
    """Replace the labels 0, 1, ... by `classes`, unless a table would merge or skip some."""
    encoding, names = encoding_in(model), tuple(spelling(as_cell(label)) for label in classes)
    empty = empty_keys(encoding.missing)
    if len(set(names)) == len(names) and empty.isdisjoint(map(str.casefold, names)):
        match_case = len({category_key(name, False) for name in names}) < len(names)
        target = CategoryCode(encoding.target.name, encoding.target.size, names, match_case)
        dataclasses.replace(encoding, target=target).attach_to(model)


class _TableEstimator(BaseEstimator):
    _target_kind: ClassVar[str]

    def __init__(
        self,
        *,
        small: bool = False,
        epochs: int | None = None,
        members: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        backend: str = "auto",
        verbose: bool = False,
    ) -> None:
        self.small, self.epochs, self.members = small, epochs, members
        self.random_state, self.backend, self.verbose = random_state, backend, verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    def _report(self, message: str) -> None:
        if isinstance(message, Alert):
            warnings.warn(message.strip().removeprefix("warning: "), stacklevel=2)
        elif self.verbose:
            print(message)

    def _suggested(
        self, table: dict[str, Any], target: str, roles: dict[str, Any]
    ) -> tables.RunConfig:
        """The user chose these columns, so numbers are used even if they look like row numbers."""
        messages: list[str] = []

        def suggest(numbers: list[str]) -> tables.RunConfig:
            kinds: dict[str, Any] = {"numbers": numbers, "categories": [], **roles}
            kinds[self._target_kind] = [*kinds[self._target_kind], target]
            messages.clear()
            return tables.suggest(table, target, small=self.small, report=messages.append, **kinds)

        config, used = None, {target, *roles.values()}
        # This fails if it leaves out every column. Any other error recurs in the second call.
        with suppress(DataError):
            config = suggest([])
            used.update(column.name for column in config.columns)
            used.add(config.split_by)
        unused = (name for name in table if tidy(name) not in used)
        if (numbers := [name for name in unused if _is_numeric(table[name])]) or config is None:
            config = suggest(numbers)
        for message in messages:
            self._report(message)
        return config

    @called_from(Caller.ESTIMATOR)
    def _fit(
        self,
        X: object,
        y: object,
        targets: Array,
        groups: ArrayLike | None,
        weights: ArrayLike | None,
    ) -> None:
        columns, is_named = _columns(X)
        target = _target_name(y, columns)
        table, roles = columns | {target: targets}, {}
        for role, values in (("group", groups), ("weight", weights)):
            if values is not None:
                roles[role] = f"<{role}>"
                table[roles[role]] = column_or_1d(np.asarray(values))
        config = self._suggested(table, target, roles)
        seed = self.random_state
        seed = seed if is_whole(seed) else check_random_state(seed).randint(2**31)
        changes: dict[str, Any] = {"epochs": self.epochs, "members": self.members, "seed": seed}
        config = dataclasses.replace(config, **{k: v for k, v in changes.items() if v is not None})
        result = tables.train(
            config, table, backend=self.backend, progress=self.verbose, report=self._report
        )
        self.config_, self.model_, self.scores_ = config, result.model, dict(result.scores)
        self._names, self.n_features_in_ = list(columns), len(columns)
        vars(self).pop("feature_names_in_", None)
        if is_named:
            self.feature_names_in_ = np.array(self._names, object)

    @called_from(Caller.ESTIMATOR)
    def _predictions(self, X: object, interval: float | None = None) -> tables.Predictions:
        check_is_fitted(self)
        columns, is_named = _columns(X)
        if not (is_named and hasattr(self, "feature_names_in_")):
            if len(columns) != self.n_features_in_:
                raise DataError(
                    f"X has {len(columns)} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input"
                )
            columns = dict(zip(self._names, columns.values(), strict=True))
        return tables.predict(self.model_, columns, report=self._report, interval=interval)


class TableClassifier(ClassifierMixin, _TableEstimator):
    """A classifier for data frames with numbers, text, dates and missing values.

    It runs `minidx.tables.suggest` and `minidx.tables.train`, so it needs no encoder, scaler or
    imputer. Give a column the dtype `category` to have it one-hot encoded. `fit` warns when it
    leaves out a column, such as an identifier or free text.

    Args:
        small: Whether to train one small net instead of an ensemble of larger ones.
        epochs: The maximum number of epochs. `None` chooses it from the number of rows. The
            learning-rate schedule is not rescaled to it.
        members: The number of nets in the ensemble. `None` means 5, or 1 with `small`.
        random_state: The seed for the split, the initial weights, shuffling and dropout.
        backend: "auto", "native", "numpy" or "cuda".
        verbose: Whether to print the decision on each column and show a progress bar.

    Attributes:
        classes_ (ndarray): The classes, sorted, except any whose rows all have a weight of 0.
        model_ (Model): The fitted model, whose outputs are in the order of `classes_`. Its target
            is named after `y`. Its labels are the classes as text, or their indices if a table
            can't hold them, as when one is "NA".
        scores_ (dict[str, float]): The out-of-fold scores, as in `minidx.tables.Result`.
        config_ (RunConfig): The run config that was trained.
    """

    _target_kind = "categories"

    def fit(
        self,
        X: object,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Train the classifier.

        Args:
            X: A data frame, a dict of columns, a list of dicts, or an array of
                shape `(rows, features)`.
            y: One label for each row, with two or more classes in all.
            sample_weight: A weight of 0 or more for each row.
            groups: Each row's patient, customer or the like. Rows of one group are held out
                together.
        """
        check_classification_targets(labels := column_or_1d(y, warn=True))
        classes, indices = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise DataError(f"y needs two or more classes, but has {len(classes)} class")
        self._fit(X, y, indices, groups, sample_weight)
        # The model doesn't know a class whose rows all have a weight of 0.
        self.classes_ = classes[[int(label) for label in encoding_in(self.model_).labels or ()]]
        _name_labels(self.model_, self.classes_)
        return self

    def predict_proba(self, X: object) -> FloatArray:
        """Predict probabilities of shape `(rows, classes)`, in the order of `classes_`."""
        probs = np.asarray(self._predictions(X).probabilities, float)
        return np.asarray(probs / probs.sum(1, keepdims=True))

    def predict(self, X: object) -> Array:
        """Predict each row's most probable class."""
        indices = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[indices])


class TableRegressor(RegressorMixin, _TableEstimator):
    """A regressor for data frames with numbers, text, dates and missing values.

    It treats columns as `TableClassifier` does, and has the same arguments.

    Attributes:
        model_ (Model): The fitted model. Its target is named after `y`.
        scores_ (dict[str, float]): The out-of-fold scores, as in `minidx.tables.Result`.
        config_ (RunConfig): The run config that was trained.
    """

    _target_kind = "numbers"

    def fit(
        self,
        X: object,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Train the regressor.

        Args:
            X: A data frame, a dict of columns, a list of dicts, or an array of
                shape `(rows, features)`.
            y: One number for each row. Rows where it is NaN are skipped.
            sample_weight: A weight of 0 or more for each row.
            groups: Each row's patient, customer or the like. Rows of one group are held out
                together.
        """
        self._fit(X, y, column_or_1d(y, warn=True), groups, sample_weight)
        return self

    def predict(self, X: object) -> FloatArray:
        """Predict one number for each row."""
        return self._predictions(X).values

    def predict_interval(self, X: object, level: float = 0.9) -> FloatArray:
        """Compute a prediction interval for each row, from the errors on the held-out rows.

        Args:
            X: The rows, with the same columns as in `fit`.
            level: The coverage: the fraction of true values that should lie within their intervals.

        Returns:
            The lower and upper bounds, as an array of shape `(rows, 2)`.
        """
        INSIDE_0_1.check("level", level)
        found = self._predictions(X, level)
        return np.column_stack([np.asarray(found.low), np.asarray(found.high)])
