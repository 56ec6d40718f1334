"""Reverse-mode and forward-mode automatic differentiation. Results are differentiable too."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from minidx.compiler.graph import opset
from minidx.compiler.graph.infinities import at_risk, maybe_infinite
from minidx.compiler.graph.lifting import lift
from minidx.compiler.graph.rules import fold, has_derivative, pull_back, push_forward, total
from minidx.compiler.graph.scans import Body, ScanBuilder, readers
from minidx.compiler.graph.simplify import Simplifier
from minidx.compiler.graph.tensor import (
    Tensor,
    Value,
    broadcast,
    concat,
    copied,
    differentiating,
    slab,
    sum_axes,
    zeros,
)
from minidx.compiler.graph.traversal import rewritten, sums_rows, topological
from minidx.errors import ConfigError
from minidx.shapes.nested import leaves

_CHEAP = {opset.Elementwise(name) for name in ("copy", "detach", "add", "sub", "mul", "neg")}


def _check_one_row(node: Tensor) -> None:
    if sums_rows(node):
        raise ConfigError(
            "derivatives are taken for each row, but this one passes through a sum over the batch, "
            "as in BatchNorm during training; use LayerNorm, or wrap that layer in Frozen"
        )


def _sum_view_gradients(x: Tensor, views: Mapping[Tensor, Tensor]) -> Tensor:
    """The gradient of `x` from the gradients of its views.

    Each view is folded into only the slice of `x` that it spans. Folding each into all of `x` would
    take quadratic time when `x` is unpacked slice by slice.
    """
    maps = {view: view.op.mapping for view in views if isinstance(view.op, opset.View)}
    spans = [{v: m.span(v.shape, axis) for v, m in maps.items()} for axis in range(len(x.shape))]
    shares = [
        sum(b + 1 - a for a, b in s.values()) / n for s, n in zip(spans, x.shape, strict=True)
    ]
    if len(views) == 1 or min(shares, default=len(views)) == len(views):
        return total([fold(g, maps[view], x.shape) for view, g in views.items()])
    axis = shares.index(min(shares))

    def sized(size: int) -> tuple[int, ...]:
        return (*x.shape[:axis], size, *x.shape[axis + 1 :])

    cuts = sorted({0, x.shape[axis], *(n for a, b in spans[axis].values() for n in (a, b + 1))})
    pieces, following = defaultdict[int, list[Tensor]](list), dict(itertools.pairwise(cuts))
    for view, (first, last) in spans[axis].items():
        starts = tuple(n - first * (a == axis) for a, n in enumerate(maps[view].starts))
        own = fold(views[view], replace(maps[view], starts=starts), sized(last + 1 - first))
        cut = first
        while cut <= last:
            pieces[cut].append(slab(own, axis, cut - first, following[cut] - first))
            cut = following[cut]
    return concat([total(pieces[a] or [zeros(sized(b - a))]) for a, b in following.items()], axis)


def backward(
    seeds: Iterable[tuple[Tensor, Tensor]],
    sources: Iterable[Tensor],
    *,
    per_row: bool,
    guard_all: bool = False,
) -> dict[Tensor, Tensor]:
    """Reverse mode: from `(output, its gradient)` pairs, the gradient of each node between them and
    `sources`. Indices and zero gradients are omitted. `per_row` is as in `pull_back`."""
    shares = defaultdict[Tensor, list[Tensor]](list)
    for output, seed in seeds:
        shares[output].append(seed)
    order, needed = topological(shares), {source for source in sources if source.dtype == "float"}
    for node in order:
        if not needed.isdisjoint(node.inputs) and has_derivative(node):
            needed.add(node)
    risky = set(order) if guard_all else at_risk(order, needed)
    found, parts = dict[Tensor, Tensor](), defaultdict[Tensor, dict[Tensor, Tensor]](dict)
    for node in (node for node in reversed(order) if node in needed):
        if isinstance(node.op, opset.Scan):
            for operand, share in _scan_backward(node, parts[node], needed, per_row, node in risky):
                shares[operand].append(share)
            continue
        if parts[node]:
            shares[node].append(_sum_view_gradients(node, parts[node]))
        if not shares[node]:
            continue
        g = found[node] = total(shares[node])
        for index, operand in enumerate(node.inputs):
            if operand not in needed:
                continue
            if per_row:
                _check_one_row(node)
            if isinstance(node.op, opset.View | opset.History):
                parts[operand][node] = g
                continue
            with differentiating(node):
                part = pull_back(node, g, index, needed, risky, per_row=per_row)
            if part is not None:
                shares[operand].append(part)
    return found


def gradients(output: Value, seed: Value, sources: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of `sum(output * seed)`, over all rows, for each of `sources`."""
    new = rewritten([*leaves(output), *sources], Simplifier(sources))
    seeds = zip((new[y] for y in leaves(output)), leaves(seed), strict=True)
    found = backward(seeds, (new[x] for x in sources), per_row=False)
    return [broadcast(found.get(new[x], zeros(x.shape)), x.shape, x.batched) for x in sources]


def forward(
    outputs: Sequence[Tensor],
    given: Mapping[Tensor, Tensor],
    *,
    per_row: bool = True,
    guard_all: bool = False,
) -> list[Tensor]:
    """Forward mode: the tangents of `outputs`, from the tangents in `given`. Unless they are taken
    `per_row`, they may pass through sums over the batch."""
    found, order = dict(given), topological(outputs)
    histories, risky = readers(order), set(order) if guard_all else maybe_infinite(order)
    for node in order:
        if node in found or node.dtype == "int32" or found.keys().isdisjoint(node.inputs):
            continue
        if per_row:
            _check_one_row(node)
        if node in histories:
            found |= _scan_forward(node, histories[node], found, node in risky)
            continue
        with differentiating(node):
            tangent = push_forward(node, [*map(found.get, node.inputs)], node in risky)
        if tangent is not None:
            found[node] = tangent
    return [found.get(y, zeros(y.shape)) for y in outputs]


def _close_with_primals(
    loop: ScanBuilder, body: Body, updates: Sequence[Tensor], outputs: Sequence[Tensor]
) -> list[Tensor]:
    """`loop.close` for a step that reads the primal values in `body`. Cheap ones are recomputed,
    and the rest are read from the primal scan's histories. An inner scan runs again."""
    given = dict(body.shared)
    for node, steps in body.varying.items():
        varying = [x for x in node.inputs if x in body.varying]
        is_view = isinstance(node.op, opset.View | opset.Reshape)
        size = math.prod(node.shape)
        is_part = is_view and any(x.inputs and size < math.prod(x.shape) for x in varying)
        is_cheap = is_view or node.dtype == "int32" or (node.op in _CHEAP and len(varying) < 2)
        if is_part or not (is_cheap or isinstance(node.op, opset.History)):
            given[node] = loop.slice(steps)
    new = rewritten([*updates, *outputs], lambda old, node: given.get(old, node))
    return loop.close([new[x] for x in updates], [new[x] for x in outputs])


def _scan_forward(
    scan: Tensor, histories: Sequence[Tensor], tangents: Mapping[Tensor, Tensor], guard_all: bool
) -> dict[Tensor, Tensor]:
    """A second scan in the same direction, whose states are the tangents of the primal states."""
    body = Body(scan)
    loop = ScanBuilder(body.op.length, body.op.reverse)
    given = {a: loop.state(tangents.get(x, zeros(x.shape))) for a, x in body.states.items()}
    given |= {a: loop.slice(tangents[x]) for a, x in body.slices.items() if x in tangents}
    given |= {a: tangents[x] for a, x in body.shared.items() if x in tangents}
    found = forward([*body.updates, *map(body.read_by, histories)], given, guard_all=guard_all)
    states = len(body.states)
    return dict(
        zip(histories, _close_with_primals(loop, body, found[:states], found[states:]), strict=True)
    )


def _scan_backward(
    scan: Tensor,
    histories: Mapping[Tensor, Tensor],
    needed: set[Tensor],
    per_row: bool,
    guard_all: bool,
) -> list[tuple[Tensor, Tensor]]:
    """A scan in the opposite direction, whose states are the gradients of the primal states.

    Gradients of loop invariants are computed after it, so a weight's is one product over all steps.
    """
    if not histories:
        return []
    body = Body(scan)
    loop = ScanBuilder(body.op.length, not body.op.reverse)
    seeds = [(update, loop.state(zeros(update.shape))) for update in body.updates]
    seeds += [(body.read_by(reader), loop.slice(g)) for reader, g in histories.items()]
    wanted = {argument for argument, x in body.operands.items() if x in needed}
    found = backward(seeds, [*body.states, *wanted], per_row=True, guard_all=guard_all)
    # What an inner scan reads gets a gradient in each step, for each row.
    inner = {x for node in body.nodes if isinstance(node.op, opset.Scan) for x in node.inputs}
    shared = (wanted & body.shared.keys()) - inner
    users = [node for node in body.nodes if node in found and not shared.isdisjoint(node.inputs)]
    ends = [a for a in body.operands if a in wanted and a not in shared and a in found]
    updates = [found.get(state, zeros(state.shape)) for state in body.states]
    grads = _close_with_primals(loop, body, updates, [found[node] for node in (*ends, *users)])
    shares = []
    for argument, g in zip(ends, grads, strict=False):
        x = body.operands[argument]
        if argument in body.shared:
            g = sum_axes(g, [0], over_batch=not (x.batched or per_row))
        shares.append((x, loop.last(g) if argument in body.states else g))
    for user, g in zip(users, grads[len(ends) :], strict=True):
        # Differentiate by copies, since the histories depend on the operands too.
        copies = {a: copied(body.shared[a]) for a in user.inputs if a in shared}
        operands = [(body.varying | body.shared | copies).get(x, x) for x in user.inputs]
        seed = (lift(user, operands, body.op.length), g)
        own = backward([seed], copies.values(), per_row=per_row, guard_all=guard_all)
        shares += [(body.shared[a], own[copy]) for a, copy in copies.items() if copy in own]
    return shares
