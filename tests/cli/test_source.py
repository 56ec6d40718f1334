import pytest

import minidx as mx
from minidx.cli.source import python_source
from tests.layer_table import NETS

BLOCK = mx.Linear(2, 2) >> mx.ReLU()
VALUES = [
    *NETS.values(),
    mx.Sequential(BLOCK),
    mx.Sequential(BLOCK, BLOCK, mx.Sequential(BLOCK, BLOCK)),
    mx.Input(2) >> BLOCK,
    mx.Sequential(*BLOCK.layers * 150),
    mx.AdamW(mx.CosineDecay(1.0, 0.0, 5), decay_classes=(mx.GradClass.BIAS,)),
    mx.TrainParams(0.1, l2=0.01).rmsprop(0.9),
    mx.CrossEntropy(weight=(1.0, 2.0)),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_the_source_makes_the_same_value(value):
    exec(python_source({"value": value}), names := {})
    assert names["value"] == value


def test_a_net_is_a_chain_which_mypy_can_check():
    assert python_source({"net": BLOCK}).endswith("(\n    mx.Linear(2, 2)\n    >> mx.ReLU()\n)")
