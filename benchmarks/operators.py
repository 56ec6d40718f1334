"""Training steps of a DeepONet, a graph net and a neural ODE, and the compile time of RK4."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

import minidx as mx
from benchmarks.compiled import STEPS, adam_step, in_jax, layers_of, with_adam
from benchmarks.timing import micros, print_table, race, seconds
from minidx import ops

AnyRule = mx.Layer[mx.AnyShape, mx.AnyShape, mx.Gradients]
GRID, TIMES, FEATURES = np.linspace(0, 1, 128)[:, None], np.linspace(0, 1, 50), 32
FIELD = mx.Linear(2, 32) >> mx.Tanh() >> mx.Linear(32, 32) >> mx.Tanh() >> mx.Linear(32, 2)
RNG = np.random.default_rng(0)


class DeepONet(AnyRule):
    by_hand: bool

    def forward(self, u, scope):
        sizes, h = [(1, 64), (64, 64), (64, 32)], ops.constant(GRID)
        for k, (i, o) in enumerate(sizes):
            if self.by_hand:
                weight = scope.parameter(f"w{k}", (o, i), lambda rng, s: rng.normal(0, 0.1, s))
                h = ops.linear(h, weight) + scope.parameter(f"b{k}", (o,), 0.0)
            else:
                h = scope.layer(f"trunk{k}", mx.Linear(i, o), h)
            h = ops.tanh(h) if k < 2 else h
        return h @ scope.layer("branch", mx.Linear(128, 32), u)


class NeuralODE(AnyRule):
    substeps: int = 1
    is_nested: bool = False

    def forward(self, start, scope):
        def solved(y, times):
            return ops.odeint(
                lambda t, y: scope.layer("field", FIELD, y), y, times, substeps=self.substeps
            )

        if not self.is_nested:
            return solved(start, TIMES)
        return ops.scan(lambda y, _: (solved(y, TIMES[:2])[-1],) * 2, start, length=len(TIMES))[1]


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def epochs_of(model, x, y, batch_size):
    trainer = mx.Trainer(model, mx.MSE(), mx.Adam())
    return lambda epochs: trainer.fit(x, y, epochs=epochs, batch_size=batch_size, progress=False)


def row(name, peer, ours, theirs, steps):
    found = race({"ours": ours, "theirs": theirs})
    times = (micros(found[k] / steps) for k in found)
    return name, next(times), peer, next(times), f"{found['theirs'] / found['ours']:.2f}x"


def deeponet():
    x = normal(20 * 128, 128)
    models = ((mx.Input(128) >> DeepONet(by_hand)).build() for by_hand in (False, True))
    return row("DeepONet", "The trunk by hand", *(epochs_of(m, x, x, 128) for m in models), 20)


def message_passing(nodes, steps=10, batch_size=8):
    x, edges = (
        normal(steps * batch_size, nodes, FEATURES),
        RNG.integers(0, nodes, (80, 2, 4 * nodes)),
    )
    conv, relu = mx.SAGEConv(FEATURES, FEATURES), mx.Parallel(mx.ReLU(), mx.Identity())
    model = (mx.Input(x.shape[1:], edges.shape[1:]) >> conv >> relu >> conv >> mx.Pick(0)).build()
    weights = [torch.tensor(leaf.array, requires_grad=True) for leaf in model.params.leaves()]
    optimizer = torch.optim.Adam(weights, fused=True)
    # As PyTorch Geometric does, a batch is one graph of all its nodes.
    shifted = edges.reshape(steps, batch_size, 2, -1) + nodes * np.arange(batch_size)[:, None, None]
    batches = [
        *zip(
            torch.tensor(x).view(steps, -1, FEATURES),
            torch.tensor(shifted).transpose(1, 2).flatten(2),
            strict=True,
        )
    ]

    def loss(x, edges):
        h, (sources, targets) = x, edges
        degrees = torch.bincount(targets, minlength=len(x)).clamp(min=1)[:, None]
        for k in (0, 3):
            h = h.relu() if k else h
            mean = torch.zeros_like(h).index_add_(0, targets, h.index_select(0, sources)) / degrees
            h = torch.addmm(weights[k + 1], mean, weights[k].T) + h @ weights[k + 2].T
        return torch.nn.functional.mse_loss(h, x)

    def theirs(epochs):
        for batch in batches * epochs:
            optimizer.zero_grad()
            loss(*batch).backward()
            optimizer.step()

    first = model.loss_and_grads((x[:batch_size], edges[:batch_size]), x[:batch_size], mx.MSE())[0]
    np.testing.assert_allclose(first, loss(*batches[0]).item(), rtol=1e-4)
    ours = epochs_of(model, (x, edges), x, batch_size)
    return row(f"Message passing, {nodes} nodes", "PyTorch", ours, theirs, steps)


def neural_ode():
    model = (mx.Input(2) >> NeuralODE()).build()
    x, y, h = normal(STEPS * 32, 2), normal(STEPS * 32, len(TIMES), 2), float(TIMES[1])

    def loss(layers, x, y):
        def f(y):
            for weight, bias in layers[:-1]:
                y = jnp.tanh(y @ weight + bias)
            return y @ layers[-1][0] + layers[-1][1]

        def rk4(y, _):
            k2 = f(y + h / 2 * (k1 := f(y)))
            k4 = f(y + h * (k3 := f(y + h / 2 * k2)))
            return (y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4),) * 2

        path = jnp.concatenate([x[None], jax.lax.scan(rk4, x, length=len(TIMES) - 1)[1]])
        return jnp.mean((path.swapaxes(0, 1) - y) ** 2)

    def step(trained, key, x, y):
        value, grads = jax.value_and_grad(loss)(trained[0], x, y)
        return adam_step(trained, grads), value

    theirs, first = in_jax(step, with_adam(layers_of(model.params)), [x, y])
    np.testing.assert_allclose(model.loss_and_grads(x[:32], y[:32], mx.MSE())[0], first, rtol=1e-4)
    return row("Neural ODE", "JAX", epochs_of(model, x, y, 32), theirs, STEPS)


def compile_time(substeps):
    model = (mx.Input(2) >> NeuralODE(substeps, True)).build()
    taken = seconds(model.loss_and_grads, normal(2, 2), normal(2, len(TIMES), 2), mx.MSE())
    return str(substeps), f"{taken:.2f}"


def main():
    torch.set_num_threads(1)
    rows = [deeponet(), *map(message_passing, (29, 100, 512)), neural_ode()]
    print_table(["µs per step", "minidx", "Peer", "Its time", "Speed-up"], rows)
    header = ["RK4's substeps inside a scan", "Seconds to the first gradient"]
    print_table(header, map(compile_time, (10, 100)))
