"""A model as exporters see it: the inference graph, with its constants folded."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from minidx.compiler.backends.numpy import evaluate
from minidx.compiler.graph import opset
from minidx.compiler.graph.program import Program, stored
from minidx.compiler.graph.simplify import Simplifier
from minidx.compiler.graph.streaming import StreamGraph
from minidx.compiler.graph.tensor import Tensor, constant, mixes_rows
from minidx.compiler.precision import arithmetic, numpy_dtype
from minidx.compiler.storage import Slot
from minidx.config.rules import one_of
from minidx.errors import ConfigError, DataError
from minidx.export.folding import Folder
from minidx.functions.rows import Rows
from minidx.layers.scope import Visit, describe, origins_of
from minidx.models.aliases import AnyModel
from minidx.models.model import engine_of
from minidx.models.statistics import lost_in_float32
from minidx.models.stream import stream_graph_for
from minidx.models.traced import Signature, TracedNet
from minidx.shapes import Array
from minidx.shapes.nested import leaves

FLOAT = np.dtype(np.float32)
"""An export computes in this by default, whatever the model's dtype."""

_ARENA = "constants"


@dataclass
class Constants:
    """Arrays under unique names. `dtype` is that of the floats."""

    dtype: np.dtype[Any]
    arrays: dict[str, Array] = field(default_factory=dict)
    _nodes: dict[str, Tensor] = field(default_factory=dict)

    def add(self, name: str, values: Array) -> Tensor:
        """The node that reads `values`, in row-major order. A repeat is stored once."""
        unique, count = name, 1
        while unique in self.arrays and not np.array_equal(self.arrays[unique], values):
            count += 1
            unique = f"{name}.{count}"
        self.arrays[unique] = np.array(values, order="C")
        place = opset.Stored(_ARENA, unique, Slot.dense(values.shape))
        return self._nodes.setdefault(unique, stored(place))

    def of(self, node: Tensor) -> Array:
        """The value of an unbatched node of a frozen graph."""
        if isinstance(node.op, opset.Constant):
            return np.array(node.op.value, numpy_dtype(node.dtype, self.dtype))
        return self.arrays[self.name(node)]

    @staticmethod
    def name(node: Tensor) -> str:
        assert isinstance(node.op, opset.Stored)
        return node.op.name


@dataclass(frozen=True)
class ExportGraph:
    """Each unbatched node is a leaf: a scalar `Constant`, or one of `constants`.

    `inputs` and `outputs` have the names that they get in an export. `origins` gives the layer that
    made a node, for comments and messages alone. One step of a stream also reads and `writes` its
    state.
    """

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    constants: Constants
    origins: Mapping[Tensor, Visit]
    writes: Mapping[opset.Stored, Tensor] = field(default_factory=dict)

    @property
    def program(self) -> Program:
        return Program(self.outputs, self.writes)

    def nodes(self) -> list[Tensor]:
        return self.program.nodes()

    def run(self, rows: Rows, dtype: np.dtype[Any] | None = None) -> dict[Tensor, Array]:
        """Every node's value for `rows`, by the reference back end."""

        def read(op: opset.Feed | opset.Stored) -> Array:
            return (rows if isinstance(op, opset.Feed) else self.constants).arrays[op.name]

        return evaluate(self.nodes(), read, len(rows), dtype or self.constants.dtype)

    def rewritten(self, rewrite: Callable[[Tensor, Tensor], Tensor]) -> "ExportGraph":
        """As `Program.rewritten`. What replaces a node comes from that node's layer."""
        origins: dict[Tensor, Visit] = {}

        def noted(original: Tensor, node: Tensor) -> Tensor:
            stack = [node := rewrite(original, node)]
            while stack and original in self.origins:
                if (new := stack.pop()) not in origins and new not in self.inputs.values():
                    origins[new] = self.origins[original]
                    stack.extend(new.inputs)
            return node

        new = self.program.rewritten(noted)
        return replace(self, outputs=new.results, origins=origins, writes=new.writes)


class Exportable(Protocol):
    """All that an exporter may use of a model. `exportable(model)` gives it."""

    traced: TracedNet
    signature: Signature
    columns: tuple[str, ...] | None
    attachments: dict[str, str]

    def state_dict(self) -> dict[str, Array]: ...
    def rounded_parameters(self) -> dict[str, Array]: ...
    def check_statistics(self) -> None: ...


def exportable(model: AnyModel) -> Exportable:
    return engine_of(model)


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


def variable_in(node: Tensor) -> opset.Stored | None:
    """The variable that a fixed value is, after reshaping it and folding others into it."""
    while node.inputs and size(node.inputs[0]) == size(node):
        node = node.inputs[0]
    return node.op if isinstance(node.op, opset.Stored) else None


def finite_state(model: Exportable) -> Mapping[str, Array]:
    """The state dict, after checking that the statistics are set and all values are finite."""
    model.check_statistics()
    state = model.state_dict()
    for name, array in state.items():
        if not np.isfinite(array).all():
            raise DataError(f"can't export {name!r}: it holds NaN or infinity")
    return state


def _named(noun: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {noun if len(tensors) == 1 else f"{noun}_{k}": x for k, x in enumerate(tensors)}


def freeze(model: Exportable, precision: str = "float32") -> ExportGraph:
    one_of("float32", "float64").check("dtype", precision)
    state, traced, dtype = finite_state(model), model.traced, np.dtype(precision)
    if dtype == FLOAT and (lost := lost_in_float32(traced, state)):
        raise ConfigError(f'this export computes in float32, but {lost}; or pass dtype="float64"')
    graph = traced.inference
    inputs, outputs = _named("input", leaves(graph.input)), _named("output", leaves(graph.output))
    net = ExportGraph(inputs, outputs, Constants(dtype), origins_of(graph.trace.visits))
    net = net.rewritten(Simplifier(inputs.values()))
    _check_no_batch_ops(net.nodes(), net.origins)
    net = net.rewritten(Folder(net.nodes(), [*net.outputs.values()]))
    nodes, origins = net.nodes(), net.origins
    fixed = [node for node in nodes if not node.batched]
    values = evaluate(
        fixed,
        lambda op: state[op.name.removeprefix(traced.prefix)],
        1,
        np.promote_types(dtype, arithmetic(traced.precision)),
    )
    needed = {operand for node in nodes if node.batched for operand in node.inputs}

    def fold(original: Tensor, node: Tensor) -> Tensor:
        if original.batched or original not in needed:
            return node
        variable = variable_in(original)
        name = variable.name if variable else f"{origins[original].name}.constant".removeprefix(".")
        array = _narrowed(name, values[original][0, ...], dtype)
        return net.constants.add(name, array) if array.ndim else constant(float(array))

    return net.rewritten(fold)


def one_hop(net: ExportGraph, *, has_rings: bool) -> tuple[ExportGraph, StreamGraph]:
    ends = [*net.inputs.values()], [*net.outputs.values()]
    streamed = stream_graph_for(*ends, net.origins, has_rings=has_rings)
    inputs, outputs = (
        {name: streamed.steps[x] for name, x in side.items()} for side in (net.inputs, net.outputs)
    )
    origins = {
        **net.origins,
        **{new: net.origins[x] for x, new in streamed.steps.items() if x in net.origins},
    }
    return ExportGraph(inputs, outputs, net.constants, origins, streamed.writes), streamed


def size(node: Tensor) -> int:
    return math.prod(node.shape)


def dtype_of(node: Tensor) -> np.dtype[Any]:
    return numpy_dtype(node.dtype, FLOAT)
