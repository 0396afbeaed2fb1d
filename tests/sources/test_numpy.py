import os
import struct
import zipfile

import numpy as np
import pytest
import scipy.sparse

import zarrloader as zl
from tests.support import flip, same_bits

X = np.random.default_rng(0).standard_normal((30, 4, 3))
Y = np.arange(30)


def save_all(path, *arrays):
    with open(path, "wb") as file:
        for array in arrays:
            np.save(file, array)
    return path


class Bomb:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_several_saves_on_one_handle(tmp_path, load, capsys):
    found = load(save_all(tmp_path / "a.npy", X, Y))
    same_bits(found["x"], X), same_bits(found["y"], Y)
    found = load(save_all(tmp_path / "b.npy", X[:7], Y[:7], X[7:9], Y[7:9], X[9:], Y[9:]))
    same_bits(found["x"], X), same_bits(found["y"], Y)
    assert "joined" in capsys.readouterr().err
    same_bits(load(save_all(tmp_path / "c.npy", X[:10], X[10:20], X[20:]))["x"], X)
    found = load(save_all(tmp_path / "d.npy", *(value for pair in zip(X, Y) for value in pair)))
    same_bits(found["x"], X), same_bits(found["y"], Y)
    same_bits(load(save_all(tmp_path / "e.npy", X[:15], X[15:]), fields={"x": "0::1"})["x"], X)
    load(save_all(tmp_path / "f.npy", X, Y, np.zeros(2)))
    assert "Skipped 2" in capsys.readouterr().err


def test_batches_that_do_not_pair_up_are_refused(tmp_path, refused):
    refused(save_all(tmp_path / "a.npy", X[:7], Y[:6], X[7:], Y[6:]), "a.npy", "do not match")
    refused(save_all(tmp_path / "b.npy", X, Y[:29]), "b.npy", "30 samples")
    refused(save_all(tmp_path / "c.npy", X[:5], Y[:5], X[:5], Y[:5], X[:5]), "c.npy")


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("order", "CF")
def test_orders_byte_orders_and_header_versions(tmp_path, load, version, axis, order):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, np.asarray(X, ">f8", order=order), version)
    same_bits(load(tmp_path / "a.npy", sample_axis=axis)["x"], np.moveaxis(X, axis, 0))


def handmade(path, header, data=b""):
    path.write_bytes(b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data)
    return path


def test_a_python_2_header(tmp_path, load):
    path = handmade(tmp_path / "a.npy", "{'descr': '<i8', 'fortran_order': False, 'shape': (30L,), }\n", Y.tobytes())
    same_bits(load(path)["x"], Y)


def test_structured_arrays(tmp_path, load, refused, capsys):
    table = np.zeros(30, [*((f"f{i}", ">f8") for i in range(12)), ("class", "i8"), ("tag", "S3"), ("v", "f4", 2)])
    for i in range(12):
        table[f"f{i}"] = X.reshape(30, 12)[:, i]
    table["class"], table["tag"], table["v"] = Y, b"ab", X[:, 0, :2]
    np.save(tmp_path / "a.npy", table)
    found = load(tmp_path / "a.npy")
    same_bits(found["f3"], X[:, 1, 0]), same_bits(found["class"], Y), same_bits(found["v"], table["v"])
    assert set(found["tag"]) == {"ab"} and "--field x=f0..f11" in capsys.readouterr().err
    same_bits(load(tmp_path / "a.npy", fields={"x": "f0..f11", "y": "class"})["x"], X.reshape(30, 12))
    assert load.repo.feature_names("x")[-1] == "f11"
    refused(tmp_path / "a.npy", "one type", fields={"x": "f0..class"})


def test_column_picks(tmp_path, load, refused):
    table = np.column_stack([X.reshape(30, 12), Y % 3])
    np.save(tmp_path / "a.npy", table)
    assert "--field 'y=0[:, 12]'" in zl.inspect(tmp_path / "a.npy")["notices"][0]
    picks = {"x": "0[:, :12]", "y": "0[:, -1]", "z": "0[..., [5, 1]]", "w": "0[:, ::-3]"}
    found = load(tmp_path / "a.npy", fields=picks, dtype={"y": "int8"})
    same_bits(found["x"], table[:, :12]), same_bits(found["y"], (Y % 3).astype("i1"))
    same_bits(found["z"], table[:, [5, 1]]), same_bits(found["w"], table[:, ::-3])
    refused(tmp_path / "a.npy", "does not fit", fields={"x": "0[:, 13]"})
    refused(tmp_path / "a.npy", "Cannot read the index", fields={"x": "0[:, __import__('os')]"})
    refused(tmp_path / "a.npy", "leave it whole", fields={"x": "0[:5]"}, sample_axis=0)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_pickles_are_reported_and_never_loaded(tmp_path, load, refused, capsys, save):
    bomb = np.array({"boom": Bomb(tmp_path / "exploded")})
    save(tmp_path / "a.npz", data=X, meta=bomb, target=Y)
    same_bits(load(tmp_path / "a.npz")["data"], X)
    assert "Skipped meta: it holds pickled" in capsys.readouterr().err
    refused(tmp_path / "a.npz", "pickled", fields={"x": "meta"})
    same_bits(load(save_all(tmp_path / "b.npy", X, bomb, Y))["y"], Y)
    refused(save_all(tmp_path / "c.npy", bomb), "c.npy", "pickled")
    assert not (tmp_path / "exploded").exists()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_an_npz_is_found(tmp_path, refused, save):
    save(tmp_path / "a.npz", x=np.random.default_rng(0).random((3000, 50)))
    flip(tmp_path / "a.npz", 900_000)
    refused(tmp_path / "a.npz", "a.npz", "damaged")


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "messy", "dense"])
def test_one_matrix_in_any_form_gives_the_same_store(tmp_path, load, form):
    rng = np.random.default_rng(0)
    dense = (rng.integers(1, 5, (50, 40)) * 2 * (rng.random((50, 40)) < 0.1)).astype("f4")
    dense[[0, 7, 49]] = 0
    csr = scipy.sparse.csr_array(dense)
    if form == "dense":
        np.savez(tmp_path / "a.npz", x=dense)
    elif form == "messy":  # every entry is split in two, and each row runs backwards
        order = np.repeat(np.lexsort((-csr.indices, csr.tocoo().row)), 2)
        parts = {"data": csr.data[order] / 2, "indices": csr.indices[order], "indptr": csr.indptr * 2}
        np.savez(tmp_path / "a.npz", **parts, format=b"csr", shape=dense.shape)
    else:
        scipy.sparse.save_npz(tmp_path / "a.npz", csr.asformat(form))
    same_bits(load(tmp_path / "a.npz", memory=6000)["x"], dense)
    stored = next(iter(load.repo.loader(batch_size=50, shuffle=False, sparse=True)))["x"]
    assert (stored.indices.tolist(), stored.data.tolist()) == (csr.indices.tolist(), csr.data.tolist())
    same_bits(load(tmp_path / "a.npz", sample_axis=1, layout="dense")["x"], dense.T)


@pytest.mark.parametrize("dtype", ["f2", "f4", "c16", "?"])
def test_sparse_storage_keeps_every_bit(tmp_path, load, dtype):
    dense = np.zeros((5, 70_000), dtype)
    dense[1, 3], dense[2, 69_999], dense[4, 0] = -0.0, np.nan, 1
    np.save(tmp_path / "a.npy", dense)
    same_bits(load(tmp_path / "a.npy", layout="sparse")["x"], dense)
    assert load.repo.fields["x"].layout == "sparse"
    same_bits(next(iter(load.repo.loader(shuffle=False)))["x"], dense)


def test_broken_sparse_matrices_are_refused(tmp_path, refused):
    parts = {"data": np.ones(4), "indices": np.arange(4), "indptr": np.array([0, 2, 4]), "shape": (2, 5)}
    for change, word in (
        ({"indptr": np.array([0, 2**31 - 1, -(2**31) + 4], "i4")}, "overflowed"),
        ({"indices": np.array([0, 1, 2, 5])}, "outside"),
        ({"indptr": np.array([0, 2, 9])}, "holds 4 values"),
    ):
        np.savez(tmp_path / "a.npz", **parts | change, format="csr")
        refused(tmp_path / "a.npz", "a.npz", word)


def test_offsets_pass_two_to_the_31(tmp_path):
    """A store that holds 2**31 values takes minutes to make, so this starts its offsets there."""
    from zarrloader.storage import open_storage
    from zarrloader.writing.pending import PendingArray, StagedFrame
    from zarrloader.writing.pieces import PieceWriter

    storage = open_storage(tmp_path)
    with storage.writer("piece") as write:
        piece = PieceWriter(write)
        piece.add("indptr", np.array([5, 2**31]))
        (frame,) = piece.finish({}, {}).frames["indptr"]
    stream = PendingArray(storage, 0, [StagedFrame("piece", frame, 2**31)], np.dtype("i8"))
    assert next(stream.read(0, 2)).tolist() == [2**31 + 5, 2**32]


def test_headers_that_claim_too_much_are_refused(tmp_path, refused):
    huge = "{'descr': '<f8', 'fortran_order': False, 'shape': (1000000000000, 1000)}"
    refused(handmade(tmp_path / "a.npy", huge, b"\0" * 64), "a.npy", "claims")
    refused(handmade(tmp_path / "b.npy", "(" * 5000), "b.npy", "damaged")
    refused(handmade(tmp_path / "c.npy", "__import__('os').getcwd()"), "c.npy", "damaged")
    with zipfile.ZipFile(tmp_path / "d.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "a.npy", "x.npy")
    refused(tmp_path / "d.npz", "d.npz", "claims")
