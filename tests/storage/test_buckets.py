import asyncio
import gzip
import json
import multiprocessing
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import zarrloader as zl
from tests.support import digests, everything, flip, our_threads, rows_of, run, same_bits, small_ingest, write_parts
from zarrloader.storage import open_storage, requests

URL = "gs://bucket/repo"


@pytest.fixture
def remote(gcs, built):
    root = Path(built[0].path)
    for path in root.rglob("*"):
        if path.is_file():
            gcs.put(f"repo/{path.relative_to(root)}", path.read_bytes())
    return gcs


def epoch(repo, **options):
    with repo.loader("train", 64, return_rows=True, **options) as loader:
        return [{name: values.tobytes() for name, values in batch.items()} for batch in loader]


def test_opening_takes_a_handful_of_requests(remote):
    zl.open(URL).loader("train")
    assert len(remote.log) <= 6


def test_failed_cut_and_corrupted_replies_change_nothing(remote, built):
    remote.faults, remote.flips = 0.05, 0.03
    assert epoch(zl.open(URL)) == epoch(built[0])


def test_a_fifth_of_all_requests_failing_changes_nothing(gcs, tmp_path, monkeypatch):
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(seconds / 1000))  # gcsfs's pauses add up to minutes
    write_parts(tmp_path / "raw", 300, 3, sparse=True)
    for path in (tmp_path / "raw").iterdir():
        gcs.put(f"raw/{path.name}", path.read_bytes())
    results = []
    for gcs.faults in (0, 0.2):
        url = f"{URL}-{gcs.faults}"
        small_ingest("gs://bucket/raw/part_[01].npz", url, 1024, 16384).split({"train": 0.8, "test": 0.2}, epochs=1)
        repo = small_ingest("gs://bucket/raw", url, 1024, 16384, append=True)
        results.append((digests(repo), repo.manifest().export(), epoch(repo), repo.verify()))
    assert results[0] == results[1]


@pytest.mark.parametrize("missing", [404, 403], ids=["like GCS", "like S3"])
def test_a_reader_who_may_get_but_not_list(remote, built, missing):
    def refuse(method, name):
        return 403 if not name else None if name in remote.objects else missing

    remote.refuse = refuse
    repo = zl.open(URL)
    assert repo.manifest().version == 2 and epoch(repo) == epoch(built[0])
    assert repo.info()["manifests"] == built[0].info()["manifests"] and repo.verify() == []


def test_a_lost_race_on_a_server_that_does_not_name_the_condition(s3, tmp_path, monkeypatch):
    """MinIO answers in this way, and s3fs recognises only Amazon's reply."""
    import botocore.exceptions
    import s3fs

    async def pipe_file(*arguments, **options):
        error = {"Code": "PreconditionFailed", "Message": "At least one of the pre-conditions did not hold"}
        reply = {"Error": error, "ResponseMetadata": {"HTTPStatusCode": 412}}
        raise s3fs.errors.translate_boto_error(botocore.exceptions.ClientError(reply, "PutObject"))

    storage = open_storage(f"s3://bucket/{tmp_path.name}")
    storage.write("key", b"theirs")
    monkeypatch.setattr(s3fs.S3FileSystem, "_pipe_file", pipe_file)
    monkeypatch.setattr(requests, "PATIENCE", 1)
    assert not storage.create("key", b"ours")


def test_gzip_encoded_objects_are_named_as_such(remote, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((400, 3)))
    remote.put("raw/a.npy", (tmp_path / "a.npy").read_bytes())
    for name in ("raw/a.npy", "repo/zarr.json", "repo/x/c/0/0"):
        remote.put(name, gzip.compress(remote.objects[name][0]))
        remote.gzipped.add(name)
    for source in ("gs://bucket/raw", "gs://bucket/raw/a.npy"):
        with pytest.raises(zl.ZarrloaderError, match="a.npy: it is stored with Content-Encoding: gzip"):
            zl.ingest(source, tmp_path / "repo")
    with pytest.raises(zl.ZarrloaderError, match="x/c/0/0: it is stored with Content-Encoding: gzip"):
        zl.open(URL).read([0])


@pytest.mark.parametrize("mark", ["", "/", "_$folder$"])
def test_placeholder_objects_hide_no_folder(gcs, tmp_path, mark, capsys):
    np.save(tmp_path / "a.npy", np.zeros((4, 3)))
    for folder in ("raw", "raw/cat", "raw/dog", "repo"):
        gcs.put(folder + mark, b"")
    for name in ("cat/0", "cat/1", "dog/0", "dog/1"):
        gcs.put(f"raw/{name}.npy", (tmp_path / "a.npy").read_bytes())
    assert everything(zl.ingest("gs://bucket/raw", URL), "label").tolist() == ["cat", "cat", "dog", "dog"]
    assert "Passed over" not in capsys.readouterr().err


def test_a_server_that_goes_away_ends_in_an_error_in_time(remote, monkeypatch):
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(seconds / 1000))
    monkeypatch.setattr(requests, "PATIENCE", 1.5)
    loader = zl.open(URL).loader("train", 64)
    remote.stop()
    with pytest.raises(zl.ZarrloaderError, match=r"Cannot reach gs://bucket/repo/.*Check the URL"):
        list(loader)
    assert not our_threads()


def test_closing_does_not_wait_for_a_stalled_request(remote):
    loader = zl.open(URL).loader("train", 8)
    batches = iter(loader)
    next(batches)
    remote.latency = 3600
    batches.close()
    assert not our_threads()


def test_plain_messages_without_credentials(remote, tmp_path, monkeypatch):
    with pytest.raises(zl.ZarrloaderError, match="bucket exists"):
        zl.open("gs://elsewhere/repo")
    write_parts(tmp_path, 10, 1)
    with pytest.raises(zl.ZarrloaderError, match="bucket does not exist"):
        zl.ingest(tmp_path / "part_0.npz", "gs://elsewhere/repo")
    remote.refuse = lambda method, name: 401
    with pytest.raises(zl.ZarrloaderError, match="Provide credentials"):
        zl.open(URL)
    code = "import sys; sys.modules['gcsfs'] = None; from zarrloader.cli import main; main()"
    assert "pip install 'zarrloader[gcs]'" in run("-c", code, "info", URL, status=1).stderr
    with pytest.raises(zl.ZarrloaderError) as error:
        zl.open(URL, storage_options={"token": "/no/such/SECRET-file.json"})
    assert "SECRET" not in str(error.value)


def test_credentials_are_never_written(s3, tmp_path):
    write_parts(tmp_path, 10, 1)
    url = f"s3://bucket/{tmp_path.name}"
    repo = zl.ingest(tmp_path, url, storage_options={"key": "SECRET-key", "secret": "SECRET-secret"})
    storage = repo._store.storage
    texts = [storage.read(key) for key in storage.list()]
    texts += [json.dumps([repo.info(), repo.loader().state_dict(), repr(repo)]).encode()]
    assert len(texts) > 10 and not any(b"SECRET" in text for text in texts)


def test_small_sources_are_listed_once(gcs, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(6.0).reshape(2, 3))
    gcs.page_size = 1000
    for i in range(120):
        gcs.put(f"raw/{i % 2}/{i}.npy", (tmp_path / "a.npy").read_bytes())
    assert len(zl.ingest("gs://bucket/raw", tmp_path / "repo")) == 120
    assert len(gcs.log) - len(gcs.downloads()) <= 4


@pytest.mark.parametrize("kind", ["npy", "npz", "fortran", "loom"])
def test_a_large_source_is_not_fetched_once_for_each_shard(gcs, tmp_path, kind):
    x, path = np.random.default_rng(0).random((4096, 400)), tmp_path / f"big.{kind.replace('fortran', 'npy')}"
    if kind == "loom":
        with h5py.File(path, "w") as file:
            file.create_dataset("matrix", data=x.T, chunks=(64, 64))
            file["col_attrs/n"] = np.arange(len(x))
    elif kind == "npz":
        np.savez_compressed(path, x=x)
    else:
        np.save(path, np.asfortranarray(x) if kind == "fortran" else x)
    gcs.put(path.name, path.read_bytes())
    repo = small_ingest(f"gs://bucket/{path.name}", tmp_path / "repo", 1 << 16, 1 << 19, memory="200MB")
    same_bits(everything(repo, "x"), x)
    assert len(repo._store.catalogue.arrays["x"].shards) > 20
    assert sum(gcs.downloads()) < 3.5 * path.stat().st_size


def test_a_failed_upload_leaves_it_unfinished_and_resumable(gcs, tmp_path, monkeypatch):
    arrays = write_parts(tmp_path / "raw", 300, 3)
    gcs.refuse = lambda method, name: 403 if method == "POST" and len(gcs.objects) > 4 else None
    with pytest.raises(zl.ZarrloaderError, match="refused"):
        small_ingest(tmp_path / "raw", URL)
    with pytest.raises(zl.ZarrloaderError, match="unfinished"):
        zl.open(URL)
    gcs.refuse = lambda method, name: None
    same_bits(everything(small_ingest(tmp_path / "raw", URL), "x"), arrays["x"])


def test_a_live_claim_on_a_bucket_keeps_others_out(gcs, tmp_path, monkeypatch):
    monkeypatch.setattr("zarrloader.store.lease.PATIENCE_SECONDS", 0.1)
    write_parts(tmp_path, 10, 1)
    claim = {"host": "another machine", "pid": 1, "token": "t", "time": time.time()}
    gcs.put("repo/_staging/claims/000001", json.dumps(claim).encode())
    with pytest.raises(zl.ZarrloaderError, match="Another ingest is running.*another machine"):
        zl.ingest(tmp_path, URL)
    gcs.put("repo/_staging/claims/000001", json.dumps(claim | {"time": time.time() - 61}).encode())
    assert len(zl.ingest(tmp_path, URL)) == 10


def folder_size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_cached_epoch_asks_for_no_data_and_damage_costs_a_fetch(remote, built, tmp_path):
    expected = epoch(built[0])
    assert epoch(zl.open(URL, cache_dir=tmp_path)) == expected
    remote.log.clear()
    assert epoch(zl.open(URL, cache_dir=tmp_path)) == expected
    assert remote.downloads("/c/") == []
    for number, path in enumerate(sorted(path for path in tmp_path.rglob("*") if path.is_file())):
        flip(path, 3) if number % 2 else path.write_bytes(b"")
    assert epoch(zl.open(URL, cache_dir=tmp_path)) == expected
    assert remote.downloads("/c/")


def _trial(url, cache, seed):
    repo = zl.open(url, cache_dir=cache, cache_size=40_000)
    rows = rows_of(repo.loader("train", 64, return_rows=True, seed=seed))
    sys.exit(sorted(rows) != repo.manifest().rows("train").tolist())


def test_the_cap_holds_for_concurrent_trials(remote, tmp_path):
    spawn = multiprocessing.get_context("spawn")
    trials = [spawn.Process(target=_trial, args=(URL, tmp_path, seed)) for seed in range(3)]
    for trial in trials:
        trial.start()
    sizes = []
    while any(trial.is_alive() for trial in trials):
        sizes.append(folder_size(tmp_path))
        time.sleep(0.01)
    assert [trial.exitcode for trial in trials] == [0, 0, 0]
    assert 20_000 < max([*sizes, folder_size(tmp_path)]) <= 40_000


def test_a_full_cache_makes_room_for_another_repository(built, tmp_path):
    epoch(zl.open(built[0].path, cache_dir=tmp_path / "cache", cache_size=60_000))
    write_parts(tmp_path / "raw", 400, first=9)
    other = small_ingest(tmp_path / "raw", tmp_path / "other")
    zl.open(other.path, cache_dir=tmp_path / "cache", cache_size=60_000).read(slice(None), "x")
    assert (
        list((tmp_path / "cache").rglob(f"{other.info()['id'][:16]}-*")) and folder_size(tmp_path / "cache") <= 60_000
    )
