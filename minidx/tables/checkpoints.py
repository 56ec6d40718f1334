"""A table run's checkpoints: a file for each member, stamped with its config and its rows."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from datetime import timedelta
from pathlib import Path
from typing import Any

from minidx.errors import CheckpointError
from minidx.files import PathLike, failing_to
from minidx.functions.arrays import pieces
from minidx.models.aliases import AnyModel
from minidx.models.model import engine_of
from minidx.serialization.writing import to_data
from minidx.tables.config import RunConfig
from minidx.tables.training_data import Examples
from minidx.tables.wording import Report
from minidx.training.checkpoints import Saver
from minidx.training.trainer import Trainer, add_hook, run_of
from minidx.upgrade import without_origins

_RUN = "run"
_BETWEEN_CHECKPOINTS = timedelta(minutes=1)


def checkpoint_files(checkpoint: PathLike, members: int) -> list[Path]:
    """The first member's is `checkpoint` itself, and the others' end in .2, .3 and so on."""
    return [Path(checkpoint), *(Path(f"{checkpoint}.{k + 1}") for k in range(1, members))]


def set_aside(files: list[Path], report: Report) -> None:
    """A new run must not overwrite the checkpoints of an earlier one."""
    if not any(map(Path.is_file, files)):
        return
    names = (checkpoint_files(f"{files[0]}.old{k or ''}", len(files)) for k in itertools.count())
    kept = next(paths for paths in names if not any(map(Path.exists, paths)))
    with contextlib.ExitStack() as undoing:
        for old, new in zip(files, kept, strict=True):
            with failing_to(f"rename {old}"):
                if old.is_file():
                    undoing.callback(old.rename(new).rename, old)
        undoing.pop_all()
    report(f"starting afresh; kept the earlier checkpoint as {kept[0]}")


def save_during_fit(trainer: Trainer[Any, Any, Any], path: PathLike) -> None:
    """An added hook finishes before early stopping restores the best weights and resets its state,
    after which a longer run could not resume."""
    add_hook(trainer, Saver(run_of(trainer), _BETWEEN_CHECKPOINTS, lambda step: path))


class Stamp:
    """Hashes that identify the config and the rows that a checkpoint belongs to."""

    def __init__(self, config: RunConfig, examples: Examples) -> None:
        rows, held = hashlib.sha256(repr(examples.encoding).encode()), examples.held[0]
        for chosen in (~held, held):
            for array in (examples.x, examples.y):
                for piece in pieces(array):
                    rows.update(array[piece][chosen[piece]].tobytes())
        rows.update(b"" if examples.weights is None else examples.weights.tobytes())
        # The folds are part of the rows' hash.
        comparable = dataclasses.replace(
            config,
            epochs=1,
            table=RunConfig.table,
            split="rows",
            split_by=None,
            calibrate_bias=True,
        )
        run = json.dumps(without_origins(to_data(comparable)), indent=2)
        self._digests = {
            "config": hashlib.sha256(run.encode()).hexdigest(),
            "table": rows.hexdigest(),
        }

    def put_on(self, model: AnyModel) -> None:
        engine_of(model).attachments[_RUN] = json.dumps(self._digests)

    def take_off(self, model: AnyModel) -> None:
        del engine_of(model).attachments[_RUN]

    def check(self, model: AnyModel, path: PathLike) -> None:
        for part, digest in self._digests.items():
            if digest not in engine_of(model).attachments.get(_RUN, ""):
                raise CheckpointError(
                    f"{path} is the checkpoint of a run with another {part}; resume with that "
                    f"{part}, or start afresh"
                )
