"""A table's rows as arrays for training, encoded by what the training rows show."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from minidx.errors import DataError
from minidx.shapes import Array
from minidx.tables.cells import in_order, spellings
from minidx.tables.columns import Values, is_empty, read_rows
from minidx.tables.config import Column, RunConfig
from minidx.tables.dates import width_of
from minidx.tables.encoder import Encoder, indices_of
from minidx.tables.encoding import CategoryCode, Encoding, NumberCode
from minidx.tables.folds import Folds, folds
from minidx.tables.reader import Source, Table
from minidx.tables.scores import leaking_columns
from minidx.tables.wording import Alert, Report, counted, listed, option

_YES = {"1", "true", "yes", "y", "t"}
# This many standard deviations from 0, float32 has steps of a thousandth of one.
_FARTHEST = 10_000


@dataclass(frozen=True)
class Examples:
    """`y` holds labels, or one column of numbers as the nets learn them, and `truth` the same in
    the target's units. `held` masks the rows that each member holds out."""

    encoding: Encoding
    x: Array
    y: Array
    truth: Array
    weights: Array | None
    folds: Folds

    @property
    def held(self) -> list[Array]:
        return self.folds.held

    def weights_of(self, rows: Array) -> Array | None:
        return None if self.weights is None else self.weights[rows]

    def part(self, rows: Array, held: Array) -> "Examples":
        """For one net, which holds out `held` of these rows unless that is all of them."""
        weights, held = self.weights_of(rows), held[rows]
        folds = replace(self.folds, held=[held & ~held.all()])
        return Examples(self.encoding, self.x[rows], self.y[rows], self.truth[rows], weights, folds)


def read_examples(config: RunConfig, table: Source, report: Report) -> Examples:
    target, columns = config.target, (*config.columns, config.target)
    kinds = {column.name: column.kind for column in columns}
    wanted = [*kinds, *filter(None, (config.split_by, config.weight))]
    source = Table(table, wanted, config.table, report)
    key_kind = "category" if config.split == "group" else "order"
    key = (config.split_by, key_kind) if config.split_by else None
    rows = read_rows(source, kinds, target.name, report, config.weight, key)
    values = rows.values
    classes = _classes(target, values[target.name], source.path)
    try:
        split = folds(config, [*values.values()], rows.key, classes)
    except DataError as error:
        raise DataError(
            f'{source.path}: {error}; set "validation" to 0 to hold out no rows'
        ) from error
    seen = ~np.all(split.held, 0)
    *inputs, code = (_learn(c, values[c.name][seen], source, report) for c in columns)
    y = truth = values[target.name][:, None]
    if isinstance(code, CategoryCode):
        y = truth = indices_of(code, values[target.name])
    elif target.log:
        if (truth <= 0).any():
            raise DataError(
                f'{source.path}: {target.name!r} has {truth.min():g}, so its "log" must be false'
            )
        y, code = np.log(truth), replace(code, offset=0.0)
    elif code.offset:
        y = truth - code.offset
    missing, positive = config.table.missing, _positive(code, y)
    roles = config.weight, config.split_by if config.split == "group" else None
    encoding = Encoding(tuple(inputs), code, missing, source.style.known, positive, *roles)
    encoder = Encoder(encoding)
    x = encoder.encode(values)
    truncated = [
        c.name
        for c in config.columns
        if c.kind == "category"
        and len(spellings(Counter(values[c.name][seen]), c.match_case)) > c.size
    ]
    # Held-out rows often have a new category or extreme, so here they are no cause for an alert.
    encoder.report(lambda line: report(str(line)), truncated)
    _warn_of_leakage(config, values, y, report)
    return Examples(encoding, x, y, truth, rows.weights, split)


def _warn_of_leakage(config: RunConfig, values: Values, y: Array, report: Report) -> None:
    if len(config.columns) == 1:
        return
    for name in leaking_columns({c.name: values[c.name] for c in config.columns}, y):
        warning = (
            f"warning: {name!r} alone gives {config.target.name!r} away, which suggests target "
            "leakage; leave it out unless it is known when you predict"
        )
        report(Alert(warning))


def _positive(code: NumberCode | CategoryCode, y: Array) -> int:
    """The label that means yes, or else the rarer."""
    if not isinstance(code, CategoryCode) or len(code.categories) != 2:
        return 1
    return int(code.categories[1].casefold() in _YES or 2 * y.sum() <= len(y))


def _classes(target: Column, targets: Array, path: str) -> Array | None:
    if target.kind != "category":
        return None
    groups = spellings(counts := Counter(targets), target.match_case)
    if len(groups) < 2:
        raise DataError(f"{path}: every row has the label {targets[0]!r}")
    if len(groups) > target.size:
        rarest = ", ".join(f"{g[0]!r} ({counted(counts[g[0]], 'row')})" for g in groups[-3:])
        raise DataError(
            f"{path}: {target.name!r} has {len(groups)} labels, but the config's target has "
            f"size {target.size}; the rarest are {rarest}. "
            f"Correct them, or run {option('init')} again"
        )
    names = in_order(group[0] for group in groups)
    return indices_of(CategoryCode("", len(names), names, target.match_case), targets)


def _learn(
    column: Column, values: Array, source: Table, report: Report
) -> NumberCode | CategoryCode:
    values = values[~is_empty(values)]
    if not len(values):
        report(f"{column.name!r} is empty in every training row, so the model can't learn from it")
    if column.kind == "category":
        return _category_code(column, values, report)
    fill, span, offset = 0.0, None, 0.0
    if len(values):
        fill, span = float(np.median(values)), (float(values.min()), float(values.max()))
        if column.kind == "number" and 0 < values.std() < abs(fill) / _FARTHEST:
            offset = fill
    is_flagged = column.size > width_of(column.kind)
    zones = tuple(sorted(source.style.zones[column.name]))
    return NumberCode(column.name, fill, column.kind, is_flagged, span, offset, zones)


def _category_code(column: Column, values: Array, report: Report) -> CategoryCode:
    groups = spellings(Counter(values), column.match_case)
    if mixed := [group for group in groups if len(group) > 1]:
        report(f"{column.name!r}: spellings such as {listed(mixed[0])} are taken as one category")
    if len(groups) > column.size:
        report(
            f"{column.name!r} has {len(groups):,} categories but size {column.size:,}, so the "
            'rarest get no input; to use them, raise its "size" and the input size of the net'
        )
    categories = in_order(group[0] for group in groups[: column.size])
    return CategoryCode(column.name, column.size, categories, column.match_case)
