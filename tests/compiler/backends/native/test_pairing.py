import numpy as np
import pytest

import minidx as mx
from minidx.compiler.backends.native import executable, jit, target

NET = mx.Linear(70, 48) >> mx.Tanh() >> mx.Linear(48, 33) >> mx.Tanh() >> mx.Linear(33, 40)
ZEN_4 = target.Target.of("x86_64-unknown-linux-gnu", "znver4", "+avx512f,+avx512bf16")


@pytest.fixture
def sources(monkeypatch):
    """The IR of each program that is generated."""
    found, source_of = [], executable.source_of
    monkeypatch.setattr(executable, "_live", {})
    monkeypatch.setattr(
        executable, "source_of", lambda *a: found.append(source_of(*a)) or found[-1]
    )
    return found


def _rows(count):
    rng = np.random.default_rng(count)
    return rng.normal(size=(count, 70)), rng.normal(size=(count, 40))


def test_pairs_compile_for_zen_4_on_any_processor(sources, monkeypatch):
    class Unloaded:
        def __init__(self, source, machine, entry):
            assert jit.object_code(source, machine)
            self.entry = lambda *_: None

    monkeypatch.setattr(target, "host", lambda: ZEN_4)
    monkeypatch.setattr(executable, "Library", Unloaded)
    NET.build(dtype="bfloat16", threads=1).loss_and_grads(*_rows(64), mx.MSE())
    assert "dpbf16ps" in sources[-1]


@pytest.mark.skipif(not target.host().multiplies_pairs, reason="needs bfloat16 products")
@pytest.mark.parametrize(("how", "count"), [("one tile", 7), ("tiles", 65), ("groups", 301)])
def test_pairs_give_numpys_gradients_on_any_number_of_threads(
    how, count, sources, batch_by, eager_threads
):
    batch_by(how)
    x, y = _rows(count)
    expected, alone, team = (
        NET.build(dtype="bfloat16", **options).loss_and_grads(x, y, mx.MSE())[1].to_vector()
        for options in ({"backend": "numpy"}, {"threads": 1}, {"threads": 3})
    )
    assert "dpbf16ps" in sources[-1]
    # A last bit of a sum can round an activation the other way.
    np.testing.assert_allclose(alone, expected, atol=2e-3 * abs(expected).max())
    np.testing.assert_array_equal(alone, team)
