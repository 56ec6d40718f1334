"""The members of a table's ensemble: starting, resuming and fitting their trainers."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from minidx.compiler.backends.cores import usable_cores
from minidx.files import PathLike
from minidx.models.aliases import AnyModel
from minidx.models.model import engine_of
from minidx.shapes import Array
from minidx.shapes.strides import ceil_div
from minidx.tables.config import RunConfig, numeric_inputs
from minidx.tables.scores import probabilities
from minidx.tables.training_data import Examples
from minidx.training.history import History
from minidx.training.loop import Hook
from minidx.training.options import EarlyStopping, Plateau, Recording
from minidx.training.progress_bar import shows_bar
from minidx.training.side_by_side import side_by_side
from minidx.training.trainer import Trainer, add_hook
from minidx.training.validation import HeldRows

_AnyTrainer = Trainer[Any, Any, Any]


def scorers(
    config: RunConfig, examples: Examples, splits: Sequence[tuple[Array, Array]], backend: str
) -> list[AnyModel]:
    """Nested validation: for each split, a net that knows only its first rows. Each picks its best
    epoch as a member does, on some of those."""
    models = []
    for k, (known, _) in enumerate(splits):
        part = examples.part(known, examples.held[(k + 1) % config.members])
        trainer = started(config, part, 0, backend)
        fit_all(config, part, [trainer], record=None, progress=False)
        models.append(trainer.model)
    return models


def resumed(config: RunConfig, path: Path, backend: str) -> _AnyTrainer:
    return Trainer.load(path, backend=backend, threads=_threads_each(config))


def _threads_each(config: RunConfig) -> int | None:
    return None if config.members == 1 else max(1, usable_cores() // config.members)


def started(config: RunConfig, examples: Examples, k: int, backend: str) -> _AnyTrainer:
    seed = config.seed * config.members + k
    model = config.net.build(seed, backend=backend, threads=_threads_each(config))
    examples.encoding.attach_to(model)
    traced = engine_of(model).traced.inference
    input_means = (m.mean.place.name for m in traced.trace.moments if m.source is traced.input)
    if "0.mean" in input_means:
        # Standardised, the 1 of a rare category would dwarf every other input.
        first, is_binary = model.part(0), ~np.array(numeric_inputs(config.columns))
        first.update_statistics(examples.x[~examples.held[k]])
        state = first.state_dict()
        state["mean"][is_binary], state["std"][is_binary] = 0, 1
        first.load_state_dict(state)
    return Trainer(model, config.loss, config.optimizer, seed)


def fit_all(
    config: RunConfig,
    examples: Examples,
    trainers: Sequence[_AnyTrainer],
    record: PathLike | None,
    progress: bool | None,
) -> History:
    stop, slow = config.early_stopping, config.plateau
    is_alone, has_bar = len(trainers) == 1, shows_bar(progress)

    def fit(k: int, shared: Hook) -> History:
        add_hook(trainers[k], shared)
        held = HeldRows(examples.held[k]) if examples.held[k].any() else None
        metric = None
        if held and config.monitor != "loss":
            weights = examples.weights_of(examples.held[k])
            metric = functools.partial(_METRICS[config.monitor], weights)
        monitor: Literal["loss", "metric"] = "metric" if metric else "loss"
        return trainers[k].fit(
            examples.x,
            examples.y,
            epochs=max(0, config.epochs - trainers[k].epochs),
            batch_size=config.batch_size,
            sample_weight=examples.weights,
            validation=held,
            metric=metric,
            early_stopping=EarlyStopping(stop, monitor=monitor) if stop else None,
            plateau=Plateau(slow, monitor=monitor, factor=0.5) if slow else None,
            record=None if record is None or k else Recording(record),
            progress=has_bar and is_alone,
        )

    steps = sum(
        max(0, config.epochs - trainer.epochs) * ceil_div(int((~held).sum()), config.batch_size)
        for trainer, held in zip(trainers, examples.held, strict=True)
    )
    # With more threads than cores, all members end together and no core idles for the last one.
    is_native = trainers[0].model.backend == "native" and usable_cores() > 1
    workers = min(len(trainers), 4 * usable_cores()) if is_native else 1
    runs = [functools.partial(fit, k) for k in range(len(trainers))]
    return side_by_side(runs, workers, steps if has_bar and not is_alone else None)[0]


def _tie_breaking_accuracy(weights: Array | None, logits: Array, labels: Array) -> float:
    """Accuracy, which often ties on few rows. The true labels' mean probability breaks ties."""
    accuracy = float(np.average(logits.argmax(1) == labels, weights=weights))
    confidence = float(probabilities(logits)[np.arange(len(labels)), labels].mean())
    return accuracy - 1e-6 * (1 - confidence)


def _one_minus_brier(weights: Array | None, logits: Array, labels: Array) -> float:
    """1 minus the Brier score. It penalises confident mistakes less than the log loss does."""
    probs = probabilities(logits)
    each = 2 * probs[np.arange(len(labels)), labels] - (probs**2).sum(1)
    return float(np.average(each, weights=weights))


_METRICS = {"accuracy": _tie_breaking_accuracy, "brier": _one_minus_brier}
