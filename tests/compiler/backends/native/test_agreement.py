"""Native code against the NumPy back end."""

import numpy as np
import pytest

import minidx as mx
from minidx.compiler.backends.native import plan, wide_layers
from tests.compiler.backends.native.guards import guard_memory
from tests.layer_table import rows_for
from tests.random_nets import (
    OPTIMIZERS,
    assert_same_behaviour,
    behaviour,
    random_net,
    random_tuple_net,
)

TARGETS = ("host", "512 bits", "avx2", "sse", "host")


def check(net, optimizer, dtype, **options):
    expected = behaviour(net, optimizer, backend="numpy", dtype=dtype, **options)
    found = behaviour(net, optimizer, backend="native", dtype=dtype, **options)
    assert_same_behaviour(found, expected, dtype)


@pytest.mark.parametrize("seed", range(20))
def test_random_nets(seed, compile_for, batch_by):
    batch_by(("tiles", "rows", "one tile", "groups")[seed % 4])
    compile_for(TARGETS[seed % 5])
    check(random_net(seed), OPTIMIZERS[seed // 3 % 4], "float32" if seed % 3 else "float64")


@pytest.mark.parametrize("seed", (1, 2, 3, 10))
def test_random_nets_shared_by_outputs(seed, compile_for, batch_by, eager_threads, monkeypatch):
    batch_by(("tiles", "rows", "one tile")[seed % 3])
    compile_for(TARGETS[seed % 5])
    monkeypatch.setattr(wide_layers, "_is_wide", lambda *_: True)
    guard_memory(monkeypatch)
    check(random_net(seed), OPTIMIZERS[seed // 3 % 4], "float32" if seed % 2 else "float64")


@pytest.mark.parametrize("seed", range(8))
def test_random_nets_of_tuples(seed, compile_for, eager_threads, monkeypatch):
    compile_for(TARGETS[seed % 5])
    monkeypatch.setattr(plan, "_WORTH_SHARING_CYCLES", 0)
    guard_memory(monkeypatch)
    optimizer = (OPTIMIZERS[2], mx.SGD(0.05, clip_norm=0.5))[seed // 2 % 2]
    check(random_tuple_net(seed), optimizer, "float32" if seed % 3 else "float64", batches=(1, 33))


def test_wide_layers_and_long_batches():
    net = mx.Linear(1030, 256) >> mx.Tanh() >> mx.Linear(256, 300) >> mx.Linear(300, 2)
    check(net, OPTIMIZERS[2], "float32", batches=(1, 200))


@pytest.mark.parametrize("name", ["512 bits", "avx2"])
def test_a_row_gives_the_same_bits_in_any_block_of_tiles(name, compile_for):
    compile_for(name)
    net = mx.Linear(330, 20) >> mx.Tanh() >> mx.Linear(20, 7)
    model = net.build()
    x, _ = rows_for(model, 112)
    whole = model(x)
    np.testing.assert_allclose(whole, net.build(backend="numpy")(x), atol=1e-5)
    for start in range(7, 112, 16):
        np.testing.assert_array_equal(model(x[start:]), whole[start:])


LARGE = {
    "image": mx.Input(2, 40, 37)
    >> mx.Conv2d(2, 9, 3, padding=1)
    >> mx.Conv2d(9, 5, 3, padding="same", dilation=2)
    >> mx.GlobalAvgPool(),
    "wide": mx.Linear(70, 1300) >> mx.Tanh() >> mx.Linear(1300, 40) >> mx.LayerNorm(40),
    "sequence": mx.Input(150, 3) >> mx.GRU(3, 21) >> mx.MultiheadAttention(21, 1) >> mx.Last(),
}


@pytest.mark.parametrize("name", LARGE)
def test_every_plan_trains_alike_and_gives_a_row_the_same_bits(name, batch_by, eager_threads):
    reference = LARGE[name].build(dtype="float64")
    (x, y), outputs = rows_for(reference, 140), []
    expected = reference.to(backend="numpy").loss_and_grads(x, y, mx.MSE())[1].to_vector()
    for how in ("rows", "two tiles", "tiles", "groups"):
        batch_by(how)
        alone, team = (LARGE[name].build(threads=count) for count in (1, 3))
        grads = alone.loss_and_grads(x, y, mx.MSE())[1]
        np.testing.assert_allclose(grads.to_vector(), expected, atol=1e-5)
        assert team.loss_and_grads(x, y, mx.MSE())[1] == grads
        outputs.append(alone(x))
    np.testing.assert_array_equal(outputs[1:], outputs[:-1])


def test_a_matrix_that_outgrows_the_cache_takes_one_row():
    model, x = mx.Linear(1401, 1300).build(), np.random.default_rng(0).normal(size=1401)
    np.testing.assert_allclose(model(x), model.to(backend="numpy")(x), atol=1e-5)


def test_a_hundred_layers():
    net = mx.Sequential(*[mx.Residual(mx.Linear(3, 3) >> mx.Tanh())] * 100)
    models = [net.build(backend=name, dtype="float64", scale=0.1) for name in ("numpy", "native")]
    x, y = rows_for(models[0], 5)
    expected, found = (m.loss_and_grads(x, y, mx.MSE())[1].to_vector() for m in models)
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


def test_dropout_gives_each_row_its_own_input_gradient():
    net = mx.Linear(5, 9) >> mx.Dropout(0.5)
    x, incoming = np.ones((19, 5)), np.ones((19, 9))
    expected, found = (
        net.build(backend=name).backprop(x, incoming, training=True, seed=3)[0]
        for name in ("numpy", "native")
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_nan_stays_in_its_row():
    model = (mx.Linear(3, 20) >> mx.ReLU() >> mx.Linear(20, 4) >> mx.Softmax()).build()
    x = np.ones((18, 3))
    x[[4, 17], 1] = np.nan
    assert np.flatnonzero(np.isnan(model(x)).any(1)).tolist() == [4, 17]
