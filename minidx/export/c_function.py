"""The header's dialect of C: loop nests as the body of one function, which computes one sample."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from minidx.compiler.c.expressions import CExpressions, grouped, index_literal
from minidx.compiler.c.writer import Writer, affine
from minidx.compiler.graph.opset import RowCount
from minidx.compiler.loops import ir
from minidx.compiler.loops.axes import simplified
from minidx.compiler.loops.ir import Access, Buffer, Function, Kernel, Nest, Sparse
from minidx.compiler.precision import is_fixed_point
from minidx.export.c_dots import Dot
from minidx.export.c_globals import Globals
from minidx.export.c_memory import placed
from minidx.export.c_products import Product, as_product
from minidx.export.c_text import comment
from minidx.shapes import Array, Shape
from minidx.shapes.strides import dense_strides

# A window's loops would cost more than its terms.
_MOST_UNROLLED = 27

_OF_FIXED_POINT: dict[Function, str] = {
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "mul": "{a} * {b}",
    "shift_down": "{a} >> {b}",
    "maximum": "{a} < {b} ? {b} : {a}",
    "minimum": "{a} > {b} ? {b} : {a}",
    "where": "{a} ? {b} : {c}",
    "to_index": "{a}",
}


def _counter(axis: int) -> str:
    return "ijklmn"[axis] if axis < 6 else f"i{axis}"


class FunctionBody(Writer):
    """`names` has the arguments and the state, and `constants` the memory of the fixed arrays.

    Temporaries share the arrays of a struct, whose `lengths` this finds. `layers` describes the layer
    of each constant.
    """

    def __init__(
        self,
        nests: Sequence[Nest],
        c: CExpressions,
        shared: Globals,
        names: Mapping[Buffer, str],
        constants: Mapping[Buffer, Array],
        layers: Mapping[Buffer, str],
    ) -> None:
        super().__init__(c)
        self._globals, self._names, self._constants = shared, dict(names), constants
        self._strides: Mapping[str, Mapping[Buffer, int]] = {}  # by the counter of each open scan
        self._places: dict[int, tuple[int, dict[str, int]]] = {}  # of the axes with no plain loop
        self._sum_type = c.type
        kernels = [nest for nest in ir.flattened(nests) if isinstance(nest, Kernel)]
        self._products = {k: as_product(k, constants.__contains__) for k in kernels}
        self._rows = {k: self._row_of_sums(k) for k in kernels if not self._products[k]}
        uses = [[*ir.buffers([nest]), *self._scratch(nest)] for nest in nests]
        offsets, self.lengths = placed(nests, uses)
        for number, (buffer, offset) in enumerate(offsets.items()):
            kind, self._names[buffer] = self.type_of(buffer), f"h{number}"
            self.line(f"{kind} *const h{number} = buffers->{buffer.dtype}_values + {offset};")
        for nest, used in zip(nests, uses, strict=True):
            self.line(*[""] * bool(self.lines))
            self.line(*map(comment, dict.fromkeys(layers[b] for b in used if b in layers)))
            self._nest(nest)

    def _scratch(self, nest: Nest) -> Iterator[Buffer]:
        for kernel in (x for x in ir.flattened([nest]) if isinstance(x, Kernel)):
            if (product := self._products[kernel]) and product.patch:
                yield product.patch
            elif row := self._rows.get(kernel):
                yield row.buffer

    def _nest(self, nest: Nest) -> None:
        if isinstance(nest, Sparse):
            self._sparse(nest)
        elif isinstance(nest, Kernel) and (product := self._products[nest]):
            self._product(product)
        elif isinstance(nest, Kernel):
            self._kernel(nest, self._rows[nest])
        else:
            t, outer = "t" * (len(self._strides) + 1), self._strides
            up, down = f"0; {t} < {nest.length}; {t}++", f"{nest.length - 1}; {t} >= 0; {t}--"
            with self.block(f"for (int32_t {t} = {down if nest.reverse else up})"):
                self._strides = {**outer, t: nest.strides}
                for inner in nest.nests:
                    self._nest(inner)
                self._strides = outer

    def _index(self, step: Access | ir.Counter, further: Mapping[str, int]) -> str:
        offset, factors = step.offset, dict(further)
        for axis, stride in enumerate(step.strides):
            start, counters = self._places.get(axis, (0, {_counter(axis): 1}))
            offset += stride * start
            factors |= {name: stride * factor for name, factor in counters.items()}
        return affine(offset, factors)

    def element(self, access: Access, *, writes: bool = False, **further: int) -> str:
        buffer = access.buffer
        further |= {t: strides.get(buffer, 0) for t, strides in self._strides.items()}
        if buffer not in self._names:
            self._names[buffer] = self._globals.array(buffer.label, self._constants[buffer])
        return f"{self._names[buffer]}[{self._index(access, further)}]"

    def position(self, step: ir.Counter | RowCount) -> str:
        return self._index(step, {}) if isinstance(step, ir.Counter) else self.c.literal(1)

    def _type(self, step: ir.Instruction) -> str:
        return self._sum_type if isinstance(step, ir.Reduced) else super()._type(step)

    def _text(self, code: ir.Code, place: int, texts: Mapping[int, str], reduced: str) -> str:
        match code[place]:
            case ir.Apply("guard", (load, fill, *limits), dtype):
                pairs = zip(limits[::2], limits[1::2], strict=True)
                tests = [f"(uint32_t){grouped(texts[k])} < {texts[size]}" for k, size in pairs]
                choice = f"{' && '.join(tests)} ? {texts[load]} : {texts[fill]}"
                return choice if dtype == "float" else f"({self.c.name_of(dtype)})({choice})"
            case ir.Number(constant, dtype) if is_fixed_point(dtype):
                return index_literal(int(constant.value))
            case ir.Apply("look_up", (index,), _, table):
                return f"(int32_t){self._globals.array('table', np.array(table, np.int16))}[{texts[index]}]"
            case ir.Apply(function, operands, dtype) if is_fixed_point(dtype):
                # An `int` may have only 16 bits, so operands are widened first.
                kind = self.c.name_of(dtype)
                cast = [
                    self._type(code[k]) != kind and (not n or not isinstance(code[k], ir.Number))
                    for n, k in enumerate(operands)
                ]
                named = (
                    f"({kind})" * c + grouped(texts[k]) for c, k in zip(cast, operands, strict=True)
                )
                text = _OF_FIXED_POINT[function].format(**dict(zip("abc", named, strict=False)))
                return f"({kind})({text})" if function == "where" else text
        return super()._text(code, place, texts, reduced)

    def neutral(self, reduction: ir.Reduction) -> str:
        if self._sum_type == self.c.type:
            return super().neutral(reduction)
        return "0" if reduction.kind == "sum" else f"{self._sum_type[:-2].upper()}_MIN"

    def combine(self, reduction: ir.Reduction, total: str, term: str) -> None:
        if reduction.kind == "max" and self._sum_type != self.c.type:
            self.line(f"if ({term} > {total}) {total} = {term};")
        else:
            super().combine(reduction, total, term)

    @contextmanager
    def _loops(self, sizes: Shape, axes: Iterable[int]) -> Iterator[None]:
        with ExitStack() as loops:
            for axis in axes:
                k = _counter(axis)
                loops.enter_context(
                    self.block(f"for (int32_t {k} = 0; {k} < {sizes[axis]}; {k}++)")
                )
            yield

    def _row_of_sums(self, nest: Kernel) -> Access | None:
        """A compiler may not reorder a sum of floats, so it can only vectorize across several.
        Where the last axis is contiguous, a whole row of sums advances together."""
        if not nest.shape or any(getattr(step, "function", "") == "guard" for step in nest.term):
            return None
        last, (target, *others), loads = len(nest.shape) - 1, nest.writes, ir.loads(nest.term)
        if {x.strides[last] for x in loads} - {0} != {1} or any(
            x.buffer.dtype != "float" for x in loads
        ):
            return None
        is_floats = target.buffer.kind == "temporary" and target.buffer.dtype == "float"
        is_plain = not (
            others
            or nest.stores[0].accumulates
            or any(x.buffer.kind == "temporary" for x in ir.loads(nest.body))
        )
        if is_floats and target.strides[last] == 1 and is_plain:
            return target
        return Access(Buffer("temporary", nest.shape[last], True), 0, (0,) * last + (1,))

    def _kernel(self, kernel: Kernel, row: Access | None) -> None:
        kernel = kernel if row else simplified(kernel)
        rank, reduction = len(kernel.shape), kernel.reduction
        sizes, axes = kernel.shape + (reduction.shape if reduction else ()), range(rank)
        if reduction is None:
            with self._loops(sizes, axes):
                self.finish(kernel)
        elif row is None:
            with self._loops(sizes, axes) if rank else self.block():
                self.finish(kernel, self._reduced(kernel, reduction))
        else:
            total, self._sum_type = self.element(row), self.c.type
            with self._loops(sizes, axes[:-1]):
                with self._loops(sizes, axes[-1:]):
                    self.line(f"{total} = {self.neutral(reduction)};")
                with self._loops(sizes, [*range(rank, len(sizes)), rank - 1]):
                    self.add_term(reduction, total)
                if kernel.body != (ir.Reduced(),) or kernel.writes != [row]:
                    with self._loops(sizes, axes[-1:]):
                        self.finish(kernel, total)

    def _each_term(self, kernel: Kernel, shape: Shape) -> Iterator[int | None]:
        """Opens the loops over the terms, or unrolls them and gives each term's number."""
        axes = range(len(kernel.shape), len(kernel.shape) + len(shape))
        if len(shape) < 2 or math.prod(shape) > _MOST_UNROLLED:
            with self._loops(kernel.shape + shape, axes):
                yield None
            return
        for number, index in enumerate(itertools.product(*map(range, shape))):
            self._places |= {axis: (k, {}) for axis, k in zip(axes, index, strict=True)}
            yield number
        self._places = {axis: place for axis, place in self._places.items() if axis not in axes}

    def _reduced(self, kernel: Kernel, reduction: ir.Reduction) -> str:
        """Run the reduction at the current point, and give its result."""
        kind, total = (
            self._type(reduction.term[-1]),
            "sum" if reduction.kind == "sum" else "largest",
        )
        if reduction.kind == "sum" and kind in ("int8_t", "int16_t"):
            most = math.prod(reduction.shape) << int(kind[3:-2]) - 1
            kind = "int32_t" if most < 1 << 31 else "int64_t"
        self._sum_type = kind
        self.line(f"{kind} {total} = {self.neutral(reduction)};")
        for _ in self._each_term(kernel, reduction.shape):
            self.add_term(reduction, total)
        return total

    def _product(self, product: Product) -> None:
        kernel, across, rows, along = product.kernel, product.across, product.rows, product.along
        sizes, count, vectors = kernel.shape, math.prod(product.terms), product.vectors
        source = kernel.term[product.factor]
        inputs = self.type_of(product.patch) if product.patch else self._type(source)
        self._sum_type = self.c.name_of(product.sums)
        whole = Dot(inputs, self.type_of(product.weights.buffer), self._sum_type, vectors, rows)
        last = replace(whole, rows=sizes[across] % rows or rows)
        matrices = product.matrices(self._constants[product.weights.buffer])
        tiles = [m[o : o + rows] for m in matrices for o in range(0, sizes[across], rows)]
        packed = np.concatenate([replace(whole, rows=len(tile)).packed(tile) for tile in tiles])
        note = f"{matrices.shape[-2:]}, in the order that {whole.label} reads"
        weights = self._globals.array(product.weights.buffer.label, packed, note)
        starts, size = {"o": count}, matrices[0].size
        for axis in reversed(product.groups):
            starts[_counter(axis)], size = size, size * sizes[axis]
        with ExitStack() as outer:
            outer.enter_context(
                self._loops(sizes, [a for a in range(len(sizes)) if a not in (across, along)])
            )
            if along is not None:
                outer.enter_context(
                    self.block(f"for (int32_t p = 0; p < {sizes[along]}; p += {vectors})")
                )
            self._places = {across: (0, {})}
            x = self._copied(product) if product.patch else ""
            if product.patch is None:
                assert isinstance(source, Access)
                x = f"&{self.element(replace(source, strides=source.strides[: len(sizes)]))}"
            with self.block(f"for (int32_t o = 0; o < {sizes[across]}; o += {rows})"):
                self.line(f"{self._sum_type} sums[{vectors * rows}];")
                first, rest = (
                    f"{self._globals.helper(dot.label, dot.definition)}(sums, {x}, {weights} + {affine(0, starts)}, {count});"
                    for dot in (whole, last)
                )
                height = str(rows)
                if last == whole:
                    self.line(first)
                else:
                    self.line(
                        f"const int32_t height = o + {rows} > {sizes[across]} ? {last.rows} : {rows};"
                    )
                    self.line(f"if (height == {rows}) {first}", f"else {rest}")
                    height = "height"
                self._places = {across: (0, {"o": 1, "r": 1})}
                with (
                    self._each_vector(product),
                    self.block(f"for (int32_t r = 0; r < {height}; r++)"),
                ):
                    self.finish(kernel, "sums[r]" if along is None else f"sums[{height} * v + r]")
        self._places = {}

    @contextmanager
    def _each_vector(self, product: Product) -> Iterator[None]:
        if product.along is None:
            yield
            return
        self._places[product.along] = (0, {"p": 1, "v": 1})
        with self.block(f"for (int32_t v = 0; v < {product.vectors}; v++)"):
            yield

    def _copied(self, product: Product) -> str:
        assert product.patch
        kernel, name, vectors = product.kernel, self._names[product.patch], product.vectors
        sizes, axes = (
            kernel.shape + product.terms,
            range(len(kernel.shape), len(kernel.shape) + len(product.terms)),
        )
        steps = dict(
            zip(map(_counter, axes), dense_strides((*product.terms, vectors)), strict=False)
        )
        with self._loops(sizes, axes), self._each_vector(product):
            (value,) = self.values(kernel.term, [product.factor])
            self.line(f"{name}[{affine(0, steps | {'v': int(vectors > 1)})}] = {value};")
        return name

    def _sparse(self, nest: Sparse) -> None:
        sizes, rank, limit = nest.shape, len(nest.shape) - 2, nest.table.buffer.size // nest.pitch
        dense = self.element(nest.dense)
        if nest.kind not in ("gather", "put"):
            self._kernel(ir.fill(nest.table.buffer, 0.0), None)
        with self._loops(sizes, range(rank)):
            if nest.kind == "gather":
                with self._loops(sizes, [rank + 1]):
                    self.line(f"{dense} = 0;")
            with self._loops(sizes, [rank]):
                self.line(f"const int32_t feature = {self.element(nest.indices)};")
                self.line(f"if (feature < 0 || feature >= {limit}) continue;")
                table = self.element(nest.table, feature=nest.pitch)
                with self._loops(sizes, [rank + 1]):
                    target, source = (dense, table) if nest.kind == "gather" else (table, dense)
                    self.line(f"{target} {'=' if nest.kind == 'put' else '+='} {source};")
