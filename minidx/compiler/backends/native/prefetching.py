"""Deciding what a kernel prefetches, where the processor would not do it by itself."""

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
from minidx.shapes import ceil_div


def with_next_block(nest: VectorizedKernel) -> VectorizedKernel:
    """A large matrix that is read by column defeats the processor's prefetcher. So the passes over
    one block of its columns share out the prefetching of the next."""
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
        return replace(nest, ahead=tuple(ahead))
    # The results, such as a weight and its optimizer's state, are then walked by column too.
    later = (
        replace(access, offset=access.offset + block)
        for access in dict.fromkeys((*ir.loads(nest.kernel.body), *nest.kernel.writes))
        if access.strides[columns] == 1 and access.strides[again]
    )
    return replace(nest, ahead=tuple(ahead), later=tuple(later))


def with_next_chunk(nest: VectorizedKernel) -> VectorizedKernel:
    """A chunk's weights are read by column, which defeats the processor's prefetcher, and another
    thread may have written them. So the blocks of each chunk sweep through the next in order."""
    if len(nest.kernel.shape) != 2 or nest.lanes != ROW:
        return nest
    *_, results, terms = nest.sizes
    ahead = []
    for access in ir.loads(nest.kernel.term):
        *_, a_chunk, a_result, _ = access.strides
        if a_result == 1 and not access.buffer.batched:
            share = ceil_div(a_chunk, results)
            strides = (0, 0, a_chunk, share, ceil_div(share * nest.blocks[-2], terms))
            ahead.append(Access(access.buffer, access.offset + a_chunk, strides))
    return replace(nest, ahead=tuple(ahead) or nest.ahead)
