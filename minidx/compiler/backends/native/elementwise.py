"""Straight-line code on vectors: each elementwise function, and a kernel's instructions."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from minidx.compiler.backends.native import bfloat16, vector_math
from minidx.compiler.backends.native.builder import Type, Value
from minidx.compiler.loops import ir


def _maximum(a: Value, b: Value) -> Value:
    return a.where(a.compare("uno", a), b.at_least(a))


FUNCTIONS: dict[ir.Function, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "maximum": _maximum,
    "relu": lambda x: x.at_least(0),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "pow": vector_math.power,
    "round": vector_math.rint,
    "exp": vector_math.exp,
    "expm1": vector_math.expm1,
    "log": vector_math.log,
    "log1p": vector_math.log1p,
    "tanh": vector_math.tanh,
    "sigmoid": vector_math.sigmoid,
    "sin": lambda x: vector_math.sin_or_cos(x, "sin"),
    "cos": lambda x: vector_math.sin_or_cos(x, "cos"),
    "atan": vector_math.atan,
    "erf": vector_math.erf,
    "round_bfloat16": vector_math.round_bfloat16,
    "pair": bfloat16.pair,
    "pair_rows": bfloat16.pair_lanes,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "xor": operator.xor,
    "shift_right": operator.rshift,
}

# In simple instructions, of which two issue in each cycle.
_COSTS: dict[str, int] = {
    "div": 8,
    "sqrt": 10,
    "maximum": 3,
    "round": 6,
    "pow": 60,
} | dict.fromkeys(
    ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos", "atan", "erf"), 20
)


def cost(code: ir.Code) -> int:
    return sum(_COSTS.get(step.function, 1) for step in code if isinstance(step, ir.Apply))


def _fused_products(code: ir.Code, outputs: Iterable[int]) -> set[int]:
    """The multiplications to contract into fused multiply-adds.

    LLVM would choose differently in each copy of a kernel, and a row's bits would then depend on
    its block. A product that is used twice is not fused, since it would be rounded in two ways.
    """
    applied = {place: step for place, step in enumerate(code) if isinstance(step, ir.Apply)}
    uses = Counter([*outputs, *(k for step in applied.values() for k in step.operands)])
    single = {k for k, step in applied.items() if step.function == "mul" and uses[k] == 1}
    sums = (s for s in applied.values() if s.function in ("add", "sub") and s.dtype == "float")
    return {max(found) for step in sums if (found := single.intersection(step.operands))}


class Evaluator:
    """Emits `code` on vectors of type `real`. `outputs` index its live-out instructions."""

    def __init__(self, code: ir.Code, real: Type, outputs: Sequence[int]) -> None:
        self._code, self._real, self._outputs = code, real, outputs
        self._fused = _fused_products(code, outputs)

    def _number(self, value: Value) -> Value:
        """Comparisons stay masks until something needs their 1.0 or 0.0."""
        if value.type.element != "i1":
            return value
        return value.function.constant(self._real, 1).where(value, 0)

    def outputs(self, leaf: Callable[[ir.Instruction], Value]) -> list[Value]:
        values: dict[int, Value] = {}
        factors: dict[int, list[Value]] = {}
        for place, step in enumerate(self._code):
            if not isinstance(step, ir.Apply):
                values[place] = leaf(step)
                continue
            operands = [values[k] for k in step.operands if k in values]
            if place in self._fused:
                factors[place] = [*map(self._number, operands)]
            elif len(operands) < len(step.operands):
                values[place] = _multiply_add(step, factors, self._number(operands[0]))
            else:
                values[place] = self._apply(step.function, *operands)
        return [self._number(values[place]) for place in self._outputs]

    def _apply(self, function: ir.Function, x: Value, *others: Value) -> Value:
        rest = [*map(self._number, others)]
        if function == "where":
            return rest[0].where(x if x.type.element == "i1" else x.compare("une", 0), rest[1])
        x = self._number(x)
        if function == "to_float":
            return x.cast("sitofp", self._real)
        if function == "to_index":
            return x.cast("fptosi", self._real.of("i32"))
        return FUNCTIONS[function](x, *rest)


def _multiply_add(step: ir.Apply, factors: Mapping[int, Sequence[Value]], other: Value) -> Value:
    left, right = step.operands
    if left in factors:
        a, b = factors[left]
        return a.times_plus(b, -other if step.function == "sub" else other)
    a, b = factors[right]
    return (-a if step.function == "sub" else a).times_plus(b, other)
