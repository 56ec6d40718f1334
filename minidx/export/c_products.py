"""Finding the matrix products among loop nests, and choosing their tiles."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from minidx.compiler.loops import ir
from minidx.compiler.loops.axes import simplified, strided
from minidx.compiler.loops.ir import Access, Buffer, Kernel
from minidx.compiler.precision import DType, is_fixed_point
from minidx.shapes import Array, Shape

# Cortex-M4F has 32 registers for floats, and 14 for integers.
_FLOAT_SUMS, _INTEGER_SUMS, _MOST_VECTORS = 24, 4, 5
_LEAST_TERMS = 4


@dataclass(frozen=True)
class Product:
    """A kernel that sums `factor`, an instruction of its term, times constant `weights`.

    Only the weights change along the axis `across`, and a tile has `rows` places on it. It has
    `vectors` places on the axis `along`. If there is a `patch`, the factor is first copied to that.
    """

    kernel: Kernel
    factor: int
    weights: Access
    across: int
    rows: int
    along: int | None
    vectors: int
    patch: Buffer | None
    sums: DType

    @property
    def groups(self) -> list[int]:
        """The other axes along which the weights change."""
        return [
            a for a in range(len(self.kernel.shape)) if self.weights.strides[a] and a != self.across
        ]

    @property
    def terms(self) -> Shape:
        assert self.kernel.reduction
        return self.kernel.reduction.shape

    def matrices(self, memory: Array) -> Array:
        """`(groups, outputs, terms)`, from the weights' buffer."""
        rank, sizes = len(self.kernel.shape), self.kernel.shape + self.terms
        axes = [*self.groups, self.across, *range(rank, len(sizes))]
        grid = np.indices([sizes[axis] for axis in axes], sparse=True)
        places = sum(index * self.weights.strides[a] for index, a in zip(grid, axes, strict=True))
        count = int(np.prod(self.terms))
        return np.asarray(memory[self.weights.offset + places]).reshape(
            -1, sizes[self.across], count
        )


def _sources(code: ir.Code, place: int) -> ir.Code:
    step = code[place]
    inner = step.operands if isinstance(step, ir.Apply) else ()
    return (step, *(source for k in inner for source in _sources(code, k)))


def _rows(count: int, most: int) -> int:
    """Whole vector registers, if there are that many."""
    return count if count <= most else most // 8 * 8 or most


def as_product(kernel: Kernel, is_constant: Callable[[Buffer], bool]) -> Product | None:
    term = (kernel := simplified(kernel)).term
    if not (
        kernel.reduction
        and kernel.reduction.kind == "sum"
        and isinstance(last := term[-1], ir.Apply)
    ):
        return None
    count = int(np.prod(kernel.reduction.shape))
    for factor, other in (last.operands, last.operands[::-1]) if last.function == "mul" else ():
        weights, sources = term[other], strided(_sources(term, factor))
        if (
            not isinstance(weights, Access)
            or not is_constant(weights.buffer)
            or count < _LEAST_TERMS
        ):
            continue
        axes, shape = range(len(kernel.shape)), kernel.shape
        own = [a for a in axes if weights.strides[a] and not any(x.strides[a] for x in sources)]
        if not own:
            continue
        across, is_integer = max(own, key=shape.__getitem__), is_fixed_point(last.dtype)
        places = [a for a in axes if not weights.strides[a] and not is_integer]
        tiles = [(n, a) for a in places for n in range(2, _MOST_VECTORS + 1) if not shape[a] % n]
        # Each vector and each row is a load for all the products of a pass.
        vectors, along = min(
            [(1, None), *tiles],
            key=lambda t: 1 / t[0] + 1 / _rows(shape[across], _FLOAT_SUMS // t[0]),
        )
        rows = _rows(shape[across], _INTEGER_SUMS if is_integer else _FLOAT_SUMS // vectors)
        is_in_place = isinstance(x := term[factor], Access) and x.strides[len(shape) :] == (1,)
        copy = Buffer("temporary", count * vectors, True, "q16" if is_integer else "float")
        patch = None if is_in_place and vectors == 1 else copy
        return Product(kernel, factor, weights, across, rows, along, vectors, patch, last.dtype)
    return None
