"""Weights go from PyTorch to minidx and back, and give the same outputs."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import minidx as mx
from tests.layer_table import ready_model, rows_for

PAIRS = {
    "dense": (
        mx.Sequential(
            mx.Linear(5, 8) >> mx.BatchNorm(8) >> mx.GELU(),
            mx.Dropout(0.5),
            mx.LayerNorm(8),
            mx.Dense(8, 6),
            mx.RMSNorm(6),
        ),
        lambda: nn.Sequential(
            nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.GELU()),
            nn.Dropout(0.5),
            nn.LayerNorm(8),
            nn.Linear(8, 6, bias=False),
            nn.RMSNorm(6, eps=1e-6),
        ),
    ),
    "convolutional": (
        mx.Sequential(
            mx.Input(2, 8, 8),
            mx.Conv2d(2, 3, (3, 2), padding=1),
            mx.BatchNorm(3),
            mx.MaxPool2d(2),
            mx.Reshape(3, 16),
            mx.Conv1d(3, 2, 3, stride=2, bias=False),
            mx.Flatten(),
            mx.Linear(14, 4),
        ),
        lambda: nn.Sequential(
            nn.Conv2d(2, 3, (3, 2), padding=1),
            nn.BatchNorm2d(3),
            nn.MaxPool2d(2),
            nn.Flatten(2),
            nn.Conv1d(3, 2, 3, stride=2, bias=False),
            nn.Flatten(),
            nn.Linear(14, 4),
        ),
    ),
}


def assert_agree(model, module):
    x = rows_for(model, 6)[0].astype(np.float32)
    np.testing.assert_allclose(model(x), module.eval()(torch.tensor(x)).detach(), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", PAIRS)
def test_from_pytorch(name, dtype, tmp_path):
    torch.manual_seed(0)
    net, make = PAIRS[name]
    model, module = net.build(backend="numpy"), make()
    module(torch.randn(16, *model.input_shape))  # moves BatchNorm's statistics
    save_file(module.to(dtype).state_dict(), tmp_path / "weights.safetensors")
    mx.import_torch(model, tmp_path / "weights.safetensors")
    assert_agree(model, module.float())


@pytest.mark.parametrize("name", PAIRS)
def test_to_pytorch(name, tmp_path):
    net, make = PAIRS[name]
    model, module = ready_model(net, backend="numpy"), make()
    model.save(tmp_path / "model.safetensors")
    module.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=True)
    assert_agree(model, module)
