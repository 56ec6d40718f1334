"""Deciding which bfloat16 products use the processor's instruction for pairs of factors.

A lane then holds two neighbouring factors of a sum, in place of one float, so the sum takes half
as many steps. Only the copies made here hold pairs, and only their products read them.
"""

from collections.abc import Sequence
from dataclasses import replace

from minidx.compiler.backends.native.packing import copied
from minidx.compiler.graph.opset import Constant, RowCount
from minidx.compiler.loops import ir
from minidx.compiler.loops.axes import simplified
from minidx.compiler.loops.ir import Access, Apply, Buffer, Kernel, Nest, Store

# Each factor must be used this often to repay its copy.
_MIN_USES = 32


def _rounds(kernel: Kernel, store: Store) -> bool:
    value = kernel.body[store.value]
    return isinstance(value, Apply) and value.function == "round_bfloat16"


def _unrounded(kernel: Kernel) -> Buffer | None:
    """The source of a kernel that only rounds. Pairing rounds too, so it can read that instead."""
    match kernel.body, kernel.writes:
        case (Access() as source, Apply("round_bfloat16")), [target]:
            if replace(source, buffer=target.buffer) == target:
                return source.buffer
    return None


def _in_pairs(kernel: Kernel, access: Access) -> tuple[Kernel, Access]:
    """A copy with the neighbours along the sum's axis in pairs, and the access to it."""
    assert kernel.reduction
    *strides, along = access.strides
    sizes = (*kernel.shape, kernel.reduction.shape[0] // 2)
    even = replace(access, strides=(*strides, 2 * along))
    order = sorted(range(len(sizes)), key=lambda axis: -abs(even.strides[axis]))
    copy, paired = copied(even, sizes, order)
    (first,) = ir.loads(copy.body)
    body = (first, replace(first, offset=first.offset + along), Apply("pair", (0, 1)))
    return replace(copy, body=body, stores=(Store(copy.writes[0], 2),)), paired


def _rows_in_pairs(_: Kernel, access: Access) -> tuple[Kernel, Access]:
    """A copy in which every second row also holds the next. Past the batch, that is zero."""
    size = access.buffer.size
    target = Access(Buffer("temporary", size, True), 0, (1,))
    body = (
        *(Access(access.buffer, 0, (1,)), ir.Number(Constant(0.0))),
        *(ir.Counter(0, (0,), per_row=1), Apply("to_float", (2,)), RowCount()),
        *(Apply("less", (3, 4)), Apply("where", (5, 0, 1)), Apply("pair_rows", (6,))),
    )
    copy = Kernel((size,), True, None, body, (Store(target, len(body) - 1),))
    return copy, replace(access, buffer=target.buffer)


def _factors(kernel: Kernel) -> Sequence[Access]:
    """Those of a matrix product that gains from pairs; otherwise none."""
    match kernel.reduction:
        case ir.Reduction("sum", shape, over_rows, (Access() as a, Access() as b, Apply("mul"))):
            if over_rows:
                uses = min(kernel.shape) if len(kernel.shape) == 2 else 0
                fits = a.buffer.batched and b.buffer.batched
            else:
                uses = kernel.shape[0] if len(kernel.shape) == 1 and kernel.batched else 0
                fits = len(shape) == 1 and shape[0] % 2 == 0 and shape[0] >= _MIN_USES
            if fits and uses >= _MIN_USES:
                return a, b
    return ()


def with_pairs(nests: Sequence[Nest]) -> list[Nest]:
    writers: dict[Buffer, list[int]] = {}
    for number, nest in enumerate(nests):
        for access in nest.writes:
            writers.setdefault(access.buffer, []).append(number)
    rounded = {
        store.target.buffer: (number, nest)
        for number, nest in enumerate(nests)
        if isinstance(nest, Kernel)
        for store in nest.stores
        if _rounds(nest, store) and writers[store.target.buffer] == [number]
    }
    found = [[nest] for nest in nests]
    for number, nest in enumerate(nests):
        if not (isinstance(nest, Kernel) and nest.reduction):
            continue
        factors = _factors(kernel := simplified(nest))
        if not factors or not all(access.buffer in rounded for access in factors):
            continue
        reduction, term = kernel.reduction, []
        assert reduction
        for access in factors:
            place, writer = rounded[access.buffer]
            access = replace(access, buffer=_unrounded(writer) or access.buffer)
            copy, paired = (_rows_in_pairs if reduction.over_rows else _in_pairs)(kernel, access)
            found[place].append(copy)
            term.append(paired)
        shape = reduction.shape if reduction.over_rows else (reduction.shape[0] // 2,)
        reduction = replace(reduction, shape=shape, term=(*term, kernel.term[-1]), in_pairs=True)
        found[number][0] = replace(kernel, reduction=reduction)
    result = [nest for group in found for nest in group]
    unread = rounded.keys() - {access.buffer for nest in result for access in nest.reads}
    unread = {buffer for buffer in unread if buffer.kind == "temporary"}
    return [nest for nest in result if not {a.buffer for a in nest.writes} <= unread]
