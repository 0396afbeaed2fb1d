"""Each format is read back by its own library."""

import csv
import json

import anndata
import netCDF4
import numpy as np
import pandas as pd
import polars
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray as xr

import zarrloader as zl
from tests.results.kinds import assert_same, of_every_kind
from zarrloader.results.export import selection

RAGGED = ["tokens", "planes", "blob", "photo"]
CANNOT_HOLD = {
    ".parquet": ["complex"],
    ".csv": ["grid", "wide", "complex", *RAGGED],
    ".npy": ["text", "label", *RAGGED],
    ".npz": RAGGED,
    ".h5ad": RAGGED,
    ".nc": ["complex", *RAGGED],
}


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    repo = zl.write(of_every_kind(), tmp_path_factory.mktemp("kinds") / "repo")
    repo = repo.add_fields({"_row": [3, 5], "score": [7, 8], "remark": ["good", "bad"]})
    repo.split({"train": 0.9, "test": 0.1}, ordered=True)
    return repo


@pytest.fixture(autouse=True)
def several_slabs(monkeypatch):
    monkeypatch.setattr(selection, "_MOST_SLAB_ROWS", 23)


def exported(repo, path, split="train"):
    """What the file must hold, after exporting all the fields that it can."""
    fields = [name for name in repo.fields if name not in CANNOT_HOLD[path.suffix]]
    repo.export(path, split, fields)
    rows = repo.manifest().rows(split)
    return {"_row": rows, **repo.read(rows, fields)}


def test_parquet(kinds, tmp_path):
    expected = exported(kinds, tmp_path / "a.parquet")
    table, frame = pq.read_table(tmp_path / "a.parquet"), pd.read_parquet(tmp_path / "a.parquet")
    assert table.column_names == list(expected)
    assert frame["label"].cat.categories.tolist() == ["dog", "cat", "émeu", "unused"]
    assert table["photo"].to_pylist() == of_every_kind()["photo"][:54]
    assert table["blob"].to_pylist() == expected["blob"].tolist()
    assert polars.read_parquet(tmp_path / "a.parquet", columns=["score"])["score"].null_count() == 52
    for row, entries in zip(expected["wide"], table["wide"].to_pylist()):
        assert entries == {"indices": np.flatnonzero(row).tolist(), "values": row[row != 0].tolist()}
    assert table.schema.field("wide").metadata[b"width"] == b"20000"
    for name in ("tokens", "planes", "x", "grid", "narrow"):
        assert table[name].to_pylist() == [sample.tolist() for sample in expected[name]]
    for name in (name for name in expected if name == "_row" or not kinds.fields[name].shape):
        assert_same(frame[name], expected[name], name)


def test_csv(kinds, tmp_path):
    expected = exported(kinds, tmp_path / "a.csv")
    options = {"keep_default_na": False, "na_values": [""], "float_precision": "round_trip"}
    frame = pd.read_csv(tmp_path / "a.csv", parse_dates=["seen", "day"], **options)
    frame["lead"] = pd.to_timedelta(frame["lead"])
    expected["text"][0] = None  # pandas does not tell an empty text from a missing one
    for name, values in expected.items():
        assert_same(frame.filter(regex=f"^{name}_") if values.ndim > 1 else frame[name], values, name)
    assert polars.read_csv(tmp_path / "a.csv", columns=["text"])["text"].to_list()[:2] == ["", None]


def test_text_is_no_formula_in_a_csv(tmp_path):
    formulas = ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "\n=1", " =1", "＝1", "=a\n=b"]
    harmless = ["a=b", "'quoted", "a\n=b", "a,=b", " a", "1-2"]
    texts = formulas + harmless
    numbers = -np.arange(1, 17)
    table = pd.DataFrame({"-a": numbers / 2, "@b": numbers / 4})
    repo = zl.write({"=name": texts, "class": pd.Categorical(texts), "n": numbers, "x": table}, tmp_path / "repo")
    repo.export(tmp_path / "a.csv", fields=["=name", "class", "n", "x"])
    with open(tmp_path / "a.csv", newline="", encoding="utf-8") as file:
        header, *lines = csv.reader(file)
    assert header == ["_row", "'=name", "class", "n", "'-a", "'@b"]
    assert [line[1] for line in lines] == [line[2] for line in lines] == [f"'{each}" for each in formulas] + harmless
    assert lines[0][3:] == ["-1", "-0.5", "-0.25"]


def test_features_in_a_csv_never_share_a_name(tmp_path):
    table = pd.DataFrame({"a": [1.0], "b": [2.0]})
    repo = zl.write({"x": table, "y": table + 2, "z": np.array([[5, 6]]), "z_0": [7]}, tmp_path / "repo")
    repo.export(tmp_path / "a.csv", fields=["x", "y", "z", "z_0"])
    assert (tmp_path / "a.csv").read_text() == "_row,x_a,x_b,y_a,y_b,z_0_,z_1,z_0\n0,1.0,2.0,3.0,4.0,5,6,7\n"


def test_npy(kinds, tmp_path):
    rows = kinds.manifest().rows("train")
    for name in kinds.fields.keys() - {*CANNOT_HOLD[".npy"], "remark"}:
        kinds.export(tmp_path / f"{name}.npy", "train", name)
        found, expected = np.load(tmp_path / f"{name}.npy"), kinds.read(rows, name)[name]
        assert_same(found, expected, name)
        assert expected.dtype == object or found.tobytes() == expected.tobytes()
    with pytest.raises(zl.ZarrloaderError, match=r"holds one field.*x, id.*\.npz"):
        kinds.export(tmp_path / "all.npy")


def test_npz(kinds, tmp_path):
    expected = exported(kinds, tmp_path / "a.npz")
    with np.load(tmp_path / "a.npz") as file:
        found = dict(file) | {"wide": scipy.sparse.load_npz(tmp_path / "a.npz")}
    for name in ("text", "label", "remark"):
        found[name] = np.where(found[f"{name}_missing"], None, found[name])
    for name, values in expected.items():
        assert_same(found[name], values, name)
    assert (tmp_path / "a.npz").stat().st_size < expected["wide"].nbytes / 50


def test_netcdf(kinds, tmp_path):
    expected = exported(kinds, tmp_path / "a.nc")
    with xr.open_dataset(tmp_path / "a.nc") as found:
        for name, values in expected.items():
            assert_same(found[name], values, name)
        assert found["label"].attrs["categories"] == ["dog", "cat", "émeu", "unused"]
        assert found["grid"].dims == ("sample", "grid_axis1", "grid_axis2")
    assert (tmp_path / "a.nc").stat().st_size < expected["wide"].nbytes / 20


@pytest.mark.parametrize("in_memory", [False, True])
def test_anndata(kinds, tmp_path, in_memory):
    expected = exported(kinds, tmp_path / "a.h5ad")
    cells = kinds.to_anndata("train", list(expected)) if in_memory else anndata.read_h5ad(tmp_path / "a.h5ad")
    if not in_memory:
        for name, parse in (("seen", pd.to_datetime), ("day", pd.to_datetime), ("lead", pd.to_timedelta)):
            cells.obs[name] = parse(cells.obs[name])
    found = {"x": cells.X, **cells.obsm, **cells.obs}
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert_same(found[name], values, name)
    assert scipy.sparse.issparse(cells.obsm["wide"]) and scipy.sparse.issparse(cells.obsm["narrow"])
    assert cells.obs["label"].cat.categories.tolist() == ["dog", "cat", "émeu", "unused"]


@pytest.mark.parametrize(("ending", "name"), [(ending, name) for ending in CANNOT_HOLD for name in CANNOT_HOLD[ending]])
def test_a_field_that_does_not_fit_is_named_with_a_format_that_holds_it(kinds, tmp_path, ending, name):
    with pytest.raises(zl.ZarrloaderError, match=f"cannot hold the field {name}, because") as error:
        kinds.export(tmp_path / "new" / f"a{ending}", fields=[name])
    assert not (tmp_path / "new").exists()
    other = str(error.value).partition("that field to ")[2].split()[0].rstrip(",.")
    kinds.export(tmp_path / f"a{other}", fields=[name])


@pytest.mark.parametrize("ending", [".npy", ".npz", ".h5ad", ".nc"])
def test_a_nul_in_a_text_is_not_cut_off(tmp_path, ending):
    repo = zl.write({"note": ["a\0b", "c"]}, tmp_path / "repo")
    with pytest.raises(zl.ZarrloaderError, match=r"note.*NUL.*\.parquet or \.csv"):
        repo.export(tmp_path / f"a{ending}")


@pytest.mark.parametrize("ending", CANNOT_HOLD)
def test_ingest_reads_an_export(built, tmp_path, ending):
    repo, arrays = built
    fields = ["x"] if ending == ".npy" else ["x", "label", "patient", "name", "counts"]
    repo.export(tmp_path / f"a{ending}", "test", fields)
    matrices = {"x": "x_0..x_15", "counts": "counts_0..counts_199"}
    chosen = {name: matrices.get(name, name) for name in fields} if ending == ".csv" else None
    chosen = (
        {"x": "X", "counts": "obsm/counts", **{n: f"obs/{n}" for n in fields[1:4]}} if ending == ".h5ad" else chosen
    )
    found = zl.ingest(tmp_path / f"a{ending}", tmp_path / "again", fields=chosen).read(slice(None), fields)
    for name in fields:
        np.testing.assert_array_equal(found[name], arrays[name][repo.manifest().rows("test")], name)


# Cells


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("cells"), np.random.default_rng(0)
    counts = scipy.sparse.csr_matrix(rng.poisson(0.1, (40, 50)).astype("f4"))
    obs = pd.DataFrame({"type": pd.Categorical(["T", "B"] * 20, ["T", "B"]), "depth": np.arange(40)})
    obs.index = pd.Index([f"AC{number}-1" for number in rng.permutation(40)], name="well")
    var = pd.DataFrame({"symbol": [f"s{n}" for n in range(50)], "variable": np.arange(50) % 2 == 0, "mean": 0.5})
    var.index = [f"gene{number}" for number in range(50)]
    source = anndata.AnnData(counts, obs, var, obsm={"X_pca": rng.random((40, 50))}, layers={"spliced": counts * 2})
    source.raw = anndata.AnnData(counts[:, :7], var=var[:7])
    repo = zl.write(source, folder / "repo")
    repo = repo.add_fields({"embedding": rng.random((40, 4)), "denoised": rng.random((40, 50))})
    repo.split({"train": 0.7, "test": 0.3})
    source.write_h5ad(folder / "source.h5ad")
    return repo, source, folder / "source.h5ad"


@pytest.mark.parametrize("in_memory", [False, True])
def test_cells_come_back_as_they_were(cells, tmp_path, in_memory):
    repo, source, _ = cells
    repo.export(tmp_path / "a.h5ad", "test")
    found = repo.to_anndata("test") if in_memory else anndata.read_h5ad(tmp_path / "a.h5ad")
    rows = repo.manifest().rows("test")
    expected = source[rows].copy()
    pd.testing.assert_frame_equal(found.obs[["type", "depth"]], expected.obs, check_names=False)
    pd.testing.assert_frame_equal(found.var, source.var)
    pd.testing.assert_frame_equal(found.raw.var, source.raw.var)
    for ours, theirs in zip(*((each.X, each.layers["spliced"], each.raw.X) for each in (found, expected))):
        assert (ours != theirs).nnz == 0
    assert ({*found.obsm}, {*found.layers} - {None}) == ({"X_pca", "embedding"}, {"spliced", "denoised"})
    np.testing.assert_array_equal(found.obsm["embedding"], repo.read(rows)["embedding"])
    found.write_h5ad(tmp_path / "again.h5ad")


def test_an_embedding_alone_is_in_obsm_beside_the_names_of_the_cells(cells, tmp_path):
    _, source, path = cells
    repo = zl.ingest(path, tmp_path / "repo").add_fields({"z": np.ones((40, 3))})
    repo.export(tmp_path / "a.h5ad", fields="z")
    found = anndata.read_h5ad(tmp_path / "a.h5ad")
    pd.testing.assert_index_equal(found.obs_names, source.obs_names)
    assert (found.X, found.obsm["z"].shape) == (None, (40, 3))
    pd.testing.assert_frame_equal(repo.to_anndata(fields="spliced").var, source.var)


# Weather


@pytest.fixture(scope="module")
def weather(tmp_path_factory):
    rng = np.random.default_rng(0)
    attributes = {"units": "K", "long_name": "température", "range": [1.5, 2], "n": 3, "empty": "", "tags": ["a", "b"]}
    source = xr.Dataset(
        {
            "z": (("time", "level", "lat", "lon"), rng.random((12, 2, 3, 4), "f4"), attributes),
            "t2m": (("time", "lat", "lon"), rng.random((12, 3, 4))),
            "orography": (("lat", "lon"), rng.random((3, 4)), {"units": "m"}),
        },
        {
            "time": pd.date_range("2020-01-01", periods=13, freq="6h").delete(5),
            "level": ("level", [500, 850], {"units": "hPa"}),
            "lat": [30.0, 20.0, 10.0],
            "lon": np.arange(4, dtype="f4"),
            "zone": ("lat", ["north", "middle", "south"]),
            "height": 2.0,
        },
        {"title": "weather"},
    )
    return zl.write(source, tmp_path_factory.mktemp("weather") / "repo"), source


def test_netcdf_is_the_dataset_that_was_written(weather, tmp_path):
    repo, source = weather
    repo.export(tmp_path / "a.nc")
    with xr.open_dataset(tmp_path / "a.nc") as found:
        xr.testing.assert_identical(found.drop_vars(["_row", "source_file", "source_row"]), source)
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        assert {name: len(dim) for name, dim in file.dimensions.items()} == dict(source.sizes)
        assert str(netCDF4.num2date(file["time"][1], file["time"].units)) == "2020-01-01 06:00:00"


def test_one_field_comes_with_its_times_and_coordinates(weather, tmp_path):
    repo, source = weather
    repo.export(tmp_path / "a.nc", fields=["t2m", "orography"])
    with xr.open_dataset(tmp_path / "a.nc") as found:
        where = {"time": "2020-01-02", "lat": 20}
        xr.testing.assert_identical(found.sel(where).drop_vars("_row"), source[["t2m", "orography"]].sel(where))
    with pytest.raises(zl.ZarrloaderError, match="orography.*Export it to .nc"):
        repo.export(tmp_path / "a.npz", fields=["t2m", "orography"])


@pytest.mark.parametrize(("days", "dimension"), [([*range(30), 0], "sample"), ([*range(1, 31), 0], "time")])
def test_time_is_the_dimension_only_if_it_tells_the_rows_apart(tmp_path, days, dimension):
    times = np.array(days, "M8[D]")
    zl.write({"y": np.arange(31), "time": times}, tmp_path / "repo").export(tmp_path / "a.nc", fields="y")
    with xr.open_dataset(tmp_path / "a.nc") as found:
        assert found["y"].dims == found["time"].dims == (dimension,)
        np.testing.assert_array_equal(found["time"], times)


def test_parquet_has_the_names_of_features(tmp_path):
    zl.write({"x": pd.DataFrame({"age": [1], "income": [2]})}, tmp_path / "repo").export(tmp_path / "a.parquet")
    assert json.loads(pq.read_schema(tmp_path / "a.parquet").field("x").metadata[b"features"]) == ["age", "income"]


def test_ingest_reads_a_sparse_field_and_those_beside_it_from_an_npz(kinds, tmp_path):
    kinds.export(tmp_path / "a.npz", fields=["wide", "small"])
    found, expected = zl.ingest(tmp_path / "a.npz", tmp_path / "again").read(slice(None)), kinds.read(slice(None))
    assert_same(found["x"], expected["wide"], "wide")
    assert_same(found["small"], expected["small"], "small")
