"""Each workload in the other libraries, in the fastest form that we know for each.

Every function gives the first batch's loss from minidx's initial weights, to show that both
compute the same thing, and a function that trains for a number of epochs.
"""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from sklearn.neural_network import MLPClassifier, MLPRegressor

import minidx as mx

torch.set_num_threads(1)


class _Bags(torch.nn.EmbeddingBag):
    def __init__(self, layer):
        super().__init__(layer.in_features, layer.out_features, mode="sum")
        self.bias = torch.nn.Parameter(torch.zeros(layer.out_features))

    def forward(self, x):
        return super().forward(x.flatten(0, 1)).unflatten(0, x.shape[:2]) + self.bias


class _SCReLU(torch.nn.Module):
    def forward(self, x):
        return x.clamp(0, 1).square()


def _torch_layer(layer):
    match layer:
        case mx.Linear():
            return torch.nn.Linear(layer.in_features, layer.out_features)
        case mx.Conv2d():
            return torch.nn.Conv2d(layer.in_channels, layer.out_channels, layer.kernel_size)
        case mx.MaxPool2d():
            return torch.nn.MaxPool2d(layer.kernel_size)
        case mx.SparseLinear():
            return _Bags(layer)
        case mx.SCReLU():
            return _SCReLU()
    return getattr(torch.nn, type(layer).__name__)()


def torch_parts(workload, model, x, y):
    """The net, its loss function, a function that takes one step, and the data as tensors."""
    net = torch.nn.Sequential(*map(_torch_layer, workload.net.layers))
    state = {name: torch.from_numpy(array) for name, array in model.state_dict().items()}
    if isinstance(net[0], _Bags):
        state["0.weight"] = state["0.weight"].T
    net.load_state_dict(state)
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    if x.ndim == 4:
        net, x = (value.to(memory_format=torch.channels_last) for value in (net, x))
    has_labels = isinstance(workload.loss, mx.CrossEntropy)
    loss = torch.nn.CrossEntropyLoss() if has_labels else torch.nn.MSELoss()
    optimizer = torch.optim.Adam(net.parameters(), 1e-3, fused=True)

    def step(x, y):
        optimizer.zero_grad()
        value = loss(net(x), y)
        value.backward()
        optimizer.step()
        return value

    return net, loss, step, x, y.long() if has_labels else y


def in_torch(workload, model, x, y):
    net, loss, step, x, y = torch_parts(workload, model, x, y)

    def train(epochs):
        for _ in range(epochs):
            for rows in torch.randperm(len(x)).split(workload.batch_size):
                step(x[rows], y[rows])

    return loss(net(x[: workload.batch_size]), y[: workload.batch_size]).item(), train


_JAX_ACTIVATIONS = {
    mx.ReLU: jax.nn.relu,
    mx.Tanh: jnp.tanh,
    mx.Sigmoid: jax.nn.sigmoid,
    mx.SiLU: jax.nn.silu,
    mx.GELU: functools.partial(jax.nn.gelu, approximate=False),
    mx.SCReLU: lambda x: jnp.clip(x, 0, 1) ** 2,
    mx.Flatten: lambda x: x.reshape(len(x), -1),
}


def _jax_layer(layer, x, weight, bias):
    match layer:
        case mx.Linear():
            return x @ weight + bias
        case mx.SparseLinear():
            return weight[x].sum(-2) + bias
        case mx.Conv2d():
            return jax.lax.conv(x, weight, (1, 1), "VALID") + bias[:, None, None]
        case mx.MaxPool2d(kernel_size=k):
            rows, channels, height, width = x.shape
            return x.reshape(rows, channels, height // k, k, width // k, k).max((3, 5))
    return _JAX_ACTIVATIONS[type(layer)](x)


def in_jax(workload, model, x, y):
    arrays = model.state_dict().items()
    params = {name: jnp.array(array.T if array.ndim == 2 else array) for name, array in arrays}
    optimizer, size = optax.adam(1e-3), workload.batch_size

    def loss(params, x, y):
        for k, layer in enumerate(workload.net.layers):
            x = _jax_layer(layer, x, params.get(f"{k}.weight"), params.get(f"{k}.bias"))
        if isinstance(workload.loss, mx.CrossEntropy):
            return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()
        return ((x - y) ** 2).mean()

    def step(x, y, state, rows):
        value, grads = jax.value_and_grad(loss)(state[0], x[rows], y[rows])
        updates, moments = optimizer.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    @jax.jit
    def scanned(x, y, state, order):
        return jax.lax.scan(functools.partial(step, x, y), state, order)[0]

    x, y, one_step = jnp.array(x), jnp.array(y), jax.jit(step)
    state, rng = (params, optimizer.init(params)), np.random.default_rng(0)

    def train(epochs):
        nonlocal state
        for _ in range(epochs):
            order = rng.permutation(len(x)).reshape(-1, size)
            if x.ndim == 4:  # convolutions are slower under scan
                for rows in order:
                    state, _ = one_step(x, y, state, rows)
            else:
                state = scanned(x, y, state, order)
        jax.block_until_ready(state)

    return float(loss(params, x[:size], y[:size])), train


def in_sklearn(workload, model, x, y):
    """`None` for a net that its MLP can't be. It draws its own weights, so it gives no loss."""
    names = {mx.ReLU: "relu", mx.Tanh: "tanh", mx.Sigmoid: "logistic"}
    layers = workload.net.layers
    if not isinstance(layers[0], mx.Linear) or type(layers[1]) not in names:
        return None
    kind = MLPClassifier if isinstance(workload.loss, mx.CrossEntropy) else MLPRegressor
    hidden = [layer.out_features for layer in layers[:-1:2]]
    options = {"activation": names[type(layers[1])], "batch_size": workload.batch_size, "alpha": 0}

    def train(epochs):
        with warnings.catch_warnings(action="ignore"):
            kind(
                hidden_layer_sizes=hidden, max_iter=epochs, n_iter_no_change=epochs, **options
            ).fit(x, y)

    return None, train
