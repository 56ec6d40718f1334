import re
import runpy
import shutil
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_example_trains_exports_compiles_and_runs(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/export_c.py")
    python, exact, rounded = map(float, re.findall(r": +([\d.]+)$", capsys.readouterr().out, re.M))
    assert python == pytest.approx(38.15, abs=0.5)  # by the thermistor's formula
    assert exact == pytest.approx(python, abs=0.002)
    assert rounded == pytest.approx(python, abs=0.2)
