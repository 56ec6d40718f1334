import re
import subprocess

import numpy as np
import pytest

import minidx as mx
from minidx.shapes.nested import leaves
from tests.export.cases import CASES, model_and_rows
from tests.export.compiling import CORTEX_M0, SANITIZED, Program, compile_c
from tests.export.integer_nets import raw_program
from tests.layer_table import flat

NETS = {
    **{
        name: CASES[name]
        for name in (
            *("Linear on a leading axis", "Dense", "Softmax", "LayerNorm", "SwiGLU", "Residual"),
            *("Standardize", "Unstandardize", "Concat", "Frozen", "two sparse slices"),
            *("tied weights", "Conv2d in groups", "ConvTranspose1d", "LSTM", "recurrent state"),
            *("Embedding", "MultiheadAttention", "Select", "Conv1d, circular", "Join"),
        )
    },
    "one wide": mx.Linear(1, 4) >> mx.Tanh() >> mx.Linear(4, 1) >> mx.Linear(1, 1),
    "nnue": mx.Input(2, 5)
    >> mx.SparseLinear(30, 8, 5)
    >> mx.SCReLU()
    >> mx.Flatten()
    >> mx.Linear(16, 1)
    >> mx.Sigmoid(),
}
CHOICES = [(name, integers) for name in NETS for integers in ("int8", "int16")]


@pytest.fixture(scope="module")
def all_nets(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("all_nets"), {}
    for number, (name, integers) in enumerate(CHOICES):
        model, x = model_and_rows(NETS[name], 200)
        path = folder / f"net{number}_{integers}.h"
        report = mx.export_c(model, path, f"net{number}", integers=integers, calibration=x)
        cases[name, integers] = (path.stem, model, x, report)
    models = {prefix: model for prefix, model, *_ in cases.values()}
    return cases, Program(folder, models).build(*SANITIZED)


@pytest.fixture
def compiled(tmp_path):
    def build(model, x, integers="int8"):
        path = tmp_path / f"net_{integers}.h"
        report = mx.export_c(model, path, integers=integers, calibration=x)
        program = Program(tmp_path, {path.stem: model}).build(*SANITIZED)
        return report, lambda rows: program(path.stem, rows)

    return build


@pytest.mark.parametrize(("name", "integers"), CHOICES)
def test_the_error_is_small_and_as_reported(name, integers, all_nets):
    cases, program = all_nets
    prefix, model, x, report = cases[name, integers]
    found, expected = flat(program(prefix, x)), flat(model(x))
    error, peak = np.abs(found - expected).astype(float), float(np.abs(expected).max())
    assert error.max() < {"int8": 0.03, "int16": 0.001}[integers] * peak
    assert report.function == f"{prefix}_forward"
    assert report.max_error == pytest.approx(error.max(), abs=1e-4 * peak)
    assert report.rms_error == pytest.approx(np.sqrt(np.mean(error**2)), rel=0.05)
    found, expected = leaves(program(prefix, x))[0], leaves(model(x))[0]
    same = np.mean(found.argmax(-1) == expected.argmax(-1)) if found.shape[-1] > 1 else None
    assert report.same_argmax == pytest.approx(same)


@pytest.mark.parametrize(("compiler", "flags"), [("g++", []), ("arm-none-eabi-gcc", CORTEX_M0)])
def test_no_warnings_elsewhere(compiler, flags, all_nets):
    compile_c(compiler, all_nets[1].source, "-fsyntax-only", *flags)


@pytest.mark.parametrize("integers", ["int8", "int16"])
def test_no_input_overflows(integers, compiled):
    """Equal weights and saturated inputs give the very sum that the report states."""
    model = mx.Dense(600, 1).build(backend="numpy")
    model.params.assign(np.ones(600))
    report, run = compiled(model, np.outer([-1, 1], np.ones(600)), integers)
    worst = 600 * 32768 * np.iinfo(integers).max
    assert f"at most {worst:,}" in report.limits[0] and "of int64" in report.limits[0]
    assert "saturate 4 to 4 from their centers" in report.limits[0]
    x = np.outer([3.9, 1e38, -np.inf, np.nan], np.ones(600))
    np.testing.assert_allclose(run(x)[:, 0], 600 * np.array([3.9, 4, -4, -4]), rtol=1e-4)


def test_a_sparse_sum_that_is_too_large_for_32_bits(compiled):
    model = mx.SparseLinear(2, 1, 70_000).build(backend="numpy")
    report, run = compiled(model, x := np.repeat([[0], [1]], 70_000, axis=1), "int16")
    np.testing.assert_allclose(run(x), model.to(dtype="float64")(x), rtol=1e-3)
    assert "of int64" in report.limits[0]


@pytest.mark.parametrize("seed", range(12))
def test_the_raw_function_gives_the_references_bits_under_the_sanitizers(seed, tmp_path):
    source, given, expected, _ = raw_program(seed, tmp_path)
    main = (
        "fread(given, sizeof given, 1, stdin) ? call(), !fwrite(found, sizeof found, 1, stdout) : 1"
    )
    source.write_text(
        f"#include <stdio.h>\n{source.read_text()}int main(void) {{ return {main}; }}\n"
    )
    built, options = compile_c("gcc", source, *SANITIZED), {"ASAN_OPTIONS": "detect_leaks=0"}
    assert subprocess.check_output([built], input=given, env=options) == expected


class LogBands(mx.Layer[mx.AnyShape, mx.AnyShape, mx.Gradients]):
    is_learned: bool

    def forward(self, x, scope):
        bands = np.maximum(0, 1 - abs(np.arange(16)[:, None] - np.linspace(1, 14, 4)) / 3)
        learned = scope.parameter("bands", (16, 4), lambda *_: bands)
        return mx.ops.log(x @ (learned if self.is_learned else bands) + 1e-9)


@pytest.mark.parametrize("is_learned", [False, True])
def test_a_front_end_stays_in_float_and_is_named(is_learned, tmp_path):
    model = (mx.Input(16) >> LogBands(is_learned) >> mx.Linear(4, 3)).build(backend="numpy")
    rng = np.random.default_rng(0)
    x = rng.exponential(size=(200, 16)) * 10 ** rng.uniform(-6, 0, (200, 1))
    report = mx.export_c(
        model, tmp_path / "net.h", integers="int8", activations="int8", calibration=x
    )
    assert report.max_error < 0.02 * np.ptp(model(x))
    assert report.float_layers == (f"layer 0, {model.net.layers[0]!r}",)
    assert "#define NET_INT8_RAW_INPUT_SIZE 4" in (tmp_path / "net.h").read_text()


def test_one_wild_calibration_value_is_named_and_does_no_harm(compiled):
    model, x = model_and_rows(mx.Linear(8, 4), 300)
    wild = x.copy()
    wild[17, 2] = 99999
    with pytest.warns(UserWarning, match="leaves out row 17,"):
        _, run = compiled(model, wild)
    assert np.abs(run(x) - model(x)).max() < 0.02 * model(x).std()


def test_the_comment_above_a_product_names_its_layer(tmp_path):
    model, x = model_and_rows(
        mx.Linear(20, 16) >> mx.BatchNorm(16) >> mx.ReLU() >> mx.Linear(16, 12), 50
    )
    mx.export_c(model, tmp_path / "net.h", integers="int8", calibration=x)
    blocks = (tmp_path / "net.h").read_text().split("\n\n")
    for k in (0, 3):
        (loop,) = (text for text in blocks if f"&net_int8_{k}_weight_q[" in text)
        assert re.findall(r"/\* layer (\d+)", loop)[0] == str(k)


def test_columns_of_very_different_sizes_and_one_never_seen_to_move(compiled):
    rng = np.random.default_rng(0)
    spreads, means = np.array([1e-3, 1, 1e4, 1]), np.array([0, 2000, 0, 0])
    model = mx.Linear(4, 3).build(backend="numpy")
    model.params[0].array[...] /= spreads
    x = rng.normal(means, spreads, (400, 4))
    _, run = compiled(model, x[:200] * [1, 1, 1, 0])
    assert np.abs(run(x[200:]) - model(x[200:])).max() < 0.05


def test_a_layer_of_zeros(compiled):
    model, x = model_and_rows(mx.Linear(3, 4) >> mx.ReLU() >> mx.Linear(4, 2), 20)
    model.params[0].scale(0)
    report, run = compiled(model, x)
    np.testing.assert_allclose(run(x), model(x), atol=1e-6)
    assert report.max_error < 1e-6


def test_float_and_integer_forms_of_one_name_share_a_program(tmp_path):
    model, x = model_and_rows(CASES["ReLU"], 20)
    mx.export_c(model, tmp_path / "net.h")
    mx.export_c(model, tmp_path / "net_int16.h", integers="int16", calibration=x)
    program = Program(tmp_path, {"net": model, "net_int16": model}).build("-O2")
    np.testing.assert_allclose(program("net_int16", x), program("net", x), atol=1e-3)


def test_a_net_without_a_matrix_is_refused(tmp_path):
    model, x = model_and_rows(CASES["Diag"])
    with pytest.raises(mx.ConfigError, match="no learned matrix"):
        mx.export_c(model, tmp_path / "net.h", integers="int8", calibration=x)


@pytest.mark.parametrize(
    ("integers", "calibration", "cause"),
    [
        ("int8", None, "go together"),
        (None, np.eye(2), "go together"),
        (8, np.eye(2), "integers must be 'int8' or 'int16'"),
        ("int8", np.eye(3), r"calibration has shape \(3, 3\)"),
        ("int8", np.zeros((0, 2)), "rows that differ"),
        ("int8", [1, 2], "rows that differ"),
        ("int8", [[1, 2], [3, np.nan]], "calibration has nan in row 1"),
        ("int8", [[0, 0], [3e38, 3e38]], "not finite"),
    ],
)
def test_bad_options(integers, calibration, cause, tmp_path):
    model = mx.Dense(2, 2).build(backend="numpy")
    model.params.assign(np.ones(4))
    with pytest.raises(mx.MinidxError, match=cause):
        mx.export_c(model, tmp_path / "net.h", integers=integers, calibration=calibration)
    assert not list(tmp_path.iterdir())


def test_an_input_that_calibration_never_varies_gets_a_warning(tmp_path):
    rows = np.column_stack([np.linspace(-1, 1, 100), np.zeros(100)])
    with pytest.warns(UserWarning, match=r"^1 of .* never vary in calibration .* is feature 1"):
        mx.export_c(mx.Dense(2, 2).build(), tmp_path / "net.h", integers="int8", calibration=rows)


class Repeated(mx.SameShape[mx.Gradients]):
    def forward(self, x, scope):
        for _ in range(16):
            x = mx.ops.tanh(scope.layer("inner", mx.Linear(64, 64), x))
        return x


def test_a_shared_matrix_is_stored_once(tmp_path):
    model, x = (mx.Input(64) >> Repeated()).build(), np.random.default_rng(0).normal(size=(99, 64))
    report = mx.export_c(model, tmp_path / "net.h", integers="int8", calibration=x)
    assert (tmp_path / "net.h").read_text().count("static const uint8_t") == 1
    assert report.max_error < 0.02


def test_a_shared_table_is_stored_once_in_every_export(tmp_path):
    model = (mx.Input((3,), (3,)) >> mx.Each(mx.Embedding(1000, 8)) >> mx.Join()).build()
    rows = (np.arange(6).reshape(2, 3),) * 2
    assert mx.export_c(model, tmp_path / "net.h").flash_bytes == 32_000
    small = mx.export_c(model, tmp_path / "net.h", integers="int8", calibration=rows)
    assert small.flash_bytes < 8200
    mx.export_onnx(model, tmp_path / "net.onnx")
    assert (tmp_path / "net.onnx").stat().st_size < 34_000
