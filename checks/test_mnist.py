"""Test accuracy on MNIST after 5 epochs of Adam. MINIDX_MNIST names the folder of its IDX files."""

import os
import statistics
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
    """The mean of ten seeds, since one run's last batches move it by tenths of a point."""
    train, (images, labels) = mnist(FOLDER, "train"), mnist(FOLDER, "t10k")
    accuracies = []
    for seed in range(10):
        trainer = mx.Trainer(
            net.build(seed, backend="native"), mx.CrossEntropy(), mx.Adam(1e-3), seed
        )
        trainer.fit(*train, epochs=5, batch_size=batch_size)
        accuracies.append(mx.metrics.accuracy(trainer.model(images), labels))
    mean = statistics.mean(accuracies)
    print(f"test accuracy: {mean:.2%}, from {min(accuracies):.2%} to {max(accuracies):.2%}")
    assert mean >= target


def test_the_example_with_its_decaying_rate():
    command = [sys.executable, "-m", "examples.lenet", FOLDER]
    last_line = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1]
    print(last_line)
    assert float(last_line.removeprefix("test accuracy:").rstrip("%")) >= 98.5
