"""Running a graph on other inputs, which may be batched differently or have a new first axis."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from minidx.compiler.graph import opset
from minidx.compiler.graph.lifting import lift, repeated
from minidx.compiler.graph.lookups import is_lookup
from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.scans import Body, ScanBuilder, readers
from minidx.compiler.graph.tensor import (
    Tensor,
    apply,
    broadcast,
    concat,
    constant,
    position,
    sum_axes,
    transpose,
)
from minidx.compiler.graph.traversal import sums_rows, topological, with_inputs


def substituted(
    outputs: Sequence[Tensor],
    given: Mapping[Tensor, Tensor],
    count: int = 0,
    *,
    as_one_row: bool = False,
) -> list[Tensor]:
    """`outputs`, with the nodes in `given` replaced.

    With a `count`, a replacement may have a new first axis of that size, and all results have it.
    `as_one_row` is for replacements that all rows share: they count as a batch of one, and the
    results are shared too.
    """
    new, nodes = dict(given), topological(outputs)
    histories = readers(nodes)
    for node in nodes:
        operands = tuple(new.get(x, x) for x in node.inputs)
        if node in new or (operands == node.inputs and not as_one_row):
            continue
        if node in histories:
            found = _scan(node, histories[node], operands, count)
        elif isinstance(node.op, opset.RowCount):
            found = {node: constant(1)}
        else:
            found = {node: _rebuilt(node, operands, count, as_one_row)}
        new |= {old: _first_row(x) for old, x in found.items()} if as_one_row else found
    results = [new.get(x, x) for x in outputs]
    return [
        repeated(y, count) if count and x.shape == y.shape else y
        for x, y in zip(outputs, results, strict=True)
    ]


def _splat(x: Tensor) -> Tensor:
    return broadcast(x, x.shape, True)


@tame()
def _first_row(x: Tensor) -> Tensor:
    """Back ends run scans and lookups for each row, even if all rows have the same value."""
    if not x.batched or x.dtype == "int32":
        return x
    return sum_axes(apply("where", position((), batched=True), 0, x), (), over_batch=True)


def _rebuilt(old: Tensor, operands: tuple[Tensor, ...], count: int, as_one_row: bool) -> Tensor:
    if [x.shape for x in operands] == [x.shape for x in old.inputs]:
        node = with_inputs(old, operands)
    else:
        node = lift(old, operands, count)
        if is_lookup(old):
            return node
    if not as_one_row and [x.batched for x in operands] == [x.batched for x in old.inputs]:
        return node
    is_batched = any(x.batched for x in node.inputs)
    match node.op:
        case opset.Concat(axis):
            return concat(node.inputs, axis)
        case opset.Scatter() if old.batched:
            return replace(node, inputs=tuple(map(_splat, node.inputs)))
        case opset.Indices():
            return replace(node, inputs=(_splat(*node.inputs),))
    if sums_rows(old):
        first, *others = node.inputs
        return node if is_batched or as_one_row else replace(node, inputs=(_splat(first), *others))
    return replace(node, batched=is_batched)


def _swapped(x: Tensor) -> Tensor:
    return transpose(x, [1, 0, *range(2, len(x.shape))])


def _scan(
    scan: Tensor, histories: Sequence[Tensor], operands: tuple[Tensor, ...], count: int
) -> dict[Tensor, Tensor]:
    pairs = list(zip(operands, scan.inputs, strict=True))
    if all((x.shape, x.batched) == (old.shape, old.batched) for x, old in pairs):
        scan = replace(scan, inputs=operands)
        return {reader: replace(reader, inputs=(scan,)) for reader in histories}
    body, count = Body(scan), count if any(x.shape != old.shape for x, old in pairs) else 0
    loop, given = ScanBuilder(body.op.length, body.op.reverse), {}
    for argument, (x, old) in zip(body.operands, pairs, strict=True):
        has_axis = x.shape != old.shape
        if argument in body.states:
            x = loop.state(repeated(x, count) if count and not has_axis else x)
        elif argument in body.slices:
            x = loop.slice(_swapped(x) if has_axis else x)
        given[argument] = x
    found = substituted([*body.updates, *map(body.read_by, histories)], given, count)
    outputs = loop.close(found[: len(body.states)], found[len(body.states) :])
    return dict(zip(histories, map(_swapped, outputs) if count else outputs, strict=True))
