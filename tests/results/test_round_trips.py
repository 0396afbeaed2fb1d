"""Exported files that are later given to an ingest or to ``add_fields``."""

import anndata
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zarrloader as zl
from tests.support import small_write

X = np.arange(24, dtype="f4").reshape(6, 4)


def save(path):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".h5ad":
        cells = pd.DataFrame(index=[f"{path.stem}{number}" for number in range(6)])
        anndata.AnnData(X, cells, pd.DataFrame({"symbol": list("abcd")}, list("ABCD"))).write_h5ad(path)
    else:
        pd.DataFrame(X, columns=list("abcd")).to_csv(path, index=False)


@pytest.mark.parametrize("ending", [".h5ad", ".csv"])
def test_exports_among_the_sources_are_no_samples(tmp_path, caplog, ending):
    folder = tmp_path / "data"
    save(folder / f"cells{ending}")
    repo = zl.ingest(folder, tmp_path / "repo")
    for name in ("a.h5ad", "b.csv", "c.parquet", "d.nc", "rows/{_row}.npz"):
        repo.export(folder / name)
    assert len(zl.ingest(folder, tmp_path / "repo")) == len(zl.ingest(folder, tmp_path / "repo", append=True)) == 6
    assert zl.ingest(folder, tmp_path / "anew").categories("source_file") == [f"cells{ending}"]
    assert "Passed over 10 exports among the sources: " in caplog.text
    named = [folder, folder / ("a.h5ad" if ending == ".h5ad" else "b.csv")]
    assert len(zl.ingest(named, tmp_path / "named")) == len(zl.ingest(named, tmp_path / "named")) == 12
    assert len(zl.ingest(named, tmp_path / "repo")) == 6  # a copy of what it has


def test_a_folder_of_exports_is_data_and_can_grow(tmp_path):
    for number in range(2):
        small_write({"x": X + number}, tmp_path / str(number)).export(tmp_path / "out" / f"{number}.parquet")
        (tmp_path / "out" / "README.md").write_text("Exports")
        assert len(zl.ingest(tmp_path / "out", tmp_path / "out" / "repo", append=True)) == 6 * (number + 1)


def test_netcdf_has_default_fill_values_as_numbers_and_missing_texts_as_missing(tmp_path):
    kinds = ["i1", "u1", "i2", "u2", "i4", "u4", "i8"]
    fills = {kind: np.array([1, netCDF4.default_fillvals[kind], 2], kind) for kind in kinds}
    texts = {"with_empty": ["", None, "NA"], "without": ["a", None, "b"]}
    repo = small_write(fills | texts | {"plain": np.arange(3, dtype="u2")}, tmp_path / "repo")
    with pytest.raises(zl.ZarrloaderError, match="cannot hold i8, because NetCDF takes its value -92"):
        repo.export(tmp_path / "a.nc")
    del fills["i8"]
    repo.export(tmp_path / "a.nc", fields=[*fills, *texts, "plain"])
    again = zl.ingest(tmp_path / "a.nc", tmp_path / "again").read(slice(None))
    with netCDF4.Dataset(tmp_path / "a.nc") as file, xr.open_dataset(tmp_path / "a.nc") as dataset:
        for name, values in fills.items():
            for found in (file[name][:], dataset[name].values, again[name]):
                assert (found.tolist(), found.dtype.kind) == (values.tolist(), values.dtype.kind)
        assert dataset["plain"].dtype == "u2"
    assert {name: again[name].tolist() for name in texts} == texts


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_an_exported_table_is_taken_back_unchanged(tmp_path, name):
    waits = pd.to_timedelta(["-90 min", None, "1 days 00:00:00.000000007", "0s"])
    repo = small_write(pd.DataFrame({"wait": waits, "note": [" a ", "b\r\nc", "=e\u0301", None]}), tmp_path / "repo")
    repo.export(tmp_path / name)
    version = repo.manifest().version
    assert repo.add_fields(tmp_path / name).manifest().version == version
    (tmp_path / "fix.csv").write_text("_row,wait\n1,2 h\n")
    fixed = repo.add_fields(tmp_path / "fix.csv", replace=True).read([0, 1], "wait")["wait"]
    assert (fixed == pd.to_timedelta(["-90 min", "2 h"])).all()


def test_an_anndata_with_an_added_layer_is_taken_back(tmp_path):
    save(tmp_path / "cells.h5ad")
    repo = zl.ingest(tmp_path / "cells.h5ad", tmp_path / "repo").map(lambda batch: {"denoised": batch["x"] / 2})
    cells = repo.to_anndata()[::-1].copy()
    cells.obsm["X_new"] = cells.X[:, :2]
    assert (repo.add_fields(cells).read(slice(None))["X_new"] == X[:, :2]).all()
    with pytest.raises(zl.ZarrloaderError, match="is not a table. Open it with anndata"):
        repo.add_fields(tmp_path / "cells.h5ad")
