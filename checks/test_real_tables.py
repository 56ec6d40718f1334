"""`init`'s config, untouched, on real tables of which a fifth is held out."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, r2_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from minidx.cli import main

DATA = Path(__file__).parents[2] / "shared" / "data"
SPLITS = 5

pytestmark = [
    pytest.mark.skipif(not DATA.is_dir(), reason="needs ../shared"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]


@pytest.fixture
def splits(tmp_path, monkeypatch, capsys):
    """For each split: the training rows, the test rows, and the commands' predictions."""
    monkeypatch.chdir(tmp_path)

    def run(command):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(command.split())
        return capsys.readouterr().out

    def splits(name, target, options=""):
        header, *lines = (DATA / name).read_text().splitlines()
        for seed in range(SPLITS):
            order, cut = np.random.default_rng(seed).permutation(len(lines)), len(lines) // 5
            for path, rows in (("train.csv", order[cut:]), ("test.csv", order[:cut])):
                Path(path).write_text("\n".join([header, *(lines[k] for k in rows)]))
            run(f"init train.csv --target {target} -o run.json {options}")
            run("train run.json --data train.csv -o model")
            _, *found = csv.reader(io.StringIO(run("predict model test.csv")))
            tables = (
                pd.read_csv(path, sep="[,;]", engine="python") for path in ("train.csv", "test.csv")
            )
            yield *(t.rename(columns=lambda n: n.strip('"')) for t in tables), [r[0] for r in found]

    return splits


def test_penguins(splits):
    scores = [accuracy_score(test.species, y) for _, test, y in splits("penguins.csv", "species")]
    print(f"accuracy {np.mean(scores):.4f}")
    assert np.mean(scores) >= 0.97


def test_concrete(splits):
    found = splits("concrete.csv", "strength")
    scores = [r2_score(test.strength, np.array(y, float)) for _, test, y in found]
    print(f"R2 {np.mean(scores):.4f}")
    assert np.mean(scores) >= 0.85


@pytest.mark.parametrize(
    ("options", "peer", "score"),
    [("", MLPClassifier, accuracy_score), ("--number quality", MLPRegressor, r2_score)],
)
def test_red_wine_against_scikit_learn(splits, options, peer, score):
    scores = []
    for train, test, y in splits("winequality-red.csv", "quality", options):
        known, truth = train.pop("quality"), test.pop("quality")
        fitted = make_pipeline(StandardScaler(), peer(random_state=0)).fit(train, known)
        scores.append((score(truth, np.array(y, float)), score(truth, fitted.predict(test))))
    ours, theirs = np.mean(scores, 0)
    print(f"{score.__name__} {ours:.4f}, scikit-learn {theirs:.4f}")
    assert ours >= theirs
