"""From a model file to a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast, overload

from minidx.compiler import backends
from minidx.config.rules import VALUE_SHAPE, plain
from minidx.errors import CheckpointError, MinidxError
from minidx.files import PathLike
from minidx.layers.base import AnyLayer, G, In, Layer, Out
from minidx.layers.initial import Pretrained
from minidx.models import file, saved
from minidx.models.engine import Engine
from minidx.models.model import Model
from minidx.models.traced import TracedNet
from minidx.serialization import limits
from minidx.serialization.class_names import ClassFinder, classes_in
from minidx.serialization.compare import check_like
from minidx.serialization.reading import from_data
from minidx.serialization.text import parse, parse_as
from minidx.shapes import NestedShape

TRAINER = "trainer"
"""The section that only checkpoints have. The names of their further arrays start with it too."""

FUNCTION = "function"
"""The only section of a compiled function's checkpoint."""


@contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Turn an error about a file's contents into a `CheckpointError` that names the file."""
    try:
        yield
    except KeyError as error:
        raise CheckpointError(f"{path} is damaged: it lacks {error}") from error
    except MinidxError as error:
        raise CheckpointError(f"can't load {path}: {error}") from error


def model_from(
    path: PathLike,
    contents: file.Contents,
    like: AnyLayer | None,
    backend: str,
    threads: int | None,
) -> Model[Any, Any, Any]:
    if FUNCTION in contents.sections:
        raise CheckpointError(f"{path} holds a compiled function's state; read it with its restore")
    arrays = {n: a for n, a in contents.arrays.items() if not n.startswith(f"{TRAINER}/")}
    with blaming(path):
        classes = ClassFinder([*classes_in(like)], is_saved=True)
        net = from_data(parse(contents.sections[saved.NET]), AnyLayer, "$", classes)
        header = parse_as(saved.Header, contents.sections[saved.HEADER])
        VALUE_SHAPE.check("input_shape", header.input_shape)
        shape = cast(NestedShape, plain(header.input_shape))
        limits.check_net(net, shape)
        # Before anything is allocated, so that a small file can't ask for a huge net.
        saved.check_names_and_shapes(TracedNet.of(net, shape), arrays)
    if like is not None:
        check_like(net, like, str(path))
    engine = Engine.zeroed(net, backends.placement(header.dtype, backend, threads), shape)
    with blaming(path):
        engine.assign(saved.checked_state(engine.traced, engine.dtype, arrays))
    for name, variable in engine.traced.variables.items():
        if isinstance(variable.initial, Pretrained):
            variable.initial.values = arrays[name]
    known = (saved.NET, saved.HEADER, TRAINER)
    engine.attachments = {name: s for name, s in contents.sections.items() if name not in known}
    engine.columns = header.columns
    return Model(engine)


@overload
def load(
    path: PathLike, like: Layer[In, Out, G], *, backend: str = ..., threads: int | None = ...
) -> Model[In, Out, G]: ...
@overload
def load(
    path: PathLike, like: AnyLayer | None = ..., *, backend: str = ..., threads: int | None = ...
) -> Model[Any, Any, Any]: ...
def load(
    path: PathLike,
    like: AnyLayer | None = None,
    *,
    backend: str = "auto",
    threads: int | None = None,
) -> Model[Any, Any, Any]:
    """Load a model from a model file or a checkpoint.

    Loading never imports or runs code. If the net has layers of your own, import their module
    first.

    Args:
        path: A file written by `Model.save` or `Trainer.save`.
        like: The net that you expect. The file must have the same layers and sizes, and the type
            checker then knows the model's shapes.
        backend: `"auto"`, `"native"`, `"numpy"` or `"cuda"`.
        threads: The maximum number of threads to use.

    Raises:
        CheckpointError: The file is missing, damaged or not from minidx, or it names an unknown
            layer class.
        ShapeError: The saved net differs from `like`.
    """
    return model_from(path, file.read(path), like, backend, threads)
