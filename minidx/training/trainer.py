"""`Trainer`: a model, a loss, an optimizer, and the state of their run."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Generic, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidx.config import NUMBER, WHOLE, instance_of, optional
from minidx.errors import CheckpointError, ConfigError, DataError
from minidx.files import PathLike
from minidx.gradients import Gradients
from minidx.layers.base import AnyLayer, G, In, Layer, Out
from minidx.losses import Loss
from minidx.models import file
from minidx.models.loading import TRAINER, blaming, model_from
from minidx.models.model import Model
from minidx.models.objective import GRADS, check_loss
from minidx.models.rows import Rows, column_names
from minidx.optimizers.base import Optimizer
from minidx.serialization.reading import from_data
from minidx.serialization.text import parse_as
from minidx.serialization.writing import to_json
from minidx.shapes import Array
from minidx.training import checkpoint
from minidx.training.batches import Batches
from minidx.training.data import Chunk, Chunks, Selection, adopt
from minidx.training.fitting import Fit, History, Settings
from minidx.training.options import Checkpoints, EarlyStopping, Plateau, Recording
from minidx.training.state import RunState
from minidx.training.stepper import Stepper, Steps, uphill
from minidx.training.update import GIVEN_LOSS
from minidx.training.validation import Metric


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
        self._state = RunState()
        self._batches = Batches(self._stepper)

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

    @property
    def epochs(self) -> int:
        """The number of whole epochs so far."""
        return self._state.position.epoch

    @property
    def learning_rate(self) -> float | None:
        """The next step's rate, after schedule, soft start and plateaus; `None` without an `lr`."""
        return self._stepper.rate(self.steps)

    def _adopt(self, x: object, rows: Rows) -> None:
        adopt(self._model, column_names(x), lambda: [Selection(rows)])

    def step(self, x: ArrayLike, y: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
        """One update on one batch. Gives the loss before it."""
        loss = self._batches.step_if_familiar(x, y, sample_weight)
        if loss is not None:
            return loss
        rows = self._model._rows(x, y, self._loss, sample_weight)
        self._adopt(x, rows)
        return self._batches.step(rows, x, y, sample_weight)

    @functools.cached_property
    def _applying(self) -> tuple[Gradients, Array, Steps]:
        """Buffers for the user's gradients and loss, and the update that reads them."""
        engine, flat = self._model._engine, self._model._zero_grads()
        loss = np.zeros(1, engine.dtype)
        steps = self._stepper.bind(None, {GRADS: flat, GIVEN_LOSS.arena: loss}, 1)
        return engine.traced.tree(flat), loss, steps

    def apply(self, grads: G, loss: float | None = None) -> None:
        """One update from gradients that you made or merged. `TrainParams` needs their `loss`."""
        if isinstance(grads, tuple) and not isinstance(grads, Gradients):
            raise ConfigError(
                "apply takes gradients, not a plain tuple: loss, grads = model.loss_and_grads(...)"
            )
        optional(NUMBER).check("loss", loss)
        if loss is None and self._stepper.needs_loss:
            raise ConfigError(f"{type(self.optimizer).__name__} needs the loss: apply(grads, loss)")
        if loss is not None and loss < 0 and self.optimizer._scales_with_loss:
            raise uphill(self.optimizer, f"the loss is {loss}")
        self._model._engine.check_statistics()
        given_grads, given_loss, steps = self._applying
        with np.errstate(over="ignore"):
            given_grads.assign(grads)
            given_loss[0] = math.nan if loss is None else loss
        for leaf in given_grads.leaves():
            if not np.isfinite(leaf.array).all():
                raise DataError(f"the gradients hold NaN or infinity at {list(leaf.path)}")
        steps.take_one()

    def fit(
        self,
        x: ArrayLike | Chunks,
        y: ArrayLike | None = None,
        *,
        epochs: int = 1,
        batch_size: int = 32,
        shuffle: bool = True,
        sample_weight: ArrayLike | None = None,
        validation: float | Chunk | None = None,
        metric: Metric | None = None,
        early_stopping: EarlyStopping | None = None,
        plateau: Plateau | None = None,
        on_epoch: Callable[[History], object] | None = None,
        checkpoints: Checkpoints | None = None,
        record: Recording | None = None,
        progress: bool | None = None,
    ) -> History:
        """Train on every row, `epochs` times. A later call goes on where this one ends.

        Without `y`, `x` is an iterable of chunks `(x, y)` or `(x, y, sample_weight)`, or a function
        that gives one for each epoch. `validation` is such a tuple, or a fraction of the rows to
        hold out. `metric(outputs, y)` scores those rows, and higher is better.
        `on_epoch(history)` is called after each epoch, and ends the call by returning `True`.
        `progress` shows a bar; by default only at a terminal or in a notebook.

        Ctrl-C stops between two steps. The next call on the same data first finishes that epoch.
        """
        settings = Settings(
            epochs=epochs,
            batch_size=batch_size,
            shuffle=shuffle,
            validation=validation,
            metric=metric,
            early_stopping=early_stopping,
            plateau=plateau,
            on_epoch=on_epoch,
            checkpoints=checkpoints,
            record=record,
            progress=progress,
        )
        data = x, y, sample_weight
        fit = Fit(self._model, self._loss, self._stepper, self._state, data, settings)
        return fit.run(self._contents)

    def _contents(self) -> file.Contents:
        model = self._model._contents()
        progress, arrays = checkpoint.capture(self._stepper, self._state)
        section = checkpoint.section_text(to_json(self._loss), to_json(self.optimizer), progress)
        return file.Contents({**model.arrays, **arrays}, {**model.sections, TRAINER: section})

    def save(self, path: PathLike) -> None:
        """Write the model and the whole state of the run as one safetensors file.

        It appears whole or not at all. `Trainer.load` reads it, and so does `minidx.load`.
        """
        file.write(path, self._contents())

    @overload
    @staticmethod
    def load(
        path: PathLike, like: Layer[In, Out, G], *, backend: str = ..., threads: int | None = ...
    ) -> Trainer[In, Out, G]: ...
    @overload
    @staticmethod
    def load(
        path: PathLike,
        like: AnyLayer | None = ...,
        *,
        backend: str = ...,
        threads: int | None = ...,
    ) -> Trainer[Any, Any, Any]: ...
    @staticmethod
    def load(
        path: PathLike,
        like: AnyLayer | None = None,
        *,
        backend: str = "auto",
        threads: int | None = None,
    ) -> Trainer[Any, Any, Any]:
        """Read a checkpoint, or the latest in a folder. Loading never imports or runs code.

        With `like=net`, the file's layers and sizes must be that net's, and the result is typed.
        """
        path = checkpoint.latest(path)
        contents = file.read(path)
        if TRAINER not in contents.sections:
            raise CheckpointError(
                f"{path} holds a model but no trainer; read it with minidx.load, and make a new "
                "Trainer for it"
            )
        model = model_from(path, contents, like, backend, threads)
        with blaming(path):
            saved = parse_as(checkpoint.Section, contents.sections[TRAINER])
            loss = from_data(saved.loss, Loss, "loss")
            optimizer = from_data(saved.optimizer, Optimizer, "optimizer")
            trainer = Trainer(model, loss, optimizer, saved.progress.seed)
            trainer._state = checkpoint.resume(trainer._stepper, saved.progress, contents.arrays)
        return trainer

    def to(
        self, *, backend: str | None = None, dtype: DTypeLike | None = None
    ) -> Trainer[In, Out, G]:
        """A copy of the whole run, with `model.to(...)` as its model. This one stays as it is."""
        model = self._model.to(backend=backend, dtype=dtype)
        copy: Trainer[In, Out, G] = object.__new__(Trainer)
        copy.__setstate__((model, *self.__getstate__()[1:]))
        return copy

    def __getstate__(self) -> tuple[object, ...]:
        described = self._model, self._loss, self.optimizer
        return *described, *checkpoint.capture(self._stepper, self._state)

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        model, loss, optimizer, progress, arrays = saved
        Trainer.__init__(self, model, loss, optimizer, progress.seed)
        self._state = checkpoint.resume(self._stepper, progress, arrays)

    def __repr__(self) -> str:
        return f"<Trainer at step {self.steps}: {self._loss!r}, {self.optimizer!r}>"
