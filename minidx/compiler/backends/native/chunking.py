"""Cache blocking: choosing chunks for a long reduction whose reused inputs outgrow a cache."""

import math

from minidx.compiler.backends.native.layout import Machine
from minidx.compiler.backends.native.vectorized_kernel import TYPICAL_ROWS
from minidx.compiler.loops import ir
from minidx.compiler.loops.ir import Access, Kernel, Reduction
from minidx.shapes import Shape
from minidx.shapes.strides import ceil_div

_MIN_CHUNK, _STREAMS = 48, 8
# A column of weights should span fewer pages than the first-level TLB holds.
_PAGE, _MAX_PAGES = 4096, 48


def _footprint(access: Access, sizes: Shape) -> int:
    """The number of distinct elements of one row that `access` reads."""
    counts = (size for size, stride in zip(sizes, access.strides, strict=True) if stride)
    return min(access.buffer.size, math.prod(counts))


def _if_several(count: int) -> int:
    """Two chunks don't pay for the extra pass over the accumulators."""
    return count if count > 2 else 1


def _of_gradient(kernel: Kernel, reduction: Reduction, machine: Machine) -> int:
    """A weight's gradient sums over the pixels of an image or the steps of a sequence."""
    tile = 2 * machine.width if machine.keeps_order else machine.tile
    read = sum(_footprint(a, kernel.shape + reduction.shape) for a in ir.loads(kernel.term))
    count = ceil_div(read * tile * machine.itemsize, machine.target.fits_l2)
    terms = math.prod(reduction.shape) * machine.tile**reduction.over_rows
    return _if_several(min(count, terms // _MIN_CHUNK, reduction.shape[0]))


def _of_product(kernel: Kernel, length: int, weights: Access, machine: Machine) -> int:
    target, stride = machine.target, weights.strides[len(kernel.shape)]
    if machine.tile > 1 or machine.keeps_order:
        count = ceil_div(length * 2 * target.vector_bytes, target.fits_l1)
        pages = length * min(abs(stride) * machine.itemsize, _PAGE) / _PAGE
        sums = math.prod(kernel.shape) * TYPICAL_ROWS * machine.itemsize
        if pages > _MAX_PAGES and sums <= target.fits_l2:
            return max(count, math.ceil(pages / _MAX_PAGES))
        return _if_several(count)
    # Weights from memory come fastest as a few long streams, and not as many short ones.
    is_from_memory = weights.buffer.size * machine.itemsize > 32 * target.fits_l2
    return _if_several(ceil_div(length, _STREAMS)) if is_from_memory and stride != 1 else 1


def chunk_length(kernel: Kernel, machine: Machine, per_group: bool) -> int | None:
    """The chunk length along the reduction's first axis, or `None` to leave it whole."""
    reduction, loads = kernel.reduction, ir.loads(kernel.term)
    if not (reduction and reduction.kind == "sum" and reduction.shape):
        return None
    if not any(0 in access.strides[: len(kernel.shape)] for access in loads):
        return None
    length, count = reduction.shape[0], 1
    weights = [access for access in loads if not access.buffer.batched]
    if not weights and (kernel.batched or per_group):
        count = _of_gradient(kernel, reduction, machine)
    elif weights and kernel.batched and len(reduction.shape) == 1:
        count = _of_product(kernel, length, weights[0], machine)
    return ceil_div(length, count) if count > 1 else None
