"""Threads, forks, and the floating-point flags of the calling thread."""

import ctypes
import functools
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidx as mx
from minidx.compiler.backends.native import float_mode, jit, target, team, threads
from minidx.compiler.backends.native.builder import I64, PTR, IRFunction, Module
from tests.layer_table import rows_for

NETS = {
    "dense": mx.Linear(200, 99) >> mx.BatchNorm(99) >> mx.Dropout(0.2) >> mx.Linear(99, 3),
    "conv": mx.Input(2, 12, 12) >> mx.Conv2d(2, 9, 3) >> mx.MaxPool2d(2) >> mx.Conv2d(9, 4, 2),
    "sparse": mx.Input(2, 9) >> mx.SparseLinear(300, 150, 9) >> mx.SCReLU() >> mx.Linear(150, 1),
}


def trained(net, count):
    model = net.build(threads=count)
    x, y = rows_for(model, 250)
    trainer = mx.Trainer(model, mx.MSE(), mx.Adam(clip_norm=1))
    return trainer.fit(x, y, epochs=2, batch_size=100).loss, model.params, model(x).tobytes()


@pytest.mark.parametrize("name", NETS)
def test_the_number_of_threads_changes_no_bit(name, eager_threads):
    alone, *together = (trained(NETS[name], count) for count in (1, 2, 3, None))
    assert {2, 3} <= set(eager_threads)
    assert all(found == alone for found in together)


def reports_of_a_team(size):
    """Each thread's count of the team and its floating-point flags, where the caller flushes."""
    module, host = Module(), target.host()
    work, entry = IRFunction(module), IRFunction(module)
    _, thread, count, rows = map(work.parameter, (PTR, I64, I64, PTR))
    (rows + thread * 16).store(count)
    (rows + thread * 16 + 8).store(float_mode.read(work, host))
    with float_mode.flushing_denormals(entry, host):
        team.run_as_team(entry.long(size), host, module.define(work), [entry.parameter(PTR)])
    module.define(entry, "report")
    reports = np.zeros((size, 2), np.int64)
    jit.Library(module.text(), host, "report").entry(ctypes.c_void_p(reports.ctypes.data))
    return reports.T.tolist()


def test_every_thread_starts_and_has_the_callers_floating_point_flags():
    counts, flags = reports_of_a_team(3)
    assert (counts, flags) == ([3] * 3, flags[:1] * 3)


def test_rows_taken_from_a_late_thread_are_done_once(eager_threads):
    # With more threads than cores, some always start after their neighbours have finished.
    counts = (1, 4 * threads.usable_cores() + 1)
    alone, crowded = (NETS["sparse"].build(threads=count) for count in counts)
    x, y = rows_for(alone, 200 * counts[1])
    assert crowded.loss_and_grads(x, y, mx.MSE()) == alone.loss_and_grads(x, y, mx.MSE())
    assert crowded(x).tobytes() == alone(x).tobytes()


def _train_in_child(expected):
    os._exit(int(trained(NETS["dense"], 2) != expected))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_trains_after_its_parent_used_threads(eager_threads):
    expected = trained(NETS["dense"], 2)
    child = multiprocessing.get_context("fork").Process(target=_train_in_child, args=[expected])
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_python_threads_share_a_model():
    model = NETS["dense"].build()
    x, y = rows_for(model, 40)

    def work(k):
        _, grads = model.loss_and_grads(x[k:], y[k:], mx.MSE(), seed=k)
        return [model(x[k]).tobytes() for _ in range(50)], model(x[k:]).tobytes(), grads

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(30))) == list(map(work, range(30)))


def test_the_governor_settles_on_what_is_faster(monkeypatch):
    for pace, best in (({1: 2.0, 4: 1.0}, 4), ({1: 1.0, 4: 9.0}, 1)):
        tuner, used = threads.ThreadTuner(), []
        monkeypatch.setattr(threads.time, "perf_counter", lambda p=pace, u=used: sum(map(p.get, u)))
        for _ in range(200):
            tuner.run(used.append, 4, 1.0)
        assert 190 < used.count(best) < 200


def test_the_tuner_leaves_threads_soon_when_the_machine_gets_busy_and_returns(monkeypatch):
    tuner, times, used = threads.ThreadTuner(), [], []
    monkeypatch.setattr(threads.time, "perf_counter", lambda: sum(times))

    def call(threaded, count):
        times.append(threaded if count > 1 else 1)
        used[-1].append(count)

    for threaded, calls in ((0.8, 200), (2.5, 20), (0.8, 200)):
        used.append([])
        for _ in range(calls):
            tuner.run(functools.partial(call, threaded), 2, 1)
    assert used[1].count(2) <= 2
    assert used[2][-90:].count(2) > 85


def test_decaying_state_skips_the_denormals_and_the_flags_are_restored(backend):
    trainer = mx.Trainer(mx.Dense(1, 1).build(backend=backend), mx.MSE(), mx.SGD(0.1, 0.9))
    trainer.step([[1.0]], [[1.0]])
    # 0.9 times the smallest denormals rounds back to them, so they would stay for good.
    trainer.fit(np.zeros((1200, 1)), np.zeros((1200, 1)), batch_size=1)
    assert not any(state.values.any() for state in trainer._run.states.values())
    assert float("1e-323") * 1.0 != 0
