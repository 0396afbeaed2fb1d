"""Reads an image file as an array of the numbers that it stores, as ``--dtype FIELD=array`` asks.

Large TIFFs are always stored this way. They are read a strip or a tile at a time, so they need not fit in memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np

from zarrloader.arrays import Array, Box, DType, lengths_of, whole_box
from zarrloader.media import images, tiff
from zarrloader.media.errors import NotRead
from zarrloader.rows import Streamed
from zarrloader.sources.dense import InMemory, Stored
from zarrloader.sources.dimensions import Dimension
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.file_object import FileObject
from zarrloader.sources.protocol import Access, Data, RowReader
from zarrloader.sources.values import as_field_dtype, as_field_values
from zarrloader.store.chunked import ChunkedArray

#: Our name for each of tifffile's axis letters. Its S stands for colours or bands, and is named "band" only if the
#: image has a C axis too.
_AXES = {"T": "time", "Z": "z", "C": "channel", "Y": "y", "X": "x", "S": "channel"}
#: The axes whose length must be the same in all images of a field, even if the images differ in size.
FIXED_AXES = ("channel", "band")
_UPRIGHT = 1


def image_as_array(source: Source) -> tuple[Data, tuple[Dimension, ...]]:
    """Describe an image as an array, and name its axes. The values are those that the decoding "pixels" gives."""
    with closing(OpenSource(source)) as file, _reporting_image_errors(file):
        data, letters = _of_tiff(file) if images.is_tiff(file.bytes(0, min(file.size, 4))) else _of_picture(file)
    names = _AXES | {"S": "band"} if "C" in letters else _AXES
    return data, tuple(Dimension(names.get(letter, "") if letters.count(letter) == 1 else "") for letter in letters)


@contextmanager
def _reporting_image_errors(file: OpenSource) -> Iterator[None]:
    with file.reporting_damage():
        try:
            yield
        except ValueError as error:
            raise (file.unread if isinstance(error, NotRead) else file.damaged)(str(error)) from None


def _of_picture(file: OpenSource) -> tuple[Data, str]:
    """Describe an image that is not a TIFF. The second result has a letter for each axis, as tifffile would give."""
    data = file.bytes(0, file.size)
    _require_upright(images.orientation_of(data).tag)
    pixels, (down, _) = images.decode(data, "pixels"), images.plane_axes(data, "pixels")
    return _DecodedWhole(pixels.shape, pixels.dtype), ("I" * down + "YXS")[: pixels.ndim]


def _of_tiff(file: OpenSource) -> tuple[Data, str]:
    image = tiff.TiffImage(FileObject(file))
    if image.header.is_picture:
        _require_upright(image.header.orientation)
    shape, dtype = image.header.shape, image.header.dtype
    if image.offset is not None:
        return Stored(file.whole, image.offset, shape, dtype), image.header.axes
    return (_SegmentedTiff if image.has_segments() else _DecodedWhole)(shape, dtype), image.header.axes


def _require_upright(orientation: int) -> None:
    """Refuse an image that EXIF data turns. Nothing would tell whether its mask was drawn before or after the turn."""
    if orientation in range(_UPRIGHT + 1, 9):
        raise NotRead(
            "EXIF data turns it, and an array is never turned. Save it upright, as with ImageOps.exif_transpose"
        )


class _DecodedWhole(Data):
    """An image that can only be decoded all at once."""

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape, self.dtype = shape, as_field_dtype(dtype)

    def access(self, axis: int, remote: bool) -> Access:
        return Access.WHOLE

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        with _reporting_image_errors(file):
            return InMemory(as_field_values(images.decode(file.bytes(0, file.size), "pixels"), self.dtype)).reader(
                file, axis
            )


class _SegmentedTiff(_DecodedWhole):
    """A TIFF that is decoded one strip or tile at a time. The whole image is always one sample."""

    def decodes_per_value(self, axis: int | None) -> int | None:
        return 1

    def read_runs(self, file: OpenSource, box: Box) -> Iterator[Array]:
        """The box's values must be consecutive in C order, because the file arranges the image in another shape."""
        start = int(np.ravel_multi_index([part.start for part in box], self.shape))
        with _reporting_image_errors(file):
            image = tiff.TiffImage(FileObject(file))
            stored = ChunkedArray(image.stored_shape, image.segment_shape, self.dtype, image.read)
            row = Streamed.of_boxes(stored.shape, self.dtype, lambda part: stored.runs(part, file.scratch))
            yield from row.runs_between(start, start + math.prod(lengths_of(box)))

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        values = np.concatenate(list(self.read_runs(file, whole_box(self.shape))))
        return InMemory(values.reshape(self.shape)).reader(file, axis)
