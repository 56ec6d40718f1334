"""A gradient container as views onto one flat buffer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from minidx.compiler.storage import LINE, Slot, extent
from minidx.gradients import MARKERS, ArrayGrads, ClassWrapper, GradClass, Gradients, TupleGrads
from minidx.shapes import Array
from minidx.shapes.nested import Nested, leaves
from minidx.shapes.strides import round_up

_EMPTY, _new = TupleGrads[()](), object.__new__


@dataclass(frozen=True)
class Member:
    """One array of a container."""

    slot: Slot
    grad_class: GradClass


class Layout:
    """Where a container's arrays lie in a buffer of `size` elements. `layout_for` gives one."""

    def __init__(self, structure: Nested[Member]) -> None:
        self.structure, self.slots = structure, [member.slot for member in leaves(structure)]
        self.size = extent(self.slots)
        self._make = _maker(structure) if structure != () else lambda flat: TupleGrads()

    def wrap(self, flat: Array) -> Gradients:
        container = self._make(flat)
        container._flat, container._layout = flat, self
        return container

    @staticmethod
    def of(container: Gradients) -> Layout:
        """The layout of the model that the container came from, or else a plain one."""
        if isinstance(known := container._layout or container._like, Layout):
            return known
        arrays, end = container.leaves(), 0

        def members(inner: object) -> Nested[Member]:
            nonlocal end
            if isinstance(inner, ClassWrapper):
                return members(inner.inner)
            if isinstance(inner, tuple):
                return tuple(map(members, inner))
            _, array, grad_class = next(arrays)
            end = (slot := Slot.dense(array.shape, round_up(end, LINE // 4))).end
            return Member(slot, grad_class)

        return layout_for(members(container))


layout_for = functools.lru_cache(maxsize=256)(Layout)  # so that equal models share one layout


def _maker(structure: Nested[Member]) -> Callable[[Array], Gradients]:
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
