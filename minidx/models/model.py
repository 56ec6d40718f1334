"""`Model`: a net with weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Literal, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidx.compiler.graph.program import Program
from minidx.compiler.graph.tensor import Value
from minidx.compiler.precision import Precision, bfloat16
from minidx.compiler.storage import aligned_zeros
from minidx.config import NUMBER, VALUE_SHAPE, WHOLE, Rule, is_whole, one_of, optional, plain
from minidx.errors import ConfigError
from minidx.files import PathLike
from minidx.layers.base import AnyLayer, G, In, Layer, Out
from minidx.layers.scope import PARAMS
from minidx.losses import Loss
from minidx.models import file, jacobians, objective, saved
from minidx.models.arrays import ArraySpec, user_arrays
from minidx.models.dataset import with_array_like
from minidx.models.derived import Derived
from minidx.models.engine import Engine, Placement
from minidx.models.objective import OUTPUT_GRADS
from minidx.models.staging import Call, Staging
from minidx.models.statistics import set_unset_moments
from minidx.models.stream import Stream
from minidx.models.summary import Summary
from minidx.models.traced import INPUT, OUTPUT, Pass
from minidx.shapes import Array, FloatArray, NestedShape, Shape, leaves, map_leaves

Data: TypeAlias = ArrayLike | tuple["Data", ...]
"""An array, or a tuple of these where a net or a loss takes one."""

Net: TypeAlias = Callable[[Any], Any]
"""A net as a function of tensors."""

# For larger batches, a copy would cost more than the checks and the binding that it saves.
_MOST_STAGED_BYTES = 1 << 17


def _copied(results: Any) -> FloatArray | Any:
    return tuple(map(_copied, results)) if type(results) is tuple else results.copy()


class Model(Generic[In, Out, G]):
    """A net with weights. `net.build()` and `minidx.load` make one."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._params = cast(G, engine.traced.tree(engine.arenas[PARAMS]))
        self._staging = Staging[Call](engine, _MOST_STAGED_BYTES)
        self._jacobians: dict[str, Value] = {}
        # One sample of floats that needs no checks has a still shorter path.
        self._idle: list[tuple[Array, Call]] = []
        needs_checks = engine.traced.index_inputs or engine.traced.inference.trace.moments
        self._unchecked_shape = None if needs_checks else self.input_shape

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
        """The shape of one sample, or a tuple of shapes if the net takes a tuple."""
        return self._engine.traced.input_shape

    @property
    def output_shape(self) -> Shape:
        """The shape of one sample's output."""
        return self._engine.traced.output_shape

    def __call__(self, x: Data, *, training: bool = False, seed: int | None = None) -> FloatArray:
        """The output for one sample or for a batch, as a fresh array or a tuple of them.

        `training=True` runs the training pass, with dropout, and changes nothing. `seed` fixes its
        random numbers.
        """
        if (
            type(x) is np.ndarray
            and x.shape == self._unchecked_shape
            and x.dtype.kind == "f"
            and not training
        ):
            try:
                buffer, call = sample = self._idle.pop()
            except IndexError:
                buffer, call = sample = self._bind_one_sample()
            buffer[...] = x
            call.run(0, 1, 0)
            output: FloatArray = (
                _copied(call.results) if type(call.results) is tuple else call.results.copy()
            )
            self._idle.append(sample)
            return output
        purpose = (OUTPUT, bool(training))
        if (stage := self._staging.familiar(purpose, (x,))) is None:
            engine, rows = self._engine, self._engine.inputs(x, finite=False)
            engine.check_statistics()
            compiled = engine.forward(self._pass(training).output)
            # Staging copies the output too.
            outputs = sum(math.prod(node.shape) for node in compiled.program.results.values())
            row_bytes = max(rows.row_bytes, outputs * engine.dtype.itemsize)
            is_large = len(rows) > 1 and len(rows) * row_bytes > _MOST_STAGED_BYTES
            is_long = len(rows) > engine.rows_a_call(compiled, rows)
            if not len(rows) or ((is_large or is_long) and not training):
                return cast(FloatArray, engine.predict(rows))
            bind = partial(Call, engine, compiled, rows, self.output_shape)
            stage = self._staging.checked(purpose, (x,), rows, bind, finite=False)
        stage.call(seed)
        output = _copied(stage.call.results)
        stage.idle.append(stage)
        return output

    def _pass(self, training: bool) -> Pass:
        return self._engine.traced.training if training else self._engine.traced.inference

    def _bind_one_sample(self) -> tuple[Array, Call]:
        engine, x = self._engine, aligned_zeros((1, *self.input_shape), self._engine.dtype)
        compiled, rows = engine.forward(engine.traced.inference.output), engine.inputs(x[0, ...])
        return x[0, ...], Call(engine, compiled, rows, self.output_shape, {INPUT: x})

    def loss_and_grads(
        self,
        x: Data,
        y: Data,
        loss: Loss,
        *,
        sample_weight: ArrayLike | None = None,
        seed: int | None = None,
    ) -> tuple[float, G]:
        """The batch's mean loss and its gradients, in training mode. Nothing changes.

        `seed` fixes the dropout masks.
        """
        engine, given = self._engine, (x, y, sample_weight)
        if not isinstance(loss, Loss) or (stage := self._staging.familiar(loss, given)) is None:
            objective.check_loss(loss, engine.traced.training)
            data = engine.dataset(loss, *given)
            engine.check_statistics()
            bind = partial(
                Call, engine, engine.gradient_pass(data.objective), data, None, has_grads=True
            )
            stage = self._staging.checked(loss, given, data, bind)
        stage.call(seed)
        found = stage.call.loss.item(0), stage.call.grads()
        stage.idle.append(stage)
        return found

    def backprop(
        self,
        x: Data,
        output_grads: Data,
        *,
        training: bool = False,
        seed: int | None = None,
    ) -> tuple[FloatArray, G]:
        """The gradients of `sum(model(x) * output_grads)`, for `x` and for the parameters."""
        engine, purpose, given = self._engine, (OUTPUT_GRADS, bool(training)), (x, output_grads)
        if (stage := self._staging.familiar(purpose, given)) is None:
            net, rows = self._pass(training), engine.inputs(x)
            incoming = user_arrays(OUTPUT_GRADS, net.output, output_grads).items()
            for (name, values), spec in zip(incoming, engine.signature.outputs, strict=True):
                rows = with_array_like(rows, replace(spec, name=name), values)
            engine.check_statistics()
            compiled = engine.compiled(purpose, lambda: objective.backprop_program(net))
            bind = partial(Call, engine, compiled, rows, self.input_shape, has_grads=True)
            stage = self._staging.checked(purpose, given, rows, bind)
        stage.call(seed)
        found = _copied(stage.call.results), stage.call.grads()
        stage.idle.append(stage)
        return found

    def update_statistics(self, x: Data, y: Data | None = None) -> None:
        """Set the statistics that are unset, and advance BatchNorm's by `x` as one batch."""
        engine, rows, net = self._engine, self._engine.inputs(x), self._pass(False)
        for visit, path in net.units if y is not None else ():
            name, values, member = objective.TARGET, cast(Any, y), cast(Any, net.output)
            for k in path:
                if (
                    member is not visit.output
                    and isinstance(values, tuple)
                    and len(values) == len(member)
                ):
                    name, values, member = f"{name}[{k}]", values[k], member[k]
            spec = ArraySpec.finite(name, leaves(visit.output)[0].shape, engine.dtype)
            rows = with_array_like(rows, spec, values)
        set_unset_moments(engine, lambda: [rows])
        if updates := engine.traced.training.trace.updates:
            compiled = engine.compiled("statistics", lambda: Program(writes=updates))
            engine.run_batch(compiled, rows.ready(), len(rows))

    def part(self, k: int) -> Model[Any, Any, Any]:
        """A model of member `k` that shares its parameters and statistics with this one."""
        members = self.net._parts()
        if not is_whole(k) or not -len(members) <= k < len(members):
            count = f"members 0 to {len(members) - 1}" if members else "no members"
            raise ConfigError(f"there is no part {k!r}: this {type(self.net).__name__} has {count}")
        traced = self._engine.traced.member(*members[k])
        is_first = traced.input_shape == self.input_shape and k % len(members) == 0
        columns = self._engine.columns if is_first else None
        return Model(replace(self._engine, traced=traced, columns=columns, attachments={}))

    def derive(
        self, f: Callable[[Net, Any], Any], input: NestedShape | None = None
    ) -> Model[Any, Any, G]:
        """A model of `f(net, x)`, written in `minidx.ops`, that shares this model's parameters and
        statistics. `input` is the shape of `x`, if that is not the net's input shape."""
        Rule("a function f(net, x)", callable).check("f", f)
        optional(VALUE_SHAPE).check("input", input)
        engine = self._engine
        engine.check_statistics()
        shape = self.input_shape if input is None else cast(NestedShape, plain(input))
        traced = engine.traced.derived(Derived(self.net, f, shape), shape)
        columns = engine.columns if input is None else None
        return Model(replace(engine, traced=traced, columns=columns, attachments={}))

    def jacobian(self, x: Data, wrt: Literal["input", "params"] = "input") -> FloatArray:
        """The derivatives of the output, in inference mode, with shape `(rows, *output, *input)`
        or, for the parameters, `(rows, *output, size)` in the order of `params.to_vector()`.

        One sample gives no `rows`. Tuples give a tuple over the outputs, of tuples over the inputs.
        """
        one_of("input", "params").check("wrt", wrt)
        engine, rows = self._engine, self._engine.inputs(x, finite=False)
        engine.check_statistics()
        if wrt not in self._jacobians:
            if wrt == "params" and not self.params.size:
                raise ConfigError("the net has no parameters")
            make = jacobians.by_input if wrt == "input" else jacobians.by_params
            self._jacobians[wrt] = make(engine.traced.inference)
        found = engine.predict(rows, self._jacobians[wrt])
        return cast(FloatArray, map_leaves(lambda a: a[0, ...], found) if rows.is_single else found)

    def stream(self) -> Stream[Any, Any]:
        """This net as a function of a signal of any length, which it takes block by block. No layer
        may look ahead in time."""
        return Stream(self._engine)

    def summary(self) -> Summary:
        """A table of the layers, with their output shapes and parameter counts."""
        return Summary.of(self._engine.traced)

    def state_dict(self) -> dict[str, FloatArray]:
        """Contiguous copies of the parameters and statistics, under PyTorch's names."""
        return self._engine.state_dict()

    def load_state_dict(self, d: Mapping[str, ArrayLike]) -> None:
        """Take every parameter and statistic from `d`, or, if anything doesn't fit, none."""
        self._engine.assign(saved.checked_state(self._engine.traced, self._engine.dtype, d))

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which `minidx.load` reads. It appears whole or not at all.

        A bfloat16 model's file holds the rounded parameters, which are all that its passes use.
        """
        contents, variables = saved.contents_of(self._engine), self._engine.traced.variables
        if self.dtype == "bfloat16":
            names = (name for name, variable in variables.items() if variable.place.arena == PARAMS)
            narrow = {name: contents.arrays[name].astype(bfloat16()) for name in names}
            contents = replace(contents, arrays={**contents.arrays, **narrow})
        file.write(path, contents)

    def to(
        self, *, backend: str | None = None, dtype: DTypeLike | None = None
    ) -> Model[In, Out, G]:
        """A copy on another back end, or in another precision. This model stays as it is."""
        engine = self._engine
        backend = engine.placement.backend if backend is None else backend
        placement = Placement(
            self.dtype if dtype is None else dtype, backend, engine.placement.threads
        )
        copy = Engine.zeroed(self.net, placement, self.input_shape)
        copy.assign(saved.checked_state(copy.traced, copy.dtype, self.state_dict()))
        copy.columns, copy.attachments = engine.columns, dict(engine.attachments)
        return Model(copy)

    def __getstate__(self) -> tuple[object, ...]:
        engine = self._engine
        placement = (self.dtype, engine.placement.backend, engine.placement.threads)
        described = (self.net, self.input_shape, placement)
        return (*described, self.state_dict(), engine.columns, dict(engine.attachments))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        net, input_shape, placement, arrays, columns, attachments = state
        placement = Placement(*placement) if isinstance(placement, tuple) else placement
        engine = Engine.zeroed(net, placement, input_shape)
        engine.columns, engine.attachments = columns, attachments
        engine.assign(arrays)
        Model.__init__(self, engine)

    def __repr__(self) -> str:
        return f"<Model of {self.net!r}, {self.dtype}, {self.backend}>"


def build(
    net: AnyLayer, seed: int, dtype: DTypeLike, backend: str, threads: int | None, scale: float
) -> Model[Any, Any, Any]:
    WHOLE.check("seed", seed)
    NUMBER.check("scale", scale)
    engine = Engine.zeroed(net, Placement(dtype, backend, threads), None)
    engine.initialise(seed, scale)
    return Model(engine)


def engine_of(model: Model[Any, Any, Any]) -> Engine:
    """The one way to a model's insides."""
    if not isinstance(model, Model):
        raise ConfigError(
            f"this takes a model, not a {type(model).__name__}; net.build(), minidx.load(path) "
            "and trainer.model give one"
        )
    return model._engine
