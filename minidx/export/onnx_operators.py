"""Each op of a frozen graph as ONNX operators."""

import math
from collections.abc import Sequence

import numpy as np

from minidx.compiler.graph import opset
from minidx.compiler.graph.opset import FunctionName
from minidx.compiler.graph.tensor import Tensor, padding_of
from minidx.export import patterns
from minidx.export.graph import ExportGraph, size
from minidx.export.onnx_formulas import Formulas
from minidx.export.onnx_values import (
    TYPE_CODES,
    Call,
    Initializer,
    Value,
    int64s,
    number,
    reshaped,
    with_batch,
)
from minidx.shapes import Array, Shape
from minidx.shapes.strides import dense_strides

_COMPARISONS: dict[FunctionName | None, str] = {
    "less": "Less",
    "less_equal": "LessOrEqual",
    "equal": "Equal",
}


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
    half = Call("Tanh", Call("Mul", x, number(0.5)))
    return Call("Mul", half, Call("Add", Call("Exp", x), number(1)))


def _log1p(x: Value) -> Call:
    """Near 0, this corrects for the rounding error of 1 + x."""
    rounded = Call("Add", x, number(1))
    plain, excess = Call("Log", rounded), Call("Sub", Call("Sub", rounded, number(1)), x)
    corrected = Call("Sub", plain, Call("Div", excess, rounded))
    return Call("Where", Call("Less", Call("Abs", x), number(0.5)), corrected, plain)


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
        axes = with_batch(range(len(steps)))
        bounds = {"starts": mapping.starts, "ends": ends, "axes": axes, "steps": steps}
        value = Call("Slice", value, *map(int64s, bounds, bounds.values()))
    if len(kept) < len(counts):
        value = reshaped(value, tuple(counts[axis] for axis in sorted(kept)))
    if kept != sorted(kept):
        value = Call("Transpose", value, perm=[0, *(sorted(kept).index(a) + 1 for a in kept)])
    return value


def _as_int64(indices: Tensor, *units: int) -> Call:
    return Call("Cast", reshaped(indices, (*indices.shape, *units)), to=TYPE_CODES["int64"])


def _gather(node: Tensor) -> Call:
    """From each row's own matrix. An index of -1 reads the last row, so that is one of zeros."""
    matrix, indices = node.inputs
    transposed = Call("Transpose", matrix, perm=[0, 2, 1])
    rows = Call("Pad", transposed, int64s("pads", (0, 0, 0, 0, 1, 0)))
    return _sum(Call("GatherND", rows, _as_int64(indices, 1), batch_dims=1), [len(node.shape) - 1])


def _gather_fixed(net: ExportGraph, node: Tensor) -> Call:
    """From a constant matrix, which gets that row of zeros too."""
    matrix, indices = node.inputs
    rows = np.pad(net.constants.of(matrix).T, ((0, 1), (0, 0)))
    table = Initializer(net.constants.name(matrix), rows)
    if indices.shape[-1] == 1:
        return Call("Gather", table, reshaped(indices.inputs[0], indices.shape[:-1]))
    return _sum(Call("Gather", table, indices), [len(node.shape) - 1])


def _scatter(node: Tensor) -> Call:
    """An index of -1 adds to a spare last row."""
    (values, indices), (width, columns) = node.inputs, node.shape
    spread = int64s("shape", (1, *indices.shape, width))
    places, terms = (
        reshaped(Call("Expand", x, spread), (size(indices), width))
        for x in (_as_int64(indices, 1), reshaped(values, (*indices.shape[:-1], 1, width)))
    )
    rows = Call("Shape", values, end=1)
    shape = Call("Concat", rows, int64s("shape", (columns + 1, width)), axis=0)
    zeros = Call("Expand", number(0), shape)
    sums = Call("ScatterElements", zeros, places, terms, axis=1, reduction="add")
    kept = Call("Slice", sums, int64s("starts", [0]), int64s("ends", [-1]), int64s("axes", [1]))
    return Call("Transpose", kept, perm=[0, 2, 1])


def _sum(x: Value, axes: Sequence[int]) -> Call:
    return Call("ReduceSum", x, int64s("axes", with_batch(axes)), keepdims=0)


def translate(net: ExportGraph, node: Tensor) -> Value:
    """A batched node, from earlier nodes. The largest piece that has an operator goes first."""
    found = Formulas(net.constants)(node)
    return _op(net, node) if found is None else found


def _op(net: ExportGraph, node: Tensor) -> Value:
    x = node.inputs[0]
    match node.op:
        case opset.Elementwise(function):
            return _elementwise(net, node, function)
        case opset.Reduce("sum", axes):
            return _sum(x, axes)
        case opset.Reduce("max", axes):
            return Call("ReduceMax", x, axes=with_batch(axes), keepdims=0)
        case opset.Contract():
            return _product(net, node, node.op)
        case opset.Reshape():
            return reshaped(x, node.shape)
        case opset.View(mapping):
            return _view(node, mapping)
        case opset.Fold(mapping):
            return _fold(node, mapping)
        case opset.Pad(fill=fill):
            before, after = padding_of(node)
            return Call("Pad", x, int64s("pads", (0, *before, 0, *after)), number(fill))
        case opset.Concat(axis):
            return Call("Concat", *node.inputs, axis=axis + 1)
        case opset.Indices():
            return x
        case opset.Scatter():
            return _scatter(node)
        case opset.Gather() if x.batched:
            return _gather(node)
        case opset.Gather():
            return _gather_fixed(net, node)
    raise NotImplementedError(node.op)


def _arranged(net: ExportGraph, x: Tensor, term: str, order: str, shape: Shape) -> Value:
    axes = [*map(term.index, order)]
    if not x.batched:
        values = net.constants.of(x).transpose(axes).reshape(shape)
        return Initializer(net.constants.name(x), values)
    if axes == sorted(axes):
        return reshaped(x, shape)
    moved = Call("Transpose", x, perm=[0, *with_batch(axes)])
    return moved if shape == tuple(x.shape[a] for a in axes) else reshaped(moved, shape)


def _product(net: ExportGraph, node: Tensor, op: opset.Contract) -> Value:
    """As `MatMul`, since onnxruntime's `Einsum` is slow, and crashes on an empty batch."""
    sides = [*zip(node.inputs, (op.left, op.right), strict=True)]
    sizes = {c: n for x, term in sides for c, n in zip(term, x.shape, strict=True)}
    stacked = "".join(c for c in op.result if c in op.left and c in op.right)
    own = ["".join(c for c in op.result if c in t and c not in stacked) for _, t in sides]
    if all(own) and op.result.index(own[1][0]) < op.result.index(own[0][0]):
        sides, own = sides[::-1], own[::-1]
    summed = "".join(c for c in op.left if c not in op.result)

    def shape_of(*groups: str) -> Shape:
        return tuple(math.prod(sizes[c] for c in group) for group in (*stacked, *groups))

    a = _arranged(net, *sides[0], stacked + own[0] + summed, shape_of(own[0], summed))
    b = _arranged(net, *sides[1], stacked + summed + own[1], shape_of(summed, own[1]))
    product: Value = Call("MatMul" if summed else "Mul", a, b)
    order = stacked + "".join(own)
    if (shape := tuple(sizes[c] for c in order)) != shape_of(*own):
        product = reshaped(product, shape)
    axes = with_batch(map(order.index, op.result))
    return product if order == op.result else Call("Transpose", product, perm=[0, *axes])


def _elementwise(net: ExportGraph, node: Tensor, function: FunctionName) -> Value:
    x, *others = operands = _aligned(node)
    floats = TYPE_CODES[net.constants.dtype.name]
    match function:
        case "detach":
            return x
        case "copy":
            rows = Call("Shape", next(iter(net.inputs.values())), end=1)
            return Call("Expand", x, Call("Concat", rows, int64s("shape", node.shape), axis=0))
        case "to_float":
            return Call("Cast", x, to=floats)
        case "to_index":
            return Call("Cast", x, to=TYPE_CODES["int32"])
        case "less" | "less_equal" | "equal":
            return Call("Cast", Call(_COMPARISONS[function], *operands), to=floats)
        case "where":
            if x is node.inputs[0] and (test := _COMPARISONS.get(patterns.function_of(x))):
                return Call("Where", Call(test, *_aligned(x)), *others)
            return Call("Where", Call("Equal", x, number(0)), *reversed(others))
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
