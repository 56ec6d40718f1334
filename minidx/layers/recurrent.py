"""Recurrent layers. A sample is `(time, features)`."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, Generic, TypeAlias

from minidx import ops
from minidx.compiler.graph.tensor import Value
from minidx.config import new_option
from minidx.config.rules import Count
from minidx.errors import ShapeError
from minidx.gradients import ArrayGrads, GradClass, NoGrads, TupleGrads
from minidx.layers import initial
from minidx.layers.base import I, Layer, O, Output
from minidx.layers.initial import BiasGrads
from minidx.layers.mismatch import given_member, mismatch
from minidx.layers.scope import Scope
from minidx.layers.sequences import Padded, has_length, sequence_shape, steps_of
from minidx.layers.tuples import members_of
from minidx.ops import Tensor
from minidx.ops.recurrent import CELLS, Cell, CellWeights
from minidx.shapes import AnyShape, NestedShape, PartialShape, common_shape, is_tuple, show
from minidx.shapes.nested import leaves, map_leaves, nested_as, shape_of

_Matrix: TypeAlias = ArrayGrads[tuple[int, int]]
_Bias: TypeAlias = BiasGrads[int]
RecurrentGrads: TypeAlias = TupleGrads[
    ArrayGrads[tuple[int, I]], ArrayGrads[tuple[int, O]], _Bias, _Bias, *tuple[_Matrix | _Bias, ...]
]


def _has_matrices(state: NestedShape | None) -> bool:
    return len((state[0] if is_tuple(state) else state) or ()) == 2


class _Recurrent(Layer[AnyShape, AnyShape, RecurrentGrads[I, O]], Generic[I, O], abstract=True):
    input_size: I
    hidden_size: O
    num_layers: Count = 1
    _: KW_ONLY
    bidirectional: bool = False

    _cell: ClassVar[Cell]
    _takes_tuples: ClassVar[bool] = True
    _takes_lengths: ClassVar[bool] = True

    def input_shape(self) -> PartialShape:
        return (None, self.input_size)

    @property
    def _against_padding(self) -> str | None:
        return "give it (steps, length)" if self.bidirectional else None

    def output_shape(self, shape: NestedShape | None) -> NestedShape:
        width = self.hidden_size * (1 + self.bidirectional)
        if not is_tuple(shape) or has_length(shape):
            return sequence_shape(self, shape, "input_size", width)
        steps, state = members_of(self, shape, 2)
        count = self.num_layers * (1 + self.bidirectional)
        is_vector = count == 1 and not _has_matrices(state)
        one = (self.hidden_size,) if is_vector else (count, self.hidden_size)
        wanted = one if self._cell.states == 1 else (one,) * self._cell.states
        try:
            state = state and common_shape(state, wanted)
        except ShapeError:
            needs = f"takes its steps with a scalar length, or a state of shape {show(wanted)}"
            raise mismatch(self, shape, needs) from None
        with given_member(0):
            return (steps_of(self, steps, "input_size"), width), state

    def _weights(self, scope: Scope, suffix: str, features: int) -> CellWeights:
        rows, draw = self._cell.gates * self.hidden_size, initial.uniform(self.hidden_size**-0.5)
        return CellWeights(
            scope.parameter(f"weight_ih{suffix}", (rows, features), draw),
            scope.parameter(f"weight_hh{suffix}", (rows, self.hidden_size), draw),
            scope.parameter(f"bias_ih{suffix}", (rows,), draw, GradClass.BIAS),
            scope.parameter(f"bias_hh{suffix}", (rows,), draw, GradClass.BIAS),
        )

    def forward(self, x: Any, scope: Scope) -> Output:
        x, given = x if isinstance(x, tuple) and not has_length(shape_of(x)) else (x, None)
        padded, ends = Padded.of(x), list[Any]()
        x = padded.steps
        for k in range(self.num_layers):
            outputs = []
            for reverse in (False, True)[: 1 + self.bidirectional]:
                weights = self._weights(scope, f"_l{k}{'_reverse' * reverse}", x.shape[1])
                state = None if given is None else self._part(given, len(ends))
                # Going forward, the padding comes after every real step.
                skipped = padded.is_padding if reverse and padded.length is not None else None
                state, y = self._cell.run(weights, x, state, reverse=reverse, is_padding=skipped)
                outputs.append(y)
                ends.append(leaves(state))
            x = ops.concat(outputs)
        if given is None:
            return padded.around(x)
        shape, size = shape_of(given), leaves(given)[0].shape
        states = (ops.reshape(ops.stack(parts), size) for parts in zip(*ends, strict=True))
        return x, nested_as(shape, states)

    def _part(self, state: Value, k: int) -> Value:
        return map_leaves(lambda own: ops.reshape(own, (-1, self.hidden_size))[k], state)


class RNN(_Recurrent[I, O]):
    """An Elman recurrent layer with tanh, on sequences of shape `(time, input_size)`.

    The hidden state starts at zero. The output is the hidden state of every step, of shape
    `(time, hidden_size)`; add `Last()` to keep only the final one. The parameters have PyTorch's
    names: `weight_ih_l0`, `weight_hh_l0`, `bias_ih_l0` and `bias_hh_l0`, and so on for each
    direction of each layer.

    Given `(steps, length)` it gives `(outputs, length)`, and the padding affects nothing. Given
    `(steps, state)` it gives `(outputs, last state)`. A state has shape `(hidden_size,)` or, as in
    PyTorch, `(num_layers * directions, hidden_size)`. An LSTM's is a pair `(h, c)` of these.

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


class _OverSteps(Layer[AnyShape, AnyShape, NoGrads], abstract=True):
    _takes_tuples: ClassVar[bool] = True
    _takes_lengths: ClassVar[bool] = True  # read by padding.py

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        if shape is None:
            return None
        steps, *length = shape if is_tuple(shape) else (shape, ())
        is_sequence = steps is None or (not is_tuple(steps) and len(steps) >= 2)
        if length not in ([()], [None]) or not is_sequence:
            raise mismatch(
                self, shape, "takes shape (time, features), or a tuple of that and a scalar length"
            )
        return None if steps is None else tuple(steps[1:])


class Last(_OverSteps):
    """Takes the last time step of a sequence, from `(time, features)` to `(features,)`.

    For padded sequences, pass a tuple `(steps, length)` to get `steps[length - 1]`. The length is
    an integer from 1 to the number of steps.

    Args:
        bidirectional: Whether the steps come from a bidirectional layer. The second half of the
            features is then taken from the first step, where the backward direction ends.
    """

    bidirectional: bool = new_option(default=False)

    _takes_tuples: ClassVar[bool] = True

    @property
    def _reads_only_the_end(self) -> bool:
        return not self.bidirectional

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        found = super().output_shape(shape)
        if self.bidirectional and shape and found and (found[-1] or 0) % 2:
            raise mismatch(self, shape, "takes an even number of features")
        return found

    def forward(self, x: Any, scope: Scope) -> Tensor:
        steps, _, size = Padded.of(x)
        last = steps[-1]
        if size is not None:
            is_last = ops.one_hot(size - 1, steps.shape[0])
            last = ops.sum(ops.where(is_last[:, *[None] * len(last.shape)], steps, 0), 0)
        half = last.shape[-1] // 2
        return ops.concat([last[..., :half], steps[0, ..., half:]]) if self.bidirectional else last


class MeanPool(_OverSteps):
    """Takes the mean over the steps of a sequence, from `(time, features)` to `(features,)`.

    For padded sequences, pass a tuple `(steps, length)` to get the mean of the real steps.
    """

    def forward(self, x: Any, scope: Scope) -> Tensor:
        steps, _, size = Padded.of(x)
        return ops.sum(steps, 0) / (steps.shape[0] if size is None else size)
