"""Running a function that changes state: a call takes effect whole, or not at all."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidx.compiler.arenas import Arena, Place
from minidx.compiler.backends.base import Backend, Placement
from minidx.compiler.graph import noise, opset
from minidx.compiler.graph.program import ORDER
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.graph.traversal import topological
from minidx.compiler.storage import LINE
from minidx.compiler.tracer import Clock, Counters, Tracer, Watch
from minidx.errors import DivergenceError
from minidx.functions.arrays import extremes
from minidx.functions.executable import Bound, Executable, fill
from minidx.optimizers.base import STATE_PREFIX
from minidx.shapes import Array
from minidx.shapes.strides import ceil_div

WINDOW = 4096
"""A clock's scalars are computed for this many steps at a time, from a multiple of it."""

# Copying a row that is picked at random takes about as long as copying this many in order.
_ROWS_A_LOOKUP = 4


class _Window:
    """The columns `span` of the per-step table, for a clock that takes `stride` steps a batch."""

    def __init__(self, clock: Clock, stride: int, span: slice, columns: Sequence[Tensor]) -> None:
        self.clock, self.stride, self._span, self._columns = clock, stride, span, columns
        self._values: Array = np.empty(0)
        self._flat, self._width = self._values.data, len(columns)
        self._first, self._scale, self._seed = -WINDOW, 0.0, 0

    def copy_to(self, table: Array, first_row: memoryview, count: int) -> None:
        """`first_row` is the table's, to which a slice is copied far sooner than NumPy starts."""
        progress = self.clock.progress
        row = progress.steps - self._first
        if not (
            0 <= row < WINDOW and progress.rate_scale == self._scale and progress.seed == self._seed
        ):
            row = self._fill(progress, table.dtype)
        if count == 1:
            first_row[self._span] = self._flat[row * self._width : (row + 1) * self._width]
        else:
            table[:count, self._span] = self._values[row : row + count * self.stride : self.stride]

    def _fill(self, progress: Counters, dtype: DTypeLike) -> int:
        """Gives the row of the current step."""
        values, row = np.empty((WINDOW, len(self._columns)), dtype), progress.steps % WINDOW
        first, scale, seed = progress.steps - row, progress.rate_scale, progress.seed
        t = first + np.arange(WINDOW, dtype=float)
        tick, key = t % noise.KEY_RANGE, noise.seed_key(seed)
        fill(values, self._columns, {"t": t, "rate_scale": scale, "tick": tick, "seed": key})
        self._values, self._flat = values, values.reshape(-1).data
        self._first, self._scale, self._seed = first, scale, seed
        return row


class _SparseTable:
    """The backup of the rows that a batch looks up, whose cost doesn't grow with the table."""

    def __init__(self, place: Place, backend: Backend) -> None:
        (count, width), flat, slot = place.slot.shape, place.arena.values, place.slot
        # With a row as one element, NumPy picks rows several times as fast.
        row, pitch = f"V{width * flat.itemsize}", slot.strides[0] * flat.itemsize
        self._rows: Array = np.ndarray((count,), row, flat, slot.offset * flat.itemsize, (pitch,))
        self._dtype = flat.dtype
        self._whole = backend.backup([flat[slot.offset : slot.end]])

    def take(self, indices: Array) -> None:
        self._named: Array | None = None
        if len(indices) * _ROWS_A_LOOKUP > len(self._rows):
            self._whole.take()
        else:
            named = indices % len(self._rows)  # some may be meant for another table
            self._named, self._old = named, self._rows[named]

    def restore(self) -> None:
        if self._named is None:
            self._whole.restore()
        else:
            self._rows[self._named] = self._old

    def is_finite(self) -> bool:
        if self._named is None:
            return self._whole.is_finite()
        least, most = extremes(self._rows[self._named].view(self._dtype))
        return -np.inf < least and most < np.inf


def _spans(places: Iterable[Place]) -> Iterator[Array]:
    """The stretches of the arenas that hold these places, and only padding besides."""
    spans: dict[Arena, list[list[int]]] = {}
    for place in sorted(places, key=lambda place: place.slot.offset):
        own, flat = spans.setdefault(place.arena, []), place.arena.values
        if not own or (place.slot.offset - own[-1][1]) * flat.itemsize >= LINE:
            own.append([place.slot.offset, 0])
        own[-1][1] = place.slot.end
    return (arena.values[a:b] for arena, own in spans.items() for a, b in own)


class Effects:
    """`watched` pairs each of the tracer's watches with its column of the reported scalars."""

    def __init__(
        self,
        tracer: Tracer,
        executable: Executable,
        placement: Placement,
        watched: Sequence[tuple[int, Watch]],
        lock: threading.RLock,
    ) -> None:
        self._backend, self._watched, self._executable = placement.backend, watched, executable
        # An optimizer's state changes only with its parameters. One order avoids deadlock.
        arenas = {
            place.arena for place in tracer.writes if not place.arena.kind.startswith(STATE_PREFIX)
        }
        self._locks = [lock, *(arena.lock for arena in sorted(arenas, key=id))]
        self._written = whole = dict(tracer.writes)
        self._tables = []
        if not placement.backend.has_own_memory:
            puts = {p: x for p, x in whole.items() if isinstance(x.op, opset.Put)}
            self._tables = [_SparseTable(place, placement.backend) for place in puts]
            sources = topological(put.inputs[1] for put in puts.values())
            self._indices = [node.op.name for node in sources if isinstance(node.op, opset.Feed)]
            whole = {p: x for p, x in whole.items() if p not in puts}
        spans = [*_spans(whole)]
        self._backup, self.bytes = placement.backend.backup(spans), sum(a.nbytes for a in spans)
        self._windows = [
            _Window(clock, stride, *executable.columns.get(arena, (slice(0), [])))
            for clock, (arena, stride) in tracer.clocks.items()
        ]
        self._stand_ins = [
            (place.slot.view(place.arena.values), place.view, place in tracer.writes)
            for place in tracer.versions
            if place.arena.source is not None
        ]

    def most_batches(self) -> int:
        """The most that the next run can take."""
        left = (ceil_div(WINDOW - w.clock.progress.steps % WINDOW, w.stride) for w in self._windows)
        return min(left, default=WINDOW)

    def run(
        self,
        bound: Bound,
        memory: Mapping[str, Array],
        batch_size: int,
        start: int,
        stop: int,
        _: int,
        then: Callable[[], None] | None = None,
    ) -> bool:
        """Run the batches, and `then` change a clock's progress further, or leave all as it was.

        If one batch fails, this raises its error. If one of several fails, it returns `False`.
        """
        held = []
        try:
            for lock in self._locks:
                lock.acquire()
                held.append(lock)
            return self._attempt(
                bound, memory, (stop - start - 1) // batch_size + 1, start, stop, then
            )
        finally:
            for lock in held:
                lock.release()

    def _attempt(
        self,
        bound: Bound,
        memory: Mapping[str, Array],
        count: int,
        start: int,
        stop: int,
        then: Callable[[], None] | None,
    ) -> bool:
        undo: list[tuple[Any, Any]] = []
        for window in self._windows:
            window.copy_to(bound.per_step, bound.first_row, count)
            undo.append((counters := vars(window.clock.progress), counters.copy()))
        for stand_in, source, is_written in self._stand_ins:
            stand_in[...] = source
            if is_written:
                undo.append((source, source.copy()))
        self._backup.take()
        if self._tables:
            rows = memory[ORDER][start:stop] if ORDER in memory else np.arange(start, stop)
            indices = np.concatenate([memory[n].take(rows, 0) for n in self._indices], axis=None)
            for table in self._tables:
                table.take(indices)
        try:
            bound.run(start, stop, 0)
            if not self._is_valid(bound.reported, count):
                if count == 1:
                    raise self._failure(bound.reported, memory, slice(start, stop))
                self._restore()
                return False
            for window in self._windows:
                window.clock.progress.steps += count * window.stride
            for stand_in, source, is_written in self._stand_ins:
                if is_written:
                    source[...] = stand_in
            if then:
                then()
        except BaseException:
            self._restore()
            for live, old in undo:
                if isinstance(live, dict):
                    live.update(old)
                else:
                    live[...] = old
            raise
        return True

    def _restore(self) -> None:
        self._backup.restore()
        for table in self._tables:
            table.restore()

    def _is_valid(self, reported: Array, count: int) -> bool:
        for column, watch in self._watched:
            least = most = reported.item(0, column)
            if count > 1:
                least, most = extremes(reported[:count, column])
            if not watch.low <= least <= most <= watch.high:
                return False
        for stand_in, source, is_written in self._stand_ins:
            if is_written and source.itemsize < stand_in.itemsize:
                stand_in[abs(stand_in) > np.finfo(source.dtype).max] = np.inf
        return self._backup.is_finite() and (
            not self._tables or all(t.is_finite() for t in self._tables)
        )

    def _failure(self, reported: Array, memory: Mapping[str, Array], batch: slice) -> Exception:
        self._backend.fetch()
        faulty = [p for p in self._written if not np.isfinite(p.slot.view(p.arena.values)).all()]
        self._restore()
        self._backend.fetch()
        errors = (watch.explain(reported.item(0, k), faulty) for k, watch in self._watched)
        if (error := next(filter(None, errors), None)) is None:
            what = "a container" if faulty[0].arena.source is not None else repr(faulty[0].name)
            error = DivergenceError(
                f"the call would store NaN or infinity in {what}, so it changed nothing."
            )
        if not isinstance(error, DivergenceError):
            return error
        return DivergenceError(f"{error} {self._executable.locate(memory, batch)}".strip())
