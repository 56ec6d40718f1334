"""What contributes nothing has no gradient, and NaN and powers follow NumPy."""

import itertools
import random

import numpy as np
import pytest

import minidx as mx
from minidx import ops
from minidx.compiler.graph import opset
from minidx.compiler.graph.traversal import topological
from tests.finite_differences import numerical_gradient, numerical_parameter_gradient

DENSE = np.array([[0.5, -0.3, 0.2], [0.1, 0.4, -0.6], [-0.2, 0.3, 0.7]])


def model_of(formula, width=3, backend="numpy", dtype="float64"):
    class Formula(mx.Layer[mx.AnyShape, mx.AnyShape, mx.Gradients], abstract=True):
        def forward(self, x, scope):
            return formula(x, scope.parameter("w", (3, 3), lambda rng, shape: DENSE))

    return (mx.Input(width) >> Formula()).build(dtype=dtype, backend=backend)


def looped(step, a):
    return ops.scan(lambda state, v: (step(state + v),) * 2, ops.constant(0.5), a)[1]


# Each is smooth, apart from a few kinks, but meets an infinity or a NaN that contributes nothing.
STEPS = [
    lambda a, w, x: ops.where(a > 0.05, ops.sqrt(a), -0.3),
    lambda a, w, x: ops.where(a > 0.05, ops.tanh(ops.log(a) * w[0]), a),
    lambda a, w, x: ops.where(a < -0.05, a, ops.abs_pow(a, 2.5) + ops.log1p(20 * a + 1.1)),
    lambda a, w, x: ops.where(a > 0.05, a ** (w[1] + 1.5), 0.2),
    lambda a, w, x: ops.where(ops.equal(x, 0), 1, ops.sin(a / x)),
    lambda a, w, x: ops.where(ops.max(-a) < -0.05, ops.tanh(w @ ops.log(a)), w[2]),
    lambda a, w, x: ops.where(x[0], ops.tanh(w @ (a * ops.where(x[0], 1, np.nan))), a),
    lambda a, w, x: ops.where(x[1] > 0, looped(lambda v: ops.sqrt(1 + v * x[1] * v), 9 * a), a),
    lambda a, w, x: a + ops.sigmoid(ops.exp(900 + a)) + 1 / (1 + ops.exp(1000 + a * w[0])),
    lambda a, w, x: a + ops.tanh(w @ ops.exp(a + ops.constant([800, 0, 0]))),
    lambda a, w, x: a + looped(lambda v: ops.tanh(ops.exp(2000 + v)), a * w[0]),
    lambda a, w, x: a + ops.sqrt(ops.sum((a * x + x) ** 2)) + ops.sqrt((2 + ops.sin(a)) * x * x),
    lambda a, w, x: ops.tanh(x * a) ** ops.constant([0, 1, 2]) + a,
    lambda a, w, x: ops.tanh(w @ a),
]


def random_formula(seed):
    rng = random.Random(seed)
    steps = [STEPS[seed % len(STEPS)], *rng.sample(STEPS, 2)]
    rng.shuffle(steps)

    def formula(x, w):
        a, data = ops.sin(w @ x[:3]), ops.round(x[3:])
        for step in steps:
            a = step(a, w, data)
        return a

    return formula


def rows(seed, count=6):
    rng = np.random.default_rng(seed)
    data = rng.integers(-1, 2, (count, 3)) * (np.arange(count) > 0)[:, None]
    return np.hstack([rng.normal(size=(count, 3)), data])


def assert_close(found, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("seed", range(42))
def test_random_singular_graphs_agree_with_finite_differences(seed):
    model = model_of(random_formula(seed), 6, "native" if seed % 5 == 0 else "numpy")
    x, y, weights = rows(seed), np.ones((6, 3)), [1, 2, 0, 1, 1, 1]
    x[2], y[2] = 1e300, -1e300

    def loss_and_grads():
        return model.loss_and_grads(x, y, mx.MSE(), sample_weight=weights)

    expected = numerical_parameter_gradient(model, lambda: loss_and_grads()[0])
    assert_close(loss_and_grads()[1].to_vector(), expected)


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_so_do_their_forward_and_second_derivatives(seed):
    v, x = np.array([0.3, -0.5, 0.2, 0, 0, 0]), rows(seed)

    def slopes(net, x):
        slope = ops.jvp(ops.sum(net(x)), x, ops.constant(v))
        return ops.sum(net(x)), slope, ops.sum(ops.grad(slope, x) * ops.constant(v))

    model = model_of(random_formula(seed), 6).derive(slopes)
    for order in (0, 1):
        expected = (model(x + 1e-6 * v)[order] - model(x - 1e-6 * v)[order]) / 2e-6
        np.testing.assert_allclose(model(x)[order + 1], expected, rtol=1e-4, atol=1e-6)


def test_a_missing_target_is_masked_in_a_compiled_function(backend):
    model = (mx.Linear(2, 4) >> mx.GELU() >> mx.Linear(4, 1)).build(backend=backend)
    x, y = np.array([[1, 2], [np.nan, 1], [3, 1]]), np.array([[1], [2], [np.nan]])

    @mx.compile
    def gradient(x, y):
        is_known = ops.equal(ops.sum(x) + y, ops.sum(x) + y)
        return ops.grad(ops.batch_sum(ops.where(is_known, (model(x) - y) ** 2, 0)), model.params)

    expected = model.loss_and_grads(x[:1], y[:1], mx.MSE())[1]
    np.testing.assert_allclose(gradient(x, y).to_vector(), expected.to_vector(), rtol=1e-5)


def test_a_row_of_zero_weight_may_hold_anything(backend):
    model = (mx.Linear(2, 8) >> mx.SiLU() >> mx.GLU(8, 4) >> mx.Linear(4, 1)).build(backend=backend)
    x, y = [[1, 1], [3e38, -3e38], [2, 0]], [1, 3e38, 2]
    loss, grads = model.loss_and_grads(x, y, mx.MSE(), sample_weight=[1, 0, 1])
    expected_loss, expected = model.loss_and_grads(x[::2], y[::2], mx.MSE())
    assert loss == pytest.approx(expected_loss)
    np.testing.assert_allclose(grads.to_vector(), expected.to_vector(), rtol=1e-4, atol=1e-7)


def test_a_nan_that_contributes_stays_nan():
    model = model_of(lambda x, w: ops.where(x[0] > 0, w @ ops.log(x), 0))
    _, grads = model.backprop([1.0, -1.0, 2.0], np.ones(3))
    assert np.isnan(grads.to_vector()).any()
    assert np.isnan(model_of(lambda x, w: ops.sqrt(x)).jacobian([-1.0, 1, 1])[0, 0])


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: ops.sqrt(x) ** 2,
        lambda x: ops.cos(ops.sqrt(x)),
        lambda x: (x * x * x) ** (1 / 3),
    ],
)
def test_a_limit_that_no_rule_can_see_is_nan_and_not_a_wrong_zero(formula):
    assert np.isnan(model_of(lambda x, w: formula(x), 1).backprop([0.0], [1.0])[0])


def test_built_in_layers_need_no_guards():
    net = mx.Input(4, 8) >> mx.TransformerEncoderLayer(8, 2, 8) >> mx.Softplus() >> mx.Softmax()
    found = []

    def slope(net, x):
        found.append(ops.grad(ops.sum(net(x)), x))
        return found[-1]

    net.build().derive(slope)
    tests = [n for n in topological(found) if n.op == opset.Elementwise("equal")]
    assert found and not [n for n in tests if n.inputs[0] is n.inputs[1]]


SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 3.0, -3.0, 0.5, -0.5, 1e10, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_powers_have_the_values_of_numpy(backend, dtype):
    pairs = np.array([*itertools.product(SPECIAL, repeat=2)], dtype)
    with np.errstate(all="ignore"):
        expected = pairs[:, 0] ** pairs[:, 1]
    found = model_of(lambda x, w: x[0] ** x[1], 2, backend, dtype)(pairs)
    np.testing.assert_allclose(found, expected, rtol=64 * np.finfo(dtype).eps)


@pytest.mark.parametrize("at", [0.0, -2.0])
def test_a_polynomial_has_its_slopes_everywhere(backend, at):
    def slopes(x, w):
        first = ops.jacobian(x[0] ** ops.constant([0, 1, 2, 3]), x)[:, 0]
        return first, ops.jacobian(first, x)[:, 0]

    first, second = model_of(slopes, 1, backend)([at])
    np.testing.assert_allclose(first, [0, 1, 2 * at, 3 * at**2], rtol=1e-12)
    np.testing.assert_allclose(second, [0, 0, 2, 6 * at], rtol=1e-12)


def test_slopes_of_a_power_by_both_operands():
    model = model_of(lambda x, w: x[0] ** x[1], 2)
    for point in np.array([[0.7, -1.3], [2.0, 0.0]]):
        np.testing.assert_allclose(
            model.jacobian(point), numerical_gradient(model, point), atol=1e-8
        )
    assert model.jacobian([0.0, 2.5]).tolist() == [0, 0]
    assert model.jacobian([0.0, 0.5]).tolist() == [np.inf, 0]


_UNARY = "exp expm1 log log1p sqrt sin cos tanh sinh cosh atan asinh acosh sigmoid erf relu"
UNARY = [getattr(ops, name) for name in f"{_UNARY} softplus sign round floor".split()]
OF_EACH_OPERAND = [
    *(lambda x, f=f: f(ops.sum(x)) for f in UNARY),
    *(lambda x, f=f: f(x[0], x[1] + x[2]) for f in (ops.maximum, ops.minimum, ops.atan2, pow)),
    *(lambda x, f=f: f(x)[1] for f in (ops.softmax, ops.log_softmax)),
    lambda x: ops.clamp(*x),
    lambda x: ops.abs_pow(ops.sum(x), 0.5),
    lambda x: ops.max(x),
    lambda x: ops.max_pool(x[None], 3, 3)[0, 0],
]


def test_nan_in_any_operand_gives_nan(backend):
    model = model_of(lambda x, w: ops.stack([f(x) for f in OF_EACH_OPERAND]), 3, backend)
    assert np.isnan(model(np.where(np.eye(3), np.nan, [2, 1.5, 3]))).all()
