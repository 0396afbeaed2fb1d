"""Appending files to a repository."""

import json
import os
import shutil

import numpy as np
import pytest
import xarray as xr

import zarrloader as zl
from tests.support import everything, rows_of, same_bits, small_ingest, write_parts


@pytest.fixture
def start(tmp_path):
    arrays = write_parts(tmp_path / "raw", 333, 3, sparse=True)
    return small_ingest(tmp_path / "raw", tmp_path / "repo"), arrays


def grow(tmp_path, rows=150, first=3, **options):
    arrays = write_parts(tmp_path / "raw", rows, 1, 11, first, sparse=True)
    return zl.ingest(tmp_path / "raw", tmp_path / "repo", append=True, **options), arrays


def test_old_rows_codes_manifests_and_readers_stay_valid(start, tmp_path):
    repo, old = start
    before = repo.split({"train": 0.8, "test": 0.2}, stratify="label", window="8KB").exclude(rows=[5])
    running, unopened = iter(repo.loader("train", 8, return_rows=True)), zl.open(repo.path)
    head = [next(running)]
    loader = repo.loader("train", 8)
    state = loader.state_dict(consumed=3)
    (_, first), (grown, second) = grow(tmp_path), grow(tmp_path, 7, 4)

    assert rows_of([*head, *running]) == before.order("train", 0).tolist()
    same_bits(everything(unopened, "counts"), old["counts"])
    for name in old:
        assert everything(grown, name).tolist() == np.concatenate([old[name], first[name], second[name]]).tolist()
    assert grown.categories("label")[:6] == repo.categories("label") and len(grown.categories("label")) == 11
    same_bits(xr.open_zarr(repo.path)["x"].values, everything(grown, "x"))

    after = grown.manifest()
    assert after.version == before.version + 2 and sum(after.splits.values()) == 489
    assert before.diff(after) == {(None, "train"): 126, (None, "test"): 31}
    assert grown.manifest("default@3").order("train", 1).tolist() == before.order("train", 1).tolist()
    resumed = grown.loader("train", 8, return_rows=True)
    resumed.load_state_dict(state)
    assert rows_of(resumed) == before.order("train", 0)[24:].tolist()
    assert grown.verify(sources=True) == []

    fresh = small_ingest(tmp_path / "raw", tmp_path / "fresh")
    assert fresh.info()["id"] != repo.info()["id"]
    rules_alone = {
        key: value for key, value in json.loads(after.export()).items() if key in ("format", "data", "rules", "order")
    }
    assert grown.commit(rules_alone | {"name": "replayed"}).diff(after) == {}


def test_new_rows_join_their_group(start, tmp_path):
    repo, old = start
    repo.split({"train": 0.6, "test": 0.4}, group="patient")
    np.savez(
        tmp_path / "raw/again.npz", **old | {"x": old["x"] + 1, "counts": old["counts"] + np.eye(333, 200, dtype="i4")}
    )
    manifest = zl.ingest(tmp_path / "raw", repo.path, append=True).manifest()
    assert not [problem for problem in manifest.check() if "leak" in problem]
    assert manifest.splits == {name: 2 * count for name, count in repo.manifest("default@2").splits.items()}


def test_only_new_files_are_taken(start, tmp_path, capsys):
    repo, old = start
    os.utime(tmp_path / "raw/part_0.npz", (1, 1))
    moved = shutil.copytree(tmp_path / "raw", tmp_path / "moved")
    for source in (tmp_path / "raw", moved):
        assert len(zl.ingest(source, repo.path, append=True)) == 333
        assert "nothing new" in capsys.readouterr().err
    changed = {key: values[:111] for key, values in old.items()} | {"x": old["x"][:111] + 1}
    np.savez(moved / "part_0.npz", **changed)
    assert zl.ingest(moved, repo.path, append=True).read([-1])["source_file"][0] == "../moved/part_0.npz"
    np.savez(tmp_path / "raw/part_0.npz", **changed)
    with pytest.raises(zl.ZarrloaderError, match="part_0.npz has changed"):
        zl.ingest(tmp_path / "raw", repo.path, append=True)


def test_files_that_do_not_fit_change_nothing(start, tmp_path):
    repo, old = start
    for change, message in (
        ({"x": old["x"][:, :3]}, "x is 16"),
        ({"x": old["x"].astype("f8") / 3}, "does not fit float32"),
    ):
        np.savez(tmp_path / "raw/new.npz", **old | change)
        with pytest.raises(zl.ZarrloaderError, match=message):
            zl.ingest(tmp_path / "raw", repo.path, append=True)
    assert zl.open(repo.path).verify() == [] and len(zl.open(repo.path)) == 333


def test_an_append_reads_folders_as_the_first_ingest_did(tmp_path):
    for name in ("train/a/1", "test/b/1", "train/c/2"):
        (tmp_path / "raw" / name).parent.mkdir(parents=True)
        np.save(tmp_path / "raw" / name, np.ones((2, 2)))
        if name == "test/b/1":
            zl.ingest(tmp_path / "raw", tmp_path / "repo")
    repo = zl.ingest(tmp_path / "raw/train/c/2.npy", tmp_path / "repo", append=True)
    assert everything(repo, "label").tolist() == ["b", "a", "c"] and repo.manifest().splits == {"test": 1, "train": 2}
