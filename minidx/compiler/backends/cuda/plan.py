"""The launches of one batch, their source, and the memory that they need."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from minidx.compiler.backends.cuda import folds
from minidx.compiler.backends.cuda.axes import Axes
from minidx.compiler.backends.cuda.products import emit_product
from minidx.compiler.backends.cuda.reductions import emit_points
from minidx.compiler.backends.cuda.sparse import emit_sparse
from minidx.compiler.backends.cuda.tiling import tile
from minidx.compiler.backends.cuda.writer import (
    CURSOR,
    Argument,
    KernelWriter,
    Launch,
    NewWriter,
    module,
    prelude,
)
from minidx.compiler.c.expressions import CExpressions
from minidx.compiler.graph.program import ORDER, PER_STEP, REPORTED, Program
from minidx.compiler.loops import ir
from minidx.compiler.loops.axes import simplified
from minidx.compiler.loops.ir import Buffer, Kernel, Nest
from minidx.compiler.loops.lowering import lower
from minidx.compiler.loops.memory import pack
from minidx.config import cached_property
from minidx.shapes.strides import round_up

FEW_ROWS = 512
"""Batches of up to this many rows get a plan with smaller tiles."""

MOST_ELEMENTS = 2**31 - 2**20
"""Indices within a batch have 32 bits, and a block may compute some past the last element."""

_ALIGNMENT = 256

# The races are benign: threads that write one address write the same value.
_FIND_NON_FINITE = """
extern "C" __global__ void find(const real *values, unsigned long long count, int *found) {
  const unsigned long long threads = (unsigned long long)gridDim.x * blockDim.x;
  for (unsigned long long k = blockIdx.x * blockDim.x + threadIdx.x; k < count; k += threads) {
    if (isnan(values[k]) || values[k] == INFINITY || values[k] == -INFINITY) *found = 1;
  }
}
"""


@dataclass(frozen=True)
class LaunchPlan:
    """`names[k]` is the kernel in `source` that `launches[k]` runs."""

    launches: Sequence[Launch]
    names: Sequence[str]
    source: str
    itemsize: int

    @cached_property
    def _uses(self) -> list[list[Buffer]]:
        return [[a for a in each.arguments if isinstance(a, Buffer)] for each in self.launches]

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for used in self._uses for buffer in used))

    @cached_property
    def most_rows(self) -> int:
        if any(buffer.size > MOST_ELEMENTS for buffer in self.buffers):
            return 0
        return MOST_ELEMENTS // max(launch.reach for launch in self.launches)

    def scratch_bytes(self, rows: int) -> dict[Buffer, int]:
        """The bytes of each temporary. A feed counts as one, with just the batch's rows."""
        brief = (b for b in self.buffers if b.kind in ("temporary", "feed"))
        sizes = {b: b.size * (rows if b.batched else 1) for b in brief}
        sizes |= {b: need(rows) for each in self.launches for b, need in each.needs.items()}
        return {b: size * (4 if b.dtype == "int32" else self.itemsize) for b, size in sizes.items()}

    def scratch(self, rows: int) -> tuple[dict[Buffer, int], int]:
        """The offsets of the temporaries in one block, and its length."""
        sizes = self.scratch_bytes(rows)
        return pack(self._uses, {buffer: round_up(n, _ALIGNMENT) for buffer, n in sizes.items()})


def _c_expressions(itemsize: int) -> CExpressions:
    return CExpressions("float" if itemsize == 4 else "double")


@functools.cache
def non_finite_finder(itemsize: int) -> tuple[str, list[str]]:
    """The source and the name of the kernel that looks for NaN, inf and -inf."""
    return prelude(_c_expressions(itemsize)) + _FIND_NON_FINITE, ["find"]


def _gather_rows(w: KernelWriter, feed: Buffer) -> Launch:
    """Gather the batch's rows into a contiguous buffer, so no other kernel needs the order."""
    grid = w.each_point(Axes.of((feed.size,), rows=True))
    order, source = (
        w.array(ORDER, "long long"),
        w.array(feed.name, "int" if feed.dtype == "int32" else "real"),
    )
    w.line(
        "const long long position = cursor->position + row;",
        f"const long long picked = {order} ? {order}[position] : position;",
        f"{w.pointer(feed, writes=True)}[point] = {source}[picked * {feed.size} + i0];",
    )
    return w.launch(grid)


def _advance(w: KernelWriter) -> Launch:
    cursor = w.array(CURSOR, "Cursor", writes=True)
    w.line(f"{cursor}->position += rows;", f"{cursor}->step += 1;")
    return w.launch(lambda rows: (1, 1), threads=1)


def _compute(new: NewWriter, nests: Sequence[Nest], few_rows: bool) -> Iterator[Launch]:
    kernels = (nest for nest in nests if isinstance(nest, Kernel))
    folded = {s.target.buffer for kernel in kernels for s in kernel.stores if s.accumulates}
    for nest in nests:
        if isinstance(nest, ir.Loop):
            step = list(_compute(new, nest.nests, few_rows))
            for t in range(nest.length)[:: -1 if nest.reverse else 1]:
                offsets: dict[Argument, int] = {b: t * n for b, n in nest.strides.items()}
                yield from (replace(each, offsets={**offsets, **each.offsets}) for each in step)
        elif isinstance(nest, ir.Sparse):
            yield from emit_sparse(new, nest)
        elif any(s.accumulates or s.target.buffer not in folded for s in nest.stores):
            kernel, pending = folds.separated(simplified(nest))
            kernel = simplified(kernel)
            tiling = tile(kernel, few_rows=few_rows)
            yield from emit_product(new, kernel, tiling) if tiling else emit_points(new, kernel)
            yield from (folds.emit_fold(new(), fold) for fold in pending)


def make_plan(program: Program, itemsize: int, *, few_rows: bool) -> LaunchPlan:
    nests, c = lower(program), _c_expressions(itemsize)
    new = functools.partial(
        KernelWriter, c, {a: program.step_width(a) for a in (PER_STEP, REPORTED)}
    )
    launches = [
        *(_gather_rows(new(), buffer) for buffer in ir.buffers(nests) if buffer.kind == "feed"),
        *_compute(new, nests, few_rows),
        _advance(new()),
    ]
    source, names = module(launches, c)
    return LaunchPlan(launches, names, source, itemsize)
