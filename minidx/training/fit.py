"""What `fit` does for a trainer and for a compiled function alike."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from minidx.compiler import tracer
from minidx.config.rules import COUNT, FLAG, WHOLE, Rule, instance_of, optional
from minidx.training.checkpoints import FolderSaver
from minidx.training.history import History, HistoryKeeper
from minidx.training.loop import Hook, run_epochs
from minidx.training.options import Checkpoints, Recording
from minidx.training.progress_bar import EpochBar, shows_bar
from minidx.training.recorder import Recorder
from minidx.training.run import Run
from minidx.training.sources import ArraySource, ChunkSource

_RULES = {
    "epochs": WHOLE,
    "batch_size": COUNT,
    "shuffle": FLAG,
    "on_epoch": optional(Rule("a function of the history", callable)),
    "checkpoints": optional(instance_of(Checkpoints)),
    "record": optional(instance_of(Recording)),
    "progress": optional(FLAG),
}


@dataclass
class Fit:
    """One call of `fit`, with its options checked."""

    epochs: int
    batch_size: int
    shuffle: bool
    on_epoch: Callable[[History], object] | None
    checkpoints: Checkpoints | None
    record: Recording | None
    progress: bool | None

    def __post_init__(self) -> None:
        tracer.refuse("fit")
        for name, rule in _RULES.items():
            rule.check(name, getattr(self, name))
        self.epochs, self.batch_size, self.history = (
            int(self.epochs),
            int(self.batch_size),
            History(),
        )

    def run(
        self,
        run: Run,
        source: ArraySource | ChunkSource,
        hooks: Sequence[Hook] = (),
        prepare: Callable[[], None] = lambda: None,
    ) -> History:
        """`prepare` is the first thing that may change a model, once all is checked."""
        hooks = list(hooks)
        with run.alone(), ExitStack() as resources:
            if self.checkpoints is not None:
                hooks.append(FolderSaver(run, self.checkpoints))
            if self.record is not None:
                hooks.append(resources.enter_context(closing(Recorder(self.record, run))))
            prepare()
            if shows_bar(self.progress):
                bar = EpochBar(run, self.epochs, source.total_steps(self.epochs))
                hooks.append(resources.enter_context(closing(bar)))
            hooks.append(HistoryKeeper(run, self.history, self.on_epoch))
            self.history.stopped_early = run_epochs(run, source.epoch, self.epochs, hooks)
        return self.history
