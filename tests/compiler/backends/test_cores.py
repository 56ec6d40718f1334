import math
import os

import pytest

from minidx.compiler.backends import cores


@pytest.mark.parametrize(
    ("own", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "50000 100000\n"}, 0.5),
        ("0::/a", {"cpu.max": "max 100000\n", "b/cpu.max": "1000 100000\n"}, math.inf),
        ("2:cpu:/docker/x", {"cpu/cpu.cfs_quota_us": "300\n", "cpu/cpu.cfs_period_us": "100"}, 3),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_the_quota_of_a_control_group(own, files, quota, tmp_path):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores._quota(tmp_path, tmp_path / "own") == quota


@pytest.mark.parametrize(
    ("quota", "variable", "count"),
    [(math.inf, "", 64), (2.5, "8", 2), (0.5, "", 1), (9, "4,2", 4), (9, "0", 9), (9, "many", 9)],
)
def test_the_least_limit_counts(quota, variable, count, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cores, "_quota", lambda: quota)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert cores.usable_cores() == count
