"""Layers that multiply or shift the last axis, and a bare learned vector."""

from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeAlias

from minidx import ops
from minidx.config.rules import INTEGER
from minidx.gradients import ArrayGrads, GradClass, TupleGrads
from minidx.layers import initial
from minidx.layers.base import I, Layer, N, O, SameShape
from minidx.layers.initial import BiasGrads, Init
from minidx.layers.mismatch import mismatch
from minidx.layers.scope import Scope
from minidx.ops import Tensor
from minidx.ops.products import linear_along
from minidx.shapes import AnyShape, NestedShape, PartialShape

LinearGrads: TypeAlias = TupleGrads[ArrayGrads[tuple[O, I]], BiasGrads[O]]
ScalarGrads: TypeAlias = ArrayGrads[tuple[Literal[1]]]


class Linear(Layer[tuple[I], tuple[O], LinearGrads[O, I]], Generic[I, O]):
    """A fully connected layer: `weight @ x + bias` on the last axis.

    Leading axes are kept. The parameters are `weight`, of shape `(out_features, in_features)`, and
    `bias`. For a layer without a bias, use `Dense`.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        init: The weight initialization. "default" is PyTorch's: weights and biases are uniform
            within ±`1 / sqrt(fan_in)`. "glorot" and "he" draw weights uniformly within
            ±`sqrt(6 / (fan_in + fan_out))` and ±`sqrt(6 / fan_in)`, and "zeros" sets them to 0.
            With those three, biases start at 0.
    """

    in_features: I
    out_features: O
    _: KW_ONLY
    init: Init = "default"

    _output_kind: ClassVar[str] = "scores"

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        weight = initial.weight(scope, (self.out_features, self.in_features), self.init)
        return ops.linear(x, weight) + initial.bias_for(scope, weight, self.init, self.out_features)


class Dense(Layer[tuple[I], tuple[O], ArrayGrads[tuple[O, I]]], Generic[I, O]):
    """A fully connected layer without a bias: `weight @ x` on the last axis.

    Unlike the Keras layer of this name, it has no bias. The arguments are those of `Linear`.
    """

    in_features: I
    out_features: O
    _: KW_ONLY
    init: Init = "default"

    _output_kind: ClassVar[str] = "scores"

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        shape = (self.out_features, self.in_features)
        return ops.linear(x, initial.weight(scope, shape, self.init))


class Projection(Layer[AnyShape, AnyShape, ArrayGrads[tuple[O, I]]], Generic[I, O]):
    """A fully connected layer without a bias, along any one axis of the sample.

    The parameter is `weight`, of shape `(out_features, in_features)`.

    Args:
        axis: The axis to multiply. The batch axis doesn't count, and -1 is the last axis.
        in_features: The size of that axis in the input.
        out_features: The size of that axis in the output.
        init: The weight initialization, as in `Linear`.
    """

    axis: Annotated[int, INTEGER]
    in_features: I
    out_features: O
    _: KW_ONLY
    init: Init = "default"

    def output_shape(self, shape: PartialShape | None) -> PartialShape | None:
        if shape is None:
            return None
        if not -len(shape) <= self.axis < len(shape):
            raise mismatch(self, shape, f"needs an axis {self.axis}")
        axis = self.axis % len(shape)
        if shape[axis] not in (None, self.in_features):
            needs = f"takes {self.in_features} features on axis {self.axis}"
            raise mismatch(self, shape, needs, f"in_features={shape[axis]}")
        return (*shape[:axis], self.out_features, *shape[axis + 1 :])

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        shape = (self.out_features, self.in_features)
        return linear_along(x, initial.weight(scope, shape, self.init), self.axis)


class Bias(Layer[tuple[N], tuple[N], BiasGrads[N]]):
    """Adds a learned bias to each feature.

    Args:
        num_features: The size of the last axis, and of `bias`, which starts at 0.
    """

    num_features: N

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return x + initial.zero_bias(scope, self.num_features)


class Diag(Layer[tuple[N], tuple[N], ArrayGrads[tuple[N]]]):
    """Multiplies each feature by a learned factor.

    Args:
        num_features: The size of the last axis, and of `weight`, which starts at 1.
    """

    num_features: N

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return x * initial.gain(scope, self.num_features)


class ScalarScale(SameShape[ScalarGrads]):
    """Multiplies the whole input by one learned factor, `weight`, which starts at 1."""

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return x * initial.gain(scope, 1)[0]


class Parameter(Layer[AnyShape, tuple[N], BiasGrads[N]]):
    """A learned vector, `weight`, which is the output for every input.

    Use it in a `Fork`, for an unknown coefficient of an equation or for a policy's log standard
    deviation. The input is ignored, and may be an array of any shape or a tuple. `weight` is in the
    bias class, so weight decay doesn't apply to it.

    Args:
        num_features: The size of `weight`.
        init: The initial value of each element.
    """

    num_features: N
    init: float = 0.0

    _takes_tuples: ClassVar[bool] = True

    def output_shape(self, shape: NestedShape | None) -> PartialShape:
        return (self.num_features,)

    def forward(self, x: Any, scope: Scope) -> Tensor:
        return ops.splat(scope.parameter("weight", (self.num_features,), self.init, GradClass.BIAS))
