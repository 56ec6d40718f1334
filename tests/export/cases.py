"""Nets that every exporter must get right: the table of layers, and users' layers for every op."""

import numpy as np

import minidx as mx
from minidx import ops
from minidx.shapes.nested import map_leaves, shape_of
from minidx.tables.encoding import CategoryCode, Encoding, NumberCode
from tests.layer_table import NETS, flat, ready_model, rows_for
from tests.random_nets import random_tuple_net


def normal(scope, name, *shape):
    return scope.parameter(name, shape, lambda rng, shape: rng.normal(0, 0.5, shape))


def attention(x, scope):
    queries, keys = (x @ normal(scope, name, 6, 5) for name in "qk")
    mask = ops.constant(np.triu(np.full((4, 4), -np.inf), 1))
    return ops.softmax(ops.einsum("qd,kd->qk", queries, keys) + mask) @ x


def tied_weights(x, scope):
    weight = normal(scope, "weight", 3, 6)
    return ops.linear(ops.tanh(ops.linear(x, weight)), ops.transpose(weight))


def integrator(x, scope):
    """A scan in a scan, from a learned state, with a matrix that each step reads twice."""
    matrix = normal(scope, "matrix", 6, 6)

    def step(y, push):
        y, _ = ops.scan(lambda y, dt: (y + dt * ops.tanh(matrix @ y + push), y), y, push[:2] / 4)
        return y, (y @ matrix, ops.max(y))

    last, (ys, peaks) = ops.scan(step, normal(scope, "first", 6), x)
    return ops.concat([last, ops.reshape(ys, (-1,)), peaks])


def delay_line(x, scope):
    """States that only change places, of which just the last is read."""
    state = (x[0], ops.constant(np.ones(6)), x[1] * 2)
    return sum(ops.scan(lambda s, x: ((s[1] * x, s[2], s[0]), x), state, x)[0])


def both_ways(x, scope):
    """One array as a sequence, reversed, transposed and whole."""
    gain = normal(scope, "gain", 1)

    def step(h, xs):
        h = ops.concat([h[1:], gain]) * xs[0] + xs[1] / (2 + gain**2) + ops.sum(x, 0) * xs[2]
        return ops.tanh(h), h

    return ops.scan(step, x[2], (x, x[::-1], ops.constant([0.1, 0.2, 0.3, 0.4])), reverse=True)[1]


def unread_steps(x, scope):
    gain = normal(scope, "gain", 6)
    return ops.scan(lambda h, _: (ops.sin(h * gain), (h, gain)), x[0], ops.transpose(x))[1][0]


def pooled_steps(x, scope):
    weight = normal(scope, "weight", 2, 2, 3)

    def step(h, x):
        h = ops.conv(h + ops.reshape(x, (2, 3)), weight, 1, 1)
        return ops.softmax(h), ops.max_pool(h, 2, 1)

    return ops.scan(step, ops.constant(np.zeros((2, 3))), x)[1]


SCANS = {f.__name__: f for f in (integrator, delay_line, both_ways, unread_steps, pooled_steps)}

# Each takes a sample of shape (4, 6).
FORMULAS = {
    **SCANS,
    "a gradient": lambda x, s: ops.grad(ops.sum(ops.max_pool(ops.sin(x), 3, 1) ** 2), x),
    "a Jacobian": lambda x, s: ops.jacobian(attention(x, s)[:, 1:3], x),
    "identity": lambda x, s: x,
    "ignores its input": lambda x, s: ops.splat(normal(s, "value", 2, 3)),
    "a constant for each row": lambda x, s: ops.splat(ops.constant(2.5)),
    "a scalar output": lambda x, s: ops.sum(x * x),
    "one element": lambda x, s: x[2, -1],
    "attention": attention,
    "tied weights": tied_weights,
    "reversed": lambda x, s: x[::-1, 4:0:-2] * x[::-1, ::-1][:, :2],
    "a row and a column": lambda x, s: ops.concat([x[1], x[:, 3], normal(s, "tail", 2)]),
    "transposed": lambda x, s: ops.reshape(
        ops.transpose(ops.reshape(x, (2, 3, 4)), (2, 0, 1)), (-1,)
    ),
    "broadcasts": lambda x, s: x[0] * x - ops.max(x) + ops.broadcast_to(x[:, :1], (2, 4, 6)),
    "reductions": lambda x, s: ops.max(x, 0) + ops.mean(x, 0) + ops.sum(ops.max(x, 1)),
    "softmax down columns": lambda x, s: ops.softmax(x, 0) + ops.log_softmax(x),
    "comparisons": lambda x, s: ops.sign(x) + (x <= x[0]) + ops.equal(x, x[1]) - (-x),
    "where on values": lambda x, s: ops.where(ops.relu(x), x[0], ops.where(x[:, :1] > 0, 1, x)),
    "where on a fixed mask": lambda x, s: ops.where(ops.constant([1, 0, 2, 0, 0, 1]), x, -1),
    "extremes": lambda x, s: ops.maximum(x, x[0]) * ops.minimum(x, 0.3) + ops.clamp(x, 1, -1),
    "powers": lambda x, s: ops.abs_pow(x, 1.5) + ops.sqrt(abs(x)) + (2 + x**2) ** -3,
    "angles": lambda x, s: ops.atan(x) + ops.atan2(x, x[::-1]),
    "near zero": lambda x, s: (ops.expm1(x * 1e-9) + ops.log1p(x * 1e-9)) * 1e9,
    "logarithms": lambda x, s: ops.log1p(x * x) + ops.log(ops.exp(x) + 1) + ops.expm1(x),
    "one-hot": lambda x, s: ops.one_hot(ops.sum(x > 0, 1), 7),
    "stopped gradient": lambda x, s: ops.stop_gradient(x),
    "outer and inner products": lambda x, s: ops.einsum("i,j->ij", x[0], x[1]) + x[2] @ x[3],
    "a matrix on the left": lambda x, s: normal(s, "mix", 3, 4) @ x @ normal(s, "vector", 6),
    "a scalar in einsum": lambda x, s: ops.einsum(",ij->ji", x[0, 0], x),
    "filters from the input": lambda x, s: ops.conv(x, ops.reshape(x, (2, 4, 3)), 2, 1),
    "a pool of mostly padding": lambda x, s: ops.avg_pool(x, 2, 1, 2),
    "a pool of one": lambda x, s: ops.avg_pool(x, 1, 2) + ops.max_pool(x, 1, 2),
    "a convolution in 3-D": lambda x, s: ops.conv(
        ops.reshape(x, (1, 2, 3, 4)), normal(s, "weight", 2, 1, 2, 2, 2), 1, (1, 0, 1)
    ),
    "across the batch": lambda x, s: x - ops.batch_mean(x),
    "the size of the batch": lambda x, s: x / ops.batch_size(),
    "extreme constants": lambda x, s: ops.concat(
        [x[0, :1] * k for k in (1e30, 1e-30, -0.0)] + [ops.constant([1e30, 1e-30, -0.0])]
    ),
}
ACROSS_THE_BATCH = {"across the batch": "batch_mean", "the size of the batch": "batch_size"}


class Formula(mx.AnyLayer):
    name: str

    def forward(self, x, scope):
        return FORMULAS[self.name](x, scope)


class Counts(mx.AnyLayer):
    def forward(self, x, scope):
        return ops.sparse_to_dense(x, 7) + x[0]


class Tangle(mx.AnyLayer):
    """A random graph, whose values stay near 1. Its output holds the last few."""

    seed: int

    def forward(self, x, scope):
        rng, values = np.random.default_rng(self.seed), [x]

        def pick(choices):
            return choices[rng.integers(len(choices))]

        def weight(*shape):
            return normal(scope, f"w{len(values)}", *shape)

        def like(a):
            fits = (b for b in values if b.shape == a.shape[len(a.shape) - len(b.shape) :])
            return pick([*fits, weight(*a.shape[-1:]), ops.max(a, -1, keepdims=True)])

        def cut(size):
            return slice(pick([None, size // 2]), None, pick([1, 2, -1, -2]))

        steps = [
            lambda a: pick([ops.tanh, ops.relu, ops.softplus, ops.softmax, ops.sin, abs])(a),
            lambda a: pick([ops.maximum, ops.minimum, mx.Tensor.__sub__])(a, like(a)),
            lambda a: ops.tanh(a) * like(a),
            lambda a: ops.where(a > 0.1, like(a), a),
            lambda a: a[tuple(map(cut, a.shape))],
            lambda a: ops.transpose(a, rng.permutation(len(a.shape)).tolist()),
            lambda a: ops.reshape(a, pick([(-1,), a.shape[::-1], (a.shape[-1], -1), (1, -1, 1)])),
            lambda a: pick([ops.mean, ops.max])(a, pick([0, -1]), keepdims=len(a.shape) == 1),
            lambda a: ops.linear(a, weight(pick([1, 3, 4]), a.shape[-1])) / a.shape[-1],
            lambda a: ops.concat([a, ops.broadcast_to(like(a), a.shape)], pick([0, -1])),
            lambda a: pick([ops.max_pool, ops.avg_pool])(a, 2, pick([1, 2]), 1),
            lambda a: ops.conv(a, weight(2, a.shape[0], *[2] * (len(a.shape) - 1)), 2, 1),
        ]
        while len(values) < 10:
            a = pick(values[-3:])
            values.append(pick(steps if len(a.shape) > 1 else steps[:-2])(a))
        return ops.concat([ops.reshape(a, (-1,)) for a in values[-3:]])


def formula(name):
    return mx.Input(4, 6) >> Formula(name)


CASES = {
    **NETS,
    **{name: formula(name) for name in FORMULAS if name not in ACROSS_THE_BATCH},
    **{f"random graph {seed}": mx.Input(2, 3, 4) >> Tangle(seed) for seed in range(20)},
    **{f"random tuples {seed}": random_tuple_net(seed) for seed in range(8)},
    "indices counted, and used as numbers": mx.Input(3) >> Counts(),
    "two sparse slices": mx.Input(5)
    >> mx.Concat(
        mx.Slice(0, 2) >> mx.SparseLinear(9, 3, 2), mx.Slice(2, 5) >> mx.SparseLinear(9, 4, 3)
    ),
}


STREAMS = {
    "LSTM": mx.Input(24, 3) >> mx.LSTM(3, 5) >> mx.Linear(5, 2),
    "dilated": mx.Input(2, 24)
    >> mx.Conv1d(2, 4, 3, padding="causal", dilation=4)
    >> mx.ReLU()
    >> mx.Residual(mx.Conv1d(4, 4, 2, padding="causal", groups=4) >> mx.Tanh()),
    "strides and a pool": mx.Input(1, 24)
    >> mx.Conv1d(1, 4, 5, 2, "causal")
    >> mx.ReLU()
    >> mx.MaxPool1d(3)
    >> mx.Conv1d(4, 3, 3, padding="causal"),
    "a GRU between strides": mx.Input(2, 24)
    >> mx.Conv1d(2, 4, 3, 2, 1)
    >> mx.Transpose()
    >> mx.GRU(4, 6)
    >> mx.Transpose()
    >> mx.AvgPool1d(2),
}


def model_and_rows(net, count=5, **options):
    model = ready_model(net, backend="numpy", **options)
    x, _ = rows_for(model, count)
    return model, map_leaves(lambda a: a.astype(np.float32 if a.dtype.kind == "f" else np.int32), x)


def assert_same_outputs(found, expected):
    assert shape_of(found) == shape_of(expected)
    np.testing.assert_allclose(flat(found), flat(expected), rtol=1e-5, atol=1e-5)


def table_model(column="mass", category="Dream", label="Gentoo"):
    net = mx.Standardize(3) >> mx.Linear(3, 2)
    model = ready_model(net, backend="numpy")
    inputs = (NumberCode(column, 4050.0), CategoryCode("island", 2, ("Biscoe", category), True))
    Encoding(inputs, CategoryCode("species", 2, ("Adelie", label), True), ()).attach_to(model)
    return model
