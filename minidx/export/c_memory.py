"""Placing a function's temporaries in a few arrays, one for each type."""

from collections.abc import Sequence

from minidx.compiler.loops import ir
from minidx.compiler.loops.ir import Buffer, Kernel, Nest
from minidx.compiler.loops.memory import pack
from minidx.compiler.precision import DType


def _overwritten(nests: Sequence[Nest], uses: Sequence[list[Buffer]]) -> dict[Buffer, Buffer]:
    """For results that can take the place of an operand, element by element, that operand."""
    last = {buffer: moment for moment, used in enumerate(uses) for buffer in used}
    homes, seen = dict[Buffer, Buffer](), set[Buffer]()
    for moment, nest in enumerate(nests):
        if isinstance(nest, Kernel) and len(nest.stores) == 1 and not nest.stores[0].accumulates:
            (target,), reads = nest.writes, ir.loads(nest.body)
            new, summed = target.buffer, {x.buffer for x in ir.loads(nest.term)}
            is_fresh = new.kind == "temporary" and new not in seen
            for old in (read.buffer for read in reads):
                is_free = last[old] == moment and old not in summed
                is_alike = (old.kind, old.size, old.dtype) == ("temporary", new.size, new.dtype)
                places = {(x.offset, x.strides) for x in reads if x.buffer is old}
                is_in_step = places == {(target.offset, target.strides)}
                if is_fresh and is_free and is_alike and is_in_step:
                    homes[new] = homes.get(old, old)
        seen.update(uses[moment])
    return homes


def placed(
    nests: Sequence[Nest], uses: Sequence[list[Buffer]]
) -> tuple[dict[Buffer, int], dict[DType, int]]:
    """Each temporary's offset, and each array's length. `uses` has the buffers of each nest."""
    homes = _overwritten(nests, uses)
    uses = [[homes.get(buffer, buffer) for buffer in used] for used in uses]
    temporaries = dict.fromkeys(b for used in uses for b in used if b.kind == "temporary")
    offsets, lengths = dict[Buffer, int](), dict[DType, int]()
    for dtype in dict.fromkeys(buffer.dtype for buffer in temporaries):
        sizes = {buffer: buffer.size for buffer in temporaries if buffer.dtype == dtype}
        # Whether the large buffers come early or late decides which direction leaves no gaps.
        found, lengths[dtype] = min(pack(uses, sizes), pack(uses[::-1], sizes), key=lambda p: p[1])
        offsets |= found
    return offsets | {buffer: offsets[home] for buffer, home in homes.items()}, lengths
