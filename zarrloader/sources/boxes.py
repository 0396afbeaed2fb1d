"""Reads any box of an array, so that a sample need not fit in memory. A box is one slice for each axis.

An array that can do this subclasses ``BoxReadable``. Very large samples and ``merged_axes`` are read that way.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, Box, DType, lengths_of
from zarrloader.sources.extent import Extent
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Data
from zarrloader.sources.values import as_field_values
from zarrloader.store.chunked import ChunkedArray

BoxReader = Callable[[Box], Array]
#: For a read below this size, the call costs more time than the bytes do.
_LEAST_READ_BYTES = 32 << 10


class BoxAccess(NamedTuple):
    """Says how to read the boxes of an array. The axes are in the file's order, with the slowest first."""

    shape: tuple[int, ...]
    #: The shape of the smallest unit that can be read. Every box must begin at the corner of a chunk.
    chunk: tuple[int, ...]
    stored: DType
    #: Makes the function that reads a box from the open file.
    open: Callable[[OpenSource], BoxReader]
    #: Whether the file's author saw the axes in the opposite order, as in MATLAB.
    reverse: bool = False
    #: Whether reading an earlier box means decoding the array again from its start.
    forward_only: bool = False


class BoxReadable(Data):
    """An array of which any box can be read. Subclasses implement ``boxes``."""

    @abstractmethod
    def boxes(self) -> BoxAccess: ...

    @property
    def is_forward_only(self) -> bool:
        return self.boxes().forward_only

    def decodes_per_value(self, axis: int | None) -> int | None:
        if self.dtype.kind not in "biufcmM" or not self.shape or 0 in self.shape:
            return None
        if axis is None:
            return 1
        boxes = self.boxes()
        axis = len(boxes.shape) - 1 - axis if boxes.reverse else axis
        is_scattered = boxes.forward_only and math.prod(boxes.shape[:axis]) > 1
        return boxes.shape[axis] if is_scattered else min(boxes.shape[axis], boxes.chunk[axis])

    def read_runs(self, file: OpenSource, box: Box) -> Iterator[Array]:
        boxes = self.boxes()
        array = ChunkedArray(boxes.shape, boxes.chunk, boxes.stored, boxes.open(file), boxes.reverse)
        return (as_field_values(run, self.dtype) for run in array.runs(box, file.scratch))


def smallest_useful_box(shape: tuple[int, ...], stored: DType) -> tuple[int, ...]:
    """The shape of the smallest box that is worth a read. It serves as the chunk of an array that has no chunks."""
    chunk, wanted = [], math.ceil(_LEAST_READ_BYTES / max(1, stored.itemsize))
    for length in reversed(shape):
        chunk.append(max(1, min(length, wanted)))
        wanted = math.ceil(wanted / chunk[-1])
    return tuple(reversed(chunk))


def contiguous_box_access(
    extent: Extent | None, offset: int, shape: tuple[int, ...], stored: DType, stride: int | None = None
) -> BoxAccess:
    """Box access to values that lie in C order within ``extent``, or within the whole file if that is None.

    If there are gaps between the indices of the first axis, ``stride`` is the distance between them in bytes.
    """
    strides = [math.prod(shape[axis + 1 :]) * stored.itemsize for axis in range(len(shape))]
    has_gaps = stride not in (None, strides[0])
    strides[0] = stride or strides[0]

    def open_boxes(file: OpenSource) -> BoxReader:
        def read(box: Box) -> Array:
            lengths = lengths_of(box)
            # From this axis on, the values of the box are adjacent in the file.
            inner = max([int(has_gaps), *(axis for axis, length in enumerate(lengths) if length < shape[axis])])
            first, size = offset + box[inner].start * strides[inner], lengths[inner] * strides[inner]
            places = product(*(range(part.start, part.stop) for part in box[:inner]))
            starts = (first + sum(index * step for index, step in zip(place, strides)) for place in places)
            parts = [file.read(extent or file.whole, start, size) for start in starts]
            return (parts[0] if len(parts) == 1 else np.concatenate(parts)).view(stored).reshape(lengths)

        return read

    forward_only = extent is not None and not extent.seekable
    return BoxAccess(shape, smallest_useful_box(shape, stored), stored, open_boxes, forward_only=forward_only)
