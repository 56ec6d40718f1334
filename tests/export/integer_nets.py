"""Seeded nets of odd sizes, and the integers that their headers must give."""

import numpy as np

import minidx as mx
from minidx.export.freezing import freeze, with_late_reshapes
from minidx.export.graph import exportable
from minidx.export.integers.quantizer import quantized
from minidx.export.integers.stages import staged
from tests.export.cases import model_and_rows

FORMS = [("int8", "int8"), ("int8", "int16"), ("int16", "int16")]


def random_net(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def activation():
        return pick(mx.ReLU(), mx.ReLU(), mx.ReLU6(), mx.Tanh(), mx.SiLU(), mx.LeakyReLU())

    width, other = (int(n) for n in rng.integers(3, 14, 2))
    if seed % 4 == 3:
        cell = pick(mx.RNN, mx.GRU, mx.LSTM)(other, width)
        return (
            mx.Input(6, 3)
            >> mx.Linear(3, other)
            >> activation()
            >> cell
            >> mx.Last()
            >> mx.Linear(width, 3)
        )
    net = mx.Input(2, *(int(n) for n in rng.integers(7, 12, 2)))
    net = net >> mx.Conv2d(2, width, pick(3, (4, 2)), pick(1, 2), "same") >> activation()
    for _ in range(2):
        net >>= pick(
            mx.Conv2d(width, width, 3, 1, pick(1, (1, 0)), groups=width) >> mx.BatchNorm(width),
            mx.Residual(
                mx.Conv2d(width, other, 1) >> activation() >> mx.Conv2d(other, width, 3, 1, 1)
            ),
            mx.Conv2d(width, 2 * width, 2, 1, "same", groups=width)
            >> mx.Conv2d(2 * width, width, 1),
            pick(mx.MaxPool2d, mx.AvgPool2d)(3, 1, 1),
            mx.ConvTranspose2d(width, width, 3, 1, 1),
        )
        net >>= pick(activation(), mx.PReLU(width), mx.Identity())
    return net >> mx.AdaptiveAvgPool2d(pick(1, 2)) >> mx.GlobalAvgPool() >> mx.Linear(width, 5)


def raw_program(seed, folder):
    """A C file whose function `call` runs the raw function on `given`, those bytes, and the bytes
    that `found` must then have. The inputs include both extremes."""
    (integers, activations), count = FORMS[seed % 3], 4
    model, x = model_and_rows(random_net(seed), 40)
    report = mx.export_c(
        model, folder / "net.h", integers=integers, activations=activations, calibration=x
    )
    assert not report.float_layers and report.rms_error < 0.1 * model(x).std()
    exact = with_late_reshapes(freeze(exportable(model)))
    first, raw, _ = staged(quantized(exact, integers, f"q{activations[3:]}", {"input": x}).net)
    (given,) = first.in_turn({"input": x[:count] * 1.5}).values()
    given[0], given[1] = np.iinfo(activations).min, np.iinfo(activations).max
    (found,) = raw.in_turn({"raw_input": given}).values()
    (source := folder / "call.c").write_text(f"""#include "net.h"
        {activations}_t given[{count}][{given[0].size}], found[{count}][{found[0].size}];
        void call(void) {{
            for (int k = 0; k < {count}; k++) {report.function}_raw(given[k], found[k]);
        }}
    """)
    return source, given.tobytes(), found.tobytes(), report
