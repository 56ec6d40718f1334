import shutil
import subprocess

import numpy as np
import pytest

from minidx.compiler.backends.numpy import evaluate
from minidx.compiler.c.expressions import CExpressions, grouped, index_literal
from minidx.compiler.graph.tensor import constant, elementwise
from minidx.compiler.graph.traversal import topological

VALUES = [1e30, 1e-30, -0.0, 0.0, 0.1, -3.0, 1e-42, 16777216.0, np.inf, -np.inf, np.nan]
UNARY = ["copy", "detach", "neg", "abs", "relu", "sqrt", "round"]
UNARY += ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos", "atan", "erf"]
BINARY = ["add", "sub", "mul", "div", "pow", "maximum", "less", "less_equal", "equal"]


def printed(expressions, folder):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    lines = "".join(f'printf("%a\\n", (double)({text}));\n' for text in expressions)
    headers = "".join(f"#include <{name}.h>\n" for name in ("math", "stdint", "stdio"))
    (folder / "main.c").write_text(f"{headers}int main(void) {{\n{lines}}}\n")
    subprocess.run(["gcc", "-std=c99", "-w", "main.c", "-lm"], cwd=folder, check=True)
    output = subprocess.check_output([folder / "a.out"], text=True)
    return np.array([float.fromhex(line) for line in output.split()])


@pytest.fixture(params=[("float", np.float32), ("double", np.float64)], ids=lambda p: p[0])
def precision(request):
    return CExpressions(request.param[0]), np.dtype(request.param[1])


def test_literals_round_trip(precision, tmp_path):
    c, dtype = precision
    values = np.array([*VALUES, *np.exp(np.random.default_rng(0).normal(0, 20, 200))], dtype)
    found = printed(map(c.literal, values), tmp_path)
    assert found.astype(dtype).tobytes() == values.tobytes()


def test_functions_mean_what_the_reference_says(precision, tmp_path):
    c, dtype = precision
    numbers, wholes = [-200.0, -0.5, 0.0, 0.75, 3000.0, np.nan], [-(2**31), -7, 2**31 - 1]
    cases = [(name, (a,), False) for name in UNARY for a in numbers]
    cases += [(name, (a, b), False) for name in BINARY for a in numbers for b in numbers]
    cases += [("where", (a, 1.0, 2.0), False) for a in numbers]
    cases += [(name, (a, 9), True) for name in ("add", "mul", "xor", "shift_right") for a in wholes]
    cases += [("to_float", (-7,), False), ("to_index", (-7.0,), True)]
    texts, expected = [], []
    for name, operands, is_int in cases:
        kind = "int32" if is_int else "float"
        literals = [index_literal(a) if isinstance(a, int) else c.literal(a) for a in operands]
        texts.append(c.apply(name, literals, kind))
        nodes = [constant(a, dtype="int32" if isinstance(a, int) else "float") for a in operands]
        node = elementwise(name, *nodes, dtype=kind)
        expected.append(evaluate(topological([node]), None, 1, dtype)[node].item())
    rtol = 4 * np.finfo(dtype).eps
    np.testing.assert_allclose(printed(texts, tmp_path), expected, rtol=rtol)


def test_only_compound_operands_get_parentheses():
    for text in ("x", "w[3 * i + 1]", "expf(-(a + b))", "1e-30f", "0.5f", "(float)q[i]"):
        assert grouped(text) == text
    for text in ("-x", "f(a) + f(b)", "(float)(i + 1) * 2", "a[0] * b[1]"):
        assert grouped(text) == f"({text})"
