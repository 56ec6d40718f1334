import copy
import re
import subprocess

import numpy as np
import pandas
import pytest

import minidx as mx
from tests.export.cases import (
    CASES,
    STREAMS,
    assert_same_outputs,
    formula,
    model_and_rows,
    table_model,
)
from tests.export.compiling import (
    CORTEX_M0,
    CORTEX_M4,
    SANITIZED,
    Program,
    compile_c,
    shared_library,
)

PREFIXES = {name: f"net{number}" for number, name in enumerate(CASES)}


@pytest.fixture(scope="module")
def all_nets(tmp_path_factory):
    """Every net in one program, which also shows that their symbols don't clash."""
    folder = tmp_path_factory.mktemp("all_nets")
    cases = {PREFIXES[name]: model_and_rows(net) for name, net in CASES.items()}
    for prefix, (model, _) in cases.items():
        mx.export_c(model, folder / f"{prefix}.h", prefix)
    return cases, Program(folder, {prefix: model for prefix, (model, _) in cases.items()})


@pytest.fixture(scope="module")
def sanitized(all_nets):
    return all_nets[1].build(*SANITIZED)


@pytest.fixture
def compiled(tmp_path):
    def build(model, *flags):
        mx.export_c(model, tmp_path / "net.h")
        return Program(tmp_path, {"net": model}).build(*flags)

    return build


@pytest.mark.parametrize("name", CASES)
def test_compiled_c_gives_the_models_outputs_under_the_sanitizers(name, all_nets, sanitized):
    model, x = all_nets[0][PREFIXES[name]]
    assert_same_outputs(sanitized(PREFIXES[name], x), model(x))


@pytest.mark.parametrize(("compiler", "flags"), [("g++", []), ("arm-none-eabi-gcc", CORTEX_M4)])
def test_no_warnings_elsewhere(compiler, flags, all_nets):
    compile_c(compiler, all_nets[1].source, "-fsyntax-only", *flags)


def test_the_header_stands_alone_and_needs_only_libm(tmp_path):
    mx.export_c(model_and_rows(CASES["Softmax"])[0], tmp_path / "net.h", "soft")
    text = (tmp_path / "net.h").read_text()
    assert "void soft_forward(const float *input, float *output)" in text
    assert re.findall("#include <(.*)>", text) == ["math.h", "stdint.h", "string.h"]
    assert all(name.startswith("SOFT_") for name in re.findall(r"#define (\w+)", text))
    compile_c("gcc", tmp_path / "net.h", "-c")
    flags = ["-c", "-DSOFT_API=", "-DSOFT_SELF_CHECK", "-fno-stack-protector"]
    symbols = subprocess.check_output(["nm", compile_c("gcc", tmp_path / "net.h", *flags)]).decode()
    found = [line.split()[-2:] for line in symbols.splitlines()]
    assert [name for kind, name in found if kind == "U"] == ["expf"]
    # Only code and read-only data: with nothing writable, the function is re-entrant.
    assert all(kind in "Ttr" and name.startswith("soft_") for kind, name in found if kind != "U")


def test_one_header_in_two_files_of_a_program(tmp_path):
    mx.export_c(mx.Bias(1).build(backend="numpy"), tmp_path / "net.h")
    call = "float x = 0, y; net_forward(&x, &y);"
    (tmp_path / "other.c").write_text(f'#include "net.h"\nvoid other(void) {{ {call} }}\n')
    twice = '#include "net.h"\n' * 2
    (tmp_path / "main.c").write_text(f"{twice}int main(void) {{ {call} return (int)y; }}\n")
    assert subprocess.call([compile_c("gcc", tmp_path / "main.c", "other.c", "-lm")]) == 0


def test_two_nets_of_one_name_are_not_mistaken_for_each_other(tmp_path):
    for seed in (0, 1):
        mx.export_c(mx.Linear(2, 1).build(seed, backend="numpy"), tmp_path / f"{seed}.h")
    (tmp_path / "main.c").write_text('#include "0.h"\n#include "1.h"\n')
    with pytest.raises(AssertionError, match="redefinition"):
        compile_c("gcc", tmp_path / "main.c", "-c")


def test_stated_flash_and_stack_are_those_of_a_cortex_m(tmp_path):
    net = mx.Input(1, 12, 12) >> mx.Conv2d(1, 4, 5) >> mx.ReLU() >> mx.MaxPool2d(2) >> mx.Flatten()
    model = (net >> mx.Linear(64, 10)).build(backend="numpy")
    report = mx.export_c(model, tmp_path / "net.h")
    assert report.flash_bytes == 4 * model.params.size
    # The convolution's output and the pool's, and never all 1,600 elements of the windows.
    assert report.stack_bytes == 4 * (256 + 4 * 25)
    assert "takes 3,016 bytes of flash" in (text := (tmp_path / "net.h").read_text())
    assert "1,424 bytes of stack" in text and "shape (1, 12, 12)" in text
    flags = [*CORTEX_M0, "-Os", "-c", "-DNET_API=", "-fstack-usage"]
    built = compile_c("arm-none-eabi-gcc", tmp_path / "net.h", *flags)
    usage = (line.split() for line in (tmp_path / "net.su").read_text().splitlines())
    ((_, stack, kind),) = (words for words in usage if words[0].endswith(":net_forward"))
    assert kind == "static" and 0 <= int(stack) - report.stack_bytes < 128
    sizes = subprocess.check_output(["arm-none-eabi-size", "-A", built], text=True)
    assert re.search(rf"\.rodata +{report.flash_bytes} ", sizes)


def test_the_caller_can_own_the_buffers(tmp_path):
    model, x = model_and_rows(CASES["MaxPool2d"], 30)
    for prefix, options in (("net", {}), ("net_int8", {"integers": "int8", "calibration": x})):
        report, macro = mx.export_c(model, tmp_path / "net.h", **options), prefix.upper()
        (tmp_path / "main.c").write_text(f"""#include "net.h"
            static {prefix}_forward_buffers buffers;
            static float x[{macro}_INPUT_SIZE] = {{1, -1}}, y[2][{macro}_OUTPUT_SIZE];
            int main(void) {{
                {prefix}_forward(x, y[0]);
                {prefix}_forward_with(&buffers, x, y[1]);
                return sizeof buffers != {report.stack_bytes} || memcmp(y[0], y[1], sizeof y[0]);
            }}
        """)
        assert subprocess.call([compile_c("gcc", tmp_path / "main.c", "-lm")]) == 0


def test_float64(tmp_path):
    model, x = model_and_rows(CASES["Conv1d"] >> mx.GELU(), dtype="float64")
    mx.export_c(model, tmp_path / "net.h", dtype="float64")
    library, y = shared_library(tmp_path / "net.h", "net"), np.zeros(model.output_shape)
    library.net_forward((row := x[0].astype(float)).ctypes, y.ctypes)
    np.testing.assert_allclose(y, model(row), rtol=1e-12)
    assert library.net_self_check() == 0


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize("integers", [None, "int8"])
def test_a_step_takes_one_hop(name, integers, tmp_path):
    model, rows = model_and_rows(STREAMS[name], 100)
    report = mx.export_c(
        model, tmp_path / "net.h", stream=True, integers=integers, calibration=integers and rows
    )
    prefix, stream = report.function.removesuffix("_step"), model.stream()
    library, state = (
        shared_library(tmp_path / "net.h", prefix),
        np.ones(report.state_bytes, np.uint8),
    )
    library[f"{prefix}_reset"](state.ctypes)
    axis = model.input_shape.index(24)
    for hop in np.split(np.concatenate(rows[:3], axis), 72 // stream.hop, axis):
        expected = stream(hop)
        found = np.zeros(expected.shape, np.float32)
        library[report.function](state.ctypes, hop.copy().ctypes, found.ctypes)
        np.testing.assert_allclose(
            found, expected, atol=0.02 * abs(model(rows)).max() if integers else 1e-5
        )
    assert library[f"{prefix}_self_check"]() == 0 and not report.float_layers


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_in_python_takes_blocks_of_any_length(name):
    model, rows = model_and_rows(STREAMS[name])
    stream, axis = model.stream(), model.input_shape.index(24)
    first, *blocks = np.split(rows[0], [1, 1, 8, 19], axis)
    found = [stream(first), *map(copy.copy(stream), blocks)]
    (axis,) = np.flatnonzero(np.not_equal(found[1].shape, model.output_shape))
    assert_same_outputs(np.concatenate(found, axis), model(rows[0]))


def test_silence_after_an_impulse_reaches_zero(tmp_path):
    model = (mx.Input(10, 1) >> mx.RNN(1, 1)).build(backend="numpy")
    model.params.assign(np.array([0.9, 0.9, 0, 0]))
    mx.export_c(model, tmp_path / "net.h", stream=True)
    library, (state, x, y) = shared_library(tmp_path / "net.h", "net"), np.zeros((3, 1), np.float32)
    for k in range(1500):
        x[0] = k == 0
        library.net_step(state.ctypes, x.ctypes, y.ctypes)
    assert y[0] == 0


def test_buffers_are_reused(tmp_path):
    net = mx.Sequential(*[mx.Linear(16, 16) >> mx.Tanh()] * 40)
    assert mx.export_c(net.build(backend="numpy"), tmp_path / "net.h").stack_bytes == 2 * 16 * 4


def test_extreme_constants_round_trip(compiled):
    model, x = model_and_rows(formula("extreme constants"))
    assert compiled(model, "-O2")("net", x).tobytes() == model(x).tobytes()


def test_large_inputs_and_nan(compiled):
    layers = (mx.Softplus(), mx.Sigmoid(), mx.ELU(), mx.Softmax(), mx.ReLU(), mx.CReLU())
    model = (mx.Input(6) >> mx.Concat(*layers)).build(backend="numpy")
    x = np.array([[-200, 88, 89, 100, 3000, 0], [1, 2, np.nan, 4, 5, 6]], np.float32)
    assert_same_outputs(compiled(model)("net", x), model(x))


def test_an_index_out_of_range_adds_nothing(all_nets, sanitized):
    model, _ = all_nets[0][prefix := PREFIXES["SparseLinear"]]
    found = sanitized(prefix, np.array([[12, 13, -(2**31), 2**31 - 1]]))
    assert_same_outputs(found, model([[12, -1, -1, -1]]))


def test_a_float64_model_exports_as_float32(compiled):
    model, x = model_and_rows(CASES["Frozen"], dtype="float64")
    assert_same_outputs(compiled(model)("net", x), model(x))


def test_the_self_check_notices_a_wrong_weight(tmp_path):
    model = mx.Bias(2).build(backend="numpy")
    model.params.assign(np.array([0.25, 0.75]))
    mx.export_c(model, header := tmp_path / "net.h")
    header.write_text(header.read_text().replace("0.75f", "0.751f"))
    Program(tmp_path, {"net": model}).build()("net", np.zeros((1, 2)), wrong=3)


def test_a_table_models_text_stays_text(tmp_path):
    text = '*/ int x = 1; /* "%s" ??/\n#error \\\u202e Größe\0 /*/ ???/'
    mx.export_c(table_model(text, text, text), tmp_path / "net.h")
    header = (tmp_path / "net.h").read_text(encoding="utf-8")
    assert " * input[1]: 1 if island is Biscoe, else 0\n" in header
    assert " * output[0]: Adelie\n" in header and "Größe" in header
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "net.h"\nint x;\nint main(void) {\n'
        f"fwrite(net_label(1), 1, {len(text.encode())}, stdout); return *net_label(2); }}\n"
    )
    for compiler in ("gcc", "g++"):
        assert subprocess.check_output([compile_c(compiler, tmp_path / "main.c")]) == text.encode()


def test_a_data_frames_columns_give_the_input_order(tmp_path):
    frame = pandas.DataFrame({"mass": [1.0, 2.0], "length": [3.0, 5.0]})
    model = mx.Linear(2, 1).build(backend="numpy")
    mx.Trainer(model, mx.MSE(), mx.SGD(0.01)).fit(frame, [0, 1])
    mx.export_c(model, tmp_path / "net.h")
    assert " * input[0]: mass\n * input[1]: length\n" in (tmp_path / "net.h").read_text()
    with pytest.raises(mx.DataError, match="another order"):
        swapped = frame[["length", "mass"]]
        mx.export_c(model, tmp_path / "net.h", integers="int8", calibration=swapped)


def test_a_net_too_large_for_a_header(monkeypatch, tmp_path):
    monkeypatch.setattr("minidx.export.c_pipeline._MOST_WEIGHTS", 8)
    with pytest.raises(mx.ConfigError, match="has 9 weights, but a header holds 8"):
        mx.export_c(mx.Linear(2, 3).build(backend="numpy"), tmp_path / "net.h")


def test_the_same_model_gives_the_same_file(tmp_path):
    for name in "ab":
        mx.export_c(model_and_rows(CASES["Concat"])[0], tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize("name", ["", "2nd", "my-net", "_net", "a__b", "net_", "né", "a\n", None])
def test_a_name_that_is_no_identifier(name, tmp_path):
    with pytest.raises(mx.ConfigError, match="name must be ASCII letters"):
        mx.export_c(table_model(), tmp_path / "net.h", name)


def test_a_net_may_start_with_piecewise_linear(tmp_path):
    model = (mx.PiecewiseLinear(4) >> mx.Linear(12, 1)).build(backend="numpy")
    model.update_statistics(x := np.random.default_rng(0).normal(size=(99, 4)).astype(np.float32))
    model.params[0].array[...] = 0.1
    mx.export_c(model, tmp_path / "net.h")
    program = Program(tmp_path, {"net": model}).build("-O2")
    np.testing.assert_allclose(program("net", x), model(x), atol=1e-5)
