"""Files with different feature names."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import zarrloader as zl
from tests.support import everything, run_printed


def values(genes, first, kept=None, fill=0):
    """Two rows, in which each value tells its row and its gene."""
    return np.array(
        [[1000 * row + ord(g) if g in genes else fill for g in kept or genes] for row in (first, first + 1)]
    )


def write(path, genes, first, kind="dense", dtype="f4"):
    path.parent.mkdir(exist_ok=True)
    x = values(genes, first).astype(dtype)
    if kind == "loom":
        with h5py.File(path.with_suffix(".loom"), "w") as file:
            file["matrix"], file["layers/twice"] = x.T, 2 * x.T
            file["row_attrs/Gene"] = np.array(list(genes), "S")
        return
    x = {"dense": np.asarray, "csr": scipy.sparse.csr_matrix, "csc": scipy.sparse.csc_matrix}[kind](x)
    cells = anndata.AnnData(x, var=pd.DataFrame(index=list(genes)), layers={"twice": 2 * x})
    cells.write_h5ad(path.with_suffix(".h5ad"))


@pytest.mark.parametrize(("kind", "fill"), [("dense", np.nan), ("loom", np.nan), ("csr", 0), ("csc", 0)])
@pytest.mark.parametrize(("features", "kept"), [("common", "qr"), ("all", "pqrts")])
def test_common_and_all(tmp_path, load, kind, fill, features, kept):
    write(tmp_path / "raw/a", "pqr", 0, kind, "i4"), write(tmp_path / "raw/b", "trsq", 2, kind, "i4")
    found = load(tmp_path / "raw", features=features)
    expected = np.concatenate([values("pqr", 0, kept, fill), values("trsq", 2, kept, fill)])
    np.testing.assert_array_equal(found["x"], expected)
    np.testing.assert_array_equal(found["twice"], 2 * expected)
    assert load.repo.feature_names("x") == load.repo.feature_names("twice") == list(kept)
    assert load.repo.verify(sources=True) == []

    write(tmp_path / "raw/c", "rzq", 4, kind, "i4")
    repo = zl.ingest(tmp_path / "raw", load.repo.path, append=True)
    np.testing.assert_array_equal(everything(repo, "x")[4:], values("rzq", 4, kept, fill))
    assert repo.feature_names("x") == list(kept) and repo.verify(sources=True) == []


def test_the_error_has_a_command_for_each(tmp_path):
    write(tmp_path / "raw/a", "pqr", 0), write(tmp_path / "raw/b", "qrs", 2)
    with pytest.raises(zl.ZarrloaderError, match="(?s)only one of them has p, s.*common\n.*--features all$") as error:
        zl.ingest(tmp_path / "raw", tmp_path / "repo")
    run_printed(error.value, "--features common")
    assert zl.open(tmp_path / "repo").feature_names("x") == ["q", "r"]

    write(tmp_path / "raw/c", "rz", 4)
    with pytest.raises(zl.ZarrloaderError, match="--features all --append$"):
        zl.ingest(tmp_path / "raw", tmp_path / "repo", append=True)


def test_picks_come_first_and_integers_get_zeros(tmp_path, load):
    write(tmp_path / "raw/a", "pqr", 0), write(tmp_path / "raw/b", "zsqr", 2)
    found = load(tmp_path / "raw", fields={"x": "X[:, 1:3]"}, features="all", dtype={"x": "int32"})
    assert found["x"].tolist() == [*values("qr", 0, "qrs").tolist(), *values("sq", 2, "qrs").tolist()]
    assert load.repo.verify(sources=True) == []


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_repeated_names_are_never_matched(tmp_path, load, refused):
    write(tmp_path / "raw/a", "pqqr", 0), write(tmp_path / "raw/b", "rqp", 2)
    refused(tmp_path / "raw", "repeat, such as q", "--features common", features="all")
    assert load(tmp_path / "raw", features="common")["x"].tolist() == [
        *values("pr", 0).tolist(),
        *values("pr", 2).tolist(),
    ]


def test_dense_integers_in_the_store_cannot_take_nan(tmp_path, load):
    write(tmp_path / "raw/a", "pqr", 0, dtype="i4")
    load(tmp_path / "raw")
    write(tmp_path / "raw/b", "qr", 2, dtype="i4")
    with pytest.raises(zl.ZarrloaderError, match="--dtype x=int32"):
        zl.ingest(tmp_path / "raw", load.repo.path, append=True, features="all")
