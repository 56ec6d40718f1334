"""A table run's checkpoints: a file for each member, stamped with its config and its rows."""

import dataclasses
import hashlib
import json
import time
from pathlib import Path
from typing import Any

from minidx.errors import CheckpointError
from minidx.files import PathLike
from minidx.models.aliases import AnyModel
from minidx.models.arrays import pieces
from minidx.models.model import engine_of
from minidx.serialization.writing import to_data
from minidx.tables.config import RunConfig
from minidx.tables.training_data import Examples
from minidx.training.checkpoints import keeping_if_open
from minidx.training.loop import EpochEnd, Hook
from minidx.training.trainer import Trainer
from minidx.upgrade import without_origins

_RUN = "run"
_SECONDS_A_CHECKPOINT = 60


def checkpoint_files(checkpoint: PathLike, members: int) -> list[Path]:
    """The first member's is `checkpoint` itself, and the others' end in .2, .3 and so on."""
    return [Path(checkpoint), *(Path(f"{checkpoint}.{k + 1}") for k in range(1, members))]


class CheckpointFile(Hook):
    """Saves after the last epoch, not when `fit` ends. By then early stopping has restored the best
    weights and reset its state, so a longer run could not resume."""

    def __init__(self, trainer: Trainer[Any, Any, Any], path: PathLike) -> None:
        self._trainer, self._path, self._saved_at = trainer, path, time.monotonic()

    def after_epoch(self, end: EpochEnd) -> None:
        if end.is_last or time.monotonic() - self._saved_at >= _SECONDS_A_CHECKPOINT:
            with keeping_if_open():
                self._trainer.save(self._path)
            self._saved_at = time.monotonic()

    def interrupted(self, interrupt: KeyboardInterrupt) -> None:
        self._trainer.save(self._path)


class Stamp:
    """Hashes that identify the config and the rows that a checkpoint belongs to."""

    def __init__(self, config: RunConfig, examples: Examples) -> None:
        rows, held = hashlib.sha256(repr(examples.encoding).encode()), examples.held[0]
        for chosen in (~held, held):
            for array in (examples.x, examples.y):
                for piece in pieces(array):
                    rows.update(array[piece][chosen[piece]].tobytes())
        comparable = dataclasses.replace(config, epochs=1, table=RunConfig.table)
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
