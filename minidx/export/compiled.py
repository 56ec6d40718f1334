"""A compiled function as a frozen graph for one row, whose state is all that it changes."""

from typing import Any

import numpy as np

from minidx import ops
from minidx.compiler.graph import noise, opset
from minidx.compiler.graph.opset import Stored
from minidx.compiler.graph.outer_products import factored
from minidx.compiler.graph.program import scalar_place, stored
from minidx.compiler.graph.simplify import Simplifier
from minidx.compiler.graph.streaming import STATE
from minidx.compiler.graph.tensor import Tensor, constant, zeros
from minidx.compiler.storage import Slot
from minidx.errors import ConfigError
from minidx.export.freezing import with_constants
from minidx.export.graph import Constants, ExportGraph, check_finite, numbered
from minidx.functions.traced import Traced
from minidx.shapes import Array


def _clocks(traced: Traced) -> tuple[dict[Stored, Array], dict[Stored, Tensor]]:
    """The values of the counters, and how a call changes them."""
    values, writes = dict[Stored, Array](), dict[Stored, Tensor]()
    for clock, (arena, steps) in traced.tracer.clocks.items():
        now = clock.progress
        numbers = now.steps, now.steps % noise.KEY_RANGE, noise.seed_key(now.seed), now.rate_scale
        t, tick, *_ = places = [scalar_place(arena, n) for n in ("t", "tick", "seed", "rate_scale")]
        values |= {place: np.array(x, float) for place, x in zip(places, numbers, strict=True)}
        left = noise.KEY_RANGE - steps
        writes[t] = stored(t) + steps
        writes[tick] = stored(tick) + ops.where(stored(tick) < left, steps, -left)
    return values, writes


def frozen_function(traced: Traced, dtype: np.dtype[Any]) -> ExportGraph:
    if traced.placement.precision == "bfloat16":
        raise ConfigError(
            'a function in bfloat16 can\'t be exported; use model.to(dtype="float32")'
        )
    traced.placement.backend.fetch()
    program, tracer = traced.program, traced.tracer
    values, ticks = _clocks(traced)
    values |= {tracer.stored(place): np.array(place.view) for place in tracer.versions}
    for place, array in values.items():
        check_finite(place.name, array)
    used = {*(node.op for node in program.nodes()), *program.writes}
    writes = {p: x for p, x in {**program.writes, **ticks}.items() if p in values and p in used}
    results = [
        program.results[key]
        if isinstance(key, str)
        else program.writes.get(key, zeros(key.slot.shape))
        for key in traced.gives
    ]
    # Arrays lose the padding that the native back end gives them.
    places = {p: Stored(STATE, f"{p.arena}.{p.name}", Slot.dense(p.slot.shape)) for p in writes}
    shared = [x.op for x in traced.takes if isinstance(x.op, Stored)]
    places |= {p: Stored(p.arena, f"{p.arena}.{p.name}", Slot.dense(p.slot.shape)) for p in shared}
    nodes: dict[opset.Op, Tensor] = {place: stored(new) for place, new in places.items()}
    inputs = numbered("input", [nodes.get(x.op, x) for x in traced.takes])
    nodes[opset.RowCount()] = constant(1)
    net = ExportGraph(
        inputs,
        numbered("output", [*map(ops.splat, results)]),
        Constants(dtype),
        {},
        {places[place]: x for place, x in writes.items()},
        {places[place]: values[place] for place in writes},
    )
    simplify = Simplifier()

    def rewrite(old: Tensor, node: Tensor) -> Tensor:
        is_replaced = isinstance(node.op, Stored | opset.RowCount) and node.op in nodes
        return simplify(old, nodes[node.op] if is_replaced else factored(node))

    return with_constants(net.rewritten(rewrite), values, np.dtype(float))
