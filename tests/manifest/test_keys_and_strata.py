"""Keys, several fields in one option, and stratifying by what is not a plain class."""

import json

import numpy as np
import pandas as pd
import pytest

import zarrloader as zl

RATIOS = {"train": 0.8, "test": 0.2}
PINNED = [1, 4, 28, 37]


def keys_in(repo, manifest, split="test"):
    return {int(float(key)) for key in repo.read(manifest.rows(split), "patient")["patient"]}


def test_a_key_has_one_split_in_every_store(tmp_path):
    first = zl.write({"patient": np.arange(2000) // 2}, tmp_path / "first")
    first.split(RATIOS, key="patient")
    nested = first.split({"train": 0.75, "val": 0.25}, within="train")
    expected = {split: keys_in(first, nested, split) for split in nested.splits}
    assert [len(keys) for keys in expected.values()] == pytest.approx([600, 200, 200], abs=40)

    some = np.random.default_rng(0).permutation(1000)[:300]
    for number, column in enumerate([some.astype("u2"), some.astype("f4"), some.astype(str)]):
        other = zl.write({"patient": column[:200]}, tmp_path / str(number))
        other.split(RATIOS, key="patient")
        other.split({"train": 0.75, "val": 0.25}, within="train")
        other = zl.write({"patient": column[150:]}, other.path, append=True)
        for split, keys in expected.items():
            assert keys_in(other, other.manifest(), split) == keys & set(some.tolist())


def test_the_hash_is_pinned_and_follows_the_seed(tmp_path):
    repo = zl.write({"patient": np.arange(40)}, tmp_path / "repo")
    assert repo.split(RATIOS, key="patient", name="a").rows("test").tolist() == PINNED
    assert repo.split(RATIOS, key="patient", name="b", seed=1).rows("test").tolist() != PINNED
    assert repo.split("train=.6,val=.2,test=.2", key="patient", name="c").rows("test").tolist() == PINNED
    folds = repo.split(folds=3, key="patient")
    assert sorted(row for fold in folds for row in fold.rows("test")) == list(range(40))


def test_appended_rows_follow_a_key_that_was_moved(tmp_path):
    repo = zl.write({"patient": np.arange(40)}, tmp_path / "repo")
    moved = int(repo.split(RATIOS, key="patient").rows("train")[0])
    repo.manifest().move(rows=[moved], to="test")
    assert 40 in zl.write({"patient": [moved]}, repo.path, append=True).manifest().rows("test")


@pytest.mark.parametrize("option", ["group", "key"])
def test_several_fields_make_one_group(tmp_path, option):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"study": rng.choice(["a", "b", "c"], 900), "donor": rng.integers(0, 20, 900)})
    table["x"] = rng.random(900)
    repo = zl.write(table[:600], tmp_path / "repo")
    repo.split(RATIOS, **{option: ["study", "donor"]})
    manifest = zl.write(table[600:], repo.path, append=True).manifest()
    table["held_out"] = np.isin(np.arange(900), manifest.rows("test"))
    assert table.groupby(["study", "donor"]).held_out.nunique().max() == 1
    assert table.groupby("donor").held_out.nunique().max() == 2
    assert manifest.check() == []
    row = manifest.rows("train")[0]
    (problem,) = manifest.move(rows=[row], to="test").check()
    assert f"study/donor leak between train and test: {table.study[row]}/{table.donor[row]}." in problem


def largest_error(classes, manifest):
    in_test = np.bincount(classes[manifest.rows("test")], minlength=classes.max() + 1)
    return np.abs(in_test - 0.2 * np.bincount(classes)).max()


def test_stratifying_by_several_fields_by_one_hot_rows_and_by_floats(tmp_path):
    rng = np.random.default_rng(0)
    label, site, price = rng.choice(5, 2000, p=[0.6, 0.3, 0.07, 0.02, 0.01]), rng.integers(0, 9, 2000), rng.random(2000)
    data = {"label": label, "site": site, "hot": np.eye(5, dtype="f4")[label], "price": np.exp(9 * price)}
    data |= {"smooth": 0.9 * data["hot"] + 0.02, "whole": label.astype(float), "gappy": np.where(site, price, np.nan)}
    repo = zl.write(data, tmp_path / "repo")

    def split(by):
        return repo.split(RATIOS, stratify=by, name="-".join(np.atleast_1d(by)))

    assert largest_error(label * 9 + site, split(["label", "site"])) < 1.01
    for name in ("hot", "smooth", "whole"):
        assert split(name).id == split("label").id
    assert split("hot").summary()["splits"]["test"]["classes"]["4"] == pytest.approx((label == 4).sum() / 5, abs=1)
    quantiles = pd.qcut(price, 20, labels=False)
    assert largest_error(quantiles, split("price")) == 0
    assert largest_error(quantiles * 5 + label, split(["price", "label"])) < 1.01
    assert largest_error((site == 0).astype(int), split("gappy")) < 1.01

    more = {name: values[:50] for name, values in data.items()}
    grown = zl.write(more, repo.path, append=True).manifest("price")
    assert grown.splits == {"train": 1640, "test": 410}
    assert json.loads(grown.export())["rules"][1]["quantiles"] == ["price"]
