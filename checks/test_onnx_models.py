"""Other exporters' ONNX files, against onnxruntime and PyTorch."""

import copy
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import minidx as mx
from minidx.shapes.nested import leaves, nested_as
from tests import test_docs
from tests.export.compiling import Program

PUBLIC = sorted((Path(__file__).parents[2] / "shared" / "onnx").glob("*.onnx"))


@pytest.mark.parametrize("path", PUBLIC, ids=lambda path: path.stem)
def test_a_public_model_matches_onnxruntime_in_python_and_in_c(path, tmp_path):
    options = (
        {"sizes": {"sequence": 576}, "constants": {"sr": 16000}} if "silero" in path.name else {}
    )
    model, session = mx.from_onnx(path, **options), onnxruntime.InferenceSession(path)
    rng, ports = np.random.default_rng(0), model.net.inputs
    rows = [rng.normal(0, 0.3, (4, *port.shape)).astype(np.float32) for port in ports]
    x = nested_as(model.input_shape, rows)
    mx.export_c(model, tmp_path / "net.h")
    for found in (model(x), Program(tmp_path, {"net": model}).build("-O1")("net", x)):
        for k in range(4):
            feeds = [
                a[k : k + 1] if port.drops_axis else a[k]
                for a, port in zip(rows, ports, strict=True)
            ]
            feeds += map(np.array, options.get("constants", {}).values())
            named = dict(zip((each.name for each in session.get_inputs()), feeds, strict=True))
            for y, wanted in zip(leaves(found), session.run(None, named), strict=True):
                np.testing.assert_allclose(y[k].ravel(), wanted.ravel(), rtol=1e-4, atol=2e-5)


class Net(nn.Module):
    def __init__(self, f, **parts):
        super().__init__()
        self.f, self.parts = f, nn.ModuleDict(parts)

    def forward(self, x):
        return self.f(x, **self.parts)


def u_net(x, down, up, last):
    small = F.max_pool2d(F.hardswish(down(x)), 2, ceil_mode=True)
    large = F.interpolate(small, size=x.shape[2:], mode="bilinear", align_corners=False)
    return last(
        torch.cat([up(small)[..., :7, :9], large, F.interpolate(x[:, :1], scale_factor=1.0)], 1)
    )


def assigned(x, linear):
    y = linear(x).clone()
    y[:, 1:3] = x[:, :2].cumsum(1)
    return torch.where(y > 0, y**2, y.flip(1)).roll(1, 1)


def scaled(x, linear):
    return F.normalize(linear(x)) * torch.tensor([1.0, 2.0, 3.0]) + 0.5


NETS = {
    "mlp": (
        (5,),
        lambda: nn.Sequential(nn.Linear(5, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 3)),
    ),
    "mobile": (
        (3, 12, 12),
        lambda: nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU6(),
            nn.Conv2d(8, 8, 3, padding=1, groups=8, padding_mode="reflect"),
            nn.GroupNorm(2, 8),
            nn.PReLU(8),
            nn.InstanceNorm2d(8, affine=True),
            nn.PixelShuffle(2),
            nn.AvgPool2d(6),
            nn.Flatten(),
            nn.Linear(8, 4),
            nn.LogSoftmax(1),
        ),
    ),
    "u-net": (
        (2, 7, 9),
        lambda: Net(
            u_net,
            down=nn.Conv2d(2, 4, 3, padding=1),
            up=nn.ConvTranspose2d(4, 3, 2, 2),
            last=nn.Conv2d(8, 1, 1),
        ),
    ),
    "lstm": (
        (6, 3),
        lambda: Net(
            lambda x, rnn: rnn(x)[0][:, -1],
            rnn=nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
        ),
    ),
    "gru": ((6, 3), lambda: Net(lambda x, rnn: rnn(x)[0], rnn=nn.GRU(3, 4, batch_first=True))),
    "transformer": (
        (5, 8),
        lambda: nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)),
    ),
    "assignment": ((4,), lambda: Net(assigned, linear=nn.Linear(4, 5))),
    "constants": ((4,), lambda: Net(scaled, linear=nn.Linear(4, 3))),
}


def exported(name, path, **options):
    torch.manual_seed(0)
    shape, make = NETS[name]
    module, x = make().eval(), torch.randn(6, *shape)
    for weights in module.parameters():  # as after training, since an exporter merges equal arrays
        weights.data += torch.randn_like(weights) / 10
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (x[:1],), path, verbose=False, **options)
    return module, x


@pytest.mark.parametrize("dynamo", [False, True], ids=["TorchScript", "dynamo"])
@pytest.mark.parametrize("name", NETS)
def test_pytorchs_files_give_its_outputs_and_follow_its_steps(name, dynamo, tmp_path):
    module, x = exported(name, tmp_path / "net.onnx", dynamo=dynamo)
    model = mx.from_onnx(tmp_path / "net.onnx", dtype="float64")
    module, x = copy.deepcopy(module).double(), x.double()
    target = torch.randn_like(module(x))
    np.testing.assert_allclose(model(x.numpy()), module(x).detach(), atol=1e-5)
    if name == "mobile":  # the exporters fold its BatchNorm, which changes the parameters
        return
    trainer, optimizer = (
        mx.Trainer(model, mx.MSE(), mx.Adam(0.01)),
        torch.optim.Adam(module.parameters(), 0.01),
    )
    for _ in range(5):
        optimizer.zero_grad()
        (loss := F.mse_loss(module(x), target)).backward()
        optimizer.step()
        assert trainer.step(x.numpy(), target.numpy()) == pytest.approx(loss.item(), rel=1e-4)


def test_batch_norm_is_fine_tuned_as_in_pytorch(tmp_path):
    module, x = exported("mobile", tmp_path / "net.onnx", dynamo=True, optimize=False)
    model, labels = mx.from_onnx(tmp_path / "net.onnx"), torch.arange(6) % 4
    trainer = mx.Trainer(model, mx.CrossEntropy(), mx.SGD(0.1))
    optimizer = torch.optim.SGD(module.train().parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        F.cross_entropy(module(x), labels).backward()
        optimizer.step()
        trainer.step(x.numpy(), labels.numpy())
    found = model.state_dict()
    assert {"1.running_mean", "1.weight", "0.weight"} <= found.keys()
    for name, array in found.items():
        np.testing.assert_allclose(array, module.state_dict()[name], atol=1e-4, err_msg=name)


def test_the_guide(tmp_path, monkeypatch):
    test_docs.test_the_code_runs(test_docs.ROOT / "docs" / "onnx.md", tmp_path, monkeypatch)
