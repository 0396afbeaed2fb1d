"""Missing values are those that netCDF4 masks, and paired variables lie on one grid."""

import netCDF4
import numpy as np
import pytest
import xarray as xr

import zarrloader as zl
from tests.sources.test_netcdf import BOTH, follow, packed, save, weather
from tests.support import everything, same_bits
from zarrloader.ingestion.recipe import Recipe


def write(path, values, dtype, format="NETCDF4", **attributes):
    """NaN is written as netCDF4 writes a masked value. Returns what netCDF4 reads."""
    values = np.array(values, float)
    path.parent.mkdir(exist_ok=True)
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.createDimension("sample", len(values))
        variable = file.createVariable("v", dtype, ("sample",))
        variable[:] = np.ma.array(np.nan_to_num(values).astype(dtype), mask=np.isnan(values))
        variable.setncatts(attributes)
    with netCDF4.Dataset(path) as file:
        return file["v"][:].astype(float).filled(np.nan)


@pytest.mark.parametrize("format", BOTH)
@pytest.mark.parametrize(
    ("dtype", "attributes", "missing"),
    [
        ("f4", {}, 1),
        ("i2", {}, 1),
        ("i4", {"missing_value": np.int32(5)}, 2),
        ("f8", {"valid_min": 0.0}, 2),
        ("i2", {"valid_max": np.int16(50), "valid_min": np.int16(0)}, 3),
        ("i2", {"valid_range": np.int16([0, 50]), "scale_factor": 0.5, "add_offset": 100.0}, 3),
    ],
)
def test_missing_values_are_those_of_netcdf4(tmp_path, load, format, dtype, attributes, missing):
    expected = write(tmp_path / "a.nc", [5, np.nan, -3, 50, 51], dtype, format, **attributes)
    assert np.isnan(expected).sum() == missing
    np.testing.assert_array_equal(load(tmp_path)["v"], expected)
    assert load.repo.verify(sources=True) == []
    assert load(tmp_path, decode=False)["v"][1] == np.array(netCDF4.default_fillvals[dtype], dtype)


def test_the_range_of_unsigned_bytes_is_unsigned(tmp_path, load):
    expected = write(tmp_path / "a.nc", [1, -56, -2], "i1", _Unsigned="true", valid_range=np.int8([0, -6]))
    np.testing.assert_array_equal(load(tmp_path)["v"], expected)
    assert np.isnan(expected).tolist() == [False, False, True]


def test_a_range_in_unpacked_units_masks_nothing(tmp_path, load):
    write(tmp_path / "a.nc", [-9000, 2], "i2", scale_factor=0.5, add_offset=4750.0, valid_range=np.float32([150, 400]))
    assert load(tmp_path)["v"].tolist() == [250, 4751]


@pytest.mark.parametrize(("dtype", "values"), [("i4", [1, 2]), ("u1", [0, 255]), ("i1", [-127, 0])])
def test_integers_without_a_missing_value_stay_integers(tmp_path, load, dtype, values):
    write(tmp_path / "a.nc", values, dtype)
    same_bits(load(tmp_path)["v"], np.array(values, dtype))


def test_a_missing_time_is_not_a_time(tmp_path, load):
    write(tmp_path / "a.nc", [1, np.nan], "f8", units="days since 2020-01-01")
    np.testing.assert_array_equal(load(tmp_path)["v"], np.array(["2020-01-02", "NaT"], "M8[ns]"))


def test_large_integers_are_not_rounded(tmp_path, refused):
    write(tmp_path / "a.nc", [2**60, np.nan], "i8")
    refused(tmp_path, "round", "--no-decode")


def test_a_late_missing_integer_starts_the_ingest_again(tmp_path, capsys):
    values = np.arange(300_000.0)
    values[100_000] = np.nan
    expected = write(tmp_path / "d/a.nc", values, "i4")
    repo = zl.ingest(tmp_path / "d", tmp_path / "r", workers=1)
    np.testing.assert_array_equal(everything(repo, "v"), expected)
    assert "starts again" in capsys.readouterr().err and repo.verify(sources=True) == []
    assert zl.ingest(tmp_path / "d", tmp_path / "r", decode=True).info() == repo.info()


def test_an_append_brings_the_first_missing_integer(tmp_path):
    write(tmp_path / "d/a.nc", [1, 2], "i2")
    zl.ingest(tmp_path / "d", tmp_path / "r")
    write(tmp_path / "d/b.nc", [np.nan, 4], "i2")
    repo = zl.ingest(tmp_path / "d", tmp_path / "r", append=True)
    np.testing.assert_array_equal(everything(repo, "v"), [1, 2, np.nan, 4])
    assert repo.verify(sources=True) == []


def test_an_undecoded_repository_stays_undecoded(tmp_path):
    save(weather(), tmp_path / "d/a.nc", packed(0.01))
    zl.ingest(tmp_path / "d", tmp_path / "r", decode=False)
    with pytest.raises(zl.ZarrloaderError, match="read with .*--no-decode"):
        zl.ingest(tmp_path / "d", tmp_path / "r")
    save(weather(4), tmp_path / "d/b.nc", packed(0.01))
    found = everything(zl.ingest(tmp_path / "d", tmp_path / "r", append=True))
    assert found["t2m"].dtype == "i2" and found["time"].tolist() == list(range(8))


@pytest.mark.parametrize("recorded", [{}, {"decode": False}, {"decode": True}])
def test_an_append_decodes_as_the_recipes_of_formats_1_and_2_did(recorded):
    recipe = Recipe().completed_by(Recipe.from_record(recorded))
    assert (recipe.decode, recipe.masks_invalid) == (recorded.get("decode", False), False)


def save_pair(folder, change):
    """The second variable has the same values as the first at the same places."""
    for year, day in ((2020, 0), (2021, 366)):
        data = weather(day).assign_coords(lon=[0.0, 90, 180, 270])
        save(data, folder / f"t2m_{year}.nc"), save(change(data.rename(t2m="wind")), folder / f"wind_{year}.nc")
    return folder


@pytest.mark.parametrize(
    "change", [lambda data: data.isel(lat=slice(None, None, -1)), lambda data: data.transpose("time", "lon", "lat")]
)
def test_paired_variables_are_turned_alike(tmp_path, load, change):
    found = load(save_pair(tmp_path, change))
    same_bits(found["wind"], found["t2m"])
    assert load.repo.verify(sources=True) == []


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda data: data.assign_coords(lon=(data.lon + 180) % 360 - 180).sortby("lon"), "lon"),
        (lambda data: data.isel(lat=slice(None, None, -1)).rename(lat="latitude"), "latitude"),
        (lambda data: data.isel(lat=[0, 2]), "lat"),
    ],
)
def test_paired_variables_on_other_grids_need_their_coordinates_stored(tmp_path, change, name):
    with pytest.raises(zl.ZarrloaderError, match=f"t2m and wind cannot be fields of the same rows: {name}") as error:
        zl.ingest(save_pair(tmp_path / "d", change), tmp_path / "r")
    found, wind = follow(error.value), xr.load_dataset(tmp_path / "d/wind_2020.nc")
    same_bits(found["wind"][:4], wind["wind"].to_numpy()), same_bits(found[f"wind_{name}"][7], wind[name].to_numpy())


def test_named_fields_may_have_grids_of_different_sizes(tmp_path, load):
    save_pair(tmp_path, lambda data: data.isel(lat=[0, 2]))
    found = load(tmp_path, fields={"fine": "t2m_{year}.nc::t2m", "coarse": "wind_{year}.nc::wind"})
    same_bits(found["coarse"], found["fine"][:, ::2])
