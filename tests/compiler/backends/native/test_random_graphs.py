"""Random layers and optimizers: against NumPy, on several threads, and between guard pages."""

import os

import numpy as np
import pytest

import minidx as mx
from minidx import ops
from minidx.compiler.backends.native import plan, wide_layers
from tests.compiler.backends.cuda import emulator
from tests.compiler.backends.native.guards import guard_memory
from tests.export.cases import model_and_rows
from tests.export.compiling import Program
from tests.layer_table import ready_model, rows_for
from tests.random_graphs import TangledRule, random_graph, random_nested_graph
from tests.random_nets import assert_same_behaviour, behaviour

TARGETS = ("host", "512 bits", "avx2", "sse")
# For a longer search, set MINIDX_TEST_GRAPHS to the number of graphs.
SEARCH = range(int(os.environ.get("MINIDX_TEST_GRAPHS", 0)))
SEEDS = SEARCH or (3, 9, 20, 65, 67, 70, 100)
NESTED_SEEDS = SEARCH or (10, 32, 102)


@pytest.fixture
def random_plan(seed, compile_for, batch_by, monkeypatch, request):
    """The seed chooses the target, the batching, the layout and how threads share the work."""
    compile_for(TARGETS[seed // 4 % 4])
    batch_by(("tiles", "rows", "groups", "two tiles", "rows")[(seed + seed // 5) % 5])
    if seed // 3 % 2:
        request.getfixturevalue("channels_last")
    if seed % 7 < 4:
        monkeypatch.setattr(plan, "_WORTH_SHARING_CYCLES", 0)
    if seed // 2 % 2:
        monkeypatch.setattr(wide_layers, "_is_wide", lambda *_: True)


@pytest.mark.parametrize("seed", SEEDS)
def test_native_code_agrees_and_stays_in_its_memory(seed, random_plan, eager_threads, monkeypatch):
    dtype = "float64" if seed % 3 else "float32"

    def run(**options):
        net, rule = random_graph(seed), TangledRule(seed)
        return behaviour(net, rule, (1, 5, 33, 150), dtype=dtype, **options)

    alone = run(backend="native", threads=1)
    assert_same_behaviour(alone, run(backend="numpy"), dtype)
    guard_memory(monkeypatch)
    np.testing.assert_equal(run(backend="native", threads=3), alone)
    assert 3 in eager_threads


@pytest.mark.parametrize(
    ("graph", "seed"),
    [*((random_graph, k) for k in SEEDS), *((random_nested_graph, k) for k in NESTED_SEEDS)],
)
def test_gradients_match_finite_differences(graph, seed, monkeypatch):
    monkeypatch.setattr(ops, "stop_gradient", lambda x: x)
    model = ready_model(graph(seed), backend="numpy", dtype="float64")
    (x, y), start = rows_for(model, 3), model.params.to_vector()
    direction = np.random.default_rng(seed).normal(size=start.shape)

    def moved_by(distance):
        model.params.assign(start + distance * direction)
        return model.loss_and_grads(x, y, mx.MSE(), seed=1)

    slope = (moved_by(1e-7)[0] - moved_by(-1e-7)[0]) / 2e-7
    assert moved_by(0)[1].to_vector() @ direction == pytest.approx(slope, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("seed", NESTED_SEEDS)
def test_scans_and_derivatives_agree_everywhere(seed, random_plan, eager_threads, monkeypatch):
    def run(backend, dtype="float64", *, reference=False, **options):
        net = random_nested_graph(seed, reference=reference)
        model = ready_model(net, backend=backend, dtype=dtype, **options)
        x, y = rows_for(model, 37 if seed % 7 else 1)
        loss, grads = model.loss_and_grads(x, y, mx.MSE())
        return {"output": model(x), "grads": np.append(grads.to_vector(), loss)}

    expected = run("numpy")
    assert_same_behaviour(run("numpy", reference=True), expected, "float64")
    guard_memory(monkeypatch)
    assert_same_behaviour(run("native", threads=1 + seed % 2), expected, "float64")
    if seed % 6 == 2:
        with emulator.emulating():
            assert_same_behaviour(run("cuda", "float32"), run("numpy", "float32"), "float32")


@pytest.mark.parametrize("seed", NESTED_SEEDS[::2])
def test_exported_c_gives_the_models_outputs(seed, tmp_path):
    model, x = model_and_rows(random_nested_graph(seed))
    mx.export_c(model, tmp_path / "net.h")
    found = Program(tmp_path, {"net": model}).build()("net", x)
    assert_same_behaviour({"output": found}, {"output": model(x)}, "float32")
