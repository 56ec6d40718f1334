"""The graph of a batch's mean loss and of its gradients."""

import warnings
from dataclasses import dataclass, replace

from minidx import ops
from minidx.errors import ConfigError
from minidx.graph.derivatives import gradients
from minidx.graph.opset import Stored
from minidx.graph.program import LOSSES, Program, feed, scalar_place
from minidx.graph.tensor import Tensor
from minidx.layers.activations import Sigmoid, Softmax
from minidx.layers.dense import Dense, Linear
from minidx.layers.normalising import Unstandardize
from minidx.layers.scope import Variable
from minidx.losses import BCE, BCEWithLogits, CrossEntropy, Loss
from minidx.models.traced import Pass
from minidx.shapes import Shape

TARGET, SAMPLE_WEIGHT = "y", "sample_weight"
GRADS = "grads"

# A batch's total weight counts as none up to here, before its reciprocal can overflow float32.
_NEGLIGIBLE = 1e-30

# A loss, the last layers that it is known to be confused with, and what to say.
_MISMATCHES: list[tuple[type[Loss], tuple[type, ...], str]] = [
    (
        CrossEntropy,
        (Softmax,),
        "CrossEntropy takes logits and applies softmax itself, so after a final Softmax the net "
        "learns slowly; remove the Softmax, or use BCE",
    ),
    (
        BCEWithLogits,
        (Sigmoid,),
        "BCEWithLogits applies the sigmoid itself; remove the final Sigmoid, or use BCE",
    ),
    (
        BCE,
        (Linear, Dense),
        "BCE takes probabilities and is NaN outside 0..1; use BCEWithLogits, or end in Sigmoid",
    ),
]


@dataclass(frozen=True)
class Objective:
    """A loss, with the form that the data has: labels or not, sample weights or not."""

    loss: Loss
    target_shape: Shape
    has_labels: bool
    is_weighted: bool

    def mean(self, net: Pass) -> tuple[Tensor, Tensor]:
        """The batch's mean loss, and that mean's denominator."""
        output, target = net.output, feed(TARGET, self.target_shape, is_index=self.has_labels)
        for visit in net.trace.visits:
            if isinstance(visit.layer, Unstandardize):
                output, target = visit.input, self._in_standard_units(target, net)
        row_loss = self.loss.forward(output, target)
        if not isinstance(row_loss, Tensor) or not row_loss.batched:
            raise ConfigError(f"{self.loss!r} must give a tensor with a value for each row")
        row_loss, share = ops.mean(row_loss), self.loss._row_weight(output, target)
        if self.is_weighted:
            weight = feed(SAMPLE_WEIGHT, ())
            row_loss, share = weight * row_loss, weight if share is None else weight * share
        if share is None:
            return ops.batch_mean(row_loss), ops.batch_size()
        total = ops.batch_sum(share)
        # A batch that weighs nothing has no loss and no gradient.
        return ops.batch_sum(row_loss) / ops.where(total > _NEGLIGIBLE, total, 1), total

    def _in_standard_units(self, target: Tensor, net: Pass) -> Tensor:
        if self.has_labels or target.shape != net.output.shape:
            raise ConfigError("a net that ends in Unstandardize needs targets shaped as its output")
        (moments,) = (m for m in net.trace.moments if m.source is None)
        return (target - moments.mean.tensor) / moments.std.tensor


def reported(loss: Tensor, denominator: Tensor) -> dict[Stored, Tensor]:
    """The writes that leave both in the step's row of `LOSSES`."""
    places = (scalar_place(LOSSES, name, k) for k, name in enumerate(("loss", "denominator")))
    return dict(zip(places, (loss, denominator), strict=True))


def trainable(net: Pass) -> list[Variable]:
    return [variable for variable in net.trace.parameters if not variable.frozen]


def parameter_gradients(net: Pass, loss: Tensor) -> list[tuple[Variable, Tensor]]:
    variables = trainable(net)
    found = gradients(loss, ops.constant(1), [variable.tensor for variable in variables])
    return list(zip(variables, found, strict=True))


def grad_place(variable: Variable) -> Stored:
    """Gradients are laid out as the parameters are."""
    return replace(variable.place, arena=GRADS)


def gradient_program(net: Pass, goal: Objective) -> Program:
    loss, denominator = goal.mean(net)
    grads = {grad_place(variable): grad for variable, grad in parameter_gradients(net, loss)}
    return Program(writes=grads | reported(loss, denominator))


def check_loss(loss: object, net: Pass) -> None:
    if isinstance(loss, type) and issubclass(loss, Loss):
        raise ConfigError(f"the loss is a class; call it: {loss.__name__}()")
    if not isinstance(loss, Loss):
        advice = "; decorate a function with @mx.loss_function" if callable(loss) else ""
        raise ConfigError(f"{loss!r} is not a loss{advice}")
    if isinstance(loss, CrossEntropy) and net.output.shape[:1] == (1,):
        warnings.warn(
            "CrossEntropy of one output is always 0; give each class an output, or use "
            "BCEWithLogits",
            stacklevel=3,
        )
    last_layers = [visit.layer for visit in net.trace.visits if visit.output is net.output]
    for kind, endings, message in _MISMATCHES:
        if isinstance(loss, kind) and any(isinstance(layer, endings) for layer in last_layers):
            warnings.warn(message, stacklevel=3)
