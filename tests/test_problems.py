import numpy as np
import pytest

import minidx as mx
from minidx import problems
from minidx.metrics import accuracy, r2


@pytest.mark.parametrize("name", problems.__all__)
def test_rows_depend_on_the_seed_alone(name):
    arguments = (50, 5) if name == "parity" else (50,)
    first, again, other = (getattr(problems, name)(*arguments, seed=s) for s in (1, 1, 2))
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first[0], other[0])
    assert first[0].dtype == np.float32
    assert len(first[0]) == len(first[1]) == 50


def test_xor():
    x, y = problems.xor(40)
    table = {(*row, label) for row, label in zip(x.tolist(), y.tolist(), strict=True)}
    assert table == {(0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 0)}


def test_parity():
    x, y = problems.parity(40, 7)
    assert x.shape == (40, 7)
    np.testing.assert_array_equal(y, np.bitwise_xor.reduce(x.astype(int), 1))


def test_ax_plus_b():
    x, y = problems.ax_plus_b(200)
    np.testing.assert_allclose(y, [[a * v + b] for a, v, b in x.tolist()], atol=1e-6)
    assert -1 <= x.min() < -0.9 < 0.9 < x.max() <= 1


def test_modular_addition():
    x, y = problems.modular_addition(600, 7)
    halves = x.reshape(600, 2, 7)
    assert (halves.sum(2) == 1).all()
    np.testing.assert_array_equal(y, halves.argmax(2).sum(1) % 7)
    assert len(np.unique(x, axis=0)) == 49


@pytest.mark.parametrize(
    ("problem", "loss", "score"),
    [(problems.xor, mx.BCE(), accuracy), (problems.ax_plus_b, mx.MSE(), r2)],
)
def test_a_small_net_learns_them(problem, loss, score, backend):
    x, y = problem(256)
    net = mx.Linear(x.shape[1], 16) >> mx.Tanh() >> mx.Linear(16, 1)
    model = (net >> mx.Sigmoid() if loss == mx.BCE() else net).build(backend=backend)
    mx.Trainer(model, loss, mx.Adam(0.03)).fit(x, y, epochs=25)
    x, y = problem(100, seed=1)
    assert score(model(x), y) > 0.95


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: problems.xor(0), "rows"),
        (lambda: problems.xor(4, seed=-1), "seed"),
        (lambda: problems.parity(4, 0), "bits"),
        (lambda: problems.modular_addition(4, 2.5), "modulus"),
    ],
)
def test_bad_arguments_are_refused(call, name):
    with pytest.raises(mx.ConfigError, match=f"{name} must be"):
        call()
