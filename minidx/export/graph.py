"""A model as exporters see it: the inference graph, with its constants folded."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, cast

import numpy as np

from minidx import ops
from minidx.compiler.backends.numpy import evaluate
from minidx.compiler.graph import opset
from minidx.compiler.graph.program import Program, stored
from minidx.compiler.graph.simplify import Simplifier
from minidx.compiler.graph.streaming import StreamGraph
from minidx.compiler.graph.tensor import Tensor, constant, mixes_rows, topological
from minidx.compiler.precision import DType, FixedPoint, arithmetic, numpy_dtype
from minidx.compiler.storage import Slot
from minidx.config.rules import one_of
from minidx.errors import ConfigError, DataError
from minidx.export.folding import Folder
from minidx.layers.scope import PARAMS, Visit, describe, origins_of
from minidx.models.aliases import AnyModel
from minidx.models.model import engine_of
from minidx.models.statistics import lost_in_float32
from minidx.models.stream import stream_graph_for
from minidx.models.traced import Signature, TracedNet
from minidx.shapes import Array
from minidx.shapes.nested import leaves

FLOAT = np.dtype(np.float32)
"""An export computes in this by default, whatever the model's dtype."""

CONSTANTS = "constants"
"""The arena of the fixed arrays."""


def _is_same(a: Array, b: Array) -> bool:
    return a.dtype == b.dtype and np.array_equal(a, b)


@dataclass
class Constants:
    """Arrays under unique names. `dtype` is that of the floats. Some are `learned` parameters."""

    dtype: np.dtype[Any]
    arrays: dict[str, Array] = field(default_factory=dict)
    learned: set[str] = field(default_factory=set)
    _nodes: dict[str, Tensor] = field(default_factory=dict)

    def add(self, name: str, values: Array, dtype: DType | None = None) -> Tensor:
        """The node that reads `values`, in row-major order. A repeat is stored once."""
        unique, count = name, 1
        while unique in self.arrays and not _is_same(self.arrays[unique], values):
            count += 1
            unique = f"{name}.{count}"
        self.arrays[unique] = np.array(values, order="C")
        place = opset.Stored(CONSTANTS, unique, Slot.dense(values.shape))
        is_float, bits = values.dtype.kind == "f", 8 * values.itemsize
        dtype = dtype or ("float" if is_float else cast(FixedPoint, f"q{bits}"))
        return self._nodes.setdefault(unique, stored(place, dtype))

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
    """Each fixed node is a leaf: a scalar `Constant`, or one of `constants`.

    `inputs` and `outputs` have the names that they get in an export. `origins` gives the layer that
    made a node, for comments and messages alone. A step of a stream, or of training, also reads and
    `writes` its state, which starts as `initial` says, and otherwise as zeros.
    """

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    constants: Constants
    origins: Mapping[Tensor, Visit]
    writes: Mapping[opset.Stored, Tensor] = field(default_factory=dict)
    initial: Mapping[opset.Stored, Array | float] = field(default_factory=dict)

    @property
    def program(self) -> Program:
        return Program(self.outputs, self.writes)

    def nodes(self) -> list[Tensor]:
        return self.program.nodes()

    def run(
        self,
        inputs: Mapping[str, Array],
        dtype: np.dtype[Any] | None = None,
        state: Mapping[opset.Stored, Array] | None = None,
        more: Sequence[Tensor] = (),
    ) -> dict[Tensor, Array]:
        """The value of every node, and of `more`, for some rows, by the reference back end."""
        known = {x.op: inputs[name] for name, x in self.inputs.items()} | {**(state or {})}
        return evaluate(
            topological([*self.outputs.values(), *self.writes.values(), *more]),
            lambda op: known[op] if op in known else self.constants.arrays[op.name],
            len(next(iter(inputs.values()))),
            dtype or self.constants.dtype,
        )

    def in_turn(
        self, inputs: Mapping[str, Array], dtype: np.dtype[Any] | None = None
    ) -> dict[str, Array]:
        """The outputs of one call for each row, each from the state that the one before leaves."""
        state, found = {p: np.asarray(self.initial.get(p, 0)) for p in self.writes}, []
        for row in zip(*inputs.values(), strict=True):
            values = self.run({n: x[None] for n, x in zip(inputs, row, strict=True)}, dtype, state)
            state = {place: values[x][0] for place, x in self.writes.items()}
            found.append([values[y][0] for y in self.outputs.values()])
        return dict(zip(self.outputs, map(np.stack, zip(*found, strict=True)), strict=True))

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


def numbered(noun: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {noun if len(tensors) == 1 else f"{noun}_{k}": x for k, x in enumerate(tensors)}


def freeze(model: Exportable, precision: str = "float32") -> ExportGraph:
    one_of("float32", "float64").check("dtype", precision)
    state, traced, dtype = finite_state(model), model.traced, np.dtype(precision)
    if dtype == FLOAT and (lost := lost_in_float32(traced, state)):
        raise ConfigError(f'this export computes in float32, but {lost}; or pass dtype="float64"')
    graph = traced.inference
    inputs, outputs = (
        numbered("input", leaves(graph.input)),
        numbered("output", leaves(graph.output)),
    )
    net = ExportGraph(inputs, outputs, Constants(dtype), origins_of(graph.trace.visits))
    net = net.rewritten(Simplifier(inputs.values()))
    _check_no_batch_ops(net.nodes(), net.origins)
    net = net.rewritten(Folder(net.nodes(), [*net.outputs.values()]))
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
        variable, visit = variable_in(original), net.origins.get(original)
        name = variable.name if variable else f"{visit.name if visit else ''}.constant".lstrip(".")
        array = _narrowed(
            name, values[original][0, ...], numpy_dtype(node.dtype, net.constants.dtype)
        )
        if not array.ndim:
            return constant(array.item(), dtype=node.dtype)
        added = net.constants.add(name, array, node.dtype)
        if variable and variable.arena == PARAMS:
            net.constants.learned.add(net.constants.name(added))
        return added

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
    writes, tiny = dict(streamed.writes), float(np.finfo(net.constants.dtype).tiny)
    for place in streamed.recurrent:
        if (x := writes[place]).dtype == "float":  # it would fade to denormals, which are slow
            writes[place] = ops.where(abs(x) < tiny, 0, x)
    return ExportGraph(inputs, outputs, net.constants, origins, writes, streamed.fills), streamed


def size(node: Tensor) -> int:
    return math.prod(node.shape)
