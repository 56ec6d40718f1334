"""Scoring a trained model on a table that includes the target column."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minidx import metrics
from minidx.models.model import Model
from minidx.shapes import Array, FloatArray
from minidx.tables.cells import in_order, loose_key
from minidx.tables.columns import read_rows
from minidx.tables.encoder import Encoder, indices_of
from minidx.tables.encoding import CategoryCode, Encoding
from minidx.tables.folds import numbered_groups
from minidx.tables.prediction import Predictor, opened_for
from minidx.tables.reader import DEFAULT_FORMAT, Source, TableFormat
from minidx.tables.scores import log_loss, scored
from minidx.tables.wording import Report, listed, to_stderr

# Importance shuffles a small table several times, until it has about this many rows or cells.
_SHUFFLED_ROWS, _SHUFFLED_CELLS, _MOST_SHUFFLES = 20_000, 200_000, 10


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
        coverage: The fraction of the targets that lie in their prediction intervals. `None` unless
            `interval` was given.
    """

    scores: Mapping[str, float]
    baseline: Mapping[str, float]
    standard_errors: Mapping[str, float]
    rows: int
    labels: tuple[str, ...] | None
    confusion_matrix: Array | None
    importance: Mapping[str, float] | None
    coverage: float | None = None


def evaluate(
    model: Model[Any, Any, Any],
    table: Source,
    *,
    importance: bool = False,
    interval: float | None = None,
    format: TableFormat = DEFAULT_FORMAT,
    report: Report = to_stderr,
) -> Evaluation:
    """Score a model on a table that includes the target column.

    Rows without a target are skipped. Rows with a label that the model doesn't know count as wrong.
    If the model was trained with sample weights, and the table has that column, they count.

    Args:
        model: A model from `train`, or one loaded from its file.
        table: The path of a CSV, TSV, Parquet or spreadsheet file, a data frame that narwhals
            reads, a dict of columns, or a list of dicts with one for each row.
        importance: Whether to also compute each column's permutation importance.
        interval: A level such as 0.9, to measure the coverage of the prediction intervals.
        format: How the table is written, where that can't be detected.
        report: A function that receives each message about the data as one line of text. The
            default prints to standard error.

    Raises:
        DataError: If a column is absent or a cell can't be read.
        ConfigError: If the model was not trained on a table.
    """
    predictor = Predictor(model, interval)
    encoding, target = predictor.encoding, predictor.encoding.target
    kinds = encoding.kinds | {target.name: target.kind}
    source = opened_for(encoding, table, list(kinds), format, report)
    present = {*map(loose_key, source.header)}
    weight, group = (
        name if name and loose_key(name) in present else None
        for name in (encoding.weight, encoding.group)
    )
    if encoding.weight and not weight:
        report(f"{source.path} has no column {encoding.weight!r}, so all rows count equally")
    rows = read_rows(
        source, kinds, target.name, report, weight, (group, "category") if group else None
    )
    encoder, labels = Encoder(encoding), encoding.labels
    x, truth = encoder.encode(rows.values), rows.values[target.name]
    encoder.report(report)
    if isinstance(target, CategoryCode):
        if new := in_order(set(truth[indices_of(target, truth) < 0])):
            report(f"the model doesn't know the labels {listed(new)}, so those rows count as wrong")
        labels = (*target.categories, *new)
        y = indices_of(replace(target, categories=labels), truth)
    else:
        y = truth[:, None]

    def predicted(x: FloatArray) -> FloatArray:
        found = predictor.numbers(x)
        return np.pad(found, [(0, 0), (0, len(labels) - found.shape[1])]) if labels else found

    found, coverage, ranked = predicted(x), None, None
    if bounds := predictor.bounds(found):
        low, high = bounds
        coverage = float(np.average((low <= truth) & (truth <= high), weights=rows.weights))
    confusion = None if labels is None else metrics.confusion_matrix(found, y)
    if importance:
        ranked = dict(sorted(_importance(predicted, encoding, x, y), key=lambda pair: -pair[1]))
    groups = np.arange(len(y)) if rows.key is None else numbered_groups(rows.key)
    scores = scored(found, y, rows.weights, encoding.positive, groups)
    return Evaluation(*scores, len(y), labels, confusion, ranked, coverage)


def _importance(
    predicted: Callable[[FloatArray], FloatArray], encoding: Encoding, x: Array, y: Array
) -> Iterator[tuple[str, float]]:
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(y))[:_SHUFFLED_ROWS]
    enough = min(_SHUFFLED_ROWS, _SHUFFLED_CELLS // len(encoding.inputs))
    rows = np.tile(rows, np.clip(enough // len(rows), 1, _MOST_SHUFFLES))
    x, y = x[rows], y[rows]

    def error() -> float:
        found = predicted(x)
        return log_loss(found, y) if encoding.labels else float(np.mean((found - y) ** 2) ** 0.5)

    before = error()
    for name, span in encoding.spans.items():
        own = x[:, span].copy()
        x[:, span] = own[rng.permutation(len(x))]
        yield name, error() - before
        x[:, span] = own
