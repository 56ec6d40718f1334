"""Plots of training runs and of models. They need the "plot" extra.

Each function but `animation` returns a pyplot figure. Show it, or call its `savefig`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minidx.config.rules import POSITIVE
from minidx.errors import ConfigError, DataError, ShapeError, needs_extra
from minidx.functions.arrays import as_numbers
from minidx.gradients import Gradients
from minidx.layers.base import G, In, Out
from minidx.layers.trace import PARAMS
from minidx.models.model import Model, engine_of
from minidx.shapes import Array
from minidx.shapes.strides import ceil_div
from minidx.training.history import History
from minidx.training.record import Record

with needs_extra("plot"):
    import matplotlib.pyplot as plt
    from matplotlib.animation import FuncAnimation
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage
    from matplotlib.ticker import MaxNLocator

__all__ = ["animation", "confusion_matrix", "curves", "gradients", "weights"]

_MOST_IN_A_LEGEND = 10
_MOST_CLASSES_WITH_TEXT = 25


def _panels(count: int, columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    rows = ceil_div(count, columns)
    columns = ceil_div(count, rows)
    figure = plt.figure(figsize=(width * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, k + 1) for k in range(count)]


class _Curves:
    """Named lines over one x axis. Those without a finite value are left out."""

    def __init__(
        self, title: str, unit: str, x: Sequence[int], lines: Mapping[str, Sequence[float | None]]
    ) -> None:
        self._title, self._unit, self._x = title, unit, x
        arrays = {name: np.array(values, float) for name, values in lines.items()}
        self.lines = {name: y for name, y in arrays.items() if np.isfinite(y).any()}

    def draw(self, axes: Axes, best: int | None) -> None:
        for name, y in self.lines.items():
            axes.plot(self._x, y, label=name, linewidth=1.3, marker="." if len(y) <= 40 else "")
        if best is not None:
            axes.axvline(best, color="0.4", linestyle=":", label="best epoch")
        values = np.concatenate([y[np.isfinite(y)] for y in self.lines.values()])
        if values.min() > 0 and values.max() > 30 * values.min():
            axes.set_yscale("log")
        axes.set(title=self._title, xlabel=self._unit)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5], min_n_ticks=1))
        axes.grid(alpha=0.3)
        if "" not in self.lines and len(self.lines) <= _MOST_IN_A_LEGEND:
            axes.legend(fontsize="small")


def _by_epoch(epochs: Sequence[int], values: Mapping[str, Sequence[float | None]]) -> list[_Curves]:
    losses = {"training": values["loss"], "validation": values["validation_loss"]}
    return [
        _Curves("Loss", "epoch", epochs, losses),
        _Curves("Validation metric", "epoch", epochs, {"": values["metric"]}),
    ]


def _of_record(record: Record) -> list[_Curves]:
    names = ("loss", "validation_loss", "metric")
    values = {name: [getattr(line, name) for line in record.epochs] for name in names}
    lines, steps = record.steps, [line.step for line in record.steps]
    layers = dict.fromkeys(name for line in lines for name in line.grad_norms)
    norms = {f"layer {name}": [line.grad_norms.get(name) for line in lines] for name in layers}
    return [
        *_by_epoch([line.epoch for line in record.epochs], values),
        _Curves("Training loss", "step", steps, {"": [line.loss for line in lines]}),
        _Curves("Learning rate", "step", steps, {"": [line.rate for line in lines]}),
        _Curves("Gradient norm", "step", steps, norms),
        _Curves("Cosine of successive gradients", "step", steps, {"": [x.cosine for x in lines]}),
    ]


def curves(run: History | Record) -> Figure:
    """Plot the learning curves of a training run.

    Args:
        run: The `History` from `Trainer.fit`, or the `Record` from `minidx.read_record`. Both give
            the losses and the validation metric by epoch. A record adds what it has by step: the
            loss, the learning rate, the gradient norms and the cosine similarity of successive
            gradients.
    """
    best = None
    if isinstance(run, History):
        panels = _by_epoch(range(1, len(run.loss) + 1), vars(run))
        best = None if run.best_epoch is None else run.best_epoch + 1
    elif isinstance(run, Record):
        panels = _of_record(run)
    else:
        raise ConfigError(f"curves takes a History, or the Record from read_record, not {run!r}")
    if not (panels := [panel for panel in panels if panel.lines]):
        raise DataError("there is nothing to draw: the run has no epoch and no recorded step")
    figure, all_axes = _panels(len(panels), 3, 4.4, 3.3)
    for panel, axes in zip(panels, all_axes, strict=True):
        panel.draw(axes, best)
    return figure


def confusion_matrix(counts: ArrayLike, labels: Sequence[object] | None = None) -> Figure:
    """Plot a confusion matrix. Each cell is shaded by its fraction of its row.

    Args:
        counts: A square matrix with one row for each true class and one column for each predicted
            class, as `minidx.metrics.confusion_matrix` returns.
        labels: The names of the classes. By default they are numbered from 0.
    """
    matrix = as_numbers("counts", counts)
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or not matrix.size:
        raise ShapeError(f"counts has shape {matrix.shape}, but a confusion matrix is square")
    size = len(matrix)
    names = [str(label) for label in (range(size) if labels is None else labels)]
    if len(names) != size:
        raise ShapeError(f"there are {len(names)} labels for {size} classes")
    fractions = matrix / np.where(totals := matrix.sum(1, keepdims=True), totals, 1)
    longest = max(map(len, names))
    side = min(3 + 0.3 * size, 10) + 0.06 * min(longest, 40)
    figure, (axes,) = _panels(1, 1, side + 1, side)
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="fraction of the actual class", shrink=0.8)
    ticks = range(0, size, ceil_div(size, 2 * _MOST_CLASSES_WITH_TEXT))
    shown = [names[k] for k in ticks]
    # Labels are the user's text, in which $ starts no formula.
    axes.set_xticks(ticks, shown, parse_math=False)
    axes.set_yticks(ticks, shown, parse_math=False)
    if longest > 3 or size > _MOST_CLASSES_WITH_TEXT:
        plt.setp(axes.get_xticklabels(), rotation=45, ha="right", rotation_mode="anchor")
    if size <= _MOST_CLASSES_WITH_TEXT:
        for row, column in np.argwhere(matrix):
            colour = "white" if fractions[row, column] > 0.55 else "black"
            text = f"{matrix[row, column]:.7g}"
            axes.text(column, row, text, ha="center", va="center", color=colour, fontsize="small")
    right = f"{np.trace(matrix) / (matrix.sum() or 1):.1%} correct"
    axes.set(xlabel="predicted", ylabel="actual", title=right)
    return figure


def _as_matrix(array: Array) -> Array:
    """A row for each output. A vector is one row."""
    return array.reshape(len(array) if array.ndim > 1 else 1, -1)


def _heat_maps(
    title: str, frames: Sequence[Mapping[str, Array]]
) -> tuple[Figure, dict[str, AxesImage]]:
    """The first of `frames`, layer by layer, on colour scales that hold them all."""
    layers: dict[str, list[str]] = {}
    for name in frames[0]:
        layers.setdefault(name.rpartition(".")[0], []).append(name)
    if not layers:
        raise DataError("there is nothing to draw: the net has no parameters")
    rows = [names[k : k + 2] for names in layers.values() for k in range(0, len(names), 2)]
    heights = [2.4 if any(frames[0][name].ndim > 1 for name in row) else 1.0 for row in rows]
    columns = max(map(len, rows))
    figure = plt.figure(figsize=(4.6 * columns, sum(heights) + 0.4), layout="constrained")
    figure.suptitle(title)
    grid, images = figure.add_gridspec(len(rows), columns, height_ratios=heights), {}
    for row, names in enumerate(rows):
        for column, name in enumerate(names):
            axes, array = figure.add_subplot(grid[row, column]), frames[0][name]
            sizes = (np.abs(frame[name]) for frame in frames)
            limit = max(float(size.max(initial=0, where=np.isfinite(size))) for size in sizes) or 1
            images[name] = axes.imshow(
                _as_matrix(array), "RdBu_r", aspect="auto", vmin=-limit, vmax=limit
            )
            axes.set_title(f"{name}  {array.shape}", fontsize="medium", parse_math=False)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
            if array.ndim < 2:
                axes.set_yticks([])
                axes.set_box_aspect(0.12)
            scale = axes.inset_axes((1.02, 0, 0.03, 1))
            figure.colorbar(images[name], scale, ticks=[-limit, 0, limit], format="%.2g")
    return figure, images


def _named(model: Model[Any, Any, Any], values: Gradients | None = None) -> dict[str, Array]:
    """The arrays of the parameters, or of a container shaped like them, under their names."""
    if not isinstance(model, Model):
        raise ConfigError(f"this draws a model, not {model!r}")
    traced, flat = engine_of(model).traced, engine_of(model).zero_grads()
    traced.tree(flat).assign(model.params if values is None else values)
    places = {name: variable.place for name, variable in traced.variables.items()}
    return {name: place.slot.view(flat) for name, place in places.items() if place.arena == PARAMS}


def weights(model: Model[In, Out, G]) -> Figure:
    """Plot a heat map of each of a model's parameter arrays, grouped by layer.

    Each row of a heat map belongs to one output. Red is positive, and blue is negative.
    """
    return _heat_maps("Weights", [_named(model)])[0]


def gradients(model: Model[In, Out, G], grads: G) -> Figure:
    """Plot a heat map of each gradient array, laid out as in `weights`.

    Args:
        model: The model that the gradients belong to.
        grads: The gradients, such as those from `model.loss_and_grads`.
    """
    return _heat_maps("Gradients", [_named(model, grads)])[0]


def animation(record: Record, *, fps: float = 8) -> FuncAnimation:
    """Animate the heat maps of a model's weights over a training run.

    Args:
        record: The `Record` from `minidx.read_record`. The run must have saved weight snapshots,
            with `Recording(weights_every=...)`.
        fps: Frames per second. Each snapshot is one frame.

    Returns:
        A Matplotlib animation. Call its `save("weights.gif")`, or `to_jshtml()` in a notebook.
    """
    POSITIVE.check("fps", fps)
    if not isinstance(record, Record):
        raise ConfigError(f"animation takes the Record from read_record, not {record!r}")
    if not (snapshots := record.snapshots):
        raise DataError("the record has no weights; ask for them with Recording(weights_every=...)")
    frames = [snapshot.weights for snapshot in snapshots]
    if len({tuple((name, a.shape) for name, a in frame.items()) for frame in frames}) > 1:
        raise DataError("the record's snapshots are of different nets")
    figure, images = _heat_maps("Weights", frames)
    # Laid out once: it is slow, and would make the frames shake.
    figure.draw_without_rendering()
    figure.set_layout_engine("none")

    def show(frame: int) -> list[AxesImage]:
        figure.suptitle(f"Weights at step {snapshots[frame].step:,}")
        for name, image in images.items():
            image.set_data(_as_matrix(frames[frame][name]))
        return list(images.values())

    return FuncAnimation(figure, show, len(frames), interval=1000 / fps)
