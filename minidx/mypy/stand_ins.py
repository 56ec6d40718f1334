"""Layers that stand in for those which can't be built while type checking."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

from minidx.layers.base import AnyLayer, Layer, with_leading
from minidx.layers.sizes import bind_variables, filled, names_in
from minidx.shapes import AnyShape, NestedShape, PartialShape, is_tuple
from minidx.shapes.symbols import without_unknowns
from minidx.shapes.unknowns import Undecided, choose, explore

_StandIn: TypeAlias = Layer[AnyShape, AnyShape, Any]


class _AnyTuple(tuple[PartialShape, ...]):
    """The shape of a tuple of unknown length. `len` raises `Undecided`."""

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        raise Undecided


ANY_TUPLE = _AnyTuple([(None,)])

# No built-in rule tells ranks above 4 apart.
ANY_SHAPE: tuple[NestedShape, ...] = (*((None,) * rank for rank in range(1, 5)), ANY_TUPLE)


def possible(rule: Callable[[], NestedShape | None]) -> tuple[NestedShape | None, ...]:
    """Every shape that `rule` can give, with `None` for the sizes that depend on an unknown."""
    try:
        return tuple(dict.fromkeys(explore(lambda: without_unknowns((rule(),))[0])))
    except Undecided:
        return ANY_SHAPE


class Uncertain(_StandIn, abstract=True):
    """Wraps a built-in layer that has an `Unknown` argument, and keeps that out of its shapes."""

    layer: AnyLayer

    _takes_tuples: ClassVar[bool] = True

    def input_shape(self) -> NestedShape | None:
        return choose(possible(self.layer.input_shape))

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        return choose(possible(lambda: self.layer._shape_after(shape)))

    def _keeps_shape(self) -> bool:
        return self.layer._keeps_shape()

    def __repr__(self) -> str:
        return explore(self.layer.__repr__)[0]


class Declared(_StandIn, abstract=True):
    """A layer known only by its type: a user's own, or one that an annotation describes.

    Sizes in `takes` and `gives` may be polynomials in the names in `known`, and in other names that
    are matched against the input. A layer with `own_rule` overrides `output_shape`, so its effect
    on leading axes is unknown.
    """

    text: str
    takes: NestedShape | None = None
    gives: NestedShape | None = None
    known: tuple[tuple[str, Any], ...] = ()
    own_rule: bool = False

    _takes_tuples: ClassVar[bool] = True

    def input_shape(self) -> NestedShape | None:
        return filled(self.takes, dict(self.known)) or choose(ANY_SHAPE)

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        leading: NestedShape | None = ()
        values = dict(self.known)
        if shape is not None and self.takes:
            if self.own_rule and (is_tuple(shape) or len(shape) != len(self.takes)):
                return choose(ANY_SHAPE)
            leading = self._leading_axes(
                shape, filled(self.takes, values) or (), names_in(self.takes)
            )
            bind_variables(self.takes, shape, values)
        elif shape and self.gives:
            leading = choose(((), (None,) if is_tuple(shape) else shape[:-1]))
        if leading is None or not self.gives or _has_unknown_member(self.gives):
            return choose(ANY_SHAPE)
        return with_leading(leading, filled(self.gives, values) or ())

    def __repr__(self) -> str:
        return self.text


class Keeping(_StandIn, abstract=True):
    """A layer known only to preserve the shape of its input."""

    text: str

    _takes_tuples: ClassVar[bool] = True

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        return shape

    def _keeps_shape(self) -> bool:
        return True

    def __repr__(self) -> str:
        return self.text


def _has_unknown_member(shape: NestedShape | None) -> bool:
    return shape is None or (is_tuple(shape) and any(map(_has_unknown_member, shape)))
