"""A table's columns as arrays, and the rows of it that can be learned from or scored."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from minidx.errors import DataError
from minidx.serialization import limits
from minidx.shapes import Array
from minidx.tables.pieces import Piece
from minidx.tables.reader import Table
from minidx.tables.wording import Report, counted

Values: TypeAlias = Mapping[str, Array]
"""Columns by name: floats with NaN for an empty cell, or strings with "" for one."""

_NameAndKind: TypeAlias = tuple[str, str]


@dataclass(frozen=True)
class Rows:
    """`key` is the column that the rows are split by."""

    values: Values
    weights: Array | None
    key: Array | None


def is_empty(column: Array) -> Array:
    return np.asarray(column == "" if column.dtype == object else np.isnan(column))


def read_column(piece: Piece, name: str, kind: str) -> Array:
    """Besides a column's kinds there are "weight", and "order", which takes dates or numbers."""
    if kind == "category":
        return np.array(piece.categories(name), object)
    if kind == "weight":
        weights = piece.numbers(name)
        if not (is_valid := weights >= 0).all():
            problem = "is not a sample weight, which is 0 or more"
            raise piece.error_at(name, int(is_valid.argmin()), problem)
        return weights
    if kind == "order":
        _, words = piece.read(name)
        return piece.dates(name) if words else piece.numbers(name)
    return piece.numbers(name) if kind == "number" else piece.dates(name)


def read_rows(
    source: Table,
    kinds: Mapping[str, str],
    target: str,
    report: Report,
    weight: str | None,
    key: _NameAndKind | None = None,
) -> Rows:
    """Those with a target, and with a weight above 0."""
    weighting = (weight, "weight") if weight else None
    # The key and the weight may be inputs too, of another kind.
    wanted = dict.fromkeys([*kinds.items(), *filter(None, (key, weighting))])
    columns = _whole_columns(source, wanted, [n for n, k in kinds.items() if k == "category"])
    _check_no_totals(source.path, (x for (_, kind), x in columns.items() if kind == "number"))

    is_usable = ~is_empty(columns[target, kinds[target]])
    if not is_usable.any():
        raise DataError(f"{source.path}: the target {target!r} is empty in every row")
    if not is_usable.all():
        report(f"left out {counted(int((~is_usable).sum()), 'row')} without a target")
    if weighting:
        is_usable &= columns[weighting] > 0
        if not is_usable.any():
            raise DataError(f"{source.path}: the sample weight is zero in every row")
    if not is_usable.all():
        columns = {which: column[is_usable] for which, column in columns.items()}
    return Rows(
        {name: columns[name, kind] for name, kind in kinds.items()},
        columns[weighting] if weighting else None,
        columns[key] if key else None,
    )


def _whole_columns(
    source: Table, wanted: Collection[_NameAndKind], limited: Iterable[str]
) -> dict[_NameAndKind, Array]:
    """Reading stops as soon as one of the `limited` columns has too many categories."""
    seen, parts = {name: set[str]() for name in limited}, []
    for piece in source.pieces([name for name, _ in wanted]):
        parts.append({(name, kind): read_column(piece, name, kind) for name, kind in wanted})
        for name, categories in seen.items():
            categories.update(filter(None, parts[-1][name, "category"]))
            check_categories(name, len(categories))
    if not parts:
        raise DataError(f"{source.path} has a header but no rows")
    return {which: np.concatenate([part.pop(which) for part in parts]) for which in wanted}


def check_categories(name: str, count: int) -> None:
    if count > limits.CATEGORIES:
        raise DataError(
            f"the column {name!r} has more than the limit of {limits.CATEGORIES:,} categories; "
            "group them, or leave the column out"
        )


def _check_no_totals(path: str, columns: Iterable[Array]) -> None:
    """Whatever its label, a last row of sums would be a wild outlier."""

    def can_tell(x: Array) -> bool:
        return bool(len(x) > 4 and np.count_nonzero(np.nan_to_num(x)) > 3 and abs(x[-1]) > 0)

    def ends_in_sum(x: Array) -> bool:
        above, last = x[:-1], x[-1]
        is_sum = np.isclose(np.nansum(above), last, rtol=1e-3, atol=0)
        return bool(is_sum and abs(last) > np.nanmax(abs(above)))

    telling = [*filter(can_tell, columns)]
    if telling and 2 * sum(map(ends_in_sum, telling)) >= len(telling):
        raise DataError(f"{path}, row {len(telling[0])}: the last row holds totals; remove it")
