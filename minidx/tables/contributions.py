"""Each column's share of a prediction: its Shapley value, against a background of made-up rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from minidx.errors import ConfigError
from minidx.models.aliases import AnyModel
from minidx.models.model import engine_of
from minidx.shapes import FloatArray
from minidx.tables.attachments import Attachment
from minidx.tables.encoding import CategoryCode, Encoding

_ROWS = 16


@dataclass(frozen=True)
class Background(Attachment):
    """`rows` are inputs of the net. `average` is the mean prediction on the training rows."""

    _section, _subject = "background", "the model's background is"

    rows: tuple[tuple[float, ...], ...]
    average: tuple[float, ...]

    @classmethod
    def of(cls, encoding: Encoding, x: FloatArray, predictions: FloatArray) -> Self:
        """Each column has its quantiles in its own order, so no row of the table is stored."""
        rng, rows = np.random.default_rng(0), np.zeros((_ROWS, x.shape[1]))
        places = ((np.arange(_ROWS) + 0.5) / _ROWS * len(x)).astype(int)
        for code, span in zip(encoding.inputs, encoding.spans.values(), strict=True):
            if isinstance(code, CategoryCode):
                key: FloatArray = x[:, span] @ np.arange(1, code.size + 1)
            else:
                key = x[:, span.start]
            quantiles = np.argsort(key, kind="stable")[places]
            rows[:, span] = x[rng.permutation(quantiles), span]
        return cls(tuple(map(tuple, rows.tolist())), tuple(predictions.mean(0).tolist()))

    @classmethod
    def in_model(cls, model: AnyModel) -> Self:
        if (found := cls.among(engine_of(model).attachments)) is None:
            raise ConfigError("this model is too old to explain its predictions; train it again")
        if len(found.rows) != _ROWS or any((len(row),) != model.input_shape for row in found.rows):
            raise cls.damaged("it doesn't fit the net")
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
