"""PyTables keeps booleans as bit fields: of one bit since 3.12, and of eight before."""

import h5py
import numpy as np
import pandas as pd
import pytest
import tables

from tests.support import same_bits
from zarrloader.sources.hdf5.handles import attribute

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(900, 4)).astype("f4")
FLAGS = RANDOM.random((900, 3)) < 0.4


def bit_field(bits):
    """h5py cannot set a bit field's precision, which is at the end of its encoded form."""
    return h5py.h5t.decode(h5py.h5t.STD_B8LE.encode()[:-2] + bits.to_bytes(2, "little"))


@pytest.mark.parametrize("rows", [5, 900])
@pytest.mark.parametrize("library", ["zlib", "blosc"])
def test_arrays_of_booleans(tmp_path, load, rows, library):
    flags, filters = FLAGS[:rows], tables.Filters(3, library)
    with tables.open_file(tmp_path / "a.h5", "w") as file:
        file.create_array("/", "x", X[:rows])
        file.create_array("/", "whole", flags)
        file.create_carray("/", "packed", obj=flags, filters=filters, chunkshape=(4, 2))
        file.create_earray("/", "atoms", tables.BoolAtom(shape=(3,)), (0,), filters=filters).append(flags)
        file.create_array("/", "single", np.True_)
    found = load(tmp_path)
    for name in ("whole", "packed", "atoms"):
        np.testing.assert_array_equal(found[name], flags)
    assert load.repo.verify(sources=True) == []


@pytest.mark.parametrize("rows", [3, 900])
def test_booleans_in_the_columns_of_a_table(tmp_path, load, rows):
    records = np.zeros(
        900, [("x", "f4", 4), ("flag", "?"), ("three", "?", 3), ("inner", [("deep", "?")]), ("name", "S4")]
    )
    records["x"], records["flag"], records["three"], records["inner"]["deep"] = X, FLAGS[:, 0], FLAGS, FLAGS[:, 1]
    records["name"] = np.arange(900).astype("S4")
    with tables.open_file(tmp_path / "a.h5", "w") as file:
        file.create_table("/", "t", records[:rows], filters=tables.Filters(3))
    found = load(tmp_path, fields={"x": "t.x", "flag": "t.flag", "three": "t.three", "deep": "t.inner.deep"})
    for name, expected in {"x": X, "flag": FLAGS[:, 0], "three": FLAGS, "deep": FLAGS[:, 1]}.items():
        np.testing.assert_array_equal(found[name], expected[:rows])


@pytest.mark.parametrize(
    "options", [{}, {"complevel": 3}, {"format": "table"}, {"format": "table", "data_columns": True}]
)
def test_booleans_in_a_pandas_store(tmp_path, load, options):
    frame = pd.DataFrame({"a": X[:, 0], "yes": FLAGS[:, 0], "no": FLAGS[:, 1]})
    frame.to_hdf(tmp_path / "a.h5", key="df", **options)
    found = load(tmp_path)
    for name in frame:
        same_bits(found[name], frame[name].to_numpy())


@pytest.mark.parametrize(("bits", "dtype"), [(1, bool), (8, np.uint8)])
def test_both_precisions_whichever_pytables_is_installed(tmp_path, load, bits, dtype):
    hdf5_type, flags = bit_field(bits), FLAGS[:, 0].astype(np.uint8)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = X
        space = h5py.h5s.create_simple(flags.shape)
        h5py.h5d.create(file.id, b"flag", hdf5_type, space).write(h5py.h5s.ALL, h5py.h5s.ALL, flags, hdf5_type)
        h5py.h5a.create(file.id, b"flags", hdf5_type, space).write(flags, hdf5_type)
        same_bits(attribute(file.id, b"flags"), flags.astype(dtype))
    same_bits(load(tmp_path)["flag"], flags.astype(dtype))


def test_rows_of_booleans_of_varying_length_are_not_called_damage(tmp_path, load, capsys):
    with tables.open_file(tmp_path / "a.h5", "w") as file:
        file.create_array("/", "x", X)
        masks = file.create_vlarray("/", "masks", tables.BoolAtom())
        masks.append(FLAGS[:2, 0]), masks.append(FLAGS[:5, 0])
    same_bits(load(tmp_path)["x"], X)
    assert "masks" in capsys.readouterr().err


def test_booleans_that_were_never_written_are_named(tmp_path, refused):
    with tables.open_file(tmp_path / "a.h5", "w") as file:
        file.create_array("/", "x", X)
        file.create_carray("/", "flag", tables.BoolAtom(), (900,), chunkshape=(100,))[:300] = FLAGS[:300, 0]
    refused(tmp_path, "flag", "from 300 on")
