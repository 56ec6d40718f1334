"""The plugin on the oldest mypy that is supported, and pyright. Each gets a venv of its own."""

import json
import subprocess
import sys
import venv
from importlib.metadata import version

import pytest

from tests.mypy import harness, random_nets
from tests.mypy.harness import ALL_PROGRAMS, PLAIN, ROOT, run_mypy

OLDEST_MYPY = "1.16.0"
PYRIGHT = "1.1.414"
ACCEPTANCE = sorted((ROOT.parent / "shared" / "acceptance" / "typing").glob("*.py"))


def python_with(folder, *packages):
    venv.create(folder, with_pip=True)
    python = folder / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return python


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    # What importing minidx and reading its types needs.
    names = ("numpy", "pydantic", "safetensors", "tqdm", "typing_extensions")
    same = [f"{name}=={version(name)}" for name in names]
    return python_with(tmp_path_factory.mktemp("mypy"), f"mypy=={OLDEST_MYPY}", *same)


def test_the_oldest_mypy_with_the_plugin(oldest, tmp_path):
    at_random = tmp_path / "nets_at_random.py"
    at_random.write_text(random_nets.program(400, seed=1))
    errors = run_mypy(tmp_path, *ALL_PROGRAMS, at_random, python=oldest)
    for program in ALL_PROGRAMS:
        harness.assert_marked_lines_are_rejected(program, errors)
    for program in (*ALL_PROGRAMS, at_random):
        harness.assert_running_says_the_same(program, errors)


def test_the_oldest_mypy_alone(oldest, tmp_path):
    errors = run_mypy(tmp_path, PLAIN, plugin=False, python=oldest)
    harness.assert_marked_lines_are_rejected(PLAIN, errors)


def test_pyright_reports_no_false_error(tmp_path):
    python = python_with(tmp_path / "venv", f"pyright[nodejs]=={PYRIGHT}")
    settings = {"extraPaths": [str(ROOT)], "stubPath": str(ROOT / "stubs")}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    wrong = tmp_path / "wrong.py"
    wrong.write_text(
        "import minidx as mx\n"
        "params = (mx.Linear(2, 3) >> mx.ReLU()).build().params\n"
        "params[0].add(params[1])  # rejected\n"
    )
    files = [wrong, *ACCEPTANCE, *(ROOT / "examples").glob("*.py")]
    command = [python, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable, *files]
    report = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True).stdout)
    assert report["summary"]["filesAnalyzed"] == len(files)
    errors = [found for found in report["generalDiagnostics"] if found["severity"] == "error"]
    assert str(wrong) in {error["file"] for error in errors}
    sources = {str(path): path.read_text().splitlines() for path in files}
    for error in errors:
        assert sources[error["file"]][error["range"]["start"]["line"]].endswith("# rejected"), error
