"""Common subexpression elimination, and peephole rules for views and reshapes."""

from collections.abc import Collection, Hashable
from dataclasses import replace

from minidx.compiler.graph import opset
from minidx.compiler.graph.tensor import Tensor, reshape, view

_COMMUTATIVE = (opset.Elementwise("add"), opset.Elementwise("mul"))


def _in_one_part(node: Tensor, mapping: opset.IndexMap, axis: int) -> Tensor:
    """A view of a concatenation as a view of just one part, if it reads no other."""
    first, last = mapping.span(node.shape, axis)
    start = 0
    for part in node.inputs[0].inputs:
        if start <= first and last < start + part.shape[axis]:
            starts = tuple(n - start * (a == axis) for a, n in enumerate(mapping.starts))
            return view(part, replace(mapping, starts=starts), node.shape)
        start += part.shape[axis]
    return node


class Simplifier:
    """A rewrite for `rewritten`. The nodes in `kept` are neither merged nor bypassed.

    Nested derivatives rely on this. Each builds its own copy of the lower derivatives, and often a
    whole gradient of which only one element is read.
    """

    def __init__(self, kept: Collection[Tensor] = ()) -> None:
        self._kept, self._seen = set(kept), dict[Hashable, Tensor]()

    def __call__(self, original: Tensor, node: Tensor) -> Tensor:
        if original in self._kept:
            self._kept.add(node)
            return node
        while (shorter := self._peephole(node)) is not node:
            node = shorter
        inputs = frozenset(node.inputs) if node.op in _COMMUTATIVE else node.inputs
        key = (node.op, inputs, node.shape, node.batched, node.dtype)
        return node if node in self._kept else self._seen.setdefault(key, node)

    def _peephole(self, node: Tensor) -> Tensor:
        if not node.inputs or not self._kept.isdisjoint((node, node.inputs[0])):
            return node
        match node.op, (source := node.inputs[0]).op:
            case opset.Reshape(), opset.Reshape():
                return reshape(source.inputs[0], node.shape)
            case opset.View(mapping), opset.Reshape() if mapping.keeps_order(
                node.shape, source.shape
            ):
                return reshape(source, node.shape)
            case opset.Elementwise("copy"), opset.Elementwise("copy"):
                return replace(node, inputs=source.inputs)
            case opset.View(mapping), opset.Concat(axis) if node.dtype == "float":
                return _in_one_part(node, mapping, axis)
        return node
