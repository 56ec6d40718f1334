"""The derivative of each op, written in ops: its VJP (`pull_back`) and JVP (`push_forward`)."""

import functools
import math
import operator
from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from minidx.compiler.graph import opset
from minidx.compiler.graph.infinities import finite_factors, guarded
from minidx.compiler.graph.lookups import gather, scatter
from minidx.compiler.graph.opset import FunctionName
from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.tensor import (
    Operand,
    Tensor,
    apply,
    broadcast,
    concat,
    contract,
    keep_axes,
    letters,
    max_axes,
    position,
    reshape,
    slab,
    sum_axes,
    transpose,
    transposition,
    view,
    zeros,
)
from minidx.compiler.graph.traversal import sums_rows
from minidx.errors import ConfigError


def _where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return apply("where", condition, a, b)


def _power_by_base(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    is_constant = apply("equal", a, 0) * apply("equal", b, 0)  # 0 ** 0 has no pole
    return g * (b * _where(is_constant, 1, a) ** (b - 1))


# For y = f(a, b, ...), one rule for each operand: g times that partial derivative, or `None` for
# zero. Rules use y where they can, so that the forward pass need not keep its operands too.
_ELEMENTWISE: dict[FunctionName, tuple[Callable[..., Tensor] | None, ...]] = {
    "copy": (lambda g, y, a: g,),
    "detach": (None,),
    "round_bfloat16": (lambda g, y, a: g,),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y),
    "neg": (lambda g, y, a: -g,),
    "abs": (lambda g, y, a: g * ((a > 0) - (a < 0)),),
    "maximum": (lambda g, y, a, b: _where(a < b, 0, g), lambda g, y, a, b: _where(a < b, g, 0)),
    "relu": (lambda g, y, a: _where(y <= 0, 0, g),),
    "sqrt": (lambda g, y, a: g / (y + y),),
    "pow": (_power_by_base, lambda g, y, a, b: g * (y * apply("log", _where(a, a, 1)))),
    "exp": (lambda g, y, a: g * y,),
    "expm1": (lambda g, y, a: g * (y + 1),),
    "log": (lambda g, y, a: g / a,),
    "log1p": (lambda g, y, a: g / (a + 1),),
    "tanh": (lambda g, y, a: g * (1 - y * y),),
    "sigmoid": (lambda g, y, a: g * (y * (1 - y)),),
    "sin": (lambda g, y, a: g * apply("cos", a),),
    "cos": (lambda g, y, a: -g * apply("sin", a),),
    "atan": (lambda g, y, a: g / (1 + a * a),),
    "erf": (lambda g, y, a: g * (2 / math.sqrt(math.pi)) * apply("exp", -(a * a)),),
    "round": (None,),
    "less": (None, None),
    "less_equal": (None, None),
    "equal": (None, None),
    "where": (
        None,
        lambda g, y, c, a, b: _where(c, g, 0),
        lambda g, y, c, a, b: _where(c, 0, g),
    ),
}


# Their rules multiply by nothing.
_SELECTING = {"copy", "round_bfloat16", "add", "sub", "neg", "maximum", "relu", "where"}


def _times_slope(
    g: Tensor, node: Tensor, index: int, is_at_risk: bool, varying: Container[Tensor]
) -> Tensor | None:
    assert isinstance(node.op, opset.Elementwise)
    if (rule := _ELEMENTWISE[node.op.function][index]) is None:
        return None
    if not is_at_risk or node.op.function in _SELECTING:
        return rule(g, node, *node.inputs)
    with tame(False):
        product, slope = (rule(factor, node, *node.inputs) for factor in (g, 1))
        fixed = next((x for x in node.inputs if x not in varying), None)
        return guarded(product, g, slope, node.inputs[index], fixed)


def has_derivative(node: Tensor) -> bool:
    if isinstance(node.op, opset.Elementwise) and node.op.function in _ELEMENTWISE:
        return node.dtype == "float" and any(_ELEMENTWISE[node.op.function])
    return node.dtype == "float"


def total(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)


def _no_rule(node: Tensor) -> ConfigError:
    return ConfigError(f"{node.op} has no derivative; add one to compiler/graph/rules.py")


def _first_maximum(x: Tensor, largest: Tensor, axes: Sequence[int]) -> Tensor:
    """A mask of the first largest element along `axes`. PyTorch's pooling breaks ties this way."""
    window = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    earliness = -position(window)
    candidates = _where(apply("equal", x, keep_axes(largest, x.shape, axes)), earliness, -math.inf)
    return apply("equal", earliness, keep_axes(max_axes(candidates, axes), x.shape, axes))


def _counts(indices: Tensor, limit: int) -> Tensor:
    """The multi-hot form of lists of indices: how often each index occurs."""
    is_named = apply("equal", reshape(indices, (*indices.shape, 1)), position((limit,)))
    return sum_axes(is_named, [len(indices.shape) - 1])


def fold(g: Tensor, mapping: opset.IndexMap, shape: tuple[int, ...]) -> Tensor:
    """The gradient of an array of `shape`, from that of its view."""
    if mapping.keeps_order(g.shape, shape):
        return reshape(g, shape)
    if (order := transposition(view(zeros(shape), mapping, g.shape))) is not None:
        return transpose(g, [order.index(axis) for axis in range(len(order))])
    return Tensor(opset.Fold(mapping), (g,), shape, g.batched)


def pull_back(
    node: Tensor,
    g: Tensor,
    index: int,
    needed: Container[Tensor],
    risky: Container[Tensor],
    *,
    per_row: bool,
) -> Tensor | None:
    """The gradient for input `index` of `node`, given the gradient `g` of `node`.

    An operand that all rows share gets the sum of their gradients or, if `per_row`, each row's own.
    The `needed` nodes depend on the sources, and the `risky` ones may meet 0 times infinity.
    """
    x = node.inputs[index]
    over_batch = g.batched and not x.batched and not per_row
    match node.op:
        case opset.Elementwise(function) if function in _ELEMENTWISE:
            if (share := _times_slope(g, node, index, node in risky, needed)) is None:
                return None
            g, added = share, len(node.shape) - len(x.shape)
            axes = [a for a, n in enumerate(g.shape) if a < added or x.shape[a - added] != n]
            return reshape(sum_axes(g, axes, over_batch=over_batch), x.shape)
        case opset.Reduce("sum", axes):
            batched = g.batched or (x.batched and not per_row)
            return broadcast(keep_axes(g, x.shape, axes), x.shape, batched)
        case opset.Reduce("max", axes):
            return _where(_first_maximum(x, node, axes), keep_axes(g, x.shape, axes), 0)
        case opset.Contract(left, right, result):
            mine, others = (right, left) if index else (left, right)
            if (factor := node.inputs[1 - index]).batched and node in risky and factor in risky:
                g, factor = finite_factors(g, node, factor)
            return contract(g, factor, result, others, mine, over_batch=over_batch)
        case opset.Reshape():
            return reshape(g, x.shape)
        case opset.View(mapping):
            return fold(g, mapping, x.shape)
        case opset.Fold(mapping):
            return view(g, mapping, x.shape)
        case opset.Pad(starts):
            return g[tuple(slice(at, at + n) for at, n in zip(starts, x.shape, strict=True))]
        case opset.Concat(axis):
            start = sum(before.shape[axis] for before in node.inputs[:index])
            return slab(g, axis, start, start + x.shape[axis])
        case opset.Gather() if per_row and not x.batched:
            leading, counts = letters(len(g.shape) - 1), _counts(node.inputs[1], x.shape[1])
            return contract(g, counts, leading + "O", leading + "I", "OI")
        case opset.Gather():
            return scatter(g, node.inputs[1], x.shape[1], batched=x.batched)
        case opset.Scatter():
            return gather(g, node.inputs[1])
    raise _no_rule(node)


def push_forward(
    node: Tensor, tangents: Sequence[Tensor | None], is_at_risk: bool
) -> Tensor | None:
    """The tangent of `node`, from those of its inputs. `None` is zero."""
    given = {index: t for index, t in enumerate(tangents) if t is not None}
    x, t = node.inputs[0], next(iter(given.values()))

    def linear(op: opset.Op, *inputs: Tensor) -> Tensor:
        if sums_rows(node):
            inputs = tuple(broadcast(operand, operand.shape, True) for operand in inputs)
        return Tensor(
            op, inputs, node.shape, any(x.batched for x in inputs) and not sums_rows(node)
        )

    match node.op:
        case opset.Elementwise("mul") if x is node.inputs[1] and not is_at_risk:
            return (x + x) * t
        case opset.Elementwise(function) if function in _ELEMENTWISE:
            varying = {node.inputs[index] for index in given}
            shares = (_times_slope(t, node, k, is_at_risk, varying) for k, t in given.items())
            if not (terms := [share for share in shares if share is not None]):
                return None
            return broadcast(t := total(terms), node.shape, t.batched)
        case opset.Reduce("max", axes):
            return sum_axes(_where(_first_maximum(x, node, axes), t, 0), axes)
        case opset.Contract():
            a, b = node.inputs
            return total([linear(node.op, *((a, t) if k else (t, b))) for k, t in given.items()])
        case opset.Pad():
            return linear(replace(node.op, fill=0.0), t)
        case opset.Concat(axis):
            return concat([given.get(k, zeros(x.shape)) for k, x in enumerate(node.inputs)], axis)
        case opset.Gather():
            return gather(t, node.inputs[1])
        case opset.Scatter():
            return scatter(t, node.inputs[1], node.shape[1], batched=node.batched)
        case opset.Reduce() | opset.Reshape() | opset.View() | opset.Fold():
            return linear(node.op, t)
    raise _no_rule(node)
