"""One pass over a data set, in some order, as native calls of many steps each."""

import functools
import time

import numpy as np

from minidx.models.dataset import Dataset
from minidx.shapes import Array
from minidx.shapes.strides import ceil_div
from minidx.training.call_splitter import CallSplitter
from minidx.training.run import Run, Steps

# The row order is built in pieces, so that no temporary array is as long as the data.
_ROWS_AT_ONCE = 8192


class Batches:
    """Trains on the rows of `data` that `order` lists, from the run's position on."""

    def __init__(self, run: Run, data: Dataset, batch_size: int) -> None:
        self._run, self.data, self.order = run, data, np.zeros(len(data), np.int64)
        self._size = size = min(batch_size, len(data))
        self._pace = run.paces[data.objective, size]
        bind = functools.partial(Steps, run, data.objective, batch_size=size)
        self._calls = CallSplitter(data, self.order, size, self._pace, bind, {}, run.buffers)

    def arrange(self, *, shuffle: bool) -> None:
        """Set the order, which depends on the seed and the position alone."""
        chosen, length, position = self.data.chosen, len(self.order), self._run.progress.position
        pieces = [(k, min(k + _ROWS_AT_ONCE, length)) for k in range(0, length, _ROWS_AT_ONCE)]
        for start, stop in pieces:
            self.order[start:stop] = (
                np.arange(start, stop) if chosen is None else chosen[start:stop]
            )
        if shuffle:
            bits = self._run.random_bits(position.epoch, position.chunk)
            for start, stop in pieces:
                self._run.engine.backend.shuffle(self.order, bits.random_raw(stop - start), start)

    def next_batch(self) -> dict[str, Array]:
        row = self._run.progress.position.row
        return self._calls.gather(row, row + self._size)

    def advance(self, most: int) -> Array:
        """Take between one and `most` steps. Returns a view of each step's loss and denominator."""
        most = min(most, self._run.steps_left_in_window)
        while True:
            began = time.perf_counter()
            steps, start, stop = self._calls.at(self._run.progress.position.row, most)
            reported = steps.take(start, stop)
            if reported is not None:
                self._pace.note(stop - start, began, self._run.state.dense_bytes)
                return reported
            # Steps are deterministic, so bisection finds the failing one, which then raises.
            most = ceil_div(stop - start, self._size) // 2
