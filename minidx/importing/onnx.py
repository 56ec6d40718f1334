"""`from_onnx`: an ONNX file as a model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidx.compiler.graph.program import feeds
from minidx.config.rules import COUNT
from minidx.errors import ConfigError, ShapeError
from minidx.files import PathLike
from minidx.importing.file import Reader, read, type_name
from minidx.importing.graph import ELEMENT_TYPES, Port
from minidx.importing.layer import OnnxGraph
from minidx.layers.scope import Scope
from minidx.models.model import Model
from minidx.serialization import limits
from minidx.serialization.writing import to_json
from minidx.shapes import Array

if TYPE_CHECKING:
    import onnx


def _axes(value: "onnx.ValueInfoProto") -> list[int | str]:
    """Each size, or the name of a dynamic axis. One without a name is called as in "x[1]"."""
    return [
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else axis.dim_param.strip("?") or f"{value.name}[{k}]"
        for k, axis in enumerate(value.type.tensor_type.shape.dim)
    ]


def _check_names(argument: str, given: Mapping[str, object], known: list[str], noun: str) -> None:
    if unknown := [name for name in given if name not in known]:
        has = ", ".join(map(repr, dict.fromkeys(known))) or "none"
        raise ConfigError(f"{argument} has {unknown[0]!r}, but the file's {noun} are: {has}")


def _input_ports(inputs: list["onnx.ValueInfoProto"], sizes: Mapping[str, int]) -> tuple[Port, ...]:
    for x in inputs:
        if not x.type.tensor_type.HasField("shape"):
            raise ConfigError(f"the file doesn't give the shape of its input {x.name!r}")
    shapes = [*map(_axes, inputs)]
    batch = {axes[0]: 1 for axes in shapes if axes and isinstance(axes[0], str)}
    known = {**batch, **sizes}
    if left := [a for axes in shapes for a in axes if isinstance(a, str) and a not in known]:
        example = ", ".join(f'"{name}": ...' for name in dict.fromkeys(left))
        raise ShapeError(f"the file leaves a size open; give it with sizes={{{example}}}")
    ports = []
    for x, axes in zip(inputs, shapes, strict=True):
        shape = tuple(known[axis] if isinstance(axis, str) else axis for axis in axes)
        if not all(shape):
            raise ShapeError(f"the input {x.name!r} is empty: it has shape {shape}")
        drops = shape[:1] == (1,) and axes[0] not in sizes
        ports.append(Port(shape[drops:], ELEMENT_TYPES[x.type.tensor_type.elem_type], drops))
    return tuple(ports)


def _constant(x: "onnx.ValueInfoProto", value: ArrayLike, sizes: Mapping[str, int]) -> Array:
    """A number fills the input's shape."""
    given, axes, code = np.asarray(value), _axes(x), x.type.tensor_type.elem_type
    array = given.astype(ELEMENT_TYPES[code]) if given.dtype.kind in "biuf" else None
    if array is None or (array.dtype.kind != "f" and (array != given).any()):
        raise ConfigError(f"constants: {x.name!r} has {type_name(code)}, not {value!r}")
    if not array.ndim:
        return np.broadcast_to(array, [sizes.get(a, 1) if isinstance(a, str) else a for a in axes])
    pairs = zip(axes, array.shape, strict=False)
    if axes and (len(axes) != array.ndim or any(a != n for a, n in pairs if isinstance(a, int))):
        raise ShapeError(f"constants: {x.name!r} has shape {tuple(axes)}, not {array.shape}")
    return array


def from_onnx(
    path: PathLike,
    *,
    sizes: Mapping[str, int] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    dtype: DTypeLike = "float32",
    backend: str = "auto",
    threads: int | None = None,
) -> Model[Any, Any, Any]:
    """Read an ONNX file, of opset 7 or later, as a model. This needs the `onnx` extra.

    For each row, the model computes what the file computes for a batch of one. An input or output
    loses its first axis if that is 1, or is dynamic and not in `sizes`. Several inputs or outputs
    are a tuple, in the file's order. The file's float weights are the parameters, under their own
    names.

    Args:
        path: The ONNX file. Weights that it keeps in other files must be in its folder.
        sizes: The size of each dynamic axis, by name, such as `{"sequence": 576}`.
        constants: Values for some of the inputs, by name. The model doesn't take those inputs.
        dtype: `"float32"`, `"float64"` or `"bfloat16"`.
        backend: `"auto"`, `"native"`, `"numpy"` or `"cuda"`.
        threads: The maximum number of threads to use.

    Raises:
        CheckpointError: The file or one of its weights is missing or damaged.
        ConfigError: The file has operators, attributes or types that are not supported, which the
            message lists. Or its graph is invalid, or exceeds a size limit.
        ShapeError: A dynamic axis has no size.
    """
    from minidx.importing.interpreter import unsupported
    from minidx.importing.weights import learnable, sorted_out, untangled

    (proto, opset), reader = read(path), Reader(path)
    graph, sizes, constants = reader.graph(proto, "", {}), sizes or {}, constants or {}
    inputs = [x for x in proto.input if x.name in graph.inputs]
    types = {x.type.tensor_type.elem_type for x in inputs} - ELEMENT_TYPES.keys()
    if lacking := {*unsupported(graph), *reader.lacking, *map(type_name, types)}:
        listed = "".join(f"\n  {each}" for each in sorted(lacking))
        raise ConfigError(f"can't read {path}, since minidx doesn't support:{listed}")
    dynamic = [axis for x in inputs for axis in _axes(x) if isinstance(axis, str)]
    _check_names("sizes", sizes, dynamic, "dynamic axes")
    _check_names("constants", constants, [x.name for x in inputs], "inputs")
    for name, size in sizes.items():
        COUNT.check(f"sizes[{name!r}]", size)

    arrays = reader.arrays
    arrays |= {
        x.name: _constant(x, constants[x.name], sizes) for x in inputs if x.name in constants
    }
    inputs = [x for x in inputs if x.name not in constants]
    graph = untangled(replace(graph, inputs=tuple(x.name for x in inputs)), arrays)
    learned = learnable(proto, arrays, reader.literals) - {*constants}
    graph, weights = sorted_out(graph, arrays, learned)

    draft, outputs = OnnxGraph(graph, opset, weights, _input_ports(inputs, sizes), ()), []
    limits.check_sample("the input", draft.input_shape())
    found = draft.results(feeds("x", draft.input_shape()), Scope(training=False))
    for (y, element), declared in zip(found, proto.output, strict=True):
        drops = y.shape[:1] == (1,) and not sizes.keys() & _axes(declared)[:1]
        fields = {"shape": y.shape[drops:], "dtype": element.name, "drops_axis": drops}
        outputs.append(Port._from_fields(fields))
    net = replace(draft, outputs=tuple(outputs))
    limits.check_size(len(to_json(net, indent=None)))
    limits.check_net(net)
    for name, start in net.starts.items():
        start.values = arrays[name]
    return net.build(dtype=dtype, backend=backend, threads=threads)
