"""Integer weights on MNIST, and a recording by the Rust crate."""

import json
from pathlib import Path

import numpy as np
import pytest

import minidx as mx
from minidx.data import read_idx
from tests.export.compiling import Program
from tests.export.integer_nets import FORMS

SHARED = Path(__file__).parents[2] / "shared"

pytestmark = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared")


def mnist(part):
    images = read_idx(SHARED / f"data/mnist/{part}-images-idx3-ubyte.gz")
    labels = read_idx(SHARED / f"data/mnist/{part}-labels-idx1-ubyte.gz")
    return images.reshape(-1, 784) / np.float32(255), labels


def separable(inputs, outputs):
    depthwise = (
        mx.Conv2d(inputs, inputs, 3, 2, 1, groups=inputs) >> mx.BatchNorm(inputs) >> mx.ReLU()
    )
    return depthwise >> mx.Conv2d(inputs, outputs, 1) >> mx.BatchNorm(outputs) >> mx.ReLU()


IMAGES = mx.Input(784) >> mx.Reshape(1, 28, 28)
NETS = {
    "dense": mx.Linear(784, 128) >> mx.ReLU() >> mx.Linear(128, 10),
    "LeNet": mx.Sequential(
        IMAGES >> mx.Conv2d(1, 6, 5) >> mx.ReLU() >> mx.MaxPool2d(2),
        mx.Conv2d(6, 16, 5) >> mx.ReLU() >> mx.MaxPool2d(2) >> mx.Flatten(),
        mx.Linear(256, 120) >> mx.ReLU() >> mx.Linear(120, 84) >> mx.ReLU() >> mx.Linear(84, 10),
    ),
    "depthwise": mx.Sequential(
        IMAGES >> mx.Conv2d(1, 12, 3, 2, 1) >> mx.BatchNorm(12) >> mx.ReLU(),
        separable(12, 24) >> separable(24, 32) >> mx.Flatten() >> mx.Linear(512, 10),
    ),
}


@pytest.mark.parametrize("name", NETS)
def test_integers_cost_mnist_at_most_three_tenths_of_a_point(name, tmp_path):
    (x, y), (x_test, y_test) = mnist("train"), mnist("t10k")
    model = NETS[name].build()
    mx.Trainer(model, mx.CrossEntropy(), mx.Adam(2e-3)).fit(x, y, epochs=2, batch_size=64)
    reports, before = {}, np.mean(model(x_test).argmax(-1) == y_test)
    for k, (integers, activations) in enumerate(FORMS):
        prefix, options = f"net{k}_{integers}", {"integers": integers, "activations": activations}
        reports[prefix] = mx.export_c(
            model, tmp_path / f"{prefix}.h", f"net{k}", **options, calibration=x[:500]
        )
    program = Program(tmp_path, dict.fromkeys(reports, model)).build("-O2")
    assert before > 0.96
    print(f"{name} in float32: {before:.2%}")
    for form, (prefix, report) in zip(FORMS, reports.items(), strict=True):
        after = np.mean(program(prefix, x_test).argmax(-1) == y_test)
        print(f"{form}: {after:.2%}, {report.flash_bytes:,} bytes, error {report.max_error:.2g}")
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
