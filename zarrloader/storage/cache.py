"""A local cache of byte ranges under a hard size cap, shared by any number of processes.

An object is cached as files of one segment each, filled in place as ranges arrive. Nothing records
which bytes are present: a hole fails the caller's checksum just as damage does, and costs a fetch.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from zarrloader.arrays import spans
from zarrloader.storage.exclusive import locked
from zarrloader.storage.local import disk_error
from zarrloader.text import notice

#: Room is counted, granted and freed in files of this size.
_SEGMENT = 1 << 20
#: A segment's file: the owner, the object, and the segment's number.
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


class Cache:
    """Ranges of the objects of one ``owner``. When full, it evicts only other owners' idle segments.

    Each epoch visits all the data in a new order, so replacing an owner's own segments gains no hit.
    """

    def __init__(self, folder: str, capacity: int, owner: str) -> None:
        self._folder = os.path.join(os.path.abspath(os.path.expanduser(folder)), "zarrloader-blocks")
        self._capacity = capacity - _LEDGER_BYTES
        self._owner = owner
        self._opened_at = time.time()
        self._found_full_at = 0.0
        self._touched: set[str] = set()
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
                for owner, name, number in segments:
                    if owner == self._owner and name not in names:
                        os.ftruncate(ledger, 0)  # so that the next to add a segment counts afresh
                        os.unlink(self._path(name, int(number) * _SEGMENT))
        except OSError as error:
            notice(f"The cache {self._folder} may still hold erased rows: {error.strerror}. Delete that folder.")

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
                if path not in self._touched:  # once is enough to show others that it is not idle
                    self._touched.add(path)
                    os.utime(path)
        return found

    def write(self, name: str, size: int, start: int, data: Any) -> None:
        """Keep a range of an object of ``size`` bytes, if there is room. Never fails."""
        for low, high in spans(start, start + len(data), _SEGMENT):
            path = self._path(name, low)
            within = low % _SEGMENT
            segment_start = low - within
            segment_size = min(_SEGMENT, size - segment_start)
            with suppress(OSError):
                if os.path.exists(path) or self._admit(path, segment_size):
                    with open(path, "r+b", buffering=0) as file:
                        os.pwrite(file.fileno(), data[low - start : high - start], within)

    def _admit(self, path: str, size: int) -> bool:
        """Create a segment if there is room for it, and say whether it now exists."""
        with locked(os.path.join(self._folder, "used")) as ledger:
            if os.path.exists(path):  # another process was first
                return True
            used = _read_count(ledger)
            may_recount = time.time() - self._found_full_at > _RECOUNT_SECONDS
            if used is None or (used + size > self._capacity and may_recount):
                used = self._make_room(size)
            if used + size > self._capacity:
                _write_count(ledger, used)
                return False
            # Counting before creating means that a crash can only overcount.
            _write_count(ledger, used + size)
            with open(path, "wb") as file:
                file.truncate(size)
            return True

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
