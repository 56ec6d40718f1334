"""Code on tensors. Each class or function is right unless a line is marked. Nothing here is run."""

import math
from typing import Any, Literal, TypeVar, assert_type

import numpy as np

import minidx as mx
from minidx import Tensor, ops

N = TypeVar("N", bound=mx.Size)
M = TypeVar("M", bound=mx.Size)
T = TypeVar("T", bound=mx.Size)
Two = Literal[2]
Three = Literal[3]
GRID = np.zeros((5, 3))


class _Revealing(mx.Layer[tuple[T, N], tuple[N], mx.Gradients]):
    features: N

    def forward(self, x: Tensor, scope: mx.Scope) -> Tensor:
        assert_type(x @ x.T, Tensor[tuple[T, T]])
        assert_type(x, Tensor[tuple[T, N]])
        h = scope.layer("up", mx.Linear(self.features, 2 * self.features), x)
        assert_type(h, Tensor[tuple[T, mx.Times[Two, N]]])
        h, _ = ops.split(h, 2, -1)
        assert_type(h[-1], Tensor[tuple[N]])
        h = ops.mean(h, 0)
        return h


class _Heads(mx.Layer[tuple[T, N], tuple[T, N], mx.NoGrads]):
    """Sizes that are quotients or plain ints may be anything."""

    heads: int
    axis: int = -1
    shift: int = 1

    def forward(self, x: Tensor, scope: mx.Scope) -> Tensor:
        steps, features = x.shape
        split = ops.reshape(x, (steps, self.heads, features // self.heads))
        split = ops.softmax(split / math.sqrt(features), self.axis)
        padded = ops.pad(x, ((self.shift, 0), (0, 0)))[: -self.shift]
        return ops.reshape(split, x.shape) + padded


class _Branches(mx.Layer[tuple[N], tuple[M], mx.Gradients]):
    inputs: N
    outputs: M
    depth: int
    squash: bool

    def forward(self, x: Tensor, scope: mx.Scope) -> Tensor:
        y = scope.layer("in", mx.Linear(self.inputs, self.outputs), x)
        for k in range(self.depth):
            y = y + scope.layer(f"block{k}", mx.Linear(self.outputs, self.outputs), y)
        if scope.training:
            y = y + scope.normal(x.shape)  # shape
        if self.squash:
            return ops.tanh(x)  # shape
        return y + x if self.inputs == self.outputs else y


class _Guarded(mx.Layer[tuple[N], tuple[M], mx.NoGrads]):
    inputs: N
    outputs: M

    def forward(self, x: Tensor, scope: mx.Scope) -> Tensor:
        if self.inputs != self.outputs:
            raise mx.ShapeError("the sizes must be equal")
        return -x


class _Growing(mx.Layer[tuple[N], tuple[mx.Times[Three, N]], mx.NoGrads]):
    count: int

    def forward(self, x: Tensor, scope: mx.Scope) -> Tensor:
        parts = [x]
        for k in (1, 2):
            parts.append(ops.sin(k * x))
        assert_type(ops.concat(parts), Tensor[tuple[mx.Times[Three, N]]])
        for _ in range(self.count):
            parts.pop()
        return ops.concat(parts[:1] * len(parts))


class _Pair(mx.Layer[tuple[tuple[T, N], tuple[N]], tuple[T], mx.NoGrads]):
    def _scores(self, keys: Tensor, query: Tensor) -> Tensor:
        return keys @ query

    def forward(self, x: tuple[Tensor, Tensor], scope: mx.Scope) -> Tensor:
        keys, query = x
        print(self._scores(keys.T, query))  # shape
        return self._scores(keys, query)


class _Cell(mx.Layer[tuple[T, N], tuple[M], mx.ArrayGrads[tuple[M, N]]]):
    inputs: N
    hidden: M

    def forward(self, x: Tensor, scope: mx.Scope) -> Tensor:
        weight = scope.parameter("weight", (self.hidden, self.inputs), 0.1)

        def step(h: Tensor, row: Tensor) -> tuple[Tensor, None]:
            return ops.tanh(h + row @ weight), None  # shape

        return ops.scan(step, np.zeros(self.hidden), x)[0]


class _Undeclared(mx.Layer[tuple[N], tuple[N], mx.NoGrads]):
    def forward(self, x: Tensor, scope: mx.Scope) -> Tensor:
        return x * scope.parameter("gain", x.shape, 1.0)  # shape


class _Overdeclared(mx.Layer[tuple[N], tuple[N], mx.ArrayGrads[tuple[N]]]):
    def forward(self, x: Tensor, scope: mx.Scope) -> Tensor:  # shape
        return 2 * x


class _Nested(mx.Layer[tuple[N], tuple[N], mx.Gradients]):
    features: N

    def forward(self, x: Tensor, scope: mx.Scope) -> Tensor:
        wide = scope.layer("a", _Branches(self.features, 8, 2, False), x)
        return scope.layer("b", _Branches(9, self.features, 2, False), wide)  # shape


def _pool(x: Tensor[tuple[T, N]], weights: Tensor[tuple[T]]) -> Tensor[tuple[N]]:
    return weights @ x


def _wrong_pool(x: Tensor[tuple[T, N]]) -> Tensor[tuple[N]]:
    return ops.mean(x, 1)  # shape


def _halves(x: Tensor[tuple[mx.Times[Two, N]]], gate: Tensor[tuple[N]]) -> Tensor[tuple[N]]:
    return ops.pairwise_mul(x) * gate


def _calls(x: Tensor[tuple[T, N]], unknown: Tensor, anything: Any) -> None:
    print(_pool(x, x[0]))  # shape
    print(_pool(x[0], x[0]))  # shape
    print(_halves(x[0], x[0]))  # shape
    print(_pool(unknown, x[0]), _pool(anything, anything), x + unknown, anything @ x)
    h = _pool(x.T, x[0])
    h = _halves(ops.concat([h, h]), h)
    assert_type(h, Tensor[tuple[T]])
    row: Tensor[tuple[T]] = x[0]  # shape
    x = _pool(x, row)


def _arrays(x: Tensor[tuple[Three]]) -> None:
    print(GRID @ x, x * np.ones(3), np.ones(3) * x, ops.constant([1, 2, 3]) + x)
    print(x @ GRID)  # shape
    print(x + ops.constant([1, 2]))  # shape


_actor = (mx.Linear(3, 8) >> mx.Linear(8, 2)).build()
_critic = (mx.Input((3,), (2,)) >> mx.Join() >> mx.Linear(5, 1)).build()
_trainer = mx.Trainer(_critic, optimizer=mx.Adam())


@mx.compile
def _update(state: Tensor[tuple[Three]], reward: Tensor[tuple[()]]) -> Tensor:
    assert_type(_actor(ops.stack([state, state])), Tensor[tuple[Two, Two]])
    print(_critic((_actor(state), state)))  # shape
    loss = (_critic((state, _actor(state)))[0] - reward) ** 2
    grads = ops.grad(ops.batch_mean(loss), _critic.params)
    _critic.params.merge(_critic.params - 0.1 * grads, 0.5)
    _actor.params.merge(grads, 0.5)  # error: arg-type
    mean, own = _actor.loss_and_grads(state, state[:2], mx.MSE())
    _actor.params.add(own)
    return _trainer.minimize(loss) + ops.sqrt(mean)


@mx.compile
def _bare(x: Tensor, scale: Tensor) -> Tensor:
    return _actor(x) * scale


class _Levels(mx.Loss):
    def target_shape(self, output_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (1,)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return ops.constant([0.1, 0.9]) * abs(target - output)


def _users() -> None:
    _update(np.zeros((10, 3)), np.zeros(10))
    _update(np.zeros((10, 4)), np.zeros(10))  # shape
    _update.fit(np.zeros((10, 3)), np.zeros((10, 1)), epochs=2)  # shape
    _bare(np.zeros((10, 3)), 2.0)
    _bare(np.zeros((10, 3)), np.zeros((10, 3)))  # shape
    mx.Trainer(_actor, _Levels(), mx.Adam()).fit(np.zeros((4, 3)), np.zeros((4, 1)))
    mx.Trainer(_actor, _Levels(), mx.Adam()).fit(np.zeros((4, 3)), np.zeros((4, 2)))  # shape
    mx.Trainer(mx.Linear(3, 3).build(), _Levels(), mx.Adam())  # shape
