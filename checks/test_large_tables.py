"""Tables of hundreds of megabytes."""

import subprocess
import sys

import pytest

from minidx.tables.files import text_lines

PEAK = """
import pathlib, re, sys
from minidx.tables.reader import DEFAULT_FORMAT, Table
assert sum(map(len, Table(sys.argv[1], ["k"], DEFAULT_FORMAT, print).pieces())) == int(sys.argv[2])
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def line(k):
    return f'{k},"{"x" * (150 + k % 101)}"'


def write(path, rows, end="\n"):
    with path.open("w", newline="") as file:
        file.write(f"k,text{end}")
        file.writelines(line(k) + end for k in range(rows))
    return path


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_no_line_is_lost_cut_or_moved(end, tmp_path):
    lines = text_lines(path := write(tmp_path / "t.csv", 350_000, end), "utf-8", print)
    next(lines)
    assert all(found == line(k) + end for k, found in zip(range(350_000), lines, strict=True))
    path.unlink()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak_megabytes(rows):
        command = [sys.executable, "-c", PEAK, write(tmp_path / "t.csv", rows), str(rows)]
        return int(subprocess.check_output(command)) / 1024

    small, large = peak_megabytes(500_000), peak_megabytes(2_000_000)
    (tmp_path / "t.csv").unlink()
    print(f"{small:.0f} MB for a file of 105 MB, {large:.0f} MB for one of 420 MB")
    assert large < small + 80
