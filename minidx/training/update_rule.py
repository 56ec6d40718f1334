"""An optimizer's rule for one net, traced once, and then applied to any gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from minidx import ops
from minidx.compiler.arenas import Arena, Place
from minidx.compiler.backends.numpy import tabulate
from minidx.compiler.graph.opset import Stored
from minidx.compiler.graph.program import Program, scalar_place, stored
from minidx.compiler.graph.substitution import substituted
from minidx.compiler.graph.tensor import Tensor
from minidx.compiler.graph.traversal import topological
from minidx.compiler.tracer import Tracer
from minidx.errors import ConfigError
from minidx.layers.trace import Variable
from minidx.optimizers.base import STATE_PREFIX, Optimizer, Step, Weight, chained
from minidx.training.sparse_update import GRADS, NamedRows, on_named_rows, sparse_values

_STEP = "step"


def _step() -> Step:
    names = ("t", "loss", "rate_scale", "eps_scale")
    return Step(*(stored(scalar_place(_STEP, name)) for name in names))


class UpdateRule:
    """`states` are the names of the optimizer's states, and `uses` what it reads of a `Step`."""

    def __init__(self, optimizer: Optimizer, variables: Sequence[Variable]) -> None:
        self.optimizer, self.variables, step = optimizer, variables, _step()
        writes: dict[Stored, Tensor] = {}
        weights = [
            Weight(
                v.tensor,
                stored(replace(v.place, arena=GRADS)),
                v.grad_class,
                v.place,
                writes,
                v.is_sparse,
            )
            for v in variables
        ]
        changes = optimizer.changes(weights, step)
        if len(changes) != len(weights):
            raise ConfigError(
                f"{optimizer!r} gave {len(changes)} changes for {len(weights)} weights"
            )
        updated = [
            replace(weight, grad=weight.value + weight._fitted(change, "the change") * v.lr_scale)
            for v, weight, change in zip(variables, weights, changes, strict=True)
        ]
        new = chained(optimizer._after_update(), updated, step)
        writes |= zip((variable.place for variable in variables), new, strict=True)
        self._writes, self._sparse = writes, {v.place.name: v for v in variables if v.is_sparse}
        self._sparse_values = sparse_values(writes, self._sparse, optimizer)
        places = Program(writes=writes).places()
        self.states = [*dict.fromkeys(p.arena for p in places if p.arena.startswith(STATE_PREFIX))]
        self.uses = {place.name for place in places if place.arena == _STEP}

    def rate(self, t: int, rate_scale: float) -> float | None:
        """The learning rate of step `t`, if the optimizer has one."""
        rate = self.optimizer._rate(_step())
        return (
            None if rate is None else float(tabulate([rate], {"t": t, "rate_scale": rate_scale})[0])
        )

    def apply(
        self,
        tracer: Tracer,
        arenas: Mapping[str, Arena],
        grads: Mapping[str, Tensor],
        step: Mapping[str, Tensor],
    ) -> None:
        """Write the update. In a sparse table, only the rows that have a gradient change."""
        rows = {
            name: NamedRows.of_gradient(grads[name], v.padding) for name, v in self._sparse.items()
        }
        places = {at: Place(arenas[at.arena], at.name) for at in self._writes}
        writes, by_rows = dict(self._writes), dict[Stored, Tensor]()
        named = {name: own for name, own in rows.items() if own and own.are_inputs}
        if named and len(named) == len(rows) and tracer.writes.keys().isdisjoint(places.values()):
            by_rows = on_named_rows(writes, self._sparse_values, named)
        for at, new in writes.items():
            if at.name in rows:
                own = rows[at.name]
                mask = own.mask if own else ops.max(abs(grads[at.name]), 1, keepdims=True)
                writes[at] = ops.where(mask, new, stored(at))
            elif by_rows:
                writes[at] = by_rows.pop(at)
        given = {}
        for node in topological([*writes.values(), *by_rows.values()]):
            if isinstance(op := node.op, Stored) and node._trace is None:
                known = {GRADS: grads, _STEP: step}.get(op.arena)
                given[node] = (
                    known[op.name] if known else tracer.read(Place(arenas[op.arena], op.name))
                )
        values = substituted([*writes.values(), *by_rows.values()], given)
        puts = dict(zip(by_rows, values[len(writes) :], strict=True))
        for at, value in zip(writes, values, strict=False):
            tracer.write(places[at], value, puts.get(at))
