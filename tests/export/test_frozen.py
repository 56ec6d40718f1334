"""What every export of the graph refuses, before it writes anything."""

import numpy as np
import pytest

import minidx as mx
from tests.export.cases import ACROSS_THE_BATCH, Formula


@pytest.fixture(params=["export_c", "export_onnx"])
def export(request, tmp_path):
    path = tmp_path / "net"
    path.write_text("as before")
    yield lambda model, name="net": getattr(mx, request.param)(model, tmp_path / name)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["as before"]


@pytest.mark.parametrize(("name", "op"), ACROSS_THE_BATCH.items())
def test_an_op_across_the_batch_is_refused_by_name(name, op, export):
    net = mx.Input(4, 6) >> mx.Tanh() >> mx.Sequential(Formula(name)) >> mx.ReLU()
    with pytest.raises(mx.ConfigError, match=rf"layer 1\.0, Formula.*ops\.{op}"):
        export(net.build(backend="numpy"))


def test_unset_statistics(export):
    with pytest.raises(mx.ConfigError, match="not set yet"):
        export(mx.Standardize(3).build(backend="numpy"))


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (1e300, "too large for float32")])
def test_weights_that_float32_lacks(value, cause, export):
    model = mx.Linear(2, 1).build(dtype="float64", backend="numpy")
    model.params.assign(np.array([1, 2, value]))
    with pytest.raises(mx.DataError, match=f"'bias'.*{cause}"):
        export(model)


def test_a_net_is_not_a_model(export):
    with pytest.raises(mx.ConfigError, match=r"not a Linear; net\.build"):
        export(mx.Linear(2, 1))


def test_a_missing_folder(export):
    with pytest.raises(mx.CheckpointError, match=r"can't write .*nowhere"):
        export(mx.Linear(2, 1).build(backend="numpy"), "nowhere/net")
