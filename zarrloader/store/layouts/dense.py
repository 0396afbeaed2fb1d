"""The dense layout: one array, whose first axis runs over the rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from zarrloader.arrays import TEXT, Array
from zarrloader.rows import Dense, Rows, Streamed, as_rows
from zarrloader.rows.streamed import is_large
from zarrloader.store.layouts.base import ArrayRole, EntryKind, Layout
from zarrloader.store.reader import ArrayReader
from zarrloader.store.schema import dimensions, sample_bytes


class DenseLayout(Layout):
    addressable = True
    container: ClassVar[type[Dense]] = Dense

    @property
    def arrays(self) -> tuple[ArrayRole, ...]:
        field = self.field
        return (ArrayRole(field.name, field.dtype, field.shape, dimensions(field), EntryKind.ROW),)

    def row_bytes(self, entries_per_row: float) -> float:
        return sample_bytes(self.field.shape, self.field.dtype)

    def adopt(self, rows: Rows) -> Rows:
        return rows.in_layout(is_ragged=False) if isinstance(rows, Streamed) else self.container(rows.to_dense())

    def empty(self) -> Rows:
        return self.container(np.zeros((0, *self.field.shape), self.field.dtype))

    def missing(self, count: int) -> Rows:
        dtype = TEXT if self.field.kind == "category" else self.field.dtype
        if count == 1 and is_large(self.row_bytes(1)):
            return Streamed.full(self.field.shape, dtype, None)
        return as_rows(np.full((count, *self.field.shape), None, dtype))

    def to_arrays(self, rows: Rows) -> tuple[Array, ...]:
        return (rows.to_dense(),)

    def from_arrays(self, arrays: Sequence[Array]) -> Rows:
        return self.container(arrays[0])

    def slice(self, readers: Mapping[str, ArrayReader], start: int, stop: int) -> Rows:
        return self.container(readers[self.field.name].slice(start, stop))

    def take(self, readers: Mapping[str, ArrayReader], rows: Array) -> Rows:
        return self.container(readers[self.field.name].take(rows))
