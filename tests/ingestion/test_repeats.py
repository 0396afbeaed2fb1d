"""The same ingest or write again returns the repository, and an overwrite discards nothing in silence."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest

import zarrloader as zl
from tests.support import everything


def save_week(path, week, rows=30):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, x=np.random.default_rng(week).random((rows, 3)), y=np.arange(rows) % 2)


def batches(count=3, last=0.0):
    reused = np.empty((400, 2))
    for number in range(count):
        reused[:] = np.random.default_rng(number).random((400, 2))
        reused[-1, -1] += last * (number == count - 1)
        yield {"x": reused, "label": ["a", "b"] * 200}


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def raw(tmp_path):
    for week in (1, 2):
        save_week(tmp_path / f"raw/week{week}.npz", week)
    return tmp_path / "raw"


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "seed": 3}, {"fields": {"z": "x"}, "codec": "zstd"}])
def test_the_same_ingest_again_writes_nothing(raw, tmp_path, options):
    zl.ingest(raw, tmp_path / "repo", **options).split({"train": 0.8, "test": 0.2})
    before = files_in(tmp_path / "repo")
    assert zl.ingest(raw, tmp_path / "repo", workers=1, **options).manifest().splits == {"train": 48, "test": 12}
    assert files_in(tmp_path / "repo") == before


def test_the_same_ingest_returns_a_repository_that_has_changed_since(raw, place):
    zl.ingest(raw, place).add_fields({"y": [5]}, rows=[0], replace=True).add_fields({"score": np.ones(60)})
    save_week(raw / "week3.npz", 3)
    zl.ingest(raw, place, append=True)
    os.utime(raw / "week1.npz", (1, 1))
    (raw / "week2.npz").rename(raw / "second.npz")
    repo = zl.ingest(shutil.copytree(raw, raw.parent / "moved"), place)
    assert len(repo) == 90
    assert repo.read([0])["y"][0] == 5


@pytest.mark.parametrize("store", ["raw/data.zarr", "raw/stores/data"])
@pytest.mark.parametrize("sources", ["raw", "raw/*"])
def test_a_repository_among_its_sources_is_no_source(tmp_path, monkeypatch, store, sources):
    monkeypatch.chdir(tmp_path)
    os.mkdir("raw")
    pd.DataFrame({"a": range(5), "b": 0.5}).to_csv("raw/table.csv", index=False)
    assert [len(zl.ingest(sources, store, append=append)) for append in (False, False, True)] == [5, 5, 5]


def test_a_guess_and_its_printed_command_are_the_same_call(tmp_path, ingest):
    for name in ("images/1", "images/2", "masks/1", "masks/2"):
        (tmp_path / "raw" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "raw" / name, np.full((4, 4), len(name)))
    _, (command, *_) = ingest("zarrloader ingest raw --to repo")
    assert ingest(command.replace(" --overwrite", ""))[0] == 0
    assert "nothing is written" in ingest.said


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shuffle": True}, "shuffle=False"),
        ({"codec": "zstd"}, "codec='auto'"),
        ({"dtype": {"x": "float32"}}, "--dtype x=float32"),
        ({"fields": {"x": "x"}}, "--field x=x"),
    ],
)
def test_other_options_are_refused(raw, tmp_path, options, cause):
    zl.ingest(raw, tmp_path / "repo")
    with pytest.raises(zl.ZarrloaderError, match=f"(?s)already exists.*{cause}.*--overwrite"):
        zl.ingest(raw, tmp_path / "repo", **options)


def test_other_sources_are_refused_with_the_command_that_was_meant(raw, tmp_path, ingest):
    zl.ingest(raw, "repo")
    with pytest.raises(zl.ZarrloaderError, match="made from week2.npz too"):
        zl.ingest(raw / "week1.npz", "repo")
    save_week(raw / "week3.npz", 3)
    status, (appending, _) = ingest("zarrloader ingest raw --to repo")
    assert status == 1 and "lacks rows of week3.npz" in ingest.said
    ingest(appending)
    assert len(zl.open("repo")) == 90
    save_week(raw / "week1.npz", 4)
    with pytest.raises(zl.ZarrloaderError, match="already exists.*week1.npz has changed"):
        zl.ingest(raw, "repo")


def test_a_skipped_file_counts_once_it_is_repaired(raw, tmp_path):
    (raw / "week3.npz").write_bytes(b"PK\3\4 cut short")
    for append in (False, False, True):
        assert len(zl.ingest(raw, tmp_path / "repo", on_error="skip", append=append)) == 60
    save_week(raw / "week3.npz", 3)
    with pytest.raises(zl.ZarrloaderError, match="lacks rows of week3.npz"):
        zl.ingest(raw, tmp_path / "repo", on_error="skip")


def test_a_label_table_must_be_as_it_was_or_as_it_was_corrected(tmp_path):
    (tmp_path / "raw").mkdir()
    for number in range(3):
        np.save(tmp_path / f"raw/{number}.npy", np.full(4, number))
    table = tmp_path / "labels.csv"
    table.write_text("file,label\n0.npy,cat\n1.npy,dog\n2.npy,cat\n")
    zl.ingest(tmp_path / "raw", tmp_path / "repo", labels=table).add_fields({"label": ["owl"]}, rows=[0], replace=True)
    repo = zl.ingest(tmp_path / "raw", tmp_path / "repo", labels=table)
    assert everything(repo, "label").tolist() == ["owl", "dog", "cat"]
    table.write_text("file,label\n0.npy,cat\n1.npy,cat\n2.npy,cat\n")
    with pytest.raises(zl.ZarrloaderError, match="differs from the stored label in 1 row"):
        zl.ingest(tmp_path / "raw", tmp_path / "repo", labels=table)


def test_a_weekly_append_with_that_weeks_labels_runs_twice(tmp_path):
    (tmp_path / "raw").mkdir()
    for week in (1, 1, 2, 2):
        for path in (tmp_path / f"raw/{week}a.npy", tmp_path / f"raw/{week}b.npy"):
            if not path.exists():
                np.save(path, np.full(4, week))
        (tmp_path / "labels.csv").write_text(f"file,label\n{week}a.npy,cat\n{week}b.npy,dog\n")
        repo = zl.ingest(tmp_path / "raw", tmp_path / "repo", labels=tmp_path / "labels.csv", append=True)
    assert everything(repo, "label").tolist() == ["cat", "dog"] * 2


def test_the_same_copy_of_a_repository_again(raw, tmp_path):
    source = zl.ingest(raw, tmp_path / "repo").path
    ids = [zl.ingest(source, tmp_path / "copy", shuffle=True).info()["id"] for _ in range(2)]
    assert ids[0] == ids[1]
    with pytest.raises(zl.ZarrloaderError, match="seed=0"):
        zl.ingest(source, tmp_path / "copy", shuffle=True, seed=1)


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_same_generator_again_writes_nothing(tmp_path, shuffle):
    repo = zl.write(batches(), tmp_path / "repo", shuffle=shuffle)
    repo.add_fields({"label": ["c"]}, rows=[3], replace=True).add_fields({"rank": np.ones(1200)}, rows=slice(None))
    zl.write({"x": np.zeros((1, 2)), "label": ["a"]}, repo.path, append=True)
    before = files_in(tmp_path / "repo")
    assert len(zl.write(batches(), repo.path, shuffle=shuffle)) == 1201
    for other in (batches(2), batches(4), batches(last=1.0), {"z": [1]}):
        with pytest.raises(zl.ZarrloaderError, match="already exists.*append=True"):
            zl.write(other, repo.path, shuffle=shuffle)
    with pytest.raises(zl.ZarrloaderError, match=f"shuffle={shuffle}"):
        zl.write(batches(), repo.path, shuffle=not shuffle)
    assert files_in(tmp_path / "repo") == before


def test_an_append_creates_the_repository(raw, place):
    assert zl.inspect(raw, place, append=True)["rows"] == 60
    assert [len(zl.ingest(raw, place, append=True)) for _ in range(2)] == [60, 60]
    assert [len(zl.write(batches(), f"{place}2", append=True)) for _ in range(2)] == [1200, 1200]


def first_of_none(number):
    return next(iter([])) if number == 2 else {"x": np.full((300, 2), float(number)), "label": ["a"] * 300}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("make", [lambda: map(first_of_none, range(4)), lambda: (first_of_none(n) for n in range(4))])
def test_stop_iteration_from_a_users_function_is_not_the_end_of_the_data(tmp_path, make, shuffle):
    with pytest.raises(RuntimeError) as error:
        zl.write(make(), tmp_path / "new", shuffle=shuffle)
    assert isinstance(error.value.__cause__, StopIteration)
    assert not (tmp_path / "new").exists()
    repo = zl.write(map(first_of_none, range(2)), tmp_path / "repo", shuffle=shuffle)
    for options in ({}, {"append": True}, {"append": True, "force": True}, {"overwrite": True}):
        with pytest.raises(RuntimeError):
            zl.write(make(), repo.path, shuffle=shuffle, **options)
    assert zl.open(repo.path).info()["id"] == repo.info()["id"]


@pytest.mark.parametrize(
    ("edit", "loss"),
    [
        (lambda repo: repo.add_fields({"score": np.ones(60)}), "values of score"),
        (lambda repo: repo.add_fields({"y": [7]}, rows=[0], replace=True), "values of y"),
        (lambda repo: repo.manifest().exclude(rows=[1]), "edits of the manifest default"),
    ],
)
def test_an_overwrite_that_would_lose_work_needs_force(raw, tmp_path, edit, loss):
    zl.ingest(raw, tmp_path / "repo").split({"train": 0.8, "test": 0.2})
    edit(zl.ingest(raw, tmp_path / "repo", overwrite=True))
    before = files_in(tmp_path / "repo")
    with pytest.raises(zl.ZarrloaderError, match=f"{loss}.*--force"):
        zl.ingest(raw, tmp_path / "repo", overwrite=True)
    with pytest.raises(zl.ZarrloaderError, match=f"{loss}.*--force"):
        zl.write({"x": [1]}, tmp_path / "repo", overwrite=True)
    assert files_in(tmp_path / "repo") == before
    assert zl.ingest(raw, tmp_path / "repo", overwrite=True, force=True).manifest().version == 1
