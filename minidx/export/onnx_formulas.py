"""Pieces of a frozen graph for which ONNX has one operator, or a form that runtimes fuse."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from minidx import ops
from minidx.compiler.graph import opset
from minidx.compiler.graph.tensor import Tensor, slab
from minidx.export import patterns
from minidx.export.graph import Constants, size
from minidx.export.onnx_values import Call, Initializer, Value, int64s, number, reshaped, with_batch
from minidx.ops.elementwise import between, elu, gelu, leaky_relu, relu6
from minidx.ops.reductions import standardized, unit_length
from minidx.ops.windows import Window
from minidx.shapes import Shape

# Each formula, the operator that computes it, and the attributes that its scalars become.
_ACTIVATIONS: list[tuple[Callable[..., Tensor], str, tuple[str, ...]]] = [
    (ops.softplus, "Softplus", ()),
    (leaky_relu, "LeakyRelu", ("alpha",)),
    (elu, "Elu", ()),
    (elu, "Elu", ("alpha",)),
    (lambda x, alpha, gamma: elu(x, alpha) * gamma, "Selu", ("alpha", "gamma")),
]
_PAD_MODES: list[Literal["reflect", "edge"]] = ["reflect", "edge"]


def _windowed(operator: str, window: Window, *operands: Value, **options: object) -> Call:
    kernel, stride, before, after, dilation = window
    geometry = {"kernel_shape": kernel, "strides": stride, "pads": before + after}
    geometry |= {"dilations": dilation} if max(dilation) > 1 else {}
    return Call(operator, *operands, **geometry, **options)


def _pooled(reduced: Tensor, axes: Shape, fill: float) -> patterns.Windows | None:
    """The windows, if `axes` are their kernel's and ONNX's pools take them."""
    windows, rank = patterns.as_windows(reduced, fill), len(axes)
    if windows is None or axes != tuple(range(rank + 1, len(reduced.shape))) or rank > 3:
        return None
    kernel, _, before, after, dilation = windows.window
    fits = max(dilation) == 1 and all(map(int.__lt__, before + after, kernel * 2))
    return windows if fits else None


def _is_per_channel(values: Tensor, x: Tensor) -> bool:
    channels = x.shape[:1] + (1,) * (len(x.shape) - 1)
    return not values.batched and bool(channels) and values.shape == channels


def _with_scalars(formula: Callable[..., Tensor], node: Tensor, count: int) -> list[Tensor] | None:
    """As `patterns.match`, if all the constants are single numbers."""
    found = patterns.match(formula, node, count)
    return found if found and not any(x.shape for x in found[1:]) else None


@dataclass(frozen=True)
class Formulas:
    constants: Constants

    def __call__(self, node: Tensor) -> Value | None:
        """onnxruntime has few of these operators for float64."""
        finders: list[Callable[[Tensor], Value | None]] = [self._softmax, self._dense]
        if self.constants.dtype == np.float32:
            finders += [self._norm, self._activation, self._convolution, self._pool, self._padding]
        return next((found for find in finders if (found := find(node)) is not None), None)

    def _array(self, node: Tensor, shape: Shape) -> Initializer:
        return Initializer(self.constants.name(node), self.constants.of(node).reshape(shape))

    def _activation(self, node: Tensor) -> Call | None:
        if patterns.function_of(node) not in ("add", "mul", "where"):
            return None
        for formula, operator, names in _ACTIVATIONS:
            if found := _with_scalars(formula, node, len(names)):
                scalars = (float(self.constants.of(scalar)) for scalar in found[1:])
                return Call(operator, found[0], **dict(zip(names, scalars, strict=True)))
        if found := patterns.match(leaky_relu, node, 1):
            return Call("PRelu", *found)
        if found := patterns.match(relu6, node):
            return Call("Clip", *found, number(0), number(6))
        if found := patterns.match(gelu, node):  # in the order that runtimes recognize
            gate = Call("Add", Call("Erf", Call("Div", *found, number(math.sqrt(2)))), number(1))
            return Call("Mul", Call("Mul", *found, gate), number(0.5))
        if found := _with_scalars(between, node, 2):
            low, high = map(self.constants.of, found[1:])
            return Call("Clip", *found) if low <= high else None
        return None

    def _softmax(self, node: Tensor) -> Call | None:
        if patterns.function_of(node) in ("sub", "div"):
            for formula, operator in ((ops.softmax, "Softmax"), (ops.log_softmax, "LogSoftmax")):
                if node.shape and (found := patterns.match(formula, node)):
                    return Call(operator, *found, axis=-1)
        return None

    def _norm(self, node: Tensor) -> Call | None:
        if not node.shape or patterns.function_of(node) not in ("add", "mul"):
            return None
        last = node.shape[-1:]
        found = patterns.match(lambda x, eps, w, b: standardized(x, eps) * w + b, node, 3)
        if found and [x.shape for x in found[1:]] == [(), last, last]:
            x, eps, *affine = found
            return Call("LayerNormalization", x, *affine, epsilon=float(self.constants.of(eps)))
        if found := _with_scalars(standardized, node, 1):
            ones, eps = Initializer("ones", np.ones(last)), found[1]
            return Call("LayerNormalization", found[0], ones, epsilon=float(self.constants.of(eps)))
        if found := patterns.match(lambda x, eps: unit_length(x, eps, ops.mean), node, 1):
            squares = Call("ReduceMean", Call("Pow", found[0], number(2)), axes=[-1])
            return Call("Div", found[0], Call("Sqrt", Call("Add", squares, found[1])))
        found = patterns.match(lambda x, mean, w, b: (x - mean) * w + b, node, 3)
        if found and all(_is_per_channel(values, node) for values in found[1:]):
            mean, gain, bias = (self._array(values, (-1,)) for values in found[1:])
            variance = Initializer("variance", np.full(node.shape[0], 0.5))
            return Call("BatchNormalization", found[0], gain, bias, mean, variance, epsilon=0.5)
        return None

    def _dense(self, node: Tensor) -> Call | None:
        product, *bias = node.inputs if patterns.function_of(node) == "add" else [node]
        if (dense := patterns.as_matrix_product(product)) is None:
            return None
        if len(node.shape) == 1 and all(_is_per_channel(values, product) for values in bias):
            return Call("Gemm", dense.x, dense.matrix, *bias, transB=int(dense.transposed))
        if bias:
            return None
        matrix, name = self.constants.of(dense.matrix), self.constants.name(dense.matrix)
        return Call("MatMul", dense.x, Initializer(name, matrix.T if dense.transposed else matrix))

    def _convolution(self, node: Tensor) -> Value | None:
        whole, *bias = node.inputs if patterns.function_of(node) == "add" else [node]
        product = whole.inputs[0] if whole.op == opset.Reshape() else whole
        found = patterns.as_convolution(product) or patterns.as_transposed_convolution(product)
        if found is None or not all(_is_per_channel(values, whole) for values in bias):
            return None
        source, window, filters, groups, extra = found
        if (rank := len(window.kernel)) > 3:
            return None

        def merged(shape: Shape, kept: int) -> Shape:
            return (math.prod(shape[:-kept]), *shape[-kept:])

        shape = merged(product.shape, rank)
        if bias and node.shape != shape:
            return None
        operands = [reshaped(source, merged(source.shape, rank))]
        operands += [self._array(filters, merged(filters.shape, rank + 1))]
        operands += [self._array(values, (-1,)) for values in bias]
        options = {"group": groups} | ({"output_padding": extra} if extra else {})
        call = _windowed("ConvTranspose" if extra else "Conv", window, *operands, **options)
        return call if node.shape == shape else reshaped(call, node.shape)

    def _pool(self, node: Tensor) -> Value | None:
        if isinstance(node.op, opset.Reduce) and node.op.kind == "max":
            found = _pooled(node.inputs[0], node.op.axes, -math.inf)
            return found and _windowed("MaxPool", found.window, found.source)
        if patterns.function_of(node) != "div":
            return None
        total, divisor = node.inputs
        if not isinstance(total.op, opset.Reduce) or total.op.kind != "sum":
            return None
        (x,), axes = total.inputs, total.op.axes
        if divisor.op != opset.Constant(size(x) // size(total)):
            return None
        if found := _pooled(x, axes, 0.0):
            return _windowed("AveragePool", found.window, found.source, count_include_pad=1)
        if axes == tuple(range(1, len(x.shape))) and len(axes) <= 3:
            return Call("Flatten", Call("GlobalAveragePool", x))
        return Call("ReduceMean", x, axes=with_batch(axes), keepdims=0)

    def _padding(self, node: Tensor) -> Call | None:
        """Slices of one array, joined."""
        if not isinstance(node.op, opset.Concat):
            return None
        axis, places = node.op.axis, list[int]()
        source, *others = {x.inputs[0] if isinstance(x.op, opset.View) else x for x in node.inputs}
        if others or len(source.shape) != len(node.shape):
            return None
        for x in node.inputs:
            start = x.op.mapping.starts[axis] if isinstance(x.op, opset.View) else 0
            places += range(start, start + x.shape[axis])
            same = slab(source, axis, start, places[-1] + 1)
            if (same.op, same.shape) != (x.op, x.shape):
                return None
        whole, added = np.arange(source.shape[axis]), len(places) - source.shape[axis]
        if added >= len(whole):
            return None
        for mode, before in itertools.product(_PAD_MODES, range(added + 1)):
            if np.pad(whole, (before, added - before), mode).tolist() == places:
                pads = np.zeros((2, len(node.shape) + 1), int)
                pads[:, axis + 1] = before, added - before
                return Call("Pad", source, int64s("pads", pads.flat), mode=mode)
        return None
