"""Arithmetic on each row's outer product, done on its two factors.

A row's gradient of a dense layer is such a product. With these rules, clipping each row's gradient
and summing the results never holds a matrix for each row.
"""

from dataclasses import replace

from minidx.compiler.graph import opset
from minidx.compiler.graph.tensor import Tensor, elementwise, sum_axes
from minidx.compiler.graph.traversal import sums_rows


def _is_outer(node: Tensor) -> bool:
    op = node.op
    is_product = isinstance(op, opset.Contract) and len(op.left + op.right) == len(op.result)
    return is_product and node.batched and all(x.batched and x.shape for x in node.inputs)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return sum_axes(a * b, range(len(a.shape)))


def factored(node: Tensor) -> Tensor:
    """`node` in terms of the factors of its operands, if that is possible."""
    if not node.batched and not sums_rows(node):
        return node
    match node.op, node.inputs:
        case opset.Elementwise("copy"), (product,) if (
            _is_outer(product) and node.shape == product.shape
        ):
            return product
        case opset.Elementwise("mul"), (scale, product) if _is_outer(product) and not scale.shape:
            return factored(replace(node, inputs=(product, scale)))
        case opset.Elementwise("mul" | "div" | "neg" as function), (product, *scale) if _is_outer(
            product
        ) and not any(x.shape for x in scale):
            first, second = product.inputs
            return replace(product, inputs=(elementwise(function, first, *scale), second))
        case opset.Reduce("sum", ()), (product,) if _is_outer(product) and sums_rows(node):
            return replace(product, batched=False)
        case opset.Reduce("sum"), (terms,) if node.batched and not node.shape:
            if terms.op == opset.Elementwise("mul") and all(map(_is_outer, terms.inputs)):
                a, b = terms.inputs
                if (a.op, a.shape) == (b.op, b.shape):
                    return _dot(a.inputs[0], b.inputs[0]) * _dot(a.inputs[1], b.inputs[1])
    return node
