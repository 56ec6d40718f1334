"""The CUDA back end without a device.

Every test that would run on one runs on the emulator, under AddressSanitizer. NVRTC then
compiles each kernel that those tests made. Needs g++ and the `cuda` extra, but no driver.
"""

import ast
import os
import subprocess
import sys
from pathlib import Path

import cupy
import pytest
from cupy.cuda import nvrtc

ROOT = Path(__file__).parents[1]
DEVICE_TESTS = "tests/compiler/backends/cuda/test_device.py"
SHARES = {
    "layers": [DEVICE_TESTS, "-k", "every_layer"],
    "random nets": [DEVICE_TESTS, "-k", "random_nets"],
    "kernels": [DEVICE_TESTS, "-k", "not every_layer and not random_nets"],
    "the other tests": ["tests", "--ignore", DEVICE_TESTS],
}
STUBS = {
    "cupy/__init__.pyi": cupy,
    "cupy/cuda/__init__.pyi": cupy.cuda,
    "cupy/cuda/compiler.pyi": cupy.cuda.compiler,
    "cupy/cuda/memory.pyi": cupy.cuda.memory,
    "cupy/cuda/runtime.pyi": cupy.cuda.runtime,
}
# These classes don't show their instances' attributes.
EXAMPLES = {
    cupy.cuda.Stream: cupy.cuda.Stream.null,
    cupy.cuda.runtime.CUDARuntimeError: cupy.cuda.runtime.CUDARuntimeError(2),
}
# As CuPy compiles a RawModule.
OPTIONS = ["--std=c++17", "-ftz=true", "--device-as-default-execution-space", "-arch=sm_80"]


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


def with_asan():
    """Python doesn't load libstdc++ at its start, and ASan must find it then to see exceptions."""
    commands = (["g++", f"-print-file-name={name}.so"] for name in ("libasan", "libstdc++"))
    libraries = (subprocess.check_output(command, text=True).strip() for command in commands)
    return {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }


def machine_code(path):
    program = nvrtc.createProgram(path.read_text(), path.name, [], [])
    try:
        nvrtc.compileProgram(program, OPTIONS)
        return nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


@pytest.mark.parametrize("share", SHARES)
def test_device_tests_pass_on_the_cpu_and_their_kernels_compile(share, tmp_path):
    result = python(
        *("-m", "pytest", "-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider"),
        *("-m", "device", *SHARES[share]),
        MINIDX_TEST_CUDA="sanitized",
        MINIDX_TEST_CUDA_SOURCES=str(tmp_path),
        **with_asan(),
    )
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[:5000]
    sources = sorted(tmp_path.glob("*.cu"))
    assert sources and "skipped" not in result.stdout
    for path in sources:
        assert machine_code(path).startswith(b"\x7fELF")


def test_the_sanitizer_sees_a_kernel_pass_the_end_of_a_value():
    script = """
import minidx as mx
from minidx.compiler.backends.cuda.plan import LaunchPlan
from tests.compiler.backends.cuda.emulator import emulating

right = LaunchPlan.scratch_bytes
LaunchPlan.scratch_bytes = lambda plan, rows: right(plan, rows - 1)
with emulating(sanitize=True):
    mx.Linear(2, 2).build(backend="cuda")([[0.0, 0.0]] * 5)
"""
    assert "heap-buffer-overflow" in python("-c", script, **with_asan()).stderr


def check_names(definitions, real):
    for node in definitions:
        if isinstance(node, ast.AnnAssign):
            assert hasattr(real, node.target.id), node.target.id
        elif isinstance(node, ast.ClassDef):
            check_names(node.body, getattr(real, node.name))
        elif isinstance(node, ast.FunctionDef):
            assert hasattr(EXAMPLES.get(real, real), node.name), node.name


@pytest.mark.parametrize("stub", STUBS)
def test_cupy_has_every_name_in_the_stubs(stub):
    """mypy holds the back end to the stubs. CuPy's compiled functions show no signatures."""
    check_names(ast.parse((ROOT / "stubs" / stub).read_text()).body, STUBS[stub])


def test_the_oldest_gpu_in_the_manual_is_the_oldest_that_nvrtc_takes():
    source = 'extern "C" __global__ void nothing() {}'
    assert cupy.cuda.compiler._NVRTCProgram(source).compile(["-arch=sm_75"])[0]
    with pytest.raises(cupy.cuda.compiler.CompileException, match="gpu-architecture"):
        cupy.cuda.compiler._NVRTCProgram(source).compile(["-arch=sm_72"])


def test_the_real_cupy_without_a_device_gives_the_error_for_that():
    script = 'import minidx as mx; mx.Linear(1, 1).build(backend="cuda")'
    assert "ConfigError: there is no CUDA" in python("-c", script, CUDA_VISIBLE_DEVICES="").stderr
