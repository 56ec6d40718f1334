"""Writes the record of a run. Recording never changes the results of training."""

import functools
import json
import math
import os
import time
from contextlib import suppress

import numpy as np

from minidx.errors import ConfigError, DataError
from minidx.files import failing_to
from minidx.gradients import Gradients
from minidx.shapes import Array
from minidx.training import record
from minidx.training.batches import Batches, add_losses
from minidx.training.loop import EpochEnd, Hook
from minidx.training.options import NO_LIMIT, Recording, Timer
from minidx.training.run import Run


def _finite(value: float | None) -> float | None:
    """JSON has no NaN or infinity."""
    return value if value is not None and math.isfinite(value) else None


def _shortest(array: Array) -> object:
    """Nested lists whose numbers have only the digits that the array's dtype needs."""
    numbers = array.astype(str).astype(np.float64)
    return np.where(np.isfinite(numbers), numbers, np.array(None)).tolist()


class Recorder(Hook):
    """Gradients come from a separate program, run on the two batches before each step line."""

    def __init__(self, settings: Recording, run: Run) -> None:
        self._path, self._run, every = settings.path, run, settings.weights_every
        self._lines = Timer(settings.every, run.progress.steps)
        self._snapshots = None if every is None else Timer(every, run.progress.steps)
        self._sums = 0.0, 0.0
        self._grads: dict[int, dict[str, tuple[Array, ...]]] = {}
        self._writing = functools.partial(failing_to, f"write the record {self._path}", DataError)
        with self._writing():
            self._ends_torn = self._check_earlier_lines()
            self._file = open(self._path, "ab")  # noqa: SIM115  # closed by `close`

    def _check_earlier_lines(self) -> bool:
        """Raise if the file is not a record. Returns whether its last line lacks a newline."""
        if not os.path.isfile(self._path) or not os.path.getsize(self._path):
            return False
        with open(self._path, "rb") as file:
            try:
                record.check_start(self._path, file.readline(record.LONGEST_START))
            except DataError as error:
                raise ConfigError(f"{error}. It is left as it is; record to another path") from None
            file.seek(-1, os.SEEK_END)
            return file.read() != b"\n"

    def _write(self, kind: str, **fields: object) -> None:
        moment = {"step": self._run.progress.steps, "epoch": self._run.progress.position.epoch}
        line = {"kind": kind, **moment, "time": round(time.time(), 6), **fields}
        with self._writing():
            self._file.write(json.dumps(line, allow_nan=False).encode() + b"\n")
            self._file.flush()

    def start(self) -> None:
        if self._ends_torn:
            self._file.write(b"\n")  # flushed with the line below
        self._write(record.START, format=record.FORMAT, format_version=record.FORMAT_VERSION)
        if not self._run.progress.steps:
            self._snapshot()

    def before_steps(self, batches: Batches) -> int:
        step, lines = self._run.progress.steps, self._lines
        if lines.step == NO_LIMIT and lines.is_due(step):
            lines.step = step + 2
        if lines.step - step <= 2:
            self._grads = {k: v for k, v in self._grads.items() if k == step - 1}
            self._grads[step] = self._run.gradients(
                batches.batch_at(self._run.progress.position.row)
            )
            return 1
        next_snapshot = NO_LIMIT if self._snapshots is None else self._snapshots.step
        return max(1, min(lines.step - 2, next_snapshot) - step)

    def after_steps(self, reported: Array) -> None:
        step = self._run.progress.steps
        self._sums = add_losses(*self._sums, reported)
        if step >= self._lines.step:
            self._write_step(step)
            self._sums = 0.0, 0.0
            self._lines.restart(step)
        if self._snapshots is not None and self._snapshots.is_due(step):
            self._snapshot()

    def _write_step(self, step: int) -> None:
        norms = {
            name: Gradients.of(arrays).norm() for name, arrays in self._grads[step - 1].items()
        }
        last, before = (Gradients.of((*self._grads.get(step - k, {}).values(),)) for k in (1, 2))
        cosine = last.cosine_similarity(before) if before.size else None
        self._write(
            "step",
            loss=_finite(self._sums[0] / (self._sums[1] or 1)),
            rate=_finite(self._run.rate(step - 1)),
            grad_norms={name: _finite(norm) for name, norm in norms.items()},
            cosine=_finite(cosine),
        )

    def after_epoch(self, end: EpochEnd) -> None:
        names = ("loss", "validation_loss", "metric")
        self._write("epoch", **{name: _finite(getattr(end, name)) for name in names})

    def finish(self) -> None:
        self._snapshot()

    def _snapshot(self) -> None:
        if self._snapshots is not None:
            state = self._run.weights()
            self._write("weights", weights={name: _shortest(a) for name, a in state.items()})
            self._snapshots.restart(self._run.progress.steps)

    def close(self) -> None:
        with suppress(OSError):  # Each line was flushed, so `_write` has reported any failure.
            self._file.close()
