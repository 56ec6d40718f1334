import datetime
import gzip
import os

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest

import minidx as mx
from minidx.tables import reader
from minidx.tables.reader import Table, TableFormat

CLEAN = "mass,kind,age\n3.5,été,1\n-1200.25,b c,2\n,été,3\n0.125,,4\n"
VALUES = {
    "mass": [3.5, -1200.25, None, 0.125],
    "kind": ["été", "b c", "été", ""],
    "age": [1, 2, 3, 4],
}
SEMICOLONS = CLEAN.replace(",", ";")
EUROPEAN = SEMICOLONS.replace(".", ",")


def each_line(change, text=CLEAN):
    return "".join(f"{change(line)}\n" for line in text.splitlines())


def read(path, names=tuple(VALUES), messages=None, **form):
    source = Table(path, names, TableFormat(**form), ([] if messages is None else messages).append)
    found = {name: [] for name in names}
    for piece in source.pieces():
        for name, values in found.items():
            if name == "kind":
                values += piece.categories(name)
            else:
                values += [None if np.isnan(x) else x for x in piece.numbers(name)]
    return found


@pytest.fixture
def save(tmp_path):
    def save(content, name="t.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


SAME = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "byte-order mark": "\ufeff" + CLEAN,
    "cp1252": CLEAN.replace("3.5", "€3.5").encode("cp1252"),
    "UTF-16": CLEAN.encode("utf-16"),
    "big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "CRCRLF": CLEAN.replace("\n", "\r\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 1).replace("1\n", "1\r"),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("1\n", "1\n\n  \n,,\n") + ",,\n\n",
    "NA": CLEAN.replace("\n,", "\nNA,").replace(",,", ",na,"),
    "question marks": CLEAN.replace("\n,", "\n ?,").replace(",,", ", ?,"),
    "NaN with a sign": CLEAN.replace("\n,", "\n-nan,"),
    "a dash for no number": CLEAN.replace("\n,", "\n-,"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "spaces before quotes": CLEAN.replace(",b c", ',  "b c"'),
    "padded cells": CLEAN.replace(",", " , "),
    "no-break space": CLEAN.replace("b c", "b\xa0c"),
    "separate accents": CLEAN.replace("é", "e\u0301", 1),
    "line break in a cell": CLEAN.replace("b c", '"b\r\nc"'),
    "all quoted": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "title": "Mass, by kind\n\n" + CLEAN,
    "title that is a column's name": "mass\n" + CLEAN,
    "padded title": "Report,,\n,,\n" + CLEAN,
    "comments and a sep line": '# made by "us\nsep=;\n' + SEMICOLONS,
    "decimal commas": EUROPEAN,
    "decimal commas under a title": "Mass, kind, and, age, too\n" + EUROPEAN,
    "quoted decimal commas": each_line(lambda x: '"' + x.replace(";", '","') + '"', EUROPEAN),
    "header case and spaces": CLEAN.replace("mass,kind", " MASS , Kind"),
    "column order": each_line(lambda line: ",".join(line.split(",")[::-1])),
    "extra columns": each_line(lambda line: f'x,{line},"y, z",x'),
    "unnamed index": each_line(lambda line: f"0,{line}")[1:],
    "trailing separators": each_line(lambda line: line + ","),
    "thousands commas": CLEAN.replace("-1200.25", '"-1,200.25"'),
    "thousands points": EUROPEAN.replace("1200", "1.200"),
    "thousands spaces": EUROPEAN.replace("1200", "1\xa0200"),
    "dollars": CLEAN.replace("3.5", "$3.50").replace("-1200.25", '"($1,200.25)"'),
    "euros": EUROPEAN.replace("3,5", "3,50 €").replace("1200,25", "1.200,25 €"),
    "a minus at the end": CLEAN.replace("-1200.25", "1200.25-"),
    "brackets": CLEAN.replace("-1200.25", "(1200.25)"),
    "percent": CLEAN.replace("3.5", "350%")
    .replace("1200.25", "120025 %")
    .replace("0.125", "12.5%"),
    "a rule under the header": CLEAN.replace("age\n", "age\n----,----,---\n"),
    "a name that differs in case": each_line(lambda line: "Mass," + line),
    "other spellings of numbers": CLEAN.replace("3.5", "+35E-1").replace("-12", "\u221212"),
}


@pytest.mark.parametrize("form", SAME)
def test_a_form_gives_the_clean_files_values(form, save):
    assert read(save(SAME[form])) == VALUES


@pytest.mark.parametrize("name", ["t.csv.gz", "T.TSV.GZ"])
def test_gzip(name, save):
    assert read(save(gzip.compress(SAME["tabs"].encode()), name)) == VALUES


def test_parquet(save, tmp_path):
    pd.read_csv(save(CLEAN), dtype={"mass": "float32"}).to_parquet(tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet", decimal=",") == VALUES


MENDED = {
    "utf-16 without a mark": (CLEAN.encode("utf-16-le"), "utf-16", {"encoding": "utf-16-le"}),
    "colons": (CLEAN.replace(",", ":"), "separator=", {"separator": ":"}),
    "a word": (CLEAN.replace("\n,", "\nlost,"), "row 3.*'mass'.*missing=", {"missing": ["LOST"]}),
}


@pytest.mark.parametrize("form", MENDED)
def test_a_form_is_refused_with_the_option_that_mends_it(form, save):
    content, advice, options = MENDED[form]
    with pytest.raises(mx.DataError, match=advice):
        read(save(content))
    assert read(save(content), **options) == VALUES


@pytest.mark.parametrize("header", ["0,1,2", "2,2020,2021"])
def test_a_row_that_holds_a_wanted_name_is_not_taken_for_the_header(header, save):
    path = save(f"{header}\n1,0.5,1\n2,1e-05,2\n3,NA,3\n")
    assert read(path, ["2"]) == {"2": [1, 2, 3]}
    assert read(save("Mass, by kind, 2020\n" + CLEAN), ["mass"]) == {"mass": VALUES["mass"]}


def test_a_number_can_stand_for_an_empty_cell(save):
    assert read(save(CLEAN.replace("\n,", "\n-999.0,")), missing=["-999"]) == VALUES


@pytest.mark.parametrize(
    ("cell", "word"), [("-999,0", "-999"), ("-99,9", "-99.9"), ("-9,99e2", "-999")]
)
def test_such_a_number_is_known_however_it_is_written(cell, word, save):
    assert read(save(EUROPEAN.replace("\n;", f"\n{cell};")), missing=[word]) == VALUES


@pytest.mark.parametrize(
    ("cell", "values"), [("1.234", {".": 1.234, ",": 1234}), ("1,234", {".": 1234, ",": 1.234})]
)
def test_an_ambiguous_number_is_not_guessed(cell, values, save):
    path = save(f"mass;age\n{cell};1\n950;2\n")
    with pytest.raises(mx.DataError, match=r'decimal="\.".*decimal=","'):
        read(path, ["mass"])
    for mark, value in values.items():
        assert read(path, ["mass"], decimal=mark) == {"mass": [value, 950]}


REFUSED = {
    "empty": ("", "is empty"),
    "no header": (CLEAN.partition("\n")[2], "has no column 'mass', 'kind', 'age'"),
    "misspelt": (CLEAN.replace("mass", "mas"), "no column 'mass'; did you mean 'mas'"),
    "another table": ("mast,x,y\n1,2,3\n", "'age'; it has 'mast', 'x', 'y'"),
    "two of a name": (each_line(lambda line: line + ",mass"), "2 columns named 'mass'"),
    "short row": (CLEAN.replace(",b c", ""), "row 2: '-1200.25,2' has 2 cells"),
    "long row": (CLEAN.replace("b c", "b,c"), "row 2: .* has 4 cells.* needs quotes"),
    "unquoted decimal commas": (CLEAN.replace(".", ","), "row 1: .* has 4 cells"),
    "open quote": (CLEAN.replace("b c", '"b c'), "row 2: .* quote"),
    "ditto marks among tabs": ('mass\tkind\tage\n1\ta\t1\n2\t"\t2\n3\t"\t3\n', "row 2: .* quote"),
    "text after a quote": (CLEAN.replace("b c", '"b" c'), "row 2: .* quote"),
    "two headers": (CLEAN + CLEAN, "row 5: the header is repeated"),
    "units row": (CLEAN.replace("age\n", "age\nkg,,years\n"), "row 1, column 'mass': 'kg'"),
    "totals": (each_line(lambda line: f"x,{line}") + "Total,9,,10\n", "row 5: .* totals"),
    "mixed marks": (SEMICOLONS.replace("3.5", "3,5"), "row 1, column 'mass': '3,5'"),
    "two currencies": (CLEAN.replace("3.5", "$3.5").replace("0.125", "£1"), "row 4.*unit differs"),
    "one percentage": (CLEAN.replace("3.5", "3.5%"), "row 1.*unit differs"),
    "a value with a unit": (CLEAN.replace("0.125", "5 kg"), "is not a number; correct it$"),
    "infinity": (CLEAN.replace("3.5", "inf"), "'inf' is not a number"),
    "underscore": (CLEAN.replace("3.5", "3_5"), "'3_5' is not a number"),
    "too large": (CLEAN.replace("3.5", "1e39"), "too large for float32"),
    "endless line": (CLEAN + "x" * 2_100_000, "limit of 2 MB"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_faulty_table_is_refused_with_the_cause(form, save):
    with pytest.raises(mx.DataError, match=REFUSED[form][1]) as caught:
        read(save(REFUSED[form][0]))
    assert "\n" not in str(caught.value)


def test_other_files_are_refused(save, tmp_path):
    cut = gzip.compress((CLEAN + "1,a,2\n" * 999).encode())[:-30]
    for path, cause in {
        tmp_path / "absent.csv": "no file",
        tmp_path: "folder",
        save(b"PK", "t.xlsx"): "spreadsheet",
        save(cut, "t.csv.gz"): "GZIP",
        save(CLEAN, "t.parquet"): "can't read",
    }.items():
        with pytest.raises(mx.DataError, match=cause):
            read(path)


@pytest.mark.parametrize("name", ["t[1].csv", "t?.csv", "*.csv", "t'); DROP TABLE t; --.csv"])
def test_a_file_name_is_no_pattern_and_no_sql(name, save):
    if os.name == "nt" and set(name) & set("?*"):
        pytest.skip("Windows allows no such name")
    save("mass,kind,age\n9,wrong,9\n", "t1.csv")
    assert read(save(CLEAN, name)) == VALUES


def test_a_column_name_is_no_sql(save):
    name = 'a"); SELECT 1; --'
    assert read(save('"a""); SELECT 1; --",b\n1,2\n'), [name]) == {name: [1]}


def test_what_is_skipped_or_inferred_is_reported(save):
    read(path := save("Title\n" + EUROPEAN + ";;\n"), messages=(messages := []))
    assert messages == [
        f"skipped 1 line above the header of {path}",
        f"skipped 1 blank row of {path}",
        f"the numbers in {path} have decimal commas",
    ]


@pytest.mark.parametrize("mark", ".,")
def test_a_whole_number_is_one_category_however_it_is_saved(mark, save):
    text = "kind;mass\n1;0.5\n1.0;1\n-0.0;1\n0.00;1\n-2.0;1\n".replace(".", mark)
    assert read(save(text), ["kind", "mass"])["kind"] == ["1", "1", "0", "0", "-2"]


def test_one_column(save):
    assert read(save('mass\n1,5\n""\nNA\n2\n'), ["mass"]) == {"mass": [1.5, None, None, 2]}


def test_the_decimal_mark_may_first_show_in_a_later_piece(save, monkeypatch):
    monkeypatch.setattr(reader, "CELLS_A_PIECE", 100)
    whole = "mass;age\n" + "950;1\n" * 60
    assert read(save(whole + "1,5;1\n"), ["mass"])["mass"][-1] == 1.5
    with pytest.raises(mx.DataError, match="can be read in two ways"):
        read(save(whole + "1.234;1\n"), ["mass"])


def test_pieces_keep_the_order_and_number_their_rows(save, monkeypatch):
    monkeypatch.setattr(reader, "CELLS_A_PIECE", 100)
    text = "mass,age\n" + "".join(f"{k},1\n" for k in range(5000))
    pieces = list(Table(save(text), ["mass"], TableFormat(), print).pieces())
    assert {len(piece) for piece in pieces} == {50}
    assert np.concatenate([piece.numbers("mass") for piece in pieces]).tolist() == [*range(5000)]
    with pytest.raises(mx.DataError, match="row 5001,"):
        read(save(text + "oops,1\n"), ["mass"])


def test_names_match_exactly_and_then_loosely(save):
    path = save("Skew.Maxis,Skew.maxis,Order Id\n1,2,3\n")
    expected = {"Skew.maxis": [2], "order_id": [3], "Skew.Maxis": [1]}
    assert read(path, list(expected)) == expected
    with pytest.raises(mx.DataError, match="2 columns named"):
        read(path, ["skew.maxis"])
    with pytest.raises(mx.DataError, match=r"no column 'Skew\.maxis'"):
        read(save("Skew.Maxis\n1\n"), ["Skew.Maxis", "Skew.maxis"])


def test_parquet_keeps_the_case_of_names_and_the_moment_of_a_zoned_time(tmp_path):
    moment = datetime.datetime(1970, 1, 2, 6, tzinfo=datetime.UTC)
    frame = pl.DataFrame({"a": [1], "nested": [{"A": 5}], "A": [2], "at": [moment]})
    frame.with_columns(pl.col("at").dt.convert_time_zone("Asia/Tokyo")).write_parquet(
        tmp_path / "t.pq"
    )
    (piece,) = Table(tmp_path / "t.pq", ["A", "a", "at"], TableFormat(), print).pieces()
    assert [*piece.numbers("a"), *piece.numbers("A"), *piece.dates("at")] == [1, 2, 1.25]


@pytest.mark.parametrize(
    "make", [pd.DataFrame, pl.DataFrame, dict, lambda v: pd.DataFrame(v).convert_dtypes()]
)
def test_a_frame_gives_the_files_values(make):
    assert read(make(VALUES | {"kind": ["été", "b c", "été", None]})) == VALUES


@pytest.mark.parametrize("value", [3.5, "350"])
def test_a_single_value_is_not_taken_for_a_column(value):
    with pytest.raises(mx.DataError, match="'mass' must be a list or an array"):
        read({"mass": value}, ["mass"])


def test_records_give_the_files_values():
    records = pd.DataFrame(VALUES).to_dict("records")
    del records[3]["kind"]
    assert read(records) == VALUES


@pytest.mark.parametrize(
    ("make", "message"), [(dict, "one value per row"), (pd.Series, "a dict of columns")]
)
def test_one_row_gets_advice_that_works(make, message):
    row = make({"mass": 3.5})
    with pytest.raises(mx.DataError, match=rf"{message}.*pass \[dict\(row\)\]"):
        read(row, ["mass"])
    assert read([dict(row)], ["mass"]) == read({"mass": [3.5]}, ["mass"])


def test_a_spreadsheet_with_a_title(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Harvest"], [], list(VALUES), *zip(*VALUES.values(), strict=True)]:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    assert read(tmp_path / "t.xlsx") == VALUES


def test_standard_input(save, monkeypatch):
    with open(save(EUROPEAN)) as file:
        monkeypatch.setattr("sys.stdin", file)
        assert read("-") == VALUES


def dates(cells, **form):
    (piece,) = Table({"d": cells}, ["d"], TableFormat(**form), print).pieces()
    return piece.dates("d")


DAYS = [datetime.datetime(2024, 1, 31), datetime.datetime(1999, 2, 3)]
MOMENTS = [datetime.datetime(2024, 1, 31, 0, 30), datetime.datetime(1999, 2, 3, 18, 5)]


@pytest.mark.parametrize(
    ("form", "moments"),
    [
        *((form, DAYS) for form in ("%Y-%m-%d", "%Y%m%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y")),
        *(
            (form, DAYS)
            for form in ("%m/%d/%y", "%d-%b-%y", "%d %B %Y", "%A, %B %d, %Y", "%b %d %Y")
        ),
        *(
            (form, MOMENTS)
            for form in ("%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %I:%M %p", "%d.%m.%y, %H:%M")
        ),
    ],
)
def test_dates_as_people_write_them(form, moments):
    found = dates([*(moment.strftime(form) for moment in moments), "NA"])
    expected = [moment.replace(tzinfo=datetime.UTC).timestamp() / 86400 for moment in moments]
    np.testing.assert_allclose(found, [*expected, np.nan], rtol=1e-12)


def test_other_dates_and_times():
    assert dates(["25570.5", "1970-01-01 06:00", "6:00 PM"]).tolist() == [1.5, 0.25, 0.75]
    assert dates(["1970-01-01 07:00+01:00", "1970-01-01T12:00Z"]).tolist() == [0.25, 0.5]
    with pytest.raises(mx.DataError, match="partly with a time zone and partly without"):
        dates(["1970-01-01 07:00+01:00", "1970-01-01 12:00"])
    with pytest.raises(mx.DataError, match=r'date_order="dmy"\) or TableFormat\(date_order="mdy"'):
        dates(["01/02/1970"])
    assert [dates(["01/02/1970"], date_order=order)[0] for order in ("dmy", "mdy")] == [31, 1]
    with pytest.raises(mx.DataError, match=r"row 2.*not a date"):
        dates(["2024-01-31", "2024-02-31"])
