"""Data-parallel training on Dask workers, with the same result as training in one process.

    python examples/data_parallel.py
    python examples/data_parallel.py tcp://127.0.0.1:8786

Needs the "sklearn" extra, for the digits, and `dask[distributed]`.
"""

import argparse
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

import numpy as np
from distributed import Client, Future, LocalCluster
from numpy.typing import NDArray
from sklearn.datasets import load_digits

import minidx as mx

G = TypeVar("G", bound=mx.Gradients)

NET = mx.Linear(64, 32) >> mx.Tanh() >> mx.Linear(32, 10)
STEPS, SHARDS = 40, 4


class Shard(NamedTuple):
    x: NDArray[Any]
    y: NDArray[Any]


def shard_sums(model: mx.Model[Any, Any, G], loss: mx.Loss, shard: Shard) -> tuple[int, float, G]:
    """Runs on a worker. Returns sums rather than means, because shards differ in size."""
    rows = len(shard.x)
    mean, grads = model.loss_and_grads(shard.x, shard.y, loss)
    grads.scale(rows)
    return rows, rows * mean, grads


def step(client: Client, trainer: mx.Trainer[Any, Any, G], shards: list[Future[Shard]]) -> float:
    """Make one update from all the shards. Only weights and gradients cross the network."""
    model = trainer.model
    tasks = [client.submit(shard_sums, model, trainer.loss, shard, pure=False) for shard in shards]
    rows, loss, grads = 0, 0.0, model.params.zeros_like()
    for shard_rows, shard_loss, shard_grads in client.gather(tasks):
        rows, loss = rows + shard_rows, loss + shard_loss
        grads.add(shard_grads)
    grads.scale(1 / rows)
    trainer.apply(grads, loss / rows)
    return loss / rows


def main() -> None:
    parser = argparse.ArgumentParser(description="Train one net on shards of the digits.")
    parser.add_argument("address", nargs="?", help="a Dask scheduler (default: two local workers)")
    address = parser.parse_args().address

    x, y = load_digits(return_X_y=True)
    x = x / 16
    parts = [Shard(x[rows], y[rows]) for rows in np.array_split(np.arange(len(x)), SHARDS)]
    # Use float64, so that the order of summation barely affects the comparison at the end.
    spread, alone = (
        mx.Trainer(NET.build(seed=0, dtype="float64"), mx.CrossEntropy(), mx.Adam(0.03))
        for _ in range(2)
    )

    with ExitStack() as stack:
        cluster = address or stack.enter_context(
            LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None)
        )
        client = stack.enter_context(Client(cluster))
        shards = client.scatter(parts, hash=False)
        losses = [step(client, spread, shards) for _ in range(STEPS)]

    for _ in range(STEPS):
        alone.step(x, y)
    difference = (spread.model.params - alone.model.params).norm() / alone.model.params.norm()
    print(f"loss: {losses[0]:.4f} at first, {losses[-1]:.4f} at last")
    print(f"training accuracy: {np.mean(spread.model(x).argmax(-1) == y):.4f}")
    print(f"relative difference from one process: {difference:.1e}")


if __name__ == "__main__":
    main()
