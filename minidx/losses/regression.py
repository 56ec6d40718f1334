"""Losses for targets that are numbers."""

import math
from typing import Any, ClassVar

from minidx import ops
from minidx.config.rules import Fraction, Positive
from minidx.errors import ShapeError
from minidx.losses.base import Loss
from minidx.losses.units import standardized, units_of
from minidx.ops import Tensor
from minidx.ops.reductions import unit_length
from minidx.shapes import NestedShape, is_tuple


class _Regression(Loss, abstract=True):
    """Scores standardized values, unless a user's subclass has a formula of its own."""

    def _standardizes(self) -> bool:
        return type(self).forward.__module__.startswith("minidx.")

    def _scored(self, output: Any, target: Any) -> Tensor:
        if self._standardizes():
            output, target = standardized(output, target)
        return self.forward(output, target)


class MSE(_Regression):
    """The mean squared error."""

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target) ** 2

    def _is_squares(self) -> bool:
        return type(self).forward is MSE.forward

    def _residuals(self, output: Any, target: Any) -> list[Tensor]:
        output, target = standardized(output, target)
        return [(output - target) * math.prod(output.shape) ** -0.5]


class L1(_Regression):
    """The mean absolute error."""

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return abs(output - target)


class Huber(_Regression):
    """The Huber loss, which is quadratic for small errors and linear for large ones.

    Args:
        delta: The absolute error up to which the loss is `error² / 2`. Beyond it, the loss is
            `delta * (abs(error) - delta / 2)`. It is in the units of the targets.
    """

    delta: Positive = 1.0

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return _huber(abs(output - target), self.delta)

    def _scored(self, output: Any, target: Any) -> Tensor:
        if not self._standardizes() or (units := units_of(output)) is None:
            return self.forward(output, target)
        output, target = standardized(output, target)
        # A small delta would otherwise make the gradients too small to train on.
        delta = self.delta / units.std
        return _huber(abs(output - target), delta) / ops.minimum(delta, 1)


def _huber(error: Tensor, delta: Tensor | float) -> Tensor:
    inside = ops.minimum(error, delta)
    return inside * (error - 0.5 * inside)


class Quantile(_Regression):
    """The quantile (pinball) loss, which trains the net to predict a quantile of the target.

    Args:
        q: The quantile, from 0 to 1. 0.5 is the median.
    """

    q: Fraction

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return self.q * ops.relu(target - output) + (1 - self.q) * ops.relu(output - target)


class CosineDistance(Loss):
    """1 minus the cosine similarity of the output and the target, along the last axis."""

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        # The 1e-12 is that of PyTorch's CosineEmbeddingLoss; it keeps a zero vector finite.
        return 1 - ops.sum(unit_length(output, 1e-12) * unit_length(target, 1e-12), -1)


class GaussianNLL(_Regression):
    """The Gaussian negative log-likelihood, for a net that predicts its own uncertainty.

    The output is a tuple `(mean, std)` of two arrays with the target's shape. Unlike in PyTorch,
    the second is the standard deviation, not the variance. It usually comes from `Softplus`, and
    values below 1e-3 count as 1e-3. The loss is `log(std) + ((target - mean) / std)² / 2`, without
    the constant term.
    """

    _takes_tuples: ClassVar[bool] = True

    def target_shape(self, output_shape: NestedShape) -> NestedShape:
        match output_shape:
            case (tuple(mean), std) if mean == std and not is_tuple(mean):
                return mean
        raise ShapeError(
            f"GaussianNLL takes (mean, std), two arrays of one shape, but the output has shape "
            f"{output_shape}; end the net in Fork(Linear(...), Linear(...) >> Softplus())"
        )

    def forward(self, output: tuple[Tensor, Tensor], target: Tensor) -> Tensor:
        mean, std = output[0], ops.maximum(output[1], 1e-3)
        return ops.log(std) + 0.5 * ((target - mean) / std) ** 2
