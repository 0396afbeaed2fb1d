"""Decodes TIFF files through tifffile, with their own type, bands and stacks, at the full resolution.

``decode`` reads a whole image, and ``TiffImage`` reads a large one in parts.
"""

from __future__ import annotations

import io
import logging
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array, Box, DType, lengths_of
from zarrloader.errors import MissingExtra, ZarrloaderError
from zarrloader.media.errors import NotRead

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MOST_BYTES = 1 << 30
#: Values of the tag PhotometricInterpretation.
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
_COLOURS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _PALETTE: 1, _RGB: 3, _YCBCR: 3, _LAB: 3, _CMYK: 4}
_ALPHA = ((1,), (2,))
_DESCRIPTION, _ORIENTATION = 270, 274
#: The names of the extra pictures that slide scanners store beside the slide.
_SIDE_PICTURES = ("Thumbnail", "Label", "Macro", "Overview")
_DECODING_ERRORS = (ValueError, NotImplementedError, ImportError, AttributeError)

#: While this is set, tifffile's log is silenced. It logs what it repairs or skips, and would repeat that for every
#: sample in every epoch.
_is_reading = ContextVar("is_reading", default=False)
logging.getLogger("tifffile").addFilter(lambda record: not _is_reading.get())


class TiffHeader(NamedTuple):
    shape: tuple[int, ...]
    #: The axes that run down and across the image.
    plane: tuple[int, int]
    #: Whether it is one picture of up to 8 bits, which a viewer shows without losing anything but transparency.
    is_picture: bool
    orientation: int
    #: The type of the values, with the file's byte order.
    dtype: DType
    #: tifffile's letter for each axis.
    axes: str


class LacksCodec(MissingExtra):
    """A TIFF needs imagecodecs. ``pillow_agrees`` is set if Pillow, which has its own LZW, gives the same values."""

    pillow_agrees = False


def read_header(data: bytes | io.RawIOBase) -> TiffHeader:
    with _opened(data) as (file, parts):
        return _header(file, parts)


def _header(file: Any, parts: list[Any]) -> TiffHeader:
    first, stacked = parts[0], (len(parts),) if len(parts) > 1 else ()
    shape = (*stacked, *first.shape)
    shape = (1,) * (2 - len(shape)) + shape
    axes = first.axes.rjust(len(shape))
    plane = (axes.index("Y"), axes.index("X")) if {"Y", "X"} <= set(axes) else (len(shape) - 2, len(shape) - 1)
    page, dtype = file.pages.first, np.result_type(*{part.dtype for part in parts}).newbyteorder(file.byteorder)
    is_picture = shape == page.shape and first.keyframe.offset == page.offset and _is_picture(file, page)
    return TiffHeader(shape, plane, is_picture, int(page.tags.valueof(_ORIENTATION, 1)), dtype, axes)


class TiffImage:
    """Reads the values that ``decode`` gives in parts. A segment is one of the file's own strips or tiles."""

    def __init__(self, stream: io.RawIOBase) -> None:
        with _opened(stream) as (self._file, parts):
            self.header = _header(self._file, parts)
            is_series, key = hasattr(parts[0], "levels"), parts[0].keyframe
            self._is_scaled = any(getattr(part, "transform", None) for part in parts)
            #: The offset of the values if they lie in the file as they would in memory, and otherwise None.
            self.offset = parts[0].dataoffset if is_series and len(parts) == 1 and not self._is_scaled else None
            self._pages = [] if self.offset else [page for part in parts for page in (part if is_series else [part])]
            #: The shape in the file: pages, separate bands, depth, height, width and interleaved bands.
            self.stored_shape: tuple[int, ...] = (len(self._pages), *key.shaped)
            self.segment_shape, self._key = _segment_shape(key), key

    def has_segments(self) -> bool:
        """Whether ``read`` can be used. If it cannot, ``decode`` either reads the image or says what is wrong."""
        keys = {page and (page.keyframe.shaped, _segment_shape(page.keyframe)) for page in self._pages}
        if self._is_scaled or keys != {(self._key.shaped, self.segment_shape)}:
            return False
        try:
            self._segment((0,) * len(self.stored_shape))
        except (LacksCodec, NotRead):
            if math.prod(self.stored_shape) * self.header.dtype.itemsize > _MOST_BYTES:
                raise
            return False
        return math.prod(self.stored_shape) == math.prod(self.header.shape)

    def read(self, box: Box) -> Array:
        """Read a box of ``stored_shape`` that consists of whole segments."""
        out = np.full(lengths_of(box), self._key.nodata, self.header.dtype.newbyteorder("="))
        for corner in product(*(range(part.start, part.stop, step) for part, step in zip(box, self.segment_shape))):
            if (segment := self._segment(corner)) is not None:
                starts = (index - part.start for index, part in zip(corner, box))
                place = out[tuple(slice(start, start + step) for start, step in zip(starts, self.segment_shape))]
                place[...] = segment[tuple(map(slice, place.shape[2:]))]
        return out

    def _segment(self, corner: tuple[int, ...]) -> Array | None:
        """Decode the segment at a corner, or return None if a sparse file leaves it out."""
        page, steps = self._pages[corner[0]], self.segment_shape[1:]
        grid = [-(-length // step) for length, step in zip(self.stored_shape[1:], steps)]
        index = int(np.ravel_multi_index([at // step for at, step in zip(corner[1:], steps)], grid))
        with _reading():
            if not page.dataoffsets[index] or not page.databytecounts[index]:
                return None
            data, key = _bytes_at(self._file, page.dataoffsets[index], page.databytecounts[index]), page.keyframe
            try:
                return key.decode(data, index, jpegtables=page.jpegtables, jpegheader=key.jpegheader)[0]
            except _DECODING_ERRORS as error:
                raise _clearer_error(error, self._file, key) from None


def _segment_shape(page: Any) -> tuple[int, ...]:
    is_tiled, bands = page.is_tiled, page.shaped[-1]
    plane = (page.tiledepth, page.tilelength, page.tilewidth) if is_tiled else (1, page.rowsperstrip, page.imagewidth)
    return 1, 1, *plane, bands


def _bytes_at(file: Any, offset: int, count: int) -> bytes:
    file.filehandle.seek(offset)
    return file.filehandle.read(count)


def decode(data: bytes) -> Array:
    with _opened(data) as (file, parts):
        size = sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)
        if not 0 < size <= _MOST_BYTES:
            raise NotRead(f"its values take {size:,} bytes, and an image may take 1 byte to 1 GB. Cut it into tiles")
        try:
            # The loader's own threads decode samples side by side.
            arrays = [part.asarray(maxworkers=1) for part in parts]
        except _DECODING_ERRORS as error:
            raise _clearer_error(error, file, parts[0].keyframe) from None
        if any(array.shape != part.shape for array, part in zip(arrays, parts)):
            raise ValueError("it has fewer values than its description says")
        return np.atleast_2d(arrays[0] if len(arrays) == 1 else np.stack(arrays))


def _clearer_error(error: Exception, file: Any, page: Any) -> Exception:
    """Recognise the errors by which tifffile reports a missing codec or an unsupported feature."""
    if "imagecodecs" in str(error):
        lacking = LacksCodec(
            f"A TIFF needs a codec that is not installed ({error}). Run: pip install 'zarrloader[tiff]'"
        )
        is_plain = page.photometric in (_BLACK_IS_ZERO, _RGB, _PALETTE) and page.bitspersample in (8, 16, 32)
        is_in_order = (
            page.tags.valueof(_ORIENTATION, 1) == 1 and page.axes in ("YX", "YXS") and 1 not in page.extrasamples
        )
        lacking.pillow_agrees = is_plain and is_in_order and (file.byteorder == "<" or page.dtype in ("u1", "u2"))
        return lacking
    if isinstance(error, NotImplementedError) or any(words in str(error) for words in ("not supported", "not a known")):
        return NotRead(f"tifffile cannot decode this kind of TIFF ({error}). Save it with Deflate or LZW")
    return error


@contextmanager
def _opened(data: bytes | io.RawIOBase) -> Iterator[tuple[Any, list[Any]]]:
    """Open a TIFF, and give the file and the series or pages, all of one shape, that make up its image."""
    import tifffile

    stream: Any = io.BytesIO(data) if isinstance(data, bytes) else data

    def open_file(**flags: Any) -> Any:
        # Descriptions can name other files, which must never be looked for.
        return tifffile.TiffFile(stream, offset=0, _multifile=False, is_ndtiff=False, **flags)

    with _reading():
        file = open_file()
        _require_whole(file)
        if (file.is_ome or file.is_mmstack) and any(page is None for series in file.series for page in series):
            file = open_file(is_ome=False, is_mmstack=False)  # planes in other files would come as zeros
        yield file, _parts(file)


@contextmanager
def _reading() -> Iterator[None]:
    """Silence tifffile's log, and report its errors as damage."""
    reading = _is_reading.set(True)
    try:
        yield
    except (NotRead, ZarrloaderError, MemoryError):
        raise
    except Exception as error:  # tifffile and its codecs raise many kinds
        raise ValueError(f"the TIFF is damaged ({str(error)[:200]})") from None
    finally:
        _is_reading.reset(reading)


def _require_whole(file: Any) -> None:
    """Refuse a file that was cut short, of which tifffile would silently give what is left."""

    def unpack(form: str, offset: int) -> int:
        return struct.unpack(form, _bytes_at(file, offset, struct.calcsize(form)))[0]

    pages, size = list(file.pages), file.filehandle.size
    next_page = unpack(file.tiff.offsetformat, file.pages.next_page_offset)
    ends = (offset + count for page in pages for offset, count in zip(page.dataoffsets, page.databytecounts))
    if not pages or next_page >= size or max(ends, default=0) > size:
        raise ValueError("it is cut short")
    # tifffile drops a tag whose value lies past the end, and OME-TIFF describes its axes there.
    form, start = file.tiff, pages[0].offset
    count = unpack(form.tagnoformat, start)
    entries = (start + form.tagnosize + number * form.tagsize for number in range(count))
    codes = {unpack(form.tagformat1, entry) for entry in entries}
    if _DESCRIPTION in codes and _DESCRIPTION not in pages[0].tags:
        raise ValueError("it is cut short")
    # ImageJ writes the tags of only the first page of a large stack.
    planes = (file.imagej_metadata or {}).get("images", 1) if len(pages) == 1 else 1
    if planes > 1 and pages[0].is_final and pages[0].dataoffsets[0] + planes * pages[0].nbytes > size:
        raise ValueError("it is cut short")


def _parts(file: Any) -> list[Any]:
    """Choose the series or pages that make up the image. ``tifffile.imread`` would drop all series but the first."""
    series = [each for each in file.series if not _is_preview(each)] or file.series[:1]
    if any(each.keyframe.dtype is None for each in series):
        raise NotRead("NumPy has no type for its values. Save it with 8, 16, 32 or 64 bits in each")
    if len({each.shape for each in series}) == 1:
        return series
    if len({page.shape for page in file.pages}) == 1:
        return list(file.pages)
    raise NotRead(
        "it holds several images of different sizes. Save each in a file of its own, or for 8 bits of the first "
        "alone, use --dtype FIELD=rgb"
    )


def _is_preview(series: Any) -> bool:
    return series.keyframe.is_reduced or series.keyframe.is_mask or series.name in _SIDE_PICTURES


def _is_picture(file: Any, page: Any) -> bool:
    if page.dtype not in ("u1", "bool") or page.photometric not in _COLOURS or page.imagedepth > 1:
        return False
    # tifffile wrote this file from an array, so its values are data that a viewer would scale or invert.
    if file.is_shaped and (page.bitspersample != 8 or page.photometric == _WHITE_IS_ZERO):
        return False
    if page.samplesperpixel == _COLOURS[page.photometric]:
        return True
    # The fourth band of a map, or the fourth plane of a stack, is often marked as alpha by default.
    return tuple(page.extrasamples) in _ALPHA and page.axes == "YXS" and not page.is_geotiff
