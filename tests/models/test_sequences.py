"""`ops.scan`, and streams in Python and in C."""

import copy
import pickle
import subprocess

import numpy as np
import pytest

import minidx as mx
from minidx import ops
from minidx.compiler.graph.program import feed
from minidx.compiler.graph.traversal import topological
from minidx.functions.arguments import Fed
from minidx.shapes.nested import leaves, map_leaves
from tests.export.cases import SCANS, Formula
from tests.export.compiling import SANITIZED, compile_c
from tests.layer_table import flat, ready_model, rows_at, rows_for


def unrolled(step, state, xs, *, reverse=False):
    ys, count = {}, leaves(xs)[0].shape[0]
    for t in range(count)[:: -1 if reverse else 1]:
        state, ys[t] = step(state, map_leaves(lambda x, t=t: x[t], xs))
    stacked = [
        ops.concat([ops.reshape(y, (1, *y.shape)) for y in column], 0)
        for column in zip(*(leaves(ys[t]) for t in range(count)), strict=True)
    ]
    return state, tuple(stacked) if isinstance(ys[0], tuple) else stacked[0]


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize("name", SCANS)
def test_a_scan_is_its_loop_written_out(name, rows, backend, monkeypatch):
    def results(backend):
        model = ready_model(mx.Input(4, 6) >> Formula(name), dtype="float64", backend=backend)
        x, y = rows_for(model, rows)
        for_x, grads = model.backprop(x, y)
        return flat((model(x), for_x, grads.to_vector()))

    found = results(backend)
    monkeypatch.setattr(ops, "scan", unrolled)
    np.testing.assert_allclose(found, results("numpy"), atol=1e-10)


def backprop_nodes(model):
    arrays = Fed("x", model.input_shape, "float"), Fed("dy", model.output_shape, "float")
    return model._backprop.traced((*arrays, False, None)).program.nodes()


def test_the_size_of_a_recurrent_program_does_not_depend_on_the_length():
    def size(steps):
        model = (mx.Input(steps, 2) >> mx.LSTM(2, 3, 2)).build()
        return len(backprop_nodes(model))

    assert size(3) == size(3000)


class EverySlice(mx.SameShape[mx.NoGrads]):
    def forward(self, x, scope):
        y, steps = ops.tanh(x), x.shape[0]
        return x + sum(y[t] * y[t, 0] + ops.sum(y[t : t + 3], 0) for t in range(steps - 2))


def test_indexing_at_every_step_costs_a_linear_backward_pass():
    def elements(steps):
        model = (mx.Input(steps, 2) >> EverySlice()).build(backend="numpy")
        nodes = backprop_nodes(model)
        return sum(np.prod(node.shape) for node in nodes)

    assert elements(200) < 2.1 * elements(100)


@pytest.mark.parametrize(
    ("step", "state", "message"),
    [
        (lambda h, x: h + x, None, r"must return \(state, y\)"),
        (lambda h, x: (h[:1], x), None, r"has shape \(2,\), but step turns it into \(1,\)"),
        (lambda h, x: (h, x), [0.0], "the state must be a tensor"),
        (lambda h, x: (h - ops.batch_mean(x), x), None, "can't sum over the batch"),
    ],
)
def test_a_mistaken_scan_is_named(step, state, message):
    xs = feed("x", (3, 2))
    with pytest.raises(mx.MinidxError, match=message):
        topological(ops.scan(step, xs[0] if state is None else state, xs))


class Leaky(mx.SameShape[mx.Gradients]):
    """A user's cell, whose first state is learned."""

    def forward(self, x, scope):
        first = scope.parameter("first", x.shape[1:], 0.5)
        return ops.scan(lambda h, x: (0.9 * h + x, h * x), first, x)[1]


def causal(inputs, outputs, kernel, **options):
    return mx.Conv1d(inputs, outputs, kernel, padding="causal", **options)


LENGTH = 40
# Each with its input's and its output's time axis.
STREAMS = {
    "lstm": (mx.Input(LENGTH, 1) >> mx.LSTM(1, 16) >> mx.Linear(16, 1), 0, 0),
    "stacked": (mx.Input(LENGTH, 3) >> mx.Standardize(3) >> mx.GRU(3, 5, 2) >> mx.RNN(5, 2), 0, 0),
    "own cell": (mx.Input(LENGTH, 2) >> Leaky() >> mx.LayerNorm(2) >> mx.Softmax(), 0, 0),
    "square": (mx.Input(LENGTH, LENGTH) >> mx.Transpose() >> mx.GRU(LENGTH, 2), 1, 0),
    "tcn": (
        mx.Input(2, LENGTH)
        >> causal(2, 4, 3)
        >> mx.BatchNorm(4)
        >> mx.Residual(causal(4, 4, 2, dilation=7, groups=2) >> mx.Tanh())
        >> mx.Conv1d(4, 1, 1),
        1,
        1,
    ),
    "mixed": (mx.Input(1, LENGTH) >> causal(1, 3, 4) >> mx.Transpose() >> mx.GRU(3, 2), 1, 0),
    "tokens": (mx.Input(LENGTH) >> mx.Embedding(5, 3) >> mx.LSTM(3, 2), 0, 0),
    "tuples": (
        mx.Input((LENGTH, 1), (LENGTH, 2))
        >> mx.Join()
        >> mx.GRU(3, 4)
        >> mx.Fork(mx.Tanh(), mx.Linear(4, 1)),
        0,
        0,
    ),
}


def signal_for(net, **options):
    model = ready_model(net, **options)
    x = rows_at(rows_for(model, 1)[0], 0)
    return model, x, model(x)


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_gives_the_whole_signals_outputs_however_it_is_cut(name, backend):
    net, takes, gives = STREAMS[name]
    model, x, expected = signal_for(net, dtype="float64", backend=backend)
    stream = model.stream()
    for cuts in ([], [1, 2, 2, 19], range(1, LENGTH)):
        spans = map(range, [0, *cuts], [*cuts, LENGTH])
        blocks = [
            stream(
                map_leaves(
                    lambda a, s=s: a.take([*s], takes) if s else a.take(np.zeros(0, int), takes), x
                )
            )
            for s in spans
        ]
        joined = tuple(
            np.concatenate(parts, gives) for parts in zip(*map(leaves, blocks), strict=True)
        )
        np.testing.assert_allclose(flat(joined), flat((expected, ())), atol=1e-12)
        stream.reset()


def test_a_stream_takes_any_length_and_a_refused_block_changes_nothing():
    x = np.random.default_rng(0).normal(size=(9000, 1))
    stream = (mx.Input(4, 1) >> mx.GRU(1, 3)).build().stream()
    first = stream(x[:5])
    with pytest.raises(mx.DataError, match="nan in row 1"):
        stream([[0.0], [np.nan]])
    with pytest.raises(mx.ShapeError, match=r"takes \(\?, 1\)"):
        stream(x[:, 0])
    expected = (mx.Input(9000, 1) >> mx.GRU(1, 3)).build()(x)
    np.testing.assert_allclose(np.vstack([first, stream(x[5:])]), expected, atol=1e-6)


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_in_c(name, tmp_path):
    net, takes, gives = STREAMS[name]
    model, x, expected = signal_for(net)
    report = mx.export_c(model, tmp_path / "net.h", stream=True)
    arrays = [np.moveaxis(a, takes, 0).reshape(LENGTH, -1) for a in leaves(x)]
    outputs = [np.moveaxis(a, gives, 0).reshape(LENGTH, -1) for a in leaves(expected)]
    lines = ["#define NET_SELF_CHECK", '#include "net.h"', "#include <stdio.h>"]
    for k, a in enumerate(arrays):
        kind, suffix = ("float", "f") if a.dtype.kind == "f" else ("int32_t", "")
        lines += [f"const {kind} x{k}[] = {{{','.join(f'{v}{suffix}' for v in a.ravel())}}};"]
    lines += [f"float out{k}[{a.size}];" for k, a in enumerate(outputs)]
    sides = (("x", arrays), ("out", outputs))
    pointers = [f"{n}{k} + t * {a.shape[1]}" for n, side in sides for k, a in enumerate(side)]
    lines += [
        "int main(void) { net_state state; net_reset(&state);",
        f"for (int t = 0; t < {LENGTH}; t++) net_step(&state, {', '.join(pointers)});",
        *(f"fwrite(out{k}, sizeof out{k}, 1, stdout);" for k in range(len(outputs))),
        f"return net_self_check() || sizeof state != {report.state_bytes}; }}",
    ]
    (tmp_path / "main.c").write_text("\n".join([*lines, ""]))
    for compiler, flags in (("gcc", SANITIZED), ("g++", ["-O3"])):
        found = subprocess.check_output(compile_c(compiler, tmp_path / "main.c", *flags, "-lm"))
        np.testing.assert_allclose(np.frombuffer(found, np.float32), flat((*outputs,)), atol=2e-5)


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (mx.GRU(2, 2) >> mx.GRU(2, 2, bidirectional=True), "layer 1, GRU.*looks ahead"),
        (mx.GRU(2, 2) >> mx.Last(), "layer 1, Last.*one output for each time step"),
        (mx.GRU(2, 2) >> mx.MultiheadAttention(2, 1, causal=True), "layer 1, MultiheadAttention"),
        (mx.PositionalEncoding(2) >> mx.GRU(2, 2), "layer 0, PositionalEncoding.*position"),
        (mx.Transpose() >> mx.Conv1d(2, 2, 3, padding=1), 'layer 1, Conv1d.*padding="causal"'),
        (
            mx.Transpose() >> mx.Conv1d(2, 2, 3, stride=2),
            "layer 1, Conv1d.*one output for each time step",
        ),
        (mx.GRU(2, 2) >> mx.Flatten(), "layer 1, Flatten"),
        (mx.Linear(2, 2) >> mx.Tanh(), "needs no stream"),
    ],
)
def test_a_net_that_is_not_causal_is_refused_by_layer(net, message, tmp_path):
    model = mx.Sequential(mx.Input(6, 2), *net.layers).build()
    for refused in (model.stream, lambda: mx.export_c(model, tmp_path / "net.h", stream=True)):
        with pytest.raises(mx.ConfigError, match=message):
            refused()


def test_a_dense_net_needs_no_stream():
    with pytest.raises(mx.ConfigError, match="needs no stream"):
        mx.Linear(3, 2).build().stream()


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_copy_of_a_stream_continues_on_its_own(backend):
    model = (mx.Input(8, 2) >> mx.GRU(2, 3)).build(backend=backend)
    x, stream = np.random.default_rng(0).normal(size=(8, 2)), model.stream()
    stream(x[:4])
    clones = copy.copy(stream), copy.deepcopy(stream), pickle.loads(pickle.dumps(stream))
    for each in (*clones, stream):
        np.testing.assert_allclose(each(x[4:]), model(x)[4:], atol=1e-6)
