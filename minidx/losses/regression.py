"""Losses for targets that are numbers."""

from typing import ClassVar

from minidx import ops
from minidx.config.rules import Fraction, Positive
from minidx.errors import ShapeError
from minidx.losses.base import Loss
from minidx.ops import Tensor
from minidx.ops.reductions import unit_length
from minidx.shapes import NestedShape, is_tuple


class MSE(Loss):
    """The mean squared error."""

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target) ** 2

    def _squares(self) -> list[float] | None:
        return [1.0] if type(self).forward is MSE.forward else None


class L1(Loss):
    """The mean absolute error."""

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return abs(output - target)


class Huber(Loss):
    """The Huber loss, which is quadratic for small errors and linear for large ones.

    Args:
        delta: The absolute error up to which the loss is `error² / 2`. Beyond it, the loss is
            `delta * (abs(error) - delta / 2)`.
    """

    delta: Positive = 1.0

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        error = abs(output - target)
        inside = ops.minimum(error, self.delta)
        return inside * (error - 0.5 * inside)


class Quantile(Loss):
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


class GaussianNLL(Loss):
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
