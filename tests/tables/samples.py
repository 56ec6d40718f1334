"""Made-up tables whose targets follow from their columns."""

import csv
import dataclasses

import numpy as np

import minidx as mx
from minidx import tables


def fruit(count=120, seed=0):
    """Columns by name. `price` is a linear function, and `grade` a threshold, of the others."""
    rng = np.random.default_rng(seed)
    mass, farm = rng.uniform(1000, 3000, count).round(), rng.integers(0, 3, count)
    return {
        "mass": mass.tolist(),
        "farm": [("east", "north", "west")[k] for k in farm],
        "price": (5000.5 + mass / 2 + 300 * farm).tolist(),
        "grade": [
            "fine" if m + 500 * k > 2500 else "poor" for m, k in zip(mass, farm, strict=True)
        ],
    }


def write(path, columns):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def suggested(path, target, **changes):
    other = "price" if target == "grade" else "grade"
    config = tables.suggest(path, target, ignore=[other], report=lambda _: None)
    return dataclasses.replace(config, **{"epochs": 2, **changes})


def config_for(path, target, **changes):
    """The suggested columns, with one plain net that stops early, as a user might write it."""
    config = suggested(path, target)
    width, is_number = sum(column.size for column in config.columns), config.target.kind == "number"
    layers = [mx.Standardize(width), mx.Linear(width, 128), mx.ReLU(), mx.Dropout(0.1)]
    layers += [mx.Linear(128, 128), mx.ReLU(), mx.Linear(128, config.target.size)]
    plain = {
        "net": mx.Sequential(*layers, *[mx.Unstandardize(1)] * is_number),
        "loss": mx.MSE() if is_number else mx.CrossEntropy(),
        "optimizer": mx.AdamW(3e-3),
        "validation": 0.1,
        "early_stopping": 100,
        "plateau": 40,
        "monitor": "loss" if is_number else "accuracy",
        "members": 1,
        "split": "random",
    }
    return dataclasses.replace(config, **plain | changes)
