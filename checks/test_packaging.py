"""The package as users get it: with no extras, in a new environment, away from the checkout."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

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
    venv.create(tmp_path / "venv", with_pip=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments):
        command = [tmp_path / "venv" / "bin" / program, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    run("pip", "install", "-q", source(tmp_path))
    assert "'onnx' extra" in run("python", "-c", JOB)
    run("minidx", "export", "xor.safetensors", "-o", "xor.h")
    assert "_forward(" in (tmp_path / "xor.h").read_text()
