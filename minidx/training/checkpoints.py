"""Saving checkpoints during a run, and finding the latest."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from minidx.errors import CheckpointError, ConfigError
from minidx.files import DRAFT, PathLike, failing_to
from minidx.models import file
from minidx.training.batches import Batches
from minidx.training.loop import Hook
from minidx.training.options import Checkpoints, Timer
from minidx.training.run import Run

_NAME = re.compile(r"step-([0-9]+)\.safetensors")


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


class Saver(Hook):
    """Saves the run at intervals, at its end and on Ctrl-C. `path` gives the file for a step."""

    def __init__(self, run: Run, every: int | timedelta, path: Callable[[int], PathLike]) -> None:
        self._run, self._timer, self._path = run, Timer(every, run.progress.steps), path

    def before_steps(self, batches: Batches) -> int:
        # Saving before steps, not after, lets an epoch that has just ended count as ended.
        if self._timer.is_due(self._run.progress.steps):
            self.finish()
        return self._timer.step - self._run.progress.steps

    def finish(self) -> None:
        try:
            file.write(self._path(self._run.progress.steps), self._run.contents())
        except CheckpointError as error:
            # Windows can't replace a file that another process has open. Of the steps of a write,
            # only the replacement names a second file.
            if not (isinstance(error.__cause__, PermissionError) and error.__cause__.filename2):
                raise
            warnings.warn(f"{error}; the earlier checkpoint there is kept", stacklevel=2)
        self._timer.restart(self._run.progress.steps)

    def interrupted(self, interrupt: KeyboardInterrupt) -> None:
        self.finish()


class FolderSaver(Saver):
    """Keeps the latest checkpoints in a folder."""

    def __init__(self, run: Run, settings: Checkpoints) -> None:
        self._folder, self._keep = (folder := Path(settings.folder).absolute()), settings.keep
        super().__init__(run, settings.every, lambda step: folder / f"step-{step:09}.safetensors")
        run.contents()  # If the run can't be saved, fail now and not after an hour of training.
        with failing_to(f"keep checkpoints in {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            found = _by_step(folder)
        if found and found[-1][0] > run.progress.steps:
            raise ConfigError(
                f"{found[-1][1]} is ahead of this trainer or function, which is at step "
                f"{run.progress.steps}; resume with Trainer.load(folder) or the function's "
                "restore(folder), use another folder, or remove the later files"
            )

    def finish(self) -> None:
        super().finish()
        with suppress(OSError):
            old = [path for _, path in _by_step(self._folder)[: -self._keep]]
            # Temporary files are left behind only by a process that was killed while saving.
            for path in [*old, *self._folder.glob(DRAFT.format("step-*"))]:
                with suppress(OSError):  # Windows keeps an open file; the next save tries again
                    path.unlink()
