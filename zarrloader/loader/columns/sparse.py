"""The column of compressed sparse rows. They stay sparse until their batch is due."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from zarrloader.arrays import Array
from zarrloader.loader.columns.base import Column, Extents, ValueArray
from zarrloader.rows import Csr, Rows
from zarrloader.store.schema import Field, sample_bytes
from zarrloader.store.store import Store

#: SciPy takes no narrower indices.
_INDEX = np.dtype(np.int32)
#: Offsets up to this size, which is four million rows, are read once.
_HELD_OFFSET_BYTES = 32 << 20


class SparseColumn(Column):
    def __init__(self, store: Store, field: Field) -> None:
        data, indices, self._indptr = (store.arrays[spec.path] for spec in store.specs(field))
        self.field = field
        self.arrays = [ValueArray(data, field.dtype), ValueArray(indices, _INDEX)]
        self.entries_per_row = store.entries_per_row(field)
        self.expanded_bytes = sample_bytes(field.shape, field.dtype)
        self._first_rows = store.catalogue.history[0].rows
        self._all_offsets: Array | None = None

    @cached_property
    def first_row_bytes(self) -> float:
        if self._first_rows == len(self._indptr) - 1:
            return self.row_bytes
        (entries,) = self._offsets(np.array([self._first_rows]))
        return float(entries / max(1, self._first_rows) * sum(array.entry_bytes for array in self.arrays))

    def extents(self, ascending: Array) -> Extents:
        return Extents(*self._offsets(np.concatenate([ascending, ascending + 1])).reshape(2, -1))

    def _offsets(self, rows: Array) -> Array:
        if len(self._indptr) * self._indptr.spec.row_bytes > _HELD_OFFSET_BYTES:
            return self._indptr.take(rows)
        if self._all_offsets is None:
            self._all_offsets = self._indptr.slice()
        return self._all_offsets[rows]

    def container(self, values: Sequence[Array], offsets: Array | None) -> Rows:
        assert offsets is not None
        data, indices = values
        return Csr(data.view(self.field.dtype), indices.view(_INDEX), offsets, self.field.shape[0])
