"""Statistics, and warnings, for layers that see the padding of shorter sequences."""

import numpy as np
import pytest

import minidx as mx

pytestmark = pytest.mark.filterwarnings("error")

X, Y = (np.arange(16.0).reshape(2, 4, 2), [4, 2]), np.zeros((2, 2))


def padded(*layers):
    steps = mx.Sequential(mx.Input(4, 2), *layers)
    return mx.Input((4, 2), ()) >> mx.Parallel(steps, mx.Identity()) >> mx.Last()


def step(model, x=X):
    mx.Trainer(model, mx.MSE(), mx.Adam()).step(x, Y)


def test_building_warns_of_a_bidirectional_layer():
    with pytest.warns(UserWarning, match=r"real steps through layer 0\.0\.0, GRU") as caught:
        padded(mx.GRU(2, 1, bidirectional=True), mx.Tanh()).build()
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("before", [mx.Identity(), mx.Bias(2)])
def test_statistics_leave_the_padding_out(before):
    model = padded(before, mx.Standardize(2), mx.GRU(2, 2)).build(backend="numpy")
    step(model)
    state, real = model.state_dict(), X[0].reshape(-1, 2)[:6]
    np.testing.assert_allclose(state["0.0.1.mean"], real.mean(0), rtol=1e-6)
    np.testing.assert_allclose(state["0.0.1.std"], real.std(0), rtol=1e-6)


def test_statistics_that_were_set_beforehand_get_no_warning():
    model = padded(mx.Standardize(2), mx.GRU(2, 2)).build(backend="numpy")
    model.update_statistics((X[0], [4, 4]))
    step(model)


def test_layers_that_see_no_padding_get_no_warning():
    step((padded(mx.GRU(2, 2)) >> mx.Standardize(2)).build(backend="numpy"))
    whole = mx.Input(4, 2) >> mx.Standardize(2) >> mx.GRU(2, 1, bidirectional=True)
    step((whole >> mx.Last(bidirectional=True)).build(backend="numpy"), X[0])
