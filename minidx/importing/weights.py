"""Deciding which of a file's arrays are parameters, statistics, or fixed parts of the graph."""

import re
from collections import ChainMap, Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from minidx.compiler.backends.numpy import evaluate
from minidx.compiler.graph.opset import Stored
from minidx.compiler.graph.program import stored
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.graph.traversal import topological
from minidx.compiler.storage import Slot
from minidx.importing.file import NEWEST_OPSET
from minidx.importing.graph import Fixed, Graph, Node, Weight
from minidx.importing.interpreter import FLOAT, Interpreter
from minidx.importing.operators import OPERATORS
from minidx.importing.table import Typed, Value, as_tensor
from minidx.layers.scope import Scope
from minidx.shapes import Array

if TYPE_CHECKING:
    import onnx

# A larger array of floats is kept out of the JSON and the compiled code, even if it isn't learned.
_MOST_IN_GRAPH = 256
# The arguments that are computed with, but are settings.
_SETTINGS = {"min", "max", "exponent", "step", "choices", "like", "initial_h", "initial_c"}
_RUNNING = {"running_mean", "running_var"}
# What these read is used as their results are.
_MOVES = {
    "Identity",
    "Cast",
    "Concat",
    "Expand",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}


def _uses(graph: Graph) -> dict[str, list[str]]:
    """For each value, the names of the arguments that it is. Those that must be fixed are ""."""
    uses = defaultdict[str, list[str]](list)
    for node in reversed([*graph.walk()]):
        operator = OPERATORS.get(node.operator)
        for place, name in enumerate(node.inputs):
            if node.operator in _MOVES and (not place or node.operator == "Concat"):
                uses[name] += {*uses[node.outputs[0]]} - _RUNNING or ["x"]
            elif node.operator == "Add":
                uses[name].append("bias")
            elif operator and (parameter := operator.parameter(place)):
                is_computed = parameter.annotation in (Tensor, Tensor | None, Value, Value | None)
                uses[name].append(parameter.name if is_computed else "")
    return uses


def _dequantized(node: Node, arrays: dict[str, Array]) -> Array:
    """Traced on placeholders, since a large constant would be slow."""
    given = {stored(Stored("", n, Slot.dense(arrays[n].shape))): arrays[n] for n in node.inputs}
    alone = Graph("", node.inputs, node.outputs, (node,), ())
    inputs: list[Typed] = [(x, array.dtype) for x, array in given.items()]
    ((y, _),) = Interpreter(NEWEST_OPSET, Scope(False)).run(ChainMap(), alone, inputs)
    y = as_tensor(y)
    return np.asarray(evaluate(topological([y]), lambda op: arrays[op.name], 1, FLOAT)[y][0])


def untangled(graph: Graph, arrays: dict[str, Array]) -> Graph:
    """Adds the weights that the file only implies to `arrays`, and drops the nodes that did.

    Exporters store equal arrays once, and quantized ones as integers.
    """
    nodes, counts = [], Counter(name for node in graph.walk() for name in node.inputs)
    for node in graph.needed_for(graph.outputs)[0]:
        is_fixed = all(name in arrays for name in node.inputs) and len(node.outputs) == 1
        if node.operator == "Identity" and is_fixed and node.inputs:
            arrays[node.outputs[0]] = arrays[node.inputs[0]]
        elif node.operator == "DequantizeLinear" and is_fixed:
            arrays[node.outputs[0]] = _dequantized(node, arrays)
        elif node.operator == "BatchNormalization":
            inputs = list(node.inputs)
            for k, name in enumerate(inputs[3:5], 3):
                if name in arrays and counts[name] > 1:
                    inputs[k] = f"{node.outputs[0]}.running_{'mean' if k == 3 else 'var'}"
                    arrays[inputs[k]] = arrays[name]
            nodes.append(replace(node, inputs=tuple(inputs)))
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def learnable(proto: "onnx.GraphProto", arrays: dict[str, Array], literals: set[str]) -> set[str]:
    """The arrays that were parameters before the export, as far as the file tells."""
    notes = " ".join(note.value for note in proto.metadata_props)
    if listed := re.findall(r"PARAMETER target='([^']+)'", notes):  # by PyTorch's exporter
        sources = {x.name: str([n.value for n in x.metadata_props]) for x in proto.value_info}
        return {x for x in arrays if any(name in x + sources.get(x, "") for name in listed)}
    floats = {name for name, array in arrays.items() if array.dtype.kind == "f" and array.ndim}
    return floats - literals or floats  # some exporters write every weight as a `Constant`


def sorted_out(
    graph: Graph, arrays: dict[str, Array], learned: Collection[str]
) -> tuple[Graph, tuple[Weight, ...]]:
    """The graph with its fixed arrays, and the weights."""
    uses, fixed, weights = _uses(graph), [], []
    read = set(graph.captured)
    for name, array in ((name, array) for name, array in arrays.items() if name in read):
        used = {*uses[name]}
        is_floats = array.dtype.kind == "f" and array.size and np.isfinite(array).all()
        is_learned = name in learned and not used & _SETTINGS
        if not is_floats or "" in used:
            fixed.append(Fixed.of(name, array))
        elif used & _RUNNING or (not is_learned and array.size > _MOST_IN_GRAPH):
            weights.append(Weight(name, array.shape, "statistic"))
        elif is_learned:
            weights.append(Weight(name, array.shape, "bias" if used == {"bias"} else "weight"))
        else:
            fixed.append(Fixed.of(name, array))
    return replace(graph, arrays=tuple(fixed)), tuple(weights)
