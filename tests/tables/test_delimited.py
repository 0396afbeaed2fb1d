"""CSV and TSV: as spreadsheets save them, and with types that hold for the whole column."""

import csv
import gzip
import io
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zarrloader as zl
from tests.support import everything, same_values

CLEAN = (
    "zip,city,price,count,sold,day\n"
    '01234,"Köln, Süd",1234.5,1200,true,2021-03-25\n'
    '99501,"say ""hi""",0.25,7,false,2021-04-03\n'
    "00007,NA,,-3,true,\n"
)
VALUES = {
    "zip": ["01234", "99501", "00007"],
    "city": ["Köln, Süd", 'say "hi"', None],
    "price": [1234.5, 0.25, np.nan],
    "count": [1200, 7, -3],
    "sold": [True, False, True],
    "day": np.array(["2021-03-25", "2021-04-03", "NaT"], "M8[D]"),
}


def saved(delimiter=",", ending="\r\n", quoting=csv.QUOTE_MINIMAL, changes=(), margin=0):
    text = io.StringIO()
    rows = [[dict(changes).get(cell, cell) for cell in row] + [""] * margin for row in csv.reader(io.StringIO(CLEAN))]
    csv.writer(text, delimiter=delimiter, lineterminator=ending, quoting=quoting).writerows(rows)
    return text.getvalue()


GERMAN = {"1234.5": "1.234,5", "0.25": "0,25", "1200": "1.200", "2021-03-25": "25.03.2021", "2021-04-03": "03.04.2021"}
AMERICAN = {"1234.5": "1,234.50", "1200": "1,200", "2021-03-25": "3/25/2021", "2021-04-03": "4/3/2021", "true": "TRUE"}
FORMS = {
    "clean": CLEAN.encode(),
    "CSV UTF-8": saved().encode("utf-8-sig"),
    "Windows": saved().encode("cp1252"),
    "old Mac": saved(ending="\r").encode(),
    "Unicode text": saved("\t").encode("utf-16"),
    "all quoted": saved(quoting=csv.QUOTE_ALL, changes={"NA": ""}).encode(),
    "German": saved(";", changes=GERMAN).encode("cp1252"),
    "American": saved(changes=AMERICAN | {"": "#N/A"}).encode(),
    "hint": f"sep=|\r\n{saved('|')}".encode(),
    "margins": (saved(margin=2) + ",,,,,,,\r\n" * 9).encode(),
    "title": f"Sales 2021,,,,,\r\n,,,,,\r\n{saved()}\r\n\r\n".encode(),
    "comments": f"# made by a logger, v2\n{CLEAN.rstrip()}".encode(),
    "padded": CLEAN.replace(",7,", ", 7 ,").replace("\n99501", "\n\n99501").encode(),
}


@pytest.fixture
def table(tmp_path, load):
    def ingest(content, name="t.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(tmp_path / name, **options)

    return ingest


@pytest.mark.parametrize("form", FORMS)
def test_as_spreadsheets_save_it(read, form):
    found = read(FORMS[form])
    assert list(found) == list(VALUES)
    same_values(found, VALUES)


@pytest.mark.parametrize(("encoding", "told"), [("cp1252", None), ("utf-16", None), ("shift_jis", "shift_jis")])
def test_an_encoding_shows_late_and_is_named(table, small_pages, capsys, encoding, told):
    words = ["plain"] * 200 + ["表ソ" if told else "café"] * 200
    text = "n,word\n" + "".join(f"{number},{word}\n" for number, word in enumerate(words))
    same_values(table(gzip.compress(text.encode(encoding)), "t.csv.gz", encoding=told), {"word": words})
    assert "--encoding" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("usual", "last", "expected"),
    [
        ("7", "007", ["7", "007"]),
        ("1.50", "01.5", ["1.50", "01.5"]),
        ("7", "0.5", [7, 0.5]),
        ("7", "NA", [7, np.nan]),
        ("", "word", [None, "word"]),
        ("7", "9007199254740993", [7, 9007199254740993]),
        ("7", "18446744073709551615", np.array([7, 2**64 - 1], "u8")),
        ("-7", "18446744073709551615", ["-7", "18446744073709551615"]),
        ("9007199254740993", "", ["9007199254740993", None]),
        ("7", "+4915112345678", ["7", "+4915112345678"]),
        ("-1", "+1", [-1, 1]),
        ("1e-3", "-inf", [0.001, -np.inf]),
        ("true", "", [1, np.nan]),
        ("2021-03-04", "2021-03-04 05:06:07.5", np.array(["2021-03-04", "2021-03-04T05:06:07.5"], "M8[us]")),
        ("2021-03-04T05:00Z", "2021-03-04 05:00:00+02:00", np.array(["2021-03-04T05", "2021-03-04T03"], "M8[s]")),
        ("2021-03-04", "2021-02-30", ["2021-03-04", "2021-02-30"]),
        ("3/4/2021", "13/4/2021 1:05 PM", np.array(["2021-04-03", "2021-04-13T13:05"], "M8[s]")),
    ],
)
def test_the_last_cell_has_a_say_in_the_type(tmp_path, table, load, small_pages, usual, last, expected):
    found = table("n,v\n" + f"1,{usual}\n" * 300 + f"1,{last}\n")
    same_values({"v": found["v"][[0, -1]]}, {"v": expected})
    assert load.repo.verify(sources=True) == []
    (tmp_path / "t.csv").write_text(f"n,v\n1,{usual}\n")
    (tmp_path / "u.csv").write_text(f"n,v\n1,{last}\n")
    same_values(load(tmp_path), {"v": expected})


def test_integers_beside_gaps_are_never_rounded(table, small_pages):
    assert table("n,v\n1,\n" + "1,7\n" * 300 + "1,9007199254740993\n")["v"][-1] == "9007199254740993"


@pytest.mark.parametrize(
    ("content", "expected", "said"),
    [
        ("5.1,3,setosa\n4.9,2,setosa\n", {"column1": [5.1, 4.9], "column3": ["setosa"] * 2}, "has no header"),
        ("1.5 2\n3.5 4\n", {"column2": [2, 4]}, "has no header"),
        ("a,x\nb,x\na,y\n", {"column1": ["a", "b", "a"]}, "has no header"),
        ("0,1,2\n0.5,1,2\n", {"0": [0.5]}, "taken as the header"),
        ("land,1990,1991,1992\nPeru,1,2,3\n", {"1991": [2]}, "taken as the header"),
        ("n,day\n1,03/04/2021\n2,05/06/2021\n", {"day": ["03/04/2021", "05/06/2021"]}, "dates in day are ambiguous"),
        ("n;v\n1;1,234\n", {"v": [1.234]}, "mark decimals"),
        ("n,v\n1,12%\n2,7%\n", {"v": ["12%", "7%"]}, "'12%' is not a plain number"),
        ("v,v\n1,2\n", {"v": [1], "v_1": [2]}, "repeats column names"),
        ('"a"\t"b"\n"r1"\t1\t2\n"r2"\t3\t4\n', {"column1": ["r1", "r2"], "b": [2, 4]}, ""),
        ('text\tn\n"Hi\t1\nho" she said\t2\n', {"text": ['"Hi', 'ho" she said']}, ""),
        ('part,n\n5" nail,1\n"a\nb",2\n7" nail,3\n', {"part": ['5" nail', "a\nb", '7" nail']}, ""),
        ("age, job\n39, State-gov\n50, Private\n", {"job": ["State-gov", "Private"]}, ""),
        ('n, job\n1, "a, b"\n2,"c"\n3, d\n', {"job": ["a, b", "c", "d"]}, ""),
        ("n,job\n1,a \n2,a\n", {"job": ["a ", "a"]}, "have spaces around them"),
        ("# a,b\n1,2\n", {"a": [1]}, ""),
        ("v\n1,5\n2\n3,25\n", {"v": [1.5, 2, 3.25]}, ""),
        ("town;n\nA;1.234\nB;987\n", {"n": [1.234, 987]}, "point that is taken to mark decimals"),
        ('w,c\n1.234,"1,2"\n', {"w": [1.234]}, "1,2 are taken for 1.2"),
        ("ip,n\n192.168.100.200,1\n", {"ip": ["192.168.100.200"]}, ""),
        (",0\n0,1\n1,0\n", {"0": [1, 0]}, "taken as the header"),
        ("yes\nno\nyes\n", {"column1": ["yes", "no", "yes"]}, "has no header"),
        ('"a" "s"\n"1" 1.5 "x y"\n"2" 2 "z"\n', {"a": [1.5, 2], "s": ["x y", "z"]}, ""),
        ("a,b\n1,2,\n3,4,\n", {"a": [1, 3], "b": [2, 4]}, ""),
        ("Device,X100\nRate,10\n\nt,v,w\n0,1.5,1\n1,2,3\n", {"v": [1.5, 2]}, "taken for a title"),
        ("ok;v;pet\nWAHR;#NV;None\nFALSCH;1;None\n", {"ok": [True, False], "v": [np.nan, 1], "pet": ["None"] * 2}, ""),
        ("y\n1\n\n3\n\n", {"y": [1, np.nan, 3]}, ""),
        ("a,b\n1,u\n,\n3,w\n", {"a": [1, np.nan, 3]}, ""),
    ],
)
def test_what_is_in_doubt_is_said(read, content, expected, said):
    same_values(read(content), expected)
    assert said in read.said


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"a,b\n1,2\n3,4\n5,6,7\n", "line 4 has 3 cells"),
        (b"a,b,c\n1,2,3\n4,5,6\n7,8", "line 4 has 2 cells"),
        (b'a,b\n1,"open\n2,x\n', "not closed"),
        (b'a,b\n1,"open\n2,"x"\n', "not closed"),
        (b"v\n1,a\n2,b\n3,c\n", "line 1 ('v') has 1 cell"),
        ("a,b\n1,2\n".encode("utf-16-le"), "--encoding"),
        (b"\n\n", "empty"),
        (b"a,b\n", "no rows"),
    ],
)
def test_what_cannot_be_right_is_refused(tmp_path, refused, content, words):
    (tmp_path / "t.csv").write_bytes(content)
    refused(tmp_path / "t.csv", "t.csv" if words != "no rows" else "", words)


def test_text_keeps_its_spelling_when_asked_and_in_appends(tmp_path, table, load):
    assert table("n,code\n1,1.50\n", dtype={"code": "text"})["code"].tolist() == ["1.50"]
    table("n,zip,note\n1,007,a\n")
    (tmp_path / "u.csv").write_text("zip,n\n12,2\n")
    grown = zl.ingest(tmp_path / "u.csv", load.repo.path, append=True)
    same_values(everything(grown), {"n": [1, 2], "zip": ["007", "12"], "note": ["a", None]})


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("n;v\n1;1.234,5\n", "n;v\n1;2.000\n", [1234.5, 2000]),
        ("n\tv\n1\t1,5\n", "n\tv\n1\t2,125\n", [1.5, 2.125]),
        ("n,v\n1,25/04/2021\n", "n,v\n1,03/04/2021\n", np.array(["2021-04-25", "2021-04-03"], "M8[D]")),
    ],
)
def test_an_append_reads_what_is_in_doubt_as_the_first_tables_had_it(tmp_path, table, load, first, second, expected):
    table(first)
    (tmp_path / "u.csv").write_text(second)
    grown = zl.ingest(tmp_path, load.repo.path, append=True)
    same_values(everything(grown), {"v": expected})
    assert grown.verify(sources=True) == []


@pytest.mark.parametrize("stray", ["?", "0x1F"])
def test_a_late_stray_cell_is_named_and_can_be_made_missing(tmp_path, table, refused, small_pages, stray):
    content = "a,b,y\n" + "0.5,1,0\n" * 3000 + f"0.5,{stray},0\n"
    assert np.isnan(table(content, fields={"x": "*", "y": "y"}, missing=stray)["x"][-1, 1])
    refused(tmp_path / "t.csv", f"line 3,002: '{stray}'", "--field b=b --dtype b=text", fields={"x": "*", "y": "y"})


def test_a_numeric_type_makes_words_missing(table):
    same_values(table("n,v\n1,001.50\n2,?\n", dtype={"v": "float32"}), {"v": np.array([1.5, np.nan], "f4")})


@settings(max_examples=40)
@given(st.lists(st.text('ab ,;"\n\ré', min_size=1, max_size=90), min_size=1, max_size=25), st.sampled_from(",;\t"))
def test_any_text_comes_back_as_python_wrote_it(tmp_path_factory, small_pages, texts, delimiter):
    folder = tmp_path_factory.mktemp("any")
    with open(folder / "t.csv", "w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [("number", "text", "k"), *((*each, 1) for each in enumerate(texts))]
        )
    found = everything(zl.ingest(folder / "t.csv", f"memory://{folder.name}"))
    assert found["text"].tolist() == texts and found["number"].tolist() == list(range(len(texts)))


@pytest.mark.parametrize("content", ['n,v\n1,"1,234"\n2,"2,500"\n3,\n', "n\tv\n1\t1,234\n2\t2,500\n3\t\n"])
def test_a_comma_that_could_mean_either_stops(tmp_path, table, content):
    with pytest.raises(zl.ZarrloaderError, match=r"(?s)v has numbers such as 1,234.*--decimal point.*--decimal comma"):
        table(content)
    same_values(table(content, decimal="point"), {"v": [1234, 2500, np.nan]})
    same_values(table(content, decimal="comma"), {"v": [1.234, 2.5, np.nan]})


@pytest.mark.parametrize(("other", "value"), [("0.5", 1234), ("1,234,567", 1234), ("0,5", 1.234)])
def test_another_column_tells_what_a_comma_means(table, other, value):
    assert table(f"n\tv\n{other}\t1,234\n")["v"].tolist() == [value]


def test_an_append_keeps_the_decimal_mark(tmp_path, table, load):
    table("n\tv\n1\t1,234\n", decimal="comma")
    (tmp_path / "u.csv").write_text("n\tv\n2\t2,500\n")
    assert everything(zl.ingest(tmp_path, load.repo.path, append=True), "v").tolist() == [1.234, 2.5]


def test_such_a_comma_stops_in_a_label_table_too(tmp_path, load, refused):
    (tmp_path / "raw").mkdir()
    np.save(tmp_path / "raw/a.npy", np.zeros(3)), np.save(tmp_path / "raw/b.npy", np.ones(3))
    (labels := tmp_path / "labels.csv").write_text('file,v\na.npy,"1,234"\nb.npy,"2,500"\n')
    refused(tmp_path / "raw", "--decimal comma", labels=labels)
    assert load(tmp_path / "raw", labels=labels, decimal="comma")["v"].tolist() == [1.234, 2.5]
    assert len(zl.ingest(tmp_path / "raw", load.repo.path, labels=labels, decimal="comma")) == 2


@pytest.mark.parametrize(("title", "word"), [("shop", "Subtotal"), ("sample", "Total"), ("a/b", "North Total")])
def test_a_subtotal_among_the_rows_stops(table, title, word):
    content = f"{title},year,sold\na,2020,3.5\nb,2020,4\n{word},2020,7.5\nc,2021,1\nd,2021,2\n"
    with pytest.raises(zl.ZarrloaderError, match=rf"line 4.*{word}.* has the sums") as error:
        table(content)
    field = re.search(r"--dtype '?(.+)=category", str(error.value))[1]
    assert table(content, dtype={field: "category"})[field].tolist() == ["a", "b", word, "c", "d"]


def test_a_class_that_is_called_total_is_a_row(read):
    assert len(read("eclipse,minutes\npartial,3\nannular,4\ntotal,2\npartial,5\n")["minutes"]) == 4


def test_tables_with_different_marks_each_tell_what_their_commas_mean(tmp_path, load, refused):
    (tmp_path / "a.tsv").write_text("n\tv\n0.5\t1,234\n")
    (tmp_path / "b.tsv").write_text("n\tv\n0,5\t1,234\n")
    assert load(tmp_path)["v"].tolist() == [1234, 1.234]
    (tmp_path / "c.tsv").write_text("n\tv\n1\t1,234\n")
    refused(tmp_path, "c.tsv", "--decimal")
