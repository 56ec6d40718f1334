"""The graph of a batch's mean loss and of its gradients."""

import warnings
from dataclasses import dataclass, replace

from minidx import ops
from minidx.compiler.graph.derivatives import gradients
from minidx.compiler.graph.opset import RowCount, Stored
from minidx.compiler.graph.program import LOSSES, Program, feed, feeds, named, scalar_place, stored
from minidx.compiler.graph.tensor import Tensor, Value, rewritten, sums_rows
from minidx.errors import ConfigError
from minidx.layers.scope import Variable
from minidx.losses.base import Loss, Target
from minidx.models.traced import Pass
from minidx.shapes import NestedShape
from minidx.shapes.nested import Nested, array_shapes, leaves, map_leaves, shape_of

TARGET, SAMPLE_WEIGHT = "y", "sample_weight"
GRADS, OUTPUT_GRADS = "grads", "output_grads"


@dataclass(frozen=True)
class Objective:
    """A loss, with the form of the targets and whether there are sample weights. The loss is
    computed before any `Unstandardize`, unless `in_users_units` is set."""

    loss: Loss
    targets: Nested[Target]
    is_weighted: bool
    in_users_units: bool = False

    @property
    def target_shape(self) -> NestedShape:
        return shape_of(self.targets)

    def compared(self, net: Pass) -> tuple[Value, Value]:
        """The output and the target, as the loss gets them."""
        forms = zip(array_shapes(TARGET, self.target_shape), leaves(self.targets), strict=True)
        labels = [name for name, form in forms if form.kind == "labels"]
        output, target = net.output, feeds(TARGET, self.target_shape, labels)
        return (output, target) if self.in_users_units else _in_standard_units(net, target)

    def mean(self, net: Pass) -> tuple[Tensor, Tensor]:
        """The batch's mean loss, and that mean's denominator."""
        output, target = self.compared(net)
        if not self.is_weighted:
            return self.loss._mean(output, target, None)
        loss, denominator = self.loss._mean(output, target, feed(SAMPLE_WEIGHT, ()))
        new = rewritten([loss, denominator], _without_zero_weight_rows)
        return new[loss], new[denominator]

    def statistics(self, net: Pass) -> dict[Stored, Tensor]:
        """The new value of each statistic that a step changes."""
        if not self.is_weighted:
            return net.trace.updates
        new = rewritten(net.trace.updates.values(), _without_zero_weight_rows)
        return {
            place: ops.where(_weighted_row_count(), new[value], stored(place))
            for place, value in net.trace.updates.items()
        }


def _weighted_row_count() -> Tensor:
    return ops.batch_sum(feed(SAMPLE_WEIGHT, ()) > 0)


def _without_zero_weight_rows(_: Tensor, node: Tensor) -> Tensor:
    """A rewrite after which no sum over the batch, such as BatchNorm's, sees rows of weight 0."""
    if isinstance(node.op, RowCount):
        return ops.maximum(_weighted_row_count(), 1)
    if not sums_rows(node):
        return node
    return replace(node, inputs=(ops.where(feed(SAMPLE_WEIGHT, ()), node.inputs[0], 0),))


def _in_standard_units(net: Pass, target: Value) -> tuple[Value, Value]:
    """The output before any final `Unstandardize`, and the target standardized to match.

    Targets are nested like the outputs. If one target also scores other outputs, none of them is
    standardized.
    """
    standard: dict[Tensor, Tensor] = {}
    for visit, path in net.units:
        scored, own = net.output, target
        for k in path:
            if isinstance(own, tuple) and isinstance(scored, tuple) and len(own) == len(scored):
                scored, own = scored[k], own[k]
        outputs, units = leaves(visit.output), visit.units
        if (
            isinstance(own, tuple)
            or own.dtype == "int32"
            or own.shape != outputs[0].shape
            or not units
        ):
            name = type(visit.layer).__name__
            raise ConfigError(
                f"a net that ends in {name} needs targets shaped as its output, since it "
                f"standardizes them; for other targets, remove {name} and scale them yourself"
            )
        if set(leaves(scored)) == set(outputs):
            standard |= zip(outputs, leaves(visit.input), strict=True)
            standard[own] = (own - units.mean.tensor) / units.std.tensor
    return map_leaves(lambda x: standard.get(x, x), net.output), map_leaves(
        lambda x: standard.get(x, x), target
    )


def reported(loss: Tensor, denominator: Tensor) -> dict[Stored, Tensor]:
    """The writes that store the loss and its denominator in the step's row of `LOSSES`."""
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


def backprop_program(net: Pass) -> Program:
    """From the gradients of the outputs to those of the inputs and of the parameters."""
    variables, inputs = trainable(net), leaves(net.input)
    seeds = feeds(OUTPUT_GRADS, shape_of(net.output))
    found = gradients(net.output, seeds, [*inputs, *(variable.tensor for variable in variables)])
    results = zip(named("input_grads", net.input), map(ops.splat, found), strict=False)
    return Program(
        dict(results), dict(zip(map(grad_place, variables), found[len(inputs) :], strict=True))
    )


def check_loss(loss: object, net: Pass, stacklevel: int = 3) -> None:
    if isinstance(loss, type) and issubclass(loss, Loss):
        raise ConfigError(f"the loss is a class; call it: {loss.__name__}()")
    if not isinstance(loss, Loss):
        advice = "; decorate a function with @mx.loss_function" if callable(loss) else ""
        raise ConfigError(f"{loss!r} is not a loss{advice}")
    loss._targets(shape_of(net.output))  # raises if the output doesn't fit the loss
    for message in loss._mistakes(net.output, lambda y: [v.layer._gives for v in net.endings(y)]):
        warnings.warn(message, stacklevel=stacklevel)
