"""A scan as ONNX's `RNN`, `GRU` or `LSTM` if it computes one of them, and otherwise as `Scan`."""

from collections.abc import Sequence

import numpy as np

from minidx.compiler.graph import opset
from minidx.compiler.graph.program import feed
from minidx.compiler.graph.scans import Body
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.graph.traversal import rewritten
from minidx.export.graph import FLOAT, ExportGraph
from minidx.export.onnx_values import Call, Initializer, Output, Subgraph, Value, int64s
from minidx.ops.recurrent import CELLS, CellWeights

# Where each of ONNX's gates is among PyTorch's.
_GATE_ORDER = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}


def _recurrent(net: ExportGraph, scan: Tensor, body: Body, name: str) -> Value | None:
    """The history of the first state, if `scan` is the loop that this cell gives."""
    cell, op, sizes = CELLS[name], body.op, [x.shape for x in (*body.states, *body.slices)]
    if len(sizes) != cell.states + 1 or op.sequences != 1 or {len(s) for s in sizes} != {1}:
        return None
    (hidden,), *_, (features,) = sizes
    rows = cell.gates * hidden
    shapes = ((rows, features), (rows, hidden), (rows,), (rows,))
    w = CellWeights(*(Tensor(opset.Feed("weight"), (), shape, False) for shape in shapes))
    (model,) = cell.run(w, feed("x", (op.length, features)), reverse=op.reverse)[1].inputs
    if model.op != op:
        return None
    # The sum of the two biases counts as the first.
    arrays = [np.zeros(shape) for shape in shapes]
    names = ["bias"] * len(shapes)
    for role, x in list(zip(model.inputs, scan.inputs, strict=True))[len(sizes) :]:
        place = w.index(role) if role in w else 2
        blocks = net.constants.of(x).reshape(cell.gates, -1)[_GATE_ORDER[name]]
        arrays[place], names[place] = blocks.reshape(shapes[place]), net.constants.name(x)
    arrays[2:] = [np.concatenate(arrays[2:])]
    call = Call(
        name,
        Call("Transpose", *body.slices.values(), perm=[1, 0, 2]),
        *(Initializer(label, array[None]) for label, array in zip(names, arrays, strict=False)),
        None,
        *(Call("Unsqueeze", x, int64s("axes", [0])) for x in body.states.values()),
        hidden_size=hidden,
        direction="reverse" if op.reverse else "forward",
        **{"linear_before_reset": 1} if name == "GRU" else {},
    )
    return Call("Transpose", Call("Squeeze", call, int64s("axes", [1])), perm=[1, 0, 2])


def translate_scan(
    net: ExportGraph, scan: Tensor, histories: Sequence[Tensor]
) -> dict[Tensor, Value]:
    body = Body(scan)
    kept = [body.read_by(reader) for reader in histories]
    if kept == body.updates[:1] and net.constants.dtype == FLOAT:
        for name in CELLS:
            if found := _recurrent(net, scan, body, name):
                return {histories[0]: found}
    new = rewritten([*body.updates, *kept], lambda old, node: body.shared.get(old, node))
    slices: dict[Tensor, Value] = dict(body.slices)
    if not slices:  # ONNX takes the number of steps from a sequence
        count = Initializer("steps", np.zeros((1, body.op.length)))
        slices = {Tensor(opset.Argument(-1), (), (), True): count}
    call = Call(
        "Scan",
        *body.states.values(),
        *slices.values(),
        body=Subgraph([*body.states, *slices], [new[x] for x in (*body.updates, *kept)]),
        num_scan_inputs=len(slices),
        scan_input_axes=[1] * len(slices),
        scan_input_directions=[int(body.op.reverse)] * len(slices),
        scan_output_axes=[1] * len(kept),
        scan_output_directions=[int(body.op.reverse)] * len(kept),
    )
    count_out = len(body.states) + len(kept)
    return {x: Output(call, k, count_out) for k, x in enumerate(histories, len(body.states))}
