"""``--sample-axis 0,1``: an axis of trajectories and an axis of steps both run over the rows."""

import tracemalloc
from contextlib import closing
from itertools import permutations

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import zarrloader as zl
from tests.support.matfiles import save_mat
from zarrloader.ingestion.discover.finder import SourceFinder
from zarrloader.sources import boxes, merged_axes
from zarrloader.sources.archives.unwrap import unwrapped
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import read_dense
from zarrloader.sources.registry import read_contents


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).random(shape, "float32")


def rows_of(values, axes=(0, 1)):
    moved = np.moveaxis(values, axes, (0, 1))
    return moved.reshape(-1, *moved.shape[2:])


def save_hdf5(path, variables, **options):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in variables.items():
            file.create_dataset(name, data=values, **options)


def save_netcdf(path, values, **options):
    xr.Dataset({"u": (("a", "b", "c", "d"), values), "v": ("a", values[:, 0, 0, 0])}).to_netcdf(path, **options)


def save_in_turn(path, values):
    with path.open("wb") as file:
        for each in values:
            np.save(file, each[None])


WRITERS = {
    "c.npy": np.save,
    "fortran.npy": lambda path, values: np.save(path, np.asfortranarray(values)),
    "joined.npy": save_in_turn,
    "deflated.npz": lambda path, values: np.savez_compressed(path, u=values),
    "plain.h5": lambda path, values: save_hdf5(path, {"u": values}),
    "chunked.h5": lambda path, values: save_hdf5(path, {"u": values}, chunks=(2, 3, 2, 5), compression="gzip"),
    "steps.h5": lambda path, values: save_hdf5(path, {"u": values}, chunks=(1, 2, 1, 6), compression="lzf"),
    "records.nc": lambda path, values: save_netcdf(path, values, format="NETCDF3_64BIT", unlimited_dims=["a"]),
    "u.zarr": lambda path, values: zarr.create_array(str(path), data=values, chunks=(2, 4, 4, 6)),
    "v7.mat": lambda path, values: save_mat(path, {"u": values}, "v7"),
    "v73.mat": lambda path, values: save_mat(path, {"u": values}, "v7.3"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_any_two_axes_fold_as_in_numpy_whatever_the_memory(tmp_path, monkeypatch, name):
    values = noise(3, 5, 4, 6)
    WRITERS[name](tmp_path / name, values)
    source = unwrapped(SourceFinder(None).find(str(tmp_path / name), name))
    data = max((each.data for each in read_contents(source).variables), key=lambda data: data.value_count)
    pairs = [(0, 1), (1, 0), (3, 2)] if name.endswith("zarr") else list(permutations(range(4), 2))
    for size in (1 << 22, 300):
        monkeypatch.setattr(merged_axes, "_BAND_BYTES", size // 2)
        monkeypatch.setattr(boxes, "_LEAST_READ_BYTES", size // 30)
        for axes in pairs:
            expected = rows_of(values, axes)
            with closing(OpenSource(source, budget=size)) as file:
                read = merged_axes.merge_axes(data, *axes).reader(file, 0)
                found = [read_dense(read, start, stop) for start, stop in ((1, 7), (7, len(expected)))]
            np.testing.assert_array_equal(np.concatenate(found), expected[1:], err_msg=f"{axes} {size}")


def the_well(path, count, length, seed):
    variables = {
        "t0_fields/density": noise(count, length, 8, 6, seed=seed),
        "t1_fields/velocity": noise(count, length, 8, 6, 2, seed=seed),
        "t0_fields/speed_of_sound": noise(count, 8, 6, seed=seed),
        "scalars/viscosity": noise(count, seed=seed),
        "scalars/tcool": np.float32(seed),
        "dimensions/time": np.arange(length) / 10,
        "dimensions/x": np.linspace(0, 1, 8),
        "dimensions/y": np.linspace(0, 1, 6),
        "boundary_conditions/x_periodic/mask": np.arange(8) == 0,
    }
    save_hdf5(path, variables)
    return variables


def pairs_in(repo, split="all", **options):
    with repo.loader(split, 1000, sequence=2, **options) as loader:
        return {name: np.concatenate([np.asarray(batch[name]) for batch in loader]) for name in options["fields"]}


def test_files_as_the_well_has_them(tmp_path):
    # The lengths agree by accident: 2 x 4 rows beside 8 points, 8 steps, and as many trajectories as steps.
    sizes = [(2, 4), (1, 8), (1, 5), (3, 3)]
    files = [the_well(tmp_path / f"d/{n}.hdf5", *size, n) for n, size in enumerate(sizes[:3])]
    zl.ingest(tmp_path / "d", tmp_path / "r", sample_axis=(0, 1))
    zl.ingest(tmp_path / "d", tmp_path / "r", sample_axis="0,1")
    files.append(the_well(tmp_path / "d/3.hdf5", *sizes[3], 3))
    repo = zl.ingest(tmp_path / "d", tmp_path / "r", append=True)

    lengths = [length for count, length in sizes for _ in range(count)]
    expected = {
        "velocity": np.concatenate([rows_of(each["t1_fields/velocity"]) for each in files]),
        "density": np.concatenate([rows_of(each["t0_fields/density"]) for each in files]),
        "speed_of_sound": np.concatenate([each["t0_fields/speed_of_sound"] for each in files]).repeat(lengths, 0),
        "viscosity": np.concatenate([each["scalars/viscosity"] for each in files]).repeat(lengths),
        "tcool": np.arange(4).repeat([count * length for count, length in sizes]),
        "trajectory": np.arange(7).repeat(lengths),
        "step": np.concatenate([np.arange(length) for length in lengths]),
    }
    expected["time"] = expected["step"] / 10
    stored = repo.read(slice(None))
    assert set(stored) == {*expected, "source_file", "source_row"}
    for name, values in expected.items():
        np.testing.assert_array_equal(stored[name], values, err_msg=name)
    assert repo.verify(sources=True) == []

    pairs = pairs_in(repo, fields=["trajectory", "step"])
    assert len(pairs["step"]) == sum(lengths) - len(lengths)
    assert (np.diff(pairs["step"]) == 1).all()
    assert (np.diff(pairs["trajectory"]) == 0).all()


def test_a_copy_adds_nothing_and_a_longer_run_keeps_its_trajectories(tmp_path):
    values = noise(2, 5, 3)
    (tmp_path / "d").mkdir()
    np.save(tmp_path / "d/a.npy", values[:, :3])
    zl.ingest(tmp_path / "d", tmp_path / "r", sample_axis=(0, 1))
    np.save(tmp_path / "copy.npy", values[:, :3])
    assert len(zl.ingest(tmp_path / "copy.npy", tmp_path / "r", append=True)) == 6
    np.save(tmp_path / "d/a.npy", values)
    stored = zl.ingest(tmp_path / "d", tmp_path / "r", append=True).read(slice(None))
    assert len(stored["x"]) == 10
    np.testing.assert_array_equal(stored["x"], values[stored["trajectory"], stored["step"]])


def test_a_split_keeps_trajectories_whole_unless_it_is_told_not_to(tmp_path):
    np.save(tmp_path / "u.npy", noise(10, 8, 3))
    repo = zl.ingest(tmp_path / "u.npy", tmp_path / "r", sample_axis=(0, 1))

    def shared(manifest):
        return set.intersection(*({*repo.read(manifest.rows(name))["trajectory"]} for name in ("train", "test")))

    first = repo.split({"train": 0.8, "test": 0.2})
    assert not shared(first)
    assert repo.split({"train": 0.8, "test": 0.2}).version == first.version
    assert shared(repo.split({"train": 0.8, "test": 0.2}, group=False, replace=True))


def forecasts(start, members=1):
    coordinates = {
        "init_time": pd.date_range(start, periods=members, freq="D"),
        "lead_time": pd.to_timedelta([0, 6, 12], "h"),
        "lat": [10.0, 20.0],
    }
    variables = {
        "t2m": (tuple(coordinates), noise(members, 3, 2, seed=int(start[-2:])), {"units": "K"}),
        "weight": ("lead_time", [3, 2, 1]),
        "height": ("lat", [5.0, 7.0]),
    }
    return xr.Dataset(variables, coordinates)


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
def test_named_axes_give_fields_with_their_coordinates(tmp_path, suffix):
    parts = [forecasts("2020-01-01", 3), forecasts("2020-01-11", 2).transpose("lat", "lead_time", "init_time")]
    (tmp_path / "d").mkdir()
    for number, part in enumerate(parts):
        path = tmp_path / f"d/{number}.{suffix}"
        part.to_netcdf(path) if suffix == "nc" else part.to_zarr(path, consolidated=False)
    repo = zl.ingest(tmp_path / "d", tmp_path / "r", sample_axis=(0, 1))
    whole = xr.concat(parts, "init_time", data_vars="minimal")
    expected = whole.stack(row=("init_time", "lead_time")).transpose("row", ...)
    view = repo.to_xarray()
    for name in ("t2m", "init_time", "lead_time", "weight", "lat", "height"):
        np.testing.assert_array_equal(view[name], expected[name], err_msg=name)
    assert view.t2m.dims == ("sample", "lat")
    assert view.t2m.attrs["units"] == "K"
    assert len(pairs_in(repo, fields=["t2m"])["t2m"]) == 5 * 2
    assert len(repo.loader("all", 1, offsets={"later": ("t2m", ["12h"])})) == 5


def test_labels_and_scales_of_hdf5_say_what_equal_lengths_cannot(tmp_path):
    save_hdf5(tmp_path / "a.h5", {"u": noise(4, 4, 4), "time": np.arange(4) / 10, "nu": noise(4), "depth": noise(4)})
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["u"].dims[0].label = file["nu"].dims[0].label = "run"
        for axis, name in ((1, "time"), (2, "depth")):
            file[name].make_scale()
            file["u"].dims[axis].attach_scale(file[name])
    view = zl.ingest(tmp_path / "a.h5", tmp_path / "r", sample_axis=(0, 1)).to_xarray()
    np.testing.assert_array_equal(view.coords["run"], np.arange(4).repeat(4))
    np.testing.assert_array_equal(view.coords["time"], np.tile(np.arange(4) / 10, 4))
    np.testing.assert_array_equal(view.nu, noise(4).repeat(4))
    np.testing.assert_array_equal(view.u.depth, noise(4))


def test_one_member_in_each_file_is_a_series_of_its_own(tmp_path):
    (tmp_path / "d").mkdir()
    for number in range(2):
        times = pd.date_range(f"2020-01-0{1 + 4 * number}", periods=4)
        values = {"u": (("time", "member", "x"), noise(4, 1, 3, seed=number))}
        xr.Dataset(values, {"time": times, "member": [7]}).to_netcdf(tmp_path / f"d/{number}.nc")
    repo = zl.ingest(tmp_path / "d", tmp_path / "r", sample_axis="1,0", fields={"v": "u[:, :, 1:]"})
    assert repo.read(slice(None))["member"].tolist() == [7] * 8
    assert pairs_in(repo, fields=["v"])["v"].shape == (6, 2, 2)


def test_a_doubt_stops_with_a_command_for_each_meaning(tmp_path, ingest):
    values, weights = noise(4, 4, 3), noise(4)
    np.savez(tmp_path / "a.npz", u=values, w=weights)
    status, commands = ingest("zarrloader ingest a.npz --to r --sample-axis 0,1")
    assert status == 1
    assert len(commands) == 2
    for command in commands:
        assert ingest(f"{command} --overwrite")[0] == 0
        expected = weights.repeat(4) if "w=0,none" in command else np.tile(weights, 4)
        np.testing.assert_array_equal(zl.open("r").read(slice(None))["w"], expected)


def test_trajectories_pair_with_parameters_in_other_files(tmp_path, load):
    values, parameters = noise(3, 8, 2, 5), noise(3, 2)
    np.save(tmp_path / "u.npy", values)
    np.save(tmp_path / "p.npy", parameters)
    stored = load(tmp_path, fields={"u": "u.npy[:, 2:4]", "p": "p.npy[:, 1]"}, sample_axis=(0, -1))
    np.testing.assert_array_equal(stored["u"], rows_of(values[:, 2:4], (0, 3)))
    np.testing.assert_array_equal(stored["p"], parameters[:, 1].repeat(5))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sample_axis": (0, 3)}, "--sample-axis 0,3 does not fit"),
        ({"sample_axis": (1, 1)}, "--sample-axis 1,1 does not fit"),
        ({"sample_axis": (0, 1, 2)}, "two numbers"),
        ({"sample_axis": (0, None)}, "needs both axes"),
        ({"sample_axis": {"u": (0, 1), "w": 0}}, "one for w"),
        ({"sample_axis": {"u": (0, 1), "w": (None, 0)}}, "an entry for each step"),
        ({"sample_axis": (0, 1), "fields": {"u": "u[:, ::2]"}}, "leave both whole"),
    ],
)
def test_axes_that_do_not_fit_are_refused(tmp_path, options, words):
    np.savez(tmp_path / "a.npz", u=noise(3, 4, 5), w=noise(3))
    with pytest.raises(zl.ZarrloaderError, match=words):
        zl.ingest(tmp_path / "a.npz", tmp_path / "r", **options)
    assert not (tmp_path / "r").exists()


def test_a_trajectory_may_be_larger_than_the_memory(tmp_path):
    values = np.broadcast_to(np.arange(640, dtype="f4")[None, :, None], (1, 640, 1 << 15))
    save_hdf5(tmp_path / "a.h5", {"u": values}, chunks=(1, 4, 1 << 15), compression="lzf")
    tracemalloc.start()
    repo = zl.ingest(tmp_path / "a.h5", tmp_path / "r", sample_axis=(0, 1), memory="40MB", workers=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < values.nbytes / 2
    assert repo.read([5, 639])["u"][:, -1].tolist() == [5, 639]
