"""A batch's mean loss: the one place where a loss meets a net's output."""

import warnings
from dataclasses import dataclass

from minidx import ops
from minidx.compiler import tracer
from minidx.compiler.graph.noise import Noise
from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.tensor import Tensor, Value, as_float
from minidx.errors import ConfigError, DataError, ShapeError
from minidx.layers.trace import Variable
from minidx.losses.base import Loss, Targets
from minidx.models.calling import as_tensors, call, without_unweighted_rows
from minidx.models.engine import Engine
from minidx.models.traced import INPUT, Pass
from minidx.shapes.nested import leaves, map_leaves, shape_of

TARGET, SAMPLE_WEIGHT = "y", "sample_weight"


def as_data(x: Tensor) -> Tensor:
    """`x` for each row, with no derivative, as if it had come in an array."""
    return ops.splat(ops.stop_gradient(x) if x.inputs and x.dtype == "float" else x)


def inputs_as_data(engine: Engine, x: object) -> Value:
    inputs = map_leaves(as_data, as_tensors(INPUT, engine.traced.input_shape, x))
    if (shape := shape_of(inputs)) != engine.traced.input_shape:
        raise ShapeError(
            f"x has shape {shape} in each row, but the net takes {engine.traced.input_shape}"
        )
    return inputs


@dataclass(frozen=True)
class Objective:
    """Unless the data `is_checked` before the call, the program checks the targets' and weights'
    ranges."""

    loss: Loss
    is_checked: bool = True

    def compared(
        self,
        engine: Engine,
        net: Pass,
        x: object,
        y: object,
        weight: Tensor | None,
        noise: Noise | None,
    ) -> tuple[Value, Value, list[Tensor]]:
        """The output and the target as the loss gets them, and NaN terms for invalid labels."""
        target, faults = self.loss._checked(engine.traced.output_shape, y)
        x, target = inputs_as_data(engine, x), map_leaves(as_data, target)
        if weight is not None:  # a row that doesn't count must not overflow
            x, target = (map_leaves(lambda a: _zero_unless(weight, a), v) for v in (x, target))
        return call(engine, net, x, noise=noise, weight=weight), target, faults

    def mean(
        self,
        engine: Engine,
        net: Pass,
        x: object,
        y: object,
        sample_weight: object,
        noise: Noise | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The batch's mean loss, and that mean's denominator."""
        weight = None
        if sample_weight is not None:
            (weight,) = leaves(as_tensors(SAMPLE_WEIGHT, (), sample_weight))
            weight = as_data(as_float(ops.reshape(weight, ())))
        output, target, faults = self.compared(engine, net, x, y, weight, noise)
        if not self.is_checked:
            _watch_ranges(self.loss._targets(engine.traced.output_shape), target, weight)
        rows, total = self.loss._by_row(output, target, weight)
        loss = ops.batch_mean(sum(faults, rows))
        if weight is not None:
            loss, total = without_unweighted_rows([loss, total], weight, leaves((output, target)))
        return loss, total


@tame()
def _zero_unless(weight: Tensor, x: Tensor) -> Tensor:
    return ops.where(weight, x, 0) if x.dtype == "float" else x


def _watch_ranges(allowed: Targets, target: Value, weight: Tensor | None) -> None:
    def require(is_bad: Tensor, message: str) -> None:
        count = ops.batch_sum(ops.sum(is_bad))
        watch = tracer.Watch(count, 0, 0, lambda n, _: DataError(message) if n else None)
        tracer.required("a loss").watches.append(watch)

    for forms, y in zip(leaves(allowed), leaves(target), strict=True):
        if y.dtype == "float" and forms[0].kind != "numbers":
            require((y < 0) + (y > 1 + 1e-6), "y has a target that is not from 0 to 1")
    if weight is not None:
        require(weight < 0, "sample_weight is negative in some row")
        require(ops.batch_sum(weight) <= 0, "sample_weight is zero in every row")


def trainable(net: Pass) -> list[Variable]:
    return [variable for variable in net.trace.parameters if not variable.frozen]


def check_loss(loss: object, net: Pass, stacklevel: int = 3) -> None:
    if isinstance(loss, type) and issubclass(loss, Loss):
        raise ConfigError(f"the loss is a class; call it: {loss.__name__}()")
    if not isinstance(loss, Loss):
        advice = "; decorate a function with @mx.loss_function" if callable(loss) else ""
        raise ConfigError(f"{loss!r} is not a loss{advice}")
    loss._targets(shape_of(net.output))  # raises if the output doesn't fit the loss
    for message in loss._mistakes(
        net.output, lambda y: [visit.layer._output_kind for visit in net.endings(y)]
    ):
        warnings.warn(message, stacklevel=stacklevel)
