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


def _split(frame, target, seed):
    is_test = np.random.default_rng(seed).permutation(len(frame)).argsort() < len(frame) // 5
    truth, began = frame[target][is_test].to_numpy(), time.process_time()
    config = tables.suggest(frame[~is_test], target, **QUIET)
    result = tables.train(config, frame[~is_test], progress=False, **QUIET)
    has_labels = config.target.kind == "category"
    found = tables.predict(
        result.model, frame[is_test], interval=None if has_labels else 0.9, **QUIET
    )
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
    ours = {"flattery": [], "coverage": []}

    def row(name):
        frame = pd.read_csv(Path(folder, f"{name}.csv"), sep=None, engine="python")
        splits = [_split(frame, TARGETS[name], seed) for seed in range(SPLITS)]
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
    print_table((*header, "Reported minus test", "Coverage"), map(row, names or TARGETS))
    for measure, values in ratios.items():
        print(f"geometric mean of the {measure} ratios: {np.exp(np.log(values or [1]).mean()):.3f}")
    for measure, values in ours.items():
        print(f"mean {measure}: {np.mean(values or [math.nan]):.2%}")
