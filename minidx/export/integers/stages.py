"""Cutting a quantized graph into the part before its integers, the raw part, and the part after."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from minidx.compiler.graph import opset
from minidx.compiler.graph.program import feed
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.precision import is_fixed_point
from minidx.export.graph import ExportGraph, numbered


def _part(
    net: ExportGraph, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
) -> ExportGraph:
    feeds = {x: feed(name, x.shape, x.dtype) for name, x in inputs.items()}
    part = replace(net, inputs={name: feeds[x] for name, x in inputs.items()}, outputs=outputs)
    # A lookup reads its indices through that mark.
    feeds |= {
        x: replace(x, inputs=(y,)) for x, y in feeds.items() if isinstance(x.op, opset.Indices)
    }
    return part.rewritten(lambda old, node: feeds.get(old, node))


def _crossing(before: set[Tensor], nodes: Sequence[Tensor], ends: Sequence[Tensor]) -> list[Tensor]:
    read = {*ends, *(x for node in nodes if node not in before for x in node.inputs)}
    return [node for node in nodes if node in before and node in read and node.batched]


def staged(net: ExportGraph) -> tuple[ExportGraph, ExportGraph, ExportGraph]:
    """Only the raw part has the state. A value that goes around it passes through it."""
    nodes, outputs = net.nodes(), [*net.outputs.values()]
    nodes, first = [*dict.fromkeys([*net.inputs.values(), *nodes])], set[Tensor]()
    for node in nodes:
        reads_floats = all(x in first and not is_fixed_point(x.dtype) for x in node.inputs)
        is_entry = node.op == opset.Elementwise("to_index") or not is_fixed_point(node.dtype)
        if reads_floats and is_entry and node.op not in net.writes:
            first.add(node)
    early = {*first, *net.writes.values()}
    for node in reversed(nodes):
        if node in early or is_fixed_point(node.dtype):
            early.update([node, *node.inputs])
    early |= {x for x in nodes if isinstance(x.op, opset.History) and x.inputs[0] in early}
    needed = _crossing(first, nodes, [*outputs, *net.writes.values()])
    raw_inputs = numbered("raw_input", needed or nodes[:1])
    raw_outputs = numbered("raw_output", _crossing(early, nodes, outputs))
    stateless = replace(net, writes={}, initial={})
    return (
        _part(stateless, net.inputs, raw_inputs),
        _part(net, raw_inputs, raw_outputs),
        _part(stateless, raw_outputs, net.outputs),
    )
