"""The model file: safetensors, with JSON, a format version and a checksum in its metadata."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import safetensors
import safetensors.numpy

from minidx.compiler.precision import bfloat16
from minidx.errors import CheckpointError
from minidx.files import PathLike, failing_to, write_file
from minidx.shapes import Array
from minidx.shapes.strides import round_up

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Contents:
    """Named arrays, and named sections of JSON text."""

    arrays: Mapping[str, Array]
    sections: Mapping[str, str]

    def checksum(self) -> str:
        digest = hashlib.sha256(json.dumps(sorted(self.sections.items())).encode())
        for name, array in sorted(self.arrays.items()):
            digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
            digest.update(array.tobytes())
        return digest.hexdigest()


def write(path: PathLike, contents: Contents) -> None:
    stamp = {"format": "minidx", "format_version": str(FORMAT_VERSION)}
    metadata = {**contents.sections, **stamp, "checksum": contents.checksum()}
    # safetensors ignores strides, and would scramble a transposed view.
    arrays = {name: np.array(array, order="C") for name, array in contents.arrays.items()}
    write_file(path, _with_sorted_header(safetensors.numpy.save(arrays, metadata)))


def _with_sorted_header(saved: bytes) -> bytes:
    """safetensors writes the metadata in a random order, which would make equal models differ."""
    end = 8 + int.from_bytes(saved[:8], "little")
    header = json.dumps(json.loads(saved[8:end]), sort_keys=True, separators=(",", ":")).encode()
    header = header.ljust(round_up(len(header), 8))
    return b"".join([len(header).to_bytes(8, "little"), header, memoryview(saved)[end:]])


def read(path: PathLike) -> Contents:
    try:
        # `open` says why a file can't be read more exactly than safetensors does.
        with (
            failing_to(f"read {path}"),
            open(path, "rb"),
            safetensors.safe_open(path, "numpy") as file,
        ):
            sections = dict(file.metadata() or {})
            _check_stamp(path, sections.pop("format", None), sections.pop("format_version", ""))
            names = file.keys()
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                bfloat16()  # teaches NumPy the type
            arrays = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, TypeError) as error:
        if is_onnx_file(path):
            raise CheckpointError(
                f"{path} is an ONNX file; read it with minidx.from_onnx"
            ) from None
        raise CheckpointError(
            f"{path} is truncated, damaged or not a safetensors file ({error})"
        ) from error
    expected = sections.pop("checksum", None)
    contents = Contents(arrays, sections)
    if contents.checksum() != expected:
        raise CheckpointError(f"{path} is damaged: its contents don't match their checksum")
    return contents


def _check_stamp(path: PathLike, kind: str | None, version: str) -> None:
    if kind != "minidx":
        raise CheckpointError(
            f"{path} is a safetensors file, but minidx did not save it, so it holds no net; "
            "build the net and pass the file's arrays to model.load_state_dict"
        )
    if not (version.isdecimal() and len(version) < 10 and int(version)):
        raise CheckpointError(f"{path} is damaged: its format version is {version!r}")
    if int(version) > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has the newer format {version}, and this minidx reads up to format "
            f"{FORMAT_VERSION}; upgrade minidx"
        )


def is_model_file(path: PathLike) -> bool:
    """Whether it starts as safetensors does: a length of eight bytes, and then JSON."""
    with suppress(OSError), open(path, "rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"
    return False


def is_onnx_file(path: PathLike) -> bool:
    """By its name, since the format has no mark of its own."""
    return os.path.splitext(path)[1].lower() == ".onnx" and not is_model_file(path)
