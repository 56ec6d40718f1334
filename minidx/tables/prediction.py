"""A trained model's predictions for the rows of a table."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np

from minidx.config.rules import FLAG, instance_of
from minidx.errors import ConfigError, DataError
from minidx.models.aliases import AnyModel
from minidx.models.model import Model, engine_of
from minidx.shapes import Array, FloatArray
from minidx.tables.cells import MISSING, as_line
from minidx.tables.contributions import Background
from minidx.tables.encoder import Encoder, read_column
from minidx.tables.encoding import Encoding, NumberCode, encoding_of
from minidx.tables.intervals import Intervals
from minidx.tables.pieces import Piece
from minidx.tables.reader import DEFAULT_FORMAT, Source, Table, TableFormat
from minidx.tables.wording import Report, option, to_stderr
from minidx.training.options import INSIDE_0_1

# Where a spreadsheet may start a cell, whichever separator it expects.
_FORMULA = re.compile(r"^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[ \"]*[=+\-@])")
_NUMBER = re.compile(r"\s*[+-]? ?[$€£]?\d*[.,]?\d[\d.,' ]*([eE][+-]?\d+| ?[%€])?\s*")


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
    parts = [predictor(x, piece) for piece, x in inputs(model, table, format, report)]
    first = predictor(np.zeros((0, *model.input_shape), np.float32), None)
    fields = ("values", "probabilities", "low", "high")
    joined: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in (first, *parts)])
        for name in fields
        if getattr(first, name) is not None
    }
    shares = [part.contributions for part in (first, *parts) if part.contributions]
    by_column = {
        name: np.concatenate([s[name] for s in shares]) for name in first.contributions or ()
    }
    return dataclasses.replace(first, **joined, contributions=by_column or None)


class Predictor:
    """A table model with the options of `predict`, which it checks."""

    def __init__(
        self, model: AnyModel, interval: float | None, threshold: float | None, explain: bool
    ) -> None:
        self._model, self._level, self._threshold = model, interval, threshold
        self.encoding, self._intervals = encoding_in(model), None
        FLAG.check("explain", explain)
        self._background = Background.in_model(model) if explain else None
        if interval is not None:
            if self.encoding.labels:
                raise ConfigError("a classifier has no intervals; they are for regression only")
            self._intervals = Intervals.in_model(model)
            self._intervals.check(interval)
        if threshold is not None:
            if len(self.encoding.labels or ()) != 2:
                raise ConfigError("a threshold is for a classifier with two labels")
            INSIDE_0_1.check("threshold", threshold)

    def numbers(self, x: FloatArray, piece: Piece | None = None) -> FloatArray:
        """Probabilities, or one column."""
        if (overflowed := ~np.isfinite(outputs := self._model(x)).all(1)).any():
            row = (
                f"{piece.path}, row {piece.first_row + int(overflowed.argmax())}"
                if piece
                else "a row"
            )
            raise DataError(f"{row}: its numbers are too large for the model")
        return self.encoding.decoded(outputs)

    def __call__(self, x: FloatArray, piece: Piece | None) -> Predictions:
        numbers, labels = self.numbers(x, piece), self.encoding.labels
        found = Predictions(numbers[:, 0], None, None)
        if labels:
            chosen, positive = numbers.argmax(1), self.encoding.positive
            if self._threshold is not None:
                chosen = np.where(numbers[:, positive] >= self._threshold, positive, 1 - positive)
            found = Predictions(np.array(labels)[chosen], labels, numbers)
        elif self._intervals and self._level:
            found = Predictions(
                found.values, None, None, *self._intervals.around(found.values, self._level)
            )
        if not self._background:
            return found
        shares = self._background.contributions(self.encoding, self.numbers, x)
        outputs = slice(None) if labels else 0
        by_column = dict(zip(self.encoding.spans, shares[..., outputs], strict=True))
        return dataclasses.replace(
            found, contributions=by_column, average=np.array(self._background.average)[outputs]
        )

    def write(
        self, table: Source, file: TextIO, keep: Sequence[str], form: TableFormat, report: Report
    ) -> None:
        """CSV, piece by piece: the prediction, its probabilities or bounds, its contributions, and
        `keep`. A classifier's contributions are to the probability of the predicted label."""
        target, labels = self.encoding.target, self.encoding.labels
        headings = [f"p({label})" for label in labels or ()]
        headings += [f"{end}({target.name})" for end in ("low", "high") if self._intervals]
        headings += [f"contribution({name})" for name in self.encoding.spans if self._background]
        # Under one name, a reader such as csv.DictReader would take the truth for the prediction.
        kept = [f"given({name})" if name == target.name else name for name in keep]
        file.write(as_line(map(_as_text, [target.name, *headings, *kept])))
        digits = float if getattr(target, "offset", 0) else np.float32
        for piece, x in inputs(self._model, table, form, report, keep):
            found, shares = self(x, piece), list[Array]()
            if labels:
                names, places = (
                    np.array([*map(_as_text, labels)]),
                    (found.values[:, None] == labels).argmax(1),
                )
                columns, shares = [names[places].tolist()], [*np.asarray(found.probabilities).T]
            else:
                numbers = (found.values, found.low, found.high)
                columns = [[*map(str, a.astype(digits))] for a in numbers if a is not None]
            shares += [
                a[np.arange(len(a)), places] if labels else a
                for a in (found.contributions or {}).values()
            ]
            columns += [[f"{share:.6g}" for share in column.tolist()] for column in shares]
            columns += [[*map(_as_text, piece.columns[name])] for name in keep]
            file.writelines(map(as_line, zip(*columns, strict=True)))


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
        yield (
            piece,
            encoder.encode(
                {name: read_column(piece, name, kind) for name, kind in encoder.kinds.items()}
            ),
        )
    encoder.report(report)


def opened_for(
    encoding: Encoding, table: Source, names: Sequence[str], form: TableFormat, report: Report
) -> Table:
    """Open the table with the missing-value words, the date order and the zones of training."""
    instance_of(TableFormat).check("format", form)
    added = (word for word in form.missing if word not in MISSING)
    source = Table(
        table, names, dataclasses.replace(form, missing=(*encoding.missing, *added)), report
    )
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


def _as_text(cell: str) -> str:
    """`cell`, with an apostrophe wherever a spreadsheet would start a formula."""
    return cell if _NUMBER.fullmatch(cell) else _FORMULA.sub("'", cell)
