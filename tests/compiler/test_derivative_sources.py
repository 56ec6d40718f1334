"""A derivative is whole, or it is refused."""

import numpy as np
import pytest

import minidx as mx
from minidx import ops


def derived(function, width=2):
    model = (mx.Input(width) >> mx.Identity()).build(dtype="float64", backend="numpy")
    return model.derive(lambda net, x: function(net(x)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.grad(ops.sum(ops.sin(x + 1)), x + 1),
        lambda x: ops.jacobian(ops.exp(x) * x, ops.exp(x)),
        lambda x: ops.jvp(3 * x, 3 * x, x),
    ],
)
def test_a_source_that_y_does_not_use_is_refused(function):
    with pytest.raises(
        mx.ConfigError, match="y was not computed from this x; keep x in a variable"
    ):
        derived(function)


def test_a_higher_derivative_that_is_zero_stays_zero():
    def derivatives(p):
        x, t = p
        u = x * x + 3 * t
        u_t = ops.grad(u, t)
        u_xxxx = ops.grad(ops.grad(ops.grad(ops.grad(u, x), x), x), x)
        along = ops.jvp(ops.jvp(u, t, ops.constant(1)), t, ops.constant(1))
        return ops.stack([u_t, ops.grad(u_t, x), ops.grad(2 * u_t, t), u_xxxx, along])

    assert derived(derivatives)([1.0, 2.0]).tolist() == [3, 0, 0, 0, 0]


def steps(step, state, length=3):
    return ops.scan(lambda state, _: step(state), state, ops.constant(np.zeros(length)))


def decay(k, u):
    u = u * (1 - 0.1 * k)
    return u, ops.grad(u, k)


@pytest.mark.parametrize(
    "function",
    [
        lambda k: steps(lambda u: decay(k, u), ops.constant([1.0]))[1],
        lambda k: steps(lambda u: (u, ops.jvp(u * k, k, k)), 2 * k)[1],
        lambda k: ops.scan(lambda u, x: (u, ops.grad(x * k, k)), k, ops.stack([k, k]))[1],
        # Only the outer scan's state carries k.
        lambda k: steps(
            lambda u: (u * k, steps(lambda v: (v, ops.grad(v * k, k)), u)[1]), ops.constant([1.0])
        )[1],
    ],
)
def test_a_source_that_also_reaches_through_the_state_is_refused(function):
    with pytest.raises(mx.ConfigError, match="also reaches y through the state or xs"):
        derived(function, 1)


def test_an_outer_source_that_only_the_step_reads_is_whole():
    def slopes(k):
        return steps(lambda t: (t + 1, ops.grad(ops.sin(k * t), k)), ops.constant([0.0]))[1]

    t = np.arange(3)
    np.testing.assert_allclose(derived(slopes, 1)([2.0])[:, 0], t * np.cos(2 * t))


@pytest.mark.parametrize("is_nested", [False, True])
def test_members_of_the_state_are_independent(is_nested):
    def step(state):
        u, k = state
        return (u * k, k), ops.grad(u * k, k)

    def slopes(k):
        if is_nested:
            return steps(lambda k: (k, steps(step, (k, k))[1]), k, 2)[1][1]
        return steps(step, (k, k))[1]

    assert derived(slopes, 1)([2.0]).ravel().tolist() == [2, 4, 8]
