import dataclasses
import re

import numpy as np
import pytest

import minidx as mx
from minidx import tables
from minidx.serialization import limits
from minidx.tables import reader
from minidx.tables.prediction import encoding_in
from minidx.training.checkpoints import Saver
from minidx.training.validation import held_out
from tests.tables.samples import config_for, fruit, write


def train(config, path, messages=None, backend="numpy", **options):
    def report(line):
        if messages is not None and not line.startswith(("kept epoch", "the few")):
            messages.append(line)

    return tables.train(config, path, backend=backend, report=report, **options)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "fruit.csv", fruit())


def test_regression_is_in_the_targets_units(path, tmp_path):
    config = config_for(path, "price", epochs=30)
    result = train(config, path, backend="auto")
    result.model.save(tmp_path / "model")
    found = tables.predict(mx.load(tmp_path / "model", backend="numpy"), path)
    errors = (found.values - fruit()["price"])[held_out(120, config.validation, config.seed)]
    assert (result.rows, result.held_out, found.labels) == (len(errors), True, None)
    assert result.scores["RMSE"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert result.scores["MAE"] == pytest.approx(np.abs(errors).mean(), rel=1e-3)
    assert result.scores["R2"] > 0.95


def test_classification_of_new_rows(path, tmp_path):
    model = train(config_for(path, "grade", epochs=30), path, backend="auto").model
    truth = (new := fruit(200, seed=1)).pop("grade")
    found = tables.predict(model, write(tmp_path / "new.csv", new))
    assert np.mean(found.values == truth) > 0.9
    assert found.labels == ("fine", "poor")
    np.testing.assert_allclose(found.probabilities.sum(1), 1, rtol=1e-6)
    assert (np.array(found.labels)[found.probabilities.argmax(1)] == found.values).all()


def test_the_most_accurate_epoch_is_kept(path):
    messages, config = [], config_for(path, "grade", epochs=500, early_stopping=3)
    result = tables.train(config, path, report=messages.append)
    best, last = map(int, re.findall(r"\d+", messages[-2]))
    assert (best, last) == (np.argmax(result.history.metric) + 1, best + 3)
    assert result.scores["accuracy"] == pytest.approx(max(result.history.metric), abs=1e-5)


def test_nothing_is_learned_from_the_held_out_rows(path):
    config, columns = config_for(path, "price"), fruit()
    held = held_out(120, config.validation, config.seed)
    for row in np.flatnonzero(held):
        columns["mass"][row], columns["farm"][row], columns["price"][row] = 1e6, "abroad", -1e6
    model = train(config, write(path, columns), messages := []).model
    mass, farm = encoding_in(model).inputs
    kept, state = {n: np.array(v)[~held] for n, v in columns.items()}, model.state_dict()
    assert (mass.fill, farm.categories) == (np.median(kept["mass"]), ("east", "north", "west"))
    np.testing.assert_allclose(state["0.mean"], [kept["mass"].mean(), 0, 0, 0], rtol=1e-6)
    np.testing.assert_allclose(state["0.std"], [kept["mass"].std(), 1, 1, 1], rtol=1e-6)
    last = len(config.net.layers) - 1
    np.testing.assert_allclose(state[f"{last}.mean"], [kept["price"].mean()], rtol=1e-6)
    assert f"'farm': {held.sum()} cells with a category unseen" in messages[1]


def test_empty_and_unseen_cells_are_filled_counted_and_kept_in_order(path, monkeypatch):
    model = train(config_for(path, "price"), path).model
    monkeypatch.setattr(reader, "CELLS_A_PIECE", 1)
    new = {"FARM": ["west", "moon", "NA", " East"] * 10, "mass": ["", 1500, 1600, 1700] * 10}
    found = tables.predict(model, write(path, new), report=(messages := []).append)
    fill = encoding_in(model).inputs[0].fill
    x = [[fill, 0, 0, 1], [1500, 0, 0, 0], [1600, 0, 0, 0], [1700, 1, 0, 0]] * 10
    np.testing.assert_allclose(found.values, model(x)[:, 0], rtol=1e-6)
    assert messages == [
        f"'mass': 10 empty cells, taken as {fill:g}",
        "'farm': 10 empty cells, taken as no category",
        "'farm': 10 cells with a category unseen in training, such as 'moon', taken as no category",
    ]


def test_rows_without_a_target_are_counted_and_change_nothing(path):
    config, columns = config_for(path, "grade"), fruit(123)
    clean = train(config, write(path, {name: cells[3:] for name, cells in columns.items()}))
    columns["grade"][:3] = "", "NA", "?"
    assert train(config, write(path, columns), messages := []).model.params == clean.model.params
    assert messages == ["left out 3 rows without a target"]


def test_the_model_remembers_the_words_for_an_empty_cell(path):
    config = config_for(path, "price", table=tables.TableFormat(missing=["lost"]))
    model = train(config, path).model
    values = tables.predict(model, write(path, {"mass": ["lost", ""], "farm": ["east"] * 2})).values
    assert values[0] == values[1]


def test_a_table_with_more_or_fewer_categories_than_the_config(path):
    columns = fruit()
    columns["grade"][:10] = ["fair"] * 10
    three = config_for(write(path, columns), "grade")
    columns = fruit()
    columns["farm"][:5] = ["south"] * 5
    model = train(three, write(path, columns), messages := []).model
    assert "4 categories but size 3" in messages[0] and 'raise its "size"' in messages[0]
    assert "5 cells with a category that has no input, such as 'south'" in messages[1]
    assert encoding_in(model).inputs[1].categories == ("east", "north", "west")
    assert tables.predict(model, path).probabilities.shape == (120, 2)
    two = config_for(path, "grade")
    columns["grade"][0] = "finee"
    with pytest.raises(mx.DataError, match=r"3 labels.*size 2.*'finee' \(1 row\)"):
        train(two, write(path, columns))


def test_the_limit_on_categories(path):
    config, columns = config_for(path, "price"), fruit(limits.CATEGORIES + 1)
    columns["farm"] = [f"farm {k}" for k in range(limits.CATEGORIES + 1)]
    with pytest.raises(mx.DataError, match="limit of 10,000 categories"):
        train(config, write(path, columns))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c | {"grade": [""] * 120}, "empty in every row"),
        (lambda c: c | {"grade": ["fine"] * 120}, "every row has the label 'fine'"),
        (lambda c: {name: [] for name in c}, "no rows"),
        (lambda c: c | {"mass": [*c["mass"][1:], "heavy"]}, "row 120, column 'mass': 'heavy'"),
    ],
)
def test_tables_that_can_not_be_trained_on(path, change, message):
    config = config_for(path, "grade")
    with pytest.raises(mx.DataError, match=message):
        train(config, write(path, change(fruit())))


def test_every_label_keeps_a_training_row(path):
    columns = fruit(4) | {"farm": ["a", "b"] * 2, "grade": ["p", "q", "r", "r"]}
    config = config_for(write(path, columns), "grade", validation=0.75)
    result = train(config, path)
    assert (encoding_in(result.model).labels, result.rows) == (("p", "q", "r"), 1)


def test_without_validation_the_scores_are_on_the_training_rows(path):
    result = train(config_for(path, "grade", validation=0), path)
    right = tables.predict(result.model, path).values == fruit()["grade"]
    assert (result.held_out, result.rows, result.scores["accuracy"]) == (False, 120, right.mean())


@pytest.mark.parametrize(
    ("changes", "warns"),
    [
        ({}, True),
        ({"monitor": "brier", "early_stopping": None}, True),
        ({"monitor": "loss"}, False),
        ({"validation": 0.1}, False),
        ({"early_stopping": None, "plateau": None}, False),
    ],
)
def test_a_monitor_without_held_out_rows_gets_a_warning(path, changes, warns):
    train(config_for(path, "grade", **{"validation": 0} | changes), path, messages := [])
    assert ["training loss is monitored instead" in line for line in messages] == [True] * warns


def test_an_interrupted_run_resumes_to_the_same_bits(path, tmp_path, monkeypatch, backend):
    config, saved = config_for(path, "grade", epochs=8, plateau=1), tmp_path / "checkpoint"
    whole, fit = train(config, path, backend=backend), mx.Trainer.fit

    def interrupt(history):
        if len(history.loss) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mx.Trainer, "fit", lambda *a, **k: fit(*a, **k | {"on_epoch": interrupt}))
        train(config, path, checkpoint=saved, backend=backend)
    resumed = train(config, path, checkpoint=saved, resume=True, backend=backend)
    assert resumed.model.params == whole.model.params
    assert resumed.history.loss == whole.history.loss[3:]


def test_a_crashed_run_resumes_from_its_periodic_checkpoint(path, tmp_path, monkeypatch):
    config, saved = config_for(path, "grade", epochs=5), tmp_path / "checkpoint"
    save = Saver.finish

    def save_and_crash(saver):
        save(saver)
        if saver._run.progress.position.epoch == 2:
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(tables.checkpoints, "_BETWEEN_CHECKPOINTS", 1)
        patch.setattr(Saver, "finish", save_and_crash)
        train(config, path, checkpoint=saved)
    resumed = train(config, path, checkpoint=saved, resume=True)
    assert len(resumed.history.loss) == 3
    assert resumed.model.params == train(config, path).model.params


@pytest.mark.parametrize(
    ("patience", "first", "then"), [(None, 2, 3), (50, 6, 6), (50, 6, 9), (2, 40, 50)]
)
def test_a_run_that_has_ended_resumes_to_the_same_bits(patience, first, then, path, tmp_path):
    options = {"early_stopping": patience, "optimizer": mx.Adam(0.1)}
    short, config = (config_for(path, "grade", epochs=n, **options) for n in (first, then))
    train(short, path, checkpoint=tmp_path / "c")
    resumed = train(config, path, checkpoint=tmp_path / "c", resume=True)
    assert resumed.model.params == train(config, path).model.params


def test_resuming_needs_the_same_config_and_rows(path, tmp_path):
    config, options = config_for(path, "grade"), {"checkpoint": tmp_path / "c", "resume": True}
    with pytest.raises(mx.ConfigError, match="no checkpoint"):
        train(config, path, **options)
    train(config, path, checkpoint=tmp_path / "c")
    assert len(train(dataclasses.replace(config, epochs=5), path, **options).history.loss) == 3
    with pytest.raises(mx.CheckpointError, match="another config"):
        train(dataclasses.replace(config, batch_size=7), path, **options)
    with pytest.raises(mx.CheckpointError, match="another table"):
        train(config, write(path, fruit(seed=1)), **options)


def test_a_model_needs_a_fitting_encoding(path):
    plain = mx.Linear(2, 1).build(backend="numpy")
    with pytest.raises(mx.ConfigError, match="not trained from a run config"):
        tables.predict(plain, path)
    encoding_in(train(config_for(path, "price"), path).model).attach_to(plain)
    with pytest.raises(mx.CheckpointError, match="doesn't fit the net"):
        tables.predict(plain, path)
