"""The commands that check, plot and export the files of minidx."""

import io
import json
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer
from typer import Argument, Option

import minidx as mx
from minidx.cli import options, printing
from minidx.cli.source import python_source
from minidx.config import Config
from minidx.errors import ConfigError
from minidx.files import write_atomically
from minidx.importing.layer import OnnxGraph
from minidx.models.aliases import AnyModel
from minidx.models.file import is_model_file, is_onnx_file
from minidx.models.model import engine_of
from minidx.models.summary import Summary
from minidx.models.traced import TracedNet
from minidx.serialization.class_names import classes_in
from minidx.serialization.reading import from_data
from minidx.shapes import FloatArray
from minidx.tables import RunConfig, TableFormat
from minidx.tables.config import config_file
from minidx.tables.prediction import inputs
from minidx.tables.schema import run_config_schema
from minidx.tables.wording import to_stderr

EXPORTS = (".h", ".onnx")


def _model_in(path: Path, sizes: list[str] | None, constants: list[str] | None) -> AnyModel:
    if is_onnx_file(path):
        return mx.from_onnx(
            path,
            sizes=options.named_numbers(sizes, int),
            constants=options.named_numbers(constants, float),
            backend="numpy",
        )
    if sizes or constants:
        raise ConfigError("--size and --constant are only for ONNX files")
    return mx.load(path, backend="numpy")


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
        _check_model(config, _model_in(config, size, constant), python)
    else:
        _check_config(config, python)


def _check_model(path: Path, model: AnyModel, python: bool) -> None:
    if not python:
        print(printing.described(model))
    elif OnnxGraph in classes_in(model.net):
        reader = "from_onnx" if is_onnx_file(path) else "load"
        print(f"import minidx as mx\n\nnet = mx.{reader}({str(path)!r}).net")
    else:
        print(python_source({"net": model.net}))


def _check_config(path: Path, python: bool) -> None:
    try:
        with config_file(path) as data:
            is_net = isinstance(data, dict) and "type" in data and "net" not in data
            run = None if is_net else RunConfig._from_json(data)
            net = run.net if run else from_data(data, mx.AnyLayer)
            summary = Summary.of(TracedNet.of(net))
    except ConfigError as error:
        for line in str(error).splitlines():
            printing.complain(line)
        raise typer.Exit(1) from None
    if python:
        more: dict[str, Config] = {"loss": run.loss, "optimizer": run.optimizer} if run else {}
        print(python_source({"net": net, **more}))
        return
    print(summary)
    if run:
        print(printing.run_config(run))


def schema() -> None:
    """Print the JSON Schema of a run config, for editors."""
    print(json.dumps(run_config_schema(), indent=2))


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


@options.reads_table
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
        Path | None,
        Option(metavar="FILE", help="Typical rows for --integers: a table or a .npy file."),
    ] = None,
    stream: Annotated[
        bool, Option("--stream", help="Export one time step of a signal, with its state.")
    ] = False,
    size: options.Sizes = None,
    constant: options.Constants = None,
    *,
    form: options.FormatOptions,
) -> None:
    """Export a model or an ONNX file as one C header, or to ONNX."""
    options.check_outputs([output], [model, data])
    suffix = output.suffix.lower()
    if suffix not in EXPORTS:
        raise ConfigError(f"{output} must end in .h, for C, or in .onnx")
    if suffix != ".h" and (name or integers or data):
        raise ConfigError("--name, --integers and --data are only for C headers")
    if (integers is None) != (data is None):
        raise ConfigError("--integers needs --data to calibrate on, and --data has no other use")
    loaded = _model_in(model, size, constant)
    calibration = _rows_for(loaded, data, form.table_format()) if data else None
    if suffix == ".onnx":
        mx.export_onnx(loaded, output, stream=stream)
    else:
        report = mx.export_c(
            loaded, output, name or "net", integers=integers, calibration=calibration, stream=stream
        )
        print(report)
    print(f"wrote {output}")


def _rows_for(model: AnyModel, table: Path, form: TableFormat) -> FloatArray:
    if table.suffix.lower() == ".npy":
        try:
            return np.asarray(np.load(table))
        except (OSError, ValueError, EOFError) as error:
            raise mx.DataError(f"can't read {table} as an array of numbers: {error}") from error
    if "table" not in engine_of(model).attachments:
        raise ConfigError("this model takes arrays, not tables; give --data a .npy file of inputs")
    if not (pieces := [x for _, x in inputs(model, table, form, to_stderr)]):
        raise mx.DataError(f"{table} has a header but no rows")
    return np.concatenate(pieces)
