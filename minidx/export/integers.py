"""Integer weights: rewrites each matrix product of a frozen net to one of integers.

A dense product `W x + bias` becomes, with all but `q` and `W` in float:

    q[i] = round((x[i] - center[i]) * gain[i]), saturating at the limits of int16
    y[o] = scale[o] * sum(W[o][i] * q[i]) + offset[o]

Centring makes the rounding of the weights cost nothing on average. A sparse product needs no `q`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from minidx import ops
from minidx.compiler.graph import opset
from minidx.compiler.graph.tensor import Tensor, as_float, elementwise
from minidx.errors import ConfigError, DataError
from minidx.export import patterns
from minidx.export.graph import FLOAT, Constants, ExportGraph
from minidx.functions.rows import Rows
from minidx.layers.scope import describe
from minidx.shapes import Array

HEADROOM = 4
"""An input saturates no sooner than this many times as far from its mean as it was seen to go."""

_Q_MOST = int(np.iinfo(np.int16).max)
_INT32_MOST = int(np.iinfo(np.int32).max)

# Keeps a gain and its inverse among the normal numbers of float32.
_NARROWEST, _WIDEST = 1e-30, 1e30


@dataclass(frozen=True)
class Product:
    """The sums of a product with the integer matrix `weights` stay within `worst_sum` of zero.
    `reach` is how far each input may go from its center; a sparse product has none."""

    layer: str
    weights: str
    worst_sum: int
    reach: Array | None

    @property
    def accumulator(self) -> np.dtype[np.generic]:
        return np.dtype(np.int32 if self.worst_sum <= _INT32_MOST else np.int64)

    def __str__(self) -> str:
        share = self.worst_sum / np.iinfo(self.accumulator.name).max
        text = (
            f"{self.layer[0].upper()}{self.layer[1:]}: no input can overflow its sums, which reach "
            f"at most {self.worst_sum:,} ({share:.1%} of {self.accumulator})."
        )
        if self.reach is None:
            return text
        return (
            f"{text} Its inputs are clipped at a distance of {self.reach.min():.3g} to "
            f"{self.reach.max():.3g} from their means, which is at least {HEADROOM} times the "
            "range seen in calibration."
        )


_Matrix: TypeAlias = tuple[opset.Op, bool]
"""A matrix, and whether it is used transposed."""


@dataclass(frozen=True)
class _Seen:
    """The mean of each input of a product, and its greatest distance from that."""

    center: Array
    reach: Array


def _values(net: ExportGraph, rows: Rows) -> Iterator[dict[Tensor, Array]]:
    return (net.run(rows.part(piece)) for piece in rows.pieces())


def _is_for_each_feature(node: Tensor, op: opset.Contract) -> bool:
    """Whether `node` applies one small fixed matrix to each feature, as `PiecewiseLinear` does.
    Such products stay in float. The weight of a grouped convolution has more than three axes."""
    is_fixed = any(not x.batched and len(x.shape) <= 3 for x in node.inputs)
    return is_fixed and bool(set(op.left) & set(op.right) & set(op.result))


def _products(net: ExportGraph) -> dict[Tensor, patterns.MatrixProduct]:
    found = {}
    for node in net.nodes():
        if isinstance(node.op, opset.Gather) and not node.inputs[0].batched:
            found[node] = patterns.MatrixProduct(node.inputs[1], node.inputs[0], transposed=True)
        elif isinstance(node.op, opset.Scan):
            raise ConfigError(
                f"can't export {describe(net.origins[node])} with integers: a scan's rounding "
                "errors would add up over its steps; leave integers out"
            )
        elif product := patterns.as_matrix_product(node):
            found[node] = product
        elif isinstance(op := node.op, opset.Contract) and not _is_for_each_feature(node, op):
            what = f"the einsum '{op.left},{op.right}->{op.result}'"
            what = "a convolution" if patterns.as_convolution(node) else what
            raise ConfigError(
                f"can't export {describe(net.origins[node])} with integers: it uses {what}, and "
                "only dense and sparse products with a fixed matrix have an integer form; leave "
                "integers out"
            )
    if not found:
        raise ConfigError("the net has no dense or sparse matrix to store as integers")
    return found


def _observe(
    net: ExportGraph, products: Iterable[patterns.MatrixProduct], rows: Rows
) -> dict[_Matrix, _Seen]:
    """The inputs of all uses of a matrix count together, so that it is rounded only once."""
    parts: defaultdict[_Matrix, list[Array]] = defaultdict(list)
    for values in _values(net, rows):
        for product in products:
            flat = values[x := product.x].reshape(-1, x.shape[-1]).astype(np.float64)
            if not np.isfinite(flat).all():
                raise DataError(
                    f"on the calibration rows, {describe(net.origins[x])} is not finite"
                )
            summary = [flat.min(0), flat.max(0), flat.sum(0), np.full(x.shape[-1], len(flat))]
            parts[product.matrix.op, product.transposed].append(np.stack(summary))
    seen = {}
    for matrix, found in parts.items():
        lows, highs, sums, counts = np.stack(found, 1)
        center = (sums.sum(0) / counts.sum(0)).astype(FLOAT)
        seen[matrix] = _Seen(center, np.maximum(highs.max(0) - center, center - lows.min(0)))
    return seen


def _widened(matrix: Array, reach: Array) -> Array:
    """The widest range for each input that leaves every row's largest term as it is.

    That costs the weights no precision, and gives room to inputs that calibration seldom saw move.
    """
    largest = np.abs(matrix * reach).max(1, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        free = np.where(largest > 0, largest / np.abs(matrix), np.inf).min(0)
    widened: Array = np.maximum(reach, np.where(np.isfinite(free), free, 1))
    return np.clip(widened, _NARROWEST, _WIDEST)


def _rounded(matrix: Array, dtype: np.dtype[np.signedinteger]) -> tuple[Array, Array]:
    """Symmetric integers, and the scale of each row."""
    scale = np.abs(matrix).max(1) / np.iinfo(dtype).max
    return np.rint(matrix / np.where(scale > 0, scale, 1)[:, None]).astype(dtype), scale


def _to_int16(value: Tensor) -> Tensor:
    """Rounds halves away from zero, and saturates. NaN becomes the least value."""
    away = value + ops.where(value < 0, -0.5, 0.5)
    inside = ops.where(away > -_Q_MOST, ops.where(away < _Q_MOST, away, _Q_MOST), -_Q_MOST)
    return elementwise("to_index", inside, dtype="int32")


def _bias_additions(net: ExportGraph, products: Mapping[Tensor, object]) -> dict[Tensor, Tensor]:
    """For each product that is used only to have a bias added, that addition."""
    users: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    for node in net.nodes():
        for operand in node.inputs:
            users[operand].append(node)
    found = {}
    for product in products:
        if [patterns.function_of(user) for user in users[product]] == ["add"]:
            bias = users[product][0].inputs[1]
            if not bias.batched and bias.shape == product.shape[-1:]:
                found[product] = users[product][0]
    return found


def quantised(net: ExportGraph, integers: str, rows: Rows) -> tuple[ExportGraph, list[Product]]:
    """`net` with weights of the type `integers`, calibrated on the checked `rows`."""
    dtype, originals = np.dtype(integers), _products(net)
    additions = _bias_additions(net, originals)
    observed = _observe(net, [p for p in originals.values() if p.x.dtype == "float"], rows)
    constants, products = Constants(FLOAT, dict(net.constants.arrays)), list[Product]()

    def rewrite(original: Tensor, node: Tensor) -> Tensor:
        if original.inputs and additions.get(original.inputs[0]) is original:
            return node.inputs[0]
        if (found := originals.get(original)) is None:
            return node
        x, stem = node.inputs[original.inputs.index(found.x)], constants.name(found.matrix)
        matrix = constants.of(found.matrix).astype(np.float64)
        matrix = matrix if found.transposed else matrix.T
        offset = np.zeros(len(matrix))
        if original in additions:
            offset += constants.of(additions[original].inputs[1])

        def floats(name: str, values: Array) -> Tensor:
            return constants.add(f"{stem}.{name}", values.astype(FLOAT))

        if x.dtype == "int32":
            whole, scale = _rounded(matrix, dtype)
            weights, reach = constants.add(f"{stem}.q", whole), None
            sums = as_float(replace(node, inputs=(weights, x), dtype="int32"))
            worst_sum = x.shape[-1] * int(np.abs(whole).max())
        else:
            seen = observed[found.matrix.op, found.transposed]
            reach = HEADROOM * _widened(matrix, seen.reach)
            gain = (_Q_MOST / reach).astype(FLOAT)
            whole, scale = _rounded(matrix / gain, dtype)
            weights, offset = constants.add(f"{stem}.q", whole), offset + matrix @ seen.center
            q = _to_int16((x - floats("center", seen.center)) * floats("gain", gain))
            sums = replace(ops.linear(x, weights), inputs=(q, weights))
            worst_sum = _Q_MOST * int(np.abs(whole).sum(1, dtype=np.int64).max())
        layer = describe(net.origins[original])
        if x.dtype == "int32" and worst_sum > _INT32_MOST:
            raise ConfigError(f"{layer} adds so many weights that int32 may overflow; use int8")
        products.append(Product(layer, constants.name(weights), worst_sum, reach))
        return sums * floats("scale", scale) + floats("offset", offset)

    return replace(net.rewritten(rewrite), constants=constants), products


def errors(
    exact: ExportGraph, rounded: ExportGraph, rows: Rows
) -> tuple[float, float, float | None]:
    """The largest and the root-mean-square error over all outputs, and the share of rows in which
    the first has the same argmax."""
    largest, squares, same = 0.0, 0.0, 0.0
    for a, b in zip(_values(exact, rows), _values(rounded, rows), strict=True):
        pairs = [
            (a[y].astype(np.float64), b[rounded.outputs[name]]) for name, y in exact.outputs.items()
        ]
        if not all(np.isfinite(wanted).all() for wanted, _ in pairs):
            raise DataError("on the calibration rows, the net's output is not finite")
        gaps = np.concatenate([found - wanted for wanted, found in pairs], axis=None)
        (wanted, found), share = pairs[0], len(pairs[0][0]) / len(rows)
        largest = float(np.maximum(largest, np.abs(gaps).max()))
        squares += share * float(np.mean(gaps**2))
        same += share * float(np.mean(found.argmax(-1) == wanted.argmax(-1)))
    has_classes = wanted.ndim > 1 and wanted.shape[-1] > 1
    return largest, squares**0.5, min(same, 1.0) if has_classes else None
