"""Mounts without hard links or locks. The storage contract runs on one too."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import zarrloader as zl
from tests.support import everything, same_bits, write_parts
from tests.support.mounts import refuse_links_and_locks
from zarrloader.storage import open_storage


@pytest.mark.parametrize("calls", [["link"], ["flock"], ["link", "flock"]], ids=str)
def test_ingest_append_and_racing_editors(tmp_path, monkeypatch, calls):
    refuse_links_and_locks(monkeypatch.setattr, calls)
    write_parts(tmp_path / "raw", 100, 1)
    zl.ingest(tmp_path / "raw", tmp_path / "repo")
    write_parts(tmp_path / "raw", 100, 1, first=1)
    repo = zl.ingest(tmp_path / "raw", tmp_path / "repo", append=True)
    with ThreadPoolExecutor(6) as pool:
        versions = list(pool.map(lambda row: repo.manifest().exclude(rows=[row]).version, range(12)))
    assert sorted(versions) == list(range(3, 15)) and repo.manifest().rows("all").tolist() == list(range(12, 200))
    assert repo.verify() == [] and not (tmp_path / "repo/_staging").exists()


@pytest.mark.parametrize("step", range(3))
def test_a_rival_who_comes_between_any_two_steps_is_never_overwritten(tmp_path, monkeypatch, step):
    refuse_links_and_locks(monkeypatch.setattr)
    storage, calls, rival = open_storage(tmp_path), [], []

    def letting_the_rival_in(call):
        def interrupted(*arguments):
            calls.append(call)
            if len(calls) == step + 1:
                rival.append(storage.create("key", b"theirs"))
            return call(*arguments)

        return interrupted

    for name in ("listdir", "replace"):
        monkeypatch.setattr(os, name, letting_the_rival_in(getattr(os, name)))
    assert not storage.create("key", b"ours")
    assert (rival, storage.read("key"), list(storage.list())) == ([True], b"theirs", ["key"])


def test_the_cache_keeps_blocks_without_flock(built, tmp_path, monkeypatch):
    refuse_links_and_locks(monkeypatch.setattr)
    folder = tmp_path / "zarrloader-segments"
    folder.mkdir()
    (folder / "used.lock").touch()  # as a killed process leaves it
    os.utime(folder / "used.lock", (time.time() - 60,) * 2)
    same_bits(everything(zl.open(built[0].path, cache_dir=tmp_path, cache_size=50_000), "x"), built[1]["x"])
    assert 30_000 < sum(path.stat().st_size for path in folder.iterdir()) <= 50_000
