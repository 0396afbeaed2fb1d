"""Columns, which know how a field's rows lie in stored arrays and how to wrap the bytes that were read.

There is one class for each layout. An entry is one element along the first axis of a stored array. A dense row is one
entry, whereas a sparse or ragged row is a range of entries.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, DType
from zarrloader.batches.spec import BATCH_CODES
from zarrloader.kernel.plan import Widening
from zarrloader.rows import Csr, Dense, Rows
from zarrloader.samples.base import Samples
from zarrloader.samples.patch_axes import PatchCut
from zarrloader.store.box_reader import BoxReader
from zarrloader.store.layouts import RaggedLayout
from zarrloader.store.reader import ArrayReader
from zarrloader.store.schema import Field, sample_bytes
from zarrloader.store.store import Store

#: An array of offsets or shapes is kept in memory up to this size, which is the offsets of four million rows.
_HELD_BYTES = 32 << 20
#: SciPy takes no narrower indices.
_INDEX = np.dtype(np.int32)


class ValueArray(NamedTuple):
    """One of the stored arrays that hold a field's values, and its type in batches."""

    reader: ArrayReader
    dtype: DType
    #: The bytes of one patch, if batches hold patches. Otherwise 0.
    patch_bytes: int = 0

    @property
    def widening(self) -> Widening:
        return Widening.AS_STORED if self.patch_bytes else Widening.between(self.reader.spec.dtype, self.dtype)

    @property
    def entry_bytes(self) -> int:
        """The bytes of one entry in a batch, where its type may be wider than in the store."""
        spec = self.reader.spec
        return self.patch_bytes or spec.row_bytes * self.dtype.itemsize // spec.dtype.itemsize


class EntryRanges(NamedTuple):
    """For each of some ascending rows, the range of entries that it has in a field's value arrays."""

    starts: Array
    #: None if each row is one entry.
    stops: Array | None


class NumericColumn:
    """A field that is stored in arrays of numbers, which the kernel can copy. This base class is for dense fields."""

    #: The average number of entries in a row.
    entries_per_row: float = 1

    def __init__(self, store: Store, field: Field) -> None:
        self.field = field
        #: The arrays with the field's values. A row has the same range of entries in each of them.
        self.arrays = [ValueArray(store.arrays[field.name], BATCH_CODES if field.kind == "category" else field.dtype)]

    @property
    def readers(self) -> list[ArrayReader]:
        return [array.reader for array in self.arrays]

    @property
    def row_bytes(self) -> float:
        """The average bytes of a row in a batch."""
        return self.entries_per_row * sum(array.entry_bytes for array in self.arrays)

    @property
    def first_row_bytes(self) -> float:
        """The same average before any append, which is what the manifest's windows were sized for."""
        return self.row_bytes

    def entry_ranges(self, ascending: Array) -> EntryRanges:
        return EntryRanges(ascending, None)

    def container(self, values: Sequence[Array], offsets: Array, rows: Array) -> Rows:
        """Wrap the bytes that were read from each array as ``Rows``, without copying.

        ``rows`` has the row numbers. ``offsets`` says where each row begins, if rows have several entries.
        """
        return Dense(values[0].view(self.arrays[0].dtype).reshape(-1, *self.field.shape))


class PatchColumn(NumericColumn):
    """A field from which patches are cut. Each sample is one box of a row."""

    def __init__(self, reader: BoxReader, cut: PatchCut) -> None:
        self.field, self.box_reader, self.cut = cut.field, reader, cut
        self.arrays = [ValueArray(reader.reader, cut.field.dtype, sample_bytes(cut.field.shape, cut.field.dtype))]


class _SmallArray:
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


class VariableLengthColumn(NumericColumn):
    """A field whose rows differ in their number of entries, and are found through an array of offsets."""

    def __init__(self, store: Store, field: Field, arrays: list[ValueArray], offsets: ArrayReader) -> None:
        self.field, self.arrays = field, arrays
        self.entries_per_row = store.entries_per_row(field)
        self._offsets = _SmallArray(offsets)
        self._rows, self._first_rows = store.rows, store.catalogue.history[0].rows

    @cached_property
    def first_row_bytes(self) -> float:
        if self._first_rows == self._rows:
            return self.row_bytes
        (entries,) = self._offsets.take(np.array([self._first_rows]))
        return float(entries / max(1, self._first_rows) * sum(array.entry_bytes for array in self.arrays))

    def entry_ranges(self, ascending: Array) -> EntryRanges:
        return EntryRanges(*self._offsets.take(np.concatenate([ascending, ascending + 1])).reshape(2, -1))


class SparseColumn(VariableLengthColumn):
    """A sparse field. Its rows stay in CSR form until their batch is collated."""

    def __init__(self, store: Store, field: Field, gets_new_indices: bool) -> None:
        """With ``gets_new_indices``, ``features`` replaces the indices, so they are read in their stored type."""
        data, indices, indptr = (store.arrays[spec.path] for spec in store.specs(field))
        index_type = indices.spec.dtype if gets_new_indices else _INDEX
        super().__init__(store, field, [ValueArray(data, field.dtype), ValueArray(indices, index_type)], indptr)

    def container(self, values: Sequence[Array], offsets: Array, rows: Array) -> Rows:
        data, indices = values
        return Csr(data.view(self.field.dtype), indices.view(self.arrays[1].dtype), offsets, self.field.shape[0])


class RaggedColumn(VariableLengthColumn):
    """A ragged field. Images and sounds stay encoded until their batch is collated."""

    def __init__(self, store: Store, field: Field) -> None:
        values, offsets, *shapes = (store.arrays[spec.path] for spec in store.specs(field))
        super().__init__(store, field, [ValueArray(values, field.dtype)], offsets)
        self._layout = RaggedLayout(field)
        self._shapes = _SmallArray(shapes[0]) if shapes else None

    def container(self, values: Sequence[Array], offsets: Array, rows: Array) -> Rows:
        entries = values[0].view(self.field.dtype).reshape(-1, *self._layout.entry_shape)
        return self._layout.rows_of(entries, offsets, self._shapes.take(rows) if self._shapes else None)


class TextColumn:
    """A field of text. Strings are Python objects, so they are read without the kernel's scatter."""

    def __init__(self, store: Store, field: Field) -> None:
        self.field, self.readers = field, [store.arrays[field.name]]
        self.row_bytes = self.first_row_bytes = store.row_bytes(field)
        self._lock = threading.Lock()
        self._is_cached = False
        self._cached_rows: Array | None = None
        self._cached_values: Array | None = None

    def cache(self, rows: Array | None) -> None:
        """Keep these ascending rows, or all rows for None, in memory after the first read.

        No others may be asked for.
        """
        self._is_cached, self._cached_rows = True, rows

    def take(self, rows: Array) -> Array:
        (reader,), cached = self.readers, self._cached_rows
        if not self._is_cached:
            return reader.take(rows)
        with self._lock:
            if self._cached_values is None:
                self._cached_values = reader.slice() if cached is None else reader.take(cached)
        return self._cached_values[rows if cached is None else np.searchsorted(cached, rows)]


AnyColumn = NumericColumn | TextColumn


def column_of(samples: Samples, field: Field, has_chosen_features: bool) -> AnyColumn:
    store = samples.store
    if cut := samples.cuts.get(field.name):
        return PatchColumn(samples.box_reader(field.name), cut)
    if field.layout == "sparse":
        return SparseColumn(store, field, has_chosen_features)
    return (TextColumn if field.kind == "text" else RaggedColumn if field.layout == "ragged" else NumericColumn)(
        store, field
    )
