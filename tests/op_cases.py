"""A formula for every op, on a batched `x` of shape (3, 4) and a learned `w` of shape (2, 4)."""

import itertools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

import minidx as mx
from minidx import ops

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


def on_rows(formula):
    """`formula(m, x, w)` reads the same with `ops` and, on one row, with NumPy as `m`."""
    return lambda x, w: formula(ops, x, w), np.stack([formula(NUMPY, x, W) for x in X])


def numpy_scan(step, state, xs=None, length=None, reverse=False):
    ys = []
    for x in ([None] * length if xs is None else xs)[:: -1 if reverse else 1]:
        state, y = step(state, x)
        ys.append(y)
    return state, None if y is None else np.stack(ys[:: -1 if reverse else 1])


def numpy_odeint(f, y, ts, substeps):
    ys = [y]
    for start, stop in itertools.pairwise(ts):
        h = (stop - start) / substeps
        for t in start + h * np.arange(substeps):
            k2 = f(t + h / 2, y + h / 2 * (k1 := f(t, y)))
            k4 = f(t + h, y + h * (k3 := f(t + h / 2, y + h / 2 * k2)))
            y = y + h * (k1 + 2 * k2 + 2 * k3 + k4) / 6
        ys.append(y)
    return np.stack(ys)


class _NumPy:
    scan, odeint, logsumexp = map(staticmethod, (numpy_scan, numpy_odeint, special.logsumexp))
    lgamma = special.gammaln

    def __getattr__(self, name):
        return getattr(np, name, None) or getattr(np.linalg, name)

    def rfft(self, x, axis=-1):
        return (found := np.fft.rfft(x, axis=axis)).real, found.imag

    def irfft(self, parts, n, axis=-1):
        return np.fft.irfft(parts[0] + 1j * parts[1], n, axis)

    def vmap(self, f):
        return lambda *xs: np.stack([*map(f, *xs)])

    def segment_sum(self, values, ids, n):
        return np.stack([values[ids == k].sum(0) for k in range(n)])

    def take(self, x, indices, axis=None):
        return np.take(x, indices.astype(int), axis)

    def take_along_axis(self, x, indices, axis):
        return np.take_along_axis(x, indices.astype(int), axis)


NUMPY = _NumPy()


def wide(m, x, *shape):
    """A generic array of any shape, as a smooth function of `x`."""
    mix = np.random.default_rng(len(shape)).normal(0, 0.5, (math.prod(shape), 12))
    return m.reshape(m.sin(mix @ m.reshape(x, (12,))), shape)


def ids(m, x, limit, *shape):
    return m.floor((wide(m, x, *shape) + 1) * 0.4999 * limit)


def square(m, x, size, *leading):
    return wide(m, x, *leading, size, size) + 2 * np.roll(np.eye(size), 1, 0)


def gram(m, a):
    return m.einsum("...ik,...jk->...ij", a, a) + m.eye(a.shape[-1])


def nested_scans(m, x, w):
    def outer(state, row):
        def inner(h, value):
            h = m.tanh(w.T @ (w @ h) * 0.3 + value * state[0] + row)
            return h, h[1]

        state, ys = m.scan(inner, state, row, reverse=True)
        return m.scan(lambda h, _: (h * m.cos(h + w[0]), None), state, length=3)[0], ys

    last, ys = m.scan(outer, w[1], x)
    return ys + last


def rows_picked(m, x, w):
    return m.take(wide(m, x, 11, 3) * w[0, :3], ids(m, x, 22, 2, 4) - 11, 0)


def rows_summed(m, x, w):
    return m.segment_sum(wide(m, x, 15, 2) * w[:, 0], ids(m, x, 11, 15) - 1, 10)


MATHEMATICS = [
    *((f, lambda m, x, w, f=f: getattr(m, f)(0.3 * x)) for f in ("tan", "asin", "acos", "atanh")),
    ("ceil", lambda m, x, w: m.ceil(x)),
    ("lgamma", lambda m, x, w: m.lgamma(x * np.array([1, 3, 30, 0.1]))),
    ("isnan", lambda m, x, w: m.where(m.isnan(m.where(x > 0, np.nan, x)), 2, x)),
    ("Tensor masks", lambda m, x, w: x * ((x > 0) & ~(x > 1) | (w[0] > x) & (np.arange(4) < 2))),
    ("Tensor arrays", lambda m, x, w: (W[:, :3] @ x - W) / (2 + W * W) + (x.T @ W[0, :3]) * W),
    ("interp", lambda m, x, w: m.interp(x, np.array([-1, 0.2, 0.5, 1]), w[0] * x[0, 0])),
    ("interp long", lambda m, x, w: m.interp(x, m.cumsum(x * x) / 3 - 2, wide(m, x, 12))),
    ("min", lambda m, x, w: m.min(x, 1, keepdims=True) * m.min(x)),
    ("prod", lambda m, x, w: m.prod(x, 0) + m.prod(x) + m.prod(x, 1, keepdims=True)),
    ("var", lambda m, x, w: m.var(x, 0) + m.var(x, ddof=1)),
    ("std", lambda m, x, w: m.std(x, 1, keepdims=True, ddof=1) * m.std(w)),
    ("norm", lambda m, x, w: m.norm(x, axis=0) + m.norm(x)),
    ("logsumexp", lambda m, x, w: m.logsumexp(x, 0) - m.logsumexp(x)),
    ("cumsum", lambda m, x, w: m.cumsum(x, 0) * m.cumsum(x)[-4:]),
    ("argmax", lambda m, x, w: m.argmax(m.round(x), 0) + 10 * m.argmax(x)),
    ("argmin", lambda m, x, w: m.argmin(x, 1, keepdims=True) * x),
    ("sort", lambda m, x, w: m.sort(x, 0) + m.sort(x) * m.sort(w[0])),
    ("argsort", lambda m, x, w: m.argsort(wide(m, x, 2, 19))),
    ("flip", lambda m, x, w: m.flip(x, 0) * m.flip(x)),
    ("roll", lambda m, x, w: m.roll(x, 5) * m.roll(x, (-1, 6), (0, 1))),
    ("split", lambda m, x, w: m.split(x, 2, 1)[1] * m.split(x, [1])[0][:, :2]),
    ("eye", lambda m, x, w: m.eye(3, 4) * x),
    ("diag", lambda m, x, w: m.diag(m.diag(x))),
    ("trace", lambda m, x, w: m.trace(x) * w),
    ("cross", lambda m, x, w: m.cross(x.T, w[0, :3])),
    ("einsum of three", lambda m, x, w: m.einsum("ij,kj,kl->li", x, w, w)),
    ("einsum implicit", lambda m, x, w: m.einsum("ba,c", x, w[0]) + m.einsum("ii", x[:, :3])),
    ("einsum dots", lambda m, x, w: m.einsum("...jij,kl->i...k", wide(m, x, 2, 3, 2, 3), w)),
    ("take rows", rows_picked),
    ("take columns", lambda m, x, w: m.take(wide(m, x, 2, 13), ids(m, x, 13, 5), 1)),
    ("take of a weight", lambda m, x, w: m.take(m.concat([w, w * w], 0), ids(m, x, 16, 5))),
    ("take_along_axis", lambda m, x, w: m.take_along_axis(x, ids(m, x, 3, 5, 4), 0)),
    ("segment_sum", rows_summed),
    ("segment_sum few", lambda m, x, w: m.segment_sum(x, np.array([1, -1, 1]), 2)),
    ("solve", lambda m, x, w: m.solve(square(m, x, 6), wide(m, x, 6) * w[0, 0])),
    ("solve several", lambda m, x, w: m.solve(square(m, x, 2, 3), w)),
    ("solve shared", lambda m, x, w: m.solve(w.T @ w + m.eye(4), x.T)),
    ("slogdet", lambda m, x, w: m.stack([*m.slogdet(square(m, x, 5, 4) - 1)])),
    ("cholesky", lambda m, x, w: m.cholesky(gram(m, wide(m, x, 2, 5, 5)))),
    ("cholesky small", lambda m, x, w: m.cholesky(gram(m, x[:, :3]))),
    *(
        (f"rfft of {n}", lambda m, x, w, n=n: m.stack(m.rfft(wide(m, x, n, 2), 0)))
        for n in (7, 64, 67, 90, 512)
    ),
    *(
        (f"irfft of {n}", lambda m, x, w, n=n, k=k: m.irfft((*wide(m, x, 2, k),), n))
        for n, k in ((7, 9), (8, 5), (128, 65), (135, 40))
    ),
    ("scan nested", nested_scans),
    (
        "scan of lookups",
        lambda m, x, w: m.scan(lambda s, v: (s, rows_summed(m, x + v, w)), w, x)[1],
    ),
    ("vmap", lambda m, x, w: m.vmap(lambda a, b: m.sum(a * w) * m.sort(a) + b)(x, w[0, :3])),
    ("vmap of lookups", lambda m, x, w: m.vmap(lambda v: rows_picked(m, x + v, w))(x)),
    ("vmap of sums", lambda m, x, w: m.vmap(lambda v: rows_summed(m, x + v, w))(w)),
    ("vmap of scans", lambda m, x, w: m.vmap(lambda v: nested_scans(m, x * v, w))(w)),
    (
        "odeint",
        lambda m, x, w: m.odeint(
            lambda t, y: m.sin(t * y @ w.T @ w), x[0], m.cumsum(x[1] ** 2) / 4, substeps=3
        ),
    ),
]

# name: (the formula in ops, its value for all rows). A name starts with the op that it tests.
CASES = {
    **{name: on_rows(formula) for name, formula in MATHEMATICS},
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


def together(formulas):
    return lambda x, w: ops.concat([ops.reshape(formula(x, w), (-1,)) for formula in formulas])
