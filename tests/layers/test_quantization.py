"""`FakeQuantize`, and the file of integers that it prepares a net for."""

import struct

import numpy as np
import pytest

import minidx as mx
from tests.layer_table import rows_for

NET = mx.Input(2, 3) >> mx.SparseLinear(7, 4, 3) >> mx.SCReLU() >> mx.Flatten() >> mx.Linear(8, 2)


@pytest.mark.parametrize("net", [NET, mx.Input(2) >> mx.Embedding(5, 3, sparse=True)])
def test_it_is_the_net_with_rounded_weights_and_their_gradients(net, backend):
    model, twin = (
        n.build(dtype="float64", backend=backend) for n in (mx.FakeQuantize(net, 8), net)
    )
    unrounded = model.params.to_vector()
    twin.params.assign(rounded := np.rint(unrounded * 8) / 8)
    x, y = rows_for(model, 9)
    np.testing.assert_allclose(model(x), twin(x), rtol=1e-12)
    for each in (model, twin):
        mx.Trainer(each, mx.MSE(), mx.SGD(0.1)).step(x, y)
    moved = twin.params.to_vector() - rounded
    np.testing.assert_allclose(model.params.to_vector() - unrounded, moved, atol=1e-14)
    assert moved.any()


@pytest.mark.parametrize(("dtype", "code"), [("int8", "b"), ("int16", "h"), ("int32", "i")])
def test_the_raw_file(dtype, code, tmp_path):
    model = (mx.Linear(2, 3) >> mx.Dense(3, 2)).build(backend="numpy")
    weight = [[0.1, -0.2], [0.3, 0.4], [0.54, 0.56]]
    model.load_state_dict(
        {"0.weight": weight, "0.bias": [1, 2, -3], "1.weight": np.transpose(weight)}
    )
    scales = {"1.weight": 100, "0.weight": 10, "0.bias": 2}
    mx.export_raw(model, tmp_path / "net.bin", scales, dtype=dtype, row_major=["1.weight"])
    numbers = [10, 30, 54, -20, 40, 56, 1, 3, 5, -2, 4, 6, 2, 4, -6]
    assert (tmp_path / "net.bin").read_bytes() == struct.pack(f"<15{code}", *numbers).ljust(
        64, b"\0"
    )


@pytest.mark.parametrize(
    ("scales", "options", "message"),
    [
        ({"0.weight": 255, "0.bias": 128}, {"dtype": "int8"}, r"0.bias\[1\] is 1, which times 128"),
        ({"3.bias": 1}, {}, r"3.bias\[0\] is nan"),
        ({"0.wieght": 1}, {}, "did you mean '0.weight'"),
        ({"0.weight": -1}, {}, "the scale of '0.weight'"),
        ([255, 64], {}, "scales must be a dict"),
        ({"0.weight": 1}, {"dtype": "float32"}, "dtype must be"),
        ({"0.weight": 1}, {"row_major": ["3.weight"]}, "not in scales"),
    ],
)
def test_a_refusal_leaves_the_old_file(scales, options, message, tmp_path):
    model, path = NET.build(backend="numpy"), tmp_path / "net.bin"
    model.params[0][1].inner.array[:], model.params[3][1].inner.array[0] = [-1, 1, 0, 0], np.nan
    path.write_bytes(b"old")
    with pytest.raises(mx.MinidxError, match=message):
        mx.export_raw(model, path, scales, **options)
    assert path.read_bytes() == b"old"


def test_a_bfloat16_model_exports_the_integers_that_it_uses(tmp_path):
    model = mx.FakeQuantize(mx.Dense(30, 30), 255).build(dtype="bfloat16", backend="numpy")
    mx.export_raw(model, tmp_path / "raw", {"weight": 255})
    used = np.rint(model(np.eye(30)) * 255).ravel()
    np.testing.assert_array_equal(np.fromfile(tmp_path / "raw", "<i2")[:900], used)
