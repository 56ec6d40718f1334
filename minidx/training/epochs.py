"""One pass over the rows, in a shuffled order, as native calls of many steps each."""

import functools
import time
from collections.abc import Iterator

import numpy as np

from minidx.models.rows import Rows
from minidx.shapes import Array, ceil_div
from minidx.training.options import NO_LIMIT
from minidx.training.spans import Spans
from minidx.training.state import Position
from minidx.training.stepper import Stepper

# The order is made in pieces, so that nothing else is as long as it.
_ROWS_AT_ONCE = 8192


class Epochs:
    """Trains on `rows`, or on those of them that `chosen` lists.

    The order of an epoch depends on the seed and the position alone.
    """

    def __init__(
        self,
        stepper: Stepper,
        rows: Rows,
        batch_size: int,
        shuffle: bool,
        chosen: Array | None = None,
    ) -> None:
        self._stepper, self._shuffle, self._chosen = stepper, shuffle, chosen
        self.objective, self.length = rows.objective, len(rows if chosen is None else chosen)
        self._batch_size = size = min(batch_size, self.length)
        self._order = np.zeros(self.length, np.int64)
        self._pace = stepper.paces[rows.objective, size]
        bind = functools.partial(stepper.bind, rows.objective, batch_size=size)
        self._spans = Spans(rows, self._order, size, self._pace, bind, {}, stepper.residence)

    def arrange(self, position: Position, order: Array | None = None) -> None:
        """Put the rows in the order of the epoch at `position`, or in `order`."""
        if order is not None:
            self._order[:] = order
            return
        starts = range(0, self.length, _ROWS_AT_ONCE)
        pieces = [(start, min(start + _ROWS_AT_ONCE, self.length)) for start in starts]
        for start, stop in pieces:
            rows = np.arange(start, stop) if self._chosen is None else self._chosen[start:stop]
            self._order[start:stop] = rows
        if self._shuffle:
            bits = self._stepper.random_bits(position.epoch, position.chunk)
            for start, stop in pieces:
                draws = bits.random_raw(stop - start)
                self._stepper.engine.backend.shuffle(self._order, draws, start)

    def next_batch(self, position: Position) -> dict[str, Array]:
        return self._spans.gather(position.row, position.row + self._batch_size)

    def advance(self, position: Position, most: int = NO_LIMIT) -> Array:
        """Take from one to `most` steps. Gives a view of each one's loss and its denominator."""
        most = min(most, self._stepper.steps_left_in_window)
        while True:
            began = time.perf_counter()
            steps, start, stop = self._spans.at(position.row, most)
            reported = steps.take(start, stop, position)
            if reported is not None:
                self._pace.note(stop - start, began)
                return reported
            # Steps repeat exactly, so halving closes in on the one that fails, which raises.
            most = ceil_div(stop - start, self._batch_size) // 2

    def run(self, position: Position, order: Array | None = None) -> Iterator[None]:
        """Finish the epoch at `position`, which advances. Pauses between native calls."""
        self.arrange(position, order)
        while position.row < self.length:
            self.advance(position)
            yield
