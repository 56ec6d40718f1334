"""The matrix products among loop nests: finding them, and writing them tile by tile."""

import math
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from minidx.compiler.c.writer import affine
from minidx.compiler.loops import ir
from minidx.compiler.loops.axes import simplified, strided
from minidx.compiler.loops.ir import Access, Buffer, Kernel
from minidx.compiler.precision import DType, is_fixed_point
from minidx.export.c_dialect import Dialect, counter
from minidx.export.c_dots import Dot
from minidx.export.c_text import counting
from minidx.shapes import Array, Shape
from minidx.shapes.strides import dense_strides, round_up

# Cortex-M4F has 32 registers for floats, and 14 for integers.
_FLOAT_SUMS, _INTEGER_SUMS, _MOST_VECTORS = 24, 4, 6
_LEAST_TERMS = 4
# A load reaches 4,095 bytes from its pointer.
_FURTHEST_VECTOR = 2000
# The inputs' own sum must fit 32 bits.
_MOST_INTEGER_TERMS = 65_535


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
        axes = range(len(self.kernel.shape))
        return [axis for axis in axes if self.weights.strides[axis] and axis != self.across]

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
        values = np.asarray(memory[self.weights.offset + places])
        return values.reshape(-1, sizes[self.across], math.prod(self.terms))


def _sources(code: ir.Code, place: int) -> ir.Code:
    step = code[place]
    inner = step.operands if isinstance(step, ir.Apply) else ()
    return (step, *(source for k in inner for source in _sources(code, k)))


def _tile(places: int, outputs: int, is_integer: bool) -> tuple[int, int]:
    """The numbers of vectors and of rows that need the fewest instructions."""
    sums = _INTEGER_SUMS if is_integer else _FLOAT_SUMS

    def rows(vectors: int) -> int:
        most = sums // vectors
        return outputs if outputs <= most else most // 4 * 4 or most  # whole SIMD registers

    def cost(vectors: int) -> float:
        """A row of bytes must be widened too."""
        loads = (1.5 if is_integer else 1) / vectors + 1 / rows(vectors)
        return (1 + loads) * round_up(places, vectors)

    best = min(range(1, min(places, sums // 2, _MOST_VECTORS) + 1), key=cost)
    return best, rows(best)


def as_product(kernel: Kernel, constants: Container[Buffer]) -> Product | None:
    kernel = simplified(kernel)
    if not kernel.reduction or kernel.reduction.kind != "sum":
        return None
    term, last, count = kernel.term, kernel.term[-1], math.prod(kernel.reduction.shape)
    if not isinstance(last, ir.Apply) or last.function != "mul":
        return None
    is_integer = is_fixed_point(last.dtype)
    if count < _LEAST_TERMS or (is_integer and count > _MOST_INTEGER_TERMS):
        return None
    axes, shape = range(len(kernel.shape)), kernel.shape
    for factor, other in (last.operands, last.operands[::-1]):
        weights, sources = term[other], strided(_sources(term, factor))
        if not isinstance(weights, Access) or weights.buffer not in constants:
            continue
        own = [a for a in axes if weights.strides[a] and not any(x.strides[a] for x in sources)]
        if not own:
            continue
        across = max(own, key=shape.__getitem__)
        places = [a for a in axes if not weights.strides[a]]
        places = [] if is_integer and count > _FURTHEST_VECTOR else places
        along = max(places, key=lambda axis: (shape[axis], axis), default=None)
        vectors, rows = _tile(1 if along is None else shape[along], shape[across], is_integer)
        along = along if vectors > 1 else None
        is_in_place = isinstance(x := term[factor], Access) and x.strides[len(shape) :] == (1,)
        copy = Buffer("temporary", count * vectors, True, "q16" if is_integer else "float")
        patch = None if is_in_place and vectors == 1 else copy
        return Product(kernel, factor, weights, across, rows, along, vectors, patch, last.dtype)
    return None


def _weights(code: Dialect, product: Product, dot: Dot) -> str:
    """A pointer to those of the tile."""
    sizes, buffer = product.kernel.shape, product.weights.buffer
    matrices = product.matrices(code.constants[buffer])
    tiles = [m[o : o + dot.rows] for m in matrices for o in range(0, len(m), dot.rows)]
    packed = np.concatenate([replace(dot, rows=len(tile)).packed(tile) for tile in tiles])
    excess = f" plus {dot.excess}" if dot.excess else ""
    note = f"{matrices.shape[1:]}{excess}, as {dot.label} reads them"
    strides = dense_strides((*(sizes[axis] for axis in product.groups), matrices[0].size))
    groups = dict(zip(map(counter, product.groups), strides, strict=False))
    start = affine(0, groups | {"o": dot.count})
    return f"&{code.globals.array(buffer.label, packed, note)}[{start}]"


@contextmanager
def _tiles(code: Dialect, start: str, extent: str, size: int, step: int) -> Iterator[str]:
    """Gives the tile's length, which is less in the last if `step` doesn't divide `size`."""
    with code.block(f"for (int32_t {start} = 0; {start} < {size}; {start} += {step})"):
        if rest := size % step:
            code.line(f"const int32_t {extent} = {start} + {step} > {size} ? {rest} : {step};")
        yield extent if rest else str(step)


def _vectors(code: Dialect, product: Product, dot: Dot, each_vector: str) -> str:
    """Copies them to the patch if there is one, and adds up their terms if the weights need it."""
    kernel, source = product.kernel, product.kernel.term[product.factor]
    rank, sizes = len(kernel.shape), kernel.shape + product.terms
    if product.patch is None and isinstance(source, Access):
        pointer = f"&{code.element(replace(source, strides=source.strides[:rank]))}"
    else:
        pointer = code.names[cast(Buffer, product.patch)]
    if dot.excess:
        code.line(f"uint32_t excess[{dot.vectors}] = {{0}};")
    if not (product.patch or dot.excess):
        return pointer
    axes, steps = range(rank, len(sizes)), dense_strides((*product.terms, dot.strides[1]))
    place = affine(0, dict(zip(map(counter, axes), steps, strict=False)) | {"v": dot.strides[0]})
    with code.block(each_vector):
        if dot.excess:
            code.line("int32_t total = 0;")
        with code.loops(sizes, axes):
            (value,) = code.values(kernel.term, [product.factor])
            code.line(f"const {dot.inputs} value = {value};")
            if product.patch:
                code.line(f"{pointer}[{place}] = value;")
            if dot.excess:
                code.line("total += value;")
        if dot.excess:
            code.line(f"excess[v] = {dot.excess}u * (uint32_t)total;")
    return pointer


def write_product(code: Dialect, product: Product) -> None:
    kernel, across, along = product.kernel, product.across, product.along
    sizes, source = kernel.shape, kernel.term[product.factor]
    inputs = code.type_of(product.patch or cast(Access, source).buffer)
    types = inputs, code.type_of(product.weights.buffer), code.c.name_of(product.sums)
    dot = Dot(*types, product.vectors, product.rows, math.prod(product.terms))
    code.places, code.sum_type = {across: (0, {})}, dot.total
    untiled = [axis for axis in range(len(sizes)) if axis not in (across, along)]
    with code.block(), code.loops(sizes, untiled), ExitStack() as outer:
        width = "1"
        if along is not None:
            width = outer.enter_context(_tiles(code, "p", "width", sizes[along], dot.vectors))
            code.places[along] = (0, {"p": 1, "v": 1})
        each_vector = counting("v", width)
        vectors, weights = _vectors(code, product, dot, each_vector), _weights(code, product, dot)

        def call(dot: Dot) -> str:
            return f"{code.globals.helper(dot.label, dot.definition)}(sums, {vectors}, {weights});"

        with _tiles(code, "o", "height", sizes[across], dot.rows) as height:
            code.line(f"{dot.sum_type} sums[{dot.vectors * dot.rows}];")
            if rest := sizes[across] % dot.rows:
                code.line(f"if (height == {dot.rows}) {call(dot)}")
                code.line(f"else {call(replace(dot, rows=rest))}")
            else:
                code.line(call(dot))
            code.places[across] = (0, {"o": 1, "r": 1})
            total = f"sums[{height} * v + r]"
            with code.block(each_vector), code.block(counting("r", height)):
                code.finish(kernel, f"(int32_t)({total} - excess[v])" if dot.excess else total)
    code.places = {}
