"""Message passing on graphs, with the defaults and names of PyTorch Geometric.

A graph is `(nodes, edges)`, of shapes `(N, features)` and `(2, E)`. Messages go from `edges[0]` to
`edges[1]`, and an edge of -1 is padding.
"""

import math
from dataclasses import KW_ONLY
from typing import ClassVar, Generic, NamedTuple, TypeAlias

from minidx import ops
from minidx.config.rules import Count, Fraction
from minidx.gradients import ArrayGrads, TupleGrads
from minidx.layers import initial
from minidx.layers.base import G, I, Layer, O
from minidx.layers.dense import Dense, Linear, LinearGrads
from minidx.layers.initial import BiasGrads
from minidx.layers.mismatch import mismatch
from minidx.layers.normalization import Dropout
from minidx.layers.scope import Scope
from minidx.layers.tuples import members_of
from minidx.ops import Tensor
from minidx.ops.elementwise import leaky_relu
from minidx.ops.indexing import rows_at, summed_at
from minidx.ops.lookups import in_range
from minidx.shapes import AnyShape, NestedShape, is_tuple

# A soft maximum at this temperature is finite for scores up to 700 apart, even in float32, and is
# near enough to the true one to keep a softmax from overflowing or vanishing.
_TEMPERATURE = 8


class _Edges(NamedTuple):
    """`targets` are -1 for the edges that don't count."""

    sources: Tensor
    targets: Tensor
    nodes: int

    def without_loops(self) -> "_Edges":
        is_loop = ops.equal(self.sources, self.targets)
        return self._replace(targets=ops.where(is_loop, -1, self.targets))

    def summed(self, messages: Tensor) -> Tensor:
        return summed_at(messages, self.targets, self.nodes)

    def degrees(self) -> Tensor:
        return self.summed(ops.broadcast_to(1, (*self.targets.shape, 1)))


class _GraphConv(Layer[AnyShape, AnyShape, G], Generic[I, O, G], abstract=True):
    in_channels: I
    out_channels: O

    _takes_tuples: ClassVar[bool] = True

    def _width(self) -> int:
        return self.out_channels

    def input_shape(self) -> NestedShape:
        return (None, self.in_channels), (2, None)

    def output_shape(self, shape: NestedShape | None) -> NestedShape:
        wanted = self.input_shape()
        shape = wanted if shape is None else shape
        pairs = zip(members_of(self, shape, 2), wanted, strict=True)
        nodes, edges = (own if found is None else found for found, own in pairs)
        are_matrices = all(len(member) == 2 and not is_tuple(member) for member in (nodes, edges))
        if (
            not are_matrices
            or nodes[1] not in (None, self.in_channels)
            or edges[0] not in (None, 2)
        ):
            fix = f"in_channels={nodes[1]}" if are_matrices and edges[0] == 2 else None
            needs = f"takes nodes of shape (N, {self.in_channels}) and edges of shape (2, E)"
            raise mismatch(self, shape, needs, fix)
        return (nodes[0], self._width()), (2, edges[1])

    def _passed(self, x: Tensor, edges: _Edges, scope: Scope) -> Tensor:
        raise NotImplementedError

    def forward(self, x: tuple[Tensor, Tensor], scope: Scope) -> tuple[Tensor, Tensor]:
        self.output_shape((x[0].shape, x[1].shape))
        count = x[0].shape[0]
        (sources, targets), fault = in_range(x[1], -1, count)
        edges = _Edges(sources, ops.where(sources < 0, -1, targets), count)
        y = self._passed(x[0], edges, scope)
        return y if fault is None else y + fault, x[1]


class GCNConv(_GraphConv[I, O, LinearGrads[O, I]], Generic[I, O]):
    """Kipf and Welling's graph convolution, on a tuple `(nodes, edges)`.

    Each node gets one edge to itself. The message along an edge is divided by the square root of
    the degree of each of its ends. The parameters are `lin.weight` and `bias`.

    The layer gives `(nodes, edges)` too. `nodes` has shape `(N, in_channels)`. `edges` has shape
    `(2, E)`: a row of sources and a row of targets, padded with -1. List an undirected edge twice.

    Args:
        in_channels: The number of features of each node.
        out_channels: The number of features that each node gets.
    """

    def _passed(self, x: Tensor, edges: _Edges, scope: Scope) -> Tensor:
        edges = edges.without_loops()
        share = 1 / ops.sqrt(edges.degrees() + 1)
        x = scope.layer("lin", Dense(self.in_channels, self.out_channels, init="glorot"), x) * share
        y = (x + edges.summed(rows_at(x, edges.sources))) * share
        return y + initial.zero_bias(scope, self.out_channels)


SAGEGrads: TypeAlias = TupleGrads[LinearGrads[O, I], ArrayGrads[tuple[O, I]]]


class SAGEConv(_GraphConv[I, O, SAGEGrads[O, I]], Generic[I, O]):
    """GraphSAGE's layer: `lin_l` of the mean of a node's neighbors, plus `lin_r` of the node.

    The arguments, the input and the output are those of `GCNConv`.
    """

    def _passed(self, x: Tensor, edges: _Edges, scope: Scope) -> Tensor:
        mean = edges.summed(rows_at(x, edges.sources)) / ops.maximum(edges.degrees(), 1)
        sizes = self.in_channels, self.out_channels
        return scope.layer("lin_l", Linear(*sizes), mean) + scope.layer("lin_r", Dense(*sizes), x)


_Attention: TypeAlias = ArrayGrads[tuple[int, int, O]]
GATGrads: TypeAlias = TupleGrads[
    ArrayGrads[tuple[int, I]], _Attention[O], _Attention[O], BiasGrads[int]
]


class GATConv(_GraphConv[I, O, GATGrads[I, O]], Generic[I, O]):
    """Graph attention: each node takes a learned weighted mean of its neighbors and itself.

    The parameters are `lin.weight`, `att_src`, `att_dst` and `bias`. The input, the output and the
    other arguments are those of `GCNConv`.

    Args:
        heads: The number of attention heads.
        concat: Whether to concatenate the heads, which gives `heads * out_channels` features.
            Otherwise they are averaged.
        negative_slope: The slope of the leaky ReLU on the attention scores.
        dropout: The dropout probability of the attention weights in training.
    """

    heads: Count = 1
    _: KW_ONLY
    concat: bool = True
    negative_slope: float = 0.2
    dropout: Fraction = 0.0

    def _width(self) -> int:
        return self.out_channels * (self.heads if self.concat else 1)

    def _passed(self, x: Tensor, edges: _Edges, scope: Scope) -> Tensor:
        edges, shape = edges.without_loops(), (self.heads, self.out_channels)
        flat = scope.layer("lin", Dense(self.in_channels, math.prod(shape), init="glorot"), x)
        x, draw = ops.reshape(flat, (-1, *shape)), initial.uniform(math.sqrt(6 / sum(shape)))
        sent, received = (
            ops.sum(x * scope.parameter(name, (1, *shape), draw), -1)
            for name in ("att_src", "att_dst")
        )

        def along_edges(by_target: Tensor) -> Tensor:
            return rows_at(by_target, edges.targets)

        own = leaky_relu(sent + received, self.negative_slope)
        scores = leaky_relu(
            rows_at(sent, edges.sources) + along_edges(received), self.negative_slope
        )
        scores = ops.where(edges.targets[:, None] < 0, -math.inf, scores)
        rough = edges.summed(ops.exp((scores - along_edges(own)) / _TEMPERATURE))
        top = ops.stop_gradient(own + _TEMPERATURE * ops.log1p(rough))
        own, scores = ops.exp(own - top), ops.exp(scores - along_edges(top))
        total = own + edges.summed(scores)
        own, scores = (Dropout(self.dropout).forward(w, scope)[..., None] for w in (own, scores))
        messages = ops.reshape(rows_at(flat, edges.sources), (-1, *shape)) * scores
        sums = edges.summed(ops.reshape(messages, (-1, flat.shape[1])))
        y = (x * own + ops.reshape(sums, x.shape)) / total[..., None]
        y = ops.reshape(y, flat.shape) if self.concat else ops.mean(y, 1)
        return y + initial.zero_bias(scope, self._width())
