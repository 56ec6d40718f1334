"""A trained model's predictions for the rows of a table."""

import csv
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO, TypeAlias

import numpy as np

from minidx.config.rules import instance_of
from minidx.errors import ConfigError, DataError
from minidx.models.model import Model, engine_of
from minidx.shapes import Array, FloatArray
from minidx.tables.cells import MISSING
from minidx.tables.encoder import Encoder, read_values
from minidx.tables.encoding import Encoding, encoding_of
from minidx.tables.intervals import Intervals
from minidx.tables.pieces import Piece
from minidx.tables.reader import DEFAULT_FORMAT, Source, Table, TableFormat
from minidx.tables.scores import probabilities
from minidx.tables.wording import Report, option, to_stderr
from minidx.training.options import INSIDE_0_1

_Widths: TypeAlias = Callable[[FloatArray], FloatArray] | None

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?\s*")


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
    """

    values: Array
    labels: tuple[str, ...] | None
    probabilities: FloatArray | None
    low: FloatArray | None = None
    high: FloatArray | None = None


def predict(
    model: Model[Any, Any, Any],
    table: Source,
    *,
    format: TableFormat = DEFAULT_FORMAT,
    report: Report = to_stderr,
    interval: float | None = None,
) -> Predictions:
    """Predict the target for every row of a table.

    Columns are matched by name, and extra columns are ignored. An empty number or date is filled
    with the training median. An empty or unseen category is encoded as all zeros.

    Args:
        model: A model from `train`, or one loaded from its file.
        table: The path of a CSV, TSV, Parquet or spreadsheet file, a pandas or Polars DataFrame, a
            dict of columns, or a list of dicts with one for each row.
        format: How the table is written, where that can't be detected.
        report: A function that receives each message about the data as one line of text. The
            default prints to standard error.
        interval: The coverage of the prediction intervals, such as 0.9: the fraction of true values
            that should lie between `low` and `high`. It needs a regression model that was trained
            with `validation` above 0.

    Raises:
        DataError: If a column is absent or a cell can't be read.
        ConfigError: If the model was not trained on a table, or has no prediction intervals.
    """
    labels, widths = encoding_in(model).labels, _half_widths(model, interval)
    outputs = [_outputs(model, piece, x) for piece, x in inputs(model, table, format, report)]
    no_rows = np.empty((0, *model.output_shape))
    return _decoded(np.concatenate([no_rows, *outputs]), labels, widths)


def write_predictions(
    model: Model[Any, Any, Any],
    table: Source,
    file: TextIO,
    keep: Sequence[str],
    form: TableFormat,
    report: Report,
    interval: float | None = None,
) -> None:
    """Write CSV piece by piece: the prediction, its probabilities or bounds, and `keep`."""
    encoding, writer = encoding_in(model), csv.writer(file, lineterminator="\n")
    headings = [f"p({label})" for label in encoding.labels or ()]
    if widths := _half_widths(model, interval):
        headings = [f"{end}({encoding.target.name})" for end in ("low", "high")]
    # Under one name, a reader such as csv.DictReader would take the truth for the prediction.
    kept = [f"given({name})" if name == encoding.target.name else name for name in keep]
    writer.writerow(map(_as_text, [encoding.target.name, *headings, *kept]))
    labels = encoding.labels and tuple(map(_as_text, encoding.labels))
    for piece, x in inputs(model, table, form, report, keep):
        found = _decoded(_outputs(model, piece, x), labels, widths)
        numbers = (found.values, found.low, found.high)
        columns = [list(map(str, column)) for column in numbers if column is not None]
        if found.probabilities is not None:
            columns += [[f"{p:.6g}" for p in column] for column in found.probabilities.T.tolist()]
        columns += [list(map(_as_text, piece.columns[name])) for name in keep]
        writer.writerows(zip(*columns, strict=True))


def inputs(
    model: Model[Any, Any, Any],
    table: Source,
    form: TableFormat,
    report: Report,
    further: Sequence[str] = (),
) -> Iterator[tuple[Piece, FloatArray]]:
    """Each piece of the table, with any `further` columns, and its rows as the model takes them."""
    encoding = encoding_in(model)
    encoder = Encoder(encoding)
    source = opened_for(encoding, table, [*encoder.kinds, *further], form, report)
    for piece in source.pieces(width=encoder.width + 16 * encoding.target.size):
        yield piece, encoder.encode(read_values(piece, encoder.kinds))
    encoder.report(report)


def opened_for(
    encoding: Encoding, table: Source, names: Sequence[str], form: TableFormat, report: Report
) -> Table:
    """Open the table with the missing-value words and the date order of the training table."""
    instance_of(TableFormat).check("format", form)
    added = (word for word in form.missing if word not in MISSING)
    source = Table(
        table, names, dataclasses.replace(form, missing=(*encoding.missing, *added)), report
    )
    source.date_order.usual = encoding.date_order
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


def _outputs(model: Model[Any, Any, Any], piece: Piece, x: FloatArray) -> FloatArray:
    outputs = model(x)
    if (overflowed := ~np.isfinite(outputs).all(1)).any():
        row = piece.first_row + int(overflowed.argmax())
        raise DataError(f"{piece.path}, row {row}: its numbers are too large for the model")
    return outputs


def _half_widths(model: Model[Any, Any, Any], interval: float | None) -> _Widths:
    if interval is None:
        return None
    if encoding_in(model).labels:
        raise ConfigError("a classifier has no intervals; they are for regression only")
    INSIDE_0_1.check("interval", interval)
    return functools.partial(Intervals.in_model(model).half_widths, level=interval)


def _decoded(outputs: FloatArray, labels: tuple[str, ...] | None, widths: _Widths) -> Predictions:
    if labels is None:
        values = outputs[:, 0]
        if widths is None:
            return Predictions(values, None, None)
        half = widths(values)
        return Predictions(values, None, None, values - half, values + half)
    logits = outputs[:, : len(labels)]
    return Predictions(np.array(labels)[logits.argmax(1)], labels, probabilities(logits))


def _as_text(cell: str) -> str:
    """`cell`, with an apostrophe in front if a spreadsheet would run it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
