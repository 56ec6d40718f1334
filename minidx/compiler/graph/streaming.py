"""Rewriting a causal graph over a whole signal as a stateful graph of one hop."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from minidx.compiler.graph import opset
from minidx.compiler.graph.lookups import dense, is_lookup
from minidx.compiler.graph.program import stored
from minidx.compiler.graph.scans import Body, history, readers
from minidx.compiler.graph.tensor import (
    Tensor,
    apply,
    broadcast,
    concat,
    constant,
    elementwise,
    pad,
    padding_of,
    reshape,
    slab,
    to_index,
    transpose,
    view,
)
from minidx.compiler.graph.traversal import rewritten, sums_rows, topological
from minidx.compiler.precision import is_fixed_point
from minidx.compiler.storage import LINE, Slot
from minidx.shapes import Shape
from minidx.shapes.strides import round_up

STATE = "state"
"""The arena of a stream's state."""

_ZEROS = {opset.Constant(0.0), opset.Elementwise("copy")}
_LOOKS_AHEAD = "it looks ahead, or at the whole signal"
_CHANGES_LENGTH = "it doesn't give one output for each time step or stride"
_USES_POSITION = "it depends on a step's position in the signal"


class NotCausal(Exception):
    def __init__(self, node: Tensor, why: str = _LOOKS_AHEAD) -> None:
        super().__init__(why)
        self.node, self.why = node, why


class NeedsHop(Exception):
    """A stride needs a hop that is `factor` times as long."""

    def __init__(self, factor: int) -> None:
        self.factor = factor


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


class StreamGraph:
    """Builds the graph of one hop, which is `hop` time steps of the input.

    `steps` maps each time-varying node to its counterpart, whose time axis `axes[node]` has the
    steps of one hop. The new graph runs with a batch size of 1, one row for each hop, and `writes`
    update the state. That starts as zeros, apart from the `fills` of fixed-point padding. Some of
    it is `recurrent`. With `has_rings`, a long past is not moved at every step, but indexed.
    """

    def __init__(self, inputs: Mapping[Tensor, int], hop: int, has_rings: bool) -> None:
        self.axes, self.hop, self._has_rings = dict(inputs), hop, has_rings
        self.steps = {x: replace(x, shape=_resized(x.shape, a, hop)) for x, a in inputs.items()}
        self.writes: dict[opset.Stored, Tensor] = {}
        self.fills: dict[opset.Stored, float] = {}
        self.recurrent: list[opset.Stored] = []
        self.size = 0
        self.has_met_time_op = False
        self._delays: dict[Tensor, int] = {}

    def count(self, x: Tensor) -> int:
        """How many time steps of `x` one hop has."""
        return self.steps[x].shape[self.axes[x]]

    def translate(self, outputs: Sequence[Tensor]) -> None:
        histories = readers(nodes := topological(outputs))
        for node in nodes:
            if node in self.steps or self.steps.keys().isdisjoint(node.inputs):
                continue
            if sums_rows(node) or (
                not isinstance(node.op, opset.View) and self._delays.keys() & node.inputs
            ):
                raise NotCausal(node)
            if node in histories:
                self._scan(node, histories[node])
            elif is_lookup(node) and node.inputs[0].batched:
                self.translate([same := dense(node)])
                self.steps[node], self.axes[node] = self.steps[same], self.axes[same]
            elif isinstance(node.op, opset.View):
                self._view(node, node.op.mapping)
            elif isinstance(node.op, opset.Pad):
                self._pad(node, node.op.fill)
            else:
                axis = self.axes[node] = self._time_axis(node)
                inputs = tuple(self.steps.get(x, x) for x in node.inputs)
                shape = _resized(node.shape, axis, self._shared_count(node))
                self.steps[node] = replace(node, inputs=inputs, shape=shape)
        for y in outputs:
            if y not in self.steps or y in self._delays:
                raise NotCausal(y, _CHANGES_LENGTH)

    def _shared_count(self, node: Tensor) -> int:
        if len(counts := {self.count(x) for x in node.inputs if x in self.axes}) > 1:
            raise NotCausal(node, "it combines signals of different rates")
        return counts.pop()

    def _time_axis(self, node: Tensor) -> int:
        """The time axis in the result of an op that treats each step independently."""
        timed = [(k, x, self.axes[x]) for k, x in enumerate(node.inputs) if x in self.axes]
        _, first, axis = timed[0]
        match node.op:
            case opset.Elementwise():
                back = axis - len(first.shape)
                fixed = [x for x in node.inputs if x not in self.axes and len(x.shape) >= -back]
                if any(x.shape[back] > 1 for x in fixed):
                    raise NotCausal(node, _USES_POSITION)
                found = {len(node.shape) + axis - len(x.shape) for _, x, axis in timed}
            case opset.Reduce(axes=axes) if axis not in axes:
                found = {axis - sum(other < axis for other in axes)}
            case opset.Contract(left, right, result):
                letters = {(left, right)[k][axis] for k, _, axis in timed}
                uses = sum(letter in term for letter in letters for term in (left, right))
                found = {result.find(letter) for letter in letters} if uses == len(timed) else set()
            case opset.Reshape() | opset.Indices():
                before = math.prod(first.shape[:axis])
                places = (a for a, size in enumerate(node.shape) if size == first.shape[axis])
                found = set([a for a in places if math.prod(node.shape[:a]) == before][:1])
            case opset.Concat(along) if along != axis and len(timed) == len(node.inputs):
                found = {axis for _, _, axis in timed}
            case opset.Gather() if axis < len(first.shape) - 1:
                found = {axis}
            case _:
                found = set()
        if len(found) != 1 or -1 in found:
            raise NotCausal(node)
        return found.pop()

    def _state(self, shape: Shape) -> opset.Stored:
        place = opset.Stored(STATE, f"state {self.size}", Slot.dense(shape, self.size))
        self.size = round_up(place.slot.end, LINE // 8)
        return place

    def _scan(self, scan: Tensor, histories: Sequence[Tensor]) -> None:
        body = Body(scan)
        if any(self.axes.get(x, 0) for x in body.slices.values()):
            raise NotCausal(scan, "it runs along another axis than the layers before it")
        self.has_met_time_op = True
        if body.op.reverse or any(x in self.axes for x in (body.states | body.shared).values()):
            raise NotCausal(scan)
        if any(x not in self.axes for x in body.slices.values()):
            raise NotCausal(scan, _USES_POSITION)
        places, starts = [self._state(state.shape) for state in body.states], []
        for initial, place in zip(body.states.values(), places, strict=True):
            value = stored(place, initial.dtype)
            if {node.op for node in topological([initial])} - _ZEROS:
                self.writes[has_begun := self._state(())] = constant(1, dtype=value.dtype)
                flag = stored(has_begun, value.dtype)
                value = elementwise("where", flag, value, initial, dtype=value.dtype)
            starts.append(broadcast(value, initial.shape, True))
        slices, kept = (
            [self.steps[x] for x in body.slices.values()],
            [*map(body.read_by, histories)],
        )
        if (count := self._shared_count(scan)) > 1:
            operands = (*starts, *slices, *body.shared.values())
            short = replace(scan, op=replace(body.op, length=count), inputs=operands)
            last = [history(short, place)[-1] for place in body.op.updates]
            steps = [history(short, body.nodes.index(node)) for node in kept]
        else:
            given = body.shared | dict(zip(body.states, starts, strict=True))
            given |= {a: reshape(x, a.shape) for a, x in zip(body.slices, slices, strict=True)}
            new = rewritten([*body.updates, *kept], lambda old, node: given.get(old, node))
            last = [new[update] for update in body.updates]
            steps = [reshape(new[node], (1, *node.shape)) for node in kept]
        self.writes |= zip(places, last, strict=True)
        self.recurrent += places
        self.steps |= zip(histories, steps, strict=True)
        self.axes |= dict.fromkeys(histories, 0)

    def _pad(self, node: Tensor, fill: float) -> None:
        """Padding in time becomes a delay, which the view that reads it applies."""
        (x,), (before, after) = node.inputs, padding_of(node)
        axis = self.axes[node] = self.axes[x]
        if before[axis] + after[axis]:
            self.has_met_time_op = True
            if fill and not is_fixed_point(node.dtype):
                raise NotCausal(node, "it pads the signal with something other than zeros")
            self._delays[node] = before[axis]
        widths = ((*w[:axis], 0, *w[axis + 1 :]) for w in (before, after))
        self.steps[node] = pad(self.steps[x], next(widths), next(widths), fill)

    def _view(self, node: Tensor, mapping: opset.IndexMap) -> None:
        (x,) = node.inputs
        axis, source = self.axes[x], self.steps[x]
        along = [(a, step) for a, (of, step) in enumerate(mapping.steps) if of == axis]
        self.has_met_time_op |= len(along) > 1
        if not 0 < len(along) < 3 or (stride := along[0][1]) < 1:
            raise NotCausal(node, _CHANGES_LENGTH)
        length = (x.inputs[0] if x in self._delays else x).shape[axis]
        windows = node.shape[time := along[0][0]]
        if windows not in (length // stride, -(-length // stride)) or windows == 1 < stride:
            raise NotCausal(node, _CHANGES_LENGTH)
        taps, gap = (node.shape[along[1][0]], along[1][1]) if along[1:] else (1, 1)
        delays = [self._delays.get(x, 0) - mapping.starts[axis] - k * gap for k in range(taps)]
        if min(delays) <= -stride:
            raise NotCausal(node, 'it looks ahead; a convolution needs padding="causal"')
        if (count := self.count(x)) % stride:
            raise NeedsHop(stride // math.gcd(count, stride))
        if self._has_rings and count == 1:
            source, start = self._delayed(source, axis, delays), 0
            steps = tuple((of, 1 if of == axis else step) for of, step in mapping.steps)
        else:
            past, steps = max(*delays, 0), mapping.steps
            fill = x.op.fill if isinstance(x.op, opset.Pad) else 0
            source, start = self._after_past(source, axis, past, fill), past - delays[0]
        mapping = opset.IndexMap(_resized(mapping.starts, axis, start), steps)
        self.axes[node] = time
        self.steps[node] = view(source, mapping, _resized(node.shape, time, count // stride))

    def _after_past(self, x: Tensor, axis: int, past: int, fill: float) -> Tensor:
        """`x`, with that many of its earlier steps before it."""
        if not past:
            return x
        place = self._state(_resized(x.shape, axis, past))
        self.fills[place] = fill
        joined = concat([stored(place, x.dtype), x], axis)
        self.writes[place] = slab(joined, axis, x.shape[axis], joined.shape[axis])
        return joined

    def _delayed(self, x: Tensor, axis: int, delays: Sequence[int]) -> Tensor:
        """`x` at each of `delays` steps ago, stacked along `axis`. A ring buffer holds its past."""
        if not (length := max(delays)):
            return x
        width = math.prod(x.shape)
        cursor, ring = self._state(()), self._state((length, width))
        columns, now = transpose(stored(ring), (1, 0)), reshape(x, (1, width))

        def ahead(count: int) -> Tensor:
            """The index in the ring that is `count` after the oldest value's."""
            place = stored(cursor) + count
            return apply("where", place < length, place, place - length)

        def row(count: int) -> Tensor:
            index = to_index(broadcast(ahead(count), (1, 1), True))
            return Tensor(opset.Indices(length, 0), (index,), (1, 1), True, dtype="int32")

        self.writes[cursor] = ahead(1)
        self.writes[ring] = Tensor(opset.Put(), (now, row(0), stored(ring)), (length, width), False)
        parts = [
            Tensor(opset.Gather(), (columns, row(length - delay)), now.shape, True)
            if delay
            else now
            for delay in delays
        ]
        taps = reshape(concat(parts, 0), (len(delays), *_without(x.shape, axis)))
        return transpose(taps, [*range(1, axis + 1), 0, *range(axis + 1, len(x.shape))])
