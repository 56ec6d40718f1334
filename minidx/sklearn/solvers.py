"""Where scikit-learn's losses, penalty and solvers differ from PyTorch's, and so from minidx's.

The classes are `abstract` only so that they take no JSON name.
"""

from dataclasses import dataclass
from typing import Any

from minidx import ops
from minidx.compiler import tracer
from minidx.losses import MSE, BCEWithLogits, CrossEntropy, Loss
from minidx.models.engine import Engine
from minidx.models.objective import Objective, trainable
from minidx.models.traced import Pass
from minidx.ops import Tensor
from minidx.optimizers.base import (
    Optimizer,
    Step,
    Weight,
    check_momentum,
    whole_net_dot,
)
from minidx.optimizers.standard import Adam


class HalfSquaredError(MSE, abstract=True):
    """scikit-learn reports the mean over the outputs, but descends their sum."""

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        total = 0.5 * ops.sum(super().forward(output, target))
        (outputs,) = output.shape
        return total if outputs == 1 else total + ops.stop_gradient(total) * (1 / outputs - 1)


class HalfPoissonDeviance(Loss, abstract=True):
    """Of the exponential of the output, summed over the outputs."""

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        log_target = ops.log(ops.where(target > 0, target, 1))
        return ops.sum(target * (log_target - output - 1) + ops.exp(output))


class SummedBCE(BCEWithLogits, abstract=True):
    """Summed over the outputs, and not averaged."""

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return ops.sum(super().forward(output, target))


@dataclass(frozen=True)
class Penalised(Objective):
    """Adds `alpha / 2` times the squared matrices, divided by the batch's size or total weight.

    The epoch's loss weights each batch by its number of rows, not by its sample weights.
    """

    alpha: float = 0.0

    def mean(self, engine: Engine, net: Pass, *data: Any) -> tuple[Tensor, Tensor]:
        loss, total = super().mean(engine, net, *data)
        read, variables = tracer.required("a loss").read, trainable(net)
        matrices = [read(engine.place(v)) for v in variables if v.grad_class.should_regularize]
        if self.alpha and matrices:
            # A batch whose sample weights are all 0 has no penalty either.
            strength = ops.where(total > 0, self.alpha / 2 / ops.where(total > 0, total, 1), 0)
            loss = loss + strength * whole_net_dot(matrices, matrices)
        return loss, ops.batch_size()


class AdamSolver(Adam, abstract=True):
    """Adds `eps` before the bias correction, as in section 2 of Kingma and Ba's paper."""

    def _adds_eps_first(self, weight: Weight) -> bool:
        return True


class SGDSolver(Optimizer, abstract=True):
    """The velocity includes the learning rate, so a new one affects only later gradients."""

    lr: float
    momentum: float
    nesterov: bool

    def change(self, weight: Weight, step: Step) -> Tensor:
        check_momentum(weight, self.momentum)
        push = -step.learning_rate(self.lr) * weight.grad
        velocity = weight.keep("velocity", self.momentum * weight.state("velocity") + push)
        return self.momentum * velocity + push if self.nesterov else velocity


LOSSES: dict[str, Loss] = {
    "identity": HalfSquaredError(),
    "exp": HalfPoissonDeviance(),
    "logistic": SummedBCE(),
    "softmax": CrossEntropy(),
}
"""By the name of the function from outputs to predictions."""
