import re
import textwrap

import pytest

from tests.mypy import harness, random_bodies
from tests.mypy.harness import ALL_PROGRAMS, PLAIN, ROOT, run_mypy

EXAMPLE = ROOT / "examples" / "typed.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where every run with the plugin takes place, so that they share mypy's cache."""
    return tmp_path_factory.mktemp("plugin")


@pytest.fixture(scope="module")
def errors(folder):
    return run_mypy(folder, *ALL_PROGRAMS, EXAMPLE)


def test_without_the_plugin_dense_nets_and_gradients_are_exact(tmp_path):
    program = tmp_path / "mismatch.py"
    program.write_text(
        "import minidx as mx\n"
        "a = mx.Linear(2, 3) >> mx.Linear(4, 1)  # error: arg-type\n"
        "b = mx.Linear(2, 3) >> mx.ReLU() >> mx.Frozen(mx.Bias(4))  # error: arg-type\n"
        "c = mx.Input(2, 3) >> mx.Linear(3, 4) >> mx.Linear(5, 1)  # error: arg-type\n"
    )
    errors = run_mypy(tmp_path, PLAIN, EXAMPLE, program, plugin=False)
    for checked in (PLAIN, EXAMPLE, program):
        harness.assert_marked_lines_are_rejected(checked, errors)


@pytest.mark.parametrize("program", [*ALL_PROGRAMS, EXAMPLE], ids=lambda path: path.stem)
def test_exactly_the_marked_lines_are_rejected(program, errors):
    harness.assert_marked_lines_are_rejected(program, errors)


@pytest.mark.parametrize("program", ALL_PROGRAMS, ids=lambda path: path.stem)
def test_running_gives_the_same_verdict_in_the_same_words(program, errors):
    harness.assert_running_says_the_same(program, errors)


def test_the_manual_passes_and_shows_the_real_message(folder):
    page = (ROOT / "docs" / "typing.md").read_text("utf-8")
    manual, net = folder / "manual.py", folder / "net.py"
    manual.write_text("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    for block in re.findall(r"```text\n(.*?)```", page, re.DOTALL):
        source, shown = block.split("\n\n")
        net.write_text(f"import minidx as mx; from manual import N, T\n{source}\n")
        errors = run_mypy(folder, manual, net)
        ((line, code, message),) = errors.pop(net.name)
        assert f"net.py:{line - 1}: error: {message}  [{code}]".split() == shown.split()
        assert not errors


def test_nets_and_constants_come_through_the_cache(folder):
    parts, user = folder / "parts.py", folder / "user.py"
    library = """
        from typing import Final
        import minidx as mx
        WIDTH: Final = 3
        FLAT: Final = WIDTH * 16
        features = mx.Conv2d(1, WIDTH, 3) >> mx.Dropout(float(1)) >> mx.MaxPool2d({pool})
        raise SystemExit("the plugin must not import this")
    """
    use = """
        import minidx as mx
        import parts
        from parts import FLAT, features
        a = mx.Input(1, 10, 10) >> features >> mx.Flatten() >> mx.Linear(FLAT, 1)
        b = mx.Input(1, 10, 10) >> parts.features >> mx.Flatten() >> mx.Bias(parts.WIDTH * 4)
    """

    def rejected_lines():
        return [line for line, *_ in run_mypy(folder, user)[user.name]]

    parts.write_text(textwrap.dedent(library.format(pool=2)))
    user.write_text(textwrap.dedent(use))
    assert rejected_lines() == [6]
    user.write_text("\n" + textwrap.dedent(use))
    assert rejected_lines() == [7]
    parts.write_text(textwrap.dedent(library.format(pool="kernel_size=4")))
    assert rejected_lines() == [6]


def test_random_bodies_get_the_verdict_of_tracing(folder):
    program = folder / "bodies_at_random.py"
    program.write_text(random_bodies.program(300))
    harness.assert_marked_lines_are_rejected(program, run_mypy(folder, program))
    traced = [raised is not None for _, raised in harness.run_time_verdicts(program)]
    assert traced == [False, True] * 150


def test_a_long_chain(folder):
    program = folder / "long.py"
    layers = ["mx.Linear(3, 3)", "mx.ReLU()"] * 150 + ["mx.Linear(4, 1)"]
    program.write_text(
        f"import minidx as mx\ndef call() -> None: mx.Sequential({', '.join(layers)})\n"
        f"def chain() -> None: print({' >> '.join(layers)})\n"
    )
    errors = run_mypy(folder, program)
    assert len(errors[program.name]) == 2
    harness.assert_running_says_the_same(program, errors)
