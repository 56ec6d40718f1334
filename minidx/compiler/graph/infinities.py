"""In a derivative, 0 times infinity is 0: what contributes nothing has no gradient.

That takes a guard around a rule, so only the nodes that can meet the case get one.
"""

import math
from collections.abc import Collection, Iterable, Sequence

from minidx.compiler.graph import opset
from minidx.compiler.graph.tensor import Tensor, apply, differentiating
from minidx.compiler.graph.traversal import from_data

_UNBOUNDED = {"exp", "expm1", "log", "log1p", "sqrt", "pow", "div"}
_STEEP = {"sqrt", "pow"}  # the slope can be infinite where the value is finite
_COMPARISONS = {"less", "less_equal", "equal"}


def _function(node: Tensor) -> str | None:
    """The function of an elementwise node, unless it is part of a tame formula."""
    op = node.op
    return op.function if isinstance(op, opset.Elementwise) and not op.origin.is_tame else None


def _is_unbounded(node: Tensor) -> bool:
    if isinstance(node.op, opset.Scan):
        return any(map(_is_unbounded, from_data(node.op.body)))
    if _function(node) == "div" and isinstance(node.inputs[1].op, opset.Constant | opset.RowCount):
        return False
    return _function(node) in _UNBOUNDED


def maybe_infinite(order: Iterable[Tensor]) -> set[Tensor]:
    """The nodes that may be infinite or NaN for ordinary inputs, with those computed from them."""
    found = set[Tensor]()
    for node in order:
        is_finite = isinstance(node.op, opset.Elementwise) and node.op.function in _COMPARISONS
        if _is_unbounded(node) or not (is_finite or found.isdisjoint(node.inputs)):
            found.add(node)
    return found


def at_risk(order: Sequence[Tensor], needed: Collection[Tensor]) -> set[Tensor]:
    """In reverse mode, the nodes that may be infinite, or may get a gradient that is.

    A `where` on the data may hide any values, as far back as the inputs. One on the result of a
    `needed` product is an activation, and hides only the values since the last product.
    """
    hidden, near, activations = set[Tensor](), set[Tensor](), set[Tensor]()
    for node in order:
        is_product = isinstance(node.op, opset.Contract) and node in needed
        if is_product or not activations.isdisjoint(node.inputs):
            activations.add(node)
    for node in (node for node in reversed(order) if node in needed):
        chooses = _function(node) == "where"
        is_mask = chooses and node.inputs[0].batched and node.inputs[0] not in activations
        if is_mask or node in hidden:
            hidden.update(node.inputs)
        if isinstance(node.op, opset.Contract):
            near.discard(node)
        elif node in near or chooses or _function(node) in _STEEP:
            near.update(node.inputs)
    return maybe_infinite(order) | hidden | near


def guarded(product: Tensor, g: Tensor, slope: Tensor, x: Tensor, fixed: Tensor | None) -> Tensor:
    """`product`, which is `g` times the `slope` by `x`, with 0 for NaN where nothing contributes.

    That is where `g` is 0, where a `fixed` second operand is 0, or where `x` has saturated. Any
    other 0 times infinity has a limit that no rule can see, as in `sqrt(x) ** 2`, and stays NaN.
    """
    is_level = apply("equal", slope, 0)
    is_idle = apply("equal", g, 0) + is_level * apply("equal", abs(x), math.inf)
    if fixed is not None:
        is_idle += apply("equal", fixed, 0)
    elif _function(x) == "sqrt":  # a plain 0 would look idle to the root's own guard
        with differentiating(x):
            product = apply("where", is_level * apply("equal", x, 0), math.nan, product)
    # Testing for NaN first keeps the product's own derivatives where it is rightly 0.
    fallback = apply("where", is_idle, 0, product)
    return apply("where", apply("equal", product, product), product, fallback)


def finite_factors(g: Tensor, y: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """For the gradient `g` of a matrix product `y`: `g` and a `factor` of `y`, such that the
    factor's infinities and NaNs reach the other factor's gradient only where `g` is not 0."""
    faults = apply("detach", apply("where", g, y - y, 0))
    return g + faults, apply("where", factor - factor, 0, factor)
