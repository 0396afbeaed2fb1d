"""Weather as it is downloaded: a file for each day or month, in folders of dates, with days missing."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zarrloader as zl

DAYS = pd.date_range("2019-12-28", periods=8)


def maps(name, times=DAYS):
    """Each value depends on its variable, time and place."""
    hours = np.asarray((times - DAYS[0]) / pd.Timedelta("1h"))
    values = ord(name[0]) * 1000 + hours[:, None, None] + np.arange(6).reshape(2, 3) / 8
    return xr.DataArray(values, {"time": times, "lat": [1.0, 2], "lon": [1.0, 2, 3]}, name=name)


def save(folder, path, data):
    """Write a file for each name that the times give, with ``path`` as their format."""
    for name, part in data.groupby(data.time.dt.strftime(path)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        part.to_netcdf(folder / name)


def assert_holds(repo, *arrays):
    expected, view = xr.merge(arrays, join="outer"), repo.to_xarray()
    assert set(repo.fields) == {*expected.data_vars, "time", "source_file", "source_row"}
    for name, variable in expected.variables.items():
        assert view[name].dims == tuple("sample" if each == "time" else each for each in variable.dims)
        np.testing.assert_array_equal(view[name].values, variable.values, name)
    assert repo.verify(sources=True) == []


@pytest.mark.parametrize(
    "path", ["%Y%m/{}_%Y%m%d.nc", "%Y/{}_%Y%m%d.nc", "%Y/%m/{}_%Y%m%d.nc", "%Y/%m/%d/{}.nc", "%Y/{}.nc"]
)
@pytest.mark.parametrize("names", [["sst"], ["t2m", "z"]])
def test_folders_of_dates_are_no_classes(tmp_path, path, names):
    for name in names:
        save(tmp_path / "in", path.format(name), maps(name))
    assert_holds(zl.ingest(tmp_path / "in", tmp_path / "out"), *map(maps, names))


@pytest.mark.parametrize(("folders", "are_dates"), [("01 02", True), ("03 04", False), ("2001 2002", False)])
def test_numbered_folders_are_dates_only_if_the_times_agree(tmp_path, folders, are_dates):
    for number, folder in enumerate(folders.split()):
        times = pd.date_range("2020-02" if number and len(folder) == 2 else "2020-01", periods=2)
        save(tmp_path / "in", f"{folder}/%d.nc", maps("sst", times) + number)
    assert ("label" not in zl.ingest(tmp_path / "in", tmp_path / "out").fields) is are_dates


def test_an_axis_of_length_one_keeps_its_name_in_paired_files(tmp_path):
    sst = maps("sst").expand_dims(zlev=[0.0], axis=1)
    save(tmp_path / "in", "sst_%Y%m.nc", sst)
    save(tmp_path / "in", "uo_%Y%m.nc", maps("uo"))
    assert_holds(zl.ingest(tmp_path / "in", tmp_path / "out"), sst, maps("uo"))


def test_the_notice_names_paired_files_by_their_variables(tmp_path, caplog):
    for name in ("t2m", "z"):
        save(tmp_path / "in", f"{name}_%Y.nc", maps(name))
    zl.ingest(tmp_path / "in", tmp_path / "out")
    assert "t2m, z as fields of the same samples" in caplog.text


def test_the_type_for_all_floats_reaches_static_maps_but_not_coordinates(tmp_path):
    orography = (maps("orography")[0] / 7).drop_vars("time")
    for days in (DAYS[:4], DAYS):
        save(tmp_path / "in", "sst_%Y.nc", maps("sst", days))
        orography.to_netcdf(tmp_path / "in" / "orography.nc")
        repo = zl.ingest(tmp_path / "in", tmp_path / "out", dtype={"*": "float32"}, append=True)
    view = repo.to_xarray()
    assert (len(repo), view.orography.dtype, view.lat.dtype) == (8, "float32", "float64")
    np.testing.assert_array_equal(view.orography, orography.astype("float32"))


@pytest.mark.parametrize("path", ["sst_%Y%m.nc", "sst_%Y%m%d.nc"])
def test_noon_beside_midnight_is_refused_with_both_times_and_advice_that_works(tmp_path, refused, path):
    noon = maps("sst", DAYS + pd.Timedelta("12h"))
    save(tmp_path / "in", path, noon)
    save(tmp_path / "in", "uo_%Y%m.nc", maps("uo"))
    refused(tmp_path / "in", "share no time", "2019-12-28T12:00", "2019-12-28T00:00", "dt.floor('D')")
    save(tmp_path / "in", path, floored := noon.assign_coords(time=noon.time.dt.floor("D")))
    assert_holds(zl.ingest(tmp_path / "in", tmp_path / "out"), floored, maps("uo"))


@pytest.mark.parametrize(
    ("sst_path", "uo_path"),
    [
        ("sst_%Y%m%d.nc", "uo_%Y%m%d.nc"),
        ("sst_%Y%m%d.nc", "uo_%Y%m.nc"),
        ("sst_%Y.nc", "uo_%Y-%m-%d.nc"),
        ("oisst/%Y%m/oisst-v02r01.%Y%m%d.nc", "glorys/cmems_P1D-m_%Y-%m.nc"),
        ("%Y%m/sst_%Y%m%d.nc", "uo_%Y%m.nc"),
    ],
)
def test_files_of_any_length_are_joined_by_time_and_take_the_next_month(tmp_path, sst_path, uo_path):
    sst, uo = maps("sst", DAYS.delete([1, 6])), maps("uo", DAYS.delete(2))
    for year in ("2019", "2020"):
        save(tmp_path / "in", sst_path, sst.sel(time=year))
        save(tmp_path / "in", uo_path, uo.sel(time=year))
        repo = zl.ingest(tmp_path / "in", tmp_path / "out", append=True)
    assert_holds(repo, sst, uo)
    assert_holds(zl.ingest(tmp_path / "in", tmp_path / "at_once"), sst, uo)
    fields = {"uo": "uo", "sst": "sst", "time": "time"}
    assert_holds(zl.ingest(tmp_path / "in", tmp_path / "named", fields=fields), sst, uo)


@pytest.mark.parametrize("uo_path", ["uo_%Y%m%d.nc", "uo_%Y%m.nc"])
def test_days_after_the_last_of_another_variable_wait_for_it(tmp_path, refused, uo_path):
    save(tmp_path / "in", "sst_%Y%m%d.nc", maps("sst", DAYS[:6]))
    save(tmp_path / "in", uo_path, maps("uo", DAYS[:4]))
    refused(tmp_path / "in", "sst_20200101.nc has no partner", "--on-error skip")
    assert len(zl.ingest(tmp_path / "in", tmp_path / "out", on_error="skip")) == 4
    save(tmp_path / "in", uo_path, maps("uo", DAYS[4:6]))
    repo = zl.ingest(tmp_path / "in", tmp_path / "out", append=True)
    assert_holds(repo, maps("sst", DAYS[:6]), maps("uo", DAYS[:6]))


def test_every_daily_file_beside_monthly_ones_must_lie_on_the_grid(tmp_path, refused):
    save(tmp_path / "in", "uo_%Y%m.nc", maps("uo"))
    save(tmp_path / "in", "sst_%Y%m%d.nc", maps("sst"))
    save(tmp_path / "in", "sst_%Y%m%d.nc", maps("sst", DAYS[2:3]).assign_coords(lat=[5.0, 6]))
    refused(tmp_path / "in", "sst_20191230.nc", "lat")


@pytest.mark.parametrize(
    "paths", [["sst_%Y%m.nc"], ["sst_%Y%m.nc", "uo_%Y%m.nc"], ["sst_%Y%m%d.nc", "uo_%Y%m.nc"]], ids=" ".join
)
def test_a_month_that_is_downloaded_again_adds_only_its_new_days(tmp_path, paths):
    names = [path.partition("_")[0] for path in paths]

    def append(days, change=0):
        for name, path in zip(names, paths):
            save(tmp_path / "in", path, maps(name, days) + change * (name == names[-1]))
        return zl.ingest(tmp_path / "in", tmp_path / "out", append=True)

    for count in (6, 7, 8):
        assert_holds(append(DAYS[:count]), *(maps(name, DAYS[:count]) for name in names))
    with pytest.raises(zl.ZarrloaderError, match="has changed since it was ingested"):
        append(pd.date_range("2020-01-01", periods=5), change=1)
    assert len(zl.open(tmp_path / "out")) == 8


def test_a_file_is_not_blamed_when_only_its_partner_has_grown(tmp_path):
    for name in ("sst", "uo"):
        save(tmp_path / "in", f"{name}_%Y.nc", maps(name, DAYS[:3]))
    zl.ingest(tmp_path / "in", tmp_path / "out")
    save(tmp_path / "in", "uo_%Y.nc", maps("uo", DAYS[:4]))
    with pytest.raises(zl.ZarrloaderError, match=r"sst_2019\.nc has not changed.*append them together"):
        zl.ingest(tmp_path / "in", tmp_path / "out", append=True)


def test_days_that_come_after_their_month_was_stored_say_how_to_get_them_in(tmp_path):
    sst, raw = maps("sst", DAYS[4:]), tmp_path / "raw"
    save(raw, "uo_%Y%m.nc", maps("uo", DAYS[4:]))
    save(raw, "sst_%Y%m%d.nc", sst[:3])
    zl.ingest(raw, tmp_path / "repo")
    save(raw, "sst_%Y%m%d.nc", sst[3:])
    with pytest.raises(zl.ZarrloaderError, match="stored already, ingest everything again with --overwrite"):
        zl.ingest(raw, tmp_path / "repo", append=True)
    assert_holds(zl.ingest(raw, tmp_path / "repo", overwrite=True), sst, maps("uo", DAYS[4:]))
