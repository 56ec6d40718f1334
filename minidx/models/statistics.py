"""Setting the means and spreads that `Standardize` and `Unstandardize` take once from data."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from minidx.errors import ConfigError, DataError
from minidx.graph.tensor import as_float
from minidx.layers.scope import Moments
from minidx.models.engine import Engine
from minidx.models.rows import pieces
from minidx.shapes import Array

_Parts: TypeAlias = Iterable[tuple[Array, Array | None]]


@np.errstate(over="ignore", invalid="ignore")
def _mean_and_spread(parts: Iterable[Array], dtype: np.dtype[np.floating]) -> tuple[Array, Array]:
    """Of each place on the last axis. Parts are merged by the update of Chan, Golub and LeVeque."""
    count, mean, squares = 0, np.zeros(1), np.zeros(1)
    for part in parts:
        values = part.reshape(-1, part.shape[-1]).astype(np.float64)
        shift, share = values.mean(0) - mean, len(values) / (count + len(values))
        squares = squares + values.var(0) * len(values) + shift**2 * count * share
        count, mean = count + len(values), mean + shift * share
    if not count:
        raise DataError("there are no rows to take means and spreads from")
    spread = np.sqrt(squares / count)
    if not np.isfinite(spread).all():
        raise DataError("a column is too large to take its spread; scale it down first")
    # A spread that may be only rounding error is never used to magnify its column.
    noise = max(4 * float(np.finfo(dtype).eps), 1e-13) * np.abs(mean) + np.finfo(dtype).tiny
    return mean, np.where(spread > noise, spread, np.maximum(spread, 1))


def _source_values(engine: Engine, moments: Moments, parts: _Parts) -> Iterator[Array]:
    source = None if moments.source is None else as_float(moments.source)
    for x, y in parts:
        if source is not None:
            yield from (engine.predict(source, x[piece]) for piece in pieces(x))
        elif y is not None:
            yield from (y[piece] for piece in pieces(y))


def _unset(engine: Engine) -> list[Moments]:
    return [m for m in engine.traced.inference.trace.moments if np.isnan(engine.view(m.mean)[0])]


def set_unset_moments_from(engine: Engine, parts: Callable[[], _Parts]) -> None:
    """`parts()` gives checked `(x, y)` chunks, and is called once for each unset statistic.

    They are set in the net's order, since each may depend on those before it. After a failure
    they are all unset again.
    """
    unset = _unset(engine)
    try:
        for moments in unset:
            mean, spread = _mean_and_spread(_source_values(engine, moments, parts()), engine.dtype)
            engine.view(moments.std)[...], engine.view(moments.mean)[...] = spread, mean
    except BaseException:
        for moments in unset:
            engine.view(moments.std)[...] = engine.view(moments.mean)[...] = np.nan
        raise


def set_unset_moments(engine: Engine, x: Array, y: Array | None) -> None:
    """`set_unset_moments_from` one chunk."""
    if y is None and any(moments.source is None for moments in _unset(engine)):
        raise ConfigError("Unstandardize takes its statistics from the targets; pass y too")
    set_unset_moments_from(engine, lambda: [(x, y)])
