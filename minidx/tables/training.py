"""`train`: from a run config and a table to a scored model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from minidx.config.rules import instance_of
from minidx.errors import ConfigError
from minidx.files import PathLike
from minidx.models.aliases import AnyModel
from minidx.models.model import Model
from minidx.shapes import Array
from minidx.shapes.strides import ceil_div
from minidx.tables.checkpoints import Stamp, checkpoint_files, save_during_fit, set_aside
from minidx.tables.config import RunConfig
from minidx.tables.contributions import Background
from minidx.tables.ensemble import fitted_head
from minidx.tables.intervals import Intervals
from minidx.tables.members import fit_all, resumed, scorers, started
from minidx.tables.reader import Source
from minidx.tables.scores import scored
from minidx.tables.training_data import Examples, read_examples
from minidx.tables.wording import Alert, Report, counted, to_stderr
from minidx.training.history import History

# With fewer validation rows per member, early stopping overfits them and inflates their scores.
_ENOUGH_TO_CHOOSE = 50
_ROWS_OF_THE_AVERAGE = 20_000


@dataclass(frozen=True)
class Result:
    """What `train` returns: the trained model and its scores.

    Args:
        model: The trained model. It stores the column encoding, so `predict` and `evaluate` need no
            config, even after `save` and `load`.
        history: The training history of the first ensemble member.
        scores: The scores by name. Each held-out row is scored by a net that didn't train on it.
            Classification has "accuracy", "balanced accuracy", "log loss" and, for two labels,
            "AUC", "precision", "recall" and "PR-AUC". Regression has "R2", and "RMSE" and "MAE" in
            the target's units.
        rows: The number of rows that were scored.
        held_out: Whether those rows were held out. If false, the scores are on the training rows.
        baseline: The same scores for a constant prediction: the target's mean, or the labels'
            frequencies.
        standard_errors: The bootstrap standard error of each score.
        scores_of: In words, what the scores hold for: new rows, new groups or the future.
    """

    model: Model[Any, Any, Any]
    history: History
    scores: Mapping[str, float]
    rows: int
    held_out: bool
    baseline: Mapping[str, float] = field(default_factory=dict)
    standard_errors: Mapping[str, float] = field(default_factory=dict)
    scores_of: str = "new rows"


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
        table: The path of a CSV, TSV, Parquet or spreadsheet file, a data frame that narwhals
            reads, a dict of columns, or a list of dicts with one for each row.
        checkpoint: The path of a checkpoint file. It is written after an epoch once a minute, on
            Ctrl-C and after the last epoch. The files of further ensemble members end in `.2`, `.3`
            and so on. Without `resume`, existing ones are kept with the suffix `.old`.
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
    has_rule = config.early_stopping or config.plateau
    if has_rule and config.monitor != "loss" and not examples.held[0].any():
        warning = (
            f'warning: "monitor" is "{config.monitor}", but no rows are held out, so the training '
            'loss is monitored instead; set "validation" above 0, or "monitor" to "loss"'
        )
        report(Alert(warning))
    stamp = Stamp(config, examples)
    trainers = []
    for k in range(config.members):
        if resume and files[k].is_file():
            trainer = resumed(config, files[k], backend)
            stamp.check(trainer.model, files[k])
        else:
            trainer = started(config, examples, k, backend)
            stamp.put_on(trainer.model)
        trainers.append(trainer)
    if resume:
        report(f"resuming after {counted(trainers[0].epochs, 'epoch')}")
    else:
        set_aside(files, report)
    for trainer, path in zip(trainers, files, strict=False):
        save_during_fit(trainer, path)
    try:
        history = fit_all(config, examples, trainers, record, progress)
    except KeyboardInterrupt as interrupt:
        if any(map(Path.is_file, files)):
            interrupt.add_note(f"the checkpoint is {checkpoint}")
        raise
    if config.members == 1 and config.early_stopping and history.best_epoch is not None:
        best = trainers[0].epochs - len(history.loss) + history.best_epoch + 1
        measure = config.monitor if history.metric else "loss"
        part = "held-out" if examples.held[0].any() else "training"
        report(f"kept epoch {best} of {trainers[0].epochs}, whose {part} {measure} was best")
    models = [trainer.model for trainer in trainers]
    for model in models:
        stamp.take_off(model)
    rows, outputs = _held_out_outputs(config, examples, models, backend, report)
    return _result(config, models, examples, rows, outputs, history, backend)


def _held_out_outputs(
    config: RunConfig, examples: Examples, models: list[AnyModel], backend: str, report: Report
) -> tuple[Array, Array]:
    """The indices of the rows to score, and for each the output of a net that didn't learn it."""
    forecasts = examples.folds.forecasts
    splits = forecasts or [(~held, held) for held in examples.held]
    is_few = config.early_stopping and 0 < examples.held[0].sum() < _ENOUGH_TO_CHOOSE
    if forecasts or (is_few and config.members > 1):
        models = scorers(config, examples, splits, backend)
    elif is_few:
        report("the few held-out rows also chose the best epoch, so the scores are optimistic")
    masks = [held for _, held in splits]
    rows = np.concatenate([np.flatnonzero(held) for held in masks])
    outputs = np.concatenate([m(examples.x[held]) for m, held in zip(models, masks, strict=True)])
    if forecasts:
        return rows, outputs
    rows, last = np.unique(rows[::-1], return_index=True)  # the last net to hold a row scores it
    return rows, outputs[::-1][last]


def _result(
    config: RunConfig,
    models: list[AnyModel],
    examples: Examples,
    rows: Array,
    outputs: Array,
    history: History,
    backend: str,
) -> Result:
    """`outputs` are those for the held-out `rows`."""
    encoding, is_held = examples.encoding, bool(len(rows))
    head = fitted_head(config, encoding, outputs, examples.y[rows], examples.weights_of(rows))
    model = head.on(models, backend)
    encoding.attach_to(model)
    sample = examples.x[:: ceil_div(len(examples.x), _ROWS_OF_THE_AVERAGE)]
    Background.of(encoding, sample, encoding.decoded(model(sample))).attach_to(model)
    if is_held:
        predictions = encoding.decoded(head(outputs))
    else:
        predictions, rows = encoding.decoded(model(examples.x)), np.arange(len(examples.x))
    truth, weights = examples.truth[rows], examples.weights_of(rows)
    if is_held and not encoding.labels:
        # Which way the last forecasts were off says little of the next.
        leans = not examples.folds.forecasts
        Intervals.of(predictions[:, 0], truth[:, 0], config.target, leans=leans).attach_to(model)
    groups = examples.folds.groups[rows]
    scores, baseline, errors = scored(predictions, truth, weights, encoding.positive, groups)
    count, scores_of = len(np.unique(rows)), examples.folds.scores_of
    return Result(model, history, scores, count, is_held, baseline, errors, scores_of)
