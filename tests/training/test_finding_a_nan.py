"""`DivergenceError` says where the first NaN arose, and `intermediates` shows any value."""

import numpy as np
import pytest

import minidx as mx
from minidx import ops
from minidx.functions import arrays

X = np.abs(np.random.default_rng(0).normal(size=(300, 3))) + 0.1


def layer_of(formula):
    class Own(mx.SameShape[mx.Gradients], abstract=True):
        def forward(self, x, scope):
            return formula(x + scope.parameter("shift", (3,), 0.0), scope)

    return Own()


def failure(formula, bad, backend="numpy", loss=mx.MSE(), **options):  # noqa: B008
    x = X.copy()
    x[[71, 217]] = bad
    model = (mx.Input(3) >> mx.Identity() >> layer_of(formula)).build(backend=backend)
    with pytest.raises(mx.DivergenceError) as caught:
        mx.Trainer(model, loss, mx.SGD(1e-6)).fit(x, x, **{"batch_size": 300, **options})
    assert "learning rate" not in str(caught.value)
    return str(caught.value)


def masked_log(x, scope):
    harmless = ops.where(x > 9, ops.log(x - 9), 0)
    return harmless + ops.tanh(ops.log(x))


def test_it_names_the_op_the_layer_the_rows_and_the_line(backend):
    message = failure(masked_log, -1, backend)
    assert "NaN arose in the forward pass of log, in layer 1, Own(), for rows 71, 217:" in message
    assert message.endswith("return harmless + ops.tanh(ops.log(x))") and __file__ in message


@pytest.mark.parametrize("in_pieces", [False, True])
def test_rows_are_those_of_the_users_data(in_pieces, monkeypatch):
    if in_pieces:
        monkeypatch.setattr(arrays, "PIECE_BYTES", 1000)
    message = failure(masked_log, -1, batch_size=7, validation=0.01)
    assert "for row 71:" in message or "for row 217:" in message


@pytest.mark.parametrize(
    "formula",
    [lambda x, _: x + ops.sqrt(ops.sum(x * x)), lambda x, _: x * ops.sqrt(ops.sum(x * x)) + 1],
)
def test_a_backward_pass(formula):
    loss = mx.loss_function(lambda output, target: output)
    assert "backward pass of sqrt, in layer 1, Own(), for rows 71, 217" in failure(
        formula, 0, loss=loss
    )


def test_inside_nested_scans():
    def formula(x, scope):
        def outer(y, _):
            return ops.odeint(lambda t, y: ops.exp(y) / 1e3, y, np.arange(3.0))[-1], None

        return ops.scan(outer, x, length=2)[0]

    message = failure(formula, 6)
    assert (
        "infinity arose in the forward pass of exp, in layer 1, Own(), for rows 71, 217" in message
    )


def test_in_a_loss():
    loss = mx.loss_function(lambda output, target: ops.log(target) * output)
    assert "of log, in the loss, <lambda>, for rows 71" in failure(lambda x, _: x, -1, loss=loss)


def test_the_learning_rate_is_blamed_once_the_weights_have_grown():
    trainer = mx.Trainer(mx.Linear(3, 3).build(), mx.MSE(), mx.SGD(30))
    with pytest.raises(mx.DivergenceError, match=r"have grown to .* learning rate, 30, may be"):
        trainer.fit(X, X, epochs=20)


def test_a_compiled_function_and_a_solver():
    trainer = mx.Trainer(model := mx.Linear(3, 1).build(), optimizer=mx.Adam())
    x = np.where(np.arange(300)[:, None] == 5, np.nan, X)
    with pytest.raises(mx.DivergenceError, match="NaN is in the data, for row 5"):
        mx.compile(lambda x: trainer.minimize(model(x)))(x)
    root = model.derive(lambda net, x: net(ops.sqrt(x)))
    with pytest.raises(mx.DivergenceError, match=r"in term 1.* pass of sqrt, .* for row 1500"):
        mx.solve(mx.Term(model, X), mx.Term(root, np.vstack([*[X] * 5, -X[0]])))


def test_intermediates_has_each_layer_and_each_tap(backend):
    def formula(x, scope):
        twice = scope.layer("half", mx.Diag(3), scope.layer("half", mx.Diag(3), x))
        return ops.scan(lambda s, v: (s, scope.tap("unseen", v)), x, scope.tap("sum", x + twice))[1]

    net = mx.Linear(3, 3) >> mx.Residual(mx.Frozen(mx.Tanh())) >> layer_of(formula)
    model = (net >> mx.Fork(mx.Dropout(), mx.ReLU())).build(backend=backend)
    found = model.intermediates(X)
    assert [*found] == [
        "0",
        "1.inner",
        "1",
        "2.half",
        "2.half#2",
        "2.sum",
        "2",
        "3.0",
        "3.1",
        "3",
    ]
    np.testing.assert_allclose(found["1"], found["0"] + np.tanh(found["0"]), atol=1e-6)
    np.testing.assert_allclose(found["2.sum"], found["1"] + found["2.half#2"], atol=1e-6)
    np.testing.assert_array_equal(found["3"], model(X))
    training = model.intermediates(X[0], training=True, seed=1)
    np.testing.assert_array_equal(training["3"], model(X[0], training=True, seed=1))


def test_a_layer_runs_once_on_a_grid_that_all_rows_share(backend):
    trunk, grid = mx.Linear(1, 4) >> mx.Tanh() >> mx.LayerNorm(4), np.linspace(0, 1, 3)[:, None]

    def run(prepared):
        layer = layer_of(
            lambda x, scope: x * ops.sum(scope.layer("trunk", trunk, prepared(grid)) ** 3, 1)
        )
        model = (mx.Input(3) >> layer).build(seed=0, backend=backend)
        return model.intermediates(X)["0.trunk"].shape, model.loss_and_grads(X, X, mx.MSE())[1]

    (shared, found), (by_row, expected) = run(lambda x: x), run(ops.splat)
    assert (shared, by_row) == ((3, 4), (300, 3, 4))
    np.testing.assert_allclose(found.to_vector(), expected.to_vector(), rtol=1e-3, atol=1e-4)


class Logarithm(mx.SameShape[mx.NoGrads]):
    def forward(self, x, scope):
        return ops.log(x)


def test_a_validation_row_outside_a_domain_is_named(backend):
    x = np.random.default_rng(0).uniform(1, 2, (300, 4))
    (bad := x.copy())[233, 2] = -1
    model = (mx.Input(4) >> Logarithm() >> mx.Linear(4, 1)).build(backend=backend)
    with pytest.raises(mx.DivergenceError, match=r"validation loss.*of log, .* for row 233"):
        mx.Trainer(model, mx.MSE(), mx.Adam()).fit(x, x[:, 0], validation=(bad, x[:, 0]))
    model = (mx.Input(4) >> Logarithm() >> mx.Standardize(4)).build(backend=backend)
    with pytest.raises(mx.DataError, match=r"'1\.mean'.* NaN or infinity in column 2"):
        mx.Trainer(model, mx.MSE(), mx.Adam()).fit(bad, x)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (mx.CrossEntropy(), [[0.5, 0.5], [2.0, -1.0]]),
        (mx.CrossEntropy(), [1.0, 7.0]),
        (mx.BCEWithLogits(), [[0.0, 1.0], [-1.0, 1.0]]),
    ],
)
def test_a_compiled_step_names_an_invalid_target(loss, y):
    trainer = mx.Trainer(model := mx.Linear(1, 2).build(backend="numpy"), optimizer=mx.Adam())
    step = mx.compile(lambda x, y: trainer.minimize(loss(model(x), y)))
    with pytest.raises(mx.DivergenceError, match=r"valid labels or probabilities, .* for row 1"):
        step(np.ones((2, 1)), np.array(y))
