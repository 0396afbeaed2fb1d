"""Names of axes, coordinates, attributes and static variables, from xarray objects to both ways of opening a store."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import zarrloader as zl
from tests import test_format_1, test_format_2
from tests.support import flip

OURS = ["source_file", "source_row", "split", "sample"]


def weather(start="2019-01-01", rows=8, seed=0):
    rng = np.random.default_rng([seed, pd.Timestamp(start).year])
    variables = {
        "z": (("time", "level", "lat", "lon"), rng.random((rows, 2, 3, 4), "f4"), {"units": "m"}),
        "t2m": (("time", "lat", "lon"), rng.random((rows, 3, 4)), {"units": "K"}),
        "orography": (("lat", "lon"), np.arange(12.0).reshape(3, 4), {"units": "m"}),
        "lat_bnds": (("lat", "nv"), np.arange(6.0).reshape(3, 2)),
    }
    coordinates = {
        "time": pd.date_range(start, periods=rows, freq="10D"),
        "level": [500, 850],
        "lat": ("lat", [0.1, 0.2, 0.3], {"bounds": "lat_bnds"}),
        "lon": [0.0, 90.0, 180.0, 270.0],
        "height": 2.0,
    }
    return xr.Dataset(variables, coordinates, {"title": "weather"})


def assert_shows(found, source):
    """Every variable of ``source``, with rows along ``time``, is there with its role, values and attributes."""
    assert set(found.coords) - set(OURS) == set(source.coords)
    assert set(found.data_vars) - set(OURS) == set(source.data_vars)
    assert {name: found.attrs[name] for name in source.attrs} == source.attrs
    for name, expected in source.variables.items():
        variable = found.variables[name]
        assert (name, variable.dims) == (name, tuple("sample" if dim == "time" else dim for dim in expected.dims))
        assert variable.attrs == expected.attrs
        if expected.dtype.kind in "OU":
            assert variable.values.tolist() == expected.values.tolist()
        else:
            np.testing.assert_array_equal(variable.values, expected.values, name, strict=True)


def assert_both_show(repo, source):
    assert_shows(repo.to_xarray(), source)
    assert_shows(xr.open_zarr(repo.path, chunks=None), source)
    assert repo.verify() == []


def joined(*parts):
    return xr.concat(parts, "time", data_vars="minimal", coords="minimal", compat="override", join="exact")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return zl.write(weather(), tmp_path_factory.mktemp("axes") / "repo")


@pytest.fixture
def stored(written, tmp_path):
    return zl.open(shutil.copytree(written.path, tmp_path / "repo"))


def test_a_dataset_keeps_its_meaning(written):
    assert_both_show(written, weather())
    assert written.fields["z"].axes == ("level", "lat", "lon")
    assert written.to_xarray().sel(time="2019-01", level=500).z.attrs["units"] == "m"
    assert written._store.axis_labels("z", "level").tolist() == [500, 850]
    assert written.info()["statics"]["orography"]["axes"] == ["lat", "lon"]
    assert "2 x 3 x 4 (level, lat, lon)" in repr(written)
    assert pickle.loads(pickle.dumps(written.to_xarray())).orography.values[2, 3] == 11


def test_none_of_it_changes_the_data_id(written, tmp_path):
    plain = zl.write({name: weather()[name].values for name in ("z", "t2m", "time")}, tmp_path / "plain")
    assert plain.info()["id"] == written.info()["id"]
    assert plain.fields["z"].axes == (None, None, None)


def values_of(rng, kind, shape):
    numbers = rng.permutation(int(np.prod(shape))).reshape(shape)
    if kind == "text":
        return np.char.add("ñ", numbers.astype(str))
    return np.asarray(np.where(numbers == 1, np.nan, numbers / 3) if kind[0] == "f" else numbers).astype(kind)


KINDS = ["f4", "f8", "i2", "u8", "bool", "c8", "M8[ns]", "m8[s]", "text"]


@settings(max_examples=12)
@given(st.integers(0, 2**32))
def test_random_datasets_equal_xarray_after_appends(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    sizes = {"time": 12} | {name: int(rng.integers(1, 4)) for name in "abc"}

    def variable(dims, kinds):
        dims = tuple(map(str, dims))
        attributes = {"long_name": str(rng.random()), "range": [1, 2]} if rng.random() < 0.5 else {}
        return dims, values_of(rng, str(rng.choice(kinds)), [sizes[dim] for dim in dims]), attributes

    def some(least=0):
        return rng.permutation(list("abc"))[: rng.integers(least, 4)]

    coordinates = {name: variable([name], ["i2", "M8[ns]", "m8[s]", "text"]) for name in some()}
    coordinates |= {f"aux{number}": variable(some(), KINDS) for number in range(2)}
    hours = rng.integers(0, 8, 12) * 300 if rng.random() < 0.5 else rng.permutation(12) * 200
    coordinates["time"] = np.datetime64("2019-01-01", "ns") + hours.astype("m8[h]")
    variables = {f"field{number}": variable(["time", *some()], KINDS[:4]) for number in range(2)}
    variables |= {"static": variable(some(), KINDS), "n": ("time", np.arange(12))}
    source = xr.Dataset(variables, coordinates, {"seed": seed})

    path = tmp_path_factory.mktemp("random") / "repo"
    rows = source.swap_dims(time="sample")
    zl.write([rows.isel(sample=slice(0, 4)), rows.isel(sample=slice(4, 7))], path)
    repo = zl.write(rows.isel(sample=slice(7, None)).transpose(), path, append=True)
    assert_both_show(repo, source)
    times = source.time.to_index()
    for label, mask in [
        ("2019-02", times.month == 2),
        (slice("2019-01-10", "2019-02-20"), (times >= "2019-01-10") & (times < "2019-02-21")),
        (times[5], times == times[5]),
    ]:
        if mask.any():
            assert np.ravel(repo.to_xarray().sel(time=label).n).tolist() == np.flatnonzero(mask).tolist()


def test_rows_are_selected_by_time_in_splits_and_after_an_erase(stored):
    repo = zl.write(weather("2018-01-01"), stored.path, append=True)
    repo.split({"train": 0.5, "test": 0.5})
    repo = repo.erase(rows=[1])
    found = repo.to_xarray()
    assert found.sel(time="2019-01").sample.values.tolist() == [0, 2, 3]
    assert found.sel(time=["2019-01-21", "2018-01-01"]).sample.values.tolist() == [2, 8]
    assert found.sel(time="2018-01-12", method="nearest").sample.item() == 9
    assert found.t2m.groupby("time.year").mean().year.values.tolist() == [2018, 2019]
    both = xr.concat([repo.to_xarray(split).t2m for split in ("train", "test")], "sample").sortby("sample")
    np.testing.assert_array_equal(both.time, found.time)
    by_time = found.t2m.swap_dims(sample="time").sortby("time")
    np.testing.assert_array_equal(by_time.sel(time="2018"), weather("2018-01-01").t2m)
    assert found.orography.equals(weather().orography)


def test_each_of_several_times_has_an_index(tmp_path):
    source = weather().assign_coords(valid=lambda each: each.time + np.timedelta64(40, "D"))
    found = zl.write(source, tmp_path / "repo").to_xarray()
    assert found.sel(valid="2019-02").sample.values.tolist() == [0, 1]
    assert found.sel(time="2019-02").sample.values.tolist() == [4, 5]


OTHER_GRIDS = {
    "coordinate lat .* 0.4 at position 2": lambda data: data.assign_coords(lat=[0.1, 0.2, 0.4]),
    "coordinate lat .* 0.3 at position 0": lambda data: data.isel(lat=slice(None, None, -1)),
    "coordinate level .* 1 values": lambda data: data.sel(level=[500]),
    "static variable orography": lambda data: data.assign(orography=data.orography + 1),
    "has the axes .level, y, lon.": lambda data: data.drop_vars(["lat", "lat_bnds"]).rename(lat="y"),
    "t2m is in degC": lambda data: data.assign(t2m=data.t2m.assign_attrs(units="degC")),
}


@pytest.mark.parametrize("message", OTHER_GRIDS)
def test_rows_on_another_grid_are_refused(stored, tmp_path, message):
    other = OTHER_GRIDS[message](weather("2020-01-01"))
    with pytest.raises(zl.ZarrloaderError, match=message):
        zl.write(other, stored.path, append=True)
    with pytest.raises(zl.ZarrloaderError, match=message):
        zl.write(iter([weather(), other]), tmp_path / "batches")
    with pytest.raises(zl.ZarrloaderError, match="already exists"):
        zl.write(OTHER_GRIDS[message](weather()), stored.path)
    assert zl.open(stored.path).info()["id"] == stored.info()["id"]


def test_the_same_grid_may_be_written_in_other_ways(stored):
    parts = [weather(f"{year}-01-01") for year in range(2019, 2023)]
    narrow = parts[1].assign_coords(lat=parts[1].lat.astype("f4"))
    zl.write(narrow.rename(lon="longitude"), stored.path, append=True)
    zl.write({name: parts[2][name].values for name in ("z", "t2m", "time")}, stored.path, append=True)
    zl.write(parts[3].transpose("time", "lon", ...), stored.path, append=True)
    assert_both_show(zl.write(parts[3], stored.path, append=True), joined(*parts))


def test_what_is_not_true_of_all_rows_is_not_kept(stored):
    other = weather("2020-01-01").assign_coords(height=10.0).assign_attrs(title="other")
    zl.write(other, stored.path, append=True)
    repo = zl.write(weather("2021-01-01"), stored.path, append=True)
    for found in (repo.to_xarray(), xr.open_zarr(repo.path)):
        assert "height" not in found.variables
        assert "title" not in found.attrs
    assert repo.verify() == []


def test_added_fields_bring_their_axes_and_earlier_versions_keep_theirs(stored):
    def forecast(leads):
        leads = pd.to_timedelta(leads, "h")
        values = weather().t2m.expand_dims(lead=leads, axis=1).drop_vars("height")
        return (
            values.assign_coords(valid=values.time + values.lead)
            .to_dataset(name="forecast")
            .isel(time=slice(None, None, -1))
        )

    repo = stored.add_fields(forecast([6, 12]))
    assert_both_show(repo, weather().merge(forecast([6, 12]), join="left", compat="equals"))
    before = repo.manifest()
    for _ in range(2):
        repo = repo.add_fields(forecast([6, 12, 24]), replace=True)
    assert repo.manifest().version == before.version + 1
    assert_both_show(repo, weather().merge(forecast([6, 12, 24]), join="left", compat="equals"))
    assert repo.to_xarray(manifest=before).lead.size == 2
    assert "lead" not in repo.to_xarray(manifest="default@1").variables


def test_added_fields_lie_on_the_stored_grid(stored):
    found = stored.to_xarray()
    with pytest.raises(zl.ZarrloaderError, match="lat of flipped .* another grid"):
        stored.add_fields({"flipped": found.t2m.isel(lat=slice(None, None, -1))})
    with pytest.raises(zl.ZarrloaderError, match="another grid"):
        stored.add_fields({"t2m": found.t2m[:2].isel(lat=slice(None, None, -1))}, replace=True)
    repo = stored.add_fields({"t2m": found.t2m[:2].transpose("sample", "lon", "lat") * 0}, replace=True)
    repo = repo.add_fields({"z500": found.z.sel(level=500), "z": found.z.values * 2}, replace=True)
    now = repo.to_xarray()
    assert now.t2m.dims == now.z500.dims == ("sample", "lat", "lon")
    assert now.t2m[:2].max() == 0
    assert now.z500.attrs["level"] == 500
    assert now.z.attrs == {"units": "m"}


def test_equal_values_can_get_other_coordinates(tmp_path):
    array = xr.DataArray(np.ones((3, 2)), {"band": [1, 2]}, ("sample", "band"), "x")
    repo = zl.write(array, tmp_path / "repo").add_fields(array.assign_coords(band=[3, 4]), replace=True)
    assert repo.to_xarray().band.values.tolist() == xr.open_zarr(repo.path).band.values.tolist() == [3, 4]


def test_fields_keep_their_names_and_the_others_give_way(stored):
    repo = stored.add_fields({"lat": np.arange(8), "orography": np.arange(8.0), "height": np.arange(8)})
    renamed = weather().rename(lat="lat_1", orography="orography_1", height="height_1")
    added = {name: ("time", repo.read(slice(None))[name]) for name in ("lat", "orography", "height")}
    assert_both_show(repo, renamed.assign(added))
    assert repo.fields["t2m"].axes == ("lat", "lon")
    assert repo.to_xarray(manifest="default@1").orography.shape == (3, 4)
    with pytest.raises(zl.ZarrloaderError, match="another grid"):
        zl.write(weather("2020-01-01").assign_coords(lat=[1, 2, 3]), repo.path, append=True)
    assert len(zl.write(weather("2020-01-01"), repo.path, append=True)) == 16


@pytest.mark.filterwarnings("ignore:Duplicate dimension names")
def test_names_that_clash_or_are_unsafe(tmp_path):
    def array(shape, dims, **coordinates):
        return xr.DataArray(np.ones((4, *shape)), coordinates, ("sample", *dims))

    data = {
        "x": array((2, 3), ("y", "x"), y=[1, 2], x=[1, 2, 3], height=2),
        "fine": array((3,), ("y",), y=[1, 1.5, 2], height=10),
        "shifted": array((2,), ("y",), y=[5, 6]),
        "pairs": array((2, 2), ("atom", "atom")),
        "odd": array((2, 1), ("../up", "manifests"), **{"../up": [1, 2], "manifests": [7], "_staging": 1}),
        "bare": xr.DataArray(np.ones((4, 5))),
    }
    repo = zl.write(data, tmp_path / "repo")
    copy = zl.ingest(repo.path, tmp_path / "copy")
    assert len(zl.write(data, repo.path, append=True, force=True)) == 8
    for found in (repo.to_xarray(), xr.open_zarr(repo.path), copy.to_xarray()):
        assert {name: found[name].dims[1:] for name in data} == {
            "x": ("y", "x_1"),
            "fine": ("y_1",),
            "shifted": ("y_2",),
            "pairs": ("atom", "atom_1"),
            "odd": ("up", "manifests_1"),
            "bare": ("bare_feature",),
        }
        assert [found[name].values.tolist() for name in ("x_1", "y_1", "y_2")] == [[1, 2, 3], [1, 1.5, 2], [5, 6]]
        assert (found.x.attrs["height"], found.fine.attrs["height"], found.staging) == (2, 10, 1)
    assert [copy.fields[name].axes for name in ("x", "fine", "bare")] == [("y", "x"), ("y",), (None,)]
    assert sorted(os.listdir(tmp_path)) == ["copy", "repo"]


def test_a_ragged_field_keeps_the_coordinates_of_its_fixed_axes(tmp_path):
    def recording(length, channels=("Cz", "Fz")):
        coordinates = {"t": np.arange(length), "channel": list(channels)}
        return xr.DataArray(np.ones((1, length, 2)), coordinates, ("sample", "t", "channel"), "signal", {"units": "V"})

    repo = zl.write(map(recording, (3, 5)), tmp_path / "repo", dtype={"signal": "ragged"})
    assert repo.fields["signal"].axes == ("t", "channel")
    assert set(repo._store.statics) == {"channel"}
    assert repo.to_xarray().signal.attrs == {"units": "V"}
    assert xr.open_zarr(repo.path).channel.values.tolist() == ["Cz", "Fz"]
    with pytest.raises(zl.ZarrloaderError, match="another grid"):
        zl.write(recording(4, ("Fz", "Cz")), repo.path, append=True)


def test_an_axis_that_turns_out_to_vary_loses_its_coordinate(tmp_path):
    def volume(width):
        coordinates = {"col": np.arange(width), "band": [1, 2]}
        return xr.DataArray(np.ones((150, 1, width, 2)), coordinates, ("sample", "row", "col", "band"), "image")

    repo = zl.write(map(volume, (3, 3, 5)), tmp_path / "repo", dtype={"image": "ragged"})
    assert repo.fields["image"].axes == ("row", "col", "band")
    assert set(repo._store.statics) == {"band"}
    assert repo.verify() == []


def test_attributes_are_strict_json_and_never_decoded(tmp_path, caplog):
    deep = []
    for _ in range(50):
        deep = [deep]
    attributes = {
        "scale_factor": np.float32(0.5),
        "_FillValue": np.int16(1),
        "units": "months since the flood",
        "gap": np.nan,
        "range": np.array([1, np.inf]),
        "raw": b"\xff",
        "when": np.datetime64("2019-01-01"),
        "huge": "x" * 200_000,
        "deep": deep,
    }
    times = xr.Variable("sample", pd.date_range("2019", periods=3), {"units": "days since 1900", "axis": "T"})
    source = xr.Dataset({"v": ("sample", np.arange(3), attributes)}, {"time": times}, {"zarrloader": 1, "manifest": 2})
    repo = zl.write(source, tmp_path / "repo")
    assert "not kept: deep, huge" in caplog.text
    ours, plain = repo.to_xarray(), xr.open_zarr(repo.path)
    assert np.isnan(ours.v.attrs["gap"])
    assert (ours.v.attrs["range"], ours.v.attrs["when"], ours.attrs["source_manifest"]) == (
        [1, np.inf],
        "2019-01-01",
        2,
    )
    assert plain.v.values.tolist() == ours.v.values.tolist() == [0, 1, 2]
    assert (plain.v.attrs["source_scale_factor"], plain.v.attrs["gap"]) == (0.5, "NaN")
    assert plain.time.attrs == ours.time.attrs == {"axis": "T"}
    for path in Path(repo.path).rglob("*.json"):
        json.loads(path.read_text(), parse_constant=pytest.fail)


def test_a_data_array_brings_its_times_where_the_store_can_take_them(tmp_path):
    repo = zl.write(weather().t2m, tmp_path / "repo")
    assert_both_show(repo, weather().t2m.to_dataset())
    assert len(zl.write({"t2m": np.ones((1, 3, 4))}, repo.path, append=True)) == 9
    zl.write({"t2m": weather().t2m.values}, tmp_path / "plain")
    assert len(zl.write(weather().t2m, tmp_path / "plain")) == 8
    assert "time" not in zl.write(weather("2020-01-01").t2m, tmp_path / "plain", append=True).fields


def test_coordinates_that_numpy_has_no_type_for(tmp_path):
    times = pd.date_range("2019-01-01 01:00", periods=2, tz="Europe/Berlin")
    coordinates = {"time": times, "start": times, "bin": pd.interval_range(0, 2)}
    array = xr.DataArray(np.ones((2, 2, 2)), coordinates, list(coordinates), "v")
    found = zl.write(array, tmp_path / "repo").to_xarray()
    assert found.time.values[0] == found.start.values[0] == np.datetime64("2019-01-01")
    assert found.bin.values.tolist() == ["(0, 1]", "(1, 2]"]


def test_files_are_still_compared_once_a_field_with_axes_is_added(tmp_path):
    weather().to_netcdf(tmp_path / "a.nc")
    repo = zl.ingest(tmp_path / "a.nc", tmp_path / "repo")
    assert repo.add_fields({"twice": repo.to_xarray().t2m * 2}).verify(sources=True) == []


def test_a_selection_of_features_keeps_their_names(tmp_path):
    repo = zl.write({"x": pd.DataFrame({"a": [1, 2], "b": [3, 4]})}, tmp_path / "repo")
    swapped = repo.to_xarray().x.sel(x_feature=["b", "a"])
    repo = repo.add_fields({"x": swapped, "first": swapped[:, :1]}, replace=True)
    assert repo.to_xarray().x.sel(x_feature="a").values.tolist() == [1, 2]
    assert repo.feature_names("first") == ["b"]


def test_features_in_another_order_are_matched_by_name(tmp_path):
    bands = {"band": ["r", "g"], "wavelength": ("band", [650, 530])}
    source = xr.Dataset({"x": (("sample", "band"), [[1, 2]])}, bands)
    zl.write(source, tmp_path / "repo")
    repo = zl.write((source * 10).sel(band=["g", "r"]), tmp_path / "repo", append=True)
    assert repo.to_xarray().x.sel(band="r").values.tolist() == [1, 10]
    assert repo._store.feature_columns(repo.fields["x"])["wavelength"].tolist() == [650, 530]


def test_the_columns_that_describe_genes(tmp_path):
    import anndata

    def cells(names, genes, n_counts):
        var = pd.DataFrame(
            {"symbol": pd.Categorical(["A", None, "C"]), "n_counts": n_counts, "mt": [True, False, False]},
            ["g0", "g1", "g2"],
        )
        return anndata.AnnData(np.ones((2, 3), "f4"), pd.DataFrame({"n_counts": [3, 3]}, names), var)[:, genes]

    repo = zl.write(cells(["a", "b"], [0, 1, 2], [7, 8, 9]), tmp_path / "repo")
    repo = repo.add_fields({"mt": [0.5, 0.25]})
    for found in (repo.to_xarray(), xr.open_zarr(repo.path), zl.ingest(repo.path, tmp_path / "copy").to_xarray()):
        assert found.x.sel(x_feature="g2").var_n_counts == 9
        assert found.var_mt.values.tolist() == [True, False, False]
        assert found.n_counts.values.tolist() == [3, 3]
    repo = zl.write(cells(["c", "d"], [2, 0, 1], [1, 1, 1]), repo.path, append=True)
    columns = repo._store.feature_columns(repo.fields["x"])
    assert {name: values.tolist() for name, values in columns.items()} == {
        "symbol": ["A", None, "C"],
        "mt": [True, False, False],
    }
    assert repo.to_xarray(manifest="default@1").var_n_counts.values.tolist() == [7, 8, 9]
    assert repo.verify() == []


def test_repositories_as_sources(stored, tmp_path):
    later = zl.write(weather("2020-01-01"), tmp_path / "later")
    assert_both_show(zl.ingest([stored.path, later.path], tmp_path / "both"), joined(weather(), weather("2020-01-01")))
    other = zl.write(weather("2021-01-01").assign_coords(level=[1, 2]), tmp_path / "other")
    with pytest.raises(zl.ZarrloaderError, match="level .* another grid"):
        zl.ingest([stored.path, other.path], tmp_path / "mixed")
    with pytest.raises(zl.ZarrloaderError, match="level .* another grid"):
        zl.ingest(other.path, stored.path, append=True)


def test_an_overwrite_leaves_nothing_of_the_old_grid(gcs):
    url = "gs://bucket/axes"
    assert_shows(zl.write(weather(), url).to_xarray(), weather())
    repo = zl.write({"x": [1, 2]}, url, overwrite=True)
    folders = {key.split("/")[0] for key in repo._store.storage.list()}
    assert folders == {"x", "source_file", "source_row", "manifests", "_catalogue", "_categories", "zarr.json"}


def test_verify_finds_a_damaged_static_array(stored):
    flip(Path(stored.path, "orography/c/0/0"), 20)
    assert ["orography" in line for line in stored.verify()] == [True]
    with pytest.raises(zl.ZarrloaderError, match="orography"):
        stored.to_xarray().orography.load()


@pytest.mark.parametrize("name", ["member", "quantile"])
def test_a_folder_of_the_users_is_not_taken_for_a_static_array(stored, name):
    (folder := Path(stored.path, name)).mkdir()
    (folder / "zarr.json").write_text("mine")
    added = xr.DataArray(np.ones((8, 2)), {"member": [1, 2], "quantile": 0.5}, ("sample", "member"), "p")
    with pytest.raises(zl.ZarrloaderError, match="is not zarrloader's"):
        stored.add_fields(added)
    assert [path.read_text() for path in folder.iterdir()] == ["mine"]


def test_a_write_that_is_cut_off_leaves_the_old_grid(stored, monkeypatch):
    def added(*members):
        return xr.DataArray(np.ones((8, 2)), {"member": list(members)}, ("sample", "member"), "p")

    repo = stored.add_fields(added(1, 2))
    before = {path: path.read_bytes() for path in Path(repo.path).rglob("*") if path.is_file()}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("zarrloader.writing.commit.write_unpublished_versions", lambda store: 1 / 0)
        repo.add_fields(added(3, 4).assign_coords(run=1), replace=True)
    assert xr.open_zarr(repo.path).member.values.tolist() == [1, 2]
    left = {path for path in Path(repo.path).rglob("*") if path.is_file()} - before.keys()
    assert {path.parent.name for path in left} <= {"_catalogue"}
    assert repo.verify() == []


@pytest.mark.parametrize("earlier", [test_format_1, test_format_2])
def test_earlier_formats_take_labelled_rows_and_fields(tmp_path, earlier):
    repo = zl.open(shutil.copytree(earlier.FIXTURE / "repo.zarr", tmp_path / "repo"))
    count, rows = len(repo), earlier.rows(1000, 1010)
    if "probe" in rows:  # its file has records, which the store has side by side
        rows["probe"] = rows["probe"][:, None].view("i2")
    dims = [f"axis{number}" for number in range(1, rows["x"].ndim)]
    rows["x"] = xr.DataArray(rows["x"], {dims[0]: np.arange(rows["x"].shape[1])}, ("sample", *dims))
    repo = zl.write(rows, repo.path, append=True)
    assert len(repo) == count + 10
    assert not any(repo.fields["x"].axes)
    repo = repo.add_fields(
        xr.DataArray(np.ones((len(repo), 2)), {"member": [1, 2]}, ("sample", "member"), "p"), rows=slice(None)
    )
    assert repo.to_xarray().p.sel(member=2).size == xr.open_zarr(repo.path).p.sel(member=2).size == len(repo)
    assert repo.verify() == []
