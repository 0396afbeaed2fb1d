"""Reads boxes, which are rectangular parts of a field's rows. Patches are read this way.

Where the layout allows it, the kernel copies each box straight from the chunks or tiles that it touches. Otherwise, as
for images and sparse rows, whole rows are read and the boxes are cut from them.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from zarrloader import media
from zarrloader.arrays import Array, DType, offsets_of
from zarrloader.errors import UsageError
from zarrloader.kernel.plan import Ranges
from zarrloader.machine import usable_cores
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.boxes import RowBoxes
from zarrloader.store.layouts import RaggedLayout
from zarrloader.store.reader import MOST_THREADS
from zarrloader.store.schema import Field, content_of, is_encoded
from zarrloader.store.sizes import DecodedSize, decoded_size, first_image
from zarrloader.store.store import Store

#: Where whole rows must be read, a thread reads about this many values at a time.
_VALUES_AT_ONCE = 1 << 22


class BoxReader:
    """Reads boxes of one field. Images and sounds are treated as the arrays that they decode to."""

    def __init__(self, store: Store, field: Field) -> None:
        self._store, self.stored = store, field
        self.reader = store.arrays[store.specs(field)[0].path]
        self.tile = self.reader.spec.tile
        as_arrays = decoded_size(store, field) if self._is_ragged else DecodedSize(field.shape, math.prod(field.shape))
        self.shape, self.mean_values = as_arrays.shape, as_arrays.values
        is_flat = field.layout == "sparse" or (self._is_ragged and RaggedLayout(field).has_shapes)
        self.needs_whole_rows = is_flat and not self.tile

    @property
    def _is_ragged(self) -> bool:
        return self.stored.layout == "ragged"

    @cached_property
    def field(self) -> Field:
        """The field as it is after decoding. An image's dtype is not recorded, so this may decode the first image."""
        stored = self.stored
        if not is_encoded(stored):
            return stored
        dtype: DType = np.dtype(np.float32 if stored.kind == "audio" else np.uint8)
        if stored.decoding == "pixels" and (first := first_image(self._store, stored)):
            dtype = media.images.decode(first, content_of(stored) or "pixels", None).dtype
        return Field(stored.name, self.shape, dtype, "ragged", axes=self.axes)

    @property
    def axes(self) -> tuple[str | None, ...]:
        if self.stored.kind == "audio":
            return "time", "channel"
        return replace(self.stored, shape=self.shape).axes

    @cached_property
    def _ragged_shapes(self) -> Array:
        shapes = RaggedLayout(self.stored).shapes(self._store.arrays, 0, self._store.rows)
        return shapes[:, : len(self.shape)]

    def shapes(self, rows: Array) -> Array:
        """The shape of each of these rows. The shape of a missing row contains a zero."""
        if self._is_ragged:
            return self._ragged_shapes[rows]
        return np.broadcast_to(np.array(self.shape, np.int64), (len(rows), len(self.shape)))

    def boxes(self, rows: Array, starts: Array, target_shapes: Array) -> RowBoxes:
        """Describe boxes that begin at ``starts``, and that fill arrays of ``target_shapes`` which lie end to end.

        A box that would reach past the end of its row is cut short.
        """
        target_shapes = np.broadcast_to(target_shapes, starts.shape)
        sizes = np.clip(self.shapes(rows) - starts, 0, target_shapes)
        return RowBoxes(starts, sizes, target_shapes, offsets_of(target_shapes.prod(axis=1))[:-1])

    def in_chunks(self, rows: Array, boxes: RowBoxes) -> Ranges:
        """The boxes in the form that the kernel takes. The result is empty if whole rows must be read."""
        if self.needs_whole_rows:
            return Ranges(rows[:0], None, rows[:0])
        if self.tile:
            return self.reader.boxes_in_chunks(rows, boxes)
        if self._is_ragged:
            return self.reader.boxes_in_chunks(self._first_entries[rows], boxes)
        starts, sizes, target_shapes = (np.insert(each, 0, first, axis=1) for each, first in zip(boxes, (0, 1, 1)))
        return self.reader.boxes_in_chunks(rows, RowBoxes(starts, sizes, target_shapes, boxes.places))

    @cached_property
    def _first_entries(self) -> Array:
        return offsets_of(self._ragged_shapes[:, 0])

    def read(self, rows: Array, boxes: RowBoxes) -> Array:
        """Read the boxes into one flat array, end to end. Where a box reaches past its row, the array has zeros."""
        out = np.zeros(boxes.target_shapes.prod(axis=1).sum(), self.field.dtype)
        if self.needs_whole_rows:
            places = zip(boxes.places.tolist(), boxes.target_shapes.tolist())
            self.cut_from_whole_rows(rows, boxes, [out[at:][: math.prod(room)].reshape(room) for at, room in places])
        else:
            self.reader.read_into(out, self.in_chunks(rows, boxes))
        return out

    def cut_from_whole_rows(self, rows: Array, boxes: RowBoxes, targets: list[Array]) -> None:
        """Fill a target for each box from whole rows. Each row is read once, however many boxes it has."""
        by_row: dict[int, list[int]] = {}
        for number in np.flatnonzero(boxes.sizes.all(axis=1)).tolist():
            by_row.setdefault(int(rows[number]), []).append(number)

        def cut(some: Array) -> None:
            for row, values in zip(some.tolist(), self._store.dense(self.stored, some)):
                self._require_type(row, values)
                for number in by_row[row]:
                    start, size = boxes.starts[number], boxes.sizes[number]
                    targets[number][*map(slice, size)] = values[*map(slice, start, start + size)]

        wanted = np.array(sorted(by_row), np.int64)
        portion_of = offsets_of(self.shapes(wanted).prod(axis=1))[:-1] // _VALUES_AT_ONCE
        portions = np.split(wanted, np.flatnonzero(np.diff(portion_of)) + 1) if by_row else []
        list(parallel_map(cut, portions, min(len(portions), MOST_THREADS, usable_cores())))

    def _require_type(self, row: int, values: Array) -> None:
        if not np.can_cast(values.dtype, self.field.dtype):
            raise UsageError(
                f"Row {row:,} of {self.stored.name} decodes to {values.dtype} and its first row to {self.field.dtype}, "
                "so their patches cannot share a batch. Store the images as arrays of one type, with repo.map."
            )
