"""Vectorizing a graph over a new leading axis, like `vmap`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from minidx.compiler.graph import opset
from minidx.compiler.graph.scans import Body, ScanBuilder, readers
from minidx.compiler.graph.tensor import (
    Tensor,
    broadcast,
    concat,
    letters,
    reshape,
    topological,
    transpose,
)
from minidx.errors import ConfigError


def _repeated(x: Tensor, count: int) -> Tensor:
    return broadcast(x, (count, *x.shape), x.batched)


def _swapped(x: Tensor) -> Tensor:
    return transpose(x, [1, 0, *range(2, len(x.shape))])


def lift(node: Tensor, operands: Sequence[Tensor], count: int) -> Tensor:
    """`node` with a new first axis of size `count`. Any of `operands` may have that axis."""
    has_axis = [len(x.shape) > len(old.shape) for x, old in zip(operands, node.inputs, strict=True)]
    pairs, op = list(zip(operands, has_axis, strict=True)), node.op
    match op:
        case opset.Elementwise():
            rank = len(node.shape) + 1
            operands = [
                reshape(x, (count, *[1] * (rank - len(x.shape)), *x.shape[1:])) if has else x
                for x, has in pairs
            ]
        case opset.Reduce(kind, axes):
            op = opset.Reduce(kind, tuple(axis + 1 for axis in axes))
        case opset.Contract(left, right, result):
            new = next(letter for letter in letters(52) if letter not in left + right)
            op = opset.Contract(new * has_axis[0] + left, new * has_axis[1] + right, new + result)
        case opset.View() if not any(has_axis):
            return _repeated(replace(node, inputs=tuple(operands)), count)
        case opset.View(mapping) | opset.Fold(mapping):
            steps = ((0, 1), *((axis + 1, step) for axis, step in mapping.steps))
            op = type(op)(opset.IndexMap((0, *mapping.starts), steps))
        case opset.Pad(starts, fill):
            op = opset.Pad((0, *starts), fill)
        case opset.Concat(axis):
            return concat([x if has else _repeated(x, count) for x, has in pairs], axis + 1)
        case _ if not isinstance(op, opset.Reshape):
            raise ConfigError(f"{op} can't be vectorized over a new axis")
    return replace(node, op=op, inputs=tuple(operands), shape=(count, *node.shape))


def lifted(outputs: Sequence[Tensor], given: Mapping[Tensor, Tensor], count: int) -> list[Tensor]:
    """`outputs` with a new first axis of size `count`.

    `given` maps nodes to their replacements, which may or may not have that axis.
    """
    new, nodes = dict(given), topological(outputs)
    histories = readers(nodes)
    for node in nodes:
        if node in new or new.keys().isdisjoint(node.inputs):
            continue
        operands = tuple(new.get(x, x) for x in node.inputs)
        if node in histories:
            new |= _lifted_scan(node, histories[node], operands, count)
        elif [x.shape for x in operands] == [x.shape for x in node.inputs]:
            new[node] = replace(node, inputs=operands)
        else:
            new[node] = lift(node, operands, count)
    found = [new.get(x, x) for x in outputs]
    return [
        _repeated(y, count) if x.shape == y.shape else y
        for x, y in zip(outputs, found, strict=True)
    ]


def _lifted_scan(
    scan: Tensor, histories: Sequence[Tensor], operands: Sequence[Tensor], count: int
) -> dict[Tensor, Tensor]:
    body = Body(scan)
    loop, given = ScanBuilder(body.op.length, body.op.reverse), {}
    for (argument, old), x in zip(body.operands.items(), operands, strict=True):
        has_axis = x.shape != old.shape
        if argument in body.states:
            x = loop.state(x if has_axis else _repeated(x, count))
        elif argument in body.slices:
            x = loop.slice(_swapped(x) if has_axis else x)
        given[argument] = x
    found = lifted([*body.updates, *map(body.read_by, histories)], given, count)
    outputs = loop.close(found[: len(body.states)], found[len(body.states) :])
    return dict(zip(histories, map(_swapped, outputs), strict=True))
