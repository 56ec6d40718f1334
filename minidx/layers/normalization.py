"""Normalization, standardization, dropout and noise."""

import math
from typing import Any, ClassVar, TypeAlias

from minidx import ops
from minidx.config import new_option
from minidx.config.rules import Fraction, NonNegative, Positive
from minidx.gradients import ArrayGrads, NoGrads, TupleGrads
from minidx.layers import initial
from minidx.layers.base import Layer, N, Output, SameShape
from minidx.layers.dense import ScalarGrads
from minidx.layers.initial import BiasGrads
from minidx.layers.mismatch import given_member, with_channels
from minidx.layers.scope import Scope
from minidx.layers.tuples import like_members, members_of
from minidx.ops import Tensor
from minidx.ops.reductions import standardized, unit_length
from minidx.shapes import AnyShape, NestedShape, PartialShape, is_tuple

AffineGrads: TypeAlias = TupleGrads[ArrayGrads[tuple[N]], BiasGrads[N]]


def _affine(x: Tensor, scope: Scope) -> Tensor:
    return x * initial.gain(scope, x.shape[-1]) + initial.zero_bias(scope, x.shape[-1])


class RMSNorm(Layer[tuple[N], tuple[N], ArrayGrads[tuple[N]]]):
    """Divides the last axis by its root mean square, and multiplies it by a learned `weight`.

    Args:
        normalized_shape: The size of the last axis: one number, not a tuple.
        eps: Added to the mean square, for numerical stability.
    """

    normalized_shape: N
    eps: NonNegative = 1e-6

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return unit_length(x, self.eps, ops.mean) * initial.gain(scope, self.normalized_shape)


class LayerNorm(Layer[tuple[N], tuple[N], AffineGrads[N]]):
    """Normalizes the last axis to mean 0 and variance 1, with a learned `weight` and `bias`.

    Args:
        normalized_shape: The size of the last axis: one number, not a tuple.
        eps: Added to the variance, for numerical stability.
    """

    normalized_shape: N
    eps: NonNegative = 1e-5

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return _affine(standardized(x, self.eps), scope)


class DyT(Layer[tuple[N], tuple[N], TupleGrads[ScalarGrads, ArrayGrads[tuple[N]], BiasGrads[N]]]):
    """Dynamic tanh, a replacement for `LayerNorm`: `tanh(alpha * x) * weight + bias`.

    `alpha` is one learned number, which starts at 0.5.

    Args:
        num_features: The size of the last axis, and of `weight` and `bias`.
    """

    num_features: N

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return _affine(ops.tanh(scope.parameter("alpha", (1,), 0.5) * x), scope)


def batch_normalized(
    x: Tensor,
    affine: tuple[Tensor, Tensor],
    running: tuple[Tensor, Tensor],
    eps: float,
    momentum: float,
    learner: Scope | None,
) -> Tensor:
    """With a `learner`, it uses the batch's mean and variance, and updates the `running` ones."""
    gain, bias = affine
    running_mean, variance = running
    space = range(1, len(x.shape))

    def spread(values: Tensor) -> Tensor:
        return ops.reshape(values, x.shape[:1] + (1,) * len(space))

    centred = x - spread(running_mean)
    if learner:
        count = ops.batch_size() * math.prod(x.shape[1:])

        def average(values: Tensor, fallback: Tensor | float) -> Tensor:
            return ops.where(count > 1, ops.batch_sum(ops.sum(values, space)) / count, fallback)

        # A second pass corrects the mean's rounding error, which could exceed the variance.
        rough = ops.stop_gradient(average(x, running_mean))
        centred = x - spread(rough)
        rest = average(centred, 0)
        mean, centred = rough + rest, centred - spread(rest)
        variance = average(centred**2, variance)
        unbiased = variance * (count / ops.maximum(count - 1, 1))
        for statistic, value in zip(running, (mean, unbiased), strict=True):
            learner.update(statistic, statistic + momentum * (value - statistic))
    return centred * spread(gain / ops.sqrt(variance + eps)) + spread(bias)


class BatchNorm(Layer[AnyShape, AnyShape, AffineGrads[N]]):
    """Batch normalization of each channel, over the batch and any further axes.

    It stands for PyTorch's `BatchNorm1d`, `BatchNorm2d` and `BatchNorm3d`. The parameters are
    `weight` and `bias`. Inference uses the statistics `running_mean` and `running_var`. A training
    batch with only one value per channel has no variance, so it also uses those statistics, and
    doesn't update them.

    Args:
        num_features: The number of channels, which is the size of the sample's first axis.
        eps: Added to the variance, for numerical stability.
        momentum: The weight of each new batch in the running statistics.
    """

    num_features: N
    eps: Positive = 1e-5
    momentum: Fraction = 0.1

    _against_padding: ClassVar[str] = "use LayerNorm, which takes no statistics over the steps"

    def input_shape(self) -> PartialShape:
        return (self.num_features,)

    def output_shape(self, shape: PartialShape | None) -> PartialShape | None:
        return with_channels(self, shape, "num_features")

    def _keeps_shape(self) -> bool:
        return True

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        affine = initial.gain(scope, x.shape[0]), initial.zero_bias(scope, x.shape[0])
        mean = scope.statistic("running_mean", x.shape[:1], 0.0)
        running = mean, scope.statistic("running_var", x.shape[:1], 1.0)
        learner = scope if scope.training else None
        return batch_normalized(x, affine, running, self.eps, self.momentum, learner)


class Dropout(SameShape[NoGrads]):
    """Sets random values to 0 in training, and does nothing in inference.

    Args:
        p: The probability that a value is set to 0. The others are multiplied by `1 / (1 - p)`.
    """

    p: Fraction = 0.5

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        if not scope.training or self.p == 0:
            return x
        boost = 1 / (1 - self.p) if self.p < 1 else 0.0
        return x * ops.where(scope.uniform(x.shape) < self.p, 0, boost)


class GaussianNoise(SameShape[NoGrads]):
    """Adds Gaussian noise to each value in training, and does nothing in inference.

    Args:
        std: The standard deviation of the noise.
    """

    std: NonNegative

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return x + self.std * scope.normal(x.shape) if scope.training and self.std else x


class Standardize(Layer[tuple[N], tuple[N], NoGrads]):
    """Standardizes each feature: `(x - mean) / std`.

    The mean and the standard deviation are computed once, from the first data that the model is
    trained on, and are saved with the model. A constant feature is divided by 1. Calling the model
    before the statistics are set raises `ConfigError`; `Model.update_statistics` sets them without
    training.

    Args:
        num_features: The size of the last axis.
        robust: Whether to use the median and the interquartile range, which outliers don't affect.
            A feature whose interquartile range is 0 is divided by its standard deviation.
    """

    num_features: N
    robust: bool = new_option(default=False)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        mean, std = scope._moments((self.num_features,), x, "robust" if self.robust else "plain")
        return (x - mean) / std


class Unstandardize(Layer[tuple[N], tuple[N], NoGrads]):
    """Converts a standardized output to the units of the targets: `x * std + mean`.

    It must be the last layer of the net, or of one of its outputs. The targets' mean and standard
    deviation are computed once, as in `Standardize`. You pass targets and get outputs in the
    original units, and the built-in regression losses score each column in its standard deviations.
    After a bounded activation, such as `Softplus`, `mean` and `std` are chosen so that the net can
    reach every target.

    Given the tuple `(mean, std)` that `GaussianNLL` takes, it scales both members and shifts the
    first.

    Args:
        num_features: The size of the last axis.
    """

    num_features: N

    _takes_tuples: ClassVar[bool] = True

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        if not is_tuple(shape):
            return super().output_shape(shape)
        members_of(self, shape, 2)
        with given_member(0):
            member = super().output_shape(like_members(self, shape))
        return member, member

    def forward(self, x: Any, scope: Scope) -> Output:
        mean, std = scope._moments((self.num_features,), None)
        if not isinstance(x, tuple):
            return x * std + mean
        return x[0] * std + mean, x[1] * std
