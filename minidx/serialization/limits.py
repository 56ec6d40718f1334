"""Bounds on what a config may ask for. They lie above real use, and are checked before anything
of that size is allocated."""

import math

from minidx.compiler.graph import opset
from minidx.compiler.graph.program import feeds
from minidx.compiler.graph.traversal import topological
from minidx.errors import ConfigError, MinidxError
from minidx.layers.base import AnyLayer
from minidx.layers.scope import Scope
from minidx.layers.trace import Trace
from minidx.shapes import NestedShape, is_known
from minidx.shapes.nested import array_shapes, leaves, shape_of

CONFIG_BYTES = 16 * 2**20
DEPTH = 250
"""Of objects inside objects. Python's own recursion limit stops a net just short of this."""
LAYERS = 50_000
PARAMETERS = 1_000_000_000
"""Statistics count too."""
SAMPLE_VALUES = 1_000_000_000
"""In one sample of the input, or of any buffer that a layer needs."""
PASS_VALUES = 100_000_000_000
"""In all of these together, and in the windows of convolutions and pools."""
INDICES = 10_000_000
"""In one sample of the input. Each has a range of its own to be checked against."""
CATEGORIES = 10_000
"""In one column of a table."""


def too_deep() -> ConfigError:
    return ConfigError(f"the config nests too deeply: the limit on depth is {DEPTH} levels")


def check_size(size: int) -> None:
    if size > CONFIG_BYTES:
        raise ConfigError(f"the config is larger than the limit of {CONFIG_BYTES >> 20} MiB")


def check_structure(data: object) -> None:
    """Bound the depth of parsed JSON, and the number of layers in it."""
    level, objects = [data], 0
    # A level of a net is an object and its list of members.
    for _ in range(2 * DEPTH):
        inner: list[object] = []
        for value in level:
            if isinstance(value, dict):
                objects += "type" in value
                inner += value.values()
            elif isinstance(value, list):
                inner += value
        if objects > LAYERS:
            raise ConfigError(f"the config has more layers than the limit of {LAYERS:,}")
        if not (level := inner):
            return
    raise too_deep()


def check_net(net: AnyLayer, input_shape: NestedShape | None = None) -> None:
    """Bound the memory that a model of `net` needs. With an open input shape there is no model."""
    shape = input_shape or net.input_shape()
    if not is_known(shape):
        return
    check_sample("the input", shape)
    trace = Trace()
    try:
        output = Scope(False, trace).layer("", net, feeds("x", shape))
    except MinidxError:
        return  # `build` fails in the same way, and says why
    count = sum(math.prod(variable.tensor.shape) for variable in trace.variables.values())
    if count > PARAMETERS:
        raise ConfigError(f"the net has {count:,} parameters, and the limit is {PARAMETERS:,}")
    for visit in trace.visits:
        check_sample(f"the output of layer {visit.name or 0}", shape_of(visit.output))
    nodes = topological([*leaves(output), *(x for v in trace.visits for x in leaves(v.output))])
    for node in nodes:
        if not isinstance(node.op, opset.View):
            check_sample("a buffer inside a layer, such as a padded input,", node.shape)
    indexed = topological(node for node in nodes if isinstance(node.op, opset.Indices))
    indices = [node for node in indexed if isinstance(node.op, opset.Feed)]
    for what, counted, limit in (("indices", indices, INDICES), ("values", nodes, PASS_VALUES)):
        if (count := sum(math.prod(node.shape) for node in counted)) > limit:
            raise ConfigError(f"one sample needs {count:,} {what}, and the limit is {limit:,}")


def check_sample(what: str, shape: NestedShape) -> None:
    if sum(map(math.prod, array_shapes("", shape).values())) > SAMPLE_VALUES:
        raise ConfigError(
            f"{what} has shape {shape}, and the limit is {SAMPLE_VALUES:,} values a sample"
        )
