"""Sets of a nest's loop axes. The batch is an extra axis, whose size is known only at launch."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from minidx.compiler.loops.ir import Access, Apply, Code, Counter, Kernel
from minidx.shapes import Shape


@dataclass(frozen=True)
class Axes:
    """Some of a nest's axes. `places` are their indices in its strides. Their points are numbered
    in row-major order, with the batch outermost if `rows` is set."""

    places: tuple[int, ...]
    sizes: Shape
    rows: bool = False

    @classmethod
    def of(cls, shape: Shape, rows: bool = False, first: int = 0) -> "Axes":
        return cls(tuple(range(first, first + len(shape))), shape, rows)

    @property
    def per_row(self) -> int:
        return math.prod(self.sizes)

    def count(self, rows: int) -> int:
        return self.per_row * (rows if self.rows else 1)

    @property
    def count_text(self) -> str:
        return f"rows * {self.per_row}u" if self.rows else f"{self.per_row}u"

    def moving(self, steps: Sequence[Access | Counter]) -> "Axes":
        """The axes along which any of `steps` varies."""
        kept = [k for k, place in enumerate(self.places) if any(s.strides[place] for s in steps)]
        rows = self.rows and any(map(row_stride, steps))
        return Axes(tuple(self.places[k] for k in kept), tuple(self.sizes[k] for k in kept), rows)

    def uncoalesced(self, loads: Iterable[Access]) -> int:
        """How many of `loads` are uncoalesced if adjacent threads take adjacent points."""
        strides = (a.strides[self.places[-1]] if self.places else row_stride(a) for a in loads)
        return sum(abs(stride) > 1 for stride in strides)


def row_stride(step: Access | Counter) -> int:
    return step.per_row if isinstance(step, Counter) else step.buffer.size * step.buffer.batched


def points_of(kernel: Kernel) -> Axes:
    return Axes.of(kernel.shape, kernel.batched)


def terms_of(kernel: Kernel) -> Axes:
    """The axes that are reduced."""
    if kernel.reduction is None:
        return Axes.of(())
    return Axes.of(kernel.reduction.shape, kernel.reduction.over_rows, len(kernel.shape))


def needed(code: Code, roots: Iterable[int]) -> list[int]:
    """The sorted indices of the instructions that `roots` depend on, with `roots` themselves."""
    places = set(roots)
    for place in reversed(range(len(code))):
        if place in places and isinstance(step := code[place], Apply):
            places.update(step.operands)
    return sorted(places)
