"""Partitioning a kernel among threads.

The order of every sum depends only on the shapes and the number of rows in the batch. It doesn't
depend on the device, the largest batch of a run, or the tile size.
"""

from dataclasses import dataclass, replace

from minidx.compiler.backends.cuda.axes import Axes, needed, points_of, terms_of
from minidx.compiler.backends.cuda.writer import THREADS
from minidx.compiler.loops import ir
from minidx.compiler.loops.axes import strided
from minidx.compiler.loops.ir import Access, Buffer, Kernel
from minidx.shapes.strides import ceil_div, dense_strides

WARP = 32
_TYPICAL_ROWS = 1024
# About as many threads as a large device runs at once.
_BUSY_THREADS = 1 << 18
_MAX_PARTS = 256


@dataclass(frozen=True)
class Split:
    """Split-K: a long reduction with few outputs is cut into at most `most` parts of at least
    `least` terms, one for each `blockIdx.y`. Several parts are stored in `partial`, and a second
    kernel combines them."""

    terms: Axes
    least: int
    most: int
    partial: Access

    def parts(self, rows: int) -> int:
        """The most parts that a batch of up to `rows` rows has."""
        return min(self.most, ceil_div(self.terms.count(rows), self.least))


@dataclass(frozen=True)
class Sharing:
    """`lanes` threads cooperate on the reduction for one point. If they are `adjacent`, a warp
    reads along the terms, and otherwise along the points."""

    lanes: int
    adjacent: bool = False
    split: Split | None = None

    @property
    def points_a_block(self) -> int:
        return THREADS // self.lanes


@dataclass(frozen=True)
class Side:
    """One operand of a product: instruction `root` of the term, the only one to vary along `axes`.

    A tile spans `length` of their points, with `threads` threads. Its values are loaded in memory
    order: along the reduction if `along_terms`, and else along the points.
    """

    root: int
    axes: Axes
    length: int
    threads: int
    along_terms: bool

    def tiles(self, rows: int) -> int:
        return ceil_div(self.axes.count(rows), self.length)


@dataclass(frozen=True)
class Tiling:
    """A tiled matrix product, in which a block loads `depth` terms at a time. Adjacent threads take
    adjacent points of `x`."""

    x: Side
    y: Side
    depth: int
    split: Split | None

    @property
    def threads(self) -> int:
        return self.x.threads * self.y.threads


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _split(kernel: Kernel, least: int, threads: int) -> Split | None:
    """`threads` is the parallelism of the kernel without a split."""
    points, terms = points_of(kernel), terms_of(kernel)
    most = min(_MAX_PARTS, _BUSY_THREADS // threads)
    if not terms.rows:
        most = min(most, terms.per_row // least)
    if kernel.batched or most < 2:
        return None
    buffer = Buffer("temporary", most * points.per_row, False)
    return Split(terms, least, most, Access(buffer, 0, dense_strides(kernel.shape)))


def second_stage(kernel: Kernel, split: Split) -> Kernel:
    """`kernel`, reducing the parts of `split` in place of its terms."""
    assert kernel.reduction
    load = replace(split.partial, strides=(*split.partial.strides, points_of(kernel).per_row))
    return replace(
        kernel, reduction=ir.Reduction(kernel.reduction.kind, (split.most,), False, (load,))
    )


def share(kernel: Kernel) -> Sharing:
    points, terms, loads = points_of(kernel), terms_of(kernel), ir.loads(kernel.term)
    count, length = points.count(_TYPICAL_ROWS), terms.count(_TYPICAL_ROWS)
    if length < WARP:
        return Sharing(1)
    adjacent = count == 1 or terms.uncoalesced(loads) < points.uncoalesced(loads)
    if adjacent:
        lanes = min(THREADS, _power_of_two(length // 8))
    else:
        lanes = 1 if count >= _BUSY_THREADS else THREADS // min(WARP, _power_of_two(count))
    return Sharing(lanes, adjacent, _split(kernel, 16 * lanes, count * lanes))


def tile(kernel: Kernel, *, few_rows: bool) -> Tiling | None:
    """The tiling of a kernel that is a matrix product worth tiling, as most convolutions are.

    With `few_rows`, tiles are smaller, so that there are enough of them.
    """
    points, terms = points_of(kernel), terms_of(kernel)
    match kernel.reduction:
        case ir.Reduction("sum", term=(*_, ir.Apply("mul", roots))):
            pass
        case _:
            return None
    factors = {r: tuple(kernel.term[k] for k in needed(kernel.term, [r])) for r in roots}
    spans = {root: points.moving(strided(code)) for root, code in factors.items()}
    counts = {root: axes.count(_TYPICAL_ROWS) for root, axes in spans.items()}
    places = sorted(place for axes in spans.values() for place in axes.places)
    is_product = places == [*points.places] and sum(a.rows for a in spans.values()) == points.rows
    if len(spans) < 2 or not is_product:
        return None
    if min(counts.values()) < 4 or points.count(_TYPICAL_ROWS) < 64 or terms.count(8) < 8:
        return None
    y, x = sorted(roots, key=lambda root: spans[root].places[-1:])
    widest, depth = (32, 32) if few_rows else (64, 16)
    lengths = {root: min(widest, _power_of_two(count)) for root, count in counts.items()}
    across = min(lengths[x], max(16, THREADS // lengths[y]))

    def side(root: int, threads: int) -> Side:
        loads = ir.loads(factors[root])
        along_terms = terms.uncoalesced(loads) < spans[root].uncoalesced(loads)
        return Side(root, spans[root], lengths[root], threads, along_terms)

    split = _split(kernel, 4 * WARP, ceil_div(points.per_row, 8))
    return Tiling(side(x, across), side(y, min(lengths[y], THREADS // across)), depth, split)
