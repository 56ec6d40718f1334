"""From a new process to the end of its first epoch, and compile times of large nets."""

import os
import statistics
import subprocess
import sys
import tempfile

import numpy as np

import minidx as mx
from benchmarks.timing import print_table, seconds
from benchmarks.workloads import dense

_DATA = """
import numpy as np
rng = np.random.default_rng(0)
x, y = rng.random((1792, 64), np.float32), rng.integers(0, 10, 1792)
"""
_MINIDX = """
import minidx as mx
net = mx.Linear(64, 64) >> mx.ReLU() >> mx.Linear(64, 32) >> mx.ReLU() >> mx.Linear(32, 10)
mx.Trainer(net.build(), mx.CrossEntropy(), mx.Adam()).fit(x, y)
"""
_JAX = """
import jax, optax
shapes = (64, 64), (64, 32), (32, 10)
params = [(rng.random(s, np.float32) / 8, np.zeros(s[1], np.float32)) for s in shapes]
adam = optax.adam(1e-3)
def loss(params, x, y):
    for k, (w, b) in enumerate(params):
        x = (jax.nn.relu(x) if k else x) @ w + b
    return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()
@jax.jit
def epoch(params, x, y, order):
    def step(state, rows):
        updates, moments = adam.update(jax.grad(loss)(state[0], x[rows], y[rows]), state[1])
        return (optax.apply_updates(state[0], updates), moments), None
    return jax.lax.scan(step, (params, adam.init(params)), order)
jax.block_until_ready(epoch(params, x, y, rng.permutation(1792).reshape(-1, 32)))
"""


def _process_seconds(source, cache):
    environment = os.environ | {"MINIDX_CACHE_DIR": cache}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return seconds(
        lambda: subprocess.run([sys.executable, "-c", _DATA + source], env=environment, check=True)
    )


def first_epoch():
    turns = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            turns.append([_process_seconds(source, cache) for source in (_MINIDX, _MINIDX, _JAX)])
    cold, warm, theirs = map(statistics.median, zip(*turns, strict=True))
    header = ("Seconds, one core", "minidx, empty cache", "Warm cache", "JAX", "Ratio, empty cache")
    cells = (f"{time:.2f}" for time in (cold, warm, theirs))
    print_table(header, [("New process to first epoch, digits", *cells, f"{theirs / cold:.1f}x")])


def large_nets():
    def row(name, widths):
        trainer = mx.Trainer(dense(widths, mx.ReLU()).build(), mx.MSE(), mx.Adam())
        x, y = np.ones((32, widths[0])), np.ones((32, widths[-1]))
        return name, f"{seconds(trainer.step, x, y) - seconds(trainer.step, x, y):.2f}"

    nets = {
        "10 layers, each of another width": range(20, 31),
        "100 layers, each of another width": range(20, 121),
        "100 layers of width 64": [64] * 101,
        "3 layers of width 4,096": [4096] * 4,
    }
    print_table(("Compiling a training step", "Seconds"), (row(*net) for net in nets.items()))
