"""Walking, measuring and rewriting a graph."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from minidx.compiler.graph import opset
from minidx.compiler.graph.tensor import Tensor


def sums_rows(node: Tensor) -> bool:
    """Whether `node` reduces over the batch."""
    return not node.batched and any(operand.batched for operand in node.inputs)


def mixes_rows(node: Tensor) -> bool:
    """Whether a row's value depends on the batch that it is in."""
    is_row_number = node.batched and isinstance(node.op, opset.Position)
    return sums_rows(node) or is_row_number or isinstance(node.op, opset.RowCount)


def terms(node: Tensor) -> int:
    """The number of terms that one row contributes to each element of the result."""
    match node.op:
        case opset.Reduce(axes=axes):
            return math.prod(node.inputs[0].shape[axis] for axis in axes)
        case opset.Contract(left, right, result):
            sizes = zip(left + right, node.inputs[0].shape + node.inputs[1].shape, strict=True)
            return math.prod(size for letter, size in set(sizes) if letter not in result)
        case opset.Gather():
            return node.inputs[1].shape[-1]
    return 1


def work(node: Tensor) -> int:
    """The approximate cost of a node for one row, in multiply-adds of a matrix product."""
    if isinstance(node.op, opset.Scan):
        return node.op.length * sum(map(work, from_data(node.op.body)))
    per_term = 1 if isinstance(node.op, opset.Contract) else 8
    return math.prod(node.shape) * (10 + terms(node) * per_term)


def topological(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Every node that `outputs` depend on, inputs first. Recursion would overflow on deep nets."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack: list[tuple[Tensor | None, Iterator[Tensor]]] = [(None, iter(outputs))]
    while stack:
        for operand in stack[-1][1]:
            if operand not in seen:
                seen.add(operand)
                stack.append((operand, iter(operand.inputs)))
                break
        else:
            if (node := stack.pop()[0]) is not None:
                order.append(node)
    return order


def as_data(nodes: Sequence[Tensor]) -> tuple[opset.Node, ...]:
    """A hashable form of topologically sorted nodes, equal for structurally equal graphs."""
    places = {node: place for place, node in enumerate(nodes)}
    return tuple(
        opset.Node(n.op, tuple(places[x] for x in n.inputs), n.shape, n.batched, n.dtype)
        for n in nodes
    )


def from_data(data: Sequence[opset.Node]) -> list[Tensor]:
    nodes: list[Tensor] = []
    for op, inputs, shape, batched, dtype in data:
        nodes.append(Tensor(op, tuple(nodes[k] for k in inputs), shape, batched, dtype))
    return nodes


def with_inputs(node: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
    if inputs == node.inputs:
        return node
    return Tensor(node.op, inputs, node.shape, node.batched, node.dtype)


def rewritten(
    outputs: Iterable[Tensor], rewrite: Callable[[Tensor, Tensor], Tensor]
) -> dict[Tensor, Tensor]:
    """Map each node to `rewrite(node, node with its rewritten inputs)`, in topological order."""
    new: dict[Tensor, Tensor] = {}
    for node in topological(outputs):
        new[node] = rewrite(node, with_inputs(node, (*map(new.__getitem__, node.inputs),)))
    return new
