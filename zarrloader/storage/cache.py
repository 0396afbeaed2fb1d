"""A local cache of byte ranges under a hard size cap, shared by any number of processes.

An object is cached as files of one segment each, filled in place as ranges arrive. The caller says where segments
begin, so that each holds whole chunks, which the kernel reads straight from the files. Nothing records which bytes
are present: a hole fails the caller's checksum just as damage does, and costs a fetch.
"""

from __future__ import annotations

import errno
import os
import re
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from zarrloader import kernel
from zarrloader.storage.exclusive import locked
from zarrloader.storage.local import disk_error
from zarrloader.text import notice

#: Room is counted, granted and freed in files of about this size.
SEGMENT_BYTES = 1 << 20
#: A segment's file: the owner, the object, and where in it the segment starts.
_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}-\d+")
#: The ledger holds the bytes in use. The count is written twice, so that a damaged ledger is noticed.
_COUNT_DIGITS = 16
_LEDGER_BYTES = 2 * _COUNT_DIGITS
#: Listing the folder is slow, so a cache that was found full is not listed again for this long.
_RECOUNT_SECONDS = 60
#: Eviction goes on down to this share of the capacity, so that one listing serves many segments.
_EVICT_TO = 0.8
#: By owner and folder, so that an erase finds the caches of other ``Repository`` objects too.
_opened: dict[tuple[str, str], Cache] = {}


class CacheSegment(NamedTuple):
    #: The object's digest.
    name: str
    start: int
    size: int


class Cache:
    """Ranges of the objects of one ``owner``. When full, it evicts only other owners' idle segments.

    Each epoch visits all the data in a new order, so replacing an owner's own segments gains no hit.
    """

    def __init__(self, folder: str, capacity: int, owner: str) -> None:
        self._folder = os.path.join(os.path.abspath(os.path.expanduser(folder)), "zarrloader-segments")
        self._capacity = capacity - _LEDGER_BYTES
        self._owner = owner
        self._opened_at = time.time()
        self._found_full_at = 0.0
        self._touched: set[bytes] = set()
        try:
            os.makedirs(self._folder, exist_ok=True)
        except OSError as error:
            raise disk_error("use the cache folder", self._folder, error) from error
        _opened[owner, self._folder] = self

    @staticmethod
    def opened_here(owner: str) -> list[Cache]:
        """One for each folder in which this process has cached an owner's objects."""
        return [cache for (whose, _), cache in list(_opened.items()) if whose == owner]

    def keep_only(self, names: Collection[str]) -> None:
        """Delete the owner's other objects."""
        try:
            with suppress(FileNotFoundError), locked(os.path.join(self._folder, "used")) as ledger:
                segments = (name.split("-") for name in os.listdir(self._folder) if _NAME.fullmatch(name))
                for owner, name, start in segments:
                    if owner == self._owner and name not in names:
                        os.ftruncate(ledger, 0)  # so that the next to add a segment counts afresh
                        os.unlink(self._path(name, int(start)))
        except OSError as error:
            notice(f"The cache {self._folder} may still hold erased rows: {error.strerror}. Delete that folder.")

    def _path(self, name: str, start: int) -> bytes:
        return os.fsencode(f"{self._folder}/{self._owner}-{name}-{start}")

    def paths(self, segments: Iterable[CacheSegment]) -> tuple[bytes, ...]:
        """The files to read. They may be missing, or have holes."""
        paths = tuple(self._path(name, start) for name, start, _ in segments)
        for path in set(paths).difference(self._touched):  # once is enough to show others that it is not idle
            with suppress(OSError):
                os.utime(path)
        self._touched.update(paths)
        return paths

    def write(self, parts: Sequence[tuple[CacheSegment, int, Any]]) -> None:
        """Keep buffers at offsets in their segments, as far as there is room. Never fails."""

        def write_existing(parts: Sequence[tuple[CacheSegment, int, Any]]) -> list[int]:
            segments, offsets, buffers = zip(*parts)
            return kernel.write_in_files([self._path(name, start) for name, start, _ in segments], offsets, buffers)

        new = [part for part, error in zip(parts, write_existing(parts)) if error == errno.ENOENT]
        if new and time.time() - self._found_full_at > _RECOUNT_SECONDS:
            with suppress(OSError):
                self._admit({self._path(name, start): size for (name, start, size), _, _ in new})
                write_existing(new)

    def _admit(self, sizes: dict[bytes, int]) -> None:
        """Create those of the files that there is room for."""
        with locked(os.path.join(self._folder, "used")) as ledger:
            used = _read_count(ledger)
            if used is None or used + sum(sizes.values()) > self._capacity:
                used = self._make_room(sum(sizes.values()))
            fitting = {}
            for path, size in sizes.items():
                if used + size <= self._capacity:
                    fitting[path], used = size, used + size
            # Counting before creating means that a crash can only overcount.
            _write_count(ledger, used)
            errors = kernel.create_files(list(fitting), list(fitting.values()))
            if made_by_others := sum(size for size, error in zip(fitting.values(), errors) if error == errno.EEXIST):
                _write_count(ledger, used - made_by_others)

    def _make_room(self, size: int) -> int:
        """Count afresh, evict the oldest segments if ``size`` more bytes do not fit, and return the bytes in use."""
        with os.scandir(self._folder) as items:
            segments = [(item.stat(), item) for item in items if _NAME.fullmatch(item.name)]
        used = sum(status.st_size for status, _ in segments)
        if used + size <= self._capacity:
            return used
        for status, item in sorted(segments, key=lambda pair: pair[0].st_mtime):
            over_the_cap = used > self._capacity  # it was filled under a larger one
            idle = status.st_mtime < self._opened_at and not item.name.startswith(self._owner)
            crowded = used + size > _EVICT_TO * self._capacity
            if over_the_cap or (idle and crowded):
                os.unlink(item.path)
                used -= status.st_size
        if used + size > self._capacity:
            self._found_full_at = time.time()
        return used


def _read_count(ledger: int) -> int | None:
    """The bytes in use; None if the ledger is new or damaged."""
    record = os.pread(ledger, _LEDGER_BYTES, 0)
    count, copy = record[:_COUNT_DIGITS], record[_COUNT_DIGITS:]
    return int(count) if count.isdigit() and count == copy else None


def _write_count(ledger: int, used: int) -> None:
    count = str(used).zfill(_COUNT_DIGITS).encode()
    os.pwrite(ledger, count + count, 0)
