import json

import numpy as np
import pytest

import minidx as mx
from tests.layer_table import ready_model

SMALL = mx.Linear(2, 3) >> mx.ReLU()


def small_dict(bias=0.0):
    return {".0.0": [1, 2, 3, 4, 5, 6], ".0.1": [bias] * 3}


def snapshot(step):
    return json.dumps({"Snapshot": {"step": step, "params": small_dict(step)}})


BATCH = '{"Batch":{"step":5,"size":10,"loss":0.5,"time_us":60}}'
RECORDING = '{"Params":{"lr":{"None":0.02}}}' + snapshot(10) + BATCH + snapshot(20) + BATCH


@pytest.fixture
def imported(tmp_path):
    def load(content, net=SMALL, **options):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "saved.json").write_text(text, encoding="utf-8")
        model = net.build(backend="numpy")
        mx.import_rust(model, tmp_path / "saved.json", **options)
        return model

    return load


@pytest.fixture
def exported(tmp_path):
    def save(model):
        mx.export_rust(model, tmp_path / "written.json")
        return json.loads((tmp_path / "written.json").read_text())

    return save


def test_matrices_are_stored_in_by_out(imported, exported):
    model = imported(small_dict())
    assert model([1, 10]).tolist() == [41, 52, 63]
    assert exported(model) == small_dict()


def test_every_key_and_the_way_back(imported, exported):
    net = mx.Sequential(
        mx.Dense(3, 4) >> mx.Tanh() >> mx.Bias(4) >> mx.Diag(4) >> mx.ScalarScale(),
        mx.Residual(mx.Linear(4, 4) >> mx.Swish(4)),
        mx.Dropout(0.1),
        mx.GLU(4, 5, gate=mx.Swish(5)),
        mx.Frozen(mx.DyT(5)),
        mx.Reshape(1, 5),
        mx.Conv1d(1, 1, 3, bias=False),
        mx.Flatten(),
        mx.RMSNorm(3) >> mx.GLU(3, 2),
    )
    model = ready_model(net, backend="numpy", dtype="float64")
    saved, state = exported(model), model.state_dict()
    gated = {
        "gate_connections": "gate_linear.weight",
        "gate_bias": "gate_linear.bias",
        "sig_connections": "signal_linear.weight",
        "sig_bias": "signal_linear.bias",
    }
    names = {
        ".0.0": "0.0.weight",
        ".0.2": "0.2.bias",
        ".0.3": "0.3.weight",
        ".0.4": "0.4.weight",
        ".1.inner.0.0": "1.inner.0.weight",
        ".1.inner.0.1": "1.inner.0.bias",
        ".1.inner.1": "1.inner.1.beta",
        ".2.activation": "3.gate.beta",
        ".3.0": "4.alpha",
        ".3.2": "4.weight",
        ".3.3": "4.bias",
        ".4": "6.weight",
        ".5.0.1": "8.0.weight",
        **{f".2.{key}": f"3.{name}" for key, name in gated.items()},
        **{f".5.1.{key}": f"8.1.{name}" for key, name in gated.items()},
    }
    assert saved == {key: state[name].ravel("F").tolist() for key, name in names.items()}
    np.testing.assert_allclose(imported(saved, net).params.to_vector(), model.params.to_vector())


def test_a_bare_layer_has_the_empty_key(imported):
    assert imported({"": [1, 2]}, mx.Dense(2, 1))([1, 10]) == 21


@pytest.mark.parametrize(("options", "bias"), [({}, 20), ({"step": 10}, 10)])
@pytest.mark.parametrize("text", [RECORDING, "\ufeff" + RECORDING.replace("}{", "}\r\n{") + "\n"])
def test_a_recording_gives_its_last_snapshot_or_a_chosen_one(text, options, bias, imported):
    assert imported(text, **options)([0, 0]).tolist() == [bias] * 3


def test_the_recording_of_a_stopped_run(imported):
    with pytest.warns(UserWarning, match="unfinished record"):
        assert imported(RECORDING + snapshot(30)[:-9])([0, 0])[0] == 20


def test_a_mismatch_lists_every_fault(imported):
    with pytest.raises(mx.CheckpointError) as error:
        imported({".0.0": [1, 2], ".1": [3]})
    assert "'.1' is not in the net" in str(error.value)
    assert "'.0.0' has 2 numbers, which don't fill '0.weight' (3, 2)" in str(error.value)
    assert "'.0.1', for '0.bias' (3,), is missing" in str(error.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "neither a dict of parameters nor a snapshot"),
        (BATCH, "neither a dict of parameters nor a snapshot"),
        ("[1, 2]", "a JSON list"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        (json.dumps(small_dict())[:-5], "not valid JSON"),
        (snapshot(10) + BATCH[:9] + snapshot(20), "not valid JSON"),
        ('{"Snapshot": {"step": 1}}', "lacks its step or its params"),
        (small_dict(None), "is None, not a number"),
        (small_dict("1"), "not text"),
        (small_dict([1]), "flat list"),
        (small_dict(1e300), "too large for float32"),
    ],
)
def test_bad_files(content, cause, imported):
    with pytest.raises(mx.CheckpointError, match=cause):
        imported(content)


def test_bad_steps(imported):
    with pytest.raises(mx.ConfigError, match=r"only of the steps \[10, 20\]"):
        imported(RECORDING, step=15)
    with pytest.raises(mx.ConfigError, match="not a recording"):
        imported(small_dict(), step=10)


def test_lr_div_holds_nothing_so_both_ways_warn(imported, exported):
    net = mx.LRScale(mx.Dense(2, 2), 0.5) >> mx.Bias(2)
    with pytest.warns(UserWarning, match=r"\['0.weight'\] are unchanged"):
        model = imported({".1": [7, 8]}, net)
    assert model([0, 0]).tolist() == [7, 8]
    with pytest.warns(UserWarning, match="LRDiv loads nothing"):
        assert exported(model).keys() == {".0", ".1"}


@pytest.mark.parametrize("layer", [mx.GELU(), mx.LayerNorm(4), mx.Conv1d(1, 1, 3)], ids=repr)
def test_a_layer_that_the_crate_lacks_is_refused_by_name(layer, exported):
    model = (mx.Input(1, 4) >> mx.Tanh() >> layer).build(backend="numpy")
    with pytest.raises(mx.ConfigError, match=rf"no layer like {type(layer).__name__}.*layer 1"):
        exported(model)
