"""`Model`: a net with weights."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any, Generic, Literal, SupportsIndex, TypeAlias, cast, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidx.compiler import backends, tracer
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.precision import Precision
from minidx.compiler.storage import aligned_zeros
from minidx.config.rules import NUMBER, VALUE_SHAPE, WHOLE, Rule, is_whole, one_of, optional, plain
from minidx.errors import ConfigError
from minidx.files import PathLike
from minidx.functions.arguments import Arguments, Fed
from minidx.functions.traced import Call
from minidx.layers.base import AnyLayer, G, In, Layer, Out
from minidx.losses import Loss
from minidx.models import file, passes, saved
from minidx.models.derived import Derived
from minidx.models.engine import Engine
from minidx.models.statistics import lost_in_float32, set_unset_moments, with_standardized_targets
from minidx.models.stream import Stream
from minidx.models.summary import Summary
from minidx.models.traced import INPUT
from minidx.shapes import Array, FloatArray, NestedShape, Shape

Data: TypeAlias = ArrayLike | tuple["Data", ...]
"""An array, or a tuple of these where a net or a loss takes one."""

Net: TypeAlias = Callable[[Any], Any]
"""A net as a function of tensors."""

Tensors: TypeAlias = Tensor | tuple["Tensors", ...]

_Source: TypeAlias = Literal["input", "params"]
_Sample: TypeAlias = tuple[Array, Callable[[], object], Callable[[], Any]]

_tracing = tracer.active.get


class Model(Generic[In, Out, G]):
    """A net together with its weights. Call the model to run inference.

    Create a model with `net.build()` or `minidx.load(path)`, and train it with a `Trainer`.

    Every method that takes `x` accepts one sample of shape `input_shape`, or a batch of shape
    `(rows, *input_shape)`. If the net has several inputs, `x` is a tuple with one array for each.
    An array of another shape raises `ShapeError`. Inside a compiled function, the methods take and
    give tensors.
    """

    def __init__(self, engine: Engine, origin: tuple[methodcaller, object] | None = None) -> None:
        self._engine, self._params, self._origin = engine, cast(G, engine.params), origin
        self._forward = engine.function(passes.forward, passes.read_forward)
        self._loss_and_grads = engine.function(passes.loss_and_grads, passes.read_loss_and_grads)
        self._backprop = engine.function(passes.backprop, passes.read_backprop)
        # Bound calls for the fastest path: one sample of floats that needs no checks.
        self._idle: list[_Sample] = []
        needs_checks = engine.traced.index_inputs or engine.traced.inference.trace.moments
        self._unchecked_shape = None if needs_checks else self.input_shape

    @property
    def net(self) -> Layer[In, Out, G]:
        """The net (the layers, without weights) that the model was built from."""
        return cast("Layer[In, Out, G]", self._engine.traced.net)

    @property
    def params(self) -> G:
        """The parameters, as a gradient container that is nested like the net.

        The arrays are views, so changing them changes the model. Assigning to `params` copies the
        values in. Statistics, such as BatchNorm's running mean, are only in `state_dict()`.
        """
        return self._params

    @params.setter
    def params(self, values: G) -> None:
        self._params.assign(values)

    @property
    def backend(self) -> str:
        """The back end in use: `"native"`, `"numpy"` or `"cuda"`."""
        return self._engine.placement.backend.name

    @property
    def dtype(self) -> Precision:
        """The precision in use: `"float32"`, `"float64"` or `"bfloat16"`."""
        return self._engine.traced.precision

    @property
    def input_shape(self) -> Shape:
        """The shape of one input sample, or a tuple of shapes if the net has several inputs."""
        return self._engine.traced.input_shape

    @property
    def output_shape(self) -> Shape:
        """The shape of one sample's output, or a tuple of shapes if the net has several outputs."""
        return self._engine.traced.output_shape

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, x: Data, *, training: bool = ..., seed: int | None = ..., params: G | None = ...
    ) -> FloatArray: ...
    @overload
    def __call__(
        self, x: Tensors, *, training: bool = ..., seed: int | None = ..., params: G | None = ...
    ) -> Tensor: ...
    def __call__(
        self, x: Any, *, training: bool = False, seed: int | None = None, params: G | None = None
    ) -> Any:
        """Run the forward pass on one sample or on a batch.

        Args:
            x: One sample, or a batch of samples. NaN is allowed.
            training: Run in training mode, with dropout and batch statistics. The model is not
                changed, not even BatchNorm's running statistics.
            seed: The seed for dropout and noise in training mode. By default, each call draws
                different random numbers.
            params: A container to use in place of the model's own parameters.

        Returns:
            A newly allocated array, or a tuple of arrays if the net has several outputs. There is a
            batch axis only if `x` has one.
        """
        if (
            type(x) is np.ndarray
            and x.shape == self._unchecked_shape
            and x.dtype.char in "fd"
            and not training
            and params is None
            and not _tracing()
        ):
            try:
                buffer, run, results = sample = self._idle.pop()
            except IndexError:
                buffer, run, results = sample = self._bind_one_sample()
            buffer[...] = x
            run()
            output = results()
            self._idle.append(sample)
            return output
        keys = passes.keys_for(self._engine, seed, training) if training or seed else None
        return self._forward.call(x, bool(training), params, keys)

    def _bind_one_sample(self) -> _Sample:
        x = aligned_zeros((1, *self.input_shape), self._engine.dtype)
        traced = self._forward.traced((Fed(INPUT, self.input_shape, "float"), False, None, None))
        call = Call(traced, {INPUT: x}, 1, is_single=True)
        return x[0, ...], partial(call.run, 0, 1, 0), call.results

    @overload
    def loss_and_grads(  # type: ignore[overload-overlap]
        self,
        x: Data,
        y: Data,
        loss: Loss,
        *,
        sample_weight: ArrayLike | None = ...,
        seed: int | None = ...,
    ) -> tuple[float, G]: ...
    @overload
    def loss_and_grads(
        self,
        x: Tensors,
        y: Tensors,
        loss: Loss,
        *,
        sample_weight: Tensor | None = ...,
        seed: int | None = ...,
    ) -> tuple[Tensor, G]: ...
    def loss_and_grads(
        self, x: Any, y: Any, loss: Loss, *, sample_weight: Any = None, seed: int | None = None
    ) -> tuple[Any, G]:
        """Compute the mean loss of a batch and its gradients, in training mode.

        The model is not changed. Pass the gradients to `Trainer.apply` to update it.

        Args:
            x: One sample, or a batch of samples.
            y: The targets, in the form that `loss` expects.
            loss: A loss object, such as `MSE()`.
            sample_weight: A non-negative weight for each row. The loss is then the weighted mean.
            seed: The seed for dropout and noise. By default, each call draws different random
                numbers.

        Returns:
            The loss, and the gradients in a container with the same structure as `params`.

        Raises:
            DataError: The data contains NaN or infinity, or a target is out of range.
        """
        keys = passes.keys_for(self._engine, seed)
        value, _, grads = self._loss_and_grads.call(x, y, sample_weight, loss, keys)
        return value, grads

    @overload
    def backprop(  # type: ignore[overload-overlap]
        self, x: Data, output_grads: Data, *, training: bool = ..., seed: int | None = ...
    ) -> tuple[FloatArray, G]: ...
    @overload
    def backprop(
        self, x: Tensors, output_grads: Tensors, *, training: bool = ..., seed: int | None = ...
    ) -> tuple[Tensor, G]: ...
    def backprop(
        self, x: Any, output_grads: Any, *, training: bool = False, seed: int | None = None
    ) -> tuple[Any, G]:
        """Backpropagate a gradient from the output to the input and the parameters.

        This is the vector-Jacobian product: the gradient of `sum(model(x) * output_grads)`. Use it
        for a loss that you compute outside minidx. The model is not changed.

        Args:
            x: One sample, or a batch of samples.
            output_grads: The gradient with respect to the output, with the shape of `model(x)`.
            training: Run in training mode, with dropout and batch statistics.
            seed: The seed for dropout and noise. Pass the seed of the forward call to get the same
                dropout masks.

        Returns:
            The gradient with respect to `x`, and the gradients with respect to the parameters. The
            parameter gradients are summed over the rows, not averaged.
        """
        keys = passes.keys_for(self._engine, seed, training) if training or seed else None
        found: tuple[FloatArray, G] = self._backprop.call(x, output_grads, bool(training), keys)
        return found

    def update_statistics(self, x: Data, y: Data | None = None) -> None:
        """Update the model's statistics from data, without changing its parameters.

        Layers that take their statistics from data once, such as `Standardize`, get them from this
        call if they have none yet. BatchNorm's running statistics get one update, with all of `x`
        as the batch. `Trainer.fit` and `Trainer.step` do both themselves.

        Args:
            x: A batch of samples.
            y: The targets. Only `Unstandardize` needs them.
        """
        if _tracing():
            if self._engine.unset_statistic():
                tracer.refuse("the first update_statistics of a net with Standardize")
            return passes.update_statistics(self._engine, x, None)
        engine, rows = self._engine, self._engine.inputs(x)
        data = rows if y is None else with_standardized_targets(engine, rows, y)
        set_unset_moments(engine, lambda: [data])
        if engine.traced.training.trace.updates:
            arguments = Arguments.of(rows, [INPUT], passes.keys_for(engine, 0))
            engine.function(passes.update_statistics).run(arguments)

    def part(self, k: int) -> Model[Any, Any, Any]:
        """Return one top-level layer of the net as a model of its own.

        The result shares its parameters and statistics with this model, so training either changes
        both.

        Args:
            k: The index of the layer. A negative index counts from the end.
        """
        members = self.net._parts()
        if not is_whole(k) or not -len(members) <= k < len(members):
            count = f"members 0 to {len(members) - 1}" if members else "no members"
            raise ConfigError(f"there is no part {k!r}: this {type(self.net).__name__} has {count}")
        traced = self._engine.traced.member(*members[k])
        is_first = traced.input_shape == self.input_shape and k % len(members) == 0
        columns = self._engine.columns if is_first else None
        engine = replace(self._engine, traced=traced, columns=columns, attachments={})
        return Model(engine, (methodcaller("part", k), self))

    def derive(
        self, f: Callable[[Net, Any], Any], input: NestedShape | None = None
    ) -> Model[Any, Any, G]:
        """Return a model that computes a function of this net, such as one of its derivatives.

        The derived model shares this model's parameters and statistics. It can be called, trained,
        derived again and exported. It can't be saved: save this model instead.

        Args:
            f: A function `f(net, x)` of one sample, written with `minidx.ops`. It must call `net`
                at least once, and return a tensor or a tuple of tensors.
            input: The shape of `x`. The default is this model's `input_shape`.
        """
        Rule("a function f(net, x)", callable).check("f", f)
        optional(VALUE_SHAPE).check("input", input)
        engine = self._engine
        engine.check_statistics()
        shape = self.input_shape if input is None else cast(NestedShape, plain(input))
        traced = engine.traced.derived(Derived(self.net, f, shape), shape)
        columns = engine.columns if input is None else None
        engine = replace(engine, traced=traced, columns=columns, attachments={})
        return Model(engine, (methodcaller("derive", f, input), self))

    @overload
    def jacobian(self, x: Data, wrt: _Source = ...) -> FloatArray: ...  # type: ignore[overload-overlap]
    @overload
    def jacobian(self, x: Tensors, wrt: _Source = ...) -> Tensor: ...
    def jacobian(self, x: Any, wrt: _Source = "input") -> Any:
        """Compute the Jacobian of the output for each sample, in inference mode.

        Args:
            x: One sample, or a batch of samples.
            wrt: Differentiate with respect to the `"input"` or to the `"params"`.

        Returns:
            An array of shape `(rows, *output_shape, *input_shape)`. For the parameters, the shape
            is `(rows, *output_shape, params.size)`, in the order of `params.to_vector()`. One
            sample gives no `rows` axis. Several outputs give a tuple over the outputs, and several
            inputs give a tuple over the inputs inside that.
        """
        one_of("input", "params").check("wrt", wrt)
        return self._engine.function(passes.jacobian, passes.read_jacobian).call(x, wrt)

    def intermediates(
        self, x: Data, *, training: bool = False, seed: int | None = None
    ) -> dict[str, FloatArray]:
        """Return each layer's output, and each tensor that a layer named with `Scope.tap`.

        The keys are the prefixes of the state dict, such as `"1.inner"`, in the order of
        computation. A shared layer's second call ends in `"#2"`. Values in the step of a scan are
        left out. The arguments are those of a call of the model.
        """
        engine, keys = self._engine, passes.keys_for(self._engine, seed, training)
        function = engine.function(passes.intermediates, passes.read_forward)
        _, *values = function.call(x, training, None, keys)
        net = engine.traced.training if training else engine.traced.inference
        return dict(zip(net.named, values, strict=True))

    def stream(self) -> Stream[Any, Any]:
        """Return a `Stream`, which runs this net block by block on a signal of any length.

        Raises:
            ConfigError: The net can't be streamed. A layer looks ahead in time (a bidirectional
                layer) or has a state that grows (attention), or no layer works along time.
        """
        return Stream(self._engine, self)

    def summary(self) -> Summary:
        """Return a table of the layers, with their output shapes and parameter counts.

        The result is a string. A notebook displays it as an HTML table.
        """
        return Summary.of(self._engine.traced)

    def state_dict(self) -> dict[str, FloatArray]:
        """Return contiguous copies of all parameters and statistics, under PyTorch's names."""
        return self._engine.state_dict()

    def load_state_dict(self, d: Mapping[str, ArrayLike]) -> None:
        """Copy all parameters and statistics from a state dict into the model.

        If there is an error, the model is unchanged.

        Args:
            d: Arrays under the names of `state_dict()`. They are converted to the model's dtype.
                PyTorch's `num_batches_tracked` entries are ignored.

        Raises:
            ShapeError: A name is missing or unknown, or an array has the wrong shape.
            DataError: An array contains NaN or infinity.
        """
        self._engine.assign(saved.checked_state(self._engine.traced, self._engine.dtype, d))

    def save(self, path: PathLike) -> None:
        """Save the net and its weights as one safetensors file, which `minidx.load` reads.

        The write is atomic: a failure leaves any earlier file at `path` intact. A bfloat16 model
        saves its parameters rounded to bfloat16, which gives the same outputs. To save the
        optimizer's state too, use `Trainer.save`.

        Raises:
            CheckpointError: The file can't be written.
        """
        contents = saved.contents_of(self._engine)
        arrays = {**contents.arrays, **self._engine.rounded_parameters()}
        file.write(path, replace(contents, arrays=arrays))

    def to(
        self, *, backend: str | None = None, dtype: DTypeLike | None = None
    ) -> Model[In, Out, G]:
        """Return a copy of the model on another back end or in another precision.

        Unlike PyTorch's `to`, this never changes the model itself.

        Args:
            backend: `"auto"`, `"native"`, `"numpy"` or `"cuda"`. The default is this model's.
            dtype: `"float32"`, `"float64"` or `"bfloat16"`. The default is this model's.
        """
        engine = self._engine
        backend = engine.placement.asked if backend is None else backend
        dtype = self.dtype if dtype is None else dtype
        placement = backends.placement(dtype, backend, engine.placement.threads)
        copy = Engine.zeroed(self.net, placement, self.input_shape)
        copy.assign(saved.checked_state(copy.traced, copy.dtype, state := self.state_dict()))
        if copy.dtype != engine.dtype and (lost := lost_in_float32(engine.traced, state)):
            warnings.warn(lost, stacklevel=2)
        copy.columns, copy.attachments = engine.columns, dict(engine.attachments)
        return Model(copy)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # A part or a derived model is made again from its parent, so that they stay shared.
        if self._origin:
            return self._origin[0], self._origin[1:]
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> tuple[object, ...]:
        engine = self._engine
        placement = (self.dtype, engine.placement.asked, engine.placement.threads)
        described = (self.net, self.input_shape, placement)
        return (*described, self.state_dict(), engine.columns, dict(engine.attachments))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        net, input_shape, placement, arrays, columns, attachments = state
        engine = Engine.zeroed(net, backends.placement(*placement), input_shape)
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
    engine = Engine.zeroed(net, backends.placement(dtype, backend, threads), None)
    engine.initialise(seed, scale)
    return Model(engine)


def engine_of(model: Model[Any, Any, Any]) -> Engine:
    """The model's internals. Other packages use this, and never the private attribute."""
    if not isinstance(model, Model):
        raise ConfigError(
            f"this takes a model, not a {type(model).__name__}; net.build(), minidx.load(path) "
            "and trainer.model give one"
        )
    return model._engine
