"""What a loader does unasked: with limit, balance, weights, dates and the names of splits."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import zarrloader as zl
from tests.loader.guarantees import epoch_of
from zarrloader.order.limit import choose_from_all_over
from zarrloader.order.rowset import RowSet


def rows_of(repo, *split, **options):
    return np.array(epoch_of(repo.loader(*split, return_rows=True, **options)))


def test_a_limit_keeps_the_shares_of_sorted_classes_and_ignores_the_seed(tmp_path):
    label = np.repeat(np.arange(4), [10_000, 6000, 3000, 1000])
    repo = zl.write({"x": np.zeros((20_000, 64), "f4"), "label": label}, tmp_path / "r")
    repo.split({"train": 0.8, "test": 0.2}, stratify="label")
    rows, again = (np.sort(rows_of(repo, "train", limit=100, seed=seed)) for seed in (1, 2))
    assert np.bincount(label[rows]).tolist() == [50, 30, 15, 5]
    assert rows.tolist() == again.tolist()


def test_a_limit_does_not_fall_in_step_with_classes_that_take_turns():
    rows = choose_from_all_over(RowSet.from_ranges([(0, 20_000)]), 64, 2000, "0").rows()
    assert abs(np.bincount(rows % 10) - 200).max() < 55  # four standard deviations


@pytest.mark.parametrize("limit", [1, 1025, 100_000, 299_999])
def test_a_limit_of_any_size_is_exact(limit):
    members = RowSet.from_ranges([(7, 300_007)])
    chosen = choose_from_all_over(members, 64, limit, "0")
    assert chosen.count == chosen.overlap(members) == limit


def test_a_limit_of_a_large_split_lies_in_few_blocks():
    blocks = choose_from_all_over(RowSet.from_ranges([(0, 128 * 200_000)]), 128, 256_000, "0").block_counts(128)
    assert np.count_nonzero(blocks) <= 0.02 * 200_000


def test_a_limit_of_a_split_of_few_blocks_has_each_of_many_classes():
    rows = choose_from_all_over(RowSet.from_ranges([(0, 300_000)]), 2048, 9000, "0").rows()
    assert len(set(rows // 100)) == 3000


@pytest.mark.parametrize(
    "classes",
    [np.array(["a", "b", None]), np.array([0, 1, np.nan]), np.array([[1, 0], [0, 1], [0, 0]])],
    ids=["categories", "floats", "one-hot"],
)
def test_balance_gives_each_row_without_a_class_once(tmp_path, classes):
    number = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [900, 80, 20]))
    rows = rows_of(zl.write({"label": classes[number]}, tmp_path / "r"), balance="label")
    assert np.bincount(number[rows]).tolist() == [490, 490, 20]
    assert sorted(rows[number[rows] == 2]) == np.flatnonzero(number == 2).tolist()


def test_balance_counts_no_held_out_class(tmp_path):
    label = np.repeat([0, 1, 2, 1], [50, 10, 20, 20])
    repo = zl.write({"label": label}, tmp_path / "r")
    repo.split({"train": 0.6, "test": 0.4}, ordered=True)
    assert np.bincount(label[rows_of(repo, "train", balance="label")]).tolist() == [30, 30]


@pytest.mark.parametrize(
    ("name", "shuffled"),
    [(name, False) for name in ("predict", "submission", "test2", "TestA", "val_seen", "held-out", "inference")]
    + [(name, True) for name in ("train2", "train_val", "trainval", "testis", "north", "unlisted")],
)
def test_the_name_of_a_split_says_whether_it_is_shuffled(tmp_path, name, shuffled):
    repo = zl.write({"x": np.arange(40)}, tmp_path / "r")
    repo.split({"train": 0.5, name: 0.5}, ordered=True)
    assert (rows_of(repo, name).tolist() != list(range(20, 40))) == shuffled
    assert rows_of(repo, name, shuffle=True).tolist() != list(range(20, 40))


def test_a_date_in_where_is_its_whole_period(tmp_path):
    repo = zl.write({"time": np.datetime64("2018-12-30T00") + 12 * np.arange(8)}, tmp_path / "r")
    assert rows_of(repo, where="time<=2018-12-31", shuffle=False).tolist() == [0, 1, 2, 3]
    assert rows_of(repo, where="time=2019", shuffle=False).tolist() == [4, 5, 6, 7]


@pytest.fixture(scope="module")
def six(tmp_path_factory):
    repo = zl.write({"x": np.arange(6), "y": np.arange(6) % 2}, tmp_path_factory.mktemp("six") / "r")
    repo.split(holdout="x<2")
    return repo


@pytest.mark.parametrize(
    "weights",
    [
        pd.Series([9, 9, 0, 3, 0, 1]).sort_values(),
        pd.Series([1, 0, 3, 0], pd.Index([5, 4, 3, 2], name="_row")),
        pd.Series([None, 0, 3, 0, 1], range(1, 6), dtype="Int64"),
        pd.Series([1, 0, 3, 0], pd.Index([5, 4, 3, 2], name="_row")).to_xarray(),
    ],
    ids=["sorted", "only the split", "nullable", "xarray"],
)
def test_weights_with_an_index_are_matched_by_it(six, weights):
    assert Counter(rows_of(six, "train", weights=weights).tolist()) == {3: 3, 5: 1}


@pytest.mark.parametrize(
    ("index", "words"),
    [
        (list("abcdef"), "does not hold row numbers"),
        (pd.Index(range(6), name="patient"), "'patient' does not hold row numbers"),
        (range(1, 7), "has 6, and the rows are 0 to 5"),
        ([0, 2, 2, 3, 4, 5], "row 2 more than once"),
        (range(4), "lacks 2 rows of 'train', such as row 4"),
    ],
)
def test_weights_with_another_index_are_refused(six, index, words):
    with pytest.raises(zl.ZarrloaderError, match=words):
        six.loader("train", weights=pd.Series(1.0, index))


@pytest.mark.parametrize(
    "options",
    [
        {"split": ["train", "test"]},
        {"balance": ["x", "y"]},
        {"weights": ["x", "y"]},
        {"manifest": ["default"]},
        {"fields": [["x", "y"]]},
        {"last": ["pad"]},
        {"dtype": {"x": ["f4"]}},
        {"batch_size": [2]},
    ],
    ids=str,
)
def test_a_list_in_place_of_one_value_is_refused(six, options):
    with pytest.raises(zl.ZarrloaderError):
        six.loader(**options)


@pytest.mark.parametrize("adapter", ["to_keras", "to_tf"])
def test_inputs_alone_need_shuffle_on_the_split_all(six, adapter):
    with pytest.raises(zl.ZarrloaderError, match="predictions.*shuffle=False"):
        getattr(six.loader("all"), adapter)("x")
