"""The header's dialect of C: elements, loops, and expressions in fixed point."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np

from minidx.compiler.c.expressions import CExpressions, grouped, index_literal
from minidx.compiler.c.writer import Writer, affine
from minidx.compiler.graph.opset import RowCount
from minidx.compiler.loops import ir
from minidx.compiler.loops.ir import Access, Buffer, Function
from minidx.compiler.precision import is_fixed_point
from minidx.export.c_globals import Globals
from minidx.export.c_text import counting
from minidx.shapes import Array, Shape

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


def counter(axis: int) -> str:
    return "ijklmn"[axis] if axis < 6 else f"i{axis}"


class Dialect(Writer):
    """`names` has the arguments and the state, and `constants` the memory of the fixed arrays.

    An axis in `places` has no plain loop: its index is a number, plus counters times factors.
    """

    def __init__(
        self,
        c: CExpressions,
        shared: Globals,
        names: Mapping[Buffer, str],
        constants: Mapping[Buffer, Array],
    ) -> None:
        super().__init__(c)
        self.globals, self.names, self.constants = shared, dict(names), constants
        self.places: dict[int, tuple[int, dict[str, int]]] = {}
        self.sum_type: str = c.type
        self._strides: Mapping[str, Mapping[Buffer, int]] = {}  # by the counter of each open scan

    def _index(self, step: Access | ir.Counter, further: Mapping[str, int]) -> str:
        offset, factors = step.offset, dict(further)
        for axis, stride in enumerate(step.strides):
            start, counters = self.places.get(axis, (0, {counter(axis): 1}))
            offset += stride * start
            factors |= {name: stride * factor for name, factor in counters.items()}
        return affine(offset, factors)

    def element(self, access: Access, *, writes: bool = False, **further: int) -> str:
        buffer = access.buffer
        further |= {t: strides.get(buffer, 0) for t, strides in self._strides.items()}
        if buffer not in self.names:
            self.names[buffer] = self.globals.array(buffer.label, self.constants[buffer])
        return f"{self.names[buffer]}[{self._index(access, further)}]"

    def position(self, step: ir.Counter | RowCount) -> str:
        return self._index(step, {}) if isinstance(step, ir.Counter) else self.c.literal(1)

    def _type(self, step: ir.Instruction) -> str:
        return self.sum_type if isinstance(step, ir.Reduced) else super()._type(step)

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
                name = self.globals.array("table", np.array(table, np.int16))
                return f"(int32_t){name}[{texts[index]}]"
            case ir.Apply(function, operands, dtype) if is_fixed_point(dtype):
                kind, named = self.c.name_of(dtype), {}
                for letter, k in zip("abc", operands, strict=False):
                    # An `int` may have only 16 bits, so operands are widened first.
                    is_later_number = letter != "a" and isinstance(code[k], ir.Number)
                    cast = "" if is_later_number or self._type(code[k]) == kind else f"({kind})"
                    named[letter] = cast + grouped(texts[k])
                text = _OF_FIXED_POINT[function].format(**named)
                return f"({kind})({text})" if function == "where" else text
        return super()._text(code, place, texts, reduced)

    def neutral(self, reduction: ir.Reduction) -> str:
        if self.sum_type == self.c.type:
            return super().neutral(reduction)
        return "0" if reduction.kind == "sum" else f"{self.sum_type[:-2].upper()}_MIN"

    def combine(self, reduction: ir.Reduction, total: str, term: str) -> None:
        if reduction.kind == "max" and self.sum_type != self.c.type:
            self.line(f"if ({term} > {total}) {total} = {term};")
        else:
            super().combine(reduction, total, term)

    @contextmanager
    def loops(self, sizes: Shape, axes: Iterable[int]) -> Iterator[None]:
        with ExitStack() as loops:
            for axis in axes:
                loops.enter_context(self.block(counting(counter(axis), sizes[axis])))
            yield
