"""Attention and positional encodings, on `(time, features)`."""

import math
from dataclasses import KW_ONLY
from typing import Any, ClassVar, TypeAlias

import numpy as np

from minidx import ops
from minidx.compiler.graph.tensor import position
from minidx.config.rules import Count, Fraction
from minidx.errors import ConfigError
from minidx.gradients import ArrayGrads, GradClass, TupleGrads
from minidx.layers import initial
from minidx.layers.base import AnyLayer, Layer, N, Output
from minidx.layers.dense import Linear, LinearGrads
from minidx.layers.initial import BiasGrads
from minidx.layers.normalization import Dropout
from minidx.layers.scope import Scope
from minidx.layers.sequences import Padded, has_length, query_shape, sequence_shape
from minidx.ops import Tensor
from minidx.shapes import AnyShape, NestedShape, PartialShape, is_tuple
from minidx.shapes.nested import shape_of

AttentionGrads: TypeAlias = TupleGrads[ArrayGrads[tuple[int, N]], BiasGrads[int], LinearGrads[N, N]]


def check_heads(layer: AnyLayer, features: int, heads: int) -> None:
    if features % heads:
        raise ConfigError(f"{layer!r}: {features} features are not divisible by {heads} heads")


class MultiheadAttention(Layer[AnyShape, AnyShape, AttentionGrads[N]]):
    """Multi-head attention on sequences of shape `(time, embed_dim)`.

    Given one array, it computes self-attention. Given a tuple `(query, memory)`, it computes
    cross-attention, with keys and values from `memory`, which may have another length. The output
    has the query's shape. The parameters are `in_proj_weight`, `in_proj_bias` and `out_proj`.

    A padded sequence is a tuple `(steps, length)`, in either form. No step attends to its padding.
    If the query is one, so is the output.

    Args:
        embed_dim: The number of features in each time step.
        num_heads: The number of heads. It must divide `embed_dim`.
        dropout: The dropout probability of the attention weights in training.
        causal: Whether step `t` attends only to the steps up to and including `t`.
    """

    embed_dim: N
    num_heads: Count
    dropout: Fraction = 0.0
    _: KW_ONLY
    causal: bool = False

    _takes_tuples: ClassVar[bool] = True
    _takes_lengths: ClassVar[bool] = True

    @property
    def _against_padding(self) -> str | None:
        return None if self.causal else "give it (steps, length)"

    def _check(self) -> None:
        check_heads(self, self.embed_dim, self.num_heads)

    def input_shape(self) -> PartialShape:
        return (None, self.embed_dim)

    def output_shape(self, shape: NestedShape | None) -> NestedShape | None:
        if not is_tuple(shape) or has_length(shape):
            return sequence_shape(self, shape, "embed_dim", self.embed_dim)
        # A second member that is not known yet may be a length.
        return None if shape[-1] is None else query_shape(self, shape, "embed_dim")

    def forward(self, x: Any, scope: Scope) -> Output:
        is_cross = isinstance(x, tuple) and not has_length(shape_of(x))
        asking, known = map(Padded.of, x) if is_cross else (Padded.of(x),) * 2
        query, memory = asking.steps, known.steps
        size = self.embed_dim
        weight = scope.parameter(
            "in_proj_weight", (3 * size, size), initial.uniform((1.5 / size) ** 0.5)
        )
        bias = scope.parameter("in_proj_bias", (3 * size,), 0.0, GradClass.BIAS)

        def heads(x: Tensor, k: int) -> Tensor:
            rows = slice(k * size, (k + 1) * size)
            return ops.reshape(
                ops.linear(x, weight[rows]) + bias[rows], (x.shape[0], self.num_heads, -1)
            )

        scores = ops.einsum("qhd,khd->hqk", heads(query, 0), heads(memory, 1))
        scores *= math.sqrt(self.num_heads / size)
        if self.causal:
            is_later = position(memory.shape[:1]) > position((query.shape[0], 1))
            scores = ops.where(is_later, -math.inf, scores)
        if known.length is not None:
            scores = ops.where(known.is_padding, -math.inf, scores)
        shares = Dropout(self.dropout).forward(ops.softmax(scores), scope)
        mixed = ops.einsum("hqk,khd->qhd", shares, heads(memory, 2))
        mixed = ops.reshape(mixed, query.shape)
        return asking.around(scope.layer("out_proj", _Projection(size, size), mixed))


class _Projection(Linear[N, N], abstract=True):
    """A `Linear` whose bias starts at 0, as in PyTorch's attention."""

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        weight = initial.weight(scope, (self.out_features, self.in_features), self.init)
        return ops.linear(x, weight) + initial.zero_bias(scope, self.out_features)


class PositionalEncoding(
    Layer[AnyShape, AnyShape, TupleGrads[*tuple[ArrayGrads[tuple[int, N]], ...]]]
):
    """Adds a position vector to each step of a sequence of shape `(time, d_model)`.

    It takes and gives a padded `(steps, length)` too.

    Args:
        d_model: The number of features in each time step.
        learned: Whether the vectors are the rows of a parameter `weight`, of shape
            `(time, d_model)`. Otherwise they are fixed sines and cosines, with wavelengths from 2π
            to 10,000 · 2π.
    """

    d_model: N
    _: KW_ONLY
    learned: bool = False

    _always_tuple: ClassVar[bool] = True
    _takes_tuples: ClassVar[bool] = True

    def input_shape(self) -> PartialShape:
        return (None, self.d_model)

    def output_shape(self, shape: NestedShape | None) -> NestedShape:
        return sequence_shape(self, shape, "d_model", self.d_model)

    def forward(self, x: Any, scope: Scope) -> Output:
        padded = Padded.of(x)
        return padded.around(self._added(padded.steps, scope))

    def _added(self, x: Tensor, scope: Scope) -> Tensor:
        if self.learned:
            return x + scope.parameter(
                "weight", x.shape, lambda rng, shape: rng.normal(0, 0.02, shape)
            )
        features = np.arange(self.d_model)
        angles = np.arange(x.shape[0])[:, None] / 10_000 ** (features // 2 * 2 / self.d_model)
        return x + ops.constant(np.where(features % 2, np.cos(angles), np.sin(angles)))
