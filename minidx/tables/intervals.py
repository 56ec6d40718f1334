"""Prediction intervals, from the errors on the rows that training held out."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from minidx.errors import ConfigError
from minidx.models.aliases import AnyModel
from minidx.models.model import engine_of
from minidx.shapes import FloatArray
from minidx.tables.attachments import Attachment
from minidx.tables.config import Column
from minidx.training.options import INSIDE_0_1

_LEVELS = np.concatenate([np.linspace(0, 0.98, 50), [0.99, 0.995, 0.999, 1]])
_MOST_GROUPS, _ROWS_A_GROUP, _ROWS_TO_LEAN = 8, 250, 200
_TINY = 1e-38


@dataclass(frozen=True)
class Intervals(Attachment):
    """Errors often grow with the prediction, so rows are binned by their prediction.

    Each bin has its median prediction and, for each of `levels`, how far the interval reaches up
    (`errors`) and down (`below`, if that differs). With `is_log` all are of logarithms.
    """

    _section, _subject = "intervals", "the model's intervals are"

    levels: tuple[float, ...]
    predictions: tuple[float, ...]
    errors: tuple[tuple[float, ...], ...]
    below: tuple[tuple[float, ...], ...] | None = None
    rows: int | None = None
    is_log: bool = False
    bounds: tuple[float | None, float | None] = (None, None)

    @classmethod
    def of(cls, predictions: FloatArray, truth: FloatArray, target: Column, *, leans: bool) -> Self:
        if target.log:
            predictions, truth = np.log(predictions.clip(_TINY)), np.log(truth)
        count = int(np.clip(len(truth) // _ROWS_A_GROUP, 1, _MOST_GROUPS))
        groups, errors = np.array_split(np.argsort(predictions), count), truth - predictions
        medians = [float(np.median(predictions[group])) for group in groups]
        sizes = np.array([abs(errors[group]).mean() or 1 for group in groups])
        # The shape of the errors comes from all rows, and only their size from each bin.
        errors = errors / np.interp(predictions, medians, sizes)

        def reach(values: FloatArray, levels: FloatArray) -> tuple[tuple[float, ...], ...]:
            """As in conformal prediction, the p-quantile of n errors has rank p * (n + 1)."""
            quantiles = np.quantile(values, levels, method="weibull").clip(0)
            return tuple(map(tuple, np.outer(sizes, quantiles).tolist()))

        up, down = reach(abs(errors), _LEVELS), None
        if leans and len(truth) >= _ROWS_TO_LEAN:
            up, down = (reach(sign * errors, (1 + _LEVELS) / 2) for sign in (1, -1))
        levels, bounds = tuple(_LEVELS.tolist()), (target.low, target.high)
        return cls(levels, tuple(medians), up, down, len(truth), target.log, bounds)

    def check(self, level: float) -> None:
        INSIDE_0_1.check("interval", level)
        tails = 1 if self.below is None else 2
        needed = math.ceil(tails / (1 - level) - 1 - 1e-9)
        if self.rows is not None and self.rows < needed:
            raise ConfigError(
                f"an interval of {level} needs {needed:,} held-out rows, and training had "
                f"{self.rows:,}; ask for a lower level, or train on more rows"
            )

    def around(self, values: FloatArray, level: float) -> tuple[FloatArray, FloatArray]:
        centers, ends = np.log(values.clip(_TINY)) if self.is_log else values, []
        for sign, table in ((-1, self.below or self.errors), (1, self.errors)):
            reach = [np.interp(level, self.levels, errors) for errors in table]
            end = centers + sign * np.interp(centers, self.predictions, reach)
            ends.append(np.clip(np.exp(end) if self.is_log else end, *self.bounds))
        return ends[0], ends[1]

    @classmethod
    def in_model(cls, model: AnyModel) -> Self:
        if (found := cls.among(engine_of(model).attachments)) is None:
            raise ConfigError(
                'this model has no intervals; they need training with "validation" above 0'
            )
        bins, levels = len(found.predictions), len(found.levels)
        for table in (found.errors, found.below or found.errors):
            if not bins or not levels or [*map(len, table)] != [levels] * bins:
                raise cls.damaged("they need an error for each prediction and level")
        return found
