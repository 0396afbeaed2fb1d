"""A healthy file that is not read is not called damaged, and its refusal names a way in."""

import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import zarrloader as zl


def bzip2_npz(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_BZIP2) as archive, archive.open("x.npy", "w") as member:
        np.save(member, np.ones((3, 2)))


def sparse_vector(path):
    parts = {"format": "coo", "shape": [5], "data": [1.0], "coords": [[2]]}
    np.savez(path, **parts)


def deep_groups(path):
    with h5py.File(path, "w") as file:
        file["g/" * 40 + "x"] = np.ones((3, 2))


def loom_of_volumes(path):
    with h5py.File(path, "w") as file:
        file["matrix"], file["col_attrs/label"] = np.ones((3, 2, 2)), np.arange(2)


def deep_structs(path):
    nested = {"x": np.ones((3, 2))}
    for _ in range(40):
        nested = {"inner": nested}
    scipy.io.savemat(path, nested)


@pytest.mark.parametrize(
    ("save", "name", "advice"),
    [
        (bzip2_npz, "a.npz", "Unpack"),
        (sparse_vector, "a.npz", "Reshape"),
        (deep_groups, "a.h5", "h5copy"),
        (loom_of_volumes, "a.loom", "zl.write"),
        (deep_structs, "a.mat", "plain arrays"),
    ],
)
def test_the_refusal_names_a_way_in(tmp_path, save, name, advice):
    save(tmp_path / name)
    with pytest.raises(zl.ZarrloaderError, match=advice) as error:
        zl.ingest(tmp_path / name, tmp_path / "r")
    assert "damaged" not in str(error.value) and "Replace the file" not in str(error.value)
