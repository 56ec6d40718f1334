"""Compiled code on disk and in memory."""

import dataclasses
import gc
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest

import minidx as mx
from minidx.compiler.backends.native import cache, executable, jit, target
from tests.open_files import held_open

SOURCE = "define void @nothing() {\nret void\n}"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDX_CACHE_DIR", str(tmp_path))
    return tmp_path / "objects"


@pytest.fixture
def compiles(monkeypatch):
    """Grows by one whenever LLVM compiles."""
    seen, original = [], jit.object_code
    monkeypatch.setattr(jit, "object_code", lambda *given: seen.append(1) or original(*given))
    return seen


def load(machine=None):
    library = jit.Library(SOURCE, machine or target.host(), "nothing")
    library.entry()


def test_a_warm_cache_compiles_nothing(folder, compiles):
    load()
    load()
    assert len(compiles) == 1


def test_another_processors_code_is_not_used(folder, compiles):
    load()
    load(dataclasses.replace(target.host(), features=""))
    assert len(compiles) == 2


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b[:99] + b"?" + b[100:], lambda b: b""]
)
def test_a_damaged_entry_is_replaced(folder, compiles, damage):
    load()
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    load()
    assert (len(compiles), entry.read_bytes()) == (2, whole)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_folder_that_others_can_write_is_not_used(folder, compiles):
    load()
    assert folder.stat().st_mode & 0o077 == 0
    folder.chmod(0o777)
    load()
    assert len(compiles) == 2


@pytest.mark.parametrize("place", ["", "file/below"])
def test_no_cache_is_harmless(place, tmp_path, monkeypatch, compiles):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("MINIDX_CACHE_DIR", place)
    load()
    load()
    assert (len(compiles), os.listdir()) == (2, ["file"])


def test_the_entries_used_longest_ago_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    for age, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(folder / key, (age, age))
    assert cache.read("a") == bytes(1000)
    cache.write("d", bytes(1000))
    assert sorted(os.listdir(folder)) == ["a", "c", "d"]


def test_an_entry_that_is_open_does_not_keep_older_ones(folder, monkeypatch):
    for age, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(folder / key, (age, age))
    monkeypatch.setattr(cache, "MOST_BYTES", 1500)
    with held_open(folder / "c"):
        cache.write("d", bytes(1000))
    assert sorted(os.listdir(folder)) == ["c", "d"]


_RUN = """
import os, sys, minidx as mx
if sys.argv[1] == "killed":
    os.fsync = lambda _: os._exit(9)
print(mx.Linear(3, 2).build()([1, 2, 3]).tolist())
"""


def test_processes_compile_one_net_at_once_and_one_dies(folder):
    def start(role):
        return subprocess.Popen(
            [sys.executable, "-c", _RUN, role], stdout=subprocess.PIPE, text=True
        )

    killed = start("killed")
    assert (killed.communicate()[0], killed.returncode) == ("", 9)
    outputs = [process.communicate()[0] for process in [start("whole") for _ in range(3)]]
    outputs.append(start("whole").communicate()[0])
    assert outputs == [f"{mx.Linear(3, 2).build()([1, 2, 3]).tolist()}\n"] * 4


def test_rates_and_similar_batch_sizes_share_one_program(folder, compiles):
    # Shuffling and backing up are compiled once in a process, whichever test comes first.
    mx.Trainer(mx.Linear(1, 1).build(), mx.MSE(), mx.SGD(0.1)).fit([[0], [1]], [[0], [1]])
    compiles.clear()
    x, y = np.ones((40, 11)), np.ones((40, 13))
    for rate, batch_size in ((1e-3, 32), (2e-2, 17), (0.3, 40)):
        optimizer = mx.Adam(rate, (0.9 - rate, 0.99), weight_decay=rate)
        mx.Trainer(mx.Linear(11, 13).build(), mx.MSE(), optimizer).fit(x, y, batch_size=batch_size)
    assert len(compiles) == 1


def test_code_is_freed_with_its_last_model(monkeypatch):
    libraries = weakref.WeakSet()
    original = jit.Library.__init__
    monkeypatch.setattr(jit.Library, "__init__", lambda s, *a: libraries.add(s) or original(s, *a))
    for width in range(1, 21):
        mx.Dense(19, width).build()(np.ones(19))
    gc.collect()
    assert len(libraries) == executable._recent.maxlen
