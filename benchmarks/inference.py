"""`model(x)` beside onnxruntime and OpenVINO."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import minidx as mx
from benchmarks import peak, tiny_nets
from benchmarks.onnx_files import export_torch, session_run
from benchmarks.timing import micros, print_table, race, repeated
from benchmarks.twins import twin
from benchmarks.workloads import WORKLOADS
from minidx.compiler.graph.opset import Contract
from minidx.compiler.graph.program import Program
from minidx.compiler.graph.traversal import terms
from minidx.models.model import engine_of

TINY_NETS = {
    "ds-cnn": tiny_nets.ds_cnn,
    "mobilenet": tiny_nets.mobilenet,
    "resnet": tiny_nets.resnet,
    "autoencoder": tiny_nets.autoencoder,
}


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


def _openvino_run(path, x):
    import openvino

    core = openvino.Core()
    net = core.read_model(path)
    net.reshape(x.shape)
    options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(net, "CPU", options).create_infer_request()
    return repeated(lambda: request.infer(x, share_inputs=True, share_outputs=True))


def _tiny_row(name, rows, folder):
    model = TINY_NETS[name]().build(threads=1)
    x, path = tiny_nets.rows_for(model, rows), f"{folder}/net.onnx"
    export_torch(module := twin(model), x, path)
    np.testing.assert_allclose(model(x), module(torch.tensor(x)).detach(), atol=1e-4)
    imported, sample = mx.from_onnx(path, threads=1), x[0] if rows == 1 else x
    spin, operations = peak.rival()
    ours, ours_imported, *theirs, spun = race(
        {
            "ours": repeated(model, sample),
            "imported": repeated(imported, sample),
            "onnxruntime": session_run(path, [x]),
            "OpenVINO": _openvino_run(path, x),
            "peak": spin,
        },
        turn=0.05,
    ).values()
    nodes = Program({"y": engine_of(model).traced.inference.output}).nodes()
    products = rows * sum(
        np.prod(node.shape) * terms(node) for node in nodes if isinstance(node.op, Contract)
    )
    times, share = map(micros, (ours, *theirs)), 2 * products / ours * spun / operations
    ratios = (f"{min(theirs) / time:.2f}x" for time in (ours, ours_imported))
    return (
        f"{name}, {'one sample' if rows == 1 else f'{rows} rows'}",
        *times,
        *ratios,
        f"{share:.0%}",
    )


def on_tiny_nets(names=None):
    """Needs the package `openvino`."""
    header = ("µs a call, one core", "minidx", "onnxruntime", "OpenVINO", "Speed-up", "Imported")
    with tempfile.TemporaryDirectory() as folder:
        cases = ((name, rows, folder) for name in names or TINY_NETS for rows in (1, 32))
        print_table((*header, "Share of peak"), (_tiny_row(*case) for case in cases))
