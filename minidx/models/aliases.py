"""Short names for the types that users write most."""

from typing import Any, TypeAlias

from minidx.layers.base import I, Layer, O
from minidx.models.model import Model

Block: TypeAlias = Layer[tuple[I], tuple[O], Any]
"""The type of any net with `I` input and `O` output features: `def f(n: N) -> mx.Block[N, N]`."""

BlockModel: TypeAlias = Model[tuple[I], tuple[O], Any]
"""The type of a model that was built from a `Block[I, O]`."""

AnyModel: TypeAlias = Model[Any, Any, Any]
"""The type of any model, whatever its shapes."""
