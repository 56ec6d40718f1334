"""Compiled functions as C, which goes on training."""

import subprocess

import numpy as np
import pytest

import minidx as mx
from minidx import ops
from tests.export.compiling import SANITIZED, compile_c, shared_library

rng = np.random.default_rng(0)
ROWS = rng.normal(size=(63, 2, 6)).astype(np.float32)
INDICES, LABELS = (
    rng.integers(9, size=(63, 3), dtype=np.int32),
    rng.integers(3, size=63, dtype=np.int32),
)
CASES = {
    "dense, with dropout and a schedule": (
        mx.Input(2, 6)
        >> mx.Flatten()
        >> mx.Linear(12, 8)
        >> mx.Dropout(0.2)
        >> mx.GELU()
        >> mx.Linear(8, 3),
        mx.AdamW(mx.CosineDecay(0.02, 0.001, 80), clip_norm=1),
        ROWS,
    ),
    "convolution, with a frozen layer": (
        mx.Input(2, 6)
        >> mx.Frozen(mx.Conv1d(2, 4, 3, padding=1))
        >> mx.Conv1d(4, 3, 3, padding=1)
        >> mx.BatchNorm(3)
        >> mx.MaxPool1d(2)
        >> mx.GlobalAvgPool(),
        mx.SGD(0.05, momentum=0.9),
        ROWS,
    ),
    "recurrent": (mx.Input(2, 6) >> mx.GRU(6, 3) >> mx.Last(), mx.Adam(0.01), ROWS),
    "embedding": (
        mx.Input(3) >> mx.Embedding(9, 3, sparse=True) >> mx.MeanPool(),
        mx.Adam(0.05),
        INDICES,
    ),
}


def exported(f, folder, *example):
    report = mx.export_c(f, folder / "net.h", example=example)
    library, state = (
        shared_library(folder / "net.h", "net"),
        np.ones(report.state_bytes + 1, np.uint8),
    )
    library.net_reset(state.ctypes)
    return lambda *arrays: library.net_step(state.ctypes, *(x.ctypes for x in arrays))


@pytest.mark.parametrize("name", CASES)
def test_sixty_steps_give_pythons_losses(name, tmp_path):
    net, optimizer, x = CASES[name]
    model = net.build(backend="numpy")
    trainer, loss = mx.Trainer(model, optimizer=optimizer), mx.CrossEntropy()

    @mx.compile
    def learn(x, label):
        return trainer.minimize(loss(model(x, training=True), label))

    for k in range(3):
        learn(x[k : k + 1], LABELS[k : k + 1])
    step, found = exported(learn, tmp_path, x[:1], LABELS[:1]), np.zeros(1, np.float32)
    for k in range(3, 63):
        step(x[k], LABELS[k : k + 1], found)
        assert found[0] == pytest.approx(learn(x[k : k + 1], LABELS[k : k + 1]), rel=2e-4, abs=1e-5)
    (tmp_path / "main.c").write_text(
        '#define NET_SELF_CHECK\n#include "net.h"\nint main(void) { return net_self_check(); }\n'
    )
    built = compile_c("gcc", tmp_path / "main.c", *SANITIZED, "-lm")
    assert subprocess.call([built], env={"ASAN_OPTIONS": "detect_leaks=0"}) == 0


def test_numbers_containers_and_several_results(tmp_path):
    model = mx.Linear(6, 2).build(backend="numpy")
    average = model.params * 1

    @mx.compile
    def f(x, rate):
        average.assign(average * (1 - rate) + model.params * (2 * rate))
        y = model(x, params=average)
        return y, ops.argmax(y), ops.grad(ops.batch_sum(ops.sum(y * model(x))), model.params)

    step = exported(f, tmp_path, ROWS[:4, 0], 0.5)
    for row, rate in zip(ROWS[:3, 0], (0.1, 0.5, 0.2), strict=True):
        y, best, grads = f(row[None], rate)
        expected = [y[0], best, *(array for _, array, _ in grads.leaves())]
        found = [np.zeros(array.shape, array.dtype) for array in expected]
        step(row, np.array([rate], np.float32), *found)
        for pair in zip(found, expected, strict=True):
            np.testing.assert_allclose(*pair, atol=1e-5)


def test_the_options_that_it_needs(tmp_path):
    f, path = mx.compile(lambda x: x * 2), tmp_path / "net.h"
    with pytest.raises(mx.ConfigError, match="example="):
        mx.export_c(f, path)
    with pytest.raises(mx.ConfigError, match="only for a function"):
        mx.export_c(mx.Linear(1, 1).build(backend="numpy"), path, example=(ROWS,))
    assert not path.exists()
