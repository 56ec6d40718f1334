import numpy as np
import pandas as pd
import pytest

import minidx as mx
from minidx import tables
from minidx.serialization import limits
from minidx.tables import Column
from minidx.tables.recipe import recipe
from tests.tables.samples import write

ROWS = 60
RNG = np.random.default_rng(0)
MEASURED = RNG.uniform(0, 100, ROWS).round(2).tolist()


def cycle(*values):
    return [values[k % len(values)] for k in range(ROWS)]


@pytest.fixture
def suggest(tmp_path):
    def suggest(columns, target="y", **options):
        path = write(tmp_path / "t.csv", {"x": MEASURED, "y": cycle("a", "b"), **columns})
        messages = []
        return tables.suggest(path, target, report=messages.append, **options), "\n".join(messages)

    return suggest


@pytest.mark.parametrize(
    ("name", "cells", "kind", "size"),
    [
        ("c", MEASURED, "number", 1),
        ("c", ["NA", "?", "", "-", *MEASURED[4:]], "number", 1),
        ("c", cycle(0, 1), "number", 1),
        ("year", range(1960, 1960 + ROWS), "number", 1),
        ("acid", range(0, 3 * ROWS, 3), "number", 1),
        ("c", cycle("red", "green", "", "NA"), "category", 2),
        ("c", cycle("None", "mild"), "category", 2),
        ("c", cycle("male", "Male", " male ", "FEMALE", "female"), "category", 2),
        ("c", cycle("oak", "oak.", "\uff4f\uff41\uff4b", "ash"), "category", 2),
        ("c", cycle("AA", "Aa", "aa"), "category", 3),
        ("c", cycle("2", "4", "more"), "category", 3),
        ("c", cycle("36 months", "60 months"), "category", 2),
        ("zip", cycle("01234", "90210", "10001"), "category", 3),
        ("store_id", cycle(7, 19, 23), "category", 3),
        ("c", [f"${x}" for x in MEASURED], "number", 1),
        ("c", [f"{x}%" for x in MEASURED], "number", 1),
        ("c", [f"{1000 * (x + 1):,.1f}" for x in MEASURED], "number", 1),
        ("c", [""] * 10 + MEASURED[10:], "number", 2),
        ("when", cycle("2024-01-31", "2024-02-01"), "date", 4),
        ("when", cycle("31.01.2024", "01.02.2024", ""), "date", 5),
        ("when", cycle(20240131, 20240201), "date", 4),
        ("when", cycle("2024-01-31 08:00", "2024-02-01 09:30"), "datetime", 5),
        ("when", cycle("08:00", "9:30"), "time", 1),
        ("order date", cycle(45328, 45296, 45300), "date", 4),
        ("salary", cycle(45328, 45296, 45300), "number", 1),
    ],
)
def test_the_kind_of_a_column(suggest, name, cells, kind, size):
    config, said = suggest({name: cells})
    assert (config.columns[1].kind, config.columns[1].size) == (kind, size)
    assert f"{name!r}: " + (f"{size} categories" if kind == "category" else f"a {kind}") in said


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("n", RNG.permutation(ROWS) + 1, "numbers the rows"),
        ("PassengerId", range(100, 100 + 7 * ROWS, 7), "an identifier"),
        ("code", [f"P-{k:03}" for k in range(ROWS)], "an identifier"),
        ("note", [f"seen on day {k}, late" for k in range(ROWS)], "free text"),
        ("n", np.sort(RNG.choice(300, ROWS, replace=False)), "numbers the rows"),
        ("n", RNG.choice(75, ROWS, replace=False), "numbers the rows"),
        ("RowNumber", range(8000, 8000 + ROWS), "an identifier"),
        (
            "when",
            cycle("01/02/2024", "03/04/2024"),
            'date_order="dmy") or TableFormat(date_order="mdy")',
        ),
        ("same", cycle(1, 1.0), "same value"),
        ("void", cycle("", "NA"), "empty"),
    ],
)
def test_a_useless_column_is_left_out_with_the_reason(suggest, name, cells, reason):
    config, said = suggest({name: cells})
    assert config.columns == (Column("x", "number"),)
    assert reason in said.partition(f"{name!r}: left out: ")[2]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*MEASURED[:-1], "broken"], "row 60, column 'c': 'broken' is not a number.*missing="),
        ([*cycle(0, 1)[:-1], "x"], "row 60, column 'c': 'x' is not a number.*categories="),
        (["unknown"] * 40 + MEASURED[40:], "'unknown' is not a number"),
        (cycle(*range(14), *(f"w{k}" for k in range(13))), "'w0' is not a number"),
        ([f"<{x}" for x in MEASURED], "unit or sign"),
        ([f"{x} kg" for x in MEASURED], "unit or sign"),
    ],
)
@pytest.mark.parametrize("target", ["y", "c"])
def test_words_do_not_turn_numbers_into_categories(suggest, cells, message, target):
    with pytest.raises(mx.DataError, match=message):
        suggest({"c": cells}, target)


@pytest.mark.parametrize(
    ("cells", "task", "loss"),
    [
        (cycle("a", "b", "c"), "classification", mx.CrossEntropy()),
        (cycle(*range(10)), "classification", mx.CrossEntropy()),
        (cycle(*range(26)), "regression", mx.MSE()),
        (MEASURED, "regression", mx.MSE()),
    ],
)
def test_the_task_follows_from_the_target(suggest, cells, task, loss):
    config, said = suggest({"y": cells}, " Y ")
    assert f"{task} of 'y'" in said
    assert type(config.loss) is type(loss)


@pytest.mark.parametrize("word", ["-", ".", "None", "<NA>"])
def test_a_word_for_no_number_does_not_become_a_label_unasked(suggest, word):
    columns = {"y": [word, *cycle(0, 1)[1:]]}
    with pytest.raises(mx.DataError, match=r"missing=.*categories="):
        suggest(columns)
    assert suggest(columns, format=tables.TableFormat(missing=(word,)))[0].target.size == 2
    assert suggest(columns, categories=["y"])[0].target.size == 3


def test_columns_that_differ_in_case_are_both_used(suggest):
    config, _ = suggest({"X": MEASURED[::-1], "Y": MEASURED}, "Y")
    assert [column.name for column in (*config.columns, config.target)] == ["x", "y", "X", "Y"]


def test_a_category_spelt_as_an_empty_cell_is_pointed_out(suggest):
    columns = {"region": cycle("NA", "EU", "APAC"), "c": ["NA", *MEASURED[1:]]}
    assert "20 cells with 'NA' read as empty (use TableFormat(missing=" in suggest(columns)[1]
    config, _ = suggest(columns, format=tables.TableFormat(missing=()))
    assert config.columns[1:] == (Column("region", "category", 3), Column("c", "number"))


def test_the_effort_adapts_to_the_rows():
    columns, target = (Column("x", "number"),), Column("y", "number")
    few, many = (
        recipe(columns, target, n, tables.TableFormat(), small=False) for n in (500, 10**6)
    )
    assert (few.epochs, few.batch_size, many.epochs, many.batch_size) == (240, 32, 8, 1024)


def test_the_users_choice_overrides(suggest):
    columns = {"y": cycle(3, 4, 5), "id": range(ROWS), "c": cycle(1, 2, "3+"), "d": MEASURED}
    config, _ = suggest(columns, numbers=["Y", "id"], categories=["c"], ignore=["x", "d"])
    assert config.target == Column("y", "number", low=0)
    assert config.columns == (Column("id", "number"), Column("c", "category", 3))


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"target": "yy"}, "no column 'yy'; did you mean 'y'"),
        ({}, {"ignore": ["z"]}, "no column 'z'"),
        ({}, {"ignore": "x"}, "a list of strings"),
        ({}, {"ignore": ["y"]}, "can't be ignored"),
        ({}, {"ignore": ["x"]}, "no column to learn"),
        ({}, {"ignore": ["x"], "numbers": ["x"]}, "for number and for ignore"),
        ({"y": cycle("a")}, {}, "can't be the target: every row has the same value"),
        ({"x": [], "y": []}, {}, "no rows"),
        ({"x ": MEASURED}, {}, "2 columns named"),
    ],
)
def test_refusals(suggest, columns, options, message):
    with pytest.raises(mx.MinidxError, match=message):
        suggest(columns, **options)


def test_the_limit_on_categories(suggest):
    many = [f"k{k}" for k in range(limits.CATEGORIES + 1)] * 2
    columns = {"x": [0.5, 1.5] * (len(many) // 2), "y": ["a", "b"] * (len(many) // 2), "c": many}
    assert "'c': left out: it has more than the limit of 10,000" in suggest(columns)[1]
    for options in ({"categories": ["c"]}, {"target": "c"}):
        with pytest.raises(mx.DataError, match="limit of 10,000 categories"):
            suggest(columns, **options)


def test_a_data_frames_categories_are_categories():
    frame = pd.DataFrame({"c": pd.Categorical(cycle(1, 2, 3)), "y": MEASURED})
    assert tables.suggest(frame, "y", report=print).columns == (Column("c", "category", 3),)
    with pytest.raises(mx.DataError, match="list of one or more dicts, not this ndarray"):
        tables.suggest(frame.to_numpy(), "y")
