"""Runs the Python blocks of each page in order, and follows its links."""

import re
import runpy
import subprocess
from pathlib import Path

import pytest

from minidx.config import USERS_CLASSES
from tests.export.compiling import compile_c

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language="python"):
    return re.findall(
        rf"^```{language}\n(.*?)^```$", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    if "import torch\n" in "".join(blocks(page)):
        pytest.importorskip("onnxscript")  # checks/ runs this page too
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    script, classes = tmp_path / "page.py", list(USERS_CLASSES)
    script.write_text("\n".join(blocks(page)), "utf-8")
    try:
        assert runpy.run_path(str(script), run_name="__main__")
    finally:
        USERS_CLASSES[:] = classes
    for source in blocks(page, "c"):
        (tmp_path / "main.c").write_text(source, "utf-8")
        flags = [
            "-Wno-conversion",
            "-Wno-double-promotion",
            "-lm" if "int main" in source else "-c",
        ]
        compile_c("gcc", tmp_path / "main.c", *flags)
    for command in (line for line in blocks(page, "sh") if line.startswith("cc ")):
        (tmp_path / "main.c").write_text(
            next(x for x in blocks(page, "c") if "int main" in x), "utf-8"
        )
        assert subprocess.check_output(command, shell=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
