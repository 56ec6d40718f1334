"""A table's predictions as CSV."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from minidx.shapes import FloatArray
from minidx.tables.cells import as_line
from minidx.tables.pieces import Piece
from minidx.tables.prediction import Predictor, inputs
from minidx.tables.reader import TableFormat
from minidx.tables.wording import Report

# Where a spreadsheet may start a cell, whichever separator it expects.
_FORMULA = re.compile(r"^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[ \"]*[=+\-@])")
_NUMBER = re.compile(r"\s*[+-]? ?[$€£]?\d*[.,]?\d[\d.,' ]*([eE][+-]?\d+| ?[%€])?\s*")


def csv_lines(
    predictor: Predictor, table: Path, keep: Sequence[str], form: TableFormat, report: Report
) -> Iterator[str]:
    """The prediction, its probabilities or bounds, its contributions, and the columns to `keep`."""
    yield as_line(map(_as_text, _headings(predictor, keep)))
    for piece, x in inputs(predictor.model, table, form, report, keep):
        kept = [[*map(_as_text, piece.columns[name])] for name in keep]
        yield from map(as_line, zip(*_columns(predictor, x, piece), *kept, strict=True))


def _headings(predictor: Predictor, keep: Sequence[str]) -> list[str]:
    encoding, target = predictor.encoding, predictor.encoding.target.name
    headings = [target, *(f"p({label})" for label in encoding.labels or ())]
    if predictor.intervals:
        headings += [f"low({target})", f"high({target})"]
    if predictor.background:
        headings += [f"contribution({name})" for name in encoding.spans]
    # Under one name, a reader such as csv.DictReader would take the truth for the prediction.
    return headings + [f"given({name})" if name == target else name for name in keep]


def _columns(predictor: Predictor, x: FloatArray, piece: Piece) -> list[list[str]]:
    encoding, numbers = predictor.encoding, predictor.numbers(x, piece)
    if encoding.labels:
        outputs, labels = predictor.chosen(numbers), [*map(_as_text, encoding.labels)]
        columns = [[labels[k] for k in outputs], *map(_rounded, numbers.T)]
    else:
        outputs = np.zeros(len(x), int)
        # Only a target with an offset has more digits than float32.
        dtype = float if encoding.offset else np.float32
        values = (numbers[:, 0], *(predictor.bounds(numbers) or ()))
        columns = [[*map(str, column.astype(dtype))] for column in values]
    if predictor.background:
        shares = predictor.background.contributions(encoding, predictor.numbers, x)
        # A classifier's are those to the probability of the predicted label.
        columns += map(_rounded, shares[:, np.arange(len(x)), outputs])
    return columns


def _rounded(column: FloatArray) -> list[str]:
    return [f"{number:.6g}" for number in column.tolist()]


def _as_text(cell: str) -> str:
    """`cell`, with an apostrophe wherever a spreadsheet would start a formula."""
    return cell if _NUMBER.fullmatch(cell) else _FORMULA.sub("'", cell)
