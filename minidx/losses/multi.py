"""Losses that are made of others: one for each member of a tuple, or one in other units."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from minidx import ops
from minidx.compiler.graph.tensor import Value, copied
from minidx.config.rules import NON_NEGATIVE, Rule, instance_of
from minidx.errors import ConfigError, ShapeError
from minidx.losses.base import Loss, Targets
from minidx.losses.units import standardized
from minidx.ops import Tensor
from minidx.shapes import NestedShape, is_tuple
from minidx.shapes.nested import map_leaves

_WEIGHTS = Rule(
    "a tuple of numbers of 0 or more, or None",
    lambda v: v is None or (isinstance(v, tuple) and all(map(NON_NEGATIVE.accepts, v))),
)


class MultiLoss(Loss):
    """A weighted sum of losses, for a net whose output is a tuple.

    The targets are a tuple too. Loss `k` compares member `k` of the output with member `k` of the
    targets.

    Args:
        *losses: Two or more losses, one for each member of the output.
        weights: A factor for each loss. By default all are 1.
    """

    losses: tuple[Loss, ...]
    weights: Annotated[tuple[float, ...] | None, _WEIGHTS] = None

    _takes_tuples: ClassVar[bool] = True

    def __init__(self, *losses: Loss, weights: Sequence[float] | None = None) -> None:
        self._assign({"losses": losses, "weights": weights})

    def _check(self) -> None:
        for k, loss in enumerate(self.losses):
            instance_of(Loss).check(f"MultiLoss: member {k}", loss)
        if len(self.losses) < 2:
            raise ConfigError(
                "MultiLoss needs two or more losses, one for each member of the output"
            )
        if self.weights is not None and len(self.weights) != len(self.losses):
            raise ConfigError(
                f"MultiLoss has {len(self.losses)} losses, but {len(self.weights)} weights"
            )

    def _with_members(self, output_shape: NestedShape) -> Iterator[tuple[Loss, NestedShape]]:
        if not is_tuple(output_shape) or len(output_shape) != len(self.losses):
            raise ShapeError(
                f"{self!r} takes a tuple of {len(self.losses)}, but the output has shape "
                f"{output_shape}"
            )
        return zip(self.losses, output_shape, strict=True)

    def target_shape(self, output_shape: NestedShape) -> NestedShape:
        return tuple(loss.target_shape(shape) for loss, shape in self._with_members(output_shape))

    def _targets(self, output_shape: NestedShape) -> Targets:
        return tuple(loss._targets(shape) for loss, shape in self._with_members(output_shape))

    def _sum(self, terms: Sequence[Tensor]) -> Tensor:
        return ops.linear_combination(*zip(self.weights or [1] * len(terms), terms, strict=True))

    def forward(self, output: tuple[Any, ...], target: tuple[Any, ...]) -> Tensor:
        members = zip(self.losses, output, target, strict=True)
        return self._sum([ops.mean(loss._scored(a, b)) for loss, a, b in members])

    def _by_row(self, output: Any, target: Any, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        # Each is scaled alone, since class weights give a member a total weight of its own.
        members = zip(self.losses, output, target, strict=True)
        total = self._sum([loss._by_row(a, b, weight)[0] for loss, a, b in members])
        return total, ops.batch_size() if weight is None else ops.batch_sum(weight)

    def _standardizes(self) -> bool:
        return all(loss._standardizes() for loss in self.losses)

    def _is_squares(self) -> bool:
        return all(loss._is_squares() for loss in self.losses)

    def _residuals(self, output: Any, target: Any) -> list[Tensor]:
        members = zip(self.weights or [1] * len(output), self.losses, output, target, strict=True)
        return [r * weight**0.5 for weight, loss, a, b in members for r in loss._residuals(a, b)]

    def _mistakes(self, output: Any, endings: Callable[[Value], list[str]]) -> list[str]:
        members = zip(self.losses, output, strict=True)
        return [text for loss, member in members for text in loss._mistakes(member, endings)]

    def _written_arguments(self) -> Iterator[tuple[str, object]]:
        yield from (("", loss) for loss in self.losses)
        if self.weights is not None:
            yield ("weights=", self.weights)


class InUnits(Loss):
    """A loss in units of your choice, for a net that ends in `Unstandardize`.

    Args:
        loss: Any loss.
        units: With `"standardized"` it gets standardized outputs and targets, so its options are in
            standard deviations. With `"original"` it is computed in the units of the targets.
    """

    loss: Loss
    units: Literal["standardized", "original"]

    _takes_tuples: ClassVar[bool] = True

    def _converted(self, output: Any, target: Any) -> tuple[Any, Any]:
        """The new tensors have no known units, so the inner loss takes them as they are."""
        if self.units == "standardized":
            return standardized(output, target)
        return map_leaves(copied, output), target

    def target_shape(self, output_shape: NestedShape) -> NestedShape:
        return self.loss.target_shape(output_shape)

    def _targets(self, output_shape: NestedShape) -> Targets:
        return self.loss._targets(output_shape)

    def forward(self, output: Any, target: Any) -> Tensor:
        return self.loss._scored(*self._converted(output, target))

    def _by_row(self, output: Any, target: Any, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.loss._by_row(*self._converted(output, target), weight)

    def _standardizes(self) -> bool:
        return True

    def _is_squares(self) -> bool:
        return self.loss._is_squares()

    def _residuals(self, output: Any, target: Any) -> list[Tensor]:
        return self.loss._residuals(*self._converted(output, target))

    def _mistakes(self, output: Any, endings: Callable[[Value], list[str]]) -> list[str]:
        return self.loss._mistakes(output, endings)
