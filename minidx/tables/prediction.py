"""A trained model's predictions for the rows of a table."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidx.config.rules import FLAG, instance_of
from minidx.errors import ConfigError, DataError
from minidx.models.aliases import AnyModel
from minidx.models.model import Model, engine_of
from minidx.shapes import Array, FloatArray
from minidx.tables.cells import MISSING
from minidx.tables.columns import read_column
from minidx.tables.contributions import Background
from minidx.tables.encoder import Encoder
from minidx.tables.encoding import Encoding, NumberCode, encoding_of
from minidx.tables.intervals import Intervals
from minidx.tables.pieces import Piece
from minidx.tables.reader import DEFAULT_FORMAT, Source, Table, TableFormat
from minidx.tables.wording import Report, option, to_stderr
from minidx.training.options import INSIDE_0_1


@dataclass(frozen=True)
class Predictions:
    """What `predict` returns. Each array has one entry for each row of the table, in order.

    Args:
        values: The predicted numbers, or the predicted labels as strings, of shape `(rows,)`.
        labels: The labels that the model knows. `None` for regression.
        probabilities: An array of shape `(rows, labels)`, whose column `k` is the probability of
            `labels[k]`. `None` for regression.
        low: The lower bounds of the prediction intervals. `None` unless `interval` was given.
        high: The upper bounds of the prediction intervals. `None` unless `interval` was given.
        contributions: For each column, its share of each row's difference from `average`. The
            arrays have the shape of `values` or, for a classifier, of `probabilities`. `None`
            unless `explain` was set.
        average: The mean prediction, or the mean probabilities, on the training rows. `None` unless
            `explain` was set.
    """

    values: Array
    labels: tuple[str, ...] | None
    probabilities: FloatArray | None
    low: FloatArray | None = None
    high: FloatArray | None = None
    contributions: Mapping[str, FloatArray] | None = None
    average: FloatArray | None = None


def predict(
    model: Model[Any, Any, Any],
    table: Source,
    *,
    format: TableFormat = DEFAULT_FORMAT,
    report: Report = to_stderr,
    interval: float | None = None,
    threshold: float | None = None,
    explain: bool = False,
) -> Predictions:
    """Predict the target for every row of a table.

    Columns are matched by name, and extra columns are ignored. An empty number or date is filled
    with the training median. An empty or unseen category is encoded as all zeros.

    Args:
        model: A model from `train`, or one loaded from its file.
        table: The path of a CSV, TSV, Parquet or spreadsheet file, a data frame that narwhals
            reads, a dict of columns, or a list of dicts with one for each row.
        format: How the table is written, where that can't be detected.
        report: A function that receives each message about the data as one line of text. The
            default prints to standard error.
        interval: The coverage of the prediction intervals, such as 0.9: the fraction of true values
            that should lie between `low` and `high`. It needs a regression model that was trained
            with `validation` above 0.
        threshold: With two labels, the probability from which the positive one is predicted. That
            is the one that means yes, or else the one that was rarer in training.
        explain: Whether to compute `contributions`. It takes 16 predictions for each column.

    Raises:
        DataError: If a column is absent or a cell can't be read.
        ConfigError: If the model was not trained on a table, or has no prediction intervals.
    """
    predictor = Predictor(model, interval, threshold, explain)
    encoding, background = predictor.encoding, predictor.background
    # An empty first part gives the results their shapes, even for a table without rows.
    no_rows = np.zeros((0, *model.input_shape), np.float32)
    parts, shares = [], []
    for piece, x in itertools.chain([(None, no_rows)], inputs(model, table, format, report)):
        parts.append(predictor.numbers(x, piece))
        if background:
            shares.append(background.contributions(encoding, predictor.numbers, x))
    numbers = np.concatenate(parts)
    if labels := encoding.labels:
        found = Predictions(np.array(labels)[predictor.chosen(numbers)], labels, numbers)
    else:
        low, high = predictor.bounds(numbers) or (None, None)
        found = Predictions(numbers[:, 0], None, None, low, high)
    if not background:
        return found
    outputs = slice(None) if labels else 0
    by_column = dict(zip(encoding.spans, np.concatenate(shares, 1)[..., outputs], strict=True))
    average = np.array(background.average)[outputs]
    return dataclasses.replace(found, contributions=by_column, average=average)


class Predictor:
    """A table model with the options of `predict`, which it checks."""

    def __init__(
        self,
        model: AnyModel,
        interval: float | None,
        threshold: float | None = None,
        explain: bool = False,
    ) -> None:
        self.model, self._level, self._threshold = model, interval, threshold
        self.encoding, self.intervals = encoding_in(model), None
        FLAG.check("explain", explain)
        self.background = Background.in_model(model) if explain else None
        if interval is not None:
            if self.encoding.labels:
                raise ConfigError("a classifier has no intervals; they are for regression only")
            self.intervals = Intervals.in_model(model)
            self.intervals.check(interval)
        if threshold is not None:
            if len(self.encoding.labels or ()) != 2:
                raise ConfigError("a threshold is for a classifier with two labels")
            INSIDE_0_1.check("threshold", threshold)

    def numbers(self, x: FloatArray, piece: Piece | None = None) -> FloatArray:
        """Probabilities, or one column."""
        outputs = self.model(x)
        if (overflowed := ~np.isfinite(outputs).all(1)).any():
            row = piece.where(int(overflowed.argmax())) if piece else "a row"
            raise DataError(f"{row}: its numbers are too large for the model")
        return self.encoding.decoded(outputs)

    def chosen(self, probabilities: FloatArray) -> Array:
        """The index of each row's predicted label."""
        if self._threshold is None:
            return np.asarray(probabilities.argmax(1))
        positive = self.encoding.positive
        return np.where(probabilities[:, positive] >= self._threshold, positive, 1 - positive)

    def bounds(self, numbers: FloatArray) -> tuple[FloatArray, FloatArray] | None:
        """The ends of the prediction intervals, if they were asked for."""
        if self.intervals and self._level:
            return self.intervals.around(numbers[:, 0], self._level)
        return None


def inputs(
    model: Model[Any, Any, Any],
    table: Source,
    form: TableFormat,
    report: Report,
    further: Sequence[str] = (),
) -> Iterator[tuple[Piece, FloatArray]]:
    """Each piece of the table, with any `further` columns, and its rows as the model takes them."""
    encoding = encoding_in(model)
    encoder, kinds = Encoder(encoding), encoding.kinds
    source = opened_for(encoding, table, [*kinds, *further], form, report)
    for piece in source.pieces(width=encoding.width + 16 * encoding.target.size):
        values = {name: read_column(piece, name, kind) for name, kind in kinds.items()}
        yield piece, encoder.encode(values)
    encoder.report(report)


def opened_for(
    encoding: Encoding, table: Source, names: Sequence[str], form: TableFormat, report: Report
) -> Table:
    """Open the table with the missing-value words, the date order and the zones of training."""
    instance_of(TableFormat).check("format", form)
    added = (word for word in form.missing if word not in MISSING)
    form = dataclasses.replace(form, missing=(*encoding.missing, *added))
    source = Table(table, names, form, report)
    source.style.usual = encoding.date_order
    source.style.zones |= {c.name: {*c.zones} for c in encoding.inputs if isinstance(c, NumberCode)}
    return source


def encoding_in(model: Model[Any, Any, Any]) -> Encoding:
    instance_of(Model).check("model", model)
    engine = engine_of(model)
    if (encoding := encoding_of(engine.attachments, engine.signature)) is None:
        raise ConfigError(
            "this model was not trained from a run config, so it doesn't know a table's columns; "
            f"train it with {option('train')}, or call it on arrays in Python"
        )
    return encoding
