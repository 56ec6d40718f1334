"""Reads what a layer's declared base says, so that its shape rule is stated once.

`class Linear(Layer[tuple[I], tuple[O], ...])` with the fields `in_features: I` and
`out_features: O` takes `(in_features,)` and gives `(out_features,)`.
"""

import operator
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from minidx.config import Config, cached_by_class, field_types, is_built_in
from minidx.errors import ShapeError
from minidx.layers import sizes
from minidx.layers.sizes import bind_variables, filled
from minidx.shapes import NestedShape, is_tuple, show, tuple_of
from minidx.shapes.polynomials import Polynomial

_OPERATORS: dict[object, Callable[[Polynomial, Polynomial], Polynomial]] = {
    sizes.Plus: operator.add,
    sizes.Times: operator.mul,
}


class Declared(NamedTuple):
    """The shapes and the gradient type in a layer's base.

    Each size is a `Polynomial` in field names and free type variables, or `None` if it is unknown.
    `fields` maps each type variable to its field. `grads` is the `G` of a user's layer.
    """

    takes: NestedShape | None = None
    gives: NestedShape | None = None
    fields: Mapping[object, str] = {}
    grads: object = Any


@cached_by_class
def declared_by(cls: type[Config], *bases: type) -> Declared:
    """`bases` are `Layer` and `SameShape`."""
    for owner in cls.__mro__:
        for base in vars(owner).get("__orig_bases__", ()):
            if typing.get_origin(base) in bases:
                fields = {hint: name for name, hint in field_types(owner).items()}
                *shapes, grads = typing.get_args(base)
                takes, gives = [pattern_of(shape, fields) for shape in shapes] or [None, None]
                return Declared(takes, gives, fields, Any if is_built_in(owner) else grads)
    return Declared()


def pattern_of(shape: object, fields: Mapping[object, str]) -> NestedShape | None:
    items = typing.get_args(shape)
    if typing.get_origin(shape) is not tuple or ... in items:
        return None
    if any(typing.get_origin(item) is tuple for item in items):
        return tuple_of(pattern_of(member, fields) for member in items)
    return tuple(_size(item, fields) for item in items)


def _size(size: object, fields: Mapping[object, str]) -> Polynomial | None:
    origin, arguments = typing.get_origin(size), typing.get_args(size)
    if origin is Literal:
        return Polynomial.of(int(arguments[0]))
    if origin in _OPERATORS:
        a, b = (_size(argument, fields) for argument in arguments)
        return a and b and _OPERATORS[origin](a, b)
    return Polynomial.of(fields.get(size, repr(size))) if isinstance(size, typing.TypeVar) else None


def ends_in(shape: NestedShape | None, declared: NestedShape | None) -> bool:
    if shape is None or declared is None:
        return True
    if is_tuple(shape) or is_tuple(declared):
        is_alike = is_tuple(shape) == is_tuple(declared) and len(shape) == len(declared)
        return is_alike and all(map(ends_in, shape, declared))
    pairs = zip(reversed(declared), reversed(shape), strict=False)
    return len(shape) >= len(declared) and all(n in (None, m) for n, m in pairs)


def check_output(layer: Config, rule: Declared, given: NestedShape, traced: NestedShape) -> None:
    """Raise if the traced shape differs from the declared one."""
    values = dict(vars(layer))
    bind_variables(rule.takes, given, values)
    if not ends_in(traced, declared := filled(rule.gives, values)):
        advice = "; correct its base class, using mx.Plus and mx.Times for sizes"
        raise wrong_output(layer, declared, given, traced, advice)


def wrong_output(
    layer: object,
    declared: NestedShape | None,
    given: NestedShape | None,
    found: NestedShape | None,
    advice: str = "",
) -> ShapeError:
    return ShapeError(
        f"{layer!r} is declared to give shape {show(declared)} for {show(given)}, but its forward "
        f"gives {show(found)}{advice}"
    )
