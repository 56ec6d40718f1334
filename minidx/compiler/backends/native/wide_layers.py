"""Choosing the dense layers that threads partition by output instead of by row.

Partitioned by row, each core reads all the weights that the other cores have just updated.
Partitioned by output, each core keeps its own weights, and only activations move between cores.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from minidx.compiler.backends.native.vectorized_kernel import ROW, VectorizedKernel
from minidx.compiler.loops import ir
from minidx.compiler.loops.ir import Access, Buffer

S = TypeVar("S")

# With fewer weights, the extra barriers cost more than moving the weights between cores.
_MIN_WEIGHTS, _MIN_OUTPUTS = 32_768, 64


def _outputs_axis(step: VectorizedKernel) -> int:
    return ROW + len(step.kernel.shape)


def _is_wide(weights: int, outputs: int, rows: int) -> bool:
    activations = rows * (weights // outputs + outputs)
    return weights >= max(_MIN_WEIGHTS, activations) and outputs >= _MIN_OUTPUTS


def _wide_weights(step: object, rows: int) -> Access | None:
    """The weights of a dense product, if they outnumber its activations at this batch size."""
    if not (isinstance(step, VectorizedKernel) and step.kernel.batched):
        return None
    axis, loads = _outputs_axis(step), ir.loads(step.kernel.term)
    if any(any(write.strides[2:axis]) or not write.strides[axis] for write in step.writes):
        return None
    for weights in loads:
        is_by_output = weights.buffer.kind == "stored" and weights.strides[axis]
        if is_by_output and _is_wide(weights.buffer.size, step.sizes[axis], rows):
            return weights
    return None


def has_wide_layers(steps: Sequence[object], rows: int) -> bool:
    return any(_wide_weights(step, rows) for step in steps)


def _split(step: VectorizedKernel, axis: int) -> VectorizedKernel:
    """Round the block down to a power of two, so that no two threads share a cache line."""
    blocks = list(step.blocks)
    blocks[axis] = 1 << blocks[axis].bit_length() - 1
    return replace(step, split=axis, blocks=tuple(blocks))


def by_outputs(steps: Sequence[S], rows: int) -> list[S | VectorizedKernel]:
    found: list[S | VectorizedKernel] = [*steps]
    owners: dict[Buffer, tuple[int, int]] = {}
    for number, step in enumerate(steps):
        if not isinstance(step, VectorizedKernel):
            continue
        if weights := _wide_weights(step, rows):
            axis = _outputs_axis(step)
            owners.setdefault(weights.buffer, (step.sizes[axis], weights.strides[axis]))
            # A sum in chunks prefetches only this thread's part of the next chunk.
            next_chunk = replace(weights, offset=weights.offset + weights.strides[axis - 1])
            ahead = (next_chunk,) if step.kernel.stores[0].accumulates else step.load_prefetches
            found[number] = replace(_split(step, axis), load_prefetches=ahead)
        elif not step.batched:
            # The update of those weights is split in the same way.
            for write in step.writes:
                axes = list(zip(step.sizes, write.strides, strict=False))
                if (owner := owners.get(write.buffer)) in axes[2:]:
                    found[number] = _split(step, axes.index(owner, 2))
    return found
