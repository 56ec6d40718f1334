"""Writing an exported file."""

from minidx.errors import CheckpointError
from minidx.files import PathLike, write_atomically


def write(path: PathLike, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise CheckpointError(f"can't write {path}: {error.strerror}") from error
