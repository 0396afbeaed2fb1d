"""Kill an ingest at each of its writes in turn, and check what is left and what a rerun makes of it.

It forks for every kill, which is only safe in a process that has loaded no framework.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np

import zarrloader as zl
from tests.support import digests, everything, small_ingest, write_parts
from tests.support.mounts import refuse_links_and_locks

CHANGES = ("append", "overwrite", "add_fields")


def in_child(action, fatal):
    """Run ``action``, killed just before its write number ``fatal``. Return the writes that it made."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        count = itertools.count()

        def watched(call):
            return lambda *a, **k: os.kill(os.getpid(), signal.SIGKILL) if next(count) == fatal else call(*a, **k)

        for name in ("replace", "link", "unlink", "rmdir"):
            setattr(os, name, watched(getattr(os, name)))
        action()
        os.write(writing, b"%d" % next(count))
        os._exit(0)
    os.close(writing)
    status = os.waitpid(pid, 0)[1]
    assert status == (0 if fatal < 0 else signal.SIGKILL), status
    with os.fdopen(reading) as pipe:
        return int(pipe.read() or 0)


def snapshot(path):
    repo = zl.open(path)
    assert repo.verify() == []
    everything(repo)
    return digests(repo), [manifest.export() for manifest in repo.manifests()]


def main(folder, mode, mount):
    os.fsync = lambda fd: None  # a kill loses nothing that was written
    if mount == "without links or locks":
        refuse_links_and_locks()
    write_parts(folder / "old", 70, 1, first=5, sparse=True)
    write_parts(folder / "raw", 150, 2, sparse=True)
    small_ingest(folder / "old", folder / "before").split({"train": 0.5, "test": 0.5}, epochs=1)
    zl.open(folder / "before").split({"a": 0.5, "b": 0.5}, name="other", epochs=0)
    if mode == "add_fields":  # so that there are copies for other readers to keep in step
        zl.open(folder / "before").add_fields({"label": ["first"]}, rows=[0], replace=True)
    target, before = folder / "repo", snapshot(folder / "before")

    def reset():
        shutil.rmtree(target, ignore_errors=True)
        if mode in CHANGES:
            shutil.copytree(folder / "before", target)

    def ingest():
        if mode == "add_fields":
            new = {"x": np.ones((2, 16), "f4"), "label": ["odd", "even"], "score": [0.5, 1.5]}
            return zl.open(target).add_fields(new, rows=[3, 60], replace=True)
        small_ingest(folder / "raw", target, 1024, 16384, workers=1, **({} if mode == "ingest" else {mode: True}))

    reset()
    writes, expected = in_child(ingest, -1), snapshot(target)
    for fatal in range(writes):
        reset()
        in_child(ingest, fatal)
        try:
            left = snapshot(target)
        except zl.ZarrloaderError as error:
            assert "unfinished" in str(error) and mode not in ("append", "add_fields"), (fatal, error)
        else:
            assert left == expected or (left == before and mode in CHANGES), fatal
        try:
            ingest()
        except zl.ZarrloaderError as error:  # killed after its last deletion, so it had finished
            assert "already exists" in str(error) and fatal > writes - 12, (fatal, error)
        assert snapshot(target) == expected, fatal
        # A temporary file beside the manifests may be another writer's, so it is left alone.
        litter = [path for path in target.rglob("*.tmp") if path.parent.parent.name != "manifests"]
        assert not litter and not any(path.is_file() for path in target.glob("_staging/**/*")), fatal
    print(writes)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3])
