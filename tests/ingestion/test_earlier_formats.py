"""Stores of formats 1 and 2 record no hashes and no options, and still know their rows."""

import shutil

import numpy as np
import pytest

import zarrloader as zl
from tests import test_format_1, test_format_2
from zarrloader.rows import Csr, Dense, Ragged, Text
from zarrloader.writing.row_hashes import RowHasher


def test_a_store_of_format_1_knows_its_files_under_other_names(tmp_path):
    path, raw = shutil.copytree(test_format_1.FIXTURE / "repo.zarr", tmp_path / "repo"), tmp_path / "raw"
    raw.mkdir()
    for start, stop in ((0, 300), (300, 600), (600, 900), (900, 1000)):
        np.savez(raw / f"from_{start}.npz", **test_format_1.rows(start, stop))
    fields = zl.open(path)._store.sources()["recipes"][0]["fields"]
    assert len(zl.ingest(raw, path, fields=fields)) == 1000
    assert len(zl.ingest(raw, path, append=True)) == 1000
    with pytest.raises(zl.ZarrloaderError, match="not shuffled"):
        zl.ingest(raw, path, fields=fields, shuffle=True)
    with pytest.raises(zl.ZarrloaderError, match="already exists.*--dtype patient=int16"):
        zl.ingest(raw, path, fields=fields, dtype={"patient": "int16"})
    np.savez(raw / "new.npz", **test_format_1.rows(1000, 1010))
    assert len(zl.ingest(raw, path, append=True)) == 1010


def test_a_store_of_format_2_knows_its_writes(tmp_path):
    path = shutil.copytree(test_format_2.FIXTURE / "repo.zarr", tmp_path / "repo")
    dtype = zl.open(path)._store.sources()["recipes"][0]["dtypes"]
    assert len(zl.write(test_format_2.rows(0, 240), path, dtype=dtype)) == 288
    assert len(zl.write(test_format_2.rows(0, 240), path, append=True)) == 288
    with pytest.raises(zl.ZarrloaderError, match="other values"):
        zl.write(test_format_2.rows(1, 241), path, dtype=dtype)
    assert len(zl.write(test_format_2.rows(1, 241), path, append=True)) == 528


def test_the_hashes_that_stores_record_never_change():
    numbers = np.array([[1.0, 0.0], [0.0, -2.5]])
    slab = {
        "count": Dense(np.array([3, -1], "i2")),
        "name": Text(np.array(["ç", None], object)),
        "x": Dense(numbers),
        "sparse": Csr.from_dense(numbers),
        "bytes": Ragged.of_bytes([b"ab", b""]),
    }
    forms = [("int16", "dense"), ("object", "dense"), ("float64", "dense"), ("float64", "sparse"), ("uint8", "ragged")]
    hashes = RowHasher.from_record(dict(zip(slab, forms))).hashes(slab)
    assert hashes.tolist() == [14260923898357189999, 240760513176641085]
