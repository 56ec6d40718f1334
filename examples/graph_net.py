"""A graph net finds each node's distance from a marked node, in graphs of different sizes.

Every graph is padded to one size. A padding edge is -1, and so is a padding node's label.
"""

import numpy as np

import minidx as mx

NODES, EDGES, FARTHEST, PADDING = 24, 64, 4, -1


def graphs(count: int, seed: int) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """Random trees with a few more edges. Node 0 is marked, and distances stop at `FARTHEST`."""
    rng, marks = np.random.default_rng(seed), np.zeros((count, NODES, 1))
    edges, labels = np.full((count, 2, EDGES), PADDING), np.full((count, NODES), PADDING)
    marks[:, 0] = 1
    for k, size in enumerate(rng.integers(8, NODES + 1, count)):
        later = np.arange(1, size)
        pairs = np.hstack([[later, rng.integers(0, later)], rng.integers(0, size, (2, 3))])
        edges[k, :, : 2 * pairs.shape[1]] = sources, targets = np.hstack([pairs, pairs[::-1]])
        distances = np.where(np.arange(size), FARTHEST, 0)
        for _ in range(FARTHEST):
            np.minimum.at(distances, targets, distances[sources] + 1)
        labels[k, :size] = distances
    return (marks, edges), labels


def main() -> None:
    relu = mx.Parallel(mx.ReLU(), mx.Identity())
    net = (
        mx.Input((NODES, 1), (2, EDGES))
        >> mx.SAGEConv(1, 16)
        >> relu
        >> mx.SAGEConv(16, 16)
        >> relu
        >> mx.SAGEConv(16, 16)
        >> mx.Pick(0)
        >> mx.ReLU()
        >> mx.Linear(16, FARTHEST + 1)
        >> mx.Transpose()
    )
    model = net.build(seed=0)
    trainer = mx.Trainer(model, mx.CrossEntropy(ignore_index=PADDING), mx.Adam(0.01))
    trainer.fit(*graphs(1000, 0), epochs=30, progress=False)

    x, labels = graphs(500, 1)
    is_right = (model(x).argmax(1) == labels)[labels != PADDING]
    print(f"distances right in new graphs: {100 * is_right.mean():.1f}%")


if __name__ == "__main__":
    main()
