"""From a model to a graph with its constants folded, and passes on that graph."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from minidx import ops
from minidx.compiler.backends.numpy import evaluate
from minidx.compiler.graph import opset
from minidx.compiler.graph.folding import Folder, compacted
from minidx.compiler.graph.simplify import Simplifier
from minidx.compiler.graph.streaming import StreamGraph
from minidx.compiler.graph.tensor import Tensor, constant, reshape
from minidx.compiler.graph.traversal import mixes_rows
from minidx.compiler.precision import arithmetic, numpy_dtype
from minidx.config.rules import one_of
from minidx.errors import ConfigError, DataError
from minidx.export.graph import (
    FLOAT,
    Constants,
    Exportable,
    ExportGraph,
    finite_state,
    numbered,
    size,
)
from minidx.layers.trace import PARAMS, Visit, describe, origins_of
from minidx.models.statistics import lost_in_float32
from minidx.models.stream import stream_graph_for
from minidx.shapes import Array
from minidx.shapes.nested import leaves


def _check_no_batch_ops(nodes: list[Tensor], origins: Mapping[Tensor, Visit]) -> None:
    for node in nodes:
        if mixes_rows(node):
            used = "ops.batch_sum or ops.batch_mean" if node.inputs else "ops.batch_size"
            raise ConfigError(
                f"can't export {describe(origins[node])}: it uses {used} at inference, but an "
                "exported net takes each row alone; use that op only if scope.training"
            )


def _narrowed(name: str, values: Array, dtype: np.dtype[Any]) -> Array:
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype)
    if (np.isinf(narrow) & np.isfinite(values)).any():
        raise DataError(f"can't export {name!r}: it holds a number too large for {dtype}")
    return narrow


def _variable_in(node: Tensor) -> opset.Stored | None:
    """The variable that a fixed value is, after reshaping it and folding others into it."""
    while node.inputs and size(node.inputs[0]) == size(node):
        node = node.inputs[0]
    return node.op if isinstance(node.op, opset.Stored) else None


def freeze(model: Exportable, precision: str = "float32") -> ExportGraph:
    one_of("float32", "float64").check("dtype", precision)
    state, traced, dtype = finite_state(model), model.traced, np.dtype(precision)
    if dtype == FLOAT and (lost := lost_in_float32(traced, state)):
        raise ConfigError(f'this export computes in float32, but {lost}; or pass dtype="float64"')
    graph = traced.inference
    inputs = numbered("input", leaves(graph.input))
    outputs = numbered("output", leaves(graph.output))
    net = ExportGraph(inputs, outputs, Constants(dtype), origins_of(graph.trace.visits))
    net = net.rewritten(Simplifier(inputs.values()))
    _check_no_batch_ops(net.nodes(), net.origins)
    net = net.rewritten(Folder(net.nodes(), [*net.outputs.values()], into_weights=True))
    values = {v.place: state[name] for name, v in traced.variables.items()}
    return with_constants(net, values, np.promote_types(dtype, arithmetic(traced.precision)))


def with_constants(
    net: ExportGraph, variables: Mapping[opset.Stored, Array], dtype: np.dtype[Any]
) -> ExportGraph:
    """Compute, in `dtype`, all that depends only on numbers and on these variables."""
    fixed: dict[Tensor, None] = {}
    for node in (nodes := net.nodes()):
        is_known = not isinstance(node.op, opset.Stored) or node.op in variables
        if is_known and not node.batched and all(x in fixed for x in node.inputs):
            fixed[node] = None
    values = evaluate([*fixed], lambda op: variables[cast(opset.Stored, op)], 1, dtype)
    needed = {x for node in nodes if node not in fixed for x in node.inputs}
    needed.update(net.writes.values())

    def fold(original: Tensor, node: Tensor) -> Tensor:
        if original not in fixed or original not in needed:
            return node
        variable, visit = _variable_in(original), net.origins.get(original)
        name = variable.name if variable else f"{visit.name if visit else ''}.constant".lstrip(".")
        stored_as = numpy_dtype(node.dtype, net.constants.dtype)
        array = _narrowed(name, values[original][0, ...], stored_as)
        if not array.ndim:
            return constant(array.item(), dtype=node.dtype)
        added = net.constants.add(name, array, node.dtype)
        if variable and variable.arena == PARAMS:
            net.constants.learned.add(net.constants.name(added))
        return added

    return net.rewritten(fold)


def with_late_reshapes(net: ExportGraph) -> ExportGraph:
    """Elementwise work goes before a reshape, and so joins the loop of a grouped convolution."""

    def rewrite(_: Tensor, node: Tensor) -> Tensor:
        varying = [x for x in node.inputs if x.batched]
        reads_reshapes = {(x.op, x.shape) for x in varying} == {(opset.Reshape(), node.shape)}
        if not isinstance(node.op, opset.Elementwise) or not reads_reshapes:
            return node
        shape, operands = varying[0].inputs[0].shape, []
        for x in node.inputs:
            if x.shape and not x.batched:
                values = compacted(np.broadcast_to(net.constants.of(x), node.shape).reshape(shape))
                if values.size > size(x):
                    return node
                x = net.constants.add(net.constants.name(x), values)
            elif x.batched and (x := x.inputs[0]).shape != shape:
                return node
            operands.append(x)
        return reshape(replace(node, inputs=tuple(operands), shape=shape), node.shape)

    simplify = Simplifier(net.inputs.values())
    return net.rewritten(lambda old, node: simplify(old, rewrite(old, node)))


def one_hop(net: ExportGraph, *, has_rings: bool) -> tuple[ExportGraph, StreamGraph]:
    ends = [*net.inputs.values()], [*net.outputs.values()]
    streamed = stream_graph_for(*ends, net.origins, has_rings=has_rings)
    inputs = {name: streamed.steps[x] for name, x in net.inputs.items()}
    outputs = {name: streamed.steps[y] for name, y in net.outputs.items()}
    origins = dict(net.origins)
    origins |= {new: net.origins[x] for x, new in streamed.steps.items() if x in net.origins}
    writes, tiny = dict(streamed.writes), float(np.finfo(net.constants.dtype).tiny)
    for place in streamed.recurrent:
        if (x := writes[place]).dtype == "float":  # it would fade to denormals, which are slow
            writes[place] = ops.where(abs(x) < tiny, 0, x)
    return ExportGraph(inputs, outputs, net.constants, origins, writes, streamed.fills), streamed
