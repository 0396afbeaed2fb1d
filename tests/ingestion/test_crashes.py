import errno
import itertools
import os
import threading

import numpy as np
import pytest

import zarrloader as zl
from tests.support import digests, everything, run, same_bits, small_ingest, write_parts
from zarrloader.writing import row_tasks as tasks


@pytest.mark.parametrize(("mode", "points"), [("ingest", 50), ("append", 50), ("overwrite", 24), ("shuffle", 12)])
def test_killed_at_random_points(tmp_path, mode, points):
    assert run("-m", "tests.ingestion.killer", tmp_path, mode, points).stdout == f"{points} kills\n"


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
