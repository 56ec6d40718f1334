"""`ops.grad` and its kin, `model.derive` and `model.jacobian`."""

import math
import pickle

import numpy as np
import pytest

import minidx as mx
from minidx import ops
from minidx.compiler.graph import opset
from minidx.compiler.graph.program import Program
from minidx.compiler.graph.simplify import Simplifier
from minidx.shapes.nested import leaves, map_leaves
from tests.layer_table import NETS, flat, ready_model, rows_at, rows_for

every_net = pytest.mark.parametrize("net", NETS.values(), ids=NETS)
MLP = mx.Linear(2, 6) >> mx.Tanh() >> mx.Linear(6, 5) >> mx.Sine() >> mx.Linear(5, 1)
X = np.random.default_rng(0).normal(size=(5, 2))


def precise(net, backend="numpy"):
    return ready_model(net, dtype="float64", backend=backend)


def central(function, step=1e-6):
    return (function(step) - function(-step)) / (2 * step)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-6 * max(1, np.abs(expected).max()))


@every_net
def test_jacobians_agree_with_finite_differences(net):
    model, rng = precise(net), np.random.default_rng(1)
    x, _ = rows_for(model, 3)
    moves = map_leaves(lambda a: rng.normal(size=a.shape[1:]) * (a.dtype.kind == "f"), x)
    move_of = dict(zip(map(id, leaves(x)), leaves(moves), strict=True))
    blocks, count = leaves(model.jacobian(x)), len(leaves(x))
    parts = [
        np.tensordot(b, v, np.ndim(v))
        for b, v in zip(blocks, leaves(moves) * len(blocks), strict=False)
    ]
    found = tuple(sum(parts[k : k + count]) for k in range(0, len(parts), count))
    expected = central(lambda h: flat((model(map_leaves(lambda a: a + h * move_of[id(a)], x)), ())))
    assert_close(flat(found), expected)

    start, direction = model.params.to_vector(), rng.normal(size=model.params.size)
    if net is NETS["Frozen"]:
        direction[model.params[0].size :][: model.params[1].size] = 0
    elif net is NETS["Embedding beside measurements"]:
        direction[2 * 9 : 3 * 9] = 0
    found = map_leaves(lambda block: block @ direction, model.jacobian(x, "params"))

    def moved(h):
        model.params.assign(start + h * direction)
        return flat(model(x))

    assert_close(flat(found), central(moved))


def _total(value):
    return sum(ops.sum(ops.sin(y)) for y in leaves(value))


@every_net
def test_second_derivatives_agree_with_finite_differences(net):
    model = precise(net)
    x, _ = rows_for(model, 2)
    for k, array in enumerate(leaves(x)):
        if array.dtype.kind == "f":
            v = np.random.default_rng(k).normal(size=array.shape[1:])

            def slopes(net, x, k=k, v=v):
                y, x, v = _total(net(x)), leaves(x)[k], ops.constant(v)
                y += ops.sum(x)  # some nets don't use each member
                gradient, slope = ops.grad(y, x), ops.jvp(y, x, v)
                return (
                    gradient,
                    ops.jvp(gradient, x, v),
                    ops.grad(slope, x),
                    ops.jacobian(gradient, x),
                )

            derived = model.derive(slopes)
            _, forward, reverse, hessian = derived(x)
            expected = central(
                lambda h, at=array, v=v, f=derived: f(
                    map_leaves(lambda a: a + h * v if a is at else a, x)
                )[0]
            )
            for found in (forward, reverse, np.tensordot(hessian, v, v.ndim)):
                assert_close(found, expected)


def laplacian(net, p):
    du = ops.grad(net(p), p)
    return ops.grad(du[0], p)[0] + ops.grad(du[1], p)[1]


@pytest.mark.parametrize("name", ["Conv1d", "MaxPool2d", "LSTM", "GRU", "SparseLinear", "Each"])
def test_jacobians_are_the_same_on_every_back_end(name, backend):
    model, reference = precise(NETS[name], backend), precise(NETS[name])
    x, _ = rows_for(model, 19)
    for wrt in ("input", "params"):
        assert_close(flat(model.jacobian(x, wrt)), flat(expected := reference.jacobian(x, wrt)))
        assert_close(flat(model.jacobian(rows_at(x, 0), wrt)), flat(rows_at(expected, 0)))


def test_a_derived_model_shares_its_parameters_and_trains_them(backend):
    model = precise(MLP, backend)
    derived, start = model.derive(laplacian), model.params.to_vector()
    _, grads = derived.loss_and_grads(X, np.ones(5), mx.MSE())
    direction = np.random.default_rng(0).normal(size=start.size)

    def loss(h):
        model.params.assign(start + h * direction)
        return np.mean((derived(X) - 1) ** 2)

    assert_close(grads.to_vector() @ direction, central(loss))
    before = model.params.copy()
    mx.Trainer(derived, mx.MSE(), mx.SGD(0.1)).step(X, np.ones(5))
    assert_close(model.params.to_vector(), (before - 0.1 * grads).to_vector())


def test_nested_derivatives_share_their_work():
    output = MLP.build().derive(laplacian)._engine.traced.inference.output
    nodes = Program({"y": output}).rewritten(Simplifier()).nodes()
    # u, u_x, u_y, u_xx and u_yy each pass the middle matrix once.
    assert sum(isinstance(n.op, opset.Contract) and n.shape == (5,) for n in nodes) == 5


def test_derivatives_by_any_tensor_and_in_a_users_layer():
    class Slope(mx.SameShape[mx.NoGrads]):
        def forward(self, x, scope):
            inner = ops.reshape(x * x, (2, 1))
            return ops.grad(ops.sum(ops.sin(ops.reshape(inner, (2,)))), inner)[:, 0]

    assert_close((mx.Input(2) >> Slope()).build(dtype="float64")(X), np.cos(X * X))


def test_derive_may_change_the_input_and_call_the_net_twice():
    model = precise(mx.Standardize(2) >> MLP >> mx.Unstandardize(1))
    both = model.derive(
        lambda net, x: (net(x[0]) - net(x[1]), net(ops.constant([1, 2]))), ((2,), (2,))
    )
    gap, fixed = both((X, -X))
    assert_close(gap, model(X) - model(-X))
    assert_close(fixed, np.tile(model([1, 2]), (5, 1)))
    assert both.params == model.params


def test_another_model_cannot_be_called_inside_derive():
    first, second = (mx.Linear(2, 2).build(seed) for seed in (0, 1))
    with pytest.raises(mx.DataError, match="combine the nets with Fork"):
        first.derive(lambda net, x: second(net(x)))


def test_a_derived_model_pickles_and_moves_but_has_no_file(tmp_path):
    derived = precise(MLP).derive(laplacian)
    for copy in (pickle.loads(pickle.dumps(derived)), derived.to(backend="native")):
        assert_close(copy(X), derived(X))
    assert "Linear(2, 6)" in derived.summary()
    for save in (derived.save, mx.Trainer(derived, mx.MSE(), mx.SGD()).save):
        with pytest.raises(mx.ConfigError, match="save the model that it came from"):
            save(tmp_path / "model")


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda net, p: ops.grad(net(p), p[0]), r"write ops.grad\(y, p\)\[0\]"),
        (lambda net, p: ops.grad(net(p) * p, p), "one element"),
        (lambda net, p: ops.jvp(net(p), p, ops.constant([1, 2, 3])), "broadcast"),
        (lambda net, p: net(p[:1]), r"takes shape \(2,\)"),
        (lambda net, p: p, "never calls the net"),
        (lambda net, p: [net(p)], "must return a tensor"),
        (lambda net, p: net(math.pi), "net takes a tensor"),
    ],
)
def test_mistakes_are_named(f, message):
    with pytest.raises(mx.MinidxError, match=message):
        MLP.build().derive(f)


def test_a_derivative_across_rows_is_refused():
    derived = (mx.BatchNorm(2) >> MLP).build().derive(laplacian)
    assert derived(X).shape == (5,)
    with pytest.raises(mx.ConfigError, match="BatchNorm"):
        mx.Trainer(derived, mx.MSE(), mx.SGD())
