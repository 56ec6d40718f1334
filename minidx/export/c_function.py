"""The header's dialect of C: loop nests as the body of one function, which computes one sample."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from minidx.compiler.c.writer import Writer, affine
from minidx.compiler.loops import ir
from minidx.compiler.loops.ir import Access, Buffer, Function, Kernel, Nest, Sparse
from minidx.compiler.loops.memory import pack
from minidx.export.c_text import C_FLOAT, comment, type_of
from minidx.export.graph import FLOAT
from minidx.shapes import Shape

_INT16, _INT32 = np.dtype(np.int16), np.dtype(np.int32)


@dataclass(frozen=True)
class Named:
    """An array as the C code knows it. Products with it are added up in `accumulator`."""

    name: str
    dtype: np.dtype[np.generic]
    accumulator: np.dtype[np.generic] = FLOAT
    layer: str = ""


def _counter(axis: int) -> str:
    return "ijklmn"[axis] if axis < 6 else f"i{axis}"


class FunctionBody(Writer):
    """`arrays` names the inputs, the outputs and the constants. Temporaries share a few arrays on
    the stack, one for each type."""

    def __init__(
        self, nests: Sequence[Nest], arrays: Mapping[Buffer, Named], own: Mapping[Function, str]
    ) -> None:
        super().__init__(replace(C_FLOAT, own=own))
        self._arrays = dict(arrays)
        self._rows = {nest: self._row_of_sums(nest) for nest in ir.flattened(nests)}
        uses = [
            [*ir.buffers([nest]), *(r.buffer for n in ir.flattened([nest]) if (r := self._rows[n]))]
            for nest in nests
        ]
        self._strides: Mapping[str, Mapping[Buffer, int]] = {}  # by the counter of each open scan
        self.stack_bytes = 0
        self._declare_temporaries(ir.flattened(nests), uses)
        announced = {""}
        for nest, used in zip(nests, uses, strict=True):
            if self.lines:
                self.line("")
            for layer in (self._arrays[buffer].layer for buffer in used):
                if layer not in announced:
                    self.line(comment(layer))
                announced.add(layer)
            self._nest(nest)

    def _nest(self, nest: Nest) -> None:
        if isinstance(nest, Sparse):
            self._sparse(nest)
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

    def type_of(self, buffer: Buffer) -> str:
        return type_of(self._arrays[buffer].dtype)

    def element(self, access: Access, *, writes: bool = False, **further: int) -> str:
        factors = {_counter(axis): stride for axis, stride in enumerate(access.strides)}
        further |= {t: strides.get(access.buffer, 0) for t, strides in self._strides.items()}
        return f"{self._arrays[access.buffer].name}[{affine(access.offset, further | factors)}]"

    @contextmanager
    def _loops(self, shape: Shape, first: int = 0) -> Iterator[None]:
        """A loop for each axis of `shape`, from the nest's counter number `first` on."""
        with ExitStack() as loops:
            for axis, size in enumerate(shape, first):
                k = _counter(axis)
                loops.enter_context(self.block(f"for (int32_t {k} = 0; {k} < {size}; {k}++)"))
            yield

    def _accumulator(self, kernel: Kernel) -> np.dtype[np.generic]:
        factors = (self._arrays.get(load.buffer) for load in ir.loads(kernel.term))
        return next((f.accumulator for f in factors if f and f.accumulator != FLOAT), FLOAT)

    def _row_of_sums(self, nest: Kernel | Sparse) -> Access | None:
        """A compiler may not reorder a sum of floats, so it can only vectorize across several.
        Where the last axis is contiguous, a whole row of sums advances together."""
        if isinstance(nest, Sparse) or not nest.shape or self._accumulator(nest) != FLOAT:
            return None
        last, (target, *others) = len(nest.shape) - 1, nest.writes
        if {load.strides[last] for load in ir.loads(nest.term)} - {0} != {1}:
            return None
        is_floats = target.buffer.kind == "temporary" and target.buffer.dtype == "float"
        if is_floats and target.strides[last] == 1 and not (others or nest.stores[0].accumulates):
            return target
        return Access(Buffer("temporary", nest.shape[last], True), 0, (0,) * last + (1,))

    def _declare_temporaries(self, nests: Sequence[Nest], uses: list[list[Buffer]]) -> None:
        has_integers = any(array.accumulator != FLOAT for array in self._arrays.values())
        quantised = {
            store.target.buffer
            for nest in nests
            if has_integers and isinstance(nest, Kernel)
            for store in nest.stores
            if isinstance(step := nest.body[store.value], ir.Apply) and step.function == "to_index"
        } - {nest.indices.buffer for nest in nests if isinstance(nest, Sparse)}
        used = dict.fromkeys(buffer for buffers in uses for buffer in buffers)
        temporaries = [buffer for buffer in used if buffer.kind == "temporary"]
        for number, buffer in enumerate(temporaries):
            dtype = _INT16 if buffer in quantised else _INT32 if buffer.dtype == "int32" else FLOAT
            self._arrays[buffer] = Named(f"{'q' if dtype == _INT16 else 'h'}{number}", dtype)
        for dtype in (FLOAT, _INT32, _INT16):
            sizes = {b: b.size for b in temporaries if self._arrays[b].dtype == dtype}
            offsets, length = pack(uses, sizes)
            self.stack_bytes += length * dtype.itemsize
            kind, scratch = type_of(dtype), f"scratch_{dtype.name}"
            if length:
                self.line(f"{kind} {scratch}[{length}];")
            for buffer, offset in offsets.items():
                self.line(f"{kind} *const {self._arrays[buffer].name} = {scratch} + {offset};")

    def _kernel(self, kernel: Kernel, row: Access | None) -> None:
        shape, rank, reduction = kernel.shape, len(kernel.shape), kernel.reduction
        if reduction is None:
            with self._loops(shape):
                self.finish(kernel)
        elif row is None:
            with self._loops(shape) if shape else self.block():
                self.finish(kernel, self._reduced(kernel, reduction))
        else:
            total = self.element(row)
            with self._loops(shape[:-1]):
                with self._loops(shape[-1:], rank - 1):
                    self.line(f"{total} = {self.neutral(reduction)};")
                with self._loops(reduction.shape, rank), self._loops(shape[-1:], rank - 1):
                    self.add_term(reduction, total)
                if kernel.body != (ir.Reduced(),) or kernel.writes != [row]:
                    with self._loops(shape[-1:], rank - 1):
                        self.finish(kernel, total)

    def _reduced(self, kernel: Kernel, reduction: ir.Reduction) -> str:
        """Run the reduction at the current point, and give its result."""
        accumulator = self._accumulator(kernel)
        total = "sum" if reduction.kind == "sum" else "largest"
        is_float = accumulator == FLOAT
        self.line(f"{type_of(accumulator)} {total} = {self.neutral(reduction) if is_float else 0};")
        with self._loops(reduction.shape, len(kernel.shape)):
            if is_float:
                self.add_term(reduction, total)
            else:
                # The product of two int16 fits int32, but `int` may have only 16 bits.
                a, b = map(self.element, ir.loads(kernel.term))
                self.line(f"{total} += (int32_t){a} * {b};")
        return total if is_float else f"(float){total}"

    def _sparse(self, nest: Sparse) -> None:
        *leading, count, width = nest.shape
        rank, limit = len(leading), nest.table.buffer.size // nest.pitch
        dense = self.element(nest.dense)
        if nest.kind == "segment_sum":
            self._kernel(ir.fill(nest.table.buffer, 0.0), None)
        with self._loops(tuple(leading)):
            if nest.kind == "gather":
                with self._loops((width,), rank + 1):
                    self.line(f"{dense} = {'0' if nest.dense.buffer.dtype == 'int32' else '0.0f'};")
            with self._loops((count,), rank):
                self.line(f"const int32_t feature = {self.element(nest.indices)};")
                self.line(f"if (feature < 0 || feature >= {limit}) continue;")
                table = self.element(nest.table, feature=nest.pitch)
                with self._loops((width,), rank + 1):
                    target, source = (dense, table) if nest.kind == "gather" else (table, dense)
                    self.line(f"{target} {'=' if nest.kind == 'put' else '+='} {source};")
