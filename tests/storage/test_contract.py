"""What every kind of storage must do alike."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zarrloader as zl
from tests.support import digests, everything, rows_of, same_bits, small_ingest, write_parts
from zarrloader.storage import open_storage


def upload(folder, url):
    storage = open_storage(url)
    for path in sorted(folder.rglob("*.*")):
        storage.write(path.relative_to(folder).as_posix(), path.read_bytes())


def test_objects_and_ranges(place):
    storage = pickle.loads(pickle.dumps(open_storage(place)))
    assert storage.is_empty("ignored") and storage.list() == {}
    key = "a b/é [1] 100%.bin"
    storage.write(key, b"0123456789")
    assert storage.read(key) == b"0123456789"
    assert storage.stat(key).size == 10 and storage.stat("a b") is None and storage.stat("nothing") is None
    with storage.open(key) as reader:
        assert [reader.read(2, 3), reader.read(8, 9), reader.read(20, 2)] == [b"234", b"89", b""]
        buffers = [bytearray(4), bytearray(9)]
        assert reader.read_into(1, buffers) == 9 and buffers[0] + buffers[1][:5] == b"123456789"
    with pytest.raises(FileNotFoundError):
        storage.read("nothing")
    assert not storage.is_empty("ignored") and storage.is_empty("a b")


def test_listing_moving_and_deleting(place):
    storage = open_storage(place)
    keys = [f"many/{i}" for i in range(60)]
    for key in [*keys, "many-more/0"]:
        storage.write(key, key.encode())
    assert sorted(storage.list("many")) == sorted(keys)
    storage.move([("many/0", "many-more/0")])
    storage.delete([*keys[1:], "never there"])
    assert list(storage.list()) == ["many-more/0"] and storage.child("many-more").read("0") == b"many/0"


def test_exactly_one_creator_wins(place):
    storage = open_storage(place)
    assert storage.create("first", b"a") and not storage.create("first", b"b")
    with ThreadPoolExecutor(1 if place.startswith("s3") else 8) as pool:  # moto's own check is not atomic
        won = list(pool.map(lambda i: storage.create("race", b"%d" % i), range(8)))
    assert sum(won) == 1 and storage.read("race") == b"%d" % won.index(True)


def test_a_streamed_object_appears_whole_or_not_at_all(place):
    storage, data = open_storage(place), np.random.default_rng(0).bytes(18 << 20)
    with pytest.raises(KeyError), storage.writer("big") as write:
        write([data[:100]])
        raise KeyError
    assert storage.list() == {}
    with storage.writer("big") as write:
        write([data[:5], data[5:]])
        assert storage.stat("big") is None
    assert storage.read("big") == data


def test_a_repository_through_its_whole_life(place, tmp_path):
    arrays = write_parts(tmp_path / "raw", 200, 2, sparse=True)
    upload(tmp_path / "raw", f"{place}/raw")
    settings = {"chunk_bytes": 2048, "shard_bytes": 32768}
    repo = small_ingest(f"{place}/raw/part_*.npz", f"{place}/repo", **settings)
    assert digests(repo) == digests(small_ingest(tmp_path / "raw", tmp_path / "local", **settings))
    manifest = repo.split({"train": 0.75, "test": 0.25}, window="8KB", epochs=1)
    assert rows_of(repo.loader("train", 32, return_rows=True)) == manifest.order("train", 0).tolist()

    more = write_parts(tmp_path / "more", 50, 1, first=2, sparse=True)
    upload(tmp_path / "more", f"{place}/raw")
    grown = zl.ingest(f"{place}/raw", f"{place}/repo", append=True)
    same_bits(everything(grown, "counts"), np.concatenate([arrays["counts"], more["counts"]]))
    same_bits(everything(repo, "x"), arrays["x"])
    assert grown.verify(sources=True) == []

    replaced = zl.ingest(f"{place}/raw/part_2.npz", f"{place}/repo", overwrite=True)
    same_bits(everything(replaced, "x"), more["x"])
    assert replaced.manifest().version == 1 and not open_storage(f"{place}/repo").list("_staging")


def test_bucket_to_bucket_on_an_emulator_that_we_did_not_write(emulator, tmp_path):
    arrays = write_parts(tmp_path / "raw", 300, 3)
    upload(tmp_path / "raw", "gs://bucket/raw")
    repo = zl.ingest("gs://bucket/raw", "gs://bucket/repo")
    batches = list(repo.loader("all", 64, return_rows=True))
    assert sorted(rows_of(batches)) == list(range(300))
    same_bits(np.concatenate([batch["x"] for batch in batches]), arrays["x"][rows_of(batches)])
