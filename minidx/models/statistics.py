"""Setting the statistics that `Standardize` and `Unstandardize` take once from data."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np

from minidx.compiler import tracer
from minidx.compiler.backends.numpy import evaluate
from minidx.compiler.graph.opset import Stored
from minidx.compiler.graph.tensor import Tensor, Value, as_float
from minidx.compiler.graph.traversal import topological
from minidx.errors import ConfigError, DataError
from minidx.functions.arguments import Arguments
from minidx.functions.arrays import ArraySpec
from minidx.functions.rows import Rows
from minidx.gradients import Path
from minidx.layers.padding import lengths_by_sequence
from minidx.layers.trace import Moments, Variable, Visit
from minidx.models.calling import call
from minidx.models.dataset import Dataset, counted, with_array_like
from minidx.models.engine import Engine
from minidx.models.objective import TARGET
from minidx.models.passes import mean_loss
from minidx.models.traced import INPUT, TracedNet
from minidx.models.units import within_reach
from minidx.shapes import Array
from minidx.shapes.nested import leaves

# Rounding that moves a column by more than this share of its standard deviation gets a warning.
_MOST_ROUNDING = 1e-3
_MOST_SAMPLED = 1 << 21


@np.errstate(over="ignore", invalid="ignore")
def _mean_and_std(
    name: str, parts: Iterable[Array], dtype: np.dtype[np.floating]
) -> tuple[Array, Array, Array]:
    """For each column (last axis), with its two extremes.

    Parts are merged by the update of Chan, Golub and LeVeque.
    """
    count, mean, squares, rounding = 0, np.zeros(1), np.zeros(1), np.zeros(1)
    ends = np.empty(0)
    for part in parts:
        exact = part.reshape(-1, part.shape[-1]).astype(np.float64)
        for k in np.flatnonzero(~np.isfinite(exact).all(0))[:1]:
            raise DataError(
                f"can't set {name!r}: the layers before it give NaN or infinity in column {k}; "
                "look for values outside the domain of a function such as log"
            )
        values = exact.astype(dtype).astype(np.float64)
        ends = np.vstack([*ends, exact.min(0), exact.max(0)])
        ends = np.stack([ends.min(0), ends.max(0)])
        shift, share = values.mean(0) - mean, len(values) / (count + len(values))
        squares = squares + values.var(0) * len(values) + shift**2 * count * share
        count, mean = count + len(values), mean + shift * share
        rounding = np.maximum(rounding, np.abs(values - exact).max(0))
    if not count:
        raise DataError("there are no rows to take means and standard deviations from")
    std = np.sqrt(squares / count)
    if not np.isfinite(std).all():
        raise DataError("a column is too large to take its standard deviation; scale it down first")
    varies = np.ptp(ends, 0) > 1e-13 * np.abs(mean)
    for k in np.flatnonzero(varies & (rounding > _MOST_ROUNDING * std))[:1]:
        warnings.warn(
            f"column {k} of {name!r} runs from {ends[0, k]:.12g} to {ends[1, k]:.12g}, but "
            f"{dtype} rounds it by up to {rounding[k]:.3g}; subtract an offset first, or build "
            'with dtype="float64"',
            stacklevel=2,
        )
    # Dividing by a standard deviation that is only rounding error would amplify noise.
    noise = max(4 * float(np.finfo(dtype).eps), 1e-13) * np.abs(mean) + np.finfo(dtype).tiny
    return mean, np.where(std > noise, std, np.maximum(std, 1)), ends


def _sample(parts: Iterable[Array], width: int) -> Array:
    """Evenly spaced rows, few enough to sort."""
    sample, stride, most = np.empty((0, width)), 1, max(1024, _MOST_SAMPLED // width)
    for part in parts:
        sample = np.concatenate([sample, part.reshape(-1, width)[::stride]])
        while len(sample) > most:
            sample, stride = sample[::2], 2 * stride
    return sample


def _estimated(
    engine: Engine, moments: Moments, chunks: Callable[[], Iterable[Rows]]
) -> tuple[Array, Array]:
    name, shape = moments.mean.place.name, moments.mean.tensor.shape
    mean, std, ends = _mean_and_std(name, _values(engine, moments.mean, chunks()), engine.dtype)
    for visit, own, _ in engine.traced.inference.unstandardized:
        if own.mean.place == moments.mean.place:
            return within_reach(leaves(visit.input)[0], mean, std, *ends)
    if moments.estimate == "plain":
        return mean, std
    sample = _sample(_values(engine, moments.mean, chunks()), shape[0])
    shares = [0.25, 0.5, 0.75] if moments.estimate == "robust" else np.linspace(0, 1, shape[1] + 1)
    edges = np.quantile(sample, shares, axis=0)
    # Dividing by a range that is only rounding error would amplify noise.
    noise = 1e-6 * (np.abs(mean) + std)
    if moments.estimate == "robust":
        return edges[1], np.where(edges[2] - edges[0] > noise, edges[2] - edges[0], std)
    widths = np.diff(edges, axis=0)
    return (edges[:-1] + widths / 2).T, np.where(widths > noise, widths, 0).T


def _unrounded(engine: Engine, rows: Rows, value: Tensor) -> Array:
    """Evaluate `value`, in float64 if it depends only on the input, to avoid rounding."""
    nodes = topological([value])
    if any(isinstance(node.op, Stored) for node in nodes):
        return np.asarray(engine.function(_inner_value).run(Arguments.of(rows, [INPUT], value)))
    return evaluate(nodes, lambda op: rows.arrays[op.name][:], len(rows), np.dtype(float))[value]


def _real_steps(engine: Engine, rows: Rows, value: Tensor, length: Tensor | None) -> Array:
    values = _unrounded(engine, rows, value)
    if length is None:
        return values
    counts = np.broadcast_to(_unrounded(engine, rows, length), len(values))
    return values[np.arange(values.shape[1]) < counts[:, None]]


def _inner_value(engine: Engine, x: Value, value: Tensor) -> Value:
    tracer.required("statistics").is_dry = True  # the later statistics are not set yet
    return call(engine, engine.traced.inference, x, as_float(value))


def _targets(rows: Rows, visit: Visit, path: Path) -> Array:
    """The targets for the output at `path`, or for a tuple that contains that output."""
    for depth in range(len(path), -1, -1):
        name = TARGET + "".join(f"[{k}]" for k in path[:depth])
        if name in rows.arrays and rows.arrays[name].shape[1:] == leaves(visit.output)[0].shape:
            return rows.arrays[name]
    if not any(name.startswith(TARGET) for name in rows.arrays):
        raise ConfigError("Unstandardize takes its statistics from the targets; pass y too")
    raise ConfigError(
        "a net that ends in Unstandardize needs targets shaped as its output, to take their "
        "statistics; for other targets, call model.update_statistics with typical outputs first"
    )


def _values(engine: Engine, mean: Variable, chunks: Iterable[Rows]) -> Iterator[Array]:
    """The values that a layer's statistics describe, over all uses of a shared layer. Uses that
    depend on the layer's own output are skipped."""
    net = engine.traced.inference
    seen = [
        m.source for m in net.trace.moments if m.mean.place == mean.place and m.source is not None
    ]
    sources = [source for source in seen if mean.tensor not in topological([source])]
    paths = [(v, path) for v, own, path in net.unstandardized if own.mean.place == mean.place]
    if not sources and not paths:
        raise ConfigError(f"{mean.place.name!r} is not set; train the members of an ensemble first")
    lengths = lengths_by_sequence(net.trace)
    for rows in chunks:
        for piece in map(rows.part, rows.pieces()):
            if len(piece := piece.part(counted(piece))):
                yield from (_targets(piece, *path) for path in paths)
                yield from (_real_steps(engine, piece, x, lengths.get(x)) for x in sources)


def lost_in_float32(traced: TracedNet, state: Mapping[str, Array]) -> str | None:
    """What float32 would ruin in a float64 model: a column that varies little about a far mean."""
    for m in traced.inference.trace.moments if traced.precision == "float64" else ():
        mean, std = (state[v.place.name.removeprefix(traced.prefix)] for v in (m.mean, m.std))
        # A constant column is divided by 1, and a bin without width is not used.
        is_lost = (np.abs(mean) * 2.0**-24 > _MOST_ROUNDING * std) & (std != 1) & (std != 0)
        for at in np.argwhere(is_lost)[:1]:
            return (
                f"column {at[0]} of {m.mean.place.name!r} varies by {std[*at]:.3g} around "
                f'{mean[*at]:.6g}, so the model needs its dtype="float64"; for float32, subtract '
                "an offset from that column before the net, and train again"
            )
    return None


def set_unset_moments(engine: Engine, chunks: Callable[[], Iterable[Rows]]) -> None:
    """`chunks` is called once or twice for each unset statistic.

    They are set in the net's order, since each may depend on those before it. After a failure
    they are all unset again.
    """
    distinct = {m.mean.place: m for m in engine.traced.inference.trace.moments}.values()
    unset = [m for m in distinct if np.isnan(engine.view(m.mean).flat[0])]
    try:
        for moments in unset:
            mean, std = _estimated(engine, moments, chunks)
            engine.view(moments.std)[...], engine.view(moments.mean)[...] = std, mean
    except BaseException:
        for moments in unset:
            engine.view(moments.std)[...] = engine.view(moments.mean)[...] = np.nan
        raise


def with_standardized_targets(engine: Engine, rows: Rows, y: Any) -> Rows:
    """`rows`, with those of the targets `y` that `Unstandardize` takes its statistics from."""
    net = engine.traced.inference
    for visit, _, path in net.unstandardized:
        name, values, member = TARGET, y, cast(Any, net.output)
        for k in path:
            if (
                member is not visit.output
                and isinstance(values, tuple)
                and len(values) == len(member)
            ):
                name, values, member = f"{name}[{k}]", values[k], member[k]
        spec = ArraySpec.finite(name, leaves(visit.output)[0].shape, engine.dtype)
        rows = with_array_like(rows, spec, values)
    return rows


def learn_from_first_data(
    engine: Engine, chunks: Callable[[], Iterable[Dataset]], columns: tuple[str, ...] | None
) -> None:
    """Set the statistics and the column names from training data, if they are not set yet."""

    def checked() -> Iterator[Dataset]:
        for index, data in enumerate(chunks()):
            if not index:  # raises if the targets don't fit
                engine.function(mean_loss).dry_run(data.arguments().split()[0])
            yield data

    if engine.unset_statistic():
        set_unset_moments(engine, checked)
    if engine.columns is None:
        engine.columns = columns
