"""One table means the same from every kind of file and frame."""

import dataclasses
import datetime

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import minidx as mx
from minidx import tables


def table(seed, count=60):
    rng = np.random.default_rng(seed)
    days = pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(700, size=count), "D")
    frame = pd.DataFrame(
        {
            "größe": (rng.normal(size=count) * 10.0 ** rng.integers(4)).round(2),
            "count": rng.integers(-5, 900, count),
            "city": rng.choice(["Zürich", "São Paulo", "a;b", 'x, "y"'], count),
            "member": rng.random(count) < 0.5,
            "day": days,
            "seen": days + pd.to_timedelta(rng.integers(86400, size=count), "s"),
            "wait": pd.to_timedelta(rng.integers(300_000, size=count), "s"),
            "y": rng.normal(size=count).round(3),
        }
    )
    for name in ("größe", "city", "day", "wait"):
        frame[name] = frame[name].mask(rng.random(count) < 0.15)
    return frame


def written(suffix, write):
    def source(frame, folder):
        write(frame, path := folder / f"t.{suffix}")
        return path

    return source


def csv(**options):
    return written("csv", lambda frame, path: frame.to_csv(path, index=False, **options))


def workbook(frame, path):
    book = openpyxl.Workbook()
    for row in [frame.columns, *frame.astype(object).where(frame.notna(), None).to_numpy()]:
        book.active.append([*row])
    book.save(path)


SOURCES = {
    "csv": csv(),
    "european": csv(sep=";", decimal=",", encoding="cp1252", lineterminator="\r\n"),
    "utf-16": csv(sep="\t", encoding="utf-16"),
    "marked": csv(encoding="utf-8-sig", quoting=1, na_rep="NA"),
    "parquet": written("parquet", pd.DataFrame.to_parquet),
    "polars parquet": written("parquet", lambda f, path: pl.from_pandas(f).write_parquet(path)),
    "workbook": written("xlsx", workbook),
    "nullable": lambda frame, _: frame.convert_dtypes(),
    "arrow-backed": lambda frame, _: frame.convert_dtypes(dtype_backend="pyarrow"),
    "categorical": lambda frame, _: frame.astype({"city": "category"}),
    "polars": lambda frame, _: pl.from_pandas(frame),
    "lazy": lambda frame, _: pl.from_pandas(frame).lazy(),
    "arrow": lambda frame, _: pa.Table.from_pandas(frame),
    "numpy": lambda frame, _: {name: column.to_numpy() for name, column in frame.items()},
    "records": lambda frame, _: frame.to_dict("records"),
}


@pytest.mark.parametrize("seed", range(3))
def test_every_source_gives_the_same_config_and_predictions(seed, tmp_path):
    config = tables.suggest(frame := table(seed), "y", small=True)
    assert len(config.columns) == 7

    def predictions(source):
        model = tables.train(dataclasses.replace(config, epochs=2), source, backend="numpy").model
        return model, tables.predict(model, source).values

    model, expected = predictions(frame)
    assert expected.std() > 0
    for name, convert in SOURCES.items():
        source = convert(frame, tmp_path)
        assert tables.suggest(source, "y", small=True) == config, name
        for found in (tables.predict(model, source).values, predictions(source)[1]):
            np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=name)


def model_of(columns):
    columns = {**columns, "y": np.arange(len(next(iter(columns.values())))) % 7 - 0.5}
    config = tables.suggest(columns, "y", small=True)
    config = dataclasses.replace(config, epochs=2, early_stopping=None)
    return tables.train(config, columns, backend="numpy").model


def test_a_moment_is_the_same_in_any_zone_and_unclear_without_one():
    times = pd.Series(pd.date_range("2024-03-01", periods=40, freq="7h", tz="Europe/Paris"))
    model = model_of({"t": (times := times.sample(frac=1, random_state=0))})
    expected = tables.predict(model, {"t": times}).values
    for same in (times.dt.tz_convert("Asia/Tokyo"), [*map(str, times)], pl.from_pandas(times)):
        np.testing.assert_allclose(tables.predict(model, {"t": same}).values, expected, atol=1e-6)
    with pytest.raises(mx.DataError, match="time zone"):
        tables.predict(model, {"t": times.dt.tz_localize(None)})


def test_a_code_matches_its_number():
    model = model_of({"code": ["007", "012", "300"] * 20})
    found = [tables.predict(model, {"code": x}).values for x in (["012", "007"], [12, 7.0])]
    assert found[0].tolist() == found[1].tolist() and found[0][0] != found[0][1]


def test_the_last_day_there_is():
    model = model_of({"d": [datetime.date(2020, 1, 1 + k * 5 % 28) for k in range(40)]})
    ends = ["9999-12-31", datetime.date.max, np.datetime64("9999-12-31")]
    assert len(set(tables.predict(model, {"d": ends}).values)) == 1


ROWS = [[f"shop {k // 10}", k * 7 % 13 + 0.5, k * 5 % 11 - 0.25] for k in range(30)]


def book_with(change, path):
    book = openpyxl.Workbook()
    for row in [["shop", "x", "y"], *ROWS]:
        book.active.append(row)
    change(book, book.active)
    book.save(path)
    return path


def hide_a_first_sheet(book, sheet):
    hidden = book.create_sheet("old", 0)
    hidden.sheet_state = "hidden"
    for row in [["x", "y"], [1, 2]]:
        hidden.append(row)


def merge(book, sheet):
    for k in range(3):
        sheet.merge_cells(f"A{2 + 10 * k}:A{11 + 10 * k}")


def notes_first(book, sheet):
    book.create_sheet("notes", 0).append(["Read me"])


@pytest.mark.parametrize("change", [hide_a_first_sheet, merge, notes_first])
def test_a_workbook_is_read_as_a_person_reads_it(change, tmp_path):
    clean, found = [], []
    tables.suggest(book_with(lambda *_: None, tmp_path / "a.xlsx"), "y", report=clean.append)
    tables.suggest(path := book_with(change, tmp_path / "b.xlsx"), "y", report=found.append)
    assert found[-3:] == clean
    model = model_of({"shop": [row[0] for row in ROWS]})
    assert len(set(tables.predict(model, path).values)) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, sheet: sheet.cell(5, 2, "#REF!"), "row 4, column 'x': '#REF!' is the error"),
        (lambda _, sheet: sheet.cell(5, 2, "=B4+1"), "row 4, column 'x'.* formula without a value"),
        (lambda _, s: s.append(["Summe", *np.sum([r[1:] for r in ROWS], 0)]), "row 31.*totals"),
    ],
)
def test_a_workbook_that_would_mislead_is_refused(change, message, tmp_path):
    path = book_with(change, tmp_path / "t.xlsx")
    with pytest.raises(mx.DataError, match=message):
        tables.train(tables.suggest(path, "y"), path)


def test_a_sheet_by_name(tmp_path):
    path = book_with(hide_a_first_sheet, tmp_path / "t.xlsx")
    model = model_of({"x": [row[1] for row in ROWS]})
    assert len(tables.predict(model, path, format=tables.TableFormat(sheet="old")).values) == 1
    with pytest.raises(mx.DataError, match="'Sheet'"):
        tables.predict(model, path, format=tables.TableFormat(sheet="new"))


def test_the_order_of_day_and_month_may_show_in_a_later_piece(monkeypatch):
    monkeypatch.setattr(tables.reader, "CELLS_A_PIECE", 1)
    days = [f"{1 + k % 12:02}/02/2024" for k in range(60)] + ["25/02/2024"]
    messages = []
    tables.suggest({"d": days, "y": np.arange(61) % 9 / 2}, "y", report=messages.append)
    assert messages[1] == "  'd': a date, from 2024-02-01 to 2024-02-25"
