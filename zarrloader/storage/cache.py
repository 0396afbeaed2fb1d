"""The cache behind ``cache_dir``: byte ranges of a bucket's objects on a local disk, up to a fixed size.

Any number of processes may share one cache. An object is cached in segments of about 1 MB. Each segment is a file,
which is filled in as ranges arrive. The caller (``store/reads.py``) chooses where segments begin, so that each holds
whole chunks, which the kernel reads straight from the files.

Nothing records which bytes of a segment are present. A chunk that is absent fails its checksum just as a damaged one
does, and is then fetched.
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

#: Space is counted, allocated and freed in files of about this size.
SEGMENT_BYTES = 1 << 20
#: The name of a segment's file: the owner, the object's digest, and the segment's offset in the object.
_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}-\d+")
#: The ledger is the file ``used``, which has the number of bytes in use. It has that number twice, so that damage is
#: noticed.
_COUNT_DIGITS = 16
_LEDGER_BYTES = 2 * _COUNT_DIGITS
#: Listing the folder is slow, so a cache that was found full is not listed again for this long.
_RECOUNT_SECONDS = 60
#: Eviction frees space down to this share of the capacity, so that one listing makes room for many segments.
_EVICT_TO = 0.8
#: The caches of this process, by owner and folder. With it, an erase finds the caches of other ``Repository`` objects.
_opened: dict[tuple[str, str], Cache] = {}


class CacheSegment(NamedTuple):
    """A range of one object that the cache keeps as one file."""

    #: The object's digest.
    name: str
    start: int
    size: int


class Cache:
    """Caches the objects of one ``owner``, which is a repository. A full cache evicts only other owners' idle segments.

    Each epoch visits all the data in a new order, so replacing some of the owner's segments with others would give no
    more hits.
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
        """A cache for each folder in which this process has cached the owner's objects."""
        return [cache for (whose, _), cache in list(_opened.items()) if whose == owner]

    def keep_only(self, names: Collection[str]) -> None:
        """Delete the owner's cached objects, except for those with these digests."""
        try:
            with suppress(FileNotFoundError), locked(os.path.join(self._folder, "used")) as ledger:
                segments = (name.split("-") for name in os.listdir(self._folder) if _NAME.fullmatch(name))
                for owner, name, start in segments:
                    if owner == self._owner and name not in names:
                        os.ftruncate(ledger, 0)  # the next process that adds a segment then counts the bytes again
                        os.unlink(self._path(name, int(start)))
        except OSError as error:
            notice(f"The cache {self._folder} may still hold erased rows: {error.strerror}. Delete that folder.")

    def _path(self, name: str, start: int) -> bytes:
        return os.fsencode(f"{self._folder}/{self._owner}-{name}-{start}")

    def paths(self, segments: Iterable[CacheSegment]) -> tuple[bytes, ...]:
        """The paths of the segments' files. A file may be missing, or only partly filled."""
        paths = tuple(self._path(name, start) for name, start, _ in segments)
        # A file's new time shows other processes that it is in use. Setting it once is enough.
        for path in set(paths).difference(self._touched):
            with suppress(OSError):
                os.utime(path)
        self._touched.update(paths)
        return paths

    def write(self, parts: Sequence[tuple[CacheSegment, int, Any]]) -> None:
        """Write each buffer at an offset in its segment, as far as there is room. This never raises an error."""

        def write_existing(parts: Sequence[tuple[CacheSegment, int, Any]]) -> list[int]:
            segments, offsets, buffers = zip(*parts)
            return kernel.write_in_files([self._path(name, start) for name, start, _ in segments], offsets, buffers)

        new = [part for part, error in zip(parts, write_existing(parts)) if error == errno.ENOENT]
        if new and time.time() - self._found_full_at > _RECOUNT_SECONDS:
            with suppress(OSError):
                self._admit({self._path(name, start): size for (name, start, size), _, _ in new})
                write_existing(new)

    def _admit(self, sizes: dict[bytes, int]) -> None:
        """Create as many of these files, each with its size, as there is room for."""
        with locked(os.path.join(self._folder, "used")) as ledger:
            used = _read_count(ledger)
            if used is None or used + sum(sizes.values()) > self._capacity:
                used = self._make_room(sum(sizes.values()))
            fitting = {}
            for path, size in sizes.items():
                if used + size <= self._capacity:
                    fitting[path], used = size, used + size
            # The count is written before the files are created, so a crash can leave it too high but never too low.
            _write_count(ledger, used)
            errors = kernel.create_files(list(fitting), list(fitting.values()))
            if made_by_others := sum(size for size, error in zip(fitting.values(), errors) if error == errno.EEXIST):
                _write_count(ledger, used - made_by_others)

    def _make_room(self, size: int) -> int:
        """Count the bytes again, evict old segments if ``size`` more do not fit, and return the bytes in use."""
        with os.scandir(self._folder) as items:
            segments = [(item.stat(), item) for item in items if _NAME.fullmatch(item.name)]
        used = sum(status.st_size for status, _ in segments)
        if used + size <= self._capacity:
            return used
        for status, item in sorted(segments, key=lambda pair: pair[0].st_mtime):
            over_the_cap = used > self._capacity  # the cache was filled under a larger limit
            idle = status.st_mtime < self._opened_at and not item.name.startswith(self._owner)
            crowded = used + size > _EVICT_TO * self._capacity
            if over_the_cap or (idle and crowded):
                os.unlink(item.path)
                used -= status.st_size
        if used + size > self._capacity:
            self._found_full_at = time.time()
        return used


def _read_count(ledger: int) -> int | None:
    """The number of bytes in use, or None if the ledger is new or damaged."""
    record = os.pread(ledger, _LEDGER_BYTES, 0)
    count, copy = record[:_COUNT_DIGITS], record[_COUNT_DIGITS:]
    return int(count) if count.isdigit() and count == copy else None


def _write_count(ledger: int, used: int) -> None:
    count = str(used).zfill(_COUNT_DIGITS).encode()
    os.pwrite(ledger, count + count, 0)
