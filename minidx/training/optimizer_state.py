"""The optimizer's state, and the backup with which a call that fails is undone."""

from collections.abc import Iterator, Sequence
from math import inf

import numpy as np

from minidx.compiler.backends.base import has_own_memory, state_buffers_on
from minidx.compiler.storage import LINE, Slot, aligned_zeros
from minidx.config import cached_property
from minidx.layers.scope import PARAMS, STATISTICS
from minidx.models.engine import Engine
from minidx.models.objective import trainable
from minidx.shapes import Array
from minidx.shapes.strides import round_up

# Copying a row that is picked at random takes about as long as copying this many in order.
_ROWS_A_LOOKUP = 4


def _around(flat: Array, slots: Sequence[Slot]) -> Iterator[Array]:
    """The stretches of `flat` between the slots, which are in order."""
    ends = [0, *(end for slot in slots for end in (slot.offset, slot.end)), len(flat)]
    return (flat[start:stop] for start, stop in zip(ends[::2], ends[1::2], strict=True))


def _is_bounded_above(values: Array) -> bool:
    return bool(values.item(values.argmax()) < inf)


def _is_finite(values: Array) -> bool:
    return bool(values.item(values.argmin()) > -inf and values.item(values.argmax()) < inf)


class _Table:
    """The backup of a sparse table, or of one of its states."""

    def __init__(self, flat: Array, slot: Slot) -> None:
        (count, width), size = slot.shape, flat.itemsize
        self._whole = flat[slot.offset : slot.end]
        # With a row as one element, NumPy picks rows several times as fast.
        self._rows: Array = np.ndarray(
            (count,), f"V{width * size}", self._whole, 0, (slot.strides[0] * size,)
        )
        self._named: Array | None = None

    @cached_property
    def _copy(self) -> Array:
        return np.empty_like(self._whole)

    def back_up(self, indices: Array | None) -> None:
        if indices is None or len(indices) * _ROWS_A_LOOKUP > len(self._rows):
            self._named, self._copy[...] = None, self._whole
        else:
            named = indices % len(self._rows)  # some may be meant for another table
            self._named, self._old = named, self._rows[named]

    def restore(self) -> None:
        if self._named is None:
            self._whole[...] = self._copy
        else:
            self._rows[self._named] = self._old

    def changed(self) -> Array:
        """All values that may have changed since the backup."""
        return (
            self._whole if self._named is None else self._rows[self._named].view(self._whole.dtype)
        )


class OptimizerState:
    """`arenas` has a flat buffer for each named state, laid out as the parameters are.

    Of a sparse table in the host's memory, only the rows that a call may change are backed up and
    checked, so that a step's cost doesn't grow with the table.
    """

    def __init__(self, engine: Engine, names: Sequence[str]) -> None:
        params, dtype = engine.arenas[PARAMS], engine.dtype
        # One block, so that all states are copied, and checked, in one call.
        block = aligned_zeros((len(names), round_up(len(params), LINE // dtype.itemsize)), dtype)
        self.arenas = {name: row[: len(params)] for name, row in zip(names, block, strict=True)}
        sparse = [v.place.slot for v in trainable(engine.traced.training) if v.is_sparse]
        sparse = [] if has_own_memory(engine.backend) else sparse
        weights = [*_around(params, sparse), engine.arenas[STATISTICS]]
        states = [part for row in block for part in _around(row, sparse)] if sparse else [block]
        self._weights, self._states = ([a for a in parts if a.size] for parts in (weights, states))
        self.dense_bytes = sum(array.nbytes for array in self._weights + self._states)
        self.buffers = state_buffers_on(engine.backend, self._weights + self._states)
        self.tables = [
            _Table(flat, slot) for slot in sparse for flat in (params, *self.arenas.values())
        ]
        self._weight_tables = self.tables[:: len(names) + 1]
        self._state_tables = [table for table in self.tables if table not in self._weight_tables]

    def back_up(self, indices: Array | None = None) -> None:
        """If `indices` are given, the next call changes only those rows of a sparse table."""
        self.buffers.back_up()
        for table in self.tables:
            table.back_up(indices)

    def restore(self) -> None:
        self.buffers.restore()
        for table in self.tables:
            table.restore()

    def has_finite_weights(self) -> bool:
        for array in self._weights:
            if not _is_finite(self.buffers.non_finite(array)):
                return False
        return not self.tables or all(_is_finite(table.changed()) for table in self._weight_tables)

    def has_finite_state(self) -> bool:
        """A sum of squares that overflows would silently freeze its weight."""
        for array in self._states:
            if not _is_bounded_above(self.buffers.non_finite(array)):
                return False
        return not self.tables or all(_is_bounded_above(t.changed()) for t in self._state_tables)
