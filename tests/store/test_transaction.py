"""Several writers at the same time, and failures just before, during and after the commit."""

import errno
import io
import itertools
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zarrloader as zl
from tests.support import PROJECT, everything, same_bits
from zarrloader.errors import Outdated, StorageError
from zarrloader.storage import open_storage
from zarrloader.storage.requests import Client
from zarrloader.store import catalogue, lease
from zarrloader.store.transaction import Mode, Transaction

WRITES = {
    "create": lambda path: zl.write({"x": np.arange(3.0)}, path),
    "append": lambda path: zl.write({"x": np.arange(3.0)}, path, append=True),
    "overwrite": lambda path: zl.write({"x": np.arange(3.0)}, path, overwrite=True),
    "add_fields": lambda path: zl.open(path).add_fields({"y": np.arange(4)}),
    "erase": lambda path: zl.open(path).erase(rows=[2]),
    "split": lambda path: zl.open(path).split({"train": 0.5, "test": 0.5}, epochs=0),
}


def state(path):
    try:
        repo = zl.open(path)
    except zl.ZarrloaderError:
        return None
    return {
        name: values.tolist() for name, values in repo.read(repo.manifest().rows("all")).items()
    }, repo.manifest().id


def check_each_failure(place, write, arm):
    """``arm(n)`` makes the n-th step fail and returns a counter of the steps, and ``arm(None)`` mends it."""
    storage = open_storage(place)
    if write != "create":
        zl.write({"x": np.arange(4.0)}, place)
    old, before = {key: storage.read(key) for key in storage.list()}, state(place)
    steps = arm(10**6)
    WRITES[write](place)
    count = next(steps)
    arm(None)
    after, outcomes = state(place), set()
    for at in range(count):
        storage.delete(storage.list())
        if not storage.remote:
            shutil.rmtree(place, ignore_errors=True)
        for key, content in old.items():
            storage.write(key, content)
        arm(at)
        try:
            WRITES[write](place)
            expected = after
        except zl.ZarrloaderError:
            expected = before
        finally:
            arm(None)
        assert (at, state(place)) == (at, expected)
        outcomes.add(expected is after)
    assert outcomes == {True, False}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("calls", ["every flush from then on", "one rename or deletion"])
@pytest.mark.slow
def test_a_call_raises_only_if_it_has_committed_nothing(tmp_path, monkeypatch, write, calls):
    lasts = calls.startswith("every")
    real = {name: getattr(os, name) for name in (["fsync"] if lasts else ["replace", "link", "unlink"])}

    def arm(at):
        steps = itertools.count()

        def failing(call):
            def step(*arguments, **options):
                if (number := next(steps)) == at or (lasts and number > at):
                    raise OSError(errno.EIO, "Input/output error")
                return call(*arguments, **options)

            return step

        for name, call in real.items():
            monkeypatch.setattr(os, name, call if at is None else failing(call))
        return steps

    check_each_failure(str(tmp_path / "repo"), write, arm)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.slow
def test_a_lost_reply_from_a_bucket_does_not_hide_a_commit(tmp_path, monkeypatch, write):
    call = Client.call

    def arm(at):
        steps = itertools.count()

        def losing(client, method, *arguments, **options):
            result = call(client, method, *arguments, **options)
            if method not in ("cat_file", "info", "find") and next(steps) == at:
                raise StorageError("no answer")
            return result

        monkeypatch.setattr(Client, "call", losing)
        return steps

    if write == "split":  # it has no write but the commit
        zl.write({"x": np.arange(4.0)}, f"memory://{tmp_path.name}")
        arm(0)
        assert WRITES[write](f"memory://{tmp_path.name}").version == 2
    else:
        check_each_failure(f"memory://{tmp_path.name}", write, arm)


def test_a_closed_standard_error_fails_no_write(tmp_path, monkeypatch):
    zl.write({"x": np.arange(4.0)}, tmp_path)
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    sys.stderr.close()
    assert WRITES["overwrite"](tmp_path).erase(rows=[0]).erased.tolist() == [0]


def test_one_holder_at_a_time(place):
    storage, inside, most = open_storage(place), [], []

    def hold(_):
        held = lease.wait_for_lease(storage, "the same")
        inside.append(None)
        storage.list()
        most.append(len(inside))
        inside.pop()
        held.release()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(hold, range(6)))
    assert most == [1] * 6
    assert not storage.list()


def test_a_writer_outwaits_the_same_work_and_then_learns_of_the_change(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "PATIENCE_SECONDS", 0.01)
    waiting = threading.Event()
    monkeypatch.setattr(lease, "notice", lambda _: waiting.set())
    zl.write({"x": np.arange(4.0)}, tmp_path / "a")
    zl.write({"x": np.arange(5.0)}, tmp_path / "b")
    storage = open_storage(tmp_path / "a")
    with ThreadPoolExecutor(1) as pool, Transaction(storage, Mode.APPEND, purpose="one"):
        with pytest.raises(lease.LeaseTaken, match=f"process {os.getpid()}"):
            pool.submit(Transaction(storage, Mode.APPEND, purpose="another").__enter__).result()
        with pytest.raises(lease.LeaseTaken):  # a thread would wait for itself for ever
            Transaction(storage, Mode.APPEND, purpose="one").__enter__()
        second = pool.submit(Transaction(storage, Mode.APPEND, purpose="one").__enter__)
        assert waiting.wait(60)
        shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    assert isinstance(second.exception(), Outdated)


def test_a_writer_whose_claim_has_expired_knows_that_it_has_lost(gcs, monkeypatch):
    storage = open_storage("gs://bucket/repo")
    slow = lease.take_lease(storage)
    monkeypatch.setattr(lease, "LEASE_SECONDS", -1)
    lease.take_lease(storage).release()
    with pytest.raises(zl.ZarrloaderError, match="taken over"):
        slow.confirm()
    slow.release()


@pytest.mark.parametrize("write", ["create", "overwrite"])
def test_opening_waits_for_a_writer_that_is_finishing(tmp_path, monkeypatch, write):
    if write == "overwrite":
        zl.write({"x": np.arange(4.0)}, tmp_path)
    replace, read_root, opened, looked = os.replace, catalogue.read_root, [], threading.Semaphore(0)

    def looking(storage):
        root = read_root(storage)
        if threading.current_thread().name.startswith("reader"):
            looked.release()
        return root

    def letting_a_reader_in(old, new):
        if new == str(tmp_path / "zarr.json"):
            opened.append(pool.submit(zl.open, tmp_path))
            assert all(looked.acquire(timeout=10) for _ in range(3))
        replace(old, new)

    monkeypatch.setattr(catalogue, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(catalogue, "read_root", looking)
    monkeypatch.setattr(os, "replace", letting_a_reader_in)
    with ThreadPoolExecutor(1, "reader") as pool:
        WRITES[write](tmp_path)
    assert len(opened[0].result()) == 3


@pytest.mark.parametrize("number", [1, 2])
def test_a_change_to_a_store_of_an_earlier_format_writes_format_3(tmp_path, number):
    old = zl.open(shutil.copytree(PROJECT / f"tests/fixtures/format-{number}/repo.zarr", tmp_path / "repo"))
    values, members, data_id = everything(old), old.manifest().rows("train"), old.info()["id"]
    assert (old.info()["format"], old.verify()) == (number, [])
    new = old.add_fields({"fresh": np.arange(len(old))}, rows=slice(None)).erase(rows=[int(members[0])])
    assert (new.info()["format"], new.verify()) == (3, [])
    assert new._store.place_of(data_id) is not None
    same_bits(new.manifest().rows("train"), members[1:])
    for name, found in new.read(members[1:], list(values)).items():
        np.testing.assert_equal(found.tolist(), values[name][members[1:]].tolist())
