"""Emitting tiled matrix products. Tiles of both operands are staged in shared memory, each thread
keeps a few accumulators in registers, and the epilogue runs on those.

An operand is any expression at any strides, so a convolution is an implicit GEMM.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from minidx.compiler.backends.cuda.axes import terms_of
from minidx.compiler.backends.cuda.reductions import add_parts, deliver, take_terms
from minidx.compiler.backends.cuda.tiling import Side, Tiling
from minidx.compiler.backends.cuda.writer import KernelWriter, Launch, NewWriter
from minidx.compiler.loops.ir import Kernel
from minidx.shapes.strides import ceil_div


class _Product:
    """In the generated kernel, each side's variables are prefixed with its name, `x` or `y`."""

    def __init__(self, w: KernelWriter, kernel: Kernel, tiling: Tiling) -> None:
        self._w, self._kernel, self._tiling = w, kernel, tiling
        self._sides = {"x": tiling.x, "y": tiling.y}
        self._sums = {name: side.length // side.threads for name, side in self._sides.items()}

    def emit(self) -> None:
        w, depth = self._w, self._tiling.depth
        self._take_tile()
        take_terms(w, self._kernel, self._tiling.split)
        w.line(f"real sums[{self._sums['y']}][{self._sums['x']}] = {{}};")
        for name, side in self._sides.items():
            # The odd pitch avoids bank conflicts along a column.
            w.line(f"__shared__ real {name}_tile[{depth}][{side.length + 1}];")
            w.line(f"real {name}_next[{self._fetches(side)}];")
        self._fetch("begin")
        with w.loop("first", "begin", "end", depth):
            for name, side in self._sides.items():
                with self._each_fetch(side):
                    w.line(f"{name}_tile[deep][along] = {name}_next[n];")
            w.barrier()
            # Load the next tiles into registers while these are multiplied.
            self._fetch(f"first + {depth}")
            self._multiply()
            w.barrier()
        self._deliver()

    def _take_tile(self) -> None:
        fixed, other = ("y", "x") if self._tiling.x.axes.rows else ("x", "y")
        tiles, across = self._sides[fixed].tiles(1), self._tiling.x.threads
        self._w.line(
            f"const unsigned {fixed}_first = blockIdx.x % {tiles} * {self._sides[fixed].length};",
            f"const unsigned {other}_first = blockIdx.x / {tiles} * {self._sides[other].length};",
            f"if ({other}_first >= {self._sides[other].axes.count_text}) return;",
            f"const unsigned x_thread = threadIdx.x % {across};",
            f"const unsigned y_thread = threadIdx.x / {across};",
        )

    def _fetches(self, side: Side) -> int:
        return ceil_div(side.length * self._tiling.depth, self._tiling.threads)

    @contextmanager
    def _each_fetch(self, side: Side) -> Iterator[None]:
        """Loop over the tile's cells that this thread fills: number `n` is at `deep`, `along`."""
        w, depth = self._w, self._tiling.depth
        fast, slow = ("deep", "along") if side.along_terms else ("along", "deep")
        run = depth if side.along_terms else side.length
        with w.unrolled("n", self._fetches(side)):
            w.line(f"const unsigned cell = threadIdx.x + n * {self._tiling.threads};")
            w.line(f"const unsigned {fast} = cell % {run}, {slow} = cell / {run};")
            with w.block(f"if (cell < {side.length * depth})"):
                yield

    def _fetch(self, first: str) -> None:
        w = self._w
        for name, side in self._sides.items():
            with self._each_fetch(side):
                w.line(f"const unsigned point = {name}_first + along, term = {first} + deep;")
                w.line(f"{name}_next[n] = 0;")
                with w.block(f"if (point < {side.axes.count_text} && term < end)"):
                    w.counters("point", side.axes)
                    w.counters("term", terms_of(self._kernel))
                    (value,) = w.values(self._kernel.term, [side.root])
                    w.line(f"{name}_next[n] = {value};")

    @contextmanager
    def _each_sum(self) -> Iterator[None]:
        """Loop over this thread's sums: `sums[y][x]` is at `y_along`, `x_along` in the tile."""
        w = self._w
        with w.unrolled("y", self._sums["y"]), w.unrolled("x", self._sums["x"]):
            for name, side in self._sides.items():
                w.line(f"const unsigned {name}_along = {name}_thread + {name} * {side.threads};")
            yield

    def _multiply(self) -> None:
        with self._w.unrolled("deep", self._tiling.depth), self._each_sum():
            self._w.line("sums[y][x] += y_tile[deep][y_along] * x_tile[deep][x_along];")

    def _deliver(self) -> None:
        w, sides = self._w, self._sides
        inside = " && ".join(f"{name}_point < {s.axes.count_text}" for name, s in sides.items())
        with self._each_sum():
            w.line("const unsigned x_point = x_first + x_along, y_point = y_first + y_along;")
            with w.block(f"if ({inside})"):
                for name, side in sides.items():
                    w.counters(f"{name}_point", side.axes)
                deliver(w, self._kernel, self._tiling.split, "sums[y][x]")


def emit_product(new: NewWriter, kernel: Kernel, tiling: Tiling) -> list[Launch]:
    w, split = new(), tiling.split
    _Product(w, kernel, tiling).emit()

    def grid(rows: int) -> tuple[int, int]:
        return tiling.x.tiles(rows) * tiling.y.tiles(rows), split.parts(rows) if split else 1

    return [w.launch(grid, tiling.threads), *add_parts(new, kernel, split)]
