"""From NetCDF files to labelled data, statistics and forecast windows, against xarray's reading of the same files."""

import numpy as np
import pytest
import xarray as xr

import zarrloader as zl

START = np.datetime64("2018-12-20", "ns")
HOUR = np.timedelta64(1, "h")
GRID = {"level": [250, 500, 850], "lat": [10.0, 0.0], "lon": [0.0, 120.0, 240.0]}


def save_series(rng, folder, member):
    """Two files of one series, with uneven steps, gaps and missing values. Returns what xarray reads from them."""
    times = START + rng.choice([6, 6, 6, 6, 3, 12, 30], 70).cumsum() * HOUR
    z = rng.normal(5e4, 300, (70, 3, 2, 3)) * (np.where(rng.random((70, 3, 2, 3)) < 0.02, np.nan, 1))
    series = xr.Dataset({"z": (("time", *GRID), z.astype("f4"), {"units": "m"})}, {"time": times, **GRID})
    paths = [folder / f"{member}_{part}.nc" for part in range(2)]
    for path, rows in zip(paths, np.split(np.arange(70), [rng.integers(20, 50)])):
        series.isel(time=rows).to_netcdf(path)
    return xr.concat([xr.load_dataset(path) for path in paths], "time")


@pytest.mark.parametrize("seed", range(5))
def test_coordinates_statistics_and_offsets(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sources = {member: save_series(rng, tmp_path, member) for member in ("a", "b", "c")}
    fields = {name: f"{{member}}_{{_}}.nc::{name}" for name in ("z", "time")}
    repo = zl.ingest(tmp_path, tmp_path / "repo.zarr", fields=fields)
    repo.split(holdout="time=2019")

    found = repo.to_xarray()
    for member, source in sources.items():
        own = found.isel(sample=found.member == member).sel(time="2019-01", level=500, lat=0).z
        np.testing.assert_array_equal(own, source.sel(time="2019-01", level=500, lat=0).z)
        assert own.attrs["units"] == "m"

    training = xr.concat([source.z.sel(time="2018") for source in sources.values()], "time").astype("f8")
    keep = [axis for axis in GRID if rng.random() < 0.5]
    stats, pooled = repo.stats("z", keep=keep), [dim for dim in training.dims if dim not in keep]
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(stats[name], getattr(training, name)(pooled), rtol=1e-10)

    hours = {"past": rng.choice([-12, -6, 0], 2, replace=False), "target": rng.choice([6, 12, 24], 1)}
    offsets = {key: ("z", [f"{hour}h" for hour in own]) for key, own in hours.items()}
    for split, year in {"train": "2018", "test": "2019"}.items():
        options = {"offsets": offsets, "fields": ["member", "time"], "features": {"z": {"level": [850, 250]}}}
        (batch,) = repo.loader(split, 1000, **options)
        members = np.array(repo.categories("member"))[batch["member"]]
        for member, source in sources.items():
            z = source.z.sel(time=year, level=[850, 250])
            needed = z.time.values[:, None] + np.concatenate(list(hours.values())) * HOUR
            times = batch["time"][members == member]
            np.testing.assert_array_equal(np.sort(times), z.time.values[np.isin(needed, z.time.values).all(axis=1)])
            for key, own in hours.items():
                expected = z.sel(time=xr.DataArray(times[:, None] + own * HOUR, dims=("sample", "offset")))
                np.testing.assert_array_equal(batch[key][members == member], expected)
