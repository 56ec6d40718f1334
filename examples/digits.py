"""Train a small net on scikit-learn's handwritten digits, save it, load it and predict.

Usage: python examples/digits.py [FILE]
"""

import sys

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import minidx as mx

path = sys.argv[1] if len(sys.argv) > 1 else "digits.safetensors"

pixels, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(pixels / 16, labels, random_state=0, stratify=labels)

# If the sizes of two neighboring layers don't match, mypy rejects this line.
net = mx.Linear(64, 128) >> mx.ReLU() >> mx.Dropout(0.2) >> mx.Linear(128, 10)
model = net.build(seed=0)
print(model.summary())

trainer = mx.Trainer(model, mx.CrossEntropy(), mx.Adam(3e-3))
history = trainer.fit(x, y, epochs=60, batch_size=32, progress=True)
print(f"{trainer.steps} steps on the {model.backend} back end; final loss {history.loss[-1]:.4f}")

model.save(path)
loaded = mx.load(path, like=net)
print(f"saved to {path}")
print(f"held-out accuracy: {mx.metrics.accuracy(loaded(x_test), y_test):.1%}")
print("predicted:", loaded(x_test[:10]).argmax(-1))
print("actual:   ", y_test[:10])
