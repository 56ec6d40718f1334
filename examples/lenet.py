"""Train LeNet on MNIST. Without a folder, train a smaller net on scikit-learn's 8x8 digits."""

import argparse
import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import minidx as mx
from minidx.data import read_idx

Images = tuple[NDArray[np.floating], NDArray[np.integer]]

BATCH_SIZE = 100

LENET = (
    mx.Input(1, 28, 28)
    >> mx.Conv2d(1, 6, 5)
    >> mx.ReLU()
    >> mx.MaxPool2d(2)
    >> mx.Conv2d(6, 16, 5)
    >> mx.ReLU()
    >> mx.MaxPool2d(2)
    >> mx.Flatten()
    >> mx.Linear(256, 128)
    >> mx.ReLU()
    >> mx.Linear(128, 84)
    >> mx.ReLU()
    >> mx.Linear(84, 10)
)

SMALL = (
    mx.Input(1, 8, 8)
    >> mx.Conv2d(1, 16, 3, padding=1)
    >> mx.ReLU()
    >> mx.MaxPool2d(2)
    >> mx.Flatten()
    >> mx.Linear(256, 10)
)


def mnist(folder: Path, part: str) -> Images:
    """Read images and labels from plain or gzipped files. `part` is "train" or "t10k"."""
    arrays = []
    for name in (f"{part}-images", f"{part}-labels"):
        files = sorted(path for path in folder.glob(f"{name}*") if path.is_file())
        if not files:
            raise SystemExit(f"{folder} has no file named {name}*")
        arrays.append(read_idx(files[0]))
    images, labels = arrays
    return images[:, None] / np.float32(255), labels


def bundled_digits() -> tuple[Images, Images]:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    pixels, labels = load_digits(return_X_y=True)
    images = pixels.reshape(-1, 1, 8, 8) / 16
    x, x_test, y, y_test = train_test_split(images, labels, random_state=0, stratify=labels)
    return (x, y), (x_test, y_test)


def run(net: mx.AnyLayer, train: Images, test: Images, lr: float, epochs: int) -> None:
    model = net.build(seed=0)
    print(model.summary())
    # Without decay, the last few batches would shift the accuracy by a few tenths of a percent.
    rate = mx.CosineDecay(lr, 0, steps=epochs * math.ceil(len(train[0]) / BATCH_SIZE))
    trainer = mx.Trainer(model, mx.CrossEntropy(), mx.Adam(rate))
    trainer.fit(*train, epochs=epochs, batch_size=BATCH_SIZE, progress=True)
    outputs, labels = model(test[0]), test[1]
    print(mx.metrics.confusion_matrix(outputs, labels))
    print(f"test accuracy: {mx.metrics.accuracy(outputs, labels):.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="a folder with MNIST's four IDX files")
    if folder := parser.parse_args().folder:
        run(LENET, mnist(folder, "train"), mnist(folder, "t10k"), lr=3e-3, epochs=5)
    else:
        run(SMALL, *bundled_digits(), lr=3e-2, epochs=20)
