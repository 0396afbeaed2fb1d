"""Ingests whose sources are repositories: joining several, and shuffling one within its splits."""

import json

import numpy as np
import pytest

import zarrloader as zl
from tests.support import digests, everything, run_printed, same_values, small_ingest, write_parts


def names_by_split(repo):
    names, manifest = everything(repo, "name"), repo.manifest()
    return {split: sorted(names[manifest.rows(split)]) for split in manifest.splits}


@pytest.fixture
def other(tmp_path):
    write_parts(tmp_path / "raw", 500, 2, classes=8, first=3, sparse=True)
    other = small_ingest(tmp_path / "raw", tmp_path / "other")
    other.split({"train": 0.5, "val": 0.5})
    return other


def test_a_shuffled_copy_keeps_all_and_has_each_split_in_one_run(repo, place):
    repo.manifest().exclude(rows="10-19")
    repo = repo.add_fields({"score": np.arange(1200.0)})
    copy = small_ingest(repo.path, place, 4096, 1 << 17, shuffle=True)
    origin = everything(copy, "score").astype(int)
    same_values(everything(copy), repo.read(origin))
    assert copy.fields == repo.fields and copy.categories("label") == repo.categories("label")
    assert names_by_split(copy) == names_by_split(repo) and (np.diff(origin[:900]) < 0).mean() > 0.4
    for split in ("train", "test"):
        assert (np.diff(copy.manifest().rows(split)) == 1).all()
    assert copy.verify(sources=True) == []


def test_later_appends_are_split_as_the_original_would_have(repo, tmp_path):
    copy = zl.ingest(repo.path, tmp_path / "copy", shuffle=True)
    write_parts(tmp_path / "more", 600, 1, first=7, sparse=True)
    assert zl.ingest(tmp_path / "more", copy.path, append=True).manifest().splits == {"train": 1440, "test": 360}


@pytest.mark.parametrize("appended", [False, True])
def test_two_are_joined_with_their_splits(repo, other, tmp_path, appended):
    ours, theirs, splits = everything(repo), everything(other), (names_by_split(repo), names_by_split(other))
    if appended:
        joined = small_ingest(other.path, repo.path, append=True)
        assert digests(zl.ingest(other.path, repo.path, append=True)) == digests(joined)
    else:
        joined = small_ingest([repo.path, other.path], tmp_path / "joined")
    expected = {name: np.concatenate([ours[name], theirs[name]]) for name in ours}
    assert expected["source_file"][1200] == "part_3.npz"  # both have a file of that name
    expected["source_file"][1200:1450] = joined.categories("source_file")[4]
    same_values(everything(joined), expected)
    assert joined.categories("source_file")[4].endswith("raw/part_3.npz") and joined.fields == repo.fields
    both = {name: sorted(splits[0].get(name, []) + splits[1].get(name, [])) for name in ("train", "test", "val")}
    assert names_by_split(joined) == both and joined.verify(sources=True) == []
    export = json.loads(joined.manifest().export()) | {"name": "again", "splits": {}, "epochs": {}}
    assert joined.commit(export).diff(joined.manifest()) == {}


def test_what_cannot_be_joined_is_refused(repo, other, tmp_path, refused):
    copy = zl.ingest(repo.path, tmp_path / "copy", shuffle=True)
    refused([repo.path, copy.path], "rows in common")
    refused([other.path, zl.ingest(tmp_path / "raw", tmp_path / "again", shuffle=True).path], "rows in common")
    refused(repo.path, "--field is for files", fields={"x": "x"})
    other.add_fields({"x": np.ones((500, 3))}, replace=True)
    refused([repo.path, other.path], "x is 16 float32 in", "3 float64 in")
    zl.write({"x": np.ones((5, 16), "f4")}, tmp_path / "bare")
    refused([repo.path, tmp_path / "bare"], "has the field counts", "has only x")


def test_what_a_join_does_to_groups_and_folds_is_said(tmp_path, capsys):
    repos = [zl.write({"x": np.arange(40.0) + seed, "g": np.arange(40) // 2}, tmp_path / str(seed)) for seed in (1, 2)]
    for seed, each in enumerate(repos):
        each.split({"train": 0.5, "test": 0.5}, group="g", seed=seed)
    repos[0].split(folds=2, within="train", name="cv")
    with pytest.warns(zl.ZarrloaderWarning, match="of g leak between"):
        zl.ingest(repos[1].path, repos[0].path, append=True)
    assert "The rules of cv-fold0, cv-fold1 place the new rows afresh" in capsys.readouterr().err


def test_folds_do_not_train_on_rows_that_an_appended_repository_keeps_out(tmp_path):
    first, second = (zl.write({"x": np.arange(100.0) + start}, tmp_path / str(start)) for start in (0, 100))
    first.split({"train": 0.8, "test": 0.2})
    first.split(folds=2)
    second.split({"train": 0.8, "test": 0.2}, seed=1).exclude(rows=slice(0, 20))
    joined = zl.ingest(second.path, first.path, append=True)
    in_folds = np.concatenate([joined.manifest(f"default-fold{fold}").rows("train") for fold in range(2)])
    assert np.isin(in_folds, joined.manifest().rows("train")).all() and in_folds.max() >= 120


def test_inspect_and_a_rewrite_in_place(repo):
    found = zl.inspect(repo.path)
    assert (found["rows"], found["formats"], found["problem"]) == (1200, {"repository": 1}, None)
    before = names_by_split(repo)
    assert names_by_split(zl.ingest(repo.path, repo.path, shuffle=True, overwrite=True)) == before


def test_the_advice_on_poor_mixing_is_a_command_that_cures_it(tmp_path):
    rows = np.arange(60_000)
    repo = zl.write({"x": np.ones((len(rows), 64), "f4"), "label": rows // 1500}, tmp_path / "a.zarr")
    (advice,) = repo.split({"train": 0.9, "test": 0.1}, window="1MB").summary()["advice"]
    run_printed(advice, "--shuffle")
    assert repo.manifest().mixing("train") > 2
    assert zl.open(tmp_path / "a-shuffled.zarr").split(window="1MB").mixing("train") < 1.2
