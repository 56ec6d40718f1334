"""A program: what a back end computes for each batch."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field

from minidx.compiler.graph import opset
from minidx.compiler.graph.opset import Stored
from minidx.compiler.graph.tensor import Tensor, Value
from minidx.compiler.graph.traversal import as_data, mixes_rows, rewritten, topological
from minidx.compiler.precision import DType
from minidx.compiler.storage import Slot
from minidx.shapes import NestedShape, Shape
from minidx.shapes.nested import array_shapes, leaves, nested_as, shape_of

PER_STEP = "per_step"
"""The arena with a row of scalars for each step. Slots are relative to the current step's row."""

REPORTED = "reported"
"""The arena that receives each step's scalar results. It is addressed like `PER_STEP`."""

ARGUMENT = "argument"
"""The prefix of the arenas that hold a call's numbers and containers."""

ORDER = "order"
"""The optional int64 array that says which row of the feeds each position reads."""


def feed(name: str, shape: Shape, dtype: DType = "float") -> Tensor:
    return Tensor(opset.Feed(name), (), shape, True, dtype)


def feeds(name: str, shape: NestedShape, indices: Collection[str] = ()) -> Value:
    """A feed for each array in a value of this shape. Those named in `indices` are indices."""
    arrays = array_shapes(name, shape).items()
    return nested_as(
        shape, (feed(n, sizes, "int32" if n in indices else "float") for n, sizes in arrays)
    )


def named(name: str, value: Value) -> dict[str, Tensor]:
    """The tensors of a value, under the names of its arrays."""
    return dict(zip(array_shapes(name, shape_of(value)), leaves(value), strict=True))


def stored(place: Stored, dtype: DType = "float") -> Tensor:
    return Tensor(place, (), place.slot.shape, False, dtype)


def scalar_place(arena: str, name: str, offset: int = 0) -> Stored:
    return Stored(arena, name, Slot.dense((), offset))


@dataclass(frozen=True)
class Program:
    """A graph with its outputs.

    `results` are batched, and fill rows of the caller's arrays of those names. `writes` take effect
    together at the end of the batch, and are unbatched unless the batch size is always 1.
    """

    results: Mapping[str, Tensor] = field(default_factory=dict)
    writes: Mapping[Stored, Tensor] = field(default_factory=dict)

    def nodes(self) -> list[Tensor]:
        return topological([*self.results.values(), *self.writes.values()])

    def places(self) -> list[Stored]:
        """Every stored array that is read or written."""
        read = [node.op for node in self.nodes() if isinstance(node.op, Stored)]
        return list(dict.fromkeys([*read, *self.writes]))

    def step_width(self, arena: str) -> int:
        """The length of one step's row in `PER_STEP` or `REPORTED`."""
        return max((place.slot.end for place in self.places() if place.arena == arena), default=0)

    def fingerprint(self) -> Hashable:
        """A cache key, equal for structurally equal programs."""
        nodes, outputs = self.nodes(), (*self.results.items(), *self.writes.items())
        places = {node: place for place, node in enumerate(nodes)}
        return as_data(nodes), tuple((target, places[node]) for target, node in outputs)

    def mixes_rows(self) -> bool:
        """Whether a row's results depend on the batch that it is in."""
        return any(map(mixes_rows, self.nodes()))

    def can_split_batches(self) -> bool:
        """Whether a back end may cut a batch into smaller ones without changing the results."""
        return not self.writes and not self.mixes_rows()

    def rewritten(self, rewrite: Callable[[Tensor, Tensor], Tensor]) -> "Program":
        """Replace each node by `rewrite(node, node with its rewritten inputs)`."""
        new = rewritten([*self.results.values(), *self.writes.values()], rewrite)
        return Program(
            {name: new[node] for name, node in self.results.items()},
            {place: new[node] for place, node in self.writes.items()},
        )
