"""Layers that take indices, and the layers that NNUE nets use with them."""

from dataclasses import KW_ONLY, replace
from functools import partial
from typing import Annotated, Generic, TypeVar

import numpy as np

from minidx import ops
from minidx.config.rules import INTEGER, Count, Whole, optional
from minidx.errors import ConfigError
from minidx.gradients import ArrayGrads, NoGrads
from minidx.layers import initial
from minidx.layers.base import I, Layer, O
from minidx.layers.dense import LinearGrads
from minidx.layers.initial import Init
from minidx.layers.mismatch import mismatch, rule_of
from minidx.layers.scope import Scope
from minidx.ops import Tensor
from minidx.ops.lookups import looked_up, table_rows
from minidx.ops.products import pairwise_mul_shape
from minidx.shapes import AnyShape, Array, PartialShape, Shape, Size

K = TypeVar("K", bound=Size)


class SparseLinear(Layer[tuple[K], tuple[O], LinearGrads[O, I]], Generic[I, O, K]):
    """A `Linear` layer on a sparse binary vector, given as the indices of its active features.

    The input has shape `(..., nnz)`, and is padded with -1. An index that is listed twice counts
    twice. The parameters are those of `Linear`.

    Args:
        in_features: The size of the sparse vector. Indices run from 0 to `in_features - 1`.
        out_features: The size of the output's last axis.
        nnz: The most active features in one vector, which is the size of the input's last axis.
        init: The weight initialization, as in `Linear`.
    """

    in_features: I
    out_features: O
    nnz: K
    _: KW_ONLY
    init: Init = "default"

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        weight = initial.weight(scope, (self.out_features, self.in_features), self.init)
        return ops.sparse_linear(x, weight) + initial.bias_for(
            scope, weight, self.init, self.out_features
        )


class Embedding(Layer[AnyShape, AnyShape, ArrayGrads[tuple[I, O]]], Generic[I, O]):
    """Looks up a learned vector for each integer index, and adds a last axis for the vectors.

    The parameter is `weight`, of shape `(num_embeddings, embedding_dim)`, which starts as standard
    normal values. An invalid index raises `DataError` if it is an input, and gives NaN if an
    earlier layer computed it.

    Args:
        num_embeddings: The number of rows in the table. Indices run from 0 to `num_embeddings - 1`.
        embedding_dim: The size of each vector.
        padding_idx: A row that starts as zeros and gets no gradient.
        sparse: Whether a training step updates only the rows that its batch uses. Optimizers with
            `momentum`, and `Ranger`, then raise `ConfigError`.
    """

    num_embeddings: I
    embedding_dim: O
    padding_idx: Annotated[int | None, optional(INTEGER)] = None
    _: KW_ONLY
    sparse: bool = False

    def _check(self) -> None:
        if not -self.num_embeddings <= (self.padding_idx or 0) < self.num_embeddings:
            raise ConfigError(
                f"{self!r}: padding_idx must be the index of one of its {self.num_embeddings} rows"
            )

    def output_shape(self, shape: PartialShape | None) -> PartialShape | None:
        return None if shape is None else (*shape, self.embedding_dim)

    def _initial(self, rng: np.random.Generator, shape: Shape) -> Array:
        table = rng.normal(size=shape)
        if self.padding_idx is not None:
            table[self.padding_idx] = 0
        return table

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        count = self.num_embeddings
        padding = None if self.padding_idx is None else self.padding_idx % count
        scope = scope._mapping(lambda v: replace(v, is_sparse=self.sparse, padding=padding))
        table = scope._parameter("weight", (count, self.embedding_dim), self._initial)
        if self.sparse and scope.training:  # so that a step never reads the whole table
            rows = scope._read(table, looked_up(x, count, 0, partial(table_rows, table.tensor)))
        else:
            rows = looked_up(x, count, 0, partial(table_rows, scope._read(table)))
        if padding is None:
            return rows
        is_padding = ops.equal(ops.reshape(x, (*x.shape, 1)), padding)
        return ops.where(is_padding, ops.stop_gradient(rows), rows)


class PairwiseMul(Layer[AnyShape, AnyShape, NoGrads]):
    """Multiplies the first half of the last axis by the second half, which halves its size."""

    def output_shape(self, shape: PartialShape | None) -> PartialShape | None:
        with rule_of(self):
            return None if shape is None else pairwise_mul_shape(shape)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.pairwise_mul(x)


class Slice(Layer[AnyShape, AnyShape, NoGrads]):
    """Takes `x[..., start:stop]`.

    Args:
        start: The first index on the last axis. It can't be negative.
        stop: One more than the last index. It must be greater than `start`.
    """

    start: Whole
    stop: Count

    def _check(self) -> None:
        if self.stop <= self.start:
            raise ConfigError(f"{self!r} is empty: stop must be above start")

    def output_shape(self, shape: PartialShape | None) -> PartialShape:
        shape = (None,) if shape is None else shape
        if not shape or (shape[-1] or self.stop) < self.stop:
            fix = f"stop={shape[-1]}" if shape and (shape[-1] or 0) > self.start else None
            raise mismatch(self, shape, f"needs a last axis of {self.stop} or more", fix)
        return (*shape[:-1], self.stop - self.start)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return x[..., self.start : self.stop]
