"""Arrays of which any box can be read, so that not even one index of an axis has to fit in memory."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, DType
from zarrloader.sources.extent import Extent
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Data
from zarrloader.sources.transpose import Box

BoxReader = Callable[[Box], Array]
#: Below this size, the call that reads a stretch costs more than its bytes do.
_LEAST_READ_BYTES = 32 << 10


class Boxes(NamedTuple):
    """How to read an array's boxes. Its axes are in the file's order, the slowest first."""

    shape: tuple[int, ...]
    #: A box begins where a chunk does.
    chunk: tuple[int, ...]
    stored: DType
    open: Callable[[OpenSource], BoxReader]
    #: Whether the file's author saw the axes in the opposite order, as in MATLAB.
    reverse: bool = False
    #: Whether going back means decoding the array again from its start.
    forward_only: bool = False


class Boxed(Data):
    @abstractmethod
    def boxes(self) -> Boxes: ...


def least_stretch(shape: tuple[int, ...], stored: DType) -> tuple[int, ...]:
    """What serves as the chunk of an array that has none: the smallest box that is worth a read."""
    chunk, wanted = [], math.ceil(_LEAST_READ_BYTES / max(1, stored.itemsize))
    for length in reversed(shape):
        chunk.append(max(1, min(length, wanted)))
        wanted = math.ceil(wanted / chunk[-1])
    return tuple(reversed(chunk))


def boxes_end_to_end(
    extent: Extent | None, offset: int, shape: tuple[int, ...], stored: DType, stride: int | None = None
) -> Boxes:
    """Of values in C order, in an extent or the whole file. ``stride`` is the first axis's, if that has gaps."""
    strides = [math.prod(shape[axis + 1 :]) * stored.itemsize for axis in range(len(shape))]
    has_gaps = stride not in (None, strides[0])
    strides[0] = stride or strides[0]

    def open_boxes(file: OpenSource) -> BoxReader:
        def read(box: Box) -> Array:
            lengths = [part.stop - part.start for part in box]
            # From this axis on, the box is one stretch of the file.
            inner = max([int(has_gaps), *(axis for axis, length in enumerate(lengths) if length < shape[axis])])
            first, size = offset + box[inner].start * strides[inner], lengths[inner] * strides[inner]
            places = product(*(range(part.start, part.stop) for part in box[:inner]))
            starts = (first + sum(index * step for index, step in zip(place, strides)) for place in places)
            raw = np.concatenate([file.read(extent or file.whole, start, size) for start in starts])
            return raw.view(stored).reshape(lengths)

        return read

    forward_only = extent is not None and not extent.seekable
    return Boxes(shape, least_stretch(shape, stored), stored, open_boxes, forward_only=forward_only)
