"""Advice names what its reader can do: a flag, an argument, or a change to the data frame."""

import contextlib

import pandas as pd
import pytest

import minidx as mx
from minidx import tables
from minidx.cli import main
from minidx.sklearn import TableRegressor

NUMBERS = [k * 7 % 30 + 0.5 for k in range(30)]
OPTIONS = {"small": True, "epochs": 1, "backend": "numpy"}

# A column's cells, and the advice for the command, for `suggest` and for an estimator.
CASES = [
    ([*NUMBERS[1:], "lost"], "use --missing", "use TableFormat(missing=...)", "use NaN"),
    (
        [*NUMBERS[1:], "lost"],
        "--category or --ignore for 'c'",
        "categories= or ignore= for 'c'",
        "the dtype category or DataFrame.drop for 'c'",
    ),
    (
        ["01/02/2024", "03/04/2024"] * 15,
        "use --date-order dmy or --date-order mdy",
        'use TableFormat(date_order="dmy") or TableFormat(date_order="mdy")',
        "use a datetime dtype\n",
    ),
    (
        [f"{k},234" for k in range(1, 31)],
        "use --decimal . if numbers are written as 1,234.5, or use --decimal , if",
        'use TableFormat(decimal=".") if',
        "use a numeric dtype if",
    ),
    (["NA", "EU", "US"] * 10, "--not-missing", "TableFormat(missing=...)", "another spelling"),
]


@pytest.mark.parametrize(("cells", "flag", "argument", "change"), CASES)
def test_advice_suits_the_caller(cells, flag, argument, change, tmp_path, capsys, recwarn):
    frame = pd.DataFrame({"x": [1, 2, 5] * 10, "c": cells, "y": [k * 11 % 30 for k in range(30)]})
    frame.to_csv(path := tmp_path / "t.csv", index=False)

    def said(call):
        with contextlib.suppress(SystemExit):
            try:
                call()
            except mx.DataError as error:
                print(error)
        return "".join([*capsys.readouterr(), *(f"{w.message}\n" for w in recwarn)])

    assert flag in said(lambda: main(["init", str(path), "--target", "y", "-o", f"{path}.json"]))
    text = said(lambda: tables.suggest(frame, "y", numbers=["y"]))
    assert argument in text and "--" not in text
    text = said(lambda: TableRegressor(verbose=True, **OPTIONS).fit(frame[["x", "c"]], frame.y))
    assert change in text and "--" not in text and "TableFormat" not in text


@pytest.mark.parametrize(
    ("content", "flag"),
    [
        ("x,y\n1,1\n".encode("utf-16-be"), "--encoding utf-16"),
        (b"x:y\n1:1\n", "--separator"),
        (
            b"x,y\n" + b"1,0\n2,1\n" * 9 + b"3,-\n",
            "--missing if it is a missing value, or --category",
        ),
    ],
)
def test_the_command_names_its_flags(content, flag, tmp_path, capsys):
    (path := tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(SystemExit):
        main(["init", str(path), "--target", "y", "-o", f"{path}.json"])
    assert flag in capsys.readouterr().err


@pytest.mark.filterwarnings("error")
def test_an_estimator_does_not_warn_because_of_words_in_the_data():
    frame = pd.DataFrame({"left out": ["kept", "left out"] * 15, "same": 1, "void": None})
    TableRegressor(**OPTIONS).fit(frame, NUMBERS)


def test_an_estimator_warns_of_leakage():
    x = pd.DataFrame({"leak": [k / 7 for k in range(90)], "other": NUMBERS * 3})
    with pytest.warns(UserWarning, match="^'leak' alone gives .* target leakage"):
        TableRegressor(**OPTIONS).fit(x, 2 * x.leak)
