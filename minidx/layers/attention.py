"""Attention, the transformer's encoder layer and positional encodings, on `(time, features)`."""

import math
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Generic, TypeAlias

import numpy as np

from minidx import ops
from minidx.compiler.graph.tensor import position
from minidx.config.rules import Count, Fraction
from minidx.errors import ConfigError, ShapeError
from minidx.gradients import ArrayGrads, GradClass, TupleGrads
from minidx.layers import initial
from minidx.layers.activations import ReLU
from minidx.layers.base import AnyLayer, Layer, N, O
from minidx.layers.dense import Linear, LinearGrads
from minidx.layers.initial import BiasGrads
from minidx.layers.mismatch import clash, given_member, inside
from minidx.layers.normalization import AffineGrads, Dropout, LayerNorm
from minidx.layers.recurrent import steps_of
from minidx.layers.scope import Scope
from minidx.layers.tuples import members_of
from minidx.ops import Tensor
from minidx.shapes import AnyShape, NestedShape, PartialShape, common_shape, is_tuple, show

AttentionGrads: TypeAlias = TupleGrads[ArrayGrads[tuple[int, N]], BiasGrads[int], LinearGrads[N, N]]


def _check_heads(layer: AnyLayer, features: int, heads: int) -> None:
    if features % heads:
        raise ConfigError(f"{layer!r}: {features} features are not divisible by {heads} heads")


class MultiheadAttention(Layer[AnyShape, AnyShape, AttentionGrads[N]]):
    """Multi-head attention on sequences of shape `(time, embed_dim)`.

    Given one array, it computes self-attention. Given a tuple `(query, memory)`, it computes
    cross-attention, with keys and values from `memory`, which may have another length. The output
    has the query's shape. The parameters are `in_proj_weight`, `in_proj_bias` and `out_proj`.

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

    def _check(self) -> None:
        _check_heads(self, self.embed_dim, self.num_heads)

    def input_shape(self) -> PartialShape:
        return (None, self.embed_dim)

    def output_shape(self, shape: NestedShape | None) -> PartialShape:
        if not is_tuple(shape):
            return (steps_of(self, shape, "embed_dim"), self.embed_dim)
        lengths = []
        for k, member in enumerate(members_of(self, shape, 2)):
            with given_member(k):
                lengths.append(steps_of(self, member, "embed_dim"))
        return (lengths[0], self.embed_dim)

    def forward(self, x: Any, scope: Scope) -> Tensor:
        query, memory = x if isinstance(x, tuple) else (x, x)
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
        shares = Dropout(self.dropout).forward(ops.softmax(scores), scope)
        mixed = ops.einsum("hqk,khd->qhd", shares, heads(memory, 2))
        return scope.layer("out_proj", _Projection(size, size), ops.reshape(mixed, query.shape))


class _Projection(Linear[N, N], abstract=True):
    """A `Linear` whose bias starts at 0, as in PyTorch's attention."""

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        weight = initial.weight(scope, (self.out_features, self.in_features), self.init)
        return ops.linear(x, weight) + initial.zero_bias(scope, self.out_features)


EncoderGrads: TypeAlias = TupleGrads[
    AttentionGrads[N],
    LinearGrads[O, N],
    LinearGrads[N, O],
    AffineGrads[N],
    AffineGrads[N],
    *tuple[Any, ...],
]


class TransformerEncoderLayer(Layer[AnyShape, AnyShape, EncoderGrads[N, O]], Generic[N, O]):
    """A transformer encoder layer on sequences of shape `(time, d_model)`.

    It applies self-attention and then a feed-forward block, each with a residual connection and a
    `LayerNorm`. The parameters are those of `self_attn`, `linear1`, `linear2`, `norm1`, `norm2` and
    `activation`, in that order.

    Args:
        d_model: The number of features in each time step.
        nhead: The number of attention heads. It must divide `d_model`.
        dim_feedforward: The hidden size of the feed-forward block.
        dropout: The dropout probability in training.
        activation: The activation of the feed-forward block: a layer such as `GELU()`, not a
            string.
        norm_first: Whether to normalize before each block (pre-norm), instead of after each
            residual sum.
        causal: Whether step `t` attends only to the steps up to and including `t`.
    """

    d_model: N
    nhead: Count
    dim_feedforward: O
    dropout: Fraction = 0.1
    _: KW_ONLY
    activation: AnyLayer = ReLU()
    norm_first: bool = False
    causal: bool = False

    def _check(self) -> None:
        _check_heads(self, self.d_model, self.nhead)
        with inside("activation"):
            self.activation._shape_after((None, self.dim_feedforward))
        self.output_shape(None)

    def input_shape(self) -> PartialShape:
        return (None, self.d_model)

    def output_shape(self, shape: PartialShape | None) -> PartialShape:
        hidden = (steps_of(self, shape, "d_model"), self.dim_feedforward)
        try:
            common_shape(hidden, self.activation._shape_after(hidden))
        except ShapeError:
            rule = f"{type(self).__name__}'s activation must take and keep shape {show(hidden)}"
            raise clash(self, f"{rule}, but {self.activation!r} doesn't") from None
        return (hidden[0], self.d_model)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        size, width, drop = self.d_model, self.dim_feedforward, Dropout(self.dropout)

        def attend(x: Tensor) -> Tensor:
            attention = MultiheadAttention(size, self.nhead, self.dropout, causal=self.causal)
            return scope.layer("self_attn", attention, x)

        def feed_forward(x: Tensor) -> Tensor:
            x = scope.layer(
                "activation", self.activation, scope.layer("linear1", Linear(size, width), x)
            )
            return scope.layer("linear2", Linear(width, size), drop.forward(x, scope))

        for name, block in (("norm1", attend), ("norm2", feed_forward)):
            if self.norm_first:
                x = x + drop.forward(block(scope.layer(name, LayerNorm(size), x)), scope)
            else:
                x = scope.layer(name, LayerNorm(size), x + drop.forward(block(x), scope))
        scope._order_members(["self_attn", "linear1", "linear2", "norm1", "norm2", "activation"])
        return x


class PositionalEncoding(
    Layer[AnyShape, AnyShape, TupleGrads[*tuple[ArrayGrads[tuple[int, N]], ...]]]
):
    """Adds a position vector to each step of a sequence of shape `(time, d_model)`.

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

    def input_shape(self) -> PartialShape:
        return (None, self.d_model)

    def output_shape(self, shape: PartialShape | None) -> PartialShape:
        return (steps_of(self, shape, "d_model"), self.d_model)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        if self.learned:
            return x + scope.parameter(
                "weight", x.shape, lambda rng, shape: rng.normal(0, 0.02, shape)
            )
        features = np.arange(self.d_model)
        angles = np.arange(x.shape[0])[:, None] / 10_000 ** (features // 2 * 2 / self.d_model)
        return x + ops.constant(np.where(features % 2, np.cos(angles), np.sin(angles)))
