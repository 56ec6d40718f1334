"""Exported C on emulated Cortex-M cores."""

import re
import shutil

import pytest

import minidx as mx
from benchmarks import cortex_m, devices, tiny_nets
from tests.export.integer_nets import raw_program

pytestmark = pytest.mark.skipif(not shutil.which("arm-none-eabi-gcc"), reason="needs Arm's gcc")


@pytest.mark.parametrize("seed", range(24))
def test_the_integers_are_the_references_and_no_float_routine_is_linked(seed, tmp_path):
    source, given, expected, _ = raw_program(seed, tmp_path)
    for core in cortex_m.CORES:
        run = cortex_m.run(core, source, given, ["-O3", "-Os", "-O2", "-O0", "-O1"][seed % 5])
        assert run.output == expected
        assert not [name for name in run.symbols if re.match(r"__aeabi_([fd]|\w*2[fd])", name)]


def test_the_reports_sizes_are_the_linkers(tmp_path):
    model = tiny_nets.ds_cnn((1, 21, 9), width=18).build(backend="numpy")
    x = tiny_nets.rows_for(model, 30)
    report = mx.export_c(
        model, tmp_path / "net.h", integers="int8", activations="int8", calibration=x
    )
    (tmp_path / "call.c").write_text(
        f'#include "net.h"\nfloat given[{x[0].size}], found[12];\n'
        "void call(void) { net_int8_forward(given, found); }"
    )
    run = cortex_m.run("M4F", tmp_path / "call.c", x[0].tobytes(), "-Os")
    assert 0 <= run.constants - report.flash_bytes < 64  # alignment, and the C library's own
    assert 0 <= run.stack - report.stack_bytes < 256


@pytest.mark.parametrize("name", devices.CMSIS_NN)
def test_it_needs_less_than_cmsis_nn(name, tmp_path):
    """Counts of instructions repeat exactly, unlike times."""
    found, peer = devices.figures(name, "int8", tmp_path), devices.CMSIS_NN[name]
    for key, share in {"flash": 1, "ram": 1, "M4F": 0.8, "M0+": 0.8}.items():
        assert found[key] <= share * peer[key], key
