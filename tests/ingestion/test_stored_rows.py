"""An append of what is stored already adds nothing."""

import os
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import zarrloader as zl
from tests.ingestion.test_repeats import batches, save_week
from tests.support import everything
from zarrloader.store.reader import ArrayReader

LOG = pd.DataFrame({"id": range(100), "a": np.random.default_rng(0).normal(size=100).round(3), "kind": ["p", "q"] * 50})


@pytest.fixture
def append(tmp_path, monkeypatch):
    """Run a weekly script's append on the folder raw."""
    monkeypatch.chdir(tmp_path)
    os.mkdir("raw")
    return lambda **options: zl.ingest("raw", "repo", append=True, **options)


def save(table, name="log.csv"):
    table.to_parquet(f"raw/{name}") if name.endswith("parquet") else table.to_csv(f"raw/{name}", index=False)


def ids(repo):
    return everything(repo, "id").tolist()


@pytest.mark.parametrize("shuffle", [False, True])
def test_copies_and_renamed_files_add_nothing(tmp_path, place, shuffle, capsys):
    raw = tmp_path / "raw"
    for week in (1, 2):
        save_week(raw / f"week{week}.npz", week)
    zl.ingest(raw, place, shuffle=shuffle).add_fields({"y": [9]}, rows=[0], replace=True)
    shutil.copy(raw / "week1.npz", raw / "copy.npz")
    (raw / "week2.npz").rename(raw / "week9.npz")
    assert len(zl.ingest(raw, place, append=True)) == 60
    assert "copy.npz (as week1.npz), week9.npz (as week2.npz)" in capsys.readouterr().err
    save_week(raw / "week3.npz", 3)
    assert zl.inspect(raw, place, append=True)["rows"] == 30
    repo = zl.ingest(raw, place, append=True, shuffle=shuffle)
    assert everything(repo, "source_file")[60:].tolist() == ["week3.npz"] * 30
    assert np.sort(everything(repo, "x")[60:, 0]).tolist() == np.sort(np.load(raw / "week3.npz")["x"][:, 0]).tolist()
    (raw / "copy.npz").unlink()
    assert repo.verify(sources=True) == []


def test_force_appends_a_copy(append, tmp_path):
    save(LOG)
    append()
    save(LOG, "again.csv")
    assert len(append(force=True)) == 200
    assert len(append(force=True)) == 200


def test_a_copy_under_another_split_or_class_is_still_a_copy(append, tmp_path):
    save_week(tmp_path / "raw/train/a.npz", 1)
    save_week(tmp_path / "raw/test/b.npz", 2)
    append()
    shutil.copy("raw/test/b.npz", "raw/train/c.npz")
    assert append().manifest().splits == {"test": 30, "train": 30}


def test_files_that_only_begin_or_end_alike_are_new(append):
    x = np.random.default_rng(0).random((20, 3))
    np.save("raw/0.npy", x)
    append()
    for number, row in enumerate((0, 10, 19), 1):
        np.save(f"raw/{number}.npy", x + (np.arange(20) == row)[:, None])
    np.save("raw/longer.npy", np.concatenate([x, x]))
    assert len(append()) == 120


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_table_that_grows_adds_its_new_rows(append, name, shuffle):
    save(LOG[:50], name)
    before = append(shuffle=shuffle).split({"train": 0.8, "test": 0.2})
    for stop in (70, 70, 100):
        save(LOG[:stop], name)
        repo = append(shuffle=shuffle)
        assert sorted(ids(repo)) == list(range(stop))
    assert everything(repo, "source_row").tolist() == ids(repo)
    assert repo.categories("source_file") == [name]
    assert before.diff(repo.manifest()) == {(None, "train"): 40, (None, "test"): 10}
    assert repo.verify(sources=True) == []


def test_a_table_may_gain_rows_anywhere(append):
    save(LOG[20:60:2])
    append()
    save(pd.concat([LOG, LOG[30:31]])[::-1])
    repo = append()
    assert sorted(ids(repo)) == sorted([*range(100), 30])
    assert len(set(everything(repo, "source_row").tolist())) == 101
    assert repo.verify(sources=True) == []
    save(LOG)
    assert "lacks 1 of the 101 rows" in repo.verify(sources=True)[0]


def test_exports_that_each_hold_the_earlier_ones(append):
    for stop, name in ((40, "log.csv"), (60, "b.csv"), (50, "backup.csv"), (80, "c.csv"), (90, "log.csv")):
        save(LOG[:stop], name)
        repo = append()
    assert ids(repo) == list(range(90))
    assert (
        everything(repo, "source_file").tolist()
        == ["log.csv"] * 40 + ["b.csv"] * 20 + ["c.csv"] * 20 + ["log.csv"] * 10
    )
    assert repo.verify(sources=True) == []


def test_a_grown_table_that_comes_with_its_copies(append):
    save(LOG[:40])
    append()
    for stop, name in ((80, "copy.csv"), (60, "earlier.csv"), (80, "log.csv")):
        save(LOG[:stop], name)
    for _ in range(2):
        repo = append()
        assert ids(repo) == list(range(80))
    assert repo.categories("source_file") == ["log.csv"]
    assert repo.verify(sources=True) == []


def test_a_table_without_rows_blocks_nothing(append):
    save(LOG[:40])
    save(LOG[:0], "later.csv")
    append()
    assert len(zl.ingest("raw", "repo")) == 40
    save(LOG[:0], "quiet_week.csv")
    assert len(append()) == 40
    save(LOG[40:], "later.csv")
    assert ids(append()) == list(range(100))
    save(LOG[:0])
    with pytest.raises(zl.ZarrloaderError, match="log.csv has changed"):
        append()


def test_a_log_that_was_renamed_and_begun_anew(append):
    save(LOG[:40])
    append()
    save(LOG[:50], "log.1.csv")
    save(LOG[50:70])
    append()
    save(LOG[50:])
    os.rename("raw/log.1.csv", "raw/log.2.csv")
    assert sorted(ids(append())) == list(range(100))


def test_a_table_with_a_changed_row_is_refused(append):
    save(LOG[:50])
    append()
    save(LOG[:50], "backup.csv")
    save(LOG.assign(a=LOG.a.mask(LOG.id == 7, 0.0)))
    with pytest.raises(zl.ZarrloaderError, match="log.csv has changed.*still has 49 of the stored rows"):
        append()


def test_a_sample_is_stored_only_if_its_class_is_equal_too(append):
    for number, folder in enumerate(("cat", "dog")):
        os.mkdir(f"raw/{folder}")
        np.save(f"raw/{folder}/1.npy", np.full((3, 3), number))
    append()
    shutil.copy("raw/cat/1.npy", "raw/cat/2.npy")
    shutil.copy("raw/cat/1.npy", "raw/dog/3.npy")
    repo = append()
    assert everything(repo, "source_file").tolist() == ["cat/1.npy", "dog/1.npy", "dog/3.npy"]
    assert repo.verify(sources=True) == []


def test_a_sample_is_stored_only_if_its_partner_is_equal_too(append):
    def save_pair(name, x, y):
        np.save(f"raw/{name}_x.npy", np.full((3, 3), x))
        np.save(f"raw/{name}_y.npy", np.full((3, 3), y))

    save_pair("a", 1, 2)
    append(fields={"x": "{_}_x.npy", "y": "{_}_y.npy"}, sample_axis="none")
    save_pair("b", 1, 2)
    save_pair("c", 1, 3)
    repo = append()
    assert everything(repo, "y")[:, 0, 0].tolist() == [2, 3]
    assert len(append()) == 2
    assert repo.verify(sources=True) == []


def test_an_append_of_new_files_reads_no_stored_values(append, tmp_path, monkeypatch):
    for week in (1, 2):
        save_week(tmp_path / f"raw/{week}.npz", week)
    append()
    save_week(tmp_path / "raw/3.npz", 3)
    taken, take = [], ArrayReader.take
    monkeypatch.setattr(ArrayReader, "take", lambda self, rows: taken.append(self.spec.path) or take(self, rows))
    assert len(append()) == 90
    assert taken == []


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_write_that_equals_an_earlier_one_adds_nothing(tmp_path, shuffle):
    def write(data, **options):
        return zl.write(data, tmp_path / "repo", append=True, shuffle=shuffle, **options)

    def joined(parts):
        return np.concatenate([batch["x"].copy() for batch in parts])

    write(batches(1))
    write(batches())
    assert len(write(batches())) == 1200
    assert len(write({"label": ["a", "b"] * 600, "x": joined(batches())})) == 1200
    # This begins with all of the first write, and then differs from the second.
    last = everything(write(batches(last=1.0)))
    in_order = last["x"][1200:][np.argsort(last["source_row"][1200:])]
    assert in_order.tolist() == joined(batches(last=1.0))[400:].tolist()
    assert len(write(batches(2))) == 2400
    assert len(write(batches(1), force=True)) == 2800


def test_sparse_ragged_and_missing_values_are_recognised(tmp_path):
    data = {
        "counts": scipy.sparse.random(20, 50, 0.1, "csr", random_state=0),
        "tokens": [np.arange(number % 4) for number in range(20)],
        "name": [None, "b"] * 10,
        "day": np.array(["NaT", "2020-01-01"] * 10, "datetime64[D]"),
    }
    zl.write(data, tmp_path / "repo")
    assert len(zl.write(data | {"counts": data["counts"].toarray()}, tmp_path / "repo", append=True)) == 20
    assert len(zl.write(data | {"name": ["None", "b"] * 10}, tmp_path / "repo", append=True)) == 40


@pytest.mark.parametrize("name", ["b (1)", "b copy 2", "b - Copy (2)", "Copy of b"])
def test_a_copy_that_arrives_with_its_original_stops_the_run(append, name):
    for number, stem in enumerate("ab"):
        np.save(f"raw/{stem}.npy", np.random.default_rng(number).random((20, 3)))
    shutil.copy("raw/b.npy", f"raw/{name}.npy")
    with pytest.raises(zl.ZarrloaderError, match="is a copy of b.npy") as refusal:
        append()
    (command,) = [line for line in str(refusal.value).splitlines() if "--ignore" in line]
    assert len(append(ignore=shlex.split(command.partition("--ignore")[2])[0])) == 40
    assert len(zl.ingest("raw", "twice", force=True)) == 60


def test_a_file_that_is_only_named_like_a_copy_is_taken(append):
    for number, stem in enumerate(["b", "b (1)"]):
        np.save(f"raw/{stem}.npy", np.random.default_rng(number).random((20, 3)))
    assert len(append()) == 40
