"""What follows from an epoch's result: a lower rate, new best weights, or the end of the run."""

from dataclasses import replace

from minidx.errors import ConfigError
from minidx.training.options import EarlyStopping, Patience, Plateau
from minidx.training.state import Position, RunState, Watch
from minidx.training.stepper import Stepper


def check_rules(
    stepper: Stepper, stopping: EarlyStopping | None, plateau: Plateau | None, has_metric: bool
) -> None:
    for rule in (stopping, plateau):
        if rule is not None and rule.monitor == "metric" and not has_metric:
            raise ConfigError(f"{rule!r} watches the metric, so fit needs metric=...")
    if plateau is not None and not stepper.heeds_rate_scale:
        raise ConfigError(
            f"Plateau can't lower the rate of {stepper.optimizer!r}; an optimizer must take its "
            "rate from step.learning_rate(...), and have weights to update"
        )


class Referee:
    """Ends epochs. `rows` is the fingerprint of the rows that are watched; chunks have none."""

    def __init__(
        self,
        stepper: Stepper,
        run: RunState,
        stopping: EarlyStopping | None,
        plateau: Plateau | None,
        rows: int | None,
    ) -> None:
        self._stepper, self._run, self._stopping, self._plateau = stepper, run, stopping, plateau

        def subject(rule: Patience) -> str:
            return rule.monitor if rows is None else f"{rule.monitor} on {rows:08x}"

        # A best value says nothing about another measure, or about other rows.
        if plateau is not None and run.plateau.subject != subject(plateau):
            run.plateau = Watch(subject(plateau))
        wanted = "" if stopping is None else subject(stopping)
        if run.stopping.subject != wanted:
            run.stopping, run.best_weights = Watch(wanted), None

    @property
    def calls_a_stop(self) -> bool:
        return self._stopping is not None and self._run.stopping.stalled >= self._stopping.patience

    def end_epoch(self, loss: float, metric: float | None) -> None:
        stepper, run, epoch = self._stepper, self._run, self._run.position.epoch
        scale, plateau = stepper.rate_scale, run.plateau
        stopping, best = run.stopping, run.best_weights

        def after(watch: Watch, rule: Patience) -> Watch:
            value = -metric if rule.monitor == "metric" and metric is not None else loss
            return watch.after(epoch, value, rule.min_delta)

        if self._plateau is not None:
            plateau = after(plateau, self._plateau)
            if plateau.stalled >= self._plateau.patience:
                scale = min(scale, max(scale * self._plateau.factor, self._plateau.min_scale))
                plateau = replace(plateau, stalled=0)
        if self._stopping is not None:
            stopping = after(stopping, self._stopping)
            if stopping.best_epoch == epoch:
                stepper.residence.fetch()
                arenas, keeps = stepper.engine.arenas, self._stopping.restore_best
                best = {name: arena.copy() for name, arena in arenas.items()} if keeps else None
        new = scale, Position(epoch + 1), plateau, stopping, best
        stepper.rate_scale, run.position, run.plateau, run.stopping, run.best_weights = new

    def finish(self) -> None:
        """Bring back the best weights, and forget them."""
        run, engine = self._run, self._stepper.engine
        if self._stopping is not None and self._stopping.restore_best and run.best_weights:
            # By variable, since a part shares its arenas with the rest of its model.
            for variable in engine.traced.variables.values():
                place = variable.place
                engine.view(variable)[...] = place.slot.view(run.best_weights[place.arena])
        run.stopping, run.best_weights = Watch(), None
