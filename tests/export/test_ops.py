"""Every op exports."""

import numpy as np
import onnx
import pytest

import minidx as mx
from tests.export.compiling import Program
from tests.export.test_onnx import run
from tests.op_cases import CASES, MATHEMATICS, X, model_of, together

NAMES, ROWS = [*dict(MATHEMATICS), "Tensor real powers"], X.astype(np.float32)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_as_onnx(name, tmp_path):
    formula, expected = CASES[name]
    mx.export_onnx(model_of(formula), tmp_path / "net.onnx")
    onnx.checker.check_model(tmp_path / "net.onnx", full_check=True)
    assert_close(run(onnx.load(tmp_path / "net.onnx"), ROWS), expected)


def test_as_c(tmp_path):
    model = model_of(together([CASES[name][0] for name in NAMES]))
    mx.export_c(model, tmp_path / "net.h")
    assert_close(Program(tmp_path, {"net": model}).build()("net", ROWS), model(X))
