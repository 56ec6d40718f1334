"""The progress bar of `fit`."""

import sys


def is_watched() -> bool:
    """Whether standard error is a terminal, or this is a notebook."""
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return True
    return hasattr(sys.stderr, "isatty") and sys.stderr.isatty()


class Bar:
    """Counts steps, of which there are `total` if that is known, and shows the last losses."""

    def __init__(self, first_epoch: int, epochs: int, total: int | None) -> None:
        from tqdm.auto import tqdm

        self._last, self._has_epoch = first_epoch + epochs, False
        self._bar = tqdm(
            desc=self._label(first_epoch + 1),
            total=total,
            unit="step",
            miniters=1,
            dynamic_ncols=True,
        )

    def _label(self, epoch: int) -> str:
        return f"epoch {min(epoch, self._last)}/{self._last}"

    def advance(self, steps: int, epoch: int, loss_so_far: float) -> None:
        self._bar.set_description_str(self._label(epoch + 1), refresh=False)
        if not self._has_epoch:
            self._show(loss_so_far, None, None)
        self._bar.update(steps)

    def epoch(self, loss: float, validation_loss: float | None, metric: float | None) -> None:
        self._has_epoch = True
        self._show(loss, validation_loss, metric)

    def _show(self, *values: float | None) -> None:
        named = zip(("loss", "validation", "metric"), values, strict=True)
        text = ", ".join(f"{name}={value:.4g}" for name, value in named if value is not None)
        self._bar.set_postfix_str(text, refresh=False)

    def close(self) -> None:
        self._bar.close()
