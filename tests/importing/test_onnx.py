"""Small graphs in ONNX's text form, against onnxruntime, and files that are at fault."""

import json
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from typer.testing import CliRunner

import minidx as mx
from minidx.cli.commands import app
from minidx.models import file
from minidx.shapes.nested import leaves
from tests.export.compiling import Program

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(0, 0.5, shape).astype(np.float32)


@pytest.fixture
def saved(tmp_path):
    def save(text, opset=17, **weights):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {text}')
        model.graph.initializer.extend(map(numpy_helper.from_array, weights.values(), weights))
        onnx.save(model, tmp_path / "net.onnx")
        return tmp_path / "net.onnx"

    return save


def assert_agrees(path, *inputs, **options):
    """Each row is a batch of one to onnxruntime."""
    plain = onnxruntime.SessionOptions()  # its fused integer products saturate on some processors
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model, session = mx.from_onnx(path, **options), onnxruntime.InferenceSession(path, plain)
    found = leaves(model(inputs if inputs[1:] else inputs[0]))
    for k in range(len(inputs[0])):
        ports = zip(session.get_inputs(), model.net.inputs, inputs, strict=True)
        feeds = {x.name: a[k : k + 1] if port.drops_axis else a[k] for x, port, a in ports}
        for y, wanted in zip(found, session.run(None, feeds), strict=True):
            np.testing.assert_allclose(y[k].ravel(), wanted.ravel(), rtol=1e-4, atol=1e-5)
    return model


CONV_NET = """(float[N, 2, 6] x) => (float[N, 3] y) {
    a = Conv <pads = [1, 1]> (x, filters)
    b = BatchNormalization <momentum = 0.8> (a, gain, shift, mean, var)
    c = Relu(b)
    shape = Constant <value_ints = [1, -1]> ()
    d = Reshape(c, shape)
    y = Gemm <transB = 1> (d, matrix, bias)
}"""


@pytest.fixture
def conv_net(saved):
    vectors = {name: abs(normal(4)) + 0.5 for name in ("gain", "shift", "mean", "var")}
    return saved(CONV_NET, filters=normal(4, 2, 3), **vectors, matrix=normal(3, 24), bias=normal(3))


def test_weights_are_parameters_and_running_values_are_statistics(conv_net):
    model = assert_agrees(conv_net, x := normal(8, 2, 6))
    before = model.state_dict()
    assert list(before) == ["filters", "gain", "shift", "mean", "var", "matrix", "bias"]
    classes = [kind.name for _, _, kind in model.params.leaves()]
    assert classes == ["CONNECTIVE", "OTHER", "BIAS", "CONNECTIVE", "BIAS"]
    mx.Trainer(model, mx.MSE(), mx.SGD(0.1)).step(x, normal(8, 3))
    assert all((array != before[name]).any() for name, array in model.state_dict().items())
    assert model.intermediates(x)["c"].shape == (8, 1, 4, 6)


def test_it_saves_pickles_compiles_and_exports(conv_net, tmp_path):
    model, x = mx.from_onnx(conv_net), normal(5, 2, 6)
    model.save(path := tmp_path / "net.safetensors")
    for other in (mx.load(path, model.net), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(other(x), model(x))
        np.testing.assert_array_equal(other.net.build()(x), model(x))
    np.testing.assert_allclose(mx.compile(lambda x: model(x) * 2)(x), model(x) * 2, atol=1e-6)
    mx.export_c(model, tmp_path / "net.h")
    np.testing.assert_allclose(
        Program(tmp_path, {"net": model}).build()("net", x), model(x), atol=1e-5
    )
    mx.export_onnx(model, tmp_path / "again.onnx")
    assert onnx.load(tmp_path / "again.onnx").graph.node[0].op_type == "Conv"
    np.testing.assert_allclose(assert_agrees(tmp_path / "again.onnx", x)(x), model(x), atol=1e-5)
    code = f"import sys; sys.modules['onnx'] = None; import minidx; minidx.load({str(path)!r})"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_frozen_net_keeps_its_weights_under_a_new_head(conv_net):
    body, x = mx.from_onnx(conv_net), normal(8, 2, 6)
    model = (mx.Frozen(body.net) >> mx.Linear(3, 1)).build()
    mx.Trainer(model, mx.MSE(), mx.Adam()).fit(x, normal(8, 1), epochs=2)
    np.testing.assert_allclose(model.part(0)(x), body(x), atol=1e-6)
    with pytest.raises(mx.ShapeError, match=r"takes shape \(2, 6\)"):
        mx.Linear(2, 3) >> body.net
    with pytest.raises(mx.ConfigError, match="holds no weights"):
        mx.from_json(mx.to_json(body.net)).build()


def test_the_commands_take_an_onnx_file(conv_net, tmp_path):
    assert "OnnxGraph" in CliRunner().invoke(app, ["check", str(conv_net)]).output
    assert "mx.from_onnx(" in CliRunner().invoke(app, ["check", "--python", str(conv_net)]).output
    CliRunner().invoke(app, ["export", str(conv_net), "-o", str(tmp_path / "net.h")])
    assert "net_forward" in (tmp_path / "net.h").read_text()
    with pytest.raises(mx.CheckpointError, match="from_onnx"):
        mx.load(conv_net)


def test_sizes_constants_and_which_axes_are_dropped(saved):
    path = saved("""(float[N, T] x, float[2, N, 3] s, int64 k) => (float[N] y, float[2, N, 3] z) {
        y = Gather <axis = 1> (x, k)
        z = Neg(s)
    }""")
    model = mx.from_onnx(path, sizes={"T": 5}, constants={"k": -2})
    assert (model.input_shape, model.output_shape) == (((5,), (2, 1, 3)), ((), (2, 1, 3)))
    np.testing.assert_array_equal(model((x := normal(4, 5), normal(4, 2, 1, 3)))[0], x[:, 3])
    assert mx.from_onnx(path, sizes={"T": 5, "N": 1}).output_shape == ((1,), (2, 1, 3))
    for options, words in [
        ({}, 'sizes={"T": ...}'),
        ({"sizes": {"t": 5}}, "are: 'N', 'T'"),
        ({"sizes": {"T": 0}}, "1 or more"),
        ({"sizes": {"T": 5}, "constants": {"K": 1}}, "are: 'x', 's', 'k'"),
        ({"sizes": {"T": 5}, "constants": {"k": 0.5}}, "int64"),
        ({"sizes": {"T": 5}, "constants": {"k": 5}}, "Gather .* out of range"),
        ({"sizes": {"T": 10**10}}, "limit"),
    ]:
        with pytest.raises(mx.MinidxError, match=words):
            mx.from_onnx(path, **options)


def test_indices_are_checked_and_integers_divide_as_integers(saved):
    text = """(int64[N, 3] k) => (float[N, 3, 2] y, int64[N, 3] half) {
        y = Gather(table, k)
        two = Constant <value_int = 2> ()
        half = Div(k, two)
    }"""
    model = assert_agrees(saved(text, table=normal(20, 2)), np.array([[0, 19, -3], [-20, 7, 7]]))
    with pytest.raises(mx.DataError, match="20"):
        model(np.array([[0, 20, 1]]))


KERAS_LOOP = """(float[1, 40, 3] x) => (float[1, 2] last, float[40, 1, 2] all) {
    most = Constant <value_int = 1000> ()
    yes = Constant <value = bool {1}> ()
    zero = Constant <value_int = 0> ()
    h0 = Constant <value = float[1, 2] {0, 0}> ()
    count, last, all = Loop (most, yes, zero, h0) <body = step
        (int64 i, bool go, int64 t, float[1, 2] h)
        => (bool again, int64 later, float[1, 2] new, float[1, 2] out) {
        own = Gather <axis = 1> (x, t)
        a = MatMul(own, w)
        b = Add(a, h)
        new = Tanh(b)
        out = Identity(new)
        one = Constant <value_int = 1> ()
        end = Constant <value_int = 40> ()
        later = Add(t, one)
        again = Less(later, end)
    }>
}"""


def test_a_loop_with_a_counter_stays_a_loop(saved):
    model = assert_agrees(saved(KERAS_LOOP, w=normal(3, 2)), normal(3, 40, 3))
    mx.export_onnx(model, path := saved(KERAS_LOOP))
    assert "Scan" in {node.op_type for node in onnx.load(path).graph.node}


def test_a_loop_of_no_steps_keeps_the_types_of_its_states(saved):
    text = """(float[N, 3] x) => (float[N, 3] y) {
        none = Constant <value_int = 0> ()
        yes = Constant <value = bool {1}> ()
        fixed = Constant <value_float = 2.5> ()
        a, b = Loop (none, yes, x, fixed) <body = step
            (int64 i, bool go, float[A, 3] h, float k) => (bool again, float[A, 3] h2, float k2) {
            again = Identity(go)
            h2 = Sin(h)
            k2 = Sin(k)
        }>
        y = Div(a, b)
    }"""
    assert_agrees(saved(text), normal(4, 3))


def test_a_loop_of_no_steps_has_nothing_to_stack(saved):
    text = """(float[N, 3] x) => (float[0, N, 3] y) {
        none = Constant <value_int = 0> ()
        yes = Constant <value = bool {1}> ()
        y = Loop (none, yes) <body = step (int64 i, bool go) => (bool again, float[A, 3] h) {
            again = Identity(go)
            h = Sin(x)
        }>
    }"""
    with pytest.raises(mx.MinidxError, match=r"Loop.*runs no step"):
        mx.from_onnx(saved(text))


def test_a_loop_whose_shapes_grow_and_a_branch_on_the_data(saved):
    text = """(float[N, 2] x) => (float[N, K] y) {
        six = Constant <value_int = 6> ()
        yes = Constant <value = bool {1}> ()
        wide = Loop (six, yes, x) <body = step
            (int64 i, bool go, float[A, B] h) => (bool again, float[A, C] new) {
            again = Identity(go)
            new = Concat <axis = 1> (h, x)
        }>
        total = ReduceSum <keepdims = 0> (x)
        zero = Constant <value_float = 0.0> ()
        positive = Greater(total, zero)
        y = If (positive) <then_branch = a () => (float[A, B] r) { r = Sin(wide) },
                           else_branch = b () => (float[A, B] r) { r = Exp(wide) }>
    }"""
    assert assert_agrees(saved(text), normal(6, 2)).output_shape == (14,)


@pytest.mark.parametrize(("name", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_options(name, gates, saved):
    activations = {"RNN": ["Relu"], "GRU": ["HardSigmoid", "Tanh"]}.get(
        name, ["Sigmoid", "Softsign", "Tanh"]
    )
    numbers = "activation_alpha = [0.3, 0.1], activation_beta = [0.4, 0.6]," * (name == "GRU")
    text = f"""(float[5, 2, 3] x, int32[2] n) => (float[5, 2, 2, 4] y, float[2, 2, 4] h) {{
        y, h = {name} <hidden_size = 4, direction = "bidirectional", {numbers}
            activations = {json.dumps(activations * 2)}> (x, w, r, b, n)
    }}"""
    path = saved(text, w=normal(2, 4 * gates, 3), r=normal(2, 4 * gates, 4), b=normal(2, 8 * gates))
    assert_agrees(path, normal(2, 5, 2, 3), np.array([[5, 2], [1, 4]], np.int32))


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (9, "y = Softmax(x)"),
        (12, "y = LogSoftmax <axis = 2> (x)"),
        (9, "y = Clip <min = -0.2> (x)"),
        (9, "y = Slice <starts = [1], ends = [9223372036854775807], axes = [3]> (x)"),
        (9, "y = Pad <pads = [0, 0, 1, -1, 0, 0, 2, 0], value = 2.0> (x)"),
        (7, 'y = Upsample <scales = [1.0, 1.0, 2.0, 1.5], mode = "linear"> (x)'),
        (10, "s = Constant <value = float[4] {1, 1, 0.6, 2.5}> () y = Resize(x, s)"),
        (
            10,
            "y = AveragePool <kernel_shape = [3, 2],"
            "strides = [2, 3], pads = [1, 0, 0, 1], ceil_mode = 1> (x)",
        ),
        (11, "a = Unsqueeze <axes = [-1, 1]> (x) y = ReduceSum <axes = [2, -2]> (a)"),
    ],
)
def test_older_opsets(opset, nodes, saved):
    assert_agrees(
        saved(f"(float[N, 2, 5, 4] x) => (float[] y) {{ {nodes} }}", opset), normal(2, 2, 5, 4)
    )


def test_a_quantized_file_computes_what_it_says_and_still_learns(saved):
    text = """(float[N, 6] x) => (float[N, 3] y) {
        q = QuantizeLinear(x, step, zero)
        a = DequantizeLinear(q, step, zero)
        w = DequantizeLinear <axis = 1> (whole, steps)
        b = MatMul(a, w)
        r = QuantizeLinear(b, step, zero)
        y = DequantizeLinear(r, step, zero)
    }"""
    whole = rng.integers(-127, 128, (6, 3)).astype(np.int8)
    arrays = {"step": np.array(0.01, np.float32), "zero": np.array(100, np.uint8)}
    path = saved(text, whole=whole, steps=abs(normal(3)) / 100, **arrays)
    model = assert_agrees(path, x := normal(20, 6) * 2)
    assert list(model.state_dict()) == ["w"]
    assert model.loss_and_grads(x, normal(20, 3), mx.MSE())[1].norm() > 0


def test_one_error_lists_all_that_is_unsupported(saved):
    text = """(float[N, 4] x) => (float[N, 4] y) {
        a = NonZero(x)
        b = com.example.Fancy(a)
        c = Cast <to = 10> (b)
        d = Relu <slope = 1> (c)
        e, y = MaxPool <kernel_shape = [1]> (d)
    }"""
    with pytest.raises(mx.ConfigError) as caught:
        mx.from_onnx(saved(text))
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == [
        "Cast with to=10",
        "NonZero",
        "Relu with the attribute slope",
        "com.example.Fancy",
        "output 2 of MaxPool",
    ]


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("a = Add(x, y) y = Relu(a)", "cycle"),
        ("y = Add(x, nothing)", "'nothing', which nothing defines"),
        ("y = Relu(x, x)", "in the Relu that gives 'y'"),
        ("y = Transpose <perm = [0, 0]> (x)", "in the Transpose"),
        ("s = Constant <value_ints = [1000000, 1000000, 4]> () y = Expand(x, s)", "limit"),
        (
            "a = Constant <value_float = 0.0> () b = Constant <value_float = 1e12> () "
            "c = Constant <value_float = 1.0> () y = Range(a, b, c)",
            "fixed array",
        ),
        ("s = Cast <to = 7> (x) y = Reshape(x, s)", "depends on the data"),
    ],
)
def test_a_graph_at_fault(nodes, words, saved):
    with pytest.raises(mx.ConfigError, match=words):
        mx.from_onnx(saved(f"(float[N, 4] x) => (float[] y) {{ {nodes} }}"))


def test_a_file_at_fault(conv_net, tmp_path):
    whole = conv_net.read_bytes()
    for content in [b"", b"a,b\n1,2\n", *(whole[:end] for end in range(1, len(whole), 7))]:
        conv_net.write_bytes(content)
        with pytest.raises(mx.CheckpointError, match="truncated, or is not an ONNX"):
            mx.from_onnx(conv_net)
    with pytest.raises(mx.CheckpointError, match="can't read"):
        mx.from_onnx(tmp_path / "missing.onnx")


def test_damaged_bytes_give_a_model_or_an_error_of_ours(conv_net):
    whole, refused = conv_net.read_bytes(), 0
    for place, byte in np.random.default_rng(1).integers([len(whole), 256], size=(300, 2)):
        conv_net.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
        try:
            mx.from_onnx(conv_net, backend="numpy")
        except mx.MinidxError:
            refused += 1
    assert 30 < refused < 270


def test_a_small_file_takes_little_memory(conv_net):
    tracemalloc.start()
    try:
        mx.from_onnx(conv_net, backend="numpy")
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_weights_in_another_file_must_be_there_and_in_the_folder(conv_net, tmp_path):
    x, proto = normal(2, 2, 6), onnx.load(conv_net)
    expected, path = mx.from_onnx(conv_net)(x), tmp_path / "inner" / "net.onnx"
    path.parent.mkdir()
    onnx.save(proto, path, save_as_external_data=True, location="w.bin", size_threshold=64)
    np.testing.assert_array_equal(mx.from_onnx(path)(x), expected)
    (path.parent / "w.bin").rename(tmp_path / "w.bin")
    for location in ("w.bin", "../w.bin", str(tmp_path / "w.bin")):
        for entry in (e for w in proto.graph.initializer for e in w.external_data):
            entry.value = location if entry.key == "location" else entry.value
        path.write_bytes(proto.SerializeToString())
        with pytest.raises(
            mx.CheckpointError, match=r"can't read the weight 'filters'.* from .*w.bin"
        ):
            mx.from_onnx(path)


def test_the_graph_in_a_model_file_is_checked_as_data(conv_net, tmp_path):
    mx.from_onnx(conv_net).save(path := tmp_path / "net.safetensors")
    contents = file.read(path)
    for old, new, words in [
        ('"Relu"', '"__import__"', "doesn't support"),
        ('"inputs": ["b"]', '"inputs": ["y"]', "cycle"),
        ('"shape": [4, 2, 3]', '"shape": [4000000, 2000, 3]', "fit|limit|in the Conv"),
    ]:
        net = contents.sections["net"].replace(old, new)
        file.write(path, file.Contents(contents.arrays, {**contents.sections, "net": net}))
        with pytest.raises(mx.CheckpointError, match=words):
            mx.load(path)
