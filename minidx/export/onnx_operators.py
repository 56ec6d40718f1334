"""Each op of a frozen graph as ONNX operators. Every batched value gains a first axis."""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from minidx import ops
from minidx.compiler.graph import opset
from minidx.compiler.graph.opset import FunctionName
from minidx.compiler.graph.tensor import Operand, Tensor, padding_of
from minidx.export import patterns
from minidx.export.graph import FLOAT, ExportGraph, size
from minidx.ops.elementwise import between
from minidx.shapes import Array, Shape
from minidx.shapes.strides import dense_strides

OPSET = 17

_FLOAT_CODE, _INT32_CODE, _INT64_CODE = 1, 6, 7  # in TensorProto


@dataclass(frozen=True, eq=False)
class Initializer:
    """An array that the graph does not hold in this form."""

    name: str
    array: Array


class Call:
    """One use of an operator. `None` leaves an optional input out."""

    def __init__(self, operator: str, *inputs: Value | None, **attributes: object) -> None:
        self.operator, self.inputs, self.attributes = operator, inputs, attributes


@dataclass(frozen=True)
class Output:
    """One of the `count` outputs of a call."""

    call: Call
    number: int
    count: int


@dataclass(frozen=True)
class Subgraph:
    """An attribute. It may also read the values around it."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


Value: TypeAlias = Tensor | Initializer | Call | Output

_COMPARISONS: dict[FunctionName | None, str] = {
    "less": "Less",
    "less_equal": "LessOrEqual",
    "equal": "Equal",
}


def _elu(x: Tensor, alpha: Operand = 1) -> Tensor:
    return ops.where(x > 0, x, ops.expm1(ops.where(x > 0, 0, x)) * alpha)


# Each formula, the operator that computes it, and the attributes that its scalars become.
_ACTIVATIONS: list[tuple[Callable[..., Tensor], str, tuple[str, ...]]] = [
    (ops.softplus, "Softplus", ()),
    (lambda x, slope: ops.where(x > 0, x, x * slope), "LeakyRelu", ("alpha",)),
    (_elu, "Elu", ()),
    (_elu, "Elu", ("alpha",)),
]


def int64s(name: str, numbers: Iterable[int]) -> Initializer:
    return Initializer(name, np.array(list(numbers), np.int64))


def _number(value: float) -> Initializer:
    return Initializer("number", np.array(value, FLOAT))


def reshaped(x: Value, shape: Shape) -> Call:
    return Call("Reshape", x, int64s("shape", (0, *shape)))  # 0 keeps the batch axis as it is


def _aligned(node: Tensor) -> list[Value]:
    """The operands, with the batch axis of each where broadcasting needs it."""
    rank = len(node.shape)
    return [
        reshaped(x, (1,) * (rank - len(x.shape)) + x.shape)
        if x.batched and len(x.shape) < rank
        else x
        for x in node.inputs
    ]


def _expm1(x: Value) -> Call:
    """tanh(x / 2) (exp(x) + 1), which keeps its digits near 0."""
    half = Call("Tanh", Call("Mul", x, _number(0.5)))
    return Call("Mul", half, Call("Add", Call("Exp", x), _number(1)))


def _log1p(x: Value) -> Call:
    """Near 0, this corrects for the rounding error of 1 + x."""
    rounded = Call("Add", x, _number(1))
    plain, excess = Call("Log", rounded), Call("Sub", Call("Sub", rounded, _number(1)), x)
    corrected = Call("Sub", plain, Call("Div", excess, rounded))
    return Call("Where", Call("Less", Call("Abs", x), _number(0.5)), corrected, plain)


def _flat_indices(mapping: opset.IndexMap, view: Shape, source: Shape) -> Array:
    """The index in the flattened source of each element of a view."""
    offset, strides = mapping.locate(dense_strides(source))
    return np.asarray(offset + np.tensordot(strides, np.indices(view), 1), np.int64)


def _fold(node: Tensor, mapping: opset.IndexMap) -> Value:
    """Each element gathers and sums the values that map to it, padded with an appended zero."""
    (x,) = node.inputs
    places = _flat_indices(mapping, x.shape, node.shape).ravel()
    order, counts = places.argsort(kind="stable"), np.bincount(places, minlength=size(node))
    sources = np.full((size(node), counts.max()), size(x))
    sources[np.arange(counts.max()) < counts[:, None]] = order
    padded = Call("Pad", reshaped(x, (size(x),)), int64s("pads", (0, 0, 0, 1)))
    listed = Initializer("places", sources.reshape(*node.shape, -1))
    return _sum(Call("Gather", padded, listed, axis=1), [len(node.shape)])


def _view(node: Tensor, mapping: opset.IndexMap) -> Value:
    (source,) = node.inputs
    kept = [axis for axis, _ in mapping.steps]
    if len(set(kept)) < len(kept):
        places = Initializer("places", _flat_indices(mapping, node.shape, source.shape))
        return Call("Gather", reshaped(source, (size(source),)), places, axis=1)
    counts, steps = [1] * len(source.shape), [1] * len(source.shape)
    for (axis, step), count in zip(mapping.steps, node.shape, strict=True):
        counts[axis], steps[axis] = count, step
    value: Value = source
    if tuple(counts) != source.shape or min(steps, default=1) < 0:
        ends = np.add(mapping.starts, np.multiply(counts, steps))
        # A negative end counts from the back, so one before the first element needs to be far out.
        ends = np.where(ends < 0, np.iinfo(np.int32).min, ends)
        bounds = {"starts": mapping.starts, "ends": ends, "axes": range(1, len(steps) + 1)}
        value = Call("Slice", value, *map(int64s, [*bounds, "steps"], [*bounds.values(), steps]))
    if len(kept) < len(counts):
        value = reshaped(value, tuple(counts[axis] for axis in sorted(kept)))
    if kept != sorted(kept):
        value = Call("Transpose", value, perm=[0, *(sorted(kept).index(a) + 1 for a in kept)])
    return value


def _as_int64(indices: Tensor, *units: int) -> Call:
    return Call("Cast", reshaped(indices, (*indices.shape, *units)), to=_INT64_CODE)


def _gather(node: Tensor) -> Call:
    """From each row's own matrix. An index of -1 reads the last row, so that is one of zeros."""
    matrix, indices = node.inputs
    rows = Call(
        "Pad", Call("Transpose", matrix, perm=[0, 2, 1]), int64s("pads", (0, 0, 0, 0, 1, 0))
    )
    return _sum(Call("GatherND", rows, _as_int64(indices, 1), batch_dims=1), [len(node.shape) - 1])


def _scatter(node: Tensor) -> Call:
    """An index of -1 adds to a spare last row."""
    (values, indices), (width, columns) = node.inputs, node.shape
    spread = int64s("shape", (1, *indices.shape, width))
    places, terms = (
        reshaped(Call("Expand", x, spread), (size(indices), width))
        for x in (_as_int64(indices, 1), reshaped(values, (*indices.shape[:-1], 1, width)))
    )
    shape = Call(
        "Concat", Call("Shape", values, end=1), int64s("shape", (columns + 1, width)), axis=0
    )
    sums = Call(
        "ScatterElements", Call("ConstantOfShape", shape), places, terms, axis=1, reduction="add"
    )
    kept = Call("Slice", sums, int64s("starts", [0]), int64s("ends", [-1]), int64s("axes", [1]))
    return Call("Transpose", kept, perm=[0, 2, 1])


def _einsum(node: Tensor, op: opset.Contract) -> Call:
    rows, free = string.ascii_letters[0], string.ascii_letters[1:]
    letters = dict(zip(dict.fromkeys(op.left + op.right), free, strict=False))
    left, right, result = (
        rows * x.batched + "".join(letters[letter] for letter in term)
        for x, term in zip((*node.inputs, node), (op.left, op.right, op.result), strict=True)
    )
    return Call("Einsum", *node.inputs, equation=f"{left},{right}->{result}")


def _windowed(operator: str, windows: patterns.Windows, *operands: Value, **options: int) -> Call:
    source, (kernel, stride, before, after, dilation) = windows
    geometry = {"kernel_shape": kernel, "strides": stride, "pads": before + after}
    geometry |= {"dilations": dilation} if max(dilation) > 1 else {}
    return Call(operator, source, *operands, **geometry, **options)


def _pooled(reduced: Tensor, axes: Shape, fill: float) -> patterns.Windows | None:
    """The windows, if `axes` are their kernel's and ONNX's pools take them."""
    windows, rank = patterns.as_windows(reduced, fill), len(axes)
    if windows is None or axes != tuple(range(rank + 1, len(reduced.shape))) or rank > 3:
        return None
    kernel, _, before, after, dilation = windows.window
    fits = max(dilation) == 1 and all(map(int.__lt__, before + after, kernel * 2))
    return windows if fits else None


def _batched(axes: Sequence[int]) -> list[int]:
    return [axis + 1 for axis in axes]


def _sum(x: Value, axes: Sequence[int]) -> Call:
    return Call("ReduceSum", x, int64s("axes", _batched(axes)), keepdims=0)


@dataclass(frozen=True)
class Translator:
    net: ExportGraph

    def __call__(self, node: Tensor) -> Value:
        """A batched node, from earlier nodes. The largest piece that has an operator goes first."""
        return self._activation(node) or self._biased(node) or self._mean(node) or self._op(node)

    def _activation(self, node: Tensor) -> Call | None:
        if patterns.function_of(node) not in ("add", "sub", "div", "where"):
            return None
        for formula, operator, names in _ACTIVATIONS:
            if found := patterns.match(formula, node, len(names)):
                scalars = (float(self.net.constants.of(scalar)) for scalar in found[1:])
                return Call(operator, found[0], **dict(zip(names, scalars, strict=True)))
        if found := patterns.match(between, node, 2):
            low, high = map(self.net.constants.of, found[1:])
            return Call("Clip", *found) if low <= high else None
        for formula, operator in ((ops.softmax, "Softmax"), (ops.log_softmax, "LogSoftmax")):
            if node.shape and (found := patterns.match(formula, node)):
                return Call(operator, *found, axis=-1)
        return None

    def _biased(self, node: Tensor) -> Call | None:
        if patterns.function_of(node) != "add":
            return None
        product, bias = node.inputs
        channels = product.shape[:1] + (1,) * (len(product.shape) - 1)
        if bias.batched or not channels or bias.shape != channels:
            return None
        if windows := patterns.as_convolution(product):
            flat = Initializer(self.net.constants.name(bias), self.net.constants.of(bias).ravel())
            return _windowed("Conv", windows, product.inputs[1], flat)
        if len(node.shape) == 1 and (dense := patterns.as_matrix_product(product)):
            return Call("Gemm", dense.x, dense.matrix, bias, transB=int(dense.transposed))
        return None

    def _mean(self, node: Tensor) -> Call | None:
        if patterns.function_of(node) != "div":
            return None
        total, divisor = node.inputs
        if not isinstance(total.op, opset.Reduce) or total.op.kind != "sum":
            return None
        (x,), axes = total.inputs, total.op.axes
        if divisor.op != opset.Constant(size(x) // size(total)):
            return None
        if windows := _pooled(x, axes, 0.0):
            return _windowed("AveragePool", windows, count_include_pad=1)
        return Call("ReduceMean", x, axes=_batched(axes), keepdims=0)

    def _op(self, node: Tensor) -> Value:
        x = node.inputs[0]
        match node.op:
            case opset.Elementwise(function):
                return self._elementwise(node, function)
            case opset.Reduce("sum", axes):
                return _sum(x, axes)
            case opset.Reduce("max", axes):
                if windows := _pooled(x, axes, -math.inf):
                    return _windowed("MaxPool", windows)
                return Call("ReduceMax", x, axes=_batched(axes), keepdims=0)
            case opset.Contract():
                return self._product(node) or _einsum(node, node.op)
            case opset.Reshape():
                return reshaped(x, node.shape)
            case opset.View(mapping):
                return _view(node, mapping)
            case opset.Fold(mapping):
                return _fold(node, mapping)
            case opset.Pad(fill=fill):
                before, after = padding_of(node)
                return Call("Pad", x, int64s("pads", (0, *before, 0, *after)), _number(fill))
            case opset.Concat(axis):
                return Call("Concat", *node.inputs, axis=axis + 1)
            case opset.Indices():
                return x
            case opset.Scatter():
                return _scatter(node)
            case opset.Gather() if x.batched:
                return _gather(node)
            case opset.Gather():
                # In ONNX an index of -1 reads the last row, so that row is zeros.
                rows = np.pad(self.net.constants.of(x).T, ((0, 1), (0, 0)))
                table = Initializer(self.net.constants.name(x), rows)
                return _sum(Call("Gather", table, node.inputs[1]), [len(node.shape) - 1])
        raise NotImplementedError(node.op)

    def _product(self, node: Tensor) -> Call | None:
        if windows := patterns.as_convolution(node):
            return _windowed("Conv", windows, node.inputs[1])
        if (dense := patterns.as_matrix_product(node)) is None:
            return None
        if len(node.shape) == 1:
            return Call("Gemm", dense.x, dense.matrix, transB=int(dense.transposed))
        matrix = Call("Transpose", dense.matrix) if dense.transposed else dense.matrix
        return Call("MatMul", dense.x, matrix)

    def _elementwise(self, node: Tensor, function: FunctionName) -> Value:
        x, *others = operands = _aligned(node)
        match function:
            case "detach":
                return x
            case "copy":
                rows = Call("Shape", next(iter(self.net.inputs.values())), end=1)
                return Call("Expand", x, Call("Concat", rows, int64s("shape", node.shape), axis=0))
            case "to_float":
                return Call("Cast", x, to=_FLOAT_CODE)
            case "to_index":
                return Call("Cast", x, to=_INT32_CODE)
            case "less" | "less_equal" | "equal":
                return Call("Cast", Call(_COMPARISONS[function], *operands), to=_FLOAT_CODE)
            case "where":
                if x is node.inputs[0] and (test := _COMPARISONS.get(patterns.function_of(x))):
                    return Call("Where", Call(test, *_aligned(x)), *others)
                return Call("Where", Call("Equal", x, _number(0)), *reversed(others))
            case "expm1":
                return _expm1(x)
            case "log1p":
                return _log1p(x)
            case "maximum":
                return Call("Max", *operands)
            case "add" | "sub" | "mul" | "div" | "neg" | "abs" | "relu" | "sqrt" | "pow":
                return Call(function.capitalize(), *operands)
            case "exp" | "log" | "tanh" | "sigmoid" | "sin" | "cos" | "atan" | "erf" | "round":
                return Call(function.capitalize(), x)
        raise NotImplementedError(function)
