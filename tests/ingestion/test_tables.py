"""Label tables, joined to files and to samples."""

import numpy as np
import pytest

PLAIN = "file,kind,weight\ns10.npy,bête,2.5\ns1.npy,dog,1\ns2.npy,cat,\n"
FORMS = {
    "plain": PLAIN.encode(),
    "bom and crlf": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": PLAIN.replace("\n", "\r").encode(),
    "windows": PLAIN.encode("cp1252"),
    "unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "semicolons": PLAIN.replace(",", ";").replace("2.5", "2,5").encode(),
    "titles and blanks": f"sep=,\nMy study,,\nExported,2024\n,,\n\n{PLAIN},,\n\n".encode(),
    "no extension": PLAIN.replace(".npy", "").encode(),
    "full paths": PLAIN.replace("\ns", "\nC:\\data\\s").encode(),
    "quoted and spaced": PLAIN.replace("s1.npy,dog", '"s1.npy", "dog"').replace("cat", " cat ").encode(),
    "other files too": PLAIN.replace("weight\n", "weight\ns99.npy,fox,4\n").encode(),
    "units": PLAIN.replace("weight\n", "weight\n-,-,kg\n").encode(),
    "r row names": PLAIN.removeprefix("file,").replace("cat,", "cat,NA").encode(),
    "pandas index": ",kind,file,weight\n0,bête,s10.npy,2.5\n1,dog,s1.npy,1\n2,cat,s2.npy,\n".encode(),
}


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "raw").mkdir()
    for number in (1, 2, 10):
        np.save(tmp_path / f"raw/s{number}.npy", np.full((2, 3), number))
    return tmp_path / "raw"


def table(raw, content):
    (raw.parent / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return raw.parent / "labels.csv"


@pytest.mark.parametrize("form", FORMS)
def test_forms_that_spreadsheets_save(raw, load, form):
    found = load(raw, labels=table(raw, FORMS[form]))
    assert set(found) == {"x", "kind", "weight", "source_file", "source_row"}
    assert found["kind"].tolist() == ["dog", "cat", "bête"]
    np.testing.assert_array_equal(found["weight"], [1, np.nan, 2.5])


def test_an_empty_cell_is_announced_and_mixed_names_may_stay_text(raw, load, capsys):
    found = load(raw, labels=table(raw, "file,kind,dose\ns1,1,inf\ns2,2,\ns10,other,2.5\n"), dtype={"kind": "category"})
    assert found["kind"].tolist() == ["1", "2", "other"] and found["dose"][0] == np.inf
    assert "has no dose for s2.npy" in capsys.readouterr().err


def test_no_header_and_a_split_column(raw, load):
    assert load(raw, labels=table(raw, "s2,1\ns1,0\ns10,1\n"), sample_axis=0)["label"].tolist() == [0, 0, 1, 1, 1, 1]
    load(raw, labels=table(raw, "name,split\ns1,train\ns2,test\ns10,train\n"))
    assert load.repo.manifest().splits == {"test": 1, "train": 2}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("file,y\ns1,a\ns2,b\n", ["no label", "s10.npy"]),
        ("file,y\ns1,a\ns2,\ns10,b\n", ["no label", "s2.npy"]),
        ("file,y\ns1,a\ns2,b\ns10,c\ns2.npy,d\n", ["s2.npy", "lines 3 and 5"]),
        ("y\na\nb\nc\n", ["never by row order"]),
        ("file,y\ns1,0.5\ns2,high\ns10,3\n", ["line 3", "'high' is not a plain number", "--dtype y=text"]),
        ("file,y\ns1,a,b\ns2,b\ns10,c\n", ["line 2", "more cells"]),
        ("PK\x03\x04", ["workbook"]),
    ],
)
def test_mistakes_are_named(raw, refused, content, words):
    refused(raw, "labels.csv", *words, labels=table(raw, content))


def test_joined_by_sample_identifier(tmp_path, load, refused):
    np.savez(tmp_path / "a.npz", x=np.eye(4), cell=["c3", "c1", "c2", "c0"])
    labels = table(tmp_path / "a.npz", "id\tkind\n" + "".join(f"c{i}\tk{i}\n" for i in range(6)))
    assert load(tmp_path / "a.npz", labels=labels)["kind"].tolist() == ["k3", "k1", "k2", "k0"]
    refused(tmp_path / "a.npz", "no label", "c3", labels=table(labels, "id,kind\nc0,a\nc1,a\nc2,a\nc7,a\nc8,a\n"))
