import json
import shutil

import numpy as np
import pytest

import zarrloader as zl
from tests.support import PROJECT, everything

RATIOS = {"train": 0.6, "val": 0.1, "test": 0.3}


def readings(hours, stations):
    """Hour after hour, so that the stations' rows alternate."""
    hour, station = (each.ravel() for each in np.meshgrid(hours, stations, indexing="ij"))
    return {"x": np.stack([hour, station], axis=1), "hour": hour, "station": station}


def hours(repo, manifest, station):
    values = everything(repo)
    found = {split: manifest.rows(split) for split in manifest.splits}
    return {split: values["hour"][rows[values["station"][rows] == station]].tolist() for split, rows in found.items()}


def stretches(**bounds):
    return {split: list(range(*pair)) for split, pair in bounds.items()}


def test_stretches_follow_the_ratios_even_after_a_tool_sorts_the_keys(repo):
    manifest = repo.split(RATIOS, ordered=True, seed=4)
    rows = {split: manifest.rows(split).tolist() for split in manifest.splits}
    assert rows == stretches(train=(0, 720), val=(720, 840), test=(840, 1200))
    content = json.loads(manifest.export()) | {"name": "sorted", "splits": {}}
    assert repo.commit(json.dumps(content, sort_keys=True)).id == manifest.id
    manifest.exclude(rows="0-199")
    assert repo.split("b=1/3,a=2/3", ordered=True).rows("b").tolist() == list(range(200, 533))


def test_each_group_is_cut_by_itself_across_slabs(tmp_path, monkeypatch):
    monkeypatch.setattr("zarrloader.manifest.assignment._SLAB_ROWS", 64)
    station = np.random.default_rng(0).permutation(np.repeat(np.arange(6), [1, 2, 7, 45, 100, 333]))
    manifest = zl.write({"station": station}, tmp_path / "repo").split(RATIOS, ordered=True, group="station")
    for value in range(6):
        own = np.flatnonzero(station == value)
        parts = [np.intersect1d(own, manifest.rows(split)) for split in RATIOS]
        assert np.concatenate(parts).tolist() == own.tolist()
        assert all(abs(len(part) - share * len(own)) < 1 for part, share in zip(parts, RATIOS.values()))


def test_appends_continue_the_last_stretch_and_new_series_are_cut(tmp_path):
    repo = zl.write(readings(range(20), [0, 1]), tmp_path / "repo")
    repo.split({"train": 0.5, "test": 0.5}, ordered=True, name="whole")
    repo.split({"train": 0.5, "test": 0.5}, ordered=True, group="station")
    repo.split({"train": 0.8, "val": 0.2}, ordered=True, group="station", within="train")
    repo = zl.write(readings(range(20, 40), [1, 2]), repo.path, append=True)
    repo = zl.write(readings(range(40, 41), [1, 2]), repo.path, append=True)
    manifest = repo.manifest()
    assert hours(repo, manifest, 1) == stretches(train=(0, 8), val=(8, 10), test=(10, 41))
    assert hours(repo, manifest, 2) == stretches(train=(20, 28), val=(28, 30), test=(30, 41))
    assert repo.manifest("whole").rows("test").tolist() == list(range(20, 82))
    assert manifest.check() == []
    assert repo.commit(json.loads(manifest.export()) | {"name": "replayed"}).id == manifest.id
    cut_again = repo.split({"train": 0.5, "test": 0.5}, ordered=True, group="station")
    assert hours(repo, cut_again, 1) == stretches(train=(0, 21), test=(21, 41))


def test_check_finds_a_row_out_of_order_and_no_leaking_group(repo):
    manifest = repo.split(RATIOS, ordered=True, group="patient")
    found = manifest.check()
    assert found == [] and "rows out of the order train, val, test for each patient" in found.checked
    (problem,) = manifest.move(rows=[27], to="val").check()
    assert "of val" in problem and "same patient: row 27 before row 39" in problem


def test_it_needs_format_2(tmp_path):
    repo = zl.open(shutil.copytree(PROJECT / "tests/fixtures/format-1/repo.zarr", tmp_path / "repo"))
    content = json.loads(repo.split(RATIOS, ordered=True).export())
    assert (content["format"], content["order"]["algorithm"]) == (2, "spread-1")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ratios": RATIOS, "stratify": "label"}, "--stratify.*use --group label"),
        ({"ratios": RATIOS, "unit": "block"}, "--unit block"),
        ({"folds": 3}, "does not go with --folds"),
        ({"by": "label"}, "does not go with --by"),
        ({"holdout": "patient=1"}, "does not go with --holdout"),
        ({"seed": 1}, "needs --ratios"),
        ({"ratios": {"a": 0.99, "b": 0.01}, "group": "patient"}, "'b' would be empty.*25 rows in the longest patient"),
    ],
)
def test_what_cannot_go_with_it_is_refused(built, tmp_path, options, words):
    with pytest.raises(zl.ZarrloaderError, match=words):
        built[0].split(ordered=True, out=tmp_path / "splits.json", **options)
    assert not (tmp_path / "splits.json").exists()


@pytest.mark.parametrize(
    ("keys", "words"),
    [({"ordered": ["train"]}, "each split of ratios once"), ({"seed": 1}, "seed"), ({"algorithm": "ratios-1"}, "kind")],
)
def test_a_mistaken_rule_is_refused(built, keys, words):
    rule = {"ratios": RATIOS, "ordered": list(RATIOS)} | keys
    with pytest.raises(zl.ZarrloaderError, match=rf"rules\[0\]: .*{words}"):
        built[0].manifest(json.loads(built[0].manifest().export()) | {"rules": [rule]})


def test_a_shuffled_copy_keeps_the_splits_and_its_exports_can_be_committed(repo, tmp_path):
    repo.split(RATIOS, ordered=True, group="patient")
    copy = zl.ingest(repo.path, tmp_path / "copy", shuffle=True)
    written = copy.split({"train": 0.5, "more": 0.5}, within="train", out=tmp_path / "splits.json")
    assert copy.manifest(tmp_path / "splits.json").id == copy.commit(tmp_path / "splits.json").id == written.id


def test_a_shuffled_store_is_refused(built, tmp_path):
    for number in range(30):
        np.save(tmp_path / f"{number}.npy", np.full((1, 2), number))
    shuffled = [
        zl.write(readings(range(50), [0]), tmp_path / "written", shuffle=True),
        zl.ingest(str(tmp_path / "*.npy"), tmp_path / "files", sample_axis=0, shuffle=True),
        zl.ingest(built[0].path, tmp_path / "copied", shuffle=True),
    ]
    for repo in shuffled:
        with pytest.raises(zl.ZarrloaderError, match="were shuffled"):
            repo.split(RATIOS, ordered=True, replace=True)
    in_order = zl.ingest(str(tmp_path / "*.npy"), tmp_path / "in order", sample_axis=0)
    assert everything(in_order, "x")[in_order.split(RATIOS, ordered=True).rows("val"), 0].tolist() == [18, 19, 20]
