"""Vectorizing a kernel: choosing its SIMD axis, register blocks and loop order."""

import math
from dataclasses import replace

from minidx.compiler.backends.native import elementwise
from minidx.compiler.backends.native.blocking import Operand, Problem, best_blocking
from minidx.compiler.backends.native.chunking import chunk_length
from minidx.compiler.backends.native.layout import Layouts, Machine
from minidx.compiler.backends.native.prefetching import with_next_block, with_next_chunk
from minidx.compiler.backends.native.vectorized_kernel import (
    ROW,
    TILE,
    TYPICAL_ROWS,
    VectorizedKernel,
)
from minidx.compiler.loops import ir
from minidx.compiler.loops.axes import rewritten, simplified, strided
from minidx.compiler.loops.ir import Access, Buffer, Counter, Kernel
from minidx.compiler.loops.partial_sums import in_chunks, split_epilogue
from minidx.shapes import Shape
from minidx.shapes.strides import ceil_div

# A body that costs this much is latency-bound, unless several vectors are interleaved.
_SLOW_BODY, _INTERLEAVED = 20, 4
_HORIZONTAL_SUM_CYCLES = 5
_TRANSPOSE_CYCLES_PER_VECTOR = 2.5


def _wants_rows(access: Access, lanes: int) -> bool:
    return access.buffer.batched and lanes != ROW and access.strides[lanes - 2] != 0


def _placed(kernel: Kernel, lanes: int, layouts: Layouts) -> Kernel:
    rank = len(kernel.shape) + (len(kernel.reduction.shape) if kernel.reduction else 0)
    tile = layouts.machine.tile

    def place(step: Access | Counter) -> Access | Counter:
        step = replace(step, strides=(*step.strides, *[0] * (rank - len(step.strides))))
        if isinstance(step, Access):
            return layouts.place(step, _wants_rows(step, lanes))
        return replace(step, strides=(step.per_row * tile, step.per_row, *step.strides))

    return rewritten(kernel, place)


def _problem(
    kernel: Kernel, sizes: Shape, axes: list[int], lanes: int, width: int, machine: Machine
) -> Problem:
    registers = ceil_div(width, machine.width)
    operands = []
    for step in strided(kernel.term):
        stride = step.strides[lanes]
        size, loads = (
            (1, 1) if stride == 0 else (registers, registers if stride == 1 else 2 * width)
        )
        varies = tuple(step.strides[axis] != 0 for axis in axes)
        operands.append(Operand(varies, size, loads, is_vector=stride != 0))
    is_sum = kernel.reduction is not None and kernel.reduction.kind == "sum"
    operations = max(1, elementwise.cost(kernel.term) + 3 * (not is_sum))
    counts = tuple(ceil_div(sizes[axis], width if axis == lanes else 1) for axis in axes)
    return Problem(counts, tuple(operands), operations, registers, machine.target.registers)


def _reuse_innermost(kernel: Kernel, own: list[int], machine: Machine) -> list[int]:
    """Move the axes that reuse a large operand, such as a convolution's output channels, innermost.
    That operand then passes through the cache once."""
    loads = [a for a in ir.loads(kernel.term) if a.buffer.batched or machine.tile == 1]
    if not loads or not kernel.batched or kernel.stores[0].accumulates:
        return own
    largest, target = max(loads, key=lambda access: access.buffer.size), machine.target
    room = target.fits_l2 if largest.buffer.batched else target.l1_cache
    if largest.buffer.size * machine.tile * machine.itemsize < room:
        return own
    return sorted(own, key=lambda axis: not largest.strides[axis])


def _with_tiles(kernel: Kernel, own: list[int], machine: Machine) -> list[int]:
    """Place the loop over tiles: outside if the weights stay in the cache, and else innermost."""
    weights = sum(a.buffer.size for a in kernel.reads if not a.buffer.batched) * machine.itemsize
    chunks = own[:1] if own and kernel.writes[0].strides[own[0]] == 0 else []
    if weights > machine.target.fits_l2 * (kernel.shape[0] if chunks else 1):
        return [*own, TILE]
    return [*chunks, TILE, *own[len(chunks) :]]


def _tiles_per_block(kernel: Kernel, machine: Machine) -> int:
    """In a dense product, several tiles reuse each loaded weight. A convolution reuses it along a
    spatial axis instead."""
    has_weights = any(not access.buffer.batched for access in ir.loads(kernel.term))
    is_dense = sum(map(bool, kernel.writes[0].strides)) <= 1
    return machine.tiles_per_block if kernel.batched and has_weights and is_dense else 1


def _with_lanes(logical: Kernel, lanes: int, layouts: Layouts) -> VectorizedKernel:
    machine, reduction = layouts.machine, logical.reduction
    kernel = _placed(logical, lanes, layouts)
    sizes = (1, machine.tile, *kernel.shape, *(reduction.shape if reduction else ()))
    own = list(range(2, 2 + len(kernel.shape)))
    inner = list(range(2 + len(kernel.shape), len(sizes)))
    over_rows = reduction is not None and reduction.over_rows and not machine.one_row
    has_rows = over_rows or (kernel.batched and not machine.one_row)
    width = machine.width if lanes != ROW else machine.tile if has_rows else 1
    blocks = [width if axis == lanes else 1 for axis in range(len(sizes))]
    vectors = [ceil_div(size, block) for size, block in zip(sizes, blocks, strict=True)]
    points = math.prod(vectors[axis] for axis in own)

    touches = (*ir.loads(kernel.body), *kernel.writes)
    is_horizontal = lanes in inner or (over_rows and lanes == ROW)
    body = elementwise.cost(kernel.body) + sum(
        width if abs(access.strides[lanes]) > 1 else 1 for access in touches
    )
    once = points * (
        _HORIZONTAL_SUM_CYCLES if is_horizontal else body / 2 * ceil_div(width, machine.width)
    )
    summing = 0.0
    if inner or over_rows:
        tiles = _tiles_per_block(logical, machine)
        if lanes == ROW:
            blocks[TILE], axes, span = tiles, own, width * tiles
        else:
            axes, span = ([TILE] if tiles > 1 else []) + own, width
        blocking = best_blocking(_problem(kernel, (tiles, *sizes[1:]), axes, lanes, span, machine))
        for axis, count in zip(axes, blocking.counts, strict=True):
            blocks[axis] *= count
        summing = blocking.cycles / tiles * math.prod(vectors[axis] for axis in inner)
    elif own and elementwise.cost(kernel.body) >= _SLOW_BODY:
        # A remainder loop duplicates the body, so don't introduce one.
        axis = lanes if lanes in own else own[-1]
        room = _INTERLEAVED // ceil_div(width, machine.width)
        has_rest = sizes[axis] % blocks[axis] > 0
        chains = range(1, max(1, room) + 1)
        blocks[axis] *= max(n for n in chains if has_rest or vectors[axis] % n == 0)
    if over_rows:
        per_row, fixed = summing / blocks[ROW], once
    else:
        per_row, fixed = (
            ((summing + once) / machine.tile, 0.0) if has_rows else (0.0, summing + once)
        )

    reduced = sorted(
        ([TILE] if over_rows else []) + inner + ([ROW] if over_rows else []),
        key=lambda axis: axis == lanes,
    )
    own = _reuse_innermost(kernel, own, machine)
    free = _with_tiles(kernel, own, machine) if has_rows and not over_rows else own
    return VectorizedKernel(
        machine,
        kernel,
        sizes,
        tuple(free),
        tuple(reduced),
        lanes,
        width,
        tuple(blocks),
        per_row,
        fixed,
    )


def _choose_lanes(kernel: Kernel, existing: Layouts) -> int:
    reduction, machine = kernel.reduction, existing.machine
    if kernel.batched and machine.tile > 1:
        return ROW
    rank = len(kernel.shape)
    over_rows = reduction is not None and reduction.over_rows and not machine.one_row
    may_split = reduction and not over_rows and not (machine.keeps_order and kernel.batched)
    options = list(range(2, 2 + rank + (len(reduction.shape) if reduction and may_split else 0)))
    # Two lanes must never add to one element.
    options = [a for a in options if a >= 2 + rank or all(w.strides[a - 2] for w in kernel.writes)]
    if (over_rows and (not kernel.in_pairs)) or not options:
        options.append(ROW)

    # An existing row-major copy is free, but a narrow sum over it would be latency-bound.
    is_wide = math.prod(kernel.shape) > 2 * machine.width

    def is_free(buffer: Buffer) -> bool:
        return is_wide and True in existing.copies.get(buffer, ())

    def cycles(lanes: int) -> float:
        layouts = Layouts(machine)
        nest = _with_lanes(kernel, lanes, layouts)
        copied = sum(
            c[True].size for b, c in layouts.copies.items() if True in c and not is_free(b)
        )
        vectors = copied / machine.width if over_rows and machine.tile > 1 else 0
        return nest.typical_cycles + vectors * TYPICAL_ROWS * _TRANSPOSE_CYCLES_PER_VECTOR

    return min(options, key=cycles) if len(options) > 1 else options[0]


def _columns_first(nest: VectorizedKernel) -> VectorizedKernel:
    """Interchange the loops of a weight gradient whose operand outgrows the cache.

    Each row of the gradient reads that whole operand. With the columns outermost, one block of them
    stays in the cache for all rows.
    """
    if ROW not in nest.reduced or len(nest.free) < 2 or nest.free[-1] != nest.lanes:
        return nest
    steps = math.prod(nest.sizes[axis] for axis in nest.reduced if axis > ROW)
    operand = nest.sizes[nest.lanes] * steps * TYPICAL_ROWS * nest.machine.itemsize
    if nest.kernel.stores[0].accumulates or 2 * operand > nest.machine.target.fits_l2:
        return replace(nest, free=(nest.lanes, *nest.free[:-1]))
    return nest


def vectorize(
    kernel: Kernel, layouts: Layouts, *, per_group: bool = False
) -> list[VectorizedKernel]:
    kernel, machine = simplified(kernel), layouts.machine
    if chunk := chunk_length(kernel, machine, per_group):
        zeros, early, last = (_vectorized(part, layouts) for part in in_chunks(kernel, chunk))
        return [*zeros, *map(with_next_chunk, early), *last]
    return _vectorized(kernel, layouts)


def _vectorized(kernel: Kernel, layouts: Layouts) -> list[VectorizedKernel]:
    lanes = _choose_lanes(kernel, layouts)
    is_horizontal = lanes >= 2 + len(kernel.shape) or (lanes == ROW and not kernel.batched)
    if kernel.reduction and is_horizontal and kernel.shape and len(kernel.body) > 1:
        # Horizontal sums produce scalars, so the epilogue is vectorized as a separate kernel.
        first, rest = split_epilogue(kernel)
        return [_with_lanes(first, lanes, layouts), *vectorize(rest, layouts)]
    return [with_next_block(_columns_first(_with_lanes(kernel, lanes, layouts)))]
