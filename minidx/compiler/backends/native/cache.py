"""An on-disk cache of object code, shared between processes. Any error counts as a miss."""

import contextlib
import hashlib
import os
from pathlib import Path

from minidx.files import write_atomically

MOST_BYTES = 64 << 20
_DIGEST_BYTES = 32


def _folder() -> Path | None:
    """The cache directory, or `None` if caching is off or another user could write to it."""
    if (chosen := os.environ.get("MINIDX_CACHE_DIR")) is None:
        import platformdirs

        chosen = platformdirs.user_cache_dir("minidx")
    if not chosen:
        return None
    folder = Path(chosen) / "objects"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    is_private = os.name != "posix" or (
        status.st_uid == os.geteuid() and not status.st_mode & 0o022
    )
    return folder if is_private else None


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        if folder := _folder():
            content = (folder / key).read_bytes()
            if content[:_DIGEST_BYTES] == _digest(key, content[_DIGEST_BYTES:]):
                with contextlib.suppress(OSError):
                    (folder / key).touch()
                return content[_DIGEST_BYTES:]
    return None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        if folder := _folder():
            write_atomically(folder / key, _digest(key, code) + code)
            _trim(folder)


def _trim(folder: Path) -> None:
    """Evict the least recently used entries."""
    total = 0
    for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime):
        total += entry.stat().st_size
        if total > MOST_BYTES:
            with contextlib.suppress(OSError):  # Windows keeps what another process is reading
                os.unlink(entry)
