"""A tiny transformer learns to sort eight digits."""

import numpy as np

import minidx as mx

LENGTH, WIDTH = 8, 32
rng = np.random.default_rng(0)

encoder = mx.TransformerEncoderLayer(WIDTH, 4, 64, dropout=0.0)
net = mx.Sequential(
    mx.Input(LENGTH),
    mx.Embedding(10, WIDTH),
    mx.PositionalEncoding(WIDTH),
    encoder,
    encoder,
    mx.Linear(WIDTH, 10),
    mx.Transpose(),  # CrossEntropy expects the class axis first
)
model = net.build(seed=0)

digits, fresh = (rng.integers(10, size=(count, LENGTH)) for count in (64_000, 1000))
optimizer = mx.Adam(mx.CosineDecay(0.01, 0.0, steps=2000), soft_start=50)
mx.Trainer(model, mx.CrossEntropy(), optimizer).fit(digits, np.sort(digits), batch_size=32)

answers = model(fresh).argmax(1)
print(f"{fresh[0]} becomes {answers[0]}")
print(f"sorted without a mistake: {np.all(answers == np.sort(fresh), 1).mean():.1%} of fresh lists")
