"""Test accuracy on MNIST after 5 epochs of Adam. MINIDX_MNIST names the folder of its IDX files."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import minidx as mx
from examples.lenet import LENET, mnist

ROOT = Path(__file__).parents[1]
FOLDER = Path(os.environ.get("MINIDX_MNIST", ROOT.parent / "shared/data/mnist"))
DENSE = (
    mx.Input(1, 28, 28) >> mx.Flatten() >> mx.Linear(784, 128) >> mx.ReLU() >> mx.Linear(128, 10)
)


pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason=f"no {FOLDER}; set MINIDX_MNIST")


@pytest.mark.parametrize(
    ("net", "batch_size", "target"),
    [(DENSE, 64, 0.972), (LENET, 100, 0.985)],
    ids=["dense", "lenet"],
)
def test_at_a_constant_rate(net, batch_size, target):
    """LeNet's result depends on the row order: over nine seeds it ran from 98.36% to 98.96%."""
    model = net.build(seed=0, backend="native")
    trainer = mx.Trainer(model, mx.CrossEntropy(), mx.Adam(1e-3))
    trainer.fit(*mnist(FOLDER, "train"), epochs=5, batch_size=batch_size)
    images, labels = mnist(FOLDER, "t10k")
    accuracy = mx.metrics.accuracy(model(images), labels)
    print(f"test accuracy: {accuracy:.2%}")
    assert accuracy >= target


def test_the_example_with_its_decaying_rate():
    command = [sys.executable, "-m", "examples.lenet", FOLDER]
    last_line = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1]
    print(last_line)
    assert float(last_line.removeprefix("test accuracy:").rstrip("%")) >= 98.5
