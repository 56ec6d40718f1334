"""Arithmetic, activations, comparisons, and conversions between types."""

import functools
import math
import operator as python
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from minidx import ops
from minidx.compiler.graph import opset
from minidx.compiler.graph.tensor import Tensor
from minidx.errors import ConfigError
from minidx.importing.graph import ELEMENT_TYPES
from minidx.importing.table import Context, Value, operator
from minidx.importing.unit_axes import with_rank, without_ones
from minidx.layers.activations import Mish
from minidx.layers.normalization import Dropout
from minidx.ops.elementwise import between, elu, gelu, leaky_relu

_BOOL = np.dtype(bool)


def elementwise(*names: str) -> Callable[[Callable[..., Tensor]], None]:
    """Lists a function, and applies it without the leading axes of size 1."""

    def listed(function: Callable[..., Tensor]) -> None:
        @operator(*names)
        @functools.wraps(function)
        def applied(*inputs: Any, **attributes: Any) -> Tensor:
            rank = max(len(x.shape) for x in inputs if isinstance(x, Tensor))
            bare = (without_ones(x) if isinstance(x, Tensor) else x for x in inputs)
            return with_rank(function(*bare, **attributes), rank)

    return listed


def _plain(name: str, f: Callable[..., Tensor], *, is_test: bool = False) -> None:
    @elementwise(name)
    def _(*inputs: Tensor, at: Context) -> Tensor:
        if is_test:
            at.gives = [_BOOL]
        return f(*inputs)


def _folding(f: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: functools.reduce(f, inputs)


def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return between(alpha * x + beta, 0, 1)


def _leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return leaky_relu(x, alpha)


def _elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return elu(x, alpha)


ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "Relu": ops.relu,
    "Tanh": ops.tanh,
    "Sigmoid": ops.sigmoid,
    "Softplus": ops.softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
}
WITH_ALPHA: dict[str, Callable[..., Tensor]] = {
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": _leaky_relu,
    "Elu": _elu,
}
_AS_IN_OPS = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Round Sign Sin Sinh"
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **ACTIVATIONS,
    **{name: getattr(ops, name.lower()) for name in (*_AS_IN_OPS.split(), "Sqrt", "Tan")},
    **{name: getattr(python, name.lower()) for name in ("Abs", "Add", "Mul", "Neg", "Sub")},
    "HardSwish": lambda x: x * _hard_sigmoid(x, alpha=1 / 6),
    "Max": _folding(ops.maximum),
    "Mean": lambda *inputs: _folding(python.add)(*inputs) / len(inputs),
    "Min": _folding(ops.minimum),
    "PRelu": leaky_relu,
    "Reciprocal": lambda x: 1 / x,
    "Sum": _folding(python.add),
}
_TESTS: dict[str, Callable[..., Tensor]] = {
    "And": python.and_,
    "Equal": ops.equal,
    "Greater": python.gt,
    "GreaterOrEqual": python.ge,
    "IsNaN": ops.isnan,
    "Less": python.lt,
    "LessOrEqual": python.le,
    "Not": python.invert,
    "Or": python.or_,
    "Xor": lambda a, b: ~ops.equal(a, b),
}
for _name, _f in (_FUNCTIONS | _TESTS).items():
    _plain(_name, _f, is_test=_name in _TESTS)
for _name, _f in WITH_ALPHA.items():
    elementwise(_name)(_f)


def truncated(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Rounded toward zero, if `dtype` is that of integers."""
    return x if dtype.kind == "f" else ops.where(x < 0, ops.ceil(x), ops.floor(x))


@elementwise("Div")
def _div(a: Tensor, b: Tensor, *, at: Context) -> Tensor:
    return truncated(a / b, at.gives[0])


@elementwise("Mod")
def _mod(a: Tensor, b: Tensor, *, fmod: Literal[0] = 0, at: Context) -> Tensor:
    if at.gives[0].kind == "f":
        raise ConfigError("minidx supports it only on integers")
    return a - b * ops.floor(a / b)


@elementwise("Pow")
def _pow(x: Tensor, exponent: Tensor, *, at: Context) -> Tensor:
    if isinstance(number := exponent.op, opset.Constant) and abs(number.value) <= 64:
        return truncated(x**number.value, at.gives[0])
    return truncated(x**exponent, at.gives[0])


@elementwise("Where")
def _where(condition: Tensor, a: Tensor, b: Tensor, *, at: Context) -> Tensor:
    at.gives = at.takes[1:2]
    return ops.where(condition, a, b)


@elementwise("Clip")
def _clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    match [bound if bound is None else bound.op for bound in (min, max)]:
        case opset.Constant(low), opset.Constant(high) if low <= high:
            return between(x, low, high)
    x = x if min is None else ops.maximum(x, min)
    return x if max is None else ops.minimum(x, max)


@elementwise("Celu")
def _celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.relu(x) + ops.minimum(alpha * ops.expm1(ops.minimum(x, 0) / alpha), 0)


@elementwise("Selu")
def _selu(
    x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return gamma * elu(x, alpha)


@elementwise("Mish")
def _mish(x: Tensor, *, at: Context) -> Tensor:
    return Mish().forward(x, at.scope)


@elementwise("Gelu")
def _gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    if approximate == "none":
        return gelu(x)
    return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@operator("Dropout", outputs=2)
def _dropout(
    x: Value,
    ratio: float | None = None,
    training_mode: int | None = 0,
    *,
    seed: int = 0,
    at: Context,
) -> list[Value]:
    ratio = 0.5 if ratio is None else ratio
    if training_mode and ratio:
        raise ConfigError("it is random at inference; export the model in evaluation mode")
    at.gives[1:] = [_BOOL]
    if not isinstance(x, Tensor) or not at.scope.training:
        return [x, ops.broadcast_to(1, x.shape)]
    factors = Dropout(ratio).forward(ops.broadcast_to(1, x.shape), at.scope)
    return [x * factors, factors > 0]


@operator("Identity")
def _identity(x: Value) -> Value:
    return x


def _as_type(x: Value, dtype: np.dtype[Any], at: Context) -> Value:
    source, at.gives = at.takes[0], [dtype]
    if not isinstance(x, Tensor) or dtype.kind == "f" or np.can_cast(source, dtype):
        return x
    if dtype == _BOOL:
        return ~ops.equal(x, 0)
    x = truncated(x, dtype) if source.kind == "f" else x
    if dtype.itemsize > 2:
        return x
    count = 256.0**dtype.itemsize
    return x - count * ops.floor((x - int(np.iinfo(dtype).min)) / count)


@operator("Cast")
def _cast(
    x: Value,
    *,
    to: Literal[1, 2, 3, 4, 5, 6, 7, 9, 11, 12, 13],
    saturate: int = 1,
    round_mode: str = "up",
    at: Context,
) -> Value:
    """The other attributes are only for 8-bit floats."""
    return _as_type(x, np.dtype(ELEMENT_TYPES[to]), at)


@operator("CastLike")
def _cast_like(x: Value, like: Value, *, saturate: int = 1, at: Context) -> Value:
    return _as_type(x, at.takes[1], at)


def _spread(values: Tensor | None, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, in a shape that broadcasts to that of `x`."""
    if values is None:
        return ops.constant(0)
    if math.prod(values.shape) == 1:
        return ops.reshape(values, ())
    if block_size:
        return ops.take(values, np.arange(x.shape[axis]) // block_size, axis)
    return ops.reshape(values, (-1, *[1] * (len(x.shape) - 1 - axis % len(x.shape))))


@operator("QuantizeLinear")
def _quantize(
    x: Tensor,
    step: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 2, 3, 4, 5] = 0,
    precision: Literal[0, 1] = 0,
    saturate: int = 1,
    at: Context,
) -> Tensor:
    """The gradient passes straight through the rounding, so that the net can be fine-tuned."""
    dtype = np.dtype(ELEMENT_TYPES[output_dtype or 2]) if zero_point is None else at.takes[2]
    at.gives, limits = [dtype], np.iinfo(dtype)
    step, zero = (_spread(values, x, axis, block_size) for values in (step, zero_point))
    steps = between(x / step, int(limits.min) - zero, int(limits.max) - zero)
    return steps + ops.stop_gradient(ops.round(steps) - steps) + zero


@operator("DequantizeLinear")
def _dequantize(
    x: Tensor,
    step: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 1] = 0,
    at: Context,
) -> Tensor:
    at.gives = at.takes[1:2]
    return (x - _spread(zero_point, x, axis, block_size)) * _spread(step, x, axis, block_size)
