"""Loop nests as C statements. A subclass, for headers or CUDA, defines memory accesses."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from minidx.compiler.c.expressions import (
    COMPARISONS,
    REPEATS_OPERANDS,
    CExpressions,
    grouped,
    index_literal,
)
from minidx.compiler.graph.opset import RowCount
from minidx.compiler.loops import ir
from minidx.compiler.loops.ir import Access, Buffer, Kernel

INDENT = "    "

# A longer expression gets a name, so that lines stay readable.
_LONGEST = 60


def affine(offset: int, factors: Mapping[str, int]) -> str:
    """`offset` plus each counter times its factor."""
    terms = [name if step == 1 else f"{step} * {name}" for name, step in factors.items() if step]
    if offset or not terms:
        terms.insert(0, str(offset))
    return " + ".join(terms).replace("+ -", "- ")


def _comparison(step: ir.Instruction) -> ir.Apply | None:
    return step if isinstance(step, ir.Apply) and step.function in COMPARISONS else None


class Writer(ABC):
    """Collects lines of C in `lines`."""

    def __init__(self, c: CExpressions) -> None:
        self.c, self.lines = c, list[str]()
        self._depth = self._named = 0

    @abstractmethod
    def element(self, access: Access, *, writes: bool = False) -> str: ...

    def type_of(self, buffer: Buffer) -> str:
        return self.c.name_of(buffer.dtype)

    def position(self, step: ir.Counter | RowCount) -> str:
        """The expression for a position counter, or for the batch size."""
        raise NotImplementedError(step)

    def line(self, *lines: str) -> None:
        self.lines += [line and INDENT * self._depth + line for line in lines]

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def values(self, code: ir.Code, roots: Sequence[int], reduced: str = "") -> list[str]:
        """Expressions for the instructions `roots`. Several roots are all assigned to variables
        first, so that one store can't change what a later one reads."""
        uses = Counter([*roots] * len(roots))
        for place in reversed(range(len(code))):
            if uses[place] and isinstance(step := code[place], ir.Apply):
                copies = uses[place] if step.function in COMPARISONS else 1
                copies += step.function in REPEATS_OPERANDS
                uses.update(step.operands * copies)
        texts: dict[int, str] = {}
        for place in sorted(uses):
            text = texts[place] = self._text(code, place, texts, reduced)
            # A comparison is cheap, and reads best in the conditions that use it.
            is_computed = isinstance(step := code[place], ir.Apply) and not _comparison(step)
            is_worth_a_name = is_computed and (uses[place] > 1 or len(text) > _LONGEST)
            is_named = len(roots) > 1 if place in roots else is_worth_a_name
            if is_named:
                texts[place] = f"v{self._named}"
                self._named += 1
                self.line(f"const {self._type(step)} {texts[place]} = {text};")
        return [texts[place] for place in roots]

    def _type(self, step: ir.Instruction) -> str:
        if isinstance(step, Access):
            return self.type_of(step.buffer)
        if isinstance(step, ir.Number | ir.Apply):
            return self.c.name_of(step.dtype)
        return self.c.name_of("int32" if isinstance(step, ir.Counter) else "float")

    def _text(self, code: ir.Code, place: int, texts: Mapping[int, str], reduced: str) -> str:
        def real(k: int) -> str:
            is_real = self._type(code[k]) == self.c.type
            return texts[k] if is_real else self.c.apply("to_float", [texts[k]])

        match step := code[place]:
            case Access():
                return self.element(step)
            case ir.Number(constant, "int32"):
                return index_literal(int(constant.value))
            case ir.Number(constant):
                return self.c.literal(constant.value)
            case ir.Reduced():
                return reduced
            case ir.Apply(function, operands, dtype) if dtype == "int32" or function == "to_float":
                return self.c.apply(function, [texts[k] for k in operands], dtype)
            case ir.Apply("where", (condition, *choices)) if test := _comparison(code[condition]):
                a, b, then, otherwise = (grouped(real(k)) for k in (*test.operands, *choices))
                return f"{a} {COMPARISONS[test.function]} {b} ? {then} : {otherwise}"
            case ir.Apply(function, operands):
                return self.c.apply(function, [*map(real, operands)])
        return self.position(step)

    def neutral(self, reduction: ir.Reduction) -> str:
        return self.c.literal(0.0 if reduction.kind == "sum" else -math.inf)

    def combine(self, reduction: ir.Reduction, total: str, term: str) -> None:
        if reduction.kind == "sum":
            self.line(f"{total} += {term};")
        else:
            self.line(f"{total} = {self.c.apply('maximum', [total, term])};")

    def add_term(self, reduction: ir.Reduction, total: str) -> None:
        """One step of a reduction. A maximum reads its term twice."""
        roots = [len(reduction.term) - 1] * (1 if reduction.kind == "sum" else 2)
        self.combine(reduction, total, self.values(reduction.term, roots)[0])

    def finish(self, kernel: Kernel, reduced: str = "") -> None:
        """Write the kernel's body and stores. `reduced` is the result of its reduction."""
        values = self.values(kernel.body, [store.value for store in kernel.stores], reduced)
        for store, value in zip(kernel.stores, values, strict=True):
            assignment = "+=" if store.accumulates else "="
            self.line(f"{self.element(store.target, writes=True)} {assignment} {value};")
