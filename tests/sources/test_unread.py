"""Files without a header, and healthy files of formats that are not read."""

import gzip
import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest

import zarrloader as zl
from tests.support import everything, same_bits

X = np.random.default_rng(0).random((12, 2, 4)).astype("f4")


def written(write):
    out = io.BytesIO()
    write(out)
    return out.getvalue()


def checkpoint(out):
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))


TENSORS = json.dumps({"x": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
FILES = {
    "a.hdr.gz": ("NIfTI", gzip.compress(struct.pack("<i340x4s", 348, b"ni1"))),
    "a.tfrecord": ("TFRecord", bytes.fromhex("000000000000000029039807d8ea82a2")),
    "a.safetensors": ("safetensors", struct.pack("<Q", len(TENSORS)) + TENSORS + bytes(4)),
    "t10k-labels-idx1-ubyte.gz": ("IDX", gzip.compress(struct.pack(">ii", 0x801, 20) + bytes(20))),
    "a.pkl": ("pickle", pickle.dumps(X)),
    "old.pkl": ("pickle", pickle.dumps({"x": X}, 2)),
    "a.pt": ("PyTorch", written(checkpoint)),
    "a.dcm": ("DICOM", bytes(128) + b"DICM"),
    "a.fits": ("FITS", b"SIMPLE  =                    T"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_healthy_file_is_named_by_its_content_and_in_a_folder(tmp_path, load, name):
    word, data = FILES[name]
    (tmp_path / "folder").mkdir()
    disguised = tmp_path / ("file.npy.gz" if name.endswith(".gz") else "file.npy")
    disguised.write_bytes(data), (tmp_path / "folder" / name).write_bytes(data)
    for source in (disguised, tmp_path / "folder"):
        with pytest.raises(zl.ZarrloaderError) as error:
            load(source)
        message = str(error.value).replace(str(tmp_path), "")
        assert word in message and "zl.write" in message
        assert not any(blame in message for blame in ("damaged", "truncated", "Replace"))


def test_folders_of_other_things(tmp_path, refused):
    (tmp_path / "a.json").write_text('{"id": {"0": 1, "1": 2}}')
    refused(tmp_path / "a.json", "pandas.read_json")
    (tmp_path / "bare").mkdir(), X.tofile(tmp_path / "bare/x.bin")
    refused(tmp_path / "bare", "x.bin", "--raw")


def test_labels_are_not_stored_alone_and_not_left_out(tmp_path, load, refused):
    np.save(tmp_path / "labels.npy", np.arange(12))
    (tmp_path / "a.hdr.gz").write_bytes(FILES["a.hdr.gz"][1])
    refused(tmp_path, "NIfTI", "more like the data")
    (tmp_path / "labels.npy").unlink(), np.save(tmp_path / "x.npy", X)
    (tmp_path / "y.pkl").write_bytes(pickle.dumps(list(range(12))))
    refused(tmp_path, "y.pkl", "named like labels", "pickle")
    same_bits(load(tmp_path, ignore="y.pkl")["x"], X)


def test_pickled_arrays_get_advice(tmp_path, refused):
    np.save(tmp_path / "a.npy", np.array(list("abc"), object))
    refused(tmp_path / "a.npy", "pickled", "astype(str)", "Pad", "zl.write")


@pytest.mark.parametrize("dtype", ["float32", ">f4"])
def test_raw_files(tmp_path, refused, dtype):
    folder = tmp_path / "data"
    folder.mkdir(), X[:5].astype(dtype).tofile(folder / "0.npy"), X[5:9].astype(dtype).tofile(folder / "1.bin")
    refused(folder, "0.npy", "--raw")
    refused(folder, "0.npy", "whole number", raw=f"{dtype},7")
    zl.ingest(folder, tmp_path / "r", raw=f"{dtype},2,4")
    X[9:11].astype(dtype).tofile(folder / "2.dat"), np.save(folder / "3.npy", X[11:])
    repo = zl.ingest(folder, tmp_path / "r", append=True)
    same_bits(everything(repo, "x"), X)
    assert repo.verify(sources=True) == []


@pytest.mark.parametrize("start", [[0, 2, 2, 0, 2], [0x01080000], [0x00088B1F]])
def test_raw_numbers_may_begin_like_a_header(tmp_path, load, refused, start):
    values = np.array([*start, *range(100)], "<i4")
    values.tofile(tmp_path / "a.bin")
    refused(tmp_path / "a.bin", "--raw")
    same_bits(load(tmp_path / "a.bin", raw="int32")["x"], values)


@pytest.mark.parametrize("raw", ["", "8", "float32,", "float32,0", "float32,-1", "object", "U3", "flaot32", "f4,f4", 4])
def test_a_wrong_raw_option_is_refused(tmp_path, refused, raw):
    refused(tmp_path, "--raw cannot be", raw=raw)
