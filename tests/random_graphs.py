"""Seeded random layers and optimizers over the whole of `minidx.ops`, as users might write them."""

import math
import operator
import random

import numpy as np

import minidx as mx
from minidx import ops
from minidx.ops.derivatives import jacobians
from minidx.shapes.nested import leaves

_SIZES = (1, 2, 3, 4, 5, 8, 9, 17)
_MOST_ELEMENTS = 4000
TABLE_ROWS = 11

_UNARY = (
    *(ops.tanh, ops.relu, ops.softplus, ops.sigmoid, ops.sin, ops.cos, ops.erf, abs, operator.neg),
    lambda a: ops.exp(-a * a) + ops.expm1(ops.tanh(a)),
    lambda a: ops.log(2 + a * a) - ops.log1p(a * a),
    lambda a: ops.sqrt(1 + a**2) * (2 + a * a) ** -1,
    lambda a: ops.abs_pow(ops.sin(a), 2.5),
    lambda a: ops.clamp(a, -0.41, 0.73),
    lambda a: ops.sign(a - 0.137) * a,
    lambda a: a - 0.5 * ops.stop_gradient(a),
)
_BINARY = (
    operator.add,
    operator.sub,
    lambda a, b: ops.tanh(a) * b,
    lambda a, b: a / (1 + b * b),
    lambda a, b: ops.maximum(a, b + 0.0123),
    lambda a, b: ops.minimum(a, b - 0.0321),
    lambda a, b: ops.where(a > 0.113, b, a),
    lambda a, b: (a <= 0.217) + b,
    lambda a, b: ops.linear_combination((0.5, a), (-0.25, b)),
)


class _Growth:
    """A graph that grows by a random step at a time. Its values stay near 1."""

    def __init__(self, seed, values, scope=None, indices=None):
        self.rng, self.values, self.scope, self.indices = (
            random.Random(seed),
            values,
            scope,
            indices,
        )
        self.pick, self.weights = self.rng.choice, []

    def grow(self, count, steps):
        while count:
            a = self.pick(self.pick([self.values[-1:], self.values[-3:], self.values]))
            value = getattr(self, self.pick(steps))(a if a.shape else ops.reshape(a, (1,)))
            if math.prod(value.shape) <= _MOST_ELEMENTS:
                self.values.append(value)
                count -= 1

    def weight(self, *shape):
        """A constant or a parameter: new, used before, or behind a view or a reshape."""
        way, size = self.rng.randrange(8), math.prod(shape)
        if way == 0 or self.scope is None:
            return ops.constant(np.random.default_rng(size).normal(0, 0.5, shape))
        if way < 3 and (used := [w for w in self.weights if math.prod(w.shape) == size]):
            return ops.reshape(self.pick(used), shape)
        if way == 3:
            return ops.transpose(self._parameter(shape[::-1]))
        if way == 4:
            return ops.reshape(self._parameter(self.pick([shape[::-1], (size,)])), shape)
        if way == 5 and shape:
            return self._parameter((2 * shape[0], *shape[1:]))[:: self.pick([2, -2])]
        return self._parameter(shape)

    def _parameter(self, shape):
        name = f"w{len(self.weights)}"
        self.weights.append(self.scope.parameter(name, shape, lambda r, s: r.normal(0, 0.5, s)))
        return self.weights[-1]

    def axis(self, a):
        return self.rng.randrange(len(a.shape))

    def partner(self, a):
        """Something that broadcasts against `a`."""
        fits = [b for b in self.values if b.shape == a.shape[len(a.shape) - len(b.shape) :]]
        shape = [self.pick([n, n, 1]) for n in a.shape[self.rng.randint(0, len(a.shape)) :]]
        return self.pick(
            [
                lambda: self.pick(fits or [a]),
                lambda: self.weight(*shape),
                lambda: a[tuple(self.pick(_SAME_OR_ONE) for _ in a.shape)],
                lambda: ops.transpose(a) if a.shape == a.shape[::-1] else a[0],
                lambda: ops.mean(a, self.axis(a), keepdims=True),
            ]
        )()

    def unary(self, a):
        return self.pick(_UNARY)(a)

    def binary(self, a):
        return self.pick(_BINARY)(*self.rng.sample([a, self.partner(a)], 2))

    def normalised(self, a):
        return self.pick([ops.softmax, ops.log_softmax])(a, self.axis(a))

    def sliced(self, a):
        def key(n):
            start, step = self.rng.randrange(-n, n), self.pick([1, 1, -1, 2, -2, 3, -7, 100])
            ends = slice(start, None, step), slice(None, None, step), slice(start % n + 1)
            return self.pick([start, slice(None), slice(None), *ends])

        return a[tuple(map(key, a.shape))]

    def transposed(self, a):
        return ops.transpose(a, self.rng.sample(range(len(a.shape)), len(a.shape)))

    def reshaped(self, a):
        size = math.prod(a.shape)
        factor = self.pick([n for n in range(1, 20) if size % n == 0])
        return ops.reshape(a, self.pick([(-1,), a.shape[::-1], (factor, -1), (-1, 1, factor)]))

    def broadcast(self, a):
        shape = (1,) * (len(a.shape) < 3) + a.shape
        return ops.broadcast_to(a, tuple(self.pick(_SIZES) if n == 1 else n for n in shape))

    def reduced(self, a):
        axes = self.rng.sample(range(len(a.shape)), self.rng.randint(1, len(a.shape)))
        return self.pick([ops.mean, ops.max])(a, axes, keepdims=self.pick([True, False]))

    def joined(self, a):
        axis = self.axis(a)
        parts = [a, *(ops.broadcast_to(self.partner(a), a.shape) for _ in range(self.pick([1, 2])))]
        whole = ops.concat(self.rng.sample(parts, len(parts)), axis)
        return self.pick([whole, whole, whole[(*[slice(None)] * axis, slice(a.shape[axis]))]])

    def linear(self, a):
        outputs, inputs = self.pick([*_SIZES, 40]), a.shape[-1]
        if self.pick([True, False]):
            return a @ self.weight(inputs, outputs) / math.sqrt(inputs)
        return ops.linear(a, self.weight(outputs, inputs)) / math.sqrt(inputs)

    def long_sum(self, a):
        """A product over so many terms that it runs in chunks."""
        flat, length = ops.reshape(a, (-1,))[:5], self.rng.randint(701, 1100)
        wide = ops.sin(ops.linear(flat, self.weight(length, flat.shape[0])))
        return self.linear(wide[:: self.pick([1, -1])])

    def product(self, a):
        b = self.pick(self.values)
        left, right = "abcdefgh"[: len(a.shape)], ""
        for fresh, size in zip("ijklmnop", b.shape, strict=False):
            fits = [k for k, n in zip(left, a.shape, strict=True) if n == size and k not in right]
            right += self.pick([*fits, *fits, fresh])
        sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
        kept = [k for k in sizes if k not in left or k not in right or self.rng.random() < 0.3]
        if len(kept) > 4:
            return a
        terms = math.prod(n for k, n in sizes.items() if k not in kept)
        result = "".join(self.rng.sample(kept, len(kept)))
        return ops.einsum(f"{left},{right}->{result}", a, ops.tanh(b)) / terms

    def windows(self, a):
        a = a if len(a.shape) > 1 else ops.reshape(a, (1, -1))
        kernel = [self.rng.randint(1, min(3, n + 1)) for n in a.shape[1:]]
        geometry = self.pick([1, 1, 2, 3]), tuple(k // 2 for k in kernel)
        if self.pick([True, False]):
            return self.pick([ops.max_pool, ops.avg_pool])(a, tuple(kernel), *geometry)
        weight = self.weight(self.pick([1, 2, 5]), a.shape[0], *kernel)
        return ops.conv(a, weight, *geometry) / math.sqrt(math.prod(weight.shape[1:]))

    def paired(self, a):
        if a.shape[-1] % 2:
            return ops.one_hot(ops.sum(a > 0.171, -1), 3)
        return ops.pairwise_mul(ops.tanh(a))

    def across_rows(self, a):
        return self.pick(
            [
                lambda: ops.batch_mean(a),
                lambda: a - 0.5 * ops.batch_mean(a),
                lambda: ops.batch_sum(ops.tanh(a)) / (1 + ops.batch_size()),
                lambda: ops.splat(self.weight(*a.shape)),
                lambda: self.weight(*a.shape),
            ]
        )()

    def stateful(self, a):
        """Noise, and a statistic that is read in the step that changes it."""
        mean = self.scope.statistic(f"s{self.rng.getrandbits(32)}", a.shape, 0.1)
        self.scope.update(mean, 0.5 * mean[::-1] + 0.5 * ops.batch_mean(a))
        noise = self.scope.uniform(a.shape) if self.scope.training else 0.5
        return a * noise - mean

    def sparse(self, _):
        indices = self.pick([self.sliced, self.transposed, self.reshaped])(self.indices)
        indices = indices if indices.shape else self.indices
        width = self.pick([*_SIZES, 40, 70])
        return self.pick(
            [
                lambda: ops.sparse_to_dense(indices, TABLE_ROWS),
                lambda: ops.sparse_linear(indices, self.weight(width, TABLE_ROWS)),
                lambda: ops.sparse_linear(indices, ops.tanh(self.weight(width, TABLE_ROWS))),
                lambda: ops.sparse_linear(indices, self.weight(width + 1, TABLE_ROWS + 2)[1:, 2:]),
            ]
        )()


_SAME_OR_ONE = (slice(None), slice(None), slice(None, None, -1), slice(1), slice(-1, None))
_REARRANGING = ("sliced", "transposed", "reshaped", "broadcast", "reduced", "joined", "product")
_PLAIN = (*_REARRANGING, "unary", "binary", "binary", "binary", "normalised", "windows", "paired")


class Tangle(mx.AnyLayer):
    """A random graph. Its output holds its last value and a few others."""

    seed: int
    is_sparse: bool = False

    def forward(self, x, scope):
        growth = _Growth(self.seed, [x], scope, x)
        steps = [*_PLAIN, "linear", "linear", "across_rows", "across_rows", "stateful"]
        steps += ["long_sum"] * (self.seed % 5 == 0) + ["sparse"] * self.is_sparse
        if self.is_sparse:
            growth.values = [growth.sparse(x)]
        growth.values.append(growth.values[0] + growth._parameter(growth.values[0].shape[-1:]))
        growth.grow(growth.rng.randint(3, 10), steps)
        chosen = [
            growth.values[-1],
            *growth.rng.sample(growth.values[1:], growth.rng.randint(0, 2)),
        ]
        chosen += growth.values[:1] * self.is_sparse
        if len(chosen) == 1 and chosen[0].shape:
            return ops.splat(chosen[0])
        return ops.splat(ops.concat([ops.reshape(a, (-1,)) for a in chosen]))


class TangledRule(mx.Optimizer):
    """A random rule that reduces, transposes, and reads old state after keeping the new."""

    seed: int

    def changes(self, weights, step):
        norm = sum((ops.mean(w.grad * w.value) for w in weights), step.loss)
        shared = ops.tanh(norm) if self.seed % 2 else ops.cos(step.t)
        return [self._change(w, shared, 100 * self.seed + k) for k, w in enumerate(weights)]

    def _change(self, weight, shared, seed):
        growth = _Growth(seed, [weight.value, weight.state("a"), weight.state("b"), weight.grad])
        shape = weight.value.shape

        def like_the_weight():
            a = growth.pick(growth.values)
            if shape and growth.pick([True, False]):
                a = growth.binary(a) if a.shape == shape else growth.unary(a)
            is_whole = math.prod(a.shape) == math.prod(shape)
            return ops.reshape(a, shape) if is_whole else ops.mean(a) + weight.grad

        growth.grow(growth.rng.randint(0, 2), _PLAIN)
        weight.keep("a", ops.tanh(like_the_weight() + weight.grad))
        weight.keep("b", like_the_weight())
        return -0.05 * ops.tanh(weight.grad + shared * like_the_weight())


def random_graph(seed):
    rng = random.Random(seed)
    shape = [rng.choice(_SIZES) for _ in range(rng.randint(1, 3))]
    return mx.Input(*shape) >> Tangle(seed, is_sparse=seed % 4 == 3)


class _NestedGrowth(_Growth):
    """A growth with scans and derivatives of random functions, which read the values around them.

    Any operand may be batched or shared. The `reference` computes the same numbers in another way:
    it unrolls scans, and swaps forward mode and reverse mode.
    """

    def __init__(self, seed, values, scope, indices, reference, depth=0, parameters=None):
        super().__init__(seed, values, scope, indices)
        self.seed, self.reference, self.depth = seed, reference, depth
        self.parameters = {} if parameters is None else parameters
        self.steps = [*_PLAIN, "linear", *["taken", "padded", "stacked", "convolved"] * 2]
        self.steps += ["sparse"] * 6 * (indices is not None)
        self.steps += ["scanned", "derived"] * (10, 4, 0)[depth] + ["convolved"] * 4 * (not depth)

    def _parameter(self, shape):
        """A function that is traced again gets the same parameters."""
        name = f"w{self.seed}_{len(self.weights)}"
        if name not in self.parameters:
            self.parameters[name] = self.scope.parameter(
                name, shape, lambda r, s: r.normal(0, 0.5, s)
            )
        self.weights.append(self.parameters[name])
        return self.weights[-1]

    def weight(self, *shape):
        """Any value, batched or not, except that a sparse op's table must be shared."""
        is_table = shape[-1:] in ((TABLE_ROWS,), (TABLE_ROWS + 2,))
        if is_table or self.pick([True, False]):
            return super().weight(*shape)
        return self.fitted(self.pick(self.values), shape)

    def fitted(self, a, shape):
        """Elements of `a` in `shape`: a view, a concat, a broadcast, or `a` itself."""
        if a.shape == shape:
            return a
        flat, size = ops.reshape(a, (-1,)), math.prod(shape)
        if (missing := size - flat.shape[0]) <= 0:
            return ops.reshape(self.pick([flat[:size], flat[-size:], flat[::-1][:size]]), shape)
        if self.pick([True, False]):
            return ops.reshape(ops.concat([flat, super().weight(missing)]), shape)
        return self.fitted(ops.broadcast_to(flat, (size // flat.shape[0] + 1, *flat.shape)), shape)

    def small(self, a):
        """`a`, or a part of it if it is large."""
        return a if math.prod(a.shape) <= 20 else self.fitted(a, self.pick(_SMALL_SHAPES))

    def function(self, seed, arguments):
        """The growth of a random function of `arguments`, which is the same for the same seed."""
        around = self.values[:2] + self.values[-2:]
        inner = _NestedGrowth(
            seed,
            [*around, *arguments],
            self.scope,
            self.indices,
            self.reference,
            self.depth + 1,
            self.parameters,
        )
        first = inner.pick(arguments)
        inner.values.append(first * ops.cos(inner.fitted(inner.pick(inner.values), first.shape)))
        inner.grow(inner.rng.randint(0, 3), inner.steps)
        return inner

    def scanned(self, a):
        seed, length = self.rng.getrandbits(32), self.pick([1, 2, 3, 4])
        reverse = self.pick([True, False])
        states = [self.small(self.pick(self.values)) for _ in range(self.rng.randint(1, 3))]
        xs = [a if a.shape[0] == length else self.fitted(a, (length, *self.pick(_SMALL_SHAPES)))]
        xs += [self.weight(length, *self.pick(_SMALL_SHAPES)) for _ in range(self.pick([0, 1]))]

        def step(state, x):
            inner = self.function(seed, [*leaves(state), *leaves(x)])
            pool = inner.values + inner.values[4:] + inner.values[-2:] * 3
            new = [inner.fitted(inner.pick(pool), old.shape) for old in leaves(state)]
            last = inner.small(inner.values[-1])
            return _packed(new), (last, inner.small(inner.pick(pool + new * 4)))

        scan = _unrolled_scan if self.reference else ops.scan
        found = leaves(scan(step, _packed(states), _packed(xs), reverse=reverse))
        self.values += self.rng.sample(found, self.pick([0, 1, 2]))
        return self.pick([found[-2], self.pick(found)])

    def derived(self, a):
        # An unrolled scan may pass a tensor through, and a derivative would count its other uses.
        may_be_scanned = self.depth or len(self.values) > 3
        x = self.small(a) + 0 if may_be_scanned else self.small(a)
        inner = self.function(self.rng.getrandbits(32), [x])
        y = inner.small(inner.values[-1])
        y = ops.sin(y + self.fitted(x, y.shape))
        way, v = self.pick(["grad", "jvp", "jacobian"]), self.weight(*x.shape)
        if way == "jvp":
            if not self.reference:
                return ops.jvp(y, x, v)
            return ops.sum(jacobians(y, [x])[0] * v, range(-len(x.shape), 0))
        y = ops.mean(y) if way == "grad" else y
        if not self.reference:
            return ops.reshape(getattr(ops, way)(y, x), (*y.shape, -1))
        units = np.eye(math.prod(x.shape)).reshape(-1, *x.shape)
        return ops.stack([ops.jvp(y, x, ops.constant(unit)) for unit in units], -1)

    def taken(self, a):
        size = a.shape[axis := self.axis(a)]
        fixed = [self.rng.randrange(-size, size) for _ in range(self.pick([1, 2, 4]))]
        computed = ops.round(3 * ops.sin(self.weight(2) + 0.1))
        return ops.take(a, self.pick([fixed, fixed[0], computed]), self.pick([axis, axis, None]))

    def padded(self, a):
        widths = [[self.pick([0, 0, 1, 2]) for _ in "ab"] for _ in a.shape]
        mode = self.pick(["constant", "constant", "edge", "reflect", "symmetric", "wrap"])
        return ops.pad(a, widths, mode, constant_values=self.pick([0, 0.3]))

    def stacked(self, a):
        parts = [a, *(self.weight(*a.shape) for _ in range(self.pick([0, 1, 2])))]
        whole = ops.stack(self.rng.sample(parts, len(parts)), self.rng.randint(0, len(a.shape)))
        return self.sliced(whole) if len(a.shape) > 2 or self.pick([True, False]) else whole

    def convolved(self, a):
        groups, inputs, outputs = (self.pick([1, 1, 2, 3]) for _ in range(3))
        space = self.pick([(5,), (24,), (40,), (4, 5), (3, 17)])
        kernel = [self.rng.randint(1, min(3, n - 2)) for n in space]
        shapes = (groups * inputs, *space), (groups * outputs, inputs, *kernel)
        operands = self.rng.sample([lambda s: self.fitted(a, s), lambda s: self.weight(*s)], 2)
        x, weight = (operand(shape) for operand, shape in zip(operands, shapes, strict=True))
        geometry = self.pick([(1, 0), (1, "same"), (1, "causal"), (2, 1), (3, "causal")])
        y = ops.conv(x, weight, *geometry, dilation=self.pick([1, 2]), groups=groups)
        return y / math.sqrt(math.prod(weight.shape[1:]))


_SMALL_SHAPES = ((), (1,), (2,), (3,), (5,), (9,), (2, 2), (3, 2), (17,))


def _packed(tensors):
    return tuple(tensors) if len(tensors) > 1 else tensors[0]


def _unrolled_scan(step, state, xs, reverse):
    ys = []
    for t in range(leaves(xs)[0].shape[0])[:: -1 if reverse else 1]:
        state, y = step(state, _packed([x[t] for x in leaves(xs)]))
        ys.insert(0 if reverse else t, y)
    return state, tuple(map(ops.stack, zip(*ys, strict=True)))


class NestedTangle(mx.AnyLayer):
    """A random graph with scans and derivatives. A third of the seeds take indices."""

    seed: int
    reference: bool = False

    def forward(self, x, scope):
        indices = x if self.seed % 3 == 2 else None
        growth = _NestedGrowth(self.seed, [], scope, indices, self.reference)
        if indices is not None:
            x = ops.sparse_linear(x[x.shape[0] // 2 :], growth._parameter((3, TABLE_ROWS)))
        shared = ops.batch_mean(x) if scope.training else ops.constant(np.full(x.shape, 0.3))
        growth.values += [growth._parameter(x.shape), shared, x * growth._parameter(x.shape)]
        growth.grow(growth.rng.randint(2, 4), growth.steps)
        return ops.concat([ops.reshape(a, (-1,)) for a in growth.values[2:]])


def random_nested_graph(seed, *, reference=False):
    rng = random.Random(seed)
    shape = [rng.choice(_SIZES[:-1]) for _ in range(rng.randint(1, 2))]
    return mx.Input(*shape) >> NestedTangle(seed, reference)
