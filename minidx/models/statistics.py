"""Setting the means and spreads that `Standardize` and `Unstandardize` take once from data."""

from collections.abc import Iterable

import numpy as np

from minidx.errors import ConfigError
from minidx.graph.tensor import as_float
from minidx.models.engine import Engine
from minidx.models.rows import pieces
from minidx.shapes import Array


def _mean_and_spread(parts: Iterable[Array], dtype: np.dtype[np.floating]) -> tuple[Array, Array]:
    """Of each place on the last axis. Parts are merged by the update of Chan, Golub and LeVeque."""
    count, mean, squares = 0, np.zeros(1), np.zeros(1)
    for part in parts:
        values = part.reshape(-1, part.shape[-1]).astype(np.float64)
        shift, share = values.mean(0) - mean, len(values) / (count + len(values))
        squares = squares + values.var(0) * len(values) + shift**2 * count * share
        count, mean = count + len(values), mean + shift * share
    spread = np.sqrt(squares / count)
    # A spread that is only rounding error belongs to a constant column.
    noise = max(4 * float(np.finfo(dtype).eps), 1e-13) * np.abs(mean) + np.finfo(dtype).tiny
    return mean, np.where(spread > noise, spread, 1)


def set_unset_moments(engine: Engine, x: Array, y: Array | None) -> None:
    """In the net's order, since each may depend on those before it. `x` and `y` are checked."""
    moments = engine.traced.inference.trace.moments
    unset = [m for m in moments if np.isnan(engine.view(m.mean)[0])]
    if y is None and any(m.source is None for m in unset):
        raise ConfigError("Unstandardize takes its statistics from the targets; pass y too")
    for found in unset:
        if found.source is not None:
            source = as_float(found.source)
            parts = (engine.predict(source, x[piece]) for piece in pieces(x))
        elif y is not None:
            parts = (y[piece] for piece in pieces(y))
        mean, spread = _mean_and_spread(parts, engine.dtype)
        engine.view(found.std)[...], engine.view(found.mean)[...] = spread, mean
