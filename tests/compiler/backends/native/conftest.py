import dataclasses

import pytest

from minidx.compiler.backends.native import batching, target, threads
from minidx.compiler.backends.native.batching import Planner
from minidx.compiler.loops import layouts


def _shaped(host, name):
    if name == "host":
        return host
    if name == "512 bits":
        # LLVM splits the vectors, so the plans for AVX-512 run on any processor.
        return dataclasses.replace(host, vector_bytes=64, registers=32)
    if not host.is_x86 or (name == "avx2" and "+avx2" not in host.features):
        pytest.skip(f"this processor can't run {name}")
    return target.Target.of(host.triple, "x86-64", "+avx,+avx2,+fma" if name == "avx2" else "")


@pytest.fixture
def compile_for(monkeypatch):
    """Call it with "host", "512 bits", "avx2" or "sse"."""
    host = target.host()

    def choose(name):
        chosen = _shaped(host, name)
        monkeypatch.setattr(target, "host", lambda: chosen)

    return choose


@pytest.fixture
def eager_threads(monkeypatch):
    """Start threads however little there is to do. Gives the counts that calls were given."""
    counts = []
    monkeypatch.setattr(threads, "_MIN_CYCLES_PER_BATCH", 1)
    monkeypatch.setattr(threads, "for_call", lambda most, _: counts.append(most) or most)
    return counts


@pytest.fixture
def batch_by(monkeypatch):
    """Call it with a `Batching`, for the plan of every batch of several rows."""

    def choose(how):
        monkeypatch.setattr(batching.Planner, "choose", lambda _, n: how if n > 1 else "one row")

    return choose


@pytest.fixture
def channels_last(monkeypatch):
    """Plans within rows take this layout wherever they may, for two channels or more."""
    options = Planner._layouts
    monkeypatch.setattr(Planner, "_layouts", lambda *arguments: options(*arguments)[-1:])
    monkeypatch.setattr(layouts, "_LEAST_CHANNELS", 2)
