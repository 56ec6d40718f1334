"""What a checkpoint holds beyond the model, and the folder of a run's last few."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from minidx.config import NON_NEGATIVE, WHOLE
from minidx.errors import CheckpointError, ConfigError, ShapeError
from minidx.files import DRAFT, PathLike
from minidx.layers.scope import PARAMS
from minidx.models import file
from minidx.models.loading import TRAINER
from minidx.optimizers.base import STATE_PREFIX
from minidx.shapes import Array
from minidx.training.options import Checkpoints, Timer
from minidx.training.state import Position, RunState, Watch
from minidx.training.stepper import Stepper

_BEST = f"{TRAINER}/best/"
_NAME = re.compile(r"step-([0-9]+)\.safetensors")


@dataclasses.dataclass(frozen=True)
class Progress:
    """The numbers of a run."""

    seed: int
    steps: int
    rate_scale: float
    position: Position
    plateau: Watch
    stopping: Watch

    def check(self) -> None:
        at = self.position
        counts = {"steps": self.steps, "epoch": at.epoch, "chunk": at.chunk, "row": at.row}
        for name, count in counts.items():
            WHOLE.check(name, count)
        NON_NEGATIVE.check("rate_scale", self.rate_scale)


@dataclasses.dataclass(frozen=True)
class Section:
    """The section that makes a model file a checkpoint."""

    loss: dict[str, object]
    optimizer: dict[str, object]
    progress: Progress


def section_text(loss: str, optimizer: str, progress: Progress) -> str:
    """`loss` and `optimizer` are JSON."""
    section = Section(json.loads(loss), json.loads(optimizer), progress)
    return json.dumps(dataclasses.asdict(section))


def _views(stepper: Stepper, best: Mapping[str, Array] | None) -> Iterator[tuple[str, Array]]:
    """The optimizer's states and the best weights, as logical arrays under their saved names."""
    for name, variable in stepper.engine.traced.variables.items():
        arena, slot = variable.place.arena, variable.place.slot
        if arena == PARAMS and not variable.frozen:
            for state, flat in stepper.state.items():
                yield f"{TRAINER}/state/{state.removeprefix(STATE_PREFIX)}/{name}", slot.view(flat)
        if best is not None:
            yield _BEST + name, slot.view(best[arena])


def capture(stepper: Stepper, run: RunState) -> tuple[Progress, dict[str, Array]]:
    position = dataclasses.replace(run.position)
    numbers = stepper.seed, stepper.steps, stepper.rate_scale
    arrays = {name: view.copy() for name, view in _views(stepper, run.best_weights)}
    return Progress(*numbers, position, run.plateau, run.stopping), arrays


def resume(stepper: Stepper, progress: Progress, arrays: Mapping[str, Array]) -> RunState:
    """Bring a new stepper to where `capture` found another."""
    progress.check()
    best = None
    if any(name.startswith(_BEST) for name in arrays):
        best = {name: arena.copy() for name, arena in stepper.engine.arenas.items()}
    views = dict(_views(stepper, best))
    if unknown := [n for n in arrays if n.startswith(f"{TRAINER}/") and n not in views]:
        raise ShapeError(f"{stepper.optimizer!r} has no use for the array {unknown[0]!r}")
    for name, view in views.items():
        if arrays[name].shape != view.shape:
            raise ShapeError(f"{name!r} has shape {arrays[name].shape}, but needs {view.shape}")
        with np.errstate(over="ignore"):
            view[...] = arrays[name]
        if not np.isfinite(view).all():
            raise ConfigError(f"{name!r} holds NaN or a number too large for {view.dtype}")
    stepper.steps, stepper.rate_scale = progress.steps, progress.rate_scale
    position = dataclasses.replace(progress.position)
    return RunState(position, progress.plateau, progress.stopping, best)


def _by_step(folder: Path) -> list[tuple[int, Path]]:
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return sorted((int(match[1]), path) for match, path in matches if match)


def latest(path: PathLike) -> PathLike:
    """`path` itself or, if it is a folder, the last checkpoint in it."""
    with file.failing_to(f"read {path}"):
        if not Path(path).is_dir():
            return path
        if not (found := _by_step(Path(path))):
            raise CheckpointError(f"the folder {path} holds no checkpoint")
    return found[-1][1]


class Saver:
    """Writes the checkpoints of one call of `fit`."""

    def __init__(
        self, settings: Checkpoints, stepper: Stepper, contents: Callable[[], file.Contents]
    ) -> None:
        self._stepper, self._contents, self._keep = stepper, contents, settings.keep
        self._folder = folder = Path(settings.folder).absolute()
        self._timer = Timer(settings.every, stepper.steps)
        contents()  # What can't be saved is refused now, not after an hour of training.
        with file.failing_to(f"keep checkpoints in {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            found = _by_step(folder)
        if found and found[-1][0] > stepper.steps:
            raise ConfigError(
                f"{found[-1][1]} is ahead of this trainer, which is at step {stepper.steps}; "
                "resume with Trainer.load(folder), use another folder, or remove the later files"
            )

    def save_if_due(self) -> int:
        """Gives the number of steps that may pass before the next call."""
        if self._timer.is_due(self._stepper.steps):
            self.save()
        return self._timer.step - self._stepper.steps

    def save(self) -> None:
        folder, step = self._folder, self._stepper.steps
        self._stepper.residence.fetch()
        file.write(folder / f"step-{step:09}.safetensors", self._contents())
        with file.failing_to(f"remove old checkpoints from {folder}"):
            old = [path for _, path in _by_step(folder)[: -self._keep]]
            # Drafts are left only by a process that was killed while it saved.
            for path in [*old, *folder.glob(DRAFT.format("step-*"))]:
                path.unlink(missing_ok=True)
        self._timer.restart(step)
