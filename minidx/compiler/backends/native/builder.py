"""A small builder for textual LLVM IR, with structured loops and conditionals."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from minidx.shapes.nested import T

_BYTES = {"float": 4, "double": 8, "i32": 4, "i64": 8, "ptr": 8}


class Type(NamedTuple):
    """A scalar type or, with `lanes` above 0, a vector of it."""

    element: str
    lanes: int = 0

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def itemsize(self) -> int:
        return _BYTES[self.element]

    def of(self, element: str) -> Type:
        return Type(element, self.lanes)

    def times(self, lanes: int) -> Type:
        return Type(self.element, lanes)

    @property
    def suffix(self) -> str:
        """How the names of overloaded intrinsics spell the type."""
        name = {"float": "f32", "double": "f64"}.get(self.element, self.element)
        return f"v{self.lanes}{name}" if self.lanes else name


I1, I32, I64, PTR, VOID = map(Type, ("i1", "i32", "i64", "ptr", "void"))

Operand: TypeAlias = "Value | float"
Integer: TypeAlias = "Value | int"


class Value:
    """An SSA value or a constant. Operators emit instructions. Adding to a pointer adds bytes."""

    __slots__ = ("function", "text", "type")

    def __init__(self, function: IRFunction, type: Type, text: str) -> None:
        self.function, self.type, self.text = function, type, text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.function.constant(self.type, other)

    def binary(self, opcode: str, other: Operand) -> Value:
        return self.function.emit(self.type, f"{opcode} {self}, {self.like(other).text}")

    def _arithmetic(self, name: str, other: Operand) -> Value:
        return self.binary(("f" if self.type.is_float else "") + name, other)

    def __add__(self, other: Operand) -> Value:
        if not self.type.is_float and other == 0:
            return self
        if self.type == PTR:
            return self.function.emit(PTR, f"getelementptr i8, {self}, {self.function.long(other)}")
        return self._arithmetic("add", other)

    __radd__ = __add__

    def __sub__(self, other: Operand) -> Value:
        return self._arithmetic("sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self if other == 1 else self._arithmetic("mul", other)

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Value:
        return self.binary("fdiv", other)

    def __floordiv__(self, other: Integer) -> Value:
        return self.binary("udiv", other)

    def ceil_div(self, step: int) -> Value:
        return (self + (step - 1)) // step

    def __neg__(self) -> Value:
        return self.function.emit(self.type, f"fneg {self}")

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")

    def __and__(self, other: Integer) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Integer) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Integer) -> Value:
        return self.binary("xor", other)

    def __lshift__(self, other: Integer) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: Integer) -> Value:
        return self.binary("lshr", other)

    def compare(self, predicate: str, other: Operand) -> Value:
        kind = "fcmp" if self.type.is_float else "icmp"
        text = f"{kind} {predicate} {self}, {self.like(other).text}"
        return self.function.emit(self.type.of("i1"), text)

    def __lt__(self, other: Operand) -> Value:
        return self.compare("olt" if self.type.is_float else "slt", other)

    def __le__(self, other: Operand) -> Value:
        return self.compare("ole" if self.type.is_float else "sle", other)

    def __gt__(self, other: Operand) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Value:
        return self.like(other) <= self

    def equals(self, other: Operand) -> Value:
        return self.compare("oeq" if self.type.is_float else "eq", other)

    def where(self, condition: Value, otherwise: Operand) -> Value:
        """This value where `condition` holds, and `otherwise` elsewhere."""
        return self.function.emit(self.type, f"select {condition}, {self}, {self.like(otherwise)}")

    def at_most(self, limit: Operand) -> Value:
        """The minimum with `limit`. NaN propagates, here and in `at_least`."""
        return self.like(limit).where(self > limit, self)

    def at_least(self, limit: Operand) -> Value:
        return self.like(limit).where(self < limit, self)

    def cast(self, opcode: str, type: Type) -> Value:
        return self if type == self.type else self.function.emit(type, f"{opcode} {self} to {type}")

    def intrinsic(self, name: str, *others: Operand) -> Value:
        operands = (self, *map(self.like, others))
        return self.function.call(self.type, f"llvm.{name}.{self.type.suffix}", *operands)

    def times_plus(self, factor: Operand, addend: Operand) -> Value:
        """A multiply-add, fused if the processor has the instruction."""
        return self.intrinsic("fmuladd", factor, addend)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """A `shufflevector`: `lanes` index the concatenation of this vector and `other`."""
        mask = self.function.vector("i32", lanes)
        text = f"shufflevector {self}, {other or f'{self.type} poison'}, {mask}"
        return self.function.emit(self.type.times(len(lanes)), text)

    def splat(self, lanes: int) -> Value:
        one, mask = self.type.times(1), I32.times(lanes)
        first = self.function.emit(one, f"insertelement {one} poison, {self}, i32 0")
        text = f"shufflevector {first}, {one} poison, {mask} zeroinitializer"
        return self.function.emit(self.type.times(lanes), text)

    def load(self, type: Type) -> Value:
        return self.function.emit(type, f"load {type}, {self}, align {type.itemsize}")

    def prefetch(self, level: int = 1) -> None:
        # A read, of data, into that level of the cache and those beyond it.
        hints = (self.function.constant(I32, hint) for hint in (0, 4 - level, 1))
        self.function.call(VOID, "llvm.prefetch.p0", self, *hints)

    def store(self, value: Value, lanes: int | None = None) -> None:
        """Store `value`, or just its first `lanes`."""
        if lanes is not None and lanes < value.type.lanes:
            value = value.shuffle(range(lanes))
        self.function.line(f"store {value}, {self}, align {value.type.itemsize}")


def _literal(element: str, number: float) -> str:
    if element == "ptr":
        return "null"
    if element not in ("float", "double"):
        half = 1 << (int(element[1:]) - 1)
        return str((int(number) + half) % (2 * half) - half)
    rounded = ctypes.c_float(number).value if element == "float" else number
    return "0x" + struct.pack(">d", rounded).hex()


@dataclass
class Loop:
    """`carried` are the loop-carried values. Assign the next iteration's in the body. After the
    loop, they are its results."""

    counter: Integer
    carried: list[Value]


@dataclass
class Module:
    """Functions with the same text are defined once."""

    _names: dict[str, str] = field(default_factory=dict)
    _parts: dict[str, str] = field(default_factory=dict)

    def declare(self, name: str, text: str) -> None:
        self._parts.setdefault(name, text)

    def define(self, function: IRFunction, name: str | None = None) -> str:
        """Add `function` and return its name. It is exported only if `name` is given."""
        text = function.text()
        if text not in self._names:
            self._names[text] = chosen = name or f"f{len(self._names)}"
            linkage = "" if name else "internal "
            self._parts[chosen] = f"define {linkage}{function.returns} @{chosen}{text}"
        return self._names[text]

    def constants(self, element: str, numbers: Sequence[float]) -> str:
        listed = ", ".join(f"{element} {_literal(element, number)}" for number in numbers)
        text = f"internal constant [{len(numbers)} x {element}] [{listed}], align 64"
        name = self._names.setdefault(text, f"c{len(self._names)}")
        self.declare(name, f"@{name} = {text}")
        return f"@{name}"

    def text(self) -> str:
        # Without the width, LLVM halves 512-bit vectors on some processors.
        attributes = 'attributes #0 = { nounwind noinline "min-legal-vector-width"="512" }'
        return "\n".join([*self._parts.values(), attributes, ""])


class IRFunction:
    def __init__(self, module: Module, returns: Type = VOID) -> None:
        self.module, self.returns = module, returns
        self._parameters: list[Value] = []
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._block = "entry"
        self._count = 0

    def _name(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def parameter(self, type: Type) -> Value:
        self._parameters.append(Value(self, type, self._name("%p")))
        return self._parameters[-1]

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, type: Type, text: str) -> Value:
        name = self._name("%v")
        self._lines.append(f"{name} = {text}")
        return Value(self, type, name)

    def constant(self, type: Type, number: float) -> Value:
        literal = _literal(type.element, number)
        return Value(self, type, f"splat ({type.element} {literal})" if type.lanes else literal)

    def long(self, number: Operand) -> Value:
        return number if isinstance(number, Value) else self.constant(I64, number)

    def vector(self, element: str, numbers: Sequence[int]) -> Value:
        text = ", ".join(f"{element} {_literal(element, number)}" for number in numbers)
        return Value(self, Type(element, len(numbers)), f"<{text}>")

    def stack(self, length: int) -> Value:
        """An `alloca` of `length` bytes in the entry block."""
        name = self._name("%s")
        self._entry.append(f"{name} = alloca i8, i64 {length}, align 64")
        return Value(self, PTR, name)

    def call(self, returns: Type, name: str, *arguments: Value) -> Value:
        """Call a function of the module, or else declare it as an intrinsic or a C function."""
        types = ", ".join(str(argument.type) for argument in arguments)
        self.module.declare(name, f"declare {returns} @{name}({types})")
        text = f"call {returns} @{name}({', '.join(map(str, arguments))})"
        if returns != VOID:
            return self.emit(returns, text)
        self.line(text)
        return Value(self, VOID, "")

    def interleaved(self, parts: Sequence[Callable[[], T]]) -> list[T]:
        """Emit independent `parts` round-robin, one instruction at a time. The out-of-order window
        is limited, so this helps the processor to overlap their latencies."""
        start, block, results, streams = len(self._lines), self._block, [], []
        for part in parts:
            before = len(self._lines)
            results.append(part())
            streams.append(self._lines[before:])
        if self._block == block:  # branches must stay in order
            self._lines[start:] = filter(None, itertools.chain(*itertools.zip_longest(*streams)))
        return results

    def _begin(self, block: str) -> None:
        self._block = block
        self.line(f"{block}:")

    @contextmanager
    def repeat(self, carried: Sequence[Value] = ()) -> Iterator[tuple[list[Value], list[Value]]]:
        """A do-while loop that yields two lists. Replace the values in the first with the next
        iteration's, and append the condition for continuing to the second."""
        before, head, after = self._block, self._name("loop"), self._name("done")
        self.line(f"br label %{head}")
        self._begin(head)
        first = len(self._lines)
        phis = [self.emit(v.type, f"phi {v.type} [{v.text}, %{before}]") for v in carried]
        again: list[Value] = []
        yield phis, again
        for offset, value in enumerate(phis):
            self._lines[first + offset] += f", [{value.text}, %{self._block}]"
        self.line(f"br {again[0]}, label %{head}, label %{after}")
        self._begin(after)

    @contextmanager
    def loop(
        self, stop: Integer, carried: Sequence[Value] = (), start: Integer = 0, step: Integer = 1
    ) -> Iterator[Loop]:
        """Count from `start` to below `stop`. The body runs at least once."""
        if isinstance(start, int) and isinstance(step, int) and stop in range(start + step + 1):
            yield Loop(start, list(carried))
            return
        with self.repeat([self.long(start), *carried]) as (values, again):
            loop = Loop(values[0], values[1:])
            yield loop
            values[:] = [values[0].binary("add nuw nsw", step), *loop.carried]
            again.append(values[0] < stop)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, after = self._name("then"), self._name("after")
        self.line(f"br {condition}, label %{then}, label %{after}")
        self._begin(then)
        yield
        self.line(f"br label %{after}")
        self._begin(after)

    def text(self) -> str:
        lines = [*self._entry, *self._lines, *(["ret void"] if self.returns == VOID else [])]
        body = "\n".join(lines)
        return f"({', '.join(map(str, self._parameters))}) #0 {{\nentry:\n{body}\n}}"
