"""Layers that only rearrange a sample."""

import math
from collections.abc import Iterator
from typing import Annotated

from minidx import ops
from minidx.gradients import NoGrads
from minidx.layers.base import DIMS, Layer
from minidx.layers.mismatch import mismatch
from minidx.layers.scope import Scope
from minidx.ops import Tensor
from minidx.shapes import AnyShape, PartialShape, Shape, is_known


class Flatten(Layer[AnyShape, AnyShape, NoGrads]):
    """Flattens each sample to one axis, in row-major order."""

    def output_shape(self, shape: PartialShape | None) -> PartialShape:
        return (math.prod(shape) if is_known(shape) else None,)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.reshape(x, (-1,))


class Reshape(Layer[AnyShape, AnyShape, NoGrads]):
    """Reshapes each sample, in row-major order. As a first layer it takes a flat vector.

    Args:
        *dims: The new sizes, without the batch axis. -1 is not allowed.
    """

    dims: Annotated[Shape, DIMS]

    def __init__(self, *dims: int) -> None:
        self._assign({"dims": dims})

    def input_shape(self) -> PartialShape:
        return (math.prod(self.dims),)

    def output_shape(self, shape: PartialShape | None) -> PartialShape:
        if is_known(shape) and math.prod(shape) != math.prod(self.dims):
            needs = f"takes {math.prod(self.dims)} elements"
            raise mismatch(self, shape, needs, f"dims with a product of {math.prod(shape)}")
        return self.dims

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.reshape(x, self.dims)

    def _written_arguments(self) -> Iterator[tuple[str, object]]:
        return (("", size) for size in self.dims)


class Transpose(Layer[AnyShape, AnyShape, NoGrads]):
    """Swaps the last two axes, such as from `(time, features)` to `(channels, time)`."""

    def output_shape(self, shape: PartialShape | None) -> PartialShape | None:
        if shape is not None and len(shape) < 2:
            raise mismatch(self, shape, "takes two or more axes")
        return shape and (*shape[:-2], shape[-1], shape[-2])

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return ops.transpose(x, [*range(len(x.shape) - 2), -1, -2])
