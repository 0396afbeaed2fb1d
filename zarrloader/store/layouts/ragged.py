"""The ragged layout, for rows of different sizes: an array of all values, one of offsets, and often one of shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zarrloader.arrays import Array, offsets_of
from zarrloader.media import most_axes
from zarrloader.rows import Encoded, Ragged, Rows, Streamed
from zarrloader.store.layouts.base import ArrayRole, EntryKind, Layout
from zarrloader.store.reader import ArrayReader
from zarrloader.store.schema import SAMPLE, Field, content_of, dimensions, is_encoded, sample_bytes

_OFFSET, _SIZE = np.dtype(np.int64), np.dtype(np.int64)


class RaggedLayout(Layout):
    """Stores the rows' values end to end, in one of two ways.

    If only the first axis of a sample varies, the array of values keeps the other axes, and the offsets tell each row's
    shape. Otherwise, and for images and sounds, the values are flat and a third array has the shapes.
    """

    addressable = False

    def __init__(self, field: Field) -> None:
        super().__init__(field)
        self.has_shapes = is_encoded(field) or None in field.shape[1:]
        self.entry_shape: tuple[int, ...] = () if self.has_shapes else field.shape[1:]
        content = content_of(field)
        self.axes = most_axes(content) if content and is_encoded(field) else len(field.shape)

    @property
    def arrays(self) -> tuple[ArrayRole, ...]:
        name = self.field.name
        value_dims = ("value",) if self.has_shapes else ("value", *dimensions(self.field)[2:])
        values = ArrayRole(f"{name}/values", self.field.dtype, self.entry_shape, value_dims, EntryKind.VALUE)
        offsets = ArrayRole(f"{name}/offsets", _OFFSET, (), ("offset",), EntryKind.OFFSET)
        shapes = ArrayRole(f"{name}/shapes", _SIZE, (self.axes,), (SAMPLE, "axis"), EntryKind.ROW)
        return (values, offsets, shapes) if self.has_shapes else (values, offsets)

    def group_attributes(self, rows: int) -> dict[str, Any]:
        return {"layout": "ragged", "shape": [rows, *self.field.shape], "kind": self.field.kind}

    def row_bytes(self, entries_per_row: float) -> float:
        bookkeeping = _OFFSET.itemsize + self.axes * _SIZE.itemsize
        return bookkeeping + entries_per_row * sample_bytes(self.entry_shape, self.field.dtype)

    def adopt(self, rows: Rows) -> Rows:
        return rows.in_layout(is_ragged=True) if isinstance(rows, Streamed) else self._as_ragged(rows)

    def _as_ragged(self, rows: Rows) -> Ragged:
        assert isinstance(rows, Encoded) == is_encoded(self.field)
        return rows if isinstance(rows, Ragged) else Ragged.from_dense(rows.to_dense())

    def empty(self) -> Rows:
        return self.missing(0)

    def missing(self, count: int) -> Rows:
        nothing = np.zeros((0, *self.entry_shape), self.field.dtype)
        shape = [0] * self.axes if is_encoded(self.field) else [size or 0 for size in self.field.shape]
        return self.rows_of(nothing, np.zeros(count + 1, _OFFSET), np.tile(np.array(shape, _SIZE), (count, 1)))

    def rows_of(self, entries: Array, offsets: Array, shapes: Array | None) -> Ragged:
        if not self.has_shapes:
            return Ragged.of_entries(entries, offsets)
        assert shapes is not None
        return (Encoded if is_encoded(self.field) else Ragged)(entries, offsets, shapes)

    def to_arrays(self, rows: Rows) -> tuple[Array, ...]:
        ragged = self._as_ragged(rows)
        entries = ragged.values.reshape(-1, *self.entry_shape)
        ends = ragged.offsets[1:] // math.prod(self.entry_shape)
        return (entries, ends, ragged.shapes) if self.has_shapes else (entries, ends)

    def from_arrays(self, arrays: Sequence[Array]) -> Rows:
        entries, ends, *shapes = arrays
        return self.rows_of(entries, np.append(0, ends), shapes[0] if shapes else None)

    def slice(self, readers: Mapping[str, ArrayReader], start: int, stop: int) -> Rows:
        values, offsets, *shapes = (readers[role.path] for role in self.arrays)
        edges = offsets.slice(start, stop + 1)
        entries = values.slice(int(edges[0]), int(edges[-1]))
        return self.rows_of(entries, edges - edges[0], shapes[0].slice(start, stop) if shapes else None)

    def take(self, readers: Mapping[str, ArrayReader], rows: Array) -> Rows:
        values, offsets, *shapes = (readers[role.path] for role in self.arrays)
        starts, stops = offsets.row_ranges(rows)
        entries = values.take_ranges(starts, stops)
        return self.rows_of(entries, offsets_of(stops - starts), shapes[0].take(rows) if shapes else None)

    def shapes(self, readers: Mapping[str, ArrayReader], start: int, stop: int) -> Array:
        """The shape that each row has after decoding. No value is read for this."""
        _, offsets, *shapes = (readers[role.path] for role in self.arrays)
        if shapes:
            return shapes[0].slice(start, stop)
        lengths = np.diff(offsets.slice(start, stop + 1))
        return np.column_stack([lengths, np.tile(np.array(self.entry_shape, _SIZE), (len(lengths), 1))])

    def lengths(self, readers: Mapping[str, ArrayReader], start: int, stop: int) -> Array:
        """Each row's size along the first axis that varies."""
        return self.shapes(readers, start, stop)[:, self.field.shape.index(None)]
