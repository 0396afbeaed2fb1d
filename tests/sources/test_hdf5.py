import warnings

import anndata
import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import zarrloader as zl
from tests.support import run, same_bits

rng = np.random.default_rng(0)
COUNTS = (rng.integers(1, 9, (70, 90)) * (rng.random((70, 90)) < 0.08)).astype("f4")
GENES = [f"g{i}" for i in range(90)]
hdf5plugin.register(force=True)  # if netCDF4 was imported first, h5py has found its filters, and cannot write with them
FILTERS = {
    "contiguous": {"chunks": None},
    "chunked": {},
    "gzip": {"compression": "gzip"},
    "shuffled": {"compression": "gzip", "shuffle": True},
    "checked": {"compression": "gzip", "fletcher32": True},
    "lzf": {"compression": "lzf"},
    "blosc": hdf5plugin.Blosc(),
    "zstd": hdf5plugin.Zstd(),
}


def write(path, **datasets):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file[name.replace("__", "/")] = values
    return path


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("chunks", [(7, 4, 5), (50, 1, 30), (25, 9, 30)])
def test_filters_chunks_and_axes(tmp_path, load, name, chunks, monkeypatch):
    monkeypatch.setattr("zarrloader.sources.hdf5.dataset.RANDOM_BAND_BYTES", 10_000)
    x = rng.integers(0, 50, (50, 9, 30)).astype(">i4")
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file.create_dataset("group/x", data=x, **{"chunks": chunks, **FILTERS[name]})
    for axis, memory in ((0, "1GB"), (2, 100_000)):
        found = load(tmp_path / "a.h5", fields={"x": "/group/x"}, sample_axis=axis, memory=memory)
        same_bits(found["x"], np.moveaxis(x, axis, 0).astype("i4"))


def test_unwritten_chunks_read_as_hdf5_reads_them(tmp_path, load):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (40, 30), "f4", chunks=(8, 30), compression="gzip", fillvalue=7)
        dataset[8:16] = 1
        expected = dataset[:]
    same_bits(load(tmp_path / "a.h5")["x"], expected)


def test_bytes_and_utf8_make_one_vocabulary(tmp_path, load):
    write(tmp_path / "a.h5", x=COUNTS[:2], label=np.array([b"cat", "dög".encode()]))
    write(tmp_path / "b.h5", x=COUNTS[2:4], label=np.array(["dög", "NA"], h5py.string_dtype()))
    np.savez(tmp_path / "c.npz", X=COUNTS[4:5], label=["cat"])
    assert load(tmp_path)["label"].tolist() == ["cat", "dög", "dög", "NA", "cat"]
    assert load.repo.categories("label") == ["NA", "cat", "dög"]


def test_packed_values_of_plain_hdf5_are_decoded(tmp_path, load):
    packed = rng.integers(-1, 999, (6, 5)).astype("i2")
    with h5py.File(write(tmp_path / "a.nc", height=packed, time=np.arange(6.0), across=np.zeros(5)), "r+") as file:
        file["height"].attrs.update(scale_factor=0.25, _FillValue=np.int16(-1))
        file["across"].make_scale("This is a netCDF dimension but not a netCDF variable.")
    same_bits(load(tmp_path / "a.nc", decode=False)["height"], packed)
    same_bits(load(tmp_path / "a.nc")["height"], np.where(packed == -1, np.nan, packed / 4))


@pytest.mark.parametrize("kind", ["soft loop", "soft parent", "hard loop", "huge"])
def test_links_that_loop_and_empty_promises(tmp_path, refused, kind):
    with h5py.File(write(tmp_path / "a.h5", g__x=COUNTS), "r+") as file:
        if kind == "huge":
            file.create_dataset("y", (10**9, 10**3), "f8", chunks=(100, 100))
        else:
            links = {"soft loop": h5py.SoftLink("/g/y"), "soft parent": h5py.SoftLink("/g"), "hard loop": file["g"]}
            file["g/y"] = links[kind]
    refused(tmp_path / "a.h5", "a.h5", "claims" if kind == "huge" else "loop")


@pytest.mark.parametrize("spec", [2, 3])
def test_loom(tmp_path, load, spec):
    text = "S" if spec == 2 else h5py.string_dtype()
    kinds = np.array(["B", "T &#945;" if spec == 2 else "T α"] * 35, text)
    path = write(
        tmp_path / "a.loom",
        layers__spliced=2 * COUNTS.T,
        row_attrs__Gene=np.array(GENES, text),
        col_attrs__CellID=np.array([f"c{i}" for i in range(70)], text),
        col_attrs__kind=kinds,
        col_attrs__X=np.arange(70.0)[:, None],
        col_attrs__sample=np.arange(70),
    )
    with h5py.File(path, "r+") as file:
        file.create_dataset("matrix", data=COUNTS.T, chunks=(8, 8), compression="gzip")
    found = load(path)
    same_bits(found["x"], COUNTS), same_bits(found["spliced"], 2 * COUNTS), same_bits(found["X_1"], np.arange(70.0))
    assert found["kind"][:2].tolist() == ["B", "T α"] and "sample_1" in found
    assert (load.repo.fields["x"].layout, load.repo.fields["CellID"].kind) == ("sparse", "text")
    assert load.repo.feature_names("x") == GENES
    assert {"x", "kind"} < set(load(path, fields={"x": "layers/spliced"})) and "spliced" not in load.repo.fields


def write_h5ad(path, x, genes=GENES, **columns):
    obs = pd.DataFrame(columns, index=[f"{path.stem}{i}" for i in range(x.shape[0])])
    with warnings.catch_warnings(), anndata.settings.override(allow_write_nullable_strings=True):
        warnings.simplefilter("ignore")
        anndata.AnnData(x, obs, pd.DataFrame(index=genes)).write_h5ad(path, compression="gzip")
    return path


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_h5ad_as_anndata_writes_it(tmp_path, load, form):
    path = write_h5ad(
        tmp_path / "a.h5ad",
        form(COUNTS[:4]),
        kind=pd.Categorical(["NA", None, "b", "b"], ["z", "b", "NA"]),
        dose=pd.Categorical([5, 10, 5, 5]),
        age=pd.array([1, None, 3, 4], "Int64"),
        sick=pd.array([True, None, False, True], "boolean"),
        note=pd.array(["u", None, "v", "w"], "string"),
    )
    found = load(path)
    same_bits(found["x"], COUNTS[:4])
    assert found["kind"].tolist() == ["NA", None, "b", "b"] and load.repo.categories("kind") == ["z", "b", "NA"]
    assert found["note"].tolist() == ["u", None, "v", "w"] and found["dose"].tolist() == [5, 10, 5, 5]
    np.testing.assert_array_equal([found["age"], found["sick"]], [[1, np.nan, 3, 4], [1, np.nan, 0, 1]])
    assert next(iter(load.repo.loader(shuffle=False)))["kind"].tolist() == [2, -1, 1, 1]
    assert load.repo.feature_names("x") == GENES and found["obs_names"][3] == "a3"


def test_h5ad_of_versions_06_and_07(tmp_path, load):
    csr, names, codes = scipy.sparse.csr_array(COUNTS[:2]), np.array([b"T", b"B"]), np.array([1, -1], "i1")
    parts = {f"X__{part}": getattr(csr, part) for part in ("data", "indices", "indptr")}
    obs, var = np.rec.fromarrays([names, codes], names="index,kind"), np.array(GENES, "S").view([("index", "S3")])
    with h5py.File(write(tmp_path / "a.h5ad", **parts, obs=obs, var=var, uns__kind_categories=names), "r+") as file:
        file["X"].attrs.update(h5sparse_format="csr", h5sparse_shape=csr.shape)
    with h5py.File(
        write(tmp_path / "b.h5ad", X=COUNTS[2:4], obs__kind=codes, obs__i=names, var__i=var["index"]), "r+"
    ) as file:
        file["obs/__categories/kind"] = names[::-1]
        file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref
        file["obs"].attrs.update({"_index": "i", "column-order": ["kind"]})
        file["var"].attrs["_index"] = "i"
    found = load(tmp_path)
    same_bits(found["x"], COUNTS[:4])
    assert found["kind"].tolist() == ["B", None, "T", None]


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
def test_files_are_aligned_by_name(tmp_path, load, refused, form):
    order = rng.permutation(90)
    write_h5ad(tmp_path / "a.h5ad", form(COUNTS[:2]), kind=pd.Categorical(["x", "y"]), only=[1, 2])
    write_h5ad(tmp_path / "b.h5ad", form(COUNTS[2:4, order]), np.array(GENES)[order], kind=pd.Categorical(["y", "w"]))
    found = load(tmp_path)
    same_bits(found["x"], COUNTS[:4])
    assert found["kind"].tolist() == list("xyyw")
    np.testing.assert_array_equal(found["only"], [1, 2, np.nan, np.nan])
    write_h5ad(tmp_path / "c.h5ad", form(COUNTS[:2]), ["other", *GENES[1:]])
    refused(tmp_path, "a.h5ad", "c.h5ad", "other")


@pytest.mark.parametrize(("group", "genes"), [("matrix", "features__name"), ("GRCh38", "gene_names")])
def test_10x(tmp_path, load, group, genes):
    csr = scipy.sparse.csr_array(COUNTS)
    parts = {"data": csr.data, "indices": csr.indices, "indptr": csr.indptr, "shape": [90, 70]}
    parts |= {"barcodes": np.array([f"AC{i}-1" for i in range(70)], "S"), genes: np.array(GENES, "S")}
    found = load(write(tmp_path / "a.h5", **{f"{group}__{name}": values for name, values in parts.items()}))
    same_bits(found["x"], COUNTS)
    assert found["barcodes"][1] == "AC1-1" and load.repo.feature_names("x") == GENES


def test_threads_read_chunks_side_by_side(tmp_path):
    """In a process of its own, because HDF5 crashes when two threads are in it."""
    x = np.random.default_rng(0).integers(0, 9, (2048, 256), "u1")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(8, 8), compression="gzip")
    paths = f"{str(tmp_path / 'a.h5')!r}, {str(tmp_path / 'repo')!r}"
    run("-c", f"from tests.support import small_ingest; small_ingest({paths}, 8192, 65536, workers=4)")
    same_bits(zl.open(tmp_path / "repo").read(slice(None))["x"], x)
