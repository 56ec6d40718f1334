"""`Stream`: a causal net on a signal of any length."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import methodcaller
from typing import Generic, TypeVar, cast

import numpy as np

from minidx.compiler import tracer
from minidx.compiler.backends.base import BoundProgram
from minidx.compiler.graph.program import Program, named
from minidx.compiler.graph.streaming import STATE, NeedsHop, NotCausal, StreamGraph
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.storage import aligned_zeros
from minidx.errors import ConfigError, DataError, ShapeError
from minidx.functions.arrays import ArraySpec, as_numbers, user_arrays
from minidx.functions.executable import Executable
from minidx.layers.trace import Visit, describe, origins_of
from minidx.models.engine import Engine
from minidx.models.traced import INPUT, OUTPUT
from minidx.shapes import Array, FloatArray, NestedShape, PartialShape, show
from minidx.shapes.nested import leaves, nested_as

In = TypeVar("In", bound=NestedShape)
Out = TypeVar("Out", bound=NestedShape)

# The most time steps in one native call. Ctrl-C is seen only between calls.
_MOST_STEPS = 4096


def _attempt(
    axes: Mapping[Tensor, int], outputs: Sequence[Tensor], has_rings: bool, hop: int = 1
) -> tuple[StreamGraph, NotCausal | None]:
    streamed = StreamGraph(axes, hop, has_rings)
    try:
        streamed.translate(outputs)
    except NeedsHop as longer:
        return _attempt(axes, outputs, has_rings, hop * longer.factor)
    except NotCausal as error:
        return streamed, error
    return streamed, None


def stream_graph_for(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    origins: Mapping[Tensor, Visit],
    *,
    has_rings: bool = True,
) -> StreamGraph:
    """Find the time axis, along which a scan or a convolution runs, and rewrite for one hop."""
    attempts = [
        _attempt(dict(zip(inputs, axes, strict=True)), outputs, has_rings)
        for axes in itertools.product(*(range(len(x.shape)) for x in inputs))
        if len({x.shape[axis] for x, axis in zip(inputs, axes, strict=True)}) == 1
    ]
    if not attempts:
        raise ConfigError(
            "a stream needs a time axis of one length in every array of the input, but their "
            f"shapes are {', '.join(show(x.shape) for x in inputs)}; repeat a constant input at "
            "each time step, and leave out sequence lengths"
        )
    # If no axis works, the one that got furthest gives the most useful error.
    streamed, fault = max(attempts, key=lambda a: (a[0].has_met_time_op, not a[1], len(a[0].steps)))
    has_no_time = not streamed.has_met_time_op and all(len(x.shape) == 1 for x in inputs)
    if fault is not None and not has_no_time:
        layer = describe(origins[fault.node]) if fault.node in origins else "the net"
        raise ConfigError(f"can't stream {layer}: {fault.why}")
    if not streamed.has_met_time_op:
        raise ConfigError(
            "the net has no recurrent layer, scan or convolution along an axis of its input, so "
            "it needs no stream; use the model without one"
        )
    return streamed


def fits(wanted: PartialShape, shape: PartialShape) -> bool:
    pairs = zip(wanted, shape, strict=False)
    return len(wanted) == len(shape) and all(None in (n, m) or n == m for n, m in pairs)


def misfit(name: str, shape: PartialShape, wanted: PartialShape) -> ShapeError:
    return ShapeError(
        f"{name} has shape {show(shape)}, but the stream takes {show(wanted)}, with any length for "
        "the ?"
    )


class Stream(Generic[In, Out]):
    """Runs a causal model on a signal of any length, one block at a time.

    Create a stream with `Model.stream()`. It keeps the hidden state and the past inputs that later
    steps need, so the outputs don't depend on how the signal is split into blocks. It always uses
    the model's current weights. `copy.copy(stream)` gives a stream of the same model that continues
    from the same state.

    Attributes:
        hop: The number of input steps that the net takes at a time. It is 1 unless the net has
            strides or pools. Steps that don't fill a hop wait for the next block.
    """

    def __init__(self, engine: Engine, model: object) -> None:
        self._model = model
        engine.check_statistics()
        net = engine.traced.inference
        inputs, outputs = leaves(net.input), leaves(net.output)
        streamed = stream_graph_for(inputs, outputs, origins_of(net.trace.visits))
        results = {name: streamed.steps[y] for name, y in named(OUTPUT, net.output).items()}
        self._engine = engine
        self._executable = Executable(Program(results, streamed.writes), engine.placement)
        self._input_axes, self._output_axes = (
            [streamed.axes[x] for x in side] for side in (inputs, outputs)
        )
        self._state = aligned_zeros((streamed.size,), engine.dtype)
        self._lock, self.hop = threading.Lock(), streamed.hop
        self._waiting: Sequence[Array] = ()
        self._calls: dict[int, tuple[BoundProgram, list[Array], list[Array]]] = {}

    def reset(self) -> None:
        """Clear the state, to start a new signal."""
        with self._lock:
            self._state[...], self._waiting = 0, ()

    def __reduce__(self) -> tuple[object, ...]:
        # A copy is a new stream, since bound programs hold the addresses of this one's buffers.
        with self._lock:
            return methodcaller("stream"), (self._model,), (self._state.copy(), *self._waiting)

    def __setstate__(self, state: tuple[Array, ...]) -> None:
        self._state[...], *self._waiting = state

    def _steps(self, spec: ArraySpec, axis: int, values: object) -> Array:
        """The checked block, with its time axis first."""
        block = as_numbers(spec.name, values)
        wanted = tuple(None if a == axis else size for a, size in enumerate(spec.shape))
        if not fits(wanted, block.shape):
            raise misfit(spec.name, block.shape, wanted)
        steps = block.swapaxes(0, axis) if block.ndim < 3 else np.moveaxis(block, axis, 0)
        low, high = (
            end.take(0, axis) if isinstance(end, np.ndarray) else end
            for end in (spec.low, spec.high)
        )
        replace(spec, shape=steps.shape[1:], low=low, high=high).check(steps)
        return steps

    def _bound(self, length: int) -> tuple[BoundProgram, list[Array], list[Array]]:
        """A call with room for `length` hops, and its inputs and outputs by hop and time step."""
        room = 1 << (length - 1).bit_length()
        if room not in self._calls:
            engine = self._engine
            feeds = {
                s.name: np.empty((room, *s.shape[:axis], self.hop, *s.shape[axis + 1 :]), s.dtype)
                for s, axis in zip(engine.signature.inputs, self._input_axes, strict=True)
            }
            results = self._executable.empty_results(room)
            memory = {kind: arena.values for kind, arena in engine.arenas.items()} | {
                STATE: self._state
            }
            self._calls[room] = (
                self._executable.bind(memory | feeds | results, 1, room).run,
                [
                    np.moveaxis(x, a + 1, 1)
                    for x, a in zip(feeds.values(), self._input_axes, strict=True)
                ],
                [
                    np.moveaxis(y, a + 1, 1)
                    for y, a in zip(results.values(), self._output_axes, strict=True)
                ],
            )
        return self._calls[room]

    def _whole_hops(self, inputs: list[Array]) -> list[Array]:
        if self._waiting:
            inputs = [*map(np.concatenate, zip(self._waiting, inputs, strict=True))]
        end = len(inputs[0]) // self.hop * self.hop
        self._waiting = [x[end:].copy() for x in inputs]
        return [x[:end] for x in inputs]

    def _run(self, inputs: list[Array]) -> list[Array]:
        hops, most = len(inputs[0]) // self.hop, max(_MOST_STEPS // self.hop, 1)
        call, feeds, results = self._bound(min(max(hops, 1), most))
        inputs = [x.reshape(hops, self.hop, *x.shape[1:]) for x in inputs]
        outputs = [np.empty((hops, *y.shape[1:]), y.dtype) for y in results]
        for start in range(0, hops, most):
            count = min(most, hops - start)
            for feed, x in zip(feeds, inputs, strict=True):
                feed[:count] = x[start : start + count]
            call(0, count, 0)
            for y, result in zip(outputs, results, strict=True):
                y[start : start + count] = result[:count]
        return [y.reshape(-1, *y.shape[2:]) for y in outputs]

    def __call__(self, block: object) -> FloatArray:
        """Process the next block of the signal.

        Args:
            block: An array with the shape of one sample, but any length on the time axis. It has no
                batch axis. If the net has several inputs, pass a tuple of equally long blocks.

        Returns:
            The output for each time step of the block or, with strides, for each hop that it fills.

        Raises:
            DataError: The block contains NaN or infinity. The state is unchanged.
        """
        tracer.refuse("a stream")
        traced = self._engine.traced
        given = user_arrays(INPUT, traced.inference.input, block).values()
        inputs = [*map(self._steps, traced.signature.inputs, self._input_axes, given)]
        if len({len(x) for x in inputs}) > 1:
            raise DataError(f"the members of the block differ in length: {[*map(len, inputs)]}")
        with self._lock:
            outputs = self._run(self._whole_hops(inputs) if self.hop > 1 else inputs)
        moved = (
            np.moveaxis(y, 0, a) if a else y
            for y, a in zip(outputs, self._output_axes, strict=True)
        )
        return cast(FloatArray, nested_as(traced.output_shape, moved))
