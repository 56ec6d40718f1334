"""Integer weights on MNIST, and a recording by the Rust crate."""

import json
from pathlib import Path

import numpy as np
import pytest

import minidx as mx
from minidx.data import read_idx
from tests.export.compiling import Program

SHARED = Path(__file__).parents[2] / "shared"

pytestmark = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared")


def mnist(part):
    images = read_idx(SHARED / f"data/mnist/{part}-images-idx3-ubyte.gz")
    labels = read_idx(SHARED / f"data/mnist/{part}-labels-idx1-ubyte.gz")
    return images.reshape(-1, 784) / np.float32(255), labels


def test_int8_costs_mnist_at_most_three_tenths_of_a_point(tmp_path):
    (x, y), (x_test, y_test) = mnist("train"), mnist("t10k")
    model = (mx.Linear(784, 128) >> mx.ReLU() >> mx.Linear(128, 10)).build()
    mx.Trainer(model, mx.CrossEntropy(), mx.Adam(1e-3)).fit(x, y, epochs=3, batch_size=64)
    models, before = {}, np.mean(model(x_test).argmax(-1) == y_test)
    for integers in ("int8", "int16"):
        path = tmp_path / f"net_{integers}.h"
        print(mx.export_c(model, path, integers=integers, calibration=x[:500]))
        models[path.stem] = model
    program = Program(tmp_path, models).build("-O2")
    assert before > 0.96
    for prefix in models:
        after = np.mean(program(prefix, x_test).argmax(-1) == y_test)
        print(f"test accuracy: {before:.2%} in float32, {after:.2%} from {prefix}_forward")
        assert after >= before - 0.003


def test_the_crates_recording_gives_the_crates_outputs(tmp_path):
    folder = SHARED / "acceptance/rust"
    net = mx.Sequential(mx.Linear(20, 35) >> mx.Sigmoid(), mx.Linear(35, 10), mx.Softmax())
    model = net.build(backend="numpy")
    mx.import_rust(model, folder / "recording.json")
    probe = json.loads((folder / "recording_probe.json").read_text())
    np.testing.assert_allclose(model(probe["inputs"]), probe["outputs"], atol=1e-6)

    mx.export_rust(model, tmp_path / "dict.json")
    records = json.loads(f"[{(folder / 'recording.json').read_text().replace('}{', '},{')}]")
    last = [record["Snapshot"] for record in records if "Snapshot" in record][-1]
    assert json.loads((tmp_path / "dict.json").read_text()) == last["params"]
