"""Rewriting a causal graph over a whole signal as a stateful graph of one time step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from minidx.compiler.graph import opset
from minidx.compiler.graph.lookups import dense, is_lookup
from minidx.compiler.graph.program import stored
from minidx.compiler.graph.scans import Body, readers
from minidx.compiler.graph.tensor import (
    Tensor,
    apply,
    broadcast,
    concat,
    constant,
    pad,
    padding_of,
    reshape,
    rewritten,
    sums_rows,
    to_index,
    topological,
    transpose,
    view,
)
from minidx.compiler.storage import LINE, Slot
from minidx.shapes import Shape
from minidx.shapes.strides import round_up

STATE = "state"
"""The arena of a stream's state. It starts as zeros."""

_ZEROS = {opset.Constant(0.0), opset.Elementwise("copy")}
_LOOKS_AHEAD = "it looks ahead, or at the whole signal"
_CHANGES_LENGTH = "it doesn't give one output for each time step"
_USES_POSITION = "it depends on a step's position in the signal"


class NotCausal(Exception):
    def __init__(self, node: Tensor, why: str = _LOOKS_AHEAD) -> None:
        super().__init__(why)
        self.node, self.why = node, why


def _one_step(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


class StreamGraph:
    """Builds the graph of one time step.

    `steps` maps each time-varying node to its counterpart, whose time axis `axes[node]` has size 1.
    The new graph runs with a batch size of 1, one row for each step, and `writes` update the state.
    """

    def __init__(self, inputs: Mapping[Tensor, int]) -> None:
        self.axes = dict(inputs)
        self.steps = {x: replace(x, shape=_one_step(x.shape, axis)) for x, axis in inputs.items()}
        self.writes: dict[opset.Stored, Tensor] = {}
        self.size = 0
        self.has_met_time_op = False
        (self._length,) = {x.shape[axis] for x, axis in inputs.items()}
        self._delays: dict[Tensor, int] = {}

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
                self.steps[node] = replace(node, inputs=inputs, shape=_one_step(node.shape, axis))
        for y in outputs:
            if y not in self.steps or y in self._delays:
                raise NotCausal(y, _CHANGES_LENGTH)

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
                places = (a for a, size in enumerate(node.shape) if size == self._length)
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
        given = body.shared | {a: reshape(self.steps[x], a.shape) for a, x in body.slices.items()}
        places = [self._state(state.shape) for state in body.states]
        for (state, initial), place in zip(body.states.items(), places, strict=True):
            value = stored(place)
            if {node.op for node in topological([initial])} - _ZEROS:
                self.writes[has_begun := self._state(())] = constant(1)
                value = apply("where", stored(has_begun), value, initial)
            given[state] = broadcast(value, state.shape, True)
        kept = [body.read_by(reader) for reader in histories]
        new = rewritten([*body.updates, *kept], lambda old, node: given.get(old, node))
        for place, update in zip(places, body.updates, strict=True):
            self.writes[place] = new[update]
        for reader, node in zip(histories, kept, strict=True):
            self.steps[reader], self.axes[reader] = reshape(new[node], (1, *node.shape)), 0

    def _pad(self, node: Tensor, fill: float) -> None:
        """Padding in time becomes a delay, which the view that reads it applies."""
        (x,), (before, after) = node.inputs, padding_of(node)
        axis = self.axes[node] = self.axes[x]
        if before[axis] + after[axis]:
            self.has_met_time_op = True
            if fill:
                raise NotCausal(node, "it pads the signal with something other than zeros")
            self._delays[node] = before[axis]
        widths = ((*w[:axis], 0, *w[axis + 1 :]) for w in (before, after))
        self.steps[node] = pad(self.steps[x], next(widths), next(widths), fill)

    def _view(self, node: Tensor, mapping: opset.IndexMap) -> None:
        (x,) = node.inputs
        axis, source = self.axes[x], self.steps[x]
        along = [(a, step) for a, (of, step) in enumerate(mapping.steps) if of == axis]
        self.has_met_time_op |= len(along) > 1
        if (
            not along
            or len(along) > 2
            or (node.shape[along[0][0]], along[0][1]) != (self._length, 1)
        ):
            raise NotCausal(node, _CHANGES_LENGTH)
        count, gap = (node.shape[along[1][0]], along[1][1]) if along[1:] else (1, 1)
        delays = [self._delays.get(x, 0) - mapping.starts[axis] - k * gap for k in range(count)]
        if min(delays) < 0:
            raise NotCausal(node, 'it looks ahead; a convolution needs padding="causal"')
        starts = tuple(start * (a != axis) for a, start in enumerate(mapping.starts))
        steps = tuple((of, 1 if of == axis else step) for of, step in mapping.steps)
        self.axes[node] = along[0][0]
        self.steps[node] = view(
            self._delayed(source, axis, delays),
            opset.IndexMap(starts, steps),
            _one_step(node.shape, along[0][0]),
        )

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
