"""A model's scores, their standard errors and their baseline, and a check for target leakage."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from minidx.shapes import Array, FloatArray

_LEAST_PROBABILITY = 1e-15
_RESAMPLES, _MOST_ROWS, _LEAST_GROUPS = 100, 20_000, 10


def probabilities(logits: FloatArray) -> FloatArray:
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(odds / odds.sum(1, keepdims=True))


def log_loss(probs: FloatArray, y: Array, weights: Array | None = None) -> float:
    losses = -np.log(np.maximum(probs[np.arange(len(y)), y], _LEAST_PROBABILITY))
    return float(np.average(losses, weights=weights))


def _of_one_label(probs: FloatArray, is_it: Array, weights: Array) -> dict[str, float]:
    """Rows of equal probability count together."""
    _, ranks = np.unique(-probs, return_inverse=True)
    hits, misses = np.bincount(ranks, weights * is_it), np.bincount(ranks, weights * ~is_it)
    found, is_chosen = hits.cumsum(), probs > 0.5
    right, total = (weights * is_it)[is_chosen].sum(), found[-1]
    with np.errstate(invalid="ignore"):
        return {
            "AUC": float((misses * (found - hits / 2)).sum() / (total * misses.sum())),
            "precision": float(right / (weights[is_chosen].sum() or 1)),
            "recall": float(right / total),
            "PR-AUC": float((hits * found / (hits + misses).cumsum()).sum() / total),
        }


def _scores(predictions: FloatArray, y: Array, weights: Array, positive: int) -> dict[str, float]:
    """`predictions` are probabilities if `y` is a vector of labels, or numbers if it is 2-D."""
    mean = functools.partial(np.average, weights=weights)
    if y.ndim > 1:
        errors, spread = (predictions - y)[:, 0], mean((y[:, 0] - mean(y[:, 0])) ** 2)
        r2 = 1 - mean(errors**2) / spread if np.ptp(y) else not errors.any()
        return {
            "R2": float(r2),
            "RMSE": float(mean(errors**2) ** 0.5),
            "MAE": float(mean(abs(errors))),
        }
    is_right = predictions.argmax(1) == y
    rows, right = np.bincount(y, weights), np.bincount(y, weights * is_right)
    scores = {
        "accuracy": float(mean(is_right)),
        "balanced accuracy": float((right[rows > 0] / rows[rows > 0]).mean()),
        "log loss": log_loss(predictions, y, weights),
    }
    if predictions.shape[1] == 2:
        scores |= _of_one_label(predictions[:, positive], y == positive, weights)
    return scores


class Scored(NamedTuple):
    """Scores, those of the best constant guess, and the scores' bootstrap standard errors."""

    scores: Mapping[str, float]
    baseline: Mapping[str, float]
    standard_errors: Mapping[str, float]


def scored(
    predictions: FloatArray, y: Array, weights: Array | None, positive: int, groups: Array
) -> Scored:
    """Rows with one number in `groups` are resampled together, since their errors are alike."""
    predictions = predictions.astype(float)
    weights = np.ones(len(y)) if weights is None else weights
    if y.ndim > 1:
        guess = np.average(y, 0, weights)
    else:
        guess = np.bincount(y, weights, predictions.shape[1]) / weights.sum()
    return Scored(
        _scores(predictions, y, weights, positive),
        _scores(np.broadcast_to(guess, predictions.shape), y, weights, positive),
        _standard_errors(predictions, y, weights, positive, groups),
    )


def _standard_errors(
    predictions: FloatArray, y: Array, weights: Array, positive: int, groups: Array
) -> dict[str, float]:
    distinct, groups = np.unique(groups, return_inverse=True)
    rng, count = np.random.default_rng(0), len(distinct)
    size = min(count, max(_LEAST_GROUPS, count * _MOST_ROWS // len(y)))

    def resampled() -> dict[str, float]:
        copies = np.bincount(rng.integers(count, size=size), minlength=count)[groups]
        rows = np.flatnonzero(copies)
        return _scores(predictions[rows], y[rows], weights[rows] * copies[rows], positive)

    again = [resampled() for _ in range(_RESAMPLES)]
    deviations = {name: np.ma.masked_invalid([s[name] for s in again]).std() for name in again[0]}
    to_all_rows = math.sqrt(size / count)
    return {name: float(np.ma.filled(s, math.nan)) * to_all_rows for name, s in deviations.items()}


def leaking_columns(columns: Mapping[str, Array], y: Array) -> Iterator[str]:
    """The columns that leak the target: sorting the rows by one makes `y` nearly smooth."""
    rows = np.random.default_rng(0).permutation(len(y))[:_MOST_ROWS]
    y, is_number = y[rows].ravel(), y.ndim > 1

    def roughness(targets: Array) -> float:
        if is_number:
            return float(np.sum(np.diff(targets) ** 2))
        # Labels in perfect order still change once for each but the first.
        return float(np.count_nonzero(np.diff(targets)) - len(set(targets)) + 1)

    if len(y) < 50:
        return
    by_chance = roughness(y)
    if not by_chance or (not is_number and by_chance < 20):
        return
    for name, column in columns.items():
        if roughness(y[np.argsort(column[rows], kind="stable")]) < 0.01 * by_chance:
            yield name
