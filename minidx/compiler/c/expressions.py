"""Elementwise functions and constants as expressions that are valid in C99, C++ and CUDA."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from minidx.compiler.loops.ir import Function
from minidx.compiler.precision import DType

# {a}, {b} and {c} are the operands, {A} is the first as the argument of a call, and {f} is the
# suffix of literals and library functions. `relu` and `maximum` pass NaN on, which fmax would not.
_OF_FLOATS: dict[Function, str] = {
    "copy": "{A}",
    "detach": "{A}",
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "mul": "{a} * {b}",
    "div": "{a} / {b}",
    "neg": "-{a}",
    "abs": "fabs{f}({A})",
    "maximum": "{a} < {b} || isnan({b}) ? {b} : {a}",
    "relu": "{a} < 0.0{f} ? 0.0{f} : {a}",
    "sqrt": "sqrt{f}({A})",
    "pow": "pow{f}({A}, {b})",
    "round": "rint{f}({A})",
    "exp": "exp{f}({A})",
    "expm1": "expm1{f}({A})",
    "log": "log{f}({A})",
    "log1p": "log1p{f}({A})",
    "tanh": "tanh{f}({A})",
    "sigmoid": "1.0{f} / (1.0{f} + exp{f}(-{a}))",
    "sin": "sin{f}({A})",
    "cos": "cos{f}({A})",
    "atan": "atan{f}({A})",
    "erf": "erf{f}({A})",
    "round_bfloat16": "round_bfloat16({A})",  # only CUDA needs it, and defines it
    "less": "{a} < {b} ? 1.0{f} : 0.0{f}",
    "less_equal": "{a} <= {b} ? 1.0{f} : 0.0{f}",
    "equal": "{a} == {b} ? 1.0{f} : 0.0{f}",
    "where": "{a} != 0.0{f} ? {b} : {c}",
    "to_float": "({type}){a}",
}

# Signed overflow is undefined, so wrapping arithmetic is unsigned.
_OF_INDICES: dict[Function, str] = {
    "copy": "{A}",
    "add": "(int32_t)((uint32_t){a} + (uint32_t){b})",
    "mul": "(int32_t)((uint32_t){a} * (uint32_t){b})",
    "xor": "{a} ^ {b}",
    "shift_right": "(int32_t)((uint32_t){a} >> {b})",
    "to_index": "(int32_t){a}",
}

COMPARISONS: dict[Function, str] = {"less": "<", "less_equal": "<=", "equal": "=="}
"""The operator of each comparison, for a writer that puts one straight into a condition."""

REPEATS_OPERANDS: set[Function] = {"maximum", "minimum", "relu"}
"""Their templates evaluate an operand twice, so it should be a variable."""

_BRACKETED = re.compile(r"\([^()\[\]]*\)|\[[^()\[\]]*\]")
_PRIMARY = re.compile(r"#?[\w.]*#*|[\d.]+e[+-]\d+f?")


def grouped(expression: str) -> str:
    """`expression`, in parentheses unless it is a name, a number, an element, a call or a cast."""
    outline, count = expression, 1
    while count:
        outline, count = _BRACKETED.subn("#", outline)
    return expression if _PRIMARY.fullmatch(outline) else f"({expression})"


def index_literal(value: int) -> str:
    """An int32 literal. C has none for INT32_MIN."""
    return "(-2147483647 - 1)" if value == -(2**31) else str(value)


@dataclass(frozen=True)
class CExpressions:
    """Writes expressions for one float type.

    The text needs <math.h> and <stdint.h>, or their equivalents. `own` overrides default templates.
    """

    type: Literal["float", "double"]
    own: Mapping[Function, str] = field(default_factory=dict)

    @property
    def suffix(self) -> str:
        return "f" if self.type == "float" else ""

    def name_of(self, dtype: DType) -> str:
        return self.type if dtype == "float" else f"{dtype.replace('q', 'int')}_t"

    def literal(self, value: float) -> str:
        """The shortest text that reads back as `value` rounded to the type, -0.0 included."""
        with np.errstate(over="ignore"):
            rounded = np.float32(value) if self.type == "float" else np.float64(value)
        if math.isnan(rounded):
            return "NAN"
        if math.isinf(rounded):
            return "INFINITY" if rounded > 0 else "-INFINITY"
        # Unlike str(), these don't depend on the caller's print options.
        if rounded == 0 or 1e-4 <= abs(float(rounded)) < 1e7:
            return np.format_float_positional(rounded, trim="0") + self.suffix
        return np.format_float_scientific(rounded, trim="-") + self.suffix

    def apply(self, function: Function, operands: Sequence[str], dtype: DType = "float") -> str:
        """`function` of any expressions. `dtype` is the result's."""
        templates = _OF_FLOATS if dtype == "float" else _OF_INDICES
        template = self.own.get(function) or templates[function]
        named = dict(zip("abc", map(grouped, operands), strict=False))
        return template.format(**named, A=operands[0], f=self.suffix, type=self.type)
