"""The plugin on many random nets; and the oldest mypy, pyright and ty, each in its own venv."""

import json
import re
import subprocess
import sys
import venv
from importlib.metadata import version

import pytest

import minidx as mx
from minidx.config import REGISTRY, is_built_in
from tests.mypy import harness, random_nets
from tests.mypy.harness import ALL_PROGRAMS, PLAIN, ROOT, run_mypy
from tests.test_docs import PAGES, blocks

OLDEST_MYPY = "1.16.0"
PYRIGHT = "1.1.414"
TY = "1.5.0"
ACCEPTANCE = sorted((ROOT.parent / "shared" / "acceptance" / "typing").glob("*.py"))


def python_with(folder, *packages):
    venv.create(folder)
    pip = [sys.executable, "-m", "pip", "--python", folder]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", *packages], check=True)
    return folder / "bin" / "python"


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    # What importing minidx and reading its types needs.
    names = ("numpy", "pydantic", "safetensors", "tqdm", "typing_extensions")
    same = [f"{name}=={version(name)}" for name in names]
    return python_with(tmp_path_factory.mktemp("mypy"), f"mypy=={OLDEST_MYPY}", *same)


def test_random_nets_get_the_run_time_verdict(tmp_path):
    program = tmp_path / "nets_at_random.py"
    program.write_text(source := random_nets.program(1000))
    layers = {n for n, cls in REGISTRY.items() if is_built_in(cls) and issubclass(cls, mx.Layer)}
    assert layers & set(mx.__all__) <= set(re.findall(r"mx\.(\w+)\(", source))
    errors = run_mypy(tmp_path, program)
    assert {code for _, code, _ in errors[program.name]} == {"shape"}
    assert 450 <= len(errors[program.name]) <= 500
    assert source.count("assert_type(") > 250
    harness.assert_running_says_the_same(program, errors)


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


def _pyright(python, files, folder):
    settings = {"extraPaths": [str(ROOT)], "stubPath": str(ROOT / "stubs")}
    (folder / "pyrightconfig.json").write_text(json.dumps(settings))
    command = [python, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable, *files]
    report = json.loads(subprocess.run(command, cwd=folder, capture_output=True).stdout)
    assert report["summary"]["filesAnalyzed"] == len(files)
    errors = (found for found in report["generalDiagnostics"] if found["severity"] == "error")
    return [(e["file"], e["range"]["start"]["line"] + 1, e["message"]) for e in errors]


def _ty(python, files, folder):
    options = ["--python", sys.prefix, "--extra-search-path", ROOT, "--output-format", "concise"]
    command = [python, "-m", "ty", "check", *options, *files]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    errors = re.findall(r"^(.+?):(\d+):\d+: error(.*)$", report, re.MULTILINE)
    return [(str(folder / file), int(line), message) for file, line, message in errors]


@pytest.mark.parametrize(
    ("package", "errors_of", "further"),
    [(f"pyright[nodejs]=={PYRIGHT}", _pyright, ACCEPTANCE), (f"ty=={TY}", _ty, [])],
    ids=["pyright", "ty"],
)
def test_editors_report_no_false_error(package, errors_of, further, tmp_path):
    wrong = tmp_path / "wrong.py"
    wrong.write_text(
        "import minidx as mx\n"
        "params = (mx.Linear(2, 3) >> mx.ReLU()).build().params\n"
        "params[0].add(params[1])  # rejected\n"
        "params.scale('2')  # rejected\n"
    )
    files = [wrong, *further, *(ROOT / "examples").glob("*.py")]
    for page in filter(blocks, PAGES):
        files.append(tmp_path / f"page_{page.stem.replace('-', '_')}.py")
        files[-1].write_text("\n".join(blocks(page)), "utf-8")
    errors = errors_of(python_with(tmp_path / "venv", package), files, tmp_path)
    assert (str(wrong), 3 if errors_of is _pyright else 4) in {error[:2] for error in errors}
    sources = {str(path): path.read_text("utf-8").splitlines() for path in files}
    assert [e for e in errors if not sources[e[0]][e[1] - 1].endswith("# rejected")] == []
