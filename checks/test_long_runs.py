"""Results that take many steps or many runs to show."""

import dataclasses

import numpy as np

import minidx as mx
from minidx import ops, tables


def test_poissons_equation():
    def residual(net, p):
        du = ops.grad(net(p), p)
        laplacian = ops.grad(du[0], p)[0] + ops.grad(du[1], p)[1]
        return laplacian + 2 * np.pi**2 * ops.sin(np.pi * p[0]) * ops.sin(np.pi * p[1])

    net = mx.Linear(2, 20) >> mx.Tanh() >> mx.Linear(20, 20) >> mx.Tanh() >> mx.Linear(20, 1)
    model, rng = net.build(dtype="float64"), np.random.default_rng(0)
    interior, edge, fresh = rng.random((1000, 2)), rng.random((200, 2)), rng.random((5000, 2))
    edge[np.arange(200), np.arange(200) % 2] = np.arange(200) // 2 % 2
    terms = mx.Term(model.derive(residual), interior), mx.Term(model, edge)
    mx.solve(*terms, solver=mx.LevenbergMarquardt(), steps=300)
    exact = np.sin(np.pi * fresh).prod(1)
    assert np.linalg.norm(model(fresh)[:, 0] - exact) / np.linalg.norm(exact) < 1e-4


def test_noise_in_a_tiny_table_gets_no_good_score():
    scores = []
    for seed in range(6):
        a, b = np.random.default_rng(seed).random((2, 10))
        table = {"a": a, "b": b, "y": ["u", "v"] * 5}
        config = dataclasses.replace(tables.suggest(table, "y"), epochs=40)
        scores.append(tables.train(config, table).scores["accuracy"])
    assert np.mean(scores) < 0.62
