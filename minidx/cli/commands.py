"""The commands. Results go to standard output, and other messages to standard error."""

import dataclasses
import io
import itertools
import json
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer
from typer import Argument, Option

import minidx as mx
from minidx import tables
from minidx.cli import options, printing
from minidx.cli.source import python_source
from minidx.config import Config
from minidx.errors import ConfigError
from minidx.files import write_atomically
from minidx.importing.layer import OnnxGraph
from minidx.models.aliases import AnyModel
from minidx.models.file import is_model_file, is_onnx_file
from minidx.models.summary import Summary
from minidx.models.traced import TracedNet
from minidx.serialization.class_names import classes_in
from minidx.serialization.reading import from_data
from minidx.tables import RunConfig, TableFormat
from minidx.tables.checkpoints import checkpoint_files
from minidx.tables.config import config_file
from minidx.tables.prediction import Predictor, encoding_in, inputs
from minidx.tables.schema import run_config_schema
from minidx.tables.wording import counted, to_stderr

app = typer.Typer(
    help="Train a small neural net on a table. Start with init, then train, then predict.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_EXPORTS = (".h", ".onnx")
_INTERRUPTED = 130
_LONGEST_LINE = 600


def complain(line: str) -> None:
    if len(line) > _LONGEST_LINE:
        line = f"{line[: _LONGEST_LINE // 2]} ... {line[-_LONGEST_LINE // 2 :]}"
    to_stderr(f"error: {line}")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"minidx {mx.__version__}")
        raise typer.Exit


def _model_in(path: Path, sizes: list[str] | None, constants: list[str] | None) -> AnyModel:
    if is_onnx_file(path):
        numbers = options.named_numbers(sizes, int), options.named_numbers(constants, float)
        return mx.from_onnx(path, sizes=numbers[0], constants=numbers[1], backend="numpy")
    if sizes or constants:
        raise ConfigError("--size and --constant are only for ONNX files")
    return mx.load(path, backend="numpy")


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


@app.callback()
def _before_any_command(
    _: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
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
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    encoding: options.TextEncoding = None,
    missing: options.Missing = None,
    not_missing: Annotated[
        list[str] | None,
        Option(
            metavar="WORD",
            help="Read this word, such as NA, as a category and not as a missing value. "
            "Repeatable.",
        ),
    ] = None,
    date_order: options.DateOrder = None,
    sheet: options.Sheet = None,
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
        format=options.table_format(
            TableFormat(),
            separator,
            decimal,
            encoding,
            missing,
            date_order,
            sheet,
            not_missing or (),
        ),
        report=messages.append,
        small=small,
        group=group,
        time=time,
        random_split=random_split,
        weight=weight,
    )
    if output.exists():
        names = (output.with_name(f"{output.name}.old{k or ''}") for k in itertools.count())
        shutil.copy2(output, kept := next(name for name in names if not name.exists()))
        messages.append(f"kept the earlier {output} as {kept}")
    config.save(output)
    print(*messages, f"wrote {output}", sep="\n")


@app.command()
def check(
    config: Annotated[
        Path, Argument(metavar="FILE", help="A run config, a net's JSON, a model or an ONNX file.")
    ],
    python: Annotated[bool, Option("--python", help="Print the net as Python source.")] = False,
    size: options.Sizes = None,
    constant: options.Constants = None,
) -> None:
    """Validate and summarize a run config, a net or a model."""
    if is_model_file(config) or is_onnx_file(config):
        model = _model_in(config, size, constant)
        if python and OnnxGraph in classes_in(model.net):
            reader = "from_onnx" if is_onnx_file(config) else "load"
            print(f"import minidx as mx\n\nnet = mx.{reader}({str(config)!r}).net")
            return
        print(python_source({"net": model.net}) if python else printing.described(model))
        return
    try:
        with config_file(config) as data:
            is_net = isinstance(data, dict) and "type" in data and "net" not in data
            run = None if is_net else RunConfig._from_json(data)
            net = run.net if run else from_data(data, mx.AnyLayer)
            summary = Summary.of(TracedNet.of(net))
    except ConfigError as error:
        for line in str(error).splitlines():
            complain(line)
        raise typer.Exit(1) from None
    if python:
        more: dict[str, Config] = {"loss": run.loss, "optimizer": run.optimizer} if run else {}
        print(python_source({"net": net, **more}))
        return
    print(summary)
    if run:
        print(
            f"Learns {run.target.name!r} from {counted(len(run.columns), 'column')}, with "
            f"{run.loss!r} and {run.optimizer!r}, in up to {counted(run.epochs, 'epoch')}."
            + (f" The model is the average of {run.members} such nets." if run.members > 1 else "")
        )


@app.command()
def schema() -> None:
    """Print the JSON Schema of a run config, for editors."""
    print(json.dumps(run_config_schema(), indent=2))


@app.command()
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
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    encoding: options.TextEncoding = None,
    missing: options.Missing = None,
    date_order: options.DateOrder = None,
    sheet: options.Sheet = None,
) -> None:
    """Train a model on a table, and print its held-out scores."""
    options.check_outputs([output], [config, data])
    if output.suffix.lower() in _EXPORTS:
        raise ConfigError(
            f"train writes a .safetensors model; `minidx export` makes {output} from it"
        )
    saved = checkpoint or output.with_name(f"{output.name}.checkpoint")
    run = RunConfig.load(config)
    checkpoints = checkpoint_files(saved, run.members)
    options.check_outputs([*checkpoints, record], [config, data, output])
    form = options.table_format(run.table, separator, decimal, encoding, missing, date_order, sheet)
    try:
        with _ending_as_on_ctrl_c():
            result = tables.train(
                dataclasses.replace(run, table=form),
                data,
                checkpoint=saved,
                resume=resume,
                record=record,
                backend=backend,
                progress=progress,
            )
    except KeyboardInterrupt as interrupt:
        notes = getattr(interrupt, "__notes__", ())
        to_stderr(
            "interrupted" + "".join(f"; {note}, so --resume continues the run" for note in notes)
        )
        raise typer.Exit(_INTERRUPTED) from None
    result.model.save(output)
    if checkpoint is None:
        for path in checkpoints:
            with suppress(OSError):  # Windows keeps a file that another process has open
                path.unlink()
    rows = counted(result.rows, "held-out row" if result.held_out else "training row")
    print(printing.scores(encoding_in(result.model), rows, result))
    print(f"These are the scores to expect on {result.scores_of}.", f"wrote {output}", sep="\n")


@app.command()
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
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    encoding: options.TextEncoding = None,
    missing: options.Missing = None,
    date_order: options.DateOrder = None,
    sheet: options.Sheet = None,
) -> None:
    """Predict each row of a table, and print the results as CSV."""
    form = options.table_format(
        TableFormat(), separator, decimal, encoding, missing, date_order, sheet
    )
    loaded, messages = mx.load(model, backend=backend), list[str]()
    # Spooled, so that an error in the last row leaves no partial output.
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as spool:
        Predictor(loaded, interval, threshold, explain).write(
            table, spool, keep or (), form, messages.append
        )
        for message in messages:
            to_stderr(message)
        spool.seek(0)
        shutil.copyfileobj(spool, sys.stdout)
    sys.stdout.flush()


@app.command()
def evaluate(
    model: options.ModelPath,
    table: options.TablePath,
    importance: Annotated[
        bool, Option("--importance", help="Also print each column's permutation importance.")
    ] = False,
    interval: options.Interval = None,
    backend: options.Backend = "auto",
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    encoding: options.TextEncoding = None,
    missing: options.Missing = None,
    date_order: options.DateOrder = None,
    sheet: options.Sheet = None,
) -> None:
    """Score a model on a table that includes the target column."""
    form = options.table_format(
        TableFormat(), separator, decimal, encoding, missing, date_order, sheet
    )
    loaded = mx.load(model, backend=backend)
    found = tables.evaluate(loaded, table, importance=importance, interval=interval, format=form)
    print(printing.evaluation(encoding_in(loaded), found, interval))


@app.command()
def plot(
    record: Annotated[
        Path, Argument(metavar="RECORD", help="The file from `minidx train --record`.")
    ],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The .png, .svg or .pdf file to write. By default it is RECORD with the suffix "
            ".png.",
        ),
    ] = None,
) -> None:
    """Plot the learning curves of a recorded run."""
    found = mx.read_record(record)
    output = output or record.with_suffix(".png")
    options.check_outputs([output], [record])
    if (kind := output.suffix.lower().removeprefix(".")) not in ("png", "svg", "pdf"):
        raise ConfigError(f"{output} must end in .png, .svg or .pdf")
    from minidx.plot import curves

    picture = io.BytesIO()
    curves(found).savefig(picture, format=kind)
    write_atomically(output, picture.getvalue())
    print(f"wrote {output}")


@app.command()
def export(
    model: options.ModelPath,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The .h or .onnx file to write.")
    ],
    name: Annotated[
        str | None,
        Option(metavar="PREFIX", help="The prefix of every C identifier. By default it is net."),
    ] = None,
    integers: Annotated[
        Literal["int8", "int16"] | None,
        Option(help="Quantize the C header to integers. Needs --data."),
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="TABLE", help="Typical rows, for calibrating --integers.")
    ] = None,
    stream: Annotated[
        bool, Option("--stream", help="Export one time step of a signal, with its state.")
    ] = False,
    size: options.Sizes = None,
    constant: options.Constants = None,
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    encoding: options.TextEncoding = None,
    missing: options.Missing = None,
    date_order: options.DateOrder = None,
    sheet: options.Sheet = None,
) -> None:
    """Export a model or an ONNX file as one C header, or to ONNX."""
    options.check_outputs([output], [model, data])
    suffix = output.suffix.lower()
    if suffix not in _EXPORTS:
        raise ConfigError(f"{output} must end in .h, for C, or in .onnx")
    if suffix != ".h" and (name or integers or data):
        raise ConfigError("--name, --integers and --data are only for C headers")
    if (integers is None) != (data is None):
        raise ConfigError("--integers needs --data to calibrate on, and --data has no other use")
    loaded, calibration = _model_in(model, size, constant), None
    if data:
        form = options.table_format(
            TableFormat(), separator, decimal, encoding, missing, date_order, sheet
        )
        if not (pieces := [x for _, x in inputs(loaded, data, form, to_stderr)]):
            raise mx.DataError(f"{data} has a header but no rows")
        calibration = np.concatenate(pieces)
    if suffix == ".onnx":
        mx.export_onnx(loaded, output, stream=stream)
    else:
        report = mx.export_c(
            loaded, output, name or "net", integers=integers, calibration=calibration, stream=stream
        )
        print(report)
    print(f"wrote {output}")
