"""What a power cut could lose at each moment of a write, judged from the order of its flushes and renames."""

import os
import posix
from pathlib import Path

import pytest

from tests.support import small_ingest, write_parts


class Disk:
    """Content is safe once its file is flushed, and a name once its folder is."""

    def __init__(self, root, monkeypatch):
        self.root = root
        self.unflushed_files, self.unflushed_names = set(), set()
        self.commits, self.faults = 0, []
        monkeypatch.setattr(os, "fsync", posix.fsync)  # conftest.py has turned it off
        for name in ("writev", "fsync", "replace", "link", "mkdir", "unlink"):
            monkeypatch.setattr(os, name, self._watching(getattr(os, name), getattr(self, name)))

    @staticmethod
    def _watching(call, note):
        def watched(*arguments, **options):
            result = call(*arguments, **options)
            note(*arguments)
            return result

        return watched

    def writev(self, fd, buffers):
        self.unflushed_files.add(Path(os.readlink(f"/proc/self/fd/{fd}")))

    def fsync(self, fd):
        path = Path(os.readlink(f"/proc/self/fd/{fd}"))
        self.unflushed_files.discard(path)
        self.unflushed_names -= {name for name in list(self.unflushed_names) if name.parent == path}

    def mkdir(self, path, mode=None):
        self.unflushed_names.add(Path(path))

    def unlink(self, path):
        if Path(path) == self.root / "zarr.json":
            self.unflushed_names.add(Path(path))
        elif "/c/" in str(path) and self.root / "zarr.json" in self.unflushed_names and "_staging" not in str(path):
            self.faults.append(f"{path} was deleted while the old root could come back")

    def link(self, old, new):
        if not new.endswith(".tmp"):
            self.replace(old, new)

    def replace(self, old, new):
        new = Path(new)
        if Path(old) in self.unflushed_files:
            self.faults.append(f"{new} got its name before its content was flushed")
        if new == self.root / "zarr.json":
            self.commits += 1
            self.faults += [f"{name} was not flushed at the commit" for name in self.unflushed_names]
        self.unflushed_names.add(new)


@pytest.mark.parametrize("mode", [{}, {"append": True}, {"overwrite": True}, {"shuffle": True}], ids=str)
def test_nothing_is_committed_before_what_it_names_is_on_the_disk(tmp_path, monkeypatch, mode):
    write_parts(tmp_path / "old", 150, 1, first=5, sparse=True)
    write_parts(tmp_path / "raw", 260, 2, sparse=True)
    root = tmp_path / "new/folders/repo"
    if mode.keys() & {"append", "overwrite"}:
        small_ingest(tmp_path / "old", root).split({"train": 0.5, "test": 0.5})
    disk = Disk(root, monkeypatch)
    repo = small_ingest(tmp_path / "raw", root, workers=1, **mode)
    assert (disk.commits, disk.faults, disk.unflushed_names) == (1, [], set())
    repo.split({"a": 0.5, "b": 0.5}, replace=True)
    assert (disk.faults, disk.unflushed_names) == ([], set())
