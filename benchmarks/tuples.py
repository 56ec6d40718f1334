"""The overhead of tuples, sparse embeddings and hand-written loops, each beside a baseline."""

import numpy as np

import minidx as mx
from benchmarks.timing import micros, print_table, race, repeated

TRUNK = mx.Linear(4, 64) >> mx.Tanh() >> mx.Linear(64, 64) >> mx.Tanh()
BATCH_SIZE, STEPS = 64, 2000


def _fitting(net, loss, x, y):
    trainer = mx.Trainer(net.build(threads=1), loss, mx.Adam())
    return lambda epochs: trainer.fit(x, y, epochs=epochs, batch_size=BATCH_SIZE, progress=False)


def _two_heads(rng):
    x, y = (rng.random((STEPS * BATCH_SIZE, n), np.float32) for n in (4, 3))
    heads, pair = (mx.Linear(64, 2), mx.Linear(64, 1)), (y[:, :2].copy(), y[:, 2:].copy())
    forked = _fitting(TRUNK >> mx.Fork(*heads), mx.MultiLoss(mx.MSE(), mx.MSE()), x, pair)
    joined = _fitting(TRUNK >> mx.Concat(*heads), mx.MSE(), x, y)
    yield "A step of two heads with `Fork`", "With `Concat`", forked, joined, STEPS


def _tables(rng):
    def rivals(rows):
        table = mx.Embedding(rows, 16, sparse=True)
        net = (
            mx.Input(2)
            >> table
            >> mx.Flatten()
            >> mx.Linear(32, 64)
            >> mx.ReLU()
            >> mx.Linear(64, 1)
        )
        x = rng.integers(0, rows, (STEPS * BATCH_SIZE, 2), np.int32)
        y = rng.random((len(x), 1), np.float32)
        trainer = mx.Trainer(net.build(threads=1), mx.MSE(), mx.Adam())
        batches = [*zip(np.split(x, STEPS), np.split(y, STEPS), strict=True)]
        return _fitting(net, mx.MSE(), x, y), repeated(lambda: [trainer.step(*b) for b in batches])

    for way, *pair in zip(("fit", "step"), rivals(100_000), rivals(1000), strict=True):
        yield f"A step in `{way}`, sparse embedding of 100,000 rows", "1,000 rows", *pair, STEPS


def _loops(rng):
    model, other = ((TRUNK >> mx.Linear(64, 2)).build(seed, threads=1) for seed in (0, 1))
    mine, theirs = model.params.to_vector(), other.params.to_vector()

    def flat_merge():
        mine[...] = 0.99 * mine + 0.01 * theirs

    merge = repeated(model.params.merge, other.params, 0.01)
    name = f"`params.merge` of {len(mine):,} parameters"
    yield name, "Flat NumPy arrays", merge, repeated(flat_merge), 1
    x, incoming = rng.random(4, np.float32), np.ones(2, np.float32)
    backprop = repeated(model.backprop, x, incoming)
    yield "`backprop` of one sample", "`model(x)`", backprop, repeated(model, x), 1


def main():
    def rows():
        for cases in (_two_heads, _tables, _loops):
            for name, baseline, ours, theirs, steps in cases(np.random.default_rng(0)):
                first, second = race({name: ours, baseline: theirs}).values()
                ratio = f"{first / second:.2f}x"
                yield name, micros(first / steps), baseline, micros(second / steps), ratio

    print_table(("One core", "µs", "Baseline", "µs", "Ratio"), rows())
