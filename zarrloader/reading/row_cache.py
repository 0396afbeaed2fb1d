"""Keeps rows in memory from epoch to epoch: all the rows of a small split, or all those of a small field.

The cached memory looks to the kernel like uncompressed chunks, so the same code copies rows from it and from shards.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from zarrloader import kernel
from zarrloader.arrays import Array, expand_ranges, offsets_of
from zarrloader.kernel.plan import CHUNK_COLUMNS, LENGTH, NUMBER, OFFSET, ChunkEncoding, Job, Placement, Ranges
from zarrloader.order.rowset import RowSet
from zarrloader.reading.columns import EntryRanges, NumericColumn, ValueArray
from zarrloader.store.reads import ChunkRead, ReadRunner

#: The kernel shares out its work by chunks, so cached memory is handed to it as chunks of about this size.
_CHUNK_BYTES = 64 << 10


class _CachedArray:
    """The decoded entries of one stored array, in memory."""

    def __init__(self, array: ValueArray, entries: int) -> None:
        entry_bytes = array.reader.spec.row_bytes
        self._reader = array.reader
        self._encoding = ChunkEncoding(
            entry_bytes, max(1, _CHUNK_BYTES // entry_bytes), checksummed=False, compressed=False
        )
        chunks = -(-entries // self._encoding.chunk_entries)
        self._memory = np.empty(chunks * self._encoding.chunk_bytes, np.uint8)

    def reads_into(self, ranges: Ranges) -> list[tuple[ChunkRead, Placement]]:
        """The reads that bring these entries from the store into the cache."""
        placement = Placement(self._reader.in_chunks(ranges), (self._memory,))
        return [(read, placement) for read in self._reader.plan(self._reader.chunks_of(placement.ranges))]

    def copy_out(self, placement: Placement) -> Job:
        """The kernel's job that copies cached entries to their places in a load."""
        starts, stops, *_ = placement.ranges
        numbers = kernel.list_chunks(starts, stops, self._encoding.chunk_entries)
        table = np.zeros((len(numbers), CHUNK_COLUMNS), np.int64)
        table[:, NUMBER] = numbers
        table[:, LENGTH] = self._encoding.chunk_bytes
        table[:, OFFSET] = numbers * self._encoding.chunk_bytes
        return Job([self._memory], table, self._encoding, placement)


class RowCache(ABC):
    """The rows of some columns, laid end to end in ascending order. They are read when they are first needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._arrays: dict[NumericColumn, list[_CachedArray]] = {}

    def __contains__(self, column: object) -> bool:
        return column in self._arrays

    @abstractmethod
    def entry_ranges(self, column: NumericColumn, ascending: Array) -> EntryRanges:
        """Where these rows lie in the cached memory."""

    @abstractmethod
    def fill(self, ascending: Array, reading: ReadRunner) -> None:
        """Read those of the rows that are not here yet."""

    def copies(self, column: NumericColumn, placements: Sequence[Placement]) -> list[Job]:
        """The kernel's jobs that copy from each of the column's arrays. They may run once ``fill`` has returned."""
        return [array.copy_out(placement) for array, placement in zip(self._arrays[column], placements)]


class CachedFields(RowCache):
    """Caches every row of some small dense fields. They are read all at once."""

    def __init__(self, columns: Sequence[NumericColumn], rows: int) -> None:
        super().__init__()
        self._arrays = {column: [_CachedArray(array, rows) for array in column.arrays] for column in columns}
        self._everything = Ranges(*np.array([[0], [rows], [0]], np.int64))
        self._filled = False

    def entry_ranges(self, column: NumericColumn, ascending: Array) -> EntryRanges:
        return EntryRanges(ascending, None)

    def fill(self, ascending: Array, reading: ReadRunner) -> None:
        with self._lock:
            if not self._filled:
                arrays = [array for own in self._arrays.values() for array in own]
                reading.run([read for array in arrays for read in array.reads_into(self._everything)])
                self._filled = True


class CachedSplit(RowCache):
    """Caches the rows of one split. They are read block by block, so a rank reads only the blocks that it needs."""

    def __init__(self, columns: Sequence[NumericColumn], members: RowSet, block_rows: int) -> None:
        super().__init__()
        self.rows = members.rows()
        self._block_rows = block_rows
        self._unread_blocks = kernel.list_chunks(self.rows, None, block_rows)
        # For columns whose rows differ in size: where each begins in cached memory, and where the last ends.
        self._offsets: dict[NumericColumn, Array] = {}
        for column in columns:
            starts, stops = column.entry_ranges(self.rows)
            entries = len(self.rows)
            if stops is not None:
                self._offsets[column] = offsets_of(stops - starts)
                entries = int(self._offsets[column][-1])
            self._arrays[column] = [_CachedArray(array, entries) for array in column.arrays]

    @cached_property
    def _consecutive(self) -> bool:
        return bool(self.rows[-1] - self.rows[0] == len(self.rows) - 1)

    def entry_ranges(self, column: NumericColumn, ascending: Array) -> EntryRanges:
        numbers = ascending - self.rows[0] if self._consecutive else np.searchsorted(self.rows, ascending)
        return self._ranges_by_number(column, numbers)

    def _ranges_by_number(self, column: NumericColumn, numbers: Array) -> EntryRanges:
        offsets = self._offsets.get(column)
        return EntryRanges(numbers, None) if offsets is None else EntryRanges(offsets[numbers], offsets[numbers + 1])

    def fill(self, ascending: Array, reading: ReadRunner) -> None:
        with self._lock:
            if not len(self._unread_blocks):
                return
            wanted = np.isin(self._unread_blocks, kernel.list_chunks(ascending, None, self._block_rows))
            block_starts = self._unread_blocks[wanted] * self._block_rows
            low, high = np.searchsorted(self.rows, [block_starts, block_starts + self._block_rows])
            numbers = expand_ranges(low, high - low)
            reads = []
            for column, arrays in self._arrays.items():
                places = self._ranges_by_number(column, numbers).starts
                ranges = Ranges(*column.entry_ranges(self.rows[numbers]), places)
                reads += [read for array in arrays for read in array.reads_into(ranges)]
            reading.run(reads)
            self._unread_blocks = self._unread_blocks[~wanted]
