"""The run config: one JSON file that describes a training run on a table."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Literal, Self

from minidx.config import field_types, new_option
from minidx.config.rules import COUNT, NUMBER, BelowOne, Count, Rule, Whole, optional
from minidx.errors import ConfigError, MinidxError
from minidx.files import PathLike, failing_to, write_file
from minidx.layers.base import AnyLayer
from minidx.losses import Loss
from minidx.models.traced import TracedNet
from minidx.optimizers.base import Optimizer
from minidx.serialization import limits
from minidx.serialization.fields import Section
from minidx.serialization.reading import FieldError, from_data
from minidx.serialization.text import parse
from minidx.serialization.writing import to_data
from minidx.shapes.nested import leaves
from minidx.tables.cells import name_key, tidy
from minidx.tables.dates import FEATURES, width_of
from minidx.tables.reader import DEFAULT_FORMAT, TableFormat
from minidx.tables.wording import counted, option
from minidx.training.upgrade import VERSION, with_first_units

_NAME = Rule("a column's name", lambda name: isinstance(name, str) and bool(name_key(name)))
_SIZE = Rule(
    f"a whole number from 1 to the limit of {limits.CATEGORIES:,} categories",
    lambda size: COUNT.accepts(size) and size <= limits.CATEGORIES,
)
_MEMBERS = Rule("a whole number from 1 to 100", lambda count: COUNT.accepts(count) and count <= 100)
_COLUMNS = Rule(
    "a list of one or more columns",
    lambda v: isinstance(v, tuple) and bool(v) and all(isinstance(c, Column) for c in v),
)


class Column(Section):
    """One column of a table, and how many of the net's inputs or outputs it becomes.

    Args:
        name: The column's name in the table's header.
        kind: "number", "category", "date", "datetime" or "time". A target must be a "number" or a
            "category".
        size: The number of values that the column becomes. A number or a time needs 1, a date 4 and
            a datetime 5. One more than that adds a missing-value flag, which is 1 where the cell is
            empty. A category column is one-hot encoded, so its size is the number of categories.
        match_case: Whether to keep apart categories that differ only in letter case, in character
            width or by a final full stop. By default they are merged.
        low: For a number as the target, the least value to predict.
        high: For a number as the target, the largest value to predict.
        log: For a positive, skewed target, whether the net learns its logarithm. The model still
            predicts its mean, in its own units.
    """

    name: Annotated[str, _NAME]
    kind: Literal["number", "category", "date", "datetime", "time"]
    size: Annotated[int, _SIZE] = 1
    match_case: bool = False
    low: Annotated[float | None, optional(NUMBER)] = new_option(default=None)
    high: Annotated[float | None, optional(NUMBER)] = new_option(default=None)
    log: bool = new_option(default=False)

    def _check(self) -> None:
        if self.low is not None and self.high is not None and self.low >= self.high:
            raise FieldError(f"low: it must be below high, {self.high}")
        least = width_of(self.kind)
        if self.kind != "category" and self.size not in (least, least + 1):
            raise FieldError(
                f"size: a {self.kind} has size {least}, or {least + 1} with a missing-value flag, "
                f"not {self.size}"
            )


def numeric_inputs(columns: tuple[Column, ...]) -> list[bool]:
    """For each of the inputs, whether it is a number, and not one-hot or a missing-value flag."""
    return [
        column.kind != "category" and index < width_of(column.kind)
        for column in columns
        for index in range(column.size)
    ]


class RunConfig(Section):
    """Everything about a training run on a table, except the data.

    `suggest` makes a config from a table. A config is immutable, so change one with
    `dataclasses.replace`.

    Args:
        columns: The input columns, in the order of the net's inputs.
        target: The column to predict: a "number" for regression, or a "category" for
            classification.
        net: The net. Its input size must be the sum of the columns' sizes, and its output size must
            be the target's size.
        loss: `CrossEntropy` for classification, or a loss such as `MSE` for regression.
        optimizer: The optimizer.
        epochs: The maximum number of passes over the training rows.
        batch_size: The number of rows in one update.
        validation: The fraction of the rows to hold out as a validation set, stratified by label.
            With 0, the scores are computed on the training rows, and `early_stopping` and `plateau`
            monitor the training loss.
        early_stopping: Stop after this many epochs without improvement in `monitor`, and restore
            the weights of the best epoch. `None` turns early stopping off.
        plateau: Halve the learning rate after this many epochs without improvement in `monitor`.
            `None` turns that off.
        monitor: The validation measure for `early_stopping` and `plateau`: "loss", or for
            classification "accuracy" or "brier" (the Brier score).
        seed: The seed for the split, the initial weights, shuffling and dropout.
        table: How the table is written.
        members: The number of nets to train, up to 100. Each holds out another fold of the rows,
            and the model is their average.
        split: What the scores are of. With "rows", copies of a row share a fold. With "random" they
            don't. With "group", rows with one value in the column `split_by` do. With "time", rows
            are scored by nets that know only earlier ones, by the dates or numbers in `split_by`.
        split_by: The name of a column, which need not be an input.
        weight: The name of a column of sample weights.
        calibrate_bias: Whether an ensemble's probabilities get a bias for each class, as well as a
            temperature.

    Raises:
        ConfigError: If a field is invalid, or if the columns, the net and the loss don't fit
            together.
    """

    columns: Annotated[tuple[Column, ...], _COLUMNS]
    target: Column
    net: AnyLayer
    loss: Loss
    optimizer: Optimizer
    epochs: Count = 100
    batch_size: Count = 32
    validation: BelowOne = 0.2
    early_stopping: Annotated[int | None, optional(COUNT)] = None
    plateau: Annotated[int | None, optional(COUNT)] = None
    monitor: Literal["loss", "accuracy", "brier"] = "loss"
    seed: Whole = 0
    table: TableFormat = DEFAULT_FORMAT
    members: Annotated[int, _MEMBERS] = new_option(default=1)
    split: Literal["rows", "random", "group", "time"] = new_option(default="rows")
    split_by: Annotated[str | None, optional(_NAME)] = new_option(default=None)
    weight: Annotated[str | None, optional(_NAME)] = new_option(default=None)
    calibrate_bias: bool = new_option(default=True)

    def _check(self) -> None:
        if errors := [*self._column_errors(), *self._net_errors(), *self._loss_errors()]:
            raise FieldError("\n".join(errors))

    def _column_errors(self) -> Iterator[str]:
        seen = {tidy(self.target.name): "the target"}
        for index, column in enumerate(self.columns):
            if (key := tidy(column.name)) in seen:
                yield f"columns[{index}].name: {column.name!r} is already {seen[key]}"
            seen.setdefault(key, f"columns[{index}]")
            if (column.low, column.high, column.log) != (None, None, False):
                yield f"columns[{index}]: low, high and log are only for the target"
        if (self.split_by is None) == (self.split in ("group", "time")):
            yield 'split_by: it names a column if, and only if, split is "group" or "time"'
        if self.weight is not None and tidy(self.weight) == tidy(self.target.name):
            yield "weight: it can't be the target"
        if self.target.kind in FEATURES:
            yield 'target.kind: a target is a "number" or a "category"'
        if self.target.kind == "number" and self.target.size != 1:
            yield f"target.size: a number has size 1, not {self.target.size}"
        if self.target.kind == "category" and self.target.size < 2:
            yield "target.size: state the number of labels, which must be 2 or more"

    def _net_errors(self) -> Iterator[str]:
        width = sum(column.size for column in self.columns)
        try:
            limits.check_net(self.net)
            traced = TracedNet.of(self.net)
        except MinidxError as error:
            yield f"net: {error}"
            return
        size = self.members * sum(math.prod(v.tensor.shape) for v in traced.variables.values())
        if size > limits.PARAMETERS:
            yield f"members: their {size:,} parameters exceed the limit of {limits.PARAMETERS:,}"
        if traced.index_inputs:
            yield "net: it takes sparse indices, but a table gives numbers; start with Linear"
        if traced.input_shape != (width,):
            yield (
                f"net: it takes shape {traced.input_shape}, but the columns' sizes add up to "
                f"{width}; give its first layers {counted(width, 'input')}, or run "
                f"{option('init')} again with {option('ignore')} or {option('category')} for the "
                "column that you changed"
            )
        if traced.output_shape != (self.target.size,):
            yield (
                f"net: it gives shape {traced.output_shape}, but the target has size "
                f"{self.target.size}; give its last layers {counted(self.target.size, 'output')}"
            )
        scales_targets = any(visit.target_moments for visit in traced.inference.trace.visits)
        if scales_targets and self.target.kind == "category":
            yield "net: Unstandardize is for regression, but the target is a category; remove it"

    def _loss_errors(self) -> Iterator[str]:
        try:
            forms = leaves(self.loss._targets((self.target.size,)))[0]
        except MinidxError as error:
            yield f"loss: the target needs one output of size {self.target.size}, but {error}"
            return
        takes_labels = any(form.classes for form in forms)
        if takes_labels and self.target.kind == "number":
            name = type(self.loss).__name__
            yield f"loss: {name} needs a category as the target; for a number use MSE"
        if not takes_labels and self.target.kind == "category":
            yield f"loss: a category as the target needs CrossEntropy, not {self.loss!r}"
        if self.monitor != "loss" and self.target.kind == "number":
            yield f'monitor: "{self.monitor}" is for classification; for a number use "loss"'

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a config from a JSON file.

        Raises:
            ConfigError: If the file can't be read or is invalid. The message has one line for each
                error, with its JSON path.
        """
        with config_file(path) as data:
            return cls._from_json(data)

    @classmethod
    def _from_json(cls, data: object) -> Self:
        version = data.pop("version", 1) if isinstance(data, dict) else VERSION
        if version not in (1, VERSION):
            raise ConfigError(f"$.version: this minidx reads up to {VERSION}, not {version!r}")
        config = from_data(data, cls)
        return config if version == VERSION else config._as_in_first_version()

    def _as_in_first_version(self) -> Self:
        """As it trained then: with the loss in other units, a plain split and no bias."""
        loss = with_first_units(self.loss, TracedNet.of(self.net).training)
        split = "random" if self.split == "rows" else self.split
        return replace(self, loss=loss, split=split, calibrate_bias=False)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "version": VERSION}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if vars(self).pop("version", None) is None:
            vars(self).update(vars(self._as_in_first_version()))

    def save(self, path: PathLike) -> None:
        """Write the config as a JSON file, with one line for each column and each layer."""
        data = {
            name: to_data(getattr(self, name), defaults=False) for name in field_types(RunConfig)
        }
        data["version"] = VERSION
        write_file(path, f"{_laid_out(data)}\n".encode(), ConfigError)


def _laid_out(data: object, indent: str = "") -> str:
    """JSON with each object on a line of its own, unless it holds a list of further objects."""
    flat, inner = json.dumps(data, ensure_ascii=False), indent + "  "
    if "[{" in flat and isinstance(data, dict):
        lines = [f"{inner}{json.dumps(name)}: {_laid_out(v, inner)}" for name, v in data.items()]
    elif "[{" in flat and isinstance(data, list):
        lines = [inner + _laid_out(member, inner) for member in data]
    else:
        return flat
    return "\n".join([flat[0], ",\n".join(lines), indent + flat[-1]])


@contextmanager
def config_file(path: PathLike) -> Iterator[object]:
    """The parsed JSON of a file. Errors in the block get the file's name on each line."""
    with failing_to(f"read {path}", ConfigError), open(path, "rb") as file:
        text = file.read(limits.CONFIG_BYTES + 1)
    try:
        yield parse(text)
    except MinidxError as error:
        lines = (f"{path}: {line}" for line in str(error).splitlines())
        raise ConfigError("\n".join(lines)) from None
