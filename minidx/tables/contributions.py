"""Each column's share of a prediction: its Shapley value, against a background of made-up rows."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from minidx.errors import CheckpointError, ConfigError
from minidx.models.aliases import AnyModel
from minidx.models.model import engine_of
from minidx.serialization.text import parse_as
from minidx.shapes import FloatArray
from minidx.tables.encoding import CategoryCode, Encoding

_SECTION, _ROWS = "background", 16


@dataclass(frozen=True)
class Background:
    """`rows` are inputs of the net. `average` is the mean prediction on the training rows."""

    rows: tuple[tuple[float, ...], ...]
    average: tuple[float, ...]

    @classmethod
    def of(cls, encoding: Encoding, x: FloatArray, predictions: FloatArray) -> Self:
        """Each column has its quantiles in its own order, so no row of the table is stored."""
        rng, rows = np.random.default_rng(0), np.zeros((_ROWS, x.shape[1]))
        places = ((np.arange(_ROWS) + 0.5) / _ROWS * len(x)).astype(int)
        for code, span in zip(encoding.inputs, encoding.spans.values(), strict=True):
            key = (
                x[:, span] @ np.arange(1, code.size + 1)
                if isinstance(code, CategoryCode)
                else x[:, span.start]
            )
            rows[:, span] = x[rng.permutation(np.argsort(key, kind="stable")[places]), span]
        return cls(tuple(map(tuple, rows.tolist())), tuple(predictions.mean(0).tolist()))

    def attach_to(self, model: AnyModel) -> None:
        engine_of(model).attachments[_SECTION] = json.dumps(dataclasses.asdict(self))

    @classmethod
    def in_model(cls, model: AnyModel) -> Self:
        if (text := engine_of(model).attachments.get(_SECTION)) is None:
            raise ConfigError("this model is too old to explain its predictions; train it again")
        try:
            found = parse_as(cls, text)
            np.reshape(found.rows, (_ROWS, *model.input_shape))
        except (ConfigError, ValueError) as error:
            raise CheckpointError(f"the model's background is damaged: {error}") from error
        return found

    def contributions(
        self, encoding: Encoding, predict: Callable[[FloatArray], FloatArray], x: FloatArray
    ) -> FloatArray:
        """Of shape `(columns, rows, outputs)`.

        From each background row, the columns change to those of `x` one at a time, in a random
        order and then in its reverse.
        """
        spans, rng, own = [*encoding.spans.values()], np.random.default_rng(0), predict(x)
        shares = np.zeros((len(spans), *own.shape))
        orders = [rng.permutation(len(spans)) for _ in range(_ROWS // 2)]
        orders += [order[::-1] for order in orders]
        for start, order in zip(np.array(self.rows, x.dtype), orders, strict=True):
            mixed, before = np.tile(start, (len(x), 1)), predict(start[None])
            for column in order:
                mixed[:, spans[column]] = x[:, spans[column]]
                after = predict(mixed)
                shares[column] += (after - before) / _ROWS
                before = after
        # The background's mean prediction is only near the average.
        sizes = abs(shares) + np.finfo(float).tiny
        return np.asarray(shares + (own - self.average - shares.sum(0)) * sizes / sizes.sum(0))
