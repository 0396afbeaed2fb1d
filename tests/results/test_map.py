"""What ``map`` takes, stores and refuses in one process."""

import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

import zarrloader as zl
from tests.support import same_values, small_write

X = np.random.default_rng(0).standard_normal((200, 4)).astype("f4")
ROWS = np.arange(len(X))


@pytest.fixture
def repo(tmp_path):
    return small_write({"x": X, "odd": ROWS % 2}, tmp_path / "repo")


def stored(repo, name):
    return repo.read(slice(None), name)[name]


def test_results_land_on_their_rows_from_the_calling_thread_in_store_order(repo):
    seen, buffer = [], np.empty((32, 4), "f4")

    def function(batch):
        seen.append((threading.get_ident(), batch["_row"].tolist()))
        rows, x = batch["_row"].copy(), np.multiply(batch["x"], 2, out=buffer[: len(batch["x"])])
        batch["_row"][:] = batch["x"][:] = 0
        return {
            "double": x,
            "text": [None if row < 40 else f"row {row}" for row in rows],
            "words": np.array([str(row) for row in rows]),
            "sparse": scipy.sparse.csr_array(np.maximum(x, 0)),
            "score": [None if row < 40 else row / 2 for row in rows],
            "count": [None if row == 70 else int(row) for row in rows],
            "frame": pd.DataFrame({"b": rows, "a": -rows})[["b", "a"] if rows[0] == 0 else ["a", "b"]],
            "when": rows.astype("M8[D]"),
        }

    mapped = repo.map(function, batch_size=32, return_rows=True)
    assert [row for _, rows in seen for row in rows] == ROWS.tolist()
    assert {thread for thread, _ in seen} == {threading.get_ident()}
    expected = {
        "double": X * 2,
        "text": [None if row < 40 else f"row {row}" for row in ROWS],
        "words": list(map(str, ROWS)),
        "sparse": np.maximum(X * 2, 0),
        "score": np.where(ROWS < 40, np.nan, ROWS / 2),
        "count": np.where(ROWS == 70, np.nan, ROWS),
        "frame": np.stack([ROWS, -ROWS], axis=1),
    }
    same_values(mapped.read(slice(None)), expected)
    assert (stored(mapped, "when") == ROWS.astype("M8[D]")).all()
    assert (mapped.fields["sparse"].layout, mapped.feature_names("frame")) == ("sparse", ["b", "a"])
    assert (mapped.verify(), "double" in repo.fields) == ([], False)
    assert not Path(repo.path, "_staging").exists()


@pytest.mark.parametrize("length", [lambda row: row // 70, lambda row: 3 - row // 70, lambda row: row % 5])
def test_lists_of_arrays_may_differ_in_size_from_any_batch_on(repo, length):
    def function(batch):
        return {
            "y": [[int(row)] * length(row) for row in batch["_row"]],
            "b": [b"\1" * length(r) for r in batch["_row"]],
        }

    mapped = repo.map(function, batch_size=7, return_rows=True, limit=200, where="odd=1")
    mapped = mapped.map(function, batch_size=1, return_rows=True, where="odd=0", limit=1)
    mapped = mapped.map(function, batch_size=9, return_rows=True)
    assert [each.tolist() for each in stored(mapped, "y")] == [[row] * length(row) for row in ROWS]
    assert list(stored(mapped, "b")) == [b"\1" * length(row) for row in ROWS]


@pytest.mark.frameworks
def test_tensors(repo):
    import jax.numpy as jnp
    import torch

    weight, noise = torch.ones(4, requires_grad=True), [0]

    def function(batch):
        y = torch.from_numpy(batch["x"]) * weight
        half = (y.detach().bfloat16().view(torch.int16) + noise[0]).view(torch.bfloat16)
        return {"y": y, "half": half, "sparse": y.relu().to_sparse(), "jax": jnp.asarray(batch["x"], jnp.bfloat16)}

    mapped, half = repo.map(function, batch_size=100), torch.from_numpy(X).bfloat16().float().numpy()
    same_values(mapped.read(slice(None)), {"y": X, "half": half, "sparse": np.maximum(X, 0), "jax": half})
    noise[0] = 1
    assert mapped.map(function, batch_size=100).manifest().version == 2


def test_splits_fill_one_field_and_only_what_is_missing_is_computed(repo):
    manifest, calls = repo.split({"train": 0.6, "val": 0.2, "test": 0.2}, ordered=True), []

    def function(batch):
        calls.append(len(batch["x"]))
        return {"y": batch["x"] + 1, "class": batch["x"].argmax(axis=1)}

    repo = repo.map(function, "val", 10).map(function, "test", 10)
    held_out = np.isin(ROWS, manifest.rows("train"), invert=True)
    np.testing.assert_array_equal(stored(repo, "y"), np.where(held_out[:, None], X + 1, np.nan))
    calls.clear()
    repo = repo.map(function, batch_size=10)
    same_values(repo.read(slice(None)), {"y": X + 1, "class": X.argmax(axis=1)})
    assert len(calls) == 12 + 2
    assert repo.map(function, "val").manifest().version == repo.manifest().version


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_noise_in_the_last_bit_is_the_same_and_a_slightly_other_model_is_not(repo, dtype):
    def noisy(batch):
        return {"y": np.nextafter(batch["x"].astype(dtype), np.array(9, dtype))}

    def other(batch):
        return {"y": batch["x"].astype(dtype) * (1.02 if dtype == "f2" else 1.0001)}

    repo = repo.map(lambda batch: {"y": batch["x"].astype(dtype)}, where="odd=1").map(noisy)
    np.testing.assert_array_equal(stored(repo, "y")[1::2], X.astype(dtype)[1::2])
    assert repo.map(noisy).manifest().version == repo.map(noisy, replace=True).manifest().version == 3
    with pytest.raises(zl.ZarrloaderError, match=r"'y' already.*replace=True"):
        repo.map(other)
    np.testing.assert_array_equal(stored(repo.map(other, replace=True), "y"), other({"x": X})["y"])


def test_replace_finds_a_change_in_a_single_row(repo):
    repo = repo.map(lambda batch: {"y": batch["x"]}, batch_size=10)
    changed = repo.map(lambda batch: {"y": np.where(batch["x"] == X[33], 0, batch["x"])}, batch_size=10, replace=True)
    assert np.flatnonzero((stored(changed, "y") != X).any(axis=1)).tolist() == [33]


def test_replace_on_a_split_changes_the_type_only_if_no_other_row_has_a_value(repo):
    repo.split({"train": 0.5, "test": 0.5}, ordered=True)
    repo = repo.map(lambda batch: {"y": batch["x"]}, "test")
    repo = repo.map(lambda batch: {"y": batch["odd"][:, 0]}, "test", replace=True, sequence=3)
    np.testing.assert_array_equal(stored(repo, "y"), np.where((ROWS >= 100) & (ROWS < 198), ROWS % 2, np.nan))
    repo = repo.map(lambda batch: {"y": batch["odd"]}, "train").map(lambda b: {"y": -b["odd"]}, "test", replace=True)
    np.testing.assert_array_equal(stored(repo, "y"), np.where(ROWS < 100, 1, -1) * (ROWS % 2))
    calls = []
    with pytest.raises(zl.ZarrloaderError, match="y is stored as"):
        repo.map(lambda batch: calls.append(1) or {"y": batch["x"]}, "test", 10, replace=True)
    assert len(calls) == 1


LATE_MISTAKES = {
    "'y' has the length 49": lambda x: {"y": x[1:]},
    "'y' has changed.*float32.*float64": lambda x: {"y": x.astype("f8")},
    "'y' has changed.*list of arrays": lambda x: {"y": x[:, :2]},
    "'y' has changed.*sparse": lambda x: {"y": scipy.sparse.csr_array(x)},
    "'y' is a single float32": lambda x: {"y": x.mean()},
    "Return 'z' for every batch": lambda x: {"y": x, "z": x},
    "Return 'y' for every batch": lambda x: {},
    "returned a ndarray.*dict": lambda x: x,
    "returned None": lambda x: None,
    "another '_row'": lambda x: {"y": x, "_row": ROWS[:50]},
    "'y' shows that it is not in the batch's order": lambda x: {"y": pd.DataFrame(x).sort_values(0)},
}


def test_a_bad_result_is_named_and_nothing_is_left(repo):
    before = sorted(Path(repo.path).rglob("*"))
    for words, mistake in LATE_MISTAKES.items():
        with pytest.raises(zl.ZarrloaderError, match=words):
            repo.map(lambda b, m=mistake: m(b["x"]) if b["x"][0, 0] == X[150, 0] else {"y": b["x"]}, batch_size=50)
        assert sorted(Path(repo.path).rglob("*")) == before


def test_a_name_that_cannot_be_stored_is_refused_after_one_batch(repo):
    for key in ("a/b", "source_row", "X", "x", 3):
        calls = []
        with pytest.raises(zl.ZarrloaderError, match=str(key)):
            repo.map(lambda batch, c=calls, k=key: c.append(1) or {k: batch["odd"]}, batch_size=10)
        assert len(calls) == 1


def test_options_without_meaning_are_refused_by_name(repo):
    refused = {"shuffle": True, "weights": np.ones(200), "balance": "odd", "last": "drop", "group_by_length": True}
    for name, value in (*refused.items(), ("last", "pad"), ("feilds", "x")):
        with pytest.raises(ValueError, match=name):
            repo.map(dict, **{name: value})
    with pytest.raises(ValueError, match="function"):
        repo.map("test")


def test_loader_options(repo):
    before = repo.split({"train": 0.5, "test": 0.5}, ordered=True, name="halves")
    options = {"features": {"x": [2]}, "transform": lambda batch: {"x": -batch["x"]}, "shuffle": False}
    mapped = repo.map(
        lambda batch: {"y": batch["x"].sum(axis=(1, 2))}, "test", 8, manifest=before, sequence=2, **options
    )
    expected = np.where((ROWS >= 100) & (ROWS < 199), -X[:, 2] - np.roll(X[:, 2], -1), np.nan)
    np.testing.assert_array_equal(stored(mapped, "y"), expected)

    rows = np.concatenate(list(repo.loader("all", limit=30, shuffle=False).sampler))
    mapped = repo.map(lambda batch: {"z": batch["x"][:, 0]}, batch_size=8, limit=30)
    np.testing.assert_array_equal(stored(mapped, "z"), np.where(np.isin(ROWS, rows), X[:, 0], np.nan))


def test_batches_are_the_loaders_also_under_a_token_budget_and_random_transforms(tmp_path):
    repo = zl.write({"tokens": [np.arange(1 + row * 7 % 13) for row in ROWS]}, tmp_path / "repo")
    options = {"max_tokens": 40, "augment": lambda batch, rng: batch | {"draw": rng.random(len(batch["tokens"]))}}

    def function(batch):
        return {"width": np.full(len(batch["draw"]), batch["tokens"].shape[1]), "draw": batch["draw"]}

    expected = [function(batch) for batch in repo.loader(shuffle=False, **options)]
    mapped = repo.map(function, **options)
    same_values(
        mapped.read(slice(None)), {key: np.concatenate([each[key] for each in expected]) for key in expected[0]}
    )
    assert mapped.map(function, fields="tokens", **options).manifest().version == 2


@pytest.fixture
def weather(tmp_path):
    coordinates = {
        "time": np.datetime64("2019-01-01", "ns") + np.arange(12) * np.timedelta64(6, "h"),
        "level": ("level", [250, 500, 850], {"units": "hPa"}),
        "lat": [10.0, 5, 0, -5],
        "lon": np.arange(5) * 72.0,
    }
    z = np.random.default_rng(0).random((12, 3, 4, 5), "f4")
    source = xr.Dataset({"z": (("time", "level", "lat", "lon"), z)}, coordinates)
    return source, zl.write(source, tmp_path / "weather")


def test_forecasts_open_with_their_times_and_coordinates(weather):
    source, repo = weather

    def forecast(batch):
        past, target = batch["past"], batch["target"]
        return {"ahead": target, "last": past[:, -1], "map": past[:, 0, 0], "embedding": past[:, 0, 0, 0]}

    repo = repo.map(forecast, offsets={"past": ("z", ["-6h", "0h"]), "target": ("z", ["6h", "12h", "24h"])})
    assert [repo.fields[name].axes for name in ("last", "map", "embedding")] == [
        ("level", "lat", "lon"),
        ("lat", "lon"),
        (None,),
    ]
    place = {"level": 500, "lat": 5, "lon": 144}
    found = repo.to_xarray().ahead.sel(time="2019-01-01T12", target_offset=np.timedelta64(24, "h"), **place)
    assert found.values == source.z.sel(time="2019-01-02T12", **place).values
    assert xr.open_zarr(repo.path).ahead.dims[1:] == ("target_offset", "level", "lat", "lon")

    repo = repo.map(lambda batch: {"soon": batch["target"]}, offsets={"target": ("z", ["6h", "12h", "18h"])})
    assert repo.to_xarray().soon.target_offset_1.values[-1] == np.timedelta64(18, "h")
    repo = repo.map(lambda batch: {"ahead": batch["target"]}, replace=True, offsets={"target": ("z", ["12h", "48h"])})
    assert repo.to_xarray().ahead.target_offset.values[-1] == np.timedelta64(48, "h")
    assert repo.to_xarray().ahead.notnull().any(["target_offset", "level", "lat", "lon"]).sum() == 4
    repo = repo.map(lambda batch: {"either": batch["a"]}, offsets={"a": ("z", [0, 1]), "b": ("z", [1, 2])})
    assert repo.fields["either"].axes == (None, "level", "lat", "lon")


@pytest.mark.parametrize("keys", [["past"], ["past", "target"]])
def test_a_forecast_as_long_as_its_past_gets_a_notice_and_no_wrong_labels(weather, capsys, keys):
    offsets = {"past": ("z", ["-6h", "0h"]), "target": ("z", ["6h", "12h"])}
    repo = weather[1].map(lambda batch: {"y": batch["past"]}, offsets={key: offsets[key] for key in keys})
    assert repo.fields["y"].axes == (None, "level", "lat", "lon")
    assert capsys.readouterr().err.count(f"(('sample', '{keys[-1]}_offset', 'level', 'lat', 'lon'), values)") == 1

    dims = ("sample", "target_offset", "level", "lat", "lon")
    repo = repo.map(lambda batch: {"y": (dims, batch["past"])}, offsets=offsets, replace=True)
    assert (repo.to_xarray().y.target_offset.values == np.array([6, 12], "m8[h]")).all()


def test_results_name_their_own_axes(weather):
    source, repo = weather

    def function(batch):
        z = batch["z"]
        members = xr.DataArray(z[:, :2, 0], {"member": ["a", "b"]}, ("batch", "member", "lon"), attrs={"units": "m"})
        flipped = xr.DataArray(z[:, 0, ::-1, 0], {"lat": source.lat.values[::-1]}, ("batch", "lat"))
        return {"zonal": (("time", "lat"), z[:, 0, :, 0]), "members": members, "flipped": flipped}

    found = repo.map(function, batch_size=5).to_xarray()
    np.testing.assert_array_equal(found.zonal.sel(lat=5), source.z.sel(level=250, lat=5, lon=0))
    np.testing.assert_array_equal(found.members.sel(member="b", lon=72), source.z.sel(level=500, lat=10, lon=72))
    np.testing.assert_array_equal(found.flipped.sel(lat_1=5), found.zonal.sel(lat=5))
    assert found.members.attrs["units"] == "m"
    with pytest.raises(zl.ZarrloaderError, match="'y' has other axes or coordinates"):
        repo.map(
            lambda batch: {"y": xr.DataArray(batch["z"][:, 0, 0], {"k": batch["z"][0, 0, 0]}, ("b", "k"))}, "all", 5
        )


def test_a_narrowed_axis_gets_its_own_coordinate(weather):
    source, repo = weather
    levels = {"level": [850, 250, 500], "lon": [72]}
    stats = repo.stats("z", keep="level", features=levels)

    def function(batch):
        z = stats.restore(stats.standardise(batch)["z"] + 0)
        return {"y": z, "named": (("time", "level"), z[:, :, 0, 0])}

    found = repo.map(function, features={"z": levels}).to_xarray()
    assert found.y.dims == ("sample", "level_1", "lat", "lon_1")
    assert (found.level_1.values.tolist(), found.level_1.attrs) == ([850, 250, 500], {"units": "hPa"})
    np.testing.assert_allclose(found.y.sel(level_1=850, lon_1=72), source.z.sel(level=850, lon=72), atol=1e-6)
    np.testing.assert_array_equal(found.named.sel(level_1=500), found.y.sel(level_1=500, lat=10, lon_1=72))


def test_splits_one_after_another_need_no_notice_and_end_in_the_results_own_types(repo, caplog):
    def function(batch):
        return {"best": batch["x"].argmax(axis=1).astype("i2"), "signs": batch["x"] > 0}

    repo.split({"a": 0.3, "b": 0.3, "c": 0.4})
    repo = repo.erase(rows=[5])
    caplog.clear()
    assert [repo.map(function, split).fields["best"].dtype for split in "abc"] == ["f8", "f8", "i2"]
    assert not caplog.text
    repo, rows = repo.map(function, "a"), ROWS[ROWS != 5]
    for name, values in function({"x": X[rows]}).items():
        found = repo.read(rows, name)[name]
        assert (found.dtype, found.tolist()) == (values.dtype, values.tolist())
    assert repo.verify() == []


def test_fractions_stay_when_integers_fill_the_other_rows(repo):
    repo = repo.add_fields({"score": [0.5]}, rows=[0])
    repo = repo.map(lambda batch: {"score": batch["odd"]}, where="source_row>0")
    assert stored(repo, "score").tolist() == [0.5, *(ROWS[1:] % 2)]


@pytest.mark.parametrize("gap", [0, 1])
def test_a_batch_of_none_among_integers(repo, gap):
    def function(batch):
        return {"n": [None if row // 100 == gap else int(row) for row in batch["_row"]]}

    found = stored(repo.map(function, batch_size=100, return_rows=True), "n")
    assert np.array_equal(found, np.where(gap == ROWS // 100, np.nan, ROWS), equal_nan=True)


def test_the_function_may_return_its_batch_or_a_data_frame(tmp_path):
    repo = small_write({"x": X, "label": pd.Categorical(["a", "b"] * 100)}, tmp_path / "repo")
    repo = repo.map(lambda batch: batch | {"first": batch["x"][:, 0]})
    repo = repo.map(lambda batch: pd.DataFrame({"last": batch["x"][:, -1]}))
    assert (stored(repo, "first") == X[:, 0]).all() and (stored(repo, "last") == X[:, -1]).all()
    assert stored(repo, "label").tolist() == ["a", "b"] * 100
