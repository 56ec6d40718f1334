"""Padded sequences, states, the decoder and convolutions' padding, against PyTorch in float64."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import minidx as mx
from minidx.shapes.nested import leaves, map_leaves
from tests.layer_table import ready_model

RNG = np.random.default_rng(0)
X, MEMORY, LENGTHS = RNG.normal(size=(3, 5, 4)), RNG.normal(size=(3, 5, 4)), np.array([2, 5, 1])
IS_PADDING = torch.arange(5) >= torch.tensor(LENGTHS)[:, None]


def assert_same(layer, module, x, call):
    """The outputs, and the gradients of the first."""
    net = mx.Input(*shape_of_a_row(x)) >> layer
    model = ready_model(net, dtype="float64")
    state = {name: torch.tensor(array) for name, array in model.part(0).state_dict().items()}
    module.double().load_state_dict(state)
    expected, found = leaves(call(*leaves(map_leaves(torch.tensor, x)))), model(x)
    for ours, theirs in zip(leaves(found), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-10)
    first = leaves(found)[0]
    expected[0].backward(torch.tensor(np.cos(first)))
    incoming = map_leaves(lambda y: np.cos(y) if y is first else 0 * y, found)
    pairs = zip(model.backprop(x, incoming)[1].leaves(), module.parameters(), strict=True)
    for leaf, parameter in pairs:
        np.testing.assert_allclose(leaf.array, parameter.grad, atol=1e-10)


def shape_of_a_row(x):
    return tuple(map(shape_of_a_row, x)) if isinstance(x, tuple) else x.shape[1:]


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_a_padded_recurrent_layer(name):
    module = getattr(nn, name)(4, 3, 2, bidirectional=True, batch_first=True)

    def call(x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(module(packed)[0], True)

    assert_same(getattr(mx, name)(4, 3, 2, bidirectional=True), module, (X, LENGTHS), call)


def test_a_recurrent_state():
    module = nn.LSTM(4, 3, 2, bidirectional=True, batch_first=True)

    def call(x, *state):
        y, state = module(x, tuple(part.transpose(0, 1) for part in state))
        return y, *(part.transpose(0, 1) for part in state)

    state = (*RNG.normal(size=(2, 3, 4, 3)),)
    assert_same(mx.LSTM(4, 3, 2, bidirectional=True), module, (X, state), call)


def test_a_padded_encoder():
    module = nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True)

    def call(x, lengths):
        return module(x, src_key_padding_mask=IS_PADDING) * ~IS_PADDING[..., None], lengths

    assert_same(mx.TransformerEncoderLayer(4, 2, 6, 0.0), module, (X, LENGTHS), call)


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_decoder(norm_first):
    module = nn.TransformerDecoderLayer(4, 2, 6, 0.0, batch_first=True, norm_first=norm_first)

    def call(x, memory, lengths):
        is_later = torch.ones(5, 5, dtype=torch.bool).triu(1)
        return module(x, memory, is_later, memory_key_padding_mask=IS_PADDING)

    layer = mx.TransformerDecoderLayer(4, 2, 6, 0.0, norm_first=norm_first)
    assert_same(layer, module, (X, (MEMORY, LENGTHS)), call)


@pytest.mark.parametrize("mode", ["circular", "reflect", "replicate"])
def test_padding_modes(mode):
    module = nn.Conv2d(2, 3, 3, 2, (2, 1), padding_mode=mode)
    layer = mx.Conv2d(2, 3, 3, 2, (2, 1), padding_mode=mode)
    assert_same(layer, module, RNG.normal(size=(3, 2, 5, 6)), module)


@pytest.mark.parametrize("padding", ["same", ((4, 5), 1)])
def test_uneven_padding(padding):
    module, x = nn.Conv2d(1, 2, (10, 4), 2), RNG.normal(size=(2, 1, 49, 10))
    layer = mx.Conv2d(1, 2, (10, 4), 2, padding)
    assert_same(layer, module, x, lambda x: module(functional.pad(x, (1, 1, 4, 5))))


def test_ignored_labels_in_a_sequence():
    labels = np.where(RNG.random((3, 4)) < 0.4, -100, RNG.integers(0, 5, (3, 4)))
    model = (mx.Input(5, 4) >> mx.Bias(4) >> mx.ReLU6()).build(dtype="float64")
    weight, x = [1.0, 2, 3, 4, 5], 4 * X
    loss = mx.CrossEntropy(weight, label_smoothing=0.2, ignore_index=-100)
    expected = functional.cross_entropy(
        functional.relu6(torch.tensor(x)),
        torch.tensor(labels),
        torch.tensor(weight).double(),
        label_smoothing=0.2,
    )
    assert model.loss_and_grads(x, labels, loss)[0] == pytest.approx(expected.item())
