"""Loop nests. Addresses are affine in the loop counters, so no view is ever copied."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from minidx.compiler.graph.opset import Constant, FunctionName, RowCount
from minidx.compiler.precision import DType
from minidx.shapes import Shape


@dataclass(frozen=True, eq=False)
class Buffer:
    """`size` elements or, if `batched`, that many for each row.

    A feed or a result is the caller's array `name`. A stored buffer begins at `start` in the arena
    `name`, and holds the variable `label`. A constant one holds `values`.
    """

    kind: Literal["feed", "result", "stored", "constant", "temporary"]
    size: int
    batched: bool
    dtype: DType = "float"
    name: str = ""
    start: int = 0
    label: str = ""
    values: tuple[float, ...] = ()


@dataclass(frozen=True)
class Access:
    """Element `offset + sum(stride * counter)` of `buffer`, in the current row if it is batched.
    As an instruction, it loads that element."""

    buffer: Buffer
    offset: int
    strides: Shape


@dataclass(frozen=True)
class Number:
    constant: Constant
    dtype: DType = "float"


@dataclass(frozen=True)
class Counter:
    """An iota: `offset + sum(stride * counter) + per_row * row`, with `row` in the batch."""

    offset: int
    strides: Shape
    per_row: int


@dataclass(frozen=True)
class Reduced:
    """The result of the kernel's reduction."""


Function: TypeAlias = FunctionName | Literal["pair", "pair_rows", "guard"]
"""The graph's functions, and two with which the native back end packs bfloat16 values.

`guard` takes a load, a fill, and pairs of an index and a size. It gives the fill, and must not
load, if an index is outside its size.
"""


@dataclass(frozen=True)
class Apply:
    """`function` of earlier instructions, given by index. It is never `copy` or `detach`."""

    function: Function
    operands: tuple[int, ...]
    dtype: DType = "float"
    table: tuple[int, ...] = ()


Instruction: TypeAlias = Access | Number | RowCount | Counter | Reduced | Apply
Code: TypeAlias = tuple[Instruction, ...]


@dataclass(frozen=True)
class Reduction:
    """Reduces the last instruction of `term` over `shape` and, if `over_rows`, over the batch.

    Strides in `term` cover the kernel's axes and then these. With `in_pairs`, the term is a product
    of two loads, each of which holds two packed bfloat16 values.
    """

    kind: Literal["sum", "max"]
    shape: Shape
    over_rows: bool
    term: Code
    in_pairs: bool = False


@dataclass(frozen=True)
class Store:
    """Stores instruction `value` of the body, or adds it to the target if `accumulates`. Only an
    accumulating store may write one element from several iterations."""

    target: Access
    value: int
    accumulates: bool = False


@dataclass(frozen=True)
class Kernel:
    """A perfect loop nest over `shape`, and over rows if `batched`. No axis has size 1.

    Each iteration runs the reduction, then the whole body (the epilogue), then the stores.
    """

    shape: Shape
    batched: bool
    reduction: Reduction | None
    body: Code
    stores: tuple[Store, ...]

    @property
    def term(self) -> Code:
        return self.reduction.term if self.reduction else ()

    @property
    def in_pairs(self) -> bool:
        return self.reduction is not None and self.reduction.in_pairs

    @property
    def reads(self) -> list[Access]:
        return loads(self.term + self.body) + [s.target for s in self.stores if s.accumulates]

    @property
    def writes(self) -> list[Access]:
        return [store.target for store in self.stores]


SparseKind: TypeAlias = Literal["gather", "scatter", "scatter_named", "segment_sum", "put"]


@dataclass(frozen=True)
class Sparse:
    """A loop over rows and `shape`, which is `(..., indices, width)`. Axes may have size 1.

    Each `index` from `indices` selects the element at `table` plus `index * pitch`, and -1 is
    skipped. "gather" sets `dense` to the sum of the selected elements. "scatter" zeroes the table's
    buffer and adds `dense` to them. "scatter_named" zeroes only the selected elements first.
    "segment_sum" is a scatter into each row's own table. "put" sets the elements to `dense`.
    `table` and `dense` are contiguous along the width.
    """

    kind: SparseKind
    shape: Shape
    indices: Access
    dense: Access
    table: Access
    pitch: int

    @property
    def batched(self) -> bool:
        return self.kind in ("gather", "segment_sum")

    @property
    def reads(self) -> list[Access]:
        return [self.indices, self.table if self.kind == "gather" else self.dense]

    @property
    def writes(self) -> list[Access]:
        return [self.dense if self.kind == "gather" else self.table]


@dataclass(frozen=True)
class Loop:
    """A scan: runs batched `nests` for each of `length` steps, backwards if `reverse`. At step `t`,
    every access to a buffer in `strides` is offset by `t * strides[buffer]`."""

    length: int
    reverse: bool
    nests: tuple[Nest, ...]
    strides: Mapping[Buffer, int]

    batched = True

    @property
    def shape(self) -> Shape:
        return (self.length,)

    @property
    def reads(self) -> list[Access]:
        return [access for nest in self.nests for access in nest.reads]

    @property
    def writes(self) -> list[Access]:
        return [access for nest in self.nests for access in nest.writes]


Nest: TypeAlias = Kernel | Sparse | Loop


def flattened(nests: Iterable[Nest]) -> list[Kernel | Sparse]:
    """`nests`, with each `Loop` replaced by the nests in it."""
    return [
        n for nest in nests for n in (flattened(nest.nests) if isinstance(nest, Loop) else [nest])
    ]


def loads(code: Iterable[Instruction]) -> list[Access]:
    return [instruction for instruction in code if isinstance(instruction, Access)]


def buffers(nests: Iterable[Nest]) -> list[Buffer]:
    """Every buffer in use, in the order of first use."""
    return list(dict.fromkeys(a.buffer for nest in nests for a in (*nest.reads, *nest.writes)))


def fill(buffer: Buffer, value: float) -> Kernel:
    shape = (buffer.size,) if buffer.size > 1 else ()
    dtype = "float" if buffer.dtype == "int32" else buffer.dtype
    store = Store(Access(buffer, 0, (1,) * len(shape)), 0)
    return Kernel(shape, buffer.batched, None, (Number(Constant(value), dtype),), (store,))


class Listing:
    """Builds straight-line code with value numbering: each distinct instruction occurs once."""

    def __init__(self) -> None:
        self._places: dict[Instruction, int] = {}

    def add(self, instruction: Instruction) -> int:
        return self._places.setdefault(instruction, len(self._places))

    def extend(
        self, code: Sequence[Instruction], known: Callable[[Instruction], int | None] | None = None
    ) -> list[int]:
        """Append `code`, and return the new index of each instruction. `known` may return the index
        of an existing instruction to use instead."""
        places: list[int] = []
        for instruction in code:
            if isinstance(instruction, Apply):
                operands = tuple(places[k] for k in instruction.operands)
                instruction = replace(instruction, operands=operands)
            place = known(instruction) if known else None
            places.append(self.add(instruction) if place is None else place)
        return places

    @property
    def code(self) -> Code:
        return tuple(self._places)
