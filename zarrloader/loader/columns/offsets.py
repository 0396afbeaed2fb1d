"""What the columns share whose rows are found through offsets."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from zarrloader.arrays import Array
from zarrloader.loader.columns.base import Column, Extents, ValueArray
from zarrloader.store.reader import ArrayReader
from zarrloader.store.schema import Field
from zarrloader.store.store import Store

#: The offsets of four million rows.
_HELD_BYTES = 32 << 20


class RowFacts:
    """An array with a few numbers for each row. It is read only once if it is small."""

    def __init__(self, reader: ArrayReader) -> None:
        self._reader = reader
        self._whole: Array | None = None

    def take(self, rows: Array) -> Array:
        if len(self._reader) * self._reader.spec.row_bytes > _HELD_BYTES:
            return self._reader.take(rows)
        if self._whole is None:
            self._whole = self._reader.slice()
        return self._whole[rows]


class OffsetColumn(Column):
    is_uneven = True

    def __init__(self, store: Store, field: Field, arrays: list[ValueArray], offsets: ArrayReader) -> None:
        self.field, self.arrays = field, arrays
        self.entries_per_row = store.entries_per_row(field)
        self._offsets = RowFacts(offsets)
        self._rows, self._first_rows = store.rows, store.catalogue.history[0].rows

    @cached_property
    def first_row_bytes(self) -> float:
        if self._first_rows == self._rows:
            return self.row_bytes
        (entries,) = self._offsets.take(np.array([self._first_rows]))
        return float(entries / max(1, self._first_rows) * sum(array.entry_bytes for array in self.arrays))

    def extents(self, ascending: Array) -> Extents:
        return Extents(*self._offsets.take(np.concatenate([ascending, ascending + 1])).reshape(2, -1))
