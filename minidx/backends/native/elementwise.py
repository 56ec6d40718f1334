"""Straight-line code on vectors: each elementwise function, and a kernel's instructions."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable

from minidx.backends.native import vector_math
from minidx.backends.native.builder import Type, Value
from minidx.graph.opset import Function
from minidx.loops import ir


def maximum(a: Value, b: Value) -> Value:
    return a.where(a.compare("uno", a), b.at_least(a))


_FUNCTIONS: dict[Function, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "maximum": maximum,
    "relu": lambda x: x.at_least(0),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": vector_math.exp,
    "expm1": vector_math.expm1,
    "log": vector_math.log,
    "log1p": vector_math.log1p,
    "tanh": vector_math.tanh,
    "sigmoid": vector_math.sigmoid,
    "sin": vector_math.sin,
    "cos": vector_math.cos,
    "erf": vector_math.erf,
    "round_bfloat16": vector_math.round_bfloat16,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "xor": operator.xor,
    "shift_right": operator.rshift,
}

# In units of a simple instruction, which issue two a cycle.
_COSTS: dict[str, int] = {"div": 8, "sqrt": 10, "maximum": 3} | dict.fromkeys(
    ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos", "erf"), 20
)


def cost(code: ir.Code) -> int:
    return sum(_COSTS.get(step.function, 1) for step in code if isinstance(step, ir.Apply))


class Evaluator:
    """Emits `code` on vectors of type `real`. `outputs` are the places that are used afterwards."""

    def __init__(self, code: ir.Code, real: Type, outputs: Iterable[int]) -> None:
        self._code, self._real = code, real
        applied = (step for step in code if isinstance(step, ir.Apply))
        self._uses = Counter([*outputs, *(k for step in applied for k in step.operands)])

    def number(self, value: Value) -> Value:
        """Comparisons stay masks until something needs their 1.0 or 0.0."""
        if value.type.element != "i1":
            return value
        return value.function.constant(self._real, 1).where(value, 0)

    def values(self, leaf: Callable[[ir.Instruction], Value]) -> list[Value]:
        values: list[Value] = []
        for place, step in enumerate(self._code):
            if not isinstance(step, ir.Apply):
                values.append(leaf(step))
                continue
            first, *rest = (values[k] for k in step.operands)
            if step.function == "where":
                mask = first if first.type.element == "i1" else first.compare("une", 0)
                values.append(self.number(rest[0]).where(mask, self.number(rest[1])))
            else:
                values.append(self._apply(place, step, *map(self.number, (first, *rest))))
        return values

    def _apply(self, place: int, step: ir.Apply, x: Value, *others: Value) -> Value:
        if step.function == "to_float":
            return x.cast("sitofp", self._real)
        if step.function == "to_index":
            return x.cast("fptosi", self._real.of("i32"))
        # A product may fuse into a sum only if nothing else sees it, rounded another way.
        may_fuse = step.function in ("add", "sub") or (step.function, self._uses[place]) == (
            "mul",
            1,
        )
        if may_fuse and x.type.is_float:
            return x.binary(f"f{step.function} contract", others[0])
        return _FUNCTIONS[step.function](x, *others)
