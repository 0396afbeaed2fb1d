"""Files whose times overlap, go back or have gaps, with and without a field for those times."""

import shlex

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import zarrloader as zl
from zarrloader.cli import app
from zarrloader.store import row_times

DAYS = pd.date_range("2020-01-01", periods=120)
FIELDS = pytest.mark.parametrize("fields", [None, {"t2m": "t2m"}], ids=["with times", "without times"])


def save(path, days, run=0, packed=False, **coordinates):
    """Files of one ``run`` have the same values on the same day."""
    values = np.random.default_rng(run).random((len(DAYS), 3, 4))[days]
    if run:  # the runs begin alike
        values[0] = np.arange(12).reshape(3, 4)
    dataset = xr.Dataset({"t2m": (("time", "lat", "lon"), values)}, {"time": DAYS[days], **coordinates})
    packing = {
        "dtype": "int16",
        "scale_factor": np.ptp(values) / 60000,
        "add_offset": values.mean(),
        "_FillValue": -32768,
    }
    path.parent.mkdir(exist_ok=True)
    dataset.to_netcdf(path, encoding={"t2m": packing if packed else {}})


def first_rows(repo, **options):
    return np.concatenate(list(repo.loader(shuffle=False, **options).sampler)).tolist()


def commands_in(error):
    return [shlex.split(line)[1:] for line in str(error.value).splitlines() if line.startswith("    zarrloader")]


@FIELDS
@pytest.mark.parametrize("packed", [False, True])
def test_downloads_that_overlap_stop_the_ingest(tmp_path, fields, packed):
    save(tmp_path / "in/a.nc", range(10), packed=packed)
    save(tmp_path / "in/b.nc", range(7, 40), packed=packed)
    with pytest.raises(zl.ZarrloaderError, match=r"b.nc shares 3 times with a.nc.*stored twice") as error:
        zl.ingest(tmp_path / "in", tmp_path / "r", fields=fields)
    (forcing,) = commands_in(error)
    assert CliRunner().invoke(app, forcing).exit_code == 0
    assert len(zl.ingest(tmp_path / "in", tmp_path / "r", fields=fields)) == 43


def test_a_file_within_another_can_be_ignored(tmp_path):
    save(tmp_path / "in/year.nc", range(30))
    save(tmp_path / "in/week.nc", range(7, 14))
    with pytest.raises(zl.ZarrloaderError, match=r"without week.nc") as error:
        zl.ingest(tmp_path / "in", tmp_path / "r")
    assert CliRunner().invoke(app, commands_in(error)[0]).exit_code == 0
    assert len(zl.open(tmp_path / "r")) == 30


@FIELDS
def test_an_append_never_repeats_stored_times(tmp_path, fields):
    save(tmp_path / "in/a.nc", [*range(5), *range(6, 20)], packed=True)
    zl.ingest(tmp_path / "in", tmp_path / "r", fields=fields, shuffle=True)
    save(tmp_path / "in/b.nc", range(15, 60), packed=True)
    with pytest.raises(zl.ZarrloaderError, match=r"b.nc shares 5 times with a.nc in the repository"):
        zl.ingest(tmp_path / "in", tmp_path / "r", append=True)
    save(tmp_path / "in/b.nc", range(20, 60), packed=True)
    assert len(zl.ingest(tmp_path / "in", tmp_path / "r", append=True)) == 59


@pytest.mark.parametrize("starts", [(0, 0, 0), (0, 1, 2)], ids=["members", "forecast runs"])
def test_other_values_at_the_same_times_are_stored(tmp_path, starts):
    for run, start in enumerate(starts, 1):
        save(tmp_path / f"in/run{run}.nc", range(start, start + 4), run)
        if run > 1:
            repo = zl.ingest(tmp_path / "in", tmp_path / "r", append=True)
    assert len(repo) == 12


def test_dry_days_are_no_repeats(tmp_path):
    for station in "ab":
        xr.Dataset({"rain": ("time", np.zeros(9))}, {"time": DAYS[:9]}).to_netcdf(tmp_path / f"{station}.nc")
    assert len(zl.ingest(tmp_path / "*.nc", tmp_path / "r")) == 18


def test_samples_end_at_gaps_that_no_field_of_times_shows(tmp_path):
    save(tmp_path / "in/1.nc", [0, 1, 2, 4, 5, 6])
    zl.ingest(tmp_path / "in", tmp_path / "r", fields={"t2m": "t2m"})
    save(tmp_path / "in/2.nc", [7, 8])
    save(tmp_path / "in/3.nc", [20, 21, 22])
    repo = zl.ingest(tmp_path / "in", tmp_path / "r", append=True)
    assert first_rows(repo, sequence=3) == first_rows(repo, offsets={"y": ("t2m", [2])}) == [0, 3, 4, 5, 8]
    assert first_rows(repo, sequence=3, series=False, gaps=True) == list(range(9))
    assert first_rows(zl.ingest(tmp_path / "r", tmp_path / "copy"), sequence=3) == [0, 3, 4, 5, 8]


def test_times_that_are_too_uneven_to_record_are_not_taken_for_regular(tmp_path, monkeypatch):
    monkeypatch.setattr(row_times, "_MOST_RECORDED", 3)
    save(tmp_path / "a.nc", [day for day in range(40) if day % 10])
    repo = zl.ingest(tmp_path / "a.nc", tmp_path / "r", fields={"t2m": "t2m"})
    with pytest.raises(zl.ZarrloaderError, match="--field time=time"):
        repo.loader(sequence=2)
    assert len(first_rows(repo, sequence=2, gaps=True)) == 35


@pytest.mark.parametrize("form", ["one field", "two fields", "no field"])
def test_months_in_the_order_of_their_names(tmp_path, form):
    for month, days in {"jan": range(31), "feb": range(31, 60), "mar": range(60, 91)}.items():
        further = {"issued": ("time", DAYS[days] - pd.Timedelta("1D"))} if form == "two fields" else {}
        save(tmp_path / f"in/{month}.nc", days, **further)
    repo = zl.ingest(tmp_path / "in", tmp_path / "r", fields={"t2m": "t2m"} if form == "no field" else None)
    assert first_rows(repo, sequence=2) == [row for row in range(90) if row not in (28, 59)]
    for options in (
        {"ratios": {"train": 0.5, "test": 0.5}},
        {"folds": 2},
        {"ratios": {"train": 2 / 3, "test": 1 / 3}, "gap": 3},
    ):
        with pytest.raises(zl.ZarrloaderError, match="not in order of time"):
            repo.split(ordered=True, **options)
