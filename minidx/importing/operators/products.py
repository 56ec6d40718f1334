"""Matrix products."""

from minidx import ops
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.loops.inlining import squeezed
from minidx.importing.table import operator
from minidx.importing.unit_axes import reshaped, with_rank, without_ones
from minidx.ops.einstein import terms_of
from minidx.ops.shaping import moved_axis


@operator("Gemm")
def _gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    rank = len(a.shape)
    a = without_ones(moved_axis(a, -2, -1) if transA else a, 1)
    y = alpha * (ops.linear(a, b) if transB else a @ b)
    return with_rank(y if bias is None or not beta else y + beta * without_ones(bias), rank)


@operator("MatMul")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if len(b.shape) <= 2:
        return reshaped(without_ones(a, 1) @ b, a.shape[:-1] + b.shape[1:])
    rows = "I" * (len(a.shape) > 1)
    return _einsum(a, b, equation=f"...{rows}K,...KJ->...{rows}J")


@operator("Einsum")
def _einsum(*inputs: Tensor, equation: str) -> Tensor:
    """Unlike in `ops.einsum`, an axis of size 1 broadcasts."""
    terms, result = terms_of(equation, inputs)
    sizes: dict[str, int] = {}
    for term, x in zip(terms, inputs, strict=True):
        sizes |= {c: max(size, sizes.get(c, 1)) for c, size in zip(term, x.shape, strict=True)}
    long = [
        "".join(c for c, size in zip(term, x.shape, strict=True) if size > 1)
        for term, x in zip(terms, inputs, strict=True)
    ]
    bare = (reshaped(x, squeezed(x.shape)) for x in inputs)
    y = ops.einsum(f"{','.join(long)}->{''.join(c for c in result if sizes[c] > 1)}", *bare)
    return reshaped(y, tuple(sizes[c] for c in result))
