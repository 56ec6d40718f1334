"""The graphs of a net's Jacobians with respect to its input and its parameters."""

import math

from minidx import ops
from minidx.compiler.graph.tensor import Tensor, Value, zeros
from minidx.layers.scope import Variable
from minidx.models.traced import Pass
from minidx.ops.derivatives import jacobians
from minidx.shapes.nested import leaves, map_leaves


def by_input(net: Pass) -> Value:
    """Nested as the output is, and inside that as the input is. Indices get zeros."""

    def of(y: Tensor) -> Value:
        return map_leaves(
            lambda x: zeros(y.shape + x.shape, True) if x.dtype == "int32" else ops.jacobian(y, x),
            net.input,
        )

    def nested(y: Value) -> Value:
        return tuple(map(nested, y)) if isinstance(y, tuple) else of(y)

    return nested(net.output)


def by_variables(y: Tensor, variables: list[Variable]) -> Tensor:
    """The Jacobian of `y`, with all `variables` flattened into its last axis."""
    parts = jacobians(y, [variable.tensor for variable in variables])
    sizes = (math.prod(variable.tensor.shape) for variable in variables)
    return ops.concat([ops.reshape(x, (*y.shape, n)) for x, n in zip(parts, sizes, strict=True)])


def by_params(net: Pass) -> Value:
    return map_leaves(lambda y: by_variables(y, leaves(net.structure)), net.output)
