"""Cells that mean one thing in one table and another in the next: NA, decimal marks, and what --missing names."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import zarrloader as zl
from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.recipe import Recipe
from zarrloader.tables import delimited, pages

COUNTRIES = "v,country\n1,DE\n2,NA\n3,\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("raw").mkdir()


def save(**tables):
    for name, table in tables.items():
        if isinstance(table, dict):
            pd.DataFrame(table).to_parquet(f"raw/{name}.parquet")
        else:
            Path(f"raw/{name}.{'jsonl' if table.startswith('{') else 'csv'}").write_text(table)


def stored(field):
    return zl.open("repo").read(slice(None), field)[field].tolist()


@pytest.mark.parametrize(
    ("table", "options", "expected"),
    [
        ('"v","c"\n1,"DE"\n"NA","NA"\nNA,NA\n4,"a ""NA"", b"\n', {}, ["DE", "NA", None, 'a "NA", b']),
        ('v,c\n1,"DE"\n2,NA\n', {}, ["DE", None]),
        ('v,c\n1,"DE"\n2,"NA"\n', {"missing": "NA"}, ["DE", None]),
        ("v,c\n1,male\n2,NA\n", {}, ["male", None]),
        ("v,c\n1,YES\n2,NA\n3,NO\n", {}, ["YES", None, "NO"]),
        ("v,c\n1,Good\n2,NA\n", {"dtype": {"c": "text"}}, ["Good", "NA"]),
        ("v,c\n1,007\n2,NA\n", {"dtype": {"c": "text"}}, ["007", None]),
    ],
)
def test_na_in_a_column_of_text(table, options, expected):
    save(a=table)
    zl.ingest("raw", "repo", **options)
    assert stored("c") == expected


@pytest.mark.parametrize(("way", "expected"), [(0, ["DE", "NA", None]), (1, ["DE", None, None])])
def test_a_bare_na_among_codes_stops_and_appends_keep_the_answer(ingest, way, expected):
    save(a=COUNTRIES)
    _, commands = ingest("zarrloader ingest raw --to repo")
    assert "Namibia" in ingest.said
    ingest(commands[way])
    save(b="v,country\n4,NA\n")
    zl.ingest("raw", "repo", append=True)
    assert stored("country") == [*expected, expected[1]]


def test_the_first_na_of_a_matrix_may_come_in_an_append(ingest):
    save(a="v,country\n0,FR\n")
    zl.ingest("raw", "repo", fields={"x": "v,country"})
    save(b=COUNTRIES)
    ingest(ingest("zarrloader ingest raw --to repo --append")[1][0])
    np.testing.assert_array_equal(np.array(stored("x"))[:, 1], [0, 1, 2, np.nan])


def test_an_na_far_down_is_noticed(monkeypatch):
    monkeypatch.setattr(pages, "PAGE_BYTES", 300)
    monkeypatch.setattr(delimited, "_QUICK_SURVEY_BYTES", 64)
    save(a="v,country\n" + "1,DE\n" * 500 + "2,NA\n")
    with pytest.raises(SourceError, match="Namibia"):
        zl.ingest("raw", "repo")


def test_na_among_the_codes_of_a_label_table(ingest):
    np.save("raw/s1.npy", np.zeros((2, 2)))
    np.save("raw/s2.npy", np.ones((2, 2)))
    Path("labels.csv").write_text("file,country\ns1.npy,DE\ns2.npy,NA\n")
    _, commands = ingest("zarrloader ingest raw --to repo --labels labels.csv --sample-axis none")
    assert [ingest(commands[0])[0], ingest(commands[0])[0]] == [0, 0]
    assert stored("country") == ["DE", "NA"]


def test_a_repository_from_before_keeps_its_reading_of_na(monkeypatch):
    record = Recipe.to_record
    with monkeypatch.context() as earlier:
        earlier.setattr(Recipe, "to_record", lambda self: {k: v for k, v in record(self).items() if "na_is" not in k})
        save(a="v,country\n0,FR\n")
        zl.ingest("raw", "repo")
    save(b=COUNTRIES)
    zl.ingest("raw", "repo", append=True)
    zl.ingest("raw", "repo")
    assert stored("country") == ["FR", "DE", None, None]


def test_csv_beside_parquet_gets_a_command_that_reads_both(ingest):
    save(a="k,v,c\n1,1.5,a\n2,-999,?\n", b={"k": [3, -999], "v": [-999, 2.5], "c": pd.Categorical(["?", "b"])})
    _, commands = ingest("zarrloader ingest raw --to repo --missing -999 --missing ?")
    assert ingest(commands[0])[0] == 0
    np.testing.assert_array_equal([stored("k"), stored("v")], [[1, 2, 3, np.nan], [1.5, np.nan, np.nan, 2.5]])
    assert stored("c") == ["a", None, None, "b"]
    assert "?" not in zl.open("repo").categories("c")


def test_a_csv_copy_of_a_parquet_file_is_not_read_twice():
    save(a="v\n1\n")
    save(a={"v": [1]})
    with pytest.raises(SourceError, match="would be passed over"):
        zl.ingest(["raw/a.csv", "raw/a.parquet"], "repo")


@pytest.mark.parametrize("others", [{}, {"c": '{"k": 5, "v": 6}\n'}, {"c": "k,v\n5,6\n"}])
def test_each_table_keeps_its_decimal_mark(others):
    save(a="k,v\n1.25,1.5\n", b="k;v\n1.234;3,5\n", **others)
    zl.ingest("raw", "repo", fields={"x": "k,v"})
    assert stored("x") == [[1.25, 1.5], [1234, 3.5], *[[5, 6]] * len(others)]


def test_each_table_keeps_its_form_of_dates():
    save(a="k,t\n1,2021-03-25\n", b="k,t\n2,26.03.2021 10:30\n", c="k,t\n3,3/27/2021\n", d="k,t\n4,\n")
    zl.ingest("raw", "repo")
    assert list(map(str, stored("t"))) == ["2021-03-25 00:00:00", "2021-03-26 10:30:00", "2021-03-27 00:00:00", "None"]


@pytest.mark.parametrize(("cell", "value"), [("a", "1"), ("1", '"a"')])
def test_text_in_one_table_and_numbers_in_another_stop_a_matrix(cell, value):
    save(a=f"k,v\n1,{cell}\n", b=f'{{"k": 2, "v": {value}}}\n')
    with pytest.raises(SourceError, match="v holds text in .+, and numbers in"):
        zl.ingest("raw", "repo", fields={"x": "k,v"})


@pytest.mark.parametrize(("cell", "value", "codes"), [("a", "null", [0, np.nan]), ("", '"a"', [np.nan, 0])])
def test_an_empty_column_goes_with_text_in_another_format(cell, value, codes):
    save(a=f"k,v\n1,{cell}\n", b=f'{{"k": 2, "v": {value}}}\n')
    zl.ingest("raw", "repo", fields={"x": "k,v"})
    np.testing.assert_array_equal(np.array(stored("x"))[:, 1], codes)


@pytest.mark.parametrize("fields", [None, {"x": "v,c"}])
@pytest.mark.parametrize("missing", ["-999", "NULL"])
def test_an_append_cannot_call_stored_values_missing(ingest, fields, missing):
    save(a="v,c\n1.5,a\n-999,NULL\n")
    zl.ingest("raw", "repo", fields=fields)
    save(b="v,c\n-999,NULL\n")
    status, commands = ingest(f"zarrloader ingest raw --to repo --append --missing {missing}")
    assert status and f"--missing now names: {missing}" in ingest.said
    assert len(zl.open("repo")) == 2
    ingest(commands[0])
    values = np.array(stored("x")) if fields else np.array([stored("v"), stored("c")], object).T
    assert pd.isna(values).any(axis=1).tolist() == [False, True, True]


def test_an_append_may_add_a_spelling_that_no_stored_row_has():
    save(a="v\n1.5\n")
    zl.ingest("raw", "repo")
    save(b="v\n-999\n")
    for _ in range(2):
        zl.ingest("raw", "repo", append=True, missing=[-999])
    np.testing.assert_array_equal(stored("v"), [1.5, np.nan])


@pytest.mark.parametrize(
    "options",
    [
        {"footer": 1},
        {"header": 2},
        {"encoding": "cp1250"},
        {"decimal": "comma"},
        {"fields": {"v": "w"}},
        {"dtype": {"v": "text"}},
    ],
)
def test_other_options_without_a_new_file_are_refused(options):
    save(a="v,w\n1.5,2\n3,4\n")
    zl.ingest("raw", "repo", fields={"v": "v"})
    with pytest.raises(UsageError, match="No file is new"):
        zl.ingest("raw", "repo", append=True, **options)


def test_an_append_cannot_change_a_type():
    save(a="v\n1.1\n")
    zl.ingest("raw", "repo")
    save(b="v\n2.1\n")
    with pytest.raises(UsageError, match="v is stored as float64"):
        zl.ingest("raw", "repo", append=True, dtype={"v": "float32"})


def test_a_star_that_matches_one_column_is_a_matrix():
    save(a="v,y\n1.5,1\n")
    zl.ingest("raw", "repo", fields={"x": "*", "y": "y"})
    save(b="v,y\n2.5,0\n")
    assert zl.ingest("raw", "repo", append=True).feature_names("x") == ["v"]
    assert stored("x") == [[1.5], [2.5]]


def test_a_star_appends_to_a_stored_scalar():
    save(a="v,y\n1.5,1\n")
    zl.ingest("raw", "repo", fields={"x": "v", "y": "y"})
    save(b="v,y\n2.5,0\n")
    zl.ingest("raw", "repo", fields={"x": "*", "y": "y"}, append=True)
    assert stored("x") == [1.5, 2.5]


def test_an_absent_column_is_compared_with_columns_only():
    save(a="k,v\n1,2\n")
    with pytest.raises(SourceError, match=r"no column 'churned'\. Choose from: k, v\. If"):
        zl.ingest("raw", "repo", fields={"x": "k,v", "label": "churned"})


def test_a_month_without_labels_is_scored_as_the_tutorial_says():
    options = {"fields": {"x": "v,city", "label": "y", "city": "city"}, "dtype": {"city": "category"}, "append": True}
    save(a="v,city,y\n1,Rome,a\n2,Oslo,b\n")
    zl.ingest("raw", "repo", **options)
    save(b="v,city,y\n3,Bern,\n")
    repo = zl.ingest("raw", "repo", **options)
    assert [repo.categories("city")[code] for _, code in stored("x")] == ["Rome", "Oslo", "Bern"]
    assert [len(batch["x"]) for batch in repo.loader("all", 8, where="label!=")] == [2]
    repo.map(lambda batch: {"score": batch["x"][:, 0] / 2}, where="label=", replace=True)
    np.testing.assert_array_equal(stored("score"), [np.nan, np.nan, 1.5])
