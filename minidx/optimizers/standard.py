"""The standard optimizers, with PyTorch's arithmetic, keywords and defaults."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, TypeAlias

from minidx import ops
from minidx.config import new_option
from minidx.config.rules import BELOW_ONE, BelowOne, Count, Fraction, NonNegative, Rule, Whole
from minidx.errors import ConfigError
from minidx.gradients import GradClass
from minidx.ops import Tensor
from minidx.optimizers.base import (
    Limit,
    Optimizer,
    Step,
    Transform,
    Weight,
    chained,
    check_momentum,
    running_mean,
)
from minidx.optimizers.schedules import Rate
from minidx.optimizers.transforms import add_weights, clip, clip_by_norm, each, lookahead

_BETAS = Rule(
    f"a pair, each {BELOW_ONE.wants}",
    lambda pair: isinstance(pair, tuple) and len(pair) == 2 and all(map(BELOW_ONE.accepts, pair)),
)
_CLASSES = Rule(
    "a tuple of GradClass members",
    lambda classes: isinstance(classes, tuple) and all(isinstance(c, GradClass) for c in classes),
)
_Betas: TypeAlias = Annotated[tuple[float, float], _BETAS]


class _Standard(Optimizer, abstract=True):
    """Applies, in order: `clip_norm`, `grad_clip`, weight decay, `change` and `weight_clip`."""

    lr: Rate = 1e-3
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    decay_classes: Annotated[tuple[GradClass, ...], _CLASSES] = (GradClass.CONNECTIVE,)
    soft_start: Whole = 0
    grad_clip: Limit = None
    clip_norm: Limit = None
    weight_clip: Limit = new_option(default=None)

    def _lr(self, step: Step) -> Tensor:
        return step.learning_rate(self.lr, self.soft_start)

    def _decay(self, factor: Tensor | float) -> Transform:
        return add_weights(
            factor * self.weight_decay, self.decay_classes if self.weight_decay else ()
        )

    def _rule(self, step: Step) -> list[Transform]:
        return [self._decay(1), each(self.change)]

    def changes(self, weights: Sequence[Weight], step: Step) -> list[Tensor]:
        clipping = [clip_by_norm(self.clip_norm), clip(self.grad_clip)]
        return chained(clipping + self._rule(step), weights, step)

    def _after_update(self) -> list[Transform]:
        return [clip(self.weight_clip)]


def _with_momentum(weight: Weight, momentum: float, value: Tensor) -> Tensor:
    check_momentum(weight, momentum)
    if not momentum:
        return value
    return weight.keep("momentum_buffer", momentum * weight.state("momentum_buffer") + value)


def _unbias(beta: float, step: Step) -> Tensor | float:
    """The bias correction of a moving average that starts at zero: 1 / (1 - beta ** (t + 1))."""
    return -1 / ops.expm1((step.t + 1) * math.log(beta)) if beta else 1


class SGD(_Standard):
    """Stochastic gradient descent with optional momentum, as in PyTorch.

    The keywords for weight decay, warm-up and clipping are those of `Adam`.

    Args:
        lr: The learning rate: a number or a schedule.
        momentum: The momentum coefficient, in [0, 1).
        nesterov: Whether to use Nesterov momentum. It needs `momentum` above 0, and no dampening.
        dampening: After the first step, gradients enter the momentum times `1 - dampening`.
    """

    momentum: BelowOne = 0.0
    _: KW_ONLY
    nesterov: bool = False
    dampening: Fraction = new_option(default=0.0)

    def _check(self) -> None:
        if self.nesterov and (self.dampening or not self.momentum):
            raise ConfigError("SGD: nesterov needs a momentum above 0, and no dampening")

    def change(self, weight: Weight, step: Step) -> Tensor:
        # As in PyTorch, the first gradient is not dampened.
        share = 1 - self.dampening * (step.t > 0) if self.dampening and self.momentum else 1
        velocity = _with_momentum(weight, self.momentum, weight.grad * share)
        direction = weight.grad + self.momentum * velocity if self.nesterov else velocity
        return -self._lr(step) * direction


class _Adaptive(_Standard, abstract=True):
    betas: _Betas = (0.9, 0.999)
    eps: NonNegative = 1e-8

    def _first_moment(self, weight: Weight) -> Tensor:
        return running_mean(weight, "exp_avg", self.betas[0], weight.grad)

    def _second_moment(self, weight: Weight, mean: Tensor, step: Step) -> Tensor:
        return running_mean(weight, "exp_avg_sq", self.betas[1], weight.grad**2)


class Adam(_Adaptive):
    """The Adam optimizer, as in PyTorch.

    Each step applies, in order: `clip_norm`, `grad_clip`, weight decay, the update and
    `weight_clip`.

    Args:
        lr: The learning rate: a number or a schedule.
        betas: The decay rates of the moving averages of the gradient and of its square.
        eps: Added to the denominator, for numerical stability.
        weight_decay: An L2 penalty, which adds `weight_decay * w` to the gradient of each parameter
            `w`. For decoupled weight decay, use `AdamW`.
        decay_classes: The classes of parameters that get weight decay. Unlike in PyTorch, the
            default leaves out biases and normalization weights.
        soft_start: The number of steps over which the learning rate warms up linearly.
        grad_clip: Clips each element of the gradient to ± this value.
        clip_norm: Scales the whole net's gradient down to at most this Euclidean norm.
        weight_clip: Clips each parameter to ± this value after the update.
        amsgrad: Whether to use AMSGrad, which divides by the largest second moment so far.
    """

    amsgrad: bool = new_option(default=False)

    def _adds_eps_first(self, weight: Weight) -> bool:
        """Whether `eps` is added before the bias correction, as in PyTorch's `SparseAdam`."""
        return weight._is_sparse

    def change(self, weight: Weight, step: Step) -> Tensor:
        square = self._second_moment(weight, mean := self._first_moment(weight), step)
        if self.amsgrad:
            square = weight.keep(
                "max_exp_avg_sq", ops.maximum(weight.state("max_exp_avg_sq"), square)
            )
        spread = ops.sqrt(square)
        if self._adds_eps_first(weight):
            first, second = (_unbias(beta, step) for beta in self.betas)
            return (
                -self._lr(step)
                * first
                / ops.sqrt(second)
                * (mean / (spread + self.eps * step._eps_scale))
            )
        denominator = spread * ops.sqrt(_unbias(self.betas[1], step)) + self.eps * step._eps_scale
        return -self._lr(step) * _unbias(self.betas[0], step) * (mean / denominator)


class AdamW(Adam):
    """Adam with decoupled weight decay, as in PyTorch.

    Arguments that are not listed here are those of `Adam`.

    Args:
        weight_decay: Each step subtracts `lr * weight_decay * w` from each parameter `w` in
            `decay_classes`.
    """

    _: KW_ONLY
    weight_decay: NonNegative = 1e-2

    def _rule(self, step: Step) -> list[Transform]:
        return [each(self.change), self._decay(-self._lr(step))]


class AdaBelief(Adam):
    """The AdaBelief optimizer, as in optax.

    It is Adam with the variance of the gradient around its moving average in place of the second
    moment. Arguments that are not listed here are those of `Adam`.

    Args:
        eps_root: Added to the variance in each step, for numerical stability.
    """

    eps: NonNegative = 1e-16
    eps_root: NonNegative = 1e-16

    def _second_moment(self, weight: Weight, mean: Tensor, step: Step) -> Tensor:
        variance = running_mean(weight, "exp_avg_var", self.betas[1], (weight.grad - mean) ** 2)
        return weight.keep("exp_avg_var", variance + self.eps_root * step._eps_scale**2)


class RAdam(_Adaptive):
    """Rectified Adam, as in PyTorch, which needs no warm-up.

    It takes plain momentum steps until its estimate of the second moment is reliable. The arguments
    are those of `Adam`, without `amsgrad`.
    """

    def change(self, weight: Weight, step: Step) -> Tensor:
        square = self._second_moment(weight, mean := self._first_moment(weight), step)
        first, second = (_unbias(beta, step) for beta in self.betas)
        # The paper's rho: the moving average's effective length, in the limit and at this step.
        most = 2 / (1 - self.betas[1]) - 1
        length = most - 2 * (step.t + 1) * (second - 1)
        rectifier = ops.sqrt(
            (length - 4) * (length - 2) * most / ((most - 4) * (most - 2) * length)
        )
        adapted = (
            rectifier / ops.sqrt(second) * (mean / (ops.sqrt(square) + self.eps * step._eps_scale))
        )
        return -self._lr(step) * first * ops.where(length > 5, adapted, mean)


class Ranger(RAdam):
    """The Ranger optimizer: `RAdam` with Lookahead.

    It can't train a sparse `Embedding`. Arguments that are not listed here are those of `RAdam`.

    Args:
        k: The number of steps between Lookahead updates.
        alpha: The fraction of the last `k` steps' total change that each Lookahead update keeps.
    """

    _: KW_ONLY
    k: Count = 6
    alpha: Fraction = 0.5

    def _after_update(self) -> list[Transform]:
        return [lookahead(self.k, self.alpha), *super()._after_update()]


class Adagrad(_Standard):
    """Adagrad, as in PyTorch: divides each gradient by the root of its sum of squares so far.

    The keywords for weight decay, warm-up and clipping are those of `Adam`.

    Args:
        lr: The learning rate: a number or a schedule.
        lr_decay: Divides the learning rate of step `t` by `1 + t * lr_decay`.
        initial_accumulator_value: The initial sum of squares.
        eps: Added to the denominator, for numerical stability.
    """

    lr: Rate = 1e-2
    _: KW_ONLY
    lr_decay: NonNegative = 0.0
    initial_accumulator_value: NonNegative = 0.0
    eps: NonNegative = 1e-10

    def change(self, weight: Weight, step: Step) -> Tensor:
        total = weight.keep("sum", weight.state("sum") + weight.grad**2)
        root = ops.sqrt(total + self.initial_accumulator_value)
        return (
            -self._lr(step)
            / (1 + step.t * self.lr_decay)
            * (weight.grad / (root + self.eps * step._eps_scale))
        )


class RMSProp(_Standard):
    """RMSProp, as in PyTorch: divides each gradient by its running root mean square.

    The keywords for weight decay, warm-up and clipping are those of `Adam`.

    Args:
        lr: The learning rate: a number or a schedule.
        alpha: The decay rate of the moving average of squared gradients.
        eps: Added to the denominator, for numerical stability.
        momentum: The momentum coefficient, in [0, 1).
        centered: Whether to divide by the gradient's running standard deviation instead.
    """

    lr: Rate = 1e-2
    alpha: BelowOne = 0.99
    eps: NonNegative = 1e-8
    _: KW_ONLY
    momentum: BelowOne = 0.0
    centered: bool = False

    def change(self, weight: Weight, step: Step) -> Tensor:
        square = running_mean(weight, "square_avg", self.alpha, weight.grad**2)
        if self.centered:
            square = ops.relu(
                square - running_mean(weight, "grad_avg", self.alpha, weight.grad) ** 2
            )
        scaled = weight.grad / (ops.sqrt(square) + self.eps * step._eps_scale)
        return -self._lr(step) * _with_momentum(weight, self.momentum, scaled)
