"""Moving, pooling and adding up integers, which leaves their scales as they are."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from minidx.compiler.backends.numpy import NO_MEMORY, evaluate
from minidx.compiler.graph import opset
from minidx.compiler.graph.folding import compacted
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.graph.traversal import terms
from minidx.export.integers.fixed_point import Sum, Term, converted, holding
from minidx.shapes import Array


def _applied(node: Tensor, arrays: Sequence[Array]) -> Array:
    given = {x: np.broadcast_to(a, (1, *x.shape)) for x, a in zip(node.inputs, arrays, strict=True)}
    return compacted(evaluate([node], NO_MEMORY, 1, np.dtype(float), given)[node][0, ...])


def moved(node: Tensor, parts: Sequence[Sum]) -> Sum | None:
    """`node` of operands that have one term each. It is `None` if it needs one integer for 0."""
    (x, scale, bound), offset, op = parts[0].term, parts[0].offset, node.op
    if isinstance(op, opset.Pad):
        zeros = np.unique((-offset / scale).round(6)) if not op.fill else np.array([-bound])
        if len(zeros) > 1 or zeros[0] % 1 or not -bound <= zeros[0] < bound:
            return None
        padded = replace(node, op=replace(op, fill=int(zeros[0])), inputs=(x,), dtype=x.dtype)
        return Term(padded, compacted(scale), bound).plus(compacted(offset))
    if isinstance(op, opset.Fold):
        if offset.any():
            return None
        bound *= int(_applied(node, [np.ones(())]).max())
        first = compacted(np.broadcast_to(scale, x.shape)).reshape(-1, *[1] * (len(node.shape) - 1))
        total = replace(node, inputs=(converted(x, dtype := holding(bound)),), dtype=dtype)
        return Term(total, first, bound).plus(0.0)
    inputs = tuple(part.term.integers for part in parts)
    scale = _applied(node, [part.term.scale for part in parts])
    new = replace(node, inputs=inputs, dtype=x.dtype)
    if isinstance(op, opset.Reduce) and op.kind == "sum":
        scale, bound = scale / terms(node), bound * terms(node)
        new = replace(new, dtype=holding(bound))
    return Term(new, scale, bound).plus(_applied(node, [part.offset for part in parts]))
