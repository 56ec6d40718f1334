"""Finding where a NaN or an infinity arose, by replaying a failed batch on the NumPy back end.

The search goes backward from a bad result, since masks and guards hold harmless ones too.
"""

import linecache
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from minidx.compiler.backends.numpy import NO_MEMORY, evaluate, reader
from minidx.compiler.graph import opset
from minidx.compiler.graph.origins import NOWHERE
from minidx.compiler.graph.program import ORDER, REPORTED, Program
from minidx.compiler.graph.scans import Body
from minidx.compiler.graph.tensor import Tensor, name_of
from minidx.compiler.graph.traversal import topological
from minidx.errors import ConfigError
from minidx.shapes import Array

ROWS = "row numbers"
"""In a call's memory: the user's row for each of its own, if they differ and it has no order."""

_MOST_SHOWN = 5


class _Fault(NamedTuple):
    """`rows` is a mask over the batch, or `None` for a value that all rows share."""

    node: Tensor
    value: float
    rows: Array | None


class _Replay:
    def __init__(self, values: dict[Tensor, Array], rows: int, dtype: np.dtype[Any]) -> None:
        self._values, self._rows, self._dtype = values, rows, dtype

    def origin(self, node: Tensor, rows: Array | None = None) -> _Fault:
        """The first node whose own operands are finite, on a path to what is bad in `rows`."""
        found, is_bad = None, self._bad(node, rows)
        while True:
            rows = np.asarray(is_bad.reshape(len(is_bad), -1).any(1)) if node.batched else None
            if node.inputs or not found or isinstance(node.op, opset.Feed | opset.Argument):
                found = _Fault(node, float(self._values[node][is_bad][0]), rows)
            if isinstance(node.op, opset.History):
                found = self._in_scan(node, rows)
                if found.node not in node.inputs[0].inputs:
                    return found
                node, is_bad = found.node, self._bad(found.node, found.rows)
                continue
            masks = ((x, self._passed_on(node, k, is_bad, rows)) for k, x in enumerate(node.inputs))
            if not (earlier := next(((x, mask) for x, mask in masks if mask.any()), None)):
                return found
            node, is_bad = earlier

    def _bad(self, node: Tensor, rows: Array | None) -> Array:
        is_bad: Array = ~np.isfinite(self._values[node])
        if rows is not None and node.batched:
            is_bad[~rows] = False
        return is_bad

    def _passed_on(self, node: Tensor, k: int, is_bad: Array, rows: Array | None) -> Array:
        """The bad elements of operand `k` that reach the bad elements of `node`."""
        own = self._bad(x := node.inputs[k], rows)
        if not isinstance(node.op, opset.Elementwise):
            return own

        def aligned(array: Array) -> Array:
            return np.expand_dims(array, tuple(range(1, is_bad.ndim - array.ndim + 1)))

        if node.op.function == "where":
            is_bad = is_bad & ((aligned(self._values[node.inputs[0]]) != 0) == (k == 1)) & (k > 0)
        spread = tuple(axis for axis, size in enumerate(aligned(own).shape) if size == 1)
        return np.asarray(own & is_bad.any(spread).reshape(self._values[x].shape))

    def _in_scan(self, history: Tensor, rows: Array | None) -> _Fault:
        """The origin in the first bad step, or the operand of the scan that was bad already."""
        body = Body(history.inputs[0])
        given = {argument: self._values[x] for argument, x in body.operands.items()}
        outputs = [*body.updates, body.read_by(history)]
        for t in range(body.op.length)[:: -1 if body.op.reverse else 1]:
            given |= {argument: self._values[x][:, t] for argument, x in body.slices.items()}
            values = evaluate(topological(outputs), NO_MEMORY, self._rows, self._dtype, given)
            step = _Replay(values, self._rows, self._dtype)
            if bad := [y for y in outputs if step._bad(y, rows).any()]:
                found = step.origin(bad[0], rows)
                return found._replace(node=body.operands.get(found.node, found.node))
            given |= zip(body.states, (values[update] for update in body.updates), strict=True)
        raise AssertionError("a bad history has a bad step")


def _described(fault: _Fault, numbers: Array) -> str:
    node, origin = fault.node, getattr(fault.node.op, "origin", NOWHERE)
    text = f"The first {'NaN' if np.isnan(fault.value) else 'infinity'} "
    if isinstance(node.op, opset.Feed):
        text += "is in the data"
    else:
        way = "backward" if origin.derivative_of else "forward"
        text += f"arose in the {way} pass of {origin.derivative_of or name_of(node)}"
    if origin.place:
        text += f", in {origin.place}, {origin.owner!r}"
    if fault.rows is not None:
        found = np.sort(numbers[fault.rows]).tolist()
        text += f", for row{'s' * (len(found) > 1)} {', '.join(map(str, found[:_MOST_SHOWN]))}"
        text += f" and {len(found) - _MOST_SHOWN} more" * (len(found) > _MOST_SHOWN)
    if not origin.line:
        return f"{text}."
    code = linecache.getline(*origin.line).strip()
    return f"{text}:\n  at {origin.line[0]}, line {origin.line[1]}: {code}".removesuffix(": ")


def located(
    program: Program, memory: Mapping[str, Array], batch: slice, dtype: np.dtype[Any]
) -> str:
    """Where the first bad value of this batch arose, or "" if the replay has none."""
    count = batch.stop - batch.start
    try:
        values = evaluate(program.nodes(), reader(memory, batch, 0), count, dtype)
    except ConfigError:  # NumPy needs far more memory than compiled code
        return ""
    numbers = memory.get(ORDER, memory.get(ROWS, np.arange(batch.stop)))[batch]
    for _, y in sorted(program.writes.items(), key=lambda write: write[0].arena != REPORTED):
        if not np.isfinite(values[y]).all():
            return _described(_Replay(values, count, dtype).origin(y), numbers)
    return ""
