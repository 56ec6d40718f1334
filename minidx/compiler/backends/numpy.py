"""The reference back end: an interpreter on NumPy arrays.

Every value has a leading axis for the rows, which has length 1 if the value is not batched.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from minidx.compiler.backends.base import Backend, BoundProgram
from minidx.compiler.graph import opset
from minidx.compiler.graph.opset import FunctionName, IndexMap, Stored
from minidx.compiler.graph.program import ORDER, PER_STEP, REPORTED, Program
from minidx.compiler.graph.scans import Body, readers
from minidx.compiler.graph.tensor import Tensor, padding_of
from minidx.compiler.graph.traversal import sums_rows, topological
from minidx.compiler.precision import bfloat16, is_fixed_point, numpy_dtype
from minidx.errors import memory_for
from minidx.shapes import Array, Shape

_ROWS_AT_ONCE = 1024

NO_MEMORY = dict[opset.Op, Array]().__getitem__
"""As `read` in `evaluate`, for a graph whose feeds are all given."""

# The caller casts each result to its node's dtype, so conversions are the identity.
_FUNCTIONS: dict[FunctionName, Callable[..., Any]] = {
    "copy": np.asarray,
    "detach": np.asarray,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "maximum": np.maximum,
    "relu": lambda x: np.maximum(x, 0),
    "sqrt": np.sqrt,
    "pow": np.power,
    "round": np.rint,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "erf": np.frompyfunc(math.erf, 1, 1),
    "round_bfloat16": lambda x: x.astype(bfloat16()),
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "where": np.where,
    "xor": np.bitwise_xor,
    "shift_right": lambda x, bits: x.astype(np.uint32) >> bits.astype(np.uint32),
    "to_float": np.asarray,
    "to_index": np.asarray,
    "minimum": np.minimum,
    "shift_down": np.right_shift,
}


def _source_index(mapping: IndexMap, shape: Shape) -> tuple[Any, ...]:
    """For each element of a view of `shape`, its index in the source, for every row."""
    index = [np.full(shape, start) for start in mapping.starts]
    for along, (axis, step) in zip(np.indices(shape, sparse=True), mapping.steps, strict=True):
        index[axis] += step * along
    return (slice(None), *index)


def _contract(node: Tensor, op: opset.Contract, operands: Sequence[Array]) -> Array:
    arrays = [a if x.batched else a[0] for x, a in zip(node.inputs, operands, strict=True)]
    numbers = {letter: k for k, letter in enumerate(dict.fromkeys(op.left + op.right), 1)}
    left, right, result = (
        ([0] if x.batched else []) + [numbers[letter] for letter in term]
        for x, term in zip((*node.inputs, node), (op.left, op.right, op.result), strict=True)
    )
    product: Array = np.einsum(arrays[0], left, arrays[1], right, result, optimize=True)
    return product if node.batched else np.asarray(product)[None]


def _row_numbers(rows: int, rank: int) -> Array:
    return np.arange(rows).reshape(-1, *[1] * (rank - 1))


def _aligned(a: Array, rank: int) -> Array:
    """With axes of size 1 after the rows, so that a sample has `rank` axes."""
    return a if a.ndim > rank else a[(slice(None), *[None] * (rank + 1 - a.ndim))]


def _compute(node: Tensor, operands: Sequence[Array], rows: int) -> Any:
    """The value of any node that reads no memory, up to broadcasting and dtype."""
    rows, rank = rows if node.batched else 1, len(node.shape)
    if is_fixed_point(node.dtype) and isinstance(node.op, opset.Arithmetic | opset.Gather):
        # float64 holds a product's sums exactly, and multiplies much faster.
        wide = float if isinstance(node.op, opset.Contract) else np.int64
        operands = [a.astype(wide) for a in operands]
    match node.op:
        case opset.Elementwise(function, table):
            if function == "look_up":
                return np.array(table)[operands[0]]
            return _FUNCTIONS[function](*[_aligned(a, rank) for a in operands])
        case opset.Constant(value):
            return np.array([value])
        case opset.ConstantArray(numbers):
            return np.reshape(numbers, node.shape)
        case opset.Position():
            return np.arange(rows * math.prod(node.shape)).reshape(rows, *node.shape)
        case opset.Reduce(kind, axes):
            reduce = np.sum if kind == "sum" else np.max
            return reduce(
                operands[0], (*([0] if sums_rows(node) else []), *(axis + 1 for axis in axes))
            )
        case opset.Contract():
            return _contract(node, node.op, operands)
        case opset.Reshape():
            return operands[0].reshape(rows, *node.shape)
        case opset.View(mapping):
            return operands[0][_source_index(mapping, node.shape)]
        case opset.Fold(mapping):
            total = np.zeros((rows, *node.shape), operands[0].dtype)
            np.add.at(total, _source_index(mapping, node.inputs[0].shape), operands[0])
            return total
        case opset.Pad(fill=fill):
            widths = [(0, 0), *zip(*padding_of(node), strict=True)]
            return np.pad(operands[0], widths, constant_values=fill)
        case opset.Concat(axis):
            return np.concatenate(operands, axis + 1)
        case opset.Indices():
            return operands[0]
        case opset.Gather():
            matrices, indices = operands
            columns = np.pad(matrices.mT, ((0, 0), (0, 1), (0, 0)))  # index -1 finds zeros
            own = _row_numbers(len(matrices), indices.ndim - 1)
            return sum(columns[own, indices[..., k]] for k in range(indices.shape[-1]))
        case opset.Scatter():
            values, indices = operands
            columns = np.zeros((rows, node.shape[1] + 1, node.shape[0]), values.dtype)
            np.add.at(columns, (_row_numbers(rows, indices.ndim), indices), values[..., None, :])
            return columns[:, :-1].mT
        case opset.Put():
            values, indices, (table,) = operands
            is_named, table = indices[..., 0] >= 0, table.copy()
            table[indices[..., 0][is_named]] = values[is_named]
            return table
    raise NotImplementedError(node.op)


@memory_for("a batch of this net")
def evaluate(
    nodes: Sequence[Tensor],
    read: Callable[[opset.Feed | Stored], Array],
    rows: int,
    dtype: np.dtype[Any],
    given: Mapping[Tensor, Array] | None = None,
) -> dict[Tensor, Array]:
    """The value of each of `nodes`, which are in topological order. Some may be `given`."""
    values, histories = dict(given or {}), readers(nodes)
    with np.errstate(all="ignore"):
        for node in nodes:
            if node in histories:
                values |= _scan(node, histories[node], values, rows, dtype)
            if node in values or node in histories:
                continue
            if isinstance(node.op, (opset.Feed, Stored)):
                value = read(node.op)
            elif isinstance(node.op, opset.RowCount):
                value = np.asarray(rows)
            else:
                value = _compute(node, [values[operand] for operand in node.inputs], rows)
            value = np.asarray(value).astype(numpy_dtype(node.dtype, dtype), copy=False)
            shape = (rows if node.batched else 1, *node.shape)
            values[node] = value if value.shape == shape else np.broadcast_to(value, shape)
    return values


def _scan(
    scan: Tensor,
    histories: Sequence[Tensor],
    values: Mapping[Tensor, Array],
    rows: int,
    dtype: np.dtype[Any],
) -> dict[Tensor, Array]:
    body = Body(scan)
    found = {x: np.empty((rows, *x.shape), numpy_dtype(x.dtype, dtype)) for x in histories}
    nodes = topological([*body.updates, *map(body.read_by, histories)])
    given = {argument: values[x] for argument, x in body.operands.items()}
    for t in range(body.op.length)[:: -1 if body.op.reverse else 1]:
        given |= {argument: values[x][:, t] for argument, x in body.slices.items()}
        step = evaluate(nodes, NO_MEMORY, rows, dtype, given)
        for reader, steps in found.items():
            steps[:, t] = step[body.read_by(reader)]
        given |= zip(body.states, (step[update] for update in body.updates), strict=True)
    return found


def tabulate(columns: Sequence[Tensor], clock: Mapping[str, Array | float]) -> list[Array]:
    """Evaluate hoisted scalars in float64, for all the steps in the arrays of `clock`."""
    values: dict[Tensor, Array] = {}
    with np.errstate(all="ignore"):
        for node in topological(columns):
            match node.op:
                case Stored(name=name):
                    value = clock[name]
                case opset.Constant(number):
                    value = number
                case opset.Elementwise(function):
                    value = _FUNCTIONS[function](*(values[operand] for operand in node.inputs))
            values[node] = np.asarray(value).astype(
                float if node.dtype == "float" else int, copy=False
            )
    return [values[column] for column in columns]


def reader(
    arrays: Mapping[str, Array], batch: slice, step: int
) -> Callable[[opset.Feed | Stored], Array]:
    def read(op: opset.Feed | Stored) -> Array:
        if isinstance(op, opset.Feed):
            return np.asarray(arrays[op.name][arrays[ORDER][batch] if ORDER in arrays else batch])
        arena = arrays[op.arena]
        return op.slot.view(arena[step] if op.arena in (PER_STEP, REPORTED) else arena)

    return read


class _Interpreter:
    def __init__(self, program: Program, dtype: np.dtype[Any]) -> None:
        self._program, self._dtype = program, dtype
        self._nodes = program.nodes()
        self._can_split = program.can_split_batches()

    def bind(self, arrays: Mapping[str, Array], batch_size: int) -> BoundProgram:
        return functools.partial(self._run, dict(arrays), batch_size)

    def _run(self, arrays: dict[str, Array], size: int, start: int, stop: int, step: int) -> None:
        at_once = min(size, _ROWS_AT_ONCE) if self._can_split else size
        for first in range(start, stop, at_once):
            rows = slice(first, min(first + at_once, stop))
            self._run_batch(arrays, rows, step + (first - start) // size)

    def _run_batch(self, arrays: dict[str, Array], batch: slice, step: int) -> None:
        read = reader(arrays, batch, step)
        values = evaluate(self._nodes, read, batch.stop - batch.start, self._dtype)
        for name, node in self._program.results.items():
            arrays[name][batch] = values[node]
        # Copy first: a value may be a view of an array that is about to be overwritten.
        new = {
            place: self._flushed(values[node][0]) for place, node in self._program.writes.items()
        }
        for place, value in new.items():
            read(place)[...] = value

    def _flushed(self, value: Array) -> Array:
        """Flush denormals to zero. A decaying state would get stuck in them, and they are slow."""
        return np.where(np.abs(value) < np.finfo(self._dtype).tiny, 0, value)


class NumpyBackend(Backend):
    name = "numpy"

    def compile(self, program: Program, dtype: np.dtype[Any]) -> _Interpreter:
        return _Interpreter(program, dtype)

    def shuffle(self, order: Array, draws: Array, start: int) -> None:
        places = order.data
        for place, draw in enumerate(draws.tolist(), start):
            other = draw * (place + 1) >> 64
            places[place], places[other] = places[other], places[place]
