"""The units of a loss, for nets that end in `Unstandardize`."""

import numpy as np
import pytest

import minidx as mx
from minidx import ops

X = np.linspace(-1, 1, 64)[:, None]
Y = np.hstack([3 + np.sin(3 * X), X**2])
squared = mx.loss_function(lambda output, target: (output - target) ** 2)


def scaled(*last, outputs=2, seed=0, dtype="float32"):
    layers = mx.Linear(1, 12), mx.Tanh(), mx.Linear(12, outputs), *last, mx.Unstandardize(outputs)
    return mx.Sequential(*layers).build(seed, dtype=dtype)


def error_after(way, loss, scales, *last):
    model, y = scaled(*last, dtype="float32" if way == "fit" else "float64"), Y * scales
    if way == "fit":
        mx.Trainer(model, loss, mx.Adam(mx.CosineDecay(0.03, 0, 800))).fit(X, y, epochs=400)
    else:
        mx.solve(mx.Term(model, X, y, loss=loss), steps=150)
    return np.sqrt(np.mean((model(X) / scales - Y) ** 2, 0)) / Y.std(0)


@pytest.mark.parametrize("way", ["fit", "solve"])
@pytest.mark.parametrize("scales", [1e-9, 1, 1e9, (1e-3, 1e3)], ids=str)
@pytest.mark.parametrize("loss", [mx.MSE(), mx.L1(), mx.Huber(), mx.Quantile(0.6)], ids=repr)
def test_built_in_losses_fit_equally_well_in_any_units(loss, scales, way):
    assert error_after(way, loss, scales).max() < 0.06


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_adam_trains_on_a_users_squared_error_in_any_units(scale):
    assert error_after("fit", squared, scale).max() < 0.06


@pytest.mark.parametrize("last", [mx.Softplus(), mx.Tanh(), mx.Sigmoid(), mx.ELU()], ids=repr)
def test_a_bounded_last_activation_reaches_every_target(last):
    assert error_after("solve", mx.MSE(), (100, -0.01), last).max() < 0.06


def test_softplus_keeps_positive_targets_positive():
    model = scaled(mx.Softplus())
    model.update_statistics(X, Y)
    model.params[2][1].assign([-50, -50])
    assert model(X).min() >= 0


class OwnHuber(mx.Huber):
    def forward(self, output, target):
        return super().forward(output, target)


def huber(error, delta):
    return np.where(error < delta, error**2 / 2, delta * (error - delta / 2))


STD = 40 * Y.std(0)
REPORTED = {
    mx.MSE(): lambda error: (error / STD) ** 2,
    mx.L1(): lambda error: error / STD,
    mx.Huber(20): lambda error: huber(error, 20) / (STD * np.minimum(20, STD)),
    OwnHuber(20): lambda error: huber(error, 20),
    squared: lambda error: error**2,
    mx.InUnits(mx.MSE(), "original"): lambda error: error**2,
    mx.InUnits(squared, "standardized"): lambda error: (error / STD) ** 2,
    mx.InUnits(mx.Huber(0.5), "standardized"): lambda error: huber(error / STD, 0.5),
}


@pytest.mark.parametrize("loss", REPORTED, ids=repr)
def test_a_loss_reports_one_number_everywhere(loss):
    model, y = scaled(dtype="float64"), 40 * Y
    model.update_statistics(X, y)
    trainer, seen = mx.Trainer(model, loss, mx.SGD(0)), []
    mx.solve(mx.Term(model, X, y, loss=loss), solver=mx.SGD(0), steps=1, on_step=seen.append)
    history = trainer.fit(X, y, validation=(X, y))
    found = [
        model.loss_and_grads(X, y, loss)[0],
        mx.ensemble([model, model]).loss_and_grads(X, np.stack([y, y], 1), loss)[0],
        mx.compile(lambda x, y: ops.batch_mean(loss(model(x), y)))(X, y),
        trainer.step(X, y),
        *history.loss,
        *history.validation_loss,
        *seen[0].loss,
    ]
    np.testing.assert_allclose(found, REPORTED[loss](abs(model(X) - y)).mean(), rtol=1e-9)


def test_gaussian_likelihood_of_tiny_targets():
    heads = mx.Fork(mx.Linear(1, 1), mx.Linear(1, 1) >> mx.Softplus())
    model = (heads >> mx.Unstandardize(1)).build(dtype="float64")
    y = 1e-9 * (X + 0.1 * np.random.default_rng(0).normal(size=X.shape))
    mx.solve(mx.Term(model, X, y, loss=mx.GaussianNLL()))
    assert model([0.0])[1] == pytest.approx(1e-10, rel=0.25)


def test_the_terms_of_a_derived_model_keep_their_balance():
    def solved(**options):
        model = (mx.Linear(1, 1) >> mx.Unstandardize(1)).build(dtype="float64")
        model.update_statistics(X, 500 * X)
        slope = model.derive(lambda net, x: ops.grad(net(x), x))
        mx.solve(mx.Term(model, X, 500 * X, **options), mx.Term(slope, X, **options))
        return model(X)

    np.testing.assert_allclose(solved(), solved(standardized=False), atol=1e-5)


def test_float32_is_refused_where_it_would_ruin_a_model(tmp_path):
    model = scaled(dtype="float64")
    model.update_statistics(X, Y + np.array([0, 1e8]))
    for export, name in ((mx.export_c, "net.h"), (mx.export_onnx, "net.onnx")):
        with pytest.raises(mx.ConfigError, match=r'column 1 of .3\.mean. .* dtype="float64"'):
            export(model, tmp_path / name)
    with pytest.warns(UserWarning, match='dtype="float64"'):
        model.to(dtype="float32")
    assert not [*tmp_path.iterdir()]


def by_closure(power):
    return mx.loss_function(lambda output, target: abs(output - target) ** power)


def by_default(power):
    return mx.loss_function(lambda output, target, power=power: abs(output - target) ** power)


def by_helper(power):
    def formula(error):
        return abs(error) ** ops.constant(powers)

    powers = np.array([power])
    return mx.loss_function(lambda output, target: formula(output - target))


def by_class(exponent):
    class Power(mx.Loss):
        power = exponent

        def forward(self, output, target):
            return abs(output - target) ** self.power

    return Power()


@pytest.mark.parametrize("make", [by_closure, by_default, by_helper, by_class])
def test_a_saved_loss_comes_back_with_its_own_values(make):
    text, _ = mx.to_json(first := make(1.5)), make(3.0)
    assert type(mx.from_json(text)) is type(first)
    place, stamp = text.split("#")
    with pytest.raises(mx.ConfigError, match="they differ here"):
        mx.from_json(f"{place}#0{stamp}")
    with pytest.raises(mx.ConfigError, match="they are ambiguous here"):
        mx.from_json(place + stamp[12:])
