"""A local cache of byte ranges under a hard size cap, shared by any number of processes.

An object is cached as files of one segment each, filled in place as ranges arrive. Nothing records
which bytes are present: a hole fails the caller's checksum just as damage does, and costs a fetch.
"""

from __future__ import annotations

import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from zarrloader.arrays import spans
from zarrloader.storage.local import disk_error

_SEGMENT = 1 << 20
_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}-\d+")
_LEDGER_BYTES = 32
_RECOUNT_SECONDS = 60


class Cache:
    """Ranges of the objects of one ``owner``. When full, it evicts only other owners' idle segments.

    Each epoch visits all the data in a new order, so replacing an owner's own segments gains no hit.
    """

    def __init__(self, folder: str, capacity: int, owner: str) -> None:
        self._folder = os.path.join(os.path.abspath(os.path.expanduser(folder)), "zarrloader-blocks")
        self._capacity, self._owner = capacity - _LEDGER_BYTES, owner
        self._since = time.time()
        self._recounted = 0.0
        self._touched: set[str] = set()
        try:
            os.makedirs(self._folder, exist_ok=True)
        except OSError as error:
            raise disk_error("use the cache folder", self._folder, error) from error

    def _path(self, name: str, offset: int) -> str:
        return os.path.join(self._folder, f"{self._owner}-{name}-{offset // _SEGMENT}")

    def read_into(self, name: str, start: int, out: memoryview) -> bool:
        """Copy out whatever is cached of a range, unchecked. False if none of it is."""
        found = False
        for low, high in spans(start, start + len(out), _SEGMENT):
            path = self._path(name, low)
            with suppress(OSError), open(path, "rb", buffering=0) as file:
                os.preadv(file.fileno(), [out[low - start : high - start]], low % _SEGMENT)
                found = True
                if path not in self._touched:
                    self._touched.add(path)
                    os.utime(path)
        return found

    def write(self, name: str, size: int, start: int, data: Any) -> None:
        """Keep a range of an object of ``size`` bytes, if there is room. Never fails."""
        for low, high in spans(start, start + len(data), _SEGMENT):
            path = self._path(name, low)
            with suppress(OSError):
                if os.path.exists(path) or self._admit(path, min(_SEGMENT, size - low + low % _SEGMENT)):
                    with open(path, "r+b", buffering=0) as file:
                        os.pwrite(file.fileno(), data[low - start : high - start], low % _SEGMENT)

    @contextmanager
    def _ledger(self) -> Iterator[int]:
        fd = os.open(os.path.join(self._folder, "used"), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield fd
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # closing alone would leave it held by a forked child
            os.close(fd)

    def _admit(self, path: str, size: int) -> bool:
        with self._ledger() as fd:
            if os.path.exists(path):
                return True
            # The count is written twice, so that a damaged ledger is noticed.
            record = os.pread(fd, _LEDGER_BYTES, 0)
            used = int(record[:16]) if record.isdigit() and record[:16] == record[16:] else None
            due = time.time() - self._recounted > _RECOUNT_SECONDS
            if used is None or (used + size > self._capacity and due):
                used = self._make_room(size)
            fits = used + size <= self._capacity
            # Counting before creating means that a crash can only overcount.
            os.pwrite(fd, b"%016d" % (used + size * fits) * 2, 0)
            if fits:
                with open(path, "wb") as file:
                    file.truncate(size)
            return fits

    def _make_room(self, size: int) -> int:
        with os.scandir(self._folder) as items:
            segments = [(item.stat(), item) for item in items if _NAME.fullmatch(item.name)]
        used = sum(status.st_size for status, _ in segments)
        if used + size <= self._capacity:
            return used
        for status, item in sorted(segments, key=lambda pair: pair[0].st_mtime):
            idle = status.st_mtime < self._since and not item.name.startswith(self._owner)
            if used > self._capacity or (idle and used + size > 0.8 * self._capacity):
                os.unlink(item.path)
                used -= status.st_size
        if used + size > self._capacity:
            self._recounted = time.time()
        return used
