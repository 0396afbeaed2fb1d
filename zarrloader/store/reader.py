"""Checked, decoded chunks of one array, read by byte range."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from google_crc32c import value as crc32c

from zarrloader.arrays import TEXT, Array, as_bytes, distinct, spans
from zarrloader.errors import StoreError
from zarrloader.storage import Reader, Storage
from zarrloader.storage.cache import Cache
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.codecs import decode_text, decompress
from zarrloader.store.footer import Index, footer_size, parse_footer, read_whole_footer
from zarrloader.store.schema import ArraySpec

#: Decoded bytes in one read. A local read stays within the processor's cache until it is checked.
_LOCAL_RUN, _REMOTE_RUN = 512 << 10, 4 << 20
_LOCAL_BUNDLE = 4 << 20
_TAKE_BYTES = 32 << 20
_ATTEMPTS = 4


class Job(NamedTuple):
    """Reads from one shard: runs of (first chunk within the shard, chunks, first slot of the buffer)."""

    shard: int
    runs: list[list[int]]


class _Mismatch(Exception):
    """The bytes read are not the bytes that the index describes."""


class ArrayReader:
    """Safe to share between threads. Holds shard indexes, but no open file."""

    def __init__(self, storage: Storage, spec: ArraySpec, cache: Cache | None = None) -> None:
        self.spec = spec
        self._storage, self._cache = storage, cache
        self._indexes: dict[int, Index] = {}
        self._misses = 0
        # Remote runs are jobs of their own, so that they are all in flight together.
        self._bundle_chunks = 1 if storage.remote else max(1, _LOCAL_BUNDLE // max(spec.chunk_bytes, 16 << 10))
        self._locks: dict[tuple[int, int], threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayReader, (self._storage, self.spec, self._cache)

    def __len__(self) -> int:
        return self.spec.shape[0]

    def allocate(self, chunks: int) -> Array:
        return np.empty((chunks * self.spec.chunk_rows, *self.spec.shape[1:]), self.spec.dtype)

    def jobs(self, chunks: Array) -> list[Job]:
        """Plan the reads that put ascending ``chunks`` into consecutive slots, joining adjacent ones."""
        if not len(chunks):
            return []
        spec, remote = self.spec, self._storage.remote
        shards, inner = np.divmod(chunks, spec.shard_chunks)
        slots = np.arange(len(chunks))
        begins = np.ones(len(chunks), bool)
        begins[1:] = (np.diff(chunks) != 1) | (inner[1:] == 0)
        longest = max(1, (_REMOTE_RUN if remote else _LOCAL_RUN) // spec.chunk_bytes)
        begins |= (slots - np.maximum.accumulate(slots * begins)) % longest == 0
        firsts = np.flatnonzero(begins)
        runs = np.stack([inner[firsts], np.diff(firsts, append=len(chunks)), firsts], axis=1).tolist()
        group = firsts // self._bundle_chunks
        cuts = [0, *np.flatnonzero(np.diff(group) | np.diff(shards[firsts])) + 1, len(runs)]
        return [Job(int(shards[firsts[a]]), runs[a:b]) for a, b in zip(cuts, cuts[1:])]

    def bundles(self, chunks: Array) -> list[list[Job]]:
        """The jobs in groups that are worth a thread's turn. In a large store, each job is a single block."""
        return [list(jobs) for _, jobs in groupby(self.jobs(chunks), lambda j: j.runs[0][2] // self._bundle_chunks)]

    def run(self, job: Job, out: Array) -> None:
        """Decode a job's chunks into their slots of ``out``, or raise an error that names the shard."""
        with self._open(job.shard) as reader:
            for attempt in range(_ATTEMPTS):
                try:
                    # A mismatch is a bad transfer, a shard that an append has replaced, or damage.
                    index = self.reload(job.shard) if attempt else self._index(job.shard, reader)
                    if attempt:
                        with self._open(job.shard) as fresh:
                            self._decode(fresh, index, job, out)
                    else:
                        self._decode(reader, index, job, out)
                    return
                except _Mismatch as mismatch:
                    cause = str(mismatch)
                except FileNotFoundError:
                    raise self.damaged(job.shard, "it is missing") from None
        raise self.damaged(job.shard, cause)

    def read_ahead(self, jobs: list[Job]) -> None:
        """Have the kernel start on some reads, unless they are in memory already."""
        if self._storage.remote or self._cache or not jobs:
            return
        with suppress(_Mismatch, StoreError):  # the job itself will report it
            if self._misses <= 0 and not self._would_wait(jobs[-1]):
                return
            # One miss vouches for several calls, since a store that is partly in memory answers either way.
            self._misses = self._misses - 1 if self._misses > 0 else 15
            for job in jobs:
                with self._open(job.shard) as reader:
                    offsets = self._index(job.shard, reader).offsets
                    for first, count, _ in job.runs:
                        reader.expect(int(offsets[first]), int(offsets[first + count] - offsets[first]))

    def _would_wait(self, job: Job) -> bool:
        with self._open(job.shard) as reader:
            last = job.runs[-1][0]
            # The middle, because a chunk shares its first page with a neighbour.
            return reader.would_wait(int(self._index(job.shard, reader).offsets[last : last + 2].sum()) // 2)

    def damaged(self, shard: int, cause: str) -> StoreError:
        return StoreError(
            f"Cannot read the shard {self._storage.name(self.spec.key(shard))}: {cause}. "
            "Run `zarrloader verify` to list all damage, then restore the shard or ingest again."
        )

    def _open(self, shard: int) -> Reader:
        try:
            return self._storage.open(self.spec.key(shard))
        except FileNotFoundError:
            raise self.damaged(shard, "it is missing") from None

    def _index(self, shard: int, reader: Reader) -> Index:
        if shard not in self._indexes:
            with self._locks.setdefault((os.getpid(), shard), threading.Lock()):
                if shard not in self._indexes:
                    self._indexes[shard] = self._load(shard, reader)
        return self._indexes[shard]

    def _load(self, shard: int, reader: Reader) -> Index:
        entry, count = self.spec.shards[shard], footer_size(self.spec.shard_chunks)
        start = entry.size - count

        def parse(footer: Any) -> Index | None:
            index = parse_footer(footer, self.spec.shard_chunks, entry.size)
            return index if index and index.digest == entry.digest else None

        cached = memoryview(bytearray(count))
        if self._cache and self._cache.read_into(entry.digest, start, cached) and (index := parse(cached)):
            return index
        footer = reader.read(start, count)
        if (index := parse(footer)) is None:
            raise _Mismatch("its index is damaged")
        if self._cache:
            self._cache.write(entry.digest, entry.size, start, footer)
        return index

    def reload(self, shard: int) -> Index:
        """Read a shard's index afresh, accepting a longer shard that an append made from it."""
        entry = self.spec.shards[shard]
        for _ in range(_ATTEMPTS):
            found = self._storage.stat(self.spec.key(shard))
            if found is None:
                raise self.damaged(shard, "it is missing")
            size = found.size
            with self._open(shard) as reader:
                index = read_whole_footer(reader, self.spec.shard_chunks, size)
            if index and entry.digest in (index.digest, *index.ancestors):
                self._indexes[shard] = index
                return index
        if index:
            raise self.damaged(shard, "it holds other data than the catalogue lists: swapped or altered")
        if size != entry.size:
            how = "truncated" if size < entry.size else "too long"
            raise self.damaged(shard, f"it is {how}, with {size:,} bytes instead of {entry.size:,}")
        raise self.damaged(shard, "its index is damaged")

    def _decode(self, reader: Reader, index: Index, job: Job, out: Array) -> None:
        spec = self.spec
        low, high = job.runs[0][0], job.runs[-1][0] + job.runs[-1][1]
        offsets = index.offsets[low : high + 1].tolist()
        checksums = index.checksums[low:high].tolist()
        size, rows, text = spec.chunk_bytes, spec.chunk_rows, spec.dtype == TEXT
        flat: Any = None if text else as_bytes(out).data
        direct = not (text or spec.codec.compresses or self._cache or self._storage.remote)
        for first, count, slot in job.runs:
            at = first - low
            bounds, sums = offsets[at : at + count + 1], checksums[at : at + count]
            if direct:
                _read_in_place(reader, bounds[0], flat[slot * size : (slot + count) * size], sums, first)
                continue
            for place, encoded in enumerate(self._fetch(reader, index, bounds, sums, first), slot):
                if text:
                    raw = decompress(encoded) if spec.codec.compresses else encoded
                    out[place * rows : (place + 1) * rows] = decode_text(raw)
                elif spec.codec.compresses:
                    decompress(encoded, flat[place * size : (place + 1) * size])
                else:
                    flat[place * size : (place + 1) * size] = encoded

    def _fetch(self, reader: Reader, index: Index, bounds: list[int], sums: list[int], first: int) -> list[Any]:
        """The encoded chunks between ``bounds``, checked, from the cache where it has them."""
        start, stop = bounds[0], bounds[-1]

        def cut(data: memoryview) -> tuple[list[Any], list[int]]:
            chunks = [data[a - start : b - start - 4] for a, b in zip(bounds, bounds[1:])]
            tails = [int.from_bytes(data[b - start - 4 : b - start], "little") for b in bounds[1:]]
            return chunks, [i for i, c in enumerate(chunks) if not crc32c(c) == tails[i] == sums[i]]

        if self._cache is None:
            chunks, bad = cut(memoryview(reader.read(start, stop - start)))
        else:
            data = memoryview(bytearray(stop - start))
            hit = self._cache.read_into(index.digest, start, data)
            chunks, bad = cut(data) if hit else ([], [0, len(sums) - 1])
            if bad:
                low, high = bounds[bad[0]], bounds[bad[-1] + 1]
                reader.read_into(low, [data[low - start : high - start]])
                chunks, bad = cut(data)
                if not bad:
                    self._cache.write(index.digest, index.size, low, data[low - start : high - start])
        if bad:
            raise _Mismatch(f"chunk {first + bad[0]} fails its checksum")
        return chunks

    def read_chunks(self, chunks: Array) -> Array:
        out = self.allocate(len(chunks))
        jobs = self.jobs(chunks)
        list(parallel_map(lambda job: self.run(job, out), jobs, min(len(jobs), self._storage.threads)))
        return out

    def slice(self, start: int = 0, stop: int | None = None) -> Array:
        stop, step = len(self) if stop is None else stop, self.spec.chunk_rows
        rows = self.read_chunks(np.arange(start // step, -(-stop // step) if stop > start else 0))
        return rows[start % step : start % step + stop - start]

    def slabs(self, start: int = 0, stop: int | None = None, size: int = 8 << 20) -> Iterator[Array]:
        """Consecutive rows, about ``size`` bytes at a time."""
        step = max(1, size // self.spec.chunk_bytes) * self.spec.chunk_rows
        for low, high in spans(start, len(self) if stop is None else stop, step):
            yield self.slice(low, high)

    def take(self, rows: Array) -> Array:
        """Any rows in any order. Each chunk is read once, and few are in memory at a time."""
        step = self.spec.chunk_rows
        out = np.empty((len(rows), *self.spec.shape[1:]), self.spec.dtype)
        order = np.argsort(rows, kind="stable")
        owners, within = np.divmod(rows[order], step)
        chunks = distinct(owners)
        for low, high in spans(0, len(chunks), max(1, _TAKE_BYTES // self.spec.chunk_bytes)):
            group = chunks[low:high]
            a, b = np.searchsorted(owners, [group[0], group[-1] + 1])
            places = np.searchsorted(group, owners[a:b]) * step + within[a:b]
            out[order[a:b]] = self.read_chunks(group)[places]
        return out


def _read_in_place(reader: Reader, start: int, out: memoryview, sums: list[int], first: int) -> None:
    """Read uncompressed chunks straight into ``out``, with their trailing checksums going aside."""
    size = len(out) // len(sums)
    buffers: list[Any] = []
    for at in range(0, len(out), size):
        buffers += (out[at : at + size], bytearray(4))
    whole = reader.read_into(start, buffers) == len(out) + 4 * len(sums)
    for i, checksum in enumerate(sums):
        if not (whole and crc32c(buffers[2 * i]) == checksum == int.from_bytes(buffers[2 * i + 1], "little")):
            raise _Mismatch(f"chunk {first + i} fails its checksum")
