"""No call takes a row out of a held-out split unless it says so."""

import re

import numpy as np
import pytest

import zarrloader as zl
from zarrloader.text import is_held_out

TRAIN_TEST = {"train": 0.8, "test": 0.2}
TRAIN_VAL = {"train": 0.75, "val": 0.25}


def patients(start, stop):
    rows = np.arange(start, stop)
    return {"x": rows / 7, "patient": rows // 5, "label": rows % 2, "site": np.array(["a", "b", "c", "d"])[rows % 4]}


@pytest.fixture
def repo(tmp_path):
    return zl.write(patients(0, 500), tmp_path / "repo")


def rows(manifest, split):
    return set(manifest.rows(split).tolist())


def patients_in(manifest, split):
    return set((manifest.rows(split) // 5).tolist())


def test_which_names_are_held_out():
    trained_on = ["all", "unlisted", "train", "Training", "train2", "train-clean-100", "trainval", "pretrain"]
    held_out = ["test", "val", "north", "train_val", "restraint", "a"]
    assert [name for name in trained_on + held_out if is_held_out(name)] == held_out


HOLDING_OUT = {
    "ratios": lambda repo: repo.split(TRAIN_TEST),
    "holdout": lambda repo: repo.split(holdout="patient>=80"),
    "by": lambda repo: repo.split(by="site"),
    "move": lambda repo: repo.manifest().move(rows="400-499", to="test"),
    "commit": lambda repo: repo.commit(repo.split(TRAIN_TEST, seed=5, out=repo.path + ".json").export()),
}


@pytest.mark.parametrize("how", HOLDING_OUT)
def test_a_second_split_is_refused_however_the_first_came_about(repo, how):
    before = HOLDING_OUT[how](repo)
    for call in ({"ratios": TRAIN_VAL}, {"ratios": TRAIN_TEST, "seed": 1}, {"holdout": "label=1"}, {"by": "label"}):
        with pytest.raises(zl.ZarrloaderError, match="holds out, so nothing was changed"):
            repo.split(**call)
    assert zl.open(repo.path).manifest().version == before.version
    assert repo.split(TRAIN_VAL, replace=True).splits == {"train": 375, "val": 125}


def test_splits_that_file_names_declare_are_kept(tmp_path):
    (tmp_path / "raw").mkdir()
    for split, count in (("train", 80), ("test", 20)):
        np.save(tmp_path / f"raw/X_{split}.npy", np.zeros((count, 3)))
        np.save(tmp_path / f"raw/y_{split}.npy", np.arange(count))
    with pytest.raises(zl.ZarrloaderError, match="20 rows out of test"):
        zl.ingest(tmp_path / "raw", tmp_path / "repo").split(TRAIN_VAL)


def test_more_rows_may_be_held_out(repo):
    repo.split(holdout="patient>=90")
    assert repo.split(holdout="patient>=80").splits == {"train": 400, "test": 100}


@pytest.mark.parametrize(
    ("has_val", "ratios", "val_rows"),
    [(False, TRAIN_VAL, 100), (False, {"train": 0.6, "val": 0.2, "test": 0.2}, 100), (True, "train=.5,val=.5", 200)],
)
def test_a_refusal_gives_a_call_that_keeps_the_test_rows(repo, has_val, ratios, val_rows):
    test = rows(repo.split(TRAIN_TEST), "test")
    if has_val:
        repo.split(TRAIN_VAL, within="train")
    with pytest.raises(zl.ZarrloaderError) as refusal:
        repo.split(ratios, seed=1)
    made = eval("repo." + re.search(r"call (split\(.*?\))", str(refusal.value))[1])
    assert (rows(made, "test"), made.splits["val"]) == (test, val_rows)


def test_replace_comes_first_where_only_the_ratios_or_the_seed_differ(repo):
    repo.split(TRAIN_TEST)
    for call in ({"ratios": TRAIN_TEST, "seed": 1}, {"ratios": "train=.9,test=.1"}):
        with pytest.raises(zl.ZarrloaderError, match=r"nothing was changed\. To draw the splits again, pass replace="):
            repo.split(**call)


@pytest.mark.parametrize("where", ["name", "out"])
def test_a_new_name_keeps_the_held_out_splits_that_it_does_not_name(repo, tmp_path, where):
    test = rows(repo.split(TRAIN_TEST), "test")

    def split(name, *arguments, **options):
        return repo.split(*arguments, **options, **{where: name if where == "name" else tmp_path / f"{name}.json"})

    for made in (split("a", TRAIN_VAL), split("b", by="site")):
        assert rows(made, "test") == test and sum(made.splits.values()) == 500
    assert rows(split("c", TRAIN_TEST, seed=1), "test") != test
    assert split("d", TRAIN_VAL, replace=True).splits == {"train": 375, "val": 125}


def test_within_fills_no_split_that_exists_unless_it_draws_from_both(repo):
    test = rows(repo.split(TRAIN_TEST), "test")
    repo.split(TRAIN_VAL, within="train")
    for call in ({"ratios": "train=.5,val=.5"}, {"ratios": TRAIN_VAL, "seed": 1}, {"holdout": "label=1"}):
        with pytest.raises(zl.ZarrloaderError, match="has the split '(val|test)' already.*replace=True.*manifest move"):
            repo.split(**call, within="train")
    again = repo.split("train=.5,val=.5", within="train", replace=True)
    assert (again.splits, rows(again, "test")) == ({"train": 200, "test": 100, "val": 200}, test)
    assert repo.split(TRAIN_VAL, within="train", replace=True).splits["val"] == 100


def test_a_held_out_split_may_be_divided_by_name(repo):
    repo.split(TRAIN_TEST)
    assert repo.split("val=.5,test=.5", within="test").splits == {"train": 400, "test": 50, "val": 50}


@pytest.mark.parametrize("option", ["group", "key"])
def test_within_and_folds_keep_the_groups_of_the_split_that_they_divide(repo, option):
    repo.split(TRAIN_TEST, **{option: "patient"})
    stratified = repo.split(TRAIN_VAL, within="train", stratify="label", name="stratified")
    loose = repo.split(TRAIN_VAL, within="train", group=False, name="loose")
    nested = repo.split(TRAIN_VAL, within="train")
    deeper = repo.split("train=.75,calibration=.25", within="train")
    for manifest in (stratified, nested, deeper, *repo.split(folds=3), *repo.split(folds=3, name="x", replace=True)):
        assert sum(len(patients_in(manifest, split)) for split in manifest.splits) == 100
        assert min(manifest.splits.values()) > 40
    assert patients_in(loose, "train") & patients_in(loose, "val")


def test_what_cannot_keep_the_groups_is_refused(repo):
    repo.split("train=.8,eval=.2", group="patient")
    with pytest.raises(zl.ZarrloaderError, match="groups of patient leak between.*group=False"):
        repo.split(holdout="label=1", within="train")
    with pytest.raises(zl.ZarrloaderError, match="were split with --group.*group=False"):
        repo.split(TRAIN_VAL, within="train", unit="block")
    assert repo.split(holdout="label=1", within="train", group=False).splits["test"] == pytest.approx(200, abs=10)


@pytest.mark.parametrize(
    ("ratios", "fold", "kept"),
    [
        (None, "test", []),
        ("train=.8,test=.2", "val", ["test"]),
        ("train=.8,dev=.2", "test", []),
        ("training=.4,validation=.2,eval=.2,other=.2", "val", ["eval", "other"]),
    ],
)
def test_folds_divide_training_and_validation_rows_only(repo, ratios, fold, kept):
    parent = repo.split(ratios) if ratios else repo.manifest()
    folds = repo.split(folds=4)
    divided = set(range(500)).difference(*(rows(parent, split) for split in kept))
    assert sorted(row for each in folds for row in each.rows(fold)) == sorted(divided)
    for each in folds:
        assert set(each.splits) == {"train", fold, *kept}
        assert rows(each, "train") == divided - rows(each, fold)
    assert repo.split(folds=4, name="whole", replace=True)[0].splits == {"train": 375, "test": 125}


def test_other_folds_of_one_name_are_refused_and_none_is_committed(repo):
    repo.split(TRAIN_TEST)
    repo.split(folds=2)
    with pytest.raises(zl.ZarrloaderError, match="another name.*they would divide test too"):
        repo.split(folds=3)
    with pytest.raises(zl.ZarrloaderError, match="would be empty"):
        repo.split(folds=20, name="cv", key="site")
    assert {each.name for each in zl.open(repo.path).manifests()} == {"default", "default-fold0", "default-fold1"}


def test_folds_that_train_on_rows_held_out_since_are_not_handed_out_again(repo):
    old = repo.split(folds=2)
    repo.split(TRAIN_TEST)
    with pytest.raises(zl.ZarrloaderError, match="has since held out as test"):
        repo.split(folds=2)
    assert repo.split(folds=2, replace=True)[0].id == old[0].id


def test_folds_keep_out_the_appended_test_rows_of_a_parent_that_was_edited(repo):
    parent = repo.split(TRAIN_TEST)
    repo.split(folds=2)
    parent.exclude(rows=parent.rows("test")[:50])
    for start in (500, 530):
        repo = zl.write(patients(start, start + 30), repo.path, append=True)
    new_test = {row for row in rows(repo.manifest(), "test") if row >= 500}
    assert len(new_test) > 40
    assert all(new_test <= rows(fold, "test") for fold in repo.split(folds=2))


def test_stats_are_those_of_the_split_that_a_loader_takes(repo):
    train = repo.split(TRAIN_TEST).exclude(rows="0-99").rows("train")
    assert repo.stats("x").mean == pytest.approx((train / 7).mean())
    assert repo.stats("x", "all").rows == 400
