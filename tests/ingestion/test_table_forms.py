"""Workbooks, lists, encodings and tags."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest

import zarrloader as zl
from tests.support import everything, run_printed

HEADER = ["file", "kind"]


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "raw").mkdir()
    for number in (1, 2, 3):
        np.save(tmp_path / f"raw/s{number}.npy", np.full((2, 3), number))
    return tmp_path / "raw"


def table(raw, text, encoding="utf-8"):
    (raw.parent / "labels.txt").write_bytes(text.encode(encoding))
    return raw.parent / "labels.txt"


def column(raw, cells, encoding="utf-8"):
    return table(raw, "file,kind\n" + "".join(f's{i}.npy,"{cell}"\n' for i, cell in enumerate(cells, 1)), encoding)


def workbook(raw, merge=None, hide=None, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if merge:
        sheet.merge_cells(merge)
    if hide:
        book[hide].sheet_state = "hidden"
    book.save(raw.parent / "labels.xlsx")
    return raw.parent / "labels.xlsx"


def test_a_workbook_keeps_numbers_dates_and_merged_cells(raw, load):
    rows = [
        [],
        [None, "My study"],
        [None, "file", "count", "dose", "day", "sick", "site"],
        [None, "s3", 3, 1.234, datetime.date(2024, 2, 1), True, "north"],
        [None, "s1", 1, 1e-7, datetime.datetime(2024, 1, 2, 3, 4), False, None],
        [None, "s2", 20_000_000_000, None, datetime.date(2024, 3, 1), True, "south"],
    ]
    found = load(raw, labels=workbook(raw, merge="G4:G5", about=[["Read me", "first"]], data=rows))
    assert found["count"].tolist() == [1, 20_000_000_000, 3] and found["count"].dtype == np.int64
    np.testing.assert_array_equal(found["dose"], [1e-7, np.nan, 1.234])
    assert found["day"].astype(str).tolist() == ["2024-01-02T03:04:00", "2024-03-01T00:00:00", "2024-02-01T00:00:00"]
    assert found["sick"].tolist() == [False, True, True]
    assert found["site"].tolist() == ["north", "south", "north"]


def test_formulas_that_were_never_computed_are_mentioned(raw, load, capsys):
    rows = [[*HEADER, "twice"], *([f"s{i}", i, f"=B{i + 1}*2"] for i in (1, 2, 3))]
    assert "twice" not in load(raw, labels=workbook(raw, data=rows))
    assert "no values for these files in twice" in capsys.readouterr().err


def test_an_opendocument_sheet(raw, load):
    pytest.importorskip("odf")
    path = raw.parent / "labels.ods"
    pd.DataFrame({"file": ["s3", "s1", "s2"], "kind": list("cab"), "count": [3, 1, 2]}).to_excel(path, index=False)
    found = load(raw, labels=path)
    assert found["kind"].tolist() == list("abc") and found["count"].tolist() == [1, 2, 3]


def test_sheets_with_one_header_are_one_table(raw, load):
    book = workbook(raw, train=[HEADER, ["s3", "c"], ["s1", "a"]], test=[["Held out"], HEADER, ["s2", "b"]])
    assert load(raw, labels=book)["kind"].tolist() == ["a", "b", "c"]
    assert load.repo.manifest().rows("test").tolist() == [1]


def test_sheets_that_label_the_same_files_are_the_users_choice(raw, load, refused):
    sheets = {name: [HEADER, *([f"s{i}", f"{name}{i}"] for i in (1, 2, 3))] for name in ("old", "new")}
    book = workbook(raw, **sheets)
    refused(raw, f"{book}::old", f"{book}::new", labels=book)
    refused(raw, "no sheet 'neu'", labels=f"{book}::neu")
    assert load(raw, labels=f"{book}::new")["kind"].tolist() == ["new1", "new2", "new3"]
    assert load.repo.verify(sources=True) == []
    assert load(raw, labels=workbook(raw, hide="old", **sheets))["kind"].tolist() == ["new1", "new2", "new3"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("raw/s2.npy 1\nraw/s1.npy 0\nraw/s3.npy 7\n", {"label": [0, 1, 7]}),
        ("b s2.npy\na s1.npy\nc s3.npy\n", {"label": ["a", "b", "c"]}),
        ("s1 sea lion\ns2 cat\ns3 dog, wild\n", {"label": ["sea lion", "cat", "dog, wild"]}),
        ("my data/s1.npy 4\r\ns2.npy 5\r\n\r\ns3.npy 6", {"label": [4, 5, 6]}),
        ("# file y z\ns1 1 a\ns2 2 b\ns3 3 c\n", {"y": [1, 2, 3], "z": ["a", "b", "c"]}),
        ("file  y    z\ns1    a a  1\ns2    b    2\ns3    c    3\n", {"y": ["a a", "b", "c"], "z": [1, 2, 3]}),
        ("file,y\nzebra.jpg,z\nimg/s1.jpg,a\nimg/s2.JPEG,b\nimg/s3.jpg,c\n", {"y": ["a", "b", "c"]}),
        ("s1.nii.gz 1\ns2.nii.gz 2\ns3.nii.gz 3\n", {"label": [1, 2, 3]}),
        ("file,y\ns1.jpg,z\ns1.npy,a\ns2.npy,b\ns3.npy,c\n", {"y": ["a", "b", "c"]}),
    ],
)  # fmt: skip
def test_lists_and_other_extensions(raw, load, text, expected):
    found = load(raw, labels=table(raw, text))
    assert {name: found[name].tolist() for name in found.keys() - {"x", "source_file", "source_row"}} == expected


def test_unclear_lists_are_refused(raw, refused):
    refused(raw, "numbers of words", labels=table(raw, "file y z\ns1 big cat 1\ns2 b 2\ns3 c 3\n"))
    refused(raw, "repeated", labels=table(raw, "s1.jpg a\ns1.png b\ns2.jpg b\ns3.jpg c\n"))


@pytest.mark.parametrize(
    ("encoding", "words"), [("gbk", ["正常", "故障", "猫"]), ("cp1251", ["кошка", "лошадь", "як"])]
)
def test_encodings(raw, load, refused, capsys, encoding, words):
    labels = column(raw, words, encoding)
    refused(raw, "Name its encoding", labels=labels)
    assert load(raw, labels=labels, encoding=encoding)["kind"].tolist() == words
    assert "assumed" not in capsys.readouterr().err and load.repo.verify(sources=True) == []
    refused(raw, "is not utf-8 text", labels=labels, encoding="utf-8")
    refused(raw, "--encoding zip is not known", labels=labels, encoding="zip")


def test_western_text_needs_no_encoding(raw, load, capsys):
    words = ["þýðing", "Größe", "jäätelö"]
    assert load(raw, labels=column(raw, words, "cp1252"))["kind"].tolist() == words
    assert "assumed to be Windows-1252" in capsys.readouterr().err


def test_odd_utf8_is_never_taken_for_something_else(raw, load, refused, capsys):
    words = ["Ã©Ã¨", "§¶†‡•©®", "é°µ½"]
    assert load(raw, labels=column(raw, words))["kind"].tolist() == words
    assert "--encoding" not in capsys.readouterr().err
    refused(raw, "--encoding", labels=column(raw, "abc", "utf-16-le"))


@pytest.mark.parametrize(
    ("cells", "tags"),
    [
        (["b", "a b", "b a"], ["a", "b"]),
        (["b, c", "a a; b, c", "b, c;a a"], ["a a", "b, c"]),
        (["10", "2,10", "10,2"], ["2", "10"]),
        (["['b b']", "['a', 'b b']", "['b b' 'a']"], ["a", "b b"]),
    ],
)
def test_tags(raw, load, cells, tags):
    found = load(raw, labels=column(raw, cells), dtype={"kind": "multihot"})
    assert found["kind"].tolist() == [[0, 1], [1, 1], [1, 1]] and load.repo.feature_names("kind") == tags


def test_tags_are_suggested_but_names_of_several_words_are_not(raw, load, capsys):
    load(raw, labels=column(raw, ["T cell", "B cell", "class 1"]))
    assert "multihot" not in capsys.readouterr().err
    load(raw, labels=column(raw, ["rust", "scab rust", "scab"]))
    run_printed(capsys.readouterr().err, "kind=multihot")
    assert everything(zl.open(load.repo.path), "kind").tolist() == [[1, 0], [1, 1], [0, 1]]


def test_appended_tags_keep_their_columns(raw, load):
    cells = ["sea lion;cat", "", "dog"]
    load(raw, labels=column(raw, cells), dtype={"kind": "multihot"})
    np.save(raw / "s4.npy", np.zeros((2, 3), int))
    with pytest.raises(zl.ZarrloaderError, match="the tag 'fox'"):
        zl.ingest(raw, load.repo.path, append=True, labels=column(raw, [*cells, "fox;cat"]))
    repo = zl.ingest(raw, load.repo.path, append=True, labels=column(raw, [*cells, "sea lion"]))
    assert everything(repo, "kind").tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0], [0, 0, 1]]
    assert repo.verify(sources=True) == []
    zl.ingest(raw, repo.path, append=True, labels=column(raw, [*cells, "sea lion"]))


def test_classes_that_differ_in_case_or_spacing_are_mentioned(raw, load, capsys):
    assert load(raw, labels=column(raw, ["T cell", "Tcell", "t  cell"]))["kind"].tolist()[1] == "Tcell"
    assert "'T cell' and 'Tcell' and 't  cell'" in capsys.readouterr().err


def test_an_append_without_files_checks_its_table(raw, load, capsys):
    text = "file,kind,dose\ns1,a,0.1\ns2,b,\ns3,c,2\n"
    load(raw, labels=table(raw, text), dtype={"dose": "float32"})
    zl.ingest(raw, load.repo.path, append=True, labels=table(raw, text))
    assert "are those that are stored" in capsys.readouterr().err
    with pytest.raises(zl.ZarrloaderError, match="has the column site"):
        zl.ingest(raw, load.repo.path, append=True, labels=table(raw, text.replace("dose", "site")))
    with pytest.raises(zl.ZarrloaderError, match="stored kind in 1 row.*s2.npy") as error:
        zl.ingest(raw, load.repo.path, append=True, labels=table(raw, text.replace(",b", ",z")))
    run_printed(error.value, "--overwrite")
    assert everything(zl.open(load.repo.path), "kind").tolist() == ["a", "z", "c"]
