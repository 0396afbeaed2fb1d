"""Ingests that are interrupted, run out of space or meet another writer."""

import errno
import itertools
import math
import os
import tempfile
import threading

import numpy as np
import pytest

import zarrloader as zl
from tests.ingestion.killer import snapshot
from tests.support import digests, everything, run, same_bits, small_ingest, write_parts
from zarrloader.storage import Storage, open_storage
from zarrloader.storage.requests import Client
from zarrloader.store import lease
from zarrloader.writing import row_tasks as tasks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "variant"),
    [
        *((mode, "usual") for mode in ("ingest", "append", "write", "overwrite", "shuffle", "add_fields", "erase")),
        ("append", "without links or locks"),
        *((mode, "tiles") for mode in ("ingest", "append", "add_fields", "erase")),
    ],
)
def test_killed_at_every_write(mode, variant):
    # In memory where possible, since a disk takes longer over so many renames than the ingests do.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        assert int(run("-m", "tests.ingestion.killer", folder, mode, variant).stdout) > 40


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shuffle", "append", "overwrite", "erase"])
def test_cut_off_from_a_bucket_at_every_write(tmp_path, monkeypatch, mode):
    write_parts(tmp_path / "old", 70, 1, first=5)
    write_parts(tmp_path / "raw", 100, 1)
    url, call, writes_left = f"memory://{tmp_path.name}", Client.call, [math.inf]

    def until_cut_off(client, method, *arguments, **options):
        writes_left[0] -= method not in ("cat_file", "info", "find")
        if writes_left[0] < 0:
            raise KeyboardInterrupt
        return call(client, method, *arguments, **options)

    def ingest():
        if mode == "erase":
            return zl.open(url).erase(where="label=class 2")
        small_ingest(tmp_path / "raw", url, 1024, 8192, workers=1, **{mode: True})

    monkeypatch.setattr(Client, "call", until_cut_off)
    monkeypatch.setattr(Storage, "threads", 1)
    monkeypatch.setattr(threading, "excepthook", lambda _: None)  # the lease's farewell is cut off too
    storage, old, before = open_storage(url), {}, None
    if mode != "shuffle":
        small_ingest(tmp_path / "old", url).split({"train": 0.5, "test": 0.5}, epochs=1)
        old, before = {key: storage.read(key) for key in storage.list()}, snapshot(url)
    writes_left[0] = 10**6
    ingest()
    writes, expected = 10**6 - writes_left[0], snapshot(url)
    assert writes > 20
    for allowed in range(writes):
        storage.delete(storage.list())
        for key, content in old.items():
            storage.write(key, content)
        writes_left[0] = allowed
        with pytest.raises(KeyboardInterrupt):
            ingest()
        writes_left[0] = math.inf
        try:
            assert snapshot(url) in (before, expected), allowed
        except zl.ZarrloaderError as error:
            assert mode not in ("append", "erase") and ("unfinished" in str(error) or allowed == 0), (allowed, error)
        ingest()
        assert snapshot(url) == expected, allowed


def fill_the_disk(tmp_path, monkeypatch):
    count, writev = itertools.count(), os.writev

    def failing(*args):
        if next(count) > 120:
            raise OSError(errno.ENOSPC, "No space left on device")
        return writev(*args)

    with monkeypatch.context() as patch, pytest.raises(zl.ZarrloaderError, match="No space left.*Free some space"):
        patch.setattr(os, "writev", failing)
        small_ingest(tmp_path / "raw", tmp_path / "repo", workers=1)
    with pytest.raises(zl.ZarrloaderError, match="unfinished"):
        zl.open(tmp_path / "repo")
    return {path: path.stat().st_ino for path in (tmp_path / "repo/x").rglob("0") if path.is_file()}


def test_a_rerun_redoes_only_what_is_unfinished_or_changed(tmp_path, monkeypatch, capsys):
    arrays = write_parts(tmp_path / "raw", 2400, 8)
    written = fill_the_disk(tmp_path, monkeypatch)
    arrays["x"][:300] += 1
    np.savez(tmp_path / "raw/part_0.npz", **{key: values[:300] for key, values in arrays.items()})
    repo = small_ingest(tmp_path / "raw", tmp_path / "repo")
    same_bits(everything(repo, "x"), arrays["x"])
    kept = sum(path.stat().st_ino == inode for path, inode in written.items())
    assert 0 < len(written) - 6 <= kept < len(written)
    assert "have changed" in capsys.readouterr().err
    assert digests(repo) == digests(small_ingest(tmp_path / "raw", tmp_path / "undisturbed"))


def test_another_ingest_into_an_unfinished_place_keeps_nothing_of_it(tmp_path, monkeypatch):
    write_parts(tmp_path / "raw", 2400, 8)
    fill_the_disk(tmp_path, monkeypatch)
    np.save(tmp_path / "other.npy", np.arange(9))
    repo = zl.ingest(tmp_path / "other.npy", tmp_path / "repo", fields={"z": "0"})
    assert everything(repo, "z").tolist() == list(range(9)) and not list((tmp_path / "repo").glob("x/c/*/0"))


def test_two_ingests_into_one_place_cannot_mix(place, tmp_path, monkeypatch):
    arrays = write_parts(tmp_path / "raw", 20, 1)
    monkeypatch.setattr(lease, "PATIENCE_SECONDS", 0.1)
    inside, release, original = threading.Event(), threading.Event(), tasks.RowTask.__call__

    def held_up(task):
        inside.set()
        release.wait()
        original(task)

    monkeypatch.setattr(tasks.RowTask, "__call__", held_up)
    first = threading.Thread(target=zl.ingest, args=(tmp_path / "raw", place))
    first.start()
    try:
        assert inside.wait(60)
        with pytest.raises(zl.ZarrloaderError, match="Another ingest is running"):
            zl.ingest(tmp_path / "raw", place, fields={"x": "patient"}, overwrite=True)
    finally:
        release.set()
        first.join()
    same_bits(everything(zl.open(place), "x"), arrays["x"])
