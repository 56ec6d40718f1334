"""Broken code gets mypy's own error, or none, and never a crash. Nothing here is run."""

from typing import Any, Final, TypeVar

import numpy as np

import minidx as mx

I = TypeVar("I", bound=mx.Size)
O = TypeVar("O", bound=mx.Size)
HUGE: Final = 10**100


def _calls(anything: Any) -> None:
    print(mx.Linear(2) >> mx.Linear(3, 1))  # error: call-arg
    print(mx.Linear(2, 3, width=4) >> mx.ReLU())  # error: call-arg
    print(mx.Linear("2", 3) >> mx.ReLU())  # error: arg-type
    print(mx.Linear(2, 3) >> 4)  # error: operator
    print(mx.Linear(2, 3) >> mx.ReLU)  # error: operator
    print(mx.Linear(2, 3) >> mx.Input(3))  # error: operator
    print(mx.Sequential(mx.Linear(2, 3), 4))  # error: arg-type
    print(mx.Sequential([mx.Linear(2, 3)]))  # error: arg-type
    print(mx.Residual() >> mx.ReLU())  # error: call-arg
    print(mx.Linear(missing, 3) >> mx.Linear(3, 1))  # noqa: F821  # error: name-defined
    print(mx.Linear(2, 3).build()())  # error: call-overload
    print(mx.Linear(2, 3).build()(np.zeros()))  # error: call-overload
    print(mx.Sequential(), mx.Sequential(mx.Input(2)).build())
    print(mx.Input())  # shape
    print(mx.Concat())  # shape
    print(mx.Sequential(mx.ReLU(), mx.Input(2)), mx.Sequential(mx.Input(2), mx.Input(3)))
    print(mx.Linear(0, -1) >> mx.ReLU())  # shape
    print(mx.MaxPool2d((1, 2, 3)))  # shape
    print(mx.Conv1d(1, 1, 1, 0))  # shape
    print(mx.Linear(1 // 0, 9**9**9**9) >> mx.Reshape(HUGE, HUGE))
    print(anything >> mx.ReLU(), mx.ReLU() >> anything, mx.Concat(anything, *anything))
    print(mx.Linear(anything, anything) >> mx.Frozen(anything), mx.Conv2d(**anything))


def _two_mistakes_get_two_errors() -> None:
    print(
        mx.Linear(2, 3)
        >> mx.Linear(4, 5)  # shape
        >> mx.Linear(5, 6)
        >> mx.Linear(7, 8)  # shape
    )


def _a_block_is_not_what_it_declares(i: I, o: O) -> mx.Block[I, O]:
    return mx.Sequential(mx.Linear(o, i), mx.ReLU())  # error: return-value
