import numpy as np
import pytest

import minidx as mx

X = np.random.default_rng(0).normal(3, 2, (33, 4))


def training_output(model, x, **options):
    """An elementwise net's output in training mode, read from the gradient of a last `Diag`."""
    picks = np.eye(len(x))[:, :, None] * np.ones(x.shape)
    return np.array([model.backprop(x, p, training=True, **options)[1][-1].array for p in picks])


class TestBatchNorm:
    def test_training_uses_the_batch_and_inference_the_running_statistics(self):
        model = (mx.BatchNorm(4) >> mx.Diag(4)).build(dtype="float64", backend="numpy")
        x = X[:5]
        expected = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)
        np.testing.assert_allclose(training_output(model, x), expected)
        np.testing.assert_allclose(model(x), x / np.sqrt(1 + 1e-5))

    @pytest.mark.parametrize("way", ["update_statistics", "step", "fit"])
    def test_what_advances_the_statistics(self, way):
        model = mx.BatchNorm(4).build(dtype="float64", backend="numpy")
        trainer, x = mx.Trainer(model, mx.MSE(), mx.SGD(0)), X[:5]
        model(x), model.loss_and_grads(x, x, mx.MSE()), model.backprop(x, x, training=True)
        getattr(model if way == "update_statistics" else trainer, way)(x, x)
        state = model.state_dict()
        np.testing.assert_allclose(state["running_mean"], 0.1 * x.mean(0))
        np.testing.assert_allclose(state["running_var"], 0.9 + 0.1 * x.var(0, ddof=1))
        assert model.params.size == 8

    def test_a_last_batch_of_one_row_leaves_the_statistics_alone(self, backend):
        model = (mx.BatchNorm(4) >> mx.Linear(4, 1)).build(backend=backend)
        trainer = mx.Trainer(model, mx.MSE(), mx.Adam(0.01))
        history = trainer.fit(X, X[:, 0], batch_size=32, shuffle=False)
        assert trainer.steps == 2
        assert np.isfinite([*history.loss, *model.params.iter()]).all()
        state = model.state_dict()
        np.testing.assert_allclose(state["0.running_mean"], 0.1 * X[:32].mean(0), rtol=1e-5)

    def test_one_row_trains_as_in_inference(self):
        model = (mx.BatchNorm(4) >> mx.Diag(4)).build(dtype="float64", backend="numpy")
        model.update_statistics(X)
        np.testing.assert_allclose(training_output(model, X[:1]), model(X[:1]))


class TestDropout:
    ONES = np.ones((50, 200))

    def mask(self, net, seed, backend="numpy"):
        model = (mx.Input(200) >> net).build(backend=backend)
        return model.backprop(self.ONES, self.ONES, training=True, seed=seed)[0]

    def test_it_drops_its_share_and_keeps_the_mean(self, backend):
        mask = self.mask(mx.Dropout(0.2), 0, backend)
        assert set(np.unique(mask)) == {0, 1.25}
        assert np.mean(mask == 0) == pytest.approx(0.2, abs=0.012)
        assert len(np.unique(mask, axis=0)) == 50
        np.testing.assert_array_equal(mask, self.mask(mx.Dropout(0.2), 0))

    def test_the_seed_fixes_the_mask(self):
        a, b, c, d = (self.mask(mx.Dropout(), seed) for seed in (1, 2, None, None))
        assert np.mean(a == b) == pytest.approx(0.5, abs=0.02)
        assert (c != d).any()

    def test_two_layers_draw_apart(self):
        kept = self.mask(mx.Dropout() >> mx.Dropout(), 0) > 0
        assert kept.mean() == pytest.approx(0.25, abs=0.015)

    @pytest.mark.parametrize("p", [0, 1])
    def test_the_ends_of_the_range(self, p):
        assert (self.mask(mx.Dropout(p), 0) == 1 - p).all()

    def test_each_step_has_a_new_mask(self):
        model = (mx.Bias(4) >> mx.Dropout()).build(backend="numpy")
        trainer = mx.Trainer(model, mx.MSE(), mx.SGD(0))
        assert len({trainer.step(X, 0 * X) for _ in range(5)}) == 5


class TestStandardize:
    NET = mx.Standardize(4) >> mx.Linear(4, 2) >> mx.Unstandardize(2)
    Y = X[:, :2] * [1000, 0.01] + [5000, 0]

    def test_the_loss_is_in_standard_units_and_all_else_in_the_users(self, backend):
        model = self.NET.build(dtype="float64", backend=backend)
        model.update_statistics(X, self.Y)
        weight, bias = (leaf.array for leaf in model.params.leaves())
        standard = (X - X.mean(0)) / X.std(0) @ weight.T + bias
        np.testing.assert_allclose(model(X), standard * self.Y.std(0) + self.Y.mean(0))
        loss, _ = model.loss_and_grads(X, self.Y, mx.MSE())
        assert loss == pytest.approx(np.mean(((model(X) - self.Y) / self.Y.std(0)) ** 2))

    @pytest.mark.parametrize("way", ["step", "fit"])
    def test_statistics_are_taken_once(self, way):
        model = self.NET.build(backend="numpy")
        train = getattr(mx.Trainer(model, mx.MSE(), mx.SGD(0.01)), way)
        train(X, self.Y)
        train(X + 1, self.Y + 1)
        np.testing.assert_allclose(model.state_dict()["0.mean"], X.mean(0), rtol=1e-6)
        np.testing.assert_allclose(model.state_dict()["2.std"], self.Y.std(0), rtol=1e-6)

    def test_loaded_statistics_count_as_set(self):
        source, model = self.NET.build(backend="numpy"), self.NET.build(backend="numpy")
        source.update_statistics(X, self.Y)
        model.load_state_dict(source.state_dict())
        model.update_statistics(X + 1, self.Y + 1)
        np.testing.assert_array_equal(model(X), source(X))

    def test_running_it_unset_is_an_error_even_after_saving(self, tmp_path):
        self.NET.build(backend="numpy").save(tmp_path / "model")
        model = mx.load(tmp_path / "model", backend="numpy")
        for call in (
            lambda: model(X),
            lambda: model(X[0]),
            lambda: model.backprop(X, self.Y),
            lambda: model.loss_and_grads(X, self.Y, mx.MSE()),
        ):
            with pytest.raises(mx.ConfigError, match=r"'0\.mean' is not set"):
                call()

    def test_without_targets_nothing_is_set(self):
        model = self.NET.build(backend="numpy")
        with pytest.raises(mx.ConfigError, match="pass y"):
            model.update_statistics(X)
        assert np.isnan(model.state_dict()["0.mean"]).all()

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    def test_a_constant_column_gets_a_spread_of_one(self, dtype):
        model = mx.Standardize(3).build(dtype=dtype, backend="numpy")
        model.update_statistics(np.column_stack([np.full(33, 0.1), np.zeros(33), X[:, 0] * 1e-9]))
        np.testing.assert_allclose(model.state_dict()["std"], [1, 1, X[:, 0].std() * 1e-9], 1e-6)

    def test_times_that_float32_barely_resolves_are_still_scaled(self):
        model, times = mx.Standardize(4).build(backend="numpy"), 1.7e9 + 100 * X
        with pytest.warns(UserWarning, match="float64"):
            model.update_statistics(times)
        np.testing.assert_allclose(model(times).std(0), 1, rtol=1e-5)

    def test_a_failure_leaves_all_unset(self):
        model = self.NET.build(dtype="float64", backend="numpy")
        with pytest.raises(mx.DataError, match="too large"):
            model.update_statistics(X, self.Y * 1e200)
        assert np.isnan(model.state_dict()["0.mean"]).all()

    def test_inside_a_net_it_sees_the_layers_before_it(self, monkeypatch):
        monkeypatch.setattr("minidx.functions.arrays.PIECE_BYTES", 200)
        model = (mx.Standardize(4) >> mx.Tanh() >> mx.Standardize(4)).build(backend="numpy")
        model.update_statistics(np.sort(X, 0))
        np.testing.assert_allclose([model(X).mean(0), model(X).std(0) - 1], 0, atol=1e-6)

    def test_unstandardize_comes_last_and_takes_no_labels(self):
        with pytest.raises(mx.ConfigError, match="last"):
            (self.NET >> mx.ReLU()).build()
        model = self.NET.build(backend="numpy")
        with pytest.raises(mx.ConfigError, match="Unstandardize"):
            mx.Trainer(model, mx.CrossEntropy(), mx.SGD()).step(X, np.zeros(33, int))
        assert np.isnan(model.state_dict()["0.mean"]).all()


def test_batch_norm_says_that_channels_come_first():
    with pytest.raises(mx.ShapeError, match=r"channels first, as in \(64, 2\)"):
        mx.Input(2, 64) >> mx.BatchNorm(64)
