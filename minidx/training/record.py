"""The JSON Lines record of a run: its kinds of line, and reading it back."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from minidx.config.rules import COUNT
from minidx.errors import DataError
from minidx.files import PathLike, failing_to
from minidx.shapes import FloatArray

FORMAT, FORMAT_VERSION = "minidx-record", 1
START = "start"
LONGEST_START = 1000

Weights = TypeVar("Weights")


@dataclass(frozen=True)
class Moment:
    """After `step` updates and `epoch` whole epochs. `time` is in seconds since 1970."""

    step: int
    epoch: int
    time: float


@dataclass(frozen=True)
class StepLine(Moment):
    """`loss` is the mean since the previous such line. The other fields describe the last step: its
    learning rate, each layer's gradient norm, and the cosine similarity with the previous
    gradients."""

    loss: float | None
    rate: float | None
    grad_norms: dict[str, float | None]
    cosine: float | None


@dataclass(frozen=True)
class EpochLine(Moment):
    """The values that `History` gets. One that is absent or not finite is `None`."""

    loss: float | None
    validation_loss: float | None
    metric: float | None


@dataclass(frozen=True)
class Snapshot(Moment, Generic[Weights]):
    """`weights` is the model's state dict."""

    weights: dict[str, Weights]


_KINDS: dict[str, type[Moment]] = {
    START: Moment,
    "step": StepLine,
    "epoch": EpochLine,
    "weights": Snapshot,
}


@dataclass(frozen=True)
class Record:
    """The log of a training run, as `read_record` returns it.

    Every entry has the attributes `step` (updates so far), `epoch` (completed epochs) and `time`
    (Unix time, in seconds). A value that is missing, NaN or infinite is `None`.

    Args:
        steps: An entry for each `Recording.every`. Its `loss` is the mean since the previous entry.
            The other attributes describe the last step: `rate` (the learning rate), `grad_norms`
            (by layer name) and `cosine` (the cosine similarity between its gradients and the
            previous step's).
        epochs: An entry for each epoch, with `loss`, `validation_loss` and `metric`.
        snapshots: An entry for each `Recording.weights_every`, with the state dict as `weights`.
    """

    steps: list[StepLine] = field(default_factory=list)
    epochs: list[EpochLine] = field(default_factory=list)
    snapshots: list[Snapshot[FloatArray]] = field(default_factory=list)


def check_start(path: PathLike, line: bytes) -> None:
    """Raise `DataError` unless this is a start line, which each call of `fit` writes first."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise DataError(f"{path} is not a minidx record: it doesn't begin with a start line")
    version = fields.get("format_version")
    if not COUNT.accepts(version):
        raise DataError(f"{path} is damaged: its format version is {version!r}")
    if version != FORMAT_VERSION:
        raise DataError(
            f"{path} has the newer record format {version}, and this minidx reads format "
            f"{FORMAT_VERSION}; upgrade minidx"
        )


def read_record(path: PathLike) -> Record:
    """Read the log that `fit(record=...)` wrote. Training may still be running.

    If training was resumed from an earlier checkpoint, or started again, the entries of the
    abandoned steps are left out.

    Raises:
        DataError: The file is missing, damaged or not a record.
    """
    import pydantic

    record, adapters = Record(), {kind: pydantic.TypeAdapter(cls) for kind, cls in _KINDS.items()}
    for number, text, kind, fields in _whole_lines(path):
        where = f"{path} is damaged: line {number}"
        if not isinstance(kind, str) or kind not in adapters:
            raise DataError(f'{where} needs a "kind" of {" or ".join(map(repr, adapters))}')
        try:
            line = adapters[kind].validate_python(fields)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise DataError(f"{where}, {fault['loc'][0]}: {fault['msg'].lower()}") from None
        if isinstance(line, StepLine):
            record.steps.append(line)
        elif isinstance(line, EpochLine):
            record.epochs.append(line)
        elif isinstance(line, Snapshot):
            _add_snapshot(record.snapshots, where, line)
        else:
            check_start(path, text)
            _go_back(record, line)
    return record


def _whole_lines(path: PathLike) -> Iterator[tuple[int, bytes, object, object]]:
    """The number, text, kind and parsed JSON of each line that was not cut short by a kill."""
    with failing_to(f"read {path}", DataError), open(path, "rb") as file:
        check_start(path, file.read(LONGEST_START).lstrip().partition(b"\n")[0])
        file.seek(0)
        lines = [(number, text) for number, text in enumerate(file, 1) if text.strip()]
    torn = None
    for number, text in lines:
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            torn = torn or number
            continue
        kind = fields.get("kind") if isinstance(fields, dict) else None
        # A kill tears the last line, so only a new start may follow one that is torn.
        if torn and kind != START:
            break
        torn = None
        yield number, text, kind, fields
    if torn and (torn != lines[-1][0] or lines[-1][1].endswith(b"\n")):
        raise DataError(f"{path} is damaged: line {torn} is not JSON")


def _add_snapshot(snapshots: list[Snapshot[FloatArray]], where: str, line: Snapshot[Any]) -> None:
    try:
        arrays = {name: np.array(values, float) for name, values in line.weights.items()}
    except (TypeError, ValueError) as error:
        raise DataError(f"{where} has weights that are not arrays of numbers") from error
    if snapshots and snapshots[-1].step == line.step:
        snapshots.pop()
    snapshots.append(dataclasses.replace(line, weights=arrays))


def _go_back(record: Record, start: Moment) -> None:
    for lines in (record.steps, record.epochs, record.snapshots):
        while lines and (lines[-1].step > start.step or not start.step):
            lines.pop()
    while record.epochs and record.epochs[-1].epoch > start.epoch:
        record.epochs.pop()
