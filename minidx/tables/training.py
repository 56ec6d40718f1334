"""Training by a run config."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from minidx.compiler.backends.base import usable_cores
from minidx.config import instance_of
from minidx.errors import ConfigError
from minidx.files import PathLike, failing_to
from minidx.layers.base import Sequential
from minidx.layers.branching import Average, Ensemble
from minidx.layers.dense import ScalarScale
from minidx.models.aliases import AnyModel
from minidx.models.model import Model, engine_of
from minidx.shapes import Array, ceil_div
from minidx.tables.checkpoints import CheckpointFile, Stamp, checkpoint_files
from minidx.tables.config import RunConfig
from minidx.tables.encoder import Encoder
from minidx.tables.intervals import Intervals
from minidx.tables.reader import Source
from minidx.tables.scores import log_loss, probabilities, scored
from minidx.tables.training_data import Examples, read_examples
from minidx.tables.wording import Report, counted, to_stderr
from minidx.training.history import History
from minidx.training.loop import Hook
from minidx.training.options import EarlyStopping, Plateau, Recording
from minidx.training.progress_bar import is_watched
from minidx.training.side_by_side import side_by_side
from minidx.training.trainer import Trainer, add_hook
from minidx.training.validation import HeldRows

_AnyTrainer = Trainer[Any, Any, Any]

# With fewer held-out rows a member, the epoch that they choose fits their very noise.
_ENOUGH_TO_CHOOSE = 50


@dataclass(frozen=True)
class Result:
    """What `train` returns: the trained model and its scores.

    Args:
        model: The trained model. It stores the column encoding, so `predict` and `evaluate` need no
            config, even after `save` and `load`.
        history: The training history of the first ensemble member.
        scores: The scores by name. Each held-out row is scored by a net that didn't train on it.
            Classification has "accuracy", "balanced accuracy", "log loss" and, for two labels,
            "AUC". Regression has "R2", and "RMSE" and "MAE" in the target's units.
        rows: The number of rows that were scored.
        held_out: Whether those rows were held out. If false, the scores are on the training rows.
        baseline: The same scores for a constant prediction: the target's mean, or the labels'
            frequencies.
        uncertainty: The bootstrap standard error of each score.
    """

    model: Model[Any, Any, Any]
    history: History
    scores: Mapping[str, float]
    rows: int
    held_out: bool
    baseline: Mapping[str, float] = field(default_factory=dict)
    uncertainty: Mapping[str, float] = field(default_factory=dict)


def train(
    config: RunConfig,
    table: Source,
    *,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    record: PathLike | None = None,
    backend: str = "auto",
    progress: bool | None = None,
    report: Report = to_stderr,
) -> Result:
    """Train a model on a table, and score it on the held-out rows.

    The scaling, the categories and the fill values for empty cells are learned from the training
    rows and stored in the model. Rows without a target are skipped. The table is held in memory.

    Args:
        config: The run config, from `suggest` or `RunConfig.load`.
        table: The path of a CSV, TSV, Parquet or spreadsheet file, a pandas or Polars DataFrame, or
            a dict of columns.
        checkpoint: The path of a checkpoint file. It is written after an epoch once a minute, on
            Ctrl-C and after the last epoch. The files of further ensemble members end in `.2`, `.3`
            and so on.
        resume: Whether to continue from `checkpoint`. The rows and the config must be the same as
            before, except for `epochs`.
        record: The path of a JSON Lines file to which the first member's run is appended.
            `minidx.read_record` reads it.
        backend: "auto", "native", "numpy" or "cuda".
        progress: Whether to show a progress bar. `None` shows one in a terminal or a notebook.
        report: A function that receives each message about the data as one line of text. The
            default prints to standard error.

    Raises:
        DataError: If the table can't be read or doesn't fit the config.
        ConfigError: If `resume` is set and there is no checkpoint.
        CheckpointError: If the checkpoint belongs to another config or table.
    """
    instance_of(RunConfig).check("config", config)
    files = [] if checkpoint is None else checkpoint_files(checkpoint, config.members)
    if resume and not any(map(Path.is_file, files)):
        raise ConfigError(f"there is no checkpoint to resume from: {checkpoint}")
    examples = read_examples(config, table, report)
    stamp = Stamp(config, examples)
    trainers = [
        _resumed(files[k], stamp, backend, config)
        if resume and files[k].is_file()
        else _started(config, examples, k, stamp, backend)
        for k in range(config.members)
    ]
    if resume:
        report(f"resuming after {counted(trainers[0].epochs, 'epoch')}")
    for trainer, path in zip(trainers, files, strict=False):
        add_hook(trainer, CheckpointFile(trainer, path))
    for stale in () if resume else files[1:]:
        with failing_to(f"remove {stale}"):
            stale.unlink(missing_ok=True)
    try:
        history = _fit_all(config, examples, trainers, record, progress)
    except KeyboardInterrupt as interrupt:
        if any(map(Path.is_file, files)):
            interrupt.add_note(f"the checkpoint is {checkpoint}")
        raise
    if config.members == 1 and config.early_stopping and history.best_epoch is not None:
        best = trainers[0].epochs - len(history.loss) + history.best_epoch + 1
        measure = config.monitor if history.metric else "loss"
        rows = "held-out" if examples.held[0].any() else "training"
        report(f"kept epoch {best} of {trainers[0].epochs}, whose {rows} {measure} was best")
    for trainer in trainers:
        stamp.take_off(trainer.model)
    models = scorers = [trainer.model for trainer in trainers]
    if config.early_stopping and 0 < examples.held[0].sum() < _ENOUGH_TO_CHOOSE:
        if config.members > 1:
            scorers = [_nested(config, examples, k, stamp, backend) for k in range(config.members)]
        else:
            report("so few held-out rows also chose the best epoch, so their scores are too good")
    return _result(models, scorers, examples, history, backend)


def _nested(config: RunConfig, examples: Examples, k: int, stamp: Stamp, backend: str) -> AnyModel:
    """A net for scoring member `k`'s held-out rows, whose best epoch other rows have chosen."""
    rest = ~examples.held[k]
    inner = examples.held[(k + 1) % config.members][rest]
    part = replace(examples, x=examples.x[rest], y=examples.y[rest], held=[inner & ~inner.all()])
    trainer = _started(config, part, 0, stamp, backend)
    _fit_all(config, part, [trainer], None, False)
    return trainer.model


def _resumed(path: Path, stamp: Stamp, backend: str, config: RunConfig) -> _AnyTrainer:
    trainer = Trainer.load(path, backend=backend, threads=_threads_each(config))
    stamp.check(trainer.model, path)
    return trainer


def _threads_each(config: RunConfig) -> int | None:
    return None if config.members == 1 else max(1, usable_cores() // config.members)


def _started(
    config: RunConfig, examples: Examples, k: int, stamp: Stamp, backend: str
) -> _AnyTrainer:
    seed = config.seed * config.members + k
    model = config.net.build(seed, backend=backend, threads=_threads_each(config))
    examples.encoding.attach_to(model)
    stamp.put_on(model)
    is_number = Encoder(examples.encoding).number_places()
    traced = engine_of(model).traced.inference
    if any(
        m.source is traced.input and m.mean.place.name == "0.mean" for m in traced.trace.moments
    ):
        # Standardised, the 1 of a rare category would dwarf every other input.
        first = model.part(0)
        first.update_statistics(examples.x[~examples.held[k]])
        state = first.state_dict()
        state["mean"][~is_number], state["std"][~is_number] = 0, 1
        first.load_state_dict(state)
    return Trainer(model, config.loss, config.optimizer, seed)


def _fit_all(
    config: RunConfig,
    examples: Examples,
    trainers: Sequence[_AnyTrainer],
    record: PathLike | None,
    progress: bool | None,
) -> History:
    stop, slow = config.early_stopping, config.plateau
    is_alone, shows_bar = len(trainers) == 1, is_watched() if progress is None else progress

    def fit(k: int, shared: Hook) -> History:
        add_hook(trainers[k], shared)
        held = HeldRows(examples.held[k]) if examples.held[k].any() else None
        metric = _METRICS.get(config.monitor) if held else None
        monitor: Literal["loss", "metric"] = "metric" if metric else "loss"
        return trainers[k].fit(
            examples.x,
            examples.y,
            epochs=max(0, config.epochs - trainers[k].epochs),
            batch_size=config.batch_size,
            validation=held,
            metric=metric,
            early_stopping=EarlyStopping(stop, monitor=monitor) if stop else None,
            plateau=Plateau(slow, monitor=monitor, factor=0.5) if slow else None,
            record=None if record is None or k else Recording(record),
            progress=shows_bar and is_alone,
        )

    steps = sum(
        max(0, config.epochs - trainer.epochs) * ceil_div(int((~held).sum()), config.batch_size)
        for trainer, held in zip(trainers, examples.held, strict=True)
    )
    # With more threads than cores, all members end together and no core idles for the last one.
    is_native = trainers[0].model.backend == "native" and usable_cores() > 1
    workers = min(len(trainers), 4 * usable_cores()) if is_native else 1
    runs = [functools.partial(fit, k) for k in range(len(trainers))]
    return side_by_side(runs, workers, steps if shows_bar and not is_alone else None)[0]


def _tie_breaking_accuracy(logits: Array, labels: Array) -> float:
    """Accuracy. Few rows often tie, and then the higher probability of the true labels wins."""
    confidence = probabilities(logits)[np.arange(len(labels)), labels].mean()
    return float(np.mean(logits.argmax(1) == labels)) - 1e-6 * (1 - float(confidence))


def _one_minus_brier(logits: Array, labels: Array) -> float:
    """1 less the Brier score. It is as smooth as the log loss, and minds a bold mistake less."""
    probs = probabilities(logits)
    return float(np.mean(2 * probs[np.arange(len(labels)), labels] - (probs**2).sum(1)))


_METRICS = {"accuracy": _tie_breaking_accuracy, "brier": _one_minus_brier}


def _result(
    models: list[AnyModel],
    scorers: list[AnyModel],
    examples: Examples,
    history: History,
    backend: str,
) -> Result:
    labels, is_held = examples.encoding.labels, np.any(examples.held, 0)
    outputs, y, gain = _out_of_fold(scorers, examples)[is_held], examples.y[is_held], 1.0
    if labels and len(models) > 1 and is_held.any():
        gain = _calibrating_gain(outputs[:, : len(labels)], y)
    model = models[0] if len(models) == 1 else _averaged(models, bool(labels), gain, backend)
    examples.encoding.attach_to(model)
    if not is_held.any():
        outputs, y = model(examples.x), examples.y
    elif not labels:
        Intervals.of(outputs[:, 0], y[:, 0]).attach_to(model)
    predictions = probabilities(gain * outputs[:, : len(labels)]) if labels else outputs
    scores, baseline, uncertainty = scored(predictions, y)
    return Result(model, history, scores, len(y), bool(is_held.any()), baseline, uncertainty)


def _out_of_fold(models: list[AnyModel], examples: Examples) -> Array:
    """Each held-out row's output, from a member that didn't train on it."""
    outputs = np.zeros((len(examples.x), *models[0].output_shape), np.float32)
    for model, held in zip(models, examples.held, strict=True):
        outputs[held] = model(examples.x[held])
    return outputs


def _calibrating_gain(logits: Array, y: Array) -> float:
    """The factor on the logits that gives the least log loss. It undoes label smoothing."""
    gains, step = np.geomspace(0.5, 2.5, 33), ceil_div(len(y), 100_000)
    return float(min(gains, key=lambda g: log_loss(probabilities(g * logits[::step]), y[::step])))


def _averaged(models: list[AnyModel], has_labels: bool, gain: float, backend: str) -> AnyModel:
    members = Ensemble(*(model.net for model in models))
    net = Sequential(members, *[ScalarScale()] * has_labels, Average(logits=has_labels))
    state = {f"0.{k}.{name}": a for k, m in enumerate(models) for name, a in m.state_dict().items()}
    joined = net.build(backend=backend)
    joined.load_state_dict(state | ({"1.weight": np.array([gain])} if has_labels else {}))
    return joined
