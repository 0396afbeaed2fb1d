"""``ArrayReader``, which reads entries of one stored array, checks them and decodes them.

An entry is one step along the array's first axis. Layouts build a field's rows from these entries, and the loader uses
the same class to plan its reads.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from zarrloader import kernel
from zarrloader.arrays import TEXT, Array, as_bytes, offsets_of, spans
from zarrloader.errors import StoreError
from zarrloader.kernel.plain import stored_chunk, without_checksum
from zarrloader.kernel.plan import Placement, Ranges, Status
from zarrloader.machine import usable_cores
from zarrloader.storage import Storage
from zarrloader.storage.cache import Cache
from zarrloader.store.boxes import RowBoxes, TileGrids, in_chunks, tile_grids
from zarrloader.store.codecs import decode_text, decompress
from zarrloader.store.footer import ShardIndex
from zarrloader.store.indexes import ArrayShards, IndexCache, WhyUnreadable
from zarrloader.store.reads import ChunkRead, ReadRunner, plan_reads, plan_requests, with_gaps_filled
from zarrloader.store.schema import ArraySpec

#: More threads than this gain nothing, because the speed of the memory is then the limit.
MOST_THREADS = 8
#: The kernel is given at most this many bytes in one call, because Ctrl-C is noticed only between calls.
_PORTION_BYTES = 256 << 20


class ArrayReader:
    """Reads one array. Threads may share a reader."""

    def __init__(
        self,
        storage: Storage,
        spec: ArraySpec,
        cache: Cache | None = None,
        indexes: IndexCache | None = None,
        why_unreadable: WhyUnreadable | None = None,
        replaced: Mapping[str, str] | None = None,
    ) -> None:
        self.spec = spec
        self._shards = ArrayShards(storage, spec, cache, indexes or IndexCache(), why_unreadable, replaced or {})

    def __len__(self) -> int:
        return self.spec.shape[0]

    @property
    def as_tiles(self) -> ArrayReader:
        """A reader of the same shards whose entries are the stored tiles. Without tiles, that is this reader."""
        return self

    def reload(self, shard: int) -> ShardIndex:
        """Read a shard's index again from storage. A longer shard that an append has made from it is accepted too."""
        return self._shards.reload(shard)

    def in_chunks(self, ranges: Ranges) -> Ranges:
        """Convert ranges of entries to the form that the kernel takes. Only an array in tiles needs a conversion."""
        return ranges

    def boxes_in_chunks(self, entries: Array, boxes: RowBoxes) -> Ranges:
        """Convert boxes to the form that the kernel takes.

        A box's first axis is the array's first axis, along which each box's start counts from one of ``entries``.
        """
        tile, starts = (self.spec.chunk_rows, *self.spec.shape[1:]), boxes.starts.copy()
        starts[:, 0] += entries
        grids = np.broadcast_to(tile_grids(np.array(self.spec.shape), tile), starts.shape)
        stored = TileGrids(tile, np.zeros_like(entries), grids)
        return in_chunks(boxes._replace(starts=starts), stored, self.spec.typesize)

    def chunks_of(self, ranges: Ranges) -> Array:
        """The numbers of the chunks to read for a result of ``in_chunks`` or ``boxes_in_chunks``."""
        if ranges.stops is not None:
            self._require_within(ranges.starts, ranges.stops)
        chunks = kernel.list_chunks(ranges.starts, ranges.stops, 1 if ranges.boxes else self.spec.chunk_rows)
        if ranges.boxes and self._shards.storage.remote:
            return with_gaps_filled(self._shards, chunks, ranges.boxes.wanted_bytes)
        return chunks

    def _require_within(self, starts: Array, stops: Array) -> None:
        if len(stops) and (starts[0] < 0 or stops.max() > len(self) or (stops < starts).any()):
            raise StoreError(
                f"Cannot read {self._shards.storage.name(self.spec.path)}, because its field's offsets point outside "
                "it. Restore the repository from a copy, or ingest again."
            )

    def plan(self, chunks: Array) -> list[ChunkRead]:
        """Plan the reading of some ascending chunks, for a ``ReadRunner`` to carry out. This is not for text."""
        return plan_reads(self._shards, chunks)

    def slice(self, start: int = 0, stop: int | None = None) -> Array:
        stop = len(self) if stop is None else stop
        if self.spec.dtype == TEXT:
            return self._take_text(np.arange(start, stop))
        starts, stops, places = np.array([[start], [max(start, stop)], [0]], np.int64)
        return self._gather(Ranges(starts, stops, places), max(0, stop - start))

    def slabs(self, start: int = 0, stop: int | None = None, size: int = 8 << 20) -> Iterator[Array]:
        """Consecutive rows, about ``size`` bytes at a time."""
        step = max(1, size // self.spec.chunk_memory) * self.spec.chunk_rows
        for low, high in spans(start, len(self) if stop is None else stop, step):
            yield self.slice(low, high)

    def take(self, rows: Array) -> Array:
        """Any rows in any order. Each chunk is read once."""
        if self.spec.dtype == TEXT:
            return self._take_text(rows)
        ascending, places = kernel.sort_with_places(rows)
        return self._gather(Ranges(ascending, None, places), len(rows))

    def row_ranges(self, rows: Array) -> tuple[Array, Array]:
        """For an array of offsets: where the values of each of these rows start, and where they stop."""
        starts, stops = self.take(np.concatenate([rows, rows + 1])).reshape(2, -1)
        return starts, stops

    def take_ranges(self, starts: Array, stops: Array) -> Array:
        """Read several ranges of entries into one array, end to end.

        The ranges may come in any order. Two of them may be equal, but must not overlap otherwise.
        """
        offsets = offsets_of(stops - starts)
        order = np.lexsort((stops, starts))
        return self._gather(Ranges(starts[order], stops[order], offsets[order]), int(offsets[-1]))

    def _gather(self, ranges: Ranges, count: int) -> Array:
        out = np.empty((count, *self.spec.shape[1:]), self.spec.dtype)
        self.read_into(out, self.in_chunks(ranges))
        return out

    def read_into(self, out: Array, ranges: Ranges) -> None:
        chunks, placement = self.chunks_of(ranges), Placement(ranges, (as_bytes(out),))
        runner = ReadRunner(min(MOST_THREADS, usable_cores()))
        for low, high in spans(0, len(chunks), max(MOST_THREADS, _PORTION_BYTES // self._shards.spec.chunk_bytes)):
            runner.run([(read, placement) for read in self.plan(chunks[low:high])])

    def _take_text(self, rows: Array) -> Array:
        out = np.empty((len(rows), *self.spec.shape[1:]), TEXT)
        ascending, places = kernel.sort_with_places(rows)
        ranges = Ranges(ascending, None, places)
        sink = partial(self._place_text, ranges, out)
        ReadRunner(1).fetch([(read, sink) for read in plan_requests(self._shards, self.chunks_of(ranges))])
        return out

    def _place_text(self, ranges: Ranges, out: Array, source: Any, table: Array) -> Array:
        """Check, decode and place chunks of text. The kernel cannot do that, because strings are Python objects."""
        statuses = np.full(len(table), Status.DONE)
        for i, (file, offset, length, checksum, number) in enumerate(table.tolist()):
            try:
                content = without_checksum(stored_chunk(source, file, offset, length), checksum)
            except OSError:  # the cache lacks it
                content = None
            if content is None:
                statuses[i] = Status.MISMATCH
                continue
            values = decode_text(decompress(content) if self.spec.codec.compresses else content)
            values = values.reshape(-1, *self.spec.shape[1:])
            first = number * self.spec.chunk_rows
            low, high = np.searchsorted(ranges.starts, [first, first + self.spec.chunk_rows])
            out[ranges.places[low:high]] = values[ranges.starts[low:high] - first]
        return statuses
