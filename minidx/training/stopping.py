"""Stopping rules: early stopping, and lowering the learning rate on a plateau."""

from dataclasses import replace

from minidx.errors import ConfigError
from minidx.training.loop import EpochEnd, Hook
from minidx.training.model_run import ModelRun
from minidx.training.options import EarlyStopping, Patience, Plateau
from minidx.training.progress import BestSoFar


def _after(best: BestSoFar, end: EpochEnd, rule: Patience) -> BestSoFar:
    value = end.loss if end.validation_loss is None else end.validation_loss
    if rule.monitor == "metric" and end.metric is not None:
        value = -end.metric
    return best.after(end.number, value, rule.min_delta)


class StoppingPolicy(Hook):
    """`rows` is the fingerprint of the monitored data, or `None` for chunks."""

    def __init__(
        self,
        run: ModelRun,
        stopping: EarlyStopping | None,
        plateau: Plateau | None,
        rows: int | None,
        has_metric: bool,
    ) -> None:
        for rule in (stopping, plateau):
            if rule is not None and rule.monitor == "metric" and not has_metric:
                raise ConfigError(f"{rule!r} watches the metric, so fit needs metric=...")
        if plateau is not None and "rate_scale" not in run.rule.uses:
            raise ConfigError(
                f"Plateau can't lower the learning rate of {run.rule.optimizer!r}; an optimizer "
                "must get it from step.learning_rate(...), and have weights to update"
            )
        self._run, self._stopping, self._plateau, self._rows = run, stopping, plateau, rows

    def _subject(self, rule: Patience) -> str:
        return rule.monitor if self._rows is None else f"{rule.monitor} on {self._rows:08x}"

    def start(self) -> None:
        # The best value so far is void if the monitored quantity or the data has changed.
        progress = self._run.progress
        if self._plateau is not None and progress.plateau.subject != self._subject(self._plateau):
            progress.plateau = BestSoFar(self._subject(self._plateau))
        wanted = "" if self._stopping is None else self._subject(self._stopping)
        if progress.stopping.subject != wanted:
            progress.stopping, self._run.best_weights = BestSoFar(wanted), None

    def wants_stop(self) -> bool:
        rule = self._stopping
        return rule is not None and self._run.progress.stopping.stalled >= rule.patience

    def measure(self, end: EpochEnd) -> None:
        draft, scale = end.progress, end.progress.rate_scale
        if (plateau := self._plateau) is not None:
            draft.plateau = _after(draft.plateau, end, plateau)
            if draft.plateau.stalled >= plateau.patience:
                draft.rate_scale = min(scale, max(scale * plateau.factor, plateau.min_scale))
                draft.plateau = replace(draft.plateau, stalled=0)
        if self._stopping is not None:
            draft.stopping = _after(draft.stopping, end, self._stopping)
            if draft.stopping.best_epoch == end.number:
                end.best_weights = self._run.weights() if self._stopping.restore_best else None

    def finish(self) -> None:
        """Bring back the best weights, and forget them."""
        run = self._run
        if self._stopping is not None and self._stopping.restore_best and run.best_weights:
            run.engine.assign(run.best_weights)
        run.progress.stopping, run.best_weights = BestSoFar(), None
