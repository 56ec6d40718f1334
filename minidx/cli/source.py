"""Nets, losses and optimizers as Python source, in the form that mypy checks."""

import enum
from collections.abc import Mapping

from minidx.config import Config
from minidx.layers.sequential import Sequential

# Python's compiler recurses once for each operator in a chain.
_LONGEST_CHAIN = 200


def python_source(values: Mapping[str, Config]) -> str:
    """A module that binds each name to its value."""
    lines = ["import minidx as mx", ""]
    for name, value in values.items():
        if len(links := _links(value)) > 1:
            lines.append(f"{name} = (\n    " + "\n    >> ".join(links) + "\n)")
        else:
            lines.append(f"{name} = {links[0]}")
    return "\n".join(lines)


def _links(value: object) -> list[str]:
    """The operands of the `>>` chain that makes `value`."""
    if not isinstance(value, Sequential):
        return [_call(value)]
    start = [f"mx.Input({', '.join(map(str, value.input))})"] if value.input else []
    links = start + [_operand(layer) for layer in value.layers]
    if len(links) == 1 or len(links) > _LONGEST_CHAIN:
        return [f"mx.Sequential({', '.join(links)})"]
    if not start and isinstance(value.layers[0], Sequential):
        links[0] = f"mx.Sequential({_argument(value.layers[0])})"  # or >> would append to it
    return links


def _operand(value: object) -> str:
    links = _links(value)
    return links[0] if len(links) == 1 else f"({' >> '.join(links)})"


def _argument(value: object) -> str:
    return " >> ".join(_links(value))


def _call(value: object) -> str:
    if isinstance(value, enum.Enum):
        return f"mx.{type(value).__name__}.{value.name}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_argument, value))}{(',' if len(value) == 1 else '')})"
    if not isinstance(value, Config):
        return repr(value)
    arguments = (keyword + _argument(given) for keyword, given in value._written_arguments())
    return f"mx.{type(value).__name__}({', '.join(arguments)})"
