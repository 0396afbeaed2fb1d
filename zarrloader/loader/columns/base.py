"""What the columns of every layout share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, DType, distinct
from zarrloader.loader import kernel
from zarrloader.rows import Rows
from zarrloader.store.reader import ArrayReader
from zarrloader.store.schema import Field
from zarrloader.store.store import Store

#: One window is filled while the other is gathered.
BUFFERS = 2
#: Windows differ a little in size, so a buffer gets one spare chunk for so many, and seldom grows again.
_CHUNKS_PER_SPARE = 8
#: A field is small beside one whose rows are this many times larger.
_SMALL_RATIO = 16
#: Every rank reads all of a held field. That may add this share to what they read of the largest field.
_REREAD_SHARE = 0.02


class ColumnPlan(NamedTuple):
    """A field's part of a window. Once the reads have run, the window's row i is ``decoded[places[i]]``."""

    reads: list[kernel.Read]
    decoded: Rows
    places: Array


class Column(ABC):
    """One field's buffers, and its way through them."""

    @abstractmethod
    def plan(self, window: WindowRows, buffer: int) -> ColumnPlan:
        """Plan a window into one of the buffers."""

    @abstractmethod
    def gather(self, plan: ColumnPlan, start: int, stop: int) -> Rows:
        """A range of the window's rows, in memory of their own."""


class WindowRows:
    """A rank's rows of one window, in the order in which they are handed out."""

    def __init__(self, rows: Array) -> None:
        self.rows = rows
        self._located: dict[int, tuple[Array, Array]] = {}  # most fields have the same chunks

    def locate(self, chunk_rows: int) -> tuple[Array, Array]:
        """The chunks that hold the rows, and each row's place once those are decoded end to end."""
        if chunk_rows not in self._located:
            owners = self.rows // chunk_rows
            chunks = distinct(owners)
            shifts = np.empty(chunks[-1] + 1, np.int64)
            shifts[chunks] = (np.arange(len(chunks)) - chunks) * chunk_rows
            self._located[chunk_rows] = chunks, shifts.take(owners) + self.rows
        return self._located[chunk_rows]


class ChunkBuffer:
    """Decoded chunks of one array. Reused from window to window."""

    def __init__(self, reader: ArrayReader, dtype: DType | None = None) -> None:
        self._reader = reader
        self._dtype = reader.spec.dtype if dtype is None else dtype
        self._chunks: Array = np.zeros(0, np.int64)
        self.values = self._allocate(0)

    def _allocate(self, chunks: int) -> Array:
        spec = self._reader.spec
        return np.empty((chunks * spec.chunk_rows, *spec.shape[1:]), self._dtype)

    def plan(self, chunks: Array) -> list[kernel.Read]:
        """Make room for ascending ``chunks``, and give the reads that put them into ``values``."""
        if np.array_equal(chunks, self._chunks):  # a split that fits one window is read once
            return []
        self._chunks = chunks
        if len(self.values) < len(chunks) * self._reader.spec.chunk_rows:
            self.values = self._allocate(0)  # frees the old memory before the new is taken
            self.values = self._allocate(len(chunks) + len(chunks) // _CHUNKS_PER_SPARE)
        return kernel.plan_chunks(self._reader, chunks, self.values)


class Holding:
    """Decides which fields are held whole, instead of being read with each window."""

    def __init__(self, store: Store, world_size: int, limit: int) -> None:
        self.limit = limit
        self._left = limit
        self._store = store
        self._world_size = world_size
        self._largest = max(store.fields.values(), key=store.row_bytes)

    def admit(self, field: Field, reader: ArrayReader) -> bool:
        """Set memory aside for the field, if it fits and holding it pays."""
        size = reader.spec.row_bytes * self._store.rows
        if size > self._left or not self._pays(field, reader):
            return False
        self._left -= size
        return True

    def _pays(self, field: Field, reader: ArrayReader) -> bool:
        store = self._store
        if reader.spec.chunk_rows > store.catalogue.chunk_rows:
            return True  # each block would decode a chunk that is mostly other blocks' rows
        if not store.storage.remote:
            return False  # on a disk, chunks that match the blocks are as cheap to read with each window
        small = store.row_bytes(field) * _SMALL_RATIO <= store.row_bytes(self._largest)
        reread_bytes = (self._world_size - 1) * reader.spec.stored_bytes
        return small and reread_bytes <= _REREAD_SHARE * store.stored_bytes(self._largest)
