"""Loop nests as the body of one C function, which computes one sample."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from minidx.compiler.c.expressions import CExpressions
from minidx.compiler.loops import ir
from minidx.compiler.loops.axes import simplified
from minidx.compiler.loops.ir import Access, Buffer, Kernel, Nest, Sparse
from minidx.export.c_dialect import Dialect
from minidx.export.c_globals import Globals
from minidx.export.c_memory import placed
from minidx.export.c_planes import Planes, as_planes, guards_in
from minidx.export.c_products import Product, as_product, write_product
from minidx.export.c_text import comment, counting
from minidx.shapes import Array, Shape

# A window's loops would cost more than its terms.
_MOST_UNROLLED = 27


def _row_of_sums(kernel: Kernel) -> Access | None:
    """A compiler may not reorder a sum of floats, so it can only vectorize across several.
    Where the last axis is contiguous, a whole row of sums advances together, in this place."""
    if not kernel.shape or guards_in(kernel.term):
        return None
    last, loads = len(kernel.shape) - 1, ir.loads(kernel.term)
    is_contiguous = {x.strides[last] for x in loads} - {0} == {1}
    if not is_contiguous or any(x.buffer.dtype != "float" for x in loads):
        return None
    target, *others = kernel.writes
    is_floats = target.buffer.kind == "temporary" and target.buffer.dtype == "float"
    reads_temporary = any(x.buffer.kind == "temporary" for x in ir.loads(kernel.body))
    is_plain = not (others or kernel.stores[0].accumulates or reads_temporary)
    if is_floats and target.strides[last] == 1 and is_plain:
        return target
    return Access(Buffer("temporary", kernel.shape[last], True), 0, (0,) * last + (1,))


class FunctionBody(Dialect):
    """Temporaries share the arrays of a struct, whose `lengths` this finds. `layers` describes the
    layer of each constant."""

    def __init__(
        self,
        nests: Sequence[Nest],
        c: CExpressions,
        shared: Globals,
        names: Mapping[Buffer, str],
        constants: Mapping[Buffer, Array],
        layers: Mapping[Buffer, str],
    ) -> None:
        super().__init__(c, shared, names, constants)
        kernels = [nest for nest in ir.flattened(nests) if isinstance(nest, Kernel)]
        self._forms = {
            k: as_product(k, constants) or as_planes(k) or _row_of_sums(k) for k in kernels
        }
        uses = [[*ir.buffers([nest]), *self._scratch(nest)] for nest in nests]
        offsets, self.lengths = placed(nests, uses)
        for number, (buffer, offset) in enumerate(offsets.items()):
            self.names[buffer] = f"h{number}"
            start = f"buffers->{buffer.dtype}_values + {offset}"
            self.line(f"{self.type_of(buffer)} *const h{number} = {start};")
        for nest, used in zip(nests, uses, strict=True):
            if self.lines:
                self.line("")
            self.line(*map(comment, dict.fromkeys(layers[b] for b in used if b in layers)))
            self._nest(nest)

    def _scratch(self, nest: Nest) -> Iterator[Buffer]:
        for kernel in (x for x in ir.flattened([nest]) if isinstance(x, Kernel)):
            match self._forms[kernel]:
                case Product(patch=Buffer() as buffer) | Planes(plane=buffer) | Access(buffer):
                    yield buffer

    def _nest(self, nest: Nest) -> None:
        if isinstance(nest, Sparse):
            self._sparse(nest)
        elif isinstance(nest, ir.Loop):
            self._scan(nest)
        elif isinstance(form := self._forms[nest], Product):
            write_product(self, form)
        elif isinstance(form, Planes):
            self._windows(form)
        else:
            self._kernel(nest, form)

    def _scan(self, loop: ir.Loop) -> None:
        outer = self._strides
        t = "t" * (len(outer) + 1)
        down = f"for (int32_t {t} = {loop.length - 1}; {t} >= 0; {t}--)"
        with self.block(down if loop.reverse else counting(t, loop.length)):
            self._strides = {**outer, t: loop.strides}
            for nest in loop.nests:
                self._nest(nest)
            self._strides = outer

    def _kernel(self, kernel: Kernel, row: Access | None) -> None:
        kernel = kernel if row else simplified(kernel)
        rank, reduction = len(kernel.shape), kernel.reduction
        sizes, axes = kernel.shape + (reduction.shape if reduction else ()), range(rank)
        if reduction is None:
            with self.loops(sizes, axes):
                self.finish(kernel)
        elif row is None:
            with self.loops(sizes, axes) if rank else self.block():
                self.finish(kernel, self._reduced(kernel, reduction))
        else:
            total, self.sum_type = self.element(row), self.c.type
            with self.loops(sizes, axes[:-1]):
                with self.loops(sizes, axes[-1:]):
                    self.line(f"{total} = {self.neutral(reduction)};")
                with self.loops(sizes, [*range(rank, len(sizes)), rank - 1]):
                    self.add_term(reduction, total)
                if kernel.body != (ir.Reduced(),) or kernel.writes != [row]:
                    with self.loops(sizes, axes[-1:]):
                        self.finish(kernel, total)

    def _each_term(self, kernel: Kernel, shape: Shape) -> Iterator[None]:
        """Opens the loops over the terms, or unrolls them and yields for each term."""
        axes = range(len(kernel.shape), len(kernel.shape) + len(shape))
        if len(shape) < 2 or math.prod(shape) > _MOST_UNROLLED:
            with self.loops(kernel.shape + shape, axes):
                yield
            return
        for index in itertools.product(*map(range, shape)):
            self.places |= {axis: (k, {}) for axis, k in zip(axes, index, strict=True)}
            yield
        self.places = {axis: place for axis, place in self.places.items() if axis not in axes}

    def _reduced(self, kernel: Kernel, reduction: ir.Reduction) -> str:
        """Run the reduction at the current point, and give its result."""
        kind = self._type(reduction.term[-1])
        total = "sum" if reduction.kind == "sum" else "largest"
        if reduction.kind == "sum" and kind in ("int8_t", "int16_t"):
            most = math.prod(reduction.shape) << (7 if kind == "int8_t" else 15)
            kind = "int32_t" if most < 1 << 31 else "int64_t"
        self.sum_type = kind
        self.line(f"{kind} {total} = {self.neutral(reduction)};")
        for _ in self._each_term(kernel, reduction.shape):
            self.add_term(reduction, total)
        return total

    def _windows(self, planes: Planes) -> None:
        plane, fill, copy, kernel, shared = planes
        assert kernel.reduction
        self._kernel(ir.fill(plane, fill), None)
        with self.loops(kernel.shape, range(shared)):
            with self.loops(copy.shape, range(shared, len(copy.shape))):
                self.finish(copy)
            with self.loops(kernel.shape, range(shared, len(kernel.shape))):
                self.finish(kernel, self._reduced(kernel, kernel.reduction))

    def _sparse(self, nest: Sparse) -> None:
        sizes, rank, limit = nest.shape, len(nest.shape) - 2, nest.table.buffer.size // nest.pitch
        dense = self.element(nest.dense)
        if nest.kind not in ("gather", "put"):
            self._kernel(ir.fill(nest.table.buffer, 0.0), None)
        with self.loops(sizes, range(rank)):
            if nest.kind == "gather":
                with self.loops(sizes, [rank + 1]):
                    self.line(f"{dense} = 0;")
            with self.loops(sizes, [rank]):
                self.line(f"const int32_t feature = {self.element(nest.indices)};")
                self.line(f"if (feature < 0 || feature >= {limit}) continue;")
                table = self.element(nest.table, feature=nest.pitch)
                with self.loops(sizes, [rank + 1]):
                    target, source = (dense, table) if nest.kind == "gather" else (table, dense)
                    self.line(f"{target} {'=' if nest.kind == 'put' else '+='} {source};")
