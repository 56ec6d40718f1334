"""Warnings for layers that the padding of shorter sequences affects.

Layers are recognized by their attributes, since importing their classes would make a cycle.
"""

import warnings

from minidx.compiler.graph.tensor import Tensor, topological
from minidx.layers.scope import Trace, describe


def _padded(trace: Trace) -> set[Tensor]:
    """The sequences that go on to a `Last` that is given lengths."""
    inputs = [v.input for v in trace.visits if getattr(v.layer, "_takes_lengths", False)]
    steps = [x[0] for x in inputs if isinstance(x, tuple) and isinstance(x[0], Tensor)]
    return {node for node in topological(steps) if len(node.shape) > 1}


def warn_of_bidirectional(trace: Trace) -> None:
    padded = _padded(trace)
    for visit in trace.visits:
        if visit.output in padded and getattr(visit.layer, "bidirectional", False):
            warnings.warn(
                f"Last() is given lengths, but {describe(visit)}, runs backward through the "
                "padding, so the output depends on it; use bidirectional=False, or always pad "
                "with the values used in training",
                stacklevel=3,
            )


def warn_of_statistics(trace: Trace) -> None:
    padded = _padded(trace)
    for moments in trace.moments:
        if moments.source in padded:
            warnings.warn(
                f"Last() is given lengths, but the statistic {moments.mean.place.name!r} counts "
                "the padding as data; scale the data yourself, or call model.update_statistics "
                "on unpadded data before training",
                stacklevel=4,
            )
