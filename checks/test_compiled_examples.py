"""Each example of a compiled step agrees with the same update in PyTorch, in float64."""

import copy
import math
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import minidx as mx
from examples import dp_sgd, gan, maml, pcgrad, sac
from minidx import ops

STEPS = 5
BACKENDS = ["native", "numpy"]


def in_torch(state, *layers):
    module = nn.Sequential(*layers).double()
    missing, _ = module.load_state_dict(
        {k: torch.tensor(v) for k, v in state.items()}, strict=False
    )
    assert all("num_batches" in name for name in missing)
    return module


def relu_net(state):
    sizes = [array.shape[::-1] for name, array in state.items() if name.endswith("weight")]
    return in_torch(
        state, *[layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU())][:-1]
    )


def assert_agree(state, module):
    for name, array in state.items():
        np.testing.assert_allclose(
            array, module.state_dict()[name], rtol=1e-7, atol=1e-9, err_msg=name
        )


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def step_with(optimizer, module, flat):
    pieces = flat.split([p.numel() for p in module.parameters()])
    for parameter, piece in zip(module.parameters(), pieces, strict=True):
        parameter.grad = piece.view_as(parameter)
    optimizer.step()


def flat_grad(loss, module):
    return torch.cat([g.ravel() for g in torch.autograd.grad(loss, list(module.parameters()))])


def same_draws(*shapes, shared=False):
    """A function with the same seed and the same draws gets the same numbers."""
    draw = mx.compile(
        lambda _: tuple(ops.normal(s, shared=shared) for s in shapes), dtype="float64"
    )
    return lambda rows: [*map(torch.tensor, draw(np.zeros(rows)))]


def digits(rng, rows):
    return rng.random((rows, 64)), rng.integers(10, size=rows)


def test_sac():
    agent, rng, draws = sac.Agent("float64"), np.random.default_rng(0), same_draws((), ())
    actor = relu_net(agent.actor.state_dict())
    critics = nn.ModuleList(relu_net(agent.critics.part(1).part(k).state_dict()) for k in (0, 1))
    targets, log_t = (
        copy.deepcopy(critics),
        torch.zeros((), dtype=torch.float64, requires_grad=True),
    )
    adams = [
        torch.optim.Adam(p, sac.RATE) for p in (critics.parameters(), actor.parameters(), [log_t])
    ]

    def sample(state, noise):
        mean, log_std = actor(state).T
        policy = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
        raw = mean + policy.scale * noise
        return raw.tanh()[:, None], policy.log_prob(raw) - torch.log(1 - raw.tanh() ** 2)

    def q(nets, state, action):
        return torch.cat([net(torch.cat([state, action], 1)) for net in nets], 1)

    for _ in range(STEPS):
        batch = [rng.normal(size=(100, *shape)) for shape in ((3,), (1,), (), (3,))]
        (state, action, reward, after), (first, second) = map(torch.tensor, batch), draws(100)
        with torch.no_grad():
            temperature, (next_action, log_p) = log_t.exp(), sample(after, first)
            goal = reward + sac.DISCOUNT * (
                q(targets, after, next_action).amin(1) - temperature * log_p
            )
        loss = descend(adams[0], ((q(critics, state, action) - goal[:, None]) ** 2).mean())
        action, log_p = sample(state, second)
        descend(adams[1], (temperature * log_p - q(critics, state, action).amin(1)).mean())
        descend(adams[2], -(log_t * (log_p.detach() + sac.TARGET_ENTROPY)).mean())
        for target, source in zip(targets.parameters(), critics.parameters(), strict=True):
            target.data.lerp_(source.data, sac.TAU)
        assert agent.update(*batch) == pytest.approx(loss, rel=1e-9)
    assert_agree(agent.actor.state_dict(), actor)
    for ours, theirs in ((agent.critics, critics), (agent.targets, targets)):
        for k in (0, 1):
            assert_agree(ours.part(1).part(k).state_dict(), theirs[k])
    assert agent.log_temperature(np.zeros(3))[0] == pytest.approx(log_t.item(), rel=1e-9)


@pytest.mark.parametrize("backend", BACKENDS)
def test_pcgrad(backend):
    model, rng = pcgrad.NET.build(dtype="float64", backend=backend), np.random.default_rng(0)
    update, net, conflicts = pcgrad.pcgrad(model, mx.SGD(0.1)), relu_net(model.state_dict()), set()
    sgd = torch.optim.SGD(net.parameters(), 0.1)
    for k in range(STEPS):
        (x1, y1), (x2, y2) = digits(rng, 32), digits(rng, 32)
        tasks = (x1, y1 % 5), (x2, y2 % 5 + 5 * (k % 2))
        a, b = (
            flat_grad(functional.cross_entropy(net(torch.tensor(x)), torch.tensor(y)), net)
            for x, y in tasks
        )
        if conflict := bool(a @ b < 0):
            a, b = a - (a @ b) / (b @ b) * b, b - (a @ b) / (a @ a) * a
        step_with(sgd, net, a + b)
        conflicts.add(conflict)
        assert update(*tasks[0], *tasks[1])[1] == conflict
    assert conflicts == {False, True}
    assert_agree(model.state_dict(), net)


@pytest.mark.parametrize("backend", BACKENDS)
def test_dp_sgd(backend, monkeypatch):
    monkeypatch.setattr(dp_sgd, "CLIP", 1.45)
    model, rng = dp_sgd.NET.build(dtype="float64", backend=backend), np.random.default_rng(0)
    update, net = dp_sgd.dp_sgd(model, mx.SGD(0.1)), relu_net(model.state_dict())
    draws = same_draws(*(tuple(p.shape) for p in net.parameters()), shared=True)
    sgd, clipped = torch.optim.SGD(net.parameters(), 0.1), set()
    for _ in range(STEPS):
        x, y = digits(rng, 24)
        rows = [
            flat_grad(functional.cross_entropy(net(a), b), net)
            for a, b in zip(*map(torch.tensor, (x, y)), strict=True)
        ]
        clipped |= {bool(g.norm() > dp_sgd.CLIP) for g in rows}
        total = sum(g * min(1, dp_sgd.CLIP / g.norm()) for g in rows)
        noise = dp_sgd.NOISE * dp_sgd.CLIP * torch.cat([draw.ravel() for draw in draws(1)])
        step_with(sgd, net, (total + noise) / 24)
        update(x, y)
    assert clipped == {False, True}
    assert_agree(model.state_dict(), net)


@pytest.mark.parametrize("backend", BACKENDS)
def test_maml(backend):
    model = maml.NET.build(dtype="float64", backend=backend)
    update, net = maml.maml(model, mx.SGD(0.01)), relu_net(model.state_dict())
    sgd, params = torch.optim.SGD(net.parameters(), 0.01), dict(net.named_parameters())

    def after_a_step(x, y, new_x, new_y):
        grads = torch.autograd.grad(
            functional.mse_loss(net(x), y), [*params.values()], create_graph=True
        )
        adapted = {
            n: p - maml.INNER_RATE * g for (n, p), g in zip(params.items(), grads, strict=True)
        }
        return functional.mse_loss(torch.func.functional_call(net, adapted, new_x), new_y)

    for k in range(STEPS):
        batch = maml.tasks(maml.TASKS, k)
        loss = descend(sgd, sum(map(after_a_step, *map(torch.tensor, batch))) / maml.TASKS)
        assert update(*batch) == pytest.approx(loss, rel=1e-9)
    assert_agree(model.state_dict(), net)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gan(backend):
    def pair(inputs, outputs, seed):
        model = gan.mlp(inputs, outputs).build(seed, dtype="float64", backend=backend)
        first = nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64, bias=False)
        last = nn.BatchNorm1d(64), nn.LeakyReLU(0.2), nn.Linear(64, outputs)
        return model, in_torch(model.state_dict(), *first, *last)

    def bce(logits, label):
        return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    (generator, g), (critic, d) = pair(gan.LATENT, 2, 0), pair(2, 1, 1)
    update, draws = gan.gan(generator, critic, mx.SGD(0.05, 0.5)), same_draws((gan.LATENT,))
    train_g, train_d = (torch.optim.SGD(net.parameters(), 0.05, 0.5) for net in (g, d))
    for real in np.random.default_rng(0).normal(size=(STEPS, 32, 2)):
        fake = g(draws(32)[0])
        first = descend(train_d, bce(d(torch.tensor(real)), 1) + bce(d(fake.detach()), 0))
        # The generator's update stores only the generator's statistics.
        second = descend(train_g, bce(copy.deepcopy(d)(fake), 1))
        assert update(real) == pytest.approx((first, second), rel=1e-9)
    assert not math.isclose(critic.state_dict()["3.running_var"][0], 1, rel_tol=0.1)
    assert_agree(generator.state_dict(), g)
    assert_agree(critic.state_dict(), d)


def test_sac_swings_up_and_a_killed_run_resumes_bit_for_bit(tmp_path):
    def start(name):
        command = [sys.executable, sac.__file__, str(tmp_path / name)]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, cwd=Path(sac.__file__).parent
        )

    with start("killed") as process:
        next(line for line in process.stdout if line.startswith("round 9:"))
        process.send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))
    resumed, unbroken = (start(name).communicate()[0].splitlines() for name in ("killed", "whole"))
    assert 2 < len(resumed) <= len(unbroken) - 9
    assert resumed == unbroken[-len(resumed) :]
    assert (tmp_path / "killed").read_bytes() == (tmp_path / "whole").read_bytes()
    assert float(unbroken[-2].split()[-1]) > -250
    assert float(unbroken[-1].split()[-2]) < 15
