"""What release 63d1ae4 saved. Never write the samples again: every later minidx reads them."""

import dataclasses
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import minidx as mx
from minidx import tables
from minidx.upgrade import without_origins
from tests.released import own_classes

SAMPLES = Path(__file__).with_name("samples")
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
X, Y = np.array(EXPECTED["x"]), np.array(EXPECTED["y"])
ESTIMATORS = ["classifier", "binary", "regressor", "poisson"]


def unpickled(name):
    return pickle.loads((SAMPLES / f"{name}.pickle").read_bytes())


def test_every_description_keeps_its_json():
    descriptions = unpickled("descriptions")
    lines = (SAMPLES / "descriptions.jsonl").read_text().splitlines()
    written = [json.loads(mx.to_json(value)) for value in descriptions]
    assert without_origins(written) == without_origins([*map(json.loads, lines)])
    assert [mx.from_json(line) for line in lines] == descriptions


def test_a_layer_a_model_and_gradients():
    model, grads = unpickled("model"), unpickled("gradients")
    assert model.net == unpickled("layer")
    np.testing.assert_allclose(model(X), EXPECTED["outputs"], atol=1e-12)
    assert grads.to_vector().tolist() == EXPECTED["gradients"]
    _, fresh = model.loss_and_grads(X, Y, mx.CrossEntropy(), seed=0)
    assert (grads - fresh).norm() < 1e-12
    mx.Trainer(model, mx.CrossEntropy(), mx.SGD(0.1)).apply(grads)


def test_a_trainer_goes_on_as_it_did():
    trainer = unpickled("trainer")
    rules = {"early_stopping": mx.EarlyStopping(9), "plateau": mx.Plateau(1, min_delta=9)}
    history = trainer.fit(X, Y, epochs=2, batch_size=8, validation=0.25, **rules)
    assert history.loss == pytest.approx(EXPECTED["losses"][3:], rel=1e-10)
    np.testing.assert_allclose(trainer.model(X), EXPECTED["outputs"], atol=1e-10)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_predicts_and_goes_on_as_it_did(name):
    estimator, expected = unpickled(name), EXPECTED[name]
    predict = getattr(estimator, "predict_proba", estimator.predict)
    np.testing.assert_allclose(predict(X), expected["before"], atol=1e-10)
    estimator.partial_fit(X, expected["y"])
    np.testing.assert_allclose(predict(X), expected["after"], atol=1e-10)


def test_results_settings_and_errors():
    history, record, config, result, predictions, *rest = unpickled("others")
    assert history.loss == [line.loss for line in record.epochs] == EXPECTED["losses"]
    assert config == tables.RunConfig.load(SAMPLES / "run.json")
    found = tables.predict(result.model, SAMPLES / "table.csv").values
    np.testing.assert_allclose(found, predictions.values, atol=1e-5)
    assert "in_features=3 would fit" in str(next(v for v in rest if isinstance(v, mx.ShapeError)))


def test_users_classes_stay_theirs():
    net = mx.Linear(3, 1) >> own_classes.Mish() >> own_classes.Identity(2.0)
    assert mx.from_json((SAMPLES / "own_classes.json").read_text()) == net
    for trainer in (unpickled("own_classes"), mx.Trainer.load(SAMPLES / "own_classes.safetensors")):
        assert (trainer.model.net, trainer.loss) == (net, own_classes.fourth_power)
        np.testing.assert_allclose(trainer.model(X), EXPECTED["own_classes"], atol=1e-5)


def test_a_table_run_resumes(tmp_path):
    config = dataclasses.replace(tables.RunConfig.load(SAMPLES / "run.json"), epochs=4)
    saved, table = shutil.copy(SAMPLES / "run.checkpoint", tmp_path), SAMPLES / "table.csv"
    result = tables.train(config, table, checkpoint=saved, resume=True)
    assert len(result.history.loss) == 2
    found = tables.predict(result.model, table).values
    np.testing.assert_allclose(found, EXPECTED["table"], atol=1e-4)
