"""`suggest`, `train` and `predict` with their defaults, against boosted trees with theirs."""

import math
import time
from pathlib import Path

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor

from benchmarks.timing import print_table
from minidx import tables

SPLITS = 3
TARGETS = {
    "penguins": "species",
    "winequality-red": "quality",
    "german_credit": "default",
    "bank_marketing": "y",
    "spambase": "type",
    "vehicle": "Class",
    "concrete": "strength",
    "abalone": "rings",
    "airfoil": "sound",
    "power_plant": "PE",
    "bike_hour": "cnt",
}
QUIET = {"report": lambda remark: None}


def _for_trees(frame, config):
    """The same columns as ours. A date is its count of days."""

    def column(spec):
        cells = frame[spec.name]
        if spec.kind == "category":
            return cells.fillna("").astype(str).astype("category")
        return cells if spec.kind == "number" else pd.to_datetime(cells, format="mixed").astype(int)

    return pd.DataFrame({f"x{k}": column(spec) for k, spec in enumerate(config.columns)})


def _errors(truth, values, labels, shares):
    """The share of wrong labels and the log loss, or the RMSE over the standard deviation."""
    if labels is None:
        return {"error": np.sqrt(np.mean((values - truth) ** 2)) / truth.std()}
    truth, values, labels = (np.asarray(a).astype(str).ravel() for a in (truth, values, labels))
    right = (shares * (truth[:, None] == labels)).sum(1)
    return {"error": np.mean(values != truth), "log loss": -np.log(right.clip(1e-7)).mean()}


def _shuffled(frame):
    for seed in range(SPLITS):
        order = np.random.default_rng(seed).permutation(len(frame))
        yield frame.iloc[order[len(frame) // 5 :]], frame.iloc[order[: len(frame) // 5]]


def _futures(frame):
    """Windows of 4,500 rows, each with the 1,500 after it."""
    for start in range(0, len(frame) - 5999, 5000):
        yield frame[start : start + 4500], frame[start + 4500 : start + 6000]


def _patients(seed, count):
    """Six visits each. A patient's traits, and a level that no column shows, stay the same."""
    rng = np.random.default_rng(seed)
    traits, level = rng.normal(size=(count, 6)), rng.normal(size=count)
    frame = pd.DataFrame(traits.repeat(6, 0) + rng.normal(0, 0.05, (6 * count, 6)))
    frame = frame.round(3).add_prefix("trait")
    frame["patient"] = [f"P{seed}-{k:04}" for k in np.arange(count).repeat(6)]
    outcome = 0.7 * traits[:, 0] + 0.5 * np.sin(2 * traits[:, 1]) + level
    return frame.assign(outcome=outcome.repeat(6) + rng.normal(0, 0.1, 6 * count))


def _cases(folder):
    """By name: the target, and a function that gives pairs of training and test rows."""

    def read(name):
        return pd.read_csv(Path(folder, f"{name}.csv"), sep=None, engine="python")

    cases = {n: (target, lambda n=n: _shuffled(read(n))) for n, target in TARGETS.items()}
    groups = [(_patients(seed, 200), _patients(seed + SPLITS, 1000)) for seed in range(SPLITS)]
    return cases | {
        "bike_future": ("cnt", lambda: _futures(read("bike_hour"))),
        "new_patients": ("outcome", lambda: groups),
    }


def _split(known, test, target):
    frame = pd.concat([known, test], ignore_index=True)
    is_test = np.arange(len(frame)) >= len(known)
    truth, began = test[target].to_numpy(), time.process_time()
    config = tables.suggest(known, target, **QUIET)
    result = tables.train(config, known, progress=False, **QUIET)
    has_labels = config.target.kind == "category"
    found = tables.predict(result.model, test, interval=None if has_labels else 0.9, **QUIET)
    ours = _errors(truth, found.values, found.labels, found.probabilities)
    ours["seconds"] = time.process_time() - began
    name = "accuracy" if has_labels else "R2"
    ours["flattery"] = result.scores[name] - (1 - ours["error"] ** (1 if has_labels else 2))
    if not has_labels:
        ours["coverage"] = np.mean((found.low <= truth) & (truth <= found.high))

    x, rivals = _for_trees(frame, config), {"minidx": ours}
    text = [name for name in x if x[name].dtype == "category"]
    options = {"verbose": 0, "thread_count": 1, "allow_writing_files": False, "cat_features": text}
    for name, peer in {
        "CatBoost": (CatBoostClassifier if has_labels else CatBoostRegressor)(**options),
        "LightGBM": (LGBMClassifier if has_labels else LGBMRegressor)(n_jobs=1, verbose=-1),
    }.items():
        began = time.process_time()
        values = peer.fit(x[~is_test], frame[target][~is_test]).predict(x[is_test])
        shares = (peer.classes_, peer.predict_proba(x[is_test])) if has_labels else (None, None)
        rivals[name] = _errors(truth, values, *shares) | {"seconds": time.process_time() - began}
    return rivals


def main(folder, names):
    """`folder` has a CSV file for each name in `TARGETS`."""
    ratios = {measure: [] for measure in ("error", "log loss", "seconds")}
    ours, cases = {"flattery": [], "coverage": []}, _cases(folder)

    def row(name):
        target, pairs = cases[name]
        splits = [_split(known, test, target) for known, test in pairs()]
        mean = {rival: pd.DataFrame([s[rival] for s in splits]).mean() for rival in splits[0]}
        ratio = mean["minidx"] / mean["CatBoost"]
        for found, values in ((ratio, ratios), (mean["minidx"], ours)):
            for measure in values.keys() & set(found.dropna().index):
                values[measure].append(found[measure])
        errors = (f"{mean[rival]['error']:.4f}" for rival in mean)
        shares = (f"{ratio.get(measure, math.nan):.2f}" for measure in ratios)
        own = (
            f"{100 * mean['minidx']['flattery']:+.1f}",
            f"{mean['minidx'].get('coverage', math.nan):.1%}",
        )
        return name, *errors, *(cell if "nan" not in cell else "" for cell in (*shares, *own))

    header = (
        "Table",
        "minidx",
        "CatBoost",
        "LightGBM",
        "Error ratio",
        "Log loss ratio",
        "CPU ratio",
    )
    print_table((*header, "Reported minus test", "Coverage"), map(row, names or cases))
    for measure, values in ratios.items():
        print(f"geometric mean of the {measure} ratios: {np.exp(np.log(values or [1]).mean()):.3f}")
    for measure, values in ours.items():
        print(f"mean {measure}: {np.mean(values or [math.nan]):.2%}")
