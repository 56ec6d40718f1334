"""Recurrent layers. A sample is `(time, features)`."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, Generic, TypeAlias

from minidx import ops
from minidx.config.rules import Count
from minidx.gradients import ArrayGrads, GradClass, NoGrads, TupleGrads
from minidx.layers import initial
from minidx.layers.base import AnyLayer, I, Layer, O
from minidx.layers.initial import BiasGrads
from minidx.layers.mismatch import mismatch
from minidx.layers.scope import Scope
from minidx.ops import Tensor
from minidx.ops.products import checked_indices
from minidx.ops.recurrent import CELLS, Cell, CellWeights
from minidx.shapes import AnyShape, NestedShape, PartialShape, is_tuple


def steps_of(layer: AnyLayer, shape: PartialShape | None, field: str) -> int | None:
    """Return a sequence's length, after checking its features against the layer's `field`."""
    features = getattr(layer, field)
    if shape is None:
        return None
    if len(shape) != 2 or is_tuple(shape) or shape[1] not in (None, features):
        fix = f"{field}={shape[1]}" if len(shape) == 2 and not is_tuple(shape) else None
        fix = "Transpose() before it" if fix and shape[0] == features else fix
        raise mismatch(layer, shape, f"takes shape (time, {features})", fix)
    return shape[0]


_Matrix: TypeAlias = ArrayGrads[tuple[int, int]]
_Bias: TypeAlias = BiasGrads[int]
RecurrentGrads: TypeAlias = TupleGrads[
    ArrayGrads[tuple[int, I]], ArrayGrads[tuple[int, O]], _Bias, _Bias, *tuple[_Matrix | _Bias, ...]
]


class _Recurrent(Layer[AnyShape, AnyShape, RecurrentGrads[I, O]], Generic[I, O], abstract=True):
    input_size: I
    hidden_size: O
    num_layers: Count = 1
    _: KW_ONLY
    bidirectional: bool = False

    _cell: ClassVar[Cell]

    def input_shape(self) -> PartialShape:
        return (None, self.input_size)

    def output_shape(self, shape: PartialShape | None) -> PartialShape:
        return (steps_of(self, shape, "input_size"), self.hidden_size * (1 + self.bidirectional))

    def _weights(self, scope: Scope, suffix: str, features: int) -> CellWeights:
        rows, draw = self._cell.gates * self.hidden_size, initial.uniform(self.hidden_size**-0.5)
        return CellWeights(
            scope.parameter(f"weight_ih{suffix}", (rows, features), draw),
            scope.parameter(f"weight_hh{suffix}", (rows, self.hidden_size), draw),
            scope.parameter(f"bias_ih{suffix}", (rows,), draw, GradClass.BIAS),
            scope.parameter(f"bias_hh{suffix}", (rows,), draw, GradClass.BIAS),
        )

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        for k in range(self.num_layers):
            outputs = []
            for reverse in (False, True)[: 1 + self.bidirectional]:
                weights = self._weights(
                    scope, f"_l{k}{('_reverse' if reverse else '')}", x.shape[1]
                )
                outputs.append(self._cell.run(weights, x, reverse=reverse))
            x = ops.concat(outputs)
        return x


class RNN(_Recurrent[I, O]):
    """An Elman recurrent layer with tanh, on sequences of shape `(time, input_size)`.

    The hidden state starts at zero. The output is the hidden state of every step, of shape
    `(time, hidden_size)`; add `Last()` to keep only the final one. The parameters have PyTorch's
    names: `weight_ih_l0`, `weight_hh_l0`, `bias_ih_l0` and `bias_hh_l0`, and so on for each
    direction of each layer.

    Args:
        input_size: The number of features in each time step.
        hidden_size: The size of the hidden state.
        num_layers: The number of stacked layers.
        bidirectional: Whether to also run backward in time. The two directions' outputs are
            concatenated, which gives `2 * hidden_size` features.
    """

    _cell: ClassVar[Cell] = CELLS["RNN"]


class GRU(_Recurrent[I, O]):
    """A gated recurrent unit layer, on sequences of shape `(time, input_size)`.

    The output is the hidden state of every step. The arguments and the parameters' names are those
    of `RNN`. The formulas and the order of the gates are PyTorch's.
    """

    _cell: ClassVar[Cell] = CELLS["GRU"]


class LSTM(_Recurrent[I, O]):
    """A long short-term memory layer, on sequences of shape `(time, input_size)`.

    The output is the hidden state of every step, without the cell state. The arguments and the
    parameters' names are those of `RNN`. The formulas and the order of the gates are PyTorch's.
    """

    _cell: ClassVar[Cell] = CELLS["LSTM"]


class Last(Layer[AnyShape, AnyShape, NoGrads]):
    """Takes the last time step of a sequence, from `(time, features)` to `(features,)`.

    For padded sequences, pass a tuple `(steps, length)` to get `steps[length - 1]`. The length is
    an integer from 1 to the number of steps, and must come straight from the net's input. Earlier
    layers treat the padding as data, which affects `Standardize` and bidirectional layers.
    """

    _takes_tuples: ClassVar[bool] = True
    _takes_lengths: ClassVar[bool] = True  # read by padding.py

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        if shape is None:
            return None
        steps, *length = shape if is_tuple(shape) else (shape, ())
        if length not in ([()], [None]) or (
            steps is not None and (is_tuple(steps) or len(steps) < 2)
        ):
            raise mismatch(
                self, shape, "takes shape (time, features), or a tuple of that and a scalar length"
            )
        return None if steps is None else tuple(steps[1:])

    def forward(self, x: Any, scope: Scope) -> Tensor:
        if isinstance(x, Tensor):
            return x[-1]
        steps, length = x
        count = steps.shape[0]
        is_last = ops.one_hot(checked_indices(length, count + 1, 1) - 1, count)
        return ops.sum(
            ops.where(ops.reshape(is_last, (-1, *[1] * (len(steps.shape) - 1))), steps, 0), 0
        )
