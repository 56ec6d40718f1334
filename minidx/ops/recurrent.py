"""The cells of recurrent layers, with PyTorch's formulas and order of gates."""

from collections.abc import Callable
from typing import Any, NamedTuple

from minidx.compiler.graph.tensor import Tensor, zeros
from minidx.ops.elementwise import sigmoid, tanh, where
from minidx.ops.products import linear
from minidx.ops.scanning import scan
from minidx.shapes.nested import map_leaves


class CellWeights(NamedTuple):
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor
    bias_hh: Tensor


def _gates(x: Tensor, size: int) -> list[Tensor]:
    return [x[start : start + size] for start in range(0, x.shape[0], size)]


def _summed(w: CellWeights, h: Tensor, x: Tensor) -> Tensor:
    return linear(x, w.weight_ih) + (w.bias_ih + w.bias_hh) + linear(h, w.weight_hh)


def _rnn(w: CellWeights, h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    h = tanh(_summed(w, h, x))
    return h, h


def _gru(w: CellWeights, h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    xr, xz, xn = _gates(linear(x, w.weight_ih) + w.bias_ih, h.shape[0])
    hr, hz, hn = _gates(linear(h, w.weight_hh) + w.bias_hh, h.shape[0])
    new = tanh(xn + sigmoid(xr + hr) * hn)
    h = new + sigmoid(xz + hz) * (h - new)
    return h, h


def _lstm(
    w: CellWeights, state: tuple[Tensor, Tensor], x: Tensor
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    h, c = state
    i, f, g, o = _gates(_summed(w, h, x), h.shape[0])
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    h = sigmoid(o) * tanh(c)
    return (h, c), h


class Cell(NamedTuple):
    """A `step(weights, state, x)`, with its numbers of gates and of state vectors."""

    step: Callable[[CellWeights, Any, Tensor], tuple[Any, Tensor]]
    gates: int
    states: int

    def run(
        self,
        w: CellWeights,
        xs: Tensor,
        state: Any = None,
        *,
        reverse: bool = False,
        is_padding: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """The last state and every step's output. The state starts at zero, unless it is given."""
        if state is None:
            zero = zeros(w.weight_hh.shape[1:])
            state = zero if self.states == 1 else (zero,) * self.states
        if is_padding is None:
            return scan(lambda state, x: self.step(w, state, x), state, xs, reverse=reverse)

        def step(state: Any, x: tuple[Tensor, Tensor]) -> tuple[Any, Tensor]:
            state, y = self.step(w, state, x[0])
            return map_leaves(lambda own: where(x[1], 0, own), state), y

        return scan(step, state, (xs, is_padding), reverse=reverse)


CELLS = {"RNN": Cell(_rnn, 1, 1), "GRU": Cell(_gru, 3, 1), "LSTM": Cell(_lstm, 4, 2)}
