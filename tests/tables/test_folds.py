"""The printed scores and the intervals hold on the rows that the split names."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import minidx as mx
from minidx import tables
from minidx.sklearn import TableRegressor
from minidx.tables.training_data import read_examples


def trained(table, target="y", epochs=30, **options):
    config = tables.suggest(table, target, **options)
    return tables.train(dataclasses.replace(config, epochs=epochs), table)


def visits(count, seed, name="code", each=5):
    """Half of the variance is a level of each person's that no column shows."""
    rng = np.random.default_rng(seed)
    traits, rows = rng.normal(size=(count, 3)), np.arange(count).repeat(each)
    table = pd.DataFrame(traits[rows] + rng.normal(0, 0.02, (len(rows), 3))).add_prefix("x")
    table["y"] = (traits[:, 0] + rng.normal(size=count))[rows]
    return table.assign(**{name: [f"AB-{seed}{k:04}" for k in rows]})


def held(table, **options):
    config = tables.suggest(table, "y", **options)
    return config, read_examples(config, table, print).folds


def test_a_repeating_identifier_is_a_group():
    result = trained(visits(120, 0))
    new = tables.evaluate(result.model, visits(600, 1), interval=0.9)
    assert result.scores_of == "new groups of 'code'"
    assert result.scores["R2"] == pytest.approx(new.scores["R2"], abs=0.15)
    assert new.coverage > 0.82


@pytest.mark.parametrize(
    ("name", "cells", "options"),
    [
        ("subject#", np.arange(80).repeat(5) + 7, {}),
        ("machine_id", [f"m{k % 80:x}" for k in range(400)], {}),
        ("ward", [*"abcde"] * 80, {"group": "ward"}),
    ],
)
def test_no_group_is_on_both_sides(name, cells, options):
    table = visits(80, 0).drop(columns="code").assign(**{name: cells})
    config, folds = held(table, **options)
    assert (config.split, config.split_by) == ("group", name)
    assert name not in [column.name for column in config.columns]
    assert (np.sum(folds.held, 0) == 1).all()
    for mask in folds.held:
        assert not set(table[name][mask]) & set(table[name][~mask])


def test_copies_share_a_fold_unless_they_repeat_by_chance():
    table = visits(90, 0, each=1).drop(columns="code")
    for mask in held(pd.concat([table] * 3))[1].held:
        assert (mask.reshape(3, -1) == mask[:90]).all()
    dice = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (400, 3)), columns=[*"aby"])
    assert [mask.sum() for mask in held(dice)[1].held] == pytest.approx([80] * 5, abs=2)


def walk(step=1):
    days = pd.date_range("2021-03-01", periods=400)
    return pd.DataFrame({"day": days, "y": np.random.default_rng(3).normal(size=400).cumsum()})[
        ::step
    ]


@pytest.mark.parametrize("step", [1, -1])
def test_rows_in_time_order_are_scored_on_their_future(step):
    config, folds = held(table := walk(step))
    assert (config.split, config.split_by) == ("time", "day") and len(folds.forecasts) == 3
    for past, future in folds.forecasts:
        assert table["day"][past].max() < table["day"][future].min()
    assert not np.all(folds.held, 0).any()  # the model learns from every row


def test_a_random_walk_is_not_forecast():
    future, mixed = trained(walk()), trained(walk(), random_split=True)
    assert (future.scores_of, mixed.scores_of) == ("the future, by 'day'", "new rows")
    assert future.scores["RMSE"] > 1.5 * mixed.scores["RMSE"]


def test_a_split_that_cannot_be_made_is_refused():
    table = walk().assign(site="a")
    with pytest.raises(mx.ConfigError, match="only one of these"):
        tables.suggest(table, "y", group="site", time="day")
    with pytest.raises(mx.DataError, match="too few rows differ in 'site'"):
        trained(table, group="site")


def test_an_estimator_takes_groups_and_weights():
    table = visits(60, 0)
    x, y, weights = table[["x0", "x1", "x2"]], table["y"].copy(), np.ones(300)
    y[::5], weights[::5] = 1000, 0
    fitted = TableRegressor(small=True, epochs=40).fit(x, y, weights, groups=table["code"])
    assert fitted.config_.split == "group" and abs(fitted.predict(x)).max() < 10


@pytest.mark.parametrize(("name", "is_group"), [("Patient ID", True), ("store_id", False)])
def test_people_are_groups_however_many_rows_they_have(name, is_group):
    table, said = visits(25, 0, name, each=30), []
    assert (tables.suggest(table, "y", report=said.append).split_by == name) == is_group
    assert is_group or "for scores on new values of it, use group=" in said[-1]


def test_standard_errors_count_groups_and_not_rows():
    result = trained(visits(40, 0, "patient", each=16), epochs=2, small=True)
    new = visits(100, 1, "Patient", each=16)
    grouped, by_row = (tables.evaluate(result.model, x) for x in (new, new.drop(columns="Patient")))
    # The RMSE of n normal errors has a relative standard error of 1 / sqrt(2 n).
    for found, count in ((result, 8), (grouped, 100), (by_row, 1600)):
        share = found.standard_errors["RMSE"] / found.scores["RMSE"]
        assert share == pytest.approx((2 * count) ** -0.5, rel=0.4)
