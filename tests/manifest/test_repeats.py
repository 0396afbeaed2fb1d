"""Saying a thing twice changes nothing, and one object sees one version."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zarrloader as zl
from tests.manifest.test_held_out import TRAIN_TEST, TRAIN_VAL, patients, rows
from tests.support import PROJECT, rows_of


@pytest.fixture
def repo(tmp_path):
    return zl.write(patients(0, 500), tmp_path / "repo")


def versions(path):
    return {each.name: (each.version, each.id) for each in zl.open(path).manifests()}


def validate_then_fold(repo):
    repo.split(TRAIN_TEST, stratify="label", seed=1, message="first")
    repo.split(TRAIN_VAL, within="train", seed=2, message="second")
    repo.split(folds=3, name="cv")


def always_replace(repo):
    repo.split(TRAIN_TEST, group="patient", replace=True)
    repo.split(TRAIN_VAL, within="train", replace=True)


def hold_out_and_edit(repo):
    repo.manifest().exclude(where="patient=3")
    repo.split(holdout="site=a", seed=3).move(where="patient=4", to="train")
    manifest = repo.split(TRAIN_VAL, within="train", seed=4)
    manifest.exclude(rows=manifest.duplicates()).exclude(rows="30-39").move(rows=[50], to="test")


def in_order(repo):
    repo.split(TRAIN_TEST, ordered=True, gap=5)
    repo.split(TRAIN_VAL, within="train")
    repo.split(folds=2, ordered=False, name="random")


def under_other_names(repo):
    repo.split(TRAIN_TEST, key="patient")
    repo.split(TRAIN_VAL, name="tuning")
    repo.split(TRAIN_VAL, within="train", group=False, name="loose")


@pytest.mark.parametrize("script", [validate_then_fold, always_replace, hold_out_and_edit, in_order, under_other_names])
def test_a_script_that_is_run_again_makes_no_version(repo, script):
    script(repo)
    for start in (500, 700):
        before = versions(repo.path)
        script(zl.open(repo.path))
        assert versions(repo.path) == before
        zl.write(patients(start, start + 200), repo.path, append=True)


def test_ranks_that_race_make_each_version_once(repo):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(validate_then_fold, [zl.open(repo.path) for _ in range(6)]))
    assert [version for version, _ in versions(repo.path).values()] == [1, 1, 1, 3]


def test_a_repeat_still_sets_the_order_and_the_message(repo):
    first = repo.split(TRAIN_TEST)
    repo.split(TRAIN_VAL, within="train")
    again = repo.split("test=20%,train=4/5", lanes=2, epochs=3, message="two ranks")
    content = json.loads(again.export())
    assert (content["order"]["lanes"], len(content["epochs"]["val"]), content["message"]) == (2, 3, "two ranks")
    assert first.diff(again) == {("train", "val"): 100}


def test_a_rule_of_an_earlier_format_is_known_again(tmp_path):
    repo = zl.open(shutil.copytree(PROJECT / "tests/fixtures/format-1/repo.zarr", tmp_path / "repo"))
    before = versions(repo.path)
    for manifest in repo.manifests():
        *_, rule = (rule for rule in json.loads(manifest.export())["rules"] if "ratios" in rule)
        repo.split(name=manifest.name, **{key: rule[key] for key in rule.keys() - {"over", "algorithm"}})
    assert versions(repo.path) == before


def test_a_file_keeps_its_rows_when_its_split_is_repeated_after_an_append(repo, tmp_path):
    first = repo.split(TRAIN_TEST, out=tmp_path / "splits.json")
    grown = zl.write(patients(500, 700), repo.path, append=True)
    second = grown.split(TRAIN_TEST, out=tmp_path / "splits.json")
    assert first.diff(second) == {(None, "train"): 160, (None, "test"): 40}
    assert grown.manifest(tmp_path / "splits.json").id == second.id


def test_a_file_is_divided_further_where_the_repository_holds_nothing_out(repo, tmp_path):
    def script(repo):
        test = rows(repo.split(TRAIN_TEST, out=tmp_path / "splits.json"), "test")
        made = [repo.split(TRAIN_VAL, within="train", out=tmp_path / "splits.json")]
        made += repo.split(folds=2, out=tmp_path / "splits.json")
        assert all(rows(each, "test") == test and each.splits["val"] for each in made)
        return [each.id for each in made]

    assert script(repo) == script(zl.open(repo.path))
    script(zl.write(patients(500, 700), repo.path, append=True))


def test_after_an_erase_a_split_that_was_replaced_is_still_refused(repo):
    repo.split(TRAIN_TEST)
    repo.erase(rows=[0])
    version = repo.split(TRAIN_VAL, replace=True, epochs=2).version
    with pytest.raises(zl.ZarrloaderError, match="out of val"):
        repo.split(TRAIN_TEST)
    assert repo.erase(rows=range(50)).split(TRAIN_VAL, epochs=2).version == version


def test_an_edit_that_was_undone_can_be_made_again(repo):
    manifest = repo.split(TRAIN_TEST).exclude(where="patient=1").move(rows=[5, 6], to="train")
    assert not rows(manifest.exclude(where="patient=1"), "all") & {5, 6}
    manifest = manifest.move(where="site=a", to="train")
    validation = rows(repo.split(TRAIN_VAL, within="train").move(rows=[0, 4, 8, 12], to="test"), "val")
    again = repo.manifest().move(where="site=a", to="train")
    assert {0, 4, 8, 12} <= rows(again, "train") and rows(again, "val") == validation


def test_a_file_that_is_committed_again_undoes_nothing(repo, tmp_path):
    repo.split(TRAIN_TEST, out=tmp_path / "splits.json")
    edited = repo.commit(tmp_path / "splits.json").exclude(rows=[0])
    assert repo.commit(tmp_path / "splits.json").version == edited.version


def test_one_object_keeps_the_version_that_it_first_used(repo, tmp_path):
    test = rows(repo.split(TRAIN_TEST), "test")
    reader = zl.open(repo.path)
    reader.stats("x")
    zl.open(repo.path).split({"train": 0.5, "test": 0.25, "val": 0.25}, replace=True)
    for own in (repo, reader, pickle.loads(pickle.dumps(reader))):
        assert set(rows_of(own.loader("test", return_rows=True))) == test
        assert set(own.to_xarray("test").source_row.values.tolist()) == test
        assert own.manifests()[0].version == own.info()["manifests"]["default"]["version"] == 2
    assert own.manifest("default@3").version == 3 and own.manifest().version == 2
    with pytest.raises(zl.ZarrloaderError, match="It is in default@3.*Open it again"):
        repo.loader("val")
    assert rows(repo.split(folds=2)[0], "test") == test


def test_a_resumed_run_is_not_evaluated_on_rows_that_it_trains_on(repo):
    test = rows(repo.split(TRAIN_TEST), "test")
    state = repo.loader("train", 50).state_dict(consumed=1)
    repo.manifest().exclude(rows=[min(test)])
    repo.loader("train", 50).load_state_dict(state)
    assert set(rows_of(repo.loader("test", return_rows=True))) == test - {min(test)}

    repo.split(TRAIN_TEST, seed=1, replace=True)
    restarted = zl.open(repo.path)
    evaluation = restarted.loader("test")
    restarted.loader("train", 50).load_state_dict(state)
    with pytest.raises(zl.ZarrloaderError, match="trains on train of default@2.*manifest='default@2'"):
        list(evaluation)
    assert set(rows_of(restarted.loader("test", manifest="default@2", return_rows=True))) == test


def test_its_own_edits_move_an_object_on(repo):
    manifest = repo.split(TRAIN_TEST)
    zl.write(patients(500, 600), repo.path, append=True)
    edited = manifest.exclude(rows=[0])
    assert (repo.manifest().id, len(repo)) == (edited.id, 600)
    assert np.array_equal(repo.manifest().rows("all"), np.arange(1, 600))
