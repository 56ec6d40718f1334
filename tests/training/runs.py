"""A small run with everything that makes resuming hard: masks, statistics and a schedule."""

import numpy as np

import minidx as mx

NET = (
    mx.Standardize(4)
    >> mx.Linear(4, 8)
    >> mx.BatchNorm(8)
    >> mx.Tanh()
    >> mx.Dropout(0.2)
    >> mx.Linear(8, 3)
)
RATE = mx.CosineDecay(0.05, 0.001, 60)
ADAM = mx.Adam(RATE)


def labelled(rows=50, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32)
    return x, (x[:, 0] > 0).astype(int) + (x[:, 1] > 0)


X, Y = labelled()


def new_trainer(backend="numpy", optimizer=ADAM, net=NET, seed=7):
    return mx.Trainer(net.build(backend=backend), mx.CrossEntropy(), optimizer, seed)


def bits(trainer):
    """The weights, the statistics and the step, in a form that `==` compares exactly."""
    arrays = trainer.model.state_dict()
    return {name: array.tobytes() for name, array in arrays.items()}, trainer.steps


def scripted(*scores):
    """A metric that gives these values in turn."""
    remaining = iter(scores)
    return lambda outputs, y: next(remaining)
