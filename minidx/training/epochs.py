"""One pass over the rows, cut into native calls that are short enough to interrupt."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from minidx.graph.program import ORDER
from minidx.models.rows import PIECE_BYTES, Rows
from minidx.shapes import Array
from minidx.training.stepper import Stepper

_SECONDS_A_CALL = 0.05


@dataclass
class Position:
    """Where a run stands in its data: after `epoch` whole epochs and `row` rows of `rows`."""

    epoch: int = 0
    row: int = 0
    rows: int = 0
    loss_sum: float = 0.0
    denominator: float = 0.0


class Epochs:
    """Trains on `rows`. The order of an epoch depends on the seed and its number alone."""

    def __init__(self, stepper: Stepper, rows: Rows, batch_size: int, shuffle: bool) -> None:
        self._stepper, self._rows, self._shuffle = stepper, rows, shuffle
        self._batch_size = min(batch_size, len(rows))
        self._order = np.empty(len(rows), np.int64)
        self._steps_a_call = 1
        self._bound = None
        if rows.is_ready or len(rows) * rows.row_bytes <= PIECE_BYTES:
            arrays = {**rows.ready(), ORDER: self._order}
            self._bound = stepper.bind(rows.objective, arrays, self._batch_size)

    def run(self, position: Position) -> Iterator[None]:
        """Finish the epoch at `position`, which advances. Pauses between native calls."""
        self._order[:] = np.arange(len(self._order))
        if self._shuffle:
            np.random.default_rng([self._stepper.seed, position.epoch]).shuffle(self._order)
        while position.row < len(self._order):
            steps = min(self._steps_a_call, self._stepper.steps_left_in_window)
            began = time.perf_counter()
            reported = self._take(position.row, steps).astype(np.float64)
            pace = (time.perf_counter() - began) / len(reported)
            self._steps_a_call = max(1, int(_SECONDS_A_CALL / max(pace, 1e-9)))
            position.row = min(position.row + len(reported) * self._batch_size, len(self._order))
            # One by one, so that the sum doesn't depend on how the epoch was cut.
            terms = np.stack([reported[:, 0] * reported[:, 1], reported[:, 1]], 1)
            terms[0] += position.loss_sum, position.denominator
            position.loss_sum, position.denominator = terms.cumsum(0)[-1].tolist()
            yield

    def _take(self, start: int, steps: int) -> Array:
        size, rows = self._batch_size, self._rows
        if self._bound:
            return self._bound.take(start, min(start + steps * size, len(rows)))
        steps = min(steps, max(1, PIECE_BYTES // (size * rows.row_bytes)))
        chosen = self._order[start : start + steps * size]
        return self._stepper.bind(rows.objective, rows.ready(chosen), size).take(0, len(chosen))
