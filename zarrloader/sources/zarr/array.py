"""Reads the samples of one Zarr array."""

from __future__ import annotations

from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array, Box, DType
from zarrloader.errors import ZarrloaderError
from zarrloader.sources.boxes import BoxAccess, BoxReadable, BoxReader
from zarrloader.sources.dense import InMemory
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, RowReader
from zarrloader.sources.transpose import (
    RANDOM_BAND_BYTES,
    band_reader,
    boxes_of_whole_chunks,
    even_bands,
    rows_from_boxes,
)
from zarrloader.sources.values import as_field_dtype, as_field_values, byte_count, padded_width
from zarrloader.sources.zarr.store_adapter import open_node

#: Small bands (see ``transpose``) are read together up to this size, since each call to zarr-python takes a
#: millisecond.
_BAND_BYTES = 8 << 20


class ZarrArray(BoxReadable):
    def __init__(self, path: str, array: Any, stored_bytes: int) -> None:
        self.path = path
        self.shape, self._chunks = tuple(array.shape), tuple(array.chunks)
        self._stored: DType = TEXT if array.dtype.kind == "T" else array.dtype
        self.dtype = as_field_dtype(self._stored)
        self._share = min(1.0, stored_bytes / max(1, byte_count(self.shape, self._stored)))

    @property
    def text_width(self) -> int:
        return padded_width(self._stored)

    def stored_fraction(self) -> float:
        return self._share

    def _band_bytes(self, axis: int) -> int:
        """The size of the fewest consecutive samples that can be read without wasting any decoding."""
        band = (*self.shape[:axis], min(self._chunks[axis], self.shape[axis]), *self.shape[axis + 1 :])
        return max(1, byte_count(band, self._stored))

    def access(self, axis: int, remote: bool) -> Access:
        return Access.WHOLE if self.shape and self._band_bytes(axis) > RANDOM_BAND_BYTES else Access.RANDOM

    def boxes(self) -> BoxAccess:
        return BoxAccess(self.shape, self._chunks, self._stored, self._box_reader)

    def _box_reader(self, file: OpenSource) -> BoxReader:
        array = open_node(file, self.path, is_array=True)

        def read_box(box: Box) -> Array:
            try:
                return np.asarray(array[box]).astype(self._stored, copy=False)
            except (ZarrloaderError, MemoryError):
                raise
            except Exception as error:  # each codec has errors of its own
                raise file.damaged(f"a chunk of {self.path or 'it'} is damaged ({str(error)[:200]})") from error

        return read_box

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        read_box = self._box_reader(file)
        if not self.shape:
            return InMemory(as_field_values(read_box(()), self.dtype)).reader(file, 0)
        band, count = self._band_bytes(axis), self.shape[axis]
        if band > max(file.budget, RANDOM_BAND_BYTES) and byte_count(self._chunks, self._stored) < band:
            shape = (count, *self.shape[:axis], *self.shape[axis + 1 :])
            box_bytes = file.budget // 3
            stored = rows_from_boxes(
                file,
                lambda: boxes_of_whole_chunks(read_box, self.shape, self._chunks, self._stored, axis, box_bytes),
                shape,
                self._stored,
            )
        else:
            at_once = 1 if file.is_preview or self.dtype == TEXT else max(1, min(_BAND_BYTES, file.budget // 2) // band)
            stored = band_reader(
                lambda start, stop: np.moveaxis(read_box((*[slice(None)] * axis, slice(start, stop))), axis, 0),
                even_bands(self._chunks[axis] * at_once, count),
            )
        return lambda start, stop: as_field_values(np.asarray(stored(start, stop)), self.dtype)
