"""Building a `Scan` from an ordinary graph of one step, and inspecting its body."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from minidx.compiler.graph import opset
from minidx.compiler.graph.lookups import dense, is_lookup
from minidx.compiler.graph.simplify import Simplifier
from minidx.compiler.graph.tensor import Tensor, as_float, broadcast, stored_type, zeros
from minidx.compiler.graph.traversal import as_data, from_data, rewritten, sums_rows, topological
from minidx.errors import ConfigError
from minidx.shapes import Shape, only_shapes


def _argument(like: Tensor, shape: Shape, batched: bool = True) -> Tensor:
    return Tensor(opset.Argument(-1), (), shape, batched, stored_type(like))


def _for_each_row(x: Tensor) -> Tensor:
    return broadcast(as_float(x), x.shape, True)


@dataclass
class ScanBuilder:
    """`state` and `slice` return placeholders from which to compute one step, and `close` builds
    the scan. Everything else that the step reads is loop-invariant, and stays outside.

    `vmap` uses only the `slices`, and `keeps_shared` those that all rows share.
    """

    length: int
    reverse: bool = False
    keeps_shared: bool = False
    _states: dict[Tensor, Tensor] = field(default_factory=dict)
    slices: dict[Tensor, Tensor] = field(default_factory=dict)
    # The derivatives that the step takes: what each y reads, and its sources.
    _derivatives: list[tuple[set[Tensor], Collection[Tensor]]] = field(default_factory=list)

    def state(self, initial: Tensor) -> Tensor:
        self._states[state := _argument(initial, initial.shape)] = _for_each_row(initial)
        return state

    def slice(self, sequence: Tensor) -> Tensor:
        sequence = sequence if self.keeps_shared else _for_each_row(sequence)
        self.slices[part := _argument(sequence, sequence.shape[1:], sequence.batched)] = sequence
        return part

    def close(self, updates: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        """The history of each of `outputs`. `updates` are the states' next values, in order."""
        if only_shapes.get():
            return [zeros((self.length, *y.shape)) for y in outputs]
        self.check_derivatives(updates)
        varying = {*self._states, *self.slices}
        for node in topological([*updates, *outputs]):
            if not (varying.isdisjoint(node.inputs)):
                varying.add(node)
        if lookups := set(filter(is_lookup, varying)):  # a loop holds only dense kernels
            new = rewritten([*updates, *outputs], lambda old, x: dense(x) if old in lookups else x)
            return self.close([new[x] for x in updates], [new[x] for x in outputs])
        roots = [
            x
            if x in varying
            else Tensor(opset.Elementwise("copy"), (x,), x.shape, True, stored_type(x))
            for x in (*updates, *outputs)
        ]
        varying.update(roots)
        nodes = topological(roots)
        inner = [node for node in nodes if node in varying and node.inputs]
        if any(map(sums_rows, inner)):
            raise ConfigError("the step of a scan can't sum over the batch; do that outside")
        read = dict.fromkeys(x for node in inner for x in node.inputs if x not in varying)
        shared = [x for x in read if not isinstance(x.op, opset.Constant)]
        slices = [node for node in nodes if node in self.slices]
        outer = [*self._states, *slices, *shared]
        arguments = {
            x: replace(x, op=opset.Argument(number), inputs=()) for number, x in enumerate(outer)
        }
        simplify = Simplifier(arguments.values())
        new = rewritten(
            roots, lambda old, node: arguments[old] if old in arguments else simplify(old, node)
        )
        body = [*dict.fromkeys([*arguments.values(), *topological(new[x] for x in roots)])]
        places = [body.index(new[x]) for x in roots]
        op = opset.Scan(
            as_data(body), tuple(places[: len(updates)]), len(slices), self.length, self.reverse
        )
        operands = (*self._states.values(), *(self.slices[x] for x in slices), *shared)
        scan = Tensor(op, operands, (), True)
        return [history(scan, place) for place in places[len(updates) :]]

    def check_derivatives(self, updates: Sequence[Tensor]) -> None:
        """A derivative in a step sees only that step, so an outer source must have no other way
        to `y`. `open_scans` no longer has this scan, and the one around it checks in turn."""
        origins = {own: [x] for own, x in (self._states | self.slices).items()}
        for state, update in zip(self._states, updates, strict=True):
            origins[state].append(update)
        while self._derivatives:
            read, sources = self._derivatives.pop()
            hidden, waiting = set[Tensor](), dict(origins)
            while arrived := waiting.keys() & (read | hidden):
                hidden.update(topological(x for own in arrived for x in waiting.pop(own)))
            outer = [x for x in sources if origins.keys().isdisjoint(topological([x]))]
            if not hidden.isdisjoint(outer):
                raise ConfigError(
                    "a step of this scan takes a derivative by a tensor from outside, which also "
                    "reaches y through the state or xs. For the whole derivative, take it after "
                    "the scan. To hold the state fixed, pass the tensor in the state, and "
                    "differentiate by that member"
                )
            for around in open_scans.get()[-1:]:
                around._derivatives.append((read | hidden, outer))

    def last(self, steps: Tensor) -> Tensor:
        """The value in a history for the step that runs last."""
        return steps[0 if self.reverse else -1]


open_scans = ContextVar[tuple[ScanBuilder, ...]]("open_scans", default=())
"""The scans whose steps are being traced, outermost first."""


def note_derivative(y: Tensor, sources: Collection[Tensor]) -> None:
    for loop in open_scans.get()[-1:]:
        loop._derivatives.append((set(topological([y])), sources))


def for_each_step(make: Callable[[Shape], Tensor], shape: Shape) -> Tensor:
    """`make(shape)`, with a value of its own for each step of the scans that are open."""
    loops = open_scans.get()
    values = make((*(loop.length for loop in loops), *shape))
    for loop in loops:
        values = loop.slice(values)
    return values


def history(scan: Tensor, place: int) -> Tensor:
    op = scan.op
    assert isinstance(op, opset.Scan)
    if 0 <= place - len(op.updates) < op.sequences:
        return scan.inputs[place]
    _, _, shape, _, dtype = op.body[place]
    dtype = "float" if dtype == "int32" else dtype
    return Tensor(opset.History(place), (scan,), (op.length, *shape), True, dtype)


class Body:
    """One step of `scan` as tensors.

    `states`, `slices` and `shared` (the loop invariants) map arguments to the scan's operands.
    `varying` maps each node that may differ between steps to its history.
    """

    def __init__(self, scan: Tensor) -> None:
        op = scan.op
        assert isinstance(op, opset.Scan)
        self.op, self.nodes = op, from_data(op.body)
        pairs = list(zip(self.nodes, scan.inputs, strict=False))
        ends = len(op.updates), len(op.updates) + op.sequences
        self.states, self.slices = dict(pairs[: ends[0]]), dict(pairs[ends[0] : ends[1]])
        self.shared = dict(pairs[ends[1] :])
        self.operands = dict(pairs)
        self.updates = [self.nodes[place] for place in op.updates]
        self.varying = {
            node: history(scan, place)
            for place, node in enumerate(self.nodes)
            if (node.inputs or place < ends[1]) and not isinstance(node.op, opset.Scan)
        }

    def read_by(self, reader: Tensor) -> Tensor:
        """The node whose values a `History` holds."""
        assert isinstance(reader.op, opset.History)
        return self.nodes[reader.op.place]


def readers(nodes: Iterable[Tensor]) -> dict[Tensor, list[Tensor]]:
    """The `History` nodes of each scan."""
    found = defaultdict(list)
    for node in nodes:
        if isinstance(node.op, opset.History):
            found[node.inputs[0]].append(node)
    return found
