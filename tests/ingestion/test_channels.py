"""``--field 'x=t2m,u10'``: variables on one grid, stacked along a first axis."""

import os

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zarrloader as zl

GRID = {"lat": [30.0, 20.0, 10.0], "lon": [0.0, 90.0, 180.0]}
PACKED = {"dtype": "int16", "scale_factor": 0.001, "add_offset": 0.5, "_FillValue": -32767}


def weather(year):
    rng, dims = np.random.default_rng(year), ("time", "lat", "lon")
    variables = {
        "t2m": (dims, rng.random((4, 3, 3)), {"units": "K"}, PACKED),
        "u10": (("lon", "time", "lat"), rng.random((3, 4, 3), "float32"), {"units": "m s-1"}),
        "count": (dims, rng.integers(0, 2**30, (4, 3, 3), "int32")),
        "z": (("time", "level", "lat", "lon"), rng.random((4, 2, 3, 3), "float32"), {"units": "m2 s-2"}),
    }
    return xr.Dataset(variables, {"time": pd.date_range(f"{year}-01-01", periods=4), "level": [500, 850], **GRID})


def save(year, folder, name_of):
    dataset, files = weather(year), {}
    for name in dataset:
        files.setdefault(folder / name_of(name, year), []).append(name)
    for path, names in files.items():
        path.parent.mkdir(exist_ok=True, parents=True)
        dataset[names].to_netcdf(path)
    return xr.merge([xr.load_dataset(path) for path in files], compat="equals", join="exact")


LONG_NAMES = {"t2m": "2m_temperature", "u10": "10m_u_wind", "count": "observations", "z": "geopotential"}
LAYOUTS = {
    "one file": lambda name, year: f"{year}.nc",
    "by name": lambda name, year: f"{name}_{year}.nc",
    "by times": lambda name, year: f"{LONG_NAMES[name]}/{LONG_NAMES[name]}_{year}_5.625deg.nc",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_channels_are_what_xarray_stacks(tmp_path, layout):
    fields = {"x": "t2m, u10,count,z[:, 1]", "z": "z"}
    years = [save(year, tmp_path / "d", LAYOUTS[layout]) for year in (2018, 2019)]
    for _ in range(2):
        zl.ingest(tmp_path / "d", tmp_path / "r", fields=fields)
    years.append(save(2020, tmp_path / "d", LAYOUTS[layout]))
    for path in (tmp_path / "d").rglob("*2018*.nc"):
        os.utime(path, (0, 0))
    repo = zl.ingest(tmp_path / "d", tmp_path / "r", fields=fields if layout == "by name" else None, append=True)

    whole = xr.concat(years, "time").transpose("time", ..., "lat", "lon")
    expected = np.stack([whole.t2m, whole.u10, whole["count"], whole.z[:, 1]], axis=1)
    stored = repo.read(slice(None))
    np.testing.assert_array_equal(stored["x"], expected, strict=True)
    np.testing.assert_array_equal(stored["z"], whole.z)
    np.testing.assert_array_equal(stored["time"], whole.time)
    assert repo.verify(sources=True) == []

    assert repo.fields["x"].axes == ("channel", "lat", "lon")
    view = repo.to_xarray()
    assert view.channel.values.tolist() == ["t2m", "u10", "count", "z[:, 1]"]
    assert view.channel_units.values.tolist() == ["K", "m s-1", "", "m2 s-2"]
    np.testing.assert_array_equal(view.x.sel(time="2019", channel="u10", lat=20), whole.u10.sel(time="2019", lat=20))


def test_other_channels_are_not_appended_and_a_changed_one_is_named(tmp_path):
    for name in ("a", "b", "c"):
        for year in (2018, 2019):
            (tmp_path / str(year)).mkdir(exist_ok=True)
            weather(year)["count"].rename(name).to_netcdf(tmp_path / f"{year}/{name}.nc")
    repo = zl.ingest(tmp_path / "2018", tmp_path / "r", fields={"x": "a,b", "y": "c,a"})
    assert repo.to_xarray().y.channel_1.values.tolist() == ["c", "a"]
    with pytest.raises(zl.ZarrloaderError, match="channel"):
        zl.ingest(tmp_path / "2019", tmp_path / "r", fields={"x": "b,a", "y": "c,a"}, append=True)
    (weather(2018)["count"].rename("b") + 1).to_netcdf(tmp_path / "2018/b.nc")
    (problem,) = repo.verify(sources=True)
    assert "b.nc does not match" in problem


def test_levels_of_one_variable_stack_beside_the_files_of_others(tmp_path):
    years = []
    for year in (2018, 2019):
        years.append(save(year, tmp_path / "d", LAYOUTS["by name"]))
        for _ in range(2):
            repo = zl.ingest(tmp_path / "d", tmp_path / "r", fields={"x": "z[:, 1],z[:, 0]"}, append=True)
    np.testing.assert_array_equal(repo.read(slice(None))["x"], xr.concat(years, "time").z[:, ::-1])
    assert repo.verify(sources=True) == []


def test_a_static_variable_is_a_channel_of_every_row(tmp_path):
    years = [save(2018, tmp_path / "d", LAYOUTS["by name"])]
    height = xr.DataArray(np.arange(9.0).reshape(3, 3), GRID, name="height")
    height.T.to_netcdf(tmp_path / "d/constants.nc")
    zl.ingest(tmp_path / "d", tmp_path / "r", fields={"x": "t2m,height"})
    years.append(save(2019, tmp_path / "d", LAYOUTS["by name"]))
    repo = zl.ingest(tmp_path / "d", tmp_path / "r", append=True)
    expected = np.stack(xr.broadcast(xr.concat(years, "time").t2m, height), axis=1)
    np.testing.assert_array_equal(repo.read(slice(None))["x"], expected)
    assert repo.verify(sources=True) == []


def test_arrays_without_names_stack_in_any_kind_of_file(tmp_path, load):
    u, v = np.random.default_rng(0).random((2, 3, 5, 4))
    (tmp_path / "d").mkdir()
    for number in range(3):
        np.save(tmp_path / f"d/u_{number}.npy", u[number])
        np.save(tmp_path / f"d/v_{number}.npy", v[number])
    np.savez(tmp_path / "a.npz", u=u, v=v)
    both = np.stack([u, v], axis=1)
    np.testing.assert_array_equal(load(tmp_path / "a.npz", fields={"x": "u,v"})["x"], both)
    np.testing.assert_array_equal(load(tmp_path / "d", fields={"x": "u_{id}.npy,v_{id}.npy"})["x"], both)
    folded = load(tmp_path / "a.npz", fields={"x": "u[..., :2],v[..., 2:]"}, sample_axis=(0, 1))["x"]
    np.testing.assert_array_equal(folded, np.stack([u[..., :2], v[..., 2:]], axis=2).reshape(15, 2, 2))


def test_single_values_lie_side_by_side_under_their_names(tmp_path):
    np.savez(tmp_path / "a.npz", age=[30, 40], income=[1.5, 2.5])
    repo = zl.ingest(tmp_path / "a.npz", tmp_path / "r", fields={"x": "age,income"})
    assert repo.read(slice(None))["x"].tolist() == [[30, 1.5], [40, 2.5]]
    assert list(repo.feature_names("x")) == ["age", "income"]


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        ("t2m,z", ["t2m (3 x 3 along lat, lon)", "z (2 x 3 x 3 along level, lat, lon)", "different grids"]),
        ("t2m,shifted", ["t2m", "shifted", "differ along lat"]),
        ("t2m,t2m", ["t2m twice"]),
        ("t2m,u1O", ["no variable 'u1O'"]),
        ("t2m,huge", ["huge", "does not fit float64"]),
    ],
)
def test_what_cannot_be_stacked_is_refused_by_name(tmp_path, listed, words):
    dataset = weather(2018).assign_coords(half=[35.0, 25.0, 15.0])
    dataset["shifted"] = ("time", "half", "lon"), dataset.t2m.values
    dataset["huge"] = dataset["count"].astype("int64") * 2**31 + 1
    dataset.to_netcdf(tmp_path / "a.nc")
    with pytest.raises(zl.ZarrloaderError) as caught:
        zl.ingest(tmp_path / "a.nc", tmp_path / "r", fields={"x": listed})
    assert [word for word in words if word not in str(caught.value)] == []


def test_a_year_that_one_variable_lacks_stops_the_run(tmp_path, refused):
    for year in (2018, 2019):
        save(year, tmp_path / "d", LAYOUTS["by name"])
    (tmp_path / "d/u10_2019.nc").unlink()
    refused(tmp_path / "d", "t2m_2019.nc has no partner with u10", fields={"x": "t2m,u10"})


def test_stored_numbers_of_different_scales_are_not_stacked(tmp_path, ingest):
    save(2018, tmp_path / "d", LAYOUTS["one file"])
    status, (command,) = ingest("zarrloader ingest d --to r --field x=t2m,u10 --no-decode")
    assert status == 1
    assert "--field x=t2m,u10 " in command
    assert ingest(command)[0] == 0
