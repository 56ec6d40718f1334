"""The transformer's encoder and decoder layers, with PyTorch's names."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Generic, TypeAlias

from minidx.config.rules import Count, Fraction
from minidx.errors import ShapeError
from minidx.gradients import TupleGrads
from minidx.layers.activations import ReLU
from minidx.layers.attention import AttentionGrads, MultiheadAttention, check_heads
from minidx.layers.base import AnyLayer, G, Layer, N, O, Output
from minidx.layers.dense import Linear, LinearGrads
from minidx.layers.mismatch import clash, inside
from minidx.layers.normalization import AffineGrads, Dropout, LayerNorm
from minidx.layers.scope import Scope
from minidx.layers.sequences import Padded, query_shape, sequence_shape
from minidx.ops import Tensor
from minidx.shapes import AnyShape, NestedShape, PartialShape, common_shape, is_tuple, show
from minidx.shapes.nested import leaves

EncoderGrads: TypeAlias = TupleGrads[
    AttentionGrads[N],
    LinearGrads[O, N],
    LinearGrads[N, O],
    AffineGrads[N],
    AffineGrads[N],
    *tuple[Any, ...],
]


DecoderGrads: TypeAlias = TupleGrads[
    AttentionGrads[N],
    AttentionGrads[N],
    LinearGrads[O, N],
    LinearGrads[N, O],
    AffineGrads[N],
    AffineGrads[N],
    AffineGrads[N],
    *tuple[Any, ...],
]


class _Transformer(Layer[AnyShape, AnyShape, G], Generic[N, O, G], abstract=True):
    d_model: N
    nhead: Count
    dim_feedforward: O
    dropout: Fraction = 0.1
    _: KW_ONLY
    activation: AnyLayer = ReLU()
    norm_first: bool = False
    causal: bool = False

    _takes_lengths: ClassVar[bool] = True

    def _check(self) -> None:
        check_heads(self, self.d_model, self.nhead)
        with inside("activation"):
            self.activation._shape_after((None, self.dim_feedforward))
        self.output_shape(None)

    def _with_fitting_activation(self, shape: NestedShape) -> NestedShape:
        hidden = (shape[0][0] if is_tuple(shape) else shape[0], self.dim_feedforward)
        try:
            common_shape(hidden, self.activation._shape_after(hidden))
        except ShapeError:
            rule = f"{type(self).__name__}'s activation must take and keep shape {show(hidden)}"
            raise clash(self, f"{rule}, but {self.activation!r} doesn't") from None
        return shape

    def _blocks(self, given: Any, memory: Any, scope: Scope) -> Output:
        size, width, drop = self.d_model, self.dim_feedforward, Dropout(self.dropout)
        padded = Padded.of(given)

        def attend(x: Tensor) -> Tensor:
            attention = MultiheadAttention(size, self.nhead, self.dropout, causal=self.causal)
            return leaves(scope.layer("self_attn", attention, padded.around(x)))[0]

        def recall(x: Tensor) -> Any:
            attention = MultiheadAttention(size, self.nhead, self.dropout)
            return scope.layer("multihead_attn", attention, (x, memory))

        def feed_forward(x: Tensor) -> Tensor:
            x = scope.layer("linear1", Linear(size, width), x)
            x = scope.layer("activation", self.activation, x)
            return scope.layer("linear2", Linear(width, size), drop.forward(x, scope))

        blocks: Sequence[Callable[[Tensor], Tensor]] = (attend, recall, feed_forward)
        attentions = ["self_attn", "multihead_attn"]
        if memory is None:
            blocks, attentions = (attend, feed_forward), attentions[:1]
        x, norms = padded.steps, [f"norm{k + 1}" for k in range(len(blocks))]
        for name, block in zip(norms, blocks, strict=True):
            if self.norm_first:
                x = x + drop.forward(block(scope.layer(name, LayerNorm(size), x)), scope)
            else:
                x = scope.layer(name, LayerNorm(size), x + drop.forward(block(x), scope))
        scope._order_members([*attentions, "linear1", "linear2", *norms, "activation"])
        return padded.around(x)


class TransformerEncoderLayer(_Transformer[N, O, EncoderGrads[N, O]], Generic[N, O]):
    """A transformer encoder layer on sequences of shape `(time, d_model)`.

    It applies self-attention and then a feed-forward block, each with a residual connection and a
    `LayerNorm`. The parameters are those of `self_attn`, `linear1`, `linear2`, `norm1`, `norm2` and
    `activation`, in that order. Given `(steps, length)` it gives `(outputs, length)`, and the
    padding affects nothing.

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

    _takes_tuples: ClassVar[bool] = True

    @property
    def _against_padding(self) -> str | None:
        return None if self.causal else "give it (steps, length)"

    def input_shape(self) -> PartialShape:
        return (None, self.d_model)

    def output_shape(self, shape: NestedShape | None) -> NestedShape:
        return self._with_fitting_activation(sequence_shape(self, shape, "d_model", self.d_model))

    def forward(self, x: Any, scope: Scope) -> Output:
        return self._blocks(x, None, scope)


class TransformerDecoderLayer(_Transformer[N, O, DecoderGrads[N, O]], Generic[N, O]):
    """A transformer decoder layer on a tuple `(target, memory)`, each of shape `(time, d_model)`.

    It applies causal self-attention to the target, attention to the memory, and a feed-forward
    block. The output has the target's shape. Either member may be a padded `(steps, length)`. The
    parameters are those of `self_attn`, `multihead_attn`, `linear1`, `linear2`, `norm1`, `norm2`,
    `norm3` and `activation`. The arguments are those of `TransformerEncoderLayer`, but `causal` is
    true by default.
    """

    _: KW_ONLY
    causal: bool = True

    _takes_tuples: ClassVar[bool] = True

    def input_shape(self) -> NestedShape:
        return ((None, self.d_model),) * 2

    def output_shape(self, shape: NestedShape | None) -> NestedShape:
        shape = self.input_shape() if shape is None else shape
        return self._with_fitting_activation(query_shape(self, shape, "d_model"))

    def forward(self, x: tuple[Any, Any], scope: Scope) -> Output:
        return self._blocks(*x, scope)
