"""Holding rows out, and measuring the model on them."""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from minidx.backends.base import Run
from minidx.errors import ConfigError, DataError
from minidx.graph.program import LOSSES, Program
from minidx.losses import CrossEntropy
from minidx.models.objective import SAMPLE_WEIGHT, TARGET, reported
from minidx.models.rows import Rows, pieces
from minidx.models.traced import OUTPUT
from minidx.shapes import Array, ceil_div
from minidx.training.data import Selection
from minidx.training.spans import Spans
from minidx.training.stepper import Stepper, add_losses

Metric: TypeAlias = Callable[[Any, Any], float]
"""`metric(outputs, y)`, of which higher is better."""

# Fixed, so that the validation loss depends on the weights alone.
_BATCH_SIZE = 128
_BATCHES_A_CALL = 256


def held_out(rows: int, fraction: float, seed: int, classes: Array | None = None) -> Array:
    """A mask of `fraction` of the rows, with each of `classes` in proportion.

    A class gives up its last row only if all others have.
    """
    count = max(1, round(fraction * rows))
    if count >= rows:
        raise DataError(f"validation={fraction} of {rows} rows leaves none to train on")
    order = np.random.default_rng([seed, rows]).permutation(rows)
    if classes is not None:
        _, kinds, sizes = np.unique(classes[order], return_inverse=True, return_counts=True)
        ranks = np.empty(rows)
        ranks[kinds.argsort(kind="stable")] = np.arange(rows) - (sizes.cumsum() - sizes).repeat(
            sizes
        )
        # Taking the rows that come earliest within their class is Webster's apportionment.
        share = (ranks + 0.5) / sizes[kinds] + (ranks + 1 == sizes[kinds])
        order = order[share.argsort(kind="stable")]
    mask = np.zeros(rows, bool)
    mask[order[:count]] = True
    return mask


def _classes(rows: Rows) -> Array | None:
    """Each row's class, if the targets are labels in any form."""
    goal, y = rows.objective, rows.arrays[TARGET]
    if goal.has_labels:
        return y if y.ndim == 1 else None
    if isinstance(goal.loss, CrossEntropy) and y.ndim == 2:
        return np.concatenate([y[piece].argmax(1) for piece in pieces(y)])
    is_binary = goal.loss._target_range() == (0, 1) and y.size == len(y)
    return y.reshape(-1) > 0.5 if is_binary else None


def split(rows: Rows, fraction: float, seed: int) -> tuple[Selection, Selection]:
    """The rows to train on, and those to validate on. Neither is copied."""
    mask = held_out(len(rows), fraction, seed, _classes(rows))
    parts = Selection(rows, np.flatnonzero(~mask)), Selection(rows, np.flatnonzero(mask))
    for name, part in zip(("training", "validation"), parts, strict=True):
        if rows.objective.is_weighted and not part.column(SAMPLE_WEIGHT).any():
            raise DataError(f"sample_weight is zero in every {name} row; pass validation=(x, y)")
    return parts


class Validation:
    """The loss, and optionally a metric, of the model in inference mode."""

    def __init__(self, stepper: Stepper, data: Selection, metric: Metric | None) -> None:
        engine, goal = stepper.engine, data.rows.objective
        net, wants_outputs = engine.traced.inference, metric is not None

        def program() -> Program:
            return Program({OUTPUT: net.output} if wants_outputs else {}, reported(*goal.mean(net)))

        key = ("validation", goal, wants_outputs)
        compiled, size = engine.compiled(key, program), min(_BATCH_SIZE, data.length)
        memory = engine.memory(compiled, batches=_BATCHES_A_CALL)

        def bind(arrays: Mapping[str, Array]) -> Run:
            return compiled.executable.bind({**memory, **arrays}, size)

        self._data, self._metric, self._losses = data, metric, memory[LOSSES]
        self._results: dict[str, Array] = {}
        if wants_outputs:
            self._results[OUTPUT] = np.empty((data.length, *net.output.shape), engine.dtype)
        self._pace, self._residence = stepper.paces[key], stepper.residence
        self._spans = Spans(
            data.rows, data.chosen, size, self._pace, bind, self._results, stepper.residence
        )
        self.fingerprint = data.fingerprint()

    def measure(self) -> tuple[float, float | None]:
        done, loss_sum, denominator = 0, 0.0, 0.0
        while done < self._spans.length:
            began = time.perf_counter()
            run, start, stop = self._spans.at(done, _BATCHES_A_CALL)
            run(start, stop, 0)
            self._pace.note(stop - start, began)
            losses = self._losses[: ceil_div(stop - start, _BATCH_SIZE)]
            with np.errstate(invalid="ignore", over="ignore"):
                loss_sum, denominator = add_losses(loss_sum, denominator, losses)
            done += stop - start
        return loss_sum / (denominator or 1), self._score()

    def _score(self) -> float | None:
        if self._metric is None:
            return None
        y = self._data.column(TARGET).view()
        y.flags.writeable = False
        with self._residence.lent():
            score = self._metric(self._results[OUTPUT].copy(), y)
        if not hasattr(score, "__float__") or np.ndim(score):
            raise ConfigError(f"metric must return one number, not {score!r}")
        return float(score)
