"""Zarr stores as zarr-python, xarray and anndata write them."""

import json
import pickle
import shutil

import anndata
import fsspec
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr

import zarrloader as zl
from tests.support import everything, flip, same_values
from zarrloader.sources.zarr import array

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.filterwarnings("ignore::FutureWarning")]
X = np.random.default_rng(0).random((50, 6, 4)).astype("f4")
both_versions = pytest.mark.parametrize("version", [2, 3])


def save(path, version=3, **arrays):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    for name, values in arrays.items():
        group.create_array(name, data=values, chunks=(7, *values.shape[1:]))
    return path


@both_versions
def test_groups_arrays_and_text(tmp_path, load, version):
    group = zarr.open_group(save(tmp_path / "a.zarr", version, y=np.arange(50).astype(">i2")))
    group.create_group("inputs").create_array("x", data=X, chunks=(7, 4, 3), order="F" if version == 2 else None)
    group.create_array("name", shape=(50,), dtype=str)[:] = names = [f"é{i}" for i in range(50)]
    same_values(load(tmp_path), {"x": X, "y": np.arange(50, dtype="i2"), "name": names, "source_file": ["a.zarr"] * 50})
    same_values(load(tmp_path / "a.zarr/inputs/x", sample_axis=1), {"x": X.swapaxes(0, 1)})
    assert load.repo.verify(sources=True) == []


def test_shards_and_chunks_that_span_all_samples(tmp_path, load, monkeypatch):
    zarr.create_array(tmp_path / "sharded", data=X, chunks=(5, 3, 4), shards=(20, 6, 4))
    same_values(load(tmp_path / "sharded"), {"x": X})
    monkeypatch.setattr(array, "RANDOM_BAND_BYTES", 100)
    long = np.random.default_rng(1).random((3000, 40))
    zarr.create_array(tmp_path / "long", data=long, chunks=(3000, 2))
    same_values(load(tmp_path / "long", memory="1MB"), {"x": long})


@both_versions
def test_xarray_is_read_as_its_netcdf_is(tmp_path, load, version):
    dataset = xr.Dataset(
        {"t": (("lat", "time", "lon"), np.where(X > 0.9, np.nan, X).swapaxes(0, 1))},
        {"time": pd.date_range("2020-01-01", periods=50), "lat": np.arange(6.0), "lon": np.arange(4.0)},
    )
    encoding = {"t": {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -99}}
    dataset.to_zarr(tmp_path / "a.zarr", zarr_format=version, encoding=encoding)
    dataset.to_netcdf(tmp_path / "a.nc", encoding=encoding)
    for decode in (False, True):
        expected = load(tmp_path / "a.nc", decode=decode)
        same_values(load(tmp_path / "a.zarr", decode=decode), {name: expected[name] for name in ("t", "time")})
    assert np.isnan(expected["t"]).any()


def test_a_dimension_of_samples_outweighs_the_coordinates_of_features(tmp_path, load):
    xr.Dataset({"x": (("sample", "feature"), X[:, 0])}, {"feature": list("abcd")}).to_zarr(tmp_path / "a.zarr")
    same_values(load(tmp_path), {"x": X[:, 0]})


def test_anndata_is_read_as_its_h5ad_is(tmp_path, load):
    obs = pd.DataFrame({"type": pd.Categorical(["T", None] * 25, ["T", "B"]), "n": pd.array([1, None] * 25)})
    cells = anndata.AnnData(sp.csc_matrix(X[:, 0] * (X[:, 0] > 0.5)), obs.rename(index=str), obsm={"pca": X[:, 1]})
    cells.write_zarr(tmp_path / "a.zarr")
    cells.write_h5ad(tmp_path / "a.h5ad")
    expected, fields = load(tmp_path / "a.h5ad"), load.repo.fields
    del expected["source_file"]
    same_values(load(tmp_path / "a.zarr"), expected)
    assert load.repo.fields == fields and load.repo.feature_names("x") == list(cells.var_names)


@pytest.mark.parametrize("place", ["local", "gcs"], indirect=True)
def test_stores_in_a_bucket_are_appended_and_verified(tmp_path, place):
    def upload(name, rows):
        save(tmp_path / name, x=X[rows])
        fsspec.url_to_fs(place)[0].put(str(tmp_path / name), f"{place}/{name}", recursive=True)

    upload("part_1.zarr", slice(20))
    zl.ingest(place, tmp_path / "repo")
    upload("part_2.zarr", slice(20, 50))
    repo = zl.ingest(f"{place}/*.zarr", tmp_path / "repo", append=True)
    same_values(everything(repo), {"x": X})
    assert repo.verify(sources=True) == []


def test_a_changed_or_damaged_chunk_is_found(tmp_path, refused):
    repo = zl.ingest(save(tmp_path / "a.zarr", x=X), tmp_path / "repo")
    zarr.open_group(tmp_path / "a.zarr")["x"][30] = 0
    assert "its row 30 differs" in repo.verify(sources=True)[0]
    flip(tmp_path / "a.zarr/x/c/2/0/0", 0)
    refused(tmp_path / "a.zarr", "a chunk of x is damaged")


def test_other_data_beside_a_store_is_taken(tmp_path, load, capsys):
    save(tmp_path / "a.zarr", x=X)
    np.save(tmp_path / "b.npy", X[:3])
    same_values(load(tmp_path), {"x": X[:3]})
    assert "Passed over 1 file: a.zarr" in capsys.readouterr().err


def test_pickles_are_never_loaded_and_archives_are_named(tmp_path, refused):
    class Bomb:
        def __reduce__(self):
            return open, (tmp_path / "loaded", "w")

    store = save(tmp_path / "a.zarr", 2, x=X)
    metadata = json.loads((store / "x/.zarray").read_text())
    (store / "x/.zarray").write_text(json.dumps(metadata | {"compressor": {"id": "pickle"}}))
    (store / "x/0.0.0").write_bytes(pickle.dumps(Bomb()))
    refused(store, "never loaded")
    assert not (tmp_path / "loaded").exists()
    refused(shutil.make_archive(tmp_path / "packed", "zip", store), "is a Zarr store", "Unpack")
