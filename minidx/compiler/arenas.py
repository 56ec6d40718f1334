"""The memory that outlives a call: a model's parameters and statistics, an optimizer's state."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from minidx.compiler.backends.base import Placement
from minidx.compiler.storage import Slot, aligned_zeros, extent
from minidx.shapes import Array

_by_owner: weakref.WeakValueDictionary[int, Arena] = weakref.WeakValueDictionary()


def _owner(array: Array) -> int:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else id(array)


class Arena:
    """A flat buffer of named arrays, which start as zeros. `kind` says what they are, and
    `description` whose. A call that changes them holds `lock`.

    An arena with a `source` stands in for that array, which back ends can't use where it is. It is
    filled from the source before each call, and copied back afterwards.
    """

    placement: Placement
    values: Array

    def __init__(self, kind: str, slots: Mapping[str, Slot], source: Array | None = None) -> None:
        self.kind, self.slots, self.source = kind, slots, source
        self.lock, self.description = threading.RLock(), ""
        self._names = {slot: name for name, slot in slots.items()}

    def allocated(self, placement: Placement) -> Arena:
        self.placement = placement
        self.values = aligned_zeros((extent(self.slots.values()),), placement.dtype)
        if self.source is None:
            _by_owner[_owner(self.values)] = self
        return self

    @staticmethod
    def holding(array: Array) -> Arena | None:
        return _by_owner.get(_owner(array))

    def name_of(self, array: Array) -> str | None:
        """The name of the array that `array` is a whole view of."""
        offset = (array.ctypes.data - self.values.ctypes.data) // array.itemsize
        slot = Slot(array.shape, offset, tuple(n // array.itemsize for n in array.strides))
        return self._names.get(slot)


class Place(NamedTuple):
    """One array of an arena."""

    arena: Arena
    name: str

    @property
    def slot(self) -> Slot:
        return self.arena.slots[self.name]

    @property
    def view(self) -> Array:
        source = self.arena.source
        return self.slot.view(self.arena.values) if source is None else source
