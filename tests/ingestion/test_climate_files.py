"""Files as climate archives have them: models' calendars, forecasts, and downloads that overlap."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zarrloader as zl

GRID = {"lat": [10.0, 20.0], "lon": [0.0, 5.0, 10.0]}


def save(path, times, name="tas", **coordinates):
    values = np.random.default_rng(len(times)).random((len(times), 2, 3))
    dataset = xr.Dataset({name: (("time", *GRID), values)}, {"time": times, **GRID, **coordinates})
    dataset.to_netcdf(path, encoding={"time": {"units": "hours since 2000-03-01 06:00:00", "dtype": "float64"}})
    return dataset


@pytest.mark.parametrize("calendar", ["noleap", "360_day", "all_leap"])
def test_dates_of_a_models_calendar_are_those_of_cftime(tmp_path, calendar):
    pytest.importorskip("cftime")
    periods = [
        xr.date_range(f"{year}-01-01", periods=800, freq="12h", calendar=calendar, use_cftime=True)
        for year in (2000, 2004)
    ]
    whole = xr.concat([save(tmp_path / f"{times[0].year}.nc", times) for times in periods], "time")
    whole["row"] = "time", np.arange(1600)
    repo = zl.ingest(tmp_path / "*.nc", tmp_path / "r")

    def rows(**options):
        return np.concatenate(list(repo.loader(shuffle=False, **options).sampler)).tolist()

    for where, chosen in {
        "time=2001": "2001",
        "time=2004-02": "2004-02",
        "time<=2000-03-01": slice("2000-03-01"),
        "time>2004-02-28T12:00": slice("2004-02-28T13", None),
        "time<2004": slice("2003"),
    }.items():
        assert rows(where=where) == whole.row.sel(time=chosen).values.tolist()
    assert rows(where="time<0.0") == whole.row.sel(time=slice("2000-03-01T05")).values.tolist()
    with pytest.raises(zl.ZarrloaderError, match="no date in a calendar of 36"):
        rows(where="time=2000-02-31")
    assert rows(sequence=3) == rows(offsets={"y": ("tas", ["1D"])}) == [*range(798), *range(800, 1598)]
    for _ in range(2):
        assert repo.split(holdout="time>=2004").splits == {"train": 800, "test": 800}
    decoded = xr.decode_cf(repo.to_xarray().drop_indexes("time").swap_dims(sample="time"))
    np.testing.assert_array_equal(decoded.tas.sel(time="2004"), whole.tas.sel(time="2004"))


def test_valid_time_is_no_split(tmp_path, caplog):
    times = pd.date_range("2020", periods=4)
    source = save(tmp_path / "f.nc", times, valid_time=("time", times + pd.Timedelta("6h")), number=0)
    stored = zl.ingest(tmp_path / "f.nc", tmp_path / "r").to_xarray()
    for name in ("tas", "time", "valid_time", "number"):
        np.testing.assert_array_equal(stored[name], source[name])
    assert not caplog.text


def test_channels_of_two_levels_do_not_get_the_first_ones(tmp_path, caplog):
    times = pd.date_range("2020", periods=4)
    sources = [
        save(tmp_path / f"{name}.nc", times, name, level=level)[name] for name, level in (("z", 500), ("t", 850))
    ]
    stored = zl.ingest(tmp_path / "*.nc", tmp_path / "r", fields={"x": ["z", "t"]}).to_xarray()
    np.testing.assert_array_equal(stored.x, np.stack(sources, axis=1))
    assert "level" not in stored.coords
    assert not caplog.text


def test_a_variable_never_gets_the_level_of_the_file_that_it_is_paired_with(tmp_path):
    for name, level in {"z": 500, "t": 850}.items():
        for year in (2017, 2018):
            save(tmp_path / f"{name}_{year}.nc", pd.date_range(str(year), periods=9), name, level=level)
    found = zl.ingest(tmp_path / "*.nc", tmp_path / "r").to_xarray()
    assert "level" not in found.coords
    assert (found.z.attrs["level"], found.t.attrs["level"]) == (500, 850)
