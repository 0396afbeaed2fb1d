import json
import random
import re
import shlex
from contextlib import closing, suppress

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import zarrloader as zl
from tests.sources.test_fuzz import ROUNDS, mutate
from tests.support import everything, same_bits
from zarrloader.cli import app
from zarrloader.ingestion.conventions import Conventions
from zarrloader.sources.dense import read_whole
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.registry import read_contents
from zarrloader.storage import open_storage

CLASSIC = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]
BOTH = ["NETCDF3_CLASSIC", "NETCDF4"]
ONE_CLOCK = {"time": {"units": "days since 2020-01-01"}}


def weather(day=0, days=4, lat=(10.0, 20.0, 30.0, 40.0)):
    """All its dimensions have the same length, so that no shape can tell them apart."""
    values = 280 + np.random.default_rng(day).normal(size=(days, len(lat), 4))
    time = pd.Timestamp("2020-01-01") + pd.to_timedelta(day + np.arange(days), "D")
    return xr.Dataset(
        {"t2m": (("time", "lat", "lon"), values)}, {"time": time, "lat": list(lat), "lon": np.arange(4.0)}
    )


def save(dataset, path, encoding=None, **options):
    path.parent.mkdir(exist_ok=True, parents=True)
    dataset.to_netcdf(path, engine="netcdf4", encoding=ONE_CLOCK | (encoding or {}), **options)
    return path


def packed(scale):
    return {"t2m": {"dtype": "i2", "scale_factor": scale, "add_offset": 280.0, "_FillValue": -32767}}


def joined(paths, name="t2m"):
    return np.concatenate([xr.load_dataset(path)[name].to_numpy() for path in paths])


def follow(message):
    """Run the command that a message ends in."""
    words = shlex.split(re.findall(r"zarrloader (ingest .+)", str(message))[-1])
    result = CliRunner().invoke(app, [*words, "--workers", "1"])
    assert result.exit_code == 0, result.exception
    return everything(zl.open(words[words.index("--to") + 1]))


def write_classic(path, format, width=3):
    rng = np.random.default_rng(0)
    arrays = {
        "x": rng.normal(size=(7, 5, width)).astype("f4"),
        "odd": rng.integers(-99, 99, (7, 3)).astype("i1"),
        "short": np.arange(7, dtype="i2"),
    }
    with netCDF4.Dataset(path, "w", format=format) as file:
        for name, length in {"step": None, "a": 5, "b": width, "three": 3, "letters": 3}.items():
            file.createDimension(name, length)
        file.title = "odd"
        file.createVariable("fixed", "f8", ("a",))[:] = np.arange(5)
        for name, dimensions in {"x": ("step", "a", "b"), "odd": ("step", "three"), "short": ("step",)}.items():
            file.createVariable(name, arrays[name].dtype, dimensions)[:] = arrays[name]
        names = np.array(["ab", "cde", "f", "ab", "ab", "f", "f"], "S3")
        file.createVariable("name", "S1", ("step", "letters"))[:] = names.view("S1").reshape(7, 3)
    return arrays


@pytest.mark.parametrize("format", CLASSIC)
@pytest.mark.parametrize("width", [3, 2000])
def test_classic_records(tmp_path, load, format, width):
    arrays = write_classic(tmp_path / "a.nc", format, width)
    found = load(tmp_path)
    for name, values in arrays.items():
        same_bits(found[name], values)
    assert found["name"].tolist() == ["ab", "cde", "f", "ab", "ab", "f", "f"] and "fixed" not in found
    across = load(tmp_path, sample_axis=1, fields={"x": "x", "fixed": "fixed"})
    same_bits(across["x"], arrays["x"].swapaxes(0, 1)), same_bits(across["fixed"], np.arange(5.0))


def test_a_lone_record_variable_is_not_padded_and_truncation_is_seen(tmp_path, load, refused):
    values = np.arange(15, dtype="i1").reshape(5, 3)
    path = tmp_path / "a.nc"
    xr.Dataset({"v": (("step", "a"), values)}).to_netcdf(path, engine="scipy", unlimited_dims=["step"])
    same_bits(load(path)["v"], values)
    path.write_bytes(path.read_bytes()[:-4])
    refused(path, "a.nc", "truncated")


@pytest.mark.parametrize("format", CLASSIC)
@pytest.mark.filterwarnings("ignore")
def test_mutated_classic_files(tmp_path, format):
    path, rng = tmp_path / "a.nc", random.Random(format)
    original = save(weather(), path, packed(0.01), format=format, unlimited_dims=["time"]).read_bytes()
    for number in range(ROUNDS):
        path.write_bytes(mutate(original, rng))
        source = Source(open_storage(tmp_path), path.name, path.name, path.stat().st_size, "")
        with suppress(zl.ZarrloaderError):
            for variable in read_contents(source).variables:
                with closing(OpenSource(source)) as file, file.reporting_damage():
                    read_whole(file, variable.data)
            if number % 4 == 0:
                zl.inspect(path, decode=number % 8 != 0)


@pytest.mark.parametrize("unlimited", [[], ["time"]])
def test_time_is_the_sample_axis_and_other_coordinates_are_no_fields(tmp_path, load, unlimited):
    data = (
        weather().rename(lat="y", lon="x").assign(height=lambda d: d.t2m[0].drop_vars("time"), rain=lambda d: d.t2m + 1)
    )
    save(data[["height", "t2m", "rain"]].transpose("y", "x", "time"), tmp_path / "a.nc", unlimited_dims=unlimited)
    found = load(tmp_path)
    assert set(found) == {"t2m", "rain", "time", "source_file", "source_row"}
    same_bits(found["t2m"], data.t2m.to_numpy())
    found = load(tmp_path, sample_axis=1)
    assert set(found) == {"t2m", "rain", "height", "x", "source_file", "source_row"}
    same_bits(found["rain"], data.rain.transpose("x", "y", "time").to_numpy())


def test_time_within_a_sample_stays_there(tmp_path, load):
    x = np.arange(24.0).reshape(6, 4)
    xr.Dataset({"signal": (("person", "time"), x), "label": ("person", np.arange(6))}).to_netcdf(tmp_path / "a.nc")
    same_bits(load(tmp_path)["signal"], x)


def test_tiles_in_class_folders_stay_one_sample_each(tmp_path, load):
    tiles = [weather(day, 1, np.arange(4.0) + day) for day in range(4)]
    for number, tile in enumerate(tiles):
        save(tile, tmp_path / "ab"[number // 2] / f"{number}.nc")
    found = load(tmp_path)
    same_bits(found["t2m"], np.stack([tile.t2m for tile in tiles]))
    assert found["lat"][:, 0].tolist() == [0, 1, 2, 3] and load.repo.verify(sources=True) == []


@pytest.mark.parametrize("format", BOTH)
def test_files_that_pack_differently_can_only_be_joined_decoded(tmp_path, format):
    data = weather()
    data.t2m[:, 0, 0] = np.nan
    paths = [
        save(data, tmp_path / "raw/a.nc", packed(0.001), format=format),
        save(weather(4), tmp_path / "raw/b.nc", packed(0.002) | {"time": {}}, format=format),
    ]
    with pytest.raises(zl.ZarrloaderError, match=r"scale_factor=0.001.* a.nc.*scale_factor=0.002.* b.nc") as error:
        zl.ingest(tmp_path / "raw", tmp_path / "repo", decode=False)
    found = follow(error.value)
    same_bits(found["t2m"], joined(paths))
    np.testing.assert_array_equal(found["time"], joined(paths, "time"))
    assert zl.open(tmp_path / "repo").verify(sources=True) == []


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ({"t2m": {"_FillValue": -999.0}}, "_FillValue=-999"),
        ({"time": {"units": "hours since 2020-01-01"}}, "hours since"),
        ({"time": {"units": "days since 2020-01-01", "calendar": "noleap"}}, "cannot convert"),
    ],
)
def test_fill_values_time_units_and_calendars_must_agree(tmp_path, refused, encoding, words):
    save(weather(), tmp_path / "a.nc"), save(weather(4), tmp_path / "b.nc", encoding)
    refused(tmp_path, "a.nc", "b.nc", words, "zarrloader ingest", decode=False)


def test_other_spellings_of_the_same_units_and_grid_agree(tmp_path, load):
    lat = np.array([0.1, 0.2, 0.3, 0.4])
    save(weather(lat=lat), tmp_path / "a.nc"), save(weather(4, lat=lat.astype("f4")), tmp_path / "b.nc")
    with netCDF4.Dataset(tmp_path / "b.nc", "r+") as file:
        file["time"].setncatts({"units": "day since 2020-1-1 00:00:00.0", "calendar": "gregorian"})
    assert load(tmp_path, decode=False)["time"].tolist() == list(range(8))


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "by an earlier release"])
def test_flipped_and_transposed_files_are_aligned_also_in_an_append(tmp_path, recorded, monkeypatch):
    parts = [weather(day) for day in (0, 4, 8)]
    turned = [part.isel(lat=slice(None, None, -1)).transpose("lon", "time", "lat") for part in parts]
    save(parts[0], tmp_path / "raw/a.nc"), save(turned[1] if recorded else parts[1], tmp_path / "raw/b.nc")
    with monkeypatch.context() as patch:
        if not recorded:
            patch.setattr(Conventions, "check", lambda self, inventory, reading: reading)
        zl.ingest(tmp_path / "raw", tmp_path / "repo")
    repo = zl.ingest(save(turned[2], tmp_path / "raw/c.nc"), tmp_path / "repo", append=True)
    same_bits(everything(repo, "t2m"), np.concatenate([part.t2m for part in parts]))
    assert repo.verify(sources=True) == [] and json.dumps(repo.info())


def test_other_coordinates_stop_unless_they_are_stored(tmp_path):
    save(weather(), tmp_path / "raw/a.nc"), save(weather(4, lat=(1.0, 2.0, 3.0, 4.0)), tmp_path / "raw/b.nc")
    with pytest.raises(zl.ZarrloaderError, match="lat of t2m differ: 4 values from 10 to 40 in a.nc") as error:
        zl.ingest(tmp_path / "raw", tmp_path / "repo")
    assert follow(error.value)["lat"][:, 0].tolist() == [10] * 4 + [1] * 4


def test_an_append_is_held_to_the_stored_meaning(tmp_path):
    old = save(weather(), tmp_path / "old/a.nc", packed(0.001))
    zl.ingest(old, tmp_path / "repo", decode=False)
    moved = save(weather(4, lat=(1.0, 2.0, 3.0, 4.0)), tmp_path / "moved.nc", packed(0.001))
    with pytest.raises(zl.ZarrloaderError, match="coordinate lat of .*moved.nc has 1.0"):
        zl.ingest(moved, tmp_path / "repo", append=True)
    new = save(weather(4), tmp_path / "old/b.nc", packed(0.002))
    for decode in (True, None):
        with pytest.raises(zl.ZarrloaderError, match="--decode --overwrite") as error:
            zl.ingest(new, tmp_path / "repo", append=True, decode=decode)
    same_bits(follow(error.value)["t2m"], joined([old, new]))
    third = save(weather(8), tmp_path / "old/c.nc", packed(0.004))
    same_bits(everything(zl.ingest(third, tmp_path / "repo", append=True), "t2m"), joined([old, new, third]))


def test_paired_files_must_have_the_same_times(tmp_path, load, refused):
    fields = {"u": "u.nc::t2m", "v": "v.nc::t2m"}
    (
        save(weather(), tmp_path / "u.nc"),
        save(weather(), tmp_path / "v.nc", {"time": {"units": "hours since 2019-01-01"}}),
    )
    assert load(tmp_path, fields=fields)["v"].shape == (4, 4, 4)
    save(weather(4), tmp_path / "v.nc", {"time": {}})
    refused(tmp_path, "u.nc", "v.nc", "same rows", fields=fields)


@pytest.mark.parametrize("format", BOTH)
def test_decoding_from_a_bucket(tmp_path, gcs, load, format):
    paths = [save(weather(4 * n), tmp_path / f"{n}.nc", packed(n / 100), format=format) for n in (1, 2)]
    for path in paths:
        gcs.put(f"raw/{path.name}", path.read_bytes())
    same_bits(load("gs://bucket/raw", decode=True)["t2m"], joined(paths))


def test_files_of_one_variable_each_are_paired_unasked(tmp_path, load):
    values = np.random.default_rng(0).random((2, 10, 3, 4))
    for year, days in ((2020, slice(0, 6)), (2021, slice(6, 10))):
        coords = {"time": np.arange(10.0)[days], "lat": [1.0, 2, 3], "lon": [1.0, 2, 3, 4]}
        for name, array in zip("uv", values):
            xr.Dataset({name: (list(coords), array[days])}, coords).to_netcdf(tmp_path / f"{name}_day_{year}.nc")
    found = load(tmp_path)
    assert set(found) == {"u", "v", "time", "source_file", "source_row"} and found["time"].tolist() == list(range(10))
    same_bits(found["u"], values[0]), same_bits(found["v"], values[1])


@pytest.mark.parametrize("format", BOTH)
@pytest.mark.parametrize("fields", [None, {"t2m": "t2m", "time": "time"}])
def test_a_file_for_each_time_step_is_one_sample(tmp_path, load, format, fields):
    whole = weather()
    paths = [save(whole.isel(time=day), tmp_path / f"{day}.nc", format=format) for day in range(4)]
    load(paths[0], decode=True, fields=fields)
    repo = zl.ingest(tmp_path, load.repo.path, append=True)
    for found in (everything(repo), load(tmp_path, decode=True, fields=fields)):
        same_bits(found["t2m"], whole["t2m"].to_numpy())
        np.testing.assert_array_equal(found["time"], whole["time"].to_numpy())
    assert repo.verify(sources=True) == []
    assert load(tmp_path, sample_axis=0)["t2m"].shape == (16, 4)


@pytest.mark.parametrize("dimensions", [("sample", "lat", "lon"), ("member", "y", "x"), ("cell", "gene", "layer")])
def test_a_single_time_leaves_batches_alone(tmp_path, load, dimensions):
    values = np.arange(24.0).reshape(4, 3, 2)
    for day in (1, 2):
        save(xr.Dataset({"v": (dimensions, values)}, {"time": pd.Timestamp(2020, 1, day)}), tmp_path / f"{day}.nc")
    same_bits(load(tmp_path)["v"], np.concatenate([values, values]))


@pytest.mark.parametrize("dimensions", [("time", "k"), ("k", "time")])
@pytest.mark.parametrize(("dtype", "fill"), [("f4", None), ("i2", None), ("u8", None), ("f8", -1.0)])
def test_steps_that_were_not_written_are_fill_values(tmp_path, load, refused, dimensions, dtype, fill):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None), file.createDimension("k", 2)
        file.createVariable("time", "f8", ("time",))[:] = [0, 1, 2]
        file.createVariable("v", dtype, dimensions, fill_value=fill)[:2, :2] = [[1, 2], [3, 4]]
        file.createVariable("name", str, ("time",))[0] = "first"
        file.createVariable("unused", "f4", ("time",))
    axis = dimensions.index("time")
    expected = np.full((3, 2), netCDF4.default_fillvals[dtype] if fill is None else fill, dtype)
    expected[:2] = np.moveaxis(np.array([[1, 2], [3, 4]]), axis, 0)

    found = load(tmp_path, decode=False)
    same_bits(found["v"], expected), same_bits(found["time"], np.arange(3.0))
    assert found["name"].tolist() == ["first", "", ""] and "unused" not in found
    assert "the last 1 of its 3 steps along time were never written" in str(zl.inspect(tmp_path)["notices"])
    same_bits(load(tmp_path, fields={"v": "v"}, sample_axis=1 - axis, decode=False)["v"], expected.T)
    refused(tmp_path, "unused", "none of its values were written", fields={"u": "unused"})
    assert np.isnan(load(tmp_path)["v"]).tolist() == [[False, False], [False, False], [True, True]]


def stations(day, names, depths):
    values = np.random.default_rng(day).normal(size=(2, len(names), len(depths)))
    coordinates = {"time": pd.date_range(f"2020-01-{day}", periods=2), "station": list(names), "depth": depths}
    return xr.Dataset({"t2m": (("time", "station", "depth"), values)}, coordinates)


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize(("names", "depths"), [("bac", [1.0, 2]), ("bac", [1.0, 3]), ("abc", [1.0, 2, 3])])
def test_no_command_is_offered_for_coordinates_that_rows_cannot_hold(tmp_path, names, depths, append):
    save(stations(1, "abc", [1.0, 2]), tmp_path / "d/1.nc")
    if append:
        zl.ingest(tmp_path / "d", tmp_path / "repo")
    save(stations(3, names, depths), tmp_path / "d/2.nc")
    with pytest.raises(zl.ZarrloaderError, match="ingest them apart|in another place") as error:
        zl.ingest(tmp_path / "d", tmp_path / "repo", append=append)
    assert "zarrloader ingest" not in str(error.value)


def test_text_coordinates_that_agree_stay_out_of_the_command(tmp_path):
    paths = [save(stations(day, "abc", [0.0, day]), tmp_path / f"d/{day}.nc") for day in (1, 3)]
    with pytest.raises(zl.ZarrloaderError, match="depth") as error:
        zl.ingest(tmp_path / "d", tmp_path / "repo")
    found = follow(error.value)
    same_bits(found["t2m"], joined(paths))
    assert found["depth"].tolist() == [[0, 1], [0, 1], [0, 3], [0, 3]]
