"""The package as users get it: with no extras, in a new environment, away from the checkout."""

import functools
import json
import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]

JOB = """
import pathlib, minidx as mx
assert "site-packages" in mx.__file__ and (pathlib.Path(mx.__file__).parent / "py.typed").exists()
model = (mx.Linear(2, 8) >> mx.Tanh() >> mx.Linear(8, 1)).build(backend="native")
x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
mx.Trainer(model, mx.MSE(), mx.Adam(0.05)).fit(x, y, epochs=300)
model.save("xor.safetensors")
assert mx.load("xor.safetensors")(x).round().ravel().tolist() == y
try:
    mx.export_onnx(model, "xor.onnx")
except mx.MinidxError as error:
    print(error)
"""


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", folder, ROOT], check=True)
    return str(next(folder.glob("*.whl")))


@pytest.mark.parametrize("source", [wheel, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_an_install_trains_saves_and_exports(source, tmp_path):
    venv.create(tmp_path / "venv")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments):
        command = [tmp_path / "venv" / "bin" / program, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "venv"]
    subprocess.run([*pip, "install", "-q", "--no-compile", source(tmp_path)], check=True)
    assert "'onnx' extra" in run("python", "-c", JOB)
    run("minidx", "export", "xor.safetensors", "-o", "xor.h")
    assert "_forward(" in (tmp_path / "xor.h").read_text()


def test_the_last_llvmlite_for_intel_macs_runs_our_code(tmp_path):
    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, env=environment)

    python("-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path, "llvmlite==0.45.1")
    assert python("-c", "import llvmlite; print(llvmlite.__version__)").strip() == b"0.45.1"
    python("-m", "pytest", "-q", "tests/compiler/backends/native", "-k", "threads or vector_math")


# sys.platform, platform.machine(), and the tags of the wheels that fit.
SYSTEMS = {
    "Windows x64": ("win32", "AMD64", ["win_amd64"]),
    "Apple silicon": ("darwin", "arm64", ["macosx_14_0_arm64"]),
    "Intel Mac": ("darwin", "x86_64", ["macosx_14_0_x86_64"]),
    "Linux AArch64": ("linux", "aarch64", [f"manylinux_2_{k}_aarch64" for k in range(17, 29)]),
}
COMMONEST = [f"manylinux_2_{k}_x86_64" for k in range(17, 29)]


@functools.cache
def wheels_for(requirements, python, *tags):
    """The version of each package that pip would install."""
    command = [sys.executable, "-m", "pip", "install", "-q", "--dry-run", "--report", "-"]
    command += ["--ignore-installed", "--only-binary=:all:", "--target", "nowhere"]
    command += ["--python-version", python, *(f"--platform={tag}" for tag in tags)]
    report = json.loads(subprocess.check_output([*command, *requirements]))
    return {item["metadata"]["name"]: item["metadata"]["version"] for item in report["install"]}


@pytest.mark.parametrize("python", ["3.11", "3.14"])
@pytest.mark.parametrize("system", SYSTEMS)
def test_other_systems_install_from_wheels(system, python):
    platform, machine, tags = SYSTEMS[system]
    there = {"sys_platform": platform, "platform_machine": machine, "python_version": python}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # Whatever `--platform` says, pip would evaluate the markers for this machine.
    requirements = tuple(
        f"{each.name}{each.specifier}"
        for each in map(Requirement, project["dependencies"])
        if not each.marker or each.marker.evaluate(there)
    )
    found = wheels_for(requirements, python, *tags)
    assert ("llvmlite" in found) == ((system, python) != ("Intel Mac", "3.14"))
    # A user's pip prefers a newer release without a wheel, and then needs a compiler.
    assert found == wheels_for(requirements, python, *COMMONEST)
