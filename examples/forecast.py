"""Forecast a day of hourly load from the week before it, with a GRU.

The baseline is the seasonal-naive forecast, which repeats last week. The load is synthetic: daily
and weekly cycles, drifting weather, and noise. Needs the "plot" extra.
"""

import numpy as np
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view

import minidx as mx

DAY, WEEK = 24, 168
rng = np.random.default_rng(0)

hours = np.arange(60 * WEEK)
weather = np.convolve(rng.normal(size=len(hours)), 0.99 ** np.arange(500))[: len(hours)]
rhythm = np.sin(np.pi * hours / DAY) ** 2 * np.where(hours % WEEK < 5 * DAY, 30, 12)
load = 60 + rhythm + 0.7 * weather + rng.normal(0, 1.5, len(hours))

# Each window is a week and the day after it. The test windows come after the training windows.
windows = sliding_window_view(load, WEEK + DAY)
training, test = windows[: 48 * WEEK], windows[49 * WEEK + DAY :]

net = mx.Sequential(
    mx.Standardize(WEEK),
    mx.Reshape(7, DAY),  # one time step for each day
    mx.GRU(DAY, 48),
    mx.Last(),
    mx.Linear(48, DAY),
    mx.Unstandardize(DAY),
)
model = net.build(seed=0)
trainer = mx.Trainer(model, mx.L1(), mx.Adam(mx.CosineDecay(0.005, 0.0, steps=1500)))
trainer.fit(training[:, :WEEK], training[:, WEEK:], epochs=12, batch_size=64)

forecast, naive, true = model(test[:, :WEEK]), test[:, :DAY], test[:, WEEK:]
ours, baseline = (abs(guess - true).mean() for guess in (forecast, naive))
print(f"mean absolute error: {ours:.2f}, against {baseline:.2f} for the seasonal-naive forecast")

figure = Figure(figsize=(9, 3.2), layout="constrained")
axes, days = figure.subplots(), np.arange(WEEK) / DAY
for name, values, style in (("load", true, "k"), ("GRU", forecast, "C0"), ("naive", naive, "C1:")):
    axes.plot(days, values[:WEEK:DAY].ravel(), style, label=name)
axes.set(xlabel="day", ylabel="load", title="Seven forecasts, each a day ahead")
axes.legend()
figure.savefig("forecast.png", dpi=90)
