"""From JSON text to plain values."""

import json

from minidx.errors import ConfigError
from minidx.files import encoding_of
from minidx.serialization import limits
from minidx.shapes.nested import T

_SYNTAX_ADVICE = {
    **dict.fromkeys("/#", "; JSON has no comments"),
    **dict.fromkeys("]}", "; is there a trailing comma before it?"),
    **dict.fromkeys("'\u201c\u201d", '; JSON needs plain double quotes, "'),
    "": "; the text ends too soon",
}


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"the field {name!r} appears twice in one object")
        found[name] = value
    return found


def parse(text: str | bytes) -> object:
    """JSON text as plain dicts and lists, within the limits on size, depth and layer count."""
    if not isinstance(text, str | bytes):
        raise ConfigError(f"JSON is text or bytes, not a {type(text).__name__}")
    limits.check_size(len(text))
    try:
        text = text if isinstance(text, str) else text.decode(encoding_of(text))
        data = json.loads(text.removeprefix("\ufeff"), object_pairs_hook=_without_repeats)
    except RecursionError:
        raise limits.too_deep() from None
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :][:20].partition("\n")[0]
        advice = _SYNTAX_ADVICE.get(rest[:1], "")
        raise ConfigError(f"this is not valid JSON: {error}, at {rest!r}{advice}") from None
    except ValueError as error:
        raise ConfigError(f"this is not valid JSON: {error}") from None
    limits.check_structure(data)
    if isinstance(data, dict):
        data.pop("$schema", None)  # for editors
    return data


def parse_as(cls: type[T], text: str) -> T:
    """Read JSON strictly into a plain dataclass."""
    import pydantic

    try:
        return pydantic.TypeAdapter(cls).validate_json(text, strict=True)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise ConfigError(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
