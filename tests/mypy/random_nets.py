"""Writes random nets over all layers as source text, half of them with one size changed."""

import math
import random
import re

import minidx as mx

SAME = "ReLU Sigmoid Tanh SiLU GELU ELU Softplus Sine Exp Clamp CReLU SCReLU Softmax ScalarScale"
SAME += " Cosine"
SAME += " Identity SELU Mish SoftClip ReLU6"
SIZED = "Bias Diag Swish RMSNorm DyT LayerNorm Standardize Unstandardize"
SIZE = re.compile(r"(?<![\w.])\d+(?![\w.])")


def _replaced(match, text):
    return f"{match.string[: match.start()]}{text}{match.string[match.end() :]}"


def _output(source, shape):
    return eval(source, {"mx": mx}).output_shape(shape)


class NetWriter:
    def __init__(self, seed):
        self.rng = random.Random(seed)

    def size(self):
        return self.rng.randint(1, 9)

    def leaf(self, shape):
        pick, last, new = self.rng.choice, shape[-1], self.size()
        start = self.rng.randrange(last)
        choices = [
            pick(
                [
                    *(f"{name}()" for name in SAME.split()),
                    "Dropout(0.5)",
                    "GaussianNoise(0.1)",
                    "LeakyReLU(0.1)",
                ]
            ),
            pick([f"{name}()" for name in SAME.split()]),
            f"{pick(SIZED.split())}({last})",
            f"{pick(['Linear', 'Dense', 'GLU'])}({last}, {new})",
            pick(
                [
                    f"Linear(out_features={new}, in_features={last - 1} + 1)",
                    f"GLU({last}, {new}, gate=mx.Swish({new}))",
                    f"SparseLinear(50, {new}, {last})",
                    f"Parameter({new}, 0.5)",
                ]
            ),
            pick([f"BatchNorm({shape[0]})", f"PReLU({shape[0]})"]),
            f"Projection({(axis := self.rng.randrange(len(shape)))}, {shape[axis]}, {new})",
            f"Slice({start}, {self.rng.randint(start + 1, last)})",
            "PairwiseMul()" if last % 2 == 0 else f"Reshape(1, {' * '.join(map(str, shape))})",
            pick(["Flatten()", f"Reshape({', '.join(map(str, reversed(shape)))})"]),
        ]
        choices += [f"Embedding(9, {new})"] * (len(shape) < 3 and self.rng.random() < 0.2)
        if len(shape) in (2, 3):
            rank, kernel = len(shape) - 1, self.rng.randint(1, min(*shape[1:], 4))
            window = pick([kernel, (kernel, 1)[:rank]])
            options = f"stride={pick([1, 2])}, padding={pick([0, 1])}, bias={pick([True, False])}"
            choices += [f"Conv{rank}d({shape[0]}, {new}, {window}, {options})"] * 3
            choices += [f"{pick(['Max', 'Avg'])}Pool{rank}d({kernel}{pick(['', ', 1'])})"] * 2
            choices += ["GlobalAvgPool()"]
            choices += [f"ConvTranspose{rank}d({shape[0]}, {new}, {window}, {pick([1, 2])})"]
            choices += [f"AdaptiveAvgPool{rank}d({self.size()})", "Transpose()"]
        if len(shape) == 2:
            cell = pick(["RNN", "GRU", "LSTM"])
            both, heads = pick([True, False]), pick([n for n in (1, 2, 3) if last % n == 0])
            choices += [
                f"{cell}({last}, {new}, {pick([1, 2])}, bidirectional={both})",
                f"MultiheadAttention({last}, {heads}, causal={both})",
                f"TransformerEncoderLayer({last}, {heads}, {new})",
                pick([f"PositionalEncoding({last})", "Last()", "Average()", "MeanPool()"]),
                f"PiecewiseLinear({last}, width={new % 3 + 1})",
                f"Conv1d({shape[0]}, {new}, 3, padding={pick(['same', 'causal'])!r}, dilation=2)",
            ]
        if len(shape) == 3 and shape[1] % 2 == shape[2] % 2 == 0:
            choices += [f"LiftPool2d({shape[1]}, {shape[2]})"] * 5
        if len(shape) == 4:
            kernel = self.rng.randint(1, min(*shape[1:], 2))
            choices += [f"Conv3d({shape[0]}, {new}, {kernel})", f"MaxPool3d({kernel})"] * 2
        return f"mx.{pick(choices)}"

    def layer(self, shape, depth):
        if depth == 0 or self.rng.random() < 0.75:
            return self.leaf(shape)
        inner = self.chain(self.layers(shape, 2, depth - 1))
        gives = _output(inner, shape)
        choices = [inner, f"mx.Frozen({inner})", f"mx.LRScale({inner}, 0.5)"]
        choices += [f"mx.FakeQuantize({inner}, 64.0)"]
        if len(gives) < 3:
            choices += [f"mx.Ensemble({inner}, {inner})"]
        choices += [self.through_tuples(inner, shape, gives)] * 3
        if gives[:-1] == shape[:-1]:
            choices += [
                f"mx.Concat({inner}, mx.Linear({shape[-1]}, {self.size()}))",
                f"mx.Residual({inner} >> mx.Linear({gives[-1]}, {shape[-1]}))",
            ] * 2
        return self.rng.choice(choices)

    def through_tuples(self, inner, shape, gives):
        pick, last = self.rng.choice, f"mx.Linear({gives[-1]}, {self.size()})"
        joining = pick(
            ["Add()", "Multiply()", "Join()", "Pick(0)", *["Stack()"] * (len(gives) < 3)]
        )
        members = pick(
            [
                [f"mx.Fork({inner}, {inner})", f"mx.Each({last})", f"mx.{joining}"],
                [
                    f"mx.Fork(mx.Identity(), {inner})",
                    f"mx.Parallel(mx.Tanh(), {last})",
                    "mx.Pick(1)",
                ],
                [f"mx.Fork(mx.Fork({inner}, mx.ReLU()), mx.Sine())", "mx.Pick(0)", "mx.Pick(0)"],
            ]
        )
        return self.chain(members)

    def layers(self, shape, count, depth):
        found = []
        while len(found) < count:
            try:
                source = self.layer(shape, depth)
                gives = _output(source, shape)
            except mx.ShapeError:  # an inner block must also make sense with nothing before it
                continue
            if math.prod(gives) < 5000:
                found.append(source)
                shape = gives
        return found

    def chain(self, members):
        if self.rng.random() < 0.5:
            return f"mx.Sequential({', '.join(members)})"
        return f"({' >> '.join(members)})"

    def net(self, count, depth=2):
        """A valid net of `count` members."""
        shape = tuple(self.size() + 3 for _ in range(self.rng.choice([1, 1, 2, 2, 2, 3, 3, 4])))
        start, way = [f"mx.Input{shape}"], self.rng.randrange(8)
        if way == 0:
            start = [f"mx.Input({shape}, {shape})", "mx.Add()"]
        elif way == 1:
            start, shape = [f"mx.Input(({2 * shape[0]},), ())", "mx.Select(2)"], shape[:1]
        elif way == 2 and len(shape) == 2:
            conv = self.rng.choice(["GCNConv", "SAGEConv", "GATConv"])
            start = [
                f"mx.Input({shape}, (2, 7))",
                f"mx.{conv}({shape[1]}, {shape[1]})",
                "mx.Pick(0)",
            ]
        elif way == 3 and len(shape) == 2:
            decoder = f"mx.TransformerDecoderLayer({shape[1]}, 1, 3)"
            start = [f"mx.Input({shape}, (5, {shape[1]}))", decoder]
        members = [*start, *self.layers(shape, count, depth)]
        if self.rng.random() < 0.2:
            members.append("mx.Fork(mx.Flatten(), mx.Fork(mx.Tanh(), mx.ScalarScale()))")
        return self.chain(members)

    def spoilt(self, source):
        """`source` with one size changed, if possible so that the net no longer fits."""
        sizes = list(SIZE.finditer(source))
        for size in self.rng.sample(sizes, len(sizes)):
            changed = _replaced(size, int(size[0]) + 3)
            try:
                eval(changed, {"mx": mx})
            except mx.ShapeError:
                return changed
            except mx.ConfigError:
                continue
        return source


def _shape_type(shape):
    items = (_shape_type(item) if isinstance(item, tuple) else f"L[{item}]" for item in shape)
    return f"tuple[{', '.join(items) or '()'}]"


def _grads_type(grads):
    if isinstance(grads, mx.ArrayGrads):
        return f"mx.ArrayGrads[{_shape_type(grads.array.shape)}]"
    if isinstance(grads, mx.ClassWrapper):
        return f"mx.ClassWrapper[{_grads_type(grads.inner)}, mx.{grads.marker.__name__}]"
    return f"mx.TupleGrads[{', '.join(map(_grads_type, grads))}]" if len(grads) else "mx.NoGrads"


def _stating_its_type(source):
    """A statement that holds only if mypy's type for the net is that of its real model."""
    try:
        model = eval(source, {"mx": mx}).build(backend="numpy")
    except mx.ConfigError:  # such as indices that are not the net's input
        return f"print({source})"
    shapes = f"{_shape_type(model.input_shape)}, {_shape_type(model.output_shape)}"
    exact = f"mx.Model[{shapes}, {_grads_type(model.params)}]"
    return f"assert_type({source}.build(backend='numpy'), {exact})"


def program(count, seed=0):
    """One function for each net. Half are spoilt; the others state their type or hide a size."""
    writer = NetWriter(seed)
    lines = ["from typing import Literal as L, assert_type", "import minidx as mx"]
    for index in range(count):
        source, parameter = writer.net(writer.rng.randint(2, 7)), ""
        if index % 2:
            statement = f"print({writer.spoilt(source)})"
        elif index % 6:
            statement = _stating_its_type(source)
        else:
            size = writer.rng.choice(list(SIZE.finditer(source)))
            # The parameter takes the place of one size, or of all that are equal to it.
            named = re.sub(rf"(?<![\w.]){size[0]}(?![\w.])", "n", source)
            hidden = writer.rng.choice(
                [named, _replaced(size, "n"), _replaced(size, "(2 * n - n)")]
            )
            parameter, statement = f"n: int = {size[0]}", f"print({hidden})"
        lines += [f"def net_{index}({parameter}) -> None:", f"    {statement}"]
    return "\n".join(lines) + "\n"
