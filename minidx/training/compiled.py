"""`compile`: a user's function of tensors, models and trainers, as one program."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, cast, overload

from numpy.typing import DTypeLike

from minidx import ops
from minidx.compiler import tracer as tracing
from minidx.compiler.graph.noise import Noise
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.precision import precision_of
from minidx.config.rules import WHOLE, Rule, one_of, optional
from minidx.errors import ConfigError, DataError
from minidx.files import PathLike
from minidx.functions import reading
from minidx.functions.arguments import Arguments, Template
from minidx.functions.function import Function
from minidx.functions.traced import Traced
from minidx.models import file
from minidx.models.loading import blaming
from minidx.training import captures
from minidx.training.checkpoints import latest
from minidx.training.fit import Fit
from minidx.training.function_run import FunctionRun
from minidx.training.history import History
from minidx.training.model_run import mean_of
from minidx.training.options import Checkpoints, Recording
from minidx.training.sources import ArraySource


def _method(instance: object, name: str) -> CompiledFunction:
    members = (member for owner in type(instance).__mro__ for member in vars(owner).values())
    unbound = next(m for m in members if isinstance(m, CompiledFunction) and m._key == name)
    return unbound.__get__(instance)


def traced_for(f: CompiledFunction, example: tuple[object, ...]) -> Traced:
    """`f`, for arguments like these. Other packages use this, and never the private method."""
    return f._traced_for(example)


class CompiledFunction:
    """A function under `compile`. Call it on arrays, or run it on minibatches with `fit`."""

    def __init__(
        self, f: Callable[..., Any], seed: int, dtype: str | None, backend: str | None
    ) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._options = f, (seed, dtype, backend)
        self._key = f"_compiled {getattr(f, '__qualname__', '')}"
        self._is_method = False
        self._new_tracer = functools.partial(tracing.Tracer, dtype, backend)
        self._function = Function(self._body, self._read_call, self._new_tracer)
        self._step = Function(self._step_body, new_tracer=self._new_tracer)
        self._step.lock = self._function.lock
        self._run = FunctionRun(seed, self._tracer_for)

    def _body(self, keywords: tuple[str, ...], *values: Any, counts: bool = False) -> Any:
        """A call counts as a step if it draws random numbers."""
        tracer, split = tracing.required("a function"), len(values) - len(keywords)
        if is_outermost := tracer.noise is None:
            # The third key sets these numbers apart from the dropout of a trainer with this seed.
            tracer.noise = Noise(*tracer.take_step(self._run).keys, ops.constant(0))
        with captures.watching(tracer, self._f):
            results = self._f(*values[:split], **dict(zip(keywords, values[split:], strict=True)))
        if is_outermost and not counts and not tracer.noise.draws:
            del tracer.clocks[self._run]
        return results

    def _step_body(self, *values: Any) -> tuple[Tensor, Tensor]:
        first = self._body(*values, counts=True)
        while isinstance(first, tuple) and first:
            first = first[0]
        return mean_of("fit needs a first result, the loss, that is", first), ops.batch_size()

    def _read(self, function: Function, *values: Any) -> Arguments:
        with reading.showing_the_line():
            arguments = reading.read(function, self._f, *values)
        self._run.templates[arguments.split()[0]] = None
        return arguments

    def _traced_for(self, example: tuple[object, ...]) -> Traced:
        return self._function.traced(self._read_call((), *example).split()[0])

    def _read_call(self, *values: Any) -> Arguments:
        return self._read(self._function, *values)

    def _tracer_for(self, template: Template) -> tracing.Tracer:
        for function in (self._function, self._step):
            if (traced := function.traces.get(template)) and traced.is_current():
                return traced.tracer
        with reading.showing_the_line():
            return self._function.dry_run(template)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """Run the function once, on all rows as one batch.

        Raises:
            DivergenceError: The call would store NaN or infinity. Nothing is changed.
        """
        if keywords:
            return self._function.call(tuple(keywords), *args, *keywords.values())
        return self._function.call((), *args)

    def fit(
        self,
        *arguments: Any,
        epochs: int = 1,
        batch_size: int = 32,
        shuffle: bool = True,
        on_epoch: Callable[[History], object] | None = None,
        checkpoints: Checkpoints | None = None,
        record: Recording | None = None,
        progress: bool | None = None,
    ) -> History:
        """Call the function on each minibatch of the arrays among `arguments`, in a native loop.

        The function's first result is the loss in the `History`. The options are those of
        `Trainer.fit`, and an interrupted epoch is finished first in the same way.
        """
        fit = Fit(epochs, batch_size, shuffle, on_epoch, checkpoints, record, progress)
        data = self._read(self._step, (), *arguments)
        if not data.rows.arrays:
            raise DataError("fit needs an array among the arguments, to take its minibatches from")
        self._run.backend = self._step.traced(data.split()[0]).placement.backend
        data = Arguments(data.rows.with_small_arrays_ready(), data.values)
        return fit.run(self._run, ArraySource(self._run, self._step, data, fit.batch_size, shuffle))

    def save(self, path: PathLike) -> None:
        """Save all that the function touches as one checkpoint, in an atomic write.

        That is its models, containers and trainers, and its position in its random numbers and in
        `fit`. The function must have been called or restored before.
        """
        with self._run.alone(), self._function.lock:
            file.write(path, self._run.contents())

    def restore(self, path: PathLike) -> None:
        """Load a checkpoint into the function's models, containers and trainers.

        It works before the first call too. Each trainer gets back its optimizer's settings.

        Args:
            path: A file from `save`, or a `Checkpoints` folder, from which the latest is loaded.

        Raises:
            CheckpointError: The file is missing or damaged, or doesn't fit. Nothing is changed.
        """
        contents = file.read(path := latest(path))
        with self._run.alone(), blaming(path), self._function.lock:
            self._run.restore(contents)

    def __get__(self, instance: object, owner: type | None = None) -> CompiledFunction:
        """As a method, it is compiled for each instance, which keeps it."""
        if instance is None or type(self._f) is not types.FunctionType:
            return self
        if (attributes := getattr(instance, "__dict__", None)) is None:
            raise ConfigError("an object with a compiled method can't have __slots__")
        bound: CompiledFunction | None = attributes.get(self._key)
        if bound is None or cast(types.MethodType, bound._f).__self__ is not instance:  # a copy's
            bound = CompiledFunction(types.MethodType(self._f, instance), *self._options)
            bound._is_method, attributes[self._key] = True, bound
        return bound

    def __reduce__(self) -> tuple[object, ...]:
        captures.check_picklable(f := self._f)
        state = None
        if self._is_method:
            return (
                _method,
                (cast(types.MethodType, f).__self__, self._key),
                (self._run.progress, None),
            )
        if isinstance(f, types.FunctionType):
            # cloudpickle sends a function that can't be imported, as this copy, with its models.
            f = types.FunctionType(
                f.__code__, f.__globals__, f.__name__, f.__defaults__, f.__closure__
            )
            f.__kwdefaults__ = self._f.__kwdefaults__
            # Those that it reaches through an imported function are the worker's own.
            state = self._run.contents() if self._run.templates else None
        return CompiledFunction, (f, *self._options), (self._run.progress, state)

    def __setstate__(self, state: tuple[Any, Any]) -> None:
        self._run.progress, contents = state
        if contents is not None:
            with blaming("the pickled function"):
                self._run.restore(contents)

    def __repr__(self) -> str:
        return f"<CompiledFunction {getattr(self._f, '__name__', self._f)}>"


@overload
def compile(
    f: Callable[..., Any],
    *,
    seed: int = ...,
    dtype: DTypeLike | None = ...,
    backend: str | None = ...,
) -> CompiledFunction: ...
@overload
def compile(
    *, seed: int = ..., dtype: DTypeLike | None = ..., backend: str | None = ...
) -> Callable[[Callable[..., Any]], CompiledFunction]: ...
def compile(
    f: Callable[..., Any] | None = None,
    *,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> CompiledFunction | Callable[[Callable[..., Any]], CompiledFunction]:
    """Compile a function that calls models, trains them and works on containers, into one program.

    Use it as `@compile`, as `@compile(seed=1)` or as `compile(f)`. The function sees one row of
    each array as a tensor. Its effects happen in order, and all or none.

    Args:
        f: The function. It is traced once for each combination of row shapes, bools, strings and
            `None`s among its arguments. It reads its models, trainers and containers at each call.
            Other values that it closes over are constants.
        seed: The seed for the function's random numbers, and for shuffling in `fit`.
        dtype: The precision. The default is that of the models, or else `"float32"`.
        backend: The back end. The default is that of the models, or else `"auto"`.
    """
    WHOLE.check("seed", seed)
    optional(one_of("auto", "native", "numpy", "cuda")).check("backend", backend)
    if f is None:
        return functools.partial(compile, seed=seed, dtype=dtype, backend=backend)
    Rule("a function", lambda f: callable(f) and not isinstance(f, type)).check("f", f)
    return CompiledFunction(f, int(seed), None if dtype is None else precision_of(dtype), backend)
