"""Checks the gradient type in the base of a user's layer against what its `forward` declares."""

import dataclasses
import typing
import warnings
from collections.abc import Mapping
from typing import Any, cast

from minidx.config import Config, is_size_variable
from minidx.gradients import (
    MARKERS,
    ArrayGrads,
    ClassMarker,
    ClassWrapper,
    TupleGrads,
    class_by_rank,
)
from minidx.layers.annotations import Declared, ends_in, pattern_of
from minidx.layers.sizes import filled
from minidx.layers.trace import Structure

WRONG_TYPE = (
    "the gradient type in the base of {} is not that of the parameters which its forward declares"
)


def marker_of(structure: Structure) -> type[ClassMarker] | None:
    return None if isinstance(structure, tuple) else MARKERS.get(structure.grad_class)


def _fits(hint: object, structure: Structure, layer: Config, rule: Declared) -> bool:
    """Whether the type `hint` may be that of `structure`. One that can't be read fits anything."""
    kind, inside = typing.get_origin(hint) or hint, typing.get_args(hint)
    is_bare = typing.get_origin(hint) is None
    if kind not in (TupleGrads, ClassWrapper, ArrayGrads):
        return True
    if isinstance(structure, tuple):
        if kind is not TupleGrads:
            return False
        if is_bare or any(map(_is_unpacked, inside)):
            return True
        members = (_fits(*pair, layer, rule) for pair in zip(inside, structure, strict=True))
        return len(inside) == len(structure) and all(members)
    marker, found = marker_of(structure), structure.tensor.shape
    if kind is not (ClassWrapper if marker else ArrayGrads):
        return False
    if is_bare:
        return True
    if marker:
        is_same = inside[1] is marker or inside[1] not in ClassMarker.__subclasses__()
        unmarked = dataclasses.replace(structure, grad_class=class_by_rank(len(found)))
        return is_same and _fits(inside[0], unmarked, layer, rule)
    shape = filled(pattern_of(inside[0], rule.fields), vars(layer))
    if shape is None or any(map(_is_unpacked, typing.get_args(inside[0]))):
        return True
    return len(shape) == len(found) and ends_in(found, shape)


def _is_unpacked(hint: object) -> bool:
    return typing.get_origin(hint) is typing.Unpack or getattr(hint, "__unpacked__", False)


def _annotation(structure: Structure, names: Mapping[int, str]) -> str:
    if isinstance(structure, tuple):
        members = ", ".join(_annotation(member, names) for member in structure)
        return f"mx.TupleGrads[{members}]" if structure else "mx.NoGrads"
    # In a layer with sizes, any other may depend on them.
    items = (
        names.get(n, "int" if names and n > 1 else f"Literal[{n}]") for n in structure.tensor.shape
    )
    array = f"mx.ArrayGrads[tuple[{', '.join(items) or '()'}]]"
    return f"mx.ClassWrapper[{array}, mx.{m.__name__}]" if (m := marker_of(structure)) else array


def check_gradient_type(layer: Config, rule: Declared, structure: Structure) -> None:
    """A wrong type misleads only the type checker, so it is a warning."""
    if rule.grads is not Any and not _fits(rule.grads, structure, layer, rule):
        names = {
            getattr(layer, field): cast(Any, hint).__name__
            for hint, field in rule.fields.items()
            if is_size_variable(hint)
        }
        warnings.warn(
            f"{WRONG_TYPE.format(type(layer).__name__)}; write {_annotation(structure, names)}",
            stacklevel=2,
        )
