"""The net and the training that `suggest` proposes.

It follows RealMLP (Holzmüller, Grinsztajn and Steinwart), with the piecewise-linear embeddings of
Gorishniy, Rubachev and Babenko in place of its periodic ones. Only the number of rows and the kinds
of the columns go into it.
"""

import math

from minidx.layers.activations import SiLU, SoftClip
from minidx.layers.base import AnyLayer
from minidx.layers.branching import Concat
from minidx.layers.dense import Diag, Linear
from minidx.layers.normalization import Dropout, Standardize, Unstandardize
from minidx.layers.numerical import PiecewiseLinear
from minidx.layers.sequential import Sequential
from minidx.layers.tuples import Identity
from minidx.layers.wrappers import LRScale
from minidx.losses import MSE, CrossEntropy
from minidx.optimizers.schedules import CosineCycles
from minidx.optimizers.standard import Adam
from minidx.shapes.strides import ceil_div
from minidx.tables.config import Column, RunConfig, numeric_inputs
from minidx.tables.reader import TableFormat

_MEMBERS = 5
_MOST_EMBEDDED = 200
"""With more numbers than this, embeddings would be most of the work and of the parameters."""


def _net(columns: tuple[Column, ...], target: Column, *, small: bool) -> AnyLayer:
    is_number = numeric_inputs(columns)
    width, numbers = len(is_number), tuple(k for k, flag in enumerate(is_number) if flag)
    layers: list[AnyLayer] = [Standardize(width, robust=True), SoftClip()]
    if 0 < len(numbers) <= _MOST_EMBEDDED and not small:
        embedding = PiecewiseLinear(width, columns=None if len(numbers) == width else numbers)
        layers.append(Concat(Identity(), LRScale(embedding, 0.1)))
        width += len(numbers) * embedding.width
    # A per-input scale with a high learning rate suppresses useless inputs.
    layers.append(LRScale(Diag(width), 6.0))
    for hidden in (32, 32) if small else (128, 128, 128):
        layers += [LRScale(Linear(width, hidden, init="glorot"), _lr_scale(width)), SiLU()]
        if target.kind == "category":
            layers.append(Dropout(0.1))
        width = hidden
    layers.append(LRScale(Linear(width, target.size, init="zeros"), _lr_scale(width)))
    return Sequential(*layers, *([Unstandardize(1)] if target.kind == "number" else []))


def _lr_scale(inputs: int) -> float:
    """1 / sqrt(fan-in), so that one learning rate suits layers of any width."""
    return float(f"{inputs**-0.5:.2g}")


def recipe(
    columns: tuple[Column, ...],
    target: Column,
    rows: int,
    form: TableFormat,
    *,
    small: bool,
    rarest: float = 1.0,
) -> RunConfig:
    """`rarest` is the share of the rows that the rarest label has."""
    has_labels = target.kind == "category"
    # The work grows as the square root of the rows. Classification overfits sooner than regression.
    epochs = max(8, round(min(240, 8000 / math.sqrt(rows)) / (1 + has_labels)))
    batch_size = min(max(32, 2 ** round(math.log2(rows / 16))), 256 if rows < 200_000 else 1024)
    validation = 1 / _MEMBERS if rows < 200_000 else 0.05
    steps = epochs * ceil_div(round(rows * (1 - validation)), batch_size)
    # Of two labels, smoothing would raise a rare one's probability in every row.
    is_smoothed = not small and (target.size > 2 or rarest >= 0.1)
    return RunConfig(
        columns,
        target,
        _net(columns, target, small=small),
        CrossEntropy(label_smoothing=0.1 * is_smoothed) if has_labels else MSE(),
        Adam(CosineCycles(0.04 if has_labels else 0.1, ceil_div(steps, 15)), (0.9, 0.95)),
        epochs=epochs,
        batch_size=batch_size,
        validation=validation,
        early_stopping=epochs,  # it keeps the best epoch, and waits for the later cycles
        monitor="brier" if has_labels else "loss",
        table=form,
        members=1 if small else _MEMBERS,
    )
