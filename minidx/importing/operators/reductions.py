"""Operators along axes."""

from collections.abc import Callable

import numpy as np

from minidx import ops
from minidx.compiler.graph.tensor import Tensor
from minidx.importing.operators.elementwise import truncated
from minidx.importing.table import Context, Ints, operator
from minidx.importing.unit_axes import reshaped, with_rank, without_ones
from minidx.ops.shaping import checked_axes

_REDUCTIONS: dict[str, Callable[[Tensor, Ints], Tensor]] = {
    "L1": lambda x, axes: ops.sum(abs(x), axes),
    "L2": ops.norm,
    "LogSum": lambda x, axes: ops.log(ops.sum(x, axes)),
    "LogSumExp": ops.logsumexp,
    "Max": ops.max,
    "Mean": ops.mean,
    "Min": ops.min,
    "Prod": ops.prod,
    "Sum": ops.sum,
    "SumSquare": lambda x, axes: ops.sum(x * x, axes),
}


def _reduced(name: str, x: Tensor, axes: Ints, keepdims: int = 1) -> Tensor:
    axes, bare = checked_axes(x, axes), without_ones(x)
    dropped = len(x.shape) - len(bare.shape)
    y = _REDUCTIONS[name](bare, [axis - dropped for axis in axes if axis >= dropped])
    kept = (1 if a in axes else n for a, n in enumerate(x.shape) if keepdims or a not in axes)
    return reshaped(y, tuple(kept))


def _reduction(name: str) -> None:
    @operator(f"Reduce{name}")
    def _(
        x: Tensor,
        axes: Ints | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
        at: Context,
    ) -> Tensor:
        axes = axes or range(0 if noop_with_empty_axes else len(x.shape))
        y = _reduced(name, x, axes, keepdims)
        return y if name in ("Max", "Min", "Prod", "Sum") else truncated(y, at.gives[0])


for _name in _REDUCTIONS:
    _reduction(_name)


@operator("GlobalAveragePool")
def _global_average_pool(x: Tensor) -> Tensor:
    return _reduced("Mean", x, range(2, len(x.shape)))


@operator("GlobalMaxPool")
def _global_max_pool(x: Tensor) -> Tensor:
    return _reduced("Max", x, range(2, len(x.shape)))


def _extreme(name: str, find: Callable[..., Tensor]) -> None:
    @operator(name)
    def _(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, at: Context
    ) -> Tensor:
        at.gives = [np.dtype(np.int64)]
        place = find(ops.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - place if select_last_index else place + 0


def _softmax(name: str, f: Callable[[Tensor, int], Tensor]) -> None:
    @operator(name)
    def _(x: Tensor, *, axis: int | None = None, at: Context) -> Tensor:
        if at.opset < 13:  # all axes from `axis` on count as one
            flat = reshaped(x, (*x.shape[: 1 if axis is None else axis], -1))
            return reshaped(f(without_ones(flat, 1), -1), x.shape)
        back = checked_axes(x, -1 if axis is None else axis)[0] - len(x.shape)
        return with_rank(f(without_ones(x, -back), back), len(x.shape))


_extreme("ArgMax", ops.argmax)
_extreme("ArgMin", ops.argmin)
_softmax("Softmax", ops.softmax)
_softmax("LogSoftmax", ops.log_softmax)


@operator("CumSum")
def _cumsum(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    (axis,) = checked_axes(x, axis)
    x = ops.flip(x, axis) if reverse else x
    if exclusive:
        x = ops.pad(x, [(int(a == axis), 0) for a in range(len(x.shape))])
        x = x[*[slice(None)] * axis, :-1]
    return ops.flip(ops.cumsum(x, axis), axis) if reverse else ops.cumsum(x, axis)
