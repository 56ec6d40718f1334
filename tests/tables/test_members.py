"""The suggested recipe: several members, their scores, and what is asked of the model later."""

import dataclasses
import pickle
import threading

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn import metrics
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import minidx as mx
from minidx import tables
from minidx.sklearn import TableClassifier, TableRegressor
from minidx.tables.training_data import read_examples
from tests.tables.samples import fruit, suggested


def shop(count, seed):
    """Sales rise at weekends and with the season. Their noise grows with them."""
    rng = np.random.default_rng(seed)
    day = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(730, size=count), "D")
    usual = 20 + 30 * (day.day_of_week > 4) + 10 * np.sin(day.day_of_year / 58)
    sales = (usual * rng.normal(1, 0.1, count)).round(2)
    return pd.DataFrame({"day": day, "noise": rng.normal(size=count), "sales": sales})


@pytest.fixture(scope="module")
def sales():
    config = tables.suggest(frame := shop(2000, 0), "sales")
    return tables.train(dataclasses.replace(config, epochs=36), frame)


@pytest.fixture(scope="module")
def grades():
    columns = fruit(300)
    columns["grade"][::10] = ["fine", "poor"] * 15
    config = suggested(columns, "grade", epochs=24)
    return config, columns, tables.train(config, columns)


def test_each_row_is_scored_by_the_member_that_did_not_see_it(grades):
    config, columns, result = grades
    examples, state = read_examples(config, columns, print), result.model.state_dict()
    assert (np.sum(examples.held, 0) == 1).all() and result.rows == 300
    each = softmax(state["1.weight"] * result.model.part(0)(examples.x) + state["2.bias"], -1)
    shares = each[np.arange(300), np.argmax(examples.held, 0)]
    rarer = int(np.bincount(examples.y).argmin())
    is_rarer, is_chosen = examples.y == rarer, shares.argmax(1) == rarer
    expected = {
        "precision": metrics.precision_score(is_rarer, is_chosen),
        "recall": metrics.recall_score(is_rarer, is_chosen),
        "PR-AUC": metrics.average_precision_score(is_rarer, shares[:, rarer]),
        "accuracy": metrics.accuracy_score(examples.y, shares.argmax(1)),
        "balanced accuracy": metrics.balanced_accuracy_score(examples.y, shares.argmax(1)),
        "log loss": metrics.log_loss(examples.y, shares),
        "AUC": metrics.roc_auc_score(examples.y, shares[:, 1]),
    }
    assert result.scores == pytest.approx(expected, rel=1e-4)
    np.testing.assert_allclose(np.exp(result.model(examples.x)), each.mean(1), rtol=1e-4)
    assert result.baseline["accuracy"] == np.bincount(examples.y).max() / 300
    assert result.baseline["AUC"] == 0.5
    binomial = np.sqrt(expected["accuracy"] * (1 - expected["accuracy"]) / 300)
    assert result.standard_errors["accuracy"] == pytest.approx(binomial, rel=0.25)


def test_the_reported_score_is_that_of_fresh_rows(sales):
    found = tables.evaluate(sales.model, shop(4000, 1), importance=True)
    assert found.scores["R2"] == pytest.approx(sales.scores["R2"], abs=0.01)
    assert found.scores["R2"] > 0.93 and found.baseline["R2"] == pytest.approx(0, abs=1e-9)
    assert list(found.importance) == ["day", "noise"] and found.confusion_matrix is None
    assert found.importance["day"] > 100 * abs(found.importance["noise"])


def test_intervals_cover_their_share_and_follow_the_noise(sales, tmp_path):
    sales.model.save(tmp_path / "model")
    fresh, model = shop(4000, 1), mx.load(tmp_path / "model")
    for share in (0.5, 0.9):
        found = tables.predict(model, fresh, interval=share)
        assert fresh.sales.between(found.low, found.high).mean() == pytest.approx(share, abs=0.03)
    assert np.corrcoef(found.high - found.low, found.values)[0, 1] > 0.9
    with pytest.raises(mx.ConfigError, match="interval must be"):
        tables.predict(model, fresh, interval=90)


def test_a_date_means_the_same_however_it_is_written(sales):
    cells = ["2024-03-09", "09.03.2024", "20240309", "45360", "Mar 9, 2024"]
    assert len(set(tables.predict(sales.model, {"day": cells, "noise": [0] * 5}).values)) == 1


def test_a_far_input_gets_a_remark(sales):
    tables.predict(sales.model, shop(9, 0).assign(noise=4000), report=(messages := []).append)
    assert "'noise': 9 cells far outside" in messages[0]


def test_the_header_explains_the_dates_and_takes_integers(sales, tmp_path):
    x = read_examples(tables.suggest(shop(300, 0), "sales"), shop(300, 0), print).x
    report = mx.export_c(sales.model, tmp_path / "net.h", integers="int16", calibration=x)
    assert report.max_error < 0.05
    assert "weekday of day, from 0 for Monday" in (tmp_path / "net.h").read_text()


def test_the_confusion_matrix_counts_a_new_label_as_wrong(grades):
    fresh = fruit(50, seed=1)
    fresh["grade"][:2] = "rotten", ""
    found = tables.evaluate(grades[2].model, fresh)
    predicted = np.delete(tables.predict(grades[2].model, fresh).values, 1)
    assert found.labels == ("fine", "poor", "rotten")
    expected = metrics.confusion_matrix(np.delete(fresh["grade"], 1), predicted)
    np.testing.assert_array_equal(found.confusion_matrix, expected)
    assert found.scores["accuracy"] == expected.trace() / 49
    with pytest.raises(mx.ConfigError, match="no intervals"):
        tables.predict(grades[2].model, fresh, interval=0.9)


@pytest.mark.parametrize(
    ("target", "leak"),
    [("price", lambda c: np.log(c["price"])), ("grade", lambda c: [g[0] for g in c["grade"]])],
)
def test_a_column_that_gives_the_target_away_gets_a_warning(target, leak):
    columns = fruit() | {"leak": leak(fruit())}
    read_examples(suggested(columns, target), columns, (messages := []).append)
    assert [message[:26] for message in messages] == ["warning: 'leak' alone give"]


@pytest.mark.parametrize("cores", [1, 2])
def test_members_resume_to_the_same_bits(grades, cores, tmp_path, monkeypatch):
    (config, columns, whole), fit, calls = grades, mx.Trainer.fit, threading.Semaphore(40)
    monkeypatch.setattr(tables.members, "usable_cores", lambda: cores)

    def interrupt(history):
        if not calls.acquire(blocking=False):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="checkpoint is"):
        patch.setattr(mx.Trainer, "fit", lambda *a, **k: fit(*a, **k | {"on_epoch": interrupt}))
        tables.train(config, columns, checkpoint=tmp_path / "c")
    resumed = tables.train(config, columns, checkpoint=tmp_path / "c", resume=True)
    assert (resumed.model.params, resumed.scores) == (whole.model.params, whole.scores)


def test_the_classifier_in_a_search():
    frame = pd.DataFrame(fruit(200)).drop(columns="price")
    y, frame.loc[::7, "mass"] = frame.pop("grade").map({"fine": "NA", "poor": "na"}), np.nan
    pipeline = make_pipeline(FunctionTransformer(), TableClassifier(small=True))
    search = GridSearchCV(pipeline, {"tableclassifier__epochs": [1, 60]}, cv=2).fit(frame, y)
    assert search.best_params_ == {"tableclassifier__epochs": 60} and search.best_score_ > 0.85
    copy = pickle.loads(pickle.dumps(search.best_estimator_[-1]))
    assert (copy.predict(frame[["farm", "mass"]]) == search.predict(frame)).all()
    assert copy.classes_.tolist() == ["NA", "na"]


def test_the_regressor_on_an_array():
    x = np.random.default_rng(0).normal(size=(300, 2))
    fitted = TableRegressor(small=True).fit(x, y := x[:, 0] - x[:, 1])
    low, high = fitted.predict_interval(x).T
    assert fitted.score(x, y) > 0.99 and np.mean((low < y) & (y < high)) > 0.8
    with pytest.raises(ValueError, match="expecting 2 features"):
        fitted.predict(x[:, :1])


def test_an_estimator_uses_every_number_and_warns_of_what_it_leaves_out():
    frame = pd.DataFrame({"x": range(60), "wait": pd.to_timedelta([1, 5] * 30, "h")})
    frame["code"] = [f"P-{k}" for k in range(60)]
    with pytest.warns(UserWarning, match="'code': left out"):
        fitted = TableRegressor(small=True, epochs=1, backend="numpy").fit(frame, frame.x % 7)
    assert [column.name for column in fitted.config_.columns] == ["x", "wait"]


@pytest.mark.parametrize(("then", "now"), [(bool, int), (int, bool)])
def test_truth_values_may_come_as_digits(then, now):
    frame = pd.DataFrame({"b": [True, False] * 30, "z": np.arange(60) % 7}).astype({"b": then})
    fitted = TableRegressor(small=True, epochs=9, backend="numpy").fit(
        frame, 10 * frame.b + frame.z
    )
    np.testing.assert_array_equal(fitted.predict(frame.astype({"b": now})), fitted.predict(frame))


@pytest.mark.parametrize(
    "x",
    [
        np.arange(60)[:, None],
        [[k] for k in range(60)],
        pd.DataFrame({"x": [*range(59), np.nan], "z": np.arange(60) % 7}),
    ],
    ids=["alone", "in a list", "with NaN"],
)
def test_an_estimator_uses_a_column_that_looks_like_row_numbers(x):
    fitted = TableRegressor(small=True, epochs=1, backend="numpy").fit(x, np.sin(np.arange(60)))
    assert len(fitted.config_.columns) == fitted.n_features_in_


@pytest.mark.parametrize("level", [90, None])
def test_a_bad_level_is_named(level):
    with pytest.raises(mx.ConfigError, match="level must be"):
        TableRegressor().predict_interval([[1.0]], level)


QUICK = {"small": True, "epochs": 3, "backend": "numpy"}


@pytest.mark.parametrize(
    ("classes", "labels"),
    [
        (["apple", "Pear"], ("Pear", "apple")),
        ([2009.0, 7.0], ("7", "2009")),
        ([True, False], ("False", "True")),
        (["aa", "Aa"], ("Aa", "aa")),
        (["NA", "EU"], None),
        (["1", "1.0"], None),
    ],
)
def test_a_classifiers_model_keeps_the_names(classes, labels, tmp_path):
    frame = pd.DataFrame({"x": np.arange(40) % 4, "kind": classes * 20})
    fitted = TableClassifier(**QUICK).fit(frame[["x"]], frame.kind)
    fitted.model_.save(tmp_path / "model")
    model = mx.load(tmp_path / "model", backend="numpy")
    assert tables.predict(model, frame).labels == (labels or ("0", "1"))
    if labels:
        found = tables.evaluate(model, frame)
        assert (found.rows, found.labels) == (40, labels)
        assert found.scores["accuracy"] == fitted.score(frame, frame.kind)


@pytest.mark.parametrize(("name", "kept"), [("y", "y"), ("x", "<target>"), (None, "<target>")])
def test_a_regressors_model_keeps_the_targets_name(name, kept):
    x, y = pd.DataFrame({"x": np.arange(40) % 4}), pd.Series(np.arange(40) / 3, name=name)
    fitted = TableRegressor(**QUICK).fit(x, y)
    found = tables.evaluate(fitted.model_, x.assign(**{kept: y}))
    assert found.scores["R2"] == pytest.approx(fitted.score(x, y), abs=1e-4)


def test_an_estimator_takes_records():
    frame = pd.DataFrame(fruit())
    fitted = TableRegressor(**QUICK).fit(frame[["mass", "farm"]].to_dict("records"), frame.price)
    with pytest.raises(mx.DataError, match=r"pass \[dict\(row\)\]"):
        fitted.predict(row := frame.iloc[0])
    assert fitted.predict([dict(row)]) == fitted.predict(frame[:1])


@pytest.mark.parametrize("unweighted", "abc")
def test_a_class_without_weight_does_not_shift_the_others(unweighted):
    x = np.random.default_rng(0).uniform(0, 3, (150, 1))
    y, others = np.array([*"abc"])[x[:, 0].astype(int)], [c for c in "abc" if c != unweighted]
    fitted = TableClassifier(small=True, epochs=30, backend="numpy").fit(
        x, y, 1.0 * (y != unweighted)
    )
    centers = [["abc".index(label) + 0.5] for label in others]
    assert fitted.classes_.tolist() == fitted.predict(centers).tolist() == others
    assert tables.predict(fitted.model_, {"x0": np.ravel(centers)}).values.tolist() == others
