"""Every op: its values, its derivatives and its errors."""

import numpy as np
import pytest

import minidx as mx
from minidx import ops
from minidx.compiler.graph.program import Program
from tests.finite_differences import (
    assert_gradients_agree,
    numerical_gradient,
    numerical_parameter_gradient,
)
from tests.op_cases import CASES, INDICES, MATHEMATICS, SPARSE_CASES, W, X, model_of, together


def test_every_op_has_a_case():
    tested = {name.split()[0] for name in CASES | SPARSE_CASES}
    assert tested | {"stop_gradient", "normal", "uniform", "categorical"} == set(ops.__all__)


@pytest.mark.parametrize("name", CASES | SPARSE_CASES)
def test_values_and_gradients(name):
    x, (formula, expected) = (X, CASES[name]) if name in CASES else (INDICES, SPARSE_CASES[name])
    model = model_of(formula, x.shape[1:])
    np.testing.assert_allclose(model(x), expected.astype(float), 1e-12, 1e-13, strict=True)

    incoming = np.random.default_rng(2).normal(size=expected.shape)
    for_x, for_w = model.backprop(x, incoming)
    numerical = numerical_parameter_gradient(model, lambda: np.vdot(model(x), incoming))
    assert_gradients_agree(for_w.to_vector(), numerical)
    if name in CASES:
        assert_gradients_agree(for_x, numerical_gradient(lambda x: np.vdot(model(x), incoming), x))


@pytest.mark.parametrize("name", dict(MATHEMATICS))
def test_second_derivatives(name):
    v, formula = np.random.default_rng(3).normal(size=X.shape[1:]), CASES[name][0]

    def slopes(x, w):
        y = ops.sum(ops.sin(formula(x, w) + 1)) + ops.sum(x)
        gradient, slope = ops.grad(y, x), ops.jvp(y, x, v)
        return gradient, ops.jvp(gradient, x, v), ops.grad(slope, x)

    model = model_of(slopes)
    expected = (model(X + 1e-6 * v)[0] - model(X - 1e-6 * v)[0]) / 2e-6
    for found in model(X)[1:]:
        np.testing.assert_allclose(found, expected, atol=1e-6 * max(1, abs(expected).max()))


@pytest.mark.parametrize("name", CASES)
def test_arrays_are_operands(name):
    if name.split()[0] not in ("Tensor", "grad", "jacobian", "jvp", "constant"):
        formula, expected = CASES[name]
        model = model_of(lambda x, w: ops.splat(formula(X[0], W)))
        if not name.startswith("batch"):
            np.testing.assert_allclose(model(X[0]), expected[0], 1e-12, 1e-13)


def test_a_bad_matrix_spoils_only_its_own_row(backend):
    good = np.eye(6) + 0.1
    x = np.stack([good, good * (np.arange(6) != 3), -good])

    def factorized(a, w):
        return ops.solve(a, np.ones(6)), ops.cholesky(a), ops.stack(ops.slogdet(a))

    solved, lower, determinant = model_of(factorized, (6, 6), backend)(x)
    assert np.isnan(solved).all(1).tolist() == [False, True, False]
    assert np.isnan(lower).all((1, 2)).tolist() == [False, True, True]
    assert np.isfinite(solved[::2]).all() and np.isfinite(lower[0]).all()
    np.testing.assert_allclose(determinant.T, np.linalg.slogdet(x))


def test_order_with_ties_infinities_and_nan(backend):
    x = np.array([[2, np.nan, -np.inf, 2, np.inf, np.nan, 0, -1, 2, 7], [1] * 10])
    functions = ops.sort, ops.argsort, ops.argmax, ops.argmin
    found = model_of(lambda x, w: tuple(f(x) for f in functions), (10,), backend)(x)
    expected = np.sort(x), np.argsort(x, kind="stable"), x.argmax(1), x.argmin(1)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(a, b)


def test_norm_and_logsumexp_at_the_extremes(backend):
    x = np.array([[3e200, 4e200], [3e-200, 4e-200], [0, 0], [-np.inf, -np.inf], [900, -np.inf]])
    model = model_of(lambda x, w: ops.stack([ops.norm(x), ops.logsumexp(x)]), (2,), backend)
    np.testing.assert_allclose(model(x).T, [np.hypot(*x.T), np.logaddexp(*x.T)])
    np.testing.assert_allclose(model.jacobian(x[:3])[:, 0], [[0.6, 0.8], [0.6, 0.8], [0, 0]])


def test_invalid_ids(backend):
    model = model_of(lambda x, w: ops.segment_sum(x, x + 1, 20), (2,), backend)
    found = model([[3, -2], [0.5, 1], [19, 1]])
    assert found[0].tolist() == (3 * np.eye(20)[4]).tolist() and np.isnan(found[1:]).all()
    with pytest.raises(mx.DataError, match="has 20 in row 0, column 1"):
        model_of(lambda x, w: ops.segment_sum(w[:, 0], x, 20), (2,), backend)([3, 20])


def test_noise_differs_between_the_places_of_a_vmap():
    noisy = mx.compile(lambda x: ops.vmap(lambda v: v + ops.normal(()))(x))
    assert len(np.unique(noisy(np.zeros((3, 5))))) == 15


def test_a_loop_does_not_grow_with_its_steps():
    def nodes(count):
        def formula(x, w):
            def outer(y, _):
                return ops.odeint(lambda t, y: -y * w[0], y, w[1], substeps=count)[-1], None

            y = ops.sum(ops.scan(outer, x[0], length=count)[0])
            found.append(len(Program({"slope": ops.grad(y, x)}).nodes()))
            return x

        found = []
        model_of(formula)
        return found[0]

    assert nodes(10) == nodes(1000)


@pytest.mark.parametrize(("cases", "x"), [(CASES, X), (SPARSE_CASES, INDICES)])
def test_all_ops_together_on_each_back_end(cases, x, backend):
    formula = together([formula for formula, _ in cases.values()])
    model, reference = (model_of(formula, x.shape[1:], name) for name in (backend, "numpy"))
    expected = np.hstack([values.reshape(len(x), -1) for _, values in cases.values()])
    np.testing.assert_allclose(model(x), expected, rtol=1e-10, atol=1e-12)
    incoming = np.random.default_rng(2).normal(size=expected.shape)
    (for_x, for_w), (x_expected, w_expected) = (m.backprop(x, incoming) for m in (model, reference))
    np.testing.assert_allclose(for_x, x_expected, rtol=1e-9)
    np.testing.assert_allclose(for_w.to_vector(), w_expected.to_vector(), rtol=1e-9)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding_and_hyperbolic_functions_at_the_edges(dtype, backend):
    names = ["round", "floor", "sinh", "cosh", "asinh", "acosh"]
    sizes = [
        0,
        1e-20,
        0.5,
        1,
        1.0001,
        1.5,
        2.5,
        80,
        2**23 - 0.5,
        2**23 + 1,
        2**52 + 1,
        3e38,
        np.inf,
    ]
    x = np.array([*sizes, *np.negative(sizes), np.nan], dtype)
    model = mx.Bias(len(x)).build(dtype=dtype, backend=backend)
    model = model.derive(lambda net, x: ops.stack([getattr(ops, n)(net(x)) for n in names]))
    with np.errstate(all="ignore"):
        expected = [getattr(np, name)(x) for name in names]
    np.testing.assert_array_equal(model(x)[:2], expected[:2])
    np.testing.assert_allclose(model(x)[2:], expected[2:], rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("formula", "x", "expected"),
    [
        (lambda x: x * ops.stop_gradient(x), [2, 3], [2, 3]),
        (ops.relu, [0, 1], [0, 1]),
        (abs, [0, -1], [0, -1]),
        (ops.asinh, [0, -1e200], [1, 1e-200]),
        (lambda x: x**1.5, [0, 4], [0, 3]),
        (ops.softplus, [0, 0], [0.5, 0.5]),
        (lambda x: ops.abs_pow(x, 0.5), [0, 4], [0, 0.25]),
        (lambda x: ops.clamp(x, 0, 1), [0, 1], [1, 1]),
        (ops.max, [7, 7], [1, 0]),
        (lambda x: ops.maximum(x[0], x[1]), [7, 7], [1, 0]),
        (lambda x: ops.minimum(x[0], x[1]), [7, 7], [1, 0]),
    ],
)
def test_gradients_at_kinks_and_ties(formula, x, expected):
    model = model_of(lambda x, w: formula(x), (2,))
    np.testing.assert_allclose(model.backprop(x, np.ones(model.output_shape))[0], expected)


def test_atan2_on_the_axes(backend):
    points = np.array([[0.0, 2], [2, 0], [0, -2], [-2, 0], [0, 0], [-1, -1]])
    model = model_of(lambda x, w: ops.atan2(x[:1], x[1:]), (2,), backend)
    np.testing.assert_allclose(model(points)[:, 0], np.arctan2(*points.T))
    y, x = points[:4].T
    slopes = model.backprop(points[:4], np.ones((4, 1)))[0]
    np.testing.assert_allclose(slopes, np.column_stack([x, -y]) / 4)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x, w: x + w, r"\(3, 4\) and \(2, 4\)"),
        (lambda x, w: x @ w, "4 is not 2"),
        (lambda x, w: x[3], "selects nothing"),
        (lambda x, w: x[:, 2:2], "selects nothing"),
        (lambda x, w: x[:, :, 0], "don't index the batch axis"),
        (lambda x, w: x[[0, 1]], "not list; use ops.take"),
        (lambda x, w: x[np.arange(2)], "not ndarray; use ops.take"),
        (lambda x, w: x + ops.constant([]), "at least one element"),
        (lambda x, w: ops.sum(x, 2), "axis 2 doesn't fit"),
        (lambda x, w: ops.mean(x, (1, -1)), "doesn't fit"),
        (lambda x, w: ops.softmax(x, -3), "doesn't fit"),
        (lambda x, w: ops.broadcast_to(x, (3, 8)), "can't broadcast"),
        (lambda x, w: ops.broadcast_to(x, (0, 3, 4)), "can't broadcast"),
        (lambda x, w: ops.reshape(x, (5, -1)), "can't reshape"),
        (lambda x, w: ops.reshape(x, (-3, -4)), "can't reshape"),
        (lambda x, w: ops.transpose(x, (0,)), "every axis"),
        (lambda x, w: ops.concat([x, w]), "can't join"),
        (lambda x, w: ops.stack([x, w]), "of one shape"),
        (lambda x, w: ops.take(x, [0, 3], 0), "has no index 3"),
        (lambda x, w: ops.pad(x, -1), "pad_width must be"),
        (lambda x, w: ops.pad(x, (1, 2, 3)), "pad_width must be"),
        (lambda x, w: ops.pairwise_mul(x[:, :3]), "even last axis"),
        (lambda x, w: ops.einsum("i,ji->j", x, w), "doesn't fit"),
        (lambda x, w: ops.linear(x, w[0]), r"\(o, i\)"),
        (lambda x, w: ops.linear(x[:, :3], w), "3 is not 4"),
        (lambda x, w: ops.conv(x, w), r"kernel_size needs one size for each of 1 spatial axes"),
        (lambda x, w: ops.conv(x, ops.reshape(w, (2, 2, 2))), "3 is not 2"),
        (lambda x, w: ops.max_pool(x, 5, 1), "larger than its input"),
        (lambda x, w: ops.avg_pool(x[0], 2, 2), "a channel axis and at least one spatial axis"),
        (lambda x, w: ops.solve(x, x), "square matrix"),
        (lambda x, w: ops.solve(x[:, :3], w), "3 rows in b"),
        (lambda x, w: ops.cholesky(ops.eye(129)), "up to 128 rows"),
        (lambda x, w: ops.sort(ops.broadcast_to(x[0, 0], (5000,))), "up to 4,096"),
        (lambda x, w: ops.rfft(ops.broadcast_to(x[0, 0], (2 * 1031,))), "prime factor"),
        (lambda x, w: ops.segment_sum(x, np.array([0, 1]), 2), "an id for each value"),
        (lambda x, w: ops.segment_sum(x, np.array([0, 1, 2]), 2), "2 is not an index"),
        (lambda x, w: ops.take_along_axis(x, w), "differ only on axis 1"),
        (lambda x, w: ops.split(x, 2), "2 equal parts"),
        (lambda x, w: ops.vmap(ops.maximum)(x, w), "same length"),
        (lambda x, w: ops.odeint(lambda t, y: y[0], x, w[0]), "but f gives"),
        (lambda x, w: ops.odeint(lambda t, y: y, x, w[0], substeps=10**9), "calls of f"),
        (lambda x, w: ops.sparse_linear(x, x), "unbatched weight"),
        (lambda x, w: ops.sparse_to_dense(ops.sum(x), 3), "each row's indices"),
    ],
)
def test_shapes_are_checked_as_tensors_are_combined(formula, message):
    with pytest.raises(mx.ShapeError, match=message):
        model_of(formula)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x, w: x if x[0, 0] > 0 else -x, "use ops.where"),
        (lambda x, w: ops.where(x == 0, x, 1), "use ops.equal"),
        (lambda x, w: np.mean(x), "numpy.mean .* use minidx.ops"),
        (lambda x, w: np.where(x > 0, x, 0), "numpy.where .* use minidx.ops"),
        (lambda x, w: x ** "2", "tensors, arrays and numbers"),
        (lambda x, w: ops.take(x, [0.5]), "whole numbers"),
        (lambda x, w: ops.pad(x, 1, "mean"), "mode must be"),
        (lambda x, w: x * [1, 2, 3, 4], "ops.constant"),
        (lambda x, w: x + ops.constant("1"), "a number or an array"),
        (lambda x, w: ops.concat([]), "at least one"),
        (lambda x, w: ops.linear_combination(), "at least one"),
        (lambda x, w: ops.einsum("ij,kj->il", x, w), "each letter of the result"),
        (lambda x, w: ops.einsum("ij;kj", x, w), "can't read"),
        (lambda x, w: ops.scan(lambda s, v: (s, None), x), "needs xs, or a length"),
        (lambda x, w: ops.irfft(x, 4), "takes a pair"),
        (lambda x, w: ops.max_pool(x, 2, 0), "1 or more"),
        (lambda x, w: ops.one_hot(x, 0), "classes must be"),
        (lambda x, w: ops.normal((2,)), "use scope.uniform or scope.normal"),
    ],
)
def test_other_misuse_says_what_to_do(formula, message):
    with pytest.raises(mx.ConfigError, match=message):
        model_of(formula)
