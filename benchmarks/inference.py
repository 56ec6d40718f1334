"""`model(x)` beside onnxruntime."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import minidx as mx
from benchmarks.timing import micros, print_table, race, repeated
from benchmarks.workloads import WORKLOADS


def _row(name, rows):
    model, (x, _) = WORKLOADS[name].net.build(threads=1), WORKLOADS[name].data(rows)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        mx.export_onnx(model, Path(folder) / "net.onnx")
        session = onnxruntime.InferenceSession(Path(folder) / "net.onnx", options)
    feed = {session.get_inputs()[0].name: x}
    np.testing.assert_allclose(session.run(None, feed)[0], model(x), atol=1e-5)
    ours, theirs = race(
        {
            "ours": repeated(model, x[0] if rows == 1 else x),
            "theirs": repeated(session.run, None, feed),
        }
    ).values()
    size = "one sample" if rows == 1 else f"{rows:,} rows"
    return f"{name}, {size}", micros(ours), micros(theirs), f"{theirs / ours:.2f}x"


def against_onnxruntime():
    cases = [(name, rows) for rows in (1, 10_000) for name in ("digits", "mnist")]
    header = ("µs a call, one core", "minidx", "onnxruntime", "Ratio")
    print_table(header, (_row(*case) for case in cases))
