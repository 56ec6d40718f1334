"""From an ONNX file to a `Graph`, and its float arrays."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from minidx.errors import CheckpointError, ConfigError, needs_extra
from minidx.files import PathLike, failing_to
from minidx.importing.graph import ELEMENT_TYPES, Attribute, Fixed, Graph, Node
from minidx.serialization import limits
from minidx.shapes import Array

if TYPE_CHECKING:
    import onnx

OLDEST_OPSET, NEWEST_OPSET = 7, 29

_LARGEST_FILE = 2**31
_DOMAINS = ("", "ai.onnx")


def _graphs(graph: "onnx.GraphProto") -> Iterator["onnx.GraphProto"]:
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from _graphs(attribute.g)


def _is_text(message: Any) -> bool:
    """protobuf gives bytes for a string that it can't decode."""
    for about, value in message.ListFields():
        members = value if hasattr(value, "append") else [value]
        if about.type == about.TYPE_STRING and not all(isinstance(x, str) for x in members):
            return False
        if about.type == about.TYPE_MESSAGE and not all(map(_is_text, members)):
            return False
    return True


def read(path: PathLike) -> tuple["onnx.GraphProto", int]:
    """The file's graph and its opset."""
    with needs_extra("onnx"):
        import onnx
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    with failing_to(f"read {path}"), open(path, "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > _LARGEST_FILE:
            raise CheckpointError(f"{path} is over 2 GiB, which no ONNX file is")
        try:
            model = onnx.load_model_from_string(file.read(size))
        except DecodeError as error:
            raise CheckpointError(f"{path} is truncated, or is not an ONNX file") from error
    versions = [each.version for each in model.opset_import]
    if not (model.ir_version and model.graph.output and (versions or model.ir_version < 3)):
        raise CheckpointError(f"{path} is truncated, or is not an ONNX model")
    own = [each.version for each in model.opset_import if each.domain in _DOMAINS]
    opset = max(own, default=NEWEST_OPSET if versions else 1)
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise ConfigError(
            f"{path} has opset {opset}, and minidx reads {OLDEST_OPSET} to {NEWEST_OPSET}; export "
            "it with another, or convert it with onnx.version_converter"
        )
    if not _is_text(model.graph):
        raise CheckpointError(f"{path} is damaged: a name in it is not UTF-8")
    graphs = list(_graphs(model.graph))
    if (count := sum(len(graph.node) for graph in graphs)) > limits.LAYERS:
        raise ConfigError(f"{path} has {count:,} nodes, and the limit is {limits.LAYERS:,}")
    if (count := sum(math.prod(x.dims) for g in graphs for x in g.initializer)) > limits.PARAMETERS:
        raise ConfigError(f"{path} has {count:,} weights, and the limit is {limits.PARAMETERS:,}")
    return model.graph, opset


def type_name(code: int) -> str:
    import onnx

    known = code in onnx.TensorProto.DataType.values()
    return f"the type {onnx.TensorProto.DataType.Name(code).lower() if known else code}"


def _plain(value: Any) -> Attribute:
    """JSON has no infinity, so that is text."""
    if isinstance(value, list):
        return tuple(x for x in map(_plain, value) if not isinstance(x, tuple))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    is_number = isinstance(value, int | float) and math.isfinite(value)
    return value if is_number else str(value)


@dataclass
class Reader:
    """`arrays` collects the initializers, and the values of `Constant` nodes, which are `literals`.

    They all go by one set of names, so a subgraph's gets a new one if its own is taken.
    """

    path: PathLike
    arrays: dict[str, Array] = field(default_factory=dict)
    literals: set[str] = field(default_factory=set)
    lacking: set[str] = field(default_factory=set)

    def _array(self, tensor: "onnx.TensorProto") -> Array:
        import onnx

        if tensor.data_type not in ELEMENT_TYPES:
            self.lacking.add(type_name(tensor.data_type))
            return np.zeros((), np.float32)
        try:
            return onnx.numpy_helper.to_array(tensor, os.path.dirname(os.path.abspath(self.path)))
        except (onnx.checker.ValidationError, OSError, ValueError, TypeError) as error:
            where = "".join(f" from {e.value}" for e in tensor.external_data if e.key == "location")
            raise CheckpointError(
                f"can't read the weight {tensor.name!r} of {self.path}{where}: {error}"
            ) from error

    def _literal(self, attribute: "onnx.AttributeProto") -> Array:
        import onnx

        value = onnx.helper.get_attribute_value(attribute)
        if attribute.name.startswith(("value_float", "value_int")):
            return np.array(value, np.float32 if "float" in attribute.name else np.int64)
        if isinstance(value, onnx.TensorProto):
            return self._array(value)
        self.lacking.add(f"Constant with the attribute {attribute.name}")
        return np.zeros(())

    def graph(self, proto: "onnx.GraphProto", name: str, outer: dict[str, str]) -> Graph:
        own = {x.name for x in proto.input} | {y for node in proto.node for y in node.output}
        names = {old: new for old, new in outer.items() if old not in own}
        fixed = {tensor.name: self._array(tensor) for tensor in proto.initializer}
        if proto.sparse_initializer:
            self.lacking.add("sparse weights")
        nodes, literals = [], {}
        for node in proto.node:
            if node.op_type == "Constant" and len(node.attribute) == len(node.output) == 1:
                literals[node.output[0]] = self._literal(node.attribute[0])
            else:
                nodes.append(node)
        fixed |= literals
        for old, array in fixed.items():
            new = old
            while new in self.arrays:
                new += "'"
            names[old], self.arrays[new] = new, array
            if old in literals:
                self.literals.add(new)
        inputs = tuple(x.name for x in proto.input if x.name not in fixed)
        outputs = tuple(names.get(y.name, y.name) for y in proto.output)
        return Graph(name, inputs, outputs, tuple(self._node(node, names) for node in nodes), ())

    def _node(self, node: "onnx.NodeProto", names: dict[str, str]) -> Node:
        import onnx

        plain, arrays, graphs = [], [], []
        for attribute in node.attribute:
            value = onnx.helper.get_attribute_value(attribute)
            if isinstance(value, onnx.GraphProto):
                graphs.append(self.graph(value, attribute.name, names))
            elif isinstance(value, onnx.TensorProto):
                arrays.append(Fixed.of(attribute.name, self._array(value)))
            else:
                plain.append((attribute.name, _plain(value)))
        return Node(
            node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}",
            tuple(names.get(name, name) for name in node.input),
            tuple(node.output),
            attributes=tuple(plain),
            arrays=tuple(arrays),
            graphs=tuple(graphs),
        )
