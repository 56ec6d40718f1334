"""Holding rows out, and measuring the model on them."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from minidx.compiler.backends.base import BoundProgram
from minidx.compiler.graph.program import LOSSES, Program, named
from minidx.config.rules import Rule
from minidx.errors import ConfigError, DataError
from minidx.losses.base import Target
from minidx.models.arrays import pieces
from minidx.models.dataset import Dataset
from minidx.models.objective import SAMPLE_WEIGHT, TARGET, reported
from minidx.models.traced import OUTPUT
from minidx.shapes import Array
from minidx.shapes.nested import array_shapes, leaves, nested_as
from minidx.shapes.strides import ceil_div
from minidx.training.call_splitter import CallSplitter
from minidx.training.loop import EpochEnd, Hook
from minidx.training.options import INSIDE_0_1
from minidx.training.run import Run, add_losses

Metric: TypeAlias = Callable[[Any, Any], float]
"""`metric(outputs, y)`, of which higher is better."""

# Fixed, so that the validation loss depends on the weights alone.
_BATCH_SIZE = 128
_BATCHES_A_CALL = 256
_FRACTION = Rule(f"{INSIDE_0_1.wants}, (x, y) or (x, y, sample_weight)", INSIDE_0_1.accepts)


@dataclass(frozen=True)
class HeldRows:
    """As `validation`, a mask of the rows to hold out."""

    mask: Array


def held_out(
    rows: int, fraction: float, seed: int, classes: Array | None = None, fold: int = 0
) -> Array:
    """A mask of `fraction` of the rows, stratified by `classes`.

    Consecutive folds take consecutive parts of one random order. A class loses its last training
    row only after every other class is down to one.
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
    start, stop = (round(k * fraction * rows) for k in (fold, fold + 1))
    mask[order[np.arange(start, max(stop, start + 1)) % rows]] = True
    return mask


def _classes(target: Target, y: Array) -> Array | None:
    """Each row's class, if the targets are labels in any form."""
    kind, shape = target.kind, target.shape
    if kind == "labels":
        return None if shape else y
    if kind == "distribution" and len(shape) == 1:
        return np.concatenate([y[piece].argmax(1) for piece in pieces(y)])
    return y.reshape(-1) > 0.5 if kind != "numbers" and y.size == len(y) else None


def _drawn(data: Dataset, fraction: float, seed: int) -> Array:
    if np.ndim(fraction):
        raise ConfigError(f"validation must be {_FRACTION.wants}, not one array")
    _FRACTION.check("validation", fraction)
    targets = (data.arrays[name] for name in array_shapes(TARGET, data.objective.target_shape))
    classes = map(_classes, leaves(data.objective.targets), targets)
    return held_out(
        len(data), float(fraction), seed, next((c for c in classes if c is not None), None)
    )


def split(data: Dataset, held: float | HeldRows, seed: int) -> tuple[Dataset, Dataset]:
    """The rows to train on, and those to validate on. Neither is copied."""
    mask = held.mask if isinstance(held, HeldRows) else _drawn(data, held, seed)
    parts = replace(data, chosen=np.flatnonzero(~mask)), replace(data, chosen=np.flatnonzero(mask))
    for name, part in zip(("training", "validation"), parts, strict=True):
        if data.objective.is_weighted and not part.column(SAMPLE_WEIGHT).any():
            raise DataError(f"sample_weight is zero in every {name} row; pass validation=(x, y)")
    return parts


class Validation(Hook):
    """Measures the loss, and optionally a metric, of the model in inference mode."""

    def __init__(self, run: Run, data: Dataset, metric: Metric | None) -> None:
        engine, goal = run.engine, data.objective
        net, wants_outputs = engine.traced.inference, metric is not None

        def program() -> Program:
            return Program(
                named(OUTPUT, net.output) if wants_outputs else {}, reported(*goal.mean(net))
            )

        key = ("validation", goal, wants_outputs)
        compiled, size = engine.compiled(key, program), min(_BATCH_SIZE, len(data))
        memory = engine.memory(compiled, batches=_BATCHES_A_CALL)

        def bind(arrays: Mapping[str, Array]) -> BoundProgram:
            return compiled.executable.bind({**memory, **arrays}, size)

        self._data, self._metric, self._losses = data, metric, memory[LOSSES]
        self._results = engine.empty_results(compiled, len(data))
        self._output_shape = engine.traced.output_shape
        self._pace, self._buffers = run.paces[key], run.buffers
        self._calls = CallSplitter(
            data, data.chosen, size, self._pace, bind, self._results, run.buffers
        )

    def judge(self, end: EpochEnd) -> None:
        done, loss_sum, denominator = 0, 0.0, 0.0
        while done < self._calls.length:
            began = time.perf_counter()
            call, start, stop = self._calls.at(done, _BATCHES_A_CALL)
            call(start, stop, 0)
            self._pace.note(stop - start, began)
            losses = self._losses[: ceil_div(stop - start, _BATCH_SIZE)]
            with np.errstate(invalid="ignore", over="ignore"):
                loss_sum, denominator = add_losses(loss_sum, denominator, losses)
            done += stop - start
        end.validation_loss, end.metric = loss_sum / (denominator or 1), self._score()

    def _score(self) -> float | None:
        if self._metric is None:
            return None
        shape = self._data.objective.target_shape
        counted = self._data.counted()
        targets = [self._data.column(name)[counted] for name in array_shapes(TARGET, shape)]
        for y in targets:
            y.flags.writeable = False
        outputs = nested_as(self._output_shape, (y[counted].copy() for y in self._results.values()))
        with self._buffers.lent():
            score = self._metric(outputs, nested_as(shape, targets))
        if not hasattr(score, "__float__") or np.ndim(score):
            raise ConfigError(f"metric must return one number, not {score!r}")
        return float(score)
