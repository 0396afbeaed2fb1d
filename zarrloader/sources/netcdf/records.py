"""Reads a classic NetCDF variable along the unlimited dimension.

The file has the first record of every such variable, then the second record of each, and so on. So there are gaps
between the records of one variable.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from zarrloader.arrays import Array, DType, spans
from zarrloader.sources.boxes import BoxAccess, BoxReadable, contiguous_box_access
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, RowReader
from zarrloader.sources.transpose import FilledBox, rows_from_boxes
from zarrloader.sources.values import as_field_dtype, as_field_values, byte_count

#: Reading through a gap of up to this size costs less than another system call.
_MOST_GAP_BYTES = 16 << 10


class RecordVariable(BoxReadable):
    """A variable whose first record is at ``offset``, and whose records begin ``stride`` bytes apart."""

    def __init__(self, offset: int, stride: int, shape: tuple[int, ...], stored: DType) -> None:
        self.shape = shape
        self.dtype = as_field_dtype(stored)
        self._offset = offset
        self._stride = stride
        self._stored = stored
        self._record_bytes = byte_count(shape[1:], stored)

    def boxes(self) -> BoxAccess:
        return contiguous_box_access(None, self._offset, self.shape, self._stored, self._stride)

    def access(self, axis: int, remote: bool) -> Access:
        return Access.WHOLE if axis else Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        if axis == 0:
            most = self._records_at_once(file)
            return lambda start, stop: as_field_values(self._read(file, start, min(stop, start + most)), self.dtype)
        shape = (self.shape[axis], *self.shape[:axis], *self.shape[axis + 1 :])
        read_across = rows_from_boxes(file, lambda: self._filled_boxes(file, axis), shape, self._stored)
        return lambda start, stop: as_field_values(np.asarray(read_across(start, stop)), self.dtype)

    def _records_at_once(self, file: OpenSource) -> int:
        return max(1, file.budget // 2 // (self._record_bytes if self._has_wide_gaps else self._stride))

    @property
    def _has_wide_gaps(self) -> bool:
        return self._stride - self._record_bytes > _MOST_GAP_BYTES

    def _read(self, file: OpenSource, start: int, stop: int) -> Array:
        first, count, size = self._offset + start * self._stride, stop - start, self._record_bytes
        if self._has_wide_gaps:
            raw = np.stack([file.read(file.whole, first + number * self._stride, size) for number in range(count)])
        else:
            with_gaps = file.read(file.whole, first, (count - 1) * self._stride + size)
            raw = np.ndarray((count, size), np.uint8, with_gaps, strides=(self._stride, 1)).copy()
        return raw.view(self._stored).reshape(count, *self.shape[1:])

    def _filled_boxes(self, file: OpenSource, axis: int) -> Iterator[FilledBox]:
        for start, stop in spans(0, self.shape[0], self._records_at_once(file)):
            box = (slice(0, self.shape[axis]), slice(start, stop))
            yield box, np.moveaxis(self._read(file, start, stop), axis, 0)
