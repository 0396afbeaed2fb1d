"""Readings of weather stations, in the forms in which they come."""

import errno
import os

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zarrloader as zl
from tests.support.trees import save_tree

TEMP = np.arange(12.0).reshape(4, 3)
BOTH = np.stack([TEMP.T.ravel(), -TEMP.T.ravel()], axis=1)


def readings(station=("a", "b", "c"), year=2024):
    variables = {"temp": (("time", "station"), TEMP), "wind": (("time", "station"), -TEMP.astype("i2"))}
    return xr.Dataset(variables, {"time": pd.date_range(str(year), periods=4), "station": list(station)})


def save(dataset, path, **options):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".zarr":
        dataset.to_zarr(path, consolidated=False)
    else:
        dataset.to_netcdf(path, **options)


@pytest.mark.parametrize(("suffix", "pick"), [("nc", int), ("nc", lambda n: [n]), ("zarr", int)])
def test_a_star_puts_variables_side_by_side_also_in_an_append(tmp_path, suffix, pick):
    whole = readings([1, 2, 3]).assign_coords(height=("time", np.ones(4)))
    for n, order in enumerate([["temp", "wind"], ["wind", "temp"], ["wind", "temp"]]):
        save(whole[order].isel(station=pick(n)), tmp_path / f"d/{n}.{suffix}")
        if n:
            repo = zl.ingest(tmp_path / "d", tmp_path / "r", fields={"x": "*", "t": "time"}, append=n == 2)
    assert list(repo.feature_names("x")) == ["temp", "wind"] and repo.verify(sources=True) == []
    assert np.array_equal(repo.read(slice(None))["x"], BOTH)


def test_a_star_leaves_out_named_variables_and_wants_fill_values_decoded(tmp_path, ingest):
    one = readings().isel(station=0).assign(rain=("time", [1, np.nan, 3, 4]))
    save(one, tmp_path / "d/a.nc", encoding={"rain": {"_FillValue": -99.0}})
    status, (command,) = ingest("zarrloader ingest d --to r --field 'x={id}.nc::*' --field y=wind --no-decode")
    assert status == 1 and ingest(command)[0] == 0
    np.testing.assert_array_equal(zl.open("r").read(slice(None))["x"], np.stack([one.temp, one.rain], axis=1))


def test_a_star_refuses_what_is_no_column(tmp_path, refused):
    save(readings().assign(lat=("station", [1.0, 2, 3])), tmp_path / "wide.nc")
    refused(tmp_path / "wide.nc", "temp(time, station)", "Leave out --field", fields={"x": "*"})
    save(readings().isel(station=0), tmp_path / "grouped.nc", group="a")
    refused(tmp_path / "grouped.nc", "a/temp and a/wind", "{station}/{_}", fields={"x": "{station}/*"})


def test_a_pattern_for_the_data_passes_over_its_coordinate(tmp_path, load):
    save(readings().temp.to_dataset("station"), tmp_path / "a.nc")
    found = load(tmp_path / "a.nc", fields={"x": "{station}"}, sample_axis=0)
    assert np.array_equal(found["x"], BOTH[:, 0])


@pytest.mark.parametrize("name", ["a.npz", "a.h5"])
def test_a_star_over_plain_vectors_asks_how(tmp_path, ingest, name):
    save_tree(tmp_path, {name: {"temp": BOTH[:, 0], "wind": BOTH[:, 1]}})
    status, commands = ingest(f"zarrloader ingest {name} --to r --field 'x=*' --overwrite")
    assert status == 1
    for command, expected in zip(commands, [BOTH, BOTH.T, BOTH.T.ravel()], strict=True):
        assert ingest(command)[0] == 0, ingest.said
        assert np.array_equal(zl.open("r").read(slice(None))["x"], expected)
        assert zl.open("r").verify(sources=True) == []


def test_a_star_still_matches_keys(tmp_path, load):
    save_tree(tmp_path, {"a.h5": {"cat": TEMP, "dog": -TEMP}})
    assert np.array_equal(load(tmp_path / "a.h5", fields={"x": "*"}, sample_axis=0)["x"], np.vstack([TEMP, -TEMP]))


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("names", [list("abcd"), [1.5, 2, 3, 4]])
def test_an_auxiliary_coordinate_must_agree(tmp_path, refused, format, names):
    year = xr.Dataset({"temp": (("time", "station"), TEMP.T)}, {"name": ("station", names)})
    save(year, tmp_path / "d/1.nc", format=format), save(year, tmp_path / "d/2.nc", format=format)
    assert len(zl.ingest(tmp_path / "d", tmp_path / "r")) == 6
    save(year.isel(station=[0, 2, 1, 3]), tmp_path / "d/3.nc", format=format)
    refused(tmp_path / "d", "coordinates name of temp differ", "not the same ones in the same order")
    with pytest.raises(zl.ZarrloaderError, match="coordinate name of 3.nc has"):
        zl.ingest(tmp_path / "d", tmp_path / "r", append=True)
    zl.ingest(tmp_path / "d/3.nc", tmp_path / "other")
    refused([tmp_path / "r", tmp_path / "other"], "coordinates")


def test_undeclared_text_counts_only_where_nothing_else_names_the_stations(tmp_path, load, refused):
    for n, texts in enumerate(["xyz", "yxz"]):
        year = readings(year=2024 + n).assign(remark=("station", list(texts)))
        save(year, tmp_path / f"named/{n}.nc"), save(year.drop_vars("station"), tmp_path / f"bare/{n}.nc")
    assert len(load(tmp_path / "named")["temp"]) == 8
    refused(tmp_path / "bare", "coordinates remark of temp differ")


def test_a_station_that_keeps_its_name_may_move(tmp_path, load, refused):
    for n in range(2):
        year = readings(year=2024 + n).assign_coords(lat=("station", [1.0, 2, 3 + n]))
        save(year, tmp_path / f"named/{n}.nc"), save(year.drop_vars("station"), tmp_path / f"bare/{n}.nc")
    assert np.array_equal(load(tmp_path / "named")["temp"], np.vstack([TEMP, TEMP]))
    refused(tmp_path / "bare", "coordinates lat of temp differ")


def test_an_auxiliary_coordinate_is_reversed_with_its_dimension(tmp_path, load):
    first, second = (readings(year=year).assign_coords(lat=("station", [1.0, 2, 3])) for year in (2024, 2025))
    save(first, tmp_path / "d/1.nc"), save(second.isel(station=[2, 1, 0]), tmp_path / "d/2.nc")
    assert np.array_equal(load(tmp_path / "d")["temp"], np.vstack([TEMP, TEMP]))


@pytest.mark.parametrize(
    ("ids", "name"),
    [("ab", "station"), ("ab", "name"), ([72503014732, 72503014733], "station"), ([2**60, 2**60 + 1], "station")],
)
def test_files_of_one_station_each_get_a_command(tmp_path, ingest, ids, name):
    whole = readings().isel(station=[0, 1]).drop_vars("station").assign_coords({name: ("station", list(ids))})
    for n in range(2):
        save(whole.isel(station=[n]), tmp_path / f"d/{n}.nc")
    status, (command,) = ingest("zarrloader ingest d --to r")
    assert status == 1 and f"{ids[0]} in 0.nc, and {ids[1]} in 1.nc" in ingest.said
    assert ingest(command)[0] == 0, ingest.said
    found = zl.open("r").read(slice(None))
    assert found[name].tolist() == [ids[0]] * 4 + [ids[1]] * 4 and np.array_equal(found["temp"], BOTH[:8, 0])


def test_hints_lead_to_dates_station_names_and_an_ordered_split(tmp_path, ingest):
    for n in range(2):
        save(readings().isel(station=n).resample(time="6h").ffill().assign(lat=1.0 * n), tmp_path / f"d/{n}.nc")
    ingest("zarrloader ingest d --to r --no-decode")
    assert ingest.said.count("=none") == 1 and "--ordered" not in ingest.said
    assert ingest("zarrloader split r --holdout 'time>=2024-01-03'")[0] == 2 and "--decode" in ingest.said
    assert ingest("zarrloader ingest d --to r --overwrite --decode --sample-axis station=none")[0] == 0
    assert ingest(ingest.said.splitlines()[-1].partition(": ")[2] + " --group station")[0] == 0
    assert zl.open("r").read([0, 25])["station"].tolist() == ["a", "b"]


def test_a_split_of_a_read_only_repository_points_to_a_file(tmp_path, monkeypatch):
    def read_only(*arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    repo = zl.write({"x": TEMP}, tmp_path / "r")
    for name in ("link", "replace", "rename"):  # permissions would not stop root
        monkeypatch.setattr(os, name, read_only)
    with pytest.raises(zl.ZarrloaderError, match=r"Read-only.*--out FILE\.json"):
        repo.split({"train": 0.5, "test": 0.5})
