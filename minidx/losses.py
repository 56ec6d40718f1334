"""Losses. Each gives one value a row; the trainer takes their (weighted) mean."""

import types
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Annotated, TypeAlias, overload

from minidx import ops
from minidx.config import NON_NEGATIVE, SHAPE, Config, Fraction, Positive, Rule, optional
from minidx.errors import ConfigError, ShapeError
from minidx.ops import Tensor
from minidx.shapes import Shape

_WEIGHTS = Rule(
    "a number of 0 or more, a sequence of them, or None",
    lambda v: v is None or all(map(NON_NEGATIVE.accepts, v if isinstance(v, tuple) and v else [v])),
)
_Weights: TypeAlias = Annotated[float | tuple[float, ...] | list[float] | None, _WEIGHTS]


class Loss(Config, abstract=True):
    """The base of losses. Subclass it for a loss with options, or see `loss_function`."""

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        """The loss of one row. A result with axes is averaged over them."""
        raise ConfigError(f"{type(self).__name__} must define forward(self, output, target)")

    def target_shape(self, output_shape: Shape) -> Shape:
        """The shape of one row's target; by default the output's."""
        return output_shape

    def _row_weight(self, output: Tensor, target: Tensor) -> Tensor | None:
        """What a row adds to the mean's denominator, where that is not 1."""
        return None

    def _target_range(self) -> tuple[float, float] | None:
        return None

    def _weights(self, name: str, output: Tensor, axis: int = -1) -> Tensor | float:
        """The option `name`, which holds one number, or one for each place on `axis`."""
        values = getattr(self, name)
        if not isinstance(values, tuple):
            return 1.0 if values is None else float(values)
        if len(values) not in (1, (output.shape or (1,))[axis]):
            raise ShapeError(
                f"{type(self).__name__} has {len(values)} values in {name}, "
                f"but the net's output has shape {output.shape}"
            )
        return ops.constant(values)


class MSE(Loss):
    """The mean squared error."""

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target) ** 2


class L1(Loss):
    """The mean absolute error."""

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return abs(output - target)


class Huber(Loss):
    """Half the squared error up to `delta`, and linear beyond it."""

    delta: Positive = 1.0

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        error = abs(output - target)
        inside = ops.minimum(error, self.delta)
        return inside * (error - 0.5 * inside)


class Quantile(Loss):
    """The pinball loss, which is least where the output is the targets' quantile `q`."""

    q: Fraction

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return self.q * ops.relu(target - output) + (1 - self.q) * ops.relu(output - target)


class _Binary(Loss, abstract=True):
    weight: _Weights = None

    def _target_range(self) -> tuple[float, float]:
        return 0, 1


class BCE(_Binary):
    """Binary cross-entropy on probabilities. `weight` scales each output's term.

    As in PyTorch, logarithms stop at -100 and the gradient's denominator at 1e-12.
    """

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        p = ops.stop_gradient(output)
        log_p, log_not_p = ops.maximum(ops.log(p), -100), ops.maximum(ops.log1p(-p), -100)
        value = -(target * log_p + (1 - target) * log_not_p)
        # `output - p` is zero with derivative 1, so it gives the value a slope that stays finite.
        slope = (p - target) / ops.maximum(p * (1 - p), 1e-12)
        return (value + slope * (output - p)) * self._weights("weight", output)


class BCEWithLogits(_Binary):
    """`BCE` of the sigmoid of the output, computed stably. `pos_weight` scales positive targets."""

    _: KW_ONLY
    pos_weight: _Weights = None

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        positive = target * self._weights("pos_weight", output) * ops.softplus(-output)
        return (positive + (1 - target) * ops.softplus(output)) * self._weights("weight", output)


def _reversed_axes(x: Tensor) -> Tensor:
    return ops.transpose(x) if len(x.shape) > 1 else x


class CrossEntropy(Loss):
    """Cross-entropy on logits, so the net must not end in `Softmax`.

    Targets are integer labels or distributions. Classes lie on the sample's first axis, as in
    PyTorch, and `weight` has one number for each.
    """

    weight: _Weights = None

    def _target_range(self) -> tuple[float, float]:
        return 0, 1

    def _weighted_distribution(self, output: Tensor, target: Tensor) -> Tensor:
        """The targets times their class weights, with the classes last."""
        target = _reversed_axes(target)
        if target.is_index:
            target = ops.one_hot(target, output.shape[0])
        return target * self._weights("weight", output, axis=0)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        log_p = ops.log_softmax(_reversed_axes(output))
        return -ops.sum(self._weighted_distribution(output, target) * log_p, -1)

    def _row_weight(self, output: Tensor, target: Tensor) -> Tensor | None:
        if self.weight is None or not target.is_index:
            return None
        return ops.mean(ops.sum(self._weighted_distribution(output, target), -1))


class CosineDistance(Loss):
    """1 less the cosine of the angle between output and target, along the last axis."""

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        # The 1e-12 is that of PyTorch's CosineEmbeddingLoss; it keeps a zero vector finite.
        a, b = (ops.sqrt(ops.sum(v * v, -1) + 1e-12) for v in (output, target))
        return 1 - ops.sum(output * target, -1) / (a * b)


_Function: TypeAlias = Callable[[Tensor, Tensor], Tensor]


@overload
def loss_function(function: _Function, /) -> Loss: ...
@overload
def loss_function(*, target_shape: Shape) -> Callable[[_Function], Loss]: ...
def loss_function(
    function: _Function | None = None, /, *, target_shape: Shape | None = None
) -> Loss | Callable[[_Function], Loss]:
    """Decorate `function(output, target)` to make it a loss, named in JSON as the function is.

    Give `target_shape` if a row's target is not shaped like its output.
    """

    optional(SHAPE).check("target_shape", target_shape)

    def make(function: _Function) -> Loss:
        members: dict[str, object] = {
            "__module__": function.__module__,
            "__qualname__": function.__qualname__,
            "__doc__": function.__doc__,
            "__repr__": lambda self: function.__name__,
            "forward": staticmethod(function),
            # The function's name is bound to the instance, so pickle must find that, not a class.
            "__reduce__": lambda self: function.__qualname__,
        }
        if target_shape is not None:
            members["target_shape"] = lambda self, output_shape: tuple(target_shape)
        loss: Loss = types.new_class(
            function.__name__, (Loss,), {}, lambda ns: ns.update(members)
        )()
        return loss

    return make if function is None else make(function)
