"""The links that the built-in optimizers chain around their own rule."""

from collections.abc import Callable, Collection, Sequence

from minidx import ops
from minidx.errors import ConfigError
from minidx.gradients import GradClass
from minidx.ops import Tensor
from minidx.ops.reductions import shrinkage
from minidx.optimizers.base import Step, Transform, Weight, whole_net_dot


def each(rule: Callable[[Weight, Step], Tensor]) -> Transform:
    return lambda weights, step: [rule(weight, step) for weight in weights]


def clip(limit: float | None) -> Transform:
    """Clips each element."""
    return each(lambda w, _: w.grad if limit is None else ops.clamp(w.grad, -limit, limit))


def clip_by_norm(limit: float | None) -> Transform:
    def transform(weights: Sequence[Weight], step: Step) -> list[Tensor]:
        grads = [weight.grad for weight in weights]
        if limit is None:
            return grads
        scale = shrinkage(*grads)
        grads = [grad * scale for grad in grads]
        norm = ops.sqrt(whole_net_dot(grads, grads))
        shrink = ops.minimum(1 / scale, limit / (norm + 1e-6 * scale))
        return [grad * shrink for grad in grads]

    return transform


def add_weights(factor: Tensor | float, classes: Collection[GradClass]) -> Transform:
    """Weight decay: adds `factor` times each weight of these classes."""
    return each(lambda w, _: w.grad + factor * w.value if w.grad_class in classes else w.grad)


def lookahead(k: int, alpha: float) -> Transform:
    def rule(weight: Weight, step: Step) -> Tensor:
        if weight._is_sparse:
            raise ConfigError(
                f"{weight._place.name!r} is sparse, so a step updates only the rows in its batch, "
                "but Ranger's Lookahead must update every row; use RAdam, or sparse=False"
            )
        phase, new = step.t - k * ops.floor(step.t / k), weight.grad
        slow = weight.keep("slow", ops.where(phase, weight.state("slow"), weight.value))
        return ops.where(phase < k - 1, new, slow + alpha * (new - slow))

    return each(rule)
