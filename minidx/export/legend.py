"""What each place of a model's input and output means, where the model knows."""

from dataclasses import dataclass
from typing import Any

from minidx.data.encoding import encoding_of
from minidx.models.model import Model


@dataclass(frozen=True)
class Legend:
    """Users' text, unescaped. `outputs` are the labels of a column, or the target's name."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    labels_of: str | None = None


def legend_of(model: Model[Any, Any, Any]) -> Legend:
    if (encoding := encoding_of(model)) is None:
        return Legend(model._columns or ())
    inputs, target = tuple(encoding.describe_inputs()), encoding.target.name
    return Legend(inputs, encoding.labels, target) if encoding.labels else Legend(inputs, (target,))
