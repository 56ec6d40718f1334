"""Activations."""

import math
from typing import Annotated, ClassVar

from minidx import ops
from minidx.config.rules import NUMBER, POSITIVE, Positive, Rule, optional
from minidx.errors import ConfigError
from minidx.gradients import ArrayGrads, ClassActivation, ClassWrapper, GradClass, NoGrads
from minidx.layers.base import Layer, N, SameShape
from minidx.layers.mismatch import with_channels
from minidx.layers.scope import Scope
from minidx.ops import Tensor
from minidx.ops.elementwise import elu, gelu, leaky_relu, relu6
from minidx.shapes import PartialShape


class ReLU(SameShape[NoGrads]):
    """Rectified linear unit: `max(x, 0)`."""

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.relu(x)


class LeakyReLU(SameShape[NoGrads]):
    """Leaky ReLU: `x` where `x > 0`, and otherwise `negative_slope * x`."""

    negative_slope: float = 0.01

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return leaky_relu(x, self.negative_slope)


class Sigmoid(SameShape[NoGrads]):
    """The logistic sigmoid: `1 / (1 + exp(-x))`."""

    _output_kind: ClassVar[str] = "sigmoid"

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.sigmoid(x)


class Tanh(SameShape[NoGrads]):
    """The hyperbolic tangent."""

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.tanh(x)


class SiLU(SameShape[NoGrads]):
    """Sigmoid linear unit: `x * sigmoid(x)`."""

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return x * ops.sigmoid(x)


class GELU(SameShape[NoGrads]):
    """Gaussian error linear unit: `x` times the standard normal CDF of `x`.

    This is the exact form, with erf, and not the tanh approximation.
    """

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return gelu(x)


class ELU(SameShape[NoGrads]):
    """Exponential linear unit: `x` where `x > 0`, and otherwise `alpha * (exp(x) - 1)`."""

    alpha: float = 1.0

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return elu(x, self.alpha)


class SELU(SameShape[NoGrads]):
    """Scaled ELU, whose constants keep a deep net's activations at mean 0 and variance 1."""

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return 1.0507009873554805 * elu(x, 1.6732632423543772)


class Mish(SameShape[NoGrads]):
    """The Mish activation: `x * tanh(softplus(x))`."""

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return x * ops.tanh(ops.softplus(x))


class PReLU(SameShape[ClassWrapper[ArrayGrads[tuple[N]], ClassActivation]]):
    """Parametric ReLU: `LeakyReLU` with a learned negative slope.

    The parameter is `weight`, of shape `(num_parameters,)`.

    Args:
        num_parameters: 1 for a single slope, or the size of the sample's first axis for one slope
            per channel.
        init: The initial slope.
    """

    num_parameters: N
    init: float = 0.25

    def input_shape(self) -> PartialShape | None:
        return None if self.num_parameters == 1 else (self.num_parameters,)

    def output_shape(self, shape: PartialShape | None) -> PartialShape | None:
        return shape if self.num_parameters == 1 else with_channels(self, shape, "num_parameters")

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        slopes = scope.parameter("weight", (self.num_parameters,), self.init, GradClass.ACTIVATION)
        slopes = slopes[0] if self.num_parameters == 1 else slopes[:, *[None] * (len(x.shape) - 1)]
        return leaky_relu(x, slopes)


class Softplus(SameShape[NoGrads]):
    """A smooth ReLU: `log(1 + exp(x))`. It is finite for every finite input."""

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.softplus(x)


class SoftClip(SameShape[NoGrads]):
    """Smooth clipping: `x / sqrt(1 + (x / limit)²)`.

    Args:
        limit: The bound of the output, which is close to `x` near 0 and never exceeds ±`limit`.
    """

    limit: Positive = 3.0

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        # Further out the result no longer changes, and the square could overflow.
        x = ops.clamp(x, -1e9 * self.limit, 1e9 * self.limit)
        return x / ops.sqrt(1 + (x * (1 / self.limit)) ** 2)


class Sine(SameShape[NoGrads]):
    """The sine activation: `sin(x)`."""

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.sin(x)


class Cosine(SameShape[NoGrads]):
    """The cosine activation: `cos(x)`."""

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.cos(x)


class Exp(SameShape[NoGrads]):
    """The exponential function, for outputs that must be positive."""

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.exp(x)


class Clamp(SameShape[NoGrads]):
    """Clips each value to a range.

    Args:
        low: The least value, or `None` for no bound.
        high: The largest value, or `None` for no bound.
    """

    low: Annotated[float | None, optional(NUMBER)] = None
    high: Annotated[float | None, optional(NUMBER)] = None

    def _check(self) -> None:
        if self.low is not None and self.high is not None and self.low > self.high:
            raise ConfigError(f"Clamp: low, {self.low}, is above high, {self.high}")

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        low = -math.inf if self.low is None else self.low
        return ops.clamp(x, low, math.inf if self.high is None else self.high)


class ReLU6(SameShape[NoGrads]):
    """ReLU that stops at 6, as in MobileNet: `min(max(x, 0), 6)`."""

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        # As in PyTorch, the gradient is 0 at both bounds.
        return relu6(x)


class CReLU(SameShape[NoGrads]):
    """Clipped ReLU, as in NNUE nets: `clamp(x, 0, 1)`."""

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.clamp(x, 0, 1)


class SCReLU(SameShape[NoGrads]):
    """Squared clipped ReLU, as in NNUE nets: `clamp(x, 0, 1)²`."""

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return CReLU().forward(x, scope) ** 2


_TEMPERATURE = Rule(
    "a float above 0, such as 1.0 (it is not an axis: Softmax always works on the last one)",
    lambda value: isinstance(value, float) and POSITIVE.accepts(value),
)


class Softmax(SameShape[NoGrads]):
    """Turns the last axis into probabilities: `softmax(x / temperature)`.

    Don't put it before `CrossEntropy`, which takes logits.

    Args:
        temperature: A float above 0. It is not PyTorch's `dim`, so an int such as `Softmax(1)`
            raises `ConfigError`.
    """

    temperature: Annotated[float, _TEMPERATURE] = 1.0

    _output_kind: ClassVar[str] = "softmax"

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.softmax(x / self.temperature)


class Swish(Layer[tuple[N], tuple[N], ClassWrapper[ArrayGrads[tuple[N]], ClassActivation]]):
    """Swish with a learned `beta` for each feature: `x * sigmoid(beta * x)`.

    Args:
        num_features: The size of the last axis, and of `beta`, which starts at 1.
    """

    num_features: N

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        beta = scope.parameter("beta", (self.num_features,), 1.0, GradClass.ACTIVATION)
        return x * ops.sigmoid(beta * x)
