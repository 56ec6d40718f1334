"""What release bd6dd4b saved. Never write the samples again: every later minidx reads them."""

import dataclasses
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

import minidx as mx
from minidx import tables
from minidx.upgrade import without_origins
from tests.released import own_classes

SAMPLES = Path(__file__).with_name("bd6dd4b")
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
X, IDS, Y, LABELS, WEIGHTS = (np.array(EXPECTED[n]) for n in ("x", "ids", "y", "labels", "weights"))


def unpickled(name):
    return pickle.loads((SAMPLES / f"{name}.pickle").read_bytes())


def assert_close(found, expected, tolerance=1e-9):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def test_every_description_keeps_its_json():
    descriptions = unpickled("descriptions")
    lines = (SAMPLES / "descriptions.jsonl").read_text().splitlines()
    written = [json.loads(mx.to_json(value)) for value in descriptions]
    assert without_origins(written) == without_origins([*map(json.loads, lines)])
    assert [mx.from_json(line) for line in lines] == descriptions


def test_a_model_and_its_gradients():
    for model in (unpickled("model"), mx.load(SAMPLES / "model.safetensors")):
        assert_close(model((X, IDS)), EXPECTED["outputs"])
        _, fresh = model.loss_and_grads((X, IDS), Y, mx.MSE(), seed=5)
        assert_close(fresh.to_vector(), EXPECTED["gradients"])
        assert (unpickled("gradients") - fresh).norm() < 1e-9


def test_a_part_an_ensemble_a_bfloat16_model_and_a_derived_one():
    models = unpickled("relatives")
    for model, expected in zip(models, EXPECTED["relatives"], strict=True):
        assert_close(model(X[:3]), expected, 1e-6)
    assert (mx.load(SAMPLES / "bfloat16.safetensors")(X) == models[2](X)).all()


def test_a_stream_goes_on():
    assert_close(unpickled("stream")(X[7:10]), EXPECTED["stream"])


def test_a_run_resumes_in_the_middle_of_an_epoch():
    rules = {"early_stopping": mx.EarlyStopping(9), "plateau": mx.Plateau(1, min_delta=9)}
    options = {"batch_size": 8, "sample_weight": WEIGHTS, "validation": 0.25, **rules}
    for trainer in (unpickled("trainer"), mx.Trainer.load(SAMPLES / "checkpoint.safetensors")):
        assert (trainer.steps, trainer.epochs) == (10, 2)
        history = trainer.fit((X, IDS), Y, epochs=2, **options)
        assert_close(history.loss, EXPECTED["losses"][2:])
        assert_close(trainer.model((X, IDS)), EXPECTED["outputs"])


def test_every_optimizer_goes_on_as_it_did():
    for trainer, expected in zip(unpickled("optimizers"), EXPECTED["optimizers"], strict=True):
        trainer.fit(X, X[:, :1], batch_size=8)
        assert_close(trainer.model(X[:3]), expected)


def test_estimators_go_on_as_they_did():
    classifier, regressor = unpickled("estimators")
    assert_close(classifier.partial_fit(X, LABELS).predict_proba(X), EXPECTED["estimators"][0])
    assert_close(regressor.partial_fit(X, X[:, 0]).predict(X), EXPECTED["estimators"][1])
    found = unpickled("table_estimator").predict(pd.DataFrame({"a": X[:, 0]}))
    assert_close(found, EXPECTED["table_estimator"], 1e-5)


def test_results_settings_and_errors():
    history, record, config, result, predictions, *rest, trainer = unpickled("others")
    assert history.loss == [line.loss for line in record.epochs] == EXPECTED["losses"]
    assert record.steps == mx.read_record(SAMPLES / "record.jsonl").steps != []
    assert config == tables.RunConfig.load(SAMPLES / "run.json")
    for model in (result.model, mx.load(SAMPLES / "table.safetensors")):
        assert_close(tables.predict(model, SAMPLES / "table.csv").values, predictions.values, 1e-5)
    assert "in_features=3 would fit" in str(next(v for v in rest if isinstance(v, mx.ShapeError)))
    assert trainer.loss == own_classes.fourth_power


def test_a_table_run_resumes(tmp_path):
    config = dataclasses.replace(tables.RunConfig.load(SAMPLES / "run.json"), epochs=4)
    saved = [shutil.copy(path, tmp_path) for path in sorted(SAMPLES.glob("run.checkpoint*"))]
    result = tables.train(config, SAMPLES / "table.csv", checkpoint=saved[0], resume=True)
    assert len(result.history.loss) == 2
    found = tables.predict(result.model, SAMPLES / "table.csv").values
    assert_close(found, EXPECTED["resumed_table"], 1e-4)


def test_a_loss_keeps_the_units_that_it_had():
    expected = json.loads((SAMPLES / "units.json").read_text())["losses"]
    trainers, y = unpickled("units")[0], 50 + 20 * X[:, :1] ** 3
    trainers.append(mx.Trainer.load(SAMPLES / "huber.safetensors"))
    targets = [y, y, np.stack([y, y], 1), (y, y), y]
    for trainer, y, losses in zip(trainers, targets, [*expected, expected[0]], strict=True):
        again = pickle.loads(pickle.dumps(trainer))
        assert again.loss == trainer.loss
        assert_close(again.fit(X, y, batch_size=8, epochs=2).loss, losses)


def test_a_config_keeps_the_units_that_it_had(tmp_path):
    config = tables.RunConfig.load(SAMPLES / "huber.json")
    assert config == unpickled("units")[1] == pickle.loads(pickle.dumps(config))
    expected = json.loads((SAMPLES / "units.json").read_text())["table"]
    longer, table = dataclasses.replace(config, epochs=4), SAMPLES / "table.csv"
    assert_close(tables.train(longer, table).history.loss, expected, 1e-5)
    saved = shutil.copy(SAMPLES / "huber.checkpoint", tmp_path)
    resumed = tables.train(longer, table, checkpoint=saved, resume=True)
    assert_close(resumed.history.loss, expected[2:], 1e-5)

    (new := dataclasses.replace(config, loss=mx.Huber(3))).save(tmp_path / "new.json")
    assert tables.RunConfig.load(tmp_path / "new.json") == pickle.loads(pickle.dumps(new)) == new
