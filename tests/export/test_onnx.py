import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import minidx as mx
from minidx.shapes.nested import leaves, nested_as
from tests.export.cases import (
    CASES,
    STREAMS,
    assert_same_outputs,
    formula,
    model_and_rows,
    table_model,
)
from tests.export.compiling import exported_names
from tests.layer_table import rows_at


@pytest.fixture
def exported(tmp_path):
    def export(model, **options):
        mx.export_onnx(model, tmp_path / "net.onnx", **options)
        onnx.checker.check_model(tmp_path / "net.onnx", full_check=True)
        return onnx.load(tmp_path / "net.onnx")

    return export


def run(proto, x, shape=()):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    feeds = dict(zip(exported_names("input", len(leaves(x))), leaves(x), strict=True))
    return nested_as(shape, session.run(exported_names("output", len(proto.graph.output)), feeds))


@pytest.mark.parametrize("name", CASES)
def test_onnxruntime_and_from_onnx_give_the_models_outputs(name, exported, tmp_path):
    model, x = model_and_rows(CASES[name])
    proto = exported(model)
    for rows in (x, rows_at(x, slice(1))):
        assert_same_outputs(run(proto, rows, model.output_shape), model(rows))
    assert "Einsum" not in {node.op_type for node in proto.graph.node}
    back = mx.from_onnx(tmp_path / "net.onnx", backend="numpy")
    found = leaves(back(nested_as(back.input_shape, leaves(x))))
    assert_same_outputs(nested_as(model.output_shape, found), model(x))


@pytest.mark.parametrize(
    ("net", "operators"),
    [
        (mx.Conv2d(4, 4, 3, groups=4) >> mx.BatchNorm(4) >> mx.ReLU6(), "Conv Clip"),
        (mx.Conv2d(4, 6, 3, 2, 1, groups=2, bias=False) >> mx.BatchNorm(6), "Conv"),
        (mx.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), "ConvTranspose"),
        (mx.ConvTranspose2d(4, 2, 2, 2, bias=False) >> mx.BatchNorm(2), "ConvTranspose"),
        (mx.BatchNorm(4) >> mx.PReLU(4) >> mx.SELU(), "BatchNormalization PRelu Selu"),
        (mx.LayerNorm(6), "LayerNormalization"),
        (mx.Conv2d(4, 2, 3, 1, (1, 2), padding_mode="reflect"), "Pad Pad Conv"),
    ],
    ids=repr,
)
def test_a_layer_is_its_own_operator_with_batch_norm_folded(net, operators, exported):
    model, x = model_and_rows(mx.Input(4, 5, 6) >> net)
    proto = exported(model)
    assert [node.op_type for node in proto.graph.node] == operators.split()
    assert_same_outputs(run(proto, x), model(x))


def test_attention_takes_an_empty_batch(exported):
    model, x = model_and_rows(mx.Input(5, 8) >> mx.MultiheadAttention(8, 2))
    assert run(exported(model), x[:0]).shape == (0, 5, 8)


@pytest.mark.parametrize("name", ["Conv1d", "LSTM", "LayerNorm", "MaxPool2d", "ELU", "attention"])
def test_float64(name, exported):
    model, x = model_and_rows(CASES[name], dtype="float64")
    found = run(exported(model, dtype="float64"), x.astype(float))
    np.testing.assert_allclose(found, model(x), rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_takes_and_gives_its_state(name, exported):
    model, x = model_and_rows(STREAMS[name], 3)
    session = onnxruntime.InferenceSession(exported(model, stream=True).SerializeToString())
    first, *states = session.get_inputs()
    state = {each.name: np.zeros((3, *each.shape[1:]), np.float32) for each in states}
    (axis,) = (a for a, n in enumerate(first.shape) if a and n != x.shape[a])
    outputs = []
    for hop in np.split(x, x.shape[axis] // first.shape[axis], axis):
        y, *after = session.run(["output", *(f"next_{n}" for n in state)], {"input": hop, **state})
        state = dict(zip(state, after, strict=True))
        outputs.append(y)
    (axis,) = (a for a, n in enumerate(y.shape) if n != model(x).shape[a])
    assert_same_outputs(np.concatenate(outputs, axis), model(x))


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("Dense", "Gemm"),
        ("Linear on a leading axis", "MatMul Add"),
        ("Conv1d", "Conv Conv"),
        ("Conv2d without bias", "Conv"),
        ("MaxPool1d", "Conv MaxPool"),
        ("MaxPool2d", "Conv MaxPool"),
        ("AvgPool2d", "Conv AveragePool"),
        ("GlobalAvgPool", "Conv GlobalAveragePool Flatten"),
        ("ReLU", "Gemm Relu"),
        ("LeakyReLU", "Gemm LeakyRelu"),
        ("ELU", "Gemm Elu"),
        ("Softplus", "Gemm Softplus"),
        ("SCReLU", "Gemm Clip Mul"),
        ("Softmax", "Gemm Softmax"),
        ("BatchNorm", "Gemm"),
        ("Dropout", "Gemm"),
        ("Frozen", "Gemm Gemm Gemm"),
        ("SparseLinear", "Gather ReduceSum Add"),
    ],
)
def test_uses_the_standard_operators(name, operators, exported):
    graph = exported(model_and_rows(CASES[name])[0]).graph
    assert [node.op_type for node in graph.node] == operators.split()


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_a_recurrent_layer_is_its_own_operator(name, exported):
    operators = {node.op_type for node in exported(model_and_rows(CASES[name])[0]).graph.node}
    assert name in operators
    assert "Scan" not in operators


def test_weights_keep_their_names(exported):
    model = (mx.Linear(3, 4) >> mx.ReLU() >> mx.Dense(4, 2)).build(backend="numpy")
    arrays = {a.name: onnx.numpy_helper.to_array(a) for a in exported(model).graph.initializer}
    np.testing.assert_equal(arrays, model.state_dict())


@pytest.mark.parametrize("rows", [1, 2, 9])
def test_declared_and_real_shapes_agree_with_two_outputs(rows, exported):
    model, x = model_and_rows(mx.Linear(3, 2) >> mx.Unstandardize(2), rows)
    proto = exported(model)
    declared = [
        [axis.dim_param or axis.dim_value for axis in end.type.tensor_type.shape.dim]
        for end in (*proto.graph.input, *proto.graph.output)
    ]
    assert declared == [["batch", 3], ["batch", 2]]
    assert run(proto, x).shape == (rows, 2)


@pytest.mark.parametrize("layer", [mx.Softplus(), mx.Sigmoid(), mx.ELU(), mx.Softmax()], ids=repr)
def test_large_inputs(layer, exported):
    model = (mx.Input(6) >> layer).build(backend="numpy")
    x = np.array([[-200, 88, 89, 100, 3000, 0]], np.float32)
    assert_same_outputs(run(exported(model), x), model(x))


def test_extreme_constants_round_trip(exported):
    model, x = model_and_rows(formula("extreme constants"))
    assert run(exported(model), x).tobytes() == model(x).tobytes()


def test_a_float64_model_and_a_part_export_as_float32(exported):
    model, x = model_and_rows(CASES["Sequential"], dtype="float64")
    assert_same_outputs(run(exported(model.part(0)), x), model.part(0)(x))


def test_a_table_model_names_its_inputs_and_labels(exported):
    found = {p.key: json.loads(p.value) for p in exported(table_model()).metadata_props}
    assert found["inputs"][2] == "1 if island is Dream, else 0"
    assert found["outputs"] == ["Adelie", "Gentoo"]


def test_without_the_package_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(mx.MinidxError, match=r"'onnx' extra.*\[onnx\] after the name of the wheel"):
        mx.export_onnx(table_model(), tmp_path / "net.onnx")
