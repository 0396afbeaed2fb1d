"""How one field gets from the store into a window, and from there into batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, distinct, expand_ranges
from zarrloader.loader.memory import Recycler
from zarrloader.rows import Csr, Dense, Rows, as_rows
from zarrloader.store.reader import ArrayReader, Job
from zarrloader.store.schema import Field
from zarrloader.store.store import Store

_HELD_BYTES = 64 << 20


class Read(NamedTuple):
    run: Callable[[], None]
    read_ahead: Callable[[], None]


class Loaded(NamedTuple):
    """A field's part of a window: once the reads are done, ``gather`` gives a range of its rows."""

    reads: list[Read]
    gather: Callable[[int, int], Rows]


class Window:
    """A rank's rows of one window, in the order in which they are handed out."""

    def __init__(self, rows: Array) -> None:
        self.rows = rows
        self._places: dict[int, tuple[Array, Array]] = {}

    def places(self, chunk_rows: int) -> tuple[Array, Array]:
        """The chunks that hold the rows, and each row's place once those are decoded end to end."""
        if chunk_rows not in self._places:
            owners = self.rows // chunk_rows
            chunks = distinct(owners)
            shifts = np.empty(chunks[-1] + 1, np.int64)
            shifts[chunks] = (np.arange(len(chunks)) - chunks) * chunk_rows
            self._places[chunk_rows] = chunks, shifts.take(owners) + self.rows
        return self._places[chunk_rows]


class Buffer:
    """Decoded chunks of one array. Reused from window to window."""

    def __init__(self, reader: ArrayReader) -> None:
        self._reader = reader
        self._chunks: Array = np.zeros(0, np.int64)
        self.values = reader.allocate(0)

    def load(self, chunks: Array) -> list[Read]:
        reader = self._reader
        if np.array_equal(chunks, self._chunks):  # a split that fits one window is read once
            return []
        self._chunks = chunks
        if len(self.values) < len(chunks) * reader.spec.chunk_rows:
            self.values = reader.allocate(0)
            self.values = reader.allocate(len(chunks) + len(chunks) // 8)
        return [Read(partial(self._run_all, jobs), partial(reader.read_ahead, jobs)) for jobs in reader.bundles(chunks)]

    def _run_all(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._run(job)

    def _run(self, job: Job) -> None:
        self._reader.run(job, self.values)


class WideBuffer(Buffer):
    """Sparse indices, widened to the int32 that SciPy gathers while they are still in the cache."""

    def __init__(self, reader: ArrayReader) -> None:
        super().__init__(reader)
        self.wide: Array = np.empty(0, np.int32)

    def load(self, chunks: Array) -> list[Read]:
        reads = super().load(chunks)
        if len(self.wide) != len(self.values):  # `values` itself is never touched, so it takes no memory
            self.wide = np.empty(len(self.values), np.int32)
        return reads

    def _run(self, job: Job) -> None:
        step, first = self._reader.spec.chunk_rows, job.runs[0][2]
        count = job.runs[-1][2] + job.runs[-1][1] - first
        narrow = self._reader.allocate(count)
        self._reader.run(Job(job.shard, [[a, b, slot - first] for a, b, slot in job.runs]), narrow)
        self.wide[first * step : (first + count) * step] = narrow


class Column(ABC):
    @abstractmethod
    def load(self, window: Window, slot: int) -> Loaded:
        """Plan a window into the first or second of the two buffers."""


def _take(values: Array, places: Array, memory: Recycler, start: int, stop: int) -> Rows:
    out = memory.empty((stop - start, *values.shape[1:]), values.dtype)
    # Any mode but the default lets NumPy write straight into `out`.
    return as_rows(values.take(places[start:stop], axis=0, out=out, mode="clip"))


class DenseColumn(Column):
    def __init__(self, reader: ArrayReader) -> None:
        self._chunk_rows = reader.spec.chunk_rows
        self._buffers = Buffer(reader), Buffer(reader)
        self._memory = Recycler()

    def load(self, window: Window, slot: int) -> Loaded:
        chunks, places = window.places(self._chunk_rows)
        reads = self._buffers[slot].load(chunks)
        return Loaded(reads, partial(_take, self._buffers[slot].values, places, self._memory))


class DirectColumn(Column):
    """Rows so large that each is a chunk. They are decoded straight into their batch, without a window."""

    def __init__(self, reader: ArrayReader) -> None:
        self._reader, self._memory = reader, Recycler()

    def load(self, window: Window, slot: int) -> Loaded:
        return Loaded([], partial(self._gather, window.rows))

    def _jobs(self, rows: Array) -> list[Job]:
        runs: dict[int, list[list[int]]] = {}
        for slot in np.argsort(rows).tolist():
            shard, chunk = divmod(int(rows[slot]), self._reader.spec.shard_chunks)
            runs.setdefault(shard, []).append([chunk, 1, slot])
        return [Job(*item) for item in runs.items()]

    def _gather(self, rows: Array, start: int, stop: int) -> Rows:
        reader = self._reader
        out = self._memory.empty((stop - start, *reader.spec.shape[1:]), reader.spec.dtype)
        # Each gather announces rows further on, so that a disk has them ready for a later one.
        ahead = 2 * (stop - start)
        reader.read_ahead(self._jobs(rows[start + ahead if start else 0 : stop + ahead]))
        for job in self._jobs(rows[start:stop]):
            reader.run(job, out)
        return Dense(out)


class HeldColumn(Column):
    """A small field, read whole along with the first window, which is gathered before any other."""

    def __init__(self, reader: ArrayReader) -> None:
        self._chunks = np.arange(-(-len(reader) // reader.spec.chunk_rows))
        self._buffer = Buffer(reader)
        self._memory = Recycler()

    def load(self, window: Window, slot: int) -> Loaded:
        reads = self._buffer.load(self._chunks)
        return Loaded(reads, partial(_take, self._buffer.values, window.rows, self._memory))


class SparseColumn(Column):
    def __init__(self, store: Store, field: Field) -> None:
        data, indices, self._indptr = (store.arrays[spec.path] for spec in store.specs(field))
        self._buffers = [(Buffer(data), WideBuffer(indices)) for _ in range(2)]
        self._step, self._width = data.spec.chunk_rows, field.shape[0]
        self._offsets: Array | None = None

    def _bounds(self, rows: Array) -> Array:
        wanted = np.stack([rows, rows + 1], axis=1)
        if len(self._indptr) * 8 > _HELD_BYTES:
            return self._indptr.take(wanted.reshape(-1)).reshape(-1, 2)
        if self._offsets is None:
            self._offsets = self._indptr.slice()
        return self._offsets[wanted]

    def load(self, window: Window, slot: int) -> Loaded:
        rows, step = distinct(window.rows), self._step
        bounds = self._bounds(rows)
        filled = bounds[:, 1] > bounds[:, 0]
        first, last = bounds[filled, 0] // step, (bounds[filled, 1] - 1) // step
        chunks = distinct(expand_ranges(first, last - first + 1))
        bounds[filled] += ((np.searchsorted(chunks, first) - first) * step)[:, None]
        bounds[~filled] = 0
        # The window is a CSR matrix in which every other row is the gap between two wanted ones.
        indptr = np.maximum.accumulate(np.append(0, bounds.reshape(-1)))
        data, indices = self._buffers[slot]
        reads = data.load(chunks) + indices.load(chunks)
        size = int(indptr[-1])
        narrow = np.int32 if size < 2**31 else np.int64
        matrix = Csr(data.values[:size], indices.wide[:size], indptr.astype(narrow), self._width)
        places = 2 * np.searchsorted(rows, window.rows) + 1
        return Loaded(reads, lambda start, stop: matrix[places[start:stop]])


def make_columns(store: Store, fields: list[Field], world_size: int) -> dict[str, Column]:
    """Small fields are held whole, up to a total, unless every rank reading them would add up."""
    columns: dict[str, Column] = {}
    main = max(store.fields.values(), key=store.row_bytes)
    room = _HELD_BYTES
    for field in sorted(fields, key=store.row_bytes):
        if field.layout == "sparse":
            columns[field.name] = SparseColumn(store, field)
            continue
        reader = store.arrays[field.name]
        size = reader.spec.row_bytes * store.rows
        small = store.row_bytes(field) * 16 <= store.row_bytes(main)
        cheap = (world_size - 1) * reader.spec.stored_bytes <= 0.02 * store.stored_bytes(main)
        coarse = reader.spec.chunk_rows > store.catalogue.chunk_rows
        # Locally, chunks that match the blocks are as cheap to read with each window.
        if size <= room and (coarse or (small and cheap and store.storage.remote)):
            columns[field.name] = HeldColumn(reader)
            room -= size
        elif reader.spec.chunk_rows == 1 and reader.spec.row_bytes >= 64 << 10 and not store.storage.remote:
            columns[field.name] = DirectColumn(reader)
        else:
            columns[field.name] = DenseColumn(reader)
    return {field.name: columns[field.name] for field in fields}
