"""Exported C under the optimizer, whose analyses bring warnings too, and on a Cortex-M."""

import shutil
import subprocess

import pytest

import minidx as mx
from tests.export.cases import CASES, assert_same_outputs, model_and_rows
from tests.export.compiling import CORTEX_M0, CORTEX_M4, Program, compile_c

INTEGER_CASES = ("Softmax", "SwiGLU", "Frozen", "SparseLinear on two perspectives", "Conv2d", "GRU")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("nets"), {}
    for number, (name, net) in enumerate(CASES.items()):
        model, x = cases[prefix := f"net{number}"] = model_and_rows(net, 20)
        mx.export_c(model, folder / f"{prefix}.h", prefix)
        for integers in ("int8", "int16") if name in INTEGER_CASES else ():
            path = folder / f"{prefix}_{integers}.h"
            mx.export_c(model, path, prefix, integers=integers, calibration=x)
            cases[path.stem] = model, x
    return folder, cases


@pytest.mark.parametrize(("compiler", "level"), [("gcc", "-O2"), ("g++", "-O3")])
def test_optimised(compiler, level, exported):
    folder, cases = exported
    program = Program(folder, {prefix: model for prefix, (model, _) in cases.items()})
    program.build(level, compiler=compiler)
    for prefix, (model, x) in cases.items():
        found = program(prefix, x)  # which runs the self-check too
        if "_int" not in prefix:
            assert_same_outputs(found, model(x))


@pytest.mark.parametrize("core", [CORTEX_M0, CORTEX_M4], ids=["M0", "M4"])
def test_every_self_check_passes_on_a_cortex_m(core, exported):
    """The code is a Cortex-M's, with newlib's mathematics. QEMU runs it as a Linux process."""
    folder, cases = exported
    includes = "".join(f'#define {p.upper()}_SELF_CHECK\n#include "{p}.h"\n' for p in cases)
    wrong = " || ".join(f"{prefix}_self_check()" for prefix in cases)
    exit_call = 'mov r0, %0; movs r7, #1; svc #0" : : "r"(wrong) : "r0", "r7'
    (folder / "start.c").write_text(
        f'{includes}void _start(void) {{ int wrong = {wrong}; __asm__("{exit_call}"); }}\n'
    )
    flags = [*core, "-Os", "-nostartfiles", "-lm"]
    built = compile_c("arm-none-eabi-gcc", folder / "start.c", *flags)
    if not shutil.which("qemu-arm"):
        pytest.skip("it compiles and links, but running it needs qemu-arm")
    assert subprocess.call(["qemu-arm", built]) == 0
