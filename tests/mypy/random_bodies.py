"""Random layers for mypy, about half with one mistake, and the verdict of tracing each of them.

A body grows a line at a time. Each line is traced as it is added, with distinct primes as sizes, so
the shapes that the next line builds on come from the run-time ops.
"""

import random
from collections import Counter

import minidx as mx
from minidx import ops
from minidx.compiler.graph.program import feed

SIZES = {"T": 7, "N": 11, "M": 13}
HEADER = """from typing import Generic, Literal, TypeVar
import minidx as mx
from minidx import ops
T = TypeVar("T", bound=mx.Size)
N = TypeVar("N", bound=mx.Size)
M = TypeVar("M", bound=mx.Size)
"""
# `{a}` and `{b}` are earlier tensors, `{i}` is an axis, and `{n}` and `{m}` are sizes.
LINES = """
{a} + {b}
{a} * ops.tanh({b})
2 / (1 + abs({a}))
ops.where({a} > 0, {b}, 0.5)
ops.clamp({a}, 0, {b})
{a} @ {b}
{a}.T
ops.linear({a}, scope.parameter("{name}", ({n}, {m}), 0.1))
{a} + scope.parameter("{name}", ({n},), 0.1)
scope.layer("{name}", mx.Linear({n}, {m}), {a})
scope.layer("{name}", mx.Linear({n}, 5) >> mx.ReLU() >> mx.Linear(5, {m}), {a})
scope.layer("{name}", mx.GRU({n}, {m}), {a})
scope.layer("{name}", mx.Conv1d({n}, {m}, 3, padding=1), {a})
ops.sum({a}, {i})
ops.mean({a}, {i}, keepdims=True)
ops.logsumexp({a}, {i})
ops.prod({a}, {i})
ops.norm({a}, {i})
ops.argmax({a}, {i})
ops.softmax({a}, {i})
ops.cumsum({a}, {i})
ops.sort({a}, {i})
ops.flip({a}, {i})
ops.roll({a}, 1, {i})
ops.concat([{a}, {b}], {i})
ops.concat([{a} * k for k in range(2)], {i})
ops.stack([{a}, {b}], {i})
ops.reshape({a}, (-1,))
ops.reshape({a}, ({n}, {m}))
ops.reshape({a}, {b}.shape)
ops.broadcast_to({a}, ({n}, {m}))
ops.transpose({a}, (1, 0))
ops.einsum("ij,kj->ik", {a}, {b})
ops.einsum("ij,i->j", {a}, {b})
ops.einsum("i,j", {a}, {b})
ops.take({a}, {b}, {i})
ops.one_hot({a}, {n})
ops.segment_sum({a}, {b}, {n})
ops.diag({a})
ops.trace({a})
ops.solve(ops.eye({n}), {a})
ops.jacobian(ops.sin({a}), {a})
ops.scan(lambda h, v: (h + v, h), {b}, {a})[1]
ops.vmap(lambda v: v * {b})({a})
{a}[0]
{a}[:, -1]
{a}[..., None]
{a}[None, ::-1]
""".strip().split("\n")
FIELDS = {"T": "self.steps", "N": "self.features", "M": "self.width"}


def _factors(size):
    names = [name for name, prime in SIZES.items() for k in (1, 2, 3) if size % prime**k == 0]
    for name in names:
        size //= SIZES[name]
    return names, size


def _type(size):
    names, number = _factors(size)
    first, *rest = names + [f"Literal[{number}]"] * (number > 1 or not names)
    for other in rest:
        first = f"mx.Times[{first}, {other}]"
    return first


def _source(size):
    names, number = _factors(size)
    return " * ".join([FIELDS[name] for name in names] + [str(number)] * (number > 1 or not names))


class _Layer:
    steps, features, width = SIZES.values()


def _is_plain(shape):
    """Whether each size is a product. A sum such as `T + N` could equal another size by chance."""
    return 0 < len(shape) < 4 and all(_factors(n)[1] in (1, 2, 4, 5) and n < 128 for n in shape)


def _body(rng, is_wrong, used):
    """Its lines, the shape to declare, and the index of the line at fault."""
    names = {"mx": mx, "ops": ops, "self": _Layer, "scope": mx.Scope(training=False)}
    tensors, lines, fault = {"x": feed("x", (SIZES["T"], SIZES["N"]))}, [], None
    length = rng.randrange(3, 8)
    at = rng.randrange(1, length + 1) if is_wrong else None
    while len(lines) < length and fault is None:
        template = min(rng.sample(LINES, 3), key=used.__getitem__)
        for attempt in range(12):
            a, b = rng.choice([*tensors][-2:]), rng.choice([*tensors])
            n, m = (_source(rng.choice([*tensors[a].shape, *SIZES.values()])) for _ in "nm")
            name = f"p{len(lines)}_{attempt}_{rng.random():.6f}"
            line = template.format(a=a, b=b, i=rng.randrange(-2, 3), n=n, m=m, name=name)
            try:
                value = eval(line, names | tensors)
            except mx.ShapeError:
                if len(lines) != at:
                    continue
                fault, value = at, tensors[a]
            if (fault or len(lines) != at) and _is_plain(value.shape):
                tensors[f"v{len(lines)}"] = value
                lines.append(f"v{len(lines)} = {line}")
                used[template] += 1
                break
    shape = [*tensors.values()][-1].shape
    if is_wrong and fault is None:
        shape, fault = (
            (*shape[:-1], rng.choice([n for n in SIZES.values() if n != shape[-1]])),
            length,
        )
    return [*lines, f"return ops.splat({[*tensors][-1]})"], shape, fault


def program(count, seed=0):
    """Its wrong lines end in `# shape`, and each layer has a function that traces it."""
    rng, parts, used = random.Random(seed), [HEADER], Counter()
    for k in range(count):
        lines, shape, fault = _body(rng, k % 2, used)
        marked = (f"        {line}{'  # shape' * (n == fault)}" for n, line in enumerate(lines))
        gives = f"tuple[{', '.join(map(_type, shape))}]"
        parts += [
            f"class L{k}(mx.Layer[tuple[T, N], {gives}, mx.Gradients], Generic[T, N, M]):",
            "    steps: T\n    features: N\n    width: M",
            "    def forward(self, x: mx.Tensor, scope: mx.Scope) -> mx.Tensor:",
            *marked,
            f"def trace_{k}() -> None:",
            f"    L{k}{tuple(SIZES.values())}.build(backend='numpy')",
        ]
    assert set(used) == set(LINES) or count < 300
    return "\n".join(parts) + "\n"
