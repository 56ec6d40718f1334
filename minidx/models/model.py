"""`Model`: a net with weights."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidx import backends, ops
from minidx.backends.base import Run
from minidx.config import NUMBER, WHOLE, is_whole, optional
from minidx.errors import ConfigError, DataError, ShapeError
from minidx.files import PathLike
from minidx.graph.derivatives import gradients
from minidx.graph.program import Program, feed
from minidx.graph.tensor import Tensor
from minidx.layers.base import AnyLayer, G, In, Layer, Out
from minidx.layers.scope import PARAMS
from minidx.losses import Loss
from minidx.models import file, objective, saved
from minidx.models.engine import Compiled, Engine
from minidx.models.objective import GRADS, Objective, grad_place
from minidx.models.rows import (
    INDEX,
    Field,
    Rows,
    as_batch,
    as_numbers,
    check_columns,
    training_rows,
)
from minidx.models.statistics import set_unset_moments
from minidx.models.summary import Summary
from minidx.models.traced import INPUT, OUTPUT, TracedNet
from minidx.precision import Precision, arithmetic, bfloat16, precision_of
from minidx.shapes import Array, FloatArray, Shape
from minidx.storage import aligned_zeros

_OUTPUT_GRADS, _INPUT_GRADS = "output_grads", "input_grads"


class _OneSample(NamedTuple):
    """Buffers that stay bound, so that a call on one sample is two copies and a native call."""

    input: Array
    output: Array
    run: Run


@dataclass(frozen=True)
class Placement:
    """Where and in what precision a model runs, as the user asked for it."""

    dtype: DTypeLike = "float32"
    backend: str = "auto"
    threads: int | None = None

    def engine(self, net: AnyLayer, input_shape: Shape | None = None) -> Engine:
        precision = precision_of(self.dtype)
        traced, backend = (
            TracedNet.of(net, input_shape, precision),
            backends.choose(self.backend, self.threads),
        )
        return Engine.zeroed(traced, arithmetic(precision), backend)


class Model(Generic[In, Out, G]):
    """A net with weights. `net.build()` and `minidx.load` make one."""

    def __init__(self, engine: Engine, placement: Placement) -> None:
        self._engine, self._placement = engine, placement
        self._params = cast(G, engine.traced.tree(engine.arenas[PARAMS]))
        self._columns: tuple[str, ...] | None = None
        # Further sections of the model file, such as how a table's columns are encoded.
        self._attachments: dict[str, str] = {}
        self._idle: list[_OneSample] = []
        needs_checks = engine.input.dtype == INDEX or engine.traced.inference.trace.moments
        self._unchecked_shape = None if needs_checks else engine.input.shape

    @property
    def net(self) -> Layer[In, Out, G]:
        """The description that the model was built from."""
        return cast("Layer[In, Out, G]", self._engine.traced.net)

    @property
    def params(self) -> G:
        """The parameters. They are live: changing them changes the model."""
        return self._params

    @params.setter
    def params(self, values: G) -> None:
        self._params.assign(values)

    @property
    def backend(self) -> str:
        """The name of the back end in use."""
        return self._engine.backend.name

    @property
    def dtype(self) -> Precision:
        """The name of the precision in use."""
        return self._engine.traced.precision

    @property
    def input_shape(self) -> Shape:
        """The shape of one sample."""
        return self._engine.input.shape

    @property
    def output_shape(self) -> Shape:
        """The shape of one sample's output."""
        return self._engine.traced.output_shape

    def __call__(self, x: ArrayLike) -> FloatArray:
        """The output for one sample or for a batch, in inference mode, as a fresh array."""
        if type(x) is not np.ndarray or x.shape != self._unchecked_shape or x.dtype.kind != "f":
            batch, is_single = self._checked_input(x)
            self._engine.check_statistics()
            if not is_single:
                return self._engine.predict(self._engine.traced.inference.output, batch)
            x = batch[0]
        try:
            sample = self._idle.pop()
        except IndexError:
            sample = self._bind_one_sample()
        buffer, output, run = sample
        buffer[...] = x
        run(0, 1, 0)
        output = output.copy()
        self._idle.append(sample)
        return output

    def _bind_one_sample(self) -> _OneSample:
        engine = self._engine
        compiled = engine.forward(engine.traced.inference.output)
        x = aligned_zeros((1, *self.input_shape), engine.input.dtype)
        output = aligned_zeros((1, *self.output_shape), engine.dtype)
        run = compiled.executable.bind({**engine.memory(compiled), INPUT: x, OUTPUT: output}, 1)
        return _OneSample(x[0, ...], output[0, ...], run)

    def _checked_input(self, x: object, *, finite: bool = False) -> tuple[Array, bool]:
        check_columns(self._columns, x)
        batch, is_single = as_batch(self._engine.input, x)
        if finite and not len(batch):
            raise DataError("x is empty")
        if len(batch) and (finite or self._engine.input.dtype == INDEX):
            self._engine.input.check(batch)
        return batch, is_single

    def _rows(self, x: object, y: object, loss: Loss, sample_weight: object) -> Rows:
        check_columns(self._columns, x)
        engine = self._engine
        data = (x, y, sample_weight)
        return training_rows(engine.input, self.output_shape, engine.dtype, loss, data)

    def _zero_grads(self) -> Array:
        return aligned_zeros(self._engine.arenas[PARAMS].shape, self._engine.dtype)

    def _gradient_pass(self, goal: Objective) -> Compiled:
        net = self._engine.traced.training
        return self._engine.compiled((GRADS, goal), lambda: objective.gradient_program(net, goal))

    def loss_and_grads(
        self,
        x: ArrayLike,
        y: ArrayLike,
        loss: Loss,
        *,
        sample_weight: ArrayLike | None = None,
        seed: int | None = None,
    ) -> tuple[float, G]:
        """The batch's mean loss and its gradients, in training mode. Nothing changes.

        `seed` fixes the dropout masks.
        """
        engine, net = self._engine, self._engine.traced.training
        objective.check_loss(loss, net)
        rows = self._rows(x, y, loss, sample_weight)
        engine.check_statistics()

        compiled, flat = self._gradient_pass(rows.objective), self._zero_grads()
        value, _ = engine.run_batch(compiled, {**rows.ready(), GRADS: flat}, _noise_seed(seed))
        return float(value), cast(G, engine.traced.tree(flat))

    def backprop(
        self,
        x: ArrayLike,
        output_grads: ArrayLike,
        *,
        training: bool = False,
        seed: int | None = None,
    ) -> tuple[FloatArray, G]:
        """The gradients of `sum(model(x) * output_grads)`, for `x` and for the parameters."""
        engine = self._engine
        net = engine.traced.training if training else engine.traced.inference
        batch, is_single = self._checked_input(x, finite=True)
        field = Field.finite(_OUTPUT_GRADS, self.output_shape, engine.dtype)
        incoming = _like_output(field, output_grads, len(batch), is_single)
        engine.check_statistics()

        def program() -> Program:
            variables = objective.trainable(net)
            sources: list[Tensor] = [net.input, *(variable.tensor for variable in variables)]
            first, *rest = gradients(net.output, feed(_OUTPUT_GRADS, field.shape), sources)
            writes = dict(zip(map(grad_place, variables), rest, strict=True))
            return Program({_INPUT_GRADS: ops.splat(first)}, writes)

        flat, input_grads = self._zero_grads(), np.empty(batch.shape, engine.dtype)
        arrays = {INPUT: engine.input.ready(batch), _OUTPUT_GRADS: field.ready(incoming)}
        compiled = engine.compiled((_INPUT_GRADS, bool(training)), program)
        arrays |= {GRADS: flat, _INPUT_GRADS: input_grads}
        engine.run_batch(compiled, arrays, _noise_seed(seed))
        return input_grads[0] if is_single else input_grads, cast(G, engine.traced.tree(flat))

    def update_statistics(self, x: ArrayLike, y: ArrayLike | None = None) -> None:
        """Set the statistics that are unset, and advance BatchNorm's by `x` as one batch."""
        engine, targets = self._engine, None
        batch, is_single = self._checked_input(x, finite=True)
        if y is not None and any(m.source is None for m in engine.traced.inference.trace.moments):
            field = Field.finite(objective.TARGET, self.output_shape, engine.dtype)
            targets = _like_output(field, y, len(batch), is_single)
        set_unset_moments(engine, batch, targets)
        if updates := engine.traced.training.trace.updates:
            compiled = engine.compiled("statistics", lambda: Program(writes=updates))
            engine.run_batch(compiled, {INPUT: engine.input.ready(batch)})

    def part(self, k: int) -> Model[Any, Any, Any]:
        """A model of member `k` that shares its parameters and statistics with this one."""
        members = self.net._parts()
        if not is_whole(k) or not -len(members) <= k < len(members):
            count = f"members 0 to {len(members) - 1}" if members else "no members"
            raise ConfigError(f"there is no part {k!r}: this {type(self.net).__name__} has {count}")
        traced = self._engine.traced.member(*members[k])
        part: Model[Any, Any, Any] = Model(replace(self._engine, traced=traced), self._placement)
        if traced.input_shape == self.input_shape and k % len(members) == 0:
            part._columns = self._columns
        return part

    def summary(self) -> Summary:
        """A table of the layers, with their output shapes and parameter counts."""
        return Summary.of(self._engine.traced)

    def state_dict(self) -> dict[str, FloatArray]:
        """Contiguous copies of the parameters and statistics, under PyTorch's names."""
        variables = self._engine.traced.variables
        return {name: np.array(self._engine.view(v), order="C") for name, v in variables.items()}

    def load_state_dict(self, d: Mapping[str, ArrayLike]) -> None:
        """Take every parameter and statistic from `d`, or, if anything doesn't fit, none."""
        arrays = saved.checked_state(self._engine.traced, self._engine.dtype, d)
        for name, variable in self._engine.traced.variables.items():
            self._engine.view(variable)[...] = arrays[name]

    def _contents(self) -> file.Contents:
        header = saved.Header(input_shape=self.input_shape, dtype=self.dtype, columns=self._columns)
        return file.Contents(self.state_dict(), header.sections(self.net) | self._attachments)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which `minidx.load` reads. It appears whole or not at all.

        A bfloat16 model's file holds the rounded parameters, which are all that its passes use.
        """
        contents, variables = self._contents(), self._engine.traced.variables
        if self.dtype == "bfloat16":
            names = (name for name, variable in variables.items() if variable.place.arena == PARAMS)
            narrow = {name: contents.arrays[name].astype(bfloat16()) for name in names}
            contents = replace(contents, arrays={**contents.arrays, **narrow})
        file.write(path, contents)

    def to(
        self, *, backend: str | None = None, dtype: DTypeLike | None = None
    ) -> Model[In, Out, G]:
        """A copy on another back end, or in another precision. This model stays as it is."""
        placement = Placement(
            self.dtype if dtype is None else dtype,
            self._placement.backend if backend is None else backend,
            self._placement.threads,
        )
        copy: Model[In, Out, G] = Model(placement.engine(self.net, self.input_shape), placement)
        copy.load_state_dict(self.state_dict())
        copy._columns, copy._attachments = self._columns, dict(self._attachments)
        return copy

    def __getstate__(self) -> tuple[object, ...]:
        described = (self.net, self.input_shape, self._placement)
        return (*described, self.state_dict(), self._columns, dict(self._attachments))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        net, input_shape, placement, arrays, columns, attachments = state
        Model.__init__(self, placement.engine(net, input_shape), placement)
        self._columns, self._attachments = columns, attachments
        for name, variable in self._engine.traced.variables.items():
            self._engine.view(variable)[...] = arrays[name]

    def __repr__(self) -> str:
        return f"<Model of {self.net!r}, {self.dtype}, {self.backend}>"


def _noise_seed(seed: int | None) -> int:
    optional(WHOLE).check("seed", seed)
    return secrets.randbits(32) if seed is None else seed


def _like_output(field: Field, values: object, rows: int, is_single: bool) -> Array:
    array = as_numbers(field.name, values)
    wanted = field.shape if is_single else (rows, *field.shape)
    if array.shape != wanted and (*array.shape, 1) != wanted:
        raise ShapeError(f"{field.name} has shape {array.shape}, but the output has {wanted}")
    array = array.reshape(rows, *field.shape)
    field.check(array)
    return array


def build(net: AnyLayer, seed: int, placement: Placement, scale: float) -> Model[Any, Any, Any]:
    WHOLE.check("seed", seed)
    NUMBER.check("scale", scale)
    engine = placement.engine(net)
    engine.initialise(seed, scale)
    return Model(engine, placement)
