import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import minidx as mx
from minidx.shapes.nested import leaves, nested_as
from tests.export.cases import CASES, assert_same_outputs, formula, model_and_rows, table_model
from tests.export.compiling import exported_names
from tests.layer_table import rows_at


@pytest.fixture
def exported(tmp_path):
    def export(model):
        mx.export_onnx(model, tmp_path / "net.onnx")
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
def test_onnxruntime_gives_the_models_outputs(name, exported):
    model, x = model_and_rows(CASES[name])
    proto = exported(model)
    for rows in (x, rows_at(x, slice(1))):
        assert_same_outputs(run(proto, rows, model.output_shape), model(rows))


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("Dense", "Gemm"),
        ("Linear on a leading axis", "Transpose MatMul Add"),
        ("Conv1d", "Conv Conv"),
        ("Conv2d without bias", "Conv"),
        ("MaxPool1d", "Conv MaxPool"),
        ("MaxPool2d", "Conv MaxPool"),
        ("AvgPool2d", "Conv AveragePool"),
        ("GlobalAvgPool", "Conv ReduceMean"),
        ("ReLU", "Gemm Relu"),
        ("LeakyReLU", "Gemm LeakyRelu"),
        ("ELU", "Gemm Elu"),
        ("Softplus", "Gemm Softplus"),
        ("SCReLU", "Gemm Clip Mul"),
        ("Softmax", "Gemm Div Softmax"),
        ("BatchNorm", "Gemm Sub Mul Add"),
        ("Dropout", "Gemm"),
        ("Frozen", "Gemm Gemm Sub Mul Add Gemm"),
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
