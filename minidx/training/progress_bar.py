"""The progress bar."""

import sys
from typing import Any

from minidx.shapes import Array
from minidx.training.loop import EpochEnd, Hook
from minidx.training.run import Run


def shows_bar(progress: bool | None) -> bool:
    """By default, whether standard error is a terminal, or this is a notebook."""
    if progress is not None:
        return progress
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return True
    return hasattr(sys.stderr, "isatty") and sys.stderr.isatty()


def progress_bar(steps: int | None, label: str = "") -> Any:
    from tqdm.auto import tqdm

    return tqdm(desc=label, total=steps, unit="step", miniters=1, dynamic_ncols=True)


class EpochBar(Hook):
    """Counts steps, of which there are `total` if that is known, and shows the last losses."""

    def __init__(self, run: Run, epochs: int, total: int | None) -> None:
        first_epoch = run.progress.position.epoch
        self._run, self._last, self._has_epoch = run, first_epoch + epochs, False
        self._bar = progress_bar(total, self._label(first_epoch + 1))

    def _label(self, epoch: int) -> str:
        return f"epoch {min(epoch, self._last)}/{self._last}"

    def after_steps(self, reported: Array) -> None:
        position = self._run.progress.position
        self._bar.set_description_str(self._label(position.epoch + 1), refresh=False)
        if not self._has_epoch:
            self._show(position.mean_loss, None, None)
        self._bar.update(len(reported))

    def after_epoch(self, end: EpochEnd) -> None:
        self._has_epoch = True
        self._show(end.loss, end.validation_loss, end.metric)

    def _show(self, *values: float | None) -> None:
        named = zip(("loss", "validation", "metric"), values, strict=True)
        text = ", ".join(f"{name}={value:.4g}" for name, value in named if value is not None)
        self._bar.set_postfix_str(text, refresh=False)

    def close(self) -> None:
        self._bar.close()
