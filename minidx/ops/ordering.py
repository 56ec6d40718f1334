"""Sorting, and the places of extremes. As in NumPy, NaN counts as the largest value."""

from minidx.compiler.graph import tensor as graph
from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.tensor import Operand, Tensor
from minidx.errors import ShapeError
from minidx.ops.elementwise import equal, isnan, stop_gradient, where
from minidx.ops.indexing import flat_places, summed_at
from minidx.ops.reductions import max, min, sum
from minidx.ops.shaping import broadcast_to, checked_axes, flat_or_along, moved_axis, reshape
from minidx.shapes import only_shapes

# Each pair of elements is compared, which has no branches and fills vectors.
_MOST_SORTED = 4096


@tame()
def argmax(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first largest element along `axis`. By default `x` is flattened first."""
    rank = len(graph.as_tensor(x).shape)
    x, along = flat_or_along(stop_gradient(x), axis)
    places = graph.position((x.shape[along], *[1] * (len(x.shape) - along - 1)))
    is_best = equal(x, max(x, along, keepdims=True)) + isnan(x)
    first = min(where(is_best, places, x.shape[along]), along, keepdims=keepdims)
    return graph.to_index(reshape(first, (1,) * rank) if keepdims and axis is None else first)


def argmin(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element along `axis`. By default `x` is flattened first."""
    return argmax(-graph.as_float(x), axis, keepdims=keepdims)


@tame()
def _in_order(x: Operand, axis: int, *, of_indices: bool) -> Tensor:
    (axis,) = checked_axes(x := graph.as_float(x), axis)
    x = moved_axis(x, axis, -1)
    if (size := x.shape[-1]) > _MOST_SORTED:
        raise ShapeError(f"sorting takes an axis of up to {_MOST_SORTED:,} elements, not {size:,}")
    if only_shapes.get():
        return moved_axis(x, -1, axis)
    own, other, places = x[..., None], x[..., None, :], graph.position((size,))
    # An element's rank is the number of those that go before it. Of equals, the earlier goes first.
    if_earlier = where(isnan(own), 1, other <= own)
    if_later = where(isnan(own), ~isnan(other), other < own)
    ranks = sum(where(places < places[:, None], if_earlier, if_later), -1)
    values = broadcast_to(graph.as_float(places), x.shape) if of_indices else x
    targets = reshape(flat_places(ranks, x.shape[:-1], size), (-1,))
    ordered = summed_at(reshape(values, (-1, 1)), targets, targets.shape[0])
    return moved_axis(reshape(ordered, x.shape), -1, axis)


def sort(x: Operand, axis: int = -1) -> Tensor:
    """`x` in increasing order along `axis`, which may have up to 4,096 elements."""
    return _in_order(x, axis, of_indices=False)


def argsort(x: Operand, axis: int = -1) -> Tensor:
    """The indices that sort `x` along `axis`. Equal elements keep their order."""
    return graph.to_index(_in_order(x, axis, of_indices=True))
