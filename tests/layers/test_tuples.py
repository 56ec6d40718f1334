"""Tuples of inputs and outputs, and shared layers."""

from typing import TypeVar

import numpy as np
import pytest

import minidx as mx
from minidx import ops
from tests.layer_table import NETS, flat, mse_for, ready_model, rows_for

N = TypeVar("N", bound=mx.Size)
RNG = np.random.default_rng(0)
CRITIC = mx.Input((3,), (1,)) >> mx.Join() >> mx.Linear(4, 1)
AGENT = mx.Linear(3, 8) >> mx.Tanh() >> mx.Fork(mx.Linear(8, 2), mx.Linear(8, 1))
X, ACTIONS, LABELS = RNG.normal(size=(40, 3)), RNG.normal(size=(40, 1)), np.arange(40) % 2
BOTH = mx.MultiLoss(mx.CrossEntropy(), mx.MSE(), weights=(1.0, 0.5))


def numpy_model(net, **options):
    return net.build(backend="numpy", dtype="float64", **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AGENT >> mx.ReLU(), r"ReLU\(\), takes one array.*\(\(2,\), \(1,\)\); Join"),
        (lambda: AGENT >> mx.Linear(2, 1), r"takes shape \(2,\).*; Join"),
        (lambda: AGENT >> mx.Flatten(), "takes one array"),
        (lambda: AGENT >> mx.Residual(mx.Identity()), "takes one array"),
        (lambda: AGENT >> mx.Add(), "member 1 differs"),
        (lambda: AGENT >> mx.Each(mx.ReLU()), "member 1 differs"),
        (lambda: AGENT >> mx.Pick(2), "with a member 2"),
        (lambda: AGENT >> mx.Select(2), "a scalar index"),
        (lambda: AGENT >> mx.Parallel(*[mx.ReLU()] * 3), "a tuple of 3"),
        (lambda: AGENT >> mx.Parallel(mx.Bias(2), mx.Bias(2)), r"layer 3.1, .*\(1,\) in member 1"),
        (lambda: mx.Input((2, 3), (4, 3)) >> mx.Join(), "member 1 doesn't fit"),
        (lambda: mx.Input((2,), ()) >> mx.Join(), "member 1 doesn't fit"),
        (lambda: mx.Linear(2, 3) >> mx.Stack(), "takes a tuple, but layer 0"),
        (lambda: mx.Concat(AGENT, mx.Linear(3, 1)), "Concat joins"),
        (lambda: mx.Ensemble(mx.Linear(3, 2), mx.Linear(3, 1)), "must have one shape"),
        (lambda: (mx.Each(mx.Linear(2, 2)) >> mx.Add()).build(), "is unknown; declare it first"),
    ],
)
def test_shapes_that_do_not_fit(make, message):
    with pytest.raises(mx.ShapeError, match=message):
        make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: mx.Input((28, 28)),
        lambda: mx.Input((3,), 2),
        lambda: mx.Input((3,), ((2,),)),
        lambda: mx.Input((3,), (0,)),
        lambda: mx.Fork(mx.ReLU()),
        lambda: mx.Parallel(mx.ReLU(), mx.ReLU),
        lambda: mx.MultiLoss(mx.MSE()),
        lambda: mx.MultiLoss(mx.MSE(), mx.MSE),
        lambda: mx.MultiLoss(mx.MSE(), mx.L1(), weights=(1,)),
        lambda: mx.Embedding(3, 2, padding_idx=3),
        lambda: mx.from_json(
            '{"type": "Sequential", "input": [[2], "x"], "layers": [{"type": "Add"}]}'
        ),
        lambda: (AGENT >> mx.Parallel(mx.Unstandardize(2), mx.ReLU()) >> mx.Join()).build(),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(mx.ConfigError):
        make()


MIXED = NETS["Embedding beside measurements"]


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X, "x must be a tuple of 2 members, but is one ndarray"),
        ((LABELS, X, X), "x must be a tuple of 2 members, but has 3"),
        ((LABELS, X[:7]), r"x\[0\] has 40 rows but x\[1\] has 7 rows"),
        ((LABELS, X[0]), r"x\[0\] has 40 rows but x\[1\] is one sample"),
        ((LABELS, X[:, :2]), r"x\[1\] has shape \(40, 2\)"),
        ((np.where(np.arange(40) == 9, 0.5, 1), X), r"x\[0\] has 0.5 in row 9"),
        ((np.where(np.arange(40) == 9, 6, 1), X), r"x\[0\] has 6 in row 9.*from 0 to 5"),
        ((np.where(np.arange(40) == 9, -1, 1), X), r"x\[0\] has -1 in row 9"),
    ],
)
def test_bad_inputs_are_refused_on_every_way_in(x, message):
    model, y = MIXED.build(), np.ones((40, 2))
    trainer = mx.Trainer(model, mx.MSE(), mx.SGD())
    ways = (
        model,
        lambda x: model.backprop(x, y),
        lambda x: trainer.step(x, y),
        lambda x: trainer.fit(x, y),
    )
    for way in ways:
        way((LABELS, X))  # so that the form is familiar
        before = model.params.copy()
        with pytest.raises((mx.ShapeError, mx.DataError), match=message):
            way(x)
        assert model.params == before


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        (BOTH, LABELS, "y must be a tuple of 2"),
        (BOTH, (LABELS + 1, ACTIONS), r"y\[0\] has 2 in row 1"),
        (BOTH, (LABELS, ACTIONS[:5]), r"y\[1\] has 5 rows"),
        (mx.MSE(), (LABELS, ACTIONS), "use MultiLoss"),
        (mx.GaussianNLL(), ACTIONS, "two arrays of one shape"),
        (mx.MultiLoss(*[mx.MSE()] * 3), (X, X, X), "takes a tuple of 3"),
    ],
)
def test_bad_targets(loss, y, message):
    with pytest.raises((mx.ShapeError, mx.DataError), match=message):
        numpy_model(AGENT).loss_and_grads(X, y, loss)


def test_a_tuple_is_split_only_where_the_net_takes_one(backend):
    plain, critic = mx.Linear(2, 1).build(backend=backend), CRITIC.build(backend=backend)
    rows = (np.array([1.0, 2.0]), np.array([3.0, 4.0]))
    for _ in range(2):
        assert plain((1.0, 2.0)) == plain(rows[0])
        np.testing.assert_array_equal(plain(rows), plain(np.stack(rows)))
        assert critic(((1.0, 2.0, 3.0), (4.0,))) == critic((np.array([1.0, 2, 3]), np.array([4.0])))


def test_fit_takes_tuples_in_chunks_validation_and_the_metric(backend):
    seen = []

    def metric(outputs, y):
        seen.append([array.shape for array in (*outputs, *y)])
        return mx.metrics.accuracy(outputs[0], y[0])

    def fitted(*data, **options):
        trainer = mx.Trainer(AGENT.build(backend=backend), BOTH, mx.Adam(0.01))
        return trainer.fit(*data, epochs=3, batch_size=10, shuffle=False, **options), trainer.model

    y = (LABELS, ACTIONS)
    history, model = fitted(X, y, validation=(X[:7], (LABELS[:7], ACTIONS[:7])), metric=metric)
    assert seen[0] == [(7, 2), (7, 1), (7,), (7, 1)]
    held = model.loss_and_grads(X[:7], (LABELS[:7], ACTIONS[:7]), BOTH)[0]
    assert history.validation_loss[-1] == pytest.approx(held, rel=1e-5)
    halves = [(X[k : k + 20], (LABELS[k : k + 20], ACTIONS[k : k + 20])) for k in (0, 20)]
    assert fitted([*halves, (X[:0], (LABELS[:0], ACTIONS[:0]))])[1].params == model.params
    assert LABELS[fitted(X, y, validation=0.5)[0].validation_rows].sum() == 10


def test_a_multi_loss_is_the_weighted_sum_of_its_members_means():
    model, weights = numpy_model(AGENT), RNG.uniform(size=40)
    logits, value = model(X)
    first = np.log(np.exp(logits).sum(1)) - logits[range(40), LABELS]
    expected = np.average(first + 0.5 * (value - ACTIONS)[:, 0] ** 2, weights=weights)
    found, _ = model.loss_and_grads(X, (LABELS, ACTIONS), BOTH, sample_weight=weights)
    assert found == pytest.approx(expected)
    assert mx.from_json(mx.to_json(BOTH)) == eval(repr(BOTH), vars(mx)) == BOTH
    with pytest.warns(UserWarning, match="final Softmax"):
        mx.Trainer(numpy_model(AGENT >> mx.Parallel(mx.Softmax(), mx.Identity())), BOTH, mx.SGD())


class Clipped(mx.Loss):
    target_shape = ((), (), (1,))
    target_classes = (2, None, None)

    def forward(self, output, target):
        (logits, value), (action, advantage, returns) = output, target
        return (value - returns) ** 2 - advantage * (ops.one_hot(action, 2) @ logits)


def test_a_users_loss_takes_tuples_of_its_own_form():
    model, advantage = numpy_model(AGENT), X[:, 0]
    logits, value = model(X)
    expected = np.mean((value - ACTIONS)[:, 0] ** 2 - advantage * logits[range(40), LABELS])
    assert model.loss_and_grads(X, (LABELS, advantage, ACTIONS), Clipped())[0] == pytest.approx(
        expected
    )


class Thrice(mx.Layer[tuple[N], tuple[N], mx.Gradients]):
    features: N

    def forward(self, x, scope):
        for _ in range(3):
            x = scope.layer("act", mx.Tanh(), scope.layer("mix", mx.Linear(3, 3), x))
        return x


def test_a_repeated_call_shares_parameters_and_one_without_any_keeps_its_member():
    model = numpy_model(Thrice(3))
    assert [member.size for member in model.params] == [12, 0, 0, 0]
    assert list(model.state_dict()) == ["mix.weight", "mix.bias"]
    assert model.summary().split()[-1] == "12"
    tied = numpy_model(mx.Sequential(*[mx.Linear(3, 3), mx.Tanh()] * 3))
    for k in (0, 2, 4):
        tied.params[k].assign(model.params[0])
    grads, parts = (m.loss_and_grads(X, X, mx.MSE())[1] for m in (model, tied))
    assert (grads[0] - (parts[0] + parts[2] + parts[4])).norm() < 1e-12


def test_a_shared_standardize_sees_every_member():
    model = numpy_model(mx.Input((3,), (3,)) >> mx.Each(mx.Standardize(3)))
    model.update_statistics((X, X + 10))
    np.testing.assert_allclose(model.state_dict()["0.mean"], X.mean(0) + 5)
    assert model.params == mx.TupleGrads((mx.TupleGrads(),))


def test_parts_can_be_entered_in_turn(backend):
    model = ready_model(NETS["Each"], backend=backend)
    (a, b), _ = rows_for(model, 3)
    tower = model.part(0).part(0)
    np.testing.assert_allclose(tower(a) * tower(b), model((a, b)), atol=1e-6)
    assert list(tower.part(4).state_dict()) == ["weight", "bias"]
    agent = AGENT.build(backend=backend)
    agent.part(2).part(1).params.scale(0)
    assert agent(X)[0].any() and not agent(X)[1].any()
    table = ready_model(MIXED, backend=backend).part(0).part(0)
    np.testing.assert_array_equal(table(4), table.state_dict()["weight"][4])


HEADS = mx.Fork(mx.Linear(3, 1), mx.Linear(3, 1) >> mx.Softplus())
PRICES = 5000 + 300 * (X[:, :1] + 0.2 * ACTIONS)


def test_a_mean_and_its_error_bar_come_in_the_users_units(backend):
    scaled, plain = (
        (HEADS >> mx.Unstandardize(1)).build(backend=backend),
        HEADS.build(backend=backend),
    )
    runs = (
        mx.Trainer(model, mx.GaussianNLL(), mx.Adam(0.05)).fit(X, y, epochs=5).loss
        for model, y in ((scaled, PRICES), (plain, (PRICES - PRICES.mean()) / PRICES.std()))
    )
    np.testing.assert_allclose(*runs, atol=1e-4)
    (mean, std), (z, spread) = scaled(X), plain(X)
    np.testing.assert_allclose(mean, z * PRICES.std() + PRICES.mean(), rtol=1e-4)
    np.testing.assert_allclose(std, spread * PRICES.std(), rtol=1e-3)


def test_unstandardize_takes_its_own_members_targets():
    net = AGENT >> mx.Parallel(mx.Identity(), mx.Unstandardize(1))
    by_fit, by_hand, plain = numpy_model(net), numpy_model(net), numpy_model(AGENT)
    loss = mx.Trainer(by_fit, BOTH, mx.SGD(0)).step(X, (LABELS, PRICES))
    by_hand.update_statistics(X, (LABELS, PRICES))
    assert (
        by_fit.state_dict()["3.1.mean"]
        == by_hand.state_dict()["3.1.mean"]
        == pytest.approx(PRICES.mean())
    )
    standard = (LABELS, (PRICES - PRICES.mean()) / PRICES.std())
    assert loss == pytest.approx(plain.loss_and_grads(X, standard, BOTH)[0])


def test_a_target_that_also_scores_another_output_stays_in_its_units():
    model = numpy_model(HEADS >> mx.Parallel(mx.Unstandardize(1), mx.Identity()))
    loss = mx.Trainer(model, mx.GaussianNLL(), mx.SGD(0)).step(X, PRICES)
    mean, std = model(X)
    assert loss == pytest.approx(np.mean(np.log(std) + 0.5 * ((PRICES - mean) / std) ** 2))


def test_an_ensemble_stacks_copies_of_its_members(backend, tmp_path):
    net = mx.Standardize(3) >> HEADS >> mx.Unstandardize(1)
    members = [net.build(seed, backend=backend) for seed in range(3)]
    with pytest.raises(mx.ConfigError, match="not set yet"):
        mx.ensemble(members)
    for k, member in enumerate(members):
        member.update_statistics(X[k:], PRICES[k:])
    joined = mx.ensemble(members)
    expected = tuple(np.stack(parts, 1) for parts in zip(*(m(X) for m in members), strict=True))
    members[0].params.scale(0)
    joined.save(tmp_path / "model")
    for model in (joined, mx.load(tmp_path / "model", backend=backend)):
        np.testing.assert_allclose(flat(model(X)), flat(expected), rtol=1e-5)
    assert "2.0.mean" in joined.state_dict()
    targets = np.stack([PRICES] * 3, 1)
    loss, _ = joined.loss_and_grads(X, (targets, targets), mse_for(joined.output_shape))
    variance = np.mean([PRICES[k:].std() for k in range(3)]) ** 2
    assert loss * variance == pytest.approx(
        sum(np.mean((y - targets) ** 2) for y in expected), 1e-4
    )
    with pytest.raises(mx.ShapeError, match="model 1 has the output_shape"):
        mx.ensemble([members[0], AGENT.build(backend=backend)])


def test_the_training_pass_on_request(backend):
    model = (mx.BatchNorm(3) >> mx.Dropout(0.5)).build(backend=backend)
    before = model.state_dict()
    first, again, other = (model(X, training=True, seed=seed) for seed in (3, 3, 4))
    np.testing.assert_array_equal(first, again)
    assert 0.3 < np.mean(first == 0) < 0.7 and not np.array_equal(first, other)
    assert not np.array_equal(model(X, training=True), model(X, training=True))
    np.testing.assert_equal(model.state_dict(), before)
    assert model(X).all()


def test_gaussian_noise_is_normal(backend):
    model = (mx.Input(500) >> mx.GaussianNoise(2.0)).build(backend=backend)
    noise = (model(np.ones((400, 500)), training=True, seed=0) - 1) / 2
    moments = [np.mean(noise**power) for power in (1, 2, 3, 4)]
    assert moments == pytest.approx([0, 1, 0, 3], abs=0.05)
    assert abs(np.corrcoef(noise[:, 1:].ravel(), noise[:, :-1].ravel())[0, 1]) < 0.01


def test_a_part_that_takes_a_scalar_can_be_saved(tmp_path):
    net = mx.Input((), (4,)) >> mx.Parallel(mx.Embedding(50, 8), mx.Identity()) >> mx.Join()
    embedding = net.build(backend="numpy").part(0).part(0)
    embedding.save(tmp_path / "part.safetensors")
    for again in (mx.load(tmp_path / "part.safetensors"), embedding.to()):
        np.testing.assert_array_equal(again([3, 4]), embedding([3, 4]))
