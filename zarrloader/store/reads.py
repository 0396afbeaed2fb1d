"""Gets chunks from storage to the kernel, tries again if that fails, and words the errors.

The kernel opens local files itself, including those of the cache. Bytes from a bucket are fetched here, many ranges at
a time, and handed to the kernel. A chunk that fails in either way is fetched again on its own through ``Storage``,
which either succeeds or raises an error that names the shard.
"""

from __future__ import annotations

import os
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zarrloader import kernel
from zarrloader.arrays import TEXT, Array, expand_ranges
from zarrloader.kernel.plan import (
    FILE,
    LENGTH,
    NUMBER,
    OFFSET,
    SCRATCH_BYTES,
    ChunkEncoding,
    Job,
    KernelThreads,
    Outcome,
    Placement,
    Status,
)
from zarrloader.storage.base import ByteRange
from zarrloader.storage.cache import SEGMENT_BYTES, CacheSegment
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.footer import ShardIndex
from zarrloader.store.indexes import ATTEMPTS, ArrayShards
from zarrloader.timings import Timings

#: The most that one request asks for, in decoded bytes, unless a chunk is larger.
_REQUEST_BYTES = 2 << 20
#: The requests of one ``ChunkRead`` are made together, and reach the kernel in one call. These are the most bytes and
#: the most requests in one read, and the most reads at a time. They keep the number of connections well below the usual
#: limit of 1,024 open files.
_READ_BYTES, _REQUESTS_IN_READ, READS_IN_FLIGHT = 8 << 20, 20, 10
#: The memory of a read in progress. Each connection has its own buffer, besides the bytes that it delivers.
READ_MEMORY = 2 * _READ_BYTES
#: A request for tiles also fetches gaps of up to this size between them, which saves requests. But all requests
#: together may fetch at most ``_MOST_FETCHED`` times the bytes that are wanted.
_LONGEST_GAP_BYTES, _MOST_FETCHED = 128 << 10, 1.9
#: The threads of one read, when it has to make its requests one by one.
_REQUEST_THREADS = 5
#: Smaller chunks are always read through the page cache. A direct read would cost the disk a whole request for each.
_LEAST_DIRECT_BYTES = 16 << 10

#: A function that checks and uses chunks. It takes paths or buffers and a table of the chunks in them, and returns each
#: chunk's status.
Sink = Callable[[Any, Array], Array]
#: A function that fetches byte ranges. It returns a buffer for each range, or None where it failed.
Get = Callable[[Sequence[ByteRange]], Sequence[Any]]


class ChunkRead(NamedTuple):
    """Some ascending chunks of one array that are read together, from local files or with a few requests."""

    shards: ArrayShards
    numbers: Array
    #: If the kernel reads the chunks straight from the shards: the shards' paths, and the table of the chunks.
    located: tuple[tuple[bytes, ...], Array] | None = None


def plan_reads(shards: ArrayShards, numbers: Array) -> list[ChunkRead]:
    if not len(numbers):
        return []
    if shards.storage.remote or shards.cache:
        return plan_requests(shards, numbers)
    indexes, table = shards.locate(numbers)
    paths = tuple(os.fsencode(shards.storage.name(shards.spec.key(shard))) for shard in indexes)
    return [ChunkRead(shards, numbers, (paths, table))]


def with_gaps_filled(shards: ArrayShards, numbers: Array, wanted_bytes: int) -> Array:
    """Add the chunks that lie in short gaps between the wanted ones, where that saves a request.

    The kernel skips the added chunks, since no box overlaps them.
    """
    if len(numbers) < 2:
        return numbers
    _, table = shards.locate(numbers)
    gaps = table[1:, OFFSET] - (table[:-1, OFFSET] + table[:-1, LENGTH])
    short = np.flatnonzero((np.diff(table[:, FILE]) == 0) & (gaps > 0) & (gaps <= _LONGEST_GAP_BYTES))
    short = short[np.argsort(gaps[short], kind="stable")]
    filled = short[np.cumsum(gaps[short]) <= _MOST_FETCHED * wanted_bytes - table[:, LENGTH].sum()]
    counts = np.ones(len(numbers), np.int64)
    counts[filled] = numbers[filled + 1] - numbers[filled]
    return expand_ranges(numbers, counts)


def plan_requests(shards: ArrayShards, numbers: Array) -> list[ChunkRead]:
    if not len(numbers):
        return []
    firsts = np.flatnonzero(_begin_requests(shards, numbers))
    sizes = np.maximum(np.diff(firsts, append=len(numbers)) * _chunk_bytes(shards), _READ_BYTES / _REQUESTS_IN_READ)
    read_of = (np.cumsum(sizes) - 1) // _READ_BYTES
    return [ChunkRead(shards, own) for own in np.split(numbers, firsts[1:][np.diff(read_of) > 0])]


def _chunk_bytes(shards: ArrayShards) -> int:
    spec = shards.spec
    # The dtype does not tell how long texts are, so their size is estimated from the stored bytes.
    of_texts = spec.stored_bytes * spec.chunk_rows // max(spec.chunk_rows, spec.shape[0]) if spec.dtype == TEXT else 0
    return max(spec.chunk_bytes, of_texts)


def _begin_requests(shards: ArrayShards, numbers: Array) -> Array:
    """For each of some ascending chunks, whether it is the first of a request."""
    begins_a_run = np.append(True, (np.diff(numbers) != 1) | (numbers[1:] % shards.spec.shard_chunks == 0))
    in_its_run = numbers - np.maximum.accumulate(numbers * begins_a_run)
    return in_its_run % max(1, _REQUEST_BYTES // _chunk_bytes(shards)) == 0


class ReadRunner:
    """Carries out reads, and adds the time that they take to ``timings``. Threads may share it."""

    def __init__(
        self, threads: int, timings: Timings | None = None, direct: bool = False, scratch_bytes: int = SCRATCH_BYTES
    ) -> None:
        self._pool = KernelThreads(threads, max(SCRATCH_BYTES, scratch_bytes))
        # Requests already run in parallel, so the kernel decodes each on the thread that fetched it.
        self._one_thread = KernelThreads(1)
        self._timings = timings or Timings()
        self._direct = direct

    def stop(self) -> None:
        """Cancel the reads in progress and all later ones. They soon raise ``CancelledError``."""
        self._pool.stop()

    def run(self, reads: Sequence[tuple[ChunkRead, Placement]], copies: Sequence[Job] = ()) -> None:
        """Read chunks into their placements, or raise an error that names a shard.

        ``copies`` are further jobs for the same call of the kernel, which copy rows that are in memory already.
        """
        from_files = [(read, placement) for read, placement in reads if read.located]
        requests = [(read, placement) for read, placement in reads if not read.located]
        if from_files or copies:
            jobs = [self._file_job(read, placement) for read, placement in from_files]
            statuses = self._count(kernel.run([*jobs, *copies], self._pool))
            for (read, placement), own in zip(from_files, statuses):
                if own.any():
                    requests += [(again, placement) for again in plan_requests(read.shards, read.numbers[own != 0])]
            if any(own.any() for own in statuses[len(jobs) :]):
                raise RuntimeError("Rows in memory were planned out of bounds. Please report this.")
        self.fetch([(read, partial(self._place, read, placement)) for read, placement in requests])

    def _file_job(self, read: ChunkRead, placement: Placement) -> Job:
        assert read.located
        encoding = _encoding(read)
        direct = self._direct and not self._timings.direct_refused and encoding.chunk_bytes >= _LEAST_DIRECT_BYTES
        return Job(*read.located, encoding, placement, direct)

    def _place(self, read: ChunkRead, placement: Placement, stored: Any, table: Array) -> Array:
        (statuses,) = self._count(kernel.run([Job(stored, table, _encoding(read), placement)], self._one_thread))
        return statuses

    def _count(self, outcome: Outcome) -> Sequence[Array]:
        if self._pool.stopped:
            raise CancelledError
        self._timings.add("reading", outcome.reading_seconds)
        self._timings.add("decoding", outcome.decoding_seconds)
        self._timings.waited_for_disk |= outcome.waited_for_disk
        self._timings.direct_refused |= outcome.direct_refused
        return outcome.statuses

    def fetch(self, requests: Sequence[tuple[ChunkRead, Sink]]) -> None:
        """Fetch each read's bytes and hand them to its sink. Chunks that the sink rejects are fetched again."""
        if requests:
            threads = min(len(requests), READS_IN_FLIGHT, requests[0][0].shards.storage.threads)
            list(parallel_map(lambda request: self._fetch(*request), requests, threads))

    def _fetch(self, read: ChunkRead, sink: Sink) -> None:
        """Try the cache, then all ranges at once, and then request by request.

        Each step gets the chunks still missing.
        """
        shards = read.shards
        indexes, table = shards.locate(read.numbers)
        if shards.cache:
            segments, in_segments = _in_segments(list(indexes.values()), table)
            table = table[sink(shards.cache.paths(segments), in_segments) != 0]
        if len(table):
            table = table[self._fetch_together(shards, indexes, table, sink, shards.storage.try_ranges) != 0]
        if len(table):
            numbers = table[:, NUMBER]
            requests = np.split(numbers, np.flatnonzero(_begin_requests(shards, numbers))[1:])
            threads = min(len(requests), _REQUEST_THREADS, shards.storage.threads)
            list(parallel_map(partial(self._fetch_or_fail, shards, sink), requests, threads))

    def _fetch_or_fail(self, shards: ArrayShards, sink: Sink, numbers: Array) -> None:
        shard = int(numbers[0]) // shards.spec.shard_chunks

        def read(ranges: Sequence[ByteRange]) -> list[bytes]:
            return [shards.read(shard, start, stop - start) for _, start, stop in ranges]

        for attempt in range(ATTEMPTS):
            index = shards.reload(shard) if attempt else shards.index(shard)
            statuses = self._fetch_together(shards, {shard: index}, shards.table(index, numbers), sink, read)
            if not statuses.any():
                return
        first_bad = np.flatnonzero(statuses)[0]
        cause = "fails its checksum" if statuses[first_bad] == Status.MISMATCH else "cannot be decoded"
        chunk, noun = int(numbers[first_bad]), "tile" if shards.name_rows else "chunk"
        raise shards.damaged(shard, f"{noun} {chunk % shards.spec.shard_chunks} {cause}", chunk)

    def _fetch_together(
        self, shards: ArrayShards, indexes: dict[int, ShardIndex], table: Array, sink: Sink, get: Get
    ) -> Array:
        """Make one attempt at some chunks, and return each one's status. Those that are intact go to the cache."""
        begins = _begin_requests(shards, table[:, NUMBER])
        starts, stops = table[begins, OFFSET], (table[:, OFFSET] + table[:, LENGTH])[np.roll(begins, -1)]
        keys = [shards.spec.key(shard) for shard in indexes]
        ranges = list(map(ByteRange, (keys[file] for file in table[begins, FILE]), starts.tolist(), stops.tolist()))
        asked = time.perf_counter()
        buffers = [b"" if data is None else data for data in get(ranges)]
        self._timings.add("reading", time.perf_counter() - asked)

        in_buffers = _moved(table, np.cumsum(begins) - 1, starts)
        statuses = sink(buffers, in_buffers)
        if shards.cache and (good := statuses == Status.DONE).any():
            segments, in_segments = _in_segments(list(indexes.values()), table[good])
            shards.cache.write(_cached_parts(segments, in_segments, buffers, in_buffers[good]))
        return statuses


def _encoding(read: ChunkRead) -> ChunkEncoding:
    spec = read.shards.spec
    return ChunkEncoding(spec.row_bytes, spec.chunk_rows, checksummed=True, compressed=spec.codec.compresses)


def _moved(table: Array, files: Array, starts: Array) -> Array:
    """The same table of chunks for other files or buffers.

    Each of those holds a shard's bytes from one of ``starts`` on.
    """
    moved = table.copy()
    moved[:, FILE], moved[:, OFFSET] = files, table[:, OFFSET] - starts[files]
    return moved


def _in_segments(indexes: Sequence[ShardIndex], table: Array) -> tuple[list[CacheSegment], Array]:
    """The cache segments that hold some chunks, and the table of the chunks within those segments.

    A shard is divided at every multiple of ``SEGMENT_BYTES``, and a segment has the chunks that start in one such part.
    """
    stretches = table[:, OFFSET] // SEGMENT_BYTES
    begins = np.append(True, (np.diff(stretches) != 0) | (np.diff(table[:, FILE]) != 0))
    segments = []
    for file, stretch in zip(table[begins, FILE].tolist(), stretches[begins].tolist()):
        offsets = indexes[file].offsets
        first, end = (
            bisect_left(offsets, edge * SEGMENT_BYTES, hi=len(offsets) - 1) for edge in (stretch, stretch + 1)
        )
        segments.append(CacheSegment(indexes[file].digest, int(offsets[first]), int(offsets[end] - offsets[first])))
    return segments, _moved(table, np.cumsum(begins) - 1, np.array([segment.start for segment in segments]))


def _cached_parts(
    segments: Sequence[CacheSegment], in_segments: Array, buffers: Sequence[Any], in_buffers: Array
) -> list[tuple[CacheSegment, int, Any]]:
    """What to write to the cache. Chunks that are adjacent both in a buffer and in a segment are written together."""
    steps = np.diff(np.stack([in_segments[:, FILE], in_buffers[:, FILE], in_buffers[:, NUMBER]]))
    begins = np.append(True, (steps.T != (0, 0, 1)).any(axis=1))
    stops = (in_buffers[:, OFFSET] + in_buffers[:, LENGTH])[np.roll(begins, -1)].tolist()
    firsts = (each[begins][:, [FILE, OFFSET]].tolist() for each in (in_segments, in_buffers))
    return [
        (segments[segment], offset, memoryview(buffers[buffer])[start:stop])
        for (segment, offset), (buffer, start), stop in zip(*firsts, stops)
    ]
