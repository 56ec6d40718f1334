"""The public names and signatures, which every later release keeps.

After an addition, run `python -m tests.test_public_api > tests/public_api.txt`, and check that the
difference only adds.
"""

import dataclasses
import enum
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest

MODULES = ("", ".ops", ".metrics", ".problems", ".data", ".tables", ".plot", ".sklearn")
MADE_BY_MINIDX = ("Model", "Tensor", "Scope", "Weight", "Step", "Stream")


def signature(function):
    """Without annotations, which may be spelt in many ways."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))


def own_members(cls, public):
    """What `cls` has from minidx, and not from another public class."""
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        is_ours = owner.__module__.startswith("minidx") and not name.startswith(("_", "set_"))
        is_new = not any(hasattr(base, name) for base in cls.__mro__[1:] if base in public)
        if is_ours and is_new and name not in getattr(cls, "__dataclass_fields__", ()):
            yield name, getattr(cls, name)


@functools.cache
def surface():
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"minidx{suffix}")
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    classes = {name: value for name, value in found.items() if type(value) in (type, enum.EnumType)}
    classes |= {name: value for name, value in found.items() if hasattr(value, "get_params")}
    for name, cls in classes.items():
        found |= {f"{name}.{member}": v for member, v in own_members(cls, classes.values())}
    return dict(sorted(found.items()))


def listing():
    for name, value in surface().items():
        has_constructor = inspect.isclass(value) and (
            dataclasses.is_dataclass(value) or inspect.isfunction(value.__init__)
        )
        hides_it = name.rpartition(".")[2] in MADE_BY_MINIDX
        shown = inspect.isfunction(value) or (has_constructor and not hides_it)
        yield name + (signature(value) if shown and not isinstance(value, enum.EnumType) else "")


def test_the_surface_is_as_listed():
    assert list(listing()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


@pytest.mark.parametrize("kind", [inspect.isclass, inspect.isfunction, inspect.isdatadescriptor])
def test_every_public_name_has_a_docstring(kind):
    values = {name: v for name, v in surface().items() if kind(v) and not inspect.isbuiltin(v)}
    undocumented = [name for name, value in values.items() if not inspect.getdoc(value)]
    assert values and undocumented == []


if __name__ == "__main__":
    print(*listing(), sep="\n")
