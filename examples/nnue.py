"""Train a chess NNUE, (768 → N) x 2 → 1 with output buckets, and write `quantised.bin`.

    python examples/nnue.py [POSITIONS]

POSITIONS is a file with lines of `FEN | score | result`, the text format of the trainer bullet. The
score is in centipawns and the result is 1, 0.5 or 0, both from White's point of view. Without the
file, the script plays random games and scores their positions by material.

At the end, `nnue.c` evaluates some games with the exported integers. That needs a C compiler, `cc`.
"""

import itertools
import math
import random
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import minidx as mx
from minidx import ops

HIDDEN, BUCKETS = 64, 8
QA, QB, CENTIPAWNS = 255, 64, 400
RESULT_SHARE = 0.25
EPOCHS, BATCH_SIZE, CHUNK = 12, 256, 1 << 16

PIECES = "PNBRQKpnbrqk"
VALUES = dict(
    zip(PIECES, [100, 300, 300, 500, 900, 0, -100, -300, -300, -500, -900, 0], strict=True)
)
LINE = re.compile(r"(\S+) ([wb])[^|]*\|\s*([-+]?\d+)\s*\|\s*(1|1\.0|0\.5|0|0\.0)\s*")
EMPTY_SQUARES = str.maketrans({str(n): "." * n for n in range(1, 9)})
BOARD = re.compile(f"([.{PIECES}]{{8}}/){{7}}[.{PIECES}]{{8}}")

Position = tuple[str, bool]
"""The squares from a1 to h8, with "." for an empty one, and whether Black is to move."""


def inputs(positions: Sequence[Position]) -> tuple[np.ndarray, np.ndarray]:
    """Each position's features (side to move first, padded with -1) and its output bucket."""
    boards, is_black = zip(*positions, strict=True)
    letters = np.frombuffer("".join(boards).encode(), np.uint8).reshape(-1, 64)
    pieces = np.array([PIECES.find(chr(code)) for code in range(128)])[letters]
    squares = np.argsort(pieces < 0, stable=True)[:, :32]
    pieces = np.take_along_axis(pieces, squares, 1)
    # Black sees the colours swapped and the ranks mirrored.
    views = np.stack([64 * pieces + squares, 64 * ((pieces + 6) % 12) + (squares ^ 56)], 1)
    views = np.where(np.array(is_black)[:, None, None], views[:, ::-1], views)
    return np.where(pieces[:, None] < 0, -1, views), ((pieces >= 0).sum(1) - 2) // (32 // BUCKETS)


def read(path: Path) -> Iterator[tuple[Position, float]]:
    """Yield each position with the probability that the side to move wins."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            found = LINE.fullmatch(line.strip())
            if not found or not BOARD.fullmatch(ranks := found[1].translate(EMPTY_SQUARES)):
                sys.exit(f"{path}, line {number}: this is not `FEN | score | result`: {line[:99]}")
            if not 32 <= ranks.count(".") <= 62:
                sys.exit(f"{path}, line {number}: a position has 2 to 32 pieces")
            by_score = 0.5 + 0.5 * math.tanh(int(found[3]) / CENTIPAWNS / 2)  # the sigmoid
            white = RESULT_SHARE * float(found[4]) + (1 - RESULT_SHARE) * by_score
            is_black = found[2] == "b"
            yield ("".join(ranks.split("/")[::-1]), is_black), 1 - white if is_black else white


def chunks(path: Path) -> Iterator[tuple[tuple[np.ndarray, np.ndarray], np.ndarray]]:
    rows = read(path)
    while chunk := list(itertools.islice(rows, CHUNK)):
        yield inputs([position for position, _ in chunk]), np.array([y for _, y in chunk])


def random_game(rng: random.Random) -> Iterator[tuple[int, int, Position]]:
    """Yield each move's two squares and the position after it.

    To keep this short, any piece may move to any square without a king or a piece of its own side.
    """
    board = list("RNBQKBNR" + "P" * 8 + "." * 32 + "p" * 8 + "rnbqkbnr")
    for is_black in [False, True] * 80:
        own = PIECES[6:] if is_black else PIECES[:6]
        start = rng.choice([k for k, piece in enumerate(board) if piece in own])
        end = rng.choice([k for k, piece in enumerate(board) if piece not in own + "Kk"])
        board[start], board[end] = ".", board[start]
        yield start, end, ("".join(board), not is_black)


def write_random_games(path: Path, count: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            for _, _, (board, is_black) in rng.sample([*random_game(rng)], 32):
                ranks = "/".join(board[k : k + 8] for k in range(56, -1, -8))
                fen = re.sub(r"\.+", lambda gap: str(len(gap[0])), ranks)
                score = sum(VALUES.get(piece, 0) for piece in board)
                result = 0.5 if abs(score) < 200 else float(score > 0)
                print(f"{fen} {'wb'[is_black]} - - 0 1 | {score} | {result}", file=file)


@mx.loss_function
def sigmoid_mse(output: mx.Tensor, chance: mx.Tensor) -> mx.Tensor:
    return (ops.sigmoid(output) - chance) ** 2


compiler = shutil.which("cc") or sys.exit("this example needs a C compiler on the path as `cc`")
path = Path(sys.argv[1] if len(sys.argv) > 1 else "positions.txt")
if len(sys.argv) == 1:
    write_random_games(path, 1000)
with path.open("rb") as lines:
    steps = EPOCHS * math.ceil(sum(1 for _ in lines) / BATCH_SIZE)

# Quantization-aware training: the net uses rounded weights, so the export costs no accuracy.
evaluator = mx.Sequential(
    mx.Input(2, 32),
    mx.FakeQuantize(mx.SparseLinear(768, HIDDEN, 32), QA),
    mx.SCReLU(),
    mx.Flatten(),
    mx.FakeQuantize(mx.Dense(2 * HIDDEN, BUCKETS), QB),
    mx.Bias(BUCKETS),
)
net = mx.Input((2, 32), ()) >> mx.Parallel(evaluator, mx.Identity()) >> mx.Select(BUCKETS)
model = net.build(seed=0)
optimizer = mx.AdamW(mx.CosineDecay(0.01, 1e-4, steps), weight_clip=1.98)
history = mx.Trainer(model, sigmoid_mse, optimizer).fit(
    lambda: chunks(path), epochs=EPOCHS, batch_size=BATCH_SIZE
)
print(f"loss: {history.loss[0]:.5f} in the first epoch, {history.loss[-1]:.5f} in the last")

scales = {"0.0.0.weight": QA, "0.0.0.bias": QA, "0.0.3.weight": QB, "0.0.4.bias": QA * QB}
mx.export_raw(model, "quantised.bin", scales, row_major=["0.0.3.weight"])

source = Path(__file__).with_suffix(".c")
subprocess.run([compiler, "-O2", f"-DHIDDEN={HIDDEN}", source, "-o", "nnue"], check=True)
in_c, positions = [], []
for seed in range(1, 11):
    game = [*random_game(random.Random(seed))]
    moves = "".join(f"{start} {end}\n" for start, end, _ in game)
    in_c += subprocess.check_output(["./nnue", "quantised.bin"], input=moves, text=True).split()
    positions += [position for _, _, position in game]

scores = CENTIPAWNS * model(inputs(positions))[:, 0]
material = [sum(VALUES.get(p, 0) for p in board) * (-1) ** black for board, black in positions]
print(f"correlation with material in fresh games: {np.corrcoef(scores, material)[0, 1]:.3f}")
print(f"C and the model differ by at most {abs(np.array(in_c, int) - scores).max():.1f} centipawns")
