"""Train a net, export it as C in float and in int8, then compile both and run them. Needs `cc`.

The net replaces firmware that converts a thermistor's two raw readings into a temperature.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import minidx as mx

MAIN = r"""
#include <stdio.h>

#define SENSOR_SELF_CHECK
#define SENSOR_INT8_SELF_CHECK
#include "sensor.h"
#include "sensor_int8.h"

int main(void) {
    const float readings[SENSOR_INPUT_SIZE] = {1200.0f, 3.3f};
    float exact, rounded;
    if (sensor_self_check() || sensor_int8_self_check()) return 1;
    sensor_forward(readings, &exact);
    sensor_int8_forward(readings, &rounded);
    printf("C, float: %.3f\nC, int8:  %.3f\n", exact, rounded);
    return 0;
}
"""

compiler = shutil.which("cc") or sys.exit("this example needs a C compiler on the path as `cc`")

# The inputs are the millivolts across a thermistor in a voltage divider, and the supply in volts.
x = np.random.default_rng(0).uniform([400, 3.0], [2400, 3.6], (2000, 2))
resistance = x[:, 0] / (1000 * x[:, 1] - x[:, 0])
celsius = 1 / (1 / 298.15 + np.log(resistance) / 3950) - 273.15

net = mx.Standardize(2) >> mx.Linear(2, 16) >> mx.Tanh() >> mx.Linear(16, 1) >> mx.Unstandardize(1)
model = net.build(seed=0)
optimizer = mx.Adam(mx.CosineDecay(0.03, 1e-4, steps=2000))
mx.Trainer(model, mx.MSE(), optimizer).fit(x, celsius, epochs=50, batch_size=50)

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    print(mx.export_c(model, folder / "sensor.h", "sensor"))
    print(mx.export_c(model, folder / "sensor_int8.h", "sensor", integers="int8", calibration=x))
    (folder / "main.c").write_text(MAIN)
    flags = ["-std=c99", "-O2", "-Wall", "-Wextra", "-pedantic"]
    subprocess.run([compiler, *flags, "main.c", "-lm", "-o", "main"], cwd=folder, check=True)
    print(f"\nPython:   {model([1200, 3.3])[0]:.3f}")
    print(subprocess.check_output([folder / "main"], text=True), end="")
