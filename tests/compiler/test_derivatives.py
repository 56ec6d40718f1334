"""The derivative table is closed: a backward pass can be differentiated again."""

import typing

import numpy as np
import pytest

import minidx as mx
from minidx import ops
from minidx.compiler.graph import opset, rules
from minidx.compiler.graph.derivatives import gradients
from minidx.compiler.graph.program import feed
from tests.layer_table import ready_model, rows_for
from tests.random_graphs import random_graph


def curvature(model, x, y, loss, direction):
    """The Hessian of the loss times `direction`, from the gradient of a gradient."""

    @mx.compile
    def second(x, y):
        value = ops.batch_mean(loss(model(x, training=True, seed=1), y))
        value += 0 * model.params.dot(direction)  # a random graph may ignore its parameters
        return ops.grad(ops.grad(value, model.params).dot(direction), model.params)

    return second(x, y).to_vector()


def assert_curvature_matches_finite_differences(model, x, y, loss):
    start, direction = model.params.copy(), model.params.zeros_like()
    direction.assign(np.random.default_rng(0).normal(size=start.size))
    found = curvature(model, x, y, loss, direction)

    def gradient_at(distance):
        model.params.assign(start + distance * direction)
        return model.loss_and_grads(x, y, loss, seed=1)[1].to_vector()

    expected = (gradient_at(1e-6) - gradient_at(-1e-6)) / 2e-6
    np.testing.assert_allclose(found, expected, atol=1e-6 * max(1, np.abs(expected).max()))
    return found


@pytest.mark.parametrize(
    ("seed", "backend"),
    [*((seed, "numpy") for seed in range(40)), *((k, "native") for k in (3, 9, 11, 20))],
)
def test_second_derivatives_of_random_graphs(seed, backend, monkeypatch):
    monkeypatch.setattr(ops, "stop_gradient", lambda x: x)
    model = ready_model(random_graph(seed), backend=backend, dtype="float64")
    assert_curvature_matches_finite_differences(model, *rows_for(model, 3), mx.MSE())


@pytest.mark.parametrize(
    "loss",
    [mx.BCE(), mx.BCEWithLogits(), mx.CrossEntropy(), mx.Huber(0.3), mx.CosineDistance()],
    ids=repr,
)
def test_second_derivatives_of_losses(loss):
    model = (mx.Bias(3) >> mx.CReLU()).build(backend="numpy", dtype="float64")
    x, y = np.random.default_rng(0).uniform(0.1, 0.9, (2, 4, 3))
    assert assert_curvature_matches_finite_differences(model, x, y, loss).any()


def test_every_function_of_floats_has_a_row():
    of_integers = {"xor", "shift_right", "to_float", "to_index", "minimum", "shift_down", "look_up"}
    assert set(rules._ELEMENTWISE) == set(typing.get_args(opset.FunctionName)) - of_integers


def test_a_missing_row_is_an_error(monkeypatch):
    monkeypatch.delitem(rules._ELEMENTWISE, "tanh")
    y = ops.tanh(x := feed("x", (2,)))
    with pytest.raises(mx.ConfigError, match=r"tanh.*no derivative"):
        gradients(y, y, [x])
