"""Deciding which nodes of a frozen graph are computed in integers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from minidx import ops
from minidx.compiler.graph import opset
from minidx.compiler.graph.scans import Body, readers
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.graph.traversal import rewritten
from minidx.export import patterns
from minidx.export.graph import ExportGraph, size
from minidx.export.integers.functions import Function
from minidx.ops.elementwise import leaky_relu

MOVES = opset.View | opset.Reshape | opset.Pad | opset.Concat


def with_simpler_choices(net: ExportGraph) -> ExportGraph:
    """In terms of `relu`, which is a clamp."""

    def rewrite(_: Tensor, node: Tensor) -> Tensor:
        function = patterns.function_of(node)
        if function == "maximum" and all(x.batched for x in node.inputs):
            return node.inputs[1] + ops.relu(node.inputs[0] - node.inputs[1])
        if function == "where" and (found := patterns.match(leaky_relu, node, 1)):
            x, slope = found
            if slope.shape:
                above = ops.relu(x)
                return above + (x - above) * slope
        return node

    return net.rewritten(rewrite)


def is_linear(node: Tensor) -> bool:
    function, varying = patterns.function_of(node), [x.batched for x in node.inputs]
    if function in ("mul", "div"):
        return varying == [True, False] or (function == "mul" and varying == [False, True])
    return function in ("add", "sub", "neg", "copy", "detach")


@dataclass(frozen=True)
class Step:
    """The body of a scan, reading its loop invariants from outside."""

    body: Body
    nodes: list[Tensor]
    updates: list[Tensor]
    kept: dict[Tensor, Tensor]
    """For each history that is read, the node that it is of."""


class Plan:
    """`nodes` has the batched nodes in order, with each scan's before it. The inner nodes of
    `functions` are left out, and `operands` skips them.

    A product with learned weights is in integers. So is what follows from it, unless that only
    leads to something that must be in float.
    """

    def __init__(self, net: ExportGraph) -> None:
        self.net, self.nodes = net, list[Tensor]()
        self.holders: dict[Tensor, Tensor] = {}
        self.steps: dict[Tensor, Step] = {}
        self.scan_of: dict[Tensor, Tensor] = {}
        self.operands: dict[Tensor, list[Tensor]] = {}
        self.ends = set(net.outputs.values())
        histories = readers(outer := net.nodes())
        for node in (node for node in outer if node.batched):
            if node in histories:
                self._open(node, histories[node])
            else:
                self.holders[node] = node
            self.nodes.append(node)
        for node in self.nodes:
            self.operands.setdefault(node, [x for x in node.inputs if x.batched])
        self.functions = self._functions()
        self.users: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
        for node in self.nodes:
            for x in dict.fromkeys(self.operands[node]):
                self.users[x].append(node)
        self.products = self._products()
        self.integers: set[Tensor] = set()

    def _open(self, scan: Tensor, histories: Sequence[Tensor]) -> None:
        body = Body(scan)
        if any(isinstance(node.op, opset.Scan) for node in body.nodes):
            return
        new = rewritten(body.nodes, lambda old, node: body.shared.get(old, node))
        inner = {new[node]: history for node, history in body.varying.items()}
        kept = {history: new[body.read_by(history)] for history in histories}
        step = self.steps[scan] = Step(body, [*inner], [new[x] for x in body.updates], kept)
        self.nodes += step.nodes
        self.holders |= inner
        self.scan_of |= dict.fromkeys(inner, scan)
        self.operands |= {own: [x] for own, x in (body.states | body.slices).items()}
        self.operands[scan] = [*step.updates, *kept.values()]

    def _functions(self) -> dict[Tensor, Function]:
        chains: dict[Tensor, Function] = {}
        for node in self.nodes:
            has_numbers = all(x.batched or isinstance(x.op, opset.Constant) for x in node.inputs)
            before = [chains.get(x, Function(x, ())) for x in self.operands[node]]
            has_one_root = len({f.root for f in before}) == 1
            if isinstance(node.op, opset.Elementwise) and has_numbers and has_one_root:
                root, inner = before[0].root, dict.fromkeys(x for f in before for x in f.nodes)
                if root.shape == node.shape and root.dtype == node.dtype == "float":
                    chains[node] = Function(root, (*inner, node))
        functions = {node: f for node, f in chains.items() if not all(map(is_linear, f.nodes))}
        self.operands |= {node: [f.root] for node, f in functions.items()}
        needed = set(self.ends)
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(self.operands[node])
        self.nodes = [
            node for node in self.nodes if node in needed or isinstance(node.op, opset.Argument)
        ]
        return {node: f for node, f in functions.items() if node in needed}

    def parts_of(self, node: Tensor) -> Sequence[Tensor]:
        """The nodes of the graph that `node` stands for."""
        return self.functions[node].nodes if node in self.functions else [node]

    def describe(self, node: Tensor) -> str:
        return self.net.describe(self.scan_of.get(node, node))

    def _has_learned_weights(self, node: Tensor) -> bool:
        fixed = [x.op.name for x in node.inputs if isinstance(x.op, opset.Stored)]
        is_product = isinstance(node.op, opset.Contract | opset.Gather)
        return is_product and not self.net.constants.learned.isdisjoint(fixed)

    def _products(self) -> set[Tensor]:
        """Not those of a front end: a logarithm needs small values' digits, which integers lack."""
        products, leads_on, front = set[Tensor](), set[Tensor](), set[Tensor]()
        for node in reversed(self.nodes):
            logs = (x for x in self.parts_of(node) if patterns.function_of(x) == "log")
            has_log = not all(map(_is_tame, logs))
            if node in front or (has_log and node in leads_on):
                front.update(self.operands[node])
            elif self._has_learned_weights(node) and not _is_for_each_feature(node):
                products.add(node)
            if node in products or node in leads_on:
                leads_on.update(self.operands[node])
        return products

    def _has_rule(self, node: Tensor) -> bool:
        if node.dtype != "float":
            return False
        if node in self.functions:
            return True
        if isinstance(node.op, opset.Pad):
            return not node.op.fill or node.op.fill == -np.inf
        others = MOVES | opset.Reduce | opset.Fold | opset.Argument | opset.History
        has_form = isinstance(node.op, others) or is_linear(node) or node in self.steps
        has_form |= patterns.function_of(node) == "mul" or node in self.products
        fixed = (self.net.constants.of(x) for x in node.inputs if not x.batched)
        return has_form and all(np.isfinite(values).all() for values in fixed)

    def choose(self, refused: Iterable[Tensor] = ()) -> None:
        """Fill `integers`, which has none of `refused`."""
        able = set(filter(self._has_rule, self.nodes)) - {*refused}
        for scan, step in self.steps.items():
            own = {scan, *step.nodes} & {*self.nodes}
            if own - able or own.isdisjoint(self.products):
                able -= own
        whole = {x for x in able if x in self.products or x in self.scan_of or x in self.steps}
        whole |= {x for x in able if isinstance(x.op, opset.History) and x.inputs[0] in whole}
        while True:
            found = set(whole)
            for node in self.nodes:
                if node in able and not found.isdisjoint(self.operands[node]):
                    found.add(node)
            if not (lost := self._leading_to_floats(found, whole)):
                break
            able -= lost
        # What only moves a float to an integer node moves the integer.
        for node in reversed(self.nodes):
            users = self.users[node]
            feeds_integers = bool(users) and node not in self.ends and found.issuperset(users)
            if feeds_integers and node in able and _keeps_all(node):
                found.add(node)
        self.integers = found

    def _leading_to_floats(self, found: set[Tensor], kept: set[Tensor]) -> set[Tensor]:
        """The nodes in `found`, other than `kept`, that a float would read."""
        lost = set[Tensor]()
        for node in (node for node in reversed(self.nodes) if node in found and node not in kept):
            # A scale or a shift is part of the conversion to float.
            is_free = is_linear(node) and node not in self.functions and not self.operands[node][1:]
            if not is_free and any(x not in found or x in lost for x in self.users[node]):
                lost.add(node)
        return lost

    def entries(self) -> list[Tensor]:
        """The floats outside scans that become integers."""
        read = (x for node in self.nodes if node in self.integers for x in self.operands[node])
        return [x for x in dict.fromkeys(read) if x not in self.integers and x.dtype == "float"]


def _is_tame(node: Tensor) -> bool:
    return isinstance(node.op, opset.Arithmetic) and node.op.origin.is_tame


def _keeps_all(node: Tensor) -> bool:
    """Whether `node` moves all of one array, or takes windows of it."""
    if not isinstance(node.op, opset.View | opset.Reshape | opset.Pad):
        return False
    return size(node) >= size(x := node.inputs[0]) or len(node.shape) > len(x.shape)


def _is_for_each_feature(node: Tensor) -> bool:
    """Whether `node` applies one small matrix to each feature, as `PiecewiseLinear` does."""
    if not isinstance(op := node.op, opset.Contract) or patterns.as_convolution(node):
        return False
    is_small = any(not x.batched and len(x.shape) <= 3 for x in node.inputs)
    return is_small and bool(set(op.left) & set(op.right) & set(op.result))
