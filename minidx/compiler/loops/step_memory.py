"""The memory of a scan's step: its arguments, states and histories."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal

from minidx.compiler.graph.scans import Body
from minidx.compiler.graph.tensor import Tensor, stored_type
from minidx.compiler.loops.axes import rewritten
from minidx.compiler.loops.ir import Access, Buffer, Counter, Kernel, Loop, Nest, buffers
from minidx.shapes.strides import dense_strides


def _slots(count: int, node: Tensor) -> Access:
    shape = (count, *node.shape)
    return Access(
        Buffer("temporary", math.prod(shape), True, stored_type(node)), 0, dense_strides(shape)
    )


def _slot(slots: Access, number: int = 0) -> Access:
    return Access(slots.buffer, slots.offset + number * slots.strides[0], slots.strides[1:])


class StepMemory:
    """The step is lowered as a separate program, which reads `arguments` as feeds and stores
    `outputs` at `targets`. `loop` then replaces those placeholders with the real buffers.

    `kept` are the nodes whose histories are read.
    """

    def __init__(self, body: Body, kept: Collection[Tensor]) -> None:
        self.arguments: dict[Tensor, Access] = {}
        self.outputs: dict[str, Tensor] = {}
        self.targets: dict[str, Access] = {}
        self._body, self._kept, self._length = body, kept, body.op.length
        self._histories: dict[Tensor, Access] = {}
        self._real: dict[Buffer, Buffer] = {}
        self._strides: dict[Buffer, int] = {}

    def _stand_in(self, kind: Literal["feed", "result", "stored"], place: Access) -> Access:
        self._real[buffer := replace(place.buffer, kind=kind)] = place.buffer
        return replace(place, buffer=buffer)

    def _store(self, node: Tensor, target: Access) -> None:
        name = str(len(self.outputs))
        self.outputs[name], self.targets[name] = node, target

    def add_state(self, state: Tensor, update: Tensor) -> Access:
        """Allocate a state, and return the location of its initial value."""
        if state not in self._kept and update not in self._kept:
            only = _slot(_slots(1, state))
            self.arguments[state] = self._stand_in("stored", only)
            self._store(update, self.arguments[state])
            return only
        # A step's new value is the next one's old value, so both histories are one array.
        slots, reverse = _slots(self._length + 1, state), self._body.op.reverse
        old, new = _slot(slots, reverse), _slot(slots, not reverse)
        self._strides[slots.buffer] = slots.strides[0]
        self._histories[state] = replace(slots, offset=old.offset)
        self._histories.setdefault(update, replace(slots, offset=new.offset))
        self.arguments[state] = self._stand_in("feed", old)
        self._store(update, self._stand_in("result", new))
        return _slot(slots, self._length * reverse)

    def add_operand(self, argument: Tensor, place: Access) -> bool:
        """Returns `False` if the loop already steps through that buffer with another stride."""
        is_slice = argument in self._body.slices
        stride = place.strides[0] if is_slice else 0
        if self._strides.setdefault(place.buffer, stride) != stride:
            return False
        self.arguments[argument] = self._stand_in("feed", _slot(place) if is_slice else place)
        return True

    def history(self, node: Tensor) -> Access:
        if node not in self._histories:
            slots = self._histories[node] = _slots(self._length, node)
            self._strides[slots.buffer] = slots.strides[0]
            self._store(node, self._stand_in("result", _slot(slots)))
        return self._histories[node]

    def loop(self, nests: Sequence[Nest]) -> Loop:
        def real(step: Access | Counter) -> Access | Counter:
            if isinstance(step, Counter):
                return step
            return replace(step, buffer=self._real.get(step.buffer, step.buffer))

        def placed(nest: Nest) -> Nest:
            if isinstance(nest, Loop):  # it steps only through buffers of its own
                return replace(nest, nests=tuple(map(placed, nest.nests)))
            assert isinstance(nest, Kernel)
            return rewritten(nest, real)

        kernels = tuple(map(placed, nests))
        strides = {b: self._strides[b] for b in buffers(kernels) if self._strides.get(b)}
        return Loop(self._length, self._body.op.reverse, kernels, strides)
