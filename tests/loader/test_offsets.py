"""What is particular to offsets. test_against_model.py combines them with the other options."""

import datetime
import logging
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

import zarrloader as zl
from tests.loader.guarantees import check_ranks_and_resume, epoch_of
from tests.support import same_bits, small_write
from zarrloader.order.offsets import blocks_for_offsets, rows_needed_by_block
from zarrloader.reading.budget import MemoryDemand, plan_budget

FORECAST = {"past": ("x", ["-6h", "0h"]), "target": ("x", ["6h", "24h"])}
TIMES = pd.date_range("2019-12-01", periods=200, freq="6h").delete([40, 41, 42, 43]).to_numpy()
ROWS = np.arange(len(TIMES))
X = np.random.default_rng(0).standard_normal((len(ROWS), 3), "f4")


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    columns = {"x": X, "time": TIMES, "number": ROWS, "kind": ["wet", "dry"] * (len(ROWS) // 2)}
    columns["counts"] = scipy.sparse.csr_array(np.eye(len(ROWS), 400, dtype="i4"))
    columns["tokens"] = [np.arange(row % 7 + 1) for row in ROWS]
    repo = small_write(columns, tmp_path_factory.mktemp("offsets") / "repo")
    repo.split(holdout="time=2020", window="2KB", lanes=6)
    return repo


def whole(repo, split="all", **options):
    (batch,) = repo.loader(split, 10_000, return_rows=True, shuffle=False, **options)
    return batch


def test_keys_gain_an_axis_and_other_fields_come_at_offset_zero(repo):
    batch = whole(repo, "train", offsets=FORECAST)
    assert list(batch) == ["past", "target", "number", "kind", "counts", "tokens", "tokens_length", "_row"]
    now = TIMES[batch["_row"]]
    for key, hours in {"past": [-6, 0], "target": [6, 24]}.items():
        wanted = now[:, None] + np.array(hours, "m8[h]")
        assert (TIMES[np.searchsorted(TIMES, wanted)] == wanted).all()
        same_bits(batch[key], X[np.searchsorted(TIMES, wanted)])
    same_bits(batch["number"], batch["_row"])
    assert batch["counts"].shape == (len(now), 400)


def test_no_target_lies_in_a_held_out_split(repo):
    last = TIMES[whole(repo, "train", offsets=FORECAST)["_row"]].max()
    first = TIMES[whole(repo, "test", offsets=FORECAST)["_row"]].min()
    assert (last, first) == (np.datetime64("2019-12-30T18"), np.datetime64("2020-01-01T06"))


def test_times_pass_over_a_gap_and_rows_do_not(repo):
    def around_the_gap(offsets, **options):
        return [row for row in whole(repo, offsets={"y": ("number", offsets)}, **options)["_row"] if 30 < row < 40]

    assert around_the_gap(["36h"]) == [31, 32, 33, 38, 39]
    assert around_the_gap([6]) == [31, 32, 33]
    assert around_the_gap([6], gaps=True) == list(range(31, 40))
    assert around_the_gap(["36h", 1]) == [31, 32, 33, 38]


@pytest.mark.parametrize(
    "offsets",
    [
        pd.to_timedelta(["6h", "1D"]),
        np.array([6, 24], "m8[h]"),
        (datetime.timedelta(hours=6), "1 day"),
        ["360min", "24:00:00"],
    ],
)
def test_every_spelling_of_a_time_takes_the_same_state(repo, offsets):
    saved = repo.loader("train", 8, offsets={"y": ("x", ["6h", "24h"])})
    expected = epoch_of(repo.loader("train", 8, offsets={"y": ("x", ["6h", "24h"])}, return_rows=True))
    next(iter(saved))
    loader = repo.loader("train", 8, offsets={"y": ("x", offsets)}, return_rows=True)
    loader.load_state_dict(saved.state_dict())
    assert epoch_of(pickle.loads(pickle.dumps(loader))) == expected[8:]


def test_a_state_of_other_offsets_is_refused(repo):
    state = repo.loader("train", offsets={"y": ("x", [1, 4])}).state_dict()
    with pytest.raises(zl.ZarrloaderError, match=r"saved with offsets=\[0, 1, 4\].*offsets=\[0, 2, 4\]"):
        repo.loader("train", offsets={"y": ("x", [2, 4])}).load_state_dict(state)


def test_ranks_and_resume(repo):
    def make(batch_size, rank, world_size):
        return repo.loader("train", batch_size, offsets=FORECAST, return_rows=True, rank=rank, world_size=world_size)

    first, second = check_ranks_and_resume(make, (3, 2), 5, 2)
    assert first != second and sorted(first) == whole(repo, "train", offsets=FORECAST)["_row"].tolist()


def test_features_dtype_and_categories_go_by_field_or_by_key(repo):
    offsets = FORECAST | {"next": ("kind", [1]), "later": ("counts", [2])}
    options = {"features": {"x": [2, 0], "target": [1], "later": [7, 5]}, "dtype": {"past": "float64"}}
    batch = whole(repo, offsets=offsets, fields=["x", "counts"], categories={"kind": ["wet", "dry"]}, **options)
    plain = whole(repo, offsets=offsets)
    same_bits(batch["past"], plain["past"][..., [2, 0]].astype("f8"))
    same_bits(batch["target"], plain["target"][..., [1]])
    same_bits(batch["x"], X[batch["_row"]][:, [2, 0]])
    same_bits(batch["later"], plain["later"][..., [7, 5]])
    same_bits(batch["counts"], np.eye(len(ROWS), 400, dtype="i4")[batch["_row"]])
    assert batch["next"][:, 0].tolist() == ((batch["_row"] + 1) % 2).tolist()


def test_a_key_may_have_the_name_of_a_field(repo):
    batch = whole(repo, offsets={"x": ("x", [-1, 0]), "number": ("x", [1])})
    same_bits(batch["number"][:, 0], X[batch["_row"] + 1])
    assert batch["x"].shape[1:] == (2, 3)


def test_a_sparse_field_at_offset_zero_stays_sparse(repo):
    batch = whole(repo, offsets=FORECAST, sparse=True)
    assert batch["counts"].indices.tolist() == batch["_row"].tolist()


def test_a_token_budget_counts_the_rows_of_the_longest_key(repo):
    offsets = {"before": ("tokens", [-3, -2, -1]), "after": ("tokens", [1])}
    options = {"offsets": offsets, "fields": "tokens", "max_tokens": 60, "group_by_length": True, "return_rows": True}
    batches = list(repo.loader("train", **options))
    assert 50 < max(batch["before"].size for batch in batches) <= 60
    for batch in batches:
        assert batch["before_length"].tolist() == ((batch["_row"][:, None] + [-3, -2, -1]) % 7 + 1).tolist()
        assert batch["tokens_length"].tolist() == (batch["_row"] % 7 + 1).tolist()


def test_a_dataset_has_the_same_samples(repo):
    dataset, batch = repo.dataset("test", offsets=FORECAST), whole(repo, "test", offsets=FORECAST)
    assert len(dataset) == len(batch["_row"])
    same_bits(dataset[-1]["target"], batch["target"][-1])


def test_time_names_one_of_several_fields(tmp_path):
    repo = zl.write({"x": ROWS, "issued": TIMES, "seen": TIMES[0] + ROWS * np.timedelta64(3, "h")}, tmp_path)
    with pytest.raises(zl.ZarrloaderError, match="any of issued, seen.*time='issued'"):
        repo.loader(offsets={"y": ("x", ["6h"])})
    for name, step in {"issued": 1, "seen": 2}.items():
        batch = whole(repo, offsets={"y": ("x", ["6h"])}, time=name)
        same_bits(batch["y"][:, 0], batch["_row"] + step)
    assert len(whole(repo, sequence=2, time="seen")["x"]) == len(whole(repo, sequence=2)["x"]) + 1


@pytest.mark.parametrize("seed", range(8))
def test_times_give_what_xarray_selects_in_rows_of_any_order(tmp_path, seed):
    """Several series, with gaps, uneven steps and rows without a time."""
    rng = np.random.default_rng(seed)
    frames = [
        pd.DataFrame({"time": np.datetime64("2001-02-03T04") + rng.choice([1, 1, 1, 2, 5], 80).cumsum(), "site": site})
        for site in "abc"
    ]
    table = pd.concat(frames).sample(frac=1, random_state=seed, ignore_index=True)
    table = table if seed % 2 else table.sort_values(["time", "site"], ignore_index=True)
    table.loc[rng.choice(len(table), 3), "time"] = pd.NaT
    table["x"] = rng.standard_normal(len(table))
    hours = rng.choice(np.arange(-4, 9), 3).astype("m8[h]")
    batch = whole(zl.write(table, tmp_path), offsets={"y": ("x", hours)}, series="site")

    known = table.dropna()
    grid = known.set_index(["site", "time"]).x.to_xarray()
    grid = grid.reindex(time=pd.date_range("2001-02-02", "2001-03-01", freq="h"))
    wanted = xr.DataArray(known.time.to_numpy()[:, None] + hours, dims=("sample", "offset"))
    expected = grid.sel(site=xr.DataArray(known.site.to_numpy(object), dims="sample"), time=wanted).to_numpy()
    is_whole = ~np.isnan(expected).any(axis=1)
    assert batch["_row"].tolist() == known.index[is_whole].tolist()
    same_bits(batch["y"], expected[is_whole])


def test_series_with_the_same_times_must_be_told_apart(tmp_path):
    repo = zl.write({"x": np.arange(20), "time": np.tile(TIMES[:10], 2), "site": ["a"] * 10 + ["b"] * 10}, tmp_path)
    with pytest.raises(zl.ZarrloaderError, match="rows 0 and 10 both have the time 2019-12-01.*series=FIELD"):
        repo.loader(offsets={"y": ("x", ["6h"])})
    assert whole(repo, offsets={"y": ("x", [8])})["_row"].tolist() == [0, 1, 10, 11]


def test_a_random_split_is_pointed_out(tmp_path, caplog):
    repo = zl.write({"x": X, "time": TIMES}, tmp_path)
    repo.split({"train": 0.7, "test": 0.3})
    with caplog.at_level(logging.INFO, "zarrloader"):
        repo.loader("train", offsets=FORECAST)
    assert "drawn at random" in caplog.text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"offsets": ["6h"]}, "must be a dict"),
        ({"offsets": {}}, "must be a dict"),
        ({"offsets": {"x": [0, 1]}}, "'x' of offsets must be a field and a list"),
        ({"offsets": {"y": ("x", "6h")}}, "a field and a list"),
        ({"offsets": {"y": ("x", [])}}, "1 to 10,000 offsets"),
        ({"offsets": {"y": ("x", range(10**12))}}, "1 to 10,000 offsets"),
        ({"offsets": {"_row": ("x", [1])}}, "underscore"),
        ({"offsets": {"y": ("z", [1])}}, "no field 'z'"),
        *(({"offsets": {"y": ("x", [bad])}}, "whole number of rows") for bad in ("1", 1.5, True, "1M", "soon", "NaT")),
        ({"offsets": {"y": ("x", [np.timedelta64(1, "M")])}}, "count those in rows"),
        ({"offsets": {"y": ("x", ["7h"])}}, "No row of 'train' has a row at the offset 7h"),
        ({"offsets": {"y": ("x", [10**30])}}, "No row of 'train'"),
        ({"offsets": FORECAST, "time": "number"}, "Name one of time"),
        ({"offsets": FORECAST, "gaps": True}, "gaps is for offsets in rows"),
        ({"offsets": FORECAST, "sequence": 2}, "different kinds of sample"),
        ({"offsets": {"number": ("x", [1])}, "fields": ["number"]}, "gives that key to x"),
        ({"offsets": {"y": ("counts", [1])}, "sparse": True}, "gives counts three axes"),
        ({"offsets": FORECAST, "features": {"future": [0]}}, "features names 'future'"),
        ({"time": "time"}, "need sequence or offsets"),
    ],
)
def test_refusals(repo, options, words):
    with pytest.raises(zl.ZarrloaderError, match=words):
        repo.loader("train", **options)


def test_blocks_grow_until_few_rows_are_read_twice():
    near = [(distance, distance) for distance in (-1, 0, 1, 4)]
    assert (rows_needed_by_block(1, near), rows_needed_by_block(10, near), rows_needed_by_block(8, near, unit=4)) == (
        4,
        15,
        16,
    )
    assert blocks_for_offsets(1, 1000, near) == (17, 28)
    assert blocks_for_offsets(4, 1000, near) == (28, 75)
    assert blocks_for_offsets(1, 1000, [(0, 0), (5000, 5000)]) == (1, 312)  # no block would reach so far
    assert blocks_for_offsets(1, 4, near) == (1, 1)


def test_memory_allows_for_both_windows_that_shared_rows_keep_alive():
    demand = MemoryDemand(
        32, 50_000, 50_000, 0, 10**6, window_rows=4000, batches_apart=False, threads=2, shares_rows=True
    )
    assert plan_budget(300_000_000, demand, split_is_cached=False, held_bytes=0).memory >= 2 * 4000 * 50_000
