"""The op set. A back end or an exporter that handles these handles every layer."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from minidx.compiler.graph.origins import NOWHERE, Origin
from minidx.compiler.precision import DType
from minidx.compiler.storage import Slot
from minidx.shapes import Shape

# fmt: off
FunctionName: TypeAlias = Literal[
    # `copy` broadcasts to the shape of its result; `detach` also stops the gradient.
    "copy", "detach",
    "add", "sub", "mul", "div", "neg", "abs", "maximum", "relu", "sqrt", "pow",
    # The nearest whole number, ties to even.
    "round",
    "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos", "atan", "erf",
    # The nearest bfloat16 value of a float32, ties to even. Gradients pass through unchanged.
    "round_bfloat16",
    # Comparisons give 1.0 or 0.0, and `where` tests for nonzero.
    "less", "less_equal", "equal", "where",
    # On indices, `add` and `mul` wrap at 32 bits and `shift_right` fills with zeros.
    "xor", "shift_right", "to_float", "to_index",
    # Only for fixed point, where `to_index` converts to any width. `shift_down` keeps the sign.
    "minimum", "shift_down", "look_up",
]
# fmt: on


@dataclass(frozen=True)
class Feed:
    """A batch of rows from the caller's input array `name`."""

    name: str


@dataclass(frozen=True)
class Stored:
    """An array that outlives the batch: `name`, at `slot` of the flat buffer `arena`."""

    arena: str
    name: str
    slot: Slot


@dataclass(frozen=True)
class Constant:
    """A scalar."""

    value: float
    _sign: float = field(init=False, repr=False)  # keeps -0.0 apart from 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "_sign", math.copysign(1, self.value))


@dataclass(frozen=True)
class ConstantArray:
    """A fixed array, in row-major order."""

    values: tuple[float, ...]


@dataclass(frozen=True)
class RowCount:
    """The number of rows in the batch, as a float."""


@dataclass(frozen=True)
class Position:
    """An iota: each element's row-major index. If batched, the count continues across rows."""


@dataclass(frozen=True)
class Arithmetic:
    """An op that computes new numbers. Its `origin` has no bearing on them."""

    origin: Origin = field(default=NOWHERE, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Elementwise(Arithmetic):
    """Operands broadcast as in NumPy, and an unbatched one is shared by all rows.

    `look_up` gives the element of `table` at its operand.
    """

    function: FunctionName
    table: tuple[int, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Reduce(Arithmetic):
    """Reduces over `axes` of a sample. A sum with a batched operand and an unbatched result also
    sums over the batch."""

    kind: Literal["sum", "max"]
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Contract(Arithmetic):
    """An einsum of two operands, in which each letter is in at least two of the three terms. With
    batched operands and an unbatched result it also sums over the batch."""

    left: str
    right: str
    result: str


@dataclass(frozen=True)
class Reshape:
    """The same elements in row-major order."""


@dataclass(frozen=True)
class IndexMap:
    """From a view's index `i` to its source's: `source[a] = starts[a] + sum(step * i[v])`, over
    the view's axes `v` with `steps[v] == (a, step)`. Slices, transposes and windows are such maps.
    """

    starts: Shape
    steps: tuple[tuple[int, int], ...]

    def locate(self, strides: Shape) -> tuple[int, Shape]:
        """The view's offset and strides in a source that has `strides`."""
        offset = sum(start * stride for start, stride in zip(self.starts, strides, strict=True))
        return offset, tuple(step * strides[axis] for axis, step in self.steps)

    def span(self, shape: Shape, axis: int) -> tuple[int, int]:
        """The first and the last index on `axis` of the source that a view of `shape` reads."""
        pairs = zip(self.steps, shape, strict=True)
        moves = [step * (size - 1) for (source, step), size in pairs if source == axis]
        start = self.starts[axis]
        return start + sum(n for n in moves if n < 0), start + sum(n for n in moves if n > 0)

    def keeps_order(self, shape: Shape, source: Shape) -> bool:
        """Whether a view of `shape` only adds or drops axes of size 1."""
        long = [(*step, size) for step, size in zip(self.steps, shape, strict=True) if size > 1]
        return long == [(axis, 1, size) for axis, size in enumerate(source) if size > 1]


@dataclass(frozen=True)
class View:
    """Reads its operand through an index map."""

    mapping: IndexMap


@dataclass(frozen=True)
class Fold:
    """The transpose of `View`, like col2im: adds each element into zeros, at its mapped index."""

    mapping: IndexMap


@dataclass(frozen=True)
class Pad:
    """Places its operand at offsets `starts` in an array filled with `fill`."""

    starts: Shape
    fill: float


@dataclass(frozen=True)
class Concat:
    """Joins its operands along `axis`."""

    axis: int


@dataclass(frozen=True)
class Indices:
    """An identity that marks part of the input as indices, validated as `lowest <= i < limit`."""

    limit: int
    lowest: int = -1


@dataclass(frozen=True)
class Gather:
    """From a matrix `(o, i)` and indices `(..., k)`, the sum `(..., o)` of the indexed columns.
    An index of -1 adds nothing. The indices are batched, and the matrix may be."""


@dataclass(frozen=True)
class Scatter:
    """The transpose of `Gather`: a scatter-add of values `(..., o)` into a matrix, which is each
    row's own or else the batch's. If `named_only`, columns that no index names stay undefined."""

    named_only: bool = False


@dataclass(frozen=True)
class Put:
    """From values `(k, o)`, indices `(k, 1)` and a stored table `(i, o)`, the table with those rows
    replaced. Duplicate indices have equal values, and -1 is skipped. The result is only ever
    written back to that table, so it has no derivative."""


class Node(NamedTuple):
    """A node as plain data. `inputs` are indices into the list that holds it."""

    op: "Op"
    inputs: tuple[int, ...]
    shape: Shape
    batched: bool
    dtype: DType


@dataclass(frozen=True)
class Argument:
    """A parameter of a scan's body: the value of operand `number` at the current step."""

    number: int


@dataclass(frozen=True)
class Scan:
    """A loop of `length` steps. It has no value itself: `History` nodes read it.

    Its operands are the initial states, then `sequences` arrays that are sliced by step, then loop
    invariants. `body` starts with an `Argument` for each operand. `updates` has the index in `body`
    of each state's next value.
    """

    body: tuple[Node, ...] = field(repr=False)
    updates: tuple[int, ...]
    sequences: int
    length: int
    reverse: bool


@dataclass(frozen=True)
class History:
    """The values of node `place` of a scan's body at all steps, stacked on a new first axis."""

    place: int


Op: TypeAlias = (
    Feed
    | Stored
    | Constant
    | ConstantArray
    | RowCount
    | Position
    | Elementwise
    | Reduce
    | Contract
    | Reshape
    | View
    | Fold
    | Pad
    | Concat
    | Indices
    | Gather
    | Scatter
    | Put
    | Argument
    | Scan
    | History
)
