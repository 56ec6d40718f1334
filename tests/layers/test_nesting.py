"""Layers inside layers: their structure, their names, and how they train."""

import functools
import operator
import pickle
import traceback

import numpy as np
import pytest

import minidx as mx
from tests.layer_table import ready_model, rows_for

A, B = mx.Linear(3, 3), mx.Tanh()


def test_a_chain_extends_only_its_left_side():
    assert mx.Sequential(A, B, A) == (A >> B >> A)
    assert (A >> (B >> A)).layers == (A, mx.Sequential(B, A))
    assert mx.Sequential(A >> B, A >> B).layers == (A >> B, A >> B)
    assert (mx.Input(2, 3) >> A >> B).layers == (A, B)


def test_one_layer_used_twice_has_two_sets_of_parameters():
    first, second = (A >> A).build(backend="numpy").params
    assert first != second


def test_a_mismatch_names_both_layers_their_positions_and_both_shapes():
    with pytest.raises(mx.ShapeError) as caught:
        A >> B >> mx.Linear(4, 1)
    for part in ("layer 0, Linear(3, 3)", "layer 2, Linear(4, 1)", "(3,)", "(4,)"):
        assert part in str(caught.value)


def test_an_open_input_shape_must_be_stated():
    with pytest.raises(mx.ShapeError, match=r"Input\("):
        mx.Conv2d(1, 2, 3).build()


@pytest.mark.parametrize(
    "make",
    [
        lambda: functools.reduce(operator.rshift, [mx.Bias(1)] * 300),
        lambda: functools.reduce(mx.Sequential, [mx.Bias(1)] * 40),
    ],
    ids=["long", "deep"],
)
def test_length_and_nesting_meet_no_limit(make):
    net = make()
    model = pickle.loads(pickle.dumps(mx.from_json(mx.to_json(net)).build(backend="numpy")))
    _, grads = model.loss_and_grads([0.0], [1.0], mx.L1())
    assert list(grads.iter()) == [-1] * repr(net).count("Bias")


def test_names_in_the_state_dict():
    net = mx.Sequential(
        mx.Input(3),
        mx.Frozen(A),
        B,
        mx.LRScale(B >> mx.Dense(3, 3), 0.5),
        mx.Residual(mx.Diag(3)),
        mx.Concat(B, mx.Bias(3)),
        mx.BatchNorm(6),
    )
    assert list(net.build(backend="numpy").state_dict()) == [
        *("0.weight", "0.bias", "2.1.weight", "3.inner.weight", "4.1.bias"),
        *("5.weight", "5.bias", "5.running_mean", "5.running_var"),
    ]


@pytest.mark.parametrize("wrap", [mx.Frozen, mx.Residual, lambda inner: mx.LRScale(inner, 2)])
def test_a_wrapper_keeps_its_inner_layers_parameters(wrap):
    assert wrap(A >> B).build(backend="numpy").params == (A >> B).build(backend="numpy").params


@pytest.mark.parametrize("optimizer", [mx.AdamW(0.1), mx.TrainParams(0.1, l1=0.1, l2=0.1)])
def test_a_frozen_layer_runs_in_inference_mode_and_never_changes(optimizer):
    net = A >> mx.Frozen(A >> mx.BatchNorm(3) >> mx.Dropout(0.5))
    model = ready_model(net, dtype="float64", backend="numpy")
    (x, y), before = rows_for(model, 8), model.state_dict()
    loss, grads = model.loss_and_grads(x, y, mx.MSE())
    assert loss == pytest.approx(np.mean((model(x) - y) ** 2))
    assert grads[1].norm() == 0 < grads[0].norm()

    trainer = mx.Trainer(model, mx.MSE(), optimizer)
    trainer.step(x, y)
    trainer.apply(model.params.copy(), 1.0)
    changed = [name for name, array in model.state_dict().items() if (array != before[name]).any()]
    assert changed == ["0.weight", "0.bias"]


def test_a_frozen_start_of_the_net_costs_no_backward_work():
    def products(net):
        model = net.build(backend="numpy")
        model.loss_and_grads(*rows_for(model, 2), mx.MSE())
        (compiled,) = model._loss_and_grads.traces.values()
        return sum(type(node.op).__name__ == "Contract" for node in compiled.program.nodes())

    assert products(mx.Frozen(A >> A) >> A) == 3 + 1
    assert products(A >> A >> A) == 3 + 3 + 2


def update_of(net, optimizer):
    model = net.build(dtype="float64", backend="numpy")
    before = model.params.copy()
    mx.Trainer(model, mx.MSE(), optimizer).step(*rows_for(model, 4))
    return model.params - before


def test_lr_scale_multiplies_the_final_update():
    plain = update_of(A >> A, mx.Adam(0.1))
    scaled = update_of(mx.LRScale(mx.LRScale(A, 0.5), 0.2) >> A, mx.Adam(0.1))
    plain[0].scale(0.1)
    np.testing.assert_allclose(scaled.to_vector(), plain.to_vector())


def test_lr_scale_leaves_the_penalty_alone():
    update = update_of(mx.LRScale(mx.Dense(3, 3), 0), mx.TrainParams(0.1, l2=0.05))
    start = mx.Dense(3, 3).build(dtype="float64", backend="numpy").params
    np.testing.assert_allclose(update.array, -0.1 * start.array)


def test_a_forgotten_flatten_is_named():
    with pytest.raises(mx.ShapeError, match=r"\(2, 6, 6\); Flatten\(\) before it would fit"):
        mx.Input(1, 8, 8) >> mx.Conv2d(1, 2, 3) >> mx.Linear(72, 3)


@pytest.mark.parametrize("activation", [mx.PReLU(8), mx.Flatten(), mx.Last()], ids=repr)
def test_a_transformers_activation_that_does_not_fit_is_named(activation):
    with pytest.raises(mx.ShapeError, match=r"activation must take and keep shape \(., 8\), but"):
        mx.Input(3, 4) >> mx.TransformerEncoderLayer(4, 2, 8, activation=activation)


def test_channels_last_is_named():
    with pytest.raises(mx.ShapeError, match=r"channels first, as in \(1, 8, 9\), would fit"):
        mx.Input(8, 9, 1) >> mx.Conv2d(1, 2, 3)


@pytest.mark.parametrize(
    ("shape", "layers"),
    [
        ((2, 42), (mx.SparseLinear(84, 32, 42), mx.Flatten(), mx.Linear(64, 6))),
        ((60, 8), (mx.LayerNorm(8), mx.GRU(8, 8))),
    ],
)
def test_a_chain_that_needs_leading_axes_is_told_to_start_with_input(shape, layers):
    advice = rf"more axes than \({shape[-1]},\), start the chain with Input\(\.\.\.\)"
    with pytest.raises(mx.ShapeError, match=advice):
        mx.Sequential(*layers)
    branch = mx.Sequential(mx.Input(*shape), *layers)
    (mx.Input(shape, ()) >> mx.Parallel(branch, mx.Identity())).build()


@pytest.mark.parametrize("start", [A, A >> B, mx.Input(3) >> A >> mx.Flatten()], ids=repr)
def test_input_is_not_advised_where_it_would_not_help(start):
    with pytest.raises(mx.ShapeError, match=r"in_features=3 would fit$"):
        start >> mx.Linear(6, 1)


def test_a_traceback_names_the_public_error():
    with pytest.raises(mx.ShapeError) as caught:
        A >> mx.Linear(4, 1)
    (line,) = traceback.format_exception_only(caught.value)
    assert line.startswith("minidx.errors.ShapeError: ")


def test_a_recurrent_net_without_input_is_shown_a_sequence():
    with pytest.raises(mx.ShapeError, match=r"Input\(time, features\)"):
        mx.GRU(2, 4).build()
