"""Runs real mypy over programs, and compares its verdict with their marks and with running them.

A line that ends in `# shape` must get one `[shape]` error, and its function must raise the same
words. A line that ends in `# error: CODE` must get one error with that code. No other line may.
"""

import inspect
import os
import re
import runpy
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import minidx as mx

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "programs"
PLAIN = PROGRAMS / "plain.py"
ALL_PROGRAMS = sorted(PROGRAMS.glob("*.py"))


def run_mypy(folder, *files, plugin=True, python=sys.executable):
    """For each file's name, its errors as `(line, code, message)`. The cache stays in `folder`."""
    config = folder / "mypy.ini"
    config.write_text("[mypy]\nstrict = True\n" + ("plugins = minidx.mypy\n" if plugin else ""))
    paths = {"MYPYPATH": f"{ROOT}{os.pathsep}{ROOT / 'stubs'}", "PYTHONPATH": str(ROOT)}
    command = [python, "-m", "mypy", "--config-file", config, "--follow-imports=silent", *files]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | paths, capture_output=True, text=True
    )
    assert done.returncode in (0, 1) and not done.stderr, done.stdout + done.stderr
    errors = defaultdict(list)
    for path, line, message, code in re.findall(
        r"^(.+?):(\d+): error: (.*)  \[([\w-]+)\]$", done.stdout, re.MULTILINE
    ):
        errors[Path(path).name].append((int(line), code, message))
    return errors


def marks(program):
    """Each marked line, as `(line, code)`."""
    found = (
        re.search(r"# (?:error: )?([\w-]+)$", line) for line in program.read_text().split("\n")
    )
    return [(number, mark[1]) for number, mark in enumerate(found, 1) if mark]


def assert_marked_lines_are_rejected(program, errors):
    found = {(line, code): message for line, code, message in errors[program.name]}
    unmarked = {place: found[place] for place in found.keys() - set(marks(program))}
    assert not unmarked, unmarked
    rejected = sorted((line, code) for line, code, _ in errors[program.name])
    assert rejected == marks(program), (
        program.name,
        set(marks(program)) - set(rejected) or rejected,
    )


def run_time_verdicts(program):
    """For each public function of `program`, its lines and what it raises, or `None`."""
    for name, function in runpy.run_path(str(program)).items():
        if inspect.isfunction(function) and function.__module__ == "<run_path>" and name[0] != "_":
            source, first = inspect.getsourcelines(function)
            lines, raised = range(first, first + len(source)), None
            try:
                function()
            except mx.MinidxError as error:
                raised = str(error)
            yield lines, raised


def assert_running_says_the_same(program, errors):
    for lines, raised in run_time_verdicts(program):
        said = [(code, message) for line, code, message in errors[program.name] if line in lines]
        assert len(said) == (raised is not None), (lines, said, raised)
        for code, message in said:
            # What mypy can't know it shows as "?", or in backticks as the source calls it.
            pattern = ".+".join(map(re.escape, re.split(r"\?|(?:, )?`.*?`", message))) + "(; .*)?"
            assert code != "shape" or re.fullmatch(pattern, raised), (lines, message, raised)
