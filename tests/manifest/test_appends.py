"""Manifests under appends: one commit, one state for each handle, ratios that hold, and metadata that stays small."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zarrloader as zl
from tests.support import PROJECT, rows_of
from tests.test_format_1 import rows as fixture_rows
from zarrloader.manifest import commit
from zarrloader.manifest.row_draws import restoring_quotas
from zarrloader.storage.local import LocalStorage


@pytest.fixture
def add(tmp_path):
    """Ingest or append some new patients, each of one class."""
    rng, patients = np.random.default_rng(0), []

    def append(count, sizes=(5, 15), classes="ab"):
        new = len(patients) + np.arange(count)
        patient = np.repeat(new, rng.integers(*sizes, count))
        label = rng.choice(list(classes), count)[patient - new[0]]
        path = tmp_path / f"day_{len(patients)}.npz"
        np.savez(path, x=rng.random((len(patient), 2)), patient=patient, label=label)
        patients.extend(new)
        return zl.ingest(path, tmp_path / "repo", append=new[0] > 0, sample_axis=0)

    return append


def shares(repo, ref="default"):
    return {split: rows / len(repo) for split, rows in repo.manifest(ref).splits.items()}


def replays(repo, ref="default"):
    manifest = repo.manifest(ref)
    content = json.loads(manifest.export())
    again = repo.commit({key: content[key] for key in ("format", "data", "rules", "order")} | {"name": f"re-{ref}"})
    return not manifest.diff(again)


def test_one_handle_sees_one_state(add):
    old = add(20)
    old.split({"train": 0.8, "test": 0.2})
    for _ in range(3):
        new = add(20, classes="cd")
    new.split({"a": 0.5, "b": 0.5}, name="later")

    batches = list(old.loader("train", return_rows=True))
    assert max(batch["label"].max() for batch in batches) < len(old.categories("label")) == 2
    assert len(old.read(old.manifest().rows("train"))["x"]) == len(rows_of(batches))
    assert [(each.name, each.version) for each in old.manifests()] == [("default", 2)]
    assert (old.info()["source_files"], len(old.to_xarray().x)) == (1, len(old))
    for newer in ("default@5", "later", new.manifest()):
        with pytest.raises(zl.ZarrloaderError, match="Open it again"):
            old.loader(manifest=newer)

    made = old.split({"c": 0.5, "d": 0.5}, replace=True)
    assert (len(old), len(old.categories("label")), old.manifest().version) == (len(new), 4, made.version)


@pytest.fixture
def interrupted(add, monkeypatch):
    """An append that has written its manifests, and not the root."""
    repo = add(20)
    repo.split({"train": 0.8, "test": 0.2})
    repo.split({"a": 0.5, "b": 0.5}, name="other")
    write = LocalStorage.write

    def all_but_the_root(storage, key, data):
        if key == "zarr.json":
            raise KeyboardInterrupt
        write(storage, key, data)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalStorage, "write", all_but_the_root)
        add(10)
    assert (Path(repo.path) / "manifests/default/000003.json").exists()
    left = zl.open(repo.path)
    assert (len(left), left.manifest().version, left.verify()) == (len(repo), 2, [])
    return left


def test_an_edit_after_an_interrupted_append_builds_on_the_old_state(interrupted):
    edited = interrupted.manifest().exclude(rows=[0])
    assert (edited.version, sum(edited.splits.values())) == (3, len(interrupted) - 1)
    assert zl.open(interrupted.path).verify() == []


def test_another_append_after_an_interrupted_one(interrupted, add):
    repo = add(5)
    assert [(each.version, sum(each.splits.values())) for each in repo.manifests()] == [(3, len(repo)), (2, len(repo))]
    assert repo.verify() == []


@pytest.mark.parametrize("write", ["append", "split"])
def test_manifests_that_an_earlier_release_left_behind_are_named_and_finished(add, tmp_path, write):
    add(20)
    repo = add(10)
    (tmp_path / "repo/manifests/default/000002.json").unlink()
    (tmp_path / "repo/_staging").mkdir()
    (tmp_path / "repo/_staging/done.json").write_text("[]")
    with pytest.warns(zl.ZarrloaderWarning, match="an append was interrupted"):
        repo.loader()
    assert ["an append was interrupted" in problem for problem in repo.verify()] == [True]
    if write == "append":
        zl.ingest(tmp_path / "day_20.npz", repo.path, append=True)
    else:
        repo.split({"a": 0.5, "b": 0.5}, name="other")
    assert zl.open(repo.path).manifest().splits == {"all": len(repo)} and repo.verify() == []


def test_versions_for_a_root_that_was_rolled_back_are_kept_and_named(add, tmp_path):
    add(20)
    shutil.copytree(tmp_path / "repo", tmp_path / "backup")
    add(10)
    shutil.copytree(tmp_path / "repo/manifests", tmp_path / "backup/manifests", dirs_exist_ok=True)
    backup = zl.open(tmp_path / "backup")
    assert ["names other data" in problem for problem in backup.verify()] == [True]
    with pytest.raises(zl.ZarrloaderError):
        backup.split({"a": 0.5, "b": 0.5})
    assert (tmp_path / "backup/manifests/default/000002.json").exists()


@pytest.mark.slow
def test_many_small_appends(add, tmp_path):
    repo = add(30)
    ratios = {"train": 0.8, "test": 0.2}
    settings = {"rows": {}, "stratified": {"stratify": "label"}, "both": {"stratify": "label", "group": "patient"}}
    for name, options in settings.items():
        repo.split(ratios, name=name, epochs=1, **options)
    repo.split(folds=3, group="patient", name="cv", epochs=0)
    repo.split(ratios, group="patient", epochs=1)
    repo.split({"train": 0.75, "val": 0.25}, group="patient", within="train").exclude(where="patient=3")
    earlier = {}
    for _ in range(45):
        repo = add(1)
        earlier[repo.manifest().version] = repo.manifest().order("train", 1).tolist()

    one_patient = 15 / len(repo)
    assert shares(repo) == pytest.approx({"train": 0.6, "val": 0.2, "test": 0.2}, abs=1.5 * one_patient)
    assert shares(repo, "both") == pytest.approx(ratios, abs=one_patient)
    labels = repo.read(slice(None), "label")["label"]
    for name in ("rows", "stratified"):
        assert shares(repo, name) == pytest.approx(ratios, abs=1 / len(repo))
    for label in "ab":
        in_test = (labels[repo.manifest("stratified").rows("test")] == label).sum()
        assert abs(in_test - 0.2 * (labels == label).sum()) <= 1
    folds = [repo.manifest(f"cv-fold{number}").rows("test") for number in range(3)]
    assert sorted(np.concatenate(folds)) == list(range(len(repo))) and max(map(len, folds)) < 0.5 * len(repo)

    assert {number: repo.manifest(f"default@{number}").order("train", 1).tolist() for number in earlier} == earlier
    assert repo.verify() == repo.manifest().check() == []
    stored = [json.loads(path.read_text()) for path in sorted((tmp_path / "repo/manifests/default").glob("*.json"))]
    assert sum("extends" in version for version in stored) > 25
    assert len(list((tmp_path / "repo/_catalogue").glob("?" * 32 + ".json"))) == 4
    assert all(replays(repo, name) for name in ("default", *settings))
    assert not repo.manifest().diff(repo.commit(repo.manifest().export()))
    with pytest.raises(zl.ZarrloaderError, match="manifest export"):
        repo.commit(next(version for version in stored if "extends" in version))


def test_an_export_after_a_small_append_fits_a_fresh_ingest(add, tmp_path):
    add(20).split({"train": 0.8, "test": 0.2}, group="patient", stratify="label")
    appended = add(1).manifest()
    fresh = zl.ingest(str(tmp_path / "day_*.npz"), tmp_path / "fresh", sample_axis=0).commit(appended.export())
    assert fresh.order("train").tolist() == appended.order("train").tolist()


def test_a_grouping_that_was_given_up_is_not_checked_after_an_append(add):
    repo = add(20)
    repo.split({"train": 0.8, "test": 0.2}, group="patient").exclude(rows=[0])
    repo.split({"train": 0.5, "test": 0.5}, replace=True)
    assert add(2).manifest().check() == []


def test_an_edit_that_an_append_overtakes_is_made_again(add, monkeypatch):
    manifest, build = add(20).manifest(), commit._build

    def overtaken(*arguments):
        monkeypatch.setattr(commit, "_build", build)
        add(2)
        return build(*arguments)

    monkeypatch.setattr(commit, "_build", overtaken)
    edited = manifest.exclude(rows=[0])
    assert edited.version == 3 and edited.splits["all"] > manifest.splits["all"] and edited.rows("all")[0] == 1


def test_ratios_2_is_pinned(tmp_path):
    for number, start in enumerate([0, 40, 47, 48, 70]):
        rows = np.arange(start, [40, 47, 48, 70, 75][number])
        np.savez(tmp_path / f"{number}.npz", x=rows, group=rows // 4, label=rows % 3)
        repo = zl.ingest(tmp_path / f"{number}.npz", tmp_path / "repo", append=number > 0, sample_axis=0)
        if number == 0:
            repo.split({"train": 0.7, "test": 0.3}, stratify="label", name="rows")
            repo.split({"train": 0.7, "test": 0.3}, stratify="label", group="group", name="groups")
            repo.split(folds=2, name="cv")
    found = [[row for row in repo.manifest(name).rows("test") if row >= 40] for name in ("rows", "groups", "cv-fold0")]
    assert found == [
        [40, 45, 48, 51, 53, 58, 59, 60, 62, 70, 73],
        [44, 45, 46, 47, 60, 61, 62, 63, 72, 73, 74],
        [41, 42, 45, 48, 49, 50, 51, 52, 54, 56, 57, 60, 65, 66, 72, 73],
    ]


@given(st.integers(0, 10**6), st.lists(st.integers(1, 9), min_size=2, max_size=4))
def test_rows_one_or_a_few_at_a_time_keep_each_class_near_its_shares(seed, weights):
    rng = np.random.default_rng(seed)
    held = np.zeros((5, len(weights)), np.int64)
    for step in range(30):
        sizes = rng.integers(0, 3, 5)
        table = restoring_quotas(sizes, held, weights, f"{step:x}")
        assert table.min() >= 0 and table.sum(axis=1).tolist() == sizes.tolist()
        held += table
        assert (held - held.sum(axis=1, keepdims=True) * np.array(weights) / sum(weights)).max() < 1


def test_a_manifest_of_format_1_takes_many_appends(tmp_path):
    path = shutil.copytree(PROJECT / "tests/fixtures/format-1/repo.zarr", tmp_path / "repo")
    before = zl.open(path).manifest()
    for number in range(11):
        np.savez(tmp_path / f"more_{number}.npz", **fixture_rows(1000 + 5 * number, 1005 + 5 * number))
        repo = zl.ingest(tmp_path / f"more_{number}.npz", path, append=True)
    assert {source for source, _ in before.diff(repo.manifest())} == {None}
    assert repo.verify() == [] and replays(repo)
