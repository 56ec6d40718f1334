"""Building loop bodies: reading tensors at affine indices, through any views in between."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from minidx.compiler.graph import opset
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.loops import ir
from minidx.compiler.loops.inlining import is_alias
from minidx.compiler.loops.ir import Access, Listing
from minidx.shapes import Shape
from minidx.shapes.strides import dense_strides

_Form: TypeAlias = tuple[int, ...]
"""An affine index along one axis: a constant, then a coefficient for each loop counter."""

_Index: TypeAlias = tuple[_Form, ...]


class Counters:
    """The loop counters of a nest over `shape`, and the code that reads tensors at them."""

    def __init__(self, shape: Shape, memory: dict[Tensor, Access]) -> None:
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        self.index: _Index = tuple((0, *(int(a == b) for b in axes)) for a in range(len(shape)))
        self.listing = Listing()
        self._zero: _Form = (0,) * (len(axes) + 1)
        self._memory = memory
        self._values: dict[tuple[Tensor, _Index], int] = {}

    def _combine(self, start: int, factors: Sequence[int], forms: Sequence[_Form]) -> _Form:
        total = (start, *self._zero[1:])
        for factor, form in zip(factors, forms, strict=True):
            total = tuple(t + factor * f for t, f in zip(total, form, strict=True))
        return total

    def access(self, place: Access, index: _Index) -> Access:
        form = self._combine(place.offset, place.strides, index)
        return Access(place.buffer, form[0], form[1:])

    def operand_index(self, node: Tensor, operand: Tensor, index: _Index) -> _Index:
        if isinstance(node.op, opset.View):
            steps = node.op.mapping.steps
            return tuple(
                self._combine(start, [step * (source == axis) for source, step in steps], index)
                for axis, start in enumerate(node.op.mapping.starts)
            )
        if isinstance(node.op, opset.Reshape):
            forms = (form for form, size in zip(index, node.shape, strict=True) if size != 1)
            return tuple(self._zero if size == 1 else next(forms) for size in operand.shape)
        last = zip(index[len(index) - len(operand.shape) :], operand.shape, strict=True)
        return tuple(self._zero if size == 1 else form for form, size in last)

    def value(self, node: Tensor, index: _Index) -> int:
        if (node, index) not in self._values:
            self._values[node, index] = self._compute(node, index)
        return self._values[node, index]

    def _compute(self, node: Tensor, index: _Index) -> int:
        if node in self._memory:
            return self.listing.add(self.access(self._memory[node], index))
        if isinstance(node.op, opset.Pad):
            return self._guarded(node, node.op, index)
        operands = tuple(self.value(x, self.operand_index(node, x, index)) for x in node.inputs)
        if is_alias(node):
            return operands[0]
        match node.op:
            case opset.Constant():
                return self.listing.add(ir.Number(node.op, node.dtype))
            case opset.RowCount():
                return self.listing.add(node.op)
            case opset.Position():
                form = self._combine(0, dense_strides(node.shape), index)
                per_row = math.prod(node.shape) * node.batched
                return self.listing.add(ir.Counter(form[0], form[1:], per_row))
            case opset.Elementwise(function, table):
                return self.listing.add(ir.Apply(function, operands, node.dtype, table))
        raise NotImplementedError(node.op)

    def _guarded(self, node: Tensor, pad: opset.Pad, index: _Index) -> int:
        (x,), add = node.inputs, self.listing.add
        inner = tuple((form[0] - at, *form[1:]) for form, at in zip(index, pad.starts, strict=True))
        operands = [self.value(x, inner), add(ir.Number(opset.Constant(pad.fill), node.dtype))]
        for form, size, padded in zip(inner, x.shape, node.shape, strict=True):
            if size < padded:
                limit = ir.Number(opset.Constant(size), "int32")
                operands += add(ir.Counter(form[0], form[1:], 0)), add(limit)
        return add(ir.Apply("guard", tuple(operands), node.dtype))
