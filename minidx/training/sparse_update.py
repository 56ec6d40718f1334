"""Updates only the rows of a sparse table that a batch looks up: its *named rows*.

The optimizer's rule is traced on the whole table, as for any weight. Its graph is then rewritten to
work on the named rows, so optimizers need no code for sparse tables.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from minidx import ops
from minidx.compiler.graph import opset
from minidx.compiler.graph.opset import Stored
from minidx.compiler.graph.program import Program, stored
from minidx.compiler.graph.tensor import Tensor, constant, elementwise, reshape, transposition
from minidx.compiler.graph.traversal import topological
from minidx.errors import ConfigError
from minidx.ops.lookups import checked_indices, selected_from

GRADS = "grads"
"""The arena of the gradients, in the graph of a rule."""


def _scatters(grad: Tensor, is_transposed: bool = False) -> list[Tensor] | None:
    """The gradient of each lookup in a table, if the table's gradient is just their sum."""
    if grad.op == opset.Elementwise("add"):
        first, second = (_scatters(term, is_transposed) for term in grad.inputs)
        return first and second and first + second
    if is_transposed:
        return [grad] if grad.op == opset.Scatter() and grad.inputs[1].shape[-1] == 1 else None
    is_flipped = isinstance(grad.op, opset.Reshape) and 1 in grad.shape
    return _scatters(grad.inputs[0], True) if is_flipped or transposition(grad) == [1, 0] else None


def _without_padding(indices: Tensor, padding: int | None) -> Tensor:
    """The indices as a column, with -1 for the padding. Floats would round large ones."""
    indices = reshape(indices, (math.prod(indices.shape), 1))
    if padding is None:
        return indices

    def integer(function: opset.FunctionName, a: Tensor, b: int) -> Tensor:
        return elementwise(function, a, constant(b, dtype="int32"), dtype="int32")

    is_padding = ops.equal(integer("xor", indices, padding), 0)
    shift = integer("mul", elementwise("to_index", is_padding, dtype="int32"), -1 - padding)
    return elementwise("add", indices, shift, dtype="int32")


class NamedRows:
    """The entries of a batch in one table: an index and a gradient for each lookup.

    If the indices `are_inputs`, they are known before the program runs.
    """

    def __init__(self, scatters: Sequence[Tensor], padding: int | None) -> None:
        width, self._count = scatters[0].shape
        self.are_inputs = all(selected_from(scatter.inputs[1]) is not None for scatter in scatters)
        columns = [_without_padding(scatter.inputs[1].inputs[0], padding) for scatter in scatters]
        shape = (sum(column.shape[0] for column in columns), 1)
        joined = Tensor(opset.Concat(0), tuple(columns), shape, True, "int32")
        self._indices = checked_indices(joined if len(columns) > 1 else columns[0], self._count, -1)
        parts = [ops.reshape(scatter.inputs[0], (-1, width)) for scatter in scatters]
        self.grad = self._totals(ops.concat(parts, 0))
        self._ones = ops.broadcast_to(ops.splat(constant(1)), shape)
        counts = Tensor(opset.Scatter(), (self._ones, self._indices), (1, self._count), False)
        self.mask = ops.transpose(counts)

    @classmethod
    def of_gradient(cls, grad: Tensor, padding: int | None) -> "NamedRows | None":
        return cls(scatters, padding) if (scatters := _scatters(grad)) else None

    def _gathered(self, columns: Tensor) -> Tensor:
        shape = (self._indices.shape[0], columns.shape[0])
        return Tensor(opset.Gather(), (columns, self._indices), shape, True)

    def _totals(self, values: Tensor) -> Tensor:
        """For each entry, the sum of `values` over all the entries that name its row."""
        shape, inputs = (values.shape[1], self._count), (values, self._indices)
        return self._gathered(Tensor(opset.Scatter(named_only=True), inputs, shape, False))

    def of(self, table: Tensor) -> Tensor:
        return self._gathered(ops.transpose(table))

    def sum(self, values: Tensor) -> Tensor:
        """The sum of `values` over the named rows, counting each row once."""
        repeats = self._totals(self._ones)
        return ops.batch_sum(ops.sum(ops.where(repeats > 0, values / repeats, 0)))

    def put(self, place: Stored, values: Tensor) -> Tensor:
        inputs = (
            ops.splat(ops.broadcast_to(values, self.grad.shape)),
            self._indices,
            stored(place),
        )
        return Tensor(opset.Put(), inputs, place.slot.shape, False)


def sparse_values(
    writes: Mapping[Stored, Tensor], names: Collection[str], optimizer: object
) -> dict[Tensor, str]:
    """The nodes of an update that have a value for each element of a sparse table, with its name.

    Refuses a rule that needs other rows than the named ones.
    """
    tables: dict[Tensor, str] = {}
    has_old_values: set[Tensor] = set()
    for node in topological(writes.values()):
        if isinstance(op := node.op, Stored):
            if op.name in names and node.shape:
                tables[node] = op.name
                if op.arena != GRADS:
                    has_old_values.add(node)
        elif sources := {tables[operand] for operand in node.inputs if operand in tables}:
            others = [operand for operand in node.inputs if operand not in tables]
            is_old, name = not has_old_values.isdisjoint(node.inputs), sources.pop()
            if isinstance(op, opset.Elementwise) and not (sources or any(x.shape for x in others)):
                tables[node] = name
                if is_old:
                    has_old_values.add(node)
            elif op != opset.Reduce("sum", (0, 1)) or is_old:
                raise ConfigError(
                    f"{name!r} is sparse, so a step sees only the rows that its batch looks up, "
                    f"but {optimizer!r} needs the whole table; use another optimizer, or "
                    "sparse=False"
                )
    return tables


def on_named_rows(
    writes: Mapping[Stored, Tensor], tables: Mapping[Tensor, str], named: Mapping[str, NamedRows]
) -> dict[Stored, Tensor]:
    """`writes`, for the named rows alone. `tables` are their `sparse_values`."""

    def rewrite(original: Tensor, node: Tensor) -> Tensor:
        if original not in tables:
            summed = [tables[operand] for operand in original.inputs if operand in tables]
            return named[summed[0]].sum(node.inputs[0]) if summed else node
        rows = named[tables[original]]
        if isinstance(node.op, Stored):
            return rows.grad if node.op.arena == GRADS else rows.of(node)
        return replace(node, shape=rows.grad.shape, batched=True)

    new = Program(writes=writes).rewritten(rewrite).writes
    return {at: named[at.name].put(at, x) if at.name in named else x for at, x in new.items()}
