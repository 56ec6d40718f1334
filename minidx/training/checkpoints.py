"""The trainer's part of a checkpoint file, and the folder of recent checkpoints."""

import dataclasses
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from minidx.config.rules import NON_NEGATIVE, WHOLE
from minidx.errors import CheckpointError, ConfigError, ShapeError
from minidx.files import DRAFT, PathLike, failing_to
from minidx.layers.scope import PARAMS
from minidx.models import file, saved
from minidx.models.loading import TRAINER
from minidx.optimizers.base import STATE_PREFIX
from minidx.serialization.writing import to_json
from minidx.shapes import Array
from minidx.training.batches import Batches
from minidx.training.loop import Hook
from minidx.training.options import Checkpoints, Timer
from minidx.training.progress import Progress
from minidx.training.run import Run

_BEST = f"{TRAINER}/best/"
_NAME = re.compile(r"step-([0-9]+)\.safetensors")


@dataclasses.dataclass(frozen=True)
class Section:
    """The section that makes a model file a checkpoint."""

    loss: dict[str, object]
    optimizer: dict[str, object]
    progress: Progress


def _views(run: Run, best: Mapping[str, Array] | None) -> Iterator[tuple[str, Array]]:
    """The optimizer's states and the best weights, as logical arrays under their saved names."""
    for name, variable in run.engine.traced.variables.items():
        arena, slot = variable.place.arena, variable.place.slot
        if arena == PARAMS and not variable.frozen:
            for state, flat in run.state.arenas.items():
                yield f"{TRAINER}/state/{state.removeprefix(STATE_PREFIX)}/{name}", slot.view(flat)
        if best is not None:
            yield _BEST + name, slot.view(best[arena])


def state_arrays(run: Run) -> dict[str, Array]:
    return {name: view.copy() for name, view in _views(run, run.best_weights)}


def contents_of(run: Run) -> file.Contents:
    run.buffers.fetch()
    model = saved.contents_of(run.engine)
    loss, optimizer = (json.loads(to_json(part)) for part in (run.loss, run.optimizer))
    section = json.dumps(dataclasses.asdict(Section(loss, optimizer, run.progress)))
    return file.Contents(
        {**model.arrays, **state_arrays(run)}, {**model.sections, TRAINER: section}
    )


def resume(run: Run, progress: Progress, arrays: Mapping[str, Array]) -> None:
    """Restore the `progress` and the `state_arrays` of a saved run into a new run."""
    at = progress.position
    for name, count in {
        "steps": progress.steps,
        "epoch": at.epoch,
        "chunk": at.chunk,
        "row": at.row,
    }.items():
        WHOLE.check(name, count)
    NON_NEGATIVE.check("rate_scale", progress.rate_scale)
    best = run.copy_weights() if any(name.startswith(_BEST) for name in arrays) else None
    views = dict(_views(run, best))
    if unknown := [n for n in arrays if n.startswith(f"{TRAINER}/") and n not in views]:
        raise ShapeError(f"{run.optimizer!r} has no use for the array {unknown[0]!r}")
    for name, view in views.items():
        if arrays[name].shape != view.shape:
            raise ShapeError(f"{name!r} has shape {arrays[name].shape}, but needs {view.shape}")
        with np.errstate(over="ignore"):
            view[...] = arrays[name]
        if not np.isfinite(view).all():
            raise ConfigError(f"{name!r} holds NaN or a number too large for {view.dtype}")
    run.progress, run.best_weights = progress, best


def _by_step(folder: Path) -> list[tuple[int, Path]]:
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return sorted((int(match[1]), path) for match, path in matches if match)


def latest(path: PathLike) -> PathLike:
    """`path` itself or, if it is a folder, the last checkpoint in it."""
    with failing_to(f"read {path}"):
        if not Path(path).is_dir():
            return path
        if not (found := _by_step(Path(path))):
            raise CheckpointError(f"the folder {path} holds no checkpoint")
    return found[-1][1]


@contextmanager
def keeping_if_open() -> Iterator[None]:
    """Warn and go on if Windows can't replace a checkpoint because another process has it open."""
    try:
        yield
    except CheckpointError as error:
        # Of the steps of a write, only the replacement names a second file.
        if not (isinstance(error.__cause__, PermissionError) and error.__cause__.filename2):
            raise
        warnings.warn(f"{error}; the earlier checkpoint there is kept", stacklevel=3)


class Saver(Hook):
    """Writes the checkpoints of one call of `fit`."""

    def __init__(self, settings: Checkpoints, run: Run) -> None:
        self._run, self._keep = run, settings.keep
        self._folder = folder = Path(settings.folder).absolute()
        self._timer = Timer(settings.every, run.progress.steps)
        contents_of(run)  # If the run can't be saved, fail now and not after an hour of training.
        with failing_to(f"keep checkpoints in {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            found = _by_step(folder)
        if found and found[-1][0] > run.progress.steps:
            raise ConfigError(
                f"{found[-1][1]} is ahead of this trainer, which is at step {run.progress.steps}; "
                "resume with Trainer.load(folder), use another folder, or remove the later files"
            )

    def before_steps(self, batches: Batches) -> int:
        # Saving before steps, not after, lets an epoch that has just ended count as ended.
        if self._timer.is_due(self._run.progress.steps):
            self.save()
        return self._timer.step - self._run.progress.steps

    def save(self) -> None:
        folder, step = self._folder, self._run.progress.steps
        with keeping_if_open():
            file.write(folder / f"step-{step:09}.safetensors", contents_of(self._run))
        with suppress(OSError):
            self._prune()
        self._timer.restart(step)

    def _prune(self) -> None:
        old = [path for _, path in _by_step(self._folder)[: -self._keep]]
        # Temporary files are left behind only by a process that was killed while saving.
        for path in [*old, *self._folder.glob(DRAFT.format("step-*"))]:
            with suppress(OSError):  # Windows keeps an open file; the next save tries again
                path.unlink()

    def finish(self) -> None:
        self.save()

    def interrupted(self, interrupt: KeyboardInterrupt) -> None:
        self.save()
