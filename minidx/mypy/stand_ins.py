"""Layers that stand in for those which can't be built while type checking."""

from collections.abc import Callable
from typing import Any, TypeAlias

from minidx.layers.base import AnyLayer, Layer
from minidx.mypy.unknowns import Undecided, choose, explore
from minidx.shapes import AnyShape, PartialShape

_StandIn: TypeAlias = Layer[AnyShape, AnyShape, Any]

# No built-in rule tells ranks above 4 apart.
ANY_RANK: tuple[PartialShape, ...] = tuple((None,) * rank for rank in range(1, 5))


def possible(rule: Callable[[], PartialShape | None]) -> tuple[PartialShape | None, ...]:
    """Every shape that `rule` can give, with `None` for the sizes that depend on an unknown."""

    def run() -> PartialShape | None:
        shape = rule()
        return shape and tuple(size if isinstance(size, int) else None for size in shape)

    try:
        return explore(run)
    except Undecided:
        return ANY_RANK


class Uncertain(_StandIn, abstract=True):
    """A built-in layer with an `Unknown` among its arguments. It keeps that to itself."""

    layer: AnyLayer

    def input_shape(self) -> PartialShape | None:
        return choose(possible(self.layer.input_shape))

    def output_shape(self, shape: PartialShape | None) -> PartialShape | None:
        return choose(possible(lambda: self.layer.output_shape(shape)))

    def _keeps_shape(self) -> bool:
        return self.layer._keeps_shape()

    def __repr__(self) -> str:
        return explore(self.layer.__repr__)[0]


class Declared(_StandIn, abstract=True):
    """A layer known only by its type: a user's own, or one that an annotation describes.

    `fields` names the argument behind each size of `takes`. A layer with `own_rule` overrides the
    shape rule, so nothing says what it does with leading axes.
    """

    text: str
    takes: PartialShape | None = None
    gives: PartialShape | None = None
    fields: tuple[str | None, ...] = ()
    own_rule: bool = False

    def input_shape(self) -> PartialShape | None:
        return self.takes or choose(ANY_RANK)

    def output_shape(self, shape: PartialShape | None) -> PartialShape | None:
        leading: PartialShape = ()
        if shape and self.takes:
            if self.own_rule and len(shape) != len(self.takes):
                return choose(ANY_RANK)
            leading = self._leading_axes(shape, self.takes, self.fields or self.takes)
        elif shape and self.gives:
            leading = choose(((), shape[:-1]))
        return (*leading, *self.gives) if self.gives else choose(ANY_RANK)

    def __repr__(self) -> str:
        return self.text


class Keeping(_StandIn, abstract=True):
    """A layer known only to give back the shape that it takes."""

    text: str

    def output_shape(self, shape: PartialShape | None) -> PartialShape | None:
        return shape

    def _keeps_shape(self) -> bool:
        return True

    def __repr__(self) -> str:
        return self.text
