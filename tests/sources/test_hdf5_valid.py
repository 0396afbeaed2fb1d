"""Healthy HDF5 files are read, or refused for what they are."""

import ctypes
import hashlib
import pickle

import anndata
import h5py
import mudata
import numpy as np
import pandas as pd
import pytest

import zarrloader as zl
from tests.sources.test_hdf5 import write
from tests.support import same_bits
from zarrloader.sources.hdf5.pickle_literals import Opaque, read_literal

X = np.random.default_rng(0).normal(size=(50, 26)).astype("f4")
DIGESTS = [hashlib.md5(bytes([number])).digest() for number in range(50)]


@pytest.mark.parametrize("chunks", [(20, 10), (3, 3)])
@pytest.mark.parametrize("maxshape", [(50, None), (None, 26), (None, None)])
def test_any_unlimited_axis(tmp_path, load, chunks, maxshape):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=X, chunks=chunks, maxshape=maxshape, compression="gzip")
    same_bits(load(tmp_path)["x"], X)


@pytest.mark.parametrize("chunks", [(20, 10), (3, 3)])
def test_unfiltered_edge_chunks(tmp_path, load, chunks):
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk(chunks), settings.set_shuffle(), settings.set_deflate(4)
    dont_filter_partial_chunks = 2  # h5py has no call for this, but its library does
    assert (
        ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(settings.id), dont_filter_partial_chunks) == 0
    )
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        space = h5py.h5s.create_simple(X.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"x", h5py.h5t.IEEE_F32LE, space, settings))[...] = X
    same_bits(load(tmp_path)["x"], X)


@pytest.mark.parametrize("size", [8192, 1 << 20])
def test_large_user_blocks(tmp_path, load, size):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=size) as file:
        file["x"] = X
        file.create_dataset("z", data=X, compression="gzip")
    found = load(tmp_path)
    same_bits(found["x"], X), same_bits(found["z"], X)


@pytest.mark.parametrize("options", [{}, {"chunks": (7,), "compression": "gzip", "shuffle": True}])
def test_array_types(tmp_path, load, options):
    x = X.reshape(50, 2, 13)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (50,), np.dtype((">f4", (2, 13))), **options)[...] = x
    for axis in (0, 2):
        same_bits(load(tmp_path, sample_axis=axis)["x"], np.moveaxis(x, axis, 0))


def test_a_missing_filter_is_named_when_it_is_needed(tmp_path, load, refused):
    with h5py.File(write(tmp_path / "a.h5", y=np.arange(50)), "r+") as file:
        dataset = file.create_dataset("x", X.shape, "f4", chunks=X.shape, compression=499, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0, 0), b"encoded")
    refused(tmp_path, "x needs the HDF5 filter 499", "HDF5_PLUGIN_PATH")
    assert len(load(tmp_path, fields={"y": "y"})["y"]) == 50


@pytest.mark.parametrize("chunks", [(5, 26), None])
def test_a_writer_that_stopped_early(tmp_path, load, refused, capsys, chunks):
    write(tmp_path / "a.h5", x=X)
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_dataset("x", X.shape, "f4", chunks=chunks)[: 30 if chunks else 0] = 1
    refused(tmp_path, "b.h5", "never written", "--field x=x")
    assert not load(tmp_path, fields={"x": "x"})["x"][80:].any()
    assert "never written" in capsys.readouterr().err


def test_holes_are_named_and_kept(tmp_path, load, capsys):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", X.shape, "f4", chunks=(5, 13))[10:20, :13] = 1
    assert load(tmp_path)["x"].sum() == 130
    assert "18 of its 20 chunks were never written" in capsys.readouterr().err


@pytest.mark.parametrize(
    "values",
    [
        np.array(DIGESTS),
        np.array([number.to_bytes(4, "big") for number in range(50)]),
        np.array([digest.replace(b"\0", b"") for digest in DIGESTS], h5py.string_dtype("ascii")),
        np.array([b"plain \xff", b"plain \\xff"] * 25),
    ],
)
def test_binary_strings_are_not_text(tmp_path, load, values):
    write(tmp_path / "a.h5", x=X, digest=values, name=np.array([b"caf\xe9", b"tea"] * 25))
    found = load(tmp_path)
    assert found["name"][:2].tolist() == ["caf\\xe9", "tea"]
    width = 0 if values.dtype.hasobject else values.dtype.itemsize
    assert found["digest"].tolist() == [value.ljust(width, b"\0") for value in values.tolist()]


def test_binary_strings_late_in_a_column_or_several_in_a_row(tmp_path, refused):
    refused(write(tmp_path / "a.h5", x=np.arange(150), note=np.array([b"text"] * 100 + DIGESTS)), "note", "bytes")
    cameras = np.array([[9 * digest] * 2 for digest in DIGESTS])
    refused(write(tmp_path / "a.h5", action=np.arange(50), camera=cameras), "camera", "bytes")


def test_obs_and_var_do_not_make_h5ad(tmp_path, load):
    found = load(write(tmp_path / "a.h5", obs__rgb=X, var=X[:, 0]))
    same_bits(found["rgb"], X), same_bits(found["var"], X[:, 0])


@pytest.mark.filterwarnings("ignore")
def test_mudata_is_named(tmp_path, refused):
    mudata.MuData({"rna": anndata.AnnData(X)}).write(tmp_path / "a.h5mu")
    refused(tmp_path / "a.h5mu", "MuData", "rna", "write_h5ad")


@pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning")
@pytest.mark.parametrize("format", ["fixed", "table"])
def test_pandas_frames(tmp_path, load, format):
    times = pd.date_range("2020", periods=50)
    frame = pd.DataFrame(
        {"a": X[:, 0], "b é": X[:, 1], "n": np.arange(50), "yes": X[:, 2] > 0, "when": times, "span": times - times[0]}
    )
    frame = frame.assign(u=["é", None] * 25, v=[f"v{n}" for n in range(50)], zoned=times.tz_localize("CET"))
    if format == "table":
        frame["kind"] = pd.Categorical(["p", "q"] * 25, ["q", "p"])
    frame.set_axis(times.rename("day")).to_hdf(tmp_path / "a.h5", key="deep/df", format=format)
    found = load(tmp_path)
    for name in ("a", "b é", "n", "yes", "when", "span"):
        same_bits(found[name], frame[name].to_numpy())
    for name in {"u", "v", "kind"} & set(frame):
        assert found[name].tolist() == [None if pd.isna(text) else text for text in frame[name]]
    (
        same_bits(found["zoned"], frame["zoned"].dt.tz_convert(None).to_numpy()),
        same_bits(found["day"], times.to_numpy()),
    )
    assert load.repo.verify(sources=True) == []


@pytest.mark.parametrize("format", ["fixed", "table"])
def test_wide_frames_and_series(tmp_path, load, format):
    wide = np.tile(X, 5)
    pd.DataFrame(wide).to_hdf(tmp_path / "a.h5", key="df", format=format)
    pd.Series(np.arange(50), name="label").to_hdf(tmp_path / "a.h5", key="s", format=format)
    found = load(tmp_path)
    same_bits(found["x"], wide), same_bits(found["label"], np.arange(50))
    assert "index" not in found and load.repo.feature_names("x")[-1] == "129"


class Announces:
    def __reduce__(self):
        return print, ("unpickled",)


@pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning")
def test_pickled_objects_are_named_and_never_loaded(tmp_path, load, refused, capsys):
    pd.DataFrame({"a": X[:2, 0], "thing": [Announces(), Announces()]}).to_hdf(tmp_path / "a.h5", key="df")
    refused(tmp_path, "df/thing", "pandas", "numpy.savez", "--field a=df/a")
    same_bits(load(tmp_path, fields={"a": "a"})["a"], X[:2, 0])
    assert isinstance(read_literal(pickle.dumps(Announces())), Opaque)
    assert "unpickled" not in capsys.readouterr().out
    assert zl.inspect(tmp_path)["formats"] == {"pandas": 1}


@pytest.mark.parametrize("format", ["fixed", "table"])
@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_durations_are_what_pandas_reads_back(tmp_path, load, format, unit):
    """The fixed format of pandas 2 does not record their unit."""
    spans = pd.to_timedelta([1, None, 90], unit="s").as_unit(unit)
    pd.DataFrame({"a": [1.0, 2, 3], "span": spans}).to_hdf(tmp_path / "a.h5", key="df", format=format)
    expected = spans if format == "table" else pd.read_hdf(tmp_path / "a.h5")["span"]
    np.testing.assert_array_equal(load(tmp_path)["span"], expected.to_numpy())
