"""Whether a net that was read has the layers and sizes of the one that its user expects."""

from __future__ import annotations

from minidx.config import Config, field_types
from minidx.errors import ConfigError, ShapeError
from minidx.layers.base import AnyLayer


def _first_difference(found: object, wanted: object) -> tuple[object, object] | None:
    if isinstance(found, tuple) and isinstance(wanted, tuple) and len(found) == len(wanted):
        return next(filter(None, map(_first_difference, found, wanted)), None)
    if isinstance(found, Config) and type(found) is type(wanted):
        for name in field_types(type(found)).keys() - {"input"}:
            if inner := _first_difference(getattr(found, name), getattr(wanted, name)):
                return inner if isinstance(inner[0], Config) else (found, wanted)
        return None
    is_option = isinstance(found, float | str) or isinstance(wanted, float | str)
    return None if is_option or found == wanted else (found, wanted)


def check_like(net: AnyLayer, like: AnyLayer, source: str) -> None:
    """Raise if the layers or sizes differ from `like`'s. Float and string options may differ."""
    if not isinstance(like, AnyLayer):
        raise ConfigError(f"like takes a net, not {like!r}; for a model, pass model.net")
    if difference := _first_difference(net, like):
        raise ShapeError(f"{source} has {difference[0]!r} where `like` has {difference[1]!r}")
    if (shape := net.input_shape()) != like.input_shape():
        raise ShapeError(f"{source} takes shape {shape}, but `like` takes {like.input_shape()}")
