"""Nets under the plugin: their types, their mistakes, and what is left to run time."""

from itertools import pairwise
from typing import Any, Final, Generic, Literal as L, TypeVar, assert_type

import minidx as mx
from minidx import Linear as Affine

N = TypeVar("N", bound=mx.Size)
I = TypeVar("I", bound=mx.Size)
O = TypeVar("O", bound=mx.Size)
WIDTH: Final = 16
DOUBLE: Final = 2 * WIDTH
IMAGE: Final = (1, 28, 28)
Pool = mx.MaxPool2d


def the_call_form_is_exact() -> None:
    net = mx.Sequential(mx.Dense(2, 3), mx.Sequential(mx.ReLU(), mx.Diag(3)))
    assert_type(
        net,
        mx.Sequential[
            tuple[L[2]],
            tuple[L[3]],
            mx.ArrayGrads[tuple[L[3], L[2]]],
            mx.TupleGrads[mx.NoGrads, mx.ArrayGrads[tuple[L[3]]]],
        ],
    )


def a_convolution_is_exact() -> None:
    net = mx.Input(*IMAGE) >> mx.Conv2d(1, 6, (5, 3), bias=False) >> Pool(kernel_size=2)
    assert_type(
        net,
        mx.Sequential[
            tuple[L[1], L[28], L[28]],
            tuple[L[6], L[12], L[13]],
            mx.TupleGrads[mx.ArrayGrads[tuple[L[6], L[1], L[5], L[3]]]],
            mx.NoGrads,
        ],
    )


def containers_are_exact() -> None:
    assert_type(
        mx.Concat(mx.Dense(4, 3), mx.Slice(0, 2)),
        mx.Concat[tuple[L[4]], tuple[L[5]], mx.ArrayGrads[tuple[L[3], L[4]]], mx.NoGrads],
    )
    sparse = (mx.Input(2, 32) >> mx.SparseLinear(768, 128, 32) >> mx.PairwiseMul()).build()
    model: mx.Model[tuple[L[2], L[32]], tuple[L[2], L[64]], Any] = sparse
    print(model)


def arithmetic_is_folded() -> None:
    hidden = DOUBLE // 4 + 1
    assert_type(Affine(2**4 - 1, hidden), mx.Linear[L[15], L[9]])
    assert_type(mx.Dense(max(WIDTH, 3), IMAGE[1] << 1), mx.Dense[L[16], L[56]])
    stated: mx.Linear[L[256], L[1]] = mx.Linear(16 * 4 * 4, 1)
    print(stated)


def the_offending_argument_is_blamed() -> None:
    mx.Sequential(
        mx.Input(2),
        mx.Linear(2, 3),
        mx.ReLU(),
        mx.Linear(4, 1),  # shape
        mx.Linear(1, 1),
    ).build()


def the_offending_link_is_blamed() -> None:
    (
        mx.Linear(2, 3)
        >> mx.ReLU()
        >> mx.Linear(out_features=1, in_features=4)  # shape
        >> mx.Linear(1, 1)
    ).build()


def a_nested_layer_is_blamed() -> None:
    mx.Sequential(
        mx.Input(3, 8, 8),
        mx.Frozen(
            mx.Sequential(
                mx.Conv2d(3, 4, 3),
                mx.Flatten()
                >> mx.Dropout(0.25)
                >> mx.Linear(4 * 8 * 8, 10)  # shape
                >> mx.Softmax(temperature=0.5),
            )
        ),
    )


def a_mistake_inside_is_reported_once() -> None:
    (
        mx.Linear(2, 4)
        >> mx.Residual(
            mx.Linear(4, 8) >> mx.Linear(9, 4),  # shape
        )
        >> mx.Linear(4, 1)
    ).build()


def a_branch_that_shrinks_the_image() -> None:
    mx.Sequential(
        mx.Input(4, 8, 8),
        mx.Residual(mx.Conv2d(4, 4, 3)),  # shape
        mx.Flatten(),
    )


def a_block_that_starts_with_batch_norm() -> None:
    block = mx.Residual(mx.BatchNorm(4) >> mx.ReLU() >> mx.Conv2d(4, 4, 3, padding=1))
    (mx.Input(4, 8, 8) >> block >> mx.GlobalAvgPool() >> mx.Linear(4, 2)).build(backend="numpy")


def a_gate_of_the_wrong_width() -> None:
    print(mx.GLU(4, WIDTH, gate=mx.Swish(DOUBLE)) >> mx.Linear(DOUBLE, 1))  # shape


def an_open_input_cannot_be_built() -> None:
    (mx.Conv2d(1, 2, 3) >> mx.Flatten()).build()  # shape


def a_stored_layer_keeps_its_arguments() -> None:
    pool = mx.MaxPool2d(2, stride=1)
    same = pool
    print(mx.Input(1, 5, 5) >> same >> mx.Flatten() >> mx.Linear(4, 1))  # shape


class _Holder:
    def __init__(self) -> None:
        self.features = mx.Conv1d(1, 2, 3) >> mx.Flatten()


def an_attribute_keeps_its_arguments() -> None:
    print(mx.Input(1, 5) >> _Holder().features >> mx.Linear(10, 1))  # shape


def a_name_that_is_bound_again_is_not_trusted(large: bool = True) -> None:
    pool, width = mx.ReLU(), 3
    window = mx.MaxPool1d(2)
    if large:
        window = mx.MaxPool1d(4)
        width = 2
    print(mx.Input(1, 8) >> window >> pool >> mx.Linear(2, 1) >> mx.Linear(1, 2) >> mx.Bias(width))


def every_way_of_binding_counts() -> None:
    looped = 3
    matched = 3
    assigned = 3
    print(looped, matched, assigned, assigned := 4)
    for looped in (4,):
        print(looped)
    match (4,):
        case (matched,):
            print(mx.Bias(4) >> mx.Bias(looped) >> mx.Bias(matched) >> mx.Bias(assigned))


def collections_of_unlike_nets_work() -> None:
    layers = [mx.Linear(2, 3)]
    layers.append(mx.ReLU())
    for net in {"a": mx.Sequential(*layers), "b": mx.Linear(2, 4) >> mx.Tanh()}.values():
        net.build(backend="numpy")


def a_list_is_not_trusted() -> None:
    first = mx.MaxPool1d(2)
    pools = [first]
    pools.insert(0, mx.MaxPool1d(4))
    taken = pools[0]
    print(mx.Input(1, 8) >> taken >> mx.Linear(2, 1), mx.Input(1, 8) >> pools[0] >> mx.Bias(2))


def a_net_grows_in_a_loop() -> None:
    net = mx.Linear(2, 8)
    for _ in range(3):
        net = net >> mx.ReLU() >> mx.Linear(8, 8)
    chain = mx.Linear(2, 8) >> mx.ReLU()
    for width in (8, 8):
        chain >>= mx.Linear(width, 8)
    print(net.build(backend="numpy"), chain >> mx.Linear(8, 1))


def star_arguments_fall_back(sizes: tuple[int, ...] = (2, 3, 4)) -> None:
    unlike = [mx.Linear(2, 3), mx.ReLU(), mx.Linear(3, 4)]
    mx.Sequential(*unlike, mx.Linear(4, 1))
    mx.Sequential(*(mx.Linear(a, b) for a, b in pairwise(sizes)))
    mx.Sequential(mx.Linear(1, 4), *[mx.Residual(mx.Linear(4, 4)) for _ in range(3)])
    print(mx.Concat(*[mx.Linear(4, 2)] * 3) >> mx.Linear(6, 1))
    print(mx.Input(*sizes) >> mx.Linear(4, 5) >> mx.Flatten() >> mx.Linear(30, 1))
    print(mx.Linear(4, 24) >> mx.Reshape(*sizes) >> mx.Conv2d(2, 1, 1))
    options: dict[str, Any] = {"stride": 2}
    print(mx.Input(1, 9) >> mx.Conv1d(1, 1, 1, **options) >> mx.Linear(5, 1))
    print(mx.Linear(*sizes[:2]) >> mx.Linear(3, 1))


def a_mistake_after_star_arguments() -> None:
    mx.Sequential(*[mx.Linear(2, 2)], mx.Linear(2, 3), mx.Linear(4, 1))  # shape


def unknown_arguments_fall_back(n: int = 2, p: float = 0.1, wide: bool = True) -> None:
    print(mx.Input(1, 8, 8) >> mx.Conv2d(1, n, 3, stride=n) >> mx.Flatten() >> mx.Linear(18, 1))
    print(mx.Input(n, 3) >> mx.Dropout(p) >> mx.BatchNorm(n) >> mx.Reshape(n, n + 1))
    print(mx.Linear(2, 4) >> mx.Slice(0, n) >> mx.LRScale(mx.Linear(2, 6 if wide else 3), p))
    print(mx.GLU(3, 2, gate=mx.Swish(n)), mx.GLU(3, 2, gate=Twice() >> mx.Slice(0, n)))
    assert_type(mx.Dense(n, 3), mx.Dense[int, L[3]])


def an_unknown_size_hides_no_other(n: int = 2) -> None:
    print(mx.Input(3, n, n) >> mx.Conv2d(1, n, 1))  # shape


def an_unknown_option_hides_nothing(p: float = 0.5, smooth: bool = True) -> None:
    net = mx.Linear(2, 3) >> mx.Dropout(p) >> (mx.GELU() if smooth else mx.ReLU())
    print(net >> mx.Bias(3) >> mx.Linear(4, 1))  # shape


def _anything() -> mx.AnyLayer:
    return mx.Input(2, 3) >> mx.ReLU()


def an_unknown_layer_may_give_any_rank() -> None:
    print(_anything() >> mx.Linear(3, 4) >> mx.Flatten() >> mx.Linear(8, 1))
    print(mx.Residual(_anything()) >> mx.Linear(3, 4) >> mx.Flatten() >> mx.Linear(8, 1))
    print(mx.Linear(1, 6) >> mx.Reshape(2, 3) >> _anything() >> mx.Conv1d(2, 1, 3))


def unknown_layers_hide_nothing_after_them() -> None:
    some = _anything()
    mx.Sequential(some, some, some, some, some, some, mx.Flatten(), mx.Bias(6), mx.Bias(7))  # shape


def _block(n: N) -> mx.Block[N, N]:
    return mx.Sequential(mx.Linear(n, 4 * n), mx.ReLU(), mx.Linear(4 * n, n))


def _loosely_annotated(n: int) -> mx.Block[int, int]:
    return mx.Linear(n, 3) >> mx.ReLU()


def a_generic_block_is_checked() -> None:
    print(mx.Linear(2, 3) >> _loosely_annotated(3) >> mx.Linear(3, 5) >> _block(4))  # shape


class Mixer(mx.Layer[tuple[I], tuple[O], mx.ArrayGrads[tuple[O, I]]], Generic[I, O]):
    inputs: I
    outputs: O
    gain: float = 1.0

    def forward(self, x: mx.Tensor, scope: mx.Scope) -> mx.Tensor:
        return mx.ops.linear(x, scope.parameter("weight", (self.outputs, self.inputs), self.gain))


class Doubled(mx.SameShape[mx.NoGrads]):
    def forward(self, x: mx.Tensor, scope: mx.Scope) -> mx.Tensor:
        return 2 * x


class Twice(mx.Layer[mx.AnyShape, mx.AnyShape, mx.NoGrads]):
    def forward(self, x: mx.Tensor, scope: mx.Scope) -> mx.Tensor:
        return mx.ops.concat([x, x])


def own_layers_fit() -> None:
    net = mx.Input(2, 3) >> Mixer(3, 2 * 2) >> Doubled() >> mx.Flatten() >> mx.Linear(8, 1)
    assert_type(net.build(backend="numpy").params[0], mx.ArrayGrads[tuple[L[4], L[3]]])
    print(mx.Linear(2, 3) >> Twice() >> mx.Linear(6, 1))


def an_own_layer_is_checked_through_its_base() -> None:
    print(mx.Linear(2, 3) >> Doubled() >> Mixer(WIDTH // 4, 1, gain=2.0))  # shape


def a_parameter_takes_anything() -> None:
    model = (mx.Input((3,), ()) >> mx.Parameter(2, -0.5)).build()
    assert_type(
        model,
        mx.Model[
            tuple[tuple[L[3]], tuple[()]],
            tuple[L[2]],
            mx.TupleGrads[mx.ClassWrapper[mx.ArrayGrads[tuple[L[2]]], mx.ClassBias]],
        ],
    )
    print(mx.Parameter(2) >> mx.Linear(3, 1))  # shape


def a_branch_needs_its_own_input() -> None:
    print(mx.Residual(mx.Input(60, 8) >> mx.LayerNorm(8) >> mx.GRU(8, 8)))
    print(mx.Residual(mx.LayerNorm(8) >> mx.GRU(8, 8)))  # shape


def heads_that_do_not_divide() -> None:
    print(mx.Input(9, 10) >> mx.MultiheadAttention(10, 3))  # shape


def an_argument_out_of_range() -> None:
    print(mx.Linear(2, 3) >> mx.Dropout(1.5))  # shape
