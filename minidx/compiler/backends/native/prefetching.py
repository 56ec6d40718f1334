"""Choosing software prefetches, for the access patterns that defeat the hardware prefetcher."""

from dataclasses import replace

from minidx.compiler.backends.native.vectorized_kernel import (
    ROW,
    TILE,
    TYPICAL_ROWS,
    VectorizedKernel,
)
from minidx.compiler.loops import ir
from minidx.compiler.loops.ir import Access
from minidx.compiler.storage import LINE
from minidx.shapes.strides import ceil_div


def with_next_block(nest: VectorizedKernel) -> VectorizedKernel:
    """For a large matrix that is read by column, prefetch the next block of columns. The prefetches
    are spread over the passes through the current block."""
    machine, line = nest.machine, LINE // nest.machine.itemsize
    loops = [a for a in nest.free if a == TILE or nest.sizes[a] > nest.blocks[a]]
    steps = [a for a in nest.reduced if a == TILE or nest.sizes[a] > 1]
    if len(loops) < 2 or not steps:
        return nest
    columns, again = loops[-2:]
    block = nest.blocks[columns]
    passes = ceil_div(TYPICAL_ROWS, machine.tile) if again == TILE else nest.sizes[again]
    ahead = []
    for access in ir.loads(nest.kernel.term):
        strides, size = list(access.strides), access.buffer.size * machine.itemsize
        is_large = access.buffer.batched or size > machine.target.fits_l2
        if is_large and (strides[columns], strides[again]) == (1, 0) and strides[steps[-1]] > line:
            strides[again] = ceil_div(block, passes) if block > line else 0
            ahead.append(Access(access.buffer, access.offset + max(line, block), tuple(strides)))
    if not ahead or columns != nest.lanes:
        return replace(nest, load_prefetches=tuple(ahead))
    # The results, such as a weight and its optimizer's state, are then walked by column too.
    later = (
        replace(access, offset=access.offset + block)
        for access in dict.fromkeys((*ir.loads(nest.kernel.body), *nest.kernel.writes))
        if access.strides[columns] == 1 and access.strides[again]
    )
    return replace(nest, load_prefetches=tuple(ahead), store_prefetches=tuple(later))


def with_next_chunk(nest: VectorizedKernel) -> VectorizedKernel:
    """Prefetch the next chunk's weights in address order, spread over the current chunk's blocks.

    Those weights are read by column, and another thread may have written them.
    """
    if len(nest.kernel.shape) != 2 or nest.lanes != ROW:
        return nest
    *_, results, terms = nest.sizes
    ahead = []
    for access in ir.loads(nest.kernel.term):
        *_, chunk_stride, result_stride, _ = access.strides
        if result_stride == 1 and not access.buffer.batched:
            share = ceil_div(chunk_stride, results)
            strides = (0, 0, chunk_stride, share, ceil_div(share * nest.blocks[-2], terms))
            ahead.append(Access(access.buffer, access.offset + chunk_stride, strides))
    return replace(nest, load_prefetches=tuple(ahead) or nest.load_prefetches)
