"""Symbolic tensors: the nodes of the graph, with their arithmetic and indexing."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeAlias

import numpy as np
from typing_extensions import TypeVar

from minidx.compiler.graph import opset
from minidx.compiler.graph.opset import FunctionName, IndexMap, Op
from minidx.compiler.graph.origins import NOWHERE, here, within
from minidx.compiler.precision import DType
from minidx.errors import ConfigError, ShapeError
from minidx.shapes import AnyShape, Array, Shape, broadcast_shapes, only_shapes
from minidx.shapes.nested import Nested

Operand: TypeAlias = "Tensor | float | Array"
_Key: TypeAlias = int | slice | EllipsisType | None

# In an alias, `Any` doesn't make mypy take a call of overloads for ambiguous.
_Unstated: TypeAlias = Any
S_co = TypeVar("S_co", bound=AnyShape, default=_Unstated, covariant=True)

KEPT_TENSOR = (
    "a tensor was kept from another trace, and has no value here; return it from that compiled "
    "function, and pass the array as an argument"
)


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Tensor(Generic[S_co]):
    """A symbolic array, which layers, losses, optimizers and compiled functions compute with.

    A tensor holds no numbers. Each operation on it adds a node to the graph that is compiled
    later. Use the functions in `minidx.ops` instead of NumPy's, and `ops.where` instead of `if`.

    The operators `+ - * / ** @`, `abs`, and indexing with integers, slices, `...` and `None` work
    as in NumPy. The right operand of `@` is a vector or a matrix. `<`, `<=`, `>` and `>=` return
    1.0 or 0.0 for each element. `&`, `|` and `~` combine such masks. `==` compares two tensors by
    identity, so use `ops.equal`. The other operand may be a number or a NumPy array.

    In an annotation, `Tensor[tuple[T, N]]` states the shape, which the mypy plugin checks.

    Attributes:
        shape: The shape of one sample. It has no batch axis.
        batched: Whether each row of the batch has its own value. Parameters and constants are not
            batched: all rows share them.
        dtype: `"float"`, which has the model's precision, or `"int32"`, as labels and indices have.
            Arithmetic converts integers to floats.
    """

    op: Op
    inputs: tuple[Tensor, ...]
    shape: Shape
    batched: bool
    dtype: DType = "float"
    # Marks the trace whose arguments or state it was computed from.
    _trace: object = None
    # What a derivative was taken of. It counts as computed from that, even if it is a constant.
    _basis: Tensor | None = None

    __array_ufunc__ = None

    def __post_init__(self) -> None:
        # NumPy integers would overflow, and the code generators need Python ints.
        if not only_shapes.get():
            object.__setattr__(self, "shape", tuple(map(operator.index, self.shape)))
        for operand in self.inputs:
            if operand._trace is not None and operand._trace is not self._trace:
                if self._trace is not None:
                    raise ConfigError(KEPT_TENSOR)
                object.__setattr__(self, "_trace", operand._trace)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, batched={self.batched})"

    def __bool__(self) -> NoReturn:
        raise ConfigError(
            "a tensor has no value while it is traced, so Python can't test it; use "
            "ops.where(condition, a, b), not `if`"
        )

    if not TYPE_CHECKING:  # so that type checkers report these conversions too

        def __float__(self):
            raise ConfigError(
                "a tensor has no value while it is traced, so it can't be a Python number; use "
                "minidx.ops in place of math, and close over a size or a count in place of "
                "passing it"
            )

        __index__ = __float__

        def __setitem__(self, key, value):
            raise ConfigError("a tensor can't be changed; compute a new one, as with ops.where")

    def __eq__(self, other: object) -> bool:
        if self is not other and isinstance(other, numbers.Number | np.ndarray):
            raise ConfigError(
                "== can't compare a tensor's values; use ops.equal. To choose with `if`, pass a "
                "compiled function a bool or a string"
            )
        return self is other

    __hash__ = object.__hash__

    def __array_function__(self, function: Callable[..., object], *_: object) -> NoReturn:
        # NumPy would treat the tensor as a list, and build a graph for each element.
        raise ConfigError(f"numpy.{function.__name__} doesn't apply to a tensor; use minidx.ops")

    def __add__(self, other: Operand) -> Tensor:
        return apply("add", self, other)

    def __radd__(self, other: float | Array) -> Tensor:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return apply("sub", self, other)

    def __rsub__(self, other: float | Array) -> Tensor:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        if not isinstance(other, Tensor) and getattr(other, "__array_ufunc__", 0) is None:
            return NotImplemented  # NumPy's sign for an operand that multiplies itself: a container
        return as_float(self) if _is_one(other) else apply("mul", self, other)

    def __rmul__(self, other: float | Array) -> Tensor:
        return self * other

    def __truediv__(self, other: Operand) -> Tensor:
        return as_float(self) if _is_one(other) else apply("div", self, other)

    def __rtruediv__(self, other: float | Array) -> Tensor:
        return apply("div", other, self)

    def __neg__(self) -> Tensor:
        return apply("neg", self)

    def __abs__(self) -> Tensor:
        return apply("abs", self)

    def __rpow__(self, base: float | Array) -> Tensor:
        return apply("pow", base, self)

    def __pow__(self, exponent: Operand) -> Tensor:
        if not isinstance(exponent, numbers.Real) or not float(exponent).is_integer():
            return apply("pow", self, exponent)
        if exponent < 0:
            return 1 / self**-exponent
        if exponent < 2:
            return self if exponent else broadcast(constant(1), self.shape, self.batched)
        root = self ** (exponent // 2)
        return root * root * self if exponent % 2 else root * root

    # mypy doesn't know that an array defers to a tensor, as `__array_ufunc__` tells it to.
    def __lt__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return apply("less_equal", other, self)

    def __and__(self, other: Operand) -> Tensor:
        return ~(~self + ~as_float(other))

    def __or__(self, other: Operand) -> Tensor:
        return ~(~self * ~as_float(other))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Tensor:
        return apply("equal", self, 0)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return transpose(self, range(len(self.shape))[::-1])

    def __rmatmul__(self, other: Array) -> Tensor:
        return as_float(other) @ self

    def __matmul__(self, other: Tensor | Array) -> Tensor:
        other = as_float(other)
        if not self.shape or len(other.shape) not in (1, 2):
            raise ShapeError(f"can't multiply {self.shape} @ {other.shape}; see ops.einsum")
        leading, column = letters(len(self.shape) - 1), "J" * (len(other.shape) - 1)
        return contract(self, other, leading + "K", "K" + column, leading + column)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.shape:
            raise ShapeError("can't iterate over a tensor of shape (); shapes have no batch axis")
        return (self[k] for k in range(self.shape[0]))

    def __getitem__(self, key: _Key | tuple[_Key, ...]) -> Tensor:
        starts: list[int] = []
        shape: list[int] = []
        steps, new_axes = [], []
        for part in _expand_key(key, self.shape):
            if part is None:
                new_axes.append(len(shape))
                continue
            size = self.shape[axis := len(starts)]
            start, step, count = _span(part, size) if isinstance(part, slice) else (part, 0, 1)
            if count < 1 or not (step or -size <= start < size):
                raise ShapeError(f"{part} selects nothing on axis {axis} of shape {self.shape}")
            starts.append(_whole(start + size if start < 0 else start))
            if step:
                steps.append((axis, step))
                shape.append(count)
        selected = view(self, IndexMap(tuple(starts), tuple(steps)), tuple(shape))
        for axis in reversed(new_axes):
            shape.insert(axis, 1)
        return reshape(selected, tuple(shape))


def _whole(n: int) -> int:
    return n if only_shapes.get() else operator.index(n)


def _span(part: slice, size: int) -> tuple[int, int, int]:
    """The first index, the step and the count, as `range(size)[part]` has them."""
    if not (step := 1 if part.step is None else _whole(part.step)):
        raise ShapeError("a slice's step can't be 0")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def end(index: int | None, default: int) -> int:
        if index is None:
            return default
        return max(index + size, low) if (index := _whole(index)) < 0 else min(index, high)

    if step > 0:
        return (start := end(part.start, low)), step, (end(part.stop, high) - start - 1) // step + 1
    return (start := end(part.start, high)), step, (start - end(part.stop, low) - 1) // -step + 1


def _expand_key(key: _Key | tuple[_Key, ...], shape: Shape) -> list[Any]:
    parts: list[Any] = list(key) if isinstance(key, tuple) else [key]
    for part in parts:
        if not isinstance(part, _Key | numbers.Integral):
            raise ShapeError(
                f"a tensor's index must be an integer, a slice, ... or None, not "
                f"{type(part).__name__}; use ops.take to select by a list or a tensor"
            )
    if not any(part is ... for part in parts):
        parts.append(...)
    missing = len(shape) - sum(part is not None for part in parts) + 1
    if missing < 0:
        raise ShapeError(f"too many indices for shape {shape}; don't index the batch axis")
    gap = [part is ... for part in parts].index(True)
    return [*parts[:gap], *[slice(None)] * missing, *parts[gap + 1 :]]


def _is_one(value: Operand) -> bool:
    return type(value) in (int, float) and value == 1


def letters(count: int) -> str:
    """Einsum letters for `count` leading axes. I, J, K and O are reserved for the caller."""
    return "abcdefghijklmnopqrstuvwxyzABCDEFGHLMNPQRSTUVWXYZ"[:count]


def constant(value: float, *, dtype: DType = "float") -> Tensor:
    return Tensor(opset.Constant(float(value) if dtype == "float" else value), (), (), False, dtype)


def array_constant(values: object) -> Tensor:
    try:
        array = np.asarray(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise ConfigError(f"a constant is a number or an array of them, not {values!r}") from error
    if not array.size:
        raise ShapeError("a constant needs at least one element")
    if not array.ndim:
        return constant(float(array))
    return Tensor(opset.ConstantArray(tuple(array.ravel().tolist())), (), array.shape, False)


def as_tensor(value: Operand) -> Tensor:
    return value if isinstance(value, Tensor) else as_float(value)


def as_float(value: Operand) -> Tensor:
    if isinstance(value, Tensor):
        return elementwise("to_float", value) if value.dtype == "int32" else value
    if isinstance(value, np.ndarray):
        return array_constant(value)
    if isinstance(value, bool):
        raise ConfigError(
            "ops take no True or False; == on tensors returns a bool, so use ops.equal instead"
        )
    if not isinstance(value, numbers.Real):
        raise ConfigError(
            f"ops take tensors, arrays and numbers, not {type(value).__name__}; see ops.constant"
        )
    return constant(value)


def stored_type(x: Tensor) -> DType:
    """What padding and scans keep `x` as."""
    return "float" if x.dtype == "int32" else x.dtype


def name_of(node: Tensor) -> str:
    """The op, as its user knows it."""
    match node.op:
        case opset.Elementwise(name) | opset.Reduce(name):
            return name
        case opset.Contract():
            return "a matrix product"
    return type(node.op).__name__.lower()


def differentiating(node: Tensor) -> within:
    """New nodes in this block are part of the derivative of `node`."""
    origin = getattr(node.op, "origin", NOWHERE)
    return within(**origin._replace(derivative_of=origin.derivative_of or name_of(node))._asdict())


def elementwise(function: FunctionName, *operands: Tensor, dtype: DType = "float") -> Tensor:
    shapes = [operand.shape for operand in operands]
    if (shape := shapes[0] if len(set(shapes)) == 1 else broadcast_shapes(*shapes)) is None:
        raise ShapeError(f"{function} can't combine the shapes {' and '.join(map(str, shapes))}")
    batched = any(operand.batched for operand in operands)
    return Tensor(opset.Elementwise(function, origin=here()), operands, shape, batched, dtype)


def apply(function: FunctionName, *operands: Operand) -> Tensor:
    """An elementwise function, with its operands converted to float tensors."""
    return elementwise(function, *map(as_float, operands))


def broadcast(x: Tensor, shape: Shape, batched: bool) -> Tensor:
    if (x.shape, x.batched) == (shape, batched):
        return x
    return Tensor(opset.Elementwise("copy"), (x,), shape, batched, x.dtype)


def copied(x: Tensor) -> Tensor:
    """A node of its own, by which a derivative doesn't follow the other uses of `x`."""
    return Tensor(opset.Elementwise("copy"), (x,), x.shape, x.batched, x.dtype)


def view(x: Tensor, mapping: IndexMap, shape: Shape) -> Tensor:
    steps = tuple((int(axis), _whole(step)) for axis, step in mapping.steps)
    return Tensor(opset.View(IndexMap(mapping.starts, steps)), (x,), shape, x.batched, x.dtype)


def transposition(node: Tensor) -> list[int] | None:
    """The order of the operand's axes, if `node` is a view that only reorders them."""
    if not isinstance(node.op, opset.View):
        return None
    steps, source = node.op.mapping.steps, node.inputs[0].shape
    order = [axis for axis, _ in steps]
    is_whole = sorted(steps) == [(axis, 1) for axis in range(len(source))]
    return order if is_whole and node.shape == tuple(source[axis] for axis in order) else None


def reshape(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else Tensor(opset.Reshape(), (x,), shape, x.batched, x.dtype)


def sum_axes(x: Tensor, axes: Sequence[int], *, over_batch: bool = False) -> Tensor:
    x = as_float(x)
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    if not over_batch and all(x.shape[axis] == 1 for axis in axes):
        return reshape(x, shape)
    op = opset.Reduce("sum", tuple(axes), origin=here())
    return Tensor(op, (x,), shape, x.batched and not over_batch)


def max_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return Tensor(opset.Reduce("max", tuple(axes)), (as_float(x),), shape, x.batched)


def keep_axes(reduced: Tensor, original: Shape, axes: Sequence[int]) -> Tensor:
    """Put the axes that a reduction dropped back, with size 1."""
    return reshape(reduced, tuple(1 if axis in axes else n for axis, n in enumerate(original)))


def contract(
    a: Tensor, b: Tensor, left: str, right: str, result: str, *, over_batch: bool = False
) -> Tensor:
    sizes: dict[str, int] = {}
    for letter, size in zip(left + right, a.shape + b.shape, strict=True):
        if sizes.setdefault(letter, size) != size:
            raise ShapeError(
                f"can't multiply shapes {a.shape} and {b.shape}: {sizes[letter]} is not {size}"
            )
    shape = tuple(sizes[letter] for letter in result)
    batched = (a.batched or b.batched) and not over_batch
    op = opset.Contract(left, right, result, origin=here())
    return Tensor(op, (as_float(a), as_float(b)), shape, batched)


def zeros(shape: Shape, batched: bool = False) -> Tensor:
    return broadcast(constant(0), shape, batched)


def is_zeros(x: Tensor) -> bool:
    return is_zeros(*x.inputs) if x.op == opset.Elementwise("copy") else x.op == opset.Constant(0.0)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    shape = (*before, sum(x.shape[axis] for x in parts), *after)
    batched = any(x.batched for x in parts)
    inputs = tuple(broadcast(as_float(x), x.shape, batched) for x in parts)
    return (
        Tensor(opset.Concat(axis), inputs, shape, batched, inputs[0].dtype)
        if parts[1:]
        else inputs[0]
    )


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concat([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def pad(x: Tensor, before: Shape, after: Shape, fill: float = 0.0) -> Tensor:
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    op = opset.Pad(before, fill)
    return x if shape == x.shape else Tensor(op, (x,), shape, x.batched, stored_type(x))


def padding_of(node: Tensor) -> tuple[Shape, Shape]:
    """What a `Pad` adds before and after each axis."""
    assert isinstance(node.op, opset.Pad)
    sizes = zip(node.shape, node.inputs[0].shape, node.op.starts, strict=True)
    return node.op.starts, tuple(whole - inner - before for whole, inner, before in sizes)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    mapping = IndexMap((0,) * len(order), tuple((axis, 1) for axis in order))
    return view(x, mapping, tuple(x.shape[axis] for axis in order))


def slab(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """The slice `start:stop` along one axis."""
    is_whole = (start, stop) == (0, x.shape[axis])
    return x if is_whole else x[*[slice(None)] * axis, start:stop]


def to_index(x: Tensor) -> Tensor:
    return elementwise("to_index", x, dtype="int32")


def position(shape: Shape, *, batched: bool = False) -> Tensor:
    return Tensor(opset.Position(), (), shape, batched, dtype="int32")


Value: TypeAlias = Nested[Tensor]
"""What passes between layers: a tensor, or a tuple of values."""
