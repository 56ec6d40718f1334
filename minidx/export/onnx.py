"""`export_onnx`: a model as an ONNX file."""

import json
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from minidx import ops
from minidx.compiler.graph import opset
from minidx.compiler.graph.program import feed
from minidx.compiler.graph.scans import readers
from minidx.compiler.graph.substitution import substituted
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.graph.traversal import topological
from minidx.compiler.precision import numpy_dtype
from minidx.config.rules import FLAG
from minidx.errors import ConfigError, needs_extra
from minidx.export.freezing import freeze, one_hop
from minidx.export.graph import ExportGraph, exportable
from minidx.export.legend import legend_of
from minidx.export.onnx_operators import translate
from minidx.export.onnx_scans import translate_scan
from minidx.export.onnx_values import OPSET, TYPE_CODES, Call, Initializer, Output, Subgraph, Value
from minidx.files import PathLike, write_file
from minidx.models.model import Model
from minidx.shapes import Array

if TYPE_CHECKING:
    import onnx

_ROWS = "batch"

# A protocol buffer holds less than 2 GiB, and the graph needs some of that.
_MOST_BYTES = 2_000_000_000


def _nodes_read(value: Value | None) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Output):
        yield from _nodes_read(value.call)
    elif isinstance(value, Call):
        for operand in value.inputs:
            yield from _nodes_read(operand)


class _Graph:
    """Operators in running order, and their arrays, with a unique name for every value."""

    def __init__(self, net: ExportGraph) -> None:
        self._net = net
        self._taken = dict.fromkeys([*net.inputs, *net.outputs], 1)
        self._names: dict[Value, str] = {x: name for name, x in net.inputs.items()}
        self._initializers: dict[Hashable, str] = {}
        self._nodes: list[onnx.NodeProto] = []
        self.arrays: dict[str, Array] = {}

    def _translate(self, outputs: Sequence[Tensor], layer: str = "") -> None:
        """Only some nodes get a value of their own. The rest lie inside an operator."""
        needed, values = set(outputs), dict[Tensor, Value]()
        histories = readers(nodes := topological(outputs))
        for node in reversed(nodes):
            if node not in needed or not node.batched or node in self._names:
                continue
            if isinstance(node.op, opset.History):
                needed.update(node.inputs)
            elif node in histories:
                values |= translate_scan(self._net, node, histories[node])
                needed.update(node.inputs)
            else:
                values[node] = translate(self._net, node)
                needed.update(_nodes_read(values[node]))
        for node in (node for node in nodes if node in values):
            origin = self._net.origins.get(node)
            self._names[node] = self._add(values[node], origin.name if origin else layer)

    def _unique(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._taken[wanted] += 1
            name = f"{wanted}_{self._taken[wanted]}"
        self._taken[name] = 1
        return name

    def _add(self, value: Value, layer: str) -> str:
        if value in self._names:
            return self._names[value]
        if isinstance(value, Output):
            names = self._call(value.call, layer, value.count)
            self._names |= {replace(value, number=k): name for k, name in enumerate(names)}
            name = names[value.number]
        elif isinstance(value, Call):
            (name,) = self._call(value, layer, 1)
        elif isinstance(value, Initializer):
            key = (value.name, value.array.dtype, value.array.shape, value.array.tobytes())
            name = self._initializers.get(key) or self._unique(value.name)
            floats = self._net.constants.dtype if value.array.dtype.kind == "f" else None
            self._initializers[key], self.arrays[name] = name, np.asarray(value.array, floats)
        else:
            name = self._unique(self._net.constants.name(value))
            self.arrays[name] = self._net.constants.of(value)
        self._names[value] = name
        return name

    def _call(self, call: Call, layer: str, count: int) -> list[str]:
        from onnx import helper

        inputs = ["" if x is None else self._add(x, layer) for x in call.inputs]
        names = [self._unique(f"{layer}/{call.operator}".removeprefix("/")) for _ in range(count)]
        node = helper.make_node(call.operator, inputs, names, names[0])
        for key, value in call.attributes.items():
            if isinstance(value, Subgraph):
                self._names |= {x: self._unique(f"{names[0]}/in") for x in value.inputs}
                outputs = {self._unique(f"{names[0]}/out"): x for x in value.outputs}
                value = self.proto("step", value.inputs, outputs, layer)
            node.attribute.append(helper.make_attribute(key, value))
        self._nodes.append(node)
        return names

    def proto(
        self, name: str, inputs: Iterable[Tensor], outputs: Mapping[str, Tensor], layer: str = ""
    ) -> "onnx.GraphProto":
        """Without its arrays, which a graph shares with those inside it."""
        from onnx import helper

        outer, self._nodes = self._nodes, []
        self._translate([*outputs.values()], layer)
        made = {name for node in self._nodes for name in node.output}
        renamed: dict[str, str] = {}
        for wanted, y in outputs.items():
            if (found := self._names[y]) not in made or found in renamed:
                found = self._add(Call("Identity", y), layer)
            renamed[found] = wanted
        nodes, self._nodes = self._nodes, outer
        _rename(nodes, renamed)

        def declared(name: str, x: Tensor) -> "onnx.ValueInfoProto":
            element = TYPE_CODES[numpy_dtype(x.dtype, self._net.constants.dtype).name]
            return helper.make_tensor_value_info(name, element, [_ROWS, *x.shape])

        takes = [declared(self._names[x], x) for x in inputs]
        return helper.make_graph(nodes, name, takes, [declared(*pair) for pair in outputs.items()])


def _rename(nodes: Iterable["onnx.NodeProto"], renamed: Mapping[str, str]) -> None:
    for node in nodes:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
        for attribute in node.attribute:
            _rename(attribute.g.node, renamed)


def _model_proto(net: ExportGraph) -> "onnx.ModelProto":
    with needs_extra("onnx"):
        from onnx import helper, numpy_helper

    graph = _Graph(net)
    proto = graph.proto("net", net.inputs.values(), net.outputs)
    if (total := sum(array.nbytes for array in graph.arrays.values())) > _MOST_BYTES:
        raise ConfigError(f"the weights take {total:,} bytes, but ONNX holds {_MOST_BYTES:,}")
    proto.initializer.extend(map(numpy_helper.from_array, graph.arrays.values(), graph.arrays))
    # This picks the oldest file format for the op set; a runtime refuses one newer than itself.
    return helper.make_model_gen_version(
        proto, opset_imports=[helper.make_opsetid("", OPSET)], producer_name="minidx"
    )


def _with_state_as_arguments(net: ExportGraph) -> ExportGraph:
    """Each row has a state of its own, so a batch is that many signals."""
    feeds = {place: feed(f"state_{k}", place.slot.shape) for k, place in enumerate(net.writes)}
    given = {node: feeds[node.op] for node in net.nodes() if node.op in feeds}
    names = [*net.outputs, *(f"next_state_{k}" for k in range(len(feeds)))]
    found = substituted([*net.outputs.values(), *net.writes.values()], given)
    outputs = {name: ops.splat(y) for name, y in zip(names, found, strict=True)}
    inputs = {**net.inputs, **{f"state_{k}": x for k, x in enumerate(feeds.values())}}
    return replace(net, inputs=inputs, outputs=outputs, writes={})


def export_onnx(
    model: Model[Any, Any, Any],
    path: PathLike,
    *,
    stream: bool = False,
    dtype: Literal["float32", "float64"] = "float32",
) -> None:
    """Export a model for inference as an ONNX file. This needs the `onnx` extra.

    The graph uses opset 17, and has a dynamic batch axis. Its input is named
    `input` and its output `output`. Several inputs or outputs are numbered depth first: `input_0`,
    `input_1` and so on. An input of indices is int32.

    Args:
        model: The model to export.
        path: The file to write.
        stream: Export one hop of `model.stream()`. The graph then also takes `state_0`, `state_1`
            and so on, which start as zeros, and gives `next_state_0`, `next_state_1` and so on.
        dtype: The precision of the graph, whatever the model's.

    Raises:
        ConfigError: A layer mixes the rows of a batch at inference, or the weights exceed 2 GB.
        DataError: A weight is NaN or too large for float32.
    """
    inner = exportable(model)
    FLAG.check("stream", stream)
    net, legend = freeze(inner, dtype), legend_of(inner)
    if stream:
        net = _with_state_as_arguments(one_hop(net, has_rings=False)[0])
    proto = _model_proto(net)
    for key, texts in (("inputs", legend.inputs), ("outputs", legend.outputs)):
        if texts:
            proto.metadata_props.add(key=key, value=json.dumps(texts))
    write_file(path, proto.SerializeToString())
