"""Rare classes, skewed and bounded targets, sample weights, and explanations."""

import dataclasses
import pickle

import numpy as np
import pandas as pd
import pytest

import minidx as mx
from minidx import tables


def trained(table, epochs=30, **options):
    config = tables.suggest(table, "y", **options)
    return tables.train(dataclasses.replace(config, epochs=epochs), table).model


def rows(count, seed, target):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(count, 2)), columns=["a", "idle"])
    return table.assign(y=target(table["a"], rng))


def chance(a):
    return 1 / (1 + np.exp(4.8 - 1.4 * a))


def fraud(a, rng):
    return np.where(rng.random(len(a)) < chance(a), "fraud", "clean")


@pytest.fixture(scope="module")
def classifier():
    return trained(rows(4000, 0, fraud), epochs=8)


def test_a_rare_class_is_calibrated(classifier):
    new = rows(4000, 1, fraud)
    found, truth = tables.predict(classifier, new).probabilities[:, 1], chance(new["a"])
    assert found.mean() == pytest.approx(truth.mean(), rel=0.25)
    assert found[new["a"] < 0].mean() < 0.01


def test_a_threshold_is_for_the_rare_class(classifier):
    found = tables.predict(classifier, rows(500, 1, fraud), threshold=0.05)
    assert ((found.values == "fraud") == (found.probabilities[:, 1] >= 0.05)).all()
    assert 0 < np.mean(found.values == "fraud") < 0.5
    with pytest.raises(mx.ConfigError, match="threshold"):
        tables.predict(classifier, rows(5, 1, fraud), threshold=5)


TARGETS = {
    "cost": (lambda a, rng: np.exp(5 + a + rng.normal(0, 0.7, len(a))), 0, np.inf),
    "count": (lambda a, rng: rng.poisson(4 * np.exp(a)) + 0.0, 0, np.inf),
    "share": (lambda a, rng: (0.5 + a / 2 + rng.normal(0, 0.1, len(a))).clip(0, 1), 0, 1),
    "clock": (lambda a, rng: 1.7e9 + 3 * a + rng.normal(0, 0.5, len(a)), 1.69e9, 1.71e9),
}


@pytest.mark.parametrize("name", TARGETS)
def test_predictions_and_intervals_stay_in_the_targets_range(name, tmp_path):
    target, low, high = TARGETS[name]
    trained(rows(800, 0, target)).save(tmp_path / "model")
    model, new = mx.load(tmp_path / "model"), rows(3000, 1, target)
    found, scores = (run(model, new, interval=0.9) for run in (tables.predict, tables.evaluate))
    assert low <= found.low.min() and found.high.max() <= high
    assert (found.low <= found.values).all() and (found.values <= found.high).all()
    assert 0.85 < scores.coverage < 0.97 and scores.scores["R2"] > 0.3
    assert abs(found.values.mean() - new["y"].mean()) < 0.1 * new["y"].std()
    if name == "cost":
        assert np.median((found.high - found.values) / (found.values - found.low)) > 1.5


def test_an_interval_needs_enough_held_out_rows():
    model = trained(table := rows(60, 0, TARGETS["clock"][0]), epochs=2)
    with pytest.raises(mx.ConfigError, match="needs 99 held-out rows, and training had 60"):
        tables.predict(model, table, interval=0.99)


def test_weights_count_in_training_and_in_the_scores():
    table = rows(600, 0, lambda a, rng: np.resize([-1.5, 2.5], len(a)) + rng.normal(0, 0.1, len(a)))
    table["w"] = np.resize([3, 1], 600)
    model = trained(table, weight="w")
    assert tables.predict(model, table.drop(columns="w")).values.mean() == pytest.approx(-0.5, 0.3)
    found = tables.evaluate(model, table.rename(columns={"w": "W"}))
    assert found.baseline["RMSE"] == pytest.approx(3**0.5, rel=0.02)
    with pytest.raises(mx.DataError, match="row 1, column 'w'"):
        trained(table.assign(w=-table["w"]), weight="w")


def test_contributions_add_up_and_name_the_columns_that_matter():
    table = rows(1000, 0, lambda a, rng: 2 * a - 20)
    table["kind"] = np.resize([*"uvw"], 1000)
    table["y"] += 3 * (table["kind"] == "v")
    model = pickle.loads(pickle.dumps(trained(table)))
    found = tables.predict(model, table, explain=True)
    shares = found.contributions
    np.testing.assert_allclose(sum(shares.values()), found.values - found.average, atol=1e-5)
    assert found.average == pytest.approx(table["y"].mean(), abs=0.05)
    # The Shapley values of a sum are its terms, less their means.
    assert abs(shares["a"] - 2 * (table["a"] - table["a"].mean())).mean() < 0.1
    assert abs(shares["kind"] - (3 * (table["kind"] == "v") - 1)).mean() < 0.1
    assert abs(shares["idle"]).mean() < 0.03


def test_a_classifiers_contributions_add_up_to_its_probabilities(classifier):
    found = tables.predict(classifier, rows(50, 1, fraud), explain=True)
    total = sum(found.contributions.values())
    np.testing.assert_allclose(total, found.probabilities - found.average, atol=1e-6)
