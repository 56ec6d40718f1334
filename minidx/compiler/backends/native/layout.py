"""The memory layouts of batched values.

Rows are grouped into tiles. The default layout is a structure of arrays: a tile holds element 0 of
all its rows, then element 1, and so on. Each SIMD lane holds one row, so any op on any shape fills
its vectors. Loops that vectorize within a row read a row-major (`by_row`) copy.
"""

from dataclasses import dataclass, field, replace

from minidx.compiler.backends.native.target import Target
from minidx.compiler.loops.ir import Access, Buffer
from minidx.compiler.precision import DType
from minidx.compiler.storage import LINE, padded_pitch


@dataclass(frozen=True)
class Machine:
    """A target with the parameters of one plan. `tile` is the number of rows in a tile.

    With `one_row`, the code has no loop over rows. With `keeps_order`, sums keep the order that
    they have in a tile, so that a row's bits don't depend on the batch size.
    """

    target: Target
    itemsize: int
    tile: int
    tiles_per_block: int = 1
    one_row: bool = False
    keeps_order: bool = False

    @property
    def width(self) -> int:
        """The floats in a register."""
        return self.target.vector_bytes // self.itemsize

    def element(self, dtype: DType = "float") -> str:
        return "i32" if dtype == "int32" else "float" if self.itemsize == 4 else "double"

    def itemsize_of(self, buffer: Buffer) -> int:
        return 4 if buffer.dtype == "int32" else self.itemsize


@dataclass(frozen=True)
class Move:
    """Copies the first `size` elements of each row from one layout to another."""

    source: Buffer
    target: Buffer
    size: int

    batched = True

    @property
    def reads(self) -> list[Access]:
        return [Access(self.source, 0, ())]

    @property
    def writes(self) -> list[Access]:
        return [Access(self.target, 0, ())]


def is_external(buffer: Buffer) -> bool:
    """Feeds and results are row-major, unpadded and unaligned. Only a `Move` accesses them."""
    return buffer.kind in ("feed", "result")


@dataclass
class Layouts:
    """The copies of each batched buffer, keyed by whether they are row-major."""

    machine: Machine
    copies: dict[Buffer, dict[bool, Buffer]] = field(default_factory=dict)
    by_row: set[Buffer] = field(default_factory=set)

    def place(self, access: Access, by_row: bool) -> Access:
        """`access` in the copy with that layout. Strides for the tile and the row come first."""
        buffer, tile = access.buffer, self.machine.tile
        if not buffer.batched:
            return replace(access, strides=(0, 0, *access.strides))
        by_row = by_row or tile == 1
        copies = self.copies.setdefault(buffer, {})
        if by_row not in copies:
            lanes = LINE // self.machine.itemsize_of(buffer)
            size = padded_pitch(buffer.size, lanes) if by_row else buffer.size
            copies[by_row] = Buffer("temporary", size, True, buffer.dtype)
            self.by_row.update([copies[by_row]] * by_row)
        copy = copies[by_row]
        if by_row:
            return Access(copy, access.offset, (copy.size * tile, copy.size, *access.strides))
        strides = (stride * tile for stride in access.strides)
        return Access(copy, access.offset * tile, (copy.size * tile, 1, *strides))
