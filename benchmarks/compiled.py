"""The examples' compiled steps, beside the same steps in JAX under `jit` and `lax.scan`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

import minidx as mx
from benchmarks.timing import micros, print_table, race, repeated
from examples import dp_sgd, maml, pcgrad, sac

STEPS = 200
ADAM = optax.adam(1e-3)


def layers_of(params):
    arrays = [jnp.asarray(leaf.array.T) for leaf in params.leaves()]
    return list(zip(arrays[::2], arrays[1::2], strict=True))


def mlp(layers, x):
    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def with_adam(params):
    return params, ADAM.init(params)


def adam_step(trained, grads):
    changes, state = ADAM.update(grads, trained[1])
    return optax.apply_updates(trained[0], changes), state


def cross_entropy(layers, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(mlp(layers, x), y).mean()


def digits(rng, rows):
    return rng.random((rows, 64), np.float32), rng.integers(0, 10, rows, np.int32)


def sac_case(rng):
    agent, rows = sac.Agent(), STEPS * sac.BATCH_SIZE
    data = [rng.normal(size=(rows, *s)).astype(np.float32) for s in ((3,), (1,), (), (3,))]
    both = [layers_of(member) for member in agent.critics.params[1]]

    def sample(actor, state, key):
        mean, log_std = mlp(actor, state).T
        log_std, noise = jnp.clip(log_std, -5, 2), jax.random.normal(key, mean.shape)
        raw = mean + jnp.exp(log_std) * noise
        log_normal = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
        return jnp.tanh(raw)[:, None], log_normal - 2 * (
            math.log(2) - raw - jax.nn.softplus(-2 * raw)
        )

    def q(critics, state, action):
        return jnp.concatenate([mlp(c, jnp.concatenate([state, action], 1)) for c in critics], 1)

    def step(carried, key, state, action, reward, next_state):
        actor, critics, log_t, targets = carried
        first, second = jax.random.split(key)
        next_action, log_p = sample(actor[0], next_state, first)
        value = q(targets, next_state, next_action).min(1) - jnp.exp(log_t[0]) * log_p
        goal = (reward + sac.DISCOUNT * value)[:, None]
        loss, grads = jax.value_and_grad(lambda c: ((q(c, state, action) - goal) ** 2).mean())(
            critics[0]
        )
        critics = adam_step(critics, grads)

        def actor_loss(layers):
            action, log_p = sample(layers, state, second)
            return (jnp.exp(log_t[0]) * log_p - q(critics[0], state, action).min(1)).mean(), log_p

        grads, log_p = jax.grad(actor_loss, has_aux=True)(actor[0])
        log_t = adam_step(log_t, -(log_p + sac.TARGET_ENTROPY).mean())
        targets = optax.incremental_update(critics[0], targets, sac.TAU)
        return (adam_step(actor, grads), critics, log_t, targets), loss

    start = (
        with_adam(layers_of(agent.actor.params)),
        with_adam(both),
        with_adam(jnp.zeros(())),
        both,
    )
    return agent.update, data, step, start


def pcgrad_case(rng):
    model = pcgrad.NET.build(threads=1)

    def step(trained, key, x1, y1, x2, y2):
        (first, a), (second, b) = (
            jax.value_and_grad(cross_entropy)(trained[0], *task) for task in ((x1, y1), (x2, y2))
        )
        conflict = jnp.minimum(optax.tree.vdot(a, b), 0)
        s, t = (1 - conflict / (optax.tree.vdot(g, g) + 1e-30) for g in (a, b))
        return adam_step(trained, jax.tree.map(lambda a, b: s * a + t * b, a, b)), first + second

    data = [*digits(rng, STEPS * 32), *digits(rng, STEPS * 32)]
    return pcgrad.pcgrad(model, mx.Adam(1e-3)), data, step, with_adam(layers_of(model.params))


def dp_sgd_case(rng):
    model = dp_sgd.NET.build(threads=1)

    def step(trained, key, x, y):
        losses, grads = jax.vmap(jax.value_and_grad(cross_entropy), (None, 0, 0))(trained[0], x, y)
        rows, tree = jax.tree.flatten(grads)
        norms = jnp.sqrt(sum((g.reshape(len(x), -1) ** 2).sum(1) for g in rows))
        factors, spread = dp_sgd.CLIP / jnp.maximum(norms, dp_sgd.CLIP), dp_sgd.NOISE * dp_sgd.CLIP
        noisy = [
            (jnp.tensordot(factors, g, 1) + spread * jax.random.normal(k, g.shape[1:])) / len(x)
            for g, k in zip(rows, jax.random.split(key, len(rows)), strict=True)
        ]
        return adam_step(trained, tree.unflatten(noisy)), losses.mean()

    start = with_adam(layers_of(model.params))
    return dp_sgd.dp_sgd(model, mx.Adam(1e-3)), digits(rng, STEPS * 256), step, start


def maml_case(rng):
    model = maml.NET.build(threads=1)

    def error(layers, x, y):
        return ((mlp(layers, x) - y) ** 2).mean()

    def after_a_step(layers, x, y, *new):
        grads = jax.grad(error)(layers, x, y)
        return error(jax.tree.map(lambda w, g: w - maml.INNER_RATE * g, layers, grads), *new)

    def step(trained, key, *batch):
        each = jax.vmap(after_a_step, (None, 0, 0, 0, 0))
        loss, grads = jax.value_and_grad(lambda layers: each(layers, *batch).mean())(trained[0])
        return adam_step(trained, grads), loss

    data = [array.astype(np.float32) for array in maml.tasks(STEPS * maml.TASKS, 0)]
    return maml.maml(model, mx.Adam(1e-3)), data, step, with_adam(layers_of(model.params))


CASES = {"sac": sac_case, "pcgrad": pcgrad_case, "dp-sgd": dp_sgd_case, "maml": maml_case}


def in_jax(step, state, data):
    """Shuffled epochs, and the first batch's loss."""

    @jax.jit
    def epoch(state, key, data):
        order = jax.random.permutation(key, len(data[0])).reshape(STEPS, -1)

        def body(state, given):
            return step(state, given[0], *(array[given[1]] for array in data))

        return jax.lax.scan(body, state, (jax.random.split(key, STEPS), order))[0]

    def run(epochs):
        nonlocal state
        for k in range(epochs):
            state = epoch(state, jax.random.key(k), data)
        jax.block_until_ready(state)

    data = [*map(jnp.asarray, data)]
    return run, step(state, jax.random.key(0), *(a[: len(a) // STEPS] for a in data))[1]


def _row(name):
    update, data, step, start = CASES[name](np.random.default_rng(0))
    size = len(data[0]) // STEPS
    batch, (theirs, their_loss) = [array[:size] for array in data], in_jax(step, start, data)
    loss = update(*batch)
    loss = loss[0] if isinstance(loss, tuple) else loss
    # SAC's loss depends on random numbers, which differ.
    if not math.isclose(their_loss, loss, rel_tol=0.2 if name == "sac" else 1e-4):
        raise SystemExit(f"{name}: JAX's loss is {their_loss}, ours is {loss}")
    options = {"batch_size": size, "progress": False}
    rivals = {
        "fit": lambda epochs: update.fit(*data, epochs=epochs, **options),
        "JAX": theirs,
        "call": lambda epochs: repeated(update, *batch)(epochs * STEPS),
    }
    if name == "dp-sgd":
        plain = mx.Trainer(dp_sgd.NET.build(threads=1), mx.CrossEntropy(), mx.Adam(1e-3))
        rivals["plain"] = lambda epochs: plain.fit(*data, epochs=epochs, **options)
    ours, peer, call, *plain = (epoch / STEPS for epoch in race(rivals).values())
    ratio = f"{ours / plain[0]:.2f}x" if plain else ""
    return (
        name,
        micros(ours),
        micros(peer),
        f"{peer / ours:.2f}x",
        f"{(call - ours) * 1e6:.1f}",
        ratio,
    )


def main(names):
    header = ("µs a step, one core", "minidx", "JAX", "Ratio", "A call from Python adds")
    print_table((*header, "Of a plain step"), map(_row, names or CASES))
