"""Which rows each net holds out, so that its scores hold on new rows."""

from dataclasses import dataclass

import numpy as np

from minidx.errors import DataError
from minidx.shapes import Array
from minidx.tables.config import RunConfig
from minidx.training.validation import held_out

# Rows in time order are held out in this many blocks. A single row is too like its neighbours.
_BLOCKS, _FORECASTS = 25, 3


@dataclass(frozen=True)
class Folds:
    """`held` has a mask for each member. A forecast has two: its past and its future.

    Rows with one number in `groups` are held out together.
    """

    held: list[Array]
    forecasts: list[tuple[Array, Array]]
    scores_of: str
    groups: Array


def _numbered(columns: list[Array]) -> Array:
    """The same number for equal rows."""
    numbers = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        if numbers.max() + 1 < len(numbers):
            own = _ranks(column)
            numbers = _ranks(numbers * (own.max() + 1) + own)
    return numbers


def numbered_groups(names: Array) -> Array:
    """A row without a group is one of its own."""
    return _numbered([names, np.arange(len(names)) * (names == "")])


def _ranks(column: Array) -> Array:
    if column.dtype != object:
        return np.unique(column, return_inverse=True)[1]
    ranks = {name: k for k, name in enumerate(sorted(set(column)))}
    return np.array([ranks[name] for name in column])


def _copies(columns: list[Array]) -> Array | None:
    """A number for each distinct row, unless rows repeat by chance, as new rows will too."""
    numbers, rng = _numbered(columns), np.random.default_rng(0)
    if not (repeats := len(numbers) - 1 - numbers.max()):
        return None
    by_chance = len(numbers) - 1 - _numbered([rng.permutation(x) for x in columns]).max()
    return numbers if repeats > 4 * by_chance else None


def _by_group(config: RunConfig, groups: Array, classes: Array | None) -> list[Array]:
    """Whole groups, stratified by their rarest label."""
    rarest = None
    if classes is not None:
        rarest = np.zeros(groups.max() + 1, int)
        order = np.argsort(-np.bincount(classes)[classes], kind="stable")
        rarest[groups[order]] = classes[order]
    count, seed = int(groups.max()) + 1, config.seed
    return [
        held_out(count, config.validation, seed, rarest, k)[groups] for k in range(config.members)
    ]


def _forecasts(times: Array, share: float) -> list[tuple[Array, Array]]:
    """Each looks ahead as far, for the length of its past, as `share` does."""
    found = []
    for k in range(_FORECASTS):
        past = (1 - share) * (1 - k / (2 * _FORECASTS))
        cut, end = np.quantile(times, [past, min(past / (1 - share), 1)], method="lower")
        found.append((times < cut, (times >= cut) & (times <= end)))
    return [(past, future) for past, future in found if past.sum() > 1]


def folds(
    config: RunConfig, columns: list[Array], key: Array | None, classes: Array | None
) -> Folds:
    """`columns` are the inputs and the target, and `key` is the column that the split is by."""
    rows, forecasts, scores_of = len(columns[0]), list[tuple[Array, Array]](), "new rows"
    if not config.validation:
        return Folds(
            [np.zeros(rows, bool)] * config.members, [], "the training rows", np.arange(rows)
        )
    groups = _copies(columns) if config.split == "rows" else None
    if key is not None and config.split == "group":
        groups = numbered_groups(key)
        scores_of = f"new groups of {config.split_by!r}"
    elif key is not None:
        times = np.nan_to_num(key, nan=np.nanmin(key, initial=np.inf))
        forecasts = _forecasts(times, config.validation)
        scores_of = f"the future, by {config.split_by!r}"
        groups = _ranks(np.searchsorted(np.sort(times), times) * _BLOCKS // rows)
    if groups is not None and (not groups.max() or (config.split == "time" and not forecasts)):
        raise DataError(
            f"too few rows differ in {config.split_by or 'any column'!r} to hold some out"
        )
    if groups is None:
        groups = np.arange(rows)
    held = _by_group(config, groups, classes)
    if classes is not None:  # every label keeps a group for training
        labels, firsts = np.unique(classes, return_index=True)
        for mask in held:
            needed = firsts[~np.isin(labels, classes[~mask])]
            mask[np.isin(groups, groups[needed])] = False
    return Folds(held, forecasts, scores_of, groups)
