"""Reading users' text, and writing a file so that a crash leaves the old one whole."""

import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from minidx.errors import CheckpointError, MinidxError

PathLike: TypeAlias = str | os.PathLike[str]

DRAFT = ".{}.partial"
"""The name of the temporary file. `{}` is a prefix of the final name, and a random token."""


@contextmanager
def failing_to(action: str, kind: type[MinidxError] = CheckpointError) -> Iterator[None]:
    """Turn an `OSError` or a `MemoryError` in the block into an error of class `kind`."""
    try:
        yield
    except OSError as error:
        raise kind(f"can't {action}: {error.strerror or error}") from error
    except MemoryError as error:
        raise kind(f"can't {action}: it doesn't fit in memory") from error


def encoding_of(content: bytes) -> str:
    """That of text as people save it: UTF-8, UTF-16 or cp1252. It skips a byte-order mark."""
    from charset_normalizer import from_bytes

    # With more candidates it mistakes Western text. A threshold would refuse tables of symbols.
    found = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100)
    likely = next((match for match in found if match.encoding == "utf_8"), found.best())
    return (
        "utf-8-sig"
        if likely is None or likely.encoding == "utf_8"
        else likely.encoding.replace("_", "-")
    )


def write_file(path: PathLike, content: bytes, kind: type[MinidxError] = CheckpointError) -> None:
    with failing_to(f"write {path}", kind):
        write_atomically(path, content)


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace `path` with `content` in one step, or raise `OSError` and change nothing."""
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device must be written to, not replaced. A folder raises here.
        Path(path).write_bytes(content)
        return
    target = Path(path).resolve()
    draft = target.with_name(DRAFT.format(f"{target.name[:32]}.{secrets.token_hex(8)}"))
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # there is no old file, or the file system has no modes
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        _replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    _sync_folder(target.parent)


def _replace(draft: Path, target: Path) -> None:
    """Retry, since on Windows this fails while a virus scanner has either file open."""
    for seconds in (0.01, 0.05, 0.2, 0.5):
        with suppress(PermissionError):
            draft.replace(target)
            return
        time.sleep(seconds)
    draft.replace(target)


def _sync_folder(folder: Path) -> None:
    """Make the new name outlast a power cut, on systems that allow it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
