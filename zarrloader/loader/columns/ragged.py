"""The column of rows that differ in size. Images and sounds stay encoded until their batch is due."""

from __future__ import annotations

from collections.abc import Sequence

from zarrloader.arrays import Array
from zarrloader.loader.columns.base import ValueArray
from zarrloader.loader.columns.offsets import OffsetColumn, RowFacts
from zarrloader.rows import Rows
from zarrloader.store.layouts import RaggedLayout
from zarrloader.store.schema import Field
from zarrloader.store.store import Store


class RaggedColumn(OffsetColumn):
    def __init__(self, store: Store, field: Field) -> None:
        values, offsets, *shapes = (store.arrays[spec.path] for spec in store.specs(field))
        super().__init__(store, field, [ValueArray(values, field.dtype)], offsets)
        self._layout = RaggedLayout(field)
        self._shapes = RowFacts(shapes[0]) if shapes else None

    def container(self, values: Sequence[Array], offsets: Array | None, rows: Array) -> Rows:
        assert offsets is not None
        entries = values[0].view(self.field.dtype).reshape(-1, *self._layout.entry_shape)
        return self._layout.rows_of(entries, offsets, self._shapes.take(rows) if self._shapes else None)
