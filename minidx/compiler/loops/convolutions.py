"""Computing a convolution's input gradient as a convolution, which accumulates in registers."""

import math

from minidx.compiler.graph import opset
from minidx.compiler.graph.tensor import Tensor, contract, pad, view
from minidx.compiler.graph.traversal import sums_rows

# The rewrite also multiplies the zero padding, so it is used only if that adds little work.
_MAX_WORK = 1.35


def gathered(_: Tensor, node: Tensor) -> Tensor:
    """Rewrite the scatter `result[i + gap * tap] += a[i] * b[tap]`, on any number of axes, as the
    gather `result[i] = sum(a[i - gap * tap] * b[tap])`."""
    if not isinstance(node.op, opset.Fold) or any(node.op.mapping.starts):
        return node
    (product,), steps = node.inputs, node.op.mapping.steps
    if not isinstance(op := product.op, opset.Contract):
        return node
    a, b = product.inputs
    sizes = dict(zip(op.result, product.shape, strict=True))
    result, taps = "", dict[str, tuple[str, int]]()
    for axis, size in enumerate(node.shape):
        match [
            (letter, step)
            for letter, (of, step) in zip(op.result, steps, strict=True)
            if of == axis
        ]:
            case [(letter, 1)] if sizes[letter] == size:
                result += letter
            case [(letter, 1), (tap, gap)] if (
                letter not in op.right and tap not in op.left and gap > 0
            ):
                result, taps[letter] = result + letter, (tap, gap)
            case _:
                return node
    grown = {letter: node.shape[result.index(letter)] for letter in taps}
    if not taps or math.prod(size / sizes[k] for k, size in grown.items()) > _MAX_WORK:
        return node
    before = tuple((sizes[taps[k][0]] - 1) * taps[k][1] if k in taps else 0 for k in op.left)
    shape = tuple(grown.get(letter, size) for letter, size in zip(op.left, a.shape, strict=True))
    padded = pad(a, before, tuple(new - old for new, old in zip(shape, a.shape, strict=True)))
    backwards = ((op.left.index(letter), -gap) for letter, (_, gap) in taps.items())
    mapping = opset.IndexMap(before, (*((axis, 1) for axis in range(len(shape))), *backwards))
    letters = "".join(tap for tap, _ in taps.values())
    windows = view(padded, mapping, (*shape, *(sizes[tap] for tap in letters)))
    return contract(windows, b, op.left + letters, op.right, result, over_batch=sums_rows(product))
