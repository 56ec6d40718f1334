"""The commands that stand for the functions of `minidx.tables`."""

import dataclasses
import itertools
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import minidx as mx
from minidx import tables
from minidx.cli import options, printing
from minidx.cli.file_commands import EXPORTS
from minidx.cli.predictions import csv_lines
from minidx.errors import ConfigError
from minidx.tables import RunConfig
from minidx.tables.checkpoints import checkpoint_files
from minidx.tables.prediction import Predictor, encoding_in
from minidx.tables.wording import counted, to_stderr

_INTERRUPTED = 130


@options.reads_table
def init(
    table: options.TablePath,
    target: Annotated[list[str], Option(metavar="COLUMN", help="The column to predict.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="CONFIG", help="The JSON file to write.")
    ],
    number: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN",
            help="Read this column as numbers. For the target, this means regression. Repeatable.",
        ),
    ] = None,
    category: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN",
            help="Read this column as categories. For the target, this means classification. "
            "Repeatable.",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Leave this column out. Repeatable.")
    ] = None,
    small: Annotated[
        bool, Option("--small", help="Use one small net instead of an ensemble of five.")
    ] = False,
    group: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Score on new values of this column, such as new patients."),
    ] = None,
    time: Annotated[
        str | None, Option(metavar="COLUMN", help="Score on the future, by this column.")
    ] = None,
    random_split: Annotated[
        bool, Option("--random-split", help="Score on rows that are held out at random.")
    ] = False,
    weight: Annotated[
        str | None, Option(metavar="COLUMN", help="Weight the rows by this column.")
    ] = None,
    not_missing: Annotated[
        list[str] | None,
        Option(
            metavar="WORD",
            help="Read this word, such as NA, as a category and not as a missing value. "
            "Repeatable.",
        ),
    ] = None,
    *,
    form: options.FormatOptions,
) -> None:
    """Inspect a table, and write a run config for it.

    Prints how each column will be used. An existing config is kept as CONFIG.old.
    """
    if len(target) > 1:
        raise typer.BadParameter(
            "a model predicts one column, so give it once", param_hint="--target"
        )
    options.check_outputs([output], [table])
    messages: list[str] = []
    config = tables.suggest(
        table,
        target[0],
        numbers=number or (),
        categories=category or (),
        ignore=ignore or (),
        format=form.table_format(not_missing=not_missing or ()),
        report=messages.append,
        small=small,
        group=group,
        time=time,
        random_split=random_split,
        weight=weight,
    )
    if output.exists():
        names = (output.with_name(f"{output.name}.old{k or ''}") for k in itertools.count())
        kept = next(name for name in names if not name.exists())
        shutil.copy2(output, kept)
        messages.append(f"kept the earlier {output} as {kept}")
    config.save(output)
    print(*messages, f"wrote {output}", sep="\n")


@contextmanager
def _ending_as_on_ctrl_c() -> Iterator[None]:
    """Schedulers stop a job with SIGTERM, and it should leave a checkpoint."""
    is_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        yield
    finally:
        if is_main:
            signal.signal(signal.SIGTERM, before)


@options.reads_table
def train(
    config: options.ConfigPath,
    data: Annotated[Path, Option(metavar="TABLE", help="The table to train on.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="MODEL", help="The .safetensors file to write.")
    ],
    resume: Annotated[bool, Option("--resume", help="Continue from the checkpoint.")] = False,
    checkpoint: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Write the checkpoint here and keep it. By default it is MODEL.checkpoint, which"
            " is removed when training ends.",
        ),
    ] = None,
    record: Annotated[
        Path | None,
        Option(metavar="FILE", help="Append a JSON Lines log of the run, for `minidx plot`."),
    ] = None,
    progress: Annotated[
        bool | None,
        Option(
            "--progress/--no-progress",
            help="Show a progress bar. By default it is shown only in a terminal.",
        ),
    ] = None,
    backend: options.Backend = "auto",
    *,
    form: options.FormatOptions,
) -> None:
    """Train a model on a table, and print its held-out scores."""
    options.check_outputs([output], [config, data])
    if output.suffix.lower() in EXPORTS:
        raise ConfigError(
            f"train writes a .safetensors model; `minidx export` makes {output} from it"
        )
    saved = checkpoint or output.with_name(f"{output.name}.checkpoint")
    run = RunConfig.load(config)
    checkpoints = checkpoint_files(saved, run.members)
    options.check_outputs([*checkpoints, record], [config, data, output])
    run = dataclasses.replace(run, table=form.table_format(run.table))
    try:
        with _ending_as_on_ctrl_c():
            result = tables.train(
                run,
                data,
                checkpoint=saved,
                resume=resume,
                record=record,
                backend=backend,
                progress=progress,
            )
    except KeyboardInterrupt as interrupt:
        notes = getattr(interrupt, "__notes__", ())
        advice = "".join(f"; {note}, so --resume continues the run" for note in notes)
        to_stderr(f"interrupted{advice}")
        raise typer.Exit(_INTERRUPTED) from None
    result.model.save(output)
    if checkpoint is None:
        for path in checkpoints:
            with suppress(OSError):  # Windows keeps a file that another process has open
                path.unlink()
    rows = counted(result.rows, "held-out row" if result.held_out else "training row")
    print(printing.scores(encoding_in(result.model), rows, result))
    print(f"These are the scores to expect on {result.scores_of}.", f"wrote {output}", sep="\n")


@options.reads_table
def predict(
    model: options.ModelPath,
    table: options.TablePath,
    keep: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Copy this column to the output. Repeatable."),
    ] = None,
    interval: options.Interval = None,
    threshold: Annotated[
        float | None,
        Option(
            metavar="P", help="Of two labels, predict the positive one from this probability on."
        ),
    ] = None,
    explain: Annotated[
        bool, Option("--explain", help="Add each column's contribution to the prediction.")
    ] = False,
    backend: options.Backend = "auto",
    *,
    form: options.FormatOptions,
) -> None:
    """Predict each row of a table, and print the results as CSV."""
    predictor = Predictor(mx.load(model, backend=backend), interval, threshold, explain)
    messages: list[str] = []
    # Spooled, so that an error in the last row leaves no partial output.
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as spool:
        spool.writelines(
            csv_lines(predictor, table, keep or (), form.table_format(), messages.append)
        )
        for message in messages:
            to_stderr(message)
        spool.seek(0)
        shutil.copyfileobj(spool, sys.stdout)
    sys.stdout.flush()


@options.reads_table
def evaluate(
    model: options.ModelPath,
    table: options.TablePath,
    importance: Annotated[
        bool, Option("--importance", help="Also print each column's permutation importance.")
    ] = False,
    interval: options.Interval = None,
    backend: options.Backend = "auto",
    *,
    form: options.FormatOptions,
) -> None:
    """Score a model on a table that includes the target column."""
    loaded = mx.load(model, backend=backend)
    found = tables.evaluate(
        loaded, table, importance=importance, interval=interval, format=form.table_format()
    )
    print(printing.evaluation(encoding_in(loaded), found, interval))
