"""Images with their channels last."""

import numpy as np
import pytest

import minidx as mx
from tests.compiler.backends.native.guards import guard_memory
from tests.layer_table import ready_model, rows_for
from tests.random_nets import assert_same_behaviour, behaviour

AFTER_A_CONVOLUTION = {
    "separable": mx.Conv2d(9, 9, 3, 2, "same", groups=9) >> mx.BatchNorm(9) >> mx.Conv2d(9, 17, 1),
    "residual": mx.Residual(mx.Conv2d(9, 9, (1, 3), 1, (0, 1))) >> mx.MaxPool2d(3, 2, 1),
    "grouped": mx.Conv2d(9, 12, 2, groups=3) >> mx.ConvTranspose2d(12, 8, 3, 2),
    "joined": mx.Fork(mx.AvgPool2d(1), mx.Tanh()) >> mx.Add() >> mx.Flatten(),
}


@pytest.mark.parametrize("name", AFTER_A_CONVOLUTION)
def test_it_agrees_with_numpy(name, channels_last, batch_by, monkeypatch):
    net = mx.Input(2, 6, 5) >> mx.Conv2d(2, 9, 3, 1, 1) >> mx.Tanh() >> AFTER_A_CONVOLUTION[name]
    expected = behaviour(net, mx.SGD(0.01), (1, 3), dtype="float64", backend="numpy")
    batch_by("rows")
    guard_memory(monkeypatch)
    found = behaviour(net, mx.SGD(0.01), (1, 3), dtype="float64", backend="native")
    assert_same_behaviour(found, expected, "float64")


@pytest.mark.parametrize("kernel", [3, 6])
def test_a_rows_bits_do_not_depend_on_the_layout(kernel, channels_last, batch_by):
    net = mx.Input(2, 6, 6) >> mx.Conv2d(2, 64, 1) >> mx.BatchNorm(64) >> mx.Conv2d(64, 8, kernel)
    state, outputs = ready_model(net, backend="numpy").state_dict(), []
    for batching in ("rows", "tiles"):
        batch_by(batching)
        (model := net.build(backend="native")).load_state_dict(state)
        outputs.append(model(rows_for(model, 5)[0]))
    np.testing.assert_array_equal(*outputs)
