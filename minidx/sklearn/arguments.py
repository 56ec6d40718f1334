"""The estimators' constructor arguments, and the net and the optimizer that they describe."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from minidx.config import cached_by_class, rule_for
from minidx.config.rules import (
    COUNT,
    WHOLE,
    BelowOne,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Rule,
    instance_of,
    optional,
)
from minidx.errors import ConfigError
from minidx.layers.activations import ReLU, Sigmoid, Tanh
from minidx.layers.base import AnyLayer
from minidx.layers.dense import Linear
from minidx.layers.normalization import Dropout
from minidx.layers.sequential import Sequential
from minidx.optimizers.base import Optimizer
from minidx.sklearn.solvers import AdamSolver, SGDSolver

_ACTIVATIONS: dict[str, tuple[AnyLayer, ...]] = {
    "identity": (),
    "logistic": (Sigmoid(),),
    "tanh": (Tanh(),),
    "relu": (ReLU(),),
}


def _widths(sizes: object) -> tuple[int, ...]:
    return tuple(np.array(sizes, object, ndmin=1).tolist())


_WIDTHS = Rule(
    f"{COUNT.wants}, or a sequence of them", lambda v: all(map(COUNT.accepts, _widths(v)))
)
_BATCH_SIZE = Rule(f'{COUNT.wants}, or "auto"', lambda v: v == "auto" or COUNT.accepts(v))
_PATIENCE = Rule(f"{COUNT.wants}, or infinity", lambda v: v == math.inf or COUNT.accepts(v))
_VERBOSE = Rule("True, False or a level", lambda v: isinstance(v, bool) or WHOLE.accepts(v))
_RANDOM_STATE = Rule(
    "a whole number below 2**32, a numpy.random.RandomState, or None",
    lambda v: v is None or isinstance(v, np.random.RandomState) or (WHOLE.accepts(v) and v < 2**32),
)

_Activation: TypeAlias = Literal["identity", "logistic", "tanh", "relu"]


@dataclass(eq=False, repr=False)
class Arguments:
    """scikit-learn's arguments, then minidx's. By its convention, only `fit` checks them."""

    hidden_layer_sizes: Annotated[int | Sequence[int], _WIDTHS] = (100,)
    activation: _Activation = "relu"
    _: KW_ONLY
    solver: Literal["adam", "sgd", "lbfgs"] = "adam"
    alpha: NonNegative = 1e-4
    batch_size: Annotated[int | Literal["auto"], _BATCH_SIZE] = "auto"
    learning_rate: Literal["constant", "invscaling", "adaptive"] = "constant"
    learning_rate_init: Positive = 1e-3
    power_t: NonNegative = 0.5
    max_iter: Count = 200
    shuffle: bool = True
    random_state: Annotated[int | np.random.RandomState | None, _RANDOM_STATE] = None
    tol: NonNegative = 1e-4
    verbose: Annotated[int, _VERBOSE] = False
    warm_start: bool = False
    momentum: Fraction = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: BelowOne = 0.1
    beta_1: BelowOne = 0.9
    beta_2: BelowOne = 0.999
    epsilon: Positive = 1e-8
    n_iter_no_change: Annotated[float, _PATIENCE] = 10
    max_fun: Count = 15000

    dropout: BelowOne = 0.0
    net: Annotated[AnyLayer | None, optional(instance_of(AnyLayer))] = None
    dtype: DTypeLike = "float32"
    backend: Literal["auto", "native", "numpy", "cuda"] = "auto"
    threads: Annotated[int | None, optional(COUNT)] = None

    def _check_arguments(self) -> None:
        name = type(self).__name__
        for argument, rule in _rules(type(self)).items():
            rule.check(f"{name}: {argument}", getattr(self, argument))
        if self.solver == "lbfgs" and self.dropout:
            raise ConfigError(f'{name}: solver="lbfgs" needs a deterministic loss, so no dropout')
        if self.net is not None and self.dropout:
            raise ConfigError(f"{name}: dropout doesn't apply to net=; put Dropout layers in it")

    def _net(self, features: int, outputs: int) -> AnyLayer:
        if self.net is not None:
            return self.net
        widths = (features, *_widths(self.hidden_layer_sizes))
        layers: list[AnyLayer] = []
        for before, after in itertools.pairwise(widths):
            layers += [Linear(before, after), *_ACTIVATIONS[self.activation]]
            if self.dropout:
                layers.append(Dropout(self.dropout))
        return Sequential(*layers, Linear(widths[-1], outputs))

    def _optimizer(self) -> Optimizer:
        if self.solver == "sgd":
            return SGDSolver(self.learning_rate_init, self.momentum, self.nesterovs_momentum)
        return AdamSolver(self.learning_rate_init, (self.beta_1, self.beta_2), self.epsilon)


@cached_by_class
def _rules(cls: type[Arguments]) -> dict[str, Rule]:
    return {field.name: rule for field in fields(cls) if (rule := rule_for(field.type))}
