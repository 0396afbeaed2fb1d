"""Columns for a field that is one array, of numbers or of text."""

from __future__ import annotations

import math

import numpy as np

from zarrloader.loader import kernel
from zarrloader.loader.columns.base import BUFFERS, ChunkBuffer, Column, ColumnPlan, Holding, WindowRows
from zarrloader.loader.memory import Recycler
from zarrloader.rows import Dense, Rows, as_rows
from zarrloader.store.reader import ArrayReader
from zarrloader.store.schema import Field
from zarrloader.store.store import Store

#: From this size on, a read for each row costs less than copying the row through a window.
_DIRECT_ROW_BYTES = 64 << 10
#: How many gathers ahead a direct column announces rows, so that a disk has them ready.
_GATHERS_AHEAD = 2


def choose_column(store: Store, field: Field, holding: Holding) -> Column:
    reader = store.arrays[field.name]
    if holding.admit(field, reader):
        return HeldColumn(reader)
    large_rows = reader.spec.chunk_rows == 1 and reader.spec.row_bytes >= _DIRECT_ROW_BYTES
    if large_rows and not store.storage.remote:
        return DirectColumn(reader)
    return WindowedColumn(reader)


def expanded_bytes(field: Field) -> int:
    return 0


class _BufferedColumn(Column):
    def __init__(self) -> None:
        self._memory = Recycler()

    def gather(self, plan: ColumnPlan, start: int, stop: int) -> Rows:
        values = plan.decoded.to_dense()
        out = self._memory.empty((stop - start, *values.shape[1:]), values.dtype)
        # Any mode but the default lets NumPy write straight into `out`.
        return as_rows(values.take(plan.places[start:stop], axis=0, out=out, mode="clip"))


class WindowedColumn(_BufferedColumn):
    """The usual way: each window reads the chunks that hold its rows."""

    def __init__(self, reader: ArrayReader) -> None:
        super().__init__()
        self._chunk_rows = reader.spec.chunk_rows
        self._buffers = [ChunkBuffer(reader) for _ in range(BUFFERS)]

    def plan(self, window: WindowRows, buffer: int) -> ColumnPlan:
        chunks, places = window.locate(self._chunk_rows)
        reads = self._buffers[buffer].plan(chunks)
        return ColumnPlan(reads, as_rows(self._buffers[buffer].values), places)


class HeldColumn(_BufferedColumn):
    """A small field, read whole along with the first window, which is gathered before any other."""

    def __init__(self, reader: ArrayReader) -> None:
        super().__init__()
        self._all_chunks = np.arange(math.ceil(len(reader) / reader.spec.chunk_rows))
        self._whole = ChunkBuffer(reader)

    def plan(self, window: WindowRows, buffer: int) -> ColumnPlan:
        reads = self._whole.plan(self._all_chunks)
        return ColumnPlan(reads, as_rows(self._whole.values), window.rows)


class DirectColumn(Column):
    """Rows so large that each is a chunk. Gathering decodes them from the store straight into their batch."""

    def __init__(self, reader: ArrayReader) -> None:
        self._reader = reader
        self._memory = Recycler()

    def plan(self, window: WindowRows, buffer: int) -> ColumnPlan:
        return ColumnPlan(reads=[], decoded=Dense(self._reader.allocate(0)), places=window.rows)

    def gather(self, plan: ColumnPlan, start: int, stop: int) -> Rows:
        reader = self._reader
        out = self._memory.empty((stop - start, *reader.spec.shape[1:]), reader.spec.dtype)
        ahead = _GATHERS_AHEAD * (stop - start)
        first_unannounced = 0 if start == 0 else start + ahead
        coming = plan.places[first_unannounced : stop + ahead]
        kernel.read_ahead(reader, kernel.plan_scatter(reader, coming, plan.decoded.to_dense()))
        kernel.run(reader, kernel.plan_scatter(reader, plan.places[start:stop], out))
        return Dense(out)
