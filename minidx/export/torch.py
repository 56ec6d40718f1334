"""`import_torch`: weights from a safetensors file that PyTorch saved."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from minidx.errors import CheckpointError, DataError
from minidx.export.graph import exportable
from minidx.files import PathLike, failing_to
from minidx.models.loading import blaming
from minidx.models.model import Model
from minidx.shapes import Array

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8"}


def _array(name: str, dtype: str, data: bytes) -> Array:
    if dtype == "BF16":  # NumPy lacks it, but it is the upper half of a float32
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    if dtype not in _DTYPES:
        raise DataError(f"{name!r} has dtype {dtype}; convert the module with .float() first")
    return np.frombuffer(data, _DTYPES[dtype])


def import_torch(model: Model[Any, Any, Any], path: PathLike) -> None:
    """Load weights and statistics that PyTorch saved into a model, in place.

    If there is an error, the model is unchanged. The other direction needs no function:
    `safetensors.torch.load_file` reads the file that `Model.save` writes.

    Args:
        model: A model with the same layers as the PyTorch `nn.Sequential`.
        path: A file written by `safetensors.torch.save_file(module.state_dict(), path)`. The
            pickles that `torch.save` writes can't be read.

    Raises:
        CheckpointError: The file can't be read, or doesn't fit the model. The message lists every
            name and shape that differs.
    """
    exportable(model)  # raises unless it is a model
    try:
        # Opening checks the header, so that a huge file of another kind is never read.
        with failing_to(f"read {path}"), open(path, "rb"), safetensors.safe_open(path, "numpy"):
            tensors = safetensors.deserialize(Path(path).read_bytes())  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} is not a whole safetensors file ({error}); torch.save writes pickles, so use "
            "safetensors.torch.save_file(module.state_dict(), path)"
        ) from error
    with blaming(path):
        state = {n: _array(n, t["dtype"], t["data"]).reshape(t["shape"]) for n, t in tensors}
        model.load_state_dict(dict(sorted(state.items())))
