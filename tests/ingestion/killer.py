"""Stop an ingest at each of its writes in turn, and check what is left and what a rerun makes of it.

A kill loses nothing that was written, so it leaves the folder as it was just before the fatal write. One run therefore
gives every such state, by copying the folder before each write. Some runs are really killed as well.

It forks, which is only safe in a process that has loaded no framework.
"""

import itertools
import os
import shutil
import signal
import sys
import threading
import traceback
from pathlib import Path

import numpy as np

import zarrloader as zl
from tests.support import digests, small_ingest, write_parts
from tests.support.mounts import refuse_links_and_locks
from tests.support.tiles import use_small_tiles, volumes, write_volumes

CHANGES = ("append", "write", "overwrite", "add_fields", "erase")
REAL_KILLS = 4


def in_child(action, before_write):
    """Run ``action``, and ``before_write`` with the number of each of its writes. Return the exit code."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    numbers, one_at_a_time = itertools.count(), threading.Lock()

    def watched(call):
        def write(*arguments, **options):
            with one_at_a_time:
                before_write(next(numbers))
                return call(*arguments, **options)

        return write

    for name in ("replace", "link", "unlink", "rmdir"):
        setattr(os, name, watched(getattr(os, name)))
    try:
        action()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def kill_at(fatal):
    return lambda number: number == fatal and os.kill(os.getpid(), signal.SIGKILL)


def copy_if_changed(folder, copies):
    """A deletion that finds nothing to delete leaves the same state as the write before it."""
    last = None

    def copy(number):
        nonlocal last
        # Whatever changes a file gives it a new inode or makes it longer.
        state = {path: ((status := path.stat()).st_ino, status.st_size) for path in folder.rglob("*")}
        if state != last:
            shutil.copytree(folder, copies / str(number))
        last = state

    return copy


def snapshot(path):
    repo = zl.open(path)
    assert repo.verify() == []
    repo.read(np.delete(np.arange(len(repo)), repo.erased))
    return digests(repo), repo.erased.tolist(), [manifest.export() for manifest in repo.manifests()]


def contents(path):
    return frozenset((file, file.read_bytes()) for file in path.rglob("*") if file.is_file())


def snapshot_of_folder(path, known):
    """Most reruns end in the very same bytes, which need checking only once."""
    files = contents(path)
    if files not in known:
        known[files] = snapshot(path)
    return known[files]


def main(folder, mode, variant):
    os.fsync = lambda fd: None  # a kill loses nothing that was written
    if variant == "without links or locks":
        refuse_links_and_locks()
    reading = {"sample_axis": "none"} if variant == "tiles" else {}
    if variant == "tiles":
        use_small_tiles()
        write_volumes(folder / "old", 1, 4)
        write_volumes(folder / "raw", 4, 7)
        first, erased = {"scan": volumes(9, 10)["scan"]}, "number=2"
        new, changed = {name: volumes(10, 12)[name] for name in ("image", "scan")}, [0, 2]
    else:
        write_parts(folder / "old", 70, 1, first=5, sparse=True)
        write_parts(folder / "raw", 150, 2, sparse=True)
        first, erased = {"label": ["first"]}, "label=first,class 5"
        new, changed = {"x": np.ones((2, 16), "f4"), "label": ["odd", "even"], "score": [0.5, 1.5]}, [3, 60]
    small_ingest(folder / "old", folder / "before", **reading).split({"train": 0.5, "test": 0.5}, epochs=1)
    zl.open(folder / "before").split({"a": 0.5, "b": 0.5}, name="other", epochs=0, replace=True)
    if mode in ("add_fields", "erase"):  # so that there are copies for other readers to keep in step
        zl.open(folder / "before").add_fields(first, rows=[0], replace=True)
    target, before = folder / "repo", snapshot(folder / "before")
    assert any(spec.tile for spec in zl.open(folder / "before")._store.catalogue.every_array) == (variant == "tiles")
    reruns, further_rows = {}, zl.open(folder / "before").read(slice(3))
    further_rows = {name: values for name, values in further_rows.items() if not name.startswith("source_")}
    further_rows["image" if variant == "tiles" else "x"] += 1

    def reset():
        shutil.rmtree(target, ignore_errors=True)
        if mode in CHANGES:
            shutil.copytree(folder / "before", target)

    def ingest():
        if mode == "erase":
            return zl.open(target).erase(where=erased)
        if mode == "write":
            return zl.write(further_rows, target, append=True, workers=1)
        if mode == "add_fields":
            return zl.open(target).add_fields(new, rows=changed, replace=True)
        options = reading if mode == "ingest" else reading | {mode: True}
        small_ingest(folder / "raw", target, 1024, 16384, workers=1, **options)

    def check_what_is_left(fatal):
        try:
            left = snapshot(target)
        except zl.ZarrloaderError as error:
            assert "unfinished" in str(error) and mode not in ("append", "write", "add_fields", "erase"), (fatal, error)
        else:
            assert left == expected or (left == before and mode in CHANGES), fatal

    def check_a_rerun(fatal):
        try:
            ingest()
        except zl.ZarrloaderError as error:  # killed after its last deletion, so it had finished
            assert "already exists" in str(error) and fatal > stops[-1] - 11, (fatal, error)
        assert snapshot_of_folder(target, reruns) == expected, fatal
        if mode == "erase":
            assert contents(target) == expected_contents, fatal
        # A temporary file beside the manifests may be another writer's, so it is left alone.
        litter = [path for path in target.rglob("*.tmp") if path.parent.parent.name != "manifests"]
        assert not litter and not any(path.is_file() for path in target.glob("_staging/**/*")), fatal

    reset()
    assert in_child(ingest, copy_if_changed(target, folder / "states")) == 0
    expected, expected_contents = snapshot(target), contents(target)
    stops = sorted(int(path.name) for path in (folder / "states").iterdir())
    for fatal in stops:
        shutil.rmtree(target)
        (folder / "states" / str(fatal)).rename(target)
        check_what_is_left(fatal)
        check_a_rerun(fatal)
    for fatal in stops[1 :: len(stops) // REAL_KILLS + 1]:
        reset()
        assert in_child(ingest, kill_at(fatal)) == -signal.SIGKILL
        check_what_is_left(fatal)
        check_a_rerun(fatal)
    print(len(stops))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3])
