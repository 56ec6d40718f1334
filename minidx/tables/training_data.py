"""A table's rows as arrays for training, encoded by what the training rows show."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from minidx.errors import DataError
from minidx.serialization import limits
from minidx.shapes import Array
from minidx.tables.column_kinds import too_many_categories
from minidx.tables.config import Column, RunConfig
from minidx.tables.dates import width_of
from minidx.tables.encoder import Encoder, in_order, indices_of, is_empty, read_values, spellings
from minidx.tables.encoding import CategoryCode, Encoding, NumberCode
from minidx.tables.reader import Source, Table
from minidx.tables.scores import leaking_columns
from minidx.tables.wording import Alert, Report, counted, listed, option
from minidx.training.validation import held_out


@dataclass(frozen=True)
class Examples:
    """`y` holds labels, or one column of numbers. `held` masks the rows that each member holds
    out."""

    encoding: Encoding
    x: Array
    y: Array
    held: list[Array]


def read_examples(config: RunConfig, table: Source, report: Report) -> Examples:
    kinds = {column.name: column.kind for column in (*config.columns, config.target)}
    source, target = Table(table, list(kinds), config.table, report), config.target
    values = with_targets(read_columns(source, kinds), target.name, source.path, report)
    held = _held_out(config, values[target.name], source.path)
    seen = ~np.all(held, 0)
    inputs = tuple(_learn(column, values[column.name][seen], report) for column in config.columns)
    label_code = _learn(target, values[target.name][seen], report)
    encoding = Encoding(inputs, label_code, config.table.missing, source.date_order.known)
    y = values[target.name][:, None]
    if isinstance(label_code, CategoryCode):
        y = indices_of(label_code, values[target.name])
    x = (encoder := Encoder(encoding)).encode(values)
    truncated = [
        c.name
        for c in config.columns
        if c.kind == "category"
        and len(spellings(Counter(values[c.name][seen]), c.match_case)) > c.size
    ]
    encoder.report(report, truncated)
    if len(inputs) > 1:
        for name in leaking_columns({c.name: values[c.name] for c in config.columns}, y):
            warning = (
                f"warning: {name!r} alone gives {target.name!r} away, which suggests target "
                "leakage; leave it out unless it is known when you predict"
            )
            report(Alert(warning))
    return Examples(encoding, x, y, held)


def read_columns(source: Table, kinds: Mapping[str, str]) -> dict[str, Array]:
    seen = {name: set[str]() for name, kind in kinds.items() if kind == "category"}
    parts = []
    for piece in source.pieces():
        parts.append(read_values(piece, kinds))
        for name, categories in seen.items():
            categories.update(filter(None, parts[-1][name]))
            if len(categories) > limits.CATEGORIES:
                raise too_many_categories(name)
    if not parts:
        raise DataError(f"{source.path} has a header but no rows")
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in kinds}


def with_targets(
    values: dict[str, Array], target: str, path: str, report: Report
) -> dict[str, Array]:
    """The rows whose target is not empty."""
    if not (known := ~is_empty(values[target])).any():
        raise DataError(f"{path}: the target {target!r} is empty in every row")
    if known.all():
        return values
    report(f"left out {counted(int((~known).sum()), 'row')} without a target")
    return {name: column[known] for name, column in values.items()}


def _held_out(config: RunConfig, targets: Array, path: str) -> list[Array]:
    """Each member's validation rows, as a mask. Every label keeps a row for training."""
    target, classes = config.target, None
    if target.kind == "category":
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
        classes = indices_of(CategoryCode("", len(names), names, target.match_case), targets)
    if not config.validation:
        return [np.zeros(len(targets), bool)] * config.members
    try:
        folds = [
            held_out(len(targets), config.validation, config.seed, classes, k)
            for k in range(config.members)
        ]
    except DataError as error:
        raise DataError(f'{path}: {error}; set "validation" to 0 to hold out no rows') from error
    if classes is not None:
        labels, first_rows = np.unique(classes, return_index=True)
        for held in folds:
            held[first_rows[~np.isin(labels, classes[~held])]] = False
    return folds


def _learn(column: Column, values: Array, report: Report) -> NumberCode | CategoryCode:
    values = values[~is_empty(values)]
    if not len(values):
        report(f"{column.name!r} is empty in every training row, so the model can't learn from it")
    if column.kind != "category":
        fill = float(np.median(values)) if len(values) else 0.0
        span = (float(values.min()), float(values.max())) if len(values) else None
        return NumberCode(column.name, fill, column.kind, column.size > width_of(column.kind), span)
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
