"""Layers, losses and optimizers against PyTorch, and AdaBelief against optax, in float64."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import minidx as mx
from minidx.shapes.nested import leaves, map_leaves
from tests.layer_table import NETS as ALL_NETS, mse_for, ready_model, rows_for
from tests.random_nets import random_tuple_net

STEPS = 20
# These have tests of their own, in test_torch_sequences.py and tests/layers/test_graphs.py.
_ELSEWHERE = {"padded sequence", "recurrent state", "TransformerDecoderLayer", "Conv1d, circular"}
_ELSEWHERE |= {"Conv2d, same with a stride", "GCNConv", "SAGEConv", "GATConv"}
NETS = {name: net for name, net in ALL_NETS.items() if name not in _ELSEWHERE}

torch.set_num_threads(1)  # on tensors this small, more threads only wait for each other


@pytest.fixture(params=["numpy", "native"])
def backend(request):
    return request.param


def assert_close(found, expected):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-9)


class Formula(nn.Module):
    """A layer that PyTorch lacks: `function(self, x)`, with members, or parameters of a size."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, value in members.items():
            setattr(self, name, nn.Parameter(torch.ones(value)) if type(value) is int else value)

    def forward(self, x):
        return self.function(self, x)


class SparseLinear(nn.Linear):
    def forward(self, indices):
        counts = functional.one_hot(indices + 1, self.in_features + 1)[..., 1:].sum(-2)
        return super().forward(counts.double())


class LiftPool2d(nn.Module):
    def __init__(self, height, width):
        super().__init__()
        for side, size in (("width", width), ("height", height)):
            for step in ("predict", "update"):
                self.register_parameter(f"{step}_{side}", nn.Parameter(torch.eye(size // 2)))

    def forward(self, x):
        def lifted(x, predict, update):
            detail = x[..., 1::2] - x[..., ::2] @ predict
            return torch.cat([x[..., ::2] + detail @ update, detail], 1)

        x = lifted(x, self.predict_width, self.update_width)
        return lifted(x.mT, self.predict_height, self.update_height).mT


def with_moments(size, function):
    module = Formula(function)
    for name in ("mean", "std"):
        module.register_buffer(name, torch.ones(size))
    return module


def frozen(module):
    module.requires_grad_(False).eval()
    module.train = lambda mode=True: module
    return module


def options_of(description, without=()):
    fields = (field.name for field in dataclasses.fields(description))
    return {name: getattr(description, name) for name in fields if name not in without}


def stacked(values):
    if isinstance(values[0], tuple):
        return tuple(map(stacked, zip(*values, strict=True)))
    return torch.stack(values, 1)


SIDE_BY_SIDE = {
    mx.Fork: lambda m, x: tuple(branch(x) for branch in m.children()),
    mx.Parallel: lambda m, x: tuple(f(a) for f, a in zip(m.children(), x, strict=True)),
    mx.Ensemble: lambda m, x: stacked([member(x) for member in m.children()]),
}


def later_steps(layer, query, memory):
    return torch.ones(query.shape[1], memory.shape[1], dtype=bool).triu(1) if layer.causal else None


def sinusoids(steps, size):
    """Section 3.5 of "Attention is all you need"."""
    waves = [(math.sin, math.cos)[k % 2] for k in range(size)]
    rows = [[f(t / 1e4 ** ((k - k % 2) / size)) for k, f in enumerate(waves)] for t in range(steps)]
    return torch.tensor(rows, dtype=torch.float64)


class LearnedPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.UninitializedParameter()
        self.register_load_state_dict_pre_hook(
            lambda _, state, prefix, *rest: self.weight.materialize(state[prefix + "weight"].shape)
        )

    def forward(self, x):
        return x + self.weight


def summed_mse(output, target):
    return sum(map(functional.mse_loss, leaves(output), leaves(target)))


def torch_layer(layer):
    """The PyTorch module that is equal to `layer`, with the same names in its state dict."""
    match layer:
        case mx.Sequential(layers):
            return nn.Sequential(*map(torch_layer, layers))
        case mx.Concat(branches):
            members = {str(k): torch_layer(branch) for k, branch in enumerate(branches)}
            return Formula(lambda m, x: torch.cat([b(x) for b in m.children()], -1), **members)
        case mx.Fork(members) | mx.Parallel(members) | mx.Ensemble(members):
            numbered = {str(k): torch_layer(member) for k, member in enumerate(members)}
            return Formula(SIDE_BY_SIDE[type(layer)], **numbered)
        case mx.Each(inner):
            module = torch_layer(inner)
            forward = module.forward
            module.forward = lambda x: tuple(map(forward, x))
            return module
        case mx.Residual(inner):
            return Formula(lambda m, x: x + m.inner(x), inner=torch_layer(inner))
        case mx.Frozen(inner):
            return frozen(torch_layer(inner))
        case mx.LRScale(inner) | mx.FakeQuantize(inner):
            return torch_layer(inner)
        case mx.GLU(i, o, gate):
            members = {"gate_linear": nn.Linear(i, o), "gate": torch_layer(gate)}
            members["signal_linear"] = nn.Linear(i, o)
            return Formula(lambda m, x: m.gate(m.gate_linear(x)) * m.signal_linear(x), **members)
        case mx.Dense(i, o):
            return nn.Linear(i, o, bias=False)
        case mx.Projection(axis, i, o):
            module, axis = nn.Linear(i, o, bias=False), axis + (axis >= 0)
            module.forward = lambda x: (x.movedim(axis, -1) @ module.weight.T).movedim(-1, axis)
            return module
        case mx.LiftPool2d(height, width):
            return LiftPool2d(height, width)
        case mx.PiecewiseLinear(_, bins, width):
            count = len(layer.columns)

            def embedded(m, x):
                ramps = (x[..., layer.columns, None] - m.centers) / m.widths
                return (ramps.clamp(-0.5, 0.5)[..., None, :] * m.weight).sum(-1).flatten(-2)

            module = Formula(embedded, weight=nn.Parameter(torch.ones(count, width, bins)))
            for name in ("centers", "widths"):
                module.register_buffer(name, torch.ones(count, bins))
            return module
        case mx.PReLU(n):
            return nn.PReLU(n)
        case mx.SparseLinear(i, o):
            return SparseLinear(i, o)
        case mx.Parameter(n):
            return Formula(lambda m, x: m.weight.expand(len(leaves(x)[0]), n), weight=n)
        case mx.Bias(n):
            return Formula(lambda m, x: x + m.bias, bias=n)
        case mx.Diag() | mx.ScalarScale():
            return Formula(lambda m, x: x * m.weight, weight=getattr(layer, "num_features", 1))
        case mx.Swish(n):
            return Formula(lambda m, x: x * torch.sigmoid(m.beta * x), beta=n)
        case mx.DyT(n):
            sizes = {"alpha": 1, "weight": n, "bias": n}
            return Formula(lambda m, x: torch.tanh(m.alpha * x) * m.weight + m.bias, **sizes)
        case mx.Standardize(n):
            return with_moments(n, lambda m, x: (x - m.mean) / m.std)
        case mx.Unstandardize(n):
            return with_moments(n, lambda m, x: x * m.std + m.mean)
        case mx.BatchNorm():
            module = nn.BatchNorm1d(**options_of(layer))
            module._check_input_dim = lambda x: None  # all that sets 1d, 2d and 3d apart
            return module
        case mx.RNN() | mx.GRU() | mx.LSTM():
            kind = getattr(nn, type(layer).__name__)
            module = kind(**options_of(layer), batch_first=True)
            module.forward = lambda x: kind.forward(module, x)[0]
            return module
        case mx.MultiheadAttention():
            module = nn.MultiheadAttention(**options_of(layer, ["causal"]), batch_first=True)

            def attend(x):
                query, memory = x if isinstance(x, tuple) else (x, x)
                mask = later_steps(layer, query, memory)
                return type(module).forward(module, query, memory, memory, attn_mask=mask)[0]

            module.forward = attend
            return module
        case mx.TransformerEncoderLayer():
            options = options_of(layer, ["causal"]) | {"activation": torch_layer(layer.activation)}
            module = nn.TransformerEncoderLayer(**options, batch_first=True)
            module.forward = lambda x: type(module).forward(module, x, later_steps(layer, x, x))
            return module
        case mx.PositionalEncoding(learned=True):
            return LearnedPositions()
        case mx.Conv1d(padding="causal"):
            module = nn.Conv1d(**options_of(layer, ["init", "padding"]))
            before = (layer.kernel_size - 1) * layer.dilation
            module.register_forward_pre_hook(lambda _, x: functional.pad(x[0], (before, 0)))
            return module
    name = type(layer).__name__
    functions = {
        "Sine": torch.sin,
        "Exp": torch.exp,
        "Clamp": lambda x: x.clamp(layer.low, layer.high),
        "SoftClip": lambda x: x * torch.cos(torch.atan(x / layer.limit)),
        "Average": lambda x: x.softmax(-1).mean(1).log(),
        "Cosine": torch.cos,
        "CReLU": lambda x: x.clamp(0, 1),
        "SCReLU": lambda x: x.clamp(0, 1) ** 2,
        "Softmax": lambda x: torch.softmax(x / layer.temperature, -1),
        "GlobalAvgPool": lambda x: x.flatten(2).mean(2),
        "Reshape": lambda x: x.reshape(-1, *layer.dims),
        "Slice": lambda x: x[..., layer.start : layer.stop],
        "Transpose": lambda x: x.mT,
        "Last": lambda x: x[0][range(len(x[1])), x[1] - 1] if isinstance(x, tuple) else x[:, -1],
        "PositionalEncoding": lambda x: x + sinusoids(*x.shape[1:]),
        "GaussianNoise": lambda x: x,
        "Pick": lambda x: x[layer.k],
        "Join": lambda x: torch.cat(x, -1),
        "Stack": stacked,
        "Add": sum,
        "Multiply": math.prod,
        "Select": lambda x: x[0].unflatten(1, (layer.n, -1))[range(len(x[1])), x[1]],
        "PairwiseMul": lambda x: torch.mul(*x.chunk(2, -1)),
    }
    if name in functions:
        return Formula(lambda m, x: functions[name](x))
    return getattr(nn, name)(**options_of(layer, ["init"]))


def twins(net, backend):
    """A model and a module with the same weights, which go there and back through state dicts."""
    module = torch_layer(net).double()
    state = ready_model(net, dtype="float64", backend="numpy").state_dict()
    module.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})
    model = net.build(seed=1, dtype="float64", backend=backend)
    model.load_state_dict(module.state_dict())
    return model, module


def assert_same_gradients(grads, module):
    for leaf, parameter in zip(grads.leaves(), module.parameters(), strict=True):
        assert_close(leaf.array, 0 if parameter.grad is None else parameter.grad.to_dense())


def assert_same_run(trainer, module, torch_step, batches):
    for x, y in batches:
        assert_close(trainer.step(x, y), torch_step(*map_leaves(torch.from_numpy, (x, y))))
    assert trainer.steps == STEPS
    for name, array in trainer.model.state_dict().items():
        assert_close(array, module.state_dict()[name])


def streamed(module, loss, optimizer, before_update=lambda: None):
    def step(x, y):
        optimizer.zero_grad()
        value = loss(module(x), y)
        value.backward()
        before_update()
        optimizer.step()
        return value

    return step


def batches_for(model):
    return [rows_for(model, 17 if seed % 2 else 3, seed) for seed in range(STEPS)]


@pytest.mark.parametrize(
    "net", [*NETS.values(), *map(random_tuple_net, range(6))], ids=[*NETS, *map(str, range(6))]
)
def test_a_layers_values_and_gradients(net, backend):
    model, module = twins(net, backend)
    x, incoming = rows_for(model, 33)
    given = map_leaves(lambda a: torch.tensor(a, requires_grad=a.dtype.kind == "f"), x)
    outputs = leaves(module.eval()(given))
    torch.autograd.backward(outputs, [*map(torch.from_numpy, leaves(incoming))])
    for_x, grads = model.backprop(x, incoming)
    for found, output in zip(leaves(model(x)), outputs, strict=True):
        assert_close(found, output)
    for found, array in zip(leaves(for_x), leaves(given), strict=True):
        assert_close(found, 0 if array.grad is None else array.grad)
    assert_same_gradients(grads, module)


# Random numbers are minidx's own. The other two change the loss and the update, by design.
UNLIKE = {"Dropout", "GaussianNoise", "encoder with dropout", "Unstandardize", "LRScale"}


SEQUENCES = {
    f"{kind.__name__}{sizes}": mx.Input(steps, sizes[0]) >> kind(*sizes, bidirectional=both)
    for kind in (mx.RNN, mx.GRU, mx.LSTM)
    for steps, sizes, both in [(1, (1, 1, 1), True), (7, (3, 17, 2), True), (9, (19, 5, 3), False)]
} | {
    "one head of one": mx.Input(1, 1) >> mx.MultiheadAttention(1, 1),
    "odd encoder": mx.Input(7, 15)
    >> mx.TransformerEncoderLayer(
        15, 3, 9, 0.0, activation=mx.GELU(), norm_first=True, causal=True
    ),
    "depthwise": mx.Input(3, 8) >> mx.Conv1d(3, 6, 4, padding="same", dilation=3, groups=3),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", [*sorted(NETS.keys() - UNLIKE), *SEQUENCES])
def test_a_layers_training(name, backend):
    model, module = twins((NETS | SEQUENCES)[name], backend)
    step = streamed(module, summed_mse, torch.optim.SGD(module.parameters(), 0.05, 0.5))
    assert_same_run(
        mx.Trainer(model, mse_for(model.output_shape), mx.SGD(0.05, 0.5)),
        module,
        step,
        batches_for(model),
    )


@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize(
    ("ours", "for_table", "for_rest"),
    [
        (mx.SGD(0.05), torch.optim.SGD, torch.optim.SGD),
        (mx.Adam(0.05, eps=1e-3), torch.optim.SparseAdam, torch.optim.Adam),
        (mx.Adagrad(0.05, eps=1e-3), torch.optim.Adagrad, torch.optim.Adagrad),
    ],
    ids=["SGD", "SparseAdam", "Adagrad"],
)
def test_a_sparse_embedding(ours, for_table, for_rest, padding, backend):
    table = mx.Embedding(40, 5, padding, sparse=True)
    net = (
        mx.Input((2,), (2,)) >> mx.Each(table) >> mx.Multiply() >> mx.Flatten() >> mx.Linear(10, 2)
    )
    model, module = twins(net, backend)
    options = {"lr": 0.05} | ({"eps": ours.eps} if hasattr(ours, "eps") else {})
    sparse, dense = (
        for_table(module[0].parameters(), **options),
        for_rest(module[3].parameters(), **options),
    )

    def step(x, y):
        sparse.zero_grad()
        return streamed(module, nn.MSELoss(), dense, sparse.step)(x, y)

    assert_same_run(mx.Trainer(model, mx.MSE(), ours), module, step, batches_for(model))


def test_a_loss_for_each_member_and_one_for_a_pair(backend):
    pair = mx.Fork(mx.Linear(5, 2), mx.Linear(5, 2) >> mx.Softplus())
    model, module = twins(mx.Linear(4, 5) >> mx.Fork(mx.Linear(5, 3), pair), backend)
    loss = mx.MultiLoss(mx.CrossEntropy(W), mx.GaussianNLL(), weights=(1.0, 0.5))

    def torch_loss(output, target):
        (logits, (mean, std)), (classes, y) = output, target
        first = functional.cross_entropy(logits, classes, TORCH_W)
        return first + 0.5 * functional.gaussian_nll_loss(mean, y, std**2)

    batches = [(x, (labels(y[0]), y[1][0])) for x, y in batches_for(model)]
    step = streamed(module, torch_loss, torch.optim.Adam(module.parameters(), 0.01))
    assert_same_run(mx.Trainer(model, loss, mx.Adam(0.01)), module, step, batches)


NET = mx.Linear(5, 7) >> mx.LayerNorm(7) >> mx.Tanh() >> mx.Linear(7, 3)
W = [0.5, 2.0, 1.0]
TORCH_W = torch.tensor(W, dtype=torch.float64)


def reals(y):
    return 2 * y


def probabilities(y):
    return 1 / (1 + np.exp(-y))


def distributions(y):
    return np.exp(y) / np.exp(y).sum(1, keepdims=True)


def labels(y):
    return y.argmax(1)


def kl_divergence(output, target):
    return functional.kl_div(output.log_softmax(1), target, reduction="batchmean")


def cosine_distance(output, target):
    return functional.cosine_embedding_loss(output, target, torch.ones(len(output)))


@pytest.mark.parametrize(
    ("net", "loss", "torch_loss", "targets"),
    [
        (NET, mx.MSE(), nn.MSELoss(), reals),
        (NET, mx.L1(), nn.L1Loss(), reals),
        (NET, mx.Huber(), nn.HuberLoss(), reals),
        (NET, mx.Huber(0.4), nn.HuberLoss(delta=0.4), reals),
        (NET, mx.CosineDistance(), cosine_distance, reals),
        (NET, mx.KLDiv(), kl_divergence, distributions),
        *(
            (
                NET,
                mx.CrossEntropy(weight, label_smoothing=0.2),
                nn.CrossEntropyLoss(weight and TORCH_W, label_smoothing=0.2),
                targets,
            )
            for weight in (None, W)
            for targets in (labels, distributions)
        ),
        (NET >> mx.Sigmoid(), mx.BCE(), nn.BCELoss(), probabilities),
        (NET >> mx.Softmax(), mx.BCE(W), nn.BCELoss(TORCH_W), distributions),
        (NET, mx.BCEWithLogits(), nn.BCEWithLogitsLoss(), probabilities),
        (
            NET,
            mx.BCEWithLogits(W, pos_weight=W[::-1]),
            nn.BCEWithLogitsLoss(TORCH_W, pos_weight=TORCH_W.flip(0)),
            probabilities,
        ),
        *(
            (net, mx.CrossEntropy(weight), nn.CrossEntropyLoss(weight and TORCH_W), targets)
            for net in (NET, mx.Input(2, 4, 5) >> mx.Conv2d(2, 3, 2))
            for weight in (None, W)
            for targets in (labels, distributions)
        ),
    ],
    ids=lambda value: repr(value) if isinstance(value, mx.Loss) else "",
)
def test_a_loss(net, loss, torch_loss, targets, backend):
    model, module = twins(net, backend)
    batches = [(x, targets(y)) for x, y in batches_for(model)]
    x, y = batches[1]
    value, grads = model.loss_and_grads(x, y, loss)
    expected = torch_loss(module(torch.from_numpy(x)), torch.from_numpy(y))
    expected.backward()
    assert_close(value, expected)
    assert_same_gradients(grads, module)
    step = streamed(module, torch_loss, torch.optim.Adam(module.parameters(), 0.01))
    assert_same_run(mx.Trainer(model, loss, mx.Adam(0.01)), module, step, batches)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("SGD", "Adam", "AdamW", "RAdam", "Adagrad", "RMSProp")),
        ("SGD", {"lr": 0.1, "momentum": 0.7, "dampening": 0.4}),
        ("AdamW", {"lr": 0.01, "betas": (0.8, 0.5), "amsgrad": True}),
        ("RAdam", {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
        ("RAdam", {"lr": 0.05, "betas": (0.8, 0.6)}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
        ("Adam", {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
        ("AdamW", {"lr": 0.01, "betas": (0.0, 0.9), "weight_decay": 0.3}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2, "weight_decay": 0.1}),
        ("RMSProp", {"alpha": 0.9, "eps": 1e-3, "momentum": 0.5, "weight_decay": 0.1}),
        ("RMSProp", {"centered": True}),
    ],
    ids=str,
)
def test_an_optimizer(name, options, backend):
    model, module = twins(NET, backend)
    groups = [
        {"params": [p for p in module.parameters() if p.ndim > 1]},
        {"params": [p for p in module.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = getattr(torch.optim, name.replace("Prop", "prop"))(groups, **options)
    trainer = mx.Trainer(model, mx.MSE(), getattr(mx, name)(**options))
    assert_same_run(trainer, module, streamed(module, nn.MSELoss(), optimizer), batches_for(model))


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        (mx.StepDecay(0.05, 0.5, 6), lambda o: torch.optim.lr_scheduler.StepLR(o, 6, 0.5)),
        (
            mx.CosineDecay(0.05, 0.01, STEPS),
            lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, STEPS, 0.01),
        ),
    ],
)
def test_schedules_clipping_and_decay_of_all_classes(schedule, scheduler, backend):
    model, module = twins(NET, backend)
    optimizer = torch.optim.AdamW(module.parameters(), 0.05, weight_decay=0.2)
    rates = scheduler(optimizer)

    def clip():
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        nn.utils.clip_grad_value_(module.parameters(), 0.2)

    def step(x, y):
        value = streamed(module, nn.MSELoss(), optimizer, clip)(x, y)
        rates.step()
        return value

    options = {"clip_norm": 1.0, "grad_clip": 0.2, "decay_classes": tuple(mx.GradClass)}
    trainer = mx.Trainer(model, mx.MSE(), mx.AdamW(schedule, weight_decay=0.2, **options))
    assert_same_run(trainer, module, step, batches_for(model))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (mx.AdaBelief(0.01), {}),
        (
            mx.AdaBelief(0.01, (0.8, 0.9), 1e-3, 1e-5),
            {"b1": 0.8, "b2": 0.9, "eps": 1e-3, "eps_root": 1e-5},
        ),
    ],
)
def test_adabelief_against_optax(ours, theirs, backend):
    import jax
    import optax

    model, reference = (ready_model(NET, dtype="float64", backend=b) for b in (backend, "numpy"))
    trainer, rule = mx.Trainer(model, mx.MSE(), ours), optax.adabelief(0.01, **theirs)
    with jax.enable_x64(True):
        state = rule.init(reference.params.to_vector())
        for x, y in batches_for(model):
            loss, grads = reference.loss_and_grads(x, y, mx.MSE())
            change, state = rule.update(grads.to_vector(), state)
            reference.params.assign(reference.params.to_vector() + np.asarray(change))
            assert_close(trainer.step(x, y), loss)
    assert_close(model.params.to_vector(), reference.params.to_vector())


@pytest.mark.parametrize(
    "net",
    [
        mx.Linear(64, 64) >> mx.ReLU() >> mx.Linear(64, 32) >> mx.ReLU() >> mx.Linear(32, 10),
        mx.Reshape(1, 8, 8) >> mx.Conv2d(1, 4, 3) >> mx.Tanh() >> mx.Flatten() >> mx.Dense(144, 10),
    ],
    ids=["dense", "convolutional"],
)
def test_the_default_initialisers_train_as_well_as_pytorchs(net):
    pixels, y = load_digits(return_X_y=True)

    def final_loss(model):
        trainer = mx.Trainer(model, mx.CrossEntropy(), mx.Adam(1e-3))
        return trainer.fit(pixels / 16, y, epochs=10).loss[-1]

    ours, theirs = [], []
    for seed in range(10):
        model = net.build(seed)
        ours.append(final_loss(model))
        torch.manual_seed(seed)
        model.load_state_dict(torch_layer(net).state_dict())
        theirs.append(final_loss(model))
    assert np.mean(ours) < 1.1 * np.mean(theirs)


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize("inputs", [2, 3])  # forward and reverse mode
def test_high_derivatives_and_training_through_them(order, inputs, backend):
    net = mx.Linear(inputs, 5) >> mx.Tanh() >> mx.Linear(5, 4) >> mx.SiLU() >> mx.Linear(4, 1)
    model, module = twins(net, backend)

    def ours(net, x):
        y = net(x)[0]
        for k in range(order):
            y = mx.ops.grad(y, x)[k % 2]
        return y

    def theirs(x):
        y = module(x.requires_grad_())
        for k in range(order):
            y = torch.autograd.grad(y.sum(), x, create_graph=True)[0][:, k % 2]
        return y

    derived = model.derive(ours)
    step = streamed(theirs, nn.MSELoss(), torch.optim.Adam(module.parameters(), 0.01))
    trainer = mx.Trainer(derived, mx.MSE(), mx.Adam(0.01))
    assert_same_run(trainer, module, step, batches_for(derived))
