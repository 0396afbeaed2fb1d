import struct

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

from tests.support import same_bits
from tests.support.matfiles import VERSIONS, cell, save_mat

rng = np.random.default_rng(0)
versions = pytest.mark.parametrize("version", VERSIONS)


@versions
@pytest.mark.parametrize("shape", [(1, 5), (5, 1)])
def test_samples_last_with_labels_either_way(tmp_path, load, version, shape):
    x, y = rng.random((4, 4, 3, 5)), np.arange(1.0, 6).reshape(shape)
    found = load(save_mat(tmp_path / "a.mat", {"X": x, "y": y}, version))
    same_bits(found["X"], np.moveaxis(x, 3, 0)), same_bits(found["y"], y.reshape(5))


def test_versions_mix_whatever_the_text_header_says(tmp_path, load):
    x = rng.random((4, 20, 30))
    for i, version in enumerate(["v5", "v7", "v7.3", "v7.3"]):
        path = save_mat(tmp_path / f"{i}.mat", {"X": x[i]}, version)
    path.write_bytes(b"MATLAB 7.0" + path.read_bytes()[10:])
    same_bits(load(tmp_path)["X"], x.reshape(80, 30))
    same_bits(load(tmp_path, sample_axis="none")["X"], x)


@versions
def test_a_file_with_one_sample_has_lost_its_last_axis(tmp_path, load, version):
    x = rng.random((4, 6, 3))
    save_mat(tmp_path / "a.mat", {"X": x[:, :, :2], "y": np.array([[1.0, 2]])}, version)
    save_mat(tmp_path / "b.mat", {"X": x[:, :, 2], "y": np.array([[3.0]])}, version)
    found = load(tmp_path, sample_axis=-1)
    same_bits(found["X"], np.moveaxis(x, 2, 0))
    assert found["y"].tolist() == [1, 2, 3]


@versions
def test_classes_are_kept(tmp_path, load, version):
    base = rng.random((70, 3))
    arrays = {"c": base + 2j * base, "s": (base - 1j).astype("c8"), "b": base < 0.5, "i": (base * 99).astype("i2")}
    found = load(save_mat(tmp_path / "a.mat", arrays, version))
    for name, expected in arrays.items():
        same_bits(found[name], expected)


def test_version_4(tmp_path, load):
    x, sparse = rng.random((6, 3)), scipy.sparse.random(6, 40, 0.2, random_state=0)
    variables = {"x": x, "c": x * 1j, "s": sparse, "t": np.array(["ab ", "cde"] * 3), "n": np.ones((6, 1), "u1")}
    found = load(save_mat(tmp_path / "a.mat", variables, "v4"), sample_axis=0)
    same_bits(found["x"], x), same_bits(found["c"], x * 1j), same_bits(found["s"], sparse.toarray())
    assert found["t"].tolist() == ["ab", "cde"] * 3 and found["n"].dtype == np.float64


@pytest.mark.parametrize("order", "<>")
def test_doubles_stored_as_bytes(tmp_path, load, order):
    def element(kind, data):
        return struct.pack(f"{order}II", kind, len(data)) + data + b"\0" * (-len(data) % 8)

    parts = [
        (6, struct.pack(f"{order}II", 6, 0)),
        (5, struct.pack(f"{order}ii", 2, 3)),
        (1, b"X"),
        (2, bytes(range(6))),
    ]
    header = b"MATLAB 5.0".ljust(124) + struct.pack(f"{order}HH", 0x100, 0x4D49)
    (tmp_path / "a.mat").write_bytes(header + element(14, b"".join(element(*part) for part in parts)))
    same_bits(load(tmp_path / "a.mat")["X"], scipy.io.loadmat(tmp_path / "a.mat", mat_dtype=True)["X"].astype("=f8"))


@pytest.mark.parametrize("dtype", ["f8", "?", "c16"])
@pytest.mark.parametrize("version", ["v7", "v7.3"])
def test_sparse(tmp_path, load, version, dtype):
    matrix = scipy.sparse.random(40, 50, 0.1, "csc", random_state=0).astype(dtype)
    path = save_mat(tmp_path / "a.mat", {"S": matrix} if version == "v7" else {"n": np.ones((1, 1))}, version)
    if version == "v7.3":
        with h5py.File(path, "r+") as file:
            stored = {"f8": "f8", "?": "u1", "c16": [("real", "f8"), ("imag", "f8")]}[dtype]
            file["S/data"], file["S/ir"] = matrix.data.view(stored), matrix.indices.astype("u8")
            file["S/jc"] = matrix.indptr.astype("u8")
            file["S"].attrs.update(MATLAB_class=np.bytes_("logical" if dtype == "?" else "double"), MATLAB_sparse=40)
    same_bits(load(path)["S"], matrix.toarray())
    same_bits(load(path, sample_axis=1)["S"], matrix.toarray().T)


@versions
def test_cells_chars_and_structs(tmp_path, load, version):
    x, words = rng.random((6, 20, 7)), ["cat", "dög", "日本", "cat", "b", "NA"]
    records = np.zeros((1, 6), [("image", object), ("kind", object), ("score", object)])
    for i in range(6):
        records[0, i] = x[i], words[i], np.array([[i / 2]])
    variables = {"trials": cell(list(x), (1, 6)), "names": cell(words, (6, 1)), "s": records}
    path = save_mat(tmp_path / "a.mat", variables | {"data": {"inner": {"m": x[:, 0]}}}, version)
    found = load(path)
    same_bits(found["trials"], x), same_bits(found["image"], x), same_bits(found["m"], x[:, 0])
    assert found["names"].tolist() == found["kind"].tolist() == words
    assert found["score"].tolist() == [i / 2 for i in range(6)]
    same_bits(load(path, fields={"x": "data.inner.m[:, :2]", "y": "s.kind"})["x"], x[:, 0, :2])
    grid = save_mat(tmp_path / "b.mat", {"c": cell(list(x), (3, 2))}, version)
    same_bits(load(grid, sample_axis=0, memory=40_000)["c"], x.reshape(2, 3, 20, 7).swapaxes(0, 1))


@pytest.mark.parametrize("version", ["v7", "v7.3"])
def test_a_char_matrix_is_one_text_a_row(tmp_path, load, version):
    words = np.array(["cat  ", "horse", "ox   "])
    path = save_mat(tmp_path / "a.mat", {"X": rng.random((3, 5))} | ({"y": words} if version == "v7" else {}), version)
    if version == "v7.3":
        with h5py.File(path, "r+") as file:
            file["y"] = words.view("u4").reshape(3, 5).T.astype("u2")
            file["y"].attrs["MATLAB_class"] = np.bytes_("char")
    assert load(path)["y"].tolist() == ["cat", "horse", "ox"]


@versions
def test_a_grid_of_unequal_cells_and_two_readings_are_refused(tmp_path, refused, version):
    ragged = {"c": cell([np.ones((2, n)) for n in range(1, 5)], (2, 2)), "y": np.ones((4, 1))}
    refused(save_mat(tmp_path / "a.mat", ragged, version), "a.mat", "2 x 2 grid")
    either = {"u": rng.random((5, 7)), "time": np.ones((1, 7)), "place": np.ones((1, 5))}
    refused(save_mat(tmp_path / "b.mat", either, version), "zarrloader ingest", "--sample-axis 0", "--sample-axis 1")


def test_nesting_has_a_limit(tmp_path, refused):
    value = np.ones((1, 1))
    for _ in range(40):
        value = cell([value], (1, 1))
    refused(save_mat(tmp_path / "a.mat", {"deep": value}, "v7"), "32 levels")
    with h5py.File(save_mat(tmp_path / "b.mat", {"c": cell([1.0, 2.0], (1, 2))}, "v7.3"), "r+") as file:
        file["c"][0, 0] = file["c"].ref
    refused(tmp_path / "b.mat", "loops")
