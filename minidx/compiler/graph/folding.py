"""Folding the fixed scales and shifts after a product, such as BatchNorm's, into one of each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minidx.compiler.graph import opset, tensor as graph
from minidx.compiler.graph.tensor import Tensor
from minidx.shapes import Array


def compacted(values: Array) -> Array:
    """With size 1 on each axis along which nothing changes."""
    for axis in range(values.ndim):
        first = values.take([0], axis)
        values = first if not values.strides[axis] or (values == first).all() else values
    return values


def _times(x: Tensor, scale: Tensor, places: Array) -> Tensor | None:
    """`x`, which ends a product, times the elements `places` of `scale`, if its weights can take
    them. `places` broadcasts to the shape of `x`."""
    places, inner = compacted(np.broadcast_to(places, x.shape)), x.inputs[0]
    match x.op:
        case opset.Contract(left, right, result):
            k = int(inner.batched)
            term, weights = (left, right)[k], x.inputs[k]
            varying = [c for c, size in zip(result, places.shape, strict=True) if size > 1]
            is_in_order = places.ravel().tolist() == list(range(places.size))
            if not is_in_order or places.size != np.prod(scale.shape) or {*varying} - {*term}:
                return None
            own = graph.reshape(scale, tuple(size for size in places.shape if size > 1))
            own = graph.transpose(own, [varying.index(c) for c in term if c in varying])
            shape = tuple(
                n if c in varying else 1 for c, n in zip(term, weights.shape, strict=True)
            )
            scaled = weights * graph.reshape(own, shape)
            return replace(x, inputs=(inner, scaled) if k else (scaled, x.inputs[1]))
        case opset.Reshape():
            places = np.broadcast_to(places, x.shape).reshape(inner.shape)
        case opset.View(mapping) | opset.Fold(mapping):  # as in a transposed convolution
            keeps_channels = mapping.steps[:1] == ((0, 1),) and x.shape[0] == inner.shape[0]
            if not keeps_channels or places.size != len(places):
                return None
            places = places.reshape(-1, *[1] * (len(inner.shape) - 1))
    found = _times(inner, scale, places)
    return None if found is None else replace(x, inputs=(found,))


class _Biased(NamedTuple):
    product: Tensor
    bias: Tensor | None


class Folder:
    """A rewrite for `rewritten`. It leaves alone a product or weights that are used twice.

    Scaling the weights pays only if they are constants. Otherwise only images are worth folding.
    """

    def __init__(
        self, nodes: Sequence[Tensor], outputs: Sequence[Tensor], *, into_weights: bool
    ) -> None:
        self._into_weights = into_weights
        self._uses = Counter([*outputs, *(x for node in nodes for x in node.inputs)])
        self._found: dict[Tensor, _Biased] = {}

    def __call__(self, original: Tensor, node: Tensor) -> Tensor:
        if (found := self._folded(original, node)) is None:
            return node
        self._found[original] = found
        return found.product if found.bias is None else found.product + found.bias

    def _folded(self, original: Tensor, node: Tensor) -> _Biased | None:
        varying = [x for x in original.inputs if x.batched]
        if len(varying) != 1 or not node.batched:
            return None
        if isinstance(node.op, opset.Contract):
            is_own = all(self._uses[x] == 1 or x.batched for x in original.inputs)
            is_worthy = is_own if self._into_weights else len(node.shape) > 2
            return _Biased(node, None) if is_worthy else None
        if self._uses[x := varying[0]] > 1 or x not in self._found:
            return None
        product, bias = self._found[x]
        if isinstance(node.op, opset.Reshape | opset.View | opset.Fold):
            return _Biased(node, None) if bias is None else None
        if (
            not isinstance(node.op, opset.Elementwise)
            or len(node.inputs) != 2
            or x.shape != node.shape
        ):
            return None
        fixed = node.inputs[is_first := x is original.inputs[0]]
        match node.op.function, is_first:
            case "add", _:
                return _Biased(product, fixed if bias is None else bias + fixed)
            case "sub", True:
                return _Biased(product, -fixed if bias is None else bias - fixed)
            case ("mul", _) | ("div", True):
                scale = fixed if node.op.function == "mul" else 1 / fixed
                places = np.arange(np.prod(scale.shape, dtype=int)).reshape(scale.shape)
                scaled = _times(product, scale, places) if self._into_weights else product * scale
                if scaled is not None:
                    return _Biased(scaled, None if bias is None else bias * scale)
        return None
