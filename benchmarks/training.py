"""Training: a step inside `fit` beside the peers, threads, and `step` from a Python loop."""

import contextlib
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import minidx as mx
from benchmarks import peak, peers
from benchmarks.timing import micros, on_cores, print_table, race, repeated
from benchmarks.workloads import WORKLOADS

PEERS = {"PyTorch": peers.in_torch, "JAX": peers.in_jax, "scikit-learn": peers.in_sklearn}


def trainer_for(workload, threads, dtype="float32"):
    model = workload.net.build(threads=threads, dtype=dtype)
    return mx.Trainer(model, workload.loss, mx.Adam(1e-3))


def fitting(workload, x, y, threads, dtype="float32"):
    trainer = trainer_for(workload, threads, dtype)
    return lambda epochs: trainer.fit(
        x, y, epochs=epochs, batch_size=workload.batch_size, progress=False
    )


def step_times(workload):
    """Each rival's seconds a step, and the core's peak rate, which drifts, in the same turns."""
    (x, y), model = workload.data(), workload.net.build()
    loss, _ = model.loss_and_grads(
        x[: workload.batch_size], y[: workload.batch_size], workload.loss
    )
    rivals = {"minidx": fitting(workload, x, y, 1)}
    for name, peer in PEERS.items():
        if found := peer(workload, model, x, y):
            their_loss, rivals[name] = found
            if their_loss is not None and not math.isclose(their_loss, loss, rel_tol=1e-4):
                raise SystemExit(f"{workload.name}: {name}'s loss is {their_loss}, ours is {loss}")
    rivals["peak"], operations = peak.rival()
    epochs = race(rivals)
    flops = operations / epochs.pop("peak")
    return {name: epoch / workload.steps for name, epoch in epochs.items()}, flops


def against_peers(names):
    """Prints the table, and gives each workload's times."""
    results = {}

    def row(workload):
        times, flops = step_times(workload)
        results[workload.name] = times
        best = min(times[name] for name in PEERS if name in times)
        share = workload.product_flops() / times["minidx"] / flops
        cells = (micros(times[name]) if name in times else "" for name in ("minidx", *PEERS))
        ratio = f"{best / times['minidx']:.2f}x"
        return workload.name, *cells, ratio, f"{share:.0%} of {flops / 1e9:.0f}"

    header = ("µs a step, one core", "minidx", *PEERS, "Against the fastest", "Of peak GFLOP/s")
    print_table(header, (row(WORKLOADS[name]) for name in names))
    return results


def _side_by_side(*runs):
    def run(epochs):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda each: each(epochs), runs))

    return run


@contextlib.contextmanager
def _busy_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def with_threads(names):
    """Two separate runs at once share nothing, so they show what the second core is worth."""

    def row(workload):
        x, y = workload.data()
        rivals = {count: fitting(workload, x, y, count) for count in (1, 2, None)}
        rivals["pair"] = _side_by_side(rivals[1], fitting(workload, x, y, 1))
        with on_cores(2):
            one, two, default, pair = race(rivals).values()
            with _busy_core():
                alone, crowded = race({1: rivals[1], None: rivals[None]}).values()
        gains = (one / two, one / default, 2 * one / pair, alone / crowded)
        return workload.name, micros(one / workload.steps), *(f"{gain:.2f}x" for gain in gains)

    header = ("Two cores", "µs, 1 thread", "Gain of 2", "Of the default", "Of two separate runs")
    header += ("Of the default, one core busy",)
    print_table(header, (row(WORKLOADS[name]) for name in names))


def in_bfloat16(names):
    def row(workload):
        x, y = workload.data()
        times = race(
            {dtype: fitting(workload, x, y, 1, dtype) for dtype in ("float32", "bfloat16")}
        )
        cells = (micros(epoch / workload.steps) for epoch in times.values())
        return workload.name, *cells, f"{times['float32'] / times['bfloat16']:.2f}x"

    header = ("µs a step, one core", "float32", "bfloat16", "Gain")
    print_table(header, (row(WORKLOADS[name]) for name in names))


def from_python():
    workload = WORKLOADS["digits"]
    (x, y), trainer = workload.data(workload.batch_size), trainer_for(workload, 1)
    _, _, step, *tensors = peers.torch_parts(workload, trainer.model, x, y)
    times = race({"minidx": repeated(trainer.step, x, y), "PyTorch": repeated(step, *tensors)})
    ratio = f"{times['PyTorch'] / times['minidx']:.1f}x"
    row = ("`trainer.step`, digits", *map(micros, times.values()), ratio)
    print_table(("µs", *times, "Ratio"), [row])
