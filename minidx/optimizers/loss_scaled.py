"""The optimizers of the Rust crate minidx, whose step is proportional to the loss."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, ClassVar

from minidx import ops
from minidx.config import new_option
from minidx.config.rules import NON_NEGATIVE, BelowOne, Whole, optional
from minidx.ops import Tensor
from minidx.ops.reductions import shrinkage
from minidx.optimizers.base import (
    Limit,
    Optimizer,
    Step,
    Transform,
    Weight,
    chained,
    check_momentum,
    running_mean,
    whole_net_dot,
)
from minidx.optimizers.schedules import Rate
from minidx.optimizers.transforms import clip, each


class TrainParams(Optimizer):
    """Loss-scaled gradient descent, as in the Rust crate minidx: it adds `-loss * lr * gradient`.

    The steps shrink as the loss falls. A negative loss raises `ConfigError`. The methods `momentum`
    and `rmsprop` derive the other loss-scaled optimizers.

    Args:
        lr: The learning rate: a number or a schedule.
        l1: The L1 penalty: a number or a schedule. Each step subtracts `l1 * sign(w)` from each
            `CONNECTIVE` parameter `w`, whatever the learning rate.
        l2: The L2 penalty, which subtracts `2 * l2 * w` in the same way.
        soft_start: The number of steps over which the learning rate warms up linearly.
        grad_clip: Clips each element of the gradient to ± this value.
        weight_clip: Clips each parameter to ± this value after the update.
    """

    lr: Rate
    _: KW_ONLY
    l1: Rate = 0
    l2: Rate = 0
    soft_start: Whole = 0
    grad_clip: Limit = None
    weight_clip: Limit = new_option(default=None)

    _scales_with_loss: ClassVar[bool] = True

    def momentum(self, coefficient: float, similarity_penalty: float | None = None) -> "Momentum":
        """Return an optimizer with these settings and momentum. See `Momentum`."""
        return Momentum(self, coefficient, similarity_penalty)

    def rmsprop(
        self, beta: float, momentum: float = 0, similarity_penalty: float | None = None
    ) -> "RMSMomentum":
        """Return an optimizer with these settings and RMSProp scaling. See `RMSMomentum`.

        Args:
            beta: The decay rate of the moving average of squared gradients.
            momentum: The momentum coefficient.
            similarity_penalty: As in `Momentum`.
        """
        return RMSMomentum(self, momentum, similarity_penalty, beta=beta)

    def _descent(self, weight: Weight, step: Step, boost: Tensor | float = 1) -> Tensor:
        (grad,) = clip(self.grad_clip)([weight], step)
        return -(step.loss * step.learning_rate(self.lr, self.soft_start) * boost) * grad

    def change(self, weight: Weight, step: Step) -> Tensor:
        return self._descent(weight, step)

    def _after_update(self) -> list[Transform]:
        def penalized(weight: Weight, step: Step) -> Tensor:
            if not (weight.grad_class.should_regularize and (self.l1 or self.l2)):
                return weight.grad
            l1, l2 = step.value_of(self.l1), step.value_of(self.l2)
            return weight.grad - (l1 * ops.sign(weight.value) + 2 * l2 * weight.value)

        return [each(penalized), clip(self.weight_clip)]


class Momentum(Optimizer):
    """Loss-scaled gradient descent with momentum. Create it with `TrainParams.momentum`.

    For the usual SGD with momentum, use `SGD`.

    Args:
        params: The learning rate and the other settings.
        coefficient: The fraction of the velocity that each step keeps, in [0, 1).
        similarity_penalty: If set, the gradient's contribution is multiplied by
            `log2(2 * (cos + 1) + similarity_penalty) + 0.25`, where `cos` is the cosine similarity
            of the velocity and the gradient over the whole net.
    """

    params: TrainParams
    coefficient: BelowOne
    similarity_penalty: Annotated[float | None, optional(NON_NEGATIVE)] = None

    _scales_with_loss: ClassVar[bool] = True

    def _boost(self, velocities: list[Tensor], grads: list[Tensor]) -> Tensor | float:
        if self.similarity_penalty is None:
            return 1
        scales = shrinkage(*velocities), shrinkage(*grads)
        velocities, grads = [v * scales[0] for v in velocities], [g * scales[1] for g in grads]
        a, b = (ops.sqrt(whole_net_dot(tensors, tensors)) for tensors in (velocities, grads))
        cosine = ops.clamp(whole_net_dot(velocities, grads) / (a * b), -1, 1)
        boost = ops.log(2 * (cosine + 1) + self.similarity_penalty) / math.log(2) + 0.25
        return ops.where(a * b > 0, boost, 1)

    def changes(self, weights: Sequence[Weight], step: Step) -> list[Tensor]:
        for weight in weights:
            check_momentum(weight, self.coefficient)
        velocities = [weight.state("velocity") for weight in weights]
        boost = self._boost(velocities, [weight.grad for weight in weights])
        return [
            weight.keep(
                "velocity", self.coefficient * v + self.params._descent(weight, step, boost)
            )
            for weight, v in zip(weights, velocities, strict=True)
        ]

    def _after_update(self) -> list[Transform]:
        return self.params._after_update()

    def _rate(self, step: Step) -> Tensor | None:
        return self.params._rate(step)


class RMSMomentum(Momentum):
    """Loss-scaled RMSProp with momentum. Create it with `TrainParams.rmsprop`.

    It applies `Momentum` to gradients divided by their running root mean square. For the usual
    RMSProp, use `RMSProp`. Arguments that are not listed here are those of `Momentum`.

    Args:
        beta: The decay rate of the moving average of squared gradients, in [0, 1).
    """

    _: KW_ONLY
    beta: BelowOne

    def changes(self, weights: Sequence[Weight], step: Step) -> list[Tensor]:
        def normalized(weight: Weight, _: Step) -> Tensor:
            mean_square = running_mean(weight, "square_avg", self.beta, weight.grad**2)
            return weight.grad / ops.sqrt(mean_square + 1e-20)

        return chained([each(normalized), super().changes], weights, step)
