"""The splits that each kind of rule makes."""

import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import StratifiedGroupKFold

import zarrloader as zl
from tests.support import small_ingest, write_parts
from zarrloader.manifest.group_draws import draw_groups
from zarrloader.order.randomness import derive

NAMES = itertools.count()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("rules"), np.random.default_rng(0)
    columns = {"label": rng.choice(5, 997, p=[0.5, 0.3, 0.1, 0.07, 0.03]), "group": rng.integers(0, 60, 997) ** 2 // 40}
    np.savez(folder / "a.npz", x=rng.random((997, 16)), **columns)
    repo = small_ingest(folder / "a.npz", folder / "repo")
    repo.split(epochs=1)
    repo.manifest().exclude(rows=range(100, 130))
    return repo, columns


ratios = st.lists(st.integers(1, 8), min_size=2, max_size=4).map(
    lambda w: {f"s{i}": v / sum(w) for i, v in enumerate(w)}
)
draws = st.fixed_dictionaries({"seed": st.integers(0, 99), "stratify": st.sampled_from([None, "label"])}).flatmap(
    lambda draw: st.sampled_from([{}, {"group": "group"}, {"unit": "block"}]).map(lambda more: draw | more)
)
ways = st.one_of(
    st.tuples(ratios, draws).map(lambda pair: {"ratios": pair[0], **pair[1]}),
    st.tuples(st.integers(2, 4), draws).map(lambda pair: {"folds": pair[0], **pair[1]}),
    st.sampled_from([{"by": "label"}, {"holdout": "label>=3"}, {"holdout": ["label=0,1", "group<9"]}]),
)


@settings(max_examples=50)
@given(ways)
def test_every_rule_partitions_the_rows_and_repeats(shared, way):
    repo, columns = shared
    first, second = (np.atleast_1d(repo.split(**way, name=f"m{next(NAMES)}")).tolist() for _ in range(2))
    kept = np.delete(np.arange(997), range(100, 130))
    for manifest, again in zip(first, second):
        rows = {split: manifest.rows(split) for split in manifest.splits}
        assert np.sort(np.concatenate(list(rows.values()))).tolist() == kept.tolist()
        assert manifest.diff(again) == {}
        whole = columns["group"] if "group" in way else np.arange(997) // 8 if "unit" in way else None
        if whole is not None:
            assert sum(len(set(whole[part])) for part in rows.values()) == len(set(whole[kept]))
        for split, share in way.get("ratios", {}).items():
            assert abs(len(rows[split]) - share * len(kept)) < (1 if whole is None else 25)
            if way["stratify"] and whole is None:
                exact = share * np.bincount(columns["label"][kept])
                assert np.abs(np.bincount(columns["label"][rows[split]], minlength=5) - exact).max() <= 1 + 1e-6
    if "folds" in way:
        assert sorted(row for manifest in first for row in manifest.rows("test")) == kept.tolist()


def test_draws_are_pinned_and_follow_the_seed(shared):
    def head(**way):
        return shared[0].split({"train": 0.7, "test": 0.3}, name=f"m{next(NAMES)}", **way).rows("test")[:6].tolist()

    assert head() == [2, 4, 10, 11, 12, 14]
    assert head(stratify="label") == [1, 6, 12, 16, 18, 23]
    assert head(group="group") == [0, 2, 6, 7, 9, 10]
    assert head(stratify="label", group="group") == [1, 3, 5, 6, 8, 16]
    assert head(seed=1) != head() and head(seed=1, group="group") != head(group="group")


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(8, 150), st.integers(2, 8), st.integers(2, 5), st.booleans())
def test_stratified_groups_are_as_balanced_as_scikit_learns(seed, count, classes, folds, pure):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(count), rng.integers(3, 60, count))
    mixes = np.eye(classes)[rng.integers(0, classes, count)] if pure else rng.dirichlet(np.ones(classes) / 2, count)
    labels = np.unique((rng.random((len(groups), 1)) > mixes[groups].cumsum(1)).sum(1), return_inverse=True)[1]
    cells, counts = np.unique(np.stack([groups, labels]), axis=1, return_counts=True)
    ours, theirs = draw_groups(*cells, counts, [1] * folds, derive(seed))[groups], np.zeros(len(groups), int)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for fold, (_, rows) in enumerate(StratifiedGroupKFold(folds).split(groups, labels, groups)):
            theirs[rows] = fold

    def imbalance(assigned):  # the figure that scikit-learn itself minimises
        table = np.array([np.bincount(labels[assigned == fold], minlength=labels.max() + 1) for fold in range(folds)])
        return (table / table.sum(0)).std(0).mean()

    assert imbalance(ours) <= imbalance(theirs) + 1e-6


def test_conditions(repo, built):
    arrays, base = built[1], repo.manifest()
    cases = {
        ("source_file=part_[13].npz",): np.arange(1200) // 300 % 2 == 1,
        ("label != class 0, class 5", "patient<=10"): (arrays["label"] != "class 0") & (arrays["patient"] <= 10),
        ("patient=3,4",): np.isin(arrays["patient"], [3, 4]),
        ("name=sample 0/11?",): np.arange(1200) // 10 == 11,
        ("label>class 4", "source_row>=299.0"): np.arange(1200) == 1199,
    }
    for number, (where, expected) in enumerate(cases.items()):
        assert base.move(where=where, to=f"m{number}").rows(f"m{number}").tolist() == np.flatnonzero(expected).tolist()


def test_carving_validation_out_of_a_declared_train_folder(tmp_path):
    write_parts(tmp_path / "raw/train", 200), write_parts(tmp_path / "raw/eval", 50)
    repo = zl.ingest(tmp_path / "raw", tmp_path / "repo")
    before = repo.manifest()
    for way in ({"ratios": {"train": 0.5, "val": 0.5}}, {"holdout": "patient=1"}):
        with pytest.raises(zl.ZarrloaderError, match="50 rows out of eval.*--replace"):
            repo.split(**way)
    assert before.diff(repo.split({"train": 0.9, "val": 0.1}, within="train")) == {("train", "val"): 20}
    assert repo.split({"a": 0.5, "b": 0.5}, replace=True).splits == {"a": 125, "b": 125}


@pytest.mark.parametrize(
    ("way", "message"),
    [
        ({"ratios": {"a": 0.8, "b": 0.3}}, "add up to 1.1"),
        ({"ratios": {"a": 0.9999, "b": 0.0001}}, "'b' would be empty"),
        ({"ratios": {"a": 1, "b": 0}}, "greater than 0"),
        ({"ratios": "a=0.5;b=0.5"}, "not a list of ratios"),
        ({"ratios": "a=.5,b=.5", "stratify": "lable"}, "Did you mean 'label'"),
        ({"ratios": "a=.5,b=.5", "stratify": "name"}, r"too small: 'sample 0/0' \(1 row\)"),
        ({"ratios": "a=.5,b=.5", "stratify": "x"}, "cannot label rows"),
        ({"ratios": "a=.5,b=.5", "within": "trian"}, "Did you mean 'train'"),
        ({"folds": 5, "group": "source_file"}, "only 4 groups"),
        ({"holdout": "patient>9999"}, "matches no rows"),
        ({"holdout": "patient>=0"}, "train would be empty"),
        ({"holdout": "source_file=part_1.npz,part_9.npz"}, "'part_9.npz' matches no rows"),
        ({"holdout": "__import__('os')"}, "not a condition"),
        ({"holdout": "patient=one"}, "not a value of patient"),
        ({"by": "label", "folds": 3}, "Choose one"),
        ({"by": "label", "stratify": "label"}, "does not go with"),
        ({"holdout": "patient=1", "group": "label"}, "follow with --ratios and --within train"),
        ({"ratios": "a=.5,b=.5", "key": "patient", "stratify": "label"}, "use --group in place of --key"),
        ({"ratios": "a=.5,b=.5", "key": "patient", "group": "label"}, "--key does not go with --group"),
        ({"ratios": "a=.5,b=.5", "gap": 3}, "--gap needs --ordered"),
        ({"ratios": "a=.5,b=.5", "group": np.arange(1200)}, "store them first with add_fields"),
        ({"ratios": "a=.5,b=.5", "within": ["train", "test"]}, "--within takes one name"),
        ({"ratios": [0.5, 0.5]}, "not a list of ratios"),
        ({"by": "label", "name": "../up"}, "does not name a manifest"),
    ],
)
def test_mistakes_get_a_message_and_change_nothing(repo, way, message):
    with pytest.raises(zl.ZarrloaderError, match=message):
        repo.split(**way)
    assert [(m.name, m.version) for m in repo.manifests()] == [("default", 2)]


def test_the_summary_advises_when_mixing_is_poor(repo):
    assert repo.split(window="1MB").summary()["advice"] == []
    poor = repo.split(window=1500)
    summary = poor.summary()
    assert "--shuffle" in summary["advice"][0] and summary["splits"]["train"]["mixing"] > 1.25
    assert summary["splits"]["train"]["mixing"] == pytest.approx(poor.mixing("train", "label"), abs=1e-3)
    assert summary["splits"]["test"]["classes"]["class 3"] == 40 and summary["splits"]["test"]["read_factor"] > 4
    assert repo.split("a=75%,b=1/4", unit="block", replace=True).summary()["splits"]["b"]["read_factor"] == 1
