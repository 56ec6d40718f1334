"""Metrics on NumPy arrays. Unlike in scikit-learn, the outputs come before the targets."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from minidx.errors import DataError, ShapeError
from minidx.functions.arrays import INDEX, ArraySpec, as_numbers
from minidx.shapes import Array

__all__ = ["accuracy", "confusion_matrix", "r2"]

_MOST_CLASSES = 1 << 15


def accuracy(outputs: ArrayLike, labels: ArrayLike) -> float:
    """Return the fraction of rows whose predicted class equals their label.

    The task counts as multi-label if `labels` is a matrix of zeros and ones in which some row
    doesn't have exactly one 1. `outputs` must then be probabilities, and a row is correct only if
    all of its labels are.

    Args:
        outputs: Logits or probabilities of shape `(rows, classes)`, or one value per row. Single
            integers are predicted labels, and single floats are the probability of class 1. For a
            single logit, pass `outputs > 0`.
        labels: Integer labels, or distributions (such as one-hot rows) with the shape of `outputs`.
    """
    predicted, actual = _batches(outputs, "labels", labels, are_scores=True)
    if _is_multilabel(predicted, actual):
        return float(np.mean((_above_half(predicted) == actual).all(1)))
    predicted, actual, _ = _classes(predicted, actual)
    return float(np.mean(predicted == actual))


def confusion_matrix(outputs: ArrayLike, labels: ArrayLike) -> Array:
    """Return the confusion matrix, whose `[i, j]` counts the rows of class `i` predicted as `j`.

    The arguments are those of `accuracy`, but multi-label data raises `DataError`.
    """
    predicted, actual = _batches(outputs, "labels", labels, are_scores=True)
    if _is_multilabel(predicted, actual):
        raise DataError("confusion_matrix can't take multi-label data; pass one column at a time")
    predicted, actual, count = _classes(predicted, actual)
    if count > _MOST_CLASSES:
        raise DataError(f"{count:,} classes are more than {_MOST_CLASSES:,}; number them from 0")
    matrix = np.zeros((count, count), np.int64)
    np.add.at(matrix, (actual, predicted), 1)
    return matrix


def r2(outputs: ArrayLike, targets: ArrayLike) -> float:
    """Return the coefficient of determination, R², averaged over the columns.

    A column's score is 1 minus its mean squared error divided by the variance of its targets. As in
    scikit-learn, a constant column scores 1 if it is predicted exactly, and otherwise 0.

    Args:
        outputs: Predictions of shape `(rows,)` or `(rows, columns)`.
        targets: The true values, in the same shape. `(rows,)` and `(rows, 1)` count as the same.
    """
    predicted, actual = _batches(outputs, "targets", targets)
    if predicted.shape != actual.shape:
        raise ShapeError(f"outputs has shape {predicted.shape}, but targets has {actual.shape}")
    actual = actual.astype(np.float64)
    error, varies = np.mean((predicted - actual) ** 2, 0), np.ptp(actual, 0) > 0
    scores = np.where(varies, 1 - error / np.where(varies, actual.var(0), 1), error == 0)
    return float(scores.mean())


def _batch(name: str, values: ArrayLike, are_scores: bool = False) -> Array:
    """Check that the rows are finite, and turn shape `(rows, 1)` into `(rows,)`."""
    array = as_numbers(name, values)
    if not array.ndim or not array.size:
        raise DataError(f"{name} needs one or more rows, but has shape {array.shape}")
    array = array[:, 0] if array.shape[1:] == (1,) else array
    spec = ArraySpec.finite(name, array.shape[1:], np.dtype(np.float64))
    if are_scores and array.ndim > 1:  # -inf rules a class out
        spec = replace(spec, wants="a number", low=-np.inf, high=np.inf)
    spec.check(array)
    return array


def _batches(
    outputs: ArrayLike, name: str, truth: ArrayLike, are_scores: bool = False
) -> tuple[Array, Array]:
    predicted, actual = _batch("outputs", outputs, are_scores), _batch(name, truth)
    if len(predicted) != len(actual):
        hint = (
            "; if the model has several outputs, pass only one"
            if isinstance(outputs, tuple)
            else ""
        )
        raise DataError(f"outputs has {len(predicted)} rows, but {name} has {len(actual)}{hint}")
    return predicted, actual


def _labels(name: str, values: Array, count: int) -> Array:
    ArraySpec(name, values.shape[1:], INDEX, "a label from 0 to {high}", 0, count - 1).check(values)
    return values.astype(np.intp)


def _is_multilabel(predicted: Array, actual: Array) -> bool:
    is_matrix = actual.ndim > 1 and actual.shape == predicted.shape
    return bool(is_matrix and np.isin(actual, (0, 1)).all() and (actual.sum(1) != 1).any())


def _above_half(probabilities: Array) -> Array:
    wants = "a probability from 0 to 1; for logits pass `outputs > 0`"
    ArraySpec("outputs", probabilities.shape[1:], np.dtype(float), wants, 0, 1).check(probabilities)
    return probabilities > 0.5


def _classes(predicted: Array, actual: Array) -> tuple[Array, Array, int]:
    """The predicted classes, the actual ones, and the number of classes."""
    if predicted.ndim > 1:
        count = predicted.shape[1]
        actual = actual.argmax(1) if actual.shape == predicted.shape else actual
        predicted = predicted.argmax(1)
    elif predicted.dtype.kind == "f":
        predicted, count = _above_half(predicted), 2
    else:
        count = int(max(predicted.max(), actual.max(), 1)) + 1
    if actual.shape != predicted.shape:
        raise ShapeError(f"labels has shape {actual.shape}, but the outputs need {predicted.shape}")
    return _labels("outputs", predicted, count), _labels("labels", actual, count), count
