"""One loss for each member of a tuple."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, ClassVar

from minidx import ops
from minidx.compiler.graph.tensor import Value
from minidx.config.rules import NON_NEGATIVE, Rule, instance_of
from minidx.errors import ConfigError, ShapeError
from minidx.losses.base import Loss, Targets
from minidx.ops import Tensor
from minidx.shapes import NestedShape, is_tuple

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
        return self._sum([ops.mean(loss.forward(a, b)) for loss, a, b in members])

    def _by_row(self, output: Any, target: Any, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        # Each is scaled alone, since class weights give a member a total weight of its own.
        members = zip(self.losses, output, target, strict=True)
        total = self._sum([loss._by_row(a, b, weight)[0] for loss, a, b in members])
        return total, ops.batch_size() if weight is None else ops.batch_sum(weight)

    def _squares(self) -> list[float] | None:
        found = []
        for weight, loss in zip(self.weights or [1] * len(self.losses), self.losses, strict=True):
            if (inner := loss._squares()) is None:
                return None
            found += [weight * share for share in inner]
        return found

    def _mistakes(self, output: Any, endings: Callable[[Value], list[str]]) -> list[str]:
        members = zip(self.losses, output, strict=True)
        return [text for loss, member in members for text in loss._mistakes(member, endings)]

    def _written_arguments(self) -> Iterator[tuple[str, object]]:
        yield from (("", loss) for loss in self.losses)
        if self.weights is not None:
            yield ("weights=", self.weights)
