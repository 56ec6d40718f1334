"""Graphs that no built-in layer makes, against the same formula on plain arrays."""

import numpy as np
import pytest

import minidx as mx
from minidx import ops
from tests.random_nets import assert_same_behaviour, behaviour

TWO, THREE = np.int64(2), np.int64(3)

# A formula for a sample of shape (6,), and the same for rows of an array.
FORMULAS = {
    "a vector times its first element": (lambda x: x * x[0], lambda x: x * x[:, :1]),
    "two strides from one start": (lambda x: x[::2] - x[:3], lambda x: x[:, ::2] - x[:, :3]),
    "one part of a concat": (
        lambda x: ops.concat([ops.tanh(x[:2]), x * 2])[2:] + 1,
        lambda x: x * 2 + 1,
    ),
    "the inside of padding": (
        lambda x: ops.avg_pool(ops.reshape(x, (1, 6)), 1, 1, 1)[0, 1:-1],
        lambda x: x,
    ),
    "NumPy's integers as sizes": (
        lambda x: ops.broadcast_to(ops.reshape(x, (TWO, THREE)), (TWO, TWO, THREE)) * 2,
        lambda x: np.stack([x.reshape(-1, 2, 3)] * 2, 1) * 2,
    ),
    "NumPy's integers as windows": (
        lambda x: ops.max_pool(ops.reshape(x, (1, 6)), THREE, THREE, TWO - 1),
        lambda x: np.stack([x[:, :2].max(1), x[:, 2:5].max(1)], 1)[:, None],
    ),
    "NumPy's integers as indices": (lambda x: x[TWO:] * x[THREE], lambda x: x[:, 2:] * x[:, 3:4]),
}


class Awkward(mx.AnyLayer):
    name: str

    def forward(self, x, scope):
        return FORMULAS[self.name][0](x)


@pytest.mark.parametrize("name", FORMULAS)
def test_outputs(name, backend):
    model = (mx.Input(6) >> Awkward(name)).build(backend=backend)
    for rows in (1, 5):
        x = np.random.default_rng(rows).normal(size=(rows, 6))
        np.testing.assert_allclose(model(x), FORMULAS[name][1](x), atol=1e-6)


def _shift_register(state, x, _):
    new = ops.concat([state[1:] * 0.5, x[:1]])
    return new, new * x


def _slice_of_a_shared_part(state, x, shared):
    return state + x, ops.concat([state, shared])[4:] * state[1:]


STEPS = {"shift register": _shift_register, "slice of a shared part": _slice_of_a_shared_part}


class Scanned(mx.AnyLayer):
    step: str
    unrolled: bool

    def forward(self, x, scope):
        step = STEPS[self.step]
        x = x * scope.parameter("scale", (3,), lambda rng, shape: rng.normal(size=shape))
        state, shared, ys = x[0], ops.tanh(x[1]), []
        if not self.unrolled:
            return ops.scan(lambda state, row: step(state, row, shared), state, x)[1]
        for row in x:
            state, y = step(state, row, shared)
            ys.append(y)
        return ops.stack(ys)


@pytest.mark.parametrize("step", STEPS)
def test_a_concat_in_a_scan_matches_the_unrolled_loop(step, backend):
    def run(unrolled, backend):
        net = mx.Input(4, 3) >> Scanned(step, unrolled)
        return behaviour(net, mx.SGD(0.01), (5,), backend=backend)

    assert_same_behaviour(run(False, backend), run(True, "numpy"), "float32")


class LearnedSignal(mx.AnyLayer):
    def forward(self, x, scope):
        signal = scope.parameter("signal", (2, 40), lambda rng, shape: rng.normal(size=shape))
        return ops.conv(signal, x)


def test_the_gradient_of_a_convolved_parameter_sums_over_the_batch(backend):
    def run(backend):
        return behaviour(mx.Input(2, 2, 3) >> LearnedSignal(), mx.SGD(0.01), (5,), backend=backend)

    assert_same_behaviour(run(backend), run("numpy"), "float32")


def test_floats_that_are_not_indices_give_nan():
    @mx.loss_function
    def looked_up(output, target):
        return output * ops.sparse_linear(target, ops.constant(np.ones((2, 3))))

    model = mx.Linear(2, 2).build(backend="native")
    x = np.ones((4, 2))
    assert model.loss_and_grads(x, x, looked_up)[0] == pytest.approx(2 * model(x).mean())
    for wrong in (0.5, 3, -2, 1e30):
        assert np.isnan(model.loss_and_grads(x, x * wrong, looked_up)[0])
