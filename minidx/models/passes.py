"""What a model computes. Each pass is a function of tensors, and has a reader for its arrays."""

import functools
import math
import secrets
from dataclasses import replace
from typing import Any, TypeAlias, cast

import numpy as np

from minidx import ops
from minidx.compiler import tracer
from minidx.compiler.graph import noise
from minidx.compiler.graph.derivatives import gradients
from minidx.compiler.graph.tensor import Tensor, Value, as_float, copied
from minidx.compiler.graph.traversal import topological
from minidx.config.rules import WHOLE
from minidx.errors import ConfigError, ShapeError
from minidx.functions.arguments import Arguments
from minidx.functions.arrays import user_arrays
from minidx.functions.rows import Rows
from minidx.gradients import Gradients, rebuilt, tensors_of
from minidx.losses import Loss
from minidx.models.calling import as_tensors, call, store_statistics
from minidx.models.dataset import dataset, with_array_like
from minidx.models.engine import Engine
from minidx.models.objective import Objective, check_loss, inputs_as_data
from minidx.models.traced import INPUT, Pass
from minidx.ops.derivatives import jacobians, unchecked_jacobian
from minidx.shapes.nested import leaves, map_leaves, nested_as, shape_of

OUTPUT_GRADS = "output_grads"

Keys: TypeAlias = tuple[Any, Any] | None
"""The seed's key and the step's number, for a pass that draws random numbers."""


def keys_for(engine: Engine, seed: int | None, training: bool = True) -> Keys:
    """Without a seed, a compiled function uses its own random numbers, and a call new ones."""
    if seed is not None:
        WHOLE.check("seed", seed)
    if not (training and engine.traced.training.trace.noise):
        return None
    if seed is None:
        return None if tracer.active.get() else (secrets.randbelow(noise.KEY_RANGE), 0)
    return noise.seed_key(seed), 0


def _noise(keys: Keys) -> noise.Noise | None:
    return keys and noise.Noise(*map(as_float, keys))


def _net(engine: Engine, training: bool) -> Pass:
    return engine.traced.training if training else engine.traced.inference


def forward(
    engine: Engine, x: object, training: bool = False, params: Any = None, keys: Keys = None
) -> Value:
    return call(engine, _net(engine, training), x, params=params, noise=_noise(keys))


def read_forward(engine: Engine, x: object, training: bool, params: Any, keys: Keys) -> Arguments:
    rows = engine.inputs(x, finite=False)
    return Arguments.of(
        rows, [INPUT], training, params if params is None else like_params(engine, params), keys
    )


def intermediates(engine: Engine, x: object, training: bool, params: None, keys: Keys) -> Value:
    net = _net(engine, training)
    return call(engine, net, x, (net.output, *net.named.values()), noise=_noise(keys))


def like_params(engine: Engine, values: Any) -> Gradients:
    """`values` in a container that is laid out as the model's parameters are."""
    if getattr(values, "_layout", None) is not engine.params._layout:
        with np.errstate(over="ignore"):
            (own := engine.params.zeros_like()).assign(values)
        return own
    return cast(Gradients, values)


def predict(engine: Engine, rows: Rows) -> Any:
    """The output for checked rows."""
    return engine.function(forward, read_forward).run(
        Arguments.of(rows, [INPUT], False, None, None)
    )


def mean_loss(
    engine: Engine, x: object, y: object, weight: object, goal: Objective, with_output: bool = False
) -> tuple[Tensor, Tensor, Value | None]:
    """In inference mode: the loss, its denominator, and optionally the output."""
    found = goal.mean(engine, engine.traced.inference, x, y, weight)
    return *found, forward(engine, x) if with_output else None


def loss_and_grads(
    engine: Engine,
    x: object,
    y: object,
    weight: object,
    goal: Objective | Loss,
    keys: Keys,
    training: bool = True,
) -> tuple[Tensor, Tensor, Gradients]:
    """The loss, its denominator and its gradients."""
    if not isinstance(goal, Objective):
        check_loss(goal, engine.traced.training, 5)
        goal = Objective(goal, is_checked=False)
    loss, total = goal.mean(engine, _net(engine, training), x, y, weight, _noise(keys))
    grads = gradients(loss, ops.constant(1), tensors_of(engine.params))
    return loss, total, rebuilt(engine.params, grads)


def read_loss_and_grads(
    engine: Engine, x: object, y: object, weight: object, loss: Loss, keys: Keys
) -> Arguments:
    check_loss(loss, engine.traced.training, 5)
    return dataset(engine, loss, x, y, weight).arguments(keys)


def backprop(
    engine: Engine, x: object, output_grads: object, training: bool, keys: Keys
) -> tuple[Value, Gradients]:
    x = inputs_as_data(engine, x)
    inputs = [copied(member) if member.dtype == "float" else member for member in leaves(x)]
    y = forward(engine, nested_as(shape_of(x), inputs), training, None, keys)
    seeds = map_leaves(ops.splat, as_tensors(OUTPUT_GRADS, shape_of(y), output_grads))
    if shape_of(seeds) != shape_of(y):
        raise ShapeError(
            f"output_grads has shape {shape_of(seeds)}, but the output has {shape_of(y)}"
        )
    found = gradients(y, seeds, [*inputs, *tensors_of(engine.params)])
    return nested_as(shape_of(x), found), rebuilt(engine.params, found[len(inputs) :])


def read_backprop(engine: Engine, x: object, output_grads: object, *others: object) -> Arguments:
    rows = engine.inputs(x)
    incoming = user_arrays(OUTPUT_GRADS, engine.traced.inference.output, output_grads).items()
    for (name, values), spec in zip(incoming, engine.signature.outputs, strict=True):
        rows = with_array_like(rows, replace(spec, name=name), values)
    return Arguments.of(rows, [INPUT, OUTPUT_GRADS], *others)


def flat_jacobian(y: Tensor, sources: list[Tensor]) -> Tensor:
    """The Jacobian of `y`, with all `sources` flattened into its last axis."""
    parts = zip(jacobians(y, sources), sources, strict=True)
    return ops.concat([ops.reshape(part, (*y.shape, math.prod(x.shape))) for part, x in parts])


def jacobian(engine: Engine, x: object, wrt: str) -> Value:
    """Nested as the output is and, for the input, inside that as the input is."""
    net = engine.traced.inference
    if wrt == "params" and not leaves(net.structure):
        raise ConfigError("the net has no parameters")

    def of(y: Value) -> Value:
        if isinstance(y, tuple):
            return tuple(map(of, y))
        if wrt == "params":
            return flat_jacobian(y, [variable.tensor for variable in leaves(net.structure)])
        return map_leaves(functools.partial(unchecked_jacobian, y), net.input)

    return call(engine, net, x, of(net.output))


def read_jacobian(engine: Engine, x: object, wrt: str) -> Arguments:
    return Arguments.of(engine.inputs(x, finite=False), [INPUT], wrt)


def update_statistics(engine: Engine, x: object, keys: Keys) -> None:
    store_statistics(engine, set(topological(leaves(forward(engine, x, True, None, keys)))))
