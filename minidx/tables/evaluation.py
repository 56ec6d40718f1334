"""Scoring a trained model on a table that includes the target column."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minidx import metrics
from minidx.errors import DataError
from minidx.models.model import Model
from minidx.shapes import Array, FloatArray
from minidx.tables.encoder import Encoder, in_order, indices_of, kind_of
from minidx.tables.encoding import CategoryCode, Encoding
from minidx.tables.prediction import encoding_in, opened_for
from minidx.tables.reader import DEFAULT_FORMAT, Source, TableFormat
from minidx.tables.scores import probabilities, scored, scores_of
from minidx.tables.training_data import read_columns, with_targets
from minidx.tables.wording import Report, listed, to_stderr

# Importance runs the model on about this many rows for each column.
_SHUFFLED_ROWS, _MOST_SHUFFLES = 20_000, 10


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns: a model's scores on a table.

    Args:
        scores: The scores by name, with the same names as `Result.scores`.
        baseline: The same scores for the best constant prediction on these rows.
        standard_errors: The bootstrap standard error of each score.
        rows: The number of rows that were scored.
        labels: The model's labels, followed by any that only this table has. `None` for regression.
        confusion_matrix: Element `[i, j]` counts the rows with the true label `labels[i]`
            that were predicted as `labels[j]`. `None` for regression.
        importance: The permutation importance of each column, largest first: how much the log loss
            or the RMSE grows when the column is shuffled. `None` unless it was requested.
    """

    scores: Mapping[str, float]
    baseline: Mapping[str, float]
    standard_errors: Mapping[str, float]
    rows: int
    labels: tuple[str, ...] | None
    confusion_matrix: Array | None
    importance: Mapping[str, float] | None


def evaluate(
    model: Model[Any, Any, Any],
    table: Source,
    *,
    importance: bool = False,
    format: TableFormat = DEFAULT_FORMAT,
    report: Report = to_stderr,
) -> Evaluation:
    """Score a model on a table that includes the target column.

    Rows without a target are skipped. Rows with a label that the model doesn't know count as wrong.

    Args:
        model: A model from `train`, or one loaded from its file.
        table: The path of a CSV, TSV, Parquet or spreadsheet file, a pandas or Polars DataFrame, a
            dict of columns, or a list of dicts with one for each row.
        importance: Whether to also compute each column's permutation importance.
        format: How the table is written, where that can't be detected.
        report: A function that receives each message about the data as one line of text. The
            default prints to standard error.

    Raises:
        DataError: If a column is absent or a cell can't be read.
        ConfigError: If the model was not trained on a table.
    """
    encoding = encoding_in(model)
    encoder, target = Encoder(encoding), encoding.target
    kinds = encoder.kinds | {target.name: kind_of(target)}
    source = opened_for(encoding, table, list(kinds), format, report)
    values = with_targets(read_columns(source, kinds), target.name, source.path, report)
    x, y, labels = encoder.encode(values), values[target.name][:, None], encoding.labels
    encoder.report(report)
    if isinstance(target, CategoryCode):
        if new := in_order(set(y[indices_of(target, y[:, 0]) < 0, 0])):
            report(f"the model doesn't know the labels {listed(new)}, so those rows count as wrong")
        labels = (*target.categories, *new)
        y = indices_of(replace(target, categories=labels), y[:, 0])

    def predicted(x: FloatArray) -> FloatArray:
        if not np.isfinite(outputs := model(x)).all():
            raise DataError(f"{source.path}: some row's numbers are too large for the model")
        if not (known := len(encoding.labels or ())):
            return outputs
        return np.pad(probabilities(outputs[:, :known]), [(0, 0), (0, len(labels or ()) - known)])

    found = predicted(x)
    confusion = None if labels is None else metrics.confusion_matrix(found, y)
    ranked = (
        sorted(_importance(predicted, encoding, x, y), key=lambda c: -c[1]) if importance else None
    )
    return Evaluation(
        *scored(found, y), len(y), labels, confusion, dict(ranked) if ranked else None
    )


def _importance(
    predicted: Callable[[FloatArray], FloatArray], encoding: Encoding, x: Array, y: Array
) -> Iterator[tuple[str, float]]:
    rng, start, measure = np.random.default_rng(0), 0, "log loss" if encoding.labels else "RMSE"
    rows = rng.permutation(len(y))[:_SHUFFLED_ROWS]
    rows = np.tile(rows, min(_MOST_SHUFFLES, _SHUFFLED_ROWS // len(rows)))
    before = scores_of(predicted(x[rows]), y[rows])[measure]
    for code in encoding.inputs:
        shuffled, inputs = x[rows], slice(start, start := start + code.size)
        shuffled[:, inputs] = x[rng.permutation(rows), inputs]
        yield code.name, scores_of(predicted(shuffled), y[rows])[measure] - before
