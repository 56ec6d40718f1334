"""The errors that minidx raises. Each message says what is wrong, where, and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_WORD, _LONGEST_LINE = 300, 1200


def _shortened(line: str) -> str:
    def cut(text: str, most: int) -> str:
        return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"

    return cut(" ".join(cut(word, _LONGEST_WORD) for word in line.split(" ")), _LONGEST_LINE)


class MinidxError(Exception):
    """The base class of minidx's exceptions."""

    _layer = _where = ""  # said before and after the message

    def __str__(self) -> str:
        """Shorten long lines, since a message may quote megabytes of the user's input."""
        text = self._layer + super().__str__() + self._where
        return "\n".join(map(_shortened, text.split("\n")))


class ShapeError(MinidxError, ValueError):
    """Two shapes, or two gradient structures, don't match. It is also a `ValueError`."""


class ConfigError(MinidxError, ValueError):
    """An argument, a JSON config or a combination of settings is invalid.

    It is also a `ValueError`.
    """


class DataError(MinidxError, ValueError):
    """The data is invalid, such as a NaN or a label out of range. It is also a `ValueError`."""


class CheckpointError(MinidxError):
    """A model file or checkpoint can't be written or read."""


class DivergenceError(MinidxError):
    """Training produced NaN or infinity. The model keeps its last finite weights."""


class MissingExtraError(MinidxError, ImportError):
    """A feature needs a package that is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into advice on which extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs the package {error.name!r}, which comes with minidx's {extra!r} extra: "
            f'run `pip install ".[{extra}]"` in the minidx checkout, or put [{extra}] after the '
            "name of the wheel that you installed"
        ) from error


@contextmanager
def memory_for(what: str) -> Iterator[None]:
    """Turn a failed allocation inside the block into an error that says `what` needed it."""
    try:
        yield
    except MemoryError as error:
        raise ConfigError(f"{what} doesn't fit in memory ({error})") from error
