import numpy as np
import pytest
import scipy.sparse
import xarray as xr

import zarrloader as zl
from examples.workloads import generate
from tests.support import same_bits, small_ingest
from zarrloader.store.reader import ArrayReader


def test_cells_open_lazily_and_select_like_scipy(tmp_path, monkeypatch):
    import h5py

    repo = zl.ingest(generate("cells", tmp_path / "raw", 300 / 65536), tmp_path / "repo")
    with h5py.File(tmp_path / "raw/cells.loom") as file:
        expected = scipy.sparse.csr_array(file["matrix"][:].T)
    read, original = set(), ArrayReader.chunks_of
    monkeypatch.setattr(
        ArrayReader, "chunks_of", lambda reader, *args: read.add(reader.spec.path) or original(reader, *args)
    )
    dataset = xr.open_dataset(repo.path, engine="zarrloader")
    assert "33000" in repr(dataset) + dataset._repr_html_() + repr(dataset.x) and read == {"_features/x", "x_feature"}
    same_bits(dataset.x.sel(x_feature="Gene12").values, expected[:, [12]].toarray()[:, 0])
    rows = np.random.default_rng(0).choice(300, 100)
    same_bits(dataset.x.isel(sample=rows).values, expected[rows].toarray())


def test_it_behaves_as_xarray_users_expect(built):
    repo, arrays = built
    dataset, test = repo.to_xarray(), repo.manifest().rows("test")
    assert {"split", "source_file", "source_row"} < set(dataset.coords)
    assert np.flatnonzero(dataset.split == "test").tolist() == test.tolist()
    means = dataset.counts.groupby(dataset.label).mean()
    np.testing.assert_allclose(means.sel(label="class 2"), arrays["counts"][400:600].mean(0))
    for key in (np.s_[5, 7], np.s_[::-3, 2:9], np.s_[[9, 1, 1], 4], np.s_[0:0, :], np.s_[-1, [3, 0]]):
        same_bits(dataset.counts[key].values, arrays["counts"][key]), same_bits(dataset.x[key].values, arrays["x"][key])
    only = xr.open_dataset(repo.path, engine="zarrloader", split="test", chunks={"sample": 50}, drop_variables="name")
    same_bits(only.counts.sum("sample").compute().values, arrays["counts"][test].sum(0))
    assert only.label.sel(sample=test[-1]).compute().item() == "class 5" and "name" not in only
    assert repo.to_xarray(manifest="default@1").split[0].item() == "all"


def test_images_plot_from_a_bucket(gcs, tmp_path):
    import matplotlib

    matplotlib.use("agg")
    x = np.random.default_rng(0).random((9, 4, 5))
    np.save(tmp_path / "a.npy", x)
    zl.ingest(tmp_path / "a.npy", "gs://bucket/repo")
    dataset = xr.open_dataset("gs://bucket/repo", engine="zarrloader")
    same_bits(np.asarray(dataset.x[3].plot().get_array()), x[3])
    same_bits(dataset.x[:, 2, [4, 0]].values, x[:, 2, [4, 0]])


@pytest.mark.parametrize("layout", ["dense", "sparse"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_stats_are_stable_and_see_only_their_split(tmp_path, layout, monkeypatch):
    monkeypatch.setattr("zarrloader.store.store.Store.slab_rows", lambda *args: 64)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((500, 40)) * (rng.random((500, 40)) < 0.3)
    x[:, 0], x[::3, 1], x[:, 2], x[:, 3], x[:130, 4] = 1e9 + rng.random(500), np.nan, np.nan, 0, np.nan
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(500) + 2**60)
    repo = small_ingest(tmp_path / "a.npz", tmp_path / "repo", layout=layout)
    rows = repo.split({"train": 0.6, "test": 0.4}).rows("train")
    stats = repo.stats("x", split="train")
    for name, reference in {"mean": np.nanmean, "std": np.nanstd, "min": np.nanmin, "max": np.nanmax}.items():
        np.testing.assert_allclose(stats[name], reference(x[rows], axis=0), rtol=1e-6)
    assert stats.nan_count.tolist() == np.isnan(x[rows]).sum(0).tolist() and stats.rows == 300
    assert repo.stats("x").rows == 300 and repo.stats("y", "all").max == 2**60 + 499


def test_the_engine_takes_a_repository_and_a_manifest_as_objects(built):
    repo, arrays = built
    manifest = repo.manifest()
    dataset = xr.open_dataset(repo, engine="zarrloader", split="test", manifest=manifest, drop_variables="name")
    same_bits(dataset.x[::2].values, arrays["x"][manifest.rows("test")[::2]])
    assert dataset.attrs == {"manifest": "default@2", "manifest_id": manifest.id} and "name" not in dataset
