"""A damaged file gives our error or some values: never another exception, a hang or a huge allocation."""

import gzip
import os
import random
import tracemalloc
from contextlib import closing, suppress

import nibabel
import numpy as np
import pytest
import scipy.sparse

import zarrloader as zl
from tests.support.matfiles import cell, save_mat
from zarrloader.sources.dense import read_whole
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.registry import read_contents
from zarrloader.sources.values import byte_count
from zarrloader.storage import open_storage

ROUNDS = int(os.environ.get("ZARRLOADER_FUZZ_ROUNDS", "300"))


def seed_file(kind, path):
    x, sparse = np.arange(24.0).reshape(6, 4), scipy.sparse.random(6, 9, 0.3, "csc", random_state=0)
    if kind.startswith("v"):
        variables = {"x": x, "c": x * 1j, "s": sparse, "t": np.array(["ab"] * 6)}
        nested = {"k": cell(list(x), (6, 1)), "r": {"a": x > 3, "b": cell(list("uvwxyz"), (1, 6))}}
        return save_mat(path, variables | ({} if kind == "v4" else nested), kind).read_bytes()
    if kind.startswith("nii"):
        image = nibabel.Nifti1Image(x, np.eye(4), dtype="i2").to_bytes()
        return gzip.compress(image, mtime=0) if kind == "nii.gz" else image
    with open(path, "wb") as file:
        if kind == "npy":
            for array in (x, np.zeros(6, [("a", "i2"), ("b", "U2")]), np.array({"k": 1})):
                np.save(file, array)
        elif kind == "sparse":
            scipy.sparse.save_npz(file, sparse)
        else:
            (np.savez if kind == "npz" else np.savez_compressed)(file, x=x, y=np.array(list("abcdef")))
    return path.read_bytes()


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, choice = rng.randrange(len(data)), rng.random()
        if choice < 0.6:
            data[at] = rng.choice([0, 1, 255, 57, data[at] ^ 1 << rng.randrange(8)])
        elif choice < 0.9:
            data[at - at % 4 : at - at % 4 + 4] = rng.choice([b"\xff\xff\xff\x7f", b"\xff" * 4, b"\0" * 4, b"9999"])
        else:
            del data[at + 1 :]
    return data


@pytest.mark.parametrize("kind", ["npy", "npz", "deflated", "sparse", "v4", "v5", "v7", "nii", "nii.gz"])
@pytest.mark.filterwarnings("ignore")
def test_mutated_files(tmp_path, kind):
    path, rng, refusals = tmp_path / "file.mat", random.Random(kind), 0
    original = seed_file(kind, path)
    tracemalloc.start()
    try:
        for number in range(ROUNDS):
            path.write_bytes(mutate(original, rng))
            source = Source(open_storage(tmp_path), path.name, path.name, path.stat().st_size, "")
            try:
                for variable in read_contents(source).variables:
                    # A sparse matrix may honestly be vast.
                    if byte_count(variable.data.shape, variable.data.dtype) < 1 << 20:
                        with closing(OpenSource(source)) as file, file.reporting_damage():
                            read_whole(file, variable.data)
            except zl.ZarrloaderError:
                refusals += 1
            else:
                with suppress(zl.ZarrloaderError):
                    zl.inspect(path) if number % 4 == 0 else None
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()
    assert ROUNDS / 10 < refusals < ROUNDS
