"""`RNN`, `GRU` and `LSTM`, which have more options than PyTorch's cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from minidx import ops
from minidx.compiler.graph.tensor import Tensor, position, zeros
from minidx.errors import ConfigError
from minidx.importing.operators.control import packed
from minidx.importing.operators.elementwise import ACTIVATIONS, WITH_ALPHA
from minidx.importing.table import Value, as_tensor, operator
from minidx.importing.unit_axes import reshaped
from minidx.ops.elementwise import between
from minidx.ops.lookups import in_range
from minidx.ops.shaping import moved_axis
from minidx.shapes.nested import leaves

_Activation: TypeAlias = Callable[[Tensor], Tensor]


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[_Activation]:
    """Each takes the next alpha and beta, if it has one."""
    known = {name.lower(): f for name, f in (ACTIVATIONS | WITH_ALPHA).items()}
    left = {"alpha": [*alphas], "beta": [*betas]}

    def bound(name: str) -> _Activation:
        if (f := known.get(name.lower())) is None:
            raise ConfigError(f"minidx doesn't support the activation {name}")
        takes = left.keys() & (getattr(f, "__kwdefaults__", None) or {})
        numbers = {key: left[key].pop(0) for key in takes if left[key]}
        return lambda x: f(x, **numbers)

    return [*map(bound, names)]


def _item(x: Tensor, axis: int, k: int) -> Tensor:
    if x.shape[axis] > 1:
        return x[*[slice(None)] * axis, k]
    return reshaped(x, x.shape[:axis] + x.shape[axis + 1 :])


@dataclass
class _Cell:
    """One direction. Each gate has its own product, so a file's slices of weights stay views."""

    weight: list[Tensor]
    recurrence: list[Tensor]
    biases: list[Tensor]
    peepholes: Tensor | None
    activations: list[_Activation]
    clip: float | None
    linear_before_reset: int

    def _input(self, k: int, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight[k]) + self.biases[k]

    def _hidden(self, k: int, h: Tensor) -> Tensor:
        return ops.linear(h, self.recurrence[k]) + self.biases[len(self.weight) + k]

    def _active(self, k: int, x: Tensor) -> Tensor:
        return self.activations[k](x if self.clip is None else between(x, -self.clip, self.clip))

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self._active(0, self._input(0, x) + self._hidden(0, h))]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        z, r = (self._active(0, self._input(k, x) + self._hidden(k, h)) for k in (0, 1))
        past = r * self._hidden(2, h) if self.linear_before_reset else self._hidden(2, r * h)
        new = self._active(1, self._input(2, x) + past)
        return [new + z * (h - new)]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        def gate(k: int, c: Tensor) -> Tensor:
            total = self._input(k, x) + self._hidden(k, h)
            if k < 3 and self.peepholes is not None:
                total += ops.split(self.peepholes, 3)[k] * c
            return self._active(k // 3, total)

        c = gate(2, c) * c + gate(0, c) * gate(3, c)
        return [gate(1, c) * self.activations[2](c), c]


def _run(
    step: Callable[..., list[Tensor]],
    xs: Tensor,
    first: list[Tensor],
    live: Tensor | None,
    reverse: bool,
) -> list[Tensor]:
    """Every step's output, and the last states. `live` is 0 in the padding."""
    if xs.shape[0] == 1 and live is None:
        last = step(_item(xs, 0, 0), *first)
        return [last[0][None], *last]

    def scanned(
        state: Tensor | tuple[Tensor, ...], given: tuple[Tensor, Tensor]
    ) -> tuple[Any, Tensor]:
        old = leaves(state)
        new = step(given[0], *old)
        y = new[0]
        if live is not None:
            y = ops.where(given[1], y, 0)
            new = [ops.where(given[1], *pair) for pair in zip(new, old, strict=True)]
        return packed(new), y

    sequences = xs, xs if live is None else live
    state, ys = ops.scan(scanned, packed(first), sequences, reverse=reverse)
    return [ys, *leaves(state)]


def _recurrent(name: str, gates: int, states: int, defaults: Sequence[str]) -> None:
    @operator(name, outputs=1 + states)
    def _(
        x: Tensor,
        weight: Tensor,
        recurrence: Tensor,
        bias: Tensor | None = None,
        lengths: Value | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        activation_alpha: tuple[float, ...] = (),
        activation_beta: tuple[float, ...] = (),
        activations: tuple[str, ...] = (),
        clip: float | None = None,
        direction: Literal["forward", "reverse", "bidirectional"] = "forward",
        hidden_size: int = 0,
        input_forget: Literal[0] = 0,
        layout: Literal[0, 1] = 0,
        linear_before_reset: int = 0,
    ) -> list[Tensor]:
        x = moved_axis(x, layout, 0)
        (steps, count, _), hidden, live = x.shape, recurrence.shape[-1], None
        if isinstance(lengths, Tensor) or (lengths is not None and (lengths != steps).any()):
            sizes, faults = in_range(as_tensor(lengths), 0, steps + 1)
            live = position((steps, 1, 1)) < sizes[:, None]
            x = x if faults is None else x + faults

        def bare(values: Tensor, axis: int) -> Tensor:
            return values if count > 1 else _item(values, axis, 0)

        every = _activations(activations or [*defaults] * 2, activation_alpha, activation_beta)
        biases = zeros((weight.shape[0], 2 * gates * hidden)) if bias is None else bias
        results = []
        for d in range(2 if direction == "bidirectional" else 1):
            cell = _Cell(
                ops.split(_item(weight, 0, d), gates),
                ops.split(_item(recurrence, 0, d), gates),
                ops.split(_item(biases, 0, d), 2 * gates),
                peepholes if peepholes is None else _item(peepholes, 0, d),
                every[d * len(defaults) :],
                clip,
                linear_before_reset,
            )
            first = [
                bare(zeros((count, hidden)) if state is None else _item(state, layout, d), 0)
                for state in (initial_h, initial_c)[:states]
            ]
            mask = live if live is None else bare(live, 1)
            reverse = d == 1 or direction == "reverse"
            ys, *last = _run(getattr(cell, name.lower()), bare(x, 1), first, mask, reverse)
            last = [reshaped(state, (1, count, hidden)) for state in last]
            results.append([reshaped(ys, (steps, 1, count, hidden)), *last])
        joined = [ops.concat(parts, -3) for parts in zip(*results, strict=True)]
        return [moved_axis(y, -2, 0) for y in joined] if layout else joined


_recurrent("RNN", gates=1, states=1, defaults=["Tanh"])
_recurrent("GRU", gates=3, states=1, defaults=["Sigmoid", "Tanh"])
_recurrent("LSTM", gates=4, states=2, defaults=["Sigmoid", "Tanh", "Tanh"])
