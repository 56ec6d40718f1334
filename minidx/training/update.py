"""The graphs of an update: from data, or from gradients that the user made."""

from collections.abc import Sequence

from minidx import ops
from minidx.compiler.graph.derivatives import gradients
from minidx.compiler.graph.opset import Stored
from minidx.compiler.graph.passes import clock
from minidx.compiler.graph.program import Program, scalar_place, stored
from minidx.compiler.graph.tensor import Tensor, constant
from minidx.errors import ConfigError
from minidx.layers.scope import Variable
from minidx.models import objective
from minidx.models.objective import Objective, grad_place
from minidx.models.traced import Pass
from minidx.optimizers.base import Optimizer, Step, Weight
from minidx.training.sparse_update import NamedRows, on_named_rows, sparse_values

GIVEN_LOSS = scalar_place("given_loss", "loss")


def _update(
    optimizer: Optimizer, grads: Sequence[tuple[Variable, Tensor]], loss: Tensor
) -> tuple[dict[Stored, Tensor], dict[Tensor, str]]:
    """The writes, and the `sparse_values` among their nodes."""
    writes: dict[Stored, Tensor] = {}
    weights = [
        # A sparse table gets a node of its own, to be told from the one that the net reads.
        Weight(
            stored(v.place) if v.is_sparse else v.tensor,
            grad,
            v.grad_class,
            v.place,
            writes,
            v.is_sparse,
        )
        for v, grad in grads
    ]
    step = Step(clock("t"), loss)
    changes = optimizer.changes(weights, step)
    if len(changes) != len(weights):
        raise ConfigError(f"{optimizer!r} gave {len(changes)} changes for {len(weights)} weights")
    for (variable, _), weight, change in zip(grads, weights, changes, strict=True):
        new = weight.value + weight._fitted(change, "the change") * variable.lr_scale
        writes[variable.place] = optimizer._settled(new, weight, step)
    tables = {weight.value for weight in weights if weight._is_sparse}
    return writes, sparse_values(writes, tables, optimizer) if tables else {}


def step_program(net: Pass, goal: Objective, optimizer: Optimizer) -> Program:
    (loss, denominator), variables = goal.mean(net), objective.trainable(net)
    lookups = [lookup for lookup in net.trace.lookups if not lookup.table.frozen]
    sources = [
        *(v.tensor for v in variables if not v.is_sparse),
        *(lookup.rows for lookup in lookups),
    ]
    found = dict(zip(sources, gradients(loss, constant(1), sources), strict=True))
    grads = [(v, stored(grad_place(v)) if v.is_sparse else found[v.tensor]) for v in variables]
    update, tables = _update(optimizer, grads, loss)
    if tables:
        named = {}
        for name in dict.fromkeys(tables.values()):
            own = [lookup for lookup in lookups if lookup.table.place.name == name]
            named[name] = NamedRows(own, [found[lookup.rows] for lookup in own])
        update = on_named_rows(update, tables, named)
    return Program(writes=objective.reported(loss, denominator) | goal.statistics(net) | update)


def apply_program(net: Pass, optimizer: Optimizer) -> Program:
    """The update from the user's gradients. In a sparse table, rows with a zero gradient are
    skipped."""
    grads = [(variable, stored(grad_place(variable))) for variable in objective.trainable(net)]
    named = {v.place.name: ops.max(abs(g), 1, keepdims=True) for v, g in grads if v.is_sparse}
    update, _ = _update(optimizer, grads, stored(GIVEN_LOSS))
    return Program(
        writes={
            at: ops.where(named[at.name], x, stored(at)) if at.name in named else x
            for at, x in update.items()
        }
    )
