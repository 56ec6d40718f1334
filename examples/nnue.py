"""A chess evaluator in the NNUE style: both sides see the board through one shared sparse layer.

A position is two lists of up to 32 features, one from the view of the side to move and one from
its opponent's. The boards here are random scatterings of pieces, scored by material and by how far
the pieces have advanced; a real engine would train on its own games.
"""

import numpy as np
from numpy.typing import NDArray

import minidx as mx

# Pawn, knight, bishop, rook, queen and king: their values in pawns, and how many a side has.
VALUES = np.array([1, 3, 3, 5, 9, 0])
KINDS = np.tile(np.repeat(range(6), [8, 2, 2, 2, 1, 1]), 2)
IS_THEIRS = np.repeat([0, 1], 16)


def positions(count: int, seed: int) -> tuple[NDArray[np.integer], NDArray[np.floating]]:
    """Features `(count, 2, 32)`, padded with -1, and the chance that the side to move wins."""
    rng = np.random.default_rng(seed)
    squares = rng.permuted(np.tile(np.arange(64), (count, 1)), axis=1)[:, :32]
    on_board = (rng.random((count, 32)) < 0.7) | (KINDS == 5)

    # The opponent sees the colours swapped and the ranks mirrored.
    ours = 384 * IS_THEIRS + 64 * KINDS + squares
    theirs = 384 * (1 - IS_THEIRS) + 64 * KINDS + (squares ^ 56)
    features = np.where(on_board[:, None], np.stack([ours, theirs], 1), -1)

    ranks = np.where(IS_THEIRS, squares ^ 56, squares) // 8
    lead = np.sum(on_board * (1 - 2 * IS_THEIRS) * (VALUES[KINDS] + 0.1 * ranks), 1)
    return features, 1 / (1 + np.exp(-lead / 8))


net = (
    mx.Input(2, 32)
    >> mx.SparseLinear(768, 32, 32)
    >> mx.SCReLU()
    >> mx.Flatten()
    >> mx.Linear(64, 1)
    >> mx.Sigmoid()
)
model = net.build(seed=0)
print(model.summary())

trainer = mx.Trainer(model, mx.MSE(), mx.AdamW(mx.CosineDecay(1e-2, 1e-4, 800)))
trainer.fit(*positions(20_480, seed=0), epochs=10, batch_size=256, progress=True)

features, chances = positions(2000, seed=1)
print(f"held-out R2: {mx.metrics.r2(model(features), chances):.3f}")
