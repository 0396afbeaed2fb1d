"""Finds where each chunk of an array lies, by reading its shards' indexes and checking them against the catalogue."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import StoreError
from zarrloader.kernel.plan import CHECKSUM, CHUNK_COLUMNS, FILE, LENGTH, NUMBER, OFFSET
from zarrloader.storage import Storage
from zarrloader.storage.base import ByteRange
from zarrloader.storage.cache import Cache, CacheSegment
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.footer import ShardIndex, footer_size, parse_footer, read_whole_footer
from zarrloader.store.schema import ArraySpec

#: How often a read that does not match is tried. The cause may be a bad transfer, or a shard that an append has just
#: replaced. If the mismatch persists, the shard is damaged.
ATTEMPTS = 4
#: The memory for a store's cached indexes. An index takes 12 bytes for each chunk, so this covers about a terabyte.
_KEPT_BYTES = 48 << 20
_INDEX_OVERHEAD_BYTES = 512
#: Indexes that are not cached are read in parallel, if there are enough of them to be worth the threads.
_THREADS = 16
_INDEXES_PER_THREAD = 8
#: Threads that want the same index wait while one of them reads it. All shards share this many locks for that.
_LOCKS = 256

#: A function that says why the repository as a whole can no longer be read, such as that it was overwritten. It returns
#: None if nothing of the kind has happened.
WhyUnreadable = Callable[[], str | None]


class IndexCache:
    """The indexes that a store has read most recently, up to a total size. Threads may share it."""

    def __init__(self) -> None:
        self._begin()

    def _begin(self) -> None:
        self._pid = os.getpid()
        self._indexes: OrderedDict[tuple[str, int], ShardIndex] = OrderedDict()
        self._lock = threading.Lock()
        self._loading: dict[int, threading.Lock] = {}
        self.bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexCache, ()

    def get(self, key: tuple[str, int]) -> ShardIndex | None:
        return self._indexes.get(key)

    def put(self, key: tuple[str, int], index: ShardIndex) -> None:
        self._begin_if_forked()
        with self._lock:
            replaced = self._indexes.pop(key, None)
            self._indexes[key] = index
            self.bytes += _bytes_of(index) - _bytes_of(replaced)
            while self.bytes > _KEPT_BYTES:
                _, oldest = self._indexes.popitem(last=False)
                self.bytes -= _bytes_of(oldest)

    def loading(self, key: tuple[str, int]) -> threading.Lock:
        self._begin_if_forked()
        return self._loading.setdefault(hash(key) % _LOCKS, threading.Lock())

    def _begin_if_forked(self) -> None:
        if self._pid != os.getpid():  # a lock may be held by a thread that the forked child lacks
            self._begin()


def _bytes_of(index: ShardIndex | None) -> int:
    if index is None:
        return 0
    return index.offsets.nbytes + index.checksums.nbytes + index.foreground.nbytes + _INDEX_OVERHEAD_BYTES


class ArrayShards:
    """Finds and checks the indexes of one array's shards, and words the errors about them. It keeps no file open."""

    def __init__(
        self,
        storage: Storage,
        spec: ArraySpec,
        cache: Cache | None,
        kept: IndexCache,
        why_unreadable: WhyUnreadable | None,
        replaced: Mapping[str, str],
    ) -> None:
        self.storage = storage
        self.spec = spec
        self.cache = cache
        self._kept = kept
        self._why_unreadable = why_unreadable
        #: The digests that shards had before an erase, by key. Such a shard may still be in place, and is accepted.
        self._replaced = replaced
        #: If the chunks are tiles: a function that names the rows which a range of chunks belongs to, for errors.
        self.name_rows: Callable[[int, int], str] | None = None

    def damaged(self, shard: int, cause: str, chunk: int | None = None) -> StoreError:
        """The error for a shard that cannot be read.

        If the whole repository has changed, the error says that instead.
        """
        if self._why_unreadable and (reason := self._why_unreadable()):
            return StoreError(reason)
        if self.name_rows:
            first, count = (shard * self.spec.shard_chunks, self.spec.shard_chunks) if chunk is None else (chunk, 1)
            cause += f", which affects {self.name_rows(first, first + count)}"
        return StoreError(
            f"Cannot read the shard {self.storage.name(self.spec.key(shard))}: {cause}. "
            "Run `zarrloader verify` to list all damage, then restore the shard or ingest again."
        )

    def read(self, shard: int, start: int, count: int) -> bytes:
        try:
            with self.storage.open(self.spec.key(shard)) as reader:
                return reader.read(start, count)
        except FileNotFoundError:
            raise self.damaged(shard, "it is missing") from None

    def index(self, shard: int) -> ShardIndex:
        key = (self.spec.path, shard)
        if index := self._kept.get(key):
            return index
        with self._kept.loading(key):
            index = self._kept.get(key) or self._as_listed(shard) or self.reload(shard)
            self._kept.put(key, index)
            return index

    def _as_listed(self, shard: int) -> ShardIndex | None:
        """Read the index in one request. The result is None unless the shard is exactly as the catalogue lists it."""
        entry = self.spec.shards[shard]
        count = footer_size(self.spec)
        start = entry.size - count

        def parse(footer: Any) -> ShardIndex | None:
            index = parse_footer(footer, self.spec, entry.size)
            return index if index and index.digest == entry.digest else None

        segment = CacheSegment(entry.digest, start, count)
        if self.cache:
            with suppress(OSError), open(self.cache.paths([segment])[0], "rb") as file:
                if index := parse(file.read(count)):
                    return index
        (footer,) = self.storage.try_ranges([ByteRange(self.spec.key(shard), start, entry.size)])
        footer = self.read(shard, start, count) if footer is None else bytes(footer)
        index = parse(footer)
        if index and self.cache:
            self.cache.write([(segment, 0, footer)])
        return index

    def reload(self, shard: int) -> ShardIndex:
        """Read a shard's index again from storage. A longer shard that an append has made from it is accepted too."""
        entry = self.spec.shards[shard]
        key = self.spec.key(shard)
        index = None
        for _ in range(ATTEMPTS):
            found = self.storage.stat(key)
            if found is None:
                raise self.damaged(shard, "it is missing")
            if found.encoding:
                from zarrloader.storage.remote import encoded_in_transit  # slow to import

                raise StoreError(f"Cannot read the shard {self.storage.name(key)}: {encoded_in_transit(found)}.")
            size = found.size
            with suppress(FileNotFoundError), self.storage.open(key) as reader:
                index = read_whole_footer(reader, self.spec, size)
            if index and (entry.digest in (index.digest, *index.ancestors) or index.digest == self._replaced.get(key)):
                self._kept.put((self.spec.path, shard), index)
                return index
        if index:
            raise self.damaged(shard, "it holds other data than the catalogue lists: swapped or altered")
        if size != entry.size:
            how = "truncated" if size < entry.size else "too long"
            raise self.damaged(shard, f"it is {how}, with {size:,} bytes instead of {entry.size:,}")
        raise self.damaged(shard, "its index is damaged")

    def locate(self, numbers: Array) -> tuple[dict[int, ShardIndex], Array]:
        """The indexes of the shards that hold some ascending chunks, and the kernel's table of where those lie."""
        shard_of = numbers // self.spec.shard_chunks
        edges = [0, *(np.flatnonzero(np.diff(shard_of)) + 1).tolist(), len(numbers)]
        shards = shard_of[edges[:-1]].tolist()
        unread = sum(self._kept.get((self.spec.path, shard)) is None for shard in shards)
        threads = min(_THREADS, unread if self.storage.remote else unread // _INDEXES_PER_THREAD)
        indexes = dict(zip(shards, list(parallel_map(self.index, shards, threads))))

        table = np.empty((len(numbers), CHUNK_COLUMNS), np.int64)
        for file, (index, (low, high)) in enumerate(zip(indexes.values(), pairwise(edges))):
            table[low:high] = self.table(index, numbers[low:high], file)
        return indexes, table

    def table(self, index: ShardIndex, numbers: Array, file: int = 0) -> Array:
        """The kernel's table of some chunks of one shard."""
        within = numbers % self.spec.shard_chunks
        table = np.empty((len(numbers), CHUNK_COLUMNS), np.int64)
        table[:, FILE] = file
        table[:, OFFSET] = offsets = index.offsets[within]
        table[:, LENGTH] = index.offsets[within + 1] - offsets
        table[:, CHECKSUM] = index.checksums[within]
        table[:, NUMBER] = numbers
        return table
