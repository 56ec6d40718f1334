"""Prediction intervals, from the errors on the rows that training held out."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Self

import numpy as np

from minidx.errors import CheckpointError, ConfigError
from minidx.models.aliases import AnyModel
from minidx.models.model import engine_of
from minidx.serialization.text import parse_as
from minidx.shapes import FloatArray

_SECTION = "intervals"
_LEVELS = np.concatenate([np.linspace(0, 0.98, 50), [0.99, 0.995, 0.999, 1]])
_MOST_GROUPS, _ROWS_A_GROUP = 8, 250


@dataclass(frozen=True)
class Intervals:
    """Errors often grow with the prediction, so rows are binned by their prediction. Each bin has
    its median prediction, and the quantiles of its absolute errors at `levels`."""

    levels: tuple[float, ...]
    predictions: tuple[float, ...]
    errors: tuple[tuple[float, ...], ...]

    @classmethod
    def of(cls, predictions: FloatArray, truth: FloatArray) -> Self:
        count = int(np.clip(len(truth) // _ROWS_A_GROUP, 1, _MOST_GROUPS))
        groups = np.array_split(np.argsort(predictions), count)
        # As in conformal prediction, the p-quantile of n errors has rank p * (n + 1).
        errors = (
            np.quantile(abs(predictions - truth)[g], _LEVELS, method="weibull") for g in groups
        )
        medians = (float(np.median(predictions[group])) for group in groups)
        return cls((*_LEVELS.tolist(),), (*medians,), tuple((*e.tolist(),) for e in errors))

    def half_widths(self, predictions: FloatArray, level: float) -> FloatArray:
        widths = [np.interp(level, self.levels, errors) for errors in self.errors]
        return np.interp(predictions, self.predictions, widths).astype(predictions.dtype)

    def attach_to(self, model: AnyModel) -> None:
        engine_of(model).attachments[_SECTION] = json.dumps(dataclasses.asdict(self))

    @classmethod
    def in_model(cls, model: AnyModel) -> Self:
        if (text := engine_of(model).attachments.get(_SECTION)) is None:
            raise ConfigError(
                'this model has no intervals; they need training with "validation" above 0'
            )
        try:
            found = parse_as(cls, text)
            np.reshape(found.errors, (len(found.predictions), len(found.levels))).max()
        except (ConfigError, ValueError) as error:
            raise CheckpointError(f"the model's intervals are damaged: {error}") from error
        return found
