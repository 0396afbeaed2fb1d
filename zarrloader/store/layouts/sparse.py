"""The sparse layout: compressed sparse rows, in the same three arrays that SciPy and anndata use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zarrloader.arrays import Array, offsets_of
from zarrloader.rows import Csr, Rows
from zarrloader.store.layouts.base import ArrayRole, EntryKind, Layout
from zarrloader.store.reader import ArrayReader

_OFFSET = np.dtype(np.int64)
#: Column indices are widened to this type in memory, because SciPy takes no narrower one.
_WIDE_INDEX = np.dtype(np.int32)


class SparseLayout(Layout):
    addressable = False

    @property
    def width(self) -> int:
        return self.field.shape[0]

    @property
    def arrays(self) -> tuple[ArrayRole, ...]:
        name = self.field.name
        index_dtype = np.dtype(np.uint16) if self.width <= 2**16 else _WIDE_INDEX
        return (
            ArrayRole(f"{name}/data", self.field.dtype, (), ("nonzero",), EntryKind.VALUE),
            ArrayRole(f"{name}/indices", index_dtype, (), ("nonzero",), EntryKind.VALUE),
            ArrayRole(f"{name}/indptr", _OFFSET, (), ("offset",), EntryKind.OFFSET),
        )

    def group_attributes(self, rows: int) -> dict[str, Any]:
        return {"layout": "csr", "shape": [rows, self.width]}

    def row_bytes(self, entries_per_row: float) -> float:
        return _OFFSET.itemsize + entries_per_row * (self.field.dtype.itemsize + _WIDE_INDEX.itemsize)

    def adopt(self, rows: Rows) -> Csr:
        return rows if isinstance(rows, Csr) else Csr.from_dense(rows.to_dense())

    def empty(self) -> Rows:
        return self.from_arrays([np.zeros(0, role.dtype) for role in self.arrays])

    def missing(self, count: int) -> Rows:
        return self.empty().padded(count)

    def to_arrays(self, rows: Rows) -> tuple[Array, ...]:
        matrix = self.adopt(rows)
        _, indices, _ = self.arrays
        return matrix.data, matrix.indices.astype(indices.dtype), matrix.indptr[1:].astype(_OFFSET)

    def from_arrays(self, arrays: Sequence[Array]) -> Rows:
        data, indices, ends = arrays
        return Csr(data, indices.astype(_WIDE_INDEX), np.append(0, ends), self.width)

    def slice(self, readers: Mapping[str, ArrayReader], start: int, stop: int) -> Rows:
        data, indices, indptr = (readers[role.path] for role in self.arrays)
        offsets = indptr.slice(start, stop + 1)
        low, high = int(offsets[0]), int(offsets[-1])
        return Csr(data.slice(low, high), indices.slice(low, high), offsets - low, self.width)

    def take(self, readers: Mapping[str, ArrayReader], rows: Array) -> Rows:
        data, indices, indptr = (readers[role.path] for role in self.arrays)
        starts, stops = indptr.row_ranges(rows)
        offsets = offsets_of(stops - starts)
        return Csr(data.take_ranges(starts, stops), indices.take_ranges(starts, stops), offsets, self.width)
