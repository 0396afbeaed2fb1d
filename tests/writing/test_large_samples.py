"""Samples that are too large to hold. The bounds are lowered, so that a few KB count as large."""

from contextlib import contextmanager
from pathlib import Path

import dask.array
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import zarrloader as zl
from tests.support import volumes
from tests.support.matfiles import save_mat
from zarrloader.rows import Dense, Streamed, streamed
from zarrloader.store import tiles
from zarrloader.store.chunked import ChunkedArray
from zarrloader.store.store import Store
from zarrloader.store.tiled_reader import TiledReader
from zarrloader.writing import geometry

SHAPES = [(40, 37, 45), (33, 50, 41), (48, 35, 39)]


def volume(seed, shape=SHAPES[0], dtype="i2"):
    return np.random.default_rng(seed).integers(0, 200, shape).astype(dtype)


BATCH = np.stack([volume(seed) for seed in range(3)])


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(tiles, "LEAST_SAMPLE_BYTES", 1000)
    monkeypatch.setattr(geometry, "_SAMPLE_BYTES", 1)
    monkeypatch.setattr(geometry, "_FEW_ROWS", 1)


@contextmanager
def streaming():
    """Fails if no row is streamed, or if one is then held after all."""
    made, make = [], Streamed.__init__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streamed, "MOST_HELD_BYTES", 40_000)
        patch.setattr(streamed, "_HELD_BYTES_PER_RUN_VALUE", 4)
        patch.setattr(Streamed, "__init__", lambda *given, **named: made.append(make(*given, **named)))
        patch.setattr(Streamed, "to_dense", lambda *_: pytest.fail("A streamed row was held."))
        yield
    assert made


def shards_of(repo):
    return {
        str(path.relative_to(repo.path)): path.read_bytes()
        for path in Path(repo.path).glob("**/c/**/*")
        if path.is_file()
    }


def both_ways(make, folder):
    """Make a repository from streamed rows, and check that it equals one made from rows held in memory."""
    held = make(folder / "held.zarr")
    with streaming():
        repo = make(folder / "streamed.zarr")
    assert (repo._store.id, repo._store.sources()) == (held._store.id, held._store.sources())
    assert shards_of(repo) == shards_of(held)
    return repo


def assert_rows(repo, expected, field=None):
    found = repo.read(slice(None))[field or next(iter(repo.fields))]
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("seed", range(60))
def test_any_box_of_any_chunks_comes_in_c_order(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(streamed, "MOST_HELD_BYTES", int(rng.choice([128, 512, 4096])))
    values = rng.integers(0, 999, rng.integers(1, 9, rng.integers(1, 5)), "i4")
    chunk, reverse = tuple(rng.integers(1, 5, values.ndim).tolist()), bool(seed % 2)
    seen = values.T if reverse else values
    box = tuple(slice(*sorted(rng.choice(length + 1, 2, replace=False).tolist())) for length in seen.shape)

    def read(chunks):
        assert not any(part.start % step for part, step in zip(chunks, chunk))
        return values[chunks]

    runs = ChunkedArray(values.shape, chunk, values.dtype, read, reverse).runs(box)
    np.testing.assert_array_equal(np.concatenate(list(runs)), seen[box].reshape(-1))


def test_a_streamed_row_answers_as_a_held_one():
    row, held = Streamed.of_boxes(BATCH[0].shape, BATCH.dtype, lambda box: [BATCH[0][box]]), Dense(BATCH[:1])
    assert row.hashes() == held.hashes()
    assert row.in_layout(True).hashes() == row.in_layout(True).in_memory().hashes() != held.hashes()
    np.testing.assert_array_equal(row[np.array([0, 0])].to_dense(), BATCH[[0, 0]])
    np.testing.assert_array_equal(np.concatenate(list(row.runs_between(1700, 5000))), BATCH.flat[1700:5000])


def hdf5(path, values, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options)


def netcdf(path, values, **options):
    encoding = {"x": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    xr.Dataset({"x": (("run", "z", "y", "w"), values.astype("f4"))}).to_netcdf(path, encoding=encoding, **options)


#: The file's name, how a batch is saved in it, and the options of the ingest.
BATCH_FILES = {
    "npy": ("x.npy", lambda path: np.save(path, BATCH.astype(">i2")), {}),
    "npy with a cast": ("x.npy", lambda path: np.save(path, BATCH), {"dtype": {"x": "float32"}}),
    "npy, shuffled": ("x.npy", lambda path: np.save(path, BATCH), {"shuffle": True}),
    "Fortran": ("x.npy", lambda path: np.save(path, np.asfortranarray(BATCH)), {}),
    "npz": ("x.npz", lambda path: np.savez_compressed(path, x=BATCH), {}),
    "a part": ("x.npz", lambda path: np.savez(path, x=np.stack([-BATCH, BATCH], 1)), {"fields": {"x": "x[:, 1]"}}),
    "HDF5": ("x.h5", lambda path: hdf5(path, BATCH), {}),
    "HDF5 in chunks": ("x.h5", lambda path: hdf5(path, BATCH, chunks=(2, 16, 9, 20), compression="gzip"), {}),
    "MATLAB": ("x.mat", lambda path: save_mat(path, {"x": np.moveaxis(BATCH, 0, -1)}, "7.3"), {"sample_axis": 3}),
    "NetCDF4": ("x.nc", lambda path: netcdf(path, BATCH), {}),
    "NetCDF records": ("x.nc", lambda path: netcdf(path, BATCH, format="NETCDF3_64BIT", unlimited_dims=["run"]), {}),
    "Zarr": ("x.zarr", lambda path: zarr.create_array(path, data=BATCH, chunks=(1, 32, 32, 32)), {}),
}


@pytest.mark.frameworks
@pytest.mark.parametrize("case", BATCH_FILES)
def test_a_batch_of_large_samples_streams(case, tmp_path):
    name, save, options = BATCH_FILES[case]
    save(tmp_path / name)
    repo = both_ways(lambda to: zl.ingest(tmp_path / name, to, **{"sample_axis": 0, **options}), tmp_path)
    assert_rows(repo, BATCH[repo.read(slice(None))["source_row"]])
    assert repo._store.catalogue.arrays["x"].tile


def test_one_file_is_one_sample(tmp_path):
    np.save(tmp_path / "x.npy", BATCH)
    assert_rows(both_ways(lambda to: zl.ingest(tmp_path / "x.npy", to, sample_axis="none"), tmp_path), [BATCH])


@pytest.mark.frameworks
@pytest.mark.parametrize(("ending", "dtype"), [(".nii", "i2"), (".nii.gz", "f4")])
def test_ragged_volumes_stream_and_are_known_again(ending, dtype, tmp_path):
    # Floats that are saved as integers get a scale.
    paths = [
        volumes.save(tmp_path / f"raw/{n}{ending}", volume(n, shape, dtype), dtype="i2")
        for n, shape in enumerate(SHAPES)
    ]

    def in_two_steps(to):
        zl.ingest(paths[:1], to)
        zl.ingest(tmp_path / "raw", to, append=True)
        return zl.ingest(tmp_path / "raw", to, append=True)

    repo = both_ways(in_two_steps, tmp_path)
    assert_rows(repo, [volumes.values_in(path) for path in paths], "image")
    assert repo._store.catalogue.arrays["image/values"].ragged_tiles
    with streaming():
        assert not repo.verify(sources=True)


def test_a_value_that_does_not_fit_is_named(tmp_path):
    np.save(tmp_path / "x.npy", BATCH)
    with streaming(), pytest.raises(zl.ZarrloaderError, match=r"x\.npy: .* does not fit int8"):
        zl.ingest(tmp_path / "x.npy", tmp_path / "out.zarr", sample_axis=0, dtype={"x": "int8"})


def memory_map(folder, values):
    np.save(folder / "x.npy", values)
    return np.load(folder / "x.npy", mmap_mode="r")


def reusing_one_array():
    buffer = np.empty_like(BATCH[:1])
    for sample in BATCH:
        buffer[0] = sample
        yield {"x": buffer}


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (lambda folder: {"x": memory_map(folder, BATCH)}, {}),
        (lambda folder: {"x": list(np.asfortranarray(each) for each in BATCH)}, {}),
        (lambda folder: {"x": zarr.create_array({}, data=BATCH, chunks=(1, 32, 32, 32))}, {}),
        (lambda folder: {"x": dask.array.from_array(BATCH, (1, 40, 20, 45))}, {}),
        (lambda folder: reusing_one_array(), {}),
        (lambda folder: reusing_one_array(), {"shuffle": True}),
    ],
)
def test_write_streams_and_may_be_repeated(data, options, tmp_path):
    def twice(to):
        zl.write(data(tmp_path), to, **options)
        return zl.write(data(tmp_path), to, **options)

    repo = both_ways(twice, tmp_path)
    assert_rows(repo, BATCH[repo.read(slice(None))["source_row"]])


@pytest.fixture(params=["dense", "ragged", "long"])
def stored(request, tmp_path):
    shapes = {"dense": [SHAPES[0]] * 3, "ragged": SHAPES, "long": [(9000 + n, 5) for n in range(3)]}[request.param]
    samples = [volume(n, (*shape, 2), "f4") for n, shape in enumerate(shapes)]
    samples[1][3, 4] = np.nan
    return zl.write({"x": samples}, tmp_path / "stored.zarr"), samples


def test_fields_are_added_filled_in_and_compared(stored, tmp_path):
    repo, samples = stored
    with streaming():
        repo = repo.add_fields({"y": [samples[2], samples[0]]}, rows=[2, 0])
        repo = repo.add_fields({"y": samples}, rows=[0, 1, 2])
        repo = repo.add_fields({"y": samples}, rows=[0, 1, 2])
        with pytest.raises(zl.ZarrloaderError, match="other values, as in row 1"):
            repo.add_fields({"y": [-samples[1]]}, rows=[1])
    assert_rows(repo, samples, "y")


def test_a_repository_streams_as_a_source_and_to_npy_files(stored, tmp_path):
    repo, samples = stored
    assert_rows(both_ways(lambda to: zl.ingest(repo.path, to), tmp_path), samples)
    with streaming():
        repo.export(tmp_path / "out/{_row}.npy", fields="x")
    for row, sample in enumerate(samples):
        np.testing.assert_array_equal(np.load(tmp_path / f"out/{row}.npy"), sample)


def test_statistics_and_the_report_read_no_whole_row(stored, tmp_path, monkeypatch):
    repo, samples = stored
    monkeypatch.setattr(streamed, "MOST_HELD_BYTES", 40_000)
    monkeypatch.setattr("zarrloader.explore.stats._SLAB_BYTES", 100_000)
    monkeypatch.setattr(Store.slab_rows, "__defaults__", (100_000,))
    monkeypatch.setattr(TiledReader, "in_chunks", lambda *_: pytest.fail("A whole row was read."))
    values = np.concatenate([sample.reshape(-1, 2) for sample in samples]).astype(float)
    for keep, axis in (((), None), (samples[0].ndim - 1, 0)):
        stats = repo.stats("x", split="all", keep=keep)
        np.testing.assert_allclose([stats.mean, stats.std], [np.nanmean(values, axis), np.nanstd(values, axis)])
        assert (stats.rows, stats.nan_count.sum()) == (3, np.isnan(values).sum())
    repo.report(tmp_path / "report.html")
    assert "x has NaN" in (tmp_path / "report.html").read_text()


def test_xarray_reads_only_the_tiles_of_a_part(tmp_path, monkeypatch):
    dataset = zl.write({"x": BATCH}, tmp_path / "stored.zarr").to_xarray()
    expected = xr.DataArray(BATCH, dims=dataset.x.dims)
    read, tiles_read = TiledReader.read_into, []

    def counting(reader, out, ranges):
        tiles_read.append(len(reader.chunks_of(ranges)))
        read(reader, out, ranges)

    monkeypatch.setattr(TiledReader, "read_into", counting)
    for part in [([2, 0], [39, 1, 1], slice(None, None, -3), 7), (1, slice(0), 0, 0), (1, [0, 39], 3, slice(2, 9))]:
        tiles_read.clear()
        np.testing.assert_array_equal(dataset.x[part].values, expected[part].values)
    assert sum(tiles_read) == 2


def test_a_large_row_among_small_ones_is_never_held(tmp_path):
    samples = [volume(n, SHAPES[0] if n == 3 else (9, 8, 7 + n)) for n in range(40)]
    repo = zl.write({"x": samples}, tmp_path / "stored.zarr")
    with streaming():
        copy = zl.ingest(repo.path, tmp_path / "copy.zarr")
    assert_rows(copy, samples)


@pytest.mark.frameworks
def test_a_large_row_is_exported_to_nifti_in_parts(tmp_path, monkeypatch):
    scores = np.stack([BATCH[1], BATCH[2]])
    repo = zl.write({"image": BATCH[:1], "scores": scores[None], "affine": np.eye(4)[None]}, tmp_path / "stored.zarr")
    monkeypatch.setattr(streamed, "MOST_HELD_BYTES", 40_000)
    monkeypatch.setattr(TiledReader, "in_chunks", lambda *_: pytest.fail("A whole row was read."))
    repo.export(tmp_path / "scores.nii", fields="scores")
    np.testing.assert_array_equal(volumes.values_in(tmp_path / "scores.nii"), np.moveaxis(scores, 0, -1))
