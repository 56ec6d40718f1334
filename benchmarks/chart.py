"""The README's chart: how many times as long as minidx each peer takes for a training step."""

from matplotlib import rc_context
from matplotlib.figure import Figure

_COLOURS = {"PyTorch": "#d55e00", "JAX": "#0072b2", "scikit-learn": "#e69f00"}


def draw(results, path):
    named = {name: times for name, times in results.items() if name.isalpha()}
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    for offset, (peer, colour) in enumerate(_COLOURS.items(), -1):
        ratios = {k: t[peer] / t["minidx"] for k, t in enumerate(named.values()) if peer in t}
        places = [k + 0.27 * offset for k in ratios]
        heights = [ratio - 1 for ratio in ratios.values()]
        bars = axes.bar(places, heights, 0.25, bottom=1, color=colour, label=peer)
        labels = [f"{ratio:.{int(ratio < 10)}f}" for ratio in ratios.values()]
        axes.bar_label(bars, labels, fontsize=8)
    axes.set(yscale="log", ylabel="Time a step (minidx = 1)", title="Training on one core")
    axes.set_xticks(range(len(named)), named)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "minidx"}):
        figure.savefig(path, metadata={"Date": None} if str(path).endswith("svg") else None)
