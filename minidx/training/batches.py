"""One pass over the rows, in some order, as short native calls of many batches each."""

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from minidx.compiler.graph.program import ORDER
from minidx.functions import arrays
from minidx.functions.arguments import Arguments
from minidx.functions.diagnosis import ROWS
from minidx.functions.effects import WINDOW
from minidx.functions.function import Function
from minidx.functions.traced import Call, Traced
from minidx.shapes import Array
from minidx.shapes.strides import ceil_div
from minidx.training.run import Run

SECONDS_A_CALL = 0.05
"""Python sees Ctrl-C only between two native calls."""

# What a call changes is backed up and checked around it, at about this speed. A large model gets
# longer calls, so that this overhead stays at a tenth of the time.
_BYTES_A_SECOND = 3e9
_MOST_SECONDS_A_CALL = 1.0
# The row order is built in pieces, so that no temporary array is as long as the data.
_ROWS_AT_ONCE = 8192


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


class Batches:
    """Runs a function whose first results are a loss and its denominator, on batches of rows.

    Position `p` reads row `order[p]`. `results` have a row for each position. Data that the back
    end can read in place, or keep, is bound once, and other data a piece at a time.
    """

    def __init__(self, function: Function, arguments: Arguments, batch_size: int) -> None:
        self._function, self._arguments, self._rows = function, arguments, arguments.rows
        self._size, self.order = (
            min(batch_size, len(self._rows)),
            np.zeros(len(self._rows), np.int64),
        )
        self._template, self._shared = arguments.split()
        self._traced: Traced | None = None
        self._whole: Call | None = None
        self.results: Mapping[str, Array] = {}
        self.arrange()

    def arrange(self, shuffled_by: Run | None = None) -> None:
        """Set the order. A shuffle depends on the run's seed and position alone."""
        chosen, length = self._rows.chosen, len(self.order)
        pieces = [(k, min(k + _ROWS_AT_ONCE, length)) for k in range(0, length, _ROWS_AT_ONCE)]
        for start, stop in pieces:
            self.order[start:stop] = (
                np.arange(start, stop) if chosen is None else chosen[start:stop]
            )
        if run := shuffled_by:
            bits = run.random_bits(run.progress.position.epoch, run.progress.position.chunk)
            for start, stop in pieces:
                run.backend.shuffle(self.order, bits.random_raw(stop - start), start)

    def batch_at(self, start: int) -> Arguments:
        rows = replace(self._rows, chosen=self.order).part(slice(start, start + self._size))
        return Arguments(rows, self._arguments.values)

    def _call(self, traced: Traced, start: int, batches: int) -> tuple[Call, int, int]:
        """The call for up to this many batches, and which of its positions to run."""
        rows, size = self._rows, self._size
        if not self._whole:
            self.results = self.results or traced.executable.empty_results(len(self.order))
            total = rows.stored_rows * rows.row_bytes
            if traced.placement.backend.takes_whole(
                total, total <= arrays.PIECE_BYTES or rows.is_ready
            ):
                feeds = {name: _read_only(array) for name, array in rows.ready().items()}
                memory = {**feeds, **self.results, ORDER: self.order}
                steps = min(WINDOW, ceil_div(len(self.order), size))
                self._whole = Call(traced, memory, size, steps).given(self._shared)
        if self._whole:
            return self._whole, start, min(start + batches * size, len(self.order))
        batches = max(1, min(batches, arrays.PIECE_BYTES // (size * rows.row_bytes)))
        span = slice(start, min(start + batches * size, len(self.order)))
        memory = rows.ready(self.order[span]) | {n: a[span] for n, a in self.results.items()}
        call = Call(traced, memory, size, batches).given(self._shared)
        call.memory[ROWS] = self.order[span]
        return call, 0, span.stop - start

    def locate(self, start: int) -> str:
        """Say where the first NaN arises in the batch that starts at this position."""
        assert self._traced
        call, first, stop = self._call(self._traced, start, 1)
        return self._traced.executable.locate(call.memory, slice(first, stop))

    def take(self, start: int, most: int, done: Callable[[int, Array], None]) -> Array:
        """Run from one to `most` batches. Gives a view of each one's loss and denominator.

        `done` gets the number of rows and that view. It takes effect if the batches do.
        """
        if not self._traced or not self._traced.is_current():
            self._traced, self._whole = self._function.traced(self._template), None
        traced = self._traced
        effects, size = traced.effects, self._size
        most = min(most, effects.most_batches() if effects else WINDOW)
        while True:
            began, batches = time.perf_counter(), min(most, int(traced.paces.get(size, 0) / size))
            call, first, stop = self._call(traced, start, max(1, batches))
            reported = call.bound.reported[: ceil_div(stop - first, size), :2]
            if not effects:
                call.run(first, stop, 0)
                done(stop - first, reported)
            elif not call.run(first, stop, 0, functools.partial(done, stop - first, reported)):
                # Steps repeat exactly, so bisection finds the failing one.
                most = len(reported) // 2
                continue
            seconds = max(SECONDS_A_CALL, 10 * effects.bytes / _BYTES_A_SECOND if effects else 0)
            speed = (stop - first) / max(time.perf_counter() - began, 1e-9)
            traced.paces[size] = speed * min(seconds, _MOST_SECONDS_A_CALL)
            return reported


def add_losses(loss_sum: float, denominator: float, reported: Array) -> tuple[float, float]:
    """Add batches to a mean's sums one by one, so that it doesn't matter how they were grouped."""
    terms = np.ones((2, len(reported) + 1))
    terms[:, 1:] = reported.T
    terms[0] *= terms[1]
    terms[0, 0], terms[1, 0] = loss_sum, denominator
    sums = np.add.accumulate(terms, 1)
    return sums.item(0, -1), sums.item(1, -1)
