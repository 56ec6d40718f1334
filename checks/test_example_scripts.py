"""The examples run as a user runs them, and reach what they claim."""

import gzip
import re
import runpy
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import minidx as mx

EXAMPLES = Path(__file__).parents[1] / "examples"
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr()

    return run


def figures(label, text):
    """The decimal numbers on the line that starts with `label`."""
    (line,) = (line for line in text.splitlines() if line.startswith(label))
    return [float(number) for number in re.findall(r"-?\d+\.\d+", line)]


def test_digits(run):
    out, progress_bar = run("digits.py")
    assert figures("held-out accuracy", out)[0] >= 96
    assert "native back end" in out
    assert "100%" in progress_bar
    assert mx.load("digits.safetensors").output_shape == (10,)


def test_modular_addition(run):
    assert "sums right: 100 of 100" in run("modular_addition.py").out


def test_gradients(run):
    out = run("gradients.py").out
    assert figures("second task alone", out)[0] < 20
    assert min(figures("reconciled", out)) > 80
    assert figures("cosine in the last layer", out)[0] < 0


def test_lenet_on_the_bundled_digits(run):
    assert figures("test accuracy", run("lenet.py").out)[0] > 95


def test_lenet_on_a_folder(run, tmp_path):
    with pytest.raises(SystemExit, match="no file named train-images"):
        run("lenet.py", ".")
    labels = np.arange(500, dtype=np.uint8) % 2
    images = np.zeros((500, 28, 28), np.uint8)
    images[labels == 0, 14], images[labels == 1, :, 14] = 255, 255
    for name, array in (("images-idx3-ubyte", images), ("labels-idx1-ubyte", labels)):
        header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
        (tmp_path / f"train-{name}.gz").write_bytes(gzip.compress(header + array.tobytes()))
        (tmp_path / f"t10k-{name}").write_bytes(header + array.tobytes())
    assert figures("test accuracy", run("lenet.py", ".").out) == [100]


@needs_cc
def test_nnue(run):
    out = run("nnue.py").out
    assert figures("correlation with material", out)[0] > 0.95
    assert figures("C and the model differ", out)[0] < 2
    assert Path("quantised.bin").stat().st_size % 64 == 0


@needs_cc
def test_nnue_on_a_file(run, tmp_path):
    lines = [
        "4k3/8/8/8/8/8/8/Q3K3 b - - 0 1 | 900 | 1.0",
        "",
        "4k2r/8/8/8/8/8/8/4K3 w k - 0 1|-500|0",
    ]
    (tmp_path / "games.txt").write_bytes("\r\n".join(lines * 100).encode("utf-8-sig"))
    first, last = figures("loss", run("nnue.py", "games.txt").out)
    assert last < 0.5 * first
    (tmp_path / "games.txt").write_text(f"{lines[0]}\n4k3/8/8 w - - 0 1 | 0 | 0.5")
    with pytest.raises(SystemExit, match="line 2"):
        run("nnue.py", "games.txt")


def test_burgers(run):
    assert figures("relative L2 error", run("burgers.py", "500").out)[0] < 2e-3
    assert Path("burgers.png").stat().st_size > 10_000


def test_surrogate(run):
    out = run("surrogate.py").out
    assert figures("values and gradients", out)[0] < 0.3 * figures("values alone", out)[0]
    assert figures("at the surrogate's minimum", out)[0] < 0.41


@needs_cc
def test_distortion(run):
    out = run("distortion.py").out
    assert figures("error-to-signal ratio", out)[0] < 0.01
    assert "times real time at 48 kHz" in out


def test_forecast(run):
    ours, naive = figures("mean absolute error", run("forecast.py").out)
    assert ours < 0.8 * naive
    assert Path("forecast.png").stat().st_size > 10_000


def test_sorting(run):
    assert figures("sorted without a mistake", run("sorting.py").out)[0] > 97


def test_custom_layer(run):
    out = run("custom_layer.py").out
    assert figures("held-out R2", out)[0] > 0.99
    assert '{"type": "Snake", "features": 32' in out


def test_ppo(run):
    assert figures("mean episode length", run("ppo.py").out)[0] >= 475


def test_pcgrad(run):
    assert min(figures("held-out accuracy", run("pcgrad.py").out)) > 94


def test_dp_sgd(run):
    assert figures("held-out accuracy", run("dp_sgd.py").out)[0] > 88


def test_maml(run):
    before, after = figures("error on new waves", run("maml.py").out)
    assert after < 0.25 * before


def test_gan(run):
    out = run("gan.py").out
    assert figures("radius", out)[:2] == pytest.approx([2, 0.1], abs=0.08)
    assert figures("share in each eighth", out)[0] > 8


def test_vae(run):
    ours, linear = figures("held-out squared error", run("vae.py").out)
    assert ours < 0.9 * linear


@needs_cc
def test_error_bars(run):
    out = run("error_bars.py").out
    assert 85 <= figures("the 90% intervals", out)[0] <= 95
    narrowest, widest = figures("their half-widths", out)
    assert widest > 10 * narrowest


def test_ude(run):
    found, truth = figures("g / L", run("ude.py").out)
    assert found == pytest.approx(truth, rel=0.005)


def test_fourier_operator(run):
    out = run("fourier_operator.py").out
    assert max(figures(f"relative error on {n} ", out)[0] for n in (32, 128)) < 0.02


def test_flow(run):
    out = run("flow.py").out
    found, best = figures("log-density", out)
    assert best - 0.2 < found < best + 0.03
    assert figures("samples within", out)[1] > 90


def test_graph_net(run):
    assert figures("distances right", run("graph_net.py").out)[0] > 98
