"""Splits a pass over the rows into short native calls, converting the data piece by piece."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from minidx.compiler.backends.base import StateBuffers
from minidx.compiler.graph.program import ORDER
from minidx.models import arrays
from minidx.models.dataset import Rows
from minidx.shapes import Array

SECONDS_A_CALL = 0.05
"""Python sees Ctrl-C only between two native calls."""

# Weights and optimizer state are backed up and checked around each call, at about this speed. A
# large model gets longer calls, so that this overhead stays at a tenth of the time.
_BYTES_A_SECOND = 3e9
_MOST_SECONDS_A_CALL = 1.0

Bound = TypeVar("Bound")


@dataclass
class Pace:
    """How many rows the next call may process, estimated from the speed of the last call."""

    rows: float = 0

    def note(self, rows: int, began: float, state_bytes: int = 0) -> None:
        seconds = min(max(SECONDS_A_CALL, 10 * state_bytes / _BYTES_A_SECOND), _MOST_SECONDS_A_CALL)
        self.rows = rows * seconds / max(time.perf_counter() - began, 1e-9)


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


class CallSplitter(Generic[Bound]):
    """Binds a program to `rows`, of which position `p` reads `order[p]`, or `p` without an order.

    Data that a back end can read in place, or keep, is bound once; other data a piece at a time.
    `results` have a row for each position.
    """

    def __init__(
        self,
        rows: Rows,
        order: Array | None,
        batch_size: int,
        pace: Pace,
        bind: Callable[[Mapping[str, Array]], Bound],
        results: Mapping[str, Array],
        buffers: StateBuffers,
    ) -> None:
        self._rows, self._order, self._batch_size = rows, order, batch_size
        self._pace, self._bind, self._results = pace, bind, results
        self.length = len(rows if order is None else order)
        self._whole: Bound | None = None
        size = rows.stored_rows * rows.row_bytes
        if buffers.takes_whole(size, is_cheap_on_host=rows.is_ready or size <= arrays.PIECE_BYTES):
            feeds = {name: _read_only(array) for name, array in rows.ready().items()}
            ordering = {} if order is None else {ORDER: order}
            self._whole = bind({**feeds, **ordering, **results})

    def gather(self, start: int, stop: int) -> dict[str, Array]:
        """The rows at these positions, in the form that back ends read."""
        span = slice(start, stop)
        return self._rows.ready(span if self._order is None else self._order[span])

    def at(self, start: int, most: int) -> tuple[Bound, int, int]:
        """The next call, of up to `most` batches: what to run, and on which of its positions."""
        size = self._batch_size
        batches = min(most, int(self._pace.rows / size))
        if self._whole is not None:
            return self._whole, start, min(start + max(1, batches) * size, self.length)
        batches = min(batches, arrays.PIECE_BYTES // (size * self._rows.row_bytes))
        stop = min(start + max(1, batches) * size, self.length)
        results = {name: array[start:stop] for name, array in self._results.items()}
        return self._bind(self.gather(start, stop) | results), 0, stop - start
