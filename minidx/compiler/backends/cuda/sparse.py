"""Emitting gathers and scatters.

A scatter sorts the batch's indices, so that each feature sums its own entries in batch order. The
sorted entries are first summed in pieces of fixed length. A feature that occurs in every row then
takes little longer than a rare one.
"""

import math
from contextlib import ExitStack

from minidx.compiler.backends.cuda.axes import Axes
from minidx.compiler.backends.cuda.sorting import emit_sort
from minidx.compiler.backends.cuda.writer import THREADS, KernelWriter, Launch, NewWriter
from minidx.compiler.loops.ir import Buffer, Sparse
from minidx.shapes.strides import ceil_div

_PIECE = 64


def _table_cell(w: KernelWriter, nest: Sparse, *, writes: bool = False) -> str:
    first = w.element(nest.table, writes=writes)
    return f"(&{first})[feature * {nest.pitch}]"


def _gather(w: KernelWriter, nest: Sparse) -> Launch:
    *lists, count, width = nest.shape
    rank = len(lists)
    grid = w.each_point(Axes((*range(rank), rank + 1), (*lists, width), rows=True))
    w.line("real total = 0;")
    with w.loop(f"i{rank}", 0, count, unroll=8):
        w.line(f"const int feature = {w.element(nest.indices)};")
        w.line(f"if (feature >= 0) total += {_table_cell(w, nest)};")
    w.line(f"{w.element(nest.dense, writes=True)} = total;")
    return w.launch(grid)


def _segment_sum(w: KernelWriter, nest: Sparse) -> Launch:
    """A thread has one column of one row's table, so each sum keeps its order."""
    *lists, width = nest.shape
    grid = w.each_point(Axes((len(lists),), (width,), rows=True))
    cell = _table_cell(w, nest, writes=True)
    with w.loop("feature", 0, nest.table.buffer.size // nest.pitch):
        w.line(f"{cell} = 0;")
    with ExitStack() as loops:
        for axis, size in enumerate(lists):
            loops.enter_context(w.loop(f"i{axis}", 0, size))
        w.line(f"const int feature = {w.element(nest.indices)};")
        w.line(f"if (feature >= 0) {cell} += {w.element(nest.dense)};")
    return w.launch(grid)


def _put(w: KernelWriter, nest: Sparse) -> Launch:
    """The races are benign: threads that write one address write the same value."""
    grid = w.each_point(Axes.of(nest.shape, rows=True))
    w.line(f"const int feature = {w.element(nest.indices)};")
    w.line(f"if (feature >= 0) {_table_cell(w, nest, writes=True)} = {w.element(nest.dense)};")
    return w.launch(grid)


def _compact_indices(w: KernelWriter, nest: Sparse, target: Buffer) -> Launch:
    grid = w.each_point(Axes.of(nest.shape[:-1], rows=True))
    w.line(f"{w.pointer(target, writes=True)}[point] = {w.element(nest.indices)};")
    return w.launch(grid)


class _Scatter:
    """The entries of feature `f` are those from `_starts[f]` up to `_starts[f + 1]`."""

    def __init__(self, new: NewWriter, nest: Sparse) -> None:
        self._nest, self._width, self._column = nest, nest.shape[-1], len(nest.shape) - 1
        self._features = (nest.table.buffer.size - self._width) // nest.pitch + 1
        self._per_row = math.prod(nest.shape[:-1])
        self._starts = Buffer("temporary", self._features + 1, False, dtype="int32")
        self._pieces = Buffer("temporary", ceil_div(self._per_row * self._width, _PIECE), True)
        indices, self.launches = nest.indices.buffer, list[Launch]()
        if indices.size != self._per_row:  # a slice of a buffer, but the sort reads a whole one
            indices = Buffer("temporary", self._per_row, True, dtype="int32")
            self.launches.append(_compact_indices(new(), nest, indices))
        sort, self._keys, self._origins = emit_sort(new, indices, self._features)
        self.launches += [*sort, self._find(new()), self._add_pieces(new()), self._add_all(new())]

    def _find(self, w: KernelWriter) -> Launch:
        grid = w.each_point(Axes.of((self._features + 1,)))
        w.line(f"unsigned low = 0, high = rows * {self._per_row}u;")
        with w.block("while (low < high)"):
            w.line("const unsigned middle = (low + high) / 2;")
            w.line(f"if ((unsigned){w.pointer(self._keys)}[middle] < point) low = middle + 1;")
            w.line("else high = middle;")
        w.line(f"{w.pointer(self._starts, writes=True)}[point] = low;")
        return w.launch(grid)

    def _add_entries(self, w: KernelWriter, start: str, stop: str) -> None:
        with w.loop("entry", start, stop, unroll=8):
            w.line(f"const unsigned origin = {w.pointer(self._origins)}[entry];")
            w.counters("origin", Axes.of(self._nest.shape[:-1], rows=True))
            w.line(f"total += {w.element(self._nest.dense)};")

    def _add_pieces(self, w: KernelWriter) -> Launch:
        """Sum each piece whose entries all belong to one feature."""
        keys, width = w.pointer(self._keys), self._width
        w.line(
            f"const unsigned point = blockIdx.x * {THREADS} + threadIdx.x;",
            f"const unsigned begin = point / {width} * {_PIECE}, end = begin + {_PIECE};",
            f"if (end > rows * {self._per_row}u) return;",
            f"if ({keys}[begin] < 0 || {keys}[begin] != {keys}[end - 1]) return;",
            f"const int i{self._column} = point % {width};",
            "real total = 0;",
        )
        self._add_entries(w, "begin", "end")
        w.line(f"{w.pointer(self._pieces, writes=True)}[point] = total;")
        return w.launch(lambda rows: (ceil_div(rows * self._per_row // _PIECE * width, THREADS), 1))

    def _add_all(self, w: KernelWriter) -> Launch:
        starts, column = w.pointer(self._starts), self._column
        grid = w.each_point(Axes((column + 1, column), (self._features, self._width)))
        w.line(
            f"const int feature = i{column + 1};",
            f"const unsigned begin = {starts}[feature], end = {starts}[feature + 1];",
            f"const unsigned first = (begin + {_PIECE - 1}) / {_PIECE}, last = end / {_PIECE};",
            f"const unsigned head_end = first < last ? first * {_PIECE} : end;",
            f"const unsigned tail = first < last ? last * {_PIECE} : end;",
            "real total = 0;",
        )
        self._add_entries(w, "begin", "head_end")
        with w.loop("piece", "first", "last", unroll=8):
            w.line(f"total += {w.pointer(self._pieces)}[piece * {self._width} + i{column}];")
        self._add_entries(w, "tail", "end")
        w.line(f"{_table_cell(w, self._nest, writes=True)} = total;")
        return w.launch(grid)


def emit_sparse(new: NewWriter, nest: Sparse) -> list[Launch]:
    emit = {"gather": _gather, "segment_sum": _segment_sum, "put": _put}.get(nest.kind)
    return [emit(new(), nest)] if emit else _Scatter(new, nest).launches
