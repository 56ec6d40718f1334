import copy
import dataclasses
import json

import jsonschema
import pytest

import minidx as mx
from minidx.tables import Column, RunConfig, TableFormat
from minidx.tables.schema import run_config_schema
from tests.layer_table import NETS

CONFIG = RunConfig(
    (Column("größe [{", "number"), Column("farm", "category", 3, match_case=True)),
    Column("grade", "category", 2),
    mx.Linear(4, 5) >> mx.Residual(mx.Tanh() >> mx.Linear(5, 5)) >> mx.Linear(5, 2),
    mx.CrossEntropy(),
    mx.AdamW(mx.CosineDecay(1e-2, 0, 100)),
    early_stopping=5,
    table=TableFormat(decimal=","),
)
DATA = json.loads(mx.to_json(CONFIG))
SCHEMA = jsonschema.Draft202012Validator(run_config_schema())


def changed(path, value):
    place = data = copy.deepcopy(DATA)
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    return data


def faults(data, tmp_path):
    (path := tmp_path / "run.json").write_text(json.dumps(data))
    with pytest.raises(mx.ConfigError) as caught:
        RunConfig.load(path)
    return [line.removeprefix(f"{path}: ") for line in str(caught.value).splitlines()]


def test_a_saved_config_loads_again_and_fits_the_schema(tmp_path):
    CONFIG.save(path := tmp_path / "run.json")
    assert RunConfig.load(path) == CONFIG
    data = {"$schema": "schema.json", **json.loads(path.read_bytes())}
    SCHEMA.validate(data)
    path.write_text(json.dumps(data))
    assert RunConfig.load(path) == CONFIG


def test_the_schema_is_valid_and_takes_every_layer():
    SCHEMA.check_schema(SCHEMA.schema)
    for net in NETS.values():
        SCHEMA.validate(changed(["net"], json.loads(mx.to_json(net))))


@pytest.mark.parametrize(
    ("path", "value", "fault"),
    [
        (["epoch"], 3, "$.epoch: RunConfig has no such field; did you mean 'epochs'?"),
        (["epochs"], "3", "$.epochs: must be a whole number of 1 or more"),
        (["validation"], 1, "$.validation: must be a number of 0 or more, and below 1"),
        (["columns", 0, "kind"], "numeric", "$.columns[0].kind: must be 'number' or 'category'"),
        (["target"], "grade", "$.target: must be an"),
        (["table", "decimal"], ";", "$.table.decimal: must be"),
        (["net", "layers", 1, "inner", "layers", 0, "type"], "Tan", "did you mean 'Tanh'?"),
        (["net", "layers", 0, "in_features"], 0, "$.net.layers[0].in_features: must be"),
        (["optimizer", "lr", "stepz"], 1, "$.optimizer.lr.stepz: CosineDecay has no such field"),
        (["loss"], {"type": "Adam"}, "$.loss: Adam is not a valid loss"),
    ],
)
def test_the_reader_and_the_schema_refuse_alike(path, value, fault, tmp_path):
    (found,) = faults(changed(path, value), tmp_path)
    assert fault in found
    assert not SCHEMA.is_valid(changed(path, value))


@pytest.mark.parametrize(
    ("path", "value", "fault"),
    [
        (
            ["columns", 1, "size"],
            4,
            "$.net: it takes shape (4,), but the columns' sizes add up to 5",
        ),
        (["columns", 1, "size"], 10_001, "limit of 10,000 categories"),
        (["columns", 0, "size"], 3, "$.columns[0].size: a number has size 1, or 2"),
        (["columns", 0, "name"], " grade", "$.columns[0].name: ' grade' is already the target"),
        (["columns"], [], "one or more columns"),
        (["target", "size"], 3, "$.net: it gives shape (2,), but the target has size 3"),
        (["loss"], {"type": "MSE"}, "$.loss: a category as the target needs CrossEntropy"),
        (["net"], {"type": "ReLU"}, "$.net: the input shape of ReLU() is unknown"),
        (["net", "layers", 0, "in_features"], 10**9, "$.net: the net has 5,000,000,047 parameters"),
        (["net"], json.loads(mx.to_json(mx.SparseLinear(9, 2, 4))), "sparse indices"),
    ],
)
def test_the_parts_must_fit_each_other(path, value, fault, tmp_path):
    (found,) = faults(changed(path, value), tmp_path)
    assert fault in found


def test_faults_in_all_parts_are_listed(tmp_path):
    data = changed(["net", "layers", 2, "in_features"], 6) | {"seed": -1, "loss": {"type": "mse"}}
    del data["target"]
    paths = {fault.partition(":")[0] for fault in faults(data, tmp_path)}
    assert paths == {"$.target", "$.seed", "$.net.layers[2]", "$.loss.type"}


def test_a_config_made_in_python_is_checked_too():
    with pytest.raises(mx.ConfigError, match="batch_size"):
        dataclasses.replace(CONFIG, batch_size=0)
    advice = "give its first layers 4 inputs, or run suggest again with ignore= or categories="
    with pytest.raises(mx.ConfigError, match=advice):
        dataclasses.replace(CONFIG, net=mx.Linear(3, 2))


def test_a_loss_for_two_outputs_is_refused_with_its_net():
    heads = mx.Fork(mx.Linear(4, 2), mx.Linear(4, 2))
    with pytest.raises(mx.ConfigError, match=r"(?s)net: it gives.*needs one output of size 2"):
        dataclasses.replace(CONFIG, net=heads, loss=mx.GaussianNLL())
