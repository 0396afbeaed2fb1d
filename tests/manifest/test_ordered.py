"""Splits that follow one another in time, made with ``ordered=True``."""

import datetime
import json

import numpy as np
import pytest
from sklearn.model_selection import TimeSeriesSplit

import zarrloader as zl
from tests.support import everything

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
    manifest = repo.split(RATIOS, ordered=True, seed=4, replace=True)
    rows = {split: manifest.rows(split).tolist() for split in manifest.splits}
    assert rows == stretches(train=(0, 720), val=(720, 840), test=(840, 1200))
    content = json.loads(manifest.export()) | {"name": "sorted", "splits": {}}
    assert repo.commit(json.dumps(content, sort_keys=True)).id == manifest.id
    manifest.exclude(rows="0-199")
    assert repo.split("b=1/3,a=2/3", ordered=True, replace=True).rows("b").tolist() == list(range(200, 533))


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
    repo.split({"train": 0.8, "val": 0.2}, within="train")
    repo = zl.write(readings(range(20, 40), [1, 2]), repo.path, append=True)
    repo = zl.write(readings(range(40, 41), [1, 2]), repo.path, append=True)
    manifest = repo.manifest()
    assert hours(repo, manifest, 1) == stretches(train=(0, 8), val=(8, 10), test=(10, 41))
    assert hours(repo, manifest, 2) == stretches(train=(20, 28), val=(28, 30), test=(30, 41))
    assert repo.manifest("whole").rows("test").tolist() == list(range(20, 82))
    assert manifest.check() == []
    assert repo.commit(json.loads(manifest.export()) | {"name": "replayed"}).id == manifest.id
    assert repo.split({"train": 0.5, "test": 0.5}, ordered=True, group="station", replace=True).id == manifest.id
    cut_again = repo.split({"train": 0.5, "test": 0.5}, ordered=True, group="station", replace=True, seed=1)
    assert hours(repo, cut_again, 1) == stretches(train=(0, 21), test=(21, 41))


def test_check_finds_a_row_out_of_order_and_no_leaking_group(repo):
    manifest = repo.split(RATIOS, ordered=True, group="patient", replace=True)
    found = manifest.check()
    assert found == [] and "rows out of the order train, val, test for each patient" in found.checked
    (problem,) = manifest.move(rows=[27], to="val").check()
    assert "of val" in problem and "same patient: row 27 before row 39" in problem


DAYS = np.datetime64("2020-01-01") + np.arange(100)


@pytest.mark.parametrize("gap", [0, 7, "7D", "168h", datetime.timedelta(days=7), np.timedelta64(1, "W")])
def test_folds_are_those_of_scikit_learn(tmp_path, gap):
    folds = zl.write({"time": DAYS}, tmp_path / "repo").split(folds=4, ordered=True, gap=gap)
    expected = TimeSeriesSplit(4, gap=7 if gap else 0).split(DAYS)
    for fold, (train, test) in zip(folds, expected, strict=True):
        assert (fold.rows("train").tolist(), fold.rows("test").tolist()) == (train.tolist(), test.tolist())
        assert fold.check() == []


@pytest.mark.parametrize("gap", [2, "2h"])
def test_a_gap_holds_in_each_series_through_within_folds_and_appends(tmp_path, gap):
    def timed(hours, stations):
        values = readings(hours, stations)
        return values | {"time": np.datetime64("2020-01-01T00") + values["hour"]}

    repo = zl.write(timed(range(40), [0, 1]), tmp_path / "repo")
    repo.split({"train": 0.8, "test": 0.2}, ordered=True, group="station", gap=gap)
    repo.split(folds=2)
    repo.split({"val": 0.2, "train": 0.8}, within="train")
    repo = zl.write(timed(range(40, 80), [1, 2]), repo.path, append=True)
    assert hours(repo, repo.manifest(), 1) == stretches(train=(0, 22), val=(24, 30), test=(32, 80))
    assert hours(repo, repo.manifest(), 2) == stretches(train=(40, 62), val=(64, 70), test=(72, 80))
    assert hours(repo, repo.manifest("default-fold0"), 1) == stretches(train=(0, 8), val=(10, 20), test=(32, 80))
    assert hours(repo, repo.manifest("default-fold1"), 2) == stretches(train=(40, 58), val=(60, 70), test=(72, 80))


def test_a_gap_of_time_goes_by_the_times_and_a_new_split_takes_its_rows_back(tmp_path):
    repo = zl.write({"time": DAYS[[0, 1, 2, 3, 20, 21, 27, 28, 29, 30]]}, tmp_path / "repo")
    manifest = repo.split({"train": 0.8, "test": 0.2}, ordered=True, gap="8D")
    assert (manifest.rows("train").tolist(), manifest.rows("test").tolist()) == ([0, 1, 2, 3, 4], [8, 9])
    manifest.exclude(rows=[0])
    assert repo.split({"a": 1}, replace=True).rows("a").tolist() == list(range(1, 10))


def test_rows_that_are_not_in_order_of_time_are_refused(tmp_path):
    repo = zl.write({"time": np.tile(DAYS[:10], 2), "station": ["a"] * 10 + ["b"] * 10}, tmp_path / "r")
    with pytest.raises(zl.ZarrloaderError, match="begins at 2020-01-07.* in test, before it ends at 2020-01-10"):
        repo.split({"train": 0.8, "test": 0.2}, ordered=True)
    assert repo.split({"train": 0.8, "test": 0.2}, ordered=True, group="station").version == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ratios": RATIOS, "stratify": "label"}, "--stratify.*use --group"),
        ({"ratios": RATIOS, "unit": "block"}, "--unit"),
        ({"ratios": RATIOS, "key": "patient"}, "does not go with --key"),
        ({"ratios": RATIOS, "gap": "7D"}, "needs one field of dates, and this repository has none"),
        ({"ratios": RATIOS, "gap": "a month"}, "a time of fixed length"),
        ({"ratios": RATIOS, "gap": -1}, "a number of rows"),
        ({"ratios": RATIOS, "gap": 1.5}, "a number of rows"),
        ({"ratios": RATIOS, "gap": 200}, "'val' would be empty.*less a gap of 200"),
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
    [
        ({"ordered": ["train"]}, "each split of the rule once"),
        ({"key": "x"}, "key"),
        ({"algorithm": "ratios-1"}, "kind"),
    ],
)
def test_a_mistaken_rule_is_refused(built, keys, words):
    rule = {"ratios": RATIOS, "ordered": list(RATIOS)} | keys
    with pytest.raises(zl.ZarrloaderError, match=rf"rules\[0\]: .*{words}"):
        built[0].manifest(json.loads(built[0].manifest().export()) | {"rules": [rule]})


def test_a_shuffled_copy_keeps_the_splits_and_its_exports_can_be_committed(repo, tmp_path):
    repo.split(RATIOS, ordered=True, group="patient", replace=True)
    copy = zl.ingest(repo.path, tmp_path / "copy", shuffle=True)
    written = copy.split({"train": 0.5, "more": 0.5}, within="train", ordered=False, out=tmp_path / "splits.json")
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
