"""A model's scores, their standard errors and their baseline, and a check for target leakage."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from minidx import metrics
from minidx.shapes import Array, FloatArray

_LEAST_PROBABILITY = 1e-15
_RESAMPLES, _MOST_ROWS = 100, 20_000


def probabilities(logits: FloatArray) -> FloatArray:
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(odds / odds.sum(1, keepdims=True))


def log_loss(probs: FloatArray, y: Array) -> float:
    return float(-np.log(np.maximum(probs[np.arange(len(y)), y], _LEAST_PROBABILITY)).mean())


def _auc(scores: FloatArray, is_positive: Array) -> float:
    """The chance that a positive row scores above a negative one. A tie counts half."""
    negatives = np.sort(scores[~is_positive])
    below = sum(np.searchsorted(negatives, scores[is_positive], side) for side in ("left", "right"))
    return (
        float(np.mean(below) / 2 / len(negatives)) if 0 < len(negatives) < len(scores) else math.nan
    )


def scores_of(predictions: FloatArray, y: Array) -> dict[str, float]:
    """`predictions` are probabilities if `y` is a vector of labels, or numbers if it is 2-D."""
    if y.ndim > 1:
        errors = predictions - y
        rmse, mae = float(np.sqrt(np.mean(errors**2))), float(np.mean(np.abs(errors)))
        return {"R2": metrics.r2(predictions, y), "RMSE": rmse, "MAE": mae}
    is_right = predictions.argmax(1) == y
    rows, right = np.bincount(y), np.bincount(y, is_right)
    return {
        "accuracy": float(is_right.mean()),
        "balanced accuracy": float((right[rows > 0] / rows[rows > 0]).mean()),
        "log loss": log_loss(predictions, y),
    } | ({"AUC": _auc(predictions[:, 1], y == 1)} if predictions.shape[1] == 2 else {})


class Scored(NamedTuple):
    """Scores, those of the best constant guess, and the scores' bootstrap standard errors."""

    scores: Mapping[str, float]
    baseline: Mapping[str, float]
    standard_errors: Mapping[str, float]


def scored(predictions: FloatArray, y: Array) -> Scored:
    predictions, rng, size = (
        predictions.astype(float),
        np.random.default_rng(0),
        min(len(y), _MOST_ROWS),
    )
    guess = y.mean(0) if y.ndim > 1 else np.bincount(y, minlength=predictions.shape[1]) / len(y)
    draws = (rng.integers(len(y), size=size) for _ in range(_RESAMPLES))
    again = [scores_of(predictions[rows], y[rows]) for rows in draws]
    deviations = {name: np.ma.masked_invalid([s[name] for s in again]).std() for name in again[0]}
    return Scored(
        scores_of(predictions, y),
        scores_of(np.broadcast_to(guess, predictions.shape), y),
        {
            name: float(np.ma.filled(s, math.nan)) * math.sqrt(size / len(y))
            for name, s in deviations.items()
        },
    )


def leaking_columns(columns: Mapping[str, Array], y: Array) -> Iterator[str]:
    """The columns that leak the target: sorting the rows by one makes `y` nearly smooth."""
    rows = np.random.default_rng(0).permutation(len(y))[:_MOST_ROWS]
    y, is_number = y[rows].ravel(), y.ndim > 1

    def roughness(targets: Array) -> float:
        if is_number:
            return float(np.sum(np.diff(targets) ** 2))
        # Labels in perfect order still change once for each but the first.
        return float(np.count_nonzero(np.diff(targets)) - len(set(targets)) + 1)

    if len(y) >= 50 and (by_chance := roughness(y)) >= (0 if is_number else 20) and by_chance:
        for name, column in columns.items():
            if roughness(y[np.argsort(column[rows], kind="stable")]) < 0.01 * by_chance:
                yield name
