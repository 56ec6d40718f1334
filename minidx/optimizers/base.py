"""`Optimizer`, the base of all optimizers: a rule that turns gradients and state into updates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, TypeAlias

from minidx import ops
from minidx.compiler.graph.opset import Stored
from minidx.compiler.graph.program import stored
from minidx.config import Config
from minidx.config.rules import POSITIVE, optional
from minidx.errors import ConfigError, ShapeError
from minidx.gradients import GradClass
from minidx.ops import Tensor
from minidx.optimizers.schedules import Schedule, value_at

STATE_PREFIX = "state:"
"""Each named state is an arena with this prefix, laid out as the parameters are."""

Limit: TypeAlias = Annotated[float | None, optional(POSITIVE)]


@dataclass(frozen=True)
class Weight:
    """One parameter array and its optimizer state, as `Optimizer.change` receives it.

    Attributes:
        value: The parameter before this step's update.
        grad: The gradient of the batch's loss with respect to the parameter.
        grad_class: The parameter's role, which tells whether to regularize it.
    """

    value: Tensor
    grad: Tensor
    grad_class: GradClass
    _place: Stored
    _writes: dict[Stored, Tensor] = field(default_factory=dict)
    _is_sparse: bool = False

    def state(self, name: str) -> Tensor:
        """Return the optimizer state `name`, as the previous step left it.

        A state has the parameter's shape, starts at 0, and is saved in checkpoints. Its name must
        be a Python identifier.
        """
        return stored(self._state_place(name))

    def keep(self, name: str, value: Tensor) -> Tensor:
        """Store `value` as the state `name` for the next step, and return `value`."""
        self._writes[self._state_place(name)] = self._fitted(value, f"the state {name!r}")
        return value

    def _state_place(self, name: str) -> Stored:
        if not name.isidentifier():
            raise ConfigError(f"an optimizer state's name must be an identifier, not {name!r}")
        return Stored(STATE_PREFIX + name, self._place.name, self._place.slot)

    def _fitted(self, value: object, what: str) -> Tensor:
        if not isinstance(value, Tensor) or value.batched:
            raise ShapeError(f"{what} of {self._place.name!r} must be {self.value}, not {value!r}")
        return ops.broadcast_to(value, self.value.shape)


@dataclass(frozen=True)
class Step:
    """The values that all parameters share in one training step.

    Attributes:
        t: The step number, counted from 0.
        loss: The batch's loss.
    """

    t: Tensor
    loss: Tensor
    _rate_scale: Tensor
    # The factor of an `eps`, for a loss whose gradients are tiny only because its targets are.
    _eps_scale: Tensor

    def value_of(self, rate: float | Schedule) -> Tensor:
        """Return a number as a tensor, or a schedule's value at this step."""
        return value_at(rate, self.t)

    def learning_rate(self, lr: float | Schedule, soft_start: int = 0) -> Tensor:
        """Return this step's learning rate, including warm-up and any reductions by `Plateau`.

        Args:
            lr: A number or a schedule.
            soft_start: The number of linear warm-up steps.
        """
        rate = self.value_of(lr) * self._rate_scale
        return rate * ops.minimum(1, (self.t + 1) / soft_start) if soft_start else rate


class Optimizer(Config, abstract=True):
    """The base class of optimizers.

    An optimizer is immutable, and the `Trainer` holds its state. To write one, subclass this class,
    declare the options as annotated fields, and define `change`.
    """

    # Whether the step is proportional to the loss, so that a negative loss would send it uphill.
    _scales_with_loss: ClassVar[bool] = False

    def change(self, weight: Weight, step: Step) -> Tensor:
        """Return the update to add to one parameter, computed with `minidx.ops`.

        For plain gradient descent it is `-step.learning_rate(self.lr) * weight.grad`.
        """
        raise ConfigError(f"{type(self).__name__} must define change(self, weight, step)")

    def changes(self, weights: Sequence[Weight], step: Step) -> list[Tensor]:
        """Return the update of each parameter, in the order of `weights`.

        By default it calls `change` for each. Override it for a rule that needs all gradients at
        once, such as clipping by their total norm.
        """
        return [self.change(weight, step) for weight in weights]

    def _after_update(self) -> list["Transform"]:
        """These get each updated weight as its `grad`. `LRScale` doesn't scale what they add."""
        return []

    def _rate(self, step: Step) -> Tensor | None:
        """The learning rate, for records of a run."""
        lr = getattr(self, "lr", None)
        return None if lr is None else step.learning_rate(lr, getattr(self, "soft_start", 0))


Transform: TypeAlias = Callable[[Sequence[Weight], Step], list[Tensor]]
"""One link of an optimizer. What it gives for each weight is the `grad` that the next link gets."""


def chained(transforms: Sequence[Transform], weights: Sequence[Weight], step: Step) -> list[Tensor]:
    for transform in transforms:
        pairs = zip(weights, transform(weights, step), strict=True)
        weights = [replace(weight, grad=grad) for weight, grad in pairs]
    return [weight.grad for weight in weights]


def check_momentum(weight: Weight, momentum: float) -> None:
    if momentum and weight._is_sparse:
        raise ConfigError(
            f"{weight._place.name!r} is sparse, so a step updates only the rows in its batch, but "
            "momentum must update every row; use momentum=0, Adam, or sparse=False"
        )


def whole_net_dot(a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
    return sum((ops.sum(x * y) for x, y in zip(a, b, strict=True)), ops.constant(0))


def running_mean(weight: Weight, name: str, decay: float, value: Tensor) -> Tensor:
    """Advance the exponential moving average `name`."""
    return weight.keep(name, decay * weight.state(name) + (1 - decay) * value)
