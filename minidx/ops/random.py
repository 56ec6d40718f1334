"""Random numbers in a compiled function."""

from minidx.compiler import tracer
from minidx.compiler.graph import noise, tensor as graph
from minidx.compiler.graph.tensor import Operand, Tensor, as_tensor
from minidx.config.rules import FLAG, SHAPE
from minidx.errors import ConfigError, ShapeError
from minidx.ops.elementwise import equal, log, where
from minidx.ops.reductions import max
from minidx.shapes import Shape, only_shapes


def uniform(shape: Shape = (), *, shared: bool = False) -> Tensor:
    """Uniform random numbers in [0, 1), new for each row, each call and each step of a scan.

    They depend on the seed of the compiled function that draws them. In a layer, use
    `Scope.uniform`.

    Args:
        shape: The shape for one row.
        shared: Draw once for all rows.
    """
    SHAPE.check("shape", shape)
    FLAG.check("shared", shared)
    if only_shapes.get():
        return graph.zeros(tuple(shape))
    if (active := tracer.active.get()) is None or active.noise is None:
        raise ConfigError(
            "ops draw random numbers only inside a function under @minidx.compile; in a layer, "
            "use scope.uniform or scope.normal"
        )
    return active.noise.uniform(tuple(shape), shared=shared)


def normal(shape: Shape = (), *, shared: bool = False) -> Tensor:
    """Standard normal random numbers. The arguments are those of `uniform`."""
    return noise.normal(uniform(shape, shared=shared), uniform(shape, shared=shared))


def categorical(logits: Operand, *, shared: bool = False) -> Tensor:
    """A random index on the last axis, with the probabilities `softmax(logits)`.

    Args:
        logits: A logit of minus infinity is never drawn. If any is NaN, or all are minus infinity,
            the index is -1.
        shared: Draw once for all rows, which must then share `logits`.
    """
    logits = as_tensor(logits)
    if not logits.shape or (shared and logits.batched):
        needs = "logits that all rows share" if logits.shape else "the classes on a last axis"
        raise ShapeError(f"categorical needs {needs}, not {logits}")
    # The Gumbel-max trick. Half a step keeps the uniform numbers above 0.
    draws = uniform(logits.shape, shared=shared)
    gumbel = -log(-log(where(draws, draws, 0.5 / noise.KEY_RANGE)))
    scores = logits - max(logits, -1, keepdims=True) + gumbel
    is_best = equal(scores, max(scores, -1, keepdims=True))
    index = max(where(is_best, graph.position(logits.shape[-1:]), -1), -1)
    return graph.to_index(index)
