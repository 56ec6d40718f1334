"""One call of `fit`: its checks, and its loop over epochs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minidx.config import COUNT, FLAG, WHOLE, Rule, instance_of, optional
from minidx.errors import ConfigError
from minidx.losses import Loss
from minidx.models.file import Contents
from minidx.models.model import Model
from minidx.models.rows import column_names
from minidx.shapes import Array, ceil_div
from minidx.training.checkpoint import Saver
from minidx.training.data import Chunk, Selection, Stream, adopt, checked_chunk
from minidx.training.epochs import Epochs
from minidx.training.options import (
    INSIDE_0_1,
    NO_LIMIT,
    Checkpoints,
    EarlyStopping,
    Plateau,
    Recording,
)
from minidx.training.progress import Bar, is_watched
from minidx.training.recorder import Recorder
from minidx.training.state import Position, RunState
from minidx.training.stepper import Stepper
from minidx.training.stopping import Referee, check_rules
from minidx.training.validation import Metric, Validation, split

_OPTIONS = {
    "metric": optional(Rule("a function, such as minidx.metrics.accuracy", callable)),
    "early_stopping": optional(instance_of(EarlyStopping)),
    "plateau": optional(instance_of(Plateau)),
    "on_epoch": optional(Rule("a function of the history", callable)),
    "checkpoints": optional(instance_of(Checkpoints)),
    "record": optional(instance_of(Recording)),
    "progress": optional(FLAG),
}
_FRACTION = Rule(f"{INSIDE_0_1.wants}, (x, y) or (x, y, sample_weight)", INSIDE_0_1.accepts)


@dataclass
class History:
    """What one call of `fit` saw. The lists have a value for each epoch, if it was measured.

    `loss` is the mean over the epoch's rows, each as it was trained on. `validation_loss` and
    `metric` are those of the weights at the epoch's end. With early stopping, `best_epoch` is the
    index of the best in these lists; it is `None` if the best came before a resume.
    `validation_rows` lists the rows that a validation fraction held out.
    """

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    metric: list[float] = field(default_factory=list)
    best_epoch: int | None = None
    stopped_early: bool = False
    validation_rows: Array | None = field(default=None, repr=False, compare=False)


@dataclass
class Settings:
    """The keyword arguments of `fit`."""

    epochs: int
    batch_size: int
    shuffle: bool
    validation: float | Chunk | None
    metric: Metric | None
    early_stopping: EarlyStopping | None
    plateau: Plateau | None
    on_epoch: Callable[[History], object] | None
    checkpoints: Checkpoints | None
    record: Recording | None
    progress: bool | None

    def __post_init__(self) -> None:
        WHOLE.check("epochs", self.epochs)
        COUNT.check("batch_size", self.batch_size)
        FLAG.check("shuffle", self.shuffle)
        for name, rule in _OPTIONS.items():
            if (value := getattr(self, name)) is not None:
                rule.check(name, value)
        self.epochs, self.batch_size = int(self.epochs), int(self.batch_size)
        self.fraction = None
        if self.validation is None:
            if self.metric is not None:
                raise ConfigError("metric is measured on validation rows; pass validation=... too")
        elif not isinstance(self.validation, tuple | list):
            if np.ndim(self.validation):
                raise ConfigError(f"validation must be {_FRACTION.wants}, not one array")
            _FRACTION.check("validation", self.validation)
            self.fraction = float(self.validation)


class _Arrays(NamedTuple):
    selection: Selection
    epochs: Epochs
    fingerprint: int


class Fit:
    """Everything is checked when this is made, and nothing changes before `run`."""

    def __init__(
        self,
        model: Model[Any, Any, Any],
        loss: Loss,
        stepper: Stepper,
        state: RunState,
        data: tuple[object, object, object],
        settings: Settings,
    ) -> None:
        check_rules(stepper, settings.early_stopping, settings.plateau, bool(settings.metric))
        self._model, self._stepper, self._state, self._settings = model, stepper, state, settings
        self._history = History()
        self._saver: Saver | None = None
        self._recorder: Recorder | None = None
        self._bar: Bar | None = None
        held = self._take_data(loss, *data)
        if isinstance(settings.validation, tuple | list):
            held = Selection(
                checked_chunk(model, loss, settings.validation, "validation", self._columns)
            )
        self._validation = None if held is None else Validation(stepper, held, settings.metric)

    def _take_data(self, loss: Loss, x: object, y: object, weights: object) -> Selection | None:
        """Gives the rows that a validation fraction holds out."""
        settings, held = self._settings, None
        self._data: Stream | _Arrays
        if y is None:
            if settings.fraction is not None:
                raise ConfigError("chunks can't be split by a fraction; pass validation=(x, y)")
            if weights is not None:
                raise ConfigError("chunks bring their own weights, as (x, y, sample_weight)")
            self._data = Stream(self._model, loss, x, settings.epochs)
            self._columns = self._data.columns
            return None
        training = Selection(self._model._rows(x, y, loss, weights).with_small_arrays_ready())
        if settings.fraction is not None:
            training, held = split(training.rows, settings.fraction, self._stepper.seed)
            self._history.validation_rows = np.array(held.chosen)
        self._data = _Arrays(training, self._epochs_on(training), training.fingerprint())
        self._columns = column_names(x)
        return held

    def _epochs_on(self, data: Selection) -> Epochs:
        size, shuffle = self._settings.batch_size, self._settings.shuffle
        return Epochs(self._stepper, data.rows, size, shuffle, data.chosen)

    def _for_statistics(self) -> Iterable[Selection]:
        data = self._data
        return data.for_statistics() if isinstance(data, Stream) else [data.selection]

    def run(self, checkpoint: Callable[[], Contents]) -> History:
        settings = self._settings
        with ExitStack() as resources:
            if settings.checkpoints is not None:
                self._saver = Saver(settings.checkpoints, self._stepper, checkpoint)
            if settings.record is not None:
                self._recorder = Recorder(settings.record, self._model, self._stepper, self._state)
                resources.callback(self._recorder.close)
            adopt(self._model, self._columns, self._for_statistics)
            if is_watched() if settings.progress is None else settings.progress:
                self._bar = Bar(self._state.position.epoch, settings.epochs, self._total_steps())
                resources.callback(self._bar.close)
            try:
                self._loop()
            except KeyboardInterrupt:
                if self._saver:
                    self._saver.save()
                raise
        return self._history

    def _total_steps(self) -> int | None:
        if isinstance(self._data, Stream):
            return None
        (data, _, fingerprint), size = self._data, self._settings.batch_size
        first = ceil_div(data.length - self._place_in(data.length, fingerprint).row, size)
        return max(0, first + (self._settings.epochs - 1) * ceil_div(data.length, size))

    def _watched_rows(self) -> int | None:
        if self._validation:
            return self._validation.fingerprint
        return None if isinstance(self._data, Stream) else self._data.fingerprint

    def _loop(self) -> None:
        settings, history, first = self._settings, self._history, self._state.position.epoch
        rules = settings.early_stopping, settings.plateau
        referee = Referee(self._stepper, self._state, *rules, self._watched_rows())
        if self._recorder:
            self._recorder.start()
        history.stopped_early = referee.calls_a_stop
        with self._stepper.residence.held():
            while len(history.loss) < settings.epochs and not history.stopped_early:
                self._train_epoch()
                self._end_epoch(referee)
                best = self._state.stopping.best_epoch
                history.best_epoch = None if best is None or best < first else best - first
                history.stopped_early = self._is_called_off() or referee.calls_a_stop
        referee.finish()
        if self._recorder:
            self._recorder.snapshot()
        if self._saver:
            self._saver.save()

    def _is_called_off(self) -> bool:
        if self._settings.on_epoch is None:
            return False
        with self._stepper.residence.lent():
            answer = self._settings.on_epoch(self._history)
        return answer is True or answer is np.True_

    def _place_in(self, rows: int, fingerprint: int) -> Position:
        """Where the run stands if it was left in the middle of this data; else its start."""
        position, fingerprint = self._state.position, 2 * fingerprint + self._settings.shuffle
        if position.rows == rows and position.fingerprint == fingerprint:
            return position
        return Position(position.epoch, rows=rows, fingerprint=int(fingerprint))

    def _chunks(self, stream: Stream) -> Iterator[Selection]:
        """The user's code makes each chunk, and may use the weights, as self-play does."""
        chunks = iter(stream)
        while True:
            with self._stepper.residence.lent():
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    def _train_epoch(self) -> None:
        if not isinstance(self._data, Stream):
            data, epochs, fingerprint = self._data
            self._state.position = self._place_in(data.length, fingerprint)
            self._train(epochs)
            return
        for index, chunk in enumerate(self._chunks(self._data)):
            if not index:
                self._state.position = self._place_in(chunk.length, chunk.fingerprint())
            position = self._state.position
            if index == position.chunk:
                self._train(self._epochs_on(chunk))
                position.chunk, position.row = index + 1, 0

    def _train(self, epochs: Epochs) -> None:
        position, saver, recorder = self._state.position, self._saver, self._recorder
        epochs.arrange(position)
        while position.row < epochs.length:
            # Saving before steps, not after, lets an epoch that has just ended count as ended.
            most = saver.save_if_due() if saver else NO_LIMIT
            if recorder:
                most = min(most, recorder.before_steps(epochs))
            reported = epochs.advance(position, most)
            if recorder:
                recorder.after_steps(reported)
            if self._bar:
                self._bar.advance(len(reported), position.epoch, position.mean_loss)

    def _end_epoch(self, referee: Referee) -> None:
        history, loss = self._history, self._state.position.mean_loss
        held_loss, metric = self._validation.measure() if self._validation else (None, None)
        referee.end_epoch(loss if held_loss is None else held_loss, metric)
        history.loss.append(loss)
        if held_loss is not None:
            history.validation_loss.append(held_loss)
        if metric is not None:
            history.metric.append(metric)
        for observer in (self._recorder, self._bar):
            if observer:
                observer.epoch(loss, held_loss, metric)
