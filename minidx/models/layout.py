"""A net's gradient container, as views onto a buffer that is laid out as its parameters are."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from minidx.compiler.storage import Slot, extent
from minidx.gradients import (
    MARKERS,
    ArrayGrads,
    ClassWrapper,
    GradClass,
    Gradients,
    TupleGrads,
)
from minidx.layers.scope import Structure
from minidx.shapes import Array
from minidx.shapes.nested import Nested, leaves, map_leaves

Layout: TypeAlias = Callable[[Array], Gradients]

_EMPTY, _new = TupleGrads[()](), object.__new__


@dataclass(frozen=True)
class _Leaf:
    slot: Slot
    grad_class: GradClass


def layout_of(structure: Structure) -> tuple[slice, Layout]:
    """The slice of the buffer that holds these parameters, and a function that wraps that slice."""
    slots = [variable.place.slot for variable in leaves(structure)]
    start = min((slot.offset for slot in slots), default=0)
    relative = map_leaves(
        lambda v: _Leaf(replace(v.place.slot, offset=v.place.slot.offset - start), v.grad_class),
        structure,
    )
    return slice(start, extent(slots)), _shared_layout(relative)


@functools.lru_cache(maxsize=256)  # so that equal models share one layout
def _shared_layout(structure: Nested[_Leaf]) -> Layout:
    make = _maker(structure) if structure != () else lambda flat: TupleGrads()

    def layout(flat: Array) -> Gradients:
        container = make(flat)
        container._flat, container._layout = flat, layout
        return container

    return layout


def _maker(structure: Nested[_Leaf]) -> Layout:
    """Training loops build a container in every step, so these closures do the minimum."""
    if structure == ():
        return lambda flat: _EMPTY
    if isinstance(structure, tuple):
        members = [_maker(member) for member in structure]
        if len(members) == 2:  # the common case; a comprehension would cost another call
            first, second = members
            return lambda flat: TupleGrads((first(flat), second(flat)))
        return lambda flat: tuple.__new__(TupleGrads, [member(flat) for member in members])
    view, marker = structure.slot.view, MARKERS.get(structure.grad_class)

    def array(flat: Array) -> Gradients:
        made = _new(ArrayGrads)
        made._source = view, flat
        return made

    if marker is None:
        return array

    def wrapper(flat: Array) -> Gradients:
        made = _new(ClassWrapper)
        made._source, made.marker = (array, flat), marker
        return made

    return wrapper
