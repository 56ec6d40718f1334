"""Holding rows out, and measuring the model on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from minidx.config.rules import Rule
from minidx.errors import ConfigError, DataError, DivergenceError
from minidx.functions.arrays import pieces
from minidx.losses.base import Target
from minidx.models import passes
from minidx.models.dataset import Dataset, counted
from minidx.models.engine import Engine
from minidx.models.objective import SAMPLE_WEIGHT, TARGET
from minidx.shapes import Array
from minidx.shapes.nested import array_shapes, leaves, nested_as, shape_of
from minidx.training.batches import Batches, add_losses
from minidx.training.loop import EpochEnd, Hook
from minidx.training.options import INSIDE_0_1, NO_LIMIT

Metric: TypeAlias = Callable[[Any, Any], float]
"""`metric(outputs, y)`, of which higher is better."""

# Fixed, so that the validation loss depends on the weights alone.
_BATCH_SIZE = 128
_FRACTION = Rule(f"{INSIDE_0_1.wants}, (x, y) or (x, y, sample_weight)", INSIDE_0_1.accepts)


@dataclass(frozen=True)
class HeldRows:
    """As `validation`, a mask of the rows to hold out."""

    mask: Array


def held_out(
    rows: int, fraction: float, seed: int, classes: Array | None = None, fold: int = 0
) -> Array:
    """A mask of `fraction` of the rows, stratified by `classes`.

    Consecutive folds take consecutive parts of one random order. A class loses its last training
    row only after every other class is down to one.
    """
    count = max(1, round(fraction * rows))
    if count >= rows:
        raise DataError(f"validation={fraction} of {rows} rows leaves none to train on")
    order = np.random.default_rng([seed, rows]).permutation(rows)
    if classes is not None:
        _, kinds, sizes = np.unique(classes[order], return_inverse=True, return_counts=True)
        ranks = np.empty(rows)
        ranks[kinds.argsort(kind="stable")] = np.arange(rows) - (sizes.cumsum() - sizes).repeat(
            sizes
        )
        # Taking the rows that come earliest within their class is Webster's apportionment.
        share = (ranks + 0.5) / sizes[kinds] + (ranks + 1 == sizes[kinds])
        order = order[share.argsort(kind="stable")]
    mask = np.zeros(rows, bool)
    start, stop = (round(k * fraction * rows) for k in (fold, fold + 1))
    mask[order[np.arange(start, max(stop, start + 1)) % rows]] = True
    return mask


def _classes(target: Target, y: Array) -> Array | None:
    """Each row's class, if the targets are labels in any form."""
    kind, shape = target.kind, target.shape
    if kind == "labels":
        return None if shape else y
    if kind == "distribution" and len(shape) == 1:
        return np.concatenate([y[piece].argmax(1) for piece in pieces(y)])
    return y.reshape(-1) > 0.5 if kind != "numbers" and y.size == len(y) else None


def _drawn(data: Dataset, fraction: float, seed: int) -> Array:
    if np.ndim(fraction):
        raise ConfigError(f"validation must be {_FRACTION.wants}, not one array")
    _FRACTION.check("validation", fraction)
    targets = (data.arrays[name] for name in array_shapes(TARGET, shape_of(data.forms)))
    classes = map(_classes, leaves(data.forms), targets)
    return held_out(
        len(data), float(fraction), seed, next((c for c in classes if c is not None), None)
    )


def split(data: Dataset, held: float | HeldRows, seed: int) -> tuple[Dataset, Dataset]:
    """The rows to train on, and those to validate on. Neither is copied."""
    mask = held.mask if isinstance(held, HeldRows) else _drawn(data, held, seed)
    parts = replace(data, chosen=np.flatnonzero(~mask)), replace(data, chosen=np.flatnonzero(mask))
    for name, part in zip(("training", "validation"), parts, strict=True):
        if SAMPLE_WEIGHT in data.arrays and not part.column(SAMPLE_WEIGHT).any():
            raise DataError(f"sample_weight is zero in every {name} row; pass validation=(x, y)")
    return parts


class Validation(Hook):
    """Measures the loss, and optionally a metric, of the model in inference mode."""

    def __init__(self, engine: Engine, data: Dataset, metric: Metric | None) -> None:
        self._engine, self._data, self._metric = engine, data, metric
        arguments = data.arguments(metric is not None)
        self._batches = Batches(engine.function(passes.mean_loss), arguments, _BATCH_SIZE)

    def measure(self, end: EpochEnd) -> None:
        done, sums = 0, (0.0, 0.0)

        def advance(rows: int, reported: Array) -> None:
            nonlocal done, sums
            for batch in np.flatnonzero(np.isnan(reported[:, 0]))[:1]:
                where = self._batches.locate(done + int(batch) * _BATCH_SIZE)
                raise DivergenceError(f"the validation loss is NaN. {where}".strip())
            with np.errstate(invalid="ignore", over="ignore"):
                done, sums = done + rows, add_losses(*sums, reported)

        while done < len(self._data):
            self._batches.take(done, NO_LIMIT, advance)
        end.validation_loss, end.metric = sums[0] / (sums[1] or 1), self._score()

    def _score(self) -> float | None:
        if self._metric is None:
            return None
        shape, rows = shape_of(self._data.forms), counted(self._data)
        targets = [self._data.column(name)[rows] for name in array_shapes(TARGET, shape)]
        for y in targets:
            y.flags.writeable = False
        outputs = (y[rows].copy() for y in self._batches.results.values())
        with self._engine.placement.backend.lent():
            score = self._metric(
                nested_as(self._engine.traced.output_shape, outputs), nested_as(shape, targets)
            )
        if not hasattr(score, "__float__") or np.ndim(score):
            raise ConfigError(f"metric must return one number, not {score!r}")
        return float(score)
