"""Files as PyTorch writes them. checks/test_torch_files.py uses PyTorch itself."""

import json
import pickle

import numpy as np
import pytest
from safetensors.numpy import save_file

import minidx as mx
from tests.layer_table import ready_model

NET = mx.Linear(3, 4) >> mx.BatchNorm(4) >> mx.ReLU() >> mx.Dense(4, 2)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_takes_weights_and_statistics(dtype, tmp_path):
    state = {n: a.astype(dtype) for n, a in ready_model(NET, backend="numpy").state_dict().items()}
    save_file({**state, "1.num_batches_tracked": np.array(7)}, tmp_path / "torch")
    model = NET.build(seed=5, backend="numpy")
    mx.import_torch(model, tmp_path / "torch")
    np.testing.assert_equal(model.state_dict(), state)


def test_bfloat16(tmp_path):
    header = json.dumps({"bias": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    (tmp_path / "torch").write_bytes(len(header).to_bytes(8, "little") + header + b"\xc0\x3f\0\xc0")
    model = mx.Bias(2).build(backend="numpy")
    mx.import_torch(model, tmp_path / "torch")
    assert list(model.params.iter()) == [1.5, -2]


def test_a_mismatch_lists_every_fault_and_changes_nothing(tmp_path):
    state = ready_model(NET, backend="numpy").state_dict()
    state["4.weight"], state["0.weight"] = state.pop("3.weight"), np.zeros((4, 5))
    save_file(state, tmp_path / "torch")
    model = NET.build(seed=5, backend="numpy")
    before = model.state_dict()
    with pytest.raises(mx.CheckpointError) as error:
        mx.import_torch(model, tmp_path / "torch")
    assert "'3.weight' (2, 4) is missing" in str(error.value)
    assert "'4.weight' (2, 4) is not in the net" in str(error.value)
    assert "'0.weight' has shape (4, 5), but the net needs (4, 3)" in str(error.value)
    np.testing.assert_equal(model.state_dict(), before)


def test_other_files(tmp_path):
    model = mx.Bias(2).build(backend="numpy")
    (tmp_path / "pickle").write_bytes(pickle.dumps({"bias": [1, 2]}))
    save_file({"bias": np.zeros(2, np.int8)}, tmp_path / "quantised")
    for name, cause in [("pickle", "save_file"), ("quantised", "I8"), ("absent", "can't read")]:
        with pytest.raises(mx.CheckpointError, match=cause):
            mx.import_torch(model, tmp_path / name)
