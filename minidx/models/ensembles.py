"""`ensemble`: several models as one."""

from collections.abc import Iterable
from dataclasses import replace

from minidx.errors import ConfigError, ShapeError
from minidx.layers.branching import Ensemble
from minidx.models.aliases import AnyModel
from minidx.models.derived import Derived
from minidx.models.engine import Engine
from minidx.models.model import Model, engine_of


def ensemble(models: Iterable[AnyModel]) -> AnyModel:
    """Combine several models into one that stacks their outputs.

    For `n` models, the output shape of one sample is `(n, *output_shape)`. If the models have
    several outputs, each output is stacked separately. The ensemble has its own copy of the
    weights, and runs on the first model's back end.

    Args:
        models: One or more models with the same input shape, output shape and dtype. Their layers
            may differ. They can't come from `Model.derive`.
    """
    if not isinstance(models, Iterable) or not (members := list(models)):
        raise ConfigError(f"ensemble takes a list of one or more models, not {models!r}")
    engines = [engine_of(model) for model in members]
    for k, (model, engine) in enumerate(zip(members, engines, strict=True)):
        engine.check_statistics()
        if isinstance(engine.traced.net, Derived):
            raise ConfigError(f"model {k} is derived; make the ensemble first, and derive that")
        for what in ("input_shape", "output_shape", "dtype"):
            if (found := getattr(model, what)) != (wanted := getattr(members[0], what)):
                kind = ConfigError if what == "dtype" else ShapeError
                raise kind(f"model {k} has the {what} {found}, but model 0 has {wanted}")
    if len(columns := {engine.columns for engine in engines} - {None}) > 1:
        raise ConfigError(
            f"the models were fitted on different columns: {sorted(map(str, columns))}"
        )
    net, placement = Ensemble(*(model.net for model in members)), engines[0].placement
    joined = Engine.zeroed(net, placement, members[0].input_shape)
    joined.assign({f"{k}.{n}": a for k, e in enumerate(engines) for n, a in e.state_dict().items()})
    return Model(replace(joined, columns=next(iter(columns), None)))
