import json
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import tensorstore
import xarray as xr
import zarr

import zarrloader as zl
from tests.support import everything, flip, same_bits, small_ingest
from zarrloader.store.codecs import choose_codec

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]


@pytest.mark.parametrize("codec", ["none", "lz4", "zstd"])
def test_independent_readers_get_the_same_bits(tmp_path, codec):
    rng = np.random.default_rng(0)
    # Random bytes include NaN payloads, negative zeros and subnormals.
    arrays = {
        f"a{i}": np.frombuffer(rng.bytes(70 * 6 * np.dtype(d).itemsize), d).reshape(70, 2, 3)
        for i, d in enumerate(DTYPES)
    }
    arrays["a0"] = rng.random((70, 2, 3)) < 0.5
    arrays["zeros"] = np.zeros((70, 5))
    np.savez(tmp_path / "all.npz", **arrays, when=np.arange(70).astype("M8[s]"), name=[f"é{i}" for i in range(70)])
    repo = small_ingest(tmp_path / "all.npz", tmp_path / "repo", codec=codec)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dataset = xr.open_zarr(repo.path).load()
        group = zarr.open_group(repo.path, mode="r", use_consolidated=False)
        assert set(arrays) < set(dict(group.members()))
    for name, expected in arrays.items():
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{repo.path}/{name}"}}
        theirs = tensorstore.open(spec).result().read().result()
        for found in (everything(repo, name), dataset[name].values, group[name][:], theirs):
            same_bits(found, expected)
    assert dataset["name"].values.tolist() == [f"é{i}" for i in range(70)]
    same_bits(group["when"][:], np.arange(70).astype("M8[s]"))
    assert dataset["a1"].dims[0] == "sample"


def test_sparse_fields_and_categories_are_plain_zarr(built):
    repo, arrays = built
    group = zarr.open_group(repo.path, mode="r")
    parts = [group[f"counts/{part}"][:] for part in ("data", "indices", "indptr")]
    assert parts[2].dtype == np.int64
    same_bits(scipy.sparse.csr_array(tuple(parts), (1200, 200)).toarray(), arrays["counts"])
    assert group["_categories/label"][:][group["label"][:]].tolist() == arrays["label"].tolist()


def test_read_gives_any_rows_in_the_order_asked(built):
    repo, arrays = built
    for rows in ([1199, 0, 0, 640, -2], slice(5, 900, 7), slice(None, None, -1), [], arrays["patient"] == 3):
        found = repo.read(rows)
        for name in ("x", "counts", "patient"):
            same_bits(found[name], arrays[name][rows])
        assert found["label"].tolist() == arrays["label"][rows].tolist()
        assert found["name"].tolist() == arrays["name"][rows].tolist()
    assert [values[0] for values in repo.read([301], ["source_file", "source_row"]).values()] == ["part_1.npz", 1]
    for rows, message in (([1200], "out of range"), ([0.5], "whole row numbers")):
        with pytest.raises(zl.ZarrloaderError, match=message):
            repo.read(rows)
    with pytest.raises(zl.ZarrloaderError, match="Did you mean 'label'"):
        repo.read([0], ["lable"])


@pytest.mark.parametrize("key", ["x/c/2/0", "counts/data/c/0"])
@pytest.mark.parametrize("damage", ["flip", "index", "truncate", "empty", "delete", "swap"])
def test_damage_names_the_shard(repo, key, damage):
    path = Path(repo.path, key)
    if damage in ("flip", "index"):
        flip(path, 40 if damage == "flip" else -30)
    elif damage == "delete":
        path.unlink()
    elif damage == "swap":
        path.write_bytes(Path(repo.path, key.replace("c/2", "c/3").replace("c/0", "c/1")).read_bytes())
    else:
        path.write_bytes(path.read_bytes()[: -1 if damage == "truncate" else 0])
    for action in (everything, lambda repo: list(repo.loader("train")), lambda repo: repo.to_xarray().load()):
        with pytest.raises(zl.ZarrloaderError, match=key):
            action(zl.open(repo.path))
    assert [key in problem for problem in zl.open(repo.path).verify()] == [True]


def test_verify_names_a_flipped_bit_in_any_file(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(40, dtype="f4"), y=np.random.default_rng(0).random((40, 9)))
    repo, rng = small_ingest(tmp_path / "a.npz", tmp_path / "repo"), random.Random(0)
    assert repo.verify() == []
    for path in sorted(path for path in Path(repo.path).rglob("*") if path.is_file()):
        for offset in rng.sample(range(path.stat().st_size), 3):
            bit = 1 << rng.randrange(8)
            flip(path, offset, bit)
            try:
                problems = zl.open(repo.path).verify()
            except zl.ZarrloaderError as error:
                problems = [str(error)]
            assert any(str(path) in problem for problem in problems), (path, offset, problems)
            flip(path, offset, bit)


def test_a_later_format_is_refused_by_name(repo):
    root = json.loads(Path(repo.path, "zarr.json").read_text())
    root["attributes"]["zarrloader"] = {"format": 7}
    Path(repo.path, "zarr.json").write_text(json.dumps(root))
    with pytest.raises(zl.ZarrloaderError, match="format 7.*Upgrade"):
        zl.open(repo.path)


def test_the_codec_suits_the_values():
    rng = np.random.default_rng(0)
    noise, counts = rng.integers(0, 256, 1 << 17, np.uint8), rng.integers(0, 200, 1 << 15)
    few = rng.choice(np.array([3, 90, 200], np.uint8), 1 << 17)
    chosen = [choose_codec("auto", [values])[0].name for values in (noise, counts, few)]
    assert chosen == ["none", "lz4", "zstd"]
    skewed = rng.binomial(255, 0.5, 1 << 17).astype(np.uint8)
    assert [choose_codec("auto", [skewed], ratio)[0].name for ratio in (1.0, 0.65)] == ["none", "zstd"]
    fifth = np.where(np.arange(1 << 17) % 1000 < 200, 0, noise).astype(np.uint8)  # LZ4 saves a fifth
    assert [choose_codec("auto", [fifth], ratio)[0].name for ratio in (1.0, 0.8)] == ["none", "lz4"]


@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_counts_are_stored_narrow_and_wide_values_can_follow(tmp_path, dtype):
    rng = np.random.default_rng(0)
    counts = (rng.geometric(0.55, (700, 2000)) * (rng.random((700, 2000)) < 0.1)).astype(dtype)
    counts[600:, 7] = [2**30, -1] * 50
    first, later = ({"x": scipy.sparse.csr_array(part)} for part in (counts[:600], counts[600:]))
    repo = zl.write(first, tmp_path / "repo")
    assert repo.info()["id"] == zl.write(first, tmp_path / "plain", codec="none").info()["id"]

    repo = zl.write(later, tmp_path / "repo", append=True)
    same_bits(everything(repo, "x"), counts)
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{repo.path}/x/data"}}
    for found in (zarr.open_array(f"{repo.path}/x/data")[:], tensorstore.open(spec).result().read().result()):
        same_bits(found, counts[counts != 0])
    assert '"bitshuffle"' in Path(repo.path, "x/data/zarr.json").read_text()
    assert repo.verify() == []
