"""How much a file of 100 nets of 30 layers adds to mypy's time, with the plugin on.

minidx itself is in mypy's cache, as it is in daily use.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NETS, LAYERS, REPEATS = 100, 30, 5
HEADER = "import minidx as mx\n"


def layers(width: int) -> list[str]:
    """A convolutional net whose sizes all depend on `width`, so that no two nets share work."""
    found = [f"Conv2d(3, {width}, 3, padding=1)", "ReLU()", "MaxPool2d(2)", "Flatten()"]
    size = f"{width} * 8 * 8"
    while len(found) < LAYERS:
        following = str(width * LAYERS + len(found))
        found += [f"Linear({size}, {following})", "Tanh()"]
        size = following
    return [f"mx.{layer}" for layer in ("Input(3, 16, 16)", *found)]


def program(form: str) -> str:
    nets = [layers(width) for width in range(1, NETS + 1)]
    written = (" >> ".join(n) if form == ">>" else f"mx.Sequential({', '.join(n)})" for n in nets)
    return HEADER + "".join(f"net_{k} = {net}\n" for k, net in enumerate(written))


def seconds(folder: Path, source: str) -> float:
    """The median time of checking `source` afresh."""
    environment = os.environ | {"MYPYPATH": str(Path(__file__).resolve().parents[1])}
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "nets.py"]
    times = []
    for run in range(REPEATS):
        (folder / "nets.py").write_text(f"{source}# run {run}\n")
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "mypy.ini").write_text("[mypy]\nstrict = True\nplugins = minidx.mypy\n")
        empty = seconds(folder, HEADER)
        print(f"a file with no nets: {empty:.2f} s")
        for form in (">>", "Sequential(...)"):
            added = seconds(folder, program(form)) - empty
            print(f"{NETS} nets of {LAYERS} layers, written with {form}: +{added:.2f} s")
