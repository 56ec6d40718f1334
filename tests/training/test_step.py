"""`Trainer.step` and `Trainer.apply`, and `fit` as a series of steps."""

import numpy as np
import pytest

import minidx as mx
from tests.layer_table import rows_for

NET = mx.Linear(3, 4) >> mx.Tanh() >> mx.Linear(4, 2)
X, Y = rows_for(NET.build(backend="numpy"), 10)


def trainer_for(optimizer, backend="numpy", loss=None):
    return mx.Trainer(NET.build(dtype="float64", backend=backend), loss or mx.MSE(), optimizer)


@pytest.mark.parametrize("weights", [None, np.arange(10)])
def test_a_step_gives_the_loss_before_it(weights, backend):
    trainer = trainer_for(mx.SGD(0.1), backend)
    model = trainer.model
    for rows in (slice(None), slice(3), slice(3, 6), 7):
        options = {"sample_weight": None if weights is None else weights[rows]}
        loss, grads = model.loss_and_grads(X[rows], Y[rows], mx.MSE(), **options)
        expected = model.params - 0.1 * grads
        assert trainer.step(X[rows], Y[rows], **options) == pytest.approx(loss)
        assert (model.params - expected).norm() < 1e-14
    assert trainer.steps == 4


def test_a_short_last_batch_is_used_and_the_epochs_loss_is_the_mean_over_rows(backend):
    fitted, stepped = trainer_for(mx.Adam(0.1), backend), trainer_for(mx.Adam(0.1))
    history = fitted.fit(X, Y, batch_size=4, shuffle=False)
    losses = [stepped.step(X[k : k + 4], Y[k : k + 4]) for k in (0, 4, 8)]
    assert history.loss == pytest.approx([np.average(losses, weights=[4, 4, 2])])
    assert (fitted.model.params - stepped.model.params).norm() < 1e-12


def test_merged_gradients_of_two_batches_make_the_step_of_their_union(backend):
    applied, stepped = trainer_for(mx.Adam(0.1), backend), trainer_for(mx.Adam(0.1))
    _, grads = applied.model.loss_and_grads(X[:7], Y[:7], mx.MSE())
    grads.merge(applied.model.loss_and_grads(X[7:], Y[7:], mx.MSE())[1], 0.3)
    assert applied.apply(grads) is None
    stepped.step(X, Y)
    assert (applied.model.params - stepped.model.params).norm() < 1e-12


@pytest.mark.parametrize(
    ("spoil", "loss", "error", "message"),
    [
        (lambda g: g, None, mx.ConfigError, "needs the loss"),
        (lambda g: g, -0.5, mx.ConfigError, "scales its step by the loss"),
        (lambda g: g, np.nan, mx.ConfigError, "finite"),
        (lambda g: (1.0, g), None, mx.ConfigError, "loss, grads = "),
        (lambda g: g[:2], 1, mx.ShapeError, "structures differ"),
        (lambda g: g * np.inf, 1, mx.DataError, r"NaN or infinity at \[0, 0\]"),
    ],
)
def test_apply_refuses_before_the_update(spoil, loss, error, message):
    trainer = trainer_for(mx.TrainParams(0.1).momentum(0.5))
    before = trainer.model.params.copy()
    with pytest.raises(error, match=message):
        trainer.apply(spoil(before.copy()), loss)
    assert (trainer.model.params, trainer.steps) == (before, 0)


class BelowZero(mx.Loss, abstract=True):
    def forward(self, output, target):
        return (output - target) ** 2 - 100


def test_a_negative_loss_stops_only_the_loss_scaled_family():
    trainer = trainer_for(mx.TrainParams(0.1), loss=BelowZero())
    before = trainer.model.params.copy()
    with pytest.raises(mx.ConfigError, match=r"the loss is -9.*at step 0"):
        trainer.step(X, Y)
    assert trainer.model.params == before
    assert trainer_for(mx.SGD(0.1), loss=BelowZero()).step(X, Y) < 0


def test_a_huge_rate_diverges_and_leaves_finite_weights(backend):
    trainer = trainer_for(mx.SGD(1e30), backend)
    with pytest.raises(mx.DivergenceError) as caught:
        for _ in range(100):
            trainer.step(X, Y)
    assert f"step {trainer.steps} " in str(caught.value)
    assert np.isfinite(trainer.model.params.to_vector()).all()


def weighted_trainer(backend):
    return mx.Trainer(mx.Linear(2, 1).build(backend=backend), mx.MSE(), mx.SGD(1e-3))


@pytest.mark.parametrize("scale", [1e-18, 1e18])
def test_the_scale_of_sample_weights_changes_nothing_up_to_its_limits(scale, backend):
    x, y, weights = np.eye(2), np.array([1e6, -1e6]), np.array([1, 0.25])
    plain, scaled = weighted_trainer(backend), weighted_trainer(backend)
    loss = plain.step(x, y, sample_weight=weights)
    assert scaled.step(x, y, sample_weight=scale * weights) == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(scaled.model(x), plain.model(x), rtol=1e-5)


@pytest.mark.parametrize("weight", [0, 1e-39, 3e38])
def test_a_familiar_batch_has_its_sample_weights_checked(weight):
    trainer = weighted_trainer("numpy")
    trainer.step(np.eye(2), np.ones(2), sample_weight=np.ones(2))
    with pytest.raises(mx.DataError, match="sample_weight"):
        trainer.step(np.eye(2), np.ones(2), sample_weight=np.full(2, float(weight)))
    assert trainer.steps == 1


def test_a_batch_of_vanishing_weight_counts_as_one_of_none(backend):
    faint, absent = weighted_trainer(backend), weighted_trainer(backend)
    losses = [
        trainer.fit(np.eye(2), np.ones(2), batch_size=1, sample_weight=[1, weight]).loss
        for trainer, weight in ((faint, 1e-42), (absent, 0))
    ]
    assert losses[0] == losses[1]
    assert faint.model.params == absent.model.params


class TestSettingTheOptimizer:
    def test_the_state_stays(self, backend):
        net, halving = NET, mx.StepDecay(0.1, 0.5, 2)
        by_hand, scheduled = (
            mx.Trainer(net.build(backend=backend), mx.MSE(), mx.Adam(rate))
            for rate in (0.1, halving)
        )
        for step in range(6):
            by_hand.optimizer = mx.Adam(0.1 * 0.5 ** (step // 2))
            assert by_hand.step(X, Y) == pytest.approx(scheduled.step(X, Y), rel=1e-5)

    def test_a_new_state_starts_at_zero(self, backend, tmp_path):
        trainer = mx.Trainer(NET.build(backend=backend), mx.MSE(), mx.SGD(0.1))
        trainer.step(X, Y)
        fresh = mx.Trainer(trainer.model.to(), trainer.loss, mx.SGD(0.1, 0.9))
        trainer.optimizer = fresh.optimizer
        for _ in range(3):
            assert trainer.step(X, Y) == fresh.step(X, Y)
        trainer.save(tmp_path / "run")
        assert mx.Trainer.load(tmp_path / "run", backend="numpy").optimizer == fresh.optimizer

    def test_inside_fit(self, backend):
        trainer = mx.Trainer(NET.build(backend=backend), mx.MSE(), mx.SGD(0.1))
        history = trainer.fit(
            X, Y, epochs=3, on_epoch=lambda _: setattr(trainer, "optimizer", mx.SGD(0))
        )
        assert history.loss[0] != history.loss[1] == pytest.approx(history.loss[2], rel=1e-5)

    def test_one_with_more_state_inside_fit(self, backend):
        inside, between = (
            mx.Trainer(NET.build(backend=backend), mx.MSE(), mx.SGD(0.1)) for _ in "ab"
        )
        inside.fit(
            X, Y, epochs=3, on_epoch=lambda _: setattr(inside, "optimizer", mx.SGD(0.1, 0.9))
        )
        between.fit(X, Y)
        between.optimizer = mx.SGD(0.1, 0.9)
        between.fit(X, Y, epochs=2)
        assert inside.model.params == between.model.params

    def test_another_class_is_refused(self):
        trainer = mx.Trainer(NET.build(backend="numpy"), mx.MSE(), mx.Adam())
        with pytest.raises(mx.ConfigError, match="must stay"):
            trainer.optimizer = mx.AdamW()
