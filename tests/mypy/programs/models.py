"""What is made from a model is typed too."""

from typing import Any, Literal as L, TypeAlias, TypeVar, assert_type

import numpy as np
from numpy.typing import NDArray

import minidx as mx

S = TypeVar("S", bound=tuple[int, ...])
Floats: TypeAlias = np.ndarray[S, np.dtype[np.floating[Any]]]

NET = mx.Linear(3, 4) >> mx.ReLU() >> mx.Linear(4, 2)
MODEL = NET.build(backend="numpy")
HEADS = (mx.Linear(3, 4) >> mx.Fork(mx.Linear(4, 5), mx.Linear(4, 1))).build(backend="numpy")
RECURRENT = mx.Input(9, 3) >> mx.GRU(3, 4) >> mx.Linear(4, 2)


def a_net_from_either_branch(deep: bool = True) -> None:
    net: mx.AnyLayer
    if deep:
        net = mx.Linear(2, 3) >> mx.ReLU() >> mx.Linear(3, 1)
        print(net)
    else:
        net = mx.Linear(2, 1) >> mx.Tanh()
    trainer = mx.Trainer(net.build(backend="numpy"), mx.MSE(), mx.Adam())
    trainer.fit(np.zeros((4, 2)), np.zeros(4))
    print(mx.Residual(net >> mx.Linear(1, 2)), mx.from_json(mx.to_json(net), like=net))


def _predicted(model: mx.BlockModel[L[3], L[2]]) -> NDArray[np.float64]:
    return model(np.eye(3))


def float64_outputs() -> NDArray[np.float64]:
    model = NET.build(dtype="float64", backend="numpy")
    y, slopes = model(np.eye(3)), model.to(backend="numpy").jacobian(np.eye(3))
    hidden = MODEL.to(dtype=np.float64).part(0)(np.eye(3))
    found: list[NDArray[np.float64]] = [y, slopes, hidden, _predicted(model)]
    single: NDArray[np.float32] = MODEL(np.eye(3))
    print(found, single)
    return y


def _float64_is_not_float32() -> NDArray[np.float32]:
    return NET.build(dtype="float64")(np.eye(3))  # error: return-value


def a_part_of_a_part() -> None:
    part = mx.Sequential(NET, mx.Tanh()).build(backend="numpy").part(0).part(2)
    assert_type(part(np.zeros(4)), Floats[tuple[L[2]]])
    part(np.zeros(3))  # shape


def a_shared_part() -> None:
    model = (mx.Input((3,), (3,)) >> mx.Each(NET)).build(backend="numpy")
    model.part(0).part(0).part(1)(np.zeros(3))  # shape


def output_grads_fit(rows: int = 5) -> None:
    MODEL.backprop(np.zeros((5, 3)), np.zeros((rows, 2))), MODEL.backprop(np.zeros(3), [1, 0])
    MODEL.backprop(np.eye(3), np.zeros((3, 2))), MODEL.backprop(np.eye(3)[0], np.zeros(2))
    HEADS.backprop(np.zeros((2, 3)), (np.zeros((2, 5)), np.zeros(2)))


def output_grads_of_the_inputs_shape() -> None:
    MODEL.backprop(np.zeros((5, 3)), np.zeros((5, 3)))  # shape


def output_grads_of_one_member() -> None:
    HEADS.backprop(np.zeros(3), (np.zeros(5), np.zeros(2)))  # shape


def a_layer_after_the_units() -> None:
    mx.Fork(NET >> mx.Unstandardize(2), NET).build(backend="numpy")
    (NET >> mx.Unstandardize(2) >> mx.ReLU()).build(backend="numpy")  # shape


def a_derived_model_keeps_its_input() -> None:
    MODEL.derive(lambda net, x: net(x[:3]), input=(4,))(np.zeros(4))
    MODEL.derive(lambda net, x: net(x) ** 2)(np.zeros(4))  # shape


def jacobians() -> None:
    assert_type(MODEL.jacobian(np.zeros((5, 3))), Floats[tuple[int, L[2], L[3]]])
    assert_type(MODEL.jacobian(np.zeros(3), "params"), Floats[tuple[L[2], Any]])
    _, of_value = HEADS.jacobian(np.zeros(3))
    assert_type(of_value, Floats[tuple[L[1], L[3]]])
    MODEL.jacobian(np.zeros(2))  # shape


def ensembles() -> None:
    assert_type(mx.ensemble([MODEL, MODEL])(np.zeros(3)), Floats[tuple[L[2], L[2]]])
    members = [NET.build(seed, backend="numpy") for seed in range(3)]
    assert_type(mx.ensemble(members)(np.zeros(3)), Floats[tuple[Any, L[2]]])
    mx.ensemble(NET.build(seed, backend="numpy") for seed in range(3))(np.zeros(4))  # shape


def streams() -> None:
    stream = RECURRENT.build(backend="numpy").stream()
    assert_type(stream(np.zeros((100, 3))), Floats[tuple[Any, L[2]]])
    stream(np.zeros((9, 4)))  # shape


def a_stream_that_would_look_ahead() -> None:
    (RECURRENT >> mx.GRU(2, 2, bidirectional=True)).build(backend="numpy").stream()  # shape


def targets_of_each_member() -> None:
    trainer = mx.Trainer(HEADS, mx.MultiLoss(mx.CrossEntropy(), mx.Huber(2.0)), mx.Adam())
    trainer.step(np.zeros((4, 3)), (np.zeros(4, int), np.zeros(4)))
    trainer.step(np.zeros((4, 3)), (np.zeros(4, int), np.zeros((4, 2))))  # shape


def a_loss_given_to_another_by_keyword() -> None:
    loss = mx.InUnits(loss=mx.MSE(), units="original")
    mx.Linear(3, 2).build().loss_and_grads(np.zeros((4, 3)), np.zeros((4, 5)), loss)  # shape


def too_many_targets() -> None:
    y = np.zeros(4)
    HEADS.loss_and_grads(np.zeros((4, 3)), (y, y, y), mx.MultiLoss(mx.MSE(), mx.MSE()))  # shape
