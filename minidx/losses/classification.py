"""Losses for targets that are labels or probabilities."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, replace
from typing import Annotated, ClassVar, TypeAlias

from minidx import ops
from minidx.compiler.graph.tensor import Value
from minidx.config import new_option
from minidx.config.rules import INTEGER, NON_NEGATIVE, Fraction, NonNegative, Rule, optional
from minidx.errors import ShapeError
from minidx.losses.base import Loss, Target
from minidx.ops import Tensor
from minidx.shapes import Shape
from minidx.shapes.nested import leaves

_WEIGHTS = Rule(
    "a number of 0 or more, a sequence of them, or None",
    lambda v: v is None or all(map(NON_NEGATIVE.accepts, v if isinstance(v, tuple) and v else [v])),
)
_Weights: TypeAlias = Annotated[float | tuple[float, ...] | list[float] | None, _WEIGHTS]


def _weighed(weight: Tensor, term: Tensor) -> Tensor:
    """Their product, which is 0 for a weight of 0 even if the term is infinite."""
    return weight * ops.where(weight, term, 0)


def _target_shape(loss: Loss, output_shape: Shape) -> Shape:
    """`loss.target_shape`, after the base class's checks."""
    return leaves(Loss._targets(loss, output_shape))[0][0].shape


class _Weighted(Loss, abstract=True):
    weight: _Weights = None

    def _weights(self, name: str, output: Tensor, axis: int = -1) -> Tensor | float:
        """The option `name`, which is one number, or one for each index of `axis`."""
        values = getattr(self, name)
        if not isinstance(values, tuple):
            return 1.0 if values is None else float(values)
        if len(values) not in (1, (output.shape or (1,))[axis]):
            raise ShapeError(
                f"{type(self).__name__} has {len(values)} values in {name}, "
                f"but the net's output has shape {output.shape}"
            )
        return ops.constant(values)


class _Binary(Loss, abstract=True):
    def _targets(self, output_shape: Shape) -> list[Target]:
        return [Target("probabilities", _target_shape(self, output_shape))]


class BCE(_Binary, _Weighted):
    """Binary cross-entropy on probabilities, for a net that ends in `Sigmoid`.

    Targets are from 0 to 1, and have the output's shape. As in PyTorch, each logarithm is at least
    -100, and the gradient's denominator is at least 1e-12. `BCEWithLogits` is numerically more
    stable.

    Args:
        weight: A factor for the loss: one number, or one for each output on the last axis.
    """

    _mistaken_endings: ClassVar[Mapping[str, str]] = {
        "scores": "BCE takes probabilities and is NaN outside 0..1; use BCEWithLogits, or end in "
        "Sigmoid"
    }

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        fixed = ops.stop_gradient(output)
        is_inside = fixed * (1 - fixed) > 1e-12
        p = ops.where(is_inside, output, fixed)
        log_p, log_not_p = ops.maximum(ops.log(p), -100), ops.maximum(ops.log1p(-p), -100)
        value = -(target * log_p + (1 - target) * log_not_p)
        # `output - fixed` is zero with derivative 1, which gives a finite gradient at 0 and 1.
        slope = ops.where(is_inside, 0, (fixed - target) * 1e12)
        return (value + slope * (output - fixed)) * self._weights("weight", output)


class BCEWithLogits(_Binary, _Weighted):
    """Binary cross-entropy on logits. It applies the sigmoid itself, in a numerically stable way.

    The net must not end in `Sigmoid`. Targets are from 0 to 1, and have the output's shape.

    Args:
        weight: A factor for the loss: one number, or one for each output on the last axis.
        pos_weight: A further factor for positive targets, in the same form.
    """

    _: KW_ONLY
    pos_weight: _Weights = None

    _mistaken_endings: ClassVar[Mapping[str, str]] = {
        "sigmoid": "BCEWithLogits applies the sigmoid itself; remove the final Sigmoid, or use BCE"
    }

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        weight = self._weights("weight", output)
        positive = weight * target * self._weights("pos_weight", output)
        negative = weight * (1 - target)
        return _weighed(positive, ops.softplus(-output)) + _weighed(negative, ops.softplus(output))


class Hinge(_Binary):
    """The hinge loss of a binary classifier, on raw scores.

    Targets are 0 or 1, not -1 or 1. The loss is `max(0, 1 - output)` for a target of 1, and
    `max(0, 1 + output)` for a target of 0.
    """

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return target * ops.relu(1 - output) + (1 - target) * ops.relu(1 + output)


def _reversed_axes(x: Tensor) -> Tensor:
    return ops.transpose(x) if len(x.shape) > 1 else x


class _OfLogits(_Weighted, abstract=True):
    """Compares logits, with the classes on the first axis, with labels or distributions."""

    def _targets(self, output_shape: Shape) -> list[Target]:
        shape = _target_shape(self, output_shape)
        labels = [Target("labels", shape[1:], shape[0])] if shape else []
        return [Target("distribution", shape), *labels]

    def _mistakes(self, output: Tensor, endings: Callable[[Value], list[str]]) -> list[str]:
        name, kinds, found = type(self).__name__, endings(output), []
        if output.shape[:1] == (1,):
            found.append(
                f"{name} of one output is always 0; give each class an output, or use BCEWithLogits"
            )
        if "softmax" in kinds:
            found.append(
                f"{name} takes logits and applies softmax itself, so after a final Softmax the net "
                "learns slowly; remove the Softmax, or use BCE"
            )
        if len(output.shape) > 1 and "scores" in kinds:
            found.append(
                f"{name} takes the classes on the first axis of shape {output.shape}, but the last "
                "layer puts its scores on the last; end the net in Transpose()"
            )
        return found

    def _distribution(self, output: Tensor, target: Tensor) -> Tensor:
        """The targets, with the classes last."""
        target = _reversed_axes(target)
        return ops.one_hot(target, output.shape[0]) if target.dtype == "int32" else target

    def _term(self, share: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
        """Each class's factor and cost, from its target probability and its prediction."""
        raise NotImplementedError

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        log_p = ops.log_softmax(_reversed_axes(output))
        factor, cost = self._term(self._distribution(output, target), log_p)
        return ops.sum(_weighed(self._weighted(factor, output, target), cost), -1)

    def _ignored(self, target: Tensor) -> Tensor | None:
        """A mask of the labels that don't count."""
        return None

    def _weighted(self, shares: Tensor, output: Tensor, target: Tensor) -> Tensor:
        shares, ignored = shares * self._weights("weight", output, axis=0), self._ignored(target)
        return shares if ignored is None else ops.where(ignored[..., None], 0, shares)

    def _row_weight(self, output: Tensor, target: Tensor) -> Tensor | None:
        if target.dtype == "float" or (self.weight is None and self._ignored(target) is None):
            return None
        weights = self._weighted(self._distribution(output, target), output, target)
        return ops.mean(ops.sum(weights, -1))


class CrossEntropy(_OfLogits):
    """Cross-entropy on logits, for classification.

    It applies softmax itself, so the net must not end in `Softmax`. The classes are on the sample's
    first axis, as in PyTorch. Targets are integer labels, or probability distributions with the
    output's shape.

    Args:
        weight: Class weights, with one number for each class.
        label_smoothing: The fraction of each target that is spread evenly over all classes.
        ignore_index: A label that doesn't count, such as that of padding. The loss is the mean over
            the other labels.
    """

    label_smoothing: Fraction = new_option(default=0.0)
    ignore_index: Annotated[int | None, optional(INTEGER)] = new_option(default=None)

    def _targets(self, output_shape: Shape) -> list[Target]:
        forms = super()._targets(output_shape)
        return [replace(f, ignored=self.ignore_index) if f.classes else f for f in forms]

    def _ignored(self, target: Tensor) -> Tensor | None:
        if self.ignore_index is None or target.dtype == "float":
            return None
        return ops.equal(_reversed_axes(target), self.ignore_index)

    def _term(self, share: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
        if self.label_smoothing:
            share = share * (1 - self.label_smoothing) + self.label_smoothing / share.shape[-1]
        return share, -log_p


class Focal(_OfLogits):
    """Focal loss: cross-entropy in which rows that the net already classifies well count less.

    Each class's term is multiplied by `(1 - p) ** gamma`, where `p` is its predicted probability.
    Logits and targets are as in `CrossEntropy`.

    Args:
        gamma: The focusing exponent. 0 gives `CrossEntropy`.
        weight: Class weights, with one number for each class.
    """

    gamma: NonNegative = 2.0
    _: KW_ONLY
    weight: _Weights = None

    def _term(self, share: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
        log_p = ops.where(share, log_p, 0)  # a masked class must not reach the product's gradient
        return share, -log_p * ops.abs_pow(ops.expm1(log_p), self.gamma)


class KLDiv(_OfLogits):
    """The Kullback-Leibler divergence `sum(t * log(t / p))`, as used for distillation.

    `t` is the target distribution, and `p` is the softmax of the output. Logits and targets are as
    in `CrossEntropy`. Unlike with PyTorch's `KLDivLoss`, the net needs no final log-softmax.

    Args:
        weight: Class weights, with one number for each class.
    """

    _: KW_ONLY
    weight: _Weights = None

    def _term(self, share: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
        return share, ops.log(ops.where(share, share, 1)) - log_p
