"""Embeddings of numerical features, which let a net learn sharp steps as a decision tree does."""

from dataclasses import KW_ONLY
from typing import Annotated

from minidx import ops
from minidx.compiler.graph.tensor import letters
from minidx.config.rules import WHOLE, Count, Rule
from minidx.errors import ConfigError
from minidx.gradients import ArrayGrads
from minidx.layers.base import Layer, N, with_leading
from minidx.layers.scope import Scope
from minidx.ops import Tensor
from minidx.shapes import AnyShape, PartialShape

_COLUMNS = Rule(
    "a tuple of one or more indices, or None",
    lambda v: v is None or (isinstance(v, tuple) and bool(v) and all(map(WHOLE.accepts, v))),
)


class PiecewiseLinear(Layer[tuple[N], AnyShape, ArrayGrads[tuple[int, int, int]]]):
    """Embeds each numerical feature as `width` learned piecewise-linear functions of it.

    The output's last axis has `width` values for each feature in turn. The functions start at 0, so
    concatenate them with the features: `Concat(Identity(), PiecewiseLinear(n))`. The parameter is
    `weight`, of shape `(features, width, bins)`.

    Args:
        num_features: The size of the input's last axis.
        bins: The number of linear pieces. Their edges are quantiles, computed once from the first
            data that the model is trained on. Outside that data's range the functions are constant.
        width: The number of outputs for each feature.
        columns: The indices of the features to embed. By default all are embedded.
    """

    num_features: N
    bins: Count = 32
    width: Count = 3
    _: KW_ONLY
    columns: Annotated[tuple[int, ...] | None, _COLUMNS] = None

    def _check(self) -> None:
        if self.columns and max(self.columns) >= self.num_features:
            raise ConfigError(f"{self!r}: columns must be below num_features={self.num_features}")

    def output_shape(self, shape: PartialShape | None) -> PartialShape:
        own = (self.num_features,)
        leading = () if shape is None else self._leading_axes(shape, own, ("num_features",))
        count = len(self.columns) if self.columns else self.num_features
        return with_leading(leading or (), (count * self.width,))

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        x = ops.take(x, self.columns, -1) if self.columns else x
        centers, widths = scope._moments((x.shape[-1], self.bins), x, "bins")
        weight = scope.parameter("weight", (x.shape[-1], self.width, self.bins), 0.0)
        slopes = ops.where(widths, 1 / ops.where(widths, widths, 1), 0)
        ramps = ops.clamp((x[..., None] - centers) * slopes, -0.5, 0.5)
        leading = letters(len(x.shape) - 1)
        embedded = ops.einsum(f"{leading}IK,IOK->{leading}IO", ramps, weight)
        return ops.reshape(embedded, (*x.shape[:-1], -1))
