"""A model as a PyTorch module with the same weights."""

import torch
from torch import nn

import minidx as mx


class _Function(nn.Module):
    """`function` takes the input and the members."""

    def __init__(self, function, *members):
        super().__init__()
        self.function, self.members = function, nn.ModuleList(members)

    def forward(self, x):
        return self.function(x, *self.members)


def _convolution(layer):
    kind, window = getattr(nn, type(layer).__name__), layer._window()
    sizes = layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride
    if layer.padding != "same" or layer.stride == 1:
        return kind(*sizes, window.before, groups=layer.groups)
    pads = []

    def padded(x, conv):
        for size, k, step in zip(x.shape[2:], window.kernel, window.stride, strict=True):
            total = max(k - (int(size) % step or step), 0)
            pads[:0] = (
                [total // 2, total - total // 2] if len(pads) < 2 * len(window.kernel) else []
            )
        return conv(nn.functional.pad(x, pads))

    return _Function(padded, kind(*sizes, groups=layer.groups))


def _module(layer):
    match layer:
        case mx.Sequential():
            return nn.Sequential(*map(_module, layer.layers))
        case mx.Fork():
            return _Function(lambda x, *each: [f(x) for f in each], *map(_module, layer.branches))
        case mx.Add():
            return _Function(lambda x: x[0] + x[1])
        case mx.Linear(inputs, outputs):
            return nn.Linear(inputs, outputs)
        case mx.Conv1d() | mx.Conv2d():
            return _convolution(layer)
        case mx.BatchNorm(channels):
            return nn.BatchNorm2d(channels)
        case mx.GRU(inputs, hidden) | mx.LSTM(inputs, hidden):
            inner = getattr(nn, type(layer).__name__)(inputs, hidden, batch_first=True)
            return _Function(lambda x, inner: inner(x)[0], inner)
        case mx.GlobalAvgPool():
            return _Function(lambda x: x.mean(tuple(range(2, x.ndim))))
    return getattr(nn, type(layer).__name__)()


def twin(model):
    module = _module(model.net)
    theirs = [a for name, a in module.state_dict().items() if "num_batches" not in name]
    ours = model.state_dict()
    for tensor, name in zip(theirs, ours, strict=True):
        tensor.copy_(torch.tensor(ours[name]))
    return module
