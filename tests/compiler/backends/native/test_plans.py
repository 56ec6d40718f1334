"""Each special plan is really used where it should be, and changes no result."""

import numpy as np
import pytest

import minidx as mx
from minidx.compiler.backends.native import packing, target, wide_layers
from tests.layer_table import rows_for


@pytest.fixture
def calls_of(monkeypatch):
    def spy(module, name):
        calls, function = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a: calls.append(a) or function(*a))
        return calls

    return spy


@pytest.mark.parametrize(("name", "rows"), [("512 bits", 41), ("avx2", 64), ("host", 5)])
def test_sharing_wide_layers_by_outputs_changes_no_bit(
    name, rows, compile_for, eager_threads, calls_of
):
    compile_for(name)
    splits = calls_of(wide_layers, "_split")
    net = mx.Linear(701, 203) >> mx.Tanh() >> mx.Linear(203, 330) >> mx.Linear(330, 2)
    alone, *teams = (net.build(threads=count) for count in (1, 2, 3))
    x, y = rows_for(alone, 2 * rows + 3)
    for model in (alone, *teams):
        assert bool(splits) == (model is teams[1])
        mx.Trainer(model, mx.MSE(), mx.Adam()).fit(x, y, batch_size=rows)
    assert all(model.params == alone.params for model in teams)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_convolution_with_channels_in_the_lanes_agrees_with_numpy(rows, batch_by, calls_of):
    batch_by("rows")
    copies = calls_of(packing, "copied")
    net = mx.Input(17, 7, 6) >> mx.Conv2d(17, 32, 3) >> mx.Tanh() >> mx.Conv2d(32, 19, 3)
    models = [net.build(backend=name) for name in ("numpy", "native")]
    x, y = rows_for(models[0], rows)
    expected, found = (m.loss_and_grads(x, y, mx.MSE())[1].to_vector() for m in models)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    np.testing.assert_allclose(models[1](x), models[0](x), atol=1e-5)
    assert copies


def test_cache_sizes_are_read_as_linux_lists_them(tmp_path):
    caches = [("1", "Data", "48K"), ("1", "Instruction", "32K"), ("2", "Unified", "2048K")]
    for number, cache in enumerate([*caches, ("3", "Unified", "32768K")]):
        (folder := tmp_path / f"index{number}").mkdir()
        for name, text in zip(("level", "type", "size"), cache, strict=True):
            (folder / name).write_text(text + "\n")
    assert target._cache_sizes(tmp_path) == {1: 48 * 1024, 2: 2048 * 1024}
    assert target._cache_sizes(tmp_path / "missing") == {}
