"""A mistake in a user's layer or loss gets an error that says where it is."""

import traceback

import numpy as np
import pytest

import minidx as mx
from minidx import ops

Traced = mx.Layer[mx.AnyShape, mx.AnyShape, mx.Gradients]
Declared = mx.SameShape[mx.Gradients]


def after_a_layer(body, base=Traced):
    class Own(base, abstract=True):
        def forward(self, x, scope):
            return body(x, scope)

    return (mx.Linear(2, 3) >> Own()).build()


@pytest.mark.parametrize("base", [Traced, Declared])
def test_a_shape_error_shows_the_line_and_the_layer(base):
    def own(x, scope):
        return x * x[:2]

    def inner(x, scope):
        return scope.layer("head", mx.Linear(5, 3), x)

    for body, line, layer in [(own, "x * x[:2]", "Own()"), (inner, '("head"', "Linear(5, 3)")]:
        with pytest.raises(mx.ShapeError, match=r"^layer 1\b") as caught:
            after_a_layer(body, base)
        assert layer in str(caught.value) and "Linear(2, 3)" not in str(caught.value)
        assert line in "".join(traceback.format_exception(caught.value))


def test_stack_repeats_a_number():
    model = after_a_layer(lambda x, scope: ops.stack([x * 0, 2, -1.5], 1))
    assert model([1, 1]).tolist() == [[0, 2, -1.5]] * 3


@pytest.mark.parametrize(
    ("name", "initial", "message"),
    [
        ("w", 2j, "must start as real numbers, not as complex128"),
        ("w", lambda rng, shape: np.fft.fft(np.ones(shape)), "must start as real numbers"),
        ("w", "one", "must start as real numbers"),
        ("__metadata__", 1.0, "safetensors file keeps the name"),
    ],
)
def test_a_parameter_that_cannot_be_stored_is_refused(name, initial, message):
    with pytest.raises(mx.ConfigError, match=message):
        after_a_layer(lambda x, scope: x * scope.parameter(name, (3,), initial))


def test_a_loss_that_broadcasts_both_ways_warns():
    outer = mx.loss_function(lambda output, target: abs(output[:, None] - target))
    with pytest.warns(UserWarning, match=r"gives shape \(3, 3\) for an output of shape \(3,\)"):
        mx.Linear(2, 3).build().loss_and_grads([1, 1], [1, 2, 3], outer)
