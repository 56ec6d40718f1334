"""Shapes flow on to models and to their arrays."""

import tempfile
from typing import Any, Literal as L, TypeAlias, TypeVar, assert_type

import numpy as np
from numpy.typing import NDArray

import minidx as mx

S = TypeVar("S", bound=tuple[int, ...])
Floats: TypeAlias = np.ndarray[S, np.dtype[np.floating[Any]]]

NET = mx.Sequential(mx.Linear(3, 4), mx.ReLU(), mx.Linear(4, 2))
MODEL = NET.build(backend="numpy")
IMAGES = mx.Input(1, 6, 6) >> mx.Conv2d(1, 2, 3) >> mx.Flatten()


def results_are_typed() -> None:
    assert_type(MODEL(np.zeros(3)), Floats[tuple[L[2]]])
    assert_type(MODEL([[1, 2, 3]]), Floats[tuple[int, L[2]]])
    assert_type(IMAGES.build(backend="numpy")(np.ones((5, 1, 6, 6))), Floats[tuple[int, L[32]]])


def ordinary_arrays_pass(rows: int = 5, width: int = 3) -> None:
    rng = np.random.default_rng(0)
    x: NDArray[np.float64] = rng.normal(size=(rows, width))
    MODEL(x), MODEL(x[0]), MODEL(x.T.T), MODEL(np.zeros((rows, width))), MODEL(np.zeros(width))
    MODEL(np.zeros((3, 5)).T), MODEL(np.arange(6).reshape(-1, 3)), MODEL(np.eye(3))
    MODEL(np.zeros(x.shape)), MODEL(np.array([1, 2, 3], ndmin=2)), MODEL([*x]), MODEL([x[0]])
    MODEL(MODEL(np.zeros((3, 3))).T)
    grown = [1.0, 2.0]
    grown.append(3.0)
    MODEL(grown), MODEL(np.array(grown))


def a_name_may_hold_one_array_after_another() -> None:
    x = np.zeros((5, 4))
    x = x[:, :3]
    hidden = MODEL(x)
    hidden = mx.Linear(2, 7).build(backend="numpy")(hidden)
    labels = MODEL(np.zeros((5, 3)))
    labels = labels[0]
    outputs = [MODEL(np.zeros((5, 3)))]
    outputs.append(np.ones((3, 3)))
    print(hidden, labels)


def a_stored_array_of_the_wrong_width() -> None:
    x = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    MODEL(x)  # shape


def an_unknown_number_of_rows_hides_nothing(rows: int = 5) -> None:
    MODEL(np.ones(shape=(rows, 4)))  # shape


def a_list_of_the_wrong_length() -> None:
    MODEL([1.0, 2.0])  # shape


def an_image_without_its_channel() -> None:
    IMAGES.build(backend="numpy")(np.zeros(72).reshape(-1, 6, 6).reshape(6, 12))  # shape


def _five_wide() -> Floats[tuple[int, L[5]]]:
    return mx.Linear(1, 5).build(backend="numpy")(np.zeros((2, 1)))


def an_annotated_result() -> None:
    MODEL(_five_wide())  # shape


def an_annotated_variable() -> None:
    x: Floats[tuple[int, L[5]]] = _five_wide().copy()
    MODEL(x)  # shape


def an_output_is_known_whatever_the_input() -> None:
    MODEL(MODEL(np.eye(3)))  # shape


def a_loaded_model_is_checked() -> None:
    with tempfile.TemporaryDirectory() as folder:
        MODEL.save(f"{folder}/net")
        model = mx.load(f"{folder}/net", like=NET, backend="numpy")
    model(np.zeros((5, 4)))  # shape


def a_net_from_json_is_checked() -> None:
    features = mx.from_json(mx.to_json(IMAGES), like=IMAGES)
    print(features >> mx.Linear(36, 1))  # shape


def parts_are_typed() -> None:
    model = (IMAGES >> mx.Dense(32, 5)).build(backend="numpy")
    assert_type(
        model.part(-1), mx.Model[tuple[L[32]], tuple[L[5]], mx.ArrayGrads[tuple[L[5], L[32]]]]
    )
    model.part(1)(np.zeros((1, 6, 6)))  # shape


def training_data_fits(rows: int = 5) -> None:
    trainer = mx.Trainer(MODEL, mx.CrossEntropy(), mx.SGD(0.1))
    trainer.fit(np.zeros((5, 3)), np.zeros(5, int))
    trainer.fit(np.zeros((rows, 3)), np.ones((rows, 2)))
    trainer.step(np.eye(3), [0, 1, 1])
    trainer.step(np.eye(3)[0], [0.5, 0.5])
    single = mx.Trainer(mx.Linear(3, 1).build(backend="numpy"), mx.MSE(), mx.SGD(0.1))
    single.step(np.zeros((5, 3)), np.zeros(rows))


def chunks_are_not_taken_for_an_array() -> None:
    mx.Trainer(MODEL, mx.MSE(), mx.SGD(0.1)).fit([([[1, 2, 3]], [[1, 2]])])
    mx.Trainer(mx.Bias(2).build(backend="numpy"), mx.MSE(), mx.SGD(0.1)).fit([([[1, 2]], [[1, 2]])])


def validation_rows_are_checked() -> None:
    trainer = mx.Trainer(MODEL, mx.MSE(), mx.SGD(0.1))
    x, y = np.zeros((5, 3)), np.zeros((5, 2))
    trainer.fit(x, y, validation=(np.zeros((5, 4)), y))  # shape


def fit_checks_its_input() -> None:
    mx.Trainer(MODEL, mx.MSE(), mx.SGD(0.1)).fit(
        np.zeros((5, 4)),  # shape
        np.zeros((5, 2)),
    )


def step_checks_its_input() -> None:
    trainer = mx.Trainer(MODEL, mx.MSE(), mx.SGD(0.1))
    trainer.step(y=np.zeros((5, 2)), x=np.zeros((5, 1, 3)))  # shape


def the_loss_decides_the_targets() -> None:
    trainer = mx.Trainer(MODEL, mx.Huber(delta=2.0), mx.SGD(0.1))
    trainer.fit(np.zeros((5, 3)), np.zeros(5))  # shape


def targets_are_checked_whatever_the_input() -> None:
    MODEL.loss_and_grads(np.eye(3), np.zeros((3, 4)), mx.MSE())  # shape


def unequal_lengths() -> None:
    MODEL.loss_and_grads(np.zeros((5, 3)), np.zeros((4, 2)), mx.MSE())  # shape


def a_slice_of_a_table() -> None:
    table = np.zeros((10, 5))
    model = mx.Linear(4, 1).build(backend="numpy")
    model(table[:, 1:])
    model(table[0, :-1])
    model(table[:, :3])  # shape


def a_member_of_width_one() -> None:
    heads = (mx.Linear(3, 4) >> mx.Fork(mx.Linear(4, 1), mx.Linear(4, 2))).build(backend="numpy")
    value, _ = heads(np.zeros((5, 3)))
    mx.Linear(1, 2).build(backend="numpy")(value)
    mx.Linear(2, 2).build(backend="numpy")(value)  # shape
