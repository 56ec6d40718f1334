"""Normalizations."""

from typing import Literal

from minidx import ops
from minidx.compiler.graph.tensor import Tensor
from minidx.importing.table import Context, operator
from minidx.importing.unit_axes import for_each_sample, reshaped, with_rank, without_ones
from minidx.layers.normalization import batch_normalized
from minidx.ops.reductions import standardized, unit_length
from minidx.ops.shaping import moved_axis


@operator("BatchNormalization")
def _batch_normalization(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
    at: Context,
) -> Tensor:
    def normalized(x: Tensor) -> Tensor:
        arrays = (weight, bias), (running_mean, running_var)
        learns = at.scope.training and x.batched and all(map(at.scope._is_statistic, arrays[1]))
        return batch_normalized(x, *arrays, epsilon, 1 - momentum, at.scope if learns else None)

    if x.shape[0] == 1:
        return for_each_sample(normalized, x)
    return moved_axis(normalized(moved_axis(x, 1, 0)), 0, 1)


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    y = without_ones(reshaped(x, shape)) * without_ones(weight)
    return with_rank(y if bias is None else y + without_ones(bias), len(shape))


def _rows(x: Tensor, axis: int) -> Tensor:
    """With all axes from `axis` on as one."""
    return without_ones(reshaped(x, (*x.shape[:axis], -1)), 1)


@operator("LayerNormalization", outputs=3)
def _layer_normalization(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    axes = range(len(x.shape))[axis:]
    return [
        _affine(standardized(_rows(x, axis), epsilon), weight, bias, x.shape),
        ops.mean(x, axes, keepdims=True),
        1 / ops.sqrt(ops.var(x, axes, keepdims=True) + epsilon),
    ]


@operator("RMSNormalization")
def _rms_normalization(
    x: Tensor, weight: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return _affine(unit_length(_rows(x, axis), epsilon, ops.mean), weight, None, x.shape)


@operator("GroupNormalization", "InstanceNormalization")
def _group_normalization(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    epsilon: float = 1e-5,
    num_groups: int | None = None,
    stash_type: int = 1,
) -> Tensor:
    """Before opset 21, the weight and the bias have a value for each group, not each channel."""
    groups = reshaped(x, (x.shape[0], num_groups or x.shape[1], -1))
    y = standardized(without_ones(groups, 1), epsilon)
    weight, bias = (reshaped(values, (-1, 1)) for values in (weight, bias))
    return reshaped(_affine(y, weight, bias, (x.shape[0], weight.shape[0], -1)), x.shape)


@operator("LpNormalization")
def _lp_normalization(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    size = ops.norm(x, axis, keepdims=True) if p == 2 else ops.sum(abs(x), axis, keepdims=True)
    return x / ops.where(size, size, 1)


@operator("LRN")
def _local_response_normalization(
    x: Tensor, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int
) -> Tensor:
    squares = reshaped(moved_axis(x * x, 1, -1), (-1, x.shape[1]))
    means = ops.avg_pool(ops.pad(squares, [(0, 0), ((size - 1) // 2, size // 2)]), size, 1)
    means = moved_axis(reshaped(means, (x.shape[0], *x.shape[2:], -1)), -1, 1)
    return x / (bias + alpha * means) ** beta
