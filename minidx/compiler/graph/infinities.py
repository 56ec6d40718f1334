"""In a derivative, 0 times infinity is 0: what contributes nothing has no gradient.

That takes a guard around a rule, so only the nodes that can meet the case get one.
"""

from collections.abc import Collection, Iterable, Sequence

from minidx.compiler.graph import opset
from minidx.compiler.graph.tensor import Tensor, apply, from_data

_UNBOUNDED = {"exp", "expm1", "log", "log1p", "sqrt", "pow", "div"}
_STEEP = {"sqrt", "pow"}  # the slope can be infinite where the value is finite
_COMPARISONS = {"less", "less_equal", "equal"}


def _function(node: Tensor) -> str | None:
    """The function of an elementwise node, unless it is part of a tame formula."""
    op = node.op
    return op.function if isinstance(op, opset.Elementwise) and not op.is_tame else None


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
    for node in (node for node in order if node in needed):
        if isinstance(node.op, opset.Contract) or not activations.isdisjoint(node.inputs):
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


def guarded(product: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The `product` of `a` and `b`, with 0 in place of NaN where either is 0. Elsewhere it keeps
    its own derivatives, even where it is 0."""
    fallback = apply("where", a, apply("where", b, product, 0), 0)
    return apply("where", apply("equal", product, product), product, fallback)


def finite_factors(g: Tensor, y: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """For the gradient `g` of a matrix product `y`: `g` and a `factor` of `y`, such that the
    factor's infinities and NaNs reach the other factor's gradient only where `g` is not 0."""
    faults = apply("detach", apply("where", g, y - y, 0))
    return g + faults, apply("where", factor - factor, 0, factor)
