"""A table's rows as arrays for training, encoded by what the training rows show."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from minidx.errors import DataError
from minidx.serialization import limits
from minidx.shapes import Array
from minidx.tables.column_kinds import too_many_categories
from minidx.tables.config import Column, RunConfig
from minidx.tables.dates import width_of
from minidx.tables.encoder import (
    Encoder,
    in_order,
    indices_of,
    is_empty,
    read_column,
    spellings,
)
from minidx.tables.encoding import CategoryCode, Encoding, NumberCode
from minidx.tables.folds import Folds, folds
from minidx.tables.reader import Source, Table
from minidx.tables.scores import leaking_columns
from minidx.tables.wording import Alert, Report, counted, listed, option

# No column has these names, since it would be tidied.
_KEY, WEIGHT = " key", " weight"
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

    def part(self, rows: Array, held: Array) -> "Examples":
        """For one net, which holds out `held` of these rows unless that is all of them."""
        weights, held = None if self.weights is None else self.weights[rows], held[rows]
        folds = replace(self.folds, held=[held & ~held.all()])
        return Examples(self.encoding, self.x[rows], self.y[rows], self.truth[rows], weights, folds)


def read_examples(config: RunConfig, table: Source, report: Report) -> Examples:
    kinds: dict[str, str] = {
        column.name: column.kind for column in (*config.columns, config.target)
    }
    names, target = [*kinds], config.target
    # A column may be an input too, of another kind.
    others = {
        _KEY: (config.split_by, "category" if config.split == "group" else "order"),
        WEIGHT: (config.weight, "weight"),
    }
    wanted = {name: (name, kind) for name, kind in kinds.items()}
    wanted |= {role: (name, kind) for role, (name, kind) in others.items() if name}
    source = Table(table, [name for name, _ in wanted.values()], config.table, report)
    values = usable_rows(read_columns(source, wanted), target.name, source.path, report)
    classes = _classes(target, values[target.name], source.path)
    try:
        split = folds(config, [values[name] for name in names], values.get(_KEY), classes)
    except DataError as error:
        raise DataError(
            f'{source.path}: {error}; set "validation" to 0 to hold out no rows'
        ) from error
    seen = ~np.all(split.held, 0)
    *inputs, code = (
        _learn(c, values[c.name][seen], source, report) for c in (*config.columns, target)
    )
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
    encoding = Encoding(
        tuple(inputs),
        code,
        config.table.missing,
        source.style.known,
        _positive(code, y),
        config.weight,
    )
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
    return Examples(encoding, x, y, truth, values.get(WEIGHT), split)


def _positive(code: NumberCode | CategoryCode, y: Array) -> int:
    """The label that means yes, or else the rarer."""
    if not isinstance(code, CategoryCode) or len(code.categories) != 2:
        return 1
    return int(code.categories[1].casefold() in _YES or 2 * y.sum() <= len(y))


def read_columns(source: Table, wanted: Mapping[str, tuple[str, str]]) -> dict[str, Array]:
    """For each key, the column of a name, as a kind."""
    seen = {k: set[str]() for k, (_, kind) in wanted.items() if kind == "category" and k != _KEY}
    parts = []
    for piece in source.pieces():
        parts.append({key: read_column(piece, *column) for key, column in wanted.items()})
        for name, categories in seen.items():
            categories.update(filter(None, parts[-1][name]))
            if len(categories) > limits.CATEGORIES:
                raise too_many_categories(name)
    if not parts:
        raise DataError(f"{source.path} has a header but no rows")
    values = {key: np.concatenate([part.pop(key) for part in parts]) for key in wanted}
    check_no_totals(source.path, (values[k] for k, (_, kind) in wanted.items() if kind == "number"))
    return values


def check_no_totals(path: str, columns: Iterable[Array]) -> None:
    """Whatever its label, a last row of sums would be a wild outlier."""
    filled = [
        x
        for x in columns
        if len(x) > 4 and np.count_nonzero(np.nan_to_num(x)) > 3 and abs(x[-1]) > 0
    ]
    are_sums = [
        bool(np.isclose(np.nansum(x[:-1]), x[-1], 1e-3, 0)) and abs(x[-1]) > np.nanmax(abs(x[:-1]))
        for x in filled
    ]
    if are_sums and 2 * sum(are_sums) >= len(are_sums):
        raise DataError(f"{path}, row {len(filled[0])}: the last row holds totals; remove it")


def usable_rows(
    values: dict[str, Array], target: str, path: str, report: Report
) -> dict[str, Array]:
    """Those with a target, and with a weight above 0."""
    if not (known := ~is_empty(values[target])).any():
        raise DataError(f"{path}: the target {target!r} is empty in every row")
    if not known.all():
        report(f"left out {counted(int((~known).sum()), 'row')} without a target")
    if WEIGHT in values and not (known := known & (values[WEIGHT] > 0)).any():
        raise DataError(f"{path}: the sample weight is zero in every row")
    return values if known.all() else {name: column[known] for name, column in values.items()}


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
    if column.kind != "category":
        fill = float(np.median(values)) if len(values) else 0.0
        span = (float(values.min()), float(values.max())) if len(values) else None
        is_far = column.kind == "number" and span and 0 < values.std() < abs(fill) / _FARTHEST
        is_flagged, zones = (
            column.size > width_of(column.kind),
            (*sorted(source.style.zones[column.name]),),
        )
        return NumberCode(
            column.name, fill, column.kind, is_flagged, span, fill if is_far else 0.0, zones
        )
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
