"""Test accuracy on MNIST after 5 epochs of Adam. MINIDX_MNIST names the folder of its IDX files."""

import functools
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


@functools.cache
def mean_accuracy(net, batch_size, dtype="float32"):
    """The mean of ten seeds, since one run's last batches move it by tenths of a point."""
    train, (images, labels) = mnist(FOLDER, "train"), mnist(FOLDER, "t10k")
    accuracies = []
    for seed in range(10):
        model = net.build(seed, dtype=dtype, backend="native")
        trainer = mx.Trainer(model, mx.CrossEntropy(), mx.Adam(1e-3), seed)
        trainer.fit(*train, epochs=5, batch_size=batch_size)
        accuracies.append(mx.metrics.accuracy(model(images), labels))
    mean = statistics.mean(accuracies)
    print(f"{dtype}: {mean:.2%}, from {min(accuracies):.2%} to {max(accuracies):.2%}")
    return mean


def test_the_dense_net():
    assert mean_accuracy(DENSE, 64) >= 0.972


def test_lenet():
    assert mean_accuracy(LENET, 100) >= 0.985


def test_bfloat16_is_as_accurate():
    assert mean_accuracy(DENSE, 64, "bfloat16") == pytest.approx(mean_accuracy(DENSE, 64), abs=3e-3)


def test_the_example_with_its_decaying_rate():
    command = [sys.executable, "-m", "examples.lenet", FOLDER]
    last_line = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1]
    print(last_line)
    assert float(last_line.removeprefix("test accuracy:").rstrip("%")) >= 98.5
