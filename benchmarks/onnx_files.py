"""ONNX: onnxruntime on our exports against PyTorch's, and imported models against onnxruntime."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

import minidx as mx
from benchmarks.timing import micros, print_table, race, repeated

IMAGE, SIGNAL, STEPS = (32, 24, 24), (32, 200), (24, 64)


class First(nn.Module):
    def __init__(self, inner, copies=1, **options):
        super().__init__()
        self.inner, self.copies, self.options = inner, copies, options

    def forward(self, x):
        return self.inner(*[x] * self.copies, **self.options)[0]


def twins(shape, name, *arguments, **options):
    ours = getattr(mx, name)(*arguments, **options)
    return shape, ours, getattr(nn, name)(*arguments, **options)


def recurrent(name, **options):
    theirs = getattr(nn, name)(64, 32, batch_first=True, **options)
    return STEPS, getattr(mx, name)(64, 32, **options), First(theirs)


def after_conv(ours, *theirs):
    ours = mx.Conv2d(32, 32, 1) >> ours >> mx.Conv2d(32, 32, 1)
    return IMAGE, ours, nn.Sequential(nn.Conv2d(32, 32, 1), *theirs, nn.Conv2d(32, 32, 1))


ACTIVATIONS = ("ReLU", "ReLU6", "LeakyReLU", "ELU", "SELU", "GELU", "SiLU", "Mish", "Softplus")
LAYERS = {
    "Linear": twins((256,), "Linear", 256, 128),
    "Linear on steps": twins(STEPS, "Linear", 64, 64),
    "Conv1d": twins(SIGNAL, "Conv1d", 32, 32, 5, dilation=2),
    "Conv2d": twins(IMAGE, "Conv2d", 32, 32, 3, padding=1),
    "Conv3d": twins((8, 8, 8, 8), "Conv3d", 8, 16, 3),
    "depthwise": twins(IMAGE, "Conv2d", 32, 32, 3, padding=1, groups=32),
    "grouped": twins(IMAGE, "Conv2d", 32, 64, 3, 2, groups=4),
    "reflected padding": twins(IMAGE, "Conv2d", 32, 32, 3, padding=1, padding_mode="reflect"),
    "circular padding": twins(SIGNAL, "Conv1d", 32, 32, 3, padding=1, padding_mode="circular"),
    "ConvTranspose1d": twins(SIGNAL, "ConvTranspose1d", 32, 16, 4, 2, 1, groups=2),
    "ConvTranspose2d": twins(IMAGE, "ConvTranspose2d", 32, 16, 3, 2, 1, output_padding=1),
    "MaxPool2d": twins(IMAGE, "MaxPool2d", 2),
    "AvgPool2d": twins(IMAGE, "AvgPool2d", 3, 2, 1),
    "AdaptiveAvgPool2d": twins(IMAGE, "AdaptiveAvgPool2d", 4),
    "GlobalAvgPool": (
        IMAGE,
        mx.GlobalAvgPool(),
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    ),
    "BatchNorm": (IMAGE, mx.BatchNorm(32), nn.BatchNorm2d(32)),
    "BatchNorm after Conv2d": after_conv(
        mx.BatchNorm(32) >> mx.ReLU(), nn.BatchNorm2d(32), nn.ReLU()
    ),
    "LayerNorm": twins(STEPS, "LayerNorm", 64),
    "RMSNorm": twins(STEPS, "RMSNorm", 64),
    "Softmax": (STEPS, mx.Softmax(), nn.Softmax(-1)),
    **{name: after_conv(getattr(mx, name)(), getattr(nn, name)()) for name in ACTIVATIONS},
    "PReLU": after_conv(mx.PReLU(32), nn.PReLU(32)),
    "Embedding": twins((50,), "Embedding", 1000, 32),
    **{name: recurrent(name) for name in ("RNN", "GRU", "LSTM")},
    "bidirectional LSTM": recurrent("LSTM", bidirectional=True),
    "MultiheadAttention": (
        STEPS,
        mx.MultiheadAttention(64, 4),
        First(nn.MultiheadAttention(64, 4, batch_first=True), 3, need_weights=False),
    ),
    "TransformerEncoderLayer": (
        STEPS,
        mx.TransformerEncoderLayer(64, 4, 128),
        nn.Sequential(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)),
    ),
}


def session_run(path, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [x.name for x in session.get_inputs()]
    return repeated(session.run, None, dict(zip(names, feeds, strict=True)))


def export_torch(module, x, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        # The older exporter is quicker, but lacks this layer.
        names |= {"dynamo": isinstance(module, nn.RMSNorm), "verbose": False}
        torch.onnx.export(module.eval(), (torch.from_numpy(x),), path, **names)


def _export_row(name, folder):
    shape, layer, module = LAYERS[name]
    mx.export_onnx(
        (mx.Input(*shape) >> layer).build(backend="numpy"), ours := f"{folder}/ours.onnx"
    )
    cells = [name]
    for rows in (1, 32):
        x = np.random.default_rng(0).normal(size=(rows, *shape)).astype(np.float32)
        x = (abs(x) * 100).astype(np.int32) if name == "Embedding" else x
        export_torch(module, x, theirs := f"{folder}/theirs.onnx")
        times = race({path: session_run(path, [x]) for path in (ours, theirs)}, 15, 0.01)
        cells.append(f"{times[ours] / times[theirs]:.2f}")
    return cells


def exports(names=None):
    with tempfile.TemporaryDirectory() as folder:
        header = ["onnxruntime's time on our export, over PyTorch's", "One sample", "Batch 32"]
        print_table(header, (_export_row(name, folder) for name in names or LAYERS))


def _import_row(path):
    options = (
        {"sizes": {"sequence": 576}, "constants": {"sr": 16000}} if "silero" in path.name else {}
    )
    model = mx.from_onnx(path, **options, threads=1)
    rng, ports = np.random.default_rng(0), model.net.inputs
    sample = [rng.normal(size=port.shape).astype(np.float32) for port in ports]
    feeds = [x[None] if port.drops_axis else x for x, port in zip(sample, ports, strict=True)]
    feeds += map(np.array, options.get("constants", {}).values())
    ours = repeated(model, tuple(sample) if sample[1:] else sample[0])
    times = race({"ours": ours, "theirs": session_run(path, feeds)})
    return [path.stem, micros(times["ours"]), f"{times['theirs'] / times['ours']:.2f}"]


def imports(folder):
    header = ["One sample", "µs", "Speed over onnxruntime's"]
    print_table(header, map(_import_row, sorted(Path(folder).glob("*.onnx"))))
