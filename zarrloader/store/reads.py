"""Chunks from where they are stored to the kernel, with the retries and the errors that go with it.

The kernel opens files itself. Bytes from a bucket or the cache are fetched here and handed to it, and so is
whatever it failed to read from a file, which either mends the matter or names it.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zarrloader import kernel
from zarrloader.arrays import TEXT, Array, spans
from zarrloader.kernel.plan import (
    LENGTH,
    NUMBER,
    OFFSET,
    SCRATCH_BYTES,
    Crew,
    Encoding,
    Job,
    Outcome,
    Placement,
    Status,
)
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.footer import Index
from zarrloader.store.indexes import ATTEMPTS, Shards
from zarrloader.timings import Timings

#: The most that one request asks for, in decoded bytes, unless a chunk is larger.
REQUEST_BYTES = 2 << 20
#: A smaller chunk would cost a disk a whole request for next to nothing, so it goes through the page cache.
_LEAST_DIRECT_BYTES = 16 << 10

#: Takes a buffer and a table of the chunks in it, and gives each chunk's status.
Sink = Callable[[Any, Array], Array]


class Read(NamedTuple):
    """Ascending chunks of one array: any that the kernel reads from files, or the adjacent ones of one request."""

    shards: Shards
    numbers: Array
    #: The paths and the table of a read from files.
    located: tuple[tuple[bytes, ...], Array] | None = None


def plan_reads(shards: Shards, numbers: Array) -> list[Read]:
    if not len(numbers):
        return []
    if shards.storage.remote or shards.cache:
        return plan_requests(shards, numbers)
    touched, table = shards.locate(numbers)
    paths = tuple(os.fsencode(shards.storage.name(shards.spec.key(shard))) for shard in touched)
    return [Read(shards, numbers, (paths, table))]


def plan_requests(shards: Shards, numbers: Array) -> list[Read]:
    spec = shards.spec
    chunk_bytes = spec.chunk_bytes
    if spec.dtype == TEXT:  # only the stored size tells how long the texts are
        chunk_bytes = max(chunk_bytes, spec.stored_bytes * spec.chunk_rows // max(spec.chunk_rows, spec.shape[0]))
    longest = max(1, REQUEST_BYTES // chunk_bytes)
    begins_a_run = (np.diff(numbers) != 1) | (numbers[1:] % spec.shard_chunks == 0)
    runs = np.split(numbers, np.flatnonzero(begins_a_run) + 1)
    return [Read(shards, run[low:high]) for run in runs for low, high in spans(0, len(run), longest)]


class Reading:
    """Runs reads, and keeps count of what they took. Safe to share between threads."""

    def __init__(
        self, threads: int, timings: Timings | None = None, direct: bool = False, scratch_bytes: int = SCRATCH_BYTES
    ) -> None:
        self._crew = Crew(threads, max(SCRATCH_BYTES, scratch_bytes))
        # Requests run side by side already, each on a thread of its own.
        self._alone = Crew(1)
        self._timings = timings or Timings()
        self._direct = direct

    def stop(self) -> None:
        """Make what is under way, and all that follows, end soon with ``CancelledError``."""
        self._crew.stop()

    def run(self, reads: Sequence[tuple[Read, Placement]], copies: Sequence[Job] = ()) -> None:
        """Fill the placements, or raise an error that names a shard. ``copies`` are jobs on memory."""
        from_files = [(read, placement) for read, placement in reads if read.located]
        requests = [(read, placement) for read, placement in reads if not read.located]
        if from_files or copies:
            jobs = [self._file_job(read, placement) for read, placement in from_files]
            statuses = self._count(kernel.run([*jobs, *copies], self._crew))
            for (read, placement), own in zip(from_files, statuses):
                if own.any():
                    requests += [(again, placement) for again in plan_requests(read.shards, read.numbers[own != 0])]
            if any(own.any() for own in statuses[len(jobs) :]):
                raise RuntimeError("Rows in memory were planned out of bounds. Please report this.")
        self.fetch([(read, partial(self._place, read, placement)) for read, placement in requests])

    def _file_job(self, read: Read, placement: Placement) -> Job:
        assert read.located
        encoding = _encoding(read)
        direct = self._direct and not self._timings.direct_refused and encoding.chunk_bytes >= _LEAST_DIRECT_BYTES
        return Job(*read.located, encoding, placement, direct)

    def _place(self, read: Read, placement: Placement, stored: Any, table: Array) -> Array:
        (statuses,) = self._count(kernel.run([Job(stored, table, _encoding(read), placement)], self._alone))
        return statuses

    def _count(self, outcome: Outcome) -> Sequence[Array]:
        if self._crew.stopped:
            raise CancelledError
        self._timings.add("reading", outcome.reading_seconds)
        self._timings.add("decoding", outcome.decoding_seconds)
        self._timings.waited_for_disk |= outcome.waited_for_disk
        self._timings.direct_refused |= outcome.direct_refused
        return outcome.statuses

    def fetch(self, requests: Sequence[tuple[Read, Sink]]) -> None:
        """Hand each request's bytes to its sink, until the sink finds them good."""
        if requests:
            threads = min(len(requests), requests[0][0].shards.storage.threads)
            list(parallel_map(lambda request: self._fetch(*request), requests, threads))

    def _fetch(self, read: Read, sink: Sink) -> None:
        shards = read.shards
        shard = int(read.numbers[0]) // shards.spec.shard_chunks
        for attempt in range(ATTEMPTS):
            index = shards.reload(shard) if attempt else shards.index(shard)
            table = _not_in_cache(shards, index, shards.table(index, read.numbers), sink)
            if not len(table):
                return
            start, count, within = _extent(table)
            asked = time.perf_counter()
            stored = shards.read(shard, start, count)
            self._timings.add("reading", time.perf_counter() - asked)
            statuses = sink(stored, within)
            if not statuses.any():
                if shards.cache:
                    shards.cache.write(index.digest, index.size, start, memoryview(stored))
                return
        first_bad = np.flatnonzero(statuses)[0]
        chunk = table[first_bad, NUMBER] % shards.spec.shard_chunks
        cause = "fails its checksum" if statuses[first_bad] == Status.MISMATCH else "cannot be decoded"
        raise shards.damaged(shard, f"chunk {chunk} {cause}")


def _encoding(read: Read) -> Encoding:
    spec = read.shards.spec
    return Encoding(spec.row_bytes, spec.chunk_rows, checksummed=True, compressed=spec.codec.compresses)


def _extent(table: Array) -> tuple[int, int, Array]:
    """Where adjacent chunks start, their bytes, and their table for a buffer of just those."""
    start = int(table[0, OFFSET])
    within = table.copy()
    within[:, OFFSET] -= start
    return start, int(within[-1, OFFSET] + within[-1, LENGTH]), within


def _not_in_cache(shards: Shards, index: Index, table: Array, sink: Sink) -> Array:
    """Give the sink what the cache has, and return the stretch of the table that is still wanted."""
    if not shards.cache:
        return table
    start, count, within = _extent(table)
    cached = memoryview(bytearray(count))
    if not shards.cache.read_into(index.digest, start, cached):
        return table
    bad = np.flatnonzero(sink(cached, within))
    return table[bad[0] : bad[-1] + 1] if len(bad) else table[:0]
