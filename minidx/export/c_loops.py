"""Loop nests as the statements of one C function, which computes one sample."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from minidx.export.c_text import C_FLOAT, block, comment, type_of
from minidx.export.frozen import FLOAT
from minidx.loops import ir
from minidx.loops.c_expressions import COMPARISONS, grouped
from minidx.loops.ir import Access, Buffer, Kernel, Nest, Sparse
from minidx.loops.memory import pack
from minidx.shapes import Shape

_INT16, _INT32 = np.dtype(np.int16), np.dtype(np.int32)

# A longer expression gets a name, so that lines stay readable.
_LONGEST = 60


@dataclass(frozen=True)
class Named:
    """An array as the C code knows it. Products with it are added up in `accumulator`."""

    name: str
    dtype: np.dtype[np.generic]
    accumulator: np.dtype[np.generic] = FLOAT
    layer: str = ""


def _counters(first: int, count: int) -> list[str]:
    return ["ijklmn"[k] if k < 6 else f"i{k}" for k in range(first, first + count)]


def _affine(offset: int, strides: Shape) -> str:
    pairs = zip(strides, _counters(0, len(strides)), strict=True)
    terms = [counter if step == 1 else f"{step} * {counter}" for step, counter in pairs if step]
    if offset or not terms:
        terms.insert(0, str(offset))
    return " + ".join(terms).replace("+ -", "- ")


def _loops(shape: Shape, first: int, lines: list[str]) -> list[str]:
    """`lines` inside a loop for each axis of `shape`, from the nest's counter number `first` on."""
    for counter, size in reversed(list(zip(_counters(first, len(shape)), shape, strict=True))):
        lines = block(f"for (int32_t {counter} = 0; {counter} < {size}; {counter}++)", lines)
    return lines


class _Expressions:
    """The instructions of `code` that `roots` need. `lines` name the shared and the long ones."""

    def __init__(
        self, code: ir.Code, roots: Sequence[int], arrays: Mapping[Buffer, Named], reduced: str = ""
    ) -> None:
        self._code, self._arrays, self._reduced = code, arrays, reduced
        self.lines: list[str] = []
        self.texts: dict[int, str] = {}
        self._conditions: dict[int, str] = {}
        uses = Counter(roots)
        for place in reversed(range(len(code))):
            if uses[place] and isinstance(step := code[place], ir.Apply):
                copies = uses[place] if step.function in COMPARISONS else 1
                uses.update(step.operands * (copies + C_FLOAT.repeats_operands(step.function)))
        for place in sorted(uses):
            text = self.texts[place] = self._text(place)
            # A comparison is cheap, and reads best in the conditions that use it.
            is_computed = isinstance(code[place], ir.Apply) and place not in self._conditions
            if is_computed and (uses[place] > 1 or (len(text) > _LONGEST and place not in roots)):
                self.texts[place] = name = f"{'v' if reduced else 't'}{len(self.lines)}"
                self.lines.append(f"const {type_of(self._dtype(place))} {name} = {text};")

    def _dtype(self, place: int) -> np.dtype[np.generic]:
        match step := self._code[place]:
            case Access():
                return self._arrays[step.buffer].dtype
            case ir.Apply(is_index=True):
                return _INT32
        return FLOAT

    def _as_float(self, place: int) -> str:
        text = self.texts[place]
        return text if self._dtype(place) == FLOAT else C_FLOAT.apply("to_float", [text])

    def _text(self, place: int) -> str:
        match step := self._code[place]:
            case Access():
                return _element(step, self._arrays)
            case ir.Number(constant):
                return C_FLOAT.literal(constant.value)
            case ir.Reduced():
                return self._reduced
            case ir.Apply(function, operands, is_index):
                if is_index or function == "to_float":
                    texts = [self.texts[k] for k in operands]
                    return C_FLOAT.apply(function, texts, is_index=is_index)
                texts = [grouped(self._as_float(k)) for k in operands]
                if function in COMPARISONS:
                    self._conditions[place] = f" {COMPARISONS[function]} ".join(texts)
                if function == "where" and operands[0] in self._conditions:
                    return f"{self._conditions[operands[0]]} ? {texts[1]} : {texts[2]}"
                return C_FLOAT.apply(function, [self._as_float(k) for k in operands])
        raise NotImplementedError(step)


def _element(access: Access, arrays: Mapping[Buffer, Named], further: str = "") -> str:
    return f"{arrays[access.buffer].name}[{further}{_affine(access.offset, access.strides)}]"


class Function:
    """`arrays` names the input, the output and the constants. Temporaries share a few arrays on
    the stack, one for each type."""

    def __init__(self, nests: Sequence[Nest], arrays: Mapping[Buffer, Named]) -> None:
        self._arrays = dict(arrays)
        rows = [self._row_of_sums(nest) for nest in nests]
        uses = [ir.buffers([nest]) for nest in nests]
        for used, row in zip(uses, rows, strict=True):
            used += [row.buffer] if row else []
        self.stack_bytes = 0
        self.lines = self._declare_temporaries(nests, uses)
        if not any(buffer.kind == "feed" for used in uses for buffer in used):
            self.lines.append("(void)input;")
        announced = {""}
        for nest, used, row in zip(nests, uses, rows, strict=True):
            self.lines += [""] * bool(self.lines)
            for layer in (self._arrays[buffer].layer for buffer in used):
                self.lines += [] if layer in announced else [comment(layer)]
                announced.add(layer)
            if isinstance(nest, Sparse):
                self.lines += self._gather(nest)
            else:
                self.lines += self._kernel(nest, row)

    def _accumulator(self, kernel: Kernel) -> np.dtype[np.generic]:
        factors = (self._arrays.get(load.buffer) for load in ir.loads(kernel.term))
        return next((f.accumulator for f in factors if f and f.accumulator != FLOAT), FLOAT)

    def _row_of_sums(self, nest: Nest) -> Access | None:
        """A compiler may not reorder a sum of floats, so it can only vectorise across several.
        Where the last axis is contiguous, a whole row of sums advances together."""
        if isinstance(nest, Sparse) or not nest.shape or self._accumulator(nest) != FLOAT:
            return None
        last, (target, *others) = len(nest.shape) - 1, nest.writes
        if {load.strides[last] for load in ir.loads(nest.term)} - {0} != {1}:
            return None
        is_floats = target.buffer.kind == "temporary" and not target.buffer.is_index
        if is_floats and target.strides[last] == 1 and not others:
            return target
        return Access(Buffer("temporary", nest.shape[last], True), 0, (0,) * last + (1,))

    def _declare_temporaries(self, nests: Sequence[Nest], uses: list[list[Buffer]]) -> list[str]:
        quantised = {
            store.target.buffer
            for nest in nests
            if isinstance(nest, Kernel)
            for store in nest.stores
            if isinstance(step := nest.body[store.value], ir.Apply) and step.function == "to_index"
        }
        used = dict.fromkeys(buffer for buffers in uses for buffer in buffers)
        temporaries = [buffer for buffer in used if buffer.kind == "temporary"]
        for number, buffer in enumerate(temporaries):
            dtype = _INT16 if buffer in quantised else _INT32 if buffer.is_index else FLOAT
            self._arrays[buffer] = Named(f"{'q' if dtype == _INT16 else 'h'}{number}", dtype)
        lines = []
        for dtype in (FLOAT, _INT32, _INT16):
            sizes = {b: b.size for b in temporaries if self._arrays[b].dtype == dtype}
            offsets, length = pack(uses, sizes)
            self.stack_bytes += length * dtype.itemsize
            kind, scratch = type_of(dtype), f"scratch_{dtype.name}"
            lines += [f"{kind} {scratch}[{length}];"] * bool(length)
            for buffer, offset in offsets.items():
                lines.append(f"{kind} *const {self._arrays[buffer].name} = {scratch} + {offset};")
        return lines

    def _kernel(self, kernel: Kernel, row: Access | None) -> list[str]:
        shape, rank = kernel.shape, len(kernel.shape)
        if kernel.reduction is None:
            return _loops(shape, 0, self._finish(kernel, ""))
        accumulator = self._accumulator(kernel)
        start = "0" if accumulator != FLOAT else "0.0f"
        start = start if kernel.reduction.kind == "sum" else "-INFINITY"
        if row is None:
            total = "sum" if kernel.reduction.kind == "sum" else "largest"
            lines = [f"{type_of(accumulator)} {total} = {start};"]
            lines += _loops(kernel.reduction.shape, rank, self._advance(kernel, total))
            lines += self._finish(kernel, total if accumulator == FLOAT else f"(float){total}")
            return _loops(shape, 0, lines) if shape else block("", lines)
        total = _element(row, self._arrays)

        def along_row(lines: list[str]) -> list[str]:
            return _loops(shape[-1:], rank - 1, lines)

        lines = along_row([f"{total} = {start};"])
        lines += _loops(kernel.reduction.shape, rank, along_row(self._advance(kernel, total)))
        if (finish := self._finish(kernel, total)) != [f"{total} = {total};"]:
            lines += along_row(finish)
        return _loops(shape[:-1], 0, lines)

    def _advance(self, kernel: Kernel, total: str) -> list[str]:
        """One step of the reduction."""
        if self._accumulator(kernel) != FLOAT:
            # The product of two int16 fits int32, but `int` may have only 16 bits.
            a, b = (_element(load, self._arrays) for load in ir.loads(kernel.term))
            return [f"{total} += (int32_t){a} * {b};"]
        last = len(kernel.term) - 1
        if kernel.reduction and kernel.reduction.kind == "sum":
            term = _Expressions(kernel.term, [last], self._arrays)
            return [*term.lines, f"{total} += {term.texts[last]};"]
        term = _Expressions(kernel.term, [last, last], self._arrays)
        return [*term.lines, f"{total} = {C_FLOAT.apply('maximum', [total, term.texts[last]])};"]

    def _finish(self, kernel: Kernel, reduced: str) -> list[str]:
        """The body and the stores at one point."""
        body = _Expressions(kernel.body, [s.value for s in kernel.stores], self._arrays, reduced)
        lines = list(body.lines)
        for store in kernel.stores:
            text = body.texts[store.value]
            if self._arrays[store.target.buffer].dtype == _INT16:
                text = f"(int16_t){text.removeprefix('(int32_t)')}"
            lines.append(f"{_element(store.target, self._arrays)} = {text};")
        return block("", lines) if body.lines and not (kernel.shape or reduced) else lines

    def _gather(self, nest: Sparse) -> list[str]:
        *leading, count, width = nest.shape
        rank, limit = len(leading), nest.table.buffer.size // nest.pitch
        dense = _element(nest.dense, self._arrays)
        column = _element(nest.table, self._arrays, f"{nest.pitch} * feature + ")
        add = [
            f"const int32_t feature = {_element(nest.indices, self._arrays)};",
            f"if (feature < 0 || feature >= {limit}) continue;",
            *_loops((width,), rank + 1, [f"{dense} += {column};"]),
        ]
        zero = "0" if nest.dense.buffer.is_index else "0.0f"
        lines = _loops((width,), rank + 1, [f"{dense} = {zero};"]) + _loops((count,), rank, add)
        return _loops(tuple(leading), 0, lines)
