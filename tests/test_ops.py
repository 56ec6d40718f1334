"""Every op, on a batched `x` of shape (3, 4) and a learned `w` of shape (2, 4)."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import minidx as mx
from minidx import ops
from tests.finite_differences import (
    assert_gradients_agree,
    numerical_gradient,
    numerical_parameter_gradient,
)

X = np.random.default_rng(0).normal(size=(2, 3, 4))
W = np.random.default_rng(1).normal(size=(2, 4))
INDICES = np.array([[[0, 3, 3], [-1, -1, -1]], [[2, -1, 1], [3, 0, -1]]])
COUNTS = np.array([[[1, 0, 0, 2], [0, 0, 0, 0]], [[0, 1, 1, 0], [1, 0, 0, 1]]])


def windows(x, kernel, stride, padding, fill):
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding)], constant_values=fill)
    return sliding_window_view(padded, kernel, axis=2)[:, :, ::stride]


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def unary(name, expected, prepare=lambda x: x):
    return {name: (lambda x, w: getattr(ops, name)(prepare(x)), expected(prepare(X)))}


def same(formula):
    """A formula that reads the same on tensors and on NumPy's arrays."""
    return formula, formula(X, W)


# name: (the formula in ops, its value for all rows). A name starts with the op that it tests.
CASES = {
    **unary("exp", np.exp),
    **unary("expm1", np.expm1),
    **unary("log", np.log, abs),
    **unary("log1p", np.log1p, abs),
    **unary("sqrt", np.sqrt, abs),
    **unary("sin", np.sin),
    **unary("cos", np.cos),
    **unary("tanh", np.tanh),
    **unary("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
    **unary("atan", np.arctan),
    "atan2": (lambda x, w: ops.atan2(x, x[::-1] - 0.3), np.arctan2(X, X[:, ::-1] - 0.3)),
    **unary("erf", np.vectorize(math.erf)),
    **unary("sinh", np.sinh),
    **unary("cosh", np.cosh),
    **unary("asinh", np.arcsinh),
    **unary("acosh", np.arccosh, lambda x: 1.1 + x * x),
    **unary("floor", np.floor),
    "round": (lambda x, w: ops.round(x) + ops.round(x, 1), X.round() + X.round(1)),
    "Tensor real powers": same(lambda x, w: abs(x) ** 0.7 + 2**x + abs(x) ** w[0] + abs(x) ** -1.5),
    "Tensor new axes": same(lambda x, w: x[..., None, 1:, None, None, 2] * w[None, :, :1, None]),
    "stack": (lambda x, w: ops.stack([x[0], w[1]], -1), np.stack([X[:, 0], [W[1]] * 2], -1)),
    "take": (lambda x, w: ops.take(x, [[1, 2], [-1, 1]], 1), X.take([[1, 2], [-1, 1]], 2)),
    "take flat": (lambda x, w: ops.take(x, 7), X[:, 1, 3]),
    "take many": (lambda x, w: ops.take(x, [2, 0] * 40, 0), X.take([2, 0] * 40, 1)),
    "take by a tensor": (
        lambda x, w: ops.take(w, ops.floor(x), -1),
        W.take(np.floor(X).astype(int), -1).swapaxes(0, 1),
    ),
    "pad": (
        lambda x, w: ops.pad(x, [(0, 1), (2, 3)], constant_values=7),
        np.pad(X, [(0, 0), (0, 1), (2, 3)], constant_values=7),
    ),
    **{
        f"pad {mode}": (
            lambda x, w, mode=mode: ops.pad(x, (1, 2), mode),
            np.pad(X, [(0, 0), (1, 2), (1, 2)], mode),
        )
        for mode in ("edge", "reflect", "symmetric", "wrap")
    },
    "grad": (lambda x, w: ops.grad(ops.sum(x**3), x), 3 * X**2),
    "jacobian": (lambda x, w: ops.jacobian(w @ (row := x[0]), row), np.stack([W] * len(X))),
    "jvp": (lambda x, w: ops.jvp(ops.sin(x), x, w[0]), np.cos(X) * W[0]),
    "scan": (lambda x, w: ops.scan(lambda s, v: (s + v,) * 2, w[0], x)[1], X.cumsum(1) + W[0]),
    **unary("relu", lambda x: np.maximum(x, 0)),
    **unary("softplus", lambda x: np.logaddexp(0, x)),
    **unary("sign", np.sign),
    **unary("pairwise_mul", lambda x: x[..., :2] * x[..., 2:]),
    **unary("softmax", lambda x: softmax(x, -1)),
    **unary("log_softmax", lambda x: np.log(softmax(x, -1))),
    "Tensor arithmetic": same(lambda x, w: (x + w[0]) * (w[1] - x) / (3 + x * x) - 2 / -w[0]),
    "Tensor with numbers": same(lambda x, w: (1 - x) * np.float32(2) + np.float64(3) * x / 1),
    "Tensor powers": same(lambda x, w: x**0 + x**1 + x**5 + (abs(x) + 1) ** -2),
    "Tensor comparisons": same(lambda x, w: x * (x < 0.2) + x * (x >= w[0]) + (x <= 1) * (x > -1)),
    "Tensor strided slices": same(lambda x, w: x[..., ::-2, 1:4:2] * x[..., 1:, :2] + w[:, -1]),
    "Tensor matrix @ vector": same(lambda x, w: x @ w[0]),
    "Tensor @ both batched": (lambda x, w: x @ ops.transpose(x), X @ X.mT),
    "constant": (lambda x, w: x * ops.constant(W[0]) + ops.constant(2), X * W[0] + 2),
    "equal": (lambda x, w: ops.equal(ops.relu(x), 0) * x, (X <= 0) * X),
    "where": (lambda x, w: ops.where(x > 0, w[0], x), np.where(X > 0, W[0], X)),
    "maximum": (lambda x, w: ops.maximum(x, w[0]), np.maximum(X, W[0])),
    "minimum": (lambda x, w: ops.minimum(w[0], x), np.minimum(X, W[0])),
    "clamp": (lambda x, w: ops.clamp(x, -0.5, abs(w[0])), np.clip(X, -0.5, abs(W[0]))),
    "abs_pow": (lambda x, w: ops.abs_pow(x, 2.6) + ops.abs_pow(x, 3), abs(X) ** 2.6 + abs(X) ** 3),
    "abs_pow of zeros": (lambda x, w: ops.abs_pow(ops.relu(x), 0.5), np.maximum(X, 0) ** 0.5),
    "linear_combination": (lambda x, w: ops.linear_combination((2, x), (-1, w[0])), 2 * X - W[0]),
    "sum": (lambda x, w: ops.sum(x) + ops.sum(w), X.sum((1, 2)) + W.sum()),
    "sum keepdims": (lambda x, w: ops.sum(x, np.int64(0), keepdims=True), X.sum(1, keepdims=True)),
    "mean": (lambda x, w: ops.mean(x, -1) * ops.mean(w, (1, 0)), X.mean(-1) * W.mean()),
    "max": (lambda x, w: ops.max(x, 0) * ops.max(x), X.max(1) * X.max((1, 2))[:, None]),
    "max keepdims": (lambda x, w: x - ops.max(x, 1, keepdims=True), X - X.max(2, keepdims=True)),
    "softmax on axis 0": (lambda x, w: ops.softmax(x, 0), softmax(X, 1)),
    "batch_size": (lambda x, w: x * ops.batch_size(), X * len(X)),
    "batch_sum": (lambda x, w: x * ops.batch_sum(x), X * X.sum(0)),
    "batch_sum of a weight": (lambda x, w: x * ops.batch_sum(w[0]), X * len(X) * W[0]),
    "batch_mean": (lambda x, w: x / ops.batch_mean(x * x), X / (X * X).mean(0)),
    "splat": (lambda x, w: ops.splat(w), np.stack([W] * len(X))),
    "broadcast_to": (lambda x, w: ops.broadcast_to(x[:, :1], (3, 2)), X[..., [0, 0]]),
    "reshape": (lambda x, w: ops.reshape(ops.transpose(x), (2, -1)), X.mT.reshape(2, 2, 6)),
    "transpose": (
        lambda x, w: ops.transpose(ops.reshape(x, (3, 2, 2)), (1, 2, 0)),
        X.reshape(2, 3, 2, 2).transpose(0, 2, 3, 1),
    ),
    "concat": (lambda x, w: ops.concat([x, x[:, 1:2]]), np.concatenate([X, X[..., 1:2]], -1)),
    "concat with a weight": (
        lambda x, w: ops.concat([w, x], 0),
        np.concatenate([np.stack([W] * len(X)), X], 1),
    ),
    "einsum": (lambda x, w: ops.einsum("qd,kd->kq", x, w), np.einsum("bqd,kd->bkq", X, W)),
    "einsum outer": (lambda x, w: ops.einsum("qi,qj->qij", x, x), X[..., None] * X[:, :, None]),
    "linear": (lambda x, w: ops.linear(x, w), X @ W.T),
    "conv": (
        lambda x, w: ops.conv(x[:2], ops.reshape(w, (2, 2, 2)), 2, 1),
        np.einsum("bilk,oik->bol", windows(X[:, :2], 2, 2, 1, 0), W.reshape(2, 2, 2)),
    ),
    "max_pool": (lambda x, w: ops.max_pool(x, 3, 1, 1), windows(X, 3, 1, 1, -np.inf).max(-1)),
    "avg_pool": (lambda x, w: ops.avg_pool(x, (3,), (2,), (1,)), windows(X, 3, 2, 1, 0).mean(-1)),
    "one_hot": (lambda x, w: ops.one_hot(ops.sign(x), 2), np.sign(X)[..., None] == [0, 1]),
}
SPARSE_CASES = {
    "sparse_to_dense": (lambda x, w: ops.sparse_to_dense(x, 4) * w, COUNTS * W),
    "sparse_linear": (lambda x, w: ops.sparse_linear(x, w), COUNTS @ W.T),
}


def model_of(formula, shape=X.shape[1:], backend="numpy"):
    class Formula(mx.Layer[mx.AnyShape, mx.AnyShape, mx.ArrayGrads], abstract=True):
        def forward(self, x, scope):
            return formula(x, scope.parameter("w", W.shape, lambda rng, shape: W))

    return (mx.Input(*shape) >> Formula()).build(dtype="float64", backend=backend)


def test_every_op_has_a_case():
    tested = {name.split()[0] for name in CASES | SPARSE_CASES}
    assert tested | {"stop_gradient", "normal", "uniform", "categorical"} == set(ops.__all__)


@pytest.mark.parametrize("name", CASES | SPARSE_CASES)
def test_values_and_gradients(name):
    x, (formula, expected) = (X, CASES[name]) if name in CASES else (INDICES, SPARSE_CASES[name])
    model = model_of(formula, x.shape[1:])
    np.testing.assert_allclose(model(x), expected.astype(float), rtol=1e-12, strict=True)

    incoming = np.random.default_rng(2).normal(size=expected.shape)
    for_x, for_w = model.backprop(x, incoming)
    numerical = numerical_parameter_gradient(model, lambda: np.vdot(model(x), incoming))
    assert_gradients_agree(for_w.to_vector(), numerical)
    if name in CASES:
        assert_gradients_agree(for_x, numerical_gradient(lambda x: np.vdot(model(x), incoming), x))


@pytest.mark.parametrize(("cases", "x"), [(CASES, X), (SPARSE_CASES, INDICES)])
def test_all_ops_together_on_each_back_end(cases, x, backend):
    def together(x, w):
        return ops.concat([ops.reshape(formula(x, w), (-1,)) for formula, _ in cases.values()])

    model, reference = (model_of(together, x.shape[1:], name) for name in (backend, "numpy"))
    expected = np.hstack([values.reshape(len(x), -1) for _, values in cases.values()])
    np.testing.assert_allclose(model(x), expected, rtol=1e-10)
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
        (lambda x, w: x ** "2", "tensors and numbers"),
        (lambda x, w: ops.take(x, [0.5]), "whole numbers"),
        (lambda x, w: ops.pad(x, 1, "mean"), "mode must be"),
        (lambda x, w: x * np.ones(4), "ops.constant"),
        (lambda x, w: x + ops.constant("1"), "a number or an array"),
        (lambda x, w: ops.concat([]), "at least one"),
        (lambda x, w: ops.linear_combination(), "at least one"),
        (lambda x, w: ops.einsum("ij,kj->i", x, w), "at least two terms"),
        (lambda x, w: ops.einsum("ij,kj", x, w), "can't read"),
        (lambda x, w: ops.max_pool(x, 2, 0), "1 or more"),
        (lambda x, w: ops.one_hot(x, 0), "classes must be"),
        (lambda x, w: ops.normal((2,)), "use scope.uniform or scope.normal"),
    ],
)
def test_other_misuse_says_what_to_do(formula, message):
    with pytest.raises(mx.ConfigError, match=message):
        model_of(formula)
