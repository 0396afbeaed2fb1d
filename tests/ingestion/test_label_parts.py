"""Labels in several tables, and lists of names as splits."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import zarrloader as zl


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made(name):
    path = Path("raw", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def pictures(names):
    for name in names.split():
        pixels = np.random.default_rng(list(name.encode())).integers(0, 255, (2, 3, 3), dtype="u1")
        Image.fromarray(pixels).save(made(f"{name}.png"))


def text(name, *lines):
    made(name).write_text("".join(f"{line}\n" for line in lines))
    return f"raw/{name}"


def column(repo, field):
    """By the name of each row's file, without its extension."""
    found = repo.read(slice(None), [field, "source_file"])
    values = [
        each.tolist() if np.ndim(each) else None if pd.isna(each) else each
        for each in found[field].tolist()
        for each in [np.asarray(each) if isinstance(each, list) else each]
    ]
    return dict(zip((name.rpartition(".")[0] for name in found["source_file"]), values))


def splits(repo):
    manifest, files = repo.manifest(), repo.read(slice(None), "source_file")["source_file"]
    return {name: " ".join(Path(files[row]).stem for row in manifest.rows(name)) for name in manifest.splits}


def stays(repo, labels, source="raw"):
    """The sources still give the rows, and the same call returns the repository."""
    assert repo.verify(sources=True) == []
    assert len(zl.ingest(source, repo.path, labels=labels)) == len(repo)


def test_a_split_without_lines_has_missing_labels():
    pictures("train/a train/b test/c")
    labels = [text("labels.csv", "id,y", "b,7", "a,5"), text("sample_submission.csv", "id,y", "c,0")]
    repo = zl.ingest("raw", "repo", labels=labels)
    assert column(repo, "y") == {"test/c": None, "train/a": 5, "train/b": 7}
    stays(repo, labels)

    pictures("test/d")
    assert column(zl.ingest("raw", "repo", append=True), "y")["test/d"] is None
    pictures("train/e")
    with pytest.raises(zl.ZarrloaderError, match="labels.csv.*train/e.png"):
        zl.ingest("raw", "repo", append=True)


def test_half_a_split_without_lines_stops(refused):
    pictures("train/a train/b test/c test/d")
    refused("raw", "no label for 1 file", "test/d.png", labels=text("labels.csv", "id,y", "a,1", "b,2", "c,3"))


def test_a_sample_submission_alone_is_no_table_of_labels(refused):
    pictures("a b")
    refused("raw", "sample submission", labels=text("sample_submission.csv", "id,y", "a,0", "b,0"))


@pytest.mark.parametrize("name", ["trainLabels.csv", "train/labels.csv", "labels.csv"])
def test_names_that_start_anew_in_each_split(name):
    pictures("train/1 train/2 train/3 test/1")
    repo = zl.ingest("raw", "repo", labels=text(name, "id,y", "1,a", "2,b", "3,c"))
    assert column(repo, "y") == {"test/1": None, "train/1": "a", "train/2": "b", "train/3": "c"}
    pictures("test/2")
    repo = zl.ingest("raw", "repo", append=True)
    assert column(repo, "y")["test/2"] is None
    assert repo.verify(sources=True) == []


def test_the_names_of_tables_declare_splits():
    pictures("a b c d")
    text("train.csv", "id,age,y", "a,30,x", "c,31,z")
    text("test.csv", "age,id", "40,b")
    repo = zl.ingest("raw", "repo", labels="raw/*.csv")
    assert splits(repo) == {"train": "a c", "test": "b", "unlisted": "d"}
    assert column(repo, "age") == {"a": 30, "b": 40, "c": 31, "d": None}
    assert column(repo, "y") == {"a": "x", "b": None, "c": "z", "d": None}
    stays(repo, "raw/*.csv")


def test_one_table_declares_no_split_by_its_name():
    pictures("a b")
    assert splits(zl.ingest("raw", "repo", labels=text("train.csv", "id,y", "a,1", "b,2"))) == {"all": "a b"}


@pytest.mark.parametrize("title", ["split", "Set"])
def test_a_column_of_splits(title):
    pictures("a b")
    repo = zl.ingest("raw", "repo", labels=text("meta.csv", f"id,{title}", "a,test", "b,train"))
    assert splits(repo) == {"test": "a", "train": "b"}
    pictures("c")
    with pytest.raises(zl.ZarrloaderError, match="c.png"):
        zl.ingest("raw", "repo", append=True)


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"validation_list": "b", "testing_list": "c.png d.png"}, {"train": "a", "validation": "b", "testing": "c d"}),
        ({"train": "a gone", "val": "b"}, {"train": "a", "val": "b", "unlisted": "c d"}),
        ({"train": "a", "trainval": "a b", "val": "b", "test": "c d"}, {"train": "a", "val": "b", "test": "c d"}),
        ({"train": "a b c d", "val": "b"}, {"train": "a c d", "val": "b"}),
        ({"8k.trainImages": "a b", "8k.devImages": "c d"}, {"train": "a b", "dev": "c d"}),
        ({"query": "d"}, {"train": "a b c", "query": "d"}),
    ],
)
def test_lists_declare_splits(lists, expected):
    pictures("a b c d")
    labels = [text(f"{name}.txt", *names.split()) for name, names in lists.items()]
    repo = zl.ingest("raw", "repo", labels=labels)
    assert splits(repo) == expected
    stays(repo, labels)


@pytest.mark.parametrize("lists", [{"train": "a b", "test": "b c"}, {"test": "a b", "train": "b"}])
def test_lists_that_overlap_are_refused(refused, lists):
    pictures("a b c")
    labels = [text(f"{name}.txt", *names.split()) for name, names in lists.items()]
    refused("raw", "train.txt", "test.txt", "both list b.png", labels=labels)


def test_lists_place_appended_files_and_a_changed_list_is_noticed():
    pictures("a b")
    zl.ingest("raw", "repo", labels=text("val.txt", "b", "d"))
    pictures("c")
    zl.ingest("raw", "repo", append=True)
    pictures("d")
    assert splits(zl.ingest("raw", "repo", append=True)) == {"train": "a c", "val": "b d"}
    with pytest.raises(zl.ZarrloaderError, match="differs from the stored split in 1 row"):
        zl.ingest("raw", "repo", labels=text("val.txt", "a", "b", "d"))


def test_a_list_takes_files_out_of_a_training_folder_only():
    pictures("train/a train/b test/c")
    labels = [text("val.txt", "b"), text("train.txt", "a", "c")]
    repo = zl.ingest("raw", "repo", labels=labels)
    assert splits(repo) == {"train": "a", "val": "b", "test": "c"}
    stays(repo, labels)


def chapter(number, *sentences):
    pictures(" ".join(f"{number}/{number}-{line}" for line in range(len(sentences))))
    text(f"{number}/{number}.trans.txt", *(f"{number}-{line} {each}" for line, each in enumerate(sentences)))


def test_a_transcript_for_each_folder():
    chapter(1, "SO IT, WAS", "NO")
    chapter(2, "ONE TWO", "SIX TEN")
    zl.ingest("raw", "repo", labels="raw/*/*.trans.txt")
    chapter(3, "A NEW ONE")
    repo = zl.ingest("raw", "repo", append=True)
    assert list(column(repo, "trans").values()) == ["SO IT, WAS", "NO", "ONE TWO", "SIX TEN", "A NEW ONE"]
    stays(repo, "raw/*/*.trans.txt")


def test_tables_in_an_archive():
    chapter(1, "YES")
    chapter(2, "NO")
    with zipfile.ZipFile("raw.zip", "w") as archive:
        for path in Path("raw").glob("*/*"):
            archive.write(path)
    shutil.rmtree("raw")
    repo = zl.ingest("raw.zip", "repo", labels="raw.zip/raw/*/*.txt")
    assert list(column(repo, "trans").values()) == ["YES", "NO"]
    stays(repo, "raw.zip/raw/*/*.txt", "raw.zip")


@pytest.mark.parametrize("place", ["gcs"], indirect=True)
def test_a_glob_in_a_bucket(place):
    import fsspec

    pictures("a b")
    for name, line in {"train": "a,1", "test": "b,2"}.items():
        with fsspec.open(f"{place}/{name}.csv", "w") as file:
            file.write(f"id,y\n{line}\n")
    repo = zl.ingest("raw", "repo", labels=f"{place}/*.csv")
    assert column(repo, "y") == {"a": 1, "b": 2}
    assert repo.verify(sources=True) == []


def test_tables_that_overlap_must_agree(refused):
    pictures("a b")
    first = text("one.csv", "id,y", "a,1", "b,2")
    assert column(zl.ingest("raw", "repo", labels=[first, text("two.csv", "id,y", "b,2")]), "y") == {"a": 1, "b": 2}
    refused("raw", "y of b.png is '2' in", "'3' in", labels=[first, text("two.csv", "id,y", "b,3")])
    refused("raw", "No column of", "two.csv", labels=[first, text("two.csv", "id,z", "q,3")])


@pytest.mark.parametrize(
    ("lines", "other_fields"),
    [
        (["id,Class", "c,dog", "d,cat"], set()),
        (["c\tdog\t4", "d\tcat\t5"], {"column3"}),
        (["id,box", "c,dog 1 2", "d,cat 3 4"], {"box"}),
    ],
)
def test_class_folders_and_a_table_make_one_field(lines, other_fields):
    pictures("train/cat/a train/dog/b val/c val/d test/e")
    options = {"labels": text("val.txt", *lines), "path_fields": "split/label?/..."}
    repo = zl.ingest("raw", "repo", **options)
    assert list(column(repo, "label").values()) == [None, "cat", "dog", "dog", "cat"]
    assert set(repo.fields) == {"image", "split", "label", "source_file", "source_row", *other_fields}
    assert repo.verify(sources=True) == []
    assert len(zl.ingest("raw", "repo", **options)) == 5


def test_numbered_tables_go_through_the_one_that_names_the_files():
    pictures("a b")
    text("images.txt", "1 b.png", "2 a.png")
    text("image_class_labels.txt", "1 7", "2 8")
    text("train_test_split.txt", "2 1", "1 0")
    text("boxes.txt", "1 0.5 1.5", "2 2.5 3.5")
    repo = zl.ingest("raw", "repo", labels="raw/*.txt")
    assert column(repo, "image_class") == {"a": 8, "b": 7}
    assert column(repo, "boxes_2") == {"a": 3.5, "b": 1.5}
    assert splits(repo) == {"train": "a", "test": "b"}
    stays(repo, "raw/*.txt")


def test_a_table_about_groups_that_another_table_names():
    pictures("a b c")
    labels = [text("scans.csv", "file,patient", "a,1", "b,2", "c,1"), text("ages.csv", "patient,age", "2,50", "1,40")]
    assert column(zl.ingest("raw", "repo", labels=labels), "age") == {"a": 40, "b": 50, "c": 40}


def test_several_captions_for_each_image():
    pictures("a b")
    labels = text(
        "token.txt", "a.png#0\tA dog runs", "b.png#0\tIt is red", "a.png#1\tOne, two dogs", "b.png#1\tA red bus"
    )
    repo = zl.ingest("raw", "repo", labels=labels)
    assert column(repo, "label") == {"a": "A dog runs\nOne, two dogs", "b": "It is red\nA red bus"}
    stays(repo, labels)


def test_a_line_for_each_box():
    pictures("a b c d")
    labels = text("boxes.csv", "id,site,x,y", "a,n,1,2", "a,n,3,4", "b,s,5,6", "b,s,7,8.5", "c,s,,")
    repo = zl.ingest("raw", "repo", labels=labels)
    assert column(repo, "y") == {"a": [2, 4], "b": [6, 8.5], "c": [], "d": []}
    assert column(repo, "site") == {"a": "n", "b": "s", "c": "s", "d": None}
    stays(repo, labels)
    pictures("e")
    assert column(zl.ingest("raw", "repo", append=True), "y")["e"] == []


@pytest.mark.parametrize("key", ["{}", "raw/train/{}/"])
def test_a_table_about_folders(key):
    pictures("train/p01/a train/p01/b train/p02/a test/p03/a")
    options = {"labels": text("train.csv", "case,y", f"{key.format('p02')},0", f"{key.format('p01')},1")}
    repo = zl.ingest("raw", "repo", path_fields="split/_", **options)
    assert list(column(repo, "y").values()) == [None, 1, 1, 0]
    assert repo.verify(sources=True) == []


def test_two_classes_for_each_file_are_tags_only_if_that_is_said(refused):
    pictures("a b")
    labels = text("tags.csv", "id,tag", "a,x", "b,y", "a,y", "b,z")
    refused("raw", "repeated", "multihot", labels=labels)
    repo = zl.ingest("raw", "repo", labels=labels, dtype={"tag": "multihot"})
    assert column(repo, "tag") == {"a": [1, 1, 0], "b": [0, 1, 1]}


def test_tables_for_each_split_go_by_ids_that_start_anew():
    text("X_train.csv", "id,a", "0,0.5", "1,1.5", "2,2.5")
    text("X_test.csv", "id,a", "0,3.5", "1,4.5")
    labels = text("y_train.csv", "id,target", "2,0", "0,1", "1,2")
    repo = zl.ingest("raw", "repo", labels=labels)
    found = repo.read(slice(None))
    assert found["a"].tolist() == [3.5, 4.5, 0.5, 1.5, 2.5]
    np.testing.assert_array_equal(found["target"], [np.nan, np.nan, 1, 2, 0])
    stays(repo, labels)


def test_parts_with_a_key_of_several_columns():
    np.savez(made("a.npz"), x=np.eye(6), subject=[1, 1, 2, 2, 3, 3], trial=[1, 2] * 3)
    for subject in (1, 2, 3):
        text(f"s{subject}.csv", "subject,trial,y", f"{subject},2,b{subject}", f"{subject},1,a{subject}")
    repo = zl.ingest("raw", "repo", labels="raw/s*.csv")
    assert repo.read(slice(None))["y"].tolist() == ["a1", "b1", "a2", "b2", "a3", "b3"]


def test_cells_mean_what_they_mean_in_a_data_table():
    pictures("a b")
    labels = text("t.csv", "file,zip,day,dose", "a,01234,2021-03-25,-200", "b,99501,2021-03-26,1.5")
    as_labels = zl.ingest("raw", "labels", labels=labels, missing=["-200"]).read(slice(None))
    as_data = zl.ingest(labels, "data", missing=["-200"]).read(slice(None))
    assert as_labels["zip"].tolist() == ["01234", "99501"]
    for name in ("zip", "day", "dose"):
        np.testing.assert_array_equal(as_labels[name], as_data[name], strict=True)


def test_add_fields_takes_a_table_in_parts():
    pictures("a b")
    repo = zl.ingest("raw", "repo")
    text("1.csv", "file,y", "b,2")
    text("2.csv", "file,y", "a,1")
    assert column(repo.add_fields("raw/*.csv"), "y") == {"a": 1, "b": 2}


def test_a_data_frame_is_no_name_of_a_table(refused):
    refused("raw", "was given data (DataFrame)", labels=pd.DataFrame({"y": [1]}))


PAIRED = {"x": "X.csv::a", "y": "y.csv::target"}


@pytest.mark.parametrize("key", ["id", "PassengerId", "name", ""])
def test_paired_tables_are_joined_by_their_ids(key):
    text("X.csv", f"{key},a", "0,0.5", "1,1.5", "2,2.5")
    text("y.csv", f"{key},target", "2,20", "0,0", "1,10")
    repo = zl.ingest("raw", "repo", fields=PAIRED)
    assert repo.read(slice(None))["y"].tolist() == [0, 10, 20]
    assert repo.verify(sources=True) == []


@pytest.mark.parametrize("ids", ["0 1 3", "1 0 0"])
def test_paired_tables_with_other_ids_are_refused(refused, ids):
    text("X.csv", "id,a", "0,0.5", "1,1.5", "2,2.5")
    text("y.csv", "id,target", *(f"{each},1" for each in ids.split()))
    refused("raw", "X.csv and y.csv both have the column id", "--labels", fields=PAIRED)


@pytest.mark.parametrize("name", ["shapes.csv", "license_plates.csv"])
def test_a_label_table_is_not_taken_for_checksums_or_a_licence(name):
    pictures(" ".join(stems := "abcdefghijkl"))
    text(name, "file,label", *(f"{stem}.png,{'xy'[stem < 'e']}" for stem in stems))
    with pytest.raises(zl.ZarrloaderError, match=f"--labels raw/{name}"):
        zl.ingest("raw", "repo")
