"""Standardized values of a model's outputs and targets, for the losses that want them."""

from typing import Any

from minidx.compiler import tracer
from minidx.compiler.graph.tensor import Value
from minidx.compiler.tracer import Units
from minidx.errors import ShapeError
from minidx.shapes.nested import leaves, map_leaves


def units_of(output: Value) -> Units | None:
    """The units that all of `output` has, if it comes straight from a model that knows them."""
    known = active.units if (active := tracer.active.get()) else {}
    found = [known.get(y) for y in leaves(output)]
    return found[0] if len({units and units.source for units in found}) == 1 else None


def standardized(output: Any, target: Any) -> tuple[Any, Any]:
    """Both in standard deviations of the targets, as far as `output` has units."""
    if isinstance(output, tuple) and isinstance(target, tuple) and len(output) == len(target):
        outputs, targets = zip(*map(standardized, output, target), strict=True)
        return outputs, targets
    if (units := units_of(output)) is None:
        return output, target
    if isinstance(target, tuple) or target.shape != units.standard.shape:
        raise ShapeError("a loss on standardized values needs targets shaped as the output")
    known = tracer.required("a loss").units
    return map_leaves(lambda y: known[y].standard, output), (target - units.mean) / units.std
