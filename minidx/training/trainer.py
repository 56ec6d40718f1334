"""`Trainer`: a model, a loss, an optimizer, and the state of their run."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np
from numpy.typing import ArrayLike

from minidx.config import COUNT, FLAG, NUMBER, WHOLE, instance_of, optional
from minidx.errors import ConfigError, DataError
from minidx.layers.base import G, In, Out
from minidx.losses import Loss
from minidx.models.model import GRADS, Model
from minidx.models.objective import TARGET, check_loss
from minidx.models.rows import Rows, column_names
from minidx.models.statistics import set_unset_moments
from minidx.models.traced import INPUT
from minidx.optimizers.base import Optimizer
from minidx.shapes import Array
from minidx.training.epochs import Epochs, Position
from minidx.training.stepper import Stepper, Steps, uphill
from minidx.training.update import GIVEN_LOSS


@dataclass
class History:
    """What one call of `fit` saw. `loss` has each epoch's mean over its rows."""

    loss: list[float] = field(default_factory=list)


class Trainer(Generic[In, Out, G]):
    """Trains `model` in place. `seed` fixes the order of the rows and the dropout masks."""

    def __init__(
        self, model: Model[In, Out, G], loss: Loss, optimizer: Optimizer, seed: int = 0
    ) -> None:
        if not isinstance(model, Model):
            raise ConfigError(f"Trainer needs a model, not {model!r}; call net.build() first")
        check_loss(loss, model._engine.traced.training)
        instance_of(Optimizer).check("optimizer", optimizer)
        WHOLE.check("seed", seed)
        self._model, self._loss = model, loss
        self._stepper = Stepper(model._engine, optimizer, int(seed))
        self._position = Position()
        self._staged: tuple[object, dict[str, Array], Steps] | None = None

    @property
    def model(self) -> Model[In, Out, G]:
        """The model that is trained."""
        return self._model

    @property
    def loss(self) -> Loss:
        """The loss that is minimised."""
        return self._loss

    @property
    def optimizer(self) -> Optimizer:
        """The update rule."""
        return self._stepper.optimizer

    @property
    def steps(self) -> int:
        """The number of updates so far."""
        return self._stepper.steps

    def _adopt(self, x: object, rows: Rows) -> None:
        """Learn from the first training data what is learned once: statistics and column names."""
        engine = self._model._engine
        if engine.traced.inference.trace.moments:
            rows.objective.mean(engine.traced.training)  # refuses targets that don't fit
            set_unset_moments(engine, rows.arrays[INPUT], rows.arrays[TARGET])
        if self._model._columns is None:
            self._model._columns = column_names(x)

    def step(self, x: ArrayLike, y: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
        """One update on one batch. Gives the loss before it."""
        rows = self._model._rows(x, y, self._loss, sample_weight)
        self._adopt(x, rows)
        form = (rows.objective, len(rows))
        if self._staged is None or self._staged[0] != form:
            buffers = {name: array.copy() for name, array in rows.ready().items()}
            self._staged = form, buffers, self._stepper.bind(rows.objective, buffers, len(rows))
        _, buffers, steps = self._staged
        for name, buffer in buffers.items():
            buffer[...] = rows.arrays[name]
        return float(steps.take(0, len(rows))[0, 0])

    def apply(self, grads: G, loss: float | None = None) -> None:
        """One update from gradients that you made or merged. `TrainParams` needs their `loss`."""
        stepper, engine = self._stepper, self._model._engine
        optional(NUMBER).check("loss", loss)
        if loss is None and stepper.needs_loss:
            raise ConfigError(f"{type(self.optimizer).__name__} needs the loss: apply(grads, loss)")
        if loss is not None and loss < 0 and self.optimizer._scales_with_loss:
            raise uphill(self.optimizer, f"the loss is {loss}")
        engine.check_statistics()
        flat = self._model._zero_grads()
        engine.traced.tree(flat).assign(grads)
        if not np.isfinite(flat).all():
            leaf = next(
                x for x in engine.traced.tree(flat).leaves() if not np.isfinite(x.array).all()
            )
            raise DataError(f"the gradients hold NaN or infinity at {list(leaf.path)}")
        given = np.array([math.nan if loss is None else loss], engine.dtype)
        stepper.bind(None, {GRADS: flat, GIVEN_LOSS.arena: given}, 1).take(0, 1)

    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        epochs: int = 1,
        batch_size: int = 32,
        shuffle: bool = True,
        sample_weight: ArrayLike | None = None,
    ) -> History:
        """Train on every row, `epochs` times. A later call goes on where this one ends."""
        WHOLE.check("epochs", epochs)
        COUNT.check("batch_size", batch_size)
        FLAG.check("shuffle", shuffle)
        rows = self._model._rows(x, y, self._loss, sample_weight)
        self._adopt(x, rows)
        history, passes = History(), Epochs(self._stepper, rows, int(batch_size), shuffle)
        for _ in range(epochs):
            if self._position.rows != len(rows):
                self._position = Position(self._position.epoch, rows=len(rows))
            for _ in passes.run(position := self._position):
                pass
            history.loss.append(position.loss_sum / (position.denominator or 1))
            self._position = Position(position.epoch + 1)
        return history

    def __getstate__(self) -> tuple[object, ...]:
        stepper, traced = self._stepper, self._model._engine.traced
        state = {name: traced.tree(flat).to_vector() for name, flat in stepper.state.items()}
        arguments = (self._model, self._loss, self.optimizer, stepper.seed)
        return arguments, state, stepper.steps, stepper.rate_scale, Position(**vars(self._position))

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        arguments, state, steps, rate_scale, position = saved
        Trainer.__init__(self, *arguments)
        self._stepper.steps, self._stepper.rate_scale, self._position = steps, rate_scale, position
        for name, flat in self._stepper.state.items():
            self._model._engine.traced.tree(flat).assign(state[name])
