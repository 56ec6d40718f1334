"""The IDX format, in which MNIST and its relatives come."""

import gzip
import io
import math
import struct
import zlib

import numpy as np

from minidx.errors import DataError
from minidx.files import PathLike
from minidx.shapes import Array

_GZIP_MAGIC = b"\x1f\x8b"
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MOST_AXES = 32
_PIECE_BYTES = 1 << 22


def read_idx(path: PathLike) -> Array:
    """Read an array from a file in the IDX format, which MNIST uses.

    Args:
        path: The file, plain or gzipped.

    Returns:
        An array with the file's shape and dtype. MNIST's images are `uint8` of shape `(rows, 28,
        28)`, so divide them by 255 before training.

    Raises:
        DataError: If the file can't be read, is not an IDX file or is damaged.
    """
    try:
        with open(path, "rb") as file:
            is_gzipped = file.peek(2).startswith(_GZIP_MAGIC)
            return _parse(gzip.GzipFile(fileobj=file) if is_gzipped else file, path)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise DataError(f"{path} is a truncated or damaged gzip file ({error})") from error
    except OSError as error:
        raise DataError(f"can't read {path}: {error.strerror}") from error


def _parse(file: io.BufferedIOBase, path: PathLike) -> Array:
    magic = file.read(4)
    if len(magic) < 4 or any(magic[:2]) or magic[2] not in _DTYPES or magic[3] > _MOST_AXES:
        found = f"starts with {magic!r}" if magic else "is empty"
        raise DataError(f"{path} is not an IDX file: it {found}")
    dtype, rank = np.dtype(_DTYPES[magic[2]]), magic[3]
    shape = struct.unpack(f">{rank}I", _read_exactly(file, 4 * rank, path, "its header"))
    values = f"shape {shape} of {dtype.name}"
    content = _read_exactly(file, math.prod(shape) * dtype.itemsize, path, values)
    if file.read(1):
        raise DataError(
            f"{path} is damaged: it has extra bytes after the {values} that it declares"
        )
    try:
        array = np.frombuffer(content, dtype).reshape(shape)
    except ValueError as error:
        raise DataError(f"{path} is damaged: no array has {values}") from error
    return array.astype(dtype.newbyteorder("="), copy=False)


def _read_exactly(file: io.BufferedIOBase, size: int, path: PathLike, what: str) -> bytearray:
    """In pieces, so that a damaged header can't claim memory that the file doesn't fill."""
    content = bytearray()
    while len(content) < size:
        if not (piece := file.read(min(size - len(content), _PIECE_BYTES))):
            raise DataError(
                f"{path} is truncated: {what} needs {size:,} bytes, but {len(content):,} are left"
            )
        content += piece
    return content
