"""The column for compressed sparse rows. Its window stays sparse."""

from __future__ import annotations

import numpy as np

from zarrloader.arrays import Array, distinct, expand_ranges
from zarrloader.loader.columns.base import BUFFERS, ChunkBuffer, Column, ColumnPlan, Holding, WindowRows
from zarrloader.rows import Csr, Rows
from zarrloader.store.schema import Field, sample_bytes
from zarrloader.store.store import Store

#: SciPy gathers no narrower indices.
_INDEX = np.dtype(np.int32)


def expanded_bytes(field: Field) -> int:
    return sample_bytes(field.shape, field.dtype)


class SparseColumn(Column):
    def __init__(self, store: Store, field: Field, holding: Holding) -> None:
        data, indices, indptr = (store.arrays[spec.path] for spec in store.specs(field))
        self._data = [ChunkBuffer(data) for _ in range(BUFFERS)]
        self._indices = [ChunkBuffer(indices, _INDEX) for _ in range(BUFFERS)]
        self._chunk_values = data.spec.chunk_rows
        self._width = field.shape[0]
        self._indptr = indptr
        self._holds_offsets = len(indptr) * indptr.spec.row_bytes <= holding.limit
        self._offsets: Array | None = None

    def plan(self, window: WindowRows, buffer: int) -> ColumnPlan:
        rows = distinct(window.rows)
        chunks, bounds = self._locate(rows)
        data, indices = self._data[buffer], self._indices[buffer]
        reads = data.plan(chunks) + indices.plan(chunks)
        # The window is a CSR matrix in which every other row is the gap between two wanted ones.
        indptr = np.maximum.accumulate(np.append(0, bounds.reshape(-1)))
        size = int(indptr[-1])
        if size <= np.iinfo(_INDEX).max:
            indptr = indptr.astype(_INDEX)
        matrix = Csr(data.values[:size], indices.values[:size], indptr, self._width)
        return ColumnPlan(reads, matrix, places=2 * np.searchsorted(rows, window.rows) + 1)

    def gather(self, plan: ColumnPlan, start: int, stop: int) -> Rows:
        return plan.decoded[plan.places[start:stop]]

    def _locate(self, rows: Array) -> tuple[Array, Array]:
        """The chunks with the rows' values, and where each row starts and stops once those are decoded end to end."""
        bounds = self._stored_bounds(rows)
        filled = bounds[:, 1] > bounds[:, 0]
        first = bounds[filled, 0] // self._chunk_values
        last = (bounds[filled, 1] - 1) // self._chunk_values
        chunks = distinct(expand_ranges(first, last - first + 1))
        shifts = (np.searchsorted(chunks, first) - first) * self._chunk_values
        bounds[filled] += shifts[:, None]
        bounds[~filled] = 0
        return chunks, bounds

    def _stored_bounds(self, rows: Array) -> Array:
        wanted = np.stack([rows, rows + 1], axis=1)
        if not self._holds_offsets:
            return self._indptr.take(wanted.reshape(-1)).reshape(-1, 2)
        if self._offsets is None:
            self._offsets = self._indptr.slice()
        return self._offsets[wanted]
