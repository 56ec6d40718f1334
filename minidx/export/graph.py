"""A model as exporters see it: a graph, and its fixed arrays."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, cast

import numpy as np

from minidx.compiler.backends.numpy import evaluate
from minidx.compiler.graph import opset
from minidx.compiler.graph.program import Program, stored
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.graph.traversal import topological
from minidx.compiler.precision import DType, FixedPoint, numpy_dtype
from minidx.compiler.storage import Slot
from minidx.errors import DataError
from minidx.layers.trace import Visit, describe
from minidx.models.aliases import AnyModel
from minidx.models.model import engine_of
from minidx.models.traced import Signature, TracedNet
from minidx.shapes import Array

FLOAT = np.dtype(np.float32)
"""An export computes in this by default, whatever the model's dtype."""

CONSTANTS = "constants"
"""The arena of the fixed arrays."""


def _place_of(node: Tensor) -> str:
    return node.op.origin.place if isinstance(node.op, opset.Arithmetic) else ""


def free_name(stem: str, is_taken: Callable[[str], bool], separator: str = "_") -> str:
    """`stem`, with a number after it if that is needed."""
    name, count = stem, 1
    while is_taken(name):
        count += 1
        name = f"{stem}{separator}{count}"
    return name


@dataclass
class Constants:
    """Arrays under unique names. `dtype` is that of the floats. Some are `learned` parameters."""

    dtype: np.dtype[Any]
    arrays: dict[str, Array] = field(default_factory=dict)
    learned: set[str] = field(default_factory=set)
    _nodes: dict[str, Tensor] = field(default_factory=dict)

    def add(self, name: str, values: Array, dtype: DType | None = None) -> Tensor:
        """The node that reads `values`, in row-major order. A repeat is stored once."""

        def holds_another(name: str) -> bool:
            old = self.arrays.get(name)
            return old is not None and (
                old.dtype != values.dtype or not np.array_equal(old, values)
            )

        unique = free_name(name, holds_another, ".")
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
        return node.op.name if isinstance(node.op, opset.Stored) else "number"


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

    def describe(self, node: Tensor) -> str:
        """The layer that made it or, in an imported net, the operator."""
        visit, place = self.origins.get(node), _place_of(node)
        if visit and place not in ("", "the net") and not place.startswith("layer "):
            return place
        return describe(visit) if visit else "the net"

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
        by_place = {f"layer {visit.name}": visit for visit in self.origins.values()}

        def noted(original: Tensor, node: Tensor) -> Tensor:
            node = rewrite(original, node)
            stack = [(node, self.origins.get(original))]
            while stack:
                new, visit = stack.pop()
                if visit and new not in origins and new not in self.inputs.values():
                    origins[new] = visit = by_place.get(_place_of(new), visit)
                    stack += [(x, visit) for x in new.inputs]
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


def check_finite(name: str, array: Array) -> None:
    if not np.isfinite(array).all():
        raise DataError(f"can't export {name!r}: it holds NaN or infinity")


def finite_state(model: Exportable) -> Mapping[str, Array]:
    """The state dict, after checking that the statistics are set and all values are finite."""
    model.check_statistics()
    state = model.state_dict()
    for name, array in state.items():
        check_finite(name, array)
    return state


def numbered(noun: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {noun if len(tensors) == 1 else f"{noun}_{k}": x for k, x in enumerate(tensors)}


def size(node: Tensor) -> int:
    return math.prod(node.shape)
