"""The column of a field that is one array of numbers."""

from __future__ import annotations

from collections.abc import Sequence

from zarrloader.arrays import Array
from zarrloader.loader.batch_spec import BATCH_CODES
from zarrloader.loader.columns.base import Column, Extents, ValueArray
from zarrloader.rows import Dense, Rows
from zarrloader.store.schema import Field
from zarrloader.store.store import Store


class DenseColumn(Column):
    def __init__(self, store: Store, field: Field) -> None:
        self.field = field
        self._dtype = BATCH_CODES if field.kind == "category" else field.dtype
        self.arrays = [ValueArray(store.arrays[field.name], self._dtype)]

    def extents(self, ascending: Array) -> Extents:
        return Extents(ascending, None)

    def container(self, values: Sequence[Array], offsets: Array | None, rows: Array) -> Rows:
        return Dense(values[0].view(self._dtype).reshape(-1, *self.field.shape))
