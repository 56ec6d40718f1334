"""The epoch loop. Callers customize it only through hooks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from minidx.shapes import Array
from minidx.training.batches import Batches, add_losses
from minidx.training.options import NO_LIMIT
from minidx.training.progress import Position, Progress
from minidx.training.run import Run


@dataclass
class EpochEnd:
    """The results of epoch `number`, with drafts of the next `progress` and `best_weights`."""

    number: int
    loss: float
    progress: Progress
    best_weights: dict[str, Array] | None
    validation_loss: float | None = None
    metric: float | None = None


class Hook:
    """A callback that controls or observes a run. Each method is called on all hooks in order."""

    def start(self) -> None:
        """Before the first epoch."""

    def wants_stop(self) -> bool:
        """Asked before and after each epoch."""
        return False

    def before_steps(self, batches: Batches) -> int:
        """Gives the number of steps that may pass before `after_steps`."""
        return NO_LIMIT

    def after_steps(self, reported: Array) -> None:
        """`reported` has the loss of each step, and its denominator."""

    def measure(self, end: EpochEnd) -> None:
        """Fill in `end`, with no other side effects: after Ctrl-C, this is called again."""

    def after_epoch(self, end: EpochEnd) -> None:
        """After the run has adopted the drafts in `end`."""

    def finish(self) -> None:
        """After the last epoch, unless there was an error or an interrupt."""

    def interrupted(self, interrupt: KeyboardInterrupt) -> None:
        """After Ctrl-C. The run stands between two steps."""


def run_epochs(
    run: Run, epoch: Callable[[], Iterable[Batches]], count: int, hooks: Sequence[Hook]
) -> bool:
    """Train for `count` epochs on the batches from `epoch()`. Returns whether a hook stopped it."""

    def is_stopped() -> bool:
        return any(hook.wants_stop() for hook in hooks)

    def advance(rows: int, reported: Array) -> None:
        at = run.progress.position
        sums = add_losses(at.loss_sum, at.denominator, reported)
        run.progress.position = Position(
            at.epoch, at.chunk, at.row + rows, at.rows, at.fingerprint, *sums
        )

    try:
        for hook in hooks:
            hook.start()
        with run.backend.held():
            while count and not is_stopped():
                for batches in epoch():
                    while (row := run.progress.position.row) < len(batches.order):
                        most = min(hook.before_steps(batches) for hook in hooks)
                        reported = batches.take(row, most, advance)
                        for hook in hooks:
                            hook.after_steps(reported)
                end, count = _end_epoch(run, hooks), count - 1
                for hook in hooks:
                    hook.after_epoch(end)
        stopped = is_stopped()
        for hook in hooks:
            hook.finish()
    except KeyboardInterrupt as interrupt:
        for hook in hooks:
            hook.interrupted(interrupt)
        raise
    return stopped


def _end_epoch(run: Run, hooks: Sequence[Hook]) -> EpochEnd:
    position = run.progress.position
    draft = Progress(**vars(run.progress))
    draft.position = Position(position.epoch + 1)
    end = EpochEnd(position.epoch, position.mean_loss, draft, run.best_weights)
    for hook in hooks:
        hook.measure(end)
    run.progress, run.best_weights = end.progress, end.best_weights
    return end
