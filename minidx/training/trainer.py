"""`Trainer`: a model, a loss, an optimizer, and the state of their run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Generic, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidx.compiler import tracer
from minidx.compiler.graph.tensor import Tensor
from minidx.config.rules import NUMBER, WHOLE, Rule, instance_of, optional
from minidx.errors import CheckpointError, ConfigError, DataError
from minidx.files import PathLike
from minidx.functions.arguments import Arguments
from minidx.functions.function import Function
from minidx.functions.rows import Rows
from minidx.gradients import Gradients
from minidx.layers.base import AnyLayer, G, In, Layer, Out
from minidx.losses import Loss
from minidx.models import file, passes
from minidx.models.aliases import AnyModel
from minidx.models.dataset import dataset
from minidx.models.loading import TRAINER, blaming, model_from
from minidx.models.model import Data, Model, Tensors, engine_of
from minidx.models.objective import check_loss
from minidx.models.statistics import learn_from_first_data
from minidx.optimizers.base import Optimizer
from minidx.serialization.class_names import ClassFinder
from minidx.serialization.reading import from_data
from minidx.serialization.text import parse_as
from minidx.training.checkpoints import latest
from minidx.training.fit import Fit
from minidx.training.history import History
from minidx.training.loop import Hook
from minidx.training.model_run import ModelRun, Section, mean_of
from minidx.training.options import Checkpoints, EarlyStopping, Plateau, Recording
from minidx.training.progress import Progress
from minidx.training.sources import ArraySource, Chunk, Chunks, ChunkSource, checked_chunk
from minidx.training.stopping import StoppingPolicy
from minidx.training.upgrade import VERSION, with_first_units
from minidx.training.validation import HeldRows, Metric, Validation, split

_METRIC = optional(Rule("a function, such as minidx.metrics.accuracy", callable))
_EARLY_STOPPING, _PLATEAU = optional(instance_of(EarlyStopping)), optional(instance_of(Plateau))


def _read_step(run: ModelRun, x: object, y: object, weight: object) -> Arguments:
    data = dataset(run.engine, run.required_loss(), x, y, weight)
    learn_from_first_data(run.engine, lambda: [data], data.columns)
    return data.arguments()


def _read_apply(run: ModelRun, grads: object, loss: float | None) -> Arguments:
    own = passes.like_params(run.engine, grads)
    for leaf in own.leaves():
        if not (np.abs(leaf.array) <= np.finfo(run.engine.dtype).max).all():
            raise DataError(f"the gradients hold NaN or infinity at {list(leaf.path)}")
    return Arguments(Rows({}, {}), (own, None if loss is None else float(loss)))


class Trainer(Generic[In, Out, G]):
    """Trains a model in place, and keeps the optimizer's state between calls.

    `fit` trains for whole epochs, `step` makes one update from one batch, and `apply` makes one
    update from gradients that you computed. In a compiled function, `minimize` makes one update
    from any loss.

    Args:
        model: The model to train, from `net.build()` or `minidx.load`. It is not copied.
        loss: A loss object, such as `CrossEntropy()`. Only `fit` and `step` need one.
        optimizer: An optimizer, such as `Adam(1e-3)`.
        seed: The seed for shuffling, for dropout and for the validation split.
    """

    @overload
    def __init__(
        self, model: Model[In, Out, G], loss: Loss | None, optimizer: Optimizer, seed: int = 0
    ) -> None: ...
    @overload
    def __init__(
        self, model: Model[In, Out, G], *, optimizer: Optimizer, seed: int = 0
    ) -> None: ...
    @overload  # for a model that is one of several
    def __init__(
        self: Trainer[Any, Any, Any],
        model: AnyModel,
        loss: Loss | None,
        optimizer: Optimizer,
        seed: int = 0,
    ) -> None: ...
    @overload
    def __init__(
        self: Trainer[Any, Any, Any], model: AnyModel, *, optimizer: Optimizer, seed: int = 0
    ) -> None: ...
    def __init__(
        self, model: AnyModel, loss: Loss | None = None, optimizer: Any = None, seed: int = 0
    ) -> None:
        if not isinstance(model, Model):
            raise ConfigError(f"Trainer needs a model, not {model!r}; call net.build() first")
        if isinstance(loss, Optimizer):
            raise ConfigError(f"{loss!r} is not a loss; write Trainer(model, optimizer=...)")
        if loss is not None:
            check_loss(loss, engine_of(model).traced.training)
        instance_of(Optimizer).check("optimizer", optimizer)
        WHOLE.check("seed", seed)
        self._model: Model[In, Out, G] = model
        self._run = run = ModelRun(engine_of(model), loss, optimizer, int(seed))
        self._step = Function(run.step, functools.partial(_read_step, run))
        self._apply = Function(run.apply, functools.partial(_read_apply, run))
        self._hooks: list[Hook] = []

    @property
    def model(self) -> Model[In, Out, G]:
        """The model that is being trained."""
        return self._model

    @property
    def loss(self) -> Loss | Any:
        """The loss function, or `None`."""
        return self._run.loss

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer.

        To change the learning rate or another option, assign an optimizer of the same class. The
        existing state, such as Adam's moments, is kept. Any additional state starts at 0.
        """
        return self._run.rule.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        tracer.refuse("setting trainer.optimizer")
        if type(optimizer) is not type(self.optimizer):
            raise ConfigError(
                f"the optimizer must stay a {type(self.optimizer).__name__}, whose state is kept, "
                f"but this is {optimizer!r}; for another kind, make a new Trainer on the same model"
            )
        self._run.set_optimizer(optimizer)

    @property
    def steps(self) -> int:
        """The number of updates so far, over all calls."""
        tracer.refuse("trainer.steps or learning_rate")
        return self._run.progress.steps

    @property
    def epochs(self) -> int:
        """The number of completed epochs, over all calls of `fit`."""
        tracer.refuse("trainer.epochs")
        return self._run.progress.position.epoch

    @property
    def learning_rate(self) -> float | None:
        """The learning rate of the next step, or `None` if the optimizer has no `lr`.

        It includes the schedule, the warm-up (`soft_start`) and any reductions by `Plateau`.
        """
        return self._run.rate(self.steps)

    def minimize(self, loss: Tensor) -> Tensor:
        """Make one update that lowers the mean of `loss` over the rows, in a compiled function.

        It also stores the statistics, such as BatchNorm's, of the model's calls with
        `training=True` that the loss used.

        Args:
            loss: A tensor of one element, computed from the model's output or its parameters.

        Returns:
            That mean, before the update.
        """
        tracer.required("trainer.minimize")
        self._run.minimize(mean := mean_of("minimize needs a loss that is", loss))
        return mean

    @overload
    def step(self, x: Data, y: Data, *, sample_weight: ArrayLike | None = None) -> float: ...  # type: ignore[overload-overlap]
    @overload
    def step(self, x: Tensors, y: Tensors, *, sample_weight: Tensor | None = None) -> Tensor: ...
    def step(self, x: Any, y: Any, *, sample_weight: Any = None) -> Any:
        """Make one update from one batch.

        Args:
            x: One sample, or a batch of samples.
            y: The targets, in the form that the loss expects.
            sample_weight: A non-negative weight for each row. The loss is then the weighted mean.

        Returns:
            The mean loss of the batch before the update.

        Raises:
            DivergenceError: The step produced NaN or infinity. The step is undone.
        """
        return self._step.call(x, y, sample_weight)[0]

    def apply(self, grads: G, loss: float | Tensor | None = None) -> None:
        """Make one update from gradients that you computed or merged.

        Statistics, such as BatchNorm's, are not updated; `Model.update_statistics` does that.

        Args:
            grads: Gradients with the structure of `model.params`, as `Model.loss_and_grads` returns
                them.
            loss: The loss value that belongs to the gradients. Only optimizers that use the loss
                need it, such as `TrainParams`.

        Raises:
            DataError: The gradients contain NaN or infinity.
            DivergenceError: The update produced NaN or infinity. The update is undone.
        """
        if isinstance(grads, tuple) and not isinstance(grads, Gradients):
            raise ConfigError(
                "apply takes gradients, not a plain tuple: loss, grads = model.loss_and_grads(...)"
            )
        if loss is not None and not isinstance(loss, Tensor):
            NUMBER.check("loss", loss)
        self._apply.call(grads, loss)

    def fit(
        self,
        x: Data | Chunks,
        y: Data | None = None,
        *,
        epochs: int = 1,
        batch_size: int = 32,
        shuffle: bool = True,
        sample_weight: ArrayLike | None = None,
        validation: float | Chunk | HeldRows | None = None,
        metric: Metric | None = None,
        early_stopping: EarlyStopping | None = None,
        plateau: Plateau | None = None,
        on_epoch: Callable[[History], object] | None = None,
        checkpoints: Checkpoints | None = None,
        record: Recording | None = None,
        progress: bool | None = None,
    ) -> History:
        """Train the model for a number of epochs.

        A later call continues from where this one ends, with the same optimizer state and step
        count. Ctrl-C raises `KeyboardInterrupt` between two steps. The next call on the same data
        first finishes the interrupted epoch, which counts as one of its `epochs`.

        Args:
            x: The inputs, of shape `(rows, *input_shape)`, or a tuple of arrays if the net has
                several inputs. For data larger than memory, leave `y` out and pass chunks here: an
                iterable of `(x, y)` or `(x, y, sample_weight)`, or a function that returns such an
                iterable for each epoch.
            y: The targets, in the form that the loss expects.
            epochs: The number of passes over the data.
            batch_size: The number of rows in a step. Every row is used, so the last batch may be
                smaller.
            shuffle: Shuffle the rows in each epoch. Chunks are shuffled one at a time.
            sample_weight: A non-negative weight for each row. The loss is then the weighted mean.
            validation: The validation set, as `(x, y)` or `(x, y, sample_weight)`, or the fraction
                of the rows to hold out. For class labels, the split is stratified. Chunks can't be
                split by a fraction.
            metric: A function `metric(outputs, y)` that scores the validation set after each epoch,
                such as `minidx.metrics.accuracy`. Higher must be better, so negate an error.
            early_stopping: When to stop because the model no longer improves.
            plateau: When to reduce the learning rate.
            on_epoch: A callback that gets the `History` after each epoch. It stops the training by
                returning `True`.
            checkpoints: Where and how often to save checkpoints.
            record: Where and how often to log losses, gradient norms and weights.
            progress: Show a progress bar. By default, one is shown in a terminal or a notebook.

        Returns:
            The losses and the metric for each epoch of this call.

        Raises:
            ShapeError: `x` doesn't fit the net, or `y` doesn't fit the loss.
            DataError: The data contains NaN or infinity, or a target is out of range.
            DivergenceError: A step produced NaN or infinity. The model keeps the weights from
                before that step.
        """
        fit = Fit(epochs, batch_size, shuffle, on_epoch, checkpoints, record, progress)
        _METRIC.check("metric", metric)
        _EARLY_STOPPING.check("early_stopping", early_stopping)
        _PLATEAU.check("plateau", plateau)
        if metric is not None and validation is None:
            raise ConfigError("metric is measured on validation rows; pass validation=... too")
        run, loss, held = self._run, self._run.required_loss(), None
        source: ArraySource | ChunkSource
        if y is None:
            if not isinstance(validation, tuple | list | None):
                raise ConfigError("chunks can't be split by a fraction; pass validation=(x, y)")
            if sample_weight is not None:
                raise ConfigError(
                    "sample_weight can't be used with chunks; put the weights in each chunk, as "
                    "(x, y, sample_weight)"
                )
            source = ChunkSource(run, self._step, x, fit.epochs, fit.batch_size, shuffle)
            chunks, columns = source.for_statistics, source.columns
        else:
            data = dataset(run.engine, loss, x, y, sample_weight).with_small_arrays_ready()
            if not isinstance(validation, tuple | list | None):
                data, held = split(data, validation, run.progress.seed)
                fit.history.validation_rows = np.array(held.chosen)
            source = ArraySource(run, self._step, data.arguments(), fit.batch_size, shuffle)
            chunks, columns = [data].copy, data.columns
        if isinstance(validation, tuple | list):
            held = checked_chunk(run, validation, "validation", columns)
        watched = source.fingerprint if held is None else held.fingerprint()
        hooks = [
            *self._hooks,
            StoppingPolicy(run, early_stopping, plateau, watched, metric is not None),
        ]
        if held is not None:
            hooks.insert(0, Validation(run.engine, held, metric))
        return fit.run(
            run, source, hooks, lambda: learn_from_first_data(run.engine, chunks, columns)
        )

    def save(self, path: PathLike) -> None:
        """Save a checkpoint: the model, the loss, the optimizer, its state and the progress so far.

        The checkpoint is one safetensors file. `Trainer.load` resumes from it, and `minidx.load`
        reads only its model. The write is atomic: a failure leaves any earlier file at `path`
        intact.

        Raises:
            CheckpointError: The file can't be written.
        """
        with self._run.paused():
            contents = self._run.contents()
        file.write(path, contents)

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
        """Load a trainer from a checkpoint, to resume training.

        A checkpoint contains neither the data nor the arguments of `fit`, so pass those again.
        Loading never imports or runs code. If you use classes of your own, import their module
        first.

        Args:
            path: A checkpoint file, or a `Checkpoints` folder, from which the latest is loaded.
            like: The net that you expect. The file must have the same layers and sizes, and the
                type checker then knows the model's shapes.
            backend: `"auto"`, `"native"`, `"numpy"` or `"cuda"`.
            threads: The maximum number of threads to use.

        Raises:
            CheckpointError: The file is missing or damaged, or contains only a model.
            ShapeError: The saved net differs from `like`.
        """
        path = latest(path)
        contents = file.read(path)
        model = model_from(path, contents, like, backend, threads)
        if TRAINER not in contents.sections:
            raise CheckpointError(
                f"{path} holds a model but no trainer; read it with minidx.load, and make a new "
                "Trainer for it"
            )
        with blaming(path):
            saved = parse_as(Section, contents.sections[TRAINER])
            classes = ClassFinder(is_saved=True)
            loss = None if saved.loss is None else from_data(saved.loss, Loss, "loss", classes)
            if loss and saved.version < VERSION:
                loss = with_first_units(loss, engine_of(model).traced.training)
            optimizer = from_data(saved.optimizer, Optimizer, "optimizer", classes)
            trainer = Trainer(model, loss, optimizer, saved.progress.seed)
            trainer._run.resume(saved.progress, contents.arrays)
        return trainer

    def to(
        self, *, backend: str | None = None, dtype: DTypeLike | None = None
    ) -> Trainer[In, Out, G]:
        """Return a copy of the trainer on another back end or in another precision.

        The copy has its own model, optimizer state and progress. This trainer is not changed.

        Args:
            backend: `"auto"`, `"native"`, `"numpy"` or `"cuda"`. The default is the model's.
            dtype: `"float32"`, `"float64"` or `"bfloat16"`. The default is the model's.
        """
        model = self._model.to(backend=backend, dtype=dtype)
        copy: Trainer[In, Out, G] = object.__new__(Trainer)
        copy.__setstate__((model, *self.__getstate__()[1:]))
        return copy

    def __getstate__(self) -> tuple[object, ...]:
        with self._run.paused():
            progress, arrays = asdict(self._run.progress), self._run.arrays()
        return self._model, self.loss, self.optimizer, progress, arrays, VERSION

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        model, loss, optimizer, progress, arrays, *version = saved
        if not version:
            loss = with_first_units(loss, engine_of(model).traced.training)
        progress = Progress.from_dict(progress)
        Trainer.__init__(self, model, loss, optimizer, progress.seed)
        self._run.resume(progress, arrays)

    def __repr__(self) -> str:
        return (
            f"<Trainer at step {self._run.progress.steps}: {self._run.loss!r}, {self.optimizer!r}>"
        )


def run_of(trainer: Trainer[Any, Any, Any]) -> ModelRun:
    """The trainer's state, for a caller that uses `run_epochs` directly."""
    return trainer._run


def step_of(trainer: Trainer[Any, Any, Any]) -> Function:
    return trainer._step


def add_hook(trainer: Trainer[Any, Any, Any], hook: Hook) -> None:
    """Make every later `fit` of `trainer` call `hook`, before its own."""
    trainer._hooks.append(hook)
