"""Lowering a program to loop nests: one for each materialized value, followed by fusion."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from minidx.compiler.graph import opset
from minidx.compiler.graph.opset import IndexMap, Stored
from minidx.compiler.graph.program import Program
from minidx.compiler.graph.scans import Body, readers
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.graph.traversal import sums_rows
from minidx.compiler.loops import ir
from minidx.compiler.loops.fusion import Job, fuse
from minidx.compiler.loops.indexing import Counters
from minidx.compiler.loops.inlining import choose_materialized, regroups, squeezed
from minidx.compiler.loops.ir import Access, Buffer, Kernel, Nest, Reduction, Store
from minidx.compiler.loops.layouts import channel_axis
from minidx.compiler.loops.step_memory import StepMemory
from minidx.compiler.precision import DType
from minidx.compiler.storage import Slot, strides_along
from minidx.errors import ConfigError
from minidx.shapes import Shape
from minidx.shapes.strides import dense_strides

_FILLED_WHOLE = opset.Elementwise | opset.Reduce | opset.Contract | opset.Concat


def lower(program: Program, *, has_guards: bool = False, channels_last: bool = False) -> list[Nest]:
    """The nests that compute `program`, in the order in which they run. With `has_guards`, padding
    is tested for where it is read, and takes no memory. `channels_last` lays out the images."""
    results = {
        name: Access(
            Buffer("result", math.prod(x.shape), True, x.dtype, name), 0, dense_strides(x.shape)
        )
        for name, x in program.results.items()
    }
    nests = fuse(_Lowering(program, {}, results, has_guards, channels_last).jobs)
    # Puts update tables in place, so they run after every read of the old rows.
    return sorted(nests, key=lambda nest: isinstance(nest, ir.Sparse) and nest.kind == "put")


def _overlaps(mapping: IndexMap, shape: Shape) -> bool:
    """Whether two elements of a view may be the same element of its source."""
    reach = [0] * len(mapping.starts)
    pairs = zip(mapping.steps, shape, strict=True)
    for step, axis, size in sorted((abs(step), axis, n) for (axis, step), n in pairs if n > 1):
        if step <= reach[axis]:
            return True
        reach[axis] += step * (size - 1)
    return False


def _borders(
    place: Access, shape: Shape, starts: Shape, inside: Shape, fill: float
) -> list[Kernel]:
    """Fill the padding alone, if it lies in contiguous runs."""
    whole, box, borders = ir.fill(place.buffer, fill), [*shape], []
    for axis, (start, size, stride) in enumerate(zip(starts, inside, place.strides, strict=True)):
        for at, length in ((0, start), (start + size, shape[axis] - start - size)):
            if length and stride == 1:
                return [whole]
            if length:
                box[axis] = length
                strides = tuple(s for s, n in zip(place.strides, box, strict=True) if n > 1)
                store = Store(Access(place.buffer, place.offset + at * stride, strides), 0)
                borders.append(replace(whole, shape=squeezed(tuple(box)), stores=(store,)))
        box[axis], place = size, replace(place, offset=place.offset + start * stride)
    return borders


class _Lowering:
    """`_memory` maps each materialized tensor to its location, with strides over its own axes."""

    def __init__(
        self,
        program: Program,
        given: Mapping[Tensor, Access],
        results: Mapping[str, Access],
        has_guards: bool = False,
        channels_last: bool = False,
    ) -> None:
        self.jobs: list[Job] = []
        self._channels_last = channels_last
        self._memory, self._is_step = dict(given), bool(given)
        # The step of a scan may compute a value directly into its history.
        self._destinations = {
            x: results[name]
            for name, x in program.results.items()
            if given and results[name].buffer.kind == "result" and isinstance(x.op, _FILLED_WHOLE)
        }
        self._materialized = choose_materialized(program, has_guards=has_guards)
        histories = readers(nodes := program.nodes())
        dtypes = {node.op: node.dtype for node in nodes if isinstance(node.op, Stored)}
        self._places = {p: self._stored(p, dtypes.get(p, "float")) for p in program.places()}
        # A temporary shaped like a stored array is laid out like it, so both are read in one order.
        self._layouts = {place.slot.shape: place.slot.strides for place in self._places}
        for node in (node for node in nodes if node not in self._memory):
            if node in histories:
                self._scan(Body(node), histories[node])
            elif (place := self._existing(node)) is not None:
                self._memory[node] = place
            elif node in self._materialized.nodes:
                self._memory[node] = self._materialize(node)
        for name, node in program.results.items():
            if self._memory.get(node) is not results[name]:
                self._store(node, results[name])
        for stored, node in program.writes.items():
            if isinstance(node.op, opset.Put):
                self._put(node, self._places[stored])
            else:
                self._store(node, self._places[stored])

    @staticmethod
    def _stored(place: Stored, dtype: DType) -> Access:
        slot = place.slot
        size = slot.end - slot.offset
        buffer = Buffer("stored", size, False, dtype, place.arena, slot.offset, place.name)
        return Access(buffer, 0, slot.strides)

    def _existing(self, node: Tensor) -> Access | None:
        size, strides = math.prod(node.shape), dense_strides(node.shape)
        match node.op:
            case opset.Feed(name):
                return Access(Buffer("feed", size, True, node.dtype, name), 0, strides)
            case opset.ConstantArray(values):
                return Access(Buffer("constant", size, False, values=values), 0, strides)
            case Stored():
                return self._places[node.op]
        if regroups(node) and node.inputs[0] in self._memory:
            source = self._memory[node.inputs[0]]
            if source.strides == dense_strides(node.inputs[0].shape):
                return replace(source, strides=strides)
        return None

    def _temporary(self, node: Tensor, strides: Shape | None = None) -> Access:
        is_free = not node.batched and node not in self._materialized.row_major
        strides = (
            strides or (is_free and self._layouts.get(node.shape)) or dense_strides(node.shape)
        )
        size = Slot(node.shape, 0, strides).end
        return Access(Buffer("temporary", size, node.batched, node.dtype), 0, strides)

    def _store(
        self, node: Tensor, target: Access, fills: Iterable[Kernel] = (), *, adds: bool = False
    ) -> None:
        """Store `node` at `target`, right after `fills`."""
        loops = Counters(node.shape, self._memory)
        value = loops.value(node, loops.index)
        store = Store(loops.access(target, loops.index), value, adds)
        kernel = Kernel(squeezed(node.shape), node.batched, None, loops.listing.code, (store,))
        self.jobs.append(Job(kernel, tuple(fills)))

    def _materialize(self, node: Tensor) -> Access:
        if isinstance(node.op, opset.Gather | opset.Scatter):
            return self._sparse(node)
        strides = dense_strides(node.shape) if regroups(node) else self._along_channels(node)
        target = self._destinations.get(node) or self._temporary(node, strides)
        x = node.inputs[0]
        match node.op:
            case opset.Reduce() | opset.Contract():
                self._reduce(node, target)
            case opset.Fold(mapping):
                adds = _overlaps(mapping, x.shape)
                has_gaps = adds or math.prod(x.shape) < math.prod(node.shape)
                through = Access(target.buffer, *mapping.locate(target.strides))
                self._store(x, through, [ir.fill(target.buffer, 0.0)] * has_gaps, adds=adds)
            case opset.Pad(starts, fill):
                corner = sum(at * stride for at, stride in zip(starts, target.strides, strict=True))
                fills = _borders(target, node.shape, starts, x.shape, fill)
                self._store(x, replace(target, offset=corner), fills)
            case opset.Concat(axis):
                offset = target.offset
                for part in node.inputs:
                    self._store(part, replace(target, offset=offset))
                    offset += part.shape[axis] * target.strides[axis]
            case _ if regroups(node):
                self._store(x, replace(target, strides=dense_strides(x.shape)))
            case _:
                self._store(node, target)
        return target

    def _along_channels(self, node: Tensor) -> Shape | None:
        is_free = node.batched and node not in self._materialized.row_major
        if not (self._channels_last and is_free and len(squeezed(node.shape)) > 1):
            return None
        if isinstance(node.op, opset.Reduce | opset.Contract):
            x, code = node, self._reduction(node).term
        else:
            x = (
                node.inputs[0]
                if isinstance(node.op, opset.Pad | opset.Concat | opset.Fold)
                else node
            )
            (loops := Counters(x.shape, self._memory)).value(x, loops.index)
            code = loops.listing.code
        axis = channel_axis(code, x.shape, is_product=isinstance(node.op, opset.Contract))
        if axis is not None and isinstance(node.op, opset.Fold):
            axis = node.op.mapping.steps[axis][0]
        return None if axis is None else strides_along(axis, node.shape, node.shape[axis])

    def _reduction(self, node: Tensor) -> Reduction:
        x, kind = node.inputs[0], node.op.kind if isinstance(node.op, opset.Reduce) else "sum"
        # `shape` is the result's, then the reduced axes. `terms` has each operand's axes in it.
        if isinstance(op := node.op, opset.Contract):
            sizes = dict(zip(op.left + op.right, x.shape + node.inputs[1].shape, strict=True))
            letters = list(dict.fromkeys(op.result + op.left + op.right))
            shape = tuple(sizes[letter] for letter in letters)
            terms = [[*map(letters.index, term)] for term in (op.left, op.right)]
        else:
            assert isinstance(op, opset.Reduce)
            order = [a for a in range(len(x.shape)) if a not in op.axes] + list(op.axes)
            shape = tuple(x.shape[axis] for axis in order)
            terms = [[*map(order.index, sorted(order))]]
        loops, pairs = Counters(shape, self._memory), zip(node.inputs, terms, strict=True)
        factors = tuple(loops.value(x, tuple(loops.index[a] for a in axes)) for x, axes in pairs)
        last = (
            loops.listing.add(ir.Apply("mul", factors, node.dtype))
            if len(factors) > 1
            else factors[0]
        )
        term, reduced = loops.listing.code[: last + 1], squeezed(shape[len(node.shape) :])
        return Reduction(kind, reduced, sums_rows(node), term)

    def _reduce(self, node: Tensor, target: Access) -> None:
        reduction, outer = self._reduction(node), Counters(node.shape, self._memory)
        is_trivial = not reduction.shape and not reduction.over_rows
        body: ir.Code = reduction.term if is_trivial else (ir.Reduced(),)
        store = Store(outer.access(target, outer.index), len(body) - 1)
        kernel = Kernel(squeezed(node.shape), node.batched, reduction, body, (store,))
        self.jobs.append(Job(replace(kernel, reduction=None) if is_trivial else kernel))

    def _location(self, node: Tensor) -> Access | None:
        """The location of `node`, if it is in memory or is a view of something that is."""
        if node in self._memory:
            return self._memory[node]
        loops = Counters(node.shape, self._memory)
        value = loops.value(node, loops.index)
        if not isinstance(place := loops.listing.code[value], Access):
            return None
        strides = iter(place.strides)
        dense = zip(node.shape, dense_strides(node.shape), strict=True)
        return replace(place, strides=tuple(next(strides) if n > 1 else s for n, s in dense))

    def _scan(self, body: Body, histories: Sequence[Tensor]) -> None:
        step = StepMemory(body, {body.read_by(reader) for reader in histories})
        for (state, initial), update in zip(body.states.items(), body.updates, strict=True):
            self._store(initial, step.add_state(state, update))
        for argument, operand in (body.slices | body.shared).items():
            # The loop around this one steps through its own arguments, so those are copied.
            place = None if self._is_step and argument in body.slices else self._location(operand)
            if place is None or not step.add_operand(argument, place):
                self._store(operand, place := self._temporary(operand))
                step.add_operand(argument, place)
        self._memory |= {reader: step.history(body.read_by(reader)) for reader in histories}
        inner = _Lowering(Program(step.outputs), step.arguments, step.targets)
        self.jobs.append(Job(step.loop(fuse(inner.jobs))))

    def _in_memory(self, node: Tensor, strides: Shape, axis: int) -> Access:
        """`node` in memory, contiguous along `axis`. If necessary it is copied, with `strides`."""
        place = self._location(node)
        is_usable = place and place.buffer.batched == node.batched and place.strides[axis] == 1
        if not place or not is_usable or (node.batched and place.strides != strides):
            place = self._temporary(node, strides)
            self._store(node, place)
        return place

    def _row_major(self, node: Tensor) -> Access:
        return self._in_memory(node, dense_strides(node.shape), -1)

    def _sparse(self, node: Tensor) -> Access:
        operand, listed = node.inputs
        if isinstance(node.op, opset.Scatter):
            like = (0,) if node.batched else self._layouts.get(node.shape, (0,))
            table = self._temporary(node, like if like[0] == 1 else (1, node.shape[0]))
            kind: ir.SparseKind = "scatter_named" if node.op.named_only else "scatter"
            kind = "segment_sum" if node.batched else kind
            self._add_sparse(kind, listed, self._row_major(operand), table, node.shape[0])
            return table
        dense, width = self._temporary(node), node.shape[-1]
        self._add_sparse("gather", listed, dense, self._in_memory(operand, (1, width), 0), width)
        return dense

    def _put(self, node: Tensor, table: Access) -> None:
        values, listed, _ = node.inputs
        by_column = replace(table, strides=table.strides[::-1])
        self._add_sparse("put", listed, self._row_major(values), by_column, node.shape[1])

    def _add_sparse(
        self, kind: ir.SparseKind, listed: Tensor, dense: Access, table: Access, width: int
    ) -> None:
        if listed.inputs[0].dtype == "float":
            raise ConfigError("an input that is read as indices must be so in inference mode too")
        indices = self._row_major(listed)
        nest = ir.Sparse(
            kind,
            (*listed.shape, width),
            replace(indices, strides=(*indices.strides, 0)),
            replace(dense, strides=(*dense.strides[:-1], 0, 1)),
            replace(table, strides=(*[0] * len(listed.shape), 1)),
            pitch=table.strides[1],
        )
        self.jobs.append(Job(nest))
